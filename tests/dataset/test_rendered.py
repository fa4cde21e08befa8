"""`render` writes a directory from which training reproduces the same examples."""

import json
import shutil
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import numpy as np
import polars as pl
import pytest
from PIL import Image

import clickheat
from clickheat import ClickheatError
from clickheat.core.configuration import DatasetConfig
from clickheat.dataset import heatmap_writer
from clickheat.dataset.loader import load_dataset
from clickheat.heatmap.images import upscale_heatmap

NOON = datetime(2024, 10, 26, 12, tzinfo=UTC)


@pytest.fixture(scope="module")
def rendered_directory(shop_events, tmp_path_factory):
    rendered_directory = tmp_path_factory.mktemp("rendered") / "pictures [1]"
    renamed_events = shop_events.rename({"user": "who"})
    clickheat.render(renamed_events, out=rendered_directory, png=True, layout="classic", moments="last", user="who")
    return rendered_directory


def test_directory_has_heatmap_table_row_and_image_per_moment(rendered_directory, shop_events):
    values = np.load(rendered_directory / "heatmaps.npy")
    moments = pl.read_parquet(rendered_directory / "moments.parquet", glob=False)
    heatmaps = clickheat.render(shop_events, layout="classic", moments="last")
    np.testing.assert_array_equal(values, heatmaps.values)
    assert moments.drop("image").equals(heatmaps.table) and {"label", "split"} <= set(moments.columns)
    assert (
        sorted(f"images/{path.name}" for path in (rendered_directory / "images").iterdir())
        == moments["image"].to_list()
    )
    for heatmap, name in zip(values[::20], moments["image"][::20], strict=True):
        np.testing.assert_array_equal(Image.open(rendered_directory / name), upscale_heatmap(heatmap))
    description = json.loads((rendered_directory / "layout.json").read_text())
    assert description["format_version"] == 1 and description["row_labels"] == heatmaps.rows


@pytest.mark.parametrize("layout", ["classic", "fine"])
def test_chunked_output_equals_in_memory_output_in_requested_order(shop_events, tmp_path, monkeypatch, layout):
    monkeypatch.setattr(heatmap_writer, "CHUNK_BYTES", 20_000)
    requested_moments = shop_events.select("user", "time").sample(100, with_replacement=True, shuffle=True, seed=0)
    disk_heatmaps = clickheat.render(
        shop_events, requested_moments, raw=True, layout=layout, out=tmp_path / "maps", png=True
    )
    np.testing.assert_array_equal(
        disk_heatmaps.values, clickheat.render(shop_events, requested_moments, raw=True, layout=layout).values
    )
    assert disk_heatmaps.table.select("user", "time").equals(requested_moments)
    intensities = clickheat.render(shop_events, requested_moments, layout=layout).values
    np.testing.assert_array_equal(
        Image.open(tmp_path / "maps" / disk_heatmaps.table["image"][-1]), upscale_heatmap(intensities[-1])
    )


def test_raw_counts_use_half_open_bins_and_file_names_contain_no_ids(tmp_path):
    users = ["../up", "a/b\\c", "CON", "x" * 400, "é 🛒"]
    ages = [timedelta(seconds=seconds) for seconds in (-1, 0, 299, 300, 3600, 7 * 86400 - 1, 7 * 86400)]
    rows = [(user, NOON - age, "view") for user in users for age in ages]
    events = pl.DataFrame(rows, ["user", "time", "event"], orient="row")
    requested_moments = pl.DataFrame({"user": [*users, "stranger"], "time": NOON})
    expected = np.zeros((6, 1, 41))
    expected[:5, 0, [0, 1, 12, 40]] = 2, 1, 1, 1
    for output_options in ({}, {"out": tmp_path / "maps", "png": True}):
        np.testing.assert_array_equal(
            clickheat.render(events, requested_moments, layout="classic", raw=True, **output_options).values, expected
        )
    assert sorted(tmp_path.rglob("*.png")) == [tmp_path / "maps" / "images" / f"{index}.png" for index in range(6)]


