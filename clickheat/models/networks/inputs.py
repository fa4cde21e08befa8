"""Convert examples to the input arrays of a network."""

from collections.abc import Sequence

import numpy as np

from clickheat.core.kernels import compile_kernel
from clickheat.dataset.examples import Examples
from clickheat.heatmap.adaptive import AdaptiveLayout
from clickheat.heatmap.intensity import MAX_INTENSITY
from clickheat.heatmap.renderer import Renderer
from clickheat.heatmap.rows import RowSchema

# Input names, as stored in ONNX graphs. Any other input is a panel of the layout: "clock" or "clicks".
HEATMAP_INPUT = "picture"
CONTEXT_INPUT = "context"
SUMMARY_INPUT = "summary"

# An empty cell has the input value 0, and any other cell NONEMPTY_OFFSET + VALUE_RANGE * intensity / MAX_INTENSITY.
NONEMPTY_OFFSET = 0.5
VALUE_RANGE = 2


def build_network_inputs(
    examples: Examples, input_names: Sequence[str], moment_slice: slice = slice(None), context: np.ndarray | None = None
) -> dict[str, np.ndarray]:
    """Return a float32 array for each of `input_names`, for the `moment_slice` of `examples`.

    The heatmap input has shape (moments, 1, rows, columns), and a panel has shape (moments, columns, rows).
    `context` is an optional precomputed `examples.encode_context()`.
    """
    renderer = examples.encoder.renderer
    heatmaps = renderer.render_heatmaps(examples.history, examples.windows.take_rows(moment_slice))
    intensities = np.ascontiguousarray(heatmaps.transpose(0, 2, 1))  # (moments, columns, rows)
    inputs = {}
    for name in input_names:
        if name == CONTEXT_INPUT:
            if context is None:
                context = examples.encode_context()
            inputs[name] = context[moment_slice]
        elif name == SUMMARY_INPUT:
            inputs[name] = _build_summary(intensities, renderer)
        elif name == HEATMAP_INPUT:
            values = _convert_columns(intensities, slice(0, intensities.shape[1]))
            inputs[name] = values.transpose(0, 2, 1)[:, None]
        else:
            inputs[name] = _convert_columns(intensities, renderer.layout.panels[name])
    return inputs


def to_intensities(input_values: np.ndarray) -> np.ndarray:
    """Convert the `input_values` of a heatmap back to intensities."""
    return ((input_values - NONEMPTY_OFFSET) * (MAX_INTENSITY / VALUE_RANGE)).round().clip(0, MAX_INTENSITY)


def _convert_columns(intensities: np.ndarray, columns: slice) -> np.ndarray:
    """Return the input values of some `columns` of `intensities`, which has shape (moments, columns, rows)."""
    moment_count, column_count, row_count = intensities.shape
    flat_intensities = intensities.reshape(moment_count, column_count * row_count)
    values = _convert_intensities(flat_intensities, columns.start * row_count, columns.stop * row_count)
    return values.reshape(moment_count, columns.stop - columns.start, row_count)


@compile_kernel()
def _convert_intensities(flat_intensities: np.ndarray, begin: int, end: int) -> np.ndarray:
    """Return the input values of `flat_intensities[:, begin:end]`."""
    values = np.empty((len(flat_intensities), end - begin), np.float32)
    for moment_index in range(len(values)):
        moment_intensities = flat_intensities[moment_index, begin:end]
        moment_values = values[moment_index]
        for cell_index in range(len(moment_values)):
            intensity = np.float32(moment_intensities[cell_index])
            offset = np.float32(NONEMPTY_OFFSET) if intensity > 0 else np.float32(0)
            moment_values[cell_index] = intensity * np.float32(VALUE_RANGE / MAX_INTENSITY) + offset
    return values


def _build_summary(intensities: np.ndarray, renderer: Renderer) -> np.ndarray:
    """Return the summary input, which is a single column of zeros if the layout has no click panel.

    A network could learn the summary from the heatmaps, but not from the few conversions of a small dataset.
    """
    click_panel = renderer.layout.panels.get("clicks")
    if click_panel is None:
        return np.zeros((len(intensities), 1), np.float32)
    if isinstance(renderer.layout, AdaptiveLayout):
        return _summarize_totals(intensities, click_panel.start, renderer.rows)
    session_row = renderer.row_index["all events so far"]
    first_item_row = renderer.row_index["item seen before"]
    return _summarize_item_rows(intensities, click_panel.start, session_row, first_item_row)


def _summarize_totals(intensities: np.ndarray, last_click_column: int, schema: RowSchema) -> np.ndarray:
    """Return the oldest bin, which has the totals, and the last click.

    The pages' rows are omitted. They are sparse and go out of use, and a network overfits them once standardized.
    """
    page_rows = np.arange(len(schema.event_names), len(schema.counted_row_names))
    columns = intensities[:, last_click_column - 1 : last_click_column + 1]
    columns = np.delete(columns, [*page_rows, *(page_rows + len(schema.counted_row_names))], axis=2)
    return columns.reshape(len(columns), 2 * columns.shape[2]).astype(np.float32)


@compile_kernel()
def _summarize_item_rows(
    intensities: np.ndarray, last_click_column: int, session_row: int, first_item_row: int
) -> np.ndarray:
    """Return the rows from `first_item_row` on: their intensity at the last click, then their session mean.

    `session_row` is nonzero in the click columns of the open session.
    """
    moment_count, column_count, row_count = intensities.shape
    item_row_count = row_count - first_item_row
    summary = np.zeros((moment_count, 2 * item_row_count), np.float32)
    for moment_index in range(moment_count):
        column = last_click_column
        while column < column_count and intensities[moment_index, column, session_row]:
            for row in range(item_row_count):
                summary[moment_index, item_row_count + row] += intensities[moment_index, column, first_item_row + row]
            column += 1
        click_count = column - last_click_column
        for row in range(item_row_count):
            summary[moment_index, row] = intensities[moment_index, last_click_column, first_item_row + row]
            summary[moment_index, item_row_count + row] /= max(click_count, 1)
    return summary
