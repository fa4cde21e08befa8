"""The labels of `--target` equal a brute-force computation, and an invalid target is refused."""

from datetime import UTC, date, datetime, time, timedelta
from zoneinfo import ZoneInfo

import numpy as np
import polars as pl
import pytest

import clickheat
from clickheat import ClickheatError

FIRST_DATE = date(2024, 3, 1)  # the period includes the start of daylight saving time in New York and Berlin
DAY_COUNT = 40
HORIZON = timedelta(days=3)
LOOKBACK = timedelta(days=2)

# Each target has a function from the user's past and future events to the label, which is None if it has no moment.
LABEL_FUNCTIONS = {
    "any(quiz)": lambda past, future: any(row["event"] == "quiz" for row in future),
    "ANY( Quiz , 'rate, then share' )": lambda past, future: any(row["event"] != "lesson" for row in future),
    "none(*)": lambda past, future: not future,
    "none(lesson)": lambda past, future: all(row["event"] != "lesson" for row in future),
    "first(quiz)": lambda past, future: (
        None if any(row["event"] == "quiz" for row in past) else any(row["event"] == "quiz" for row in future)
    ),
    "count(*)": lambda past, future: sum(row["clicks"] for row in future),
    "count(quiz)": lambda past, future: sum(row["clicks"] for row in future if row["event"] == "quiz"),
    "sum(value)": lambda past, future: sum(row["value"] or 0 for row in future),
    "sum(points)": lambda past, future: sum(row["points"] for row in future),
}
CONDITIONS = {
    "category = 'Music'": lambda row: row["category"] == "Music",
    "points < 0 AND level IN ('easy', 'hard')": lambda row: row["points"] < 0 and row["level"] in ("easy", "hard"),
    "value > 20 OR event = 'quiz'": lambda row: (row["value"] or 0) > 20 or row["event"] == "quiz",
}


def get_midnight(day_index, timezone):
    return datetime.combine(FIRST_DATE + timedelta(days=int(day_index)), time(), ZoneInfo(timezone)).astimezone(UTC)


def make_events(timezone, dates_only=False):
    """Return random events. Most are at a midnight or a microsecond from one, and the last is at a midnight."""
    rng = np.random.default_rng(0)
    row_count = 400
    offsets = [timedelta(0)] if dates_only else [timedelta(microseconds=us) for us in (0, -1, 1, 13 * 3600 * 10**6)]
    times = [get_midnight(day, timezone) + rng.choice(offsets) for day in rng.integers(DAY_COUNT, size=row_count - 1)]
    events = pl.DataFrame(
        {
            "user": rng.integers(25, size=row_count).astype(str),
            "time": [*times, get_midnight(DAY_COUNT, timezone)],
            "event": rng.choice(["lesson", "quiz", "rate, then share"], row_count, p=[0.75, 0.15, 0.1]),
            "value": pl.Series(rng.choice([np.nan, 0.1, 19.99, 1234567.89], row_count), nan_to_null=True),
            "points": rng.integers(-5, 6, row_count),
            "category": rng.choice(["Music", "Design"], row_count),
            "level": rng.choice(["easy", "medium", "hard"], row_count),
            "clicks": rng.integers(1, 9, row_count),
        }
    )
    return events.unique(["user", "time", "event"], keep="last", maintain_order=True)


def compute_expected_labels(events, target, timezone, matches_condition=lambda row: True):
    labels = {}
    end_time = events["time"].max()
    for (user_id,), user_events in events.group_by("user"):
        rows = user_events.to_dicts()
        matching_rows = list(filter(matches_condition, rows))
        for moment in (get_midnight(day_index, timezone) for day_index in range(DAY_COUNT)):
            past = [row for row in matching_rows if row["time"] <= moment]
            future = [row for row in matching_rows if moment < row["time"] <= moment + HORIZON]
            label = LABEL_FUNCTIONS[target](past, future)
            is_active = any(moment - LOOKBACK < row["time"] <= moment for row in rows)
            if is_active and label is not None and moment + HORIZON <= end_time:
                labels[user_id, moment] = float(label)
    assert len(set(labels.values())) > 1
    return pytest.approx(labels, rel=0, abs=1e-6)


