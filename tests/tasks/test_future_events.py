"""Deleting the events after a moment changes none of its scores, for every kind of task."""

from datetime import timedelta

import numpy as np
import polars as pl
from pandas.testing import assert_frame_equal

import clickheat

TRAINING_DURATION = timedelta(weeks=9)
FAST_HYPERPARAMETERS = clickheat.Hyperparameters(max_rounds=10)


def check_scores_ignore_later_events(run, training_events, time_column="time"):
    """Check a random event's time and a random midnight, both within the training period and after it.

    The events after the training period update the item statistics.
    """
    later_events = training_events.with_columns(pl.col(time_column) + TRAINING_DURATION, user="later-" + pl.col("user"))
    events = pl.concat([training_events, later_events]).sort(time_column)
    times = events[time_column].cast(pl.Datetime("us", "UTC"))
    row_count = len(training_events)
    row_indices = np.random.default_rng(row_count).integers(row_count // 4, row_count, (2, 2)) + np.array(
        [0, row_count]
    )
    cutoffs = [*times.gather(row_indices[0]), *times.gather(row_indices[1]).dt.truncate("1d")]

    past_tables = {cutoff: events.filter(times <= cutoff) for cutoff in cutoffs}
    moments = pl.concat(table.tail(300).select("user", time=cutoff) for cutoff, table in past_tables.items()).unique()
    scores = clickheat.score(run, events, moments.sort("user", "time"))
    for cutoff, past_events in past_tables.items():
        expected = scores[scores["time"] == cutoff].reset_index(drop=True)
        assert expected.iloc[:, 2].nunique() > 1
        assert_frame_equal(clickheat.score(run, past_events, expected[["user", "time"]]), expected, rtol=1e-6)


def test_outcome_scores_ignore_later_events(outcome_case):
    time_column = "date" if "date" in outcome_case.events else "time"
    check_scores_ignore_later_events(clickheat.load(outcome_case.run_directory), outcome_case.events, time_column)


def test_session_conversion_scores_ignore_later_events(run_directory, shop_events):
    check_scores_ignore_later_events(clickheat.load(run_directory), shop_events)


def test_daily_conversion_scores_ignore_later_events(shop_events):
    run = clickheat.train(shop_events, "xgb", moments="daily", hyperparameters=FAST_HYPERPARAMETERS)
    check_scores_ignore_later_events(run, shop_events)
