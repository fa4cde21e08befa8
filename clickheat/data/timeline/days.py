"""Calendar days and daily volume. A time is in microseconds since 1970, and a day is in days since 1970.

>>> to_local_day(np.array([23 * 3600 * 10**6]), "Europe/Berlin").tolist()
[1]
"""

from datetime import UTC, date, datetime, timedelta
from typing import NamedTuple, Self
from zoneinfo import ZoneInfo

import numpy as np
import polars as pl

from clickheat.core.durations import DAY
from clickheat.data.ingest.events import TIME_DTYPE

EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
DAYS_PER_WEEK = 7
DAYS_PER_YEAR = 365
MAX_LISTED_INTERVALS = 3  # in one message

# Ratio to the expected count from which a day, or a shorter period, is active. Less is a closure or an outage.
MIN_ACTIVE_RATIO = 0.25
# Fraction of the volume, on the days with the least, that a typical count ignores. Wrong clocks add many such days.
TRIMMED_VOLUME_FRACTION = 0.02
# Fraction of the events that may be dated before or after the data period by wrong clocks.
MAX_OUTLIER_FRACTION = 0.001
# Count of further events that may follow the data period, since that fraction of a small export rounds to none.
OUTLIER_COUNT_MARGIN = 4
# Count of events needed to detect outliers. A smaller export can be sparse anywhere.
MIN_EVENTS_FOR_OUTLIERS = 100
# Microseconds without any event that separate the data period from later outliers.
MIN_OUTLIER_DISTANCE_US = 2 * DAY


def to_local_time(times: np.ndarray, timezone: str) -> np.ndarray:
    """Return the wall-clock time of `times` in `timezone`, as microseconds since local 1970."""
    if timezone == "UTC":
        return times
    zoned_times = pl.Series(times).cast(TIME_DTYPE).dt.convert_time_zone(timezone)
    return zoned_times.dt.replace_time_zone(None).to_physical().to_numpy()


def to_local_day(times: np.ndarray, timezone: str) -> np.ndarray:
    """Return the day of each of `times` in `timezone`."""
    return (to_local_time(times, timezone) // DAY).astype(np.int32)


def to_microseconds(timestamp: datetime, timezone: str = "UTC") -> int:
    """Convert `timestamp` to microseconds since 1970. A naive one is interpreted in `timezone`."""
    aware_timestamp = timestamp.replace(tzinfo=timestamp.tzinfo or ZoneInfo(timezone))
    return (aware_timestamp - EPOCH) // timedelta(microseconds=1)


def to_datetime(time: int) -> datetime:
    """Convert `time` from microseconds since 1970 to a UTC datetime."""
    return EPOCH + timedelta(microseconds=int(time))


def to_date(day: int) -> date:
    """Convert `day` from days since 1970 to a date."""
    return EPOCH.date() + timedelta(days=int(day))


def get_day_start(days: np.ndarray, timezone: str) -> np.ndarray:
    """Return the time at which each of `days` starts in `timezone`."""
    distinct_days, day_indices = np.unique(days, return_inverse=True)
    midnights = [datetime.combine(to_date(day), datetime.min.time()) for day in distinct_days]
    start_times = np.array([to_microseconds(midnight, timezone) for midnight in midnights], np.int64)
    return start_times[day_indices]


def count_daily_volume(times: pl.Series) -> pl.DataFrame:
    """Return a row for each UTC `day` in `times`, with its number of `events` and its `first` and `last` time."""
    time = pl.col("time")
    groups = times.to_physical().alias("time").to_frame().group_by(day=time // DAY)
    return groups.agg(events=pl.len().cast(pl.Int64), first=time.min(), last=time.max()).sort("day")


def compute_typical_count(daily_counts: np.ndarray) -> float:
    """Return the median of `daily_counts`, without the lowest ones that add up to TRIMMED_VOLUME_FRACTION.

    >>> compute_typical_count(np.array([1, 1, 1, 1, 100, 120, 500]))
    120.0
    """
    sorted_counts = np.sort(daily_counts)
    keep_mask = np.cumsum(sorted_counts) > TRIMMED_VOLUME_FRACTION * sorted_counts.sum()
    return float(np.median(sorted_counts[keep_mask]))


def compute_min_active_count(daily_counts: np.ndarray) -> float:
    """Return the count from which a day is active, given the `daily_counts` of events, sessions or visits."""
    return MIN_ACTIVE_RATIO * compute_typical_count(daily_counts)


def compute_active_day_mask(daily_counts: np.ndarray) -> np.ndarray:
    """Return a mask of the active days in `daily_counts`."""
    return daily_counts >= compute_min_active_count(daily_counts)


class DataPeriod(NamedTuple):
    """The times of the first and the last event, without the outliers that wrong clocks date far from the rest."""

    start: int
    end: int

    @classmethod
    def from_daily_volume(cls, daily_volume: pl.DataFrame) -> Self:
        """Find the period of a table from `count_daily_volume`."""
        first_times = daily_volume["first"].to_numpy()
        last_times = daily_volume["last"].to_numpy()
        cumulative_counts = np.cumsum(daily_volume["events"].to_numpy())
        total_count = int(cumulative_counts[-1])
        max_outlier_count = int(MAX_OUTLIER_FRACTION * total_count)
        start = int(first_times[np.argmax(cumulative_counts > max_outlier_count)])

        precedes_gap = first_times[1:] - last_times[:-1] > MIN_OUTLIER_DISTANCE_US
        has_small_tail = total_count - cumulative_counts[:-1] < max_outlier_count + OUTLIER_COUNT_MARGIN
        end_candidates = np.flatnonzero(precedes_gap & has_small_tail)
        has_trailing_outliers = total_count >= MIN_EVENTS_FOR_OUTLIERS and len(end_candidates) > 0
        end_index = end_candidates[0] if has_trailing_outliers else -1
        return cls(start, int(last_times[end_index]))


class TimeInterval(NamedTuple):
    """The open interval between two times."""

    start: int
    end: int

    @property
    def duration(self) -> int:
        return self.end - self.start


def drop_moments_in_gaps(moments: pl.DataFrame, gaps: list[TimeInterval]) -> pl.DataFrame:
    """Drop the `moments` whose label window overlaps one of `gaps`, where a purchase would not be recorded."""
    if not gaps:
        return moments
    time = pl.col("time").to_physical()
    label_time = pl.col("label_time").to_physical()
    return moments.filter(*((label_time <= gap.start) | (time >= gap.end) for gap in gaps))


def format_intervals(intervals: list[TimeInterval]) -> str:
    """Format the first few `intervals` as ranges of UTC dates, rounding their bounds to the nearest midnight.

    >>> format_intervals([TimeInterval(DAY - 5, 3 * DAY + 5), TimeInterval(5 * DAY, 6 * DAY)])
    '1970-01-02 to 1970-01-03, 1970-01-06'
    """
    date_ranges = []
    for interval in intervals[:MAX_LISTED_INTERVALS]:
        first_day = (interval.start + DAY // 2) // DAY
        last_day = (interval.end - DAY // 2) // DAY
        date_ranges.append(" to ".join(str(to_date(day)) for day in sorted({first_day, last_day})))
    if len(intervals) > MAX_LISTED_INTERVALS:
        date_ranges.append("...")
    return ", ".join(date_ranges)
