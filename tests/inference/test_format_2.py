"""Everything that commit 4fbc2c7 stored still loads and gives the same results, and the same JSON keys are written.

write_format_2_fixtures.py wrote format2.tar.xz with that commit. Its directory `expected` has that commit's results.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import clickheat
from clickheat.applications.segments.segmentation import read_segments, write_segments
from clickheat.dataset.loader import load_dataset
from clickheat.inference.model_selection import load_daily_run, select_embedding_run
from tests.applications.server.clients import open_test_client
from tests.inference.archives import extract_archive

RUN_PATHS = ("run", "run/daily", "learner", "resaved-format-1")
TOLERANCE = 1e-4


@pytest.fixture(scope="module")
def fixture_directory(tmp_path_factory):
    return extract_archive("format2.tar.xz", tmp_path_factory.mktemp("format2"))


def read_json(path):
    return json.loads(path.read_text(encoding="utf-8"))


def assert_matches_parquet(actual, expected_path):
    """Assert that the pandas frame `actual` equals the table in `expected_path`, up to TOLERANCE."""
    expected = pl.read_parquet(expected_path)
    assert_frame_equal(pl.from_pandas(actual), expected, abs_tol=TOLERANCE, rel_tol=TOLERANCE / 10)


def assert_run_outputs_unchanged(run, fixture_directory, run_name):
    update_statistics = run_name == "resaved-format-1"  # trained on another shop, so the events do not reproduce it
    events = fixture_directory / "events.parquet"
    moments = fixture_directory / "moments.parquet"
    expected_directory = fixture_directory / "expected"
    assert_matches_parquet(
        run.score(events, moments, update_statistics=update_statistics),
        expected_directory / f"{run_name}-scores.parquet",
    )
    assert_matches_parquet(
        run.embed(events, moments, update_statistics=update_statistics).head(40),
        expected_directory / f"{run_name}-embeddings.parquet",
    )


@pytest.mark.parametrize("run_path", RUN_PATHS)
def test_scores_and_embeddings_are_unchanged_after_loading_and_resaving(fixture_directory, run_path, tmp_path):
    run_name = Path(run_path).name
    run = clickheat.load(fixture_directory / run_path)
    assert_run_outputs_unchanged(run, fixture_directory, run_name)
    run.save(tmp_path / "resaved")
    assert_run_outputs_unchanged(clickheat.load(tmp_path / "resaved"), fixture_directory, run_name)


def remove_task_keys(options, heatmap):
    """Remove the keys that format 2 lacks, which are empty for a conversion task."""
    assert (options.pop("target"), options.pop("target_where"), heatmap["rows"].pop("label_keys")) == (None, None, [])


@pytest.mark.parametrize("run_path", RUN_PATHS)
def test_resaved_run_has_the_same_json_and_file_names(fixture_directory, run_path, tmp_path):
    clickheat.load(fixture_directory / run_path).save(tmp_path / "resaved")
    actual = read_json(tmp_path / "resaved" / "model.json")
    expected = read_json(fixture_directory / run_path / "model.json")
    for key in ("versions", "files"):  # their values depend on the installed libraries
        assert actual.pop(key).keys() == expected.pop(key).keys()
    assert actual.pop("daily_model") == ({"directory": "daily"} if run_path == "run" else None)
    remove_task_keys(actual["settings"], actual["heatmap"])
    assert actual == expected | {"format_version": 3, "task": None}


def test_resaved_run_keeps_its_daily_model_and_segments(fixture_directory, tmp_path):
    original_directory = fixture_directory / "run"
    clickheat.load(original_directory).save(tmp_path / "resaved")
    daily_run = load_daily_run(tmp_path / "resaved")
    assert daily_run.fingerprint == clickheat.load(original_directory / "daily").fingerprint
    assert read_json(tmp_path / "resaved" / "segments.json") == read_json(original_directory / "segments.json")


def test_save_does_not_delete_an_audience(fixture_directory, tmp_path):
    run_directory = shutil.copytree(fixture_directory / "run", tmp_path / "run")
    with pytest.raises(clickheat.ClickheatError, match=r"would delete .*audience\.csv"):
        clickheat.load(fixture_directory / "learner").save(run_directory, force=True)
    assert (run_directory / "audience.csv").exists()


def test_run_without_its_daily_subdirectory_embeds_with_the_main_model(fixture_directory, tmp_path, caplog):
    clickheat.load(fixture_directory / "run").save(tmp_path / "run")
    shutil.rmtree(tmp_path / "run" / "daily")
    assert select_embedding_run(tmp_path / "run").task.name == "click"
    assert "no daily network" in caplog.text


@pytest.mark.parametrize("replacement", [None, "learner"])
def test_save_copies_nothing_from_a_deleted_or_replaced_directory(fixture_directory, tmp_path, caplog, replacement):
    source_directory = shutil.copytree(fixture_directory / "run", tmp_path / "source")
    run = clickheat.load(source_directory)
    shutil.rmtree(source_directory)
    if replacement:
        shutil.copytree(fixture_directory / replacement, source_directory)
        shutil.copytree(fixture_directory / "run" / "daily", source_directory / "daily")
    run.save(tmp_path / "resaved")
    assert clickheat.load(tmp_path / "resaved").fingerprint == run.fingerprint
    assert not (tmp_path / "resaved" / "daily").exists()
    assert "no longer contains this run" in caplog.text


def test_fingerprint_matches_the_stored_segments(fixture_directory):
    (stored_segments,) = read_json(fixture_directory / "run" / "segments.json")["segments"]
    assert clickheat.load(fixture_directory / "run" / "daily").fingerprint == stored_segments["model"]


def test_segment_assignments_are_unchanged(fixture_directory):
    segments_path = fixture_directory / "run" / "segments.json"
    original_content = segments_path.read_bytes()
    assignments = clickheat.cluster(fixture_directory / "run", fixture_directory / "training.parquet")
    assert_matches_parquet(assignments, fixture_directory / "expected" / "segments.parquet")
    assert segments_path.read_bytes() == original_content


def test_resaved_segments_have_the_same_json(fixture_directory, tmp_path):
    segments_path = fixture_directory / "run" / "segments.json"
    write_segments(read_segments(segments_path), tmp_path / "segments.json")
    assert read_json(tmp_path / "segments.json") == read_json(segments_path)


def test_rendered_directory_gives_the_same_heatmaps(fixture_directory):
    directory = fixture_directory / "rendered"
    np.testing.assert_array_equal(
        load_dataset(directory).examples.render_heatmaps(), np.load(directory / "heatmaps.npy")
    )


def test_render_writes_the_same_json_and_tables(fixture_directory, tmp_path):
    expected_directory = fixture_directory / "rendered"
    output_directory = tmp_path / "rendered"
    clickheat.render(fixture_directory / "events.parquet", out=output_directory, moments="last", measures="scroll:max")
    layout = read_json(output_directory / "layout.json")
    for key in ("orders", "telemetry_events", "epoch_shift_us", "roles"):  # decisions that format 2 did not record
        del layout["events"]["options"]["learned"][key]
    layout["events"]["options"]["learned"]["rules"] -= 1
    remove_task_keys(layout["options"], layout)
    assert layout == read_json(expected_directory / "layout.json")
    for file_name in ("events.parquet", "moments.parquet"):
        actual = pl.read_parquet(output_directory / file_name)
        assert_frame_equal(actual, pl.read_parquet(expected_directory / file_name))


def test_uplift_of_a_stored_audience_is_unchanged(fixture_directory):
    audience_path = fixture_directory / "campaign" / "list.csv"
    uplift = clickheat.evaluate(fixture_directory / "run", fixture_directory / "events.parquet", audience=audience_path)
    assert_matches_parquet(uplift, fixture_directory / "expected" / "uplift.parquet")


def test_next_audience_has_the_same_control_group(fixture_directory, tmp_path):
    campaign_directory = shutil.copytree(fixture_directory / "campaign", tmp_path / "campaign")
    events = fixture_directory / "events.parquet"
    clickheat.audience(fixture_directory / "run", events, out=campaign_directory / "next.csv", top="60%", control=0.3)
    actual = pl.read_parquet(campaign_directory / "next.draw.parquet")
    expected = pl.read_parquet(fixture_directory / "expected" / "next.draw.parquet")
    assert_frame_equal(actual.sort("user"), expected.sort("user"), abs_tol=TOLERANCE)


def test_server_state_gives_the_same_responses(fixture_directory):
    expected = read_json(fixture_directory / "expected" / "server.json")
    with open_test_client(clickheat.load(fixture_directory / "run"), fixture_directory / "state") as client:
        assert client.get("/health").json() == expected["health"]
        assert client.get(f"/visitors/{expected['erased_user']}").status_code == 404
        for expected_response in expected["users"]:
            response = client.get(f"/visitors/{expected_response['user']}", params={"at": expected_response["time"]})
            assert {key: response.json()[key] for key in expected_response} == pytest.approx(
                expected_response, abs=TOLERANCE
            )
