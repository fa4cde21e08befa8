"""Checks of the events that the run of an outcome task is applied to. They may be those of any subset of the users."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

from clickheat.data.ingest.columns import format_names
from clickheat.data.shards.shards import Shards
from clickheat.data.timeline.days import to_date
from clickheat.data.validation import thresholds
from clickheat.data.validation.activity import get_dimension_values
from clickheat.data.validation.daily_visits import DailyVisits
from clickheat.data.validation.interface import (
    MAX_LISTED_NAMES,
    InputActivity,
    TaskRequirements,
    ValidationIssue,
    format_new_names,
)
from clickheat.data.validation.purchase_gaps import PurchaseGap
from clickheat.data.validation.scoring_activity import TrainingBaseline


@dataclass(frozen=True, kw_only=True)
class OutcomeInput(InputActivity):
    """The daily visits in the events, with the baseline of the run."""

    baseline: TrainingBaseline
    visits: DailyVisits | None  # None if no check could find an issue in them

    @classmethod
    def from_shards(cls, shards: Shards, activity: InputActivity, baseline: TrainingBaseline) -> Self:
        """Extend `activity`, which describes `shards`."""
        target = activity.task.stated_target
        # Scores do not need the columns that only the target reads, so the events may lack them.
        if target and not (target.is_selective and set(target.columns) <= set(shards.metadata.table.columns)):
            target = None
        has_all_names = set(_list_baseline_names(baseline)) <= set(shards.metadata.event_names)
        can_names_stop = len(shards.metadata.event_names) > 1 and shards.period.end > baseline.stats.counted_until
        needs_visits = target or can_names_stop or not has_all_names
        visits = DailyVisits.from_shards(shards, target, baseline.timezone) if needs_visits else None
        return cls(**vars(activity), baseline=baseline, visits=visits)

    @cached_property
    def absent_names(self) -> list[str]:
        """The common events of the run that never occur, although they are expected of this many visits."""
        if self.visits is None:
            return []
        visit_count = self.visits.activity.session_counts.sum()
        return [
            name
            for name in _list_baseline_names(self.baseline)
            if not self.visits.activity.get_event_counts(name).any()
            and visit_count * self.baseline.get_session_fraction(f"event {name}") >= thresholds.MIN_MISSED_SESSIONS
        ]

    @cached_property
    def stop_day_by_name(self) -> dict[str, int]:
        """For each common event of the run that stops after the training data, its first missing day."""
        if self.visits is None or self.visits.activity.days[-1] <= self.baseline.last_day:
            return {}
        stop_days = {name: self.visits.find_stop_day(name) for name in _list_baseline_names(self.baseline)}
        return {name: day for name, day in stop_days.items() if day is not None and day >= self.baseline.last_day}

    @cached_property
    def target_gaps(self) -> list[PurchaseGap]:
        """The periods that lack the expected events of the target, which is all days if it has none at all."""
        if self.visits is None or self.visits.target is None or self.ignores_check("target_gaps"):
            return []
        target = self.visits.target
        if target.select_names(self.absent_names) and not target.select_names(self.visits.activity.event_names):
            days = range(self.visits.activity.days[0], self.visits.activity.days[-1] + 1)
            return [PurchaseGap(days, self.visits.period, self.visits.period, is_final=True)]
        return self.visits.target_gaps


def check_target_gaps(activity: OutcomeInput, task: TaskRequirements) -> list[ValidationIssue]:
    """Warn about periods without the events of the target. `evaluate` excludes the labels that depend on them."""
    if activity.visits is None or not activity.visits.target_gaps:
        return []
    message = (
        f"{activity.visits.describe_target_gaps()} Users are scored as if they had none then. Add the missing events "
        "if you have them."
    )
    return [ValidationIssue(message)]


def check_event_drift(activity: OutcomeInput, task: TaskRequirements) -> list[ValidationIssue]:
    """Warn if events of the run are missing. Reject no known event at all, or a new name of the target's event."""
    missing_names = [*activity.absent_names, *activity.stop_day_by_name]
    if activity.visits is None or not missing_names:
        return []
    input_names = activity.visits.activity.event_names
    new_names = list(filter(activity.baseline.event_names.is_unknown, input_names))
    if new_names == input_names:
        message = (
            f"The run was trained with {format_names(missing_names, MAX_LISTED_NAMES)}, and knows none of these events"
            f"{format_new_names(new_names)}. Select the column of the run's event names with --event, or retrain."
        )
        return [ValidationIssue(message, is_error=True)]

    for name in task.stated_target.select_names(list(activity.stop_day_by_name)) if task.stated_target else []:
        stop_day = activity.stop_day_by_name[name]
        if successors := sorted(set(activity.visits.find_successors(name, stop_day)) & set(new_names)):
            message = (
                f"{format_names([name])} has vanished from the events since {to_date(stop_day)}, and the run's target "
                f"depends on it. If it was renamed{format_new_names(successors)}, restore the old name in the export, "
                "or retrain with both names in --target."
            )
            return [ValidationIssue(message, is_error=True)]
    message = (
        f"The run was trained with {format_names(missing_names, MAX_LISTED_NAMES)}, which the latest events lack"
        f"{format_new_names(new_names)}. Unless these users had none, their scores are less accurate: restore those "
        "events in the export, or retrain."
    )
    return [ValidationIssue(message)]


def _list_baseline_names(baseline: TrainingBaseline) -> list[str]:
    """Return the event names that the run reads and that were common in its latest training days."""
    names = get_dimension_values(baseline.stats.baseline_fractions, "event")
    return [name for name in names if name in baseline.event_names.role_by_name]
