"""The figures that explain a model with heatmaps: the top losses, one explanation, and the key signals."""

import math
import textwrap
from typing import Any

import numpy as np
import polars as pl
from matplotlib.colorizer import Colorizer
from matplotlib.colors import LinearSegmentedColormap, Normalize
from matplotlib.figure import Figure, SubFigure
from matplotlib.transforms import Bbox

from clickheat.applications.explanations.age_spans import get_age_spans
from clickheat.applications.explanations.losses import NO_EVENTS, is_underpredicted
from clickheat.applications.explanations.occlusion import Explanation, format_score
from clickheat.applications.report.heatmap_axes import (
    EMPTY_CELL_COLOR,
    INTENSITY_COLORIZER,
    ROW_HEIGHT_INCHES,
    add_colorbar,
    plot_heatmap,
    plot_intensities,
)
from clickheat.applications.report.style import (
    BLUE,
    CONTENT_WIDTH_INCHES,
    ORANGE,
    TEXT_COLOR,
    format_label,
    make_figure,
    use_report_style,
)
from clickheat.data.ingest.privacy import pseudonymize_id
from clickheat.data.timeline.days import to_datetime
from clickheat.heatmap.adaptive import AdaptiveLayout
from clickheat.heatmap.intensity import MAX_INTENSITY
from clickheat.heatmap.renderer import Renderer
from clickheat.models.held_out import AGE_COLUMN
from clickheat.tasks.task import Task

EFFECT_COLORS = [BLUE, "#fbf7ee", ORANGE]
EFFECT_COLORMAP = LinearSegmentedColormap.from_list("effect", EFFECT_COLORS).with_extremes(bad=EMPTY_CELL_COLOR)
MIN_DARK_CELL_FRACTION = 0.84  # an effect above this fraction of the color limit is labeled in white
INTENSITY_LABEL = f"intensity (1 to {MAX_INTENSITY})"
WIDE_FIGURE_INCHES = 11.5
GRID_COLUMN_COUNT = 3
MAX_ROW_COUNT = 20  # in a small heatmap and in the grid of key signals
MAX_ALWAYS_VISIBLE_ROWS = 12  # an explanation shows empty counted rows only if the layout has at most this many
MAX_HEADING_LENGTH = 115  # the characters in one line of a wide figure's heading
SUMMARY_ROWS = ("sessions", "active days", "value", "distinct items")  # of the adaptive layout, in a small heatmap


def select_top_rows(heatmaps: np.ndarray, renderer: Renderer) -> np.ndarray:
    """Return the sorted indices of up to `MAX_ROW_COUNT` event and page rows with the highest total in `heatmaps`.

    The adaptive layout also shows its `SUMMARY_ROWS` and measures, since its log may have only one event name.
    """
    row_totals = heatmaps[:, : renderer.counted_row_count].sum(axis=(0, 2), dtype=float)
    ranked_row_indices = np.argsort(-row_totals, kind="stable").tolist()
    if renderer.layout.name == AdaptiveLayout.name:
        summary_names = [name for name in (*SUMMARY_ROWS, *renderer.rows.measures) if name in renderer.row_index]
        ranked_row_indices = renderer.row_index.get_indices(summary_names) + ranked_row_indices
    return np.sort(ranked_row_indices[:MAX_ROW_COUNT])


