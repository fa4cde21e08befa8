"""The Renderer: a layout, a row schema and intensity scales, which together determine a moment's heatmap."""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress
from typing import Any, Self

import numpy as np
import polars as pl

from clickheat.core.errors import ClickheatError
from clickheat.data.timeline.item_stats import ItemStats
from clickheat.data.timeline.timeline import PURCHASE, MomentWindows, Timeline
from clickheat.heatmap.adaptive import AdaptiveLayout
from clickheat.heatmap.classic import ClassicLayout
from clickheat.heatmap.fine import CONVERSION_RATE_ROW, FineLayout
from clickheat.heatmap.history import EventHistory, find_previous_occurrences
from clickheat.heatmap.intensity import MAX_INTENSITY
from clickheat.heatmap.layout import IntensityScales, Layout
from clickheat.heatmap.measures import extract_measure_values
from clickheat.heatmap.rows import RowIndex, RowSchema
from clickheat.heatmap.signals import compute_label_signals, compute_signals

LAYOUTS: dict[str, type[FineLayout | ClassicLayout]] = {"fine": FineLayout, "classic": ClassicLayout}
STORED_LAYOUTS = LAYOUTS | {AdaptiveLayout.name: AdaptiveLayout}
SCALE_SAMPLE_SIZE = 8000  # the maximum number of moments that the scales are fitted on
SCALE_QUANTILES = (0.002, 0.998)  # the quantiles of a row's non-empty cells that map to the extreme intensities
MIN_SCALE_RATIO = 4.0  # the minimum of scale_max / scale_min


def make_layout(name: str, lookback: int | None = None, bins: str | None = None) -> Layout:
    """Build the layout called `name` from `lookback`, in microseconds, and the text of `--bins`."""
    if name not in LAYOUTS:
        raise ClickheatError(f"--layout cannot be {name!r}. Choose {' or '.join(LAYOUTS)}.")
    return LAYOUTS[name].from_options(lookback, bins)


