"""The encoder: everything that is fitted on training data to convert moments to model inputs."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from clickheat.core.durations import HOUR
from clickheat.data.timeline.catalog import ItemCatalog
from clickheat.data.timeline.days import to_local_time
from clickheat.data.timeline.event_names import EventNames
from clickheat.data.timeline.timeline import MomentWindows, Timeline
from clickheat.dataset.attributes import Attributes
from clickheat.heatmap.adaptive import AdaptiveLayout
from clickheat.heatmap.fine import FineLayout
from clickheat.heatmap.renderer import Renderer
from clickheat.tasks.outcome_task import OutcomeTask
from clickheat.tasks.task import Task

MAX_HISTORY_EVENTS = 2000  # a model reads about this many of a user's latest events
HOURS_PER_WEEK = 7 * 24
EPOCH_HOUR_OF_WEEK = 3 * 24  # 1970-01-01 was a Thursday

# Stored trees refer to their inputs by these names.
CLOCK_INPUT_NAMES = ["hour, sine", "hour, cosine", "weekend"]
CALENDAR_INPUT_NAMES = [
    *(f"hours {hour} to {hour + 2}" for hour in range(0, 24, 2)),
    *(f"weekday {weekday}" for weekday in range(1, 8)),
]


def _build_time_inputs() -> np.ndarray:
    """Return the clock and calendar inputs for each hour of the week, starting on Monday."""
    weekday, hour = np.divmod(np.arange(HOURS_PER_WEEK), 24)
    angle = 2 * np.pi * hour / 24
    clock_inputs = [np.sin(angle), np.cos(angle), weekday >= 5]
    calendar_inputs = [np.eye(12)[hour // 2], np.eye(7)[weekday]]
    return np.column_stack([*clock_inputs, *calendar_inputs]).astype(np.float32)


TIME_INPUTS_BY_HOUR = _build_time_inputs()


@dataclass(frozen=True)
class Encoder:
    """The fitted preprocessing of a run."""

    task: Task
    renderer: Renderer
    attributes: Attributes
    catalog: ItemCatalog
    event_names: EventNames
    has_calendar: bool = True  # whether the context has one-hot inputs for the weekday and the time of day

    @cached_property
    def fine_renderer(self) -> Renderer:
        """The renderer from which tree features are computed. It has the fine layout even if `renderer` does not."""
        layout = self.renderer.layout
        if isinstance(self.task, OutcomeTask):
            if isinstance(layout, AdaptiveLayout):
                return self.renderer
            return Renderer.from_layout(AdaptiveLayout.from_bin_edges(self.task.bin_edges), self.renderer.rows)
        fine_layout = FineLayout.from_options(layout.lookback).with_history(layout.history_us)
        return Renderer.from_layout(fine_layout, self.renderer.rows)

    def locate_windows(self, timeline: Timeline, user_index: np.ndarray, cutoff_time: np.ndarray) -> MomentWindows:
        """Return the range of events in `timeline` that a model may read for each moment."""
        return timeline.locate_windows(
            user_index, cutoff_time, self.fine_renderer.layout.history_us, MAX_HISTORY_EVENTS
        )

    @cached_property
    def context_names(self) -> list[str]:
        """The name of each column of `encode_context`."""
        return [*self._time_input_names, *self.attributes.input_names]

    def encode_context(self, cutoff_time: np.ndarray, timezone: str, attribute_codes: np.ndarray) -> np.ndarray:
        """Return the inputs that are not part of the heatmap, as float32 (moments, `context_names`)."""
        hour_of_week = (to_local_time(cutoff_time, timezone) // HOUR + EPOCH_HOUR_OF_WEEK) % HOURS_PER_WEEK
        time_inputs = TIME_INPUTS_BY_HOUR[:, : len(self._time_input_names)][hour_of_week]
        return np.concatenate([time_inputs, *self.attributes.expand_codes(attribute_codes)], axis=1, dtype=np.float32)

    @property
    def _time_input_names(self) -> list[str]:
        return CLOCK_INPUT_NAMES + CALENDAR_INPUT_NAMES if self.has_calendar else CLOCK_INPUT_NAMES