@use_report_style()
def plot_top_losses(
    top_losses: pl.DataFrame,
    heatmaps: np.ndarray,
    renderer: Renderer,
    task: Task,
    loss_table: list[list[str]],
    table_title: str,
) -> Figure:
    """Plot a grid of underpredicted moments, one of overpredicted moments, and `loss_table` unless it is empty.

    The column `heatmap_index` of `top_losses` indexes `heatmaps`.
    """
    row_indices = select_top_rows(heatmaps[top_losses["heatmap_index"].to_numpy()], renderer)
    sides = (top_losses.filter(is_underpredicted(task)), top_losses.filter(~is_underpredicted(task)))
    moments_by_heading = {
        heading: moments for heading, moments in zip(_get_loss_headings(task), sides, strict=True) if len(moments)
    }
    # Each height, in inches, is a margin for titles plus a multiple of the row count.
    heatmap_height = 1.05 + ROW_HEIGHT_INCHES * len(row_indices)
    heights = [0.35 + _count_grid_rows(moments) * heatmap_height for moments in moments_by_heading.values()]
    if loss_table:
        heights.append(0.9 + 0.26 * len(loss_table))

    figure = make_figure(WIDE_FIGURE_INCHES, sum(heights))
    subfigures = figure.subfigures(len(heights), squeeze=False, height_ratios=heights)[:, 0]
    for subfigure, (heading, moments) in zip(subfigures, moments_by_heading.items(), strict=False):
        _add_heading(subfigure, heading)
        _plot_moment_grid(subfigure, moments, heatmaps, row_indices, renderer, task)
    if loss_table:
        _add_heading(subfigures[-1], "Where the loss sits")
        _plot_table(subfigures[-1], loss_table, table_title)
    return figure


@use_report_style()
def plot_explanation(explanation: Explanation, renderer: Renderer) -> Figure:
    """Plot the heatmap of `explanation` on the left, and its effects above its sentences on the right."""
    visible_mask = np.count_nonzero(explanation.heatmap, axis=1) > 0
    always_visible_count = renderer.counted_row_count if renderer.counted_row_count <= MAX_ALWAYS_VISIBLE_ROWS else 1
    visible_mask[:always_visible_count] = True
    row_indices = np.flatnonzero(visible_mask)
    counted_row_indices = row_indices[row_indices < renderer.counted_row_count]
    sentences = explanation.format_numbered_sentences()
    text = "\n\n".join(textwrap.fill(sentence, 68, subsequent_indent="    ") for sentence in sentences)

    # Each height, in inches, is a margin for titles plus a multiple of the row or line count.
    heatmap_height = 1.4 + ROW_HEIGHT_INCHES * len(row_indices)
    effects_height = 0.9 + 1.3 * ROW_HEIGHT_INCHES * len(counted_row_indices)
    text_height = 0.5 + 0.17 * (text.count("\n") + 1)
    figure_height = max(heatmap_height, effects_height + text_height + 1)
    figure = make_figure(WIDE_FIGURE_INCHES, figure_height)
    moment = f"{_format_user_id(explanation.user_id)} at {to_datetime(explanation.time_us):%Y-%m-%d %H:%M:%S} UTC"
    score_text = format_label(explanation.describe_score(), max_length=MAX_HEADING_LENGTH)
    _add_heading(figure, textwrap.fill(f"{moment}: {score_text}", MAX_HEADING_LENGTH))

    left_subfigure, right_subfigure = figure.subfigures(1, 2, squeeze=False, width_ratios=[1.15, 1])[0]
    axes = left_subfigure.subplots()
    plot_intensities(axes, explanation.heatmap, row_indices, renderer, tick_count=13)
    axes.set_title("The heatmap" if visible_mask.all() else "The heatmap (some empty rows left out)")
    colorbar_label = f"{INTENSITY_LABEL}; grey is empty"
    add_colorbar(left_subfigure, INTENSITY_COLORIZER, axes, colorbar_label, location="bottom", shrink=0.6)

    height_ratios = [effects_height + 0.6, figure_height - effects_height - 1]
    effects_subfigure, text_subfigure = right_subfigure.subfigures(2, height_ratios=height_ratios)
    _plot_effects(effects_subfigure, explanation, counted_row_indices, renderer)
    text_subfigure.text(0.06, 0.94, text, va="top", size=10)
    return figure


