from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from PIL import Image

import clickheat
from clickheat.applications.explanations import losses
from clickheat.applications.report import heatmaps


@pytest.fixture(scope="module")
def run(run_directory):
    return clickheat.load(run_directory)


def test_top_losses_command_requires_no_events(invoke_command, run_directory, tmp_path):
    image_path = tmp_path / "top_losses.png"
    stdout = invoke_command("top-losses", run_directory, "--out", image_path, "--count", 4)
    assert "New visitors in their first 5 clicks" in stdout
    assert Image.open(image_path).width > 1000


def test_top_losses_are_sorted_by_label_and_loss_with_unique_users(run):
    top_losses = clickheat.top_losses(run, count=5)
    assert top_losses["label"].tolist() == [True] * 5 + [False] * 5
    assert top_losses["user"].is_unique
    positive_probabilities = top_losses["probability"][:5]
    negative_probabilities = top_losses["probability"][5:]
    assert positive_probabilities.is_monotonic_increasing
    assert negative_probabilities.is_monotonic_decreasing

    # A positive session is represented by its last moment, not by its lowest probability.
    positive_moments = run.held_out.predictions.filter("label")
    last_moments = positive_moments.sort("time").group_by("session").last()
    assert positive_probabilities.iloc[0] == last_moments["probability"].min()
    assert positive_probabilities.iloc[0] > positive_moments["probability"].min()


def test_filters_select_highest_losses_among_matching_sessions(run):
    matching_positives = run.held_out.top_losses.filter("label", "returning", pl.col("step").is_between(2, 7))
    expected_user_ids = matching_positives["user"][:2].to_list()
    assert expected_user_ids
    top_losses = clickheat.top_losses(run, count=2, visitors="returning", clicks="3-8")
    assert set(top_losses["visitor"]) == {"returning"}
    assert top_losses["click"].between(3, 8).all()
    assert top_losses["user"][top_losses["label"]].tolist() == expected_user_ids
    assert clickheat.top_losses(run, clicks="9+")["click"].min() >= 9
    with pytest.raises(clickheat.ClickheatError, match="like 1, 2-5"):
        clickheat.top_losses(run, clicks="many")


def test_each_panel_shows_heatmap_of_its_moment(run, shop_events):
    top_losses = losses.select_top_losses(run.held_out, run.task, 2)
    renderer = run.encoder.renderer
    figure = heatmaps.plot_top_losses(top_losses, run.held_out.heatmaps, renderer, run.task, [], "")
    panels = [axes for axes in figure.axes if axes.get_title("left")]
    row_indices = heatmaps.select_top_rows(run.held_out.heatmaps[top_losses["heatmap_index"].to_numpy()], renderer)
    expected_heatmaps = run.load_examples(shop_events, top_losses.select("user", "time")).render_heatmaps()
    for axes, user_id, expected_heatmap in zip(panels, top_losses["user"], expected_heatmaps, strict=True):
        assert axes.get_title("left").startswith(user_id)
        plotted_values = axes.collections[0].get_array().filled(0)
        np.testing.assert_array_equal(plotted_values, expected_heatmap[row_indices, : renderer.layout.bin_count])


def test_loss_table_attributes_injected_loss_to_new_users(run):
    is_early_new_user = ~pl.col("returning") & (pl.col("step") < losses.EARLY_CLICK_COUNT)
    exact_probability = pl.col("label").cast(pl.Float64)
    probability = pl.when(is_early_new_user).then(0.5).otherwise(exact_probability)
    held_out = replace(run.held_out, predictions=run.held_out.predictions.with_columns(probability=probability))
    loss_table = clickheat.loss_table(replace(run, held_out=held_out)).set_index(["visitor", "clicks"])
    assert loss_table.loc[("new", "1–5"), "share_of_loss"] > 0.999
    assert loss_table["moments"].sum() == len(held_out.predictions)
    assert "100% of the loss" in losses.describe_loss(losses.compute_loss_table(held_out, run.task), run.task)


@pytest.mark.parametrize(
    ("file_name", "count", "expected_message"),
    [("top_losses.csv", 6, "in .png"), ("top_losses.png", 0, "from 1 to")],
)
def test_invalid_arguments_raise_and_write_no_files(run, tmp_path, file_name, count, expected_message):
    with pytest.raises(clickheat.ClickheatError, match=expected_message):
        clickheat.top_losses(run, tmp_path / file_name, count=count)
    assert not list(tmp_path.iterdir())
