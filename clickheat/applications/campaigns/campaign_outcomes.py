"""Determine the outcome of each person in a campaign's groups, from the events or from a label table."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import polars as pl

from clickheat.applications.campaigns.campaign_groups import CampaignGroups
from clickheat.applications.campaigns.identity import total_by_identity, total_by_person
from clickheat.core.check_names import append_check_name
from clickheat.core.durations import DAY
from clickheat.core.errors import ClickheatError
from clickheat.data.ingest.events import Events
from clickheat.data.shards.shards import Shards
from clickheat.data.timeline.days import TimeInterval, to_datetime
from clickheat.data.timeline.timeline import Timeline
from clickheat.data.validation.coverage import TIME_US, TimeCoverage
from clickheat.data.validation.scoring import ScoringValidation
from clickheat.tasks.task import Task

MAX_LABEL_OFFSET_US = DAY  # between the start of a campaign and the time of a label that describes it


class GroupOutcomes(NamedTuple):
    """The label of each row of the mailed and control groups: Boolean for a class, and otherwise an amount."""

    mailed: np.ndarray
    control: np.ndarray


def measure_outcomes(
    groups: CampaignGroups, task: Task, shards: Shards, coverage: TimeCoverage, validation: ScoringValidation
) -> GroupOutcomes:
    """Return the outcome of `task` during the campaign of `groups`, from the events in `shards`."""
    task.check_events(shards.metadata)
    period = TimeInterval(groups.start_time_us, groups.stop_time_us)
    totals = pl.concat(shards.map_events(partial(_total_shard, task, period), "Finding the campaign's outcomes"))
    if "event_gaps" not in shards.metadata.validation.ignored_checks:
        _check_coverage(groups, coverage, validation.event_gaps, task)
    if totals.is_empty() and task.is_conversion:
        raise ClickheatError(
            f"The events contain no conversion by any user during the campaign of {groups.audience_name}. Include the "
            "conversion events in the export or, if that event was renamed, pass its new name with --conversion."
        )
    if totals.is_empty():
        raise ClickheatError(
            f"No event of any user during the campaign of {groups.audience_name} matches the run's target, "
            f"{task.outcome_description}. Include those events in the export."
        )
    validation.require_purchases(period, f"the buyers of {groups.audience_name} would be undercounted")

    def compute_labels(people: pl.DataFrame) -> np.ndarray:
        amounts = total_by_person(people, totals)
        return (amounts > 0) != task.predicts_absence if task.objective.is_classification else amounts

    return GroupOutcomes(compute_labels(groups.mailed), compute_labels(groups.control))


def look_up_outcomes(groups: CampaignGroups, labels: pl.DataFrame) -> GroupOutcomes:
    """Return each person's row of `labels` that is nearest to the start of the campaign. Everyone must have one."""
    offset_us = (TIME_US - groups.start_time_us).abs()
    labels = labels.filter(offset_us <= MAX_LABEL_OFFSET_US).sort(offset_us, "time").unique("user", keep="first")
    user_ids = pl.concat([groups.mailed.select("user"), groups.control.select("user")])
    outcomes = user_ids.join(labels, "user", "left", maintain_order="left")["label"]
    if outcomes.has_nulls():
        raise ClickheatError(
            f"{outcomes.null_count():,} of the {len(outcomes):,} people in {groups.audience_name} and its control "
            f"group have no label within a day of {to_datetime(groups.start_time_us):%Y-%m-%d %H:%M} UTC, when the "
            "campaign started. Omitting them could bias the result. Give --labels a row for each user in both files, "
            "with the files' time and the outcome after it."
        )
    return GroupOutcomes(*np.split(outcomes.to_numpy(), [len(groups.mailed)]))


def _total_shard(task: Task, period: TimeInterval, events: Events) -> pl.DataFrame:
    """Return `total_by_identity` for the events in `period` that count for `task`."""
    is_in_period = TIME_US.is_between(period.start, period.end, closed="right")
    if task.is_conversion:
        return total_by_identity(
            events.filter_by_role("purchase").filter(is_in_period).with_columns(amount=1.0), events
        )
    table = events.table.filter(is_in_period)
    timeline = Timeline.from_events(replace(events, table=table))
    amounts = table[timeline.source_row].with_columns(amount=task.compute_event_amounts(timeline))
    return total_by_identity(amounts.filter(pl.col("amount") != 0), events)


def _check_coverage(groups: CampaignGroups, coverage: TimeCoverage, event_gaps: list[TimeInterval], task: Task) -> None:
    """Raise `ClickheatError` if `coverage` has a gap within the complete days of the campaign."""
    start_time_us = groups.start_time_us
    duration_us = groups.stop_time_us - start_time_us
    if duration_us > DAY:
        duration_us -= duration_us % DAY
    stop_time_us = start_time_us + duration_us
    coverage = coverage.move_baseline(start_time_us)
    gap = coverage.find_gap(start_time_us, stop_time_us)
    if gap is None and not task.is_conversion:
        gap = _find_missing_days(TimeInterval(start_time_us, stop_time_us), coverage, event_gaps)
    if gap:
        consequence = "buyers would be undercounted" if task.is_conversion else "the outcomes would be incomplete"
        closure = "the shop was closed" if task.is_conversion else "there was no activity"
        message = (
            f"The campaign of {groups.audience_name} runs from {_format_period(start_time_us, stop_time_us)} UTC, and "
            f"the events do not cover {_format_period(*gap)}, so {consequence}. "
            f"After the campaign has ended, pass the events of all its days. If {closure} then, as on a "
            "public holiday, override this check."
        )
        raise ClickheatError(append_check_name(message, "event_gaps"))


def _find_missing_days(
    period: TimeInterval, coverage: TimeCoverage, event_gaps: list[TimeInterval]
) -> TimeInterval | None:
    """Return whole days of `period` without events. `TimeCoverage.find_gap` cannot find them if the times are dates."""
    if coverage.end_time <= period.end - DAY and coverage.is_truncated_before(period.end):
        return TimeInterval(coverage.end_time, period.end)
    overlaps = (TimeInterval(max(gap.start, period.start), min(gap.end, period.end)) for gap in event_gaps)
    return next((overlap for overlap in overlaps if overlap.duration > DAY), None)


def _format_period(start_time_us: int, stop_time_us: int) -> str:
    return f"{to_datetime(start_time_us):%Y-%m-%d %H:%M} to {to_datetime(stop_time_us):%Y-%m-%d %H:%M}"
