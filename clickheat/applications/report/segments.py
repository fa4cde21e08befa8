"""The segment figures and template variables, for `segments.html` and for the run report."""

from functools import partial
from typing import Any

import numpy as np
import polars as pl
from matplotlib.colorizer import Colorizer
from matplotlib.colors import LinearSegmentedColormap, PowerNorm
from matplotlib.figure import Figure

from clickheat.applications.report.heatmap_axes import (
    EMPTY_CELL_COLOR,
    INTENSITY_COLORMAP,
    ROW_HEIGHT_INCHES,
    add_colorbar,
    plot_heatmap,
)
from clickheat.applications.report.heatmaps import select_top_rows
from clickheat.applications.report.style import (
    CONTENT_WIDTH_INCHES,
    PALETTE,
    format_label,
    make_figure,
    use_report_style,
)
from clickheat.applications.segments.profiles import SegmentProfiles
from clickheat.core.durations import DAY, format_duration
from clickheat.core.objectives import Objective
from clickheat.data.timeline.days import to_datetime
from clickheat.heatmap.renderer import Renderer

# Mean intensities are continuous, so this colormap starts at the color of an empty cell.
MEAN_INTENSITY_COLORS = [EMPTY_CELL_COLOR, *INTENSITY_COLORMAP(np.linspace(0, 1, 4))]
MEAN_INTENSITY_COLORMAP = LinearSegmentedColormap.from_list("mean_intensity", MEAN_INTENSITY_COLORS)
MAX_POINTS_PER_SEGMENT = 600
MAX_LEGEND_NAME_LENGTH = 64
LEGEND_WRAP_COUNT = 17  # the legend gains a column at each multiple of this many segments

# The lengths 7 and 5 are coprime, so the first 35 segments have distinct combinations of color and marker.
SEGMENT_COLORS = PALETTE[:7]
SEGMENT_MARKERS = "o^sDv"


def build_segments_context(profiles: SegmentProfiles) -> dict[str, Any]:
    """Return the value of the variable `segments` in the template `segments_section.html`."""
    heatmap_figures = _plot_mean_heatmaps(profiles.mean_heatmaps, profiles.renderer)
    profile_rows = []
    for profile, heatmap_figure in zip(profiles.table.to_dicts(), heatmap_figures, strict=True):
        characteristics = profiles.traits.filter(segment=profile["segment"]).to_dicts()
        profile_rows.append(profile | {"characteristics": characteristics, "heatmap_figure": heatmap_figure})
    lapsed_after_us = profiles.segmentation.lapsed_after_us
    task = profiles.task
    context = {
        "task": task,
        "profiles": profile_rows,
        "projection_figure": _plot_projection(profiles.members.drop_nulls("x"), task.is_conversion),
        "assigned_user_count": len(profiles.members),
        "user_count": profiles.user_count,
        "silhouettes": profiles.segmentation.silhouettes,
        "lapsed_after_days": lapsed_after_us / DAY if lapsed_after_us else None,
        "outcome_start": to_datetime(profiles.outcome_start_us),
    }
    if task.is_conversion:
        return context | {"has_spend": profiles.table["spent_later"].is_not_null().any()}
    return context | {
        "format_mean": partial(format_mean, objective=task.objective),
        "missing_outcome_reason": profiles.missing_outcome_reason,
        "history": format_duration(profiles.history_us),
        "lookback": format_duration(task.max_event_age),
    }


def format_mean(value: float | None, objective: Objective) -> str:
    """Format a mean label or prediction: a percentage for classes, and at least three significant digits otherwise."""
    if value is None:
        return "–"
    if objective.is_classification:
        return f"{value:.1%}" if value >= 0.01 else f"{value:.2%}"
    return f"{value:,.0f}" if abs(value) >= 99.95 else f"{value:#.3g}"


@use_report_style()
def _plot_mean_heatmaps(mean_heatmaps: np.ndarray, renderer: Renderer) -> list[Figure]:
    """Return a figure per segment, all with the same rows and color scale."""
    row_indices = select_top_rows(mean_heatmaps, renderer)
    max_intensity = max(mean_heatmaps[:, row_indices].max(), 1)
    colorizer = Colorizer(MEAN_INTENSITY_COLORMAP, PowerNorm(gamma=0.5, vmin=0, vmax=max_intensity))
    figure_height = 0.6 + ROW_HEIGHT_INCHES * max(len(row_indices), 6)
    figures = []
    for mean_heatmap in mean_heatmaps:
        figure = make_figure(5.4, figure_height)
        axes = figure.subplots()
        plot_heatmap(axes, mean_heatmap, row_indices, renderer, colorizer, tick_count=9)
        add_colorbar(figure, colorizer, axes, "mean intensity")
        figures.append(figure)
    return figures


@use_report_style()
def _plot_projection(members: pl.DataFrame, is_conversion: bool) -> Figure:
    """Plot the first two principal components of the embeddings, with each segment's number at its median."""
    figure = make_figure(CONTENT_WIDTH_INCHES, 4.6)
    axes = figure.subplots()
    for (segment_number, name), points in members.sort("segment").group_by("segment", "name", maintain_order=True):
        x_values, y_values = points.head(MAX_POINTS_PER_SEGMENT).select("x", "y").to_numpy().T
        color = SEGMENT_COLORS[(segment_number - 1) % len(SEGMENT_COLORS)]
        marker = SEGMENT_MARKERS[(segment_number - 1) % len(SEGMENT_MARKERS)]
        label = f"{segment_number}. {format_label(name, MAX_LEGEND_NAME_LENGTH)}"
        axes.scatter(x_values, y_values, s=11, c=color, marker=marker, alpha=0.55, linewidths=0, label=label)
        median_x = float(np.median(x_values))
        median_y = float(np.median(y_values))
        box_style = {"boxstyle": "circle", "facecolor": "white", "edgecolor": color, "linewidth": 1.5}
        axes.text(median_x, median_y, str(segment_number), ha="center", va="center", bbox=box_style)
    noun = "Visitors" if is_conversion else "Users"
    axes.set(
        title=f"{noun} who behave alike lie close together (up to {MAX_POINTS_PER_SEGMENT} of each segment)",
        xlabel="first principal component of the embedding (no unit)",
        ylabel="second component (no unit)",
    )
    legend_column_count = 1 + members["segment"].n_unique() // LEGEND_WRAP_COUNT
    # At the top, an outcome's longer names would overlap the title.
    location: Any = "outside right upper" if is_conversion else "outside right center"
    figure.legend(loc=location, markerscale=2, ncols=legend_column_count)
    return figure
