"""Valid events of businesses with other shapes are accepted, and their real gaps are still detected."""

from datetime import UTC, datetime, timedelta

import numpy as np
import polars as pl
import pytest
from polars import col

import clickheat
from clickheat.core.check_names import CHECK_NAMES
from clickheat.core.configuration import DatasetConfig
from clickheat.data.shards.shards import InMemoryShards
from clickheat.data.validation.checks import CHECKS
from clickheat.data.validation.shared_ids import UserVolumes
from clickheat.data.validation.validator import DataValidator
from clickheat.dataset.loader import load_dataset
from clickheat.tasks.registry import make_task

FIRST_MONDAY = datetime(2024, 1, 1, tzinfo=UTC)
DAY_INDEX = (col("time") - FIRST_MONDAY).dt.total_days()
IS_PURCHASE = col("event") == "purchase"
IS_WEEKEND = col("time").dt.weekday() >= 6
TRAINING_DAY_COUNT = 28


def simulate_sessions(user_count, daily_session_count, conversion_rate, day_count=42):
    """Return sessions of random users at random times, each with a view and perhaps a cart and a purchase."""
    rng = np.random.default_rng(0)
    session_count = daily_session_count * day_count
    sessions = pl.DataFrame(
        {
            "user": rng.integers(user_count, size=session_count).astype(str),
            "second": rng.integers(day_count * 86_400 - 120, size=session_count),
            "rank": rng.random(session_count),
        }
    )
    step_rates = {"page_view": 1, "add_to_cart": 1.5 * conversion_rate, "purchase": conversion_rate}
    return pl.concat(
        sessions.filter(col("rank") < rate).select(
            "user", time=FIRST_MONDAY + pl.duration(seconds=col("second") + 30 * index), event=pl.lit(name)
        )
        for index, (name, rate) in enumerate(step_rates.items())
    )


def add_renewals(events, billing_day_count):
    """Add two monthly payments of 2,000 subscribers, who are billed on one of `billing_day_count` days."""
    subscribers = pl.DataFrame({"index": np.arange(2000)})
    renewals = [
        subscribers.select(
            user=pl.format("s{}", "index"),
            time=FIRST_MONDAY + pl.duration(days=first_day + col("index") % billing_day_count, hours=3),
            event=pl.lit("purchase"),
        )
        for first_day in (2, 32)
    ]
    return pl.concat([events, *renewals])


def drop_purchases(events, first_day, last_day):
    return events.filter(~(IS_PURCHASE & DAY_INDEX.is_between(first_day, last_day)))


SHOP = simulate_sessions(user_count=4000, daily_session_count=200, conversion_rate=0.15)
WEEKLY_CLOSURES = {
    "no orders": SHOP.filter(~IS_WEEKEND | (col("event") == "page_view")),
    "no traffic": SHOP.filter(~IS_WEEKEND),
    "opening hours": SHOP.filter(~IS_WEEKEND, col("time").dt.hour().is_between(7, 19)),
    "another time zone": SHOP.filter((col("time") - timedelta(hours=8)).dt.weekday() < 6),
}
WEEKEND_WITHOUT_ORDERS_IN_LOS_ANGELES = (
    simulate_sessions(user_count=4000, daily_session_count=400, conversion_rate=0.2)
    .filter(~IS_WEEKEND | (col("event") == "page_view"))
    .with_columns(col("time") + timedelta(hours=8))
)
VALID_EXPORTS = WEEKLY_CLOSURES | {
    "closed on a local Sunday": SHOP.filter((col("time") + timedelta(hours=12)).dt.weekday() < 7),
    "no orders on a local weekend": WEEKEND_WITHOUT_ORDERS_IN_LOS_ANGELES,
    "wholesale": simulate_sessions(user_count=100, daily_session_count=60, conversion_rate=0.35),
    "tiny": simulate_sessions(user_count=150, daily_session_count=8, conversion_rate=0.05),
    "seasonal": SHOP.filter(~IS_PURCHASE | (DAY_INDEX < 21) | (col("user").cast(int) % 4 == 0)),
    "single purchase": SHOP.sort("time").filter(IS_PURCHASE.cum_sum().shift(fill_value=0).over("user") == 0),
    "subscription": add_renewals(simulate_sessions(4000, 200, 0.02), billing_day_count=10),
    "subscription after billing": add_renewals(simulate_sessions(4000, 200, 0.02, day_count=48), billing_day_count=5),
    "subscription with one billing day": add_renewals(simulate_sessions(4000, 200, 0.02), billing_day_count=1),
}


