"""The fine layout: a clock panel whose bins widen from one second to weeks, and a panel of the latest clicks.

>>> layout = FineLayout.from_options()
>>> layout.column_labels[:2]
['0s to 1s', '1s to 3s']
>>> layout.column_count
32
"""

from functools import lru_cache
from typing import Self

import numpy as np

from clickheat.core.durations import DAY, HOUR, MINUTE, SECOND
from clickheat.core.errors import ClickheatError
from clickheat.core.threads import map_slices
from clickheat.data.timeline.timeline import MomentWindows
from clickheat.heatmap.fine_kernel import RowPositions, StandardRows, fill_fine_intensities, fill_fine_values
from clickheat.heatmap.history import EventHistory
from clickheat.heatmap.layout import MOMENTS_PER_CHUNK, IntensityScales, Layout
from clickheat.heatmap.measures import compute_maximum_mask
from clickheat.heatmap.rows import RowIndex, RowSchema
from clickheat.heatmap.signals import list_label_signal_names, list_signal_names

BIN_EDGES_US = (
    *(seconds * SECOND for seconds in (0, 1, 3, 6, 12, 25, 50, 90)),
    *(minutes * MINUTE for minutes in (3, 5, 10, 20, 30)),
    *(hours * HOUR for hours in (1, 3, 8)),
    *(days * DAY for days in (1, 2, 4, 7, 14, 30, 60, 120, 240)),
)
CLICK_COUNT = 12
DEFAULT_LOOKBACK_US = 7 * DAY
MIN_HISTORY_US = 30 * DAY
CONVERSION_RATE_ROW = "share of sessions that bought"
# Runs store these row names. They are in the order of the fields of `StandardRows`.
STANDARD_ROWS = [
    "all events",
    "all events so far",
    "sessions",
    "sessions so far",
    "pause",
    "dwell time",
    "value",
    "distinct items",
    "item seen before",
    "item in cart",
    "item bought before",
    CONVERSION_RATE_ROW,
]
CATEGORY_HISTORY_ROWS = ["category seen before", "category in cart", "category bought before"]


class FineLayout(Layout):
    """The default layout. `fine_kernel` defines what each row contains in each panel."""

    name = "fine"
    counts_only = False

    @classmethod
    def from_options(cls, lookback: int | None = None, bins: str | None = None) -> Self:
        """Build the layout for `lookback`, in microseconds. The last bin holds the events older than `lookback`."""
        if bins:
            raise ClickheatError("--bins applies only to the classic layout. Pass --layout classic, or omit --bins.")
        lookback = lookback or DEFAULT_LOOKBACK_US
        history_us = max(MIN_HISTORY_US, 2 * lookback)
        inner_edges = [edge for edge in BIN_EDGES_US if edge < lookback]
        return cls(lookback=lookback, bin_edges=(*inner_edges, lookback, history_us), click_count=CLICK_COUNT)

    def list_row_names(self, schema: RowSchema) -> list[str]:
        return [
            *schema.counted_row_names,
            *schema.cumulative_row_names,
            *STANDARD_ROWS,
            *list_item_row_names(schema),
            *schema.measures,
        ]

    def find_row_positions(self, schema: RowSchema) -> RowPositions:
        """Return the row indices that the kernel writes to."""
        row_names = tuple(self.list_row_names(schema))
        signal_names = (*list_signal_names(schema.signal_keys), *list_label_signal_names(schema.label_signal_keys))
        return _find_row_positions(row_names, len(schema.counted_row_names), signal_names, tuple(schema.measures))

    def fill_heatmaps(
        self, schema: RowSchema, history: EventHistory, windows: MomentWindows, scales: IntensityScales | None
    ) -> np.ndarray:
        row_names = self.list_row_names(schema)
        positions = self.find_row_positions(schema)
        bin_edges = np.array(self.bin_edges)
        moment_count = len(windows.cutoff_time)
        shape = (moment_count, self.column_count, len(row_names))  # the kernel writes column-major heatmaps
        heatmaps = np.empty(shape, np.uint8) if scales else np.zeros(shape, np.float32)

        def fill_chunk(chunk: slice) -> None:
            chunk_windows = windows.take_rows(chunk)
            if scales is None:
                fill_fine_values(history, chunk_windows, bin_edges, positions, heatmaps[chunk])
            else:
                log_min = scales.log_min.T.ravel()
                slope = scales.slope.T.ravel()
                fill_fine_intensities(history, chunk_windows, bin_edges, positions, log_min, slope, heatmaps[chunk])

        map_slices(fill_chunk, moment_count, MOMENTS_PER_CHUNK)
        return heatmaps.swapaxes(1, 2)


def list_item_row_names(schema: RowSchema) -> list[str]:
    """Return the names of the rows that exist only if the training events have items or categories."""
    row_names = list_signal_names(schema.signal_keys)
    if "category" in schema.signal_keys:
        return row_names + CATEGORY_HISTORY_ROWS
    return row_names


@lru_cache(maxsize=8)
def _find_row_positions(
    row_names: tuple[str, ...], counted_row_count: int, signal_names: tuple[str, ...], measures: tuple[str, ...]
) -> RowPositions:
    row_index = RowIndex(row_names)
    signal_rows = row_index.get_indices(signal_names)
    view_row, cart_row, purchase_row = (row_index.get(name, -1) for name in CATEGORY_HISTORY_ROWS)
    return RowPositions(
        counted_row_count=counted_row_count,
        standard_rows=StandardRows(*row_index.get_indices(STANDARD_ROWS)),
        first_signal_row=min(signal_rows, default=-1),
        category_rows=(view_row, cart_row, purchase_row),
        maximum_mask=compute_maximum_mask(measures),
    )