@use_report_style()
def plot_signals(effects: pl.DataFrame, renderer: Renderer, task: Task) -> Figure:
    """Plot the mean `effects` on the score, as a grid of heatmap rows by age spans."""
    row_indices = effects["row"].unique(maintain_order=True).head(MAX_ROW_COUNT).to_list()
    age_spans = get_age_spans(renderer.layout, task)
    unit_factor, unit_name = _get_effect_unit(task)
    visible_effects = effects.filter(pl.col("row").is_in(row_indices))
    visible_effects = visible_effects.select("row", "span", change=unit_factor * pl.col("change"))
    colorizer = _create_effect_colorizer(visible_effects["change"].to_numpy(), task)
    _, color_limit = colorizer.get_clim()

    figure = make_figure(CONTENT_WIDTH_INCHES, 1.2 + 0.3 * max(len(row_indices), 4))
    axes = figure.subplots()
    changes = np.full((len(row_indices), len(age_spans)), np.nan)
    for row_index, span_index, change in visible_effects.iter_rows():
        grid_row_index = row_indices.index(row_index)
        changes[grid_row_index, span_index] = change
        text_color = "white" if abs(change) > MIN_DARK_CELL_FRACTION * color_limit else TEXT_COLOR
        cell_text = _format_change(change, task)
        axes.text(span_index + 0.5, grid_row_index + 0.53, cell_text, ha="center", va="center", color=text_color)
    axes.pcolormesh(changes, colorizer=colorizer, edgecolors="white", linewidth=1.5)

    span_labels = [textwrap.fill(span.description, 14) for span in age_spans]
    row_labels = [format_label(renderer.row_labels[row_index], max_length=36) for row_index in row_indices]
    axes.set_xticks(np.arange(len(age_spans)) + 0.5, span_labels)
    axes.set_yticks(np.arange(len(row_indices)) + 0.5, row_labels)
    axes.set(ylim=(len(row_indices), 0), title="Which events move the score, by their age (grey: too rare to say)")
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
    add_colorbar(figure, colorizer, axes, f"mean change\n({unit_name})")
    return figure


def _count_grid_rows(moments: pl.DataFrame) -> int:
    return math.ceil(len(moments) / GRID_COLUMN_COUNT)


def _plot_moment_grid(
    subfigure: SubFigure,
    moments: pl.DataFrame,
    heatmaps: np.ndarray,
    row_indices: np.ndarray,
    renderer: Renderer,
    task: Task,
) -> None:
    grid_row_count = _count_grid_rows(moments)
    axes_grid = subfigure.subplots(grid_row_count, GRID_COLUMN_COUNT, squeeze=False, sharey=True)
    for axes, moment in zip(axes_grid.flat, moments.iter_rows(named=True), strict=False):
        plot_intensities(axes, heatmaps[moment["heatmap_index"]], row_indices, renderer, tick_count=9)
        axes.set_title(_format_moment_caption(moment, task), size=8.5, weight="normal")
    for unused_axes in axes_grid.flat[len(moments) :]:
        unused_axes.set_axis_off()
    add_colorbar(subfigure, INTENSITY_COLORIZER, axes_grid, INTENSITY_LABEL, aspect=14 * grid_row_count)


def _plot_table(subfigure: SubFigure, rows: list[list[str]], title: str) -> None:
    """Plot `rows` as a table. The first row is the header."""
    axes = subfigure.subplots()
    axes.set_axis_off()
    axes.set_title(title, weight="normal")
    table = axes.table(rows, cellLoc="right", edges="B", bbox=Bbox.unit())
    table.auto_set_font_size(False)
    table.auto_set_column_width(range(len(rows[0])))
    for (row_index, _), cell in table.get_celld().items():
        cell.set(edgecolor="#c5ccd4", linewidth=0.6)
        cell.set_text_props(size=8.5, weight="bold" if row_index == 0 else "normal")


