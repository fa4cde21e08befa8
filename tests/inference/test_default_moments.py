"""Without `at`, every command scores a user at the moment that the task names."""

from datetime import UTC, datetime, timedelta

import numpy as np
import polars as pl
import pytest

import clickheat

MIDNIGHT = datetime(2024, 4, 22, tzinfo=UTC)
WEEK = timedelta(days=7)
TIME = pl.col("time")


@pytest.fixture(scope="module")
def daily_run(shop_events):
    return clickheat.train(shop_events.filter(TIME < MIDNIGHT - WEEK), "logistic", moments="daily")


def list_active_users(events, midnight):
    return events.filter(TIME.is_between(midnight - WEEK, midnight, "right"))["user"].unique().sort().to_list()


@pytest.mark.parametrize("end_offset_hours", [-5, 0, 3])
def test_daily_model_scores_active_users_at_the_nearest_midnight(daily_run, shop_events, end_offset_hours):
    events = shop_events.filter(MIDNIGHT + timedelta(hours=end_offset_hours) > TIME)
    scores = daily_run.score(events)
    expected_users = list_active_users(events, MIDNIGHT)
    assert scores["user"].tolist() == expected_users
    assert set(scores["time"]) == {MIDNIGHT}
    omitted_user_count = events["user"].n_unique() - len(expected_users)
    for phrase in ("within 7d", "2024-04-22 00:00 UTC", f"does not cover {omitted_user_count:,} users"):
        assert phrase in scores.attrs["summary"]


def test_score_audience_and_explain_agree_for_a_daily_model(daily_run, shop_events):
    events = shop_events.filter(TIME < MIDNIGHT)
    scores = daily_run.score(events).set_index("user")["probability"]
    audience = clickheat.audience(daily_run, events, top="100%")
    np.testing.assert_allclose(audience["probability"], scores[audience["user"]], rtol=1e-4)
    earliest_user = audience.sort_values("last_seen")["user"].iloc[0]
    explanation = clickheat.explain(daily_run, events, earliest_user)
    assert explanation["probability"].iloc[0] == pytest.approx(scores[earliest_user], rel=1e-4)
    assert "within 7d, at 2024-04-22 00:00:00 UTC" in explanation.attrs["summary"]


def test_uncovered_user_is_explained_only_at_a_given_moment(daily_run, shop_events):
    events = shop_events.filter(TIME < MIDNIGHT)
    user_id = events.group_by("user").agg(TIME.max()).sort("time")["user"][0]
    with pytest.raises(clickheat.ClickheatError, match="does not cover this visitor") as error:
        clickheat.explain(daily_run, events, user_id)
    suggested_time = str(error.value).split("--at ")[1].rstrip(".")
    assert len(clickheat.explain(daily_run, events, user_id, at=suggested_time))

    scores = daily_run.score(events, pl.DataFrame({"user": [user_id], "time": [MIDNIGHT]}))
    assert len(scores) == 1
    assert "no event in the preceding 7d, of which there are 1." in scores.attrs["summary"]


@pytest.mark.parametrize(("task_name", "expected_minutes"), [("click", [2, 1]), ("start", [0, 0])])
def test_session_model_scores_a_buyer_before_the_purchase(shop_events, task_name, expected_minutes):
    run = clickheat.train(shop_events, "base-rate", moments=task_name)
    names_by_user = {
        "browser": ["pageload", "product_view", "product_view"],
        "buyer": ["pageload", "add_to_cart", "purchase", "pageload"],
    }
    rows = [
        (user_id, MIDNIGHT + timedelta(minutes=minute), name)
        for user_id, names in names_by_user.items()
        for minute, name in enumerate(names)
    ]
    scores = run.score(pl.DataFrame(rows, ["user", "time", "event"], orient="row"))
    assert scores["time"].dt.minute.tolist() == expected_minutes


def test_seven_complete_days_label_a_horizon_of_seven_days(daily_run, shop_events):
    events = shop_events.filter(TIME < MIDNIGHT)
    total_row = clickheat.evaluate(daily_run, events).iloc[-1]
    assert total_row["moments"] == len(list_active_users(events, MIDNIGHT - WEEK))
    with pytest.raises(clickheat.ClickheatError, match="has a known label yet"):
        clickheat.evaluate(daily_run, events.filter(MIDNIGHT - timedelta(hours=6) > TIME))
