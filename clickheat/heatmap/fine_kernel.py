"""The compiled kernel that fills fine heatmaps. Training, batch scoring and the server all use it.

| Rows       | Clock panel, per age bin             | Click panel, per click                           |
| ---------- | ------------------------------------ | ------------------------------------------------ |
| counted    | event count                          | event count                                      |
| cumulative | event count up to that age           | event count in the open session up to that click |
| standard   | see `StandardRows`                   | see `StandardRows`                               |
| signals    | maximum over the events' items       | maximum over the events' items                   |
| category   | empty                                | the user's earlier events in the same category   |
| measures   | sum or maximum of an event column    | sum or maximum of an event column                |

In every function, `begin:end` is the range of events that one moment may read, and `grid` is that moment's heatmap of
(rows, columns). A session is *open* if its latest event is at most SESSION_TIMEOUT before the moment.

Inner loops use unsigned indices, which Numba does not check for negative values. `_nrt=False` disables reference
counting, which would take a third of the time; a function compiled with it cannot allocate arrays.
"""

from typing import NamedTuple

import numpy as np
from numpy import uint64

from clickheat.core.durations import SECOND
from clickheat.core.kernels import compile_kernel
from clickheat.data.ingest.events import SESSION_TIMEOUT
from clickheat.data.timeline.timeline import CART, MAX_VALUE, PURCHASE, MomentWindows
from clickheat.heatmap.history import CATEGORY_KEY, ITEM_KEY, NO_ID, EventHistory
from clickheat.heatmap.intensity import quantize_log_scale
from clickheat.heatmap.measures import fill_measures

QUANTIZATION_BATCH_SIZE = 8  # the raw values of this many heatmaps fit in the CPU cache
# These pseudocounts shrink a user's session conversion rate towards 0.1.
PRIOR_CONVERSION_COUNT = 0.3
PRIOR_SESSION_COUNT = 3


class StandardRows(NamedTuple):
    """The index of each row that every fine heatmap has. A new row also needs an entry in `fine.STANDARD_ROWS`."""

    event_count: int
    cumulative_event_count: int
    session_count: int  # sessions that start in the column
    cumulative_session_count: int  # clock panel only
    max_gap: int  # 1 + the longest gap before an event, in seconds
    dwell_time: int  # in seconds; in the click panel, since the start of the open session
    value_sum: int  # positive values only
    distinct_item_count: int  # in the click panel, since the start of the open session
    item_repeat_count: int  # events on items seen earlier; in the click panel, earlier events on the click's item
    item_cart_count: int  # click panel only: cart events for the item since the user last purchased it
    item_purchase_count: int  # click panel only: the user's earlier purchases of the item
    session_conversion_rate: int  # clock panel only: over all sessions up to that age


class RowPositions(NamedTuple):
    """The row indices that the kernel writes to."""

    counted_row_count: int  # the counted rows come first, followed by one cumulative row for each
    standard_rows: StandardRows
    first_signal_row: int
    category_rows: tuple[int, int, int]  # the repeat, cart and purchase counts; all -1 if there are no categories
    maximum_mask: np.ndarray  # one entry per measure; the measures are the last rows


@compile_kernel(_nrt=False)
def fill_fine_values(
    history: EventHistory, windows: MomentWindows, bin_edges: np.ndarray, positions: RowPositions, out: np.ndarray
) -> None:
    """Write raw values into `out`, a zeroed array of (moments, columns, rows).

    In this memory order, the cells that one event updates are adjacent.
    """
    bin_count = len(bin_edges) - 1
    measure_count = len(positions.maximum_mask)
    for moment_index in range(len(out)):
        cutoff_time = windows.cutoff_time[moment_index]
        begin = windows.begin[moment_index]
        end = windows.end[moment_index]
        grid = out[moment_index].T
        _fill_clock_panel(history, cutoff_time, begin, end, bin_edges, positions, grid)
        _accumulate_clock_panel(bin_count, positions, grid)
        session_begin = _fill_click_panel(history, cutoff_time, begin, end, bin_count, positions, grid)
        _count_distinct_session_items(history, session_begin, end, bin_count, positions, grid)
        _accumulate_click_panel(bin_count, positions, grid)
        if measure_count:
            fill_measures(history, cutoff_time, begin, end, bin_edges, positions.maximum_mask, grid[-measure_count:])


@compile_kernel()
def fill_fine_intensities(
    history: EventHistory,
    windows: MomentWindows,
    bin_edges: np.ndarray,
    positions: RowPositions,
    log_min: np.ndarray,
    slope: np.ndarray,
    out: np.ndarray,
) -> None:
    """Write intensities into `out`, an array of (moments, columns, rows). `quantize_log_scale` defines the scale."""
    buffer = np.empty((QUANTIZATION_BATCH_SIZE, *out.shape[1:]), np.float32)
    for batch_start in range(0, len(out), QUANTIZATION_BATCH_SIZE):
        batch = slice(batch_start, batch_start + QUANTIZATION_BATCH_SIZE)
        batch_windows = MomentWindows(
            windows.user_index[batch], windows.cutoff_time[batch], windows.begin[batch], windows.end[batch]
        )
        buffer.reshape(-1)[:] = 0
        raw_values = buffer[: len(out) - batch_start]
        fill_fine_values(history, batch_windows, bin_edges, positions, raw_values)
        quantize_log_scale(raw_values, log_min, slope, out[batch])