def train_daily_model(events):
    return clickheat.train(events.filter(DAY_INDEX < TRAINING_DAY_COUNT), "base-rate", moments="daily", horizon="4d")


@pytest.fixture(scope="module")
def daily_run():
    return train_daily_model(SHOP)


@pytest.mark.parametrize("events", VALID_EXPORTS.values(), ids=VALID_EXPORTS)
def test_valid_export_has_no_issues(events):
    assert clickheat.inspect(events)["warnings"] == []


def test_order_history_is_valid_only_for_daily_moments():
    validator = DataValidator.from_shards(InMemoryShards(clickheat.read(SHOP.filter(IS_PURCHASE))))
    validator.raise_on_errors(make_task("daily"))
    with pytest.raises(clickheat.ClickheatError, match="Every visitor buys"):
        validator.raise_on_errors(make_task("click"))


@pytest.mark.parametrize("events", WEEKLY_CLOSURES.values(), ids=WEEKLY_CLOSURES)
def test_weekly_closure_is_no_gap_for_campaigns(events, tmp_path, caplog):
    run = train_daily_model(events)
    audience_path = tmp_path / "list.csv"
    recent_events = events.filter(DAY_INDEX.is_between(23, 31))  # too few days to show the weekly pattern
    mailed = clickheat.audience(run, recent_events, out=audience_path)

    campaign_events = events.filter(DAY_INDEX.is_between(32, 35))  # Friday to Monday
    buyer_count = mailed["user"].isin(campaign_events.filter(IS_PURCHASE)["user"].to_list()).sum()
    assert clickheat.evaluate(run, events, audience=audience_path)["buyers"][0] == buyer_count
    assert "--ignore-check" not in caplog.text
    for incomplete_events in (events.filter(DAY_INDEX != 32), drop_purchases(events, 31, 32)):
        with pytest.raises(clickheat.ClickheatError, match="undercounted"):
            clickheat.evaluate(run, incomplete_events, audience=audience_path)


def test_export_that_ends_on_a_local_weekend_has_no_purchase_gap():
    events = WEEKEND_WITHOUT_ORDERS_IN_LOS_ANGELES
    run = train_daily_model(events)
    assert len(clickheat.audience(run, events))
    assert len(run.score(events.filter(DAY_INDEX >= 41)))
    with pytest.raises(clickheat.ClickheatError, match="purchase_gaps"):
        clickheat.audience(run, drop_purchases(events, 35, 35))


def test_weekdays_without_orders_update_the_statistics():
    events = WEEKLY_CLOSURES["no orders"]
    run = train_daily_model(events)
    updated_run = run.prepare_for_events(InMemoryShards(run.read_events(events)))
    assert len(updated_run.item_stats.active_days) == 42


@pytest.mark.parametrize(
    ("events", "check_name"),
    [
        (drop_purchases(SHOP, 37, 38), "purchase_gaps"),
        (drop_purchases(SHOP.filter(DAY_INDEX < TRAINING_DAY_COUNT), 23, 24), "purchase_gaps"),
        (drop_purchases(SHOP.filter(col("user").cast(int) % 2 == 0), 39, 41), "purchase_gaps"),
        (SHOP.filter(~DAY_INDEX.is_between(37, 38)), "event_gaps"),
        (SHOP.filter(DAY_INDEX == 41), "short_history"),
        (SHOP.filter(DAY_INDEX >= 36), "short_history"),
        (pl.concat([SHOP.filter(DAY_INDEX >= 39), SHOP.filter(DAY_INDEX == 30).head(3)]), "short_history"),
        (
            SHOP.with_columns(user=pl.when(IS_PURCHASE).then("o" + col("user")).otherwise("user")),
            "unattributed_purchases",
        ),
    ],
    ids=[
        "new days",
        "counted days",
        "last days of a subset",
        "all events",
        "one day",
        "six days",
        "backdated",
        "other ids",
    ],
)
def test_audience_rejects_missing_recent_purchases_unless_overridden(daily_run, events, check_name):
    with pytest.raises(clickheat.ClickheatError, match=f"--ignore-check {check_name}"):
        clickheat.audience(daily_run, events)
    assert len(clickheat.audience(daily_run, events, ignore_check=check_name))


