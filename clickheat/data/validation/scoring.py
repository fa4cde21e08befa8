"""Validation before scoring: compare the events with a run's baseline, and count those that the run has not counted."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import polars as pl

from clickheat.core.check_names import append_check_name
from clickheat.core.durations import DAY
from clickheat.core.errors import ClickheatError
from clickheat.data.ingest.events import Events
from clickheat.data.ingest.privacy import quote_value
from clickheat.data.shards.shards import Shards
from clickheat.data.timeline.catalog import ItemCatalog
from clickheat.data.timeline.days import TimeInterval, drop_moments_in_gaps, format_intervals, get_day_start
from clickheat.data.timeline.item_stats import DailyCounts
from clickheat.data.timeline.timeline import STATISTICS_KEYS, Timeline
from clickheat.data.validation import thresholds
from clickheat.data.validation.activity import GROUP_COLUMNS, DailyActivity
from clickheat.data.validation.checks import run_checks
from clickheat.data.validation.interface import (
    InputActivity,
    TaskRequirements,
    ValidationIssue,
    log_warnings,
    raise_first_error,
)
from clickheat.data.validation.outcome_input import OutcomeInput
from clickheat.data.validation.purchase_counts import PurchaseCounts
from clickheat.data.validation.purchase_gaps import PurchaseGap
from clickheat.data.validation.scoring_activity import ScoringActivity, ScoringInput, TrainingBaseline


@dataclass(frozen=True)
class ScoringValidation:
    """The issues in the events to score, and the counts that may be added to the run's statistics."""

    issues: list[ValidationIssue]
    new_counts: DailyCounts | None  # of the complete days that the run has not counted, if there are any
    end_time: int
    event_gaps: list[TimeInterval]
    purchase_gaps: list[PurchaseGap]  # for a target, the gaps in the events that it counts
    label_events_name: str = "purchases"  # what `purchase_gaps` lack, for messages

    def drop_issues(self, check_name: str | None) -> ScoringValidation:
        """Return the validation without the issues of the check called `check_name`."""
        return replace(self, issues=[issue for issue in self.issues if issue.check_name != check_name])

    def report_issues(self) -> None:
        """Raise the first error, or else log the warnings."""
        raise_first_error(self.issues)
        log_warnings(self.issues)

    def require_purchases(self, period: TimeInterval, consequence: str) -> None:
        """Raise a ClickheatError that states `consequence` if a purchase gap overlaps `period`."""
        gaps = [gap.interval for gap in self.purchase_gaps]
        check_name = "purchase_gaps" if self.label_events_name == "purchases" else "target_gaps"
        _raise_on_overlap(gaps, period, self.label_events_name, consequence, check_name)

    def require_events(self, period: TimeInterval, consequence: str) -> None:
        """Raise a ClickheatError that states `consequence` if an event gap overlaps `period`."""
        _raise_on_overlap(self.event_gaps, period, "events", consequence, "event_gaps")

    def drop_invalid_moments(self, moments: pl.DataFrame) -> pl.DataFrame:
        """Drop the `moments` whose label window overlaps a purchase gap."""
        return drop_moments_in_gaps(moments, [gap.padded_interval for gap in self.purchase_gaps])


def validate_scoring_events(shards: Shards, task: TaskRequirements, baseline: TrainingBaseline) -> ScoringValidation:
    """Run the checks on `shards`, which use the run's event names. The caller must call `report_issues`."""
    end_time = shards.period.end
    input_activity = _describe_input(shards, task, baseline)
    if not task.is_conversion:
        outcome_input = OutcomeInput.from_shards(shards, input_activity, baseline)
        issues = run_checks(outcome_input, task)
        subject = f"{quote_value(task.stated_target.subject)} events" if task.stated_target else "events"
        return ScoringValidation(issues, None, end_time, outcome_input.event_gaps, outcome_input.target_gaps, subject)

    activity = _count_purchases(shards, input_activity, baseline)
    new_counts = None
    if end_time > baseline.stats.counted_until:
        recent_activity, uncounted_counts = _count_recent_events(shards, baseline)
        activity = ScoringActivity(**vars(activity), recent_activity=recent_activity)
        new_counts = uncounted_counts.remap_days(activity.complete_days) if activity.complete_days else None
    return ScoringValidation(
        run_checks(activity, task), new_counts, end_time, activity.event_gaps, activity.purchase_gaps
    )