@compile_kernel(inline="always")
def _fill_clock_panel(
    history: EventHistory,
    cutoff_time: int,
    begin: int,
    end: int,
    bin_edges: np.ndarray,
    positions: RowPositions,
    grid: np.ndarray,
) -> None:
    """Add each event to its age bin, latest event first.

    The conversion rate row receives a count of converting sessions; `_accumulate_clock_panel` computes the rate.
    """
    rows = positions.standard_rows
    bin_index = 0
    is_session_converted = False
    for event_index in range(end - 1, begin - 1, -1):
        while cutoff_time - history.time[event_index] >= bin_edges[bin_index + 1]:
            bin_index += 1
        gap_us = _compute_gap(history, event_index, begin)
        _add_event(history, event_index, begin, gap_us, positions, grid, bin_index)

        is_purchase = history.role_code[event_index] == PURCHASE
        grid[rows.session_conversion_rate, bin_index] += is_purchase and not is_session_converted
        is_session_converted = (is_session_converted or is_purchase) and gap_us <= SESSION_TIMEOUT
        if 0 < gap_us <= SESSION_TIMEOUT:
            grid[rows.dwell_time, bin_index] += max(gap_us // SECOND, 1)

        previous_index = history.previous_index[event_index, ITEM_KEY]
        if previous_index != NO_ID:
            is_repeat = previous_index >= begin
            is_repeat_in_bin = is_repeat and cutoff_time - history.time[previous_index] < bin_edges[bin_index + 1]
            grid[rows.item_repeat_count, bin_index] += is_repeat
            grid[rows.distinct_item_count, bin_index] += not is_repeat_in_bin


@compile_kernel(inline="always")
def _accumulate_clock_panel(bin_count: int, positions: RowPositions, grid: np.ndarray) -> None:
    """Fill the clock panel's cumulative rows, in which each bin includes all more recent bins."""
    rows = positions.standard_rows
    counted_row_count = uint64(positions.counted_row_count)
    event_count = np.float32(0)
    session_count = np.float32(0)
    conversion_count = np.float32(0)
    for bin_index in range(bin_count):
        column = uint64(bin_index)
        previous_column = uint64(max(bin_index - 1, 0))
        previous_weight = np.float32(bin_index > 0)  # a factor keeps the inner loop free of branches
        for row in range(counted_row_count):
            cumulative_row = counted_row_count + row
            grid[cumulative_row, column] = grid[row, column] + previous_weight * grid[cumulative_row, previous_column]

        event_count += grid[rows.event_count, bin_index]
        session_count += grid[rows.session_count, bin_index]
        conversion_count += grid[rows.session_conversion_rate, bin_index]
        conversion_rate = (conversion_count + PRIOR_CONVERSION_COUNT) / (session_count + PRIOR_SESSION_COUNT)
        grid[rows.cumulative_event_count, bin_index] = event_count
        grid[rows.cumulative_session_count, bin_index] = session_count
        grid[rows.session_conversion_rate, bin_index] = conversion_rate if session_count else 0


@compile_kernel(inline="always")
def _fill_click_panel(
    history: EventHistory,
    cutoff_time: int,
    begin: int,
    end: int,
    first_column: int,
    positions: RowPositions,
    grid: np.ndarray,
) -> int:
    """Add the latest clicks to the columns from `first_column` on, latest click first.

    The cumulative rows receive each click's increment, which `_accumulate_click_panel` sums. Return the index of the
    open session's first event, or `end` if no session is open.
    """
    rows = positions.standard_rows
    item_rows = (rows.item_repeat_count, rows.item_cart_count, rows.item_purchase_count)
    column_count = grid.shape[1]
    column = first_column
    session_begin = end
    is_in_open_session = end > begin and cutoff_time - history.time[end - 1] <= SESSION_TIMEOUT
    for event_index in range(end - 1, begin - 1, -1):
        gap_us = _compute_gap(history, event_index, begin)
        if column < column_count:
            _add_event(history, event_index, begin, gap_us, positions, grid, column)
            _add_id_history(history, event_index, begin, ITEM_KEY, item_rows, grid, column)
            if positions.category_rows[0] >= 0:
                _add_id_history(history, event_index, begin, CATEGORY_KEY, positions.category_rows, grid, column)
        elif not is_in_open_session:
            break
        if is_in_open_session:
            session_begin = event_index
            clipped_column = min(column, column_count - 1)  # clicks beyond the panel count towards its last column
            for row in (history.event_row[event_index], history.page_row[event_index]):
                if row >= 0:
                    grid[positions.counted_row_count + row, clipped_column] += history.multiplicity[event_index]
            grid[rows.cumulative_event_count, clipped_column] += history.multiplicity[event_index]
            if gap_us <= SESSION_TIMEOUT:
                grid[rows.dwell_time, clipped_column] += (gap_us + SECOND - 1) // SECOND
        is_in_open_session &= gap_us <= SESSION_TIMEOUT
        column += gap_us > 0
    return session_begin


@compile_kernel(inline="always")
def _count_distinct_session_items(
    history: EventHistory, session_begin: int, end: int, first_column: int, positions: RowPositions, grid: np.ndarray
) -> None:
    """Count, for each click in the events `session_begin:end`, the items that first occur in it."""
    last_column = grid.shape[1] - 1
    column = first_column
    for event_index in range(end - 1, session_begin - 1, -1):
        is_new_item = NO_ID < history.previous_index[event_index, ITEM_KEY] < session_begin
        grid[positions.standard_rows.distinct_item_count, min(column, last_column)] += is_new_item
        column += event_index > session_begin and history.time[event_index] > history.time[event_index - 1]


@compile_kernel(inline="always")
def _accumulate_click_panel(first_column: int, positions: RowPositions, grid: np.ndarray) -> None:
    """Sum the increments in the click panel's cumulative rows, from the oldest click to the latest."""
    rows = positions.standard_rows
    for column in range(grid.shape[1] - 2, first_column - 1, -1):
        for cumulative_row in range(uint64(positions.counted_row_count), uint64(2 * positions.counted_row_count)):
            grid[cumulative_row, uint64(column)] += grid[cumulative_row, uint64(column + 1)]
        for row in (rows.cumulative_event_count, rows.dwell_time, rows.distinct_item_count):
            grid[row, column] += grid[row, column + 1]


@compile_kernel(inline="always")
def _compute_gap(history: EventHistory, event_index: int, begin: int) -> int:
    """Return the microseconds since the previous event. The event at `begin` counts as the start of a session."""
    if event_index > begin:
        return history.time[event_index] - history.time[event_index - 1]
    return SESSION_TIMEOUT + 1


@compile_kernel(inline="always")
def _add_event(
    history: EventHistory,
    event_index: int,
    begin: int,
    gap_us: int,
    positions: RowPositions,
    grid: np.ndarray,
    column: int,
) -> None:
    """Add one event to `column`, in the rows that have the same meaning in both panels."""
    rows = positions.standard_rows
    count = np.float32(history.multiplicity[event_index])
    if history.event_row[event_index] >= 0:
        grid[history.event_row[event_index], column] += count
    if history.page_row[event_index] >= 0:
        grid[history.page_row[event_index], column] += count
    grid[rows.event_count, column] += count
    grid[rows.session_count, column] += gap_us > SESSION_TIMEOUT
    if event_index > begin and gap_us > 0:
        grid[rows.max_gap, column] = max(grid[rows.max_gap, column], 1 + gap_us / SECOND)
    if 0 < history.value[event_index] < MAX_VALUE:
        grid[rows.value_sum, column] += history.value[event_index]
    for signal_index in range(uint64(history.signals.shape[1])):
        signal_row = uint64(positions.first_signal_row) + signal_index
        signal = history.signals[uint64(event_index), signal_index]
        current_max = grid[signal_row, uint64(column)]
        grid[signal_row, uint64(column)] = signal if signal > current_max else current_max


@compile_kernel(inline="always")
def _add_id_history(
    history: EventHistory,
    event_index: int,
    begin: int,
    key_index: int,
    rows: tuple[int, int, int],
    grid: np.ndarray,
    column: int,
) -> None:
    """Write the user's repeat, cart and purchase counts for one event's item or category into `rows`.

    `key_index` is ITEM_KEY or CATEGORY_KEY. If a click has several events, each cell keeps their maximum.
    """
    if history.previous_index[event_index, key_index] == NO_ID:
        return
    repeat_count = 0
    purchase_count = 0
    last_purchase_time = history.time[begin] - 1
    occurrence_index = event_index
    while occurrence_index >= begin:
        if history.time[occurrence_index] < history.time[event_index]:
            repeat_count += 1
            if history.role_code[occurrence_index] == PURCHASE:
                purchase_count += 1
                last_purchase_time = max(last_purchase_time, history.time[occurrence_index])
        occurrence_index = history.previous_index[occurrence_index, key_index]

    cart_count = 0
    occurrence_index = event_index
    while occurrence_index >= begin and history.time[occurrence_index] > last_purchase_time:
        cart_count += history.role_code[occurrence_index] == CART
        occurrence_index = history.previous_index[occurrence_index, key_index]

    repeat_row, cart_row, purchase_row = rows
    grid[repeat_row, column] = max(grid[repeat_row, column], repeat_count)
    grid[cart_row, column] = max(grid[cart_row, column], cart_count)
    grid[purchase_row, column] = max(grid[purchase_row, column], purchase_count)
