"""A stream of predictions, which can say what they refer to and how many users the model does not cover."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import polars as pl

from clickheat.core.durations import format_duration
from clickheat.core.progress import log
from clickheat.data.ingest.events import Events
from clickheat.data.timeline.timeline import Timeline
from clickheat.inference.requested_moments import ROW_INDEX_COLUMN
from clickheat.tasks.task import Task

if TYPE_CHECKING:
    import pandas as pd

COVERED_COLUMN = "is_covered"  # the result of `Task.is_covered` for a row
ELIGIBLE_COLUMN = "is_eligible"  # the result of `Task.is_eligible` for a row


class DefaultMoments(NamedTuple):
    """The scope of a prediction for which the caller gave no moments."""

    reference_time: int  # from `Task.find_reference_time`
    user_count: int | None  # of all users in the events, or None if the task gives each of them a row
    ineligible_user_count: int = 0


@dataclass
class PredictionStream:
    """The chunks of one table with `user`, `time` and the predictions. It can be iterated once."""

    chunks: Iterable[pl.DataFrame]  # with COVERED_COLUMN, ELIGIBLE_COLUMN, and possibly ROW_INDEX_COLUMN
    task: Task
    default_moments: DefaultMoments | None  # None if the caller gave the moments
    row_count: int = 0
    uncovered_row_count: int = 0  # includes the ineligible rows
    ineligible_row_count: int = 0

    def __iter__(self) -> Iterator[pl.DataFrame]:
        """Yield the chunks, and log the summary after the last one."""
        for chunk in self.chunks:
            self.row_count += len(chunk)
            self.uncovered_row_count += int((~chunk[COVERED_COLUMN]).sum())
            self.ineligible_row_count += int((~chunk[ELIGIBLE_COLUMN]).sum())
            yield chunk.drop(COVERED_COLUMN, ELIGIBLE_COLUMN, ROW_INDEX_COLUMN, strict=False)
        log.info(self.format_summary())

    def to_pandas(self) -> "pd.DataFrame":
        """Return the whole table, with the summary in `attrs["summary"]`."""
        frame = pl.concat(list(self)).to_pandas()
        frame.attrs["summary"] = self.format_summary()
        return frame

    def format_summary(self) -> str:
        """Return the moment, the outcome and the number of uncovered users, for the rows that were iterated."""
        moment = "the given moments"
        omitted_user_count = 0
        ineligible_user_count = 0
        if self.default_moments:
            moment = self.task.describe_default_moment(self.default_moments.reference_time)
            omitted_user_count = (self.default_moments.user_count or self.row_count) - self.row_count
            ineligible_user_count = self.default_moments.ineligible_user_count

        sentences = [
            f"The model predicts {self.task.outcome_description}. The {self.row_count:,} rows are at {moment}."
        ]
        inactivity = f"no event in the preceding {format_duration(self.task.max_event_age)}"
        inactive_row_count = (
            0 if self.task.has_inactive_moments else self.uncovered_row_count - self.ineligible_row_count
        )
        omission_cause = inactivity
        if self.task.first_event_delay:
            omission_cause = f"a first event in the last {format_duration(self.task.first_event_delay)}"
        causes = [
            (self.task.ineligibility_description, ineligible_user_count, self.ineligible_row_count),
            (omission_cause, omitted_user_count - ineligible_user_count, 0),
            (inactivity, 0, inactive_row_count),
        ]
        for cause, user_count, row_count in causes:
            if user_count:
                sentences.append(f"It does not cover {user_count:,} users with {cause}, who are omitted.")
            if row_count:
                sentences.append(f"It was not trained on rows with {cause}, of which there are {row_count:,}.")
        return " ".join(sentences)


def count_users(events: Events) -> int:
    """Return the number of distinct users in `events`."""
    return events.table["user"].n_unique()


def count_ineligible_users(task: Task, reference_time: int, events: Events) -> int:
    """Return the number of users in `events` for whom the outcome of `task` is impossible at `reference_time`."""
    timeline = Timeline.from_events(events)
    user_index = np.arange(len(timeline.user_ids))
    return int(np.count_nonzero(~task.is_eligible(timeline, user_index, np.full(len(user_index), reference_time))))
