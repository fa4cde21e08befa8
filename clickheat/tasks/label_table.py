"""The label table, which has one row per moment. Every task produces it, and training reads nothing else of a task.

| Column       | Content |
| user, time   | The moment. |
| user_index   | The user's index in the timeline. |
| session      | An id that is shared by the moments of one session. In other tasks, each moment has its own. |
| step         | The number of earlier clicks in the user's latest session. |
| carted       | Whether that session has had a cart or checkout event. |
| returning    | Whether the user had an earlier session. |
| label        | The outcome: a Boolean class, or a Float64 amount. |
| label_time   | The time at which the outcome becomes known. Data that ends earlier cannot provide the label. |
"""

import numpy as np
import polars as pl

from clickheat.data.ingest.events import TIME_DTYPE
from clickheat.data.timeline.timeline import CART, CHECKOUT, Timeline


def build_label_table(
    timeline: Timeline,
    *,
    event_index: np.ndarray,
    time: np.ndarray,
    session_id: np.ndarray,
    label: np.ndarray,
    label_time: np.ndarray,
    user_index: np.ndarray | None = None,
) -> pl.DataFrame:
    """Return a label table. `event_index` refers to an event of each moment's latest click in `timeline`.

    If some moments have no earlier event, pass `user_index`, and for those an `event_index` before the user's events.
    """
    if user_index is None:
        user_index = timeline.user_index[event_index]
    has_event = event_index >= timeline.user_offsets[user_index]
    session_index = timeline.sessions.index_by_event[event_index]
    session_start = timeline.sessions.first_event[session_index]
    click_number = np.cumsum(timeline.click_start_mask, dtype=np.int32)
    first_cart_time = timeline.find_first_times(np.isin(timeline.role_code, (CART, CHECKOUT)))
    return pl.DataFrame(
        {
            "user": timeline.user_ids.gather(user_index),
            "time": pl.Series(time).cast(TIME_DTYPE),
            "user_index": user_index,
            "session": session_id,
            "step": (click_number[event_index] - click_number[session_start]) * has_event,
            "carted": (first_cart_time[session_index] <= time) & has_event,
            "returning": (session_start > timeline.user_offsets[user_index]) & has_event,
            "label": label,
            "label_time": pl.Series(label_time).cast(TIME_DTYPE),
        }
    )