def _raise_on_overlap(
    gaps: list[TimeInterval], period: TimeInterval, missing_data: str, consequence: str, check_name: str
) -> None:
    min_overlap_us = thresholds.MIN_GAP_DAY_FRACTION * min(DAY, period.duration)
    overlapping_gaps = [gap for gap in gaps if min(gap.end, period.end) - max(gap.start, period.start) > min_overlap_us]
    if overlapping_gaps:
        message = (
            f"The export lacks the {missing_data} of {format_intervals(overlapping_gaps)}, so {consequence}. Lost data "
            "and a closure, such as a public holiday, look the same. If data was lost, add the missing "
            f"{missing_data}. If there were none then, override this check."
        )
        raise ClickheatError(append_check_name(message, check_name))


def _describe_input(shards: Shards, task: TaskRequirements, baseline: TrainingBaseline) -> InputActivity:
    is_small_input = shards.event_count < thresholds.MIN_PATTERN_EVENT_COUNT
    was_trained_on_1970 = baseline.stats.counted_until < thresholds.MIN_PLAUSIBLE_TIME_US  # possible in format 1
    return InputActivity(
        task=task,
        metadata=shards.metadata,
        daily_volume=shards.daily_volume,
        skip_time_checks=is_small_input or was_trained_on_1970,
        closed_weekday_mask=baseline.closed_weekday_mask,
    )


def _count_purchases(shards: Shards, activity: InputActivity, baseline: TrainingBaseline) -> ScoringInput:
    count_shard = partial(PurchaseCounts.from_events, baseline.timezone)
    purchases = PurchaseCounts.from_shard_counts(list(shards.map_events(count_shard, "Counting purchases")))
    activity = replace(activity, purchase_count=purchases.purchase_count)
    return ScoringInput(**vars(activity), baseline=baseline, purchases=purchases)


def _count_recent_events(shards: Shards, baseline: TrainingBaseline) -> tuple[DailyActivity, DailyCounts]:
    """Return the activity from the first overlap day on, and the counts of the events that the run has not counted."""
    start_time = int(get_day_start(np.array([baseline.first_overlap_day]), baseline.timezone)[0])
    count_shard = partial(_count_shard, start_time, baseline.stats.counted_until, baseline.timezone, baseline.catalog)
    activities = []

    def stream_counts() -> Iterator[DailyCounts]:  # the item counts of all shards may not fit in memory together
        for activity, counts in shards.map_events(count_shard, "Counting items"):
            activities.append(activity)
            yield counts

    total_counts = DailyCounts.from_shard_counts(stream_counts(), shards.partition_table)
    return DailyActivity.from_shard_activities(activities), total_counts


def _count_shard(
    start_time: int, counted_until: int, timezone: str, catalog: ItemCatalog, events: Events
) -> tuple[DailyActivity, DailyCounts]:
    optional_columns = [name for name in (*STATISTICS_KEYS, *GROUP_COLUMNS) if name in events.table.columns]
    table = events.table.select("user", "time", "event", *optional_columns)
    table = table.filter(pl.col("time").to_physical() >= start_time)
    timeline = replace(Timeline.from_events(replace(events, table=table)), timezone=timezone)
    uncounted_timeline = catalog.fill_categories(timeline.filter_events(timeline.time > counted_until))
    return DailyActivity.from_timeline(timeline, table), DailyCounts.from_timeline(uncounted_timeline)
