"""The base class of tasks that ask, at each midnight, about the coming days of the recently active users."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import polars as pl

from clickheat.core.durations import DAY, format_duration
from clickheat.core.errors import ClickheatError
from clickheat.data.shards.shards import Shards
from clickheat.data.timeline.days import get_day_start, to_datetime, to_local_day
from clickheat.data.timeline.timeline import Timeline
from clickheat.data.validation.coverage import TimeCoverage
from clickheat.data.validation.thresholds import MIN_TRUNCATION_US
from clickheat.tasks.task import Task


@dataclass(frozen=True)
class MidnightTask(Task):
    """A task with a moment at each midnight within `lookback` of a user's event."""

    is_session_level = False
    requires_event_order = False
    outcome_key = "user_index"
    min_moment_duration: ClassVar[int] = 2 * DAY  # of moments in each period of the split, in addition to the horizon

    horizon: int = 7 * DAY
    lookback: int = 7 * DAY

    @property
    def horizon_us(self) -> int:
        return self.horizon

    @property
    def label_delay_description(self) -> str:
        return f"the horizon of {format_duration(self.horizon)}"

    @property
    def max_event_age(self) -> int:
        return self.lookback

    def find_latest_moments(self, timeline: Timeline, event_index: np.ndarray) -> np.ndarray:
        return get_day_start(_find_next_midnight_day(timeline.time[event_index], timeline.timezone), timeline.timezone)

    def find_reference_time(self, shards: Shards, timezone: str, get_coverage: Callable[[], TimeCoverage]) -> int:
        return get_coverage().find_nearest_midnight(timezone)

    def find_default_moments(self, timeline: Timeline, reference_time: int) -> tuple[np.ndarray, np.ndarray]:
        user_index = np.arange(len(timeline.user_ids))
        cutoff_time = np.full(len(user_index), reference_time)
        covered_mask = self.is_covered(timeline, user_index, cutoff_time)
        return user_index[covered_mask], cutoff_time[covered_mask]

    def describe_default_moment(self, reference_time: int) -> str:
        return f"{to_datetime(reference_time):%Y-%m-%d %H:%M} UTC, the midnight nearest to the end of the events"

    def find_label_deadline(self, end_time: int, timezone: str) -> int:
        next_midnight = int(get_day_start(_find_next_midnight_day(np.array([end_time]), timezone), timezone)[0])
        return next_midnight if next_midnight - end_time < MIN_TRUNCATION_US else end_time

    def find_start_times(self, timeline: Timeline, moments: pl.DataFrame) -> np.ndarray:
        return moments["time"].to_physical().to_numpy()

    def check_duration(self, duration: int, period_count: int) -> None:
        duration = round(duration / DAY) * DAY  # the first and the last event of whole days are not at midnight
        min_duration = period_count * (self.horizon + self.min_moment_duration)
        if duration >= min_duration:
            return
        max_horizon = (duration // period_count - self.min_moment_duration) // DAY * DAY
        alternative = f", or pass --horizon {format_duration(max_horizon)}" if max_horizon > 0 else ""
        raise ClickheatError(
            f"Too few days: daily moments with a horizon of {format_duration(self.horizon)} need "
            f"{math.ceil(min_duration / DAY)} days of events, and these cover {duration // DAY}. "
            f"Export a longer period{alternative}."
        )

    def find_midnights(self, timeline: Timeline, max_count: int | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Return, for each midnight within the lookback of an event, the user's last event before it and its time.

        If there are more than `max_count`, each user keeps only every nth midnight, so that about as many remain.
        """
        expiry_time = timeline.time + self.lookback
        has_next_event = np.flatnonzero(np.diff(timeline.user_index) == 0)
        expiry_time[has_next_event] = np.minimum(expiry_time[has_next_event], timeline.time[has_next_event + 1])
        first_day = _find_next_midnight_day(timeline.time, timeline.timezone)
        end_day = np.maximum(_find_next_midnight_day(expiry_time, timeline.timezone), first_day)

        stride = max(math.ceil((end_day - first_day).sum() / max_count), 1) if max_count else 1
        first_day = first_day + (timeline.user_index - first_day) % stride  # users have different phases
        midnight_count = np.maximum(end_day - first_day + stride - 1, 0) // stride
        event_index = np.repeat(np.arange(len(timeline.time)), midnight_count)
        first_moment_index = np.cumsum(midnight_count) - midnight_count
        day_offset = stride * (np.arange(len(event_index)) - first_moment_index[event_index])
        return event_index, get_day_start(first_day[event_index] + day_offset, timeline.timezone)


def _find_next_midnight_day(time: np.ndarray, timezone: str) -> np.ndarray:
    """Return the day that starts with the first midnight at or after each `time`."""
    return to_local_day(time - 1, timezone) + 1
