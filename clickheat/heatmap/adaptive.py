"""The fine layout of a task that the user states, with the bins of that task and rows for long-term habits."""

from typing import Self

import numpy as np

from clickheat.core.threads import map_slices
from clickheat.data.timeline.timeline import MomentWindows
from clickheat.heatmap.activity_kernel import ACTIVITY_ROWS, fill_activity_rows
from clickheat.heatmap.fine import CLICK_COUNT, STANDARD_ROWS, FineLayout
from clickheat.heatmap.fine_kernel import fill_fine_values
from clickheat.heatmap.history import EventHistory
from clickheat.heatmap.intensity import quantize_log_scale
from clickheat.heatmap.layout import IntensityScales
from clickheat.heatmap.rows import RowSchema
from clickheat.heatmap.signals import list_label_signal_names

MOMENTS_PER_CHUNK = 128  # their raw values stay in the CPU cache between the kernels


class AdaptiveLayout(FineLayout):
    """The fine layout's counts and standard rows, followed by ACTIVITY_ROWS, label signals and measures."""

    name = "adaptive"

    @classmethod
    def from_bin_edges(cls, bin_edges: tuple[int, ...]) -> Self:
        """Build the layout whose clock panel has `bin_edges`."""
        return cls(lookback=bin_edges[-1], bin_edges=bin_edges, click_count=CLICK_COUNT)

    def list_row_names(self, schema: RowSchema) -> list[str]:
        return [
            *schema.counted_row_names,
            *schema.cumulative_row_names,
            *STANDARD_ROWS,
            *ACTIVITY_ROWS,
            *list_label_signal_names(schema.label_signal_keys),
            *schema.measures,
        ]

    def fill_heatmaps(
        self, schema: RowSchema, history: EventHistory, windows: MomentWindows, scales: IntensityScales | None
    ) -> np.ndarray:
        row_names = self.list_row_names(schema)
        positions = self.find_row_positions(schema)
        first_activity_row = row_names.index(ACTIVITY_ROWS[0])
        bin_edges = np.array(self.bin_edges)
        moment_count = len(windows.cutoff_time)
        heatmaps = np.zeros((moment_count, self.column_count, len(row_names)), np.uint8 if scales else np.float32)

        def fill_chunk(chunk: slice) -> None:
            chunk_windows = windows.take_rows(chunk)
            raw_values = np.zeros(heatmaps[chunk].shape, np.float32) if scales else heatmaps[chunk]
            fill_fine_values(history, chunk_windows, bin_edges, positions, raw_values)
            fill_activity_rows(history, chunk_windows, bin_edges, raw_values[:, :, first_activity_row:])
            if scales:
                quantize_log_scale(raw_values, scales.log_min.T.ravel(), scales.slope.T.ravel(), heatmaps[chunk])

        map_slices(fill_chunk, moment_count, MOMENTS_PER_CHUNK)
        return heatmaps.swapaxes(1, 2)
