"""The classic layout: one row per event name and one column per age bin.

>>> ClassicLayout.from_options().column_count
41
>>> ClassicLayout.from_options(bins="30m:1h,1d:2d").column_labels
['0s to 30m', '30m to 1h', '1h to 1d', '1d to 2d']
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple, Self

import numpy as np

from clickheat.core.durations import DAY, HOUR, MINUTE, parse_duration
from clickheat.core.errors import ClickheatError
from clickheat.core.threads import THREAD_COUNT, map_slices
from clickheat.data.timeline.timeline import MomentWindows
from clickheat.heatmap.classic_kernel import compute_prefix_sums, fill_classic_counts, fill_classic_measures
from clickheat.heatmap.history import EventHistory
from clickheat.heatmap.intensity import quantize_log_scale
from clickheat.heatmap.layout import MOMENTS_PER_CHUNK, IntensityScales, Layout
from clickheat.heatmap.measures import compute_maximum_mask
from clickheat.heatmap.rows import RowSchema


class BinRange(NamedTuple):
    """Consecutive bins of equal width, which start where the previous range ends."""

    width_us: int
    max_age_us: int


DEFAULT_BIN_RANGES = (BinRange(5 * MINUTE, HOUR), BinRange(HOUR, DAY), BinRange(DAY, 7 * DAY))
MAX_COLUMNS = 400
RAW_CHUNKS_PER_THREAD = 8  # raw values need no temporary buffer, so their chunks can be large


class ClassicLayout(Layout):
    """A clock panel of exact event counts, followed by one row per measure."""

    name = "classic"
    counts_only = True

    @classmethod
    def from_options(cls, lookback: int | None = None, bins: str | None = None) -> Self:
        """Build the layout from `lookback`, in microseconds, and the text of `--bins`."""
        bin_ranges = _parse_bin_ranges(bins) if bins else DEFAULT_BIN_RANGES
        bin_edges = _compute_bin_edges(bin_ranges, lookback)
        return cls(lookback=bin_edges[-1], bin_edges=bin_edges)

    def list_row_names(self, schema: RowSchema) -> list[str]:
        return [*schema.counted_row_names, *schema.measures]

    def fill_heatmaps(
        self, schema: RowSchema, history: EventHistory, windows: MomentWindows, scales: IntensityScales | None
    ) -> np.ndarray:
        bin_edges = np.array(self.bin_edges)
        prefix_sums = compute_prefix_sums(history, windows, len(schema.counted_row_names))
        maximum_mask = compute_maximum_mask(schema.measures)
        moment_count = len(windows.cutoff_time)
        shape = (moment_count, len(self.list_row_names(schema)), self.column_count)
        heatmaps = np.zeros(shape, np.uint8 if scales else np.float32)

        def fill_chunk(chunk: slice) -> None:
            chunk_windows = windows.take_rows(chunk)
            raw_values = np.zeros(heatmaps[chunk].shape, np.float32) if scales else heatmaps[chunk]
            fill_classic_counts(history, prefix_sums, chunk_windows, bin_edges, raw_values)
            if schema.measures:
                fill_classic_measures(history, chunk_windows, bin_edges, maximum_mask, raw_values)
            if scales:
                quantize_log_scale(raw_values, scales.log_min.ravel(), scales.slope.ravel(), heatmaps[chunk])

        chunk_size = MOMENTS_PER_CHUNK
        if scales is None:
            chunk_size = max(chunk_size, moment_count // (RAW_CHUNKS_PER_THREAD * THREAD_COUNT))
        map_slices(fill_chunk, moment_count, chunk_size)
        return heatmaps


def _parse_bin_ranges(text: str) -> list[BinRange]:
    pairs = [entry.split(":") for entry in text.split(",")]
    if any(len(pair) != 2 for pair in pairs):
        raise ClickheatError(f"Cannot parse --bins {text!r}. Pass WIDTH:MAX_AGE pairs, such as 5m:1h,1h:1d,1d:7d.")
    bin_ranges = [BinRange(parse_duration(width), parse_duration(max_age)) for width, max_age in pairs]
    if any(previous.max_age_us >= current.max_age_us for previous, current in pairwise(bin_ranges)):
        raise ClickheatError(f"In --bins {text}, each maximum age must be greater than the previous one.")
    return bin_ranges


def _compute_bin_edges(bin_ranges: Sequence[BinRange], lookback_us: int | None) -> tuple[int, ...]:
    """Return the edges of `bin_ranges`, each aligned to a multiple of its bin width.

    A shorter `lookback_us` truncates the ranges, and a longer one extends the last range.
    """
    *leading_ranges, last_range = bin_ranges
    lookback_us = lookback_us or last_range.max_age_us
    bin_edges = [0]
    for width_us, max_age_us in (*leading_ranges, BinRange(last_range.width_us, lookback_us)):
        range_end = min(max_age_us, lookback_us)
        while bin_edges[-1] < range_end:
            next_multiple = (bin_edges[-1] // width_us + 1) * width_us
            bin_edges.append(min(next_multiple, range_end))
            if len(bin_edges) > MAX_COLUMNS + 1:
                raise ClickheatError(
                    f"The layout would have more than {MAX_COLUMNS} columns. Widen --bins or shorten --lookback."
                )
    return tuple(bin_edges)
