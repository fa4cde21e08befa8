"""The time that an export covers, at a resolution finer than a day: where it ends, and which intervals it lacks.

Volume is counted in *visits*, one per user and UTC day, at the time of the user's last event on that day. A single
very active device therefore has the same weight as any other user.
"""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Self

import numpy as np
import polars as pl

from clickheat.core.durations import DAY
from clickheat.data.ingest.events import Events
from clickheat.data.shards.shards import Shards
from clickheat.data.timeline.days import (
    DAYS_PER_WEEK,
    MIN_ACTIVE_RATIO,
    TimeInterval,
    compute_active_day_mask,
    get_day_start,
    to_local_day,
)
from clickheat.data.validation import thresholds
from clickheat.data.validation.gaps import find_gap_ranges
from clickheat.data.validation.weekdays import find_closed_weekdays, is_weekly_closure

TIME_US = pl.col("time").to_physical()


@dataclass(frozen=True)
class TimeCoverage:
    """The visits of an export, compared with a baseline: the active days that are nearest to `reference_time`."""

    visit_times: np.ndarray  # distinct and sorted
    reference_time: int
    closed_weekday_mask: np.ndarray  # no visit is expected on these weekdays
    timezone: str

    @classmethod
    def from_shards(
        cls, shards: Shards, baseline_time: int | None = None, closed_weekday_mask: np.ndarray | None = None
    ) -> Self:
        """Read the visits from two weeks of active days before `baseline_time`, by default the end of the data.

        By default, `closed_weekday_mask` is inferred from `shards`.
        """
        reference_time = baseline_time or shards.period.end
        days = shards.daily_volume["day"].to_numpy()
        event_counts = shards.daily_volume["events"].to_numpy()
        if closed_weekday_mask is None:
            closed_weekday_mask = find_closed_weekdays(days, event_counts)
        active_mask = compute_active_day_mask(event_counts)
        preceding_days = days[active_mask & (days < reference_time // DAY)]
        first_day = days[0]
        if len(preceding_days) >= thresholds.WEEKLY_PATTERN_DAY_COUNT:
            first_day = preceding_days[-thresholds.WEEKLY_PATTERN_DAY_COUNT]
        find_visits = partial(_find_visit_times, int(first_day) * DAY)
        visit_times = np.unique(np.concatenate(list(shards.map_events(find_visits, "Counting visits"))))
        visit_times = visit_times[visit_times <= shards.period.end]
        return cls(visit_times, reference_time, closed_weekday_mask, shards.metadata.timezone)

    def move_baseline(self, reference_time: int) -> Self:
        """Return the coverage with its baseline around a later `reference_time`, without reading the events again."""
        return replace(self, reference_time=reference_time)

    @cached_property
    def end_time(self) -> int:
        """The time of the last visit, ignoring a sparse tail of visits from clocks that run ahead."""
        # Only the last day's worth of visits is searched. A shortfall before them is a gap.
        times = self.visit_times[-int(self._daily_visit_count) - 1 :]
        cumulative_expected = self._compute_cumulative_expected(times)
        tail_counts = np.arange(len(times))[::-1]
        shortfall = cumulative_expected[-1] - cumulative_expected - tail_counts / MIN_ACTIVE_RATIO
        end_index = np.argmax(shortfall)
        is_sparse_tail = shortfall[end_index] > thresholds.MIN_MISSED_VISITS
        is_short_tail = tail_counts[end_index] <= thresholds.MAJORITY_FRACTION * self._daily_visit_count
        return int(times[end_index if is_sparse_tail and is_short_tail else -1])

    def find_nearest_midnight(self, timezone: str) -> int:
        """Return the midnight after `end_time`, or the one before it if the data covers under half of that day."""
        last_day = to_local_day(np.array([self.end_time - 1]), timezone)[0]
        day_start, day_end = get_day_start(np.array([last_day, last_day + 1]), timezone)
        elapsed_fraction = (self.end_time - day_start) / DAY
        visit_fraction = np.count_nonzero(self.visit_times > day_start) / self._daily_visit_count
        is_early_in_day = max(elapsed_fraction, visit_fraction) < thresholds.MAJORITY_FRACTION
        return int(day_start if is_early_in_day else day_end)

    def find_complete_until(self, timezone: str) -> int:
        """Return `end_time`, or the next midnight if no visit is expected before it, as in a shop's quiet hours."""
        midnight = self.find_nearest_midnight(timezone)
        is_quiet = self._count_expected_visits(self.end_time, midnight) < 1
        return max(midnight, self.end_time) if is_quiet else self.end_time

    def is_truncated_before(self, time: int) -> bool:
        """Return whether the export ends at least MIN_TRUNCATION_US before `time`, with a visit expected in between."""
        is_long_before = time - self.end_time >= thresholds.MIN_TRUNCATION_US
        return is_long_before and self._count_expected_visits(self.end_time, time) >= 1

    def is_gap(self, interval: TimeInterval) -> bool:
        """Return whether an `interval` without events lasts a day or more, beyond chance and weekly closures."""
        if interval.duration < DAY or len(self.visit_times) <= thresholds.MIN_CASES_FOR_WARNING:
            return False
        if self._count_expected_visits(interval.start, interval.end) < self._min_gap_visit_count:
            return False
        return not is_weekly_closure(interval, self.closed_weekday_mask, self.timezone)

    def find_gap(self, start: int, stop: int) -> TimeInterval | None:
        """Return the longest interval between `start` and `stop` that the export lacks, or None if it has no gap."""
        gaps = []
        if self.visit_times[0] > start + DAY:
            gaps.append(TimeInterval(start, min(int(self.visit_times[0]), stop)))
        if self.end_time < stop - DAY:
            gaps.append(TimeInterval(max(self.end_time, start), stop))
        inner_times = self.visit_times[(self.visit_times > start) & (self.visit_times < stop)]
        edges = np.concatenate([[start], inner_times, [stop]])
        expected = np.diff(self._compute_cumulative_expected(edges))
        observed = np.ones(len(expected))  # each bin ends with one visit
        gap_ranges = find_gap_ranges(expected, observed, thresholds.MAX_RESIDUAL_RATIO, self._min_gap_visit_count)
        gaps += [TimeInterval(int(edges[bins.start]), int(edges[bins.stop])) for bins in gap_ranges]
        gaps = [gap for gap in gaps if not is_weekly_closure(gap, self.closed_weekday_mask, self.timezone)]
        return max(gaps, key=lambda gap: gap.duration, default=None)

    @cached_property
    def _baseline_visit_times(self) -> np.ndarray:
        visit_days = self.visit_times // DAY
        days, counts = np.unique(visit_days, return_counts=True)
        active_days = days[compute_active_day_mask(counts)]
        distance_order = np.argsort(np.abs(active_days - self.reference_time // DAY), kind="stable")
        baseline_days = active_days[distance_order[: thresholds.WEEKLY_PATTERN_DAY_COUNT]]
        return self.visit_times[np.isin(visit_days, baseline_days)]

    @cached_property
    def _daily_visit_count(self) -> float:
        _, counts = np.unique(self._baseline_visit_times // DAY, return_counts=True)
        return float(np.median(counts))

    @property
    def _min_gap_visit_count(self) -> float:
        return max(thresholds.MIN_GAP_DAY_FRACTION * self._daily_visit_count, thresholds.MIN_MISSED_VISITS)

    @cached_property
    def _baseline_times_of_day(self) -> np.ndarray:
        return np.sort(self._baseline_visit_times % DAY)

    def _count_expected_visits(self, start: int, stop: int) -> float:
        expected_by_start, expected_by_stop = self._compute_cumulative_expected(np.array([start, stop]))
        return float(expected_by_stop - expected_by_start)

    def _compute_cumulative_expected(self, times: np.ndarray) -> np.ndarray:
        """Return a running total for `times`, whose differences are the numbers of visits expected in between."""
        times_of_day = self._baseline_times_of_day
        day_fraction = np.searchsorted(times_of_day, times % DAY, side="right") / len(times_of_day)
        week_index, weekday = np.divmod(times // DAY, DAYS_PER_WEEK)
        open_mask = ~self.closed_weekday_mask
        preceding_open_days = week_index * open_mask.sum() + (np.cumsum(open_mask) - open_mask)[weekday]
        return self._daily_visit_count * (preceding_open_days + open_mask[weekday] * day_fraction)


def _find_visit_times(start_time: int, events: Events) -> np.ndarray:
    user_days = events.table.lazy().filter(start_time <= TIME_US).group_by("user", day=TIME_US // DAY)
    return user_days.agg(TIME_US.max()).select("time").collect().to_series().to_numpy()
