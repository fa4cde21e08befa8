"""Session conversion: at a click, will the current session end in a purchase?"""

import numpy as np
import polars as pl

from clickheat.core.durations import HOUR, MINUTE
from clickheat.data.ingest.events import SESSION_TIMEOUT
from clickheat.data.timeline.timeline import NEVER, Timeline
from clickheat.tasks.label_table import build_label_table
from clickheat.tasks.side_targets import SideTargetInput, summarize_future_events
from clickheat.tasks.task import Task

# No session is labeled until this long after its start. Labelling every finished session would favor short ones.
LABEL_DELAY = 3 * HOUR
# From this click on, a session yields 50 moments for each doubling of its length, so that no session dominates.
SUBSAMPLING_START_STEP = 100
SIDE_TARGET_DEADLINES = (3 * MINUTE, 10 * MINUTE)


class SessionConversion(Task):
    """The default task, with a moment at every click before a session's first purchase."""

    name = "click"
    description = "a click before any purchase, at which we ask whether the session will convert"
    label_delay_description = "a few hours"
    outcome_description = "a purchase in the same session"
    max_event_age = SESSION_TIMEOUT
    is_session_level = True
    has_repeated_labels = True
    requires_event_order = True
    outcome_key = "session"
    max_training_events = 3_000_000

    def label_all_moments(self, timeline: Timeline) -> pl.DataFrame:
        step = pl.col("step")
        doubling_count = (step / SUBSAMPLING_START_STEP).log(2).floor().clip(-1).cast(pl.Int32) + 1
        return label_clicks(timeline).filter(step % pl.lit(2).pow(doubling_count) == 0)

    def make_side_targets(self, side_target_input: SideTargetInput) -> np.ndarray:
        future = summarize_future_events(side_target_input, SIDE_TARGET_DEADLINES, max_gap=SESSION_TIMEOUT)
        return np.column_stack([future.has_row, future.has_event_count, future.has_purchase]).astype(np.float32)

    def find_latest_moments(self, timeline: Timeline, event_index: np.ndarray) -> np.ndarray:
        return find_last_click_times(timeline, event_index)

    def describe_default_moment(self, reference_time: int) -> str:
        return "the last click before any purchase in each user's last session"

    def find_start_times(self, timeline: Timeline, moments: pl.DataFrame) -> np.ndarray:
        return timeline.time[timeline.sessions.first_event[moments["session"].to_numpy()]]


class FirstClickConversion(SessionConversion):
    """Session conversion with one moment per session, at its first click."""

    name = "start"
    description = "the first click of a session, at which we ask whether it will convert"
    has_repeated_labels = False

    def label_all_moments(self, timeline: Timeline) -> pl.DataFrame:
        return label_clicks(timeline).filter(pl.col("step") == 0)

    def find_latest_moments(self, timeline: Timeline, event_index: np.ndarray) -> np.ndarray:
        last_session = timeline.sessions.index_by_event[event_index]
        return find_last_click_times(timeline, timeline.sessions.first_event[last_session])

    def describe_default_moment(self, reference_time: int) -> str:
        return "the first click of each user's last session"


class LastClickConversion(SessionConversion):
    """Session conversion with one moment per user, at the last click of their last session."""

    name = "last"
    description = "the last click of a visitor's last session, before any purchase"
    warning = (
        "“Last” moments use hindsight: no live shop knows which click is the last. "
        "These results reproduce a protocol, and overstate what a live shop would get."
    )
    has_repeated_labels = False

    def label_all_moments(self, timeline: Timeline) -> pl.DataFrame:
        moments = label_clicks(timeline)
        last_event = timeline.user_offsets[moments["user_index"].to_numpy() + 1] - 1
        moments = moments.filter(pl.col("session") == timeline.sessions.index_by_event[last_event])
        return moments.filter(pl.col("session").is_last_distinct())


def label_clicks(timeline: Timeline) -> pl.DataFrame:
    """Return the label table of every click before its session's first purchase."""
    sessions = timeline.sessions
    precedes_purchase = timeline.time < sessions.purchase_time[sessions.index_by_event]
    event_index = np.flatnonzero(timeline.click_start_mask & precedes_purchase)
    session_index = sessions.index_by_event[event_index]

    purchase_time = sessions.purchase_time[session_index]
    timeout_time = timeline.time[sessions.last_event[session_index]] + SESSION_TIMEOUT
    earliest_label_time = timeline.time[sessions.first_event[session_index]] + LABEL_DELAY
    return build_label_table(
        timeline,
        event_index=event_index,
        time=timeline.time[event_index],
        session_id=session_index,
        label=purchase_time != NEVER,
        label_time=np.maximum(np.minimum(purchase_time, timeout_time), earliest_label_time),
    )


def find_last_click_times(timeline: Timeline, event_index: np.ndarray) -> np.ndarray:
    """Return the time of the last click that is at or before each event and before its session's first purchase.

    If the session starts with its purchase, the result is one microsecond before the purchase.
    """
    sessions = timeline.sessions
    session_index = sessions.index_by_event[event_index]
    cutoff_time = np.minimum(timeline.time[event_index], sessions.purchase_time[session_index] - 1)
    window_end = timeline.locate_windows(timeline.user_index[event_index], cutoff_time, history_us=0).end
    has_click = window_end > sessions.first_event[session_index]
    return np.where(has_click, timeline.time[window_end - 1], cutoff_time)
