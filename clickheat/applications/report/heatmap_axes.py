"""Plot one heatmap on matplotlib axes, with row labels, age labels and a colorbar."""

from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colorizer import Colorizer, ColorizingArtist
from matplotlib.colors import LinearSegmentedColormap, Normalize
from matplotlib.figure import Figure, SubFigure

from clickheat.applications.report.style import GRAY, format_label
from clickheat.core.durations import DAY, HOUR, MINUTE, SECOND, format_duration
from clickheat.heatmap.adaptive import AdaptiveLayout
from clickheat.heatmap.intensity import MAX_INTENSITY
from clickheat.heatmap.renderer import Renderer

EMPTY_CELL_COLOR = "#eef0f3"
INTENSITY_COLORS = colormaps["YlGnBu"](np.linspace(0.36, 1))  # omits the light end, which resembles an empty cell
INTENSITY_COLORMAP = LinearSegmentedColormap.from_list("intensity", INTENSITY_COLORS).with_extremes(
    bad=EMPTY_CELL_COLOR
)
INTENSITY_COLORIZER = Colorizer(INTENSITY_COLORMAP, Normalize(1, MAX_INTENSITY))
ROW_HEIGHT_INCHES = 0.16
PANEL_GAP = 1  # the number of blank columns between the clock panel and the click panel

# The bin edges at these ages get a tick label first, in this order.
PREFERRED_TICK_AGES = (0, HOUR, DAY, MINUTE, 7 * DAY, 5 * MINUTE, 30 * MINUTE, 12 * HOUR, 12 * SECOND)
ADAPTIVE_TICK_AGES = (0, DAY, 30 * DAY, 7 * DAY, 365 * DAY, HOUR, MINUTE, 90 * DAY)


def plot_heatmap(
    axes: Axes, values: np.ndarray, row_indices: np.ndarray, renderer: Renderer, colorizer: Colorizer, tick_count: int
) -> None:
    """Plot the rows `row_indices` of `values` as a clock panel and a click panel, with about `tick_count` x ticks.

    Masked and NaN cells have `EMPTY_CELL_COLOR`.
    """
    values = values[row_indices]
    row_count, column_count = values.shape
    bin_count = renderer.layout.bin_count
    has_click_panel = column_count > bin_count
    _plot_panel(axes, values[:, :bin_count], 0, "time ago", colorizer)
    _plot_panel(axes, values[:, bin_count:], bin_count + PANEL_GAP, "clicks back", colorizer)

    tick_labels = _select_tick_labels(renderer, column_count, tick_count)
    tick_positions = sorted(tick_labels)
    axes.set_xticks(tick_positions, [tick_labels[position] for position in tick_positions])
    row_labels = [format_label(renderer.row_labels[row_index]) for row_index in row_indices]
    axes.set_yticks(np.arange(row_count) + 0.5, row_labels)
    x_limit = column_count + PANEL_GAP if has_click_panel else column_count
    axes.set(xlim=(0, x_limit), ylim=(row_count, 0))
    axes.tick_params(labelsize=8, length=2)
    axes.tick_params("y", length=0)
    axes.spines[:].set_visible(False)


def plot_intensities(
    axes: Axes, heatmap: np.ndarray, row_indices: np.ndarray, renderer: Renderer, tick_count: int
) -> None:
    """Plot `heatmap` on the fixed intensity scale, with its zero cells masked."""
    plot_heatmap(axes, np.ma.masked_equal(heatmap, 0), row_indices, renderer, INTENSITY_COLORIZER, tick_count)


def add_colorbar(
    figure: Figure | SubFigure, colorizer: Colorizer, axes: Axes | np.ndarray, label: str, **colorbar_options: Any
) -> None:
    """Add a compact colorbar next to `axes`. `colorbar_options` are passed to `Figure.colorbar`."""
    colorbar = figure.colorbar(ColorizingArtist(colorizer), ax=axes, pad=0.015, **colorbar_options)
    colorbar.set_label(label, size=8)
    colorbar.ax.tick_params(labelsize=8, length=2)
    colorbar.ax.spines[:].set_visible(False)


def _plot_panel(axes: Axes, values: np.ndarray, x_offset: int, caption: str, colorizer: Colorizer) -> None:
    if not values.size:
        return
    row_count, column_count = values.shape
    x_edges = x_offset + np.arange(column_count + 1)
    y_edges = np.arange(row_count + 1)
    axes.pcolormesh(x_edges, y_edges, values, colorizer=colorizer, edgecolors="white", linewidth=0.4)
    axes.annotate(
        caption,
        xy=(x_edges.mean(), 0),
        xycoords=("data", "axes fraction"),
        xytext=(0, -17),
        textcoords="offset points",
        annotation_clip=False,
        ha="center",
        va="top",
        color=GRAY,
        size=8,
    )


def _select_tick_labels(renderer: Renderer, column_count: int, tick_count: int) -> dict[float, str]:
    """Return the x tick labels by position: click offsets at a fixed stride, then the ages that fit between them."""
    bin_edges = renderer.layout.bin_edges
    bin_count = renderer.layout.bin_count
    min_spacing = column_count / tick_count
    tick_labels: dict[float, str] = {}
    for click_offset in range(0, column_count - bin_count, int(min_spacing) + 1):
        column_center = bin_count + PANEL_GAP + click_offset + 0.5
        tick_labels[column_center] = str(click_offset) if click_offset else "last"

    preferred_ages = ADAPTIVE_TICK_AGES if renderer.layout.name == AdaptiveLayout.name else PREFERRED_TICK_AGES
    preferred_edge_indices = [bin_edges.index(age) for age in preferred_ages if age in bin_edges]
    for edge_index in [*preferred_edge_indices, *range(bin_count + 1)]:
        if all(abs(edge_index - position) >= min_spacing for position in tick_labels):
            tick_labels[edge_index] = format_duration(bin_edges[edge_index]) if edge_index else "now"
    return tick_labels
