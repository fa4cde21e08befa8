"""Compute the complete label table of a target, in chunks of users."""

from collections.abc import Iterator
from dataclasses import replace

import polars as pl

from clickheat.core.durations import DAY
from clickheat.data.ingest.events import Events
from clickheat.data.shards.shards import Shards
from clickheat.data.timeline.timeline import Timeline
from clickheat.data.validation.validated_events import validate_training_events
from clickheat.tasks.split import check_label_count
from clickheat.tasks.target_task import TargetTask

LABEL_COLUMNS = ("user", "time", "label", "label_time")
MOMENTS_PER_CHUNK = 2_000_000  # an upper bound, unless one user has more


def iter_target_labels(shards: Shards, task: TargetTask) -> Iterator[pl.DataFrame]:
    """Yield the labels that training would compute if it sampled neither users nor midnights, by user and time."""
    validated = validate_training_events(shards, task)
    validator = validated.validator
    validator.raise_on_errors(task)
    shards = validated.shards
    del validated  # frees its timeline

    task = replace(task, max_moment_count=None)
    events_per_chunk = max(MOMENTS_PER_CHUNK // (task.lookback // DAY + 1), 1)
    label_count = 0
    for table in shards.map_events_sorted(_sort_by_user, "Sorting the events", "user"):
        for chunk in _split_by_user(table, events_per_chunk):
            timeline = Timeline.from_events(replace(shards.metadata, table=chunk))
            timeline = replace(timeline, global_daily_volume=shards.daily_volume)
            moments = task.make_labels(timeline, event_gaps=validator.activity.event_gaps)
            moments = validator.drop_invalid_moments(moments)
            label_count += len(moments)
            yield moments.select(LABEL_COLUMNS)
    if not label_count:
        task.check_duration(shards.period.end - shards.period.start, period_count=1)
    check_label_count(label_count, task)


def _sort_by_user(events: Events) -> pl.DataFrame:
    return events.table.sort("user", maintain_order=True)


def _split_by_user(table: pl.DataFrame, row_count: int) -> Iterator[pl.DataFrame]:
    """Split `table`, which is sorted by user, into chunks of at least `row_count` rows that divide no user."""
    while len(table):
        last_user_id = table["user"][:row_count][-1]
        end_index = table["user"].search_sorted(last_user_id, side="right")
        yield table[:end_index]
        table = table[end_index:]
