"""Weekly closures. A *weekday mask* has DAYS_PER_WEEK entries, and is indexed by day modulo DAYS_PER_WEEK."""

import numpy as np

from clickheat.data.timeline.days import (
    DAYS_PER_WEEK,
    MIN_ACTIVE_RATIO,
    TimeInterval,
    compute_active_day_mask,
    to_local_day,
)
from clickheat.data.validation import thresholds


def has_weekly_pattern(days: np.ndarray, counts: np.ndarray) -> bool:
    """Return whether the active ones of the sorted `days` span enough time to compare weekdays."""
    active_days = days[compute_active_day_mask(counts)]
    return bool(active_days[-1] - active_days[0] + 1 >= thresholds.WEEKLY_PATTERN_DAY_COUNT)


def find_closed_weekdays(days: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Return a mask of the weekdays with little traffic, given the `counts` of events or sessions on `days`."""
    if not has_weekly_pattern(days, counts):
        return np.zeros(DAYS_PER_WEEK, bool)
    weekday_counts = _sum_by_weekday(days, counts)
    return weekday_counts < MIN_ACTIVE_RATIO * weekday_counts.mean()


def find_weekdays_without_orders(
    days: np.ndarray, session_counts: np.ndarray, conversion_counts: np.ndarray
) -> np.ndarray:
    """Return a mask of the weekdays that are closed, or whose sessions convert far less often than the others.

    >>> days = np.arange(14)
    >>> find_weekdays_without_orders(days, np.full(14, 100), np.where(days % 7 == 3, 0, 10)).nonzero()[0].tolist()
    [3]
    """
    if not has_weekly_pattern(days, session_counts):
        return np.zeros(DAYS_PER_WEEK, bool)
    expected = _sum_by_weekday(days, session_counts) * (conversion_counts.sum() / session_counts.sum())
    has_few_orders = _sum_by_weekday(days, conversion_counts) < MIN_ACTIVE_RATIO * expected
    is_significant = expected >= thresholds.MIN_CASES_FOR_ERROR
    return find_closed_weekdays(days, session_counts) | (has_few_orders & is_significant)


def is_weekly_closure(gap: TimeInterval, closed_weekday_mask: np.ndarray, timezone: str) -> bool:
    """Return whether `gap` adjoins a closed weekday, and contains no entire open day in `timezone`.

    A closure extends into the adjacent days if the shop has opening hours, or another time zone than the run.
    """
    first_day, last_day = to_local_day(np.array([gap.start - 1, gap.end]), timezone)
    closed_mask = closed_weekday_mask[np.arange(first_day, last_day + 1) % DAYS_PER_WEEK]
    return bool(closed_mask.any() and closed_mask[1:-1].all())


def _sum_by_weekday(days: np.ndarray, counts: np.ndarray) -> np.ndarray:
    return np.bincount(days % DAYS_PER_WEEK, counts, DAYS_PER_WEEK)