@dataclass(frozen=True)
class Renderer:
    """Renders heatmaps with exactly the rows in `row_index`, even if a later release adds rows to the layout."""

    layout: Layout
    rows: RowSchema
    row_index: RowIndex
    scale_min: list[list[float]] | None = None  # (rows, panels): the raw value that maps to intensity 1
    scale_max: list[list[float]] | None = None  # (rows, panels): the raw value that maps to MAX_INTENSITY

    @classmethod
    def from_layout(cls, layout: Layout, rows: RowSchema) -> Self:
        """Return a renderer for all rows of `layout`. Call `fit_scales` before `render_heatmaps`."""
        return cls(layout, rows, RowIndex(layout.list_row_names(rows)))

    @cached_property
    def row_labels(self) -> list[str]:
        """The display label of each row."""
        return [self.rows.format_label(name) for name in self.row_index]

    @property
    def counted_row_count(self) -> int:
        """The number of event and page rows, which are the first rows of a heatmap."""
        return len(self.rows.counted_row_names)

    @property
    def shape(self) -> tuple[int, int]:
        """The number of rows and columns of one heatmap."""
        return len(self.row_index), self.layout.column_count

    def build_history(self, events: pl.DataFrame, timeline: Timeline, stats: ItemStats | None) -> EventHistory:
        """Return the kernel input for `timeline`, which indexes `events`. If `stats` is None, all signals are 0."""
        if self.rows.label_signal_keys:
            signals = compute_label_signals(timeline, stats, self.rows.label_signal_keys)
        else:
            signals = compute_signals(timeline, stats, self.rows.signal_keys)
        return EventHistory(
            user_offsets=timeline.user_offsets,
            time=timeline.time,
            event_row=self.rows.map_events_to_rows(timeline),
            page_row=self.rows.map_pages_to_rows(timeline),
            role_code=timeline.role_code,
            value=timeline.value,
            multiplicity=timeline.multiplicity,
            previous_index=find_previous_occurrences(timeline),
            signals=signals,
            measures=extract_measure_values(self.rows.measures, events, timeline),
        )

    def drop_empty_rows(self, history: EventHistory, training_windows: MomentWindows) -> Self:
        """Return a renderer without the derived rows that are empty in a sample of `training_windows`.

        The rows about purchases are also dropped if `history` has none.
        """
        has_values = self._render_sample(history, training_windows).any(axis=(0, 2))
        has_values[: 2 * self.counted_row_count] = True
        has_values[self.row_index[CONVERSION_RATE_ROW]] = (history.role_code == PURCHASE).any()
        return replace(self, row_index=RowIndex(compress(self.row_index, has_values)))

    def fit_scales(self, history: EventHistory, training_windows: MomentWindows) -> Self:
        """Return a renderer whose scales are fitted to the non-empty cells of a sample of `training_windows`.

        Each row has a separate scale in each panel, so that a rare event can be as bright as a frequent one.
        """
        raw_values = self._render_sample(history, training_windows)
        scale_shape = (len(self.row_index), 2)  # stored scales have two panels, even if the layout has only one
        scale_min = np.ones(scale_shape)
        scale_max = np.full(scale_shape, MIN_SCALE_RATIO)
        for panel_index, columns in enumerate(self.layout.panels.values()):
            for row in self.row_index.values():
                magnitudes = np.abs(raw_values[:, row, columns])
                nonzero_magnitudes = magnitudes[magnitudes > 0]
                if len(nonzero_magnitudes):
                    lower_quantile, upper_quantile = np.quantile(nonzero_magnitudes, SCALE_QUANTILES, method="nearest")
                    scale_min[row, panel_index] = lower_quantile
                    scale_max[row, panel_index] = max(upper_quantile, MIN_SCALE_RATIO * scale_min[row, panel_index])
        return replace(self, scale_min=scale_min.tolist(), scale_max=scale_max.tolist())

    def render_raw_values(self, history: EventHistory, windows: MomentWindows) -> np.ndarray:
        """Return the unscaled cell values for `windows`, as a float32 array of (moments, rows, columns)."""
        return self.layout.fill_heatmaps(self.rows, history, windows, None)[:, self._row_indexer]

    def render_heatmaps(self, history: EventHistory, windows: MomentWindows) -> np.ndarray:
        """Return the intensities for `windows`, as a uint8 array of (moments, rows, columns)."""
        return self.layout.fill_heatmaps(self.rows, history, windows, self._scales)[:, self._row_indexer]

    def to_json(self) -> dict[str, Any]:
        """Return the JSON object that is stored in model.json and layout.json."""
        return {
            "layout": self.layout.to_json(),
            "rows": self.rows.to_json(),
            "low": self.scale_min,
            "high": self.scale_max,
            "row_labels": self.row_labels,
            "column_labels": self.layout.column_labels,
        }

    @classmethod
    def from_json(cls, json_data: dict[str, Any]) -> Self:
        """Restore an instance from the result of `to_json`."""
        schema = RowSchema.from_json(json_data["rows"])
        layout = STORED_LAYOUTS[json_data["layout"]["name"]].from_json(json_data["layout"])
        # Only labels are stored. The counted and cumulative rows come first; every other row's label is its name.
        prefixed_names = {*schema.counted_row_names, *schema.cumulative_row_names}
        row_names = [name for name in layout.list_row_names(schema) if name in prefixed_names]
        row_names += json_data["row_labels"][len(row_names) :]
        return cls(layout, schema, RowIndex(row_names), scale_min=json_data["low"], scale_max=json_data["high"])

    def _render_sample(self, history: EventHistory, windows: MomentWindows) -> np.ndarray:
        stride = len(windows.cutoff_time) // SCALE_SAMPLE_SIZE + 1
        return self.render_raw_values(history, windows.take_rows(slice(None, None, stride)))

    @cached_property
    def _row_indexer(self) -> list[int] | slice:
        """The indexer that selects this renderer's rows from all rows of the layout."""
        layout_row_index = RowIndex(self.layout.list_row_names(self.rows))
        return layout_row_index.get_indexer(self.row_index)

    @cached_property
    def _scales(self) -> IntensityScales:
        """The scale of each cell, for all rows of the layout."""
        assert self.scale_min and self.scale_max, "call fit_scales() first"
        panel_by_column = (np.arange(self.layout.column_count) >= self.layout.bin_count).astype(int)
        log_min = np.log2(self.scale_min)[:, panel_by_column]
        log_max = np.log2(self.scale_max)[:, panel_by_column]
        shape = (len(self.layout.list_row_names(self.rows)), self.layout.column_count)
        # The fine kernel reads the scales in column-major order.
        scales = IntensityScales(np.zeros(shape, np.float32, order="F"), np.zeros(shape, np.float32, order="F"))
        scales.log_min[self._row_indexer] = log_min
        scales.slope[self._row_indexer] = (MAX_INTENSITY - 1) / (log_max - log_min)
        return scales
