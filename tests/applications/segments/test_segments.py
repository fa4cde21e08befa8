"""The `cluster` command with a session network, and the scikit-learn transformer."""

import json
import shutil
from dataclasses import replace
from datetime import timedelta

import polars as pl
import pytest
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline

import clickheat
from clickheat.data.simulator.shop import simulate_events
from clickheat.models.calibration import Calibration


@pytest.fixture
def run_copy(run_directory, tmp_path):
    """Return a copy of the run directory, because `cluster` writes segments.json into it."""
    return shutil.copytree(run_directory, tmp_path / "run")


def test_cluster_command_writes_all_users_and_consistent_profiles(
    invoke_command, run_copy, shop_events, shop_file, tmp_path
):
    output_directory = tmp_path / "out"
    invoke_command("cluster", run_copy, shop_file, "--out", output_directory, "--k", 4)
    members = pl.read_csv(output_directory / "segments.csv")
    profiles = pl.read_csv(output_directory / "profiles.csv")
    assert members.columns == ["user", "segment", "name"]
    assert members["user"].to_list() == sorted(set(shop_events["user"]))
    assert profiles["visitors"].to_list() == members.group_by("segment").len().sort("segment")["len"].to_list()

    session_index = (pl.col("time").diff() > timedelta(minutes=30)).fill_null(False).cum_sum()
    last_session_converted = (pl.col("event") == "purchase").filter(session_index == session_index.max()).any()
    conversions = shop_events.group_by("user").agg(converted=last_session_converted)
    expected = members.join(conversions, "user").group_by("segment").agg(pl.col("converted").sum()).sort("segment")
    assert profiles["converted"].to_list() == expected["converted"].to_list()

    assert profiles["name"][0].startswith(("Reached the checkout", "Filled a cart"))
    assert "checkout" in profiles["traits"][0] or "add_to_cart" in profiles["traits"][0]
    assert (output_directory / "segments.html").read_text(encoding="utf-8").count("<img") == 5


def test_saved_segments_are_reused_unless_refit(run_copy, shop_events):
    original_members = clickheat.cluster(run_copy, shop_events, k=5)[:300]
    original_events = shop_events.filter(pl.col("user").is_in(original_members["user"].tolist()))
    new_events = simulate_events(users=600, days=50, seed=7).with_columns(user="new-" + pl.col("user"))
    mixed_events = pl.concat([original_events, new_events])
    mixed_members = clickheat.cluster(clickheat.load(run_copy), mixed_events)
    reassigned_members = mixed_members[mixed_members["user"].isin(original_members["user"])]
    assert reassigned_members["segment"].tolist() == original_members["segment"].tolist()

    assert clickheat.cluster(run_copy, mixed_events, k=2)["segment"].nunique() == 2
    assert clickheat.cluster(run_copy, shop_events)["segment"].nunique() == 2
    assert clickheat.cluster(run_copy, mixed_events, k=5).equals(mixed_members)
    assert not clickheat.cluster(run_copy, mixed_events, k=5, refit=True).equals(mixed_members)


def test_single_user_can_be_assigned_but_not_clustered(run_copy, shop_events, tmp_path):
    single_user_events = shop_events.filter(user=shop_events["user"][0])
    with pytest.raises(clickheat.ClickheatError, match="too few for 5 segments"):
        clickheat.cluster(run_copy, single_user_events, tmp_path / "out")
    assert not (tmp_path / "out").exists()
    all_members = clickheat.cluster(run_copy, shop_events, k=3).set_index("user")
    single_member = clickheat.cluster(run_copy, single_user_events, tmp_path / "out")
    assert single_member["segment"][0] == all_members["segment"][single_member["user"][0]]


def test_segments_with_other_fingerprint_are_preserved_but_not_used(run_copy, shop_events, caplog):
    clickheat.cluster(run_copy, shop_events, k=2)
    recalibrated_run = replace(clickheat.load(run_copy), calibration=Calibration(1.1, 0.2))
    assert clickheat.cluster(recalibrated_run, shop_events)["segment"].nunique() > 2
    assert "another model's" in caplog.text
    assert clickheat.cluster(run_copy, shop_events)["segment"].nunique() == 2


def test_run_without_directory_caches_segments_in_memory(run_directory, shop_events, tmp_path):
    run = replace(clickheat.load(run_directory), directory=None)
    clickheat.cluster(run, shop_events, k=2)
    assert clickheat.cluster(run, shop_events)["segment"].nunique() == 2
    clickheat.cluster(run, shop_events, k=3, segments=tmp_path / "custom.json")
    assert json.loads((tmp_path / "custom.json").read_text())["format_version"] == 2


def test_invalid_k_model_and_segments_file_raise_errors(run_copy, shop_events):
    with pytest.raises(clickheat.ClickheatError, match="--k cannot be 1"):
        clickheat.cluster(run_copy, shop_events, k=1)
    with pytest.raises(clickheat.ClickheatError, match="base-rate has no network"):
        clickheat.cluster(clickheat.train(shop_events, "base-rate"), shop_events)
    with pytest.raises(clickheat.ClickheatError, match="cannot be read as saved segments"):
        clickheat.cluster(run_copy, shop_events, segments=run_copy / "model.json")
    (run_copy / "segments.json").write_text("{")
    with pytest.raises(clickheat.ClickheatError, match="cannot be read as saved segments"):
        clickheat.cluster(run_copy, shop_events)
    assert clickheat.load(run_copy).model.name == "blend"


def test_embedder_matches_run_embed_and_works_in_pipeline(run_directory, shop_events, caplog):
    run = clickheat.load(run_directory)
    moments = run.held_out.predictions.sample(400, shuffle=True, seed=0).to_pandas().set_axis(range(1000, 1400))
    inputs = moments[["user", "time"]]
    embedder = clone(clickheat.HeatmapEmbedder(run, shop_events).set_output(transform="pandas"))
    embeddings = embedder.fit_transform(inputs)
    assert embeddings.index.equals(moments.index)
    assert embeddings.reset_index(drop=True).equals(run.embed(shop_events, moments).drop(columns=["user", "time"]))

    pipeline = make_pipeline(clickheat.HeatmapEmbedder(run_directory, shop_events), LogisticRegression(max_iter=500))
    assert cross_val_score(pipeline, inputs, moments["label"], cv=2, scoring="roc_auc").min() > 0.6
    assert "evaluate the pipeline on later moments" in caplog.text
