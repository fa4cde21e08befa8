"""A label table's run scores users at a moment that resembles its labels, and short logs get three periods."""

from datetime import UTC, datetime, timedelta

import polars as pl
import pytest

import clickheat
from clickheat import ClickheatError
from clickheat.core.configuration import DatasetConfig
from clickheat.dataset.loader import load_dataset

TIME = pl.col("time")
LABEL = pl.col("user").rank("dense") % 3 == 0
START_TIME = datetime(2024, 3, 4, tzinfo=UTC)
END_TIME = datetime(2024, 4, 21, tzinfo=UTC)
DAY = timedelta(days=1)
HOUR = timedelta(hours=1)


@pytest.fixture(scope="module")
def events(course_events):
    return course_events.filter(TIME < END_TIME).select("user", "time", "event")


def load_moments(events, **options):
    return load_dataset(events, DatasetConfig.from_options(options)).examples.moments


@pytest.mark.parametrize("timezone", ["UTC", "America/New_York"])
@pytest.mark.parametrize(
    ("has_dates_only", "offset"),
    [(True, 0 * DAY), (True, -DAY), (True, -HOUR), (True, 3 * DAY), (False, -HOUR), (False, 2 * DAY + HOUR)],
)
def test_default_moment_keeps_the_offset_of_the_labels(events, has_dates_only, offset, timezone):
    time = TIME.dt.truncate("1d") if has_dates_only else TIME
    events = events.with_columns(time.dt.replace_time_zone(None))
    label_time = END_TIME.replace(tzinfo=None) + offset
    labels = events.select("user").unique().with_columns(time=label_time, label=LABEL)
    run = clickheat.train(events, "base-rate", labels=labels, timezone=timezone)
    scores = run.score_table(events.with_columns(TIME + 7 * DAY))
    local_times = scores["time"].dt.convert_time_zone(timezone).dt.replace_time_zone(None)
    assert set(local_times) == {label_time + 7 * DAY}


def test_commands_score_users_at_a_fixed_delay_after_their_first_event(events, tmp_path):
    moments = events.group_by("user").agg(TIME.min() + 5 * DAY).sort("user")
    clickheat.train(events, "logistic", labels=moments.with_columns(label=LABEL), out=tmp_path / "run")
    run = clickheat.load(tmp_path / "run")
    scores = run.score(events)
    expected = moments.filter(events["time"].max() >= TIME)
    assert pl.from_pandas(scores).select("user", "time").rows() == expected.rows()
    assert "each user's first event plus 5d" in scores.attrs["summary"]
    assert f"{len(moments) - len(expected)} users with a first event in the last 5d" in scores.attrs["summary"]

    audience = clickheat.audience(run, events, top="100%")
    expected_probabilities = scores.set_index("user")["probability"][audience["user"]]
    assert audience["probability"].tolist() == pytest.approx(expected_probabilities.tolist(), rel=1e-4)
    with pytest.raises(ClickheatError, match="5d after their first event"):
        clickheat.explain(run, events, moments.sort("time")["user"][-1])


def test_summary_accepts_inactive_users_if_the_labels_had_some(date_label_case):
    scores = clickheat.score(date_label_case.run_directory, date_label_case.events, date_label_case.labels)
    assert "not trained on" not in scores.attrs["summary"]


@pytest.mark.parametrize(("day_count", "horizon"), [(12, "3d"), (13, "3d"), (24, "7d"), (8, "36h")])
def test_shortest_accepted_history_has_three_periods(shop_events, day_count, horizon):
    start_time = shop_events["time"].min().replace(hour=0, minute=0, second=0, microsecond=0)
    events = shop_events.filter(start_time + day_count * DAY > TIME)
    moments = load_moments(events, target="none(*)", horizon=horizon)
    splits = moments.partition_by("split", as_dict=True)
    assert splits["train",]["label_time"].max() < splits["validation",]["time"].min()
    assert splits["validation",]["label_time"].max() < splits["test",]["time"].min()

    labels = moments.select("user", "time", "label", "label_time")
    assert load_moments(events, labels=labels)["split"].equals(moments["split"])


def test_partial_last_day_is_refused_as_too_few_days(events):
    with pytest.raises(ClickheatError, match="need 12 days of events, and these cover 11"):
        load_moments(events.filter(TIME < START_TIME + 11 * DAY + 20 * HOUR), target="none(*)", horizon="3d")


@pytest.mark.parametrize("literal", ["'2024-03-12'", "'2024-03-12 00:00'", "TIMESTAMP '2024-03-12 00:00:00'"])
def test_condition_compares_local_time_with_a_literal(events, literal):
    options = {"target": "count(*)", "timezone": "Asia/Tokyo"}
    flagged_events = events.with_columns(is_late=datetime(2024, 3, 11, 15, tzinfo=UTC) < TIME)
    expected = load_moments(flagged_events.cast({"is_late": int}), target_where="is_late = 1", **options)
    assert load_moments(events, target_where=f"time > {literal}", **options)["label"].equals(expected["label"])
