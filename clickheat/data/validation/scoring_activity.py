"""The input of the scoring checks: the activity in new events, compared with a run's baseline.

A day is *complete* if it contains all users. A subset, such as the users with a cart, must not update the run's
statistics. Only two things show that the events contain all users: they reproduce the run's last counted days, or the
user says so. Volume and rates can then veto a day. That decision depends only on that day and earlier ones, and only
later days read its counts.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl

from clickheat.data.timeline.catalog import ItemCatalog
from clickheat.data.timeline.days import DAYS_PER_WEEK, to_local_day
from clickheat.data.timeline.event_names import EventNames
from clickheat.data.timeline.item_stats import ItemStats
from clickheat.data.validation import thresholds
from clickheat.data.validation.activity import (
    ALL_SESSIONS,
    FUNNEL_STEPS,
    GROUP_COLUMNS,
    DailyActivity,
    estimate_typical_fraction,
    get_dimension_values,
)
from clickheat.data.validation.interface import InputActivity
from clickheat.data.validation.purchase_counts import PurchaseCounts
from clickheat.data.validation.purchase_gaps import PurchaseGap, find_purchase_gaps
from clickheat.data.validation.weekdays import find_closed_weekdays, has_weekly_pattern


@dataclass(frozen=True)
class TrainingBaseline:
    """What a run recorded about its training events."""

    stats: ItemStats
    event_names: EventNames
    catalog: ItemCatalog
    timezone: str

    @cached_property
    def last_day(self) -> int:
        """The day on which the run's counts end. It may be counted only in part."""
        return int(to_local_day(np.array([self.stats.counted_until]), self.timezone)[0])

    @property
    def first_overlap_day(self) -> int:
        """The first of the counted days that are compared with new events."""
        return self.last_day - thresholds.OVERLAP_DAY_COUNT

    @cached_property
    def daily(self) -> DailyActivity:
        """The sessions and conversions of every counted day."""
        return DailyActivity(self.stats.counts.session_counts.with_columns(dimension=pl.lit(ALL_SESSIONS)))

    @cached_property
    def closed_weekday_mask(self) -> np.ndarray | None:
        """The weekdays with little traffic, or None if the run has counted too few days to tell."""
        if not has_weekly_pattern(self.daily.days, self.daily.session_counts):
            return None
        return find_closed_weekdays(self.daily.days, self.daily.session_counts)

    @cached_property
    def recent_counts(self) -> pl.DataFrame:
        """The `sessions` and `bought` of each of the run's latest regular, active days."""
        regular_days = self.daily.select_regular_days().table.drop("dimension")
        active_days = regular_days.filter(pl.col("sessions") >= self.stats.min_daily_sessions)
        finished_days = active_days.filter(pl.col("day") < self.last_day)
        return (finished_days if len(finished_days) else active_days).tail(thresholds.BASELINE_DAY_COUNT)

    @cached_property
    def conversion_rate(self) -> float:
        """The fraction of the sessions that have a purchase, on a typical day of `recent_counts`."""
        counts = self.recent_counts
        return estimate_typical_fraction(counts["bought"].to_numpy(), counts["sessions"].to_numpy())

    @cached_property
    def sessions_by_weekday(self) -> np.ndarray:
        """The median session count of each weekday, indexed by day modulo DAYS_PER_WEEK."""
        weekdays = self.recent_counts["day"].to_numpy() % DAYS_PER_WEEK
        session_counts = self.recent_counts["sessions"].to_numpy()
        medians = np.empty(DAYS_PER_WEEK)
        for weekday in range(DAYS_PER_WEEK):
            weekday_counts = session_counts[weekdays == weekday]
            medians[weekday] = np.median(weekday_counts if len(weekday_counts) > 1 else session_counts)
        return medians

    @property
    def funnel_steps(self) -> list[str]:
        """The dimensions of the funnel steps that the training events had."""
        return [step for step in FUNNEL_STEPS if step in self.stats.baseline_fractions]

    @property
    def has_attributed_purchases(self) -> bool:
        """Whether most converting sessions in training also had an event other than the purchase."""
        return any(
            self.get_session_fraction(f"event {name}") - self.get_non_converting_fraction(f"event {name}")
            > thresholds.MAJORITY_FRACTION * self.stats.baseline_rate
            for name in get_dimension_values(self.stats.baseline_fractions, "event")
            if self.event_names.role_by_name.get(name) != "purchase"
        )

    def get_session_fraction(self, dimension: str) -> float:
        """Return the fraction of the training sessions that had `dimension`."""
        return self.stats.baseline_fractions[dimension][0]

    def get_non_converting_fraction(self, dimension: str) -> float:
        """Return the fraction of the training sessions that had `dimension` and no purchase."""
        return self.stats.baseline_fractions[dimension][1]


