"""Profile each segment: its name, size, mean heatmap, distinctive indicators and later outcomes.

The segments are fitted and described on a sample of the events that fits in memory. Members and counts are computed
per shard and then merged. If the sample contains all events, it is the only shard and its assignment is reused.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, Self

import numpy as np
import polars as pl

from clickheat.applications.segments.activity_indicators import iter_activity_indicators
from clickheat.applications.segments.assignment import (
    CLUSTER_SAMPLE_SIZE,
    SegmentAssignment,
    assign_users,
    fit_segments,
)
from clickheat.applications.segments.conversion_indicators import iter_conversion_indicators
from clickheat.applications.segments.indicators import find_distinctive_indicators
from clickheat.applications.segments.naming import LAPSED_SEGMENT_NAME, name_segments, name_segments_by_indicators
from clickheat.applications.segments.outcomes import WEEK, add_conversion_rates, count_conversion_outcomes
from clickheat.applications.segments.segmentation import Segmentation
from clickheat.applications.segments.task_outcomes import add_task_means, count_task_outcomes
from clickheat.core.durations import format_duration
from clickheat.core.errors import ClickheatError
from clickheat.data.ingest.events import Events
from clickheat.data.shards.shards import Shards
from clickheat.data.timeline.days import get_day_start, to_local_day
from clickheat.dataset.examples import Examples
from clickheat.dataset.user_sampling import sample_uniformly
from clickheat.heatmap.renderer import Renderer
from clickheat.inference.run import Run
from clickheat.tasks.task import Task

PROFILE_SAMPLE_SIZE = 2000  # users per segment, for its mean heatmap, indicators and name


@dataclass(frozen=True)
class SegmentProfiles:
    """The members of each segment, and each segment's statistics."""

    task: Task
    segmentation: Segmentation
    members: pl.DataFrame  # user, segment, name, and the map coordinates x and y (null for lapsed users)
    table: pl.DataFrame  # one row per segment
    traits: pl.DataFrame  # segment, trait, and its fraction there (`share`) and among other active users (`others`)
    mean_heatmaps: np.ndarray  # (segments, rows, columns)
    renderer: Renderer  # rendered `mean_heatmaps`
    history_us: int  # the period before each moment that the names and traits describe
    user_count: int  # of all users in the events; `members` may be a sample of them
    reference_time_us: int  # as of which the users are assigned
    outcome_start_us: int  # the start of the last week or horizon of the events, in which outcomes are measured
    missing_outcome_reason: str | None  # a sentence that says why no outcomes are measured


class _AssignmentTimes(NamedTuple):
    """The cutoff times of the two assignments."""

    reference_time_us: int  # for the members
    outcome_start_us: int  # for the later outcomes
    missing_outcome_reason: str | None = None  # if set, the second assignment is skipped

    @classmethod
    def from_shards(cls, run: Run, shards: Shards) -> Self:
        """Return the task's reference time, and the latest such time that a complete outcome period follows."""
        if run.task.is_session_level:
            return cls(run.find_reference_time(shards), shards.period.end - WEEK)
        coverage = run.measure_coverage(shards)
        reference_time_us = run.find_reference_time(shards, coverage)
        if not run.task.is_conversion and not run.task.stated_target:
            reason = "The labels came from a table, so later outcomes cannot be computed from the events."
            return cls(reference_time_us, reference_time_us, reason)
        end_time_us = coverage.find_complete_until(run.timezone)
        label_deadline_us = run.task.find_label_deadline(end_time_us, run.timezone)
        outcome_duration_us = WEEK if run.task.is_conversion else run.task.horizon_us
        first_day = to_local_day(np.array([label_deadline_us - outcome_duration_us]), run.timezone)
        outcome_start_us = int(get_day_start(first_day, run.timezone)[0])
        return cls(reference_time_us, outcome_start_us, _explain_missing_outcomes(run.task, shards, outcome_start_us))


class _SegmentDescriptions(NamedTuple):
    """The parts of the profiles that are computed from a sample."""

    segmentation: Segmentation  # with names
    indicators: pl.DataFrame
    mean_heatmaps: np.ndarray


class _ShardMembership(NamedTuple):
    """The parts of the profiles that are computed per shard."""

    members: pl.DataFrame
    counts: pl.DataFrame  # one row per segment
    user_count: int


def build_segment_profiles(
    run: Run, shards: Shards, segments: Segmentation | int | None, max_user_count: int | None = None
) -> SegmentProfiles:
    """Assign the users in `shards` to segments, and profile each segment.

    `segments` is a fitted segmentation, or the number of segments to fit, or None to fit the best number. With
    `max_user_count`, all of `shards` is loaded into memory, and the profiles cover a random sample that has at most
    that many users who are not lapsed.
    """
    if max_user_count is None:
        sample = sample_uniformly(shards)
        events = sample.events
        has_all_users = sample.rates.non_converter_rate == 1
        del sample
    else:
        events = shards.collect_events(lambda shard: shard.table, "Loading the events")
        has_all_users = True
    examples = run.encode(events)
    sample_size = max_user_count if has_all_users else CLUSTER_SAMPLE_SIZE
    times = _AssignmentTimes.from_shards(run, shards)
    descriptions, assignment = _describe_segments(run, examples, segments, times.reference_time_us, sample_size)
    segmentation = descriptions.segmentation

    memberships: Iterable[_ShardMembership]
    if has_all_users:
        memberships = [_summarize_assignment(run, examples, segmentation, assignment, times, sample_size)]
    else:
        del events, examples, assignment  # frees the sample before the shards are loaded
        assign_shard = partial(_assign_shard, run, segmentation, times)
        memberships = shards.map_events(assign_shard, "Assigning all users to segments")
    return _merge_memberships(run, descriptions, times, memberships)


