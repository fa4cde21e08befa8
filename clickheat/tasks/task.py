"""The interface of a prediction task. Code outside this package learns what is predicted only through a `Task`."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

import numpy as np
import polars as pl

from clickheat.core.objectives import LogLoss, Objective
from clickheat.data.ingest.events import Events
from clickheat.data.shards.shards import Shards
from clickheat.data.timeline.days import TimeInterval, drop_moments_in_gaps
from clickheat.data.timeline.timeline import Timeline
from clickheat.data.validation.coverage import TimeCoverage
from clickheat.data.validation.gaps import find_event_gaps
from clickheat.tasks.side_targets import SideTargetInput
from clickheat.tasks.targets import Target


@dataclass(frozen=True)
class Task(ABC):
    """A prediction task: its moments and labels, the history that it needs, and the terms that describe it."""

    name: ClassVar[str]  # the value of --moments, or "target" or "labels"
    is_conversion: ClassVar[bool] = True  # the label is a shop's purchase, and not an outcome that the user states
    skipped_checks: ClassVar[frozenset[str]] = frozenset()  # the validation checks and repairs that do not apply
    warning: ClassVar[str | None] = None  # displayed beside every result

    is_session_level: ClassVar[bool]  # a label describes the current session, and not the user's coming days
    has_repeated_labels: ClassVar[bool] = False  # a session has several moments with the same label
    requires_event_order: ClassVar[bool]  # the events must have a time of day
    outcome_key: ClassVar[str]  # the label table's column that identifies independent outcomes

    max_training_events: ClassVar[int]  # above this, training reads a sample of users
    min_history: ClassVar[int] = 0  # microseconds of history that a heatmap covers, if more than its layout's default

    objective: Objective = field(default=LogLoss(), kw_only=True)
    # An outcome task's moments are at events, so users are scored at their last one.
    is_asked_at_events: bool = field(default=False, kw_only=True)
    # A label table's moments are this many microseconds after their user's first event, so users are scored then.
    first_event_delay: int | None = field(default=None, kw_only=True)
    # The microseconds from the midnight nearest to the end of the events to a label table's default moment.
    midnight_offset: int = field(default=0, kw_only=True)
    has_inactive_moments: bool = field(default=False, kw_only=True)  # `is_covered` is false for some training labels
    has_edited_split: bool = field(default=False, kw_only=True)  # in a rendered directory; never stored

    @property
    def class_names(self) -> tuple[str, str]:
        """The names of the negative and the positive label, if the labels are classes."""
        return "leaves", "converts"

    @property
    def outcome_name(self) -> str:
        """A short noun for the positive label or the amount, such as "churn"."""
        return "conversion"

    @property
    def horizon_us(self) -> int:
        """The period after a moment that its label covers, or 0 if that has no fixed or known length."""
        return 0

    @property
    def labeled_user_ids(self) -> pl.Series | None:
        """The distinct users who have labels, or None if the labels are computed from the events."""
        return None

    @property
    def stated_target(self) -> Target | None:
        """The value of --target, if the task has one. `compute_labels` can then label any moment."""
        return None

    @property
    def has_per_user_moments(self) -> bool:
        """Whether an outcome task's default moment follows from each user's events, and not from the log's end."""
        return self.is_asked_at_events or self.first_event_delay is not None

    @property
    def has_given_split(self) -> bool:
        """Whether the user chose the split, in a rendered directory or in a column that `make_labels` returns."""
        return self.has_edited_split

    @property
    @abstractmethod
    def description(self) -> str:
        """A phrase for reports that says what a moment is and what is predicted at it."""

    @property
    @abstractmethod
    def label_delay_description(self) -> str:
        """A phrase for messages that says how long after a moment its label becomes known."""

    @property
    @abstractmethod
    def outcome_description(self) -> str:
        """A noun phrase for the label, with the horizon. For classes, it completes "the probability of"."""

    @property
    @abstractmethod
    def max_event_age(self) -> int:
        """The microseconds before each of the task's moments within which its user has an event."""

    def check_events(self, metadata: Events) -> None:  # noqa: B027  (optional hook)
        """Raise ClickheatError if the training events lack a name or a column that the task reads."""

    def fit(self, timeline: Timeline, moments: pl.DataFrame) -> Self:
        """Return the task with whatever it derives from `moments`, a label table with `split`."""
        return self

    def to_json(self) -> dict[str, Any] | None:
        """Return the result of `fit` as the JSON object that is stored in model.json, or None if there is none."""
        return None

    def make_labels(
        self, timeline: Timeline, end_time: int | None = None, event_gaps: list[TimeInterval] | None = None
    ) -> pl.DataFrame:
        """Return the label table of all moments whose label `timeline` determines, sorted by user and time.

        The events are complete up to `end_time`, which defaults to the time of the last one. No label window overlaps
        one of `event_gaps`, which are detected in `timeline` by default.
        """
        label_deadline = self.find_label_deadline(end_time or timeline.end_time, timeline.timezone)
        moments = self.label_all_moments(timeline)
        moments = moments.filter(pl.col("label_time").to_physical() <= label_deadline)
        if event_gaps is None:
            event_gaps = find_event_gaps(timeline.daily_volume)
        return drop_moments_in_gaps(moments, self.select_invalidating_gaps(event_gaps))

    def select_invalidating_gaps(self, event_gaps: list[TimeInterval]) -> list[TimeInterval]:
        """Return those of `event_gaps` that make a label unreliable if its window overlaps them."""
        return event_gaps

    @abstractmethod
    def label_all_moments(self, timeline: Timeline) -> pl.DataFrame:
        """Return the label table of all moments, including those whose `label_time` is after the data's end."""

    def compute_labels(self, timeline: Timeline, user_index: np.ndarray, cutoff_time: np.ndarray) -> np.ndarray | None:
        """Return the labels of any moments that follow an event of their user, or None without `stated_target`."""
        return None

    def compute_event_amounts(self, timeline: Timeline) -> np.ndarray:
        """Return what each event adds to the outcome, for a task with `stated_target`."""
        raise NotImplementedError

    @property
    def predicts_absence(self) -> bool:
        """Whether the label is true for a user with none of the target's events, as churn is."""
        return False

    def is_eligible(self, timeline: Timeline, user_index: np.ndarray, cutoff_time: np.ndarray) -> np.ndarray:
        """Return whether the outcome is still possible at each moment. A first event cannot occur twice."""
        return np.ones(len(user_index), bool)

    @property
    def ineligibility_description(self) -> str | None:
        """A noun phrase for what the users have for whom `is_eligible` is false, or None if it is always true."""
        return None

    @abstractmethod
    def make_side_targets(self, side_target_input: SideTargetInput) -> np.ndarray:
        """Return the auxiliary targets on which networks train, as float32 (moments, targets) from 0 to 1."""

    @abstractmethod
    def find_latest_moments(self, timeline: Timeline, event_index: np.ndarray) -> np.ndarray:
        """Return the time of a user's latest moment, for each of `event_index` as the last event of its user."""

    def find_reference_time(self, shards: Shards, timezone: str, get_coverage: Callable[[], TimeCoverage]) -> int:
        """Return the time as of which the users in `shards` are scored when the caller gives no moments.

        `get_coverage` may read all events, so only a task that needs the coverage calls it.
        """
        return int(shards.daily_volume["last"][-1])

    def find_default_moments(self, timeline: Timeline, reference_time: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the index of each user whom the task covers at `reference_time`, and the time of their moment."""
        last_event_index = timeline.user_offsets[1:] - 1
        return np.arange(len(last_event_index)), self.find_latest_moments(timeline, last_event_index)

    def is_covered(self, timeline: Timeline, user_index: np.ndarray, cutoff_time: np.ndarray) -> np.ndarray:
        """Return whether each user is eligible, with an event in the `max_event_age` before `cutoff_time`."""
        windows = timeline.locate_windows(user_index, cutoff_time, self.max_event_age)
        return windows.end > windows.begin

    @abstractmethod
    def describe_default_moment(self, reference_time: int) -> str:
        """Return a phrase for messages that names the default moment as of `reference_time`."""

    def find_label_deadline(self, end_time: int, timezone: str) -> int:
        """Return the latest `label_time` for which events that are complete up to `end_time` determine a label."""
        return end_time - 1

    @abstractmethod
    def find_start_times(self, timeline: Timeline, moments: pl.DataFrame) -> np.ndarray:
        """Return the time of the earliest moment that shares its label with each of `moments`."""

    def check_duration(self, duration: int, period_count: int) -> None:  # noqa: B027  (optional hook)
        """Raise ClickheatError if data of `duration` is too short to split into `period_count` periods."""
