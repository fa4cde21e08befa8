"""Plot heatmaps in the grids of fastai's `show_batch`, `show_results` and `plot_top_losses`."""

import numpy as np
from matplotlib.axes import Axes

from clickheat.applications.report.heatmap_axes import ROW_HEIGHT_INCHES, plot_intensities
from clickheat.applications.report.style import use_report_style
from clickheat.heatmap.renderer import Renderer

MAX_ROW_COUNT = 24
AXES_WIDTH_INCHES = 5
AXES_MARGIN_INCHES = 1.1  # the height of the title and the tick labels


@use_report_style()
def show_heatmap(renderer: Renderer, heatmaps: np.ndarray, heatmap_index: int, ctx: Axes, **_: object) -> Axes:
    """Plot `heatmaps[heatmap_index]` on the axes `ctx` that fastai passes, and resize the figure to fit."""
    row_indices = _select_batch_rows(heatmaps, renderer)
    plot_intensities(ctx, heatmaps[heatmap_index], row_indices, renderer, tick_count=8)
    figure = ctx.get_figure(root=True)
    grid_spec = ctx.get_gridspec()
    if figure and grid_spec:
        axes_height = AXES_MARGIN_INCHES + ROW_HEIGHT_INCHES * len(row_indices)
        figure.set_size_inches(AXES_WIDTH_INCHES * grid_spec.ncols, axes_height * grid_spec.nrows)
        figure.set_layout_engine("constrained")
    return ctx


def _select_batch_rows(heatmaps: np.ndarray, renderer: Renderer) -> np.ndarray:
    """Return the sorted indices of the rows to show for all `heatmaps`.

    Non-empty rows have priority, then counted rows, then rows with a higher total intensity.
    """
    row_totals = heatmaps.sum(axis=(0, 2))
    derived_mask = np.arange(len(row_totals)) >= renderer.counted_row_count
    empty_mask = row_totals == 0
    ranked_row_indices = np.lexsort((-row_totals, derived_mask, empty_mask))
    return np.sort(ranked_row_indices[:MAX_ROW_COUNT])
