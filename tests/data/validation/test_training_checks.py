"""Defects in the training events are repaired or rejected."""

from datetime import UTC, datetime, timedelta
from unittest.mock import Mock

import numpy as np
import polars as pl
import pytest
from polars import col

import clickheat
from clickheat.core.configuration import DatasetConfig
from clickheat.data.shards.shards import InMemoryShards
from clickheat.data.simulator.shop import simulate_events
from clickheat.data.timeline.timeline import Timeline
from clickheat.data.validation.input_summary import build_input_summary
from clickheat.data.validation.validator import DataValidator
from clickheat.dataset.loader import load_dataset
from clickheat.dataset.user_sampling import UserSampler
from clickheat.tasks.session_conversion import SessionConversion

SHOP = simulate_events(users=3000, days=35).select("user", "time", "event", "item", "value")
IS_PURCHASE = col("event") == "purchase"
USER_BUCKET = col("user").str.slice(-2).cast(int)  # uniform from 0 to 99


def make_march_date(day):
    return datetime(2024, 3, day, tzinfo=UTC)


def rename_event(old_name, new_name):
    is_renamed = (col("event") == old_name) & (col("time") >= make_march_date(20))
    return SHOP.with_columns(event=pl.when(is_renamed).then(pl.lit(new_name)).otherwise("event"))


def add_leaking_event(lead_seconds, condition=True):
    purchases = SHOP.filter(IS_PURCHASE, condition)
    leaking_events = purchases.with_columns(event=pl.lit("paid"), time=col("time") - timedelta(seconds=lead_seconds))
    return pl.concat([SHOP, leaking_events])


def train_and_score(events, **options):
    moments = SHOP.select("user", "time").tail(3000)
    return clickheat.train(events, "xgb-rfm", **options).score_table(events, moments)["probability"].to_numpy()


@pytest.fixture(scope="module")
def clean_scores():
    return train_and_score(SHOP)


REPAIRABLE_CASES = {
    "immediate leak before every purchase": (add_leaking_event(1), {}),
    "immediate leak before a few purchases": (add_leaking_event(1, USER_BUCKET < 5), {}),
    "earlier leak before every purchase": (add_leaking_event(20), {}),
    "cart renamed to a name with a role": (rename_event("add_to_cart", "Product Added"), {}),
    "cart renamed to a name without a role": (rename_event("add_to_cart", "basket_in"), {}),
    "old name as the conversion": (rename_event("purchase", "Order Completed"), {"conversion": "purchase"}),
    "new name as the conversion": (rename_event("purchase", "sale_done"), {"conversion": "sale_done"}),
}


@pytest.mark.parametrize(("events", "options"), REPAIRABLE_CASES.values(), ids=REPAIRABLE_CASES)
def test_repaired_events_give_the_scores_of_clean_events(clean_scores, events, options, caplog):
    np.testing.assert_allclose(train_and_score(events, **options), clean_scores, atol=1e-6)
    assert "models" in caplog.text


def test_name_that_appears_after_the_training_period_resolves_to_the_old_name():
    is_renamed = (col("event") == "wishlist") & (col("time") > SHOP["time"].max() - timedelta(hours=12))
    events = SHOP.with_columns(event=pl.when(is_renamed).then(pl.lit("fav")).otherwise("event"))
    actual = load_dataset(events).examples.render_heatmaps()
    expected = load_dataset(SHOP).examples.render_heatmaps()
    assert "fav" in events["event"]
    np.testing.assert_array_equal(actual, expected)


