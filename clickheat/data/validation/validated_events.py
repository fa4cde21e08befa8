"""Validation before training: one pass over the shards profiles the events and counts them for the item statistics."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain
from typing import NamedTuple

import numpy as np
import polars as pl

from clickheat.data.ingest.events import Events
from clickheat.data.shards.shards import Shards
from clickheat.data.timeline.item_stats import DailyCounts
from clickheat.data.timeline.timeline import Timeline
from clickheat.data.validation.activity import DailyActivity
from clickheat.data.validation.daily_visits import DailyVisits
from clickheat.data.validation.interface import ANY_CONVERSION_TASK, TaskRequirements
from clickheat.data.validation.profile import DatasetProfile
from clickheat.data.validation.training_activity import TrainingActivity
from clickheat.data.validation.validator import DataValidator

type Summarizer[Summary] = Callable[[Timeline, pl.DataFrame], Summary]


class SortedEvents(NamedTuple):
    """Events and the timeline that was built from them."""

    events: Events
    timeline: Timeline


@dataclass(frozen=True)
class EventScan:
    """What training needs from a pass over one shard, or over all shards.

    A shard that contains all events keeps its timeline for reuse, and defers the item counts: they take about as long
    as the timeline, and `rules` does not read them. Other shards are counted while they are in memory.
    """

    converter_event_count: int  # the events of the users who have a purchase
    sorted_events: SortedEvents | None = None
    precomputed_counts: DailyCounts | None = None

    @cached_property
    def daily_counts(self) -> DailyCounts:
        if self.sorted_events:
            return DailyCounts.from_timeline(self.sorted_events.timeline)
        assert self.precomputed_counts
        return self.precomputed_counts


@dataclass(frozen=True)
class ValidatedEvents:
    """The training events after validation. All fields except `validator` use the event names that training reads."""

    validator: DataValidator
    shards: Shards
    daily_activity: DailyActivity
    scan: EventScan


def validate_training_events(shards: Shards, task: TaskRequirements = ANY_CONVERSION_TASK) -> ValidatedEvents:
    """Profile `shards`, log the warnings, and apply the aliases and exclusions of event names.

    The result serves all conversion tasks if `task` is one. The caller raises errors with `validator.raise_on_errors`.
    """
    scan, profiles = _scan_shards(shards, DatasetProfile.from_timeline)
    profile = DatasetProfile.from_shard_profiles(profiles)
    activity = TrainingActivity.from_profile(profile, shards, ANY_CONVERSION_TASK if task.is_conversion else task)
    validator = DataValidator(activity)
    daily_activity = profile.daily_activity
    if validator.event_names.modifies_events:
        del scan  # frees its timeline before the next one is built
        shards = shards.transform_events(validator.event_names.translate_events)
        scan, activities = _scan_shards(shards, DailyActivity.from_timeline)
        daily_activity = DailyActivity.from_shard_activities(activities)
    if task.stated_target and task.stated_target.is_selective and not activity.ignores_check("target_gaps"):
        visits = DailyVisits.from_shards(shards, task.stated_target, shards.metadata.timezone)
        validator = DataValidator(replace(activity, visits=visits))
    validator.log_issues()
    return ValidatedEvents(validator, shards, daily_activity, scan)


def _scan_shards[Summary](shards: Shards, summarize: Summarizer[Summary]) -> tuple[EventScan, list[Summary]]:
    """Return the total over `shards` and each shard's result of `summarize`, building each timeline once."""
    scan_shard = partial(_scan_shard, summarize, shards.event_count)
    summaries = []
    converter_event_count = 0
    sorted_events = None

    def stream_counts() -> Iterator[DailyCounts]:  # the item counts of all shards may not fit in memory together
        nonlocal converter_event_count, sorted_events
        for scan, summary in shards.map_events(scan_shard, "Counting items and conversions"):
            summaries.append(summary)
            converter_event_count += scan.converter_event_count
            sorted_events = sorted_events or scan.sorted_events
            if scan.precomputed_counts:
                yield scan.precomputed_counts

    shard_counts = stream_counts()
    first_counts = next(shard_counts, None)
    total_counts = None
    if first_counts:
        total_counts = DailyCounts.from_shard_counts(chain([first_counts], shard_counts), shards.partition_table)
    return EventScan(converter_event_count, sorted_events, total_counts), summaries


def _scan_shard[Summary](
    summarize: Summarizer[Summary], total_event_count: int, events: Events
) -> tuple[EventScan, Summary]:
    timeline = Timeline.from_events(events)
    converter_event_count = int(np.diff(timeline.user_offsets)[timeline.has_purchase].sum())
    if len(events.table) == total_event_count:
        scan = EventScan(converter_event_count, sorted_events=SortedEvents(events, timeline))
    else:
        scan = EventScan(converter_event_count, precomputed_counts=DailyCounts.from_timeline(timeline))
    return scan, summarize(timeline, events.table)
