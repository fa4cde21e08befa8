"""The compiled kernel for the rows that the adaptive layout adds to the fine one. They describe long-term habits.

A *day* is a period of 24 hours, counted back from the moment.
"""

import numpy as np

from clickheat.core.durations import DAY, SECOND
from clickheat.core.kernels import compile_kernel
from clickheat.data.timeline.timeline import MAX_VALUE, MomentWindows
from clickheat.heatmap.history import EventHistory

# Runs store these row names. The first two are filled in both panels, and the others in the clock panel only.
ACTIVITY_ROWS = [
    "age",  # in seconds: of the click, or of the oldest event up to the bin
    "max value",
    "active days",
    "active days so far",
    "fraction of days active so far",  # since the oldest event up to the bin
    "events per active day so far",
    "value so far",
    "value per event so far",  # of the events that have one
    "value per active day so far",
]
(
    AGE,
    MAX_EVENT_VALUE,
    DAY_COUNT,
    TOTAL_DAY_COUNT,
    DAY_FRACTION,
    EVENTS_PER_DAY,
    TOTAL_VALUE,
    VALUE_PER_EVENT,
    VALUE_PER_DAY,
) = range(len(ACTIVITY_ROWS))


@compile_kernel(error_model="numpy")
def fill_activity_rows(history: EventHistory, windows: MomentWindows, bin_edges: np.ndarray, out: np.ndarray) -> None:
    """Write raw values into `out`, a zeroed array of (moments, columns, ACTIVITY_ROWS)."""
    bin_count = len(bin_edges) - 1
    for moment_index in range(len(out)):
        grid = out[moment_index]
        cutoff_time = windows.cutoff_time[moment_index]
        begin = windows.begin[moment_index]
        event_index = windows.end[moment_index] - 1
        click_column = bin_count - 1
        age = -1
        day_count = 0
        event_count = 0
        value_count = 0
        value_sum = 0.0
        for bin_index in range(bin_count):
            while event_index >= begin and cutoff_time - history.time[event_index] < bin_edges[bin_index + 1]:
                later_age = age
                age = cutoff_time - history.time[event_index]
                is_new_day = age // DAY > later_age // DAY
                click_column += age > later_age
                value = history.value[event_index] if 0 < history.value[event_index] < MAX_VALUE else 0

                day_count += is_new_day
                event_count += history.multiplicity[event_index]
                value_count += value > 0
                value_sum += value
                grid[bin_index, DAY_COUNT] += is_new_day
                grid[bin_index, MAX_EVENT_VALUE] = max(grid[bin_index, MAX_EVENT_VALUE], value)
                if click_column < len(grid):
                    grid[click_column, AGE] = 1 + age / SECOND
                    grid[click_column, MAX_EVENT_VALUE] = max(grid[click_column, MAX_EVENT_VALUE], value)
                event_index -= 1
            if day_count:
                grid[bin_index, AGE] = 1 + age / SECOND
                grid[bin_index, TOTAL_DAY_COUNT] = day_count
                grid[bin_index, DAY_FRACTION] = day_count / (1 + age / DAY)
                grid[bin_index, EVENTS_PER_DAY] = event_count / day_count
                grid[bin_index, TOTAL_VALUE] = value_sum
                grid[bin_index, VALUE_PER_EVENT] = value_sum / max(value_count, 1)
                grid[bin_index, VALUE_PER_DAY] = value_sum / day_count