def _explain_missing_outcomes(task: Task, shards: Shards, outcome_start_us: int) -> str | None:
    """Return why the target of `task` cannot be measured in `shards` after `outcome_start_us`, or else None."""
    if task.is_conversion:
        return None
    if outcome_start_us < shards.period.start:
        return f"Later outcomes need more than {format_duration(task.horizon_us)} of events."
    try:
        task.check_events(shards.metadata)
    except ClickheatError as error:
        return f"Later outcomes cannot be computed from these events. {error}"
    return None


def _describe_segments(
    run: Run, examples: Examples, segments: Segmentation | int | None, cutoff_time_us: int, max_user_count: int | None
) -> tuple[_SegmentDescriptions, SegmentAssignment]:
    """Fit `segments` if needed, assign the users in `examples`, and describe each segment from its members."""
    segmentation = (
        segments if isinstance(segments, Segmentation) else fit_segments(run, examples, segments, cutoff_time_us)
    )
    assignment = assign_users(run, examples, segmentation, cutoff_time_us, max_user_count)
    segment_sizes = np.bincount(assignment.segment_numbers, minlength=segmentation.segment_count + 1)

    mean_heatmaps = []
    cluster_samples = {}  # excludes empty segments and the lapsed segment
    for segment_number in range(1, segmentation.segment_count + 1):
        member_rows = np.flatnonzero(assignment.segment_numbers == segment_number)
        sample = assignment.examples.take_rows(member_rows[:PROFILE_SAMPLE_SIZE])
        mean_heatmaps.append(sample.render_heatmaps().sum(0) / max(len(sample), 1))
        if len(member_rows) and segment_number <= len(segmentation.centroids):
            cluster_samples[segment_number] = sample

    cluster_sizes = segment_sizes[list(cluster_samples)]
    is_daily = segmentation.has_lapsed_segment
    indicator_samples = {
        number: iter_conversion_indicators(sample, is_daily)
        if run.task.is_conversion
        else iter_activity_indicators(sample)
        for number, sample in cluster_samples.items()
    }
    indicators = find_distinctive_indicators(indicator_samples, cluster_sizes)
    if segmentation.names is None and run.task.is_conversion:
        segmentation = _add_names(segmentation, name_segments(cluster_samples, is_daily))
    elif segmentation.names is None:
        segmentation = _add_names(segmentation, name_segments_by_indicators(list(cluster_samples), indicators))
    return _SegmentDescriptions(segmentation, indicators, np.stack(mean_heatmaps)), assignment


def _add_names(segmentation: Segmentation, names: dict[int, str]) -> Segmentation:
    if segmentation.has_lapsed_segment:
        names = names | {segmentation.segment_count: LAPSED_SEGMENT_NAME}
    segment_numbers = range(1, segmentation.segment_count + 1)
    return replace(segmentation, names=[names.get(number, f"Segment {number}") for number in segment_numbers])


def _assign_shard(run: Run, segmentation: Segmentation, times: _AssignmentTimes, shard: Events) -> _ShardMembership:
    examples = run.encode(shard)
    assignment = assign_users(run, examples, segmentation, times.reference_time_us)
    return _summarize_assignment(run, examples, segmentation, assignment, times, max_user_count=None)


def _summarize_assignment(
    run: Run,
    examples: Examples,
    segmentation: Segmentation,
    assignment: SegmentAssignment,
    times: _AssignmentTimes,
    max_user_count: int | None,
) -> _ShardMembership:
    """List the members in `assignment`, and count the outcomes of each segment's earlier members."""
    assign_previous = partial(assign_users, run, examples, segmentation, times.outcome_start_us, max_user_count)
    if run.task.is_conversion:
        counts = count_conversion_outcomes(segmentation, assignment, assign_previous(WEEK), times.outcome_start_us)
    else:
        previous_assignment = None if times.missing_outcome_reason else assign_previous()
        counts = count_task_outcomes(run, segmentation, assignment, previous_assignment)
    return _ShardMembership(_list_members(segmentation, assignment), counts, len(examples.timeline.user_ids))


def _list_members(segmentation: Segmentation, assignment: SegmentAssignment) -> pl.DataFrame:
    examples = assignment.examples
    return pl.DataFrame(
        {
            "user": examples.timeline.user_ids.gather(examples.windows.user_index),
            "segment": assignment.segment_numbers,
            "name": pl.Series(segmentation.names).gather(assignment.segment_numbers - 1),
            "x": assignment.map_coordinates[:, 0],
            "y": assignment.map_coordinates[:, 1],
        },
        nan_to_null=True,
    )


def _merge_memberships(
    run: Run, descriptions: _SegmentDescriptions, times: _AssignmentTimes, memberships: Iterable[_ShardMembership]
) -> SegmentProfiles:
    member_tables, count_tables, user_counts = zip(*memberships, strict=True)
    count_columns = pl.exclude("segment", "name")
    sums = pl.when(count_columns.count() > 0).then(count_columns.sum())  # null if null in every shard
    totals = pl.concat(count_tables).group_by("segment", "name", maintain_order=True).agg(sums)
    return SegmentProfiles(
        task=run.task,
        segmentation=descriptions.segmentation,
        members=pl.concat(member_tables),
        table=add_conversion_rates(totals) if run.task.is_conversion else add_task_means(totals, run.task.objective),
        traits=descriptions.indicators,
        mean_heatmaps=descriptions.mean_heatmaps,
        renderer=run.encoder.renderer,
        history_us=run.encoder.fine_renderer.layout.history_us,
        user_count=sum(user_counts),
        reference_time_us=times.reference_time_us,
        outcome_start_us=times.outcome_start_us,
        missing_outcome_reason=times.missing_outcome_reason,
    )
