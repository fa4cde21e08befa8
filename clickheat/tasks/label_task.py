"""The task of `--labels`, whose labels come from the user's table."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
import polars as pl

from clickheat.core.durations import DAY, format_duration
from clickheat.core.errors import ClickheatError
from clickheat.data.shards.shards import Shards
from clickheat.data.timeline.days import TimeInterval, to_datetime
from clickheat.data.timeline.factorization import find_indices
from clickheat.data.timeline.timeline import NEVER, Timeline
from clickheat.data.validation.coverage import TimeCoverage
from clickheat.tasks.label_schedule import find_first_event_delay, find_midnight_offset, shift_midnights
from clickheat.tasks.label_table import build_label_table
from clickheat.tasks.outcome_task import OutcomeTask


@dataclass(frozen=True, kw_only=True)
class LabelTask(OutcomeTask):
    """A task that is defined by `labels`. A run does not store them, so a loaded task has none."""

    name = "labels"
    skipped_checks = OutcomeTask.skipped_checks | {"shared_ids", "user_histories"}  # the table confirms the ids
    class_names = ("label 0", "label 1")
    outcome_name = "label"

    labels: pl.DataFrame | None = field(default=None, compare=False, repr=False)  # from `read_labels`

    def with_labels(self, labels: pl.DataFrame) -> Self:
        """Return the task of `labels`. Their `label_time` sets an unknown horizon, and the horizon a missing one."""
        if "label_time" not in labels.columns:
            label_time = pl.col("time") + pl.duration(microseconds=self.horizon)
            return replace(self, labels=labels.with_columns(label_time=label_time))
        delays = (labels["label_time"] - labels["time"]).to_physical().to_numpy()
        return replace(self, labels=labels, horizon=self.horizon or int(np.quantile(delays, 0.5, method="lower")))

    def fit(self, timeline: Timeline, moments: pl.DataFrame) -> Self:
        task = super().fit(timeline, moments)
        moments = moments.select("user_index", "time").filter(moments["split"] != "test")
        user_index = moments["user_index"].to_numpy()
        cutoff_time = moments["time"].to_physical().to_numpy()
        task = replace(task, has_inactive_moments=not task.is_covered(timeline, user_index, cutoff_time).all())

        windows = timeline.locate_windows(user_index, cutoff_time, NEVER // 2)
        windows = windows.take_rows(windows.end > windows.begin)
        task = replace(task, first_event_delay=find_first_event_delay(timeline, windows))
        return replace(
            task, midnight_offset=0 if task.has_per_user_moments else find_midnight_offset(timeline, windows)
        )

    @property
    def labeled_user_ids(self) -> pl.Series:
        return self._require_labels()["user"].unique(maintain_order=True)

    @property
    def has_given_split(self) -> bool:
        return self.labels is not None and "split" in self.labels.columns

    @property
    def description(self) -> str:
        return "a row of the label table"

    @property
    def outcome_description(self) -> str:
        outcome = "a label of 1" if self.objective.is_classification else "the label"
        return f"{outcome} within {format_duration(self.horizon)}" if self.horizon else outcome

    def find_latest_moments(self, timeline: Timeline, event_index: np.ndarray) -> np.ndarray:
        if self.first_event_delay is not None:
            first_event_index = timeline.user_offsets[timeline.user_index[event_index]]
            return timeline.time[first_event_index] + self.first_event_delay
        moment_time = super().find_latest_moments(timeline, event_index)
        if not self.midnight_offset:
            return moment_time
        moment_time = shift_midnights(moment_time, self.midnight_offset, timeline.timezone)
        return np.where(moment_time < timeline.time[event_index], moment_time + DAY, moment_time)

    def find_reference_time(self, shards: Shards, timezone: str, get_coverage: Callable[[], TimeCoverage]) -> int:
        reference_time = super().find_reference_time(shards, timezone, get_coverage)
        if not self.midnight_offset:
            return reference_time
        midnight = np.array([reference_time])
        moment_time = int(shift_midnights(midnight, self.midnight_offset, timezone)[0])
        next_moment_time = int(shift_midnights(midnight, self.midnight_offset + DAY, timezone)[0])
        return next_moment_time if next_moment_time <= shards.period.end else moment_time

    def find_default_moments(self, timeline: Timeline, reference_time: int) -> tuple[np.ndarray, np.ndarray]:
        user_index, cutoff_time = super().find_default_moments(timeline, reference_time)
        if self.first_event_delay is None:
            return user_index, cutoff_time
        is_reached = cutoff_time <= reference_time
        return user_index[is_reached], cutoff_time[is_reached]

    def describe_default_moment(self, reference_time: int) -> str:
        if self.first_event_delay is not None:
            delay = f" plus {format_duration(self.first_event_delay)}" if self.first_event_delay else ""
            return f"each user's first event{delay}, like the labels"
        if not self.midnight_offset:
            return super().describe_default_moment(reference_time)
        if self.midnight_offset < 0:
            rule = "the latest moment with the labels' time of day"
        else:
            rule = "as long after the last date of the events as the labels were"
        return f"{to_datetime(reference_time):%Y-%m-%d %H:%M:%S} UTC, {rule}"

    def find_label_deadline(self, end_time: int, timezone: str) -> int:
        return NEVER  # the labels do not depend on the events

    def select_invalidating_gaps(self, event_gaps: list[TimeInterval]) -> list[TimeInterval]:
        return []

    def check_duration(self, duration: int, period_count: int) -> None:
        """Accept any duration, since labels that cannot be split by time are split by user."""

    def label_all_moments(self, timeline: Timeline) -> pl.DataFrame:
        """Return the labels of the users in `timeline`, to which `Timeline.add_users` adds those without events."""
        labels = self._require_labels()
        labels = labels.with_columns(user_index=find_indices(labels["user"], timeline.user_ids))
        labels = labels.filter(pl.col("user_index") >= 0).sort("user_index", "time")
        user_index = labels["user_index"].to_numpy()
        time = labels["time"].to_physical().to_numpy()
        window_end = timeline.locate_windows(user_index, time, history_us=0).end
        label_table = build_label_table(
            timeline,
            user_index=user_index,
            event_index=window_end - 1,
            time=time,
            session_id=np.arange(len(labels), dtype=np.int32),
            label=labels["label"].to_numpy(),
            label_time=labels["label_time"].to_physical().to_numpy(),
        )
        return label_table.with_columns(labels["split"]) if self.has_given_split else label_table

    def _require_labels(self) -> pl.DataFrame:
        if self.labels is None:
            raise ClickheatError("This run was trained on a label table, so it needs one here too. Pass --labels.")
        return self.labels
