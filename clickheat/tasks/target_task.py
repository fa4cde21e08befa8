"""The task of `--target`, whose labels are computed from the events after each midnight."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from clickheat.core.durations import format_duration
from clickheat.data.ingest.events import Events
from clickheat.data.timeline.days import TimeInterval
from clickheat.data.timeline.timeline import NEVER, Timeline
from clickheat.tasks.label_table import build_label_table
from clickheat.tasks.outcome_task import OutcomeTask
from clickheat.tasks.targets import Target

MAX_MOMENT_COUNT = 5_000_000  # of one timeline; each takes about 100 bytes
MAX_GAP_FRACTION = 0.2  # of the horizon; a shorter gap in the events, such as a holiday, leaves a label valid


@dataclass(frozen=True, kw_only=True)
class TargetTask(OutcomeTask):
    """At each midnight, `target` is asked about the events within `horizon`."""

    name = "target"

    target: Target
    max_moment_count: int | None = MAX_MOMENT_COUNT  # see `find_midnights`

    @property
    def stated_target(self) -> Target:
        return self.target

    @property
    def class_names(self) -> tuple[str, str]:
        if self.target.is_churn:
            return "returns", "churns"
        with_event = self.target.subject
        without_event = f"no {self.target.subject}"
        return (with_event, without_event) if self.target.function == "none" else (without_event, with_event)

    @property
    def outcome_name(self) -> str:
        if self.target.is_churn:
            return "churn"
        if self.target.is_classification:
            return self.class_names[1]
        return self.target.column or f"{self.target.subject} count"

    @property
    def description(self) -> str:
        return f"a midnight, at which we predict {self.outcome_description} for each recently active user"

    @property
    def outcome_description(self) -> str:
        return self.target.describe_outcome(format_duration(self.horizon))

    def check_events(self, metadata: Events) -> None:
        self.target.check_events(metadata)

    def select_invalidating_gaps(self, event_gaps: list[TimeInterval]) -> list[TimeInterval]:
        return [gap for gap in event_gaps if gap.duration > MAX_GAP_FRACTION * self.horizon]

    def label_all_moments(self, timeline: Timeline) -> pl.DataFrame:
        event_index, midnight = self.find_midnights(timeline, self.max_moment_count)
        eligible_mask = self.is_eligible(timeline, timeline.user_index[event_index], midnight)
        event_index = event_index[eligible_mask]
        midnight = midnight[eligible_mask]
        return build_label_table(
            timeline,
            event_index=event_index,
            time=midnight,
            session_id=np.arange(len(event_index), dtype=np.int32),
            label=self.compute_labels(timeline, timeline.user_index[event_index], midnight),
            label_time=midnight + self.horizon,
        )

    def compute_labels(self, timeline: Timeline, user_index: np.ndarray, cutoff_time: np.ndarray) -> np.ndarray:
        timeline = timeline.unfiltered or timeline
        amounts = self.target.compute_amounts(timeline)
        match_count = np.append(0, np.cumsum(amounts != 0))  # before each event
        future = timeline.locate_windows(user_index, cutoff_time + self.horizon, self.horizon)
        has_match = match_count[future.end] > match_count[future.begin]
        if self.target.is_classification:
            return ~has_match if self.target.function == "none" else has_match
        return np.where(has_match, _sum_ranges(timeline, amounts, future.begin - 1, future.end - 1), 0)

    def compute_event_amounts(self, timeline: Timeline) -> np.ndarray:
        return self.target.compute_amounts(timeline)

    @property
    def predicts_absence(self) -> bool:
        return self.target.function == "none"

    def is_eligible(self, timeline: Timeline, user_index: np.ndarray, cutoff_time: np.ndarray) -> np.ndarray:
        timeline = timeline.unfiltered or timeline
        if self.target.function != "first":
            return super().is_eligible(timeline, user_index, cutoff_time)
        match_count = np.append(0, np.cumsum(self.target.compute_amounts(timeline) != 0))  # before each event
        past = timeline.locate_windows(user_index, cutoff_time, NEVER // 2)
        return match_count[past.end] == match_count[past.begin]

    def is_covered(self, timeline: Timeline, user_index: np.ndarray, cutoff_time: np.ndarray) -> np.ndarray:
        is_recently_active = super().is_covered(timeline, user_index, cutoff_time)
        return is_recently_active & self.is_eligible(timeline, user_index, cutoff_time)

    @property
    def ineligibility_description(self) -> str | None:
        if self.target.function != "first":
            return None
        condition = f" where {self.target.condition}" if self.target.condition else ""
        return f"an earlier {self.target.subject}{condition}"


def _sum_ranges(timeline: Timeline, amounts: np.ndarray, after_index: np.ndarray, last_index: np.ndarray) -> np.ndarray:
    """Return the sum of the `amounts` after each `after_index`, up to `last_index` of the same user.

    The running totals restart for each user, and the sums are rounded, so that no rounding error changes a sign.
    """
    events = pl.DataFrame({"user": timeline.user_index, "amount": amounts})
    running_total = events.select(pl.col("amount").cum_sum().over("user")).to_series().to_numpy()
    return np.round(running_total[last_index] - running_total[after_index], 8) + 0.0
