"""Determinism and event order of the simulated course site."""

import polars as pl
import pytest

import clickheat
from clickheat.data.simulator.course_site import simulate_course_events


def test_events_are_deterministic_per_seed(tmp_path):
    clickheat.simulate(tmp_path / "events.parquet", business="course", users=50, days=10, seed=3)
    events = pl.read_parquet(tmp_path / "events.parquet")
    assert events.equals(simulate_course_events(50, 10, seed=3))
    assert not events.equals(simulate_course_events(50, 10, seed=4))


@pytest.mark.parametrize(("user_count", "day_count"), [(1, 1), (300, 2)])
def test_every_user_signs_up(user_count, day_count):
    assert simulate_course_events(user_count, day_count).filter(event="sign_up")["user"].n_unique() == user_count


def test_billing_events_are_in_order_and_only_payments_have_values(course_events):
    assert course_events.filter(pl.col("value").is_not_null()).equals(course_events.filter(event="payment"))
    billing_events = course_events.filter(pl.col("event").is_in(["start_trial", "subscribe", "payment", "cancel"]))
    sequences = billing_events.group_by("user").agg(pl.col("event").str.join(" "))["event"]
    assert sequences.str.contains("^start_trial( subscribe( payment)+( cancel)?)?$").all()


def test_no_event_has_a_shop_role(course_events):
    assert not clickheat.read(course_events).roles


@pytest.mark.parametrize(
    ("function_name", "options", "message"),
    [
        ("simulate", {"business": "bank"}, "Choose from shop, course"),
        ("simulate", {"business": "course", "out": "events.log"}, "Only --business shop"),
        ("simulate", {"business": "course", "reviews": "reviews.csv"}, "Only --business shop"),
        ("demo", {"business": "course", "classic": True}, "--classic predicts a shop's purchases"),
    ],
)
def test_invalid_options_are_refused(function_name, options, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(clickheat.ClickheatError, match=message):
        getattr(clickheat, function_name)(**options)
