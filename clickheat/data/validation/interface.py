"""The argument and result types of a check: `check(activity, task) -> list[ValidationIssue]`."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np
import polars as pl

from clickheat.core.check_names import SHOP_CHECK_NAMES
from clickheat.core.errors import ClickheatError
from clickheat.core.progress import log
from clickheat.data.ingest.columns import format_names
from clickheat.data.ingest.events import Events
from clickheat.data.timeline.days import TimeInterval
from clickheat.data.validation.gaps import find_event_gaps

MAX_LISTED_NAMES = 10  # event names in one message


class TargetEvents(Protocol):
    """The events from which a target computes its labels."""

    @property
    def subject(self) -> str:
        """A noun phrase for the events."""

    @property
    def columns(self) -> list[str]:
        """The event columns that the target reads."""

    @property
    def is_selective(self) -> bool:
        """Whether only some events count."""

    def select_names(self, event_names: list[str]) -> list[str]:
        """Return those of `event_names` that the target names."""

    def match_rows(self, events: Events) -> np.ndarray:
        """Return a mask of the rows of `events` that count."""


class TaskRequirements(Protocol):
    """The properties of a task that the checks read."""

    @property
    def requires_event_order(self) -> bool:
        """Whether the task depends on the order of events within a day."""

    @property
    def is_conversion(self) -> bool:
        """Whether the label is a shop's purchase."""

    @property
    def skipped_checks(self) -> frozenset[str]:
        """The names of the checks that do not apply to the task."""

    @property
    def stated_target(self) -> TargetEvents | None:
        """The value of --target, if the task has one."""

    def select_invalidating_gaps(self, event_gaps: list[TimeInterval]) -> list[TimeInterval]:
        """Return those of `event_gaps` that make a label unreliable if its window overlaps them."""


class UnspecifiedTask(NamedTuple):
    """The requirements of all conversion tasks together, or of the outcome tasks in general."""

    is_conversion: bool

    @property
    def requires_event_order(self) -> bool:
        return self.is_conversion

    @property
    def skipped_checks(self) -> frozenset[str]:
        return frozenset() if self.is_conversion else SHOP_CHECK_NAMES

    @property
    def stated_target(self) -> None:
        return None

    def select_invalidating_gaps(self, event_gaps: list[TimeInterval]) -> list[TimeInterval]:
        return event_gaps


ANY_CONVERSION_TASK = UnspecifiedTask(is_conversion=True)
ANY_OUTCOME_TASK = UnspecifiedTask(is_conversion=False)


@dataclass(frozen=True, kw_only=True)
class InputActivity:
    """The counts that are available for any input. `TrainingActivity` and `ScoringInput` extend them."""

    task: TaskRequirements
    metadata: Events  # its table may be empty
    daily_volume: pl.DataFrame  # from `count_daily_volume`
    purchase_count: int = 0  # purchase events; not counted when an outcome task is scored
    skip_time_checks: bool = False
    closed_weekday_mask: np.ndarray | None = None  # None if it must be inferred from `daily_volume`

    @property
    def event_count(self) -> int:
        return int(self.daily_volume["events"].sum())

    @cached_property
    def event_gaps(self) -> list[TimeInterval]:
        """The intervals of more than a day that lack events, if they make labels of `task` unreliable."""
        if self.skip_time_checks or self.ignores_check("event_gaps"):
            return []
        gaps = find_event_gaps(self.daily_volume, self.closed_weekday_mask, self.metadata.timezone)
        return self.task.select_invalidating_gaps(gaps)

    def ignores_check(self, check_name: str) -> bool:
        """Return whether `task` or the user turns off the check `check_name`, with its message and its repair."""
        return check_name in self.task.skipped_checks or check_name in self.metadata.validation.ignored_checks


@dataclass(frozen=True)
class ValidationIssue:
    """A warning or an error about the input. The message names the cause and the remedy."""

    message: str
    is_error: bool = False
    check_name: str = ""  # set by `run_checks`


def raise_first_error(issues: Iterable[ValidationIssue]) -> None:
    """Raise a ClickheatError for the first error in `issues`, if there is one."""
    for issue in issues:
        if issue.is_error:
            raise ClickheatError(issue.message)


def log_warnings(issues: Iterable[ValidationIssue]) -> None:
    """Log the `issues` that are not errors."""
    for issue in issues:
        if not issue.is_error:
            log.warning(issue.message)


def format_new_names(names: list[str]) -> str:
    """Return the part of a message that lists candidates for an event's new name. It is empty without `names`."""
    return f" (new names: {format_names(names, MAX_LISTED_NAMES)})" if names else ""
