"""Tasks that the user states, for any outcome in any event log. Their subclasses differ only in how they get labels."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import polars as pl

from clickheat.core.check_names import SHOP_CHECK_NAMES
from clickheat.core.durations import DAY
from clickheat.core.objectives import fit_objective
from clickheat.data.shards.shards import Shards
from clickheat.data.timeline.timeline import NEVER, Timeline
from clickheat.data.validation.coverage import TimeCoverage
from clickheat.tasks.midnight_task import MidnightTask
from clickheat.tasks.side_targets import SideTargetInput, count_future_events
from clickheat.tasks.task import Task
from clickheat.tasks.time_scales import BINS_PER_HORIZON, compute_bin_edges, find_time_resolution, round_up_to_edge

MAX_LOG_COUNT = 5  # scales the logarithm of a future count to a side target from 0 to 1
AGE_QUANTILE = 0.999  # of the moments; the ages at the others may come from wrong clocks
MIN_EVENT_MOMENT_FRACTION = 0.5  # if more of the moments coincide with an event, the task is asked at events


@dataclass(frozen=True, kw_only=True)
class OutcomeTask(MidnightTask):
    """A task whose objective and time scales are fitted to its label table.

    `horizon` is 0 if it is unknown. Before `fit`, a `lookback` of 0 means that it is to be inferred.
    """

    is_conversion = False
    skipped_checks = SHOP_CHECK_NAMES
    min_moment_duration = DAY
    max_training_events = 3_000_000

    bin_edges: tuple[int, ...] = ()  # of the heatmap's clock panel

    def fit(self, timeline: Timeline, moments: pl.DataFrame) -> Self:
        labels = moments["label"].to_numpy()
        objective = fit_objective(labels[(moments["split"] == "train").to_numpy()], bool((labels < 0).any()))
        if self.bin_edges:  # a rendered directory fixes the time scales
            return replace(self, objective=objective)

        moments = moments.select("user_index", "time").filter(moments["split"] != "test")
        cutoff_time = moments["time"].to_physical().to_numpy()
        windows = timeline.locate_windows(moments["user_index"].to_numpy(), cutoff_time, NEVER // 2)
        windows = windows.take_rows(windows.end > windows.begin)
        latest_age = windows.cutoff_time - timeline.time[windows.end - 1]
        oldest_age = windows.cutoff_time - timeline.time[windows.begin]
        resolution = find_time_resolution(timeline.time[windows.end - 1], timeline.timezone)

        event_moment_count = np.count_nonzero(latest_age == 0)
        is_asked_at_events = resolution < DAY and event_moment_count > MIN_EVENT_MOMENT_FRACTION * len(moments)
        lookback = self.lookback or _find_enclosing_edge(latest_age)
        history = max(_find_enclosing_edge(oldest_age), lookback)
        first_edge = 0 if is_asked_at_events else (self.horizon or lookback) // BINS_PER_HORIZON
        first_edge = max(first_edge, resolution)
        required_edges = [edge for edge in (self.horizon, lookback) if first_edge <= edge <= history]
        return replace(
            self,
            objective=objective,
            lookback=lookback,
            bin_edges=compute_bin_edges(first_edge, history, required_edges),
            is_asked_at_events=bool(is_asked_at_events),
        )

    def to_json(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "horizon_us": self.horizon,
            "lookback_us": self.lookback,
            "objective": self.objective.to_json(),
            "bin_edges_us": self.bin_edges,
            "is_asked_at_events": self.is_asked_at_events,
            "first_event_delay_us": self.first_event_delay,
            "midnight_offset_us": self.midnight_offset,
            "has_inactive_moments": self.has_inactive_moments,
        }

    def make_side_targets(self, side_target_input: SideTargetInput) -> np.ndarray:
        return np.minimum(np.log1p(count_future_events(side_target_input)) / MAX_LOG_COUNT, 1)

    @property
    def max_event_age(self) -> int:
        return self.bin_edges[-1] if self.is_asked_at_events else self.lookback

    def find_latest_moments(self, timeline: Timeline, event_index: np.ndarray) -> np.ndarray:
        if self.is_asked_at_events:
            return timeline.time[event_index]
        return super().find_latest_moments(timeline, event_index)

    def find_reference_time(self, shards: Shards, timezone: str, get_coverage: Callable[[], TimeCoverage]) -> int:
        return self._moment_type.find_reference_time(self, shards, timezone, get_coverage)

    def find_default_moments(self, timeline: Timeline, reference_time: int) -> tuple[np.ndarray, np.ndarray]:
        return self._moment_type.find_default_moments(self, timeline, reference_time)

    def describe_default_moment(self, reference_time: int) -> str:
        if self.is_asked_at_events:
            return "each user's last event"
        return super().describe_default_moment(reference_time)

    @property
    def _moment_type(self) -> type[Task]:
        """The class whose default moments apply."""
        return Task if self.has_per_user_moments else MidnightTask


def _find_enclosing_edge(ages: np.ndarray) -> int:
    return round_up_to_edge(float(np.quantile(ages, AGE_QUANTILE)) if len(ages) else 0)
