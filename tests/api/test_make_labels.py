"""`make_labels` returns or writes the labels that `--target` trains on."""

from datetime import UTC, datetime, timedelta

import polars as pl
import pytest
from pandas.testing import assert_frame_equal

import clickheat
from clickheat import ClickheatError
from clickheat.core.configuration import DatasetConfig
from clickheat.data.shards import shards
from clickheat.data.simulator.shop import simulate_events
from clickheat.dataset import target_labels
from clickheat.dataset.loader import load_dataset
from clickheat.tasks.target_task import TargetTask

COLUMNS = ["user", "time", "label", "label_time"]
FAST_HYPERPARAMETERS = clickheat.Hyperparameters(max_rounds=5)
OUTAGE_START = datetime(2024, 3, 20, tzinfo=UTC)
OUTAGE_END = datetime(2024, 3, 24, tzinfo=UTC)


@pytest.fixture(scope="module")
def defective_events():
    """The events of a shop with an outage, and with an id that many people share."""
    events = simulate_events(4000, days=50, seed=2).filter(~pl.col("time").is_between(OUTAGE_START, OUTAGE_END))
    is_shared = pl.col("user").str.contains("[012]$")
    return events.with_columns(user=pl.when(is_shared).then(pl.lit("guest-id")).otherwise("user"))


def test_labels_equal_training_labels_without_gaps_and_shared_ids(defective_events):
    options = {"target": "any(add_to_cart)", "horizon": "3d", "lookback": "2d", "timezone": "Asia/Tokyo"}
    labels = clickheat.make_labels(defective_events, **options)
    dataset = load_dataset(defective_events, DatasetConfig.from_options(options))
    assert_frame_equal(labels, dataset.examples.moments.select(COLUMNS).to_pandas())
    assert "guest-id" not in set(labels["user"])
    assert not labels["time"].between(OUTAGE_START - timedelta(days=2), OUTAGE_END - timedelta(days=1)).any()


def test_shards_and_chunks_give_the_same_sorted_labels(defective_events, monkeypatch):
    expected = clickheat.make_labels(defective_events, target="sum(value)")
    monkeypatch.setattr(shards, "MAX_IN_MEMORY_ROWS", 0)
    monkeypatch.setattr(shards, "ROWS_PER_SHARD", 15_000)
    monkeypatch.setattr(target_labels, "MOMENTS_PER_CHUNK", 30_000)
    labels = clickheat.make_labels(defective_events.sample(fraction=1, shuffle=True, seed=0), target="sum(value)")
    assert_frame_equal(labels, expected.sort_values(["user", "time"], ignore_index=True))


def test_labels_are_not_thinned(course_events, monkeypatch):
    expected = clickheat.make_labels(course_events, target="none(*)")
    monkeypatch.setitem(TargetTask.__init__.__kwdefaults__, "max_moment_count", 100)
    assert_frame_equal(clickheat.make_labels(course_events, target="none(*)"), expected)


@pytest.mark.parametrize(("target", "file_name"), [("none(*)", "labels.csv"), ("sum(value)", "labels.parquet")])
def test_training_on_written_labels_equals_training_on_target(
    course_events, invoke_command, tmp_path, target, file_name
):
    events_path = tmp_path / "events.parquet"
    course_events.filter(pl.col("user") < "u000250").write_parquet(events_path)
    invoke_command("make-labels", events_path, "--target", target, "--out", tmp_path / file_name)
    target_run = clickheat.train(events_path, "xgb", hyperparameters=FAST_HYPERPARAMETERS, target=target)
    label_run = clickheat.train(events_path, "xgb", hyperparameters=FAST_HYPERPARAMETERS, labels=tmp_path / file_name)
    expected = clickheat.score(target_run, events_path)
    assert expected.iloc[:, 2].nunique() > 1
    assert_frame_equal(clickheat.score(label_run, events_path), expected)


def test_output_replaces_only_a_label_table(course_events, tmp_path):
    path = tmp_path / "labels.csv"
    for target in ("none(*)", "count(*)"):
        assert clickheat.make_labels(course_events, target=target, out=path) is None
    assert pl.read_csv(path)["label"].max() > 1
    course_events.write_csv(path)
    with pytest.raises(ClickheatError, match="is an input"):
        clickheat.make_labels(path, target="none(*)", out=path)
    with pytest.raises(ClickheatError, match="is not a table of this command"):
        clickheat.make_labels(course_events, target="none(*)", out=path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "needs a --target"),
        ({"target": "none(*)", "horizon": "90d"}, "Too few days"),
        ({"target": "first(sign_up)"}, "No moment has a label for a first sign_up"),
    ],
)
def test_invalid_target_writes_no_file(course_events, tmp_path, options, message):
    with pytest.raises(ClickheatError, match=message):
        clickheat.make_labels(course_events, out=tmp_path / "labels.csv", **options)
    assert not list(tmp_path.iterdir())