def test_leaking_event_is_excluded_from_a_user_sample(monkeypatch):
    monkeypatch.setattr(SessionConversion, "max_training_events", len(SHOP) // 2)
    actual = load_dataset(add_leaking_event(1)).examples
    expected = load_dataset(SHOP).examples
    assert actual.encoder.renderer.rows == expected.encoder.renderer.rows
    assert actual.item_stats.counts.session_counts.equals(expected.item_stats.counts.session_counts)


def test_checkout_with_low_abandonment_is_not_excluded():
    precedes_purchase = IS_PURCHASE.shift(-1).over("user") | IS_PURCHASE.shift(-2).over("user")
    events = SHOP.filter((col("event") != "checkout") | precedes_purchase | (USER_BUCKET < 15))
    assert "checkout" in load_dataset(events).examples.encoder.renderer.rows.event_names


@pytest.mark.parametrize("is_missing", [pl.lit(True), IS_PURCHASE], ids=["all events", "purchases"])
def test_moments_whose_label_window_overlaps_a_gap_are_dropped(is_missing):
    events = SHOP.filter(~(is_missing & col("time").is_between(make_march_date(12), make_march_date(17))))
    moments = clickheat.render(events, moments="daily", horizon="3d").table
    all_moments = clickheat.render(SHOP, moments="daily", horizon="3d").table
    joined = moments.join(all_moments, ["user", "time"])
    assert len(joined) == len(moments) > len(all_moments) / 2
    assert joined["label"].equals(joined["label_right"])


def test_closed_weekends_are_not_reported_as_gaps():
    assert clickheat.inspect(SHOP.filter(col("time").dt.weekday() < 6))["warnings"] == []


def test_moments_of_a_shared_id_are_dropped():
    events = SHOP.with_columns(user=pl.when(USER_BUCKET < 15).then(pl.lit("till 1")).otherwise("user"))
    assert "till 1" not in load_dataset(events).examples.moments["user"]


EVENTS_BY_ERROR = {
    "Every visitor buys": SHOP.filter(IS_PURCHASE.any().over("user")),
    "Every time is midnight": SHOP.with_columns(col("time").dt.date()),
    "Every time is in 1970": SHOP.with_columns(col("time") - (make_march_date(1) - datetime(1970, 1, 1, tzinfo=UTC))),
    "Every id has one event": SHOP.with_columns(user=pl.format("v{}", pl.int_range(pl.len()))),
    "Purchases stop on 2024-03-28": SHOP.filter(
        ~IS_PURCHASE | (col("time") < make_march_date(28) - timedelta(minutes=30))
    ),
    r"--conversion \(new names: 'sale_done'\)": rename_event("purchase", "sale_done"),
    "of the purchases have no user id": SHOP.with_columns(user=pl.when(~IS_PURCHASE | (USER_BUCKET < 50)).then("user")),
    "of the buyers have no other event": SHOP.with_columns(
        user=pl.when(IS_PURCHASE).then("o" + col("user")).otherwise("user")
    ),
    "open their session": SHOP.with_columns(
        time=pl.when(IS_PURCHASE).then(col("time") + timedelta(hours=2)).otherwise("time")
    ),
}


@pytest.mark.parametrize(("error_pattern", "events"), EVENTS_BY_ERROR.items(), ids=EVENTS_BY_ERROR)
def test_unrepairable_events_are_rejected(error_pattern, events):
    for command in (clickheat.train, clickheat.compare, clickheat.rules):
        with pytest.raises(clickheat.ClickheatError, match=error_pattern):
            command(events)


def test_render_logs_errors_and_continues(caplog):
    assert len(clickheat.render(EVENTS_BY_ERROR["Every visitor buys"], moments="start").values)
    assert "Every visitor buys" in caplog.text


def test_daily_task_accepts_dates_without_a_time_of_day():
    dataset = load_dataset(
        EVENTS_BY_ERROR["Every time is midnight"], DatasetConfig.from_options({"moments": "daily", "horizon": "3d"})
    )
    assert len(dataset.examples)


def test_uniformly_invalid_rows_give_no_purchase_warning():
    warnings = clickheat.inspect(SHOP.with_columns(user=pl.when(USER_BUCKET < 50).then("user")))["warnings"]
    assert ["could not be used" in warning for warning in warnings] == [True]


def test_issues_have_the_name_of_their_check():
    events = clickheat.read(add_leaking_event(1).with_columns(col("user") + "@example.com"))
    issues = DataValidator.from_shards(InMemoryShards(events)).issues
    assert [issue.check_name for issue in issues] == ["email_ids", "target_leakage"]


def test_samples_and_summary_share_one_pass_over_the_events(monkeypatch):
    expected_summary = clickheat.inspect(SHOP)
    build_timeline = Mock(wraps=Timeline.from_events)
    monkeypatch.setattr(Timeline, "from_events", build_timeline)
    sampler = UserSampler(InMemoryShards(clickheat.read(SHOP)))
    assert sampler.sample_users(len(SHOP), seed=0).timeline is not None
    assert build_input_summary(sampler.validated.validator) == expected_summary
    assert build_timeline.call_count == 1
    assert len(sampler.sample_users(len(SHOP) // 2, seed=0).events.table) < len(SHOP)
    assert build_timeline.call_count == 2  # only the timeline of the smaller sample is added
