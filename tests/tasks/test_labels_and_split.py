"""The moments, labels and splits that the tasks derive from a timeline."""

from datetime import UTC, datetime, timedelta

import numpy as np
import polars as pl
import pytest

from clickheat import ClickheatError
from clickheat.core.durations import DAY
from clickheat.data.ingest.reader import read
from clickheat.data.timeline.days import to_microseconds
from clickheat.data.timeline.timeline import Timeline
from clickheat.tasks.registry import make_task
from clickheat.tasks.split import check_split, split_by_time

START_TIME = datetime(2024, 3, 1, 12, tzinfo=UTC)
MINUTES_PER_DAY = 1440

# An event row is (user, minutes after START_TIME, event name).
FINAL_EVENT = ("clock", 30 * MINUTES_PER_DAY, "view")  # extends the data beyond every label time
SESSION_EVENTS = (
    ("a", 0, "view"),
    ("a", 0, "view"),
    ("a", 30, "cart"),
    ("a", 40, "purchase"),
    ("a", 41, "view"),
    ("a", 72, "view"),
    ("a", 73, "view"),
    ("b", 5, "purchase"),
    ("b", 5, "view"),
    ("b", 6, "view"),
    FINAL_EVENT,
)


def make_label_rows(task_name, *event_rows, **read_options):
    """Return (user, minutes after START_TIME, label) for each moment, except those of the user of FINAL_EVENT."""
    rows = [(user, START_TIME + timedelta(minutes=minutes), event) for user, minutes, event in event_rows]
    events = read(pl.DataFrame(rows, ["user", "time", "event"], orient="row"), **read_options)
    labels = make_task(task_name).make_labels(Timeline.from_events(events)).filter(pl.col("user") != "clock")
    return [
        (user, (time - START_TIME) / timedelta(minutes=1), label)
        for user, time, label in labels.select("user", "time", "label").rows()
    ]


def test_click_moments_are_distinct_times_before_the_first_purchase():
    expected = [("a", 0, True), ("a", 30, True), ("a", 72, False), ("a", 73, False)]
    assert make_label_rows("click", *SESSION_EVENTS) == expected


def test_start_and_last_tasks_select_the_first_and_the_final_click():
    assert make_label_rows("start", *SESSION_EVENTS) == [("a", 0, True), ("a", 72, False)]
    assert make_label_rows("last", *SESSION_EVENTS) == [("a", 73, False)]


def test_moment_is_dropped_if_its_label_time_is_after_the_data():
    event_rows = [("a", 0, "view"), ("b", 100, "view"), ("b", 101, "purchase"), ("clock", 200, "view")]
    assert make_label_rows("click", *event_rows) == [("a", 0, False)]


def test_long_sessions_are_subsampled_after_100_clicks():
    event_rows = [("a", step / 10, "view") for step in range(800)] + [FINAL_EVENT] * 9
    steps = [minutes * 10 for _, minutes, _ in make_label_rows("click", *event_rows)]
    assert np.round(steps).tolist() == [*range(100), *range(100, 200, 2), *range(200, 400, 4), *range(400, 800, 8)]


def test_daily_moments_cover_the_lookback_and_labels_cover_the_horizon():
    label_rows = make_label_rows("daily", ("a", 0, "view"), ("a", 9 * MINUTES_PER_DAY, "purchase"), FINAL_EVENT)
    assert [(minutes - 720) / MINUTES_PER_DAY for _, minutes, _ in label_rows] == [*range(7), *range(9, 16)]
    assert [label for *_, label in label_rows] == [False] * 2 + [True] * 5 + [False] * 7


def test_daily_moments_are_at_local_midnight():
    _, minutes, _ = make_label_rows("daily", ("a", 0, "view"), FINAL_EVENT, timezone="Asia/Tokyo")[0]
    assert minutes == 3 * 60


@pytest.mark.parametrize("task_name", ["click", "start", "daily", "last"])
def test_label_times_precede_the_next_split(shop_events, task_name):
    labels = make_task(task_name).make_labels(Timeline.from_events(read(shop_events)))
    splits = split_by_time(labels).partition_by("split", as_dict=True)
    assert splits["train",]["label_time"].max() < splits["validation",]["time"].min()
    assert splits["validation",]["label_time"].max() < splits["test",]["time"].min()


def test_test_from_sets_the_start_of_the_test_split(shop_events):
    test_start = (shop_events["time"].max() - timedelta(days=20)).replace(hour=0, minute=0, second=0, microsecond=0)
    labels = make_task("click").make_labels(Timeline.from_events(read(shop_events)))
    labels = split_by_time(labels, test_from=to_microseconds(test_start))
    assert ((labels["time"] >= test_start) == (labels["split"] == "test")).all()


def test_short_period_error_names_the_required_days_and_a_shorter_horizon():
    with pytest.raises(ClickheatError, match=r"need 18 days.*--horizon 3d"):
        check_split(pl.DataFrame(), make_task("daily", "7d"), 10 * DAY, with_test_split=False)


def test_future_outlier_changes_neither_the_end_time_nor_the_labels(shop_events):
    outlier = shop_events[-1].with_columns(user=pl.lit("wrong clock"), time=pl.col("time") + timedelta(days=400))
    clean_timeline = Timeline.from_events(read(shop_events))
    outlier_timeline = Timeline.from_events(read(pl.concat([shop_events, outlier])))
    assert outlier_timeline.end_time == clean_timeline.end_time == clean_timeline.time.max()
    assert make_task("daily").make_labels(outlier_timeline).equals(make_task("daily").make_labels(clean_timeline))
