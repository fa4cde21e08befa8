"""Everything that version 0.1.0 stored still loads and gives the same results.

Commit e1d713c wrote format1.tar.xz from a simulated shop of 900 users, and trained its runs on the events before
TRAINING_END. The archive omits the ResNet's large ImageNet weights, which the test restores. It has two sets of ResNet
scores: one from a CPU with bfloat16 support, and one computed in float32.
"""

import json
from dataclasses import replace
from datetime import UTC, datetime

import numpy as np
import polars as pl
import pytest
import torch
from polars.testing import assert_frame_equal
from safetensors.torch import load_file, save

import clickheat
from clickheat.dataset.loader import load_dataset
from clickheat.heatmap import fine
from clickheat.heatmap.fine import FineLayout
from clickheat.models.networks import frozen_resnet
from clickheat.models.networks.image import resolve_weights_path
from tests.applications.server.clients import open_test_client
from tests.inference.archives import extract_archive

RUN_NAMES = ("base-rate", "logistic", "svm", "xgb-rfm", "daily", "blend", "classic-blend")
TRAINING_END = datetime(2024, 4, 22, tzinfo=UTC)
TOLERANCE = 1e-4
BFLOAT16_TOLERANCE = 0.15  # bfloat16 rounding depends on the CPU and the library version


@pytest.fixture(scope="module")
def fixture_directory(tmp_path_factory):
    return extract_archive("format1.tar.xz", tmp_path_factory.mktemp("format1"))


def assert_scores_unchanged(run_directory, fixture_directory, score_column, tolerance=TOLERANCE):
    expected = pl.read_parquet(fixture_directory / "scores.parquet")
    actual = clickheat.score(run_directory, fixture_directory / "events.parquet", at=expected)
    np.testing.assert_allclose(actual["probability"], expected[score_column], atol=tolerance)


@pytest.mark.parametrize("run_name", RUN_NAMES)
def test_scores_are_unchanged_after_loading_and_resaving(fixture_directory, run_name, tmp_path):
    assert_scores_unchanged(fixture_directory / run_name, fixture_directory, run_name)
    clickheat.load(fixture_directory / run_name).save(tmp_path / "resaved")
    assert_scores_unchanged(tmp_path / "resaved", fixture_directory, run_name)


def test_resaved_run_has_no_raw_ids(fixture_directory, tmp_path):
    run = clickheat.load(fixture_directory / "logistic")
    raw_id = pl.lit("203.0.113.9#0a1b2c3d").alias("user")  # format 1 stored the ids of an access log like this
    predictions = run.held_out.predictions.with_columns(raw_id)
    top_losses = run.held_out.top_losses.with_columns(raw_id)
    replace(run, held_out=replace(run.held_out, predictions=predictions, top_losses=top_losses)).save(tmp_path / "run")
    for file_name in ("predictions.parquet", "worst.parquet"):
        assert pl.read_parquet(tmp_path / "run" / file_name)["user"].str.starts_with("[address]#").all()


def test_resnet_scores_are_unchanged(fixture_directory, monkeypatch):
    run_directory = fixture_directory / "resnet18"
    pretrained_weights = load_file(resolve_weights_path("resnet18"))
    body_weights = {name: tensor for name, tensor in pretrained_weights.items() if not name.startswith("fc.")}
    (run_directory / "resnet18.safetensors").write_bytes(save(body_weights))
    assert_scores_unchanged(run_directory, fixture_directory, "resnet18", BFLOAT16_TOLERANCE)

    monkeypatch.setattr(frozen_resnet, "get_default_device", lambda: torch.device("cpu"))
    monkeypatch.setattr(frozen_resnet, "has_bfloat16", lambda _: False)
    assert_scores_unchanged(run_directory, fixture_directory, "resnet18 in float32")


@pytest.mark.parametrize("run_name", ["blend", "classic-blend"])
def test_scores_are_unchanged_if_the_layout_adds_and_reorders_rows(fixture_directory, run_name, monkeypatch):
    def list_modified_row_names(_, schema):
        return [
            *schema.counted_row_names,
            *schema.cumulative_row_names,
            "new row",
            *reversed(fine.STANDARD_ROWS),
            *fine.list_item_row_names(schema),
        ]

    monkeypatch.setattr(FineLayout, "list_row_names", list_modified_row_names)
    assert_scores_unchanged(fixture_directory / run_name, fixture_directory, run_name)


def test_embeddings_are_unchanged(fixture_directory):
    expected = pl.read_parquet(fixture_directory / "scores.parquet")
    actual = clickheat.embed(fixture_directory / "blend", fixture_directory / "events.parquet", at=expected)
    np.testing.assert_allclose(actual["e0"], expected["e0"], atol=TOLERANCE)


def test_segment_assignments_are_unchanged(fixture_directory):
    training_events = pl.read_parquet(fixture_directory / "events.parquet").filter(pl.col("time") < TRAINING_END)
    segments_path = fixture_directory / "blend" / "segments.json"
    original_content = segments_path.read_bytes()
    assignments = pl.from_pandas(clickheat.cluster(fixture_directory / "blend", training_events))
    assert_frame_equal(assignments.select("user", "segment"), pl.read_parquet(fixture_directory / "segments.parquet"))
    assert segments_path.read_bytes() == original_content


@pytest.mark.parametrize("layout", ["fine", "classic"])
def test_rendered_directory_gives_the_same_heatmaps(fixture_directory, layout):
    directory = fixture_directory / f"rendered-{layout}"
    heatmaps = load_dataset(directory).examples.render_heatmaps()
    np.testing.assert_array_equal(heatmaps, np.load(directory / "heatmaps.npy"))


def test_uplift_of_a_stored_audience_is_unchanged(fixture_directory):
    events_path = fixture_directory / "events.parquet"
    uplift = clickheat.evaluate(fixture_directory / "daily", events_path, audience=fixture_directory / "list.csv")
    expected = pl.read_csv(fixture_directory / "uplift.csv")
    columns = ["group", "people", "buyers", "rate", "low", "high"]
    assert_frame_equal(pl.from_pandas(uplift)[columns], expected[columns], check_dtypes=False)


def test_server_state_gives_the_same_responses(fixture_directory):
    expected = json.loads((fixture_directory / "visitors.json").read_text())
    with open_test_client(clickheat.load(fixture_directory / "blend"), fixture_directory / "state") as client:
        assert client.get(f"/visitors/{expected['forgotten']}").status_code == 404
        for expected_response in expected["visitors"]:
            response = client.get(f"/visitors/{expected_response['user']}", params={"at": expected_response["time"]})
            assert {key: response.json()[key] for key in expected_response} == pytest.approx(
                expected_response, abs=TOLERANCE
            )
