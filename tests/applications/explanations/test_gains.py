from datetime import UTC, datetime, timedelta

import numpy as np
import polars as pl

from clickheat.applications.explanations.gains import score_baseline_rules
from clickheat.core.durations import HOUR
from clickheat.data.ingest.reader import read
from clickheat.data.timeline.days import to_microseconds
from clickheat.data.timeline.timeline import NEVER, Timeline

START_TIME = datetime(2024, 5, 1, tzinfo=UTC)
EVENT_ROWS = [  # user id, hours after START_TIME, event name
    ("ada", 0, "cart"),
    ("bob", 0, "view"),
    ("bob", 0.25, "cart"),
    ("bob", 5, "view"),
    ("bob", 5.25, "purchase"),
]
SCORED_USER_INDEX = 1  # "bob"


def compute_rule_scores(cutoff_hours, in_session):
    """Return the cart, recency and click scores of `SCORED_USER_INDEX` at each of `cutoff_hours`."""
    rows = [(user_id, START_TIME + timedelta(hours=hours), event_name) for user_id, hours, event_name in EVENT_ROWS]
    timeline = Timeline.from_events(read(pl.DataFrame(rows, ["user", "time", "event"], orient="row")))
    user_indices = np.full(len(cutoff_hours), SCORED_USER_INDEX)
    cutoff_times_us = to_microseconds(START_TIME) + (np.array(cutoff_hours) * HOUR).astype(np.int64)
    return score_baseline_rules(timeline, user_indices, cutoff_times_us, in_session).rows()


def test_in_session_scores_ignore_other_users_and_future_events():
    assert compute_rule_scores([0, 0.25, 5], in_session=True) == [
        (-NEVER, -NEVER, 0),
        (0, -NEVER, 1),
        (-4.75 * HOUR, -4.75 * HOUR, 0),
    ]


def test_purchase_resets_daily_cart_score():
    assert compute_rule_scores([3, 24], in_session=False) == [
        (-2.75 * HOUR, -2.75 * HOUR, 1),
        (-NEVER, -18.75 * HOUR, 1),
    ]
