"""The compiled kernels that fill classic heatmaps. Counts are exact for any number of events per user."""

import numpy as np

from clickheat.core.kernels import compile_kernel
from clickheat.data.timeline.timeline import MomentWindows, find_upper_bound
from clickheat.heatmap.history import EventHistory
from clickheat.heatmap.measures import fill_measures

# If a user has more events than this, bins are counted from prefix sums. Otherwise the time to render all of a user's
# moments would be quadratic in their number of events.
MAX_SCANNED_EVENTS = 2000
BLOCK_SIZE = 64  # the number of events between two prefix sums


def compute_prefix_sums(history: EventHistory, windows: MomentWindows, row_count: int) -> np.ndarray:
    """Return each row's event count before the start of each block, as an array of (blocks, `row_count`).

    If no moment in `windows` needs prefix sums, the result is a placeholder that covers no events.
    """
    event_counts = windows.end - history.user_offsets[windows.user_index]
    is_needed = event_counts.max(initial=0) > MAX_SCANNED_EVENTS
    event_rows = history.event_row if is_needed else history.event_row[:0]
    return _accumulate_blocks(event_rows, history.multiplicity, row_count)


@compile_kernel()
def _accumulate_blocks(event_rows: np.ndarray, counts: np.ndarray, row_count: int) -> np.ndarray:
    prefix_sums = np.zeros((len(event_rows) // BLOCK_SIZE + 2, row_count), np.int64)
    for event_index, row in enumerate(event_rows):
        block_index = event_index // BLOCK_SIZE
        if event_index % BLOCK_SIZE == 0:
            prefix_sums[block_index + 1] = prefix_sums[block_index]
        if row >= 0:
            prefix_sums[block_index + 1, row] += counts[event_index]
    return prefix_sums


@compile_kernel()
def fill_classic_counts(
    history: EventHistory, prefix_sums: np.ndarray, windows: MomentWindows, bin_edges: np.ndarray, out: np.ndarray
) -> None:
    """Write event counts into `out`, a zeroed array of (moments, rows, bins)."""
    event_times = history.time
    event_rows = history.event_row
    bin_count = len(bin_edges) - 1
    for moment_index in range(len(out)):
        cutoff_time = windows.cutoff_time[moment_index]
        begin = history.user_offsets[windows.user_index[moment_index]]
        end = windows.end[moment_index]
        bin_index = 0
        while end > begin:  # the events begin:end remain to be counted
            while bin_index < bin_count and cutoff_time - event_times[end - 1] >= bin_edges[bin_index + 1]:
                bin_index += 1
            if bin_index == bin_count:
                break
            if end % BLOCK_SIZE == 0 and end - begin > MAX_SCANNED_EVENTS:
                # Count all blocks that lie completely inside this bin at once.
                bin_begin = find_upper_bound(event_times, begin, end, cutoff_time - bin_edges[bin_index + 1])
                first_block = (bin_begin + BLOCK_SIZE - 1) // BLOCK_SIZE
                end_block = end // BLOCK_SIZE
                if first_block < end_block:
                    for row in range(prefix_sums.shape[1]):
                        out[moment_index, row, bin_index] += prefix_sums[end_block, row] - prefix_sums[first_block, row]
                    end = first_block * BLOCK_SIZE
                    continue
            end -= 1
            if event_rows[end] >= 0:
                out[moment_index, event_rows[end], bin_index] += history.multiplicity[end]


@compile_kernel()
def fill_classic_measures(
    history: EventHistory, windows: MomentWindows, bin_edges: np.ndarray, maximum_mask: np.ndarray, out: np.ndarray
) -> None:
    """Write the measures into the last rows of `out`, an array of (moments, rows, bins)."""
    for moment_index in range(len(out)):
        cutoff_time = windows.cutoff_time[moment_index]
        begin = windows.begin[moment_index]
        end = windows.end[moment_index]
        measure_rows = out[moment_index, -len(maximum_mask) :]
        fill_measures(history, cutoff_time, begin, end, bin_edges, maximum_mask, measure_rows)
