"""Compiled kernels for recency, frequency and monetary value (RFM), and for a user's pace of activity.

Ages are in seconds. An age that can be zero is offset by 1, because 0 encodes a missing value.
"""

import numpy as np

from clickheat.core.durations import SECOND
from clickheat.core.kernels import compile_kernel
from clickheat.data.ingest.events import SESSION_TIMEOUT
from clickheat.data.timeline.timeline import MAX_VALUE, PURCHASE, MomentWindows
from clickheat.heatmap.history import EventHistory

# Each list of stored feature names is followed by the column index of each name.
TOTAL_FEATURE_NAMES = ["events", "sessions", "purchases", "value spent", "value seen"]
EVENT_COUNT, SESSION_COUNT, PURCHASE_COUNT, PURCHASE_VALUE, EVENT_VALUE = range(5)
PACE_FEATURE_NAMES = [
    "age of the last event",
    "age of the previous session",
    "age of the oldest event",
    "share of buying sessions",
]
LAST_EVENT_AGE, PREVIOUS_SESSION_AGE, OLDEST_EVENT_AGE, CONVERTING_SESSION_FRACTION = range(4)

TOTAL_FEATURE_COUNT = len(TOTAL_FEATURE_NAMES)
PACE_FEATURE_COUNT = len(PACE_FEATURE_NAMES)


@compile_kernel()
def compute_rfm(history: EventHistory, windows: MomentWindows, event_row_count: int, lookback: int) -> np.ndarray:
    """Return, per moment, each event row's count within `lookback`, then each row's age, then the totals.

    The purchase count and value cover the moment's entire window, and the other totals cover `lookback`.
    """
    features = np.zeros((len(windows.cutoff_time), 2 * event_row_count + TOTAL_FEATURE_COUNT), np.float32)
    for moment_index in range(len(features)):
        totals = features[moment_index, 2 * event_row_count :]
        click_purchase_value = 0.0
        click_value = 0.0
        for event_index in range(windows.begin[moment_index], windows.end[moment_index]):
            event_time = history.time[event_index]
            age = windows.cutoff_time[moment_index] - event_time
            value = history.value[event_index] if 0 < history.value[event_index] < MAX_VALUE else 0
            if history.role_code[event_index] == PURCHASE:
                totals[PURCHASE_COUNT] += 1
                click_purchase_value += value
            if age < lookback:
                event_row = history.event_row[event_index]
                if event_row >= 0:
                    features[moment_index, event_row] += history.multiplicity[event_index]
                    features[moment_index, event_row_count + event_row] = 1 + age / SECOND
                is_first_event = totals[EVENT_COUNT] == 0
                totals[SESSION_COUNT] += is_first_event or event_time - history.time[event_index - 1] > SESSION_TIMEOUT
                totals[EVENT_COUNT] += history.multiplicity[event_index]
                click_value += value
            # Round to float32 once per click, so that the order of a click's events does not affect the totals.
            if event_index + 1 == windows.end[moment_index] or history.time[event_index + 1] > event_time:
                totals[PURCHASE_VALUE] += click_purchase_value
                totals[EVENT_VALUE] += click_value
                click_purchase_value = 0.0
                click_value = 0.0
    return features


@compile_kernel()
def compute_pace(history: EventHistory, windows: MomentWindows) -> np.ndarray:
    """Return the features in PACE_FEATURE_NAMES, with shape (moments, features)."""
    features = np.zeros((len(windows.cutoff_time), PACE_FEATURE_COUNT), np.float32)
    for moment_index in range(len(features)):
        begin = windows.begin[moment_index]
        end = windows.end[moment_index]
        cutoff_time = windows.cutoff_time[moment_index]
        session_count = 0
        converting_session_count = 0
        session_has_purchase = False
        for event_index in range(begin, end):
            if event_index == begin or history.time[event_index] - history.time[event_index - 1] > SESSION_TIMEOUT:
                session_count += 1
                session_has_purchase = False
                if event_index > begin:
                    previous_session_end = history.time[event_index - 1]
                    features[moment_index, PREVIOUS_SESSION_AGE] = (cutoff_time - previous_session_end) / SECOND
            if history.role_code[event_index] == PURCHASE and not session_has_purchase:
                converting_session_count += 1
                session_has_purchase = True
        if end > begin:
            features[moment_index, LAST_EVENT_AGE] = 1 + (cutoff_time - history.time[end - 1]) / SECOND
            features[moment_index, OLDEST_EVENT_AGE] = (cutoff_time - history.time[begin]) / SECOND
            features[moment_index, CONVERTING_SESSION_FRACTION] = converting_session_count / session_count
    return features
