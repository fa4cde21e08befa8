"""Daily conversion: at a midnight, will a recently active user purchase within the horizon?"""

from dataclasses import dataclass

import numpy as np
import polars as pl

from clickheat.core.durations import DAY, format_duration
from clickheat.data.timeline.timeline import MAX_VALUE, NEVER, PURCHASE, MomentWindows, Timeline
from clickheat.tasks.label_table import build_label_table
from clickheat.tasks.midnight_task import MidnightTask
from clickheat.tasks.side_targets import SideTargetInput, summarize_future_events

SIDE_TARGET_HORIZON_FRACTIONS = (1 / 7, 3 / 7)
MAX_LOG_SPEND = 12  # scales the logarithm of the spend to a side target from 0 to 1


@dataclass(frozen=True)
class DailyConversion(MidnightTask):
    """The task behind audiences and segments, with a moment at each midnight within `lookback` of a user's event."""

    name = "daily"
    max_training_events = 2_000_000  # one event can yield a moment on each day of the lookback
    min_history = 90 * DAY  # whether a user returns depends on their habits over months

    @property
    def description(self) -> str:
        horizon = format_duration(self.horizon)
        return f"a midnight, at which we ask whether a recent visitor will convert within {horizon}"

    @property
    def outcome_description(self) -> str:
        return f"a purchase within {format_duration(self.horizon)}"

    def label_all_moments(self, timeline: Timeline) -> pl.DataFrame:
        event_index, midnight = self.find_midnights(timeline)
        label_time = midnight + self.horizon

        purchase_index = np.append(np.flatnonzero(timeline.role_code == PURCHASE), len(timeline.time))
        next_purchase = purchase_index[np.searchsorted(purchase_index, event_index, side="right")]
        is_same_user = next_purchase < timeline.user_offsets[timeline.user_index[event_index] + 1]
        is_within_horizon = np.append(timeline.time, 0)[next_purchase] <= label_time
        return build_label_table(
            timeline,
            event_index=event_index,
            time=midnight,
            session_id=np.arange(len(event_index), dtype=np.int32),
            label=is_same_user & is_within_horizon,
            label_time=label_time,
        )

    def make_side_targets(self, side_target_input: SideTargetInput) -> np.ndarray:
        deadlines = tuple(round(fraction * self.horizon) for fraction in SIDE_TARGET_HORIZON_FRACTIONS)
        future = summarize_future_events(side_target_input, deadlines, max_gap=NEVER)
        scaled_spend = np.minimum(np.log1p(future.spend) / MAX_LOG_SPEND, 1)
        targets = [future.has_row, future.has_event_count, future.has_purchase, future.has_event, future.has_cart]
        return np.column_stack([*targets, scaled_spend]).astype(np.float32)

    def find_returns(self, timeline: Timeline, windows: MomentWindows) -> np.ndarray:
        """Return whether the user of each moment has any event within the horizon. Its negation is churn."""
        has_next_event = windows.end < timeline.user_offsets[windows.user_index + 1]
        next_event_time = timeline.time.take(windows.end, mode="clip")
        return has_next_event & (next_event_time <= windows.cutoff_time + self.horizon)

    def measure_spend(self, timeline: Timeline, windows: MomentWindows) -> np.ndarray:
        """Return the total value that the user of each moment purchases within the horizon."""
        purchase_value = np.where(is_priced_purchase(timeline), timeline.value, 0)
        cumulative_spend = np.append(0, np.cumsum(purchase_value, dtype=np.float64))
        horizon_windows = timeline.locate_windows(windows.user_index, windows.cutoff_time + self.horizon, history_us=0)
        return cumulative_spend[horizon_windows.end] - cumulative_spend[windows.end]


def is_priced_purchase(timeline: Timeline) -> np.ndarray:
    """Return whether each event is a purchase with a valid, positive value."""
    return (timeline.role_code == PURCHASE) & (timeline.value > 0) & (timeline.value < MAX_VALUE)