def compute_labels(events, target, **options):
    labels = clickheat.make_labels(events, target=target, horizon="3d", lookback="2d", **options)
    assert (labels["label_time"] - labels["time"] == HORIZON).all()
    assert labels["label"].dtype == (float if target.startswith(("count", "sum")) else bool)
    return {(row.user, row.time.to_pydatetime()): float(row.label) for row in labels.itertuples()}


@pytest.mark.parametrize("timezone", ["UTC", "America/New_York", "Asia/Kolkata"])
@pytest.mark.parametrize("target", LABEL_FUNCTIONS)
def test_labels_equal_brute_force(target, timezone):
    events = make_events(timezone)
    expected = compute_expected_labels(events.with_columns(clicks=1), target, timezone)
    assert compute_labels(events.drop("clicks"), target, timezone=timezone) == expected


@pytest.mark.parametrize("timezone", ["UTC", "Asia/Kolkata"])
@pytest.mark.parametrize("target", ["none(*)", "first(quiz)", "count(quiz)", "sum(value)"])
def test_labels_of_daily_counts_equal_brute_force(target, timezone):
    events = make_events(timezone, dates_only=True)
    daily_counts = events.with_columns(pl.col("time").dt.convert_time_zone(timezone).dt.date())
    expected = compute_expected_labels(events, target, timezone)
    assert compute_labels(daily_counts, target, timezone=timezone, count="clicks") == expected


@pytest.mark.parametrize("condition", CONDITIONS)
@pytest.mark.parametrize("target", ["none(*)", "first(quiz)", "count(*)", "sum(points)"])
def test_condition_filters_the_target_but_not_the_active_users(target, condition):
    events = make_events("UTC")
    expected = compute_expected_labels(events, target, "UTC", CONDITIONS[condition])
    assert compute_labels(events, target, target_where=condition, count="clicks") == expected


def test_labels_of_log_without_event_column_equal_brute_force():
    events = make_events("UTC").unique(["user", "time"])
    expected = compute_expected_labels(events.with_columns(clicks=1), "count(*)", "UTC")
    assert compute_labels(events.select("user", "time"), "count(*)") == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": "any(subscibe)"}, "'subscibe', which does not occur. The nearest names are 'subscribe'"),
        ({"target": "churn"}, "Cannot parse --target 'churn'"),
        ({"target": "any()"}, "Cannot parse --target"),
        ({"target": "sum(*)"}, "must name one numeric column"),
        ({"target": "sum(category)"}, "needs numbers"),
        ({"target": "sum(minutes)"}, "'minutes'"),
        ({"target": "any(*)", "target_where": "category ="}, "not a valid condition"),
        ({"target": "any(*)", "target_where": "value > AVG(value)"}, "has an aggregate"),
        ({"target": "any(*)", "target_where": "value > QUANTILE_CONT(value, 0.9)"}, "has an aggregate"),
        ({"target": "any(*)", "target_where": "item = LAG(item) OVER (ORDER BY time)"}, "a window function"),
        ({"target": "any(*)", "target_where": "plan = 'pro'"}, "'plan'"),
        ({"target": "any(*)", "target_where": "category = 'chess'"}, "only one class"),
        ({"target": "count(sign_up)"}, "only one value"),
        ({"target": "first(sign_up)"}, "No moment has a label"),
        ({"target": "none(*)", "horizon": "45d"}, "Too few days.*--horizon"),
        ({"target": "none(*)", "labels": "labels.csv"}, "Pass only one"),
        ({"target": "none(*)", "moments": "last"}, "applies only to purchases"),
        ({"target_where": "value > 0"}, "Pass --target too"),
    ],
)
def test_invalid_target_is_refused(course_events, options, message):
    with pytest.raises(ClickheatError, match=message):
        clickheat.train(course_events, "base-rate", **options)
