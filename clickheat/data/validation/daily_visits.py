"""Find the days on which an event is missing while others continue, for outcome tasks in training and in scoring.

A *visit* is all events of one user on one day. Visits are counted without sorting the events.
"""

from dataclasses import dataclass
from functools import cached_property, partial
from itertools import compress
from typing import Self

import numpy as np
import polars as pl

from clickheat.data.ingest.events import Events
from clickheat.data.ingest.privacy import quote_value
from clickheat.data.shards.shards import Shards
from clickheat.data.timeline.days import DAYS_PER_WEEK, TimeInterval, format_intervals, get_day_start, to_local_day
from clickheat.data.validation import thresholds
from clickheat.data.validation.activity import ALL_SESSIONS, DailyActivity
from clickheat.data.validation.gaps import find_irregular_gaps
from clickheat.data.validation.interface import TargetEvents
from clickheat.data.validation.purchase_gaps import PurchaseGap, find_purchase_gaps

TARGET_DIMENSION = "target"  # the visits with an event that the target counts


@dataclass(frozen=True)
class DailyVisits:
    """The number of visits on each day: in total, with each event name, and with an event that `target` counts."""

    activity: DailyActivity  # its sessions are visits
    target: TargetEvents | None  # None unless it selects events
    timezone: str
    first_matches: pl.DataFrame  # `user_count` by the users' `first_day`, and the `delay` in days until a target event

    @classmethod
    def from_shards(cls, shards: Shards, target: TargetEvents | None, timezone: str) -> Self:
        """Count the visits in `shards` by their day in `timezone`."""
        results = list(shards.map_events(partial(_count_visits, target, timezone), "Counting visits"))
        activity = DailyActivity.from_shard_activities(activity for activity, _ in results)
        return cls(activity, target, timezone, pl.concat(first_matches for _, first_matches in results))

    @cached_property
    def period(self) -> TimeInterval:
        """The time from the start of the first day to the end of the last."""
        boundary_days = np.array([self.activity.days[0], self.activity.days[-1] + 1])
        return TimeInterval(*get_day_start(boundary_days, self.timezone).tolist())

    @property
    def target_gaps(self) -> list[PurchaseGap]:
        """The periods that lack the expected events of the target."""
        return sorted(
            {gap for gaps in self._target_gaps_by_subject.values() for gap in gaps}, key=lambda gap: gap.interval
        )

    def describe_target_gaps(self) -> str:
        """Return a sentence that says which events of the target are missing, and when."""
        subjects = " and ".join(map(quote_value, self._target_gaps_by_subject))
        periods = format_intervals([gap.interval for gap in self.target_gaps])
        return f"The target reads {subjects}, which the events lack around {periods} while other events continue."

    def find_target_stop(self) -> tuple[str, int] | None:
        """Return what the target reads and the events lack up to their end, with the first such day, or else None."""
        for subject, gaps in self._target_gaps_by_subject.items():
            if gaps[-1].is_final:
                return subject, self._find_first_missing_day(gaps[-1], self._get_subject_counts(subject))
        return None

    def find_stop_day(self, event_name: str) -> int | None:
        """Return the day from which `event_name` is missing up to the end, or None if it does not stop."""
        counts = self.activity.get_event_counts(event_name)
        gaps = self._find_gaps(counts)
        return self._find_first_missing_day(gaps[-1], counts) if gaps and gaps[-1].is_final else None

    def find_successors(self, stopped_name: str, stop_day: int) -> list[str]:
        """Return the event names that start on `stop_day` with about the frequency that `stopped_name` had."""
        before_stop = self.activity.days < stop_day
        visit_count = self.activity.session_counts[before_stop].sum()
        expected_fraction = self.activity.get_event_counts(stopped_name)[before_stop].sum() / max(visit_count, 1)
        if not expected_fraction:
            return []
        names = self.activity.event_names
        return self.activity.find_successors(names, stop_day, expected_fraction, thresholds.MAX_SUCCESSOR_FACTOR)

    @cached_property
    def _target_gaps_by_subject(self) -> dict[str, list[PurchaseGap]]:
        """The gaps of all the target's events together, or else of each event name that it lists."""
        if self.target is None:
            return {}
        target_counts = self.activity.get_counts(TARGET_DIMENSION)
        names = self.target.select_names(self.activity.event_names)
        if gaps := self._find_target_gaps(target_counts):
            return {names[0] if len(names) == 1 else self.target.subject: gaps}
        gaps_by_name = {}
        for name in names if len(names) > 1 else []:
            gaps = self._find_target_gaps(self.activity.get_event_counts(name))
            # A gap is harmless if the name is rare, or if another listed name replaces it.
            if gaps := [gap for gap in gaps if self._has_low_rate(target_counts, gap)]:
                gaps_by_name[name] = gaps
        return gaps_by_name

    def _find_target_gaps(self, counts: np.ndarray) -> list[PurchaseGap]:
        return [gap for gap in self._find_gaps(counts) if not self._is_initial_delay(gap)]

    def _is_initial_delay(self, gap: PurchaseGap) -> bool:
        """Return whether `gap` opens the log, and later users too reach the target late, as after a trial."""
        if gap.interval.start > self.period.start:
            return False
        later_users = self.first_matches.filter(pl.col("first_day") >= gap.days.stop)
        user_count = int(later_users["user_count"].sum())
        early_count = later_users.filter(pl.col("delay") < len(gap.days) / 2)["user_count"].sum()
        return (
            user_count >= thresholds.MIN_CASES_FOR_ERROR and early_count <= thresholds.MAX_RESIDUAL_RATIO * user_count
        )

    def _get_subject_counts(self, subject: str) -> np.ndarray:
        is_name = subject in self.activity.event_names
        return self.activity.get_event_counts(subject) if is_name else self.activity.get_counts(TARGET_DIMENSION)

    def _find_gaps(self, counts: np.ndarray) -> list[PurchaseGap]:
        """Return the gaps in the daily `counts` as for purchases, except for the pauses of a periodic event."""
        table = pl.DataFrame({"day": self.activity.days, "sessions": self.activity.session_counts, "bought": counts})
        all_days = DailyActivity(table.with_columns(dimension=pl.lit(ALL_SESSIONS)))
        # The occurrences of a monthly event would be dropped as peak days, so its cycle is searched on all days.
        gaps = find_purchase_gaps(all_days, counts, self.timezone, detect_stop=False)
        long_gaps = [gap for gap in gaps if len(gap.days) > DAYS_PER_WEEK]
        irregular_gaps = self._drop_pauses(long_gaps)
        if irregular_gaps != long_gaps:
            return irregular_gaps
        regular = all_days.select_regular_days()
        return self._drop_pauses(find_purchase_gaps(regular, regular.conversion_counts, self.timezone))

    def _drop_pauses(self, gaps: list[PurchaseGap]) -> list[PurchaseGap]:
        intervals = [gap.interval for gap in gaps]
        return list(compress(gaps, find_irregular_gaps(intervals, self.period, thresholds.MIN_EVENT_PAUSE_FRACTION)))

    def _find_first_missing_day(self, gap: PurchaseGap, counts: np.ndarray) -> int:
        """Return the first day of `gap`, or the second if the daily `counts` show that the first is only partial."""
        return gap.days.start + int(counts[self.activity.days == gap.days.start].any())

    def _has_low_rate(self, counts: np.ndarray, gap: PurchaseGap) -> bool:
        """Return whether the daily `counts` per visit are much lower within `gap` than outside it."""
        gap_mask = np.isin(self.activity.days, gap.days)
        visit_counts = self.activity.session_counts
        outside_rate = counts[~gap_mask].sum() / max(visit_counts[~gap_mask].sum(), 1)
        return bool(counts[gap_mask].sum() < thresholds.MIN_VOLUME_RATIO * outside_rate * visit_counts[gap_mask].sum())


def _count_visits(target: TargetEvents | None, timezone: str, events: Events) -> tuple[DailyActivity, pl.DataFrame]:
    day = to_local_day(events.table["time"].to_physical().to_numpy(), timezone)
    table = events.table.select("event", user=pl.col("user").hash(), day=day)
    visit_count = pl.col("user").n_unique().alias("sessions")
    by_name = table.group_by("event", "day").agg(visit_count)
    tables = [
        by_name.select("day", "sessions", dimension="event " + pl.col("event").cast(pl.String)),
        table.group_by("day").agg(visit_count).with_columns(dimension=pl.lit(ALL_SESSIONS)),
    ]
    if target is None:
        return DailyActivity(pl.concat(tables)), pl.DataFrame()

    matches = table.filter(target.match_rows(events))
    tables.append(matches.group_by("day").agg(visit_count).with_columns(dimension=pl.lit(TARGET_DIMENSION)))
    first_days = table.group_by("user").agg(first_day=pl.min("day"))
    users = matches.group_by("user").agg(pl.min("day")).join(first_days, "user")
    first_matches = users.group_by("first_day", delay=pl.col("day") - pl.col("first_day")).agg(user_count=pl.len())
    return DailyActivity(pl.concat(tables)), first_matches
