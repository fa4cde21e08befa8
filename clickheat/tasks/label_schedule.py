"""Find when a label table asks its question, so that users are scored at a moment that resembles its rows."""

import numpy as np

from clickheat.core.durations import DAY
from clickheat.data.timeline.days import get_day_start, to_local_day, to_local_time
from clickheat.data.timeline.timeline import MomentWindows, Timeline
from clickheat.tasks.time_scales import find_time_resolution

MIN_REGULAR_FRACTION = 0.99  # of the moments, which must share a delay or a time of day


def find_first_event_delay(timeline: Timeline, windows: MomentWindows) -> int | None:
    """Return the fixed time from a user's first event to their moment, or None. No window may be empty."""
    if len(np.unique(windows.cutoff_time)) < 2:
        return None
    return _find_common_value(windows.cutoff_time - timeline.time[timeline.user_offsets[windows.user_index]])


def find_midnight_offset(timeline: Timeline, windows: MomentWindows) -> int:
    """Return the time from the midnight nearest to a log's end to a moment like those of `windows`.

    It is 0 unless the moments have a fixed time of day. No window may be empty.
    """
    local_time = to_local_time(windows.cutoff_time, timeline.timezone)
    time_of_day = _find_common_value(local_time % DAY)
    if time_of_day is None:
        return 0

    local_end_time = int(to_local_time(timeline.time.max(keepdims=True), timeline.timezone)[0])
    if local_time.min() - local_end_time >= DAY:  # the log ends days before all labels
        return int(local_time.min()) - round(local_end_time / DAY) * DAY

    latest_event_time = timeline.time[windows.end - 1]
    if find_time_resolution(latest_event_time, timeline.timezone) < DAY:
        return time_of_day - DAY if time_of_day else 0
    sees_own_date = (local_time - to_local_time(latest_event_time, timeline.timezone) < DAY).any()
    return time_of_day if sees_own_date else time_of_day + DAY


def shift_midnights(midnights: np.ndarray, offset: int, timezone: str) -> np.ndarray:
    """Return `midnights` plus `offset`, whose whole days are calendar days of `timezone`."""
    day_count, time_of_day = divmod(offset, DAY)
    return get_day_start(to_local_day(midnights, timezone) + day_count, timezone) + time_of_day


def _find_common_value(values: np.ndarray) -> int | None:
    """Return the value that at least MIN_REGULAR_FRACTION of `values` have, or None."""
    if not len(values):
        return None
    median = int(np.quantile(values, 0.5, method="lower"))
    return median if np.mean(values == median) >= MIN_REGULAR_FRACTION else None
