"""Find the days that have traffic but lack purchases. Training and scoring share this definition."""

from typing import NamedTuple

import numpy as np

from clickheat.data.ingest.events import SESSION_TIMEOUT
from clickheat.data.timeline.days import TimeInterval, get_day_start
from clickheat.data.validation import thresholds
from clickheat.data.validation.activity import DailyActivity, estimate_typical_fraction
from clickheat.data.validation.gaps import find_gap_ranges


class PurchaseGap(NamedTuple):
    """A period without the expected purchases, or events of a target."""

    days: range
    interval: TimeInterval  # of `days`
    padded_interval: TimeInterval  # includes the adjacent days, which may lack some purchases too
    is_final: bool  # no regular day follows


def find_purchase_gaps(
    activity: DailyActivity, conversion_counts: np.ndarray, timezone: str, detect_stop: bool = True
) -> list[PurchaseGap]:
    """Return the gaps in `conversion_counts`, which has an entry for each day of `activity`.

    `activity` must have only regular days. With `detect_stop`, purchases that nearly stop before the data ends are a
    gap too.
    """
    if not conversion_counts.any():
        return []
    expected = activity.session_counts * estimate_typical_fraction(conversion_counts, activity.session_counts)
    index_ranges = find_gap_ranges(
        expected, conversion_counts, thresholds.MAX_GAP_RATIO, thresholds.MIN_MISSED_PURCHASES
    )
    stop_index = activity.find_stop_index(conversion_counts) if detect_stop else None
    if stop_index is not None:
        index_ranges = [indices for indices in index_ranges if indices.start < stop_index]
        index_ranges.append(range(stop_index, len(expected)))

    # Both arrays get an entry before the first day and one after the last, so that every gap has two adjacent days.
    days = [int(activity.days[0]) - 1, *activity.days.tolist(), int(activity.days[-1]) + 1]
    is_partial_day = np.pad(conversion_counts < thresholds.MAJORITY_FRACTION * expected, 1)
    gaps = []
    for indices in index_ranges:
        previous_index = indices.start
        next_index = indices.stop + 1
        first_day = days[previous_index if is_partial_day[previous_index] else previous_index + 1]
        last_day = days[next_index if is_partial_day[next_index] else next_index - 1]
        boundary_days = np.array([days[previous_index], first_day, last_day + 1, days[next_index] + 1])
        padded_start, start, end, padded_end = get_day_start(boundary_days, timezone).tolist()
        padded_interval = TimeInterval(padded_start, padded_end - SESSION_TIMEOUT)
        is_final = indices.stop == len(expected)
        gaps.append(PurchaseGap(range(first_day, last_day + 1), TimeInterval(start, end), padded_interval, is_final))
    return gaps
