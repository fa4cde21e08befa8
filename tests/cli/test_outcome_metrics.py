"""The terminal output and metrics.json of `train` and `compare` for targets and label tables."""

import json
from datetime import UTC, datetime, timedelta

import numpy as np
import polars as pl
import pytest

import clickheat

START_TIME = datetime(2024, 1, 1, tzinfo=UTC)
USER_COUNT = 300


@pytest.fixture(scope="module")
def events_path(tmp_path_factory):
    """Forty days of lessons, in which users with a higher index are more active."""
    rng = np.random.default_rng(0)
    user_indices = np.repeat(np.arange(USER_COUNT), 2 + np.arange(USER_COUNT) // 20)
    times = [START_TIME + timedelta(days=day) for day in rng.uniform(0, 40, len(user_indices))]
    path = tmp_path_factory.mktemp("lessons") / "events.parquet"
    pl.DataFrame({"user": user_indices, "time": times, "event": "[/lesson]"}).write_parquet(path)
    return path


@pytest.fixture
def run_command(invoke_command, events_path, tmp_path):
    """A function that runs a command on the lessons, and returns its output and the logistic model's metrics."""

    def run(command, *arguments):
        model_option = "--model" if command == "train" else "--models"
        output = invoke_command(command, events_path, model_option, "logistic", "--out", tmp_path / "run", *arguments)
        return output, json.loads((tmp_path / "run" / "metrics.json").read_text())["logistic"]

    return run


def write_labels(directory, splits=None):
    """Write a label for each user at one time. `splits` are assigned to the users in rotation."""
    labels = pl.DataFrame({"user": np.arange(USER_COUNT), "time": START_TIME + timedelta(days=39)})
    labels = labels.with_columns(label=pl.col("user") * 7 % 100 + pl.col("user") > 200)
    if splits:
        labels = labels.with_columns(split=np.resize(splits, USER_COUNT))
    labels.write_parquet(directory / "labels.parquet")
    return directory / "labels.parquet"


def test_compare_adds_the_rfm_baseline_and_saves_a_requested_model(run_command, tmp_path):
    output, metrics = run_command("compare", "--target", "none(*)", "--horizon", "3d")
    run = clickheat.load(tmp_path / "run")
    assert list(run.held_out.metrics) == ["base-rate", "logistic", "xgb-rfm"]
    assert run.model.name == "logistic"
    assert not {"before_cart", "sessions", "converting_sessions"} & set(metrics)
    assert metrics["positives"] == run.held_out.predictions["label"].sum()
    assert metrics["users"] == run.held_out.predictions["user"].n_unique()
    assert "The models predict no event within 3d." in output
    assert "split by time: the test moments are later" in output


def test_amounts_are_printed_with_their_own_metrics(run_command):
    output, metrics = run_command("train", "--target", "count([/lesson])", "--horizon", "3d")
    assert "the mean [/lesson] count is" in output
    assert "rank corr." in output
    assert "ROC-AUC" not in output
    assert f"{metrics['skill']:.4f}" in output


@pytest.mark.parametrize(
    ("splits", "split_method", "period", "phrase"),
    [
        (None, "user", "test", "split by user"),
        (["train", "valid", "test"], "given", "test", "as given"),
        (["train", "valid"], "given", "validation", "It has no test rows, so the results are from the validation rows"),
        (["train"], "user", "validation", "split by user"),
    ],
)
def test_output_names_the_split_method(run_command, tmp_path, splits, split_method, period, phrase):
    output, metrics = run_command("compare", "--labels", write_labels(tmp_path, splits))
    assert metrics["split_method"] == split_method
    assert metrics["period"] == period
    assert phrase in output
    assert "period" not in output


def test_test_labels_of_one_class_have_undefined_metrics(run_command, tmp_path):
    path = write_labels(tmp_path, ["train", "valid", "test"])
    pl.read_parquet(path).with_columns(pl.col("label") & pl.col("split").ne("test")).write_parquet(path)
    output, metrics = run_command("compare", "--labels", path)
    assert metrics["skill"] is None
    assert metrics["skill_lead"] == {}
    assert "most metrics are undefined" in output
