"""The validation result of the training events: their issues, and the repairs that training applies."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import polars as pl

from clickheat.core.progress import log
from clickheat.data.ingest.events import Events
from clickheat.data.shards.shards import Shards
from clickheat.data.timeline.days import drop_moments_in_gaps
from clickheat.data.timeline.event_names import EventNames
from clickheat.data.timeline.timeline import Timeline
from clickheat.data.validation.checks import run_checks
from clickheat.data.validation.interface import (
    ANY_CONVERSION_TASK,
    ANY_OUTCOME_TASK,
    TaskRequirements,
    ValidationIssue,
    raise_first_error,
)
from clickheat.data.validation.profile import DatasetProfile
from clickheat.data.validation.training_activity import TrainingActivity


@dataclass(frozen=True)
class DataValidator:
    """Runs the checks on one profile of the training events, for any number of tasks."""

    activity: TrainingActivity

    @classmethod
    def from_shards(cls, shards: Shards) -> Self:
        """Profile `shards` in one pass: for conversion tasks if they have a conversion event, else for any outcome."""
        profiles = list(shards.map_events(_profile_shard, "Profiling the events"))
        has_conversion = "purchase" in shards.metadata.roles.values() or shards.metadata.plan.get("conversion")
        task = ANY_CONVERSION_TASK if has_conversion else ANY_OUTCOME_TASK
        return cls(TrainingActivity.from_profile(DatasetProfile.from_shard_profiles(profiles), shards, task))

    @cached_property
    def issues(self) -> list[ValidationIssue]:
        """The issues that affect the task of `activity`."""
        return run_checks(self.activity, self.activity.task)

    def log_issues(self, fatal: bool = False) -> None:
        """Log the warnings. With `fatal`, log the errors instead, for a command that continues despite them."""
        for issue in self.issues:
            if issue.is_error == fatal:
                log.warning(issue.message)

    def raise_on_errors(self, task: TaskRequirements) -> None:
        """Raise a ClickheatError if no valid model for `task` can be trained on the events."""
        raise_first_error(run_checks(self.activity, task))

    @cached_property
    def event_names(self) -> EventNames:
        """The event names that training reads, with aliases for renamed events and without the excluded ones."""
        metadata = self.activity.metadata
        aliases = self.activity.aliases
        excluded_names = [*self.activity.leaking_names, *self.activity.discontinued_names]
        names = [name for name in metadata.event_names if name not in excluded_names and name not in aliases]
        return EventNames({name: metadata.roles.get(name) for name in names}, aliases, excluded_names)

    @property
    def days_without_purchases(self) -> list[int]:
        """The days of all purchase gaps, which must not enter the item statistics."""
        return [day for gap in self.activity.purchase_gaps for day in gap.days]

    def drop_invalid_moments(self, moments: pl.DataFrame) -> pl.DataFrame:
        """Drop the `moments` of shared ids, and those whose label window overlaps a purchase or target gap."""
        shared_ids = [user.user_id for user in self.activity.shared_ids]
        if shared_ids:
            moments = moments.filter(~pl.col("user").is_in(shared_ids))
        gaps = [*self.activity.purchase_gaps, *self.activity.target_gaps]
        return drop_moments_in_gaps(moments, [gap.padded_interval for gap in gaps])


def _profile_shard(events: Events) -> DatasetProfile:
    return DatasetProfile.from_timeline(Timeline.from_events(events), events.table)