@dataclass(frozen=True, kw_only=True)
class ScoringInput(InputActivity):
    """The counts of all events that a run is applied to."""

    baseline: TrainingBaseline
    purchases: PurchaseCounts

    @cached_property
    def weekdays_without_orders(self) -> np.ndarray:
        """A mask of the weekdays on which the shop takes no orders, from the run if it has counted enough days."""
        activity = self.purchases.daily_visits if self.closed_weekday_mask is None else self.baseline.daily
        return activity.find_weekdays_without_orders()

    @cached_property
    def purchase_gaps(self) -> list[PurchaseGap]:
        """The periods that have visits but lack the purchases expected of them."""
        if self.ignores_check("purchase_gaps"):
            return []
        regular = self.purchases.daily_visits.drop_weekdays(self.weekdays_without_orders).drop_peak_days()
        return find_purchase_gaps(regular, regular.conversion_counts, self.baseline.timezone)


@dataclass(frozen=True, kw_only=True)
class ScoringActivity(ScoringInput):
    """The activity in events after a run's statistics end. A `day_mask` selects days of `uncounted_activity`."""

    recent_activity: DailyActivity  # starts OVERLAP_DAY_COUNT days before `baseline.last_day`

    @cached_property
    def daily(self) -> DailyActivity:
        """The part of `recent_activity` on the weekdays on which the shop takes orders."""
        return self.recent_activity.drop_weekdays(self.weekdays_without_orders)

    @cached_property
    def uncounted_activity(self) -> DailyActivity:
        """The activity on the days that the run has not counted to their end."""
        return self.daily.select_since(self.baseline.last_day)

    @cached_property
    def matches_baseline(self) -> bool | None:
        """Whether the events have about the run's counts on the days that both cover. None if there is no such day."""
        if self._overlap.is_empty():
            return None
        matching_days = self._overlap.filter(pl.col("session_ratio") >= thresholds.MIN_OVERLAP_SESSION_RATIO)
        if len(matching_days) <= thresholds.MAJORITY_FRACTION * len(self._overlap):
            return False
        conversion_count, baseline_count = matching_days.select("bought", "bought_baseline").sum().row(0)
        return conversion_count >= thresholds.MIN_OVERLAP_PURCHASE_RATIO * baseline_count

    @cached_property
    def reproduces_baseline(self) -> bool:
        """Whether the events have the run's sessions and conversions on every counted day since they start."""
        baseline_counts = self.baseline.daily.table.filter(
            pl.col("day").is_between(self.baseline.first_overlap_day, self.baseline.last_day, closed="left")
        )
        counts = self.recent_activity.table.filter(pl.col("dimension") == ALL_SESSIONS)
        overlap = baseline_counts.join(counts, "day", how="left", suffix="_input").fill_null(0).sort("day")
        session_ratio = pl.col("sessions_input") / pl.col("sessions")
        overlap = overlap.filter((session_ratio > thresholds.MAX_RESIDUAL_RATIO).cum_max())  # ignores wrong clocks
        is_partial_first_day = (pl.int_range(pl.len()) == 0) & (session_ratio < 1)
        overlap = overlap.filter(~is_partial_first_day)

        expected = overlap.select("sessions", "bought").cast(pl.Int64).to_numpy()
        difference = overlap.select("sessions_input", "bought_input").cast(pl.Int64).to_numpy() - expected
        totals = expected.sum(axis=0)
        deficit = np.maximum(-difference, 0).sum(axis=0)
        excess = np.maximum(difference, 0).sum(axis=0)
        return bool(
            totals[0] >= self.baseline.stats.min_daily_sessions
            and (deficit <= thresholds.MAX_OVERLAP_DEFICIT * totals).all()
            and (excess <= thresholds.MAX_OVERLAP_EXCESS * totals).all()
        )

    @property
    def matches_baseline_exactly(self) -> bool:
        """Whether those days lack no session at all, which rules out even a filter on the latest buyers."""
        return bool(self.matches_baseline and (self._overlap["session_ratio"] >= 1).all())

    def has_baseline_volume(self, day_mask: np.ndarray) -> bool:
        """Return whether the days in `day_mask` exceed MIN_VOLUME_RATIO of the baseline by a standard deviation."""
        days = self.uncounted_activity.days
        if day_mask.sum() > 1:
            day_mask = day_mask & (days > self.daily.days[0])  # the export may start in the middle of its first day
        session_count = self.uncounted_activity.session_counts[day_mask].sum()
        expected_count = self.baseline.sessions_by_weekday[days[day_mask] % DAYS_PER_WEEK].sum()
        return bool(session_count - np.sqrt(session_count) >= thresholds.MIN_VOLUME_RATIO * expected_count)

    @cached_property
    def complete_days(self) -> dict[int, int]:
        """A mapping from each day that updates the statistics to the day on which it was classified as complete."""
        order_days = self.uncounted_activity.days
        if self.metadata.validation.update_statistics:
            accepted_days = {day: day for day in order_days.tolist()}
        elif self.reproduces_baseline:
            accepted_days = self.plausible_days
        else:
            return {}

        complete_days = {}
        decision_day: int | None = self.baseline.last_day
        for day in self.recent_activity.select_since(self.baseline.last_day).days.tolist():
            # A weekday without orders shares the decision on the preceding day.
            if not self.weekdays_without_orders[day % DAYS_PER_WEEK]:
                decision_day = None if self._lacks_purchases(order_days == day) else accepted_days.get(day)
            if decision_day is not None:
                complete_days[day] = max(day, decision_day)
        return complete_days

    @cached_property
    def plausible_days(self) -> dict[int, int]:
        """A mapping from each day whose volume and rates fit all users to the day on which that was decided."""
        if self.matches_baseline is False:
            return {}
        days = self.uncounted_activity.days
        plausible_days: dict[int, int] = {}
        latest_plausible_day = self.baseline.last_day - 1 if self.matches_baseline else None
        for day in days.tolist():
            window_start = day - thresholds.CLASSIFICATION_DAY_COUNT
            window_mask = (days > window_start) & (days <= day)
            day_mask = days == day
            evidence_mask = day_mask | (window_mask & (days > self.baseline.last_day))
            follows_plausible_day = latest_plausible_day is not None and latest_plausible_day >= window_start
            is_window_plausible = self._is_plausible(evidence_mask, follows_plausible_day)
            if is_window_plausible and self._is_plausible(day_mask, follows_plausible_day=True):
                latest_plausible_day = day
                for window_day in days[window_mask].tolist():
                    plausible_days.setdefault(window_day, day)
        return plausible_days

    @cached_property
    def _overlap(self) -> pl.DataFrame:
        """The days that both the run and the events cover, with the `session_ratio` of the events to the run."""
        counts = self.daily.table.filter(pl.col("dimension") == ALL_SESSIONS, pl.col("day") < self.baseline.last_day)
        overlap = counts.join(self.baseline.recent_counts, "day", suffix="_baseline").sort("day")
        overlap = overlap.with_columns(session_ratio=pl.col("sessions") / pl.col("sessions_baseline"))
        overlap = overlap.filter(pl.col("session_ratio") > thresholds.MAX_RESIDUAL_RATIO)  # ignores wrong clocks
        is_first_day = pl.int_range(pl.len()) == 0
        is_partial_first_day = is_first_day & (pl.col("session_ratio") < thresholds.MIN_OVERLAP_SESSION_RATIO)
        return overlap.filter(~is_partial_first_day)

    def _lacks_purchases(self, day_mask: np.ndarray) -> bool:
        expected_count = self.uncounted_activity.session_counts[day_mask].sum() * self.baseline.conversion_rate
        is_absent = not self.uncounted_activity.conversion_counts[day_mask].any()
        return bool(is_absent and expected_count >= thresholds.MIN_EXPECTED_STEP_SESSIONS)

    def _is_plausible(self, day_mask: np.ndarray, follows_plausible_day: bool) -> bool:
        """Return whether the volume and the rates on the days in `day_mask` are plausible for all users."""
        steps = self.baseline.funnel_steps
        conversion_count = self.uncounted_activity.conversion_counts[day_mask].sum()
        observed = np.array(
            [conversion_count, *(self.uncounted_activity.get_counts(step)[day_mask].sum() for step in steps)]
        )
        baseline_rates = np.array([self.baseline.conversion_rate, *map(self.baseline.get_session_fraction, steps)])
        expected = self.uncounted_activity.session_counts[day_mask].sum() * baseline_rates

        is_absent = observed < thresholds.MAX_RESIDUAL_RATIO * expected
        if (is_absent & (expected >= thresholds.MIN_EXPECTED_STEP_SESSIONS)).any():
            return False
        if self.has_baseline_volume(day_mask):
            if follows_plausible_day:  # a peak or a sale may have any rates
                return True
            max_counts = thresholds.MAX_RATE_RATIO * expected
            is_plausible = conversion_count > 0 and (observed <= max_counts + np.sqrt(max_counts)).all()
        else:
            max_counts = thresholds.MAX_RATE_RATIO_AT_LOW_VOLUME * expected
            max_counts = np.maximum(max_counts, thresholds.MIN_EXPECTED_STEP_SESSIONS)
            is_plausible = follows_plausible_day and (observed <= max_counts).all()
        return bool(is_plausible) and not any(self._is_filtered_by(column, day_mask) for column in GROUP_COLUMNS)

    def _is_filtered_by(self, column: str, day_mask: np.ndarray) -> bool:
        """Return whether common values of `column` are absent on the days in `day_mask`, while others remain."""
        session_count = self.uncounted_activity.session_counts[day_mask].sum()
        values = get_dimension_values(self.baseline.stats.baseline_fractions, column)
        dimensions = [f"{column} {value}" for value in values]
        observed = np.array([self.uncounted_activity.get_counts(dimension)[day_mask].sum() for dimension in dimensions])
        fractions = np.array([self.baseline.get_session_fraction(dimension) for dimension in dimensions])
        absent_fraction = fractions[observed == 0].sum()
        noise_fraction = (fractions * np.exp(-fractions * session_count)).sum()  # expected to be absent by chance
        min_fraction = thresholds.MIN_ABSENT_GROUP_FRACTION + thresholds.ABSENT_GROUP_NOISE_FACTOR * noise_fraction
        return bool(absent_fraction >= min_fraction and observed.sum() > thresholds.MAJORITY_FRACTION * session_count)