def test_insufficient_disk_space_is_refused_and_preserves_existing_output(rendered_directory, shop_events, monkeypatch):
    original_content = (rendered_directory / "heatmaps.npy").read_bytes()
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=5_000_000))
    with pytest.raises(ClickheatError, match=r"need about .* MB, and the disk has 5\.0 MB free"):
        clickheat.render(shop_events, out=rendered_directory, force=True, png=True, layout="classic", moments="last")
    assert (rendered_directory / "heatmaps.npy").read_bytes() == original_content
    assert list(rendered_directory.parent.iterdir()) == [rendered_directory]


def test_input_directory_is_never_replaced(rendered_directory, shop_events):
    with pytest.raises(ClickheatError, match="is an input"):
        clickheat.train(rendered_directory, "base-rate", out=rendered_directory, force=True)
    with pytest.raises(ClickheatError, match="is an input"):
        clickheat.render(shop_events, rendered_directory / "moments.parquet", out=rendered_directory, force=True)


@pytest.mark.parametrize("options", [{"layout": "classic", "moments": "last"}, {"moments": "start", "lookback": "3d"}])
def test_training_uses_stored_heatmaps_labels_and_split(shop_events, tmp_path, options):
    heatmaps = clickheat.render(shop_events, out=tmp_path / "maps", **options)
    examples = load_dataset(tmp_path / "maps", DatasetConfig(), with_test_split=False).examples
    np.testing.assert_array_equal(examples.render_heatmaps(), heatmaps.values)
    assert examples.moments.select(heatmaps.table.columns).equals(heatmaps.table)


def test_training_uses_only_rendered_moments(shop_events, tmp_path):
    requested_moments = clickheat.render(shop_events, layout="classic").table.gather_every(3).select("user", "time")
    clickheat.render(shop_events, requested_moments, out=tmp_path / "maps", layout="classic")
    assert (
        load_dataset(tmp_path / "maps", DatasetConfig(), with_test_split=False)
        .examples.moments.select("user", "time")
        .equals(requested_moments)
    )


def test_run_trained_on_directory_scores_raw_events(rendered_directory, shop_events):
    run = clickheat.train([rendered_directory], "logistic", moments="last", user="who")
    scores = run.score(shop_events.rename({"user": "who"}))
    assert len(scores) == shop_events["user"].n_unique() and scores["probability"].nunique() > 100


@pytest.mark.parametrize("option", [{"layout": "fine"}, {"moments": "click"}, {"rows": "checkout"}, {"user": "item"}])
def test_conflicting_option_is_refused(rendered_directory, option):
    with pytest.raises(ClickheatError, match=f"was rendered with.* --{min(option)}"):
        clickheat.train(rendered_directory, "base-rate", **option)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("events.parquet", "", "damaged"),
        ("layout.json", "{", "damaged"),
        ("layout.json", '{"format_version": 9}', "newer"),
    ],
)
def test_unreadable_directory_error_names_cause(rendered_directory, tmp_path, name, content, cause):
    copied_directory = shutil.copytree(rendered_directory, tmp_path / "copy", ignore=shutil.ignore_patterns("images"))
    (copied_directory / name).write_text(content)
    with pytest.raises(ClickheatError, match=cause):
        clickheat.train(copied_directory, "base-rate")


def test_command_replaces_directory_only_with_force(cli, shop_file, tmp_path):
    arguments = "render", shop_file, "--out", tmp_path / "maps", "--moments", "last", "--layout", "classic"
    clickheat.render(shop_file, out=tmp_path / "maps", moments="last", png=True)
    result = cli(*arguments)
    assert result.returncode == 2 and "--force" in result.stderr
    assert cli(*arguments, "--raw", "--force").returncode == 0
    assert np.load(tmp_path / "maps" / "heatmaps.npy").dtype == np.float32
    assert not (tmp_path / "maps" / "images").exists()
