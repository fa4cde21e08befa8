"""Gap detection: find the ranges in which far fewer events, purchases or visits are observed than expected."""

from itertools import compress
from statistics import median_low

import numpy as np
import polars as pl

from clickheat.core.durations import DAY
from clickheat.data.timeline.days import (
    DAYS_PER_WEEK,
    MIN_ACTIVE_RATIO,
    DataPeriod,
    TimeInterval,
    compute_typical_count,
    to_local_day,
)
from clickheat.data.validation import thresholds
from clickheat.data.validation.weekdays import find_closed_weekdays, is_weekly_closure

WEEK_US = DAYS_PER_WEEK * DAY


def find_gap_ranges(expected: np.ndarray, observed: np.ndarray, max_ratio: float, min_shortfall: float) -> list[range]:
    """Return the sorted ranges of consecutive bins whose `observed` count is below `max_ratio` of the `expected` one.

    The shortfall of a range is the sum of `expected - observed / max_ratio`, and must reach `min_shortfall`. The ranges
    are the maximum-sum subarrays of that quantity, so a few outliers do not split a gap.

    >>> observed = np.array([90, 0, 1, 0, 110, 0, 100])
    >>> find_gap_ranges(np.full(7, 100), observed, max_ratio=0.1, min_shortfall=150)
    [range(1, 4)]
    """
    cumulative_shortfall = np.append(0, np.cumsum(expected - observed / max_ratio))
    gaps = []
    pending_ranges = [range(len(expected))]
    while pending_ranges:
        bins = pending_ranges.pop()
        cumulative = cumulative_shortfall[bins.start : bins.stop + 1]
        shortfall = cumulative - np.minimum.accumulate(cumulative)
        stop = int(np.argmax(shortfall))
        if shortfall[stop] >= min_shortfall:
            start = int(np.argmin(cumulative[:stop]))
            gaps.append(bins[start:stop])
            pending_ranges += [bins[:start], bins[stop:]]
    return sorted(gaps, key=lambda gap: gap.start)


def find_irregular_gaps(gaps: list[TimeInterval], period: TimeInterval, min_pause_fraction: float) -> list[bool]:
    """Return a mask of the `gaps` that are not the regular pauses of something that occurs periodically in `period`.

    >>> gaps = [TimeInterval(1, 10), TimeInterval(11, 20), TimeInterval(21, 40)]
    >>> find_irregular_gaps(gaps, TimeInterval(0, 40), min_pause_fraction=0.5)
    [False, False, True]
    """
    inner_durations = [gap.duration for gap in gaps if period.start < gap.start and gap.end < period.end]
    pause_fraction = sum(gap.duration for gap in gaps) / max(period.duration, 1)
    is_periodic = len(gaps) > 1 and inner_durations and pause_fraction >= min_pause_fraction
    max_pause = thresholds.MAX_PAUSE_FACTOR * median_low(inner_durations) if is_periodic else 0
    return [gap.duration > max_pause for gap in gaps]


def trim_sparse_days(daily_volume: pl.DataFrame) -> pl.DataFrame:
    """Return `daily_volume` without the first and last days that have only outliers, as from wrong clocks."""
    period = DataPeriod.from_daily_volume(daily_volume)
    days = daily_volume.filter(pl.col("last") >= period.start, pl.col("first") <= period.end)
    has_data = pl.col("events") >= thresholds.MAX_GAP_RATIO * compute_typical_count(days["events"].to_numpy())
    return days.filter(has_data.cum_max() & has_data.cum_max(reverse=True))


def find_event_gaps(
    daily_volume: pl.DataFrame, closed_weekday_mask: np.ndarray | None = None, timezone: str = "UTC"
) -> list[TimeInterval]:
    """Return the intervals of more than a day that lack events, except for weekly closures.

    `daily_volume` is a table from `count_daily_volume`. `closed_weekday_mask` refers to the days of `timezone`, and is
    inferred from `daily_volume` by default.
    """
    days = trim_sparse_days(daily_volume)
    typical_count = compute_typical_count(days["events"].to_numpy())
    if typical_count < thresholds.MIN_DAILY_EVENT_COUNT:
        return []

    is_date = pl.col("first") == pl.col("last")
    has_only_dates = days.select(is_date.mean()).item() > thresholds.MAJORITY_FRACTION
    if has_only_dates:  # a date stands for its entire day
        days = days.with_columns(last=pl.when(is_date).then(pl.col("first") + DAY - 1).otherwise("last"))

    # The bins alternate between a day's span of events and the empty time until the next day's first event.
    edges = days.select("first", "last").to_numpy().ravel()
    observed = np.zeros(len(edges) - 1)
    observed[::2] = days["events"].to_numpy()
    expected = typical_count * np.diff(edges) / DAY
    min_shortfall = thresholds.MIN_GAP_DAY_FRACTION * typical_count
    gap_ranges = find_gap_ranges(expected, observed, thresholds.MAX_GAP_RATIO, min_shortfall)

    gaps = [TimeInterval(int(edges[bins.start]), int(edges[bins.stop])) for bins in gap_ranges]
    if has_only_dates:  # weekly or monthly data
        period = TimeInterval(int(edges[0]), int(edges[-1]))
        gaps = list(compress(gaps, find_irregular_gaps(gaps, period, thresholds.MIN_LOG_PAUSE_FRACTION)))
    if closed_weekday_mask is None:
        closed_weekday_mask = find_closed_weekdays(days["day"].to_numpy(), days["events"].to_numpy())
        timezone = "UTC"  # of the days in `daily_volume`
    gaps = [gap for gap in gaps if gap.duration > DAY and not is_weekly_closure(gap, closed_weekday_mask, timezone)]
    return _drop_recurring_gaps(gaps, (edges[-1] - edges[0]) // WEEK_US, timezone)


def _drop_recurring_gaps(gaps: list[TimeInterval], week_count: int, timezone: str) -> list[TimeInterval]:
    """Drop the `gaps` that contain no entire day and recur in nearly each of `week_count` weeks.

    They are the closed day of a shop outside `timezone`, which leaves some traffic on every weekday.
    """
    starts = np.array([gap.start for gap in gaps], np.int64)
    ends = np.array([gap.end for gap in gaps], np.int64)
    has_no_entire_day = to_local_day(ends, timezone) - to_local_day(starts - 1, timezone) <= 1
    weekly_offsets = (starts[:, None] - starts) % WEEK_US
    is_simultaneous = np.minimum(weekly_offsets, WEEK_US - weekly_offsets) < thresholds.MIN_GAP_DAY_FRACTION * DAY
    is_recurring = is_simultaneous.sum(axis=1) > max((1 - MIN_ACTIVE_RATIO) * week_count, 1)
    return list(compress(gaps, ~(has_no_entire_day & is_recurring)))