def test_audience_needs_only_the_events_of_the_exclusion_period(daily_run):
    assert len(clickheat.audience(daily_run, SHOP.filter(DAY_INDEX >= 35)))
    for duration in ("1d", "0"):
        assert len(clickheat.audience(daily_run, SHOP.filter(DAY_INDEX == 41), exclude_bought=duration))


@pytest.mark.parametrize("events", WEEKLY_CLOSURES.values(), ids=WEEKLY_CLOSURES)
def test_audience_accepts_a_business_week_and_rejects_a_missing_monday(events):
    run = train_daily_model(events)
    assert len(clickheat.audience(run, events.filter(DAY_INDEX.is_between(26, 32))))  # Saturday to Friday
    with pytest.raises(clickheat.ClickheatError, match=r"public holiday.*--ignore-check event_gaps"):
        clickheat.audience(run, events.filter(DAY_INDEX != 35, DAY_INDEX < 39))


def test_evaluation_excludes_shared_ids(daily_run, caplog):
    events = pl.concat([SHOP, SHOP.gather_every(5).with_columns(user=pl.lit("kiosk"))])

    def count_moments(events, **options):
        return clickheat.evaluate(daily_run, events, **options)["moments"].iloc[-1]

    assert count_moments(events) == count_moments(SHOP) < count_moments(events, ignore_check="shared_ids")
    assert "--ignore-check shared_ids" in caplog.text


def test_shared_ids_are_found_across_shards():
    kiosk_events = SHOP.gather_every(5).with_columns(user=pl.lit("kiosk"))
    shard_volumes = [UserVolumes.from_events(clickheat.read(events)) for events in (SHOP, kiosk_events)]
    assert UserVolumes.from_shard_volumes(shard_volumes).find_shared_ids(make_task("click")) == [
        (len(kiosk_events), "kiosk")
    ]


def test_audience_only_warns_of_a_gap_before_the_exclusion_period(daily_run, caplog):
    assert len(clickheat.audience(daily_run, drop_purchases(SHOP, 33, 34)))
    assert "Purchases are missing around 2024-02-03 to 2024-02-04" in caplog.text


def test_evaluation_excludes_labels_in_a_purchase_gap(daily_run):
    actual = clickheat.evaluate(daily_run, drop_purchases(SHOP, 37, 38)).iloc[-1]
    expected = clickheat.evaluate(daily_run, SHOP.filter(DAY_INDEX < 36)).iloc[-1]
    assert (actual["moments"], actual["actual"]) == (expected["moments"], expected["actual"])


@pytest.mark.parametrize(
    ("events", "check_name"),
    [(drop_purchases(SHOP, 10, 13), "purchase_gaps"), (SHOP.filter(~DAY_INDEX.is_between(10, 13)), "event_gaps")],
)
def test_ignored_check_keeps_the_moments_of_a_holiday_closure(events, check_name):
    def count_moments(**options):
        return len(load_dataset(events, DatasetConfig.from_options({"moments": "daily"} | options)).examples)

    assert count_moments(ignore_check=[check_name]) > count_moments()
    assert clickheat.inspect(events, ignore_check=check_name)["warnings"] == []


def test_unknown_check_name_is_rejected_with_the_valid_names():
    assert {check.name for check in CHECKS} <= set(CHECK_NAMES)
    with pytest.raises(clickheat.ClickheatError, match=r"cannot be 'gaps'.*purchase_gaps"):
        clickheat.inspect(SHOP, ignore_check="gaps")
