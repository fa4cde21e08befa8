"""The table of daily activity: how many sessions have each dimension on each day, and how many of them convert.

A *dimension* is ALL_SESSIONS, or a prefix and a value such as `event scroll`, `role cart` or `device tablet`. These
strings are stored in model.json.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import polars as pl

from clickheat.core.kernels import compile_kernel
from clickheat.data.timeline.days import DAYS_PER_WEEK, MIN_ACTIVE_RATIO
from clickheat.data.timeline.item_counts import get_session_days
from clickheat.data.timeline.item_stats import SessionFractions
from clickheat.data.timeline.timeline import CART, CHECKOUT, NEVER, Timeline
from clickheat.data.validation import thresholds
from clickheat.data.validation.weekdays import find_weekdays_without_orders

ALL_SESSIONS = "all"
FUNNEL_STEPS = {"role cart": CART, "role checkout": CHECKOUT}  # dimension -> role code
GROUP_COLUMNS = ("device", "country")  # exports are often filtered by these, and their distribution is stable


@dataclass(frozen=True)
class DailyActivity:
    """Session counts by dimension and day. The counts of different users can be added.

    For each `dimension` and `day`, the table has the number of `sessions`, and the numbers of those with a purchase
    (`bought`) and with a cart or checkout (`in_funnel`). A session has the same day as in the item statistics.
    """

    table: pl.DataFrame

    @classmethod
    def from_timeline(cls, timeline: Timeline, event_table: pl.DataFrame) -> Self:
        """Count the sessions of `timeline`, which was built from `event_table`."""
        step_masks = {
            dimension: timeline.find_first_times(timeline.role_code == role_code) != NEVER
            for dimension, role_code in FUNNEL_STEPS.items()
        }
        sessions = pl.DataFrame(
            {
                "day": get_session_days(timeline),
                "bought": timeline.sessions.purchase_time != NEVER,
                "in_funnel": np.logical_or(*step_masks.values()),
            }
        )
        tables = [_count_by_event_name(sessions, timeline), _count_dimension(sessions, ALL_SESSIONS)]
        for dimension, step_mask in step_masks.items():
            tables.append(_count_dimension(sessions.filter(step_mask), dimension))
        for column in GROUP_COLUMNS:
            if column in event_table.columns:
                values = event_table[column].gather(timeline.source_row[timeline.sessions.first_event])
                tables.append(_count_by_group(sessions, values))
        return cls(pl.concat(tables))

    @classmethod
    def from_shard_activities(cls, activities: Iterable[Self]) -> Self:
        """Add up the `activities` of disjoint sets of users."""
        return cls(pl.concat(activity.table for activity in activities).group_by("dimension", "day").sum())

    def select_since(self, first_day: int) -> Self:
        """Return the activity on `first_day` and later days."""
        return type(self)(self.table.filter(pl.col("day") >= first_day))

    def drop_weekdays(self, weekday_mask: np.ndarray) -> Self:
        """Return the activity without the weekdays in `weekday_mask`, and without a partial day that adjoins one.

        If the shop has another time zone than the run, such a first or last day may be entirely within its closure.
        """
        day_mask = weekday_mask[self.days % DAYS_PER_WEEK]
        if day_mask.any():
            is_partial_day = self.session_counts < thresholds.MAJORITY_FRACTION * self.session_counts.max()
            day_mask[0] |= is_partial_day[0] & weekday_mask[(self.days[0] + 1) % DAYS_PER_WEEK]
            day_mask[-1] |= is_partial_day[-1] & weekday_mask[(self.days[-1] - 1) % DAYS_PER_WEEK]
        return self._drop_days(day_mask)

    def drop_peak_days(self) -> Self:
        """Return the activity without the days whose conversion rate far exceeds that of both adjacent days.

        Such a day, as when all subscriptions are billed, says nothing about the purchases expected on other days.
        """
        counts = self.conversion_counts
        rates = counts / self.session_counts
        peak_mask = np.zeros(len(counts), bool)
        peak_mask[1:-1] = rates[1:-1] > thresholds.MAX_RATE_RATIO * np.maximum(rates[:-2], rates[2:])
        peak_mask &= counts >= thresholds.MIN_MISSED_PURCHASES
        has_other_purchases = counts[~peak_mask].sum() >= thresholds.MIN_CASES_FOR_ERROR
        return self._drop_days(peak_mask & has_other_purchases)

    def select_regular_days(self) -> Self:
        """Return the activity without peak days, and without the weekdays on which the shop takes no orders."""
        return self.drop_weekdays(self.find_weekdays_without_orders()).drop_peak_days()

    def find_weekdays_without_orders(self) -> np.ndarray:
        """Return a mask of the weekdays on which the shop takes no orders."""
        off_peak = self.drop_peak_days()
        return find_weekdays_without_orders(off_peak.days, off_peak.session_counts, off_peak.conversion_counts)

    @cached_property
    def days(self) -> np.ndarray:
        """The sorted days that have a session."""
        return np.unique(self.table["day"].to_numpy())

    @cached_property
    def session_counts(self) -> np.ndarray:
        """The number of sessions on each of `days`."""
        return self.get_counts()

    @cached_property
    def conversion_counts(self) -> np.ndarray:
        """The number of sessions with a purchase on each of `days`."""
        return self.get_counts(ALL_SESSIONS, "bought")

    @property
    def conversion_rate(self) -> float:
        """The fraction of all sessions that have a purchase."""
        return float(self.conversion_counts.sum() / self.session_counts.sum())

    @property
    def event_names(self) -> list[str]:
        """The sorted event names that occur."""
        return get_dimension_values(self._table_by_dimension, "event")

    def get_counts(self, dimension: str = ALL_SESSIONS, column: str = "sessions") -> np.ndarray:
        """Return the count `column` of `dimension` for each of `days`."""
        counts = np.zeros(len(self.days), np.int64)
        rows = self._table_by_dimension.get(dimension)
        if rows is not None:
            counts[np.searchsorted(self.days, rows["day"].to_numpy())] = rows[column].to_numpy()
        return counts

    def get_event_counts(self, event_name: str, column: str = "sessions") -> np.ndarray:
        """Return the count `column` of the sessions that contain `event_name`, for each of `days`."""
        return self.get_counts(f"event {event_name}", column)

    def sum_over_days(self) -> pl.DataFrame:
        """Return the total `sessions` and `bought` of each `dimension`, sorted by dimension."""
        return self.table.group_by("dimension").agg(pl.col("sessions", "bought").sum()).sort("dimension")

    def compute_baseline_fractions(self) -> SessionFractions:
        """Return the session fractions of the latest regular days, for the common dimensions that have not stopped."""
        regular = self.select_regular_days()
        recent = regular.select_since(regular.days[-thresholds.BASELINE_DAY_COUNT :][0])
        total_count = int(recent.session_counts.sum())
        is_common = pl.col("sessions") >= thresholds.MIN_BASELINE_FRACTION * total_count
        fractions = {}
        for dimension, session_count, conversion_count in recent.sum_over_days().filter(is_common).rows():
            if recent.find_stop_index(recent.get_counts(dimension)) is None:
                fractions[dimension] = (session_count / total_count, (session_count - conversion_count) / total_count)
        return fractions

    def find_stop_index(
        self,
        counts: np.ndarray,
        expected_fraction: float | None = None,
        min_missed_sessions: int = thresholds.MIN_MISSED_SESSIONS,
    ) -> int | None:
        """Return the index in `days` from which `counts` stay near zero, or None if they do not stop.

        `expected_fraction` is the fraction of the sessions that should be counted, by default that of the preceding
        days. At least `min_missed_sessions` must be expected after the stop.

        >>> activity = DailyActivity(pl.DataFrame({"dimension": ALL_SESSIONS, "day": range(5), "sessions": 100}))
        >>> activity.find_stop_index(np.array([9, 11, 0, 1, 0]))
        2
        >>> activity.find_stop_index(np.array([2, 1, 1, 0, 0])) is None
        True
        """
        remaining_counts = np.cumsum(counts[::-1])[::-1]
        remaining_sessions = np.cumsum(self.session_counts[::-1])[::-1]
        if expected_fraction is None:
            preceding_sessions = self.session_counts.sum() - remaining_sessions
            fractions = (counts.sum() - remaining_counts) / np.maximum(preceding_sessions, 1)
        else:
            fractions = np.full(len(counts), expected_fraction)
        expected_counts = remaining_sessions * fractions

        is_inactive_day = counts <= MIN_ACTIVE_RATIO * self.session_counts * fractions
        is_below_residual_threshold = remaining_counts <= thresholds.MAX_RESIDUAL_RATIO * expected_counts
        candidates = np.flatnonzero(
            is_inactive_day & is_below_residual_threshold & (expected_counts >= min_missed_sessions)
        )
        if not len(candidates):
            return None
        shortfall = expected_counts - remaining_counts / MIN_ACTIVE_RATIO
        stop_index = int(candidates[np.argmax(shortfall[candidates])])
        if expected_fraction is None:
            typical_fraction = estimate_typical_fraction(counts[:stop_index], self.session_counts[:stop_index])
            if typical_fraction < thresholds.MAJORITY_FRACTION * fractions[stop_index]:
                return self.find_stop_index(counts, typical_fraction, min_missed_sessions)
        return stop_index

    def find_successors(
        self, candidate_names: Iterable[str], stop_day: int, expected_fraction: float, max_factor: float
    ) -> list[str]:
        """Return the `candidate_names` that may replace an event that stopped on `stop_day`.

        A successor starts around `stop_day`, and from then on its fraction of the sessions is within `max_factor` of
        `expected_fraction`.
        """
        after_stop = self.days >= stop_day
        before_rollout = self.days < stop_day - thresholds.SUCCESSOR_OVERLAP_DAY_COUNT
        expected_count = expected_fraction * self.session_counts[after_stop].sum()
        successors = []
        for name in candidate_names:
            counts = self.get_event_counts(name)
            is_new = counts[before_rollout].sum() <= thresholds.MAX_RESIDUAL_RATIO * counts.sum()
            if is_new and expected_count / max_factor <= counts[after_stop].sum() <= expected_count * max_factor:
                successors.append(name)
        return successors

    def _drop_days(self, day_mask: np.ndarray) -> Self:
        if not day_mask.any():
            return self
        return type(self)(self.table.filter(~pl.col("day").is_in(self.days[day_mask].tolist())))

    @cached_property
    def _table_by_dimension(self) -> dict[str, pl.DataFrame]:
        partitions = self.table.sort("dimension").partition_by("dimension", as_dict=True)
        return {dimension: rows for (dimension,), rows in partitions.items()}


def estimate_typical_fraction(counts: np.ndarray, session_counts: np.ndarray) -> float:
    """Return the fraction of the sessions that are counted on a typical day, given both counts for each day.

    That is the overall fraction, unless a sale or a billing period raises it far above the median of the nonzero days.

    >>> estimate_typical_fraction(np.array([2, 2, 0, 80, 2]), np.full(5, 100))
    0.02
    """
    if not counts.any():
        return 0.0
    overall_fraction = float(counts.sum() / session_counts.sum())
    median_fraction = float(np.median((counts / session_counts)[counts > 0]))
    return median_fraction if median_fraction < thresholds.MAJORITY_FRACTION * overall_fraction else overall_fraction


def get_dimension_values(dimensions: Iterable[str], prefix: str) -> list[str]:
    """Return the values of the `dimensions` that have `prefix`.

    >>> get_dimension_values(["event page view", "device tablet"], "event")
    ['page view']
    """
    return [dimension.removeprefix(f"{prefix} ") for dimension in dimensions if dimension.startswith(f"{prefix} ")]


def find_first_occurrences(timeline: Timeline) -> np.ndarray:
    """Return the indices of the events that are the first with their name in their session."""
    session_index = timeline.sessions.index_by_event
    return np.flatnonzero(_mark_first_occurrences(timeline.event_code, session_index, len(timeline.event_names)))


@compile_kernel()
def _mark_first_occurrences(event_codes: np.ndarray, session_index: np.ndarray, name_count: int) -> np.ndarray:
    first_mask = np.empty(len(event_codes), np.bool_)
    latest_session = np.full(name_count, -1, np.int32)
    for event_index, event_code in enumerate(event_codes):
        first_mask[event_index] = latest_session[event_code] != session_index[event_index]
        latest_session[event_code] = session_index[event_index]
    return first_mask


def _count_by_event_name(sessions: pl.DataFrame, timeline: Timeline) -> pl.DataFrame:
    first_events = find_first_occurrences(timeline)
    occurrences = sessions[timeline.sessions.index_by_event[first_events]]
    counts = _count_sessions(occurrences.with_columns(dimension=timeline.event_code[first_events]))
    dimensions = "event " + pl.Series(timeline.event_names, dtype=pl.String)
    return counts.with_columns(dimension=dimensions.gather(counts["dimension"]))


def _count_by_group(sessions: pl.DataFrame, values: pl.Series) -> pl.DataFrame:
    counts = _count_sessions(sessions.with_columns(dimension=values.cast(pl.String)).drop_nulls("dimension"))
    return counts.with_columns(dimension=f"{values.name} " + pl.col("dimension"))


def _count_dimension(sessions: pl.DataFrame, dimension: str) -> pl.DataFrame:
    counts = _count_sessions(sessions.with_columns(dimension=0))  # grouping by an integer is faster than by a string
    return counts.with_columns(dimension=pl.lit(dimension))


def _count_sessions(sessions: pl.DataFrame) -> pl.DataFrame:
    return sessions.group_by("dimension", "day").agg(pl.len().alias("sessions"), pl.col("bought", "in_funnel").sum())