def _plot_effects(subfigure: SubFigure, explanation: Explanation, row_indices: np.ndarray, renderer: Renderer) -> None:
    """Color each nonzero cell by the effect of its event group, and label the cells of ranked effects with the rank."""
    age_spans = get_age_spans(renderer.layout, explanation.task)
    unit_factor, unit_name = _get_effect_unit(explanation.task)
    changes = np.full((renderer.counted_row_count, renderer.layout.bin_count), np.nan)
    ranked_cells = []
    for row_index, span_index, change, rank in explanation.effects.select("row", "span", "change", "rank").iter_rows():
        span = age_spans[span_index]
        span_values = explanation.heatmap[row_index, span.start_column : span.end_column]
        column_indices = span.start_column + np.flatnonzero(span_values)
        changes[row_index, column_indices] = unit_factor * change
        if rank:
            ranked_cells += [(row_index, column_index, rank) for column_index in column_indices]

    axes = subfigure.subplots()
    colorizer = _create_effect_colorizer(changes, explanation.task)
    plot_heatmap(axes, changes, row_indices, renderer, colorizer, tick_count=10)
    axes.set_title("Cells that moved the score")
    for row_index, column_index, rank in ranked_cells:
        grid_row_index = np.searchsorted(row_indices, row_index)
        axes.text(column_index + 0.5, grid_row_index + 0.55, str(rank), ha="center", va="center", size=8)
    colorbar_label = f"← lowered      {unit_name}      raised →"
    add_colorbar(subfigure, colorizer, axes, colorbar_label, location="bottom", shrink=0.8)


def _format_user_id(user_id: str) -> str:
    """Return `user_id` for a title, with e-mail and IP addresses pseudonymized because figures are often forwarded."""
    return format_label(pseudonymize_id(user_id))


def _get_loss_headings(task: Task) -> tuple[str, str]:
    """Return the headings of the underpredicted and of the overpredicted moments."""
    if task.is_conversion:
        return "Missed buyers: converted, scored lowest", "False alarms: did not convert, scored highest"
    if not task.objective.is_classification:
        outcome_name = format_label(task.outcome_name)
        return (
            f"Underpredicted: {outcome_name} above the prediction",
            f"Overpredicted: {outcome_name} below the prediction",
        )
    negative_name, positive_name = map(format_label, task.class_names)
    return f"False negatives: {positive_name}, scored lowest", f"False positives: {negative_name}, scored highest"


def _format_moment_caption(moment: dict[str, Any], task: Task) -> str:
    objective = task.objective
    if task.is_conversion:
        outcome = "converted" if moment["label"] else "did not convert"
    elif objective.is_classification:
        outcome = format_label(task.class_names[moment["label"]], max_length=24)
    else:
        outcome = f"actual {format_score(moment['label'], objective)}"
    lines = [
        _format_user_id(moment["user"]),
        f"{moment['time']:%Y-%m-%d %H:%M:%S} UTC, {_describe_history(moment)}",
        f"{outcome}, {objective.score_column} {format_score(moment[objective.score_column], objective)}",
    ]
    return "\n".join(lines)


def _describe_history(moment: dict[str, Any]) -> str:
    """Return the user type and any click number of `moment`, a row from `select_top_losses`."""
    user_type = moment.get("visitor") or moment["user_type"]
    if moment.get("click") is not None:
        return f"{user_type}, click {moment['click']}"
    return NO_EVENTS if moment.get(AGE_COLUMN) is None else user_type


def _get_effect_unit(task: Task) -> tuple[int, str]:
    """Return the factor by which a change in the score is multiplied for display, and the name of the result."""
    return (100, "percentage points") if task.objective.is_classification else (1, format_label(task.outcome_name, 24))


def _format_change(change: float, task: Task) -> str:
    """Format `change`, which is in the unit of `_get_effect_unit`, with its sign."""
    if task.objective.is_classification:
        return f"{change:+.1f}" if abs(change) >= 1 else f"{change:+.2f}"
    return ("+" if change > 0 else "") + format_score(change, task.objective)


def _create_effect_colorizer(changes: np.ndarray, task: Task) -> Colorizer:
    """Return a diverging color scale that is symmetric about 0 and covers `changes`."""
    color_limit = np.nanmax(np.abs(changes), initial=0.01 * task.objective.scale)
    return Colorizer(EFFECT_COLORMAP, Normalize(-color_limit, color_limit))


def _add_heading(figure: Figure | SubFigure, text: str) -> None:
    figure.suptitle(text, x=0.005, ha="left", size=12, weight="bold")
