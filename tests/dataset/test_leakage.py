"""Attributes that leak the target are rejected, and valid attributes are accepted."""

from datetime import UTC, date, datetime, timedelta

import numpy as np
import polars as pl
import pytest
from polars import col

from clickheat import ClickheatError
from clickheat.core.configuration import DatasetConfig, Settings, SideTableConfig
from clickheat.data.ingest.reader import read
from clickheat.data.ingest.side_tables import read_side_tables
from clickheat.data.shards.shards import InMemoryShards
from clickheat.data.simulator.shop import simulate_events
from clickheat.dataset.dataset import build_dataset
from clickheat.dataset.loader import load_dataset
from clickheat.dataset.user_sampling import UserSampler

EXPORT_START = datetime(2024, 5, 3, tzinfo=UTC)  # the simulated shop also has earlier events
ROW_INDEX = pl.int_range(pl.len())
IS_PURCHASE = col("event") == "purchase"
FOLLOWS_SESSION_GAP = col("time").diff() > timedelta(minutes=30)
# Aggregations over the events of one user or item.
ORDER_COUNT = IS_PURCHASE.sum()
CART_COUNT = (col("event") == "add_to_cart").sum()
SESSION_COUNT = FOLLOWS_SESSION_GAP.sum() + 1
REVENUE = col("value").filter(IS_PURCHASE).sum()
FIRST_DATE = col("time").min().dt.date()


@pytest.fixture(scope="module")
def all_events():
    return simulate_events(users=8000, days=120, seed=7).select("user", "time", "event", "item", "value")


@pytest.fixture(scope="module")
def events(all_events):
    return all_events.filter(col("time") >= EXPORT_START)


def build_examples(events, side_table):
    """Return the training examples for `events` and `side_table`, whose first column is `user` or `item`."""
    table_option = f"{side_table.columns[0]}s"
    return load_dataset(
        events, DatasetConfig.from_options({"moments": "start", "layout": "classic", table_option: side_table})
    ).examples


def aggregate_events(events, key, aggregation, **other_aggregations):
    """Return a side table with one row per `key`, and `aggregation` in the column `feature`."""
    return events.drop_nulls(key).group_by(key).agg(feature=aggregation, **other_aggregations).sort(key)


def build_snapshots(events, key, aggregation, period):
    """Return the cumulative sums of `aggregation` per `period`, each dated by the first day of its period."""
    period_start = col("time").dt.truncate(period).dt.date()
    period_totals = events.drop_nulls(key).group_by(key, date=period_start).agg(feature=aggregation)
    return period_totals.sort(key, "date").with_columns(col("feature").cum_sum().over(key))


def add_noise(side_table):
    noise_factors = np.random.default_rng(0).lognormal(0, 0.4, len(side_table))
    return side_table.with_columns((col("feature") + 0.3) * noise_factors)


def sample_user_table(events, converter_rate, non_converter_rate):
    """Return a table with an uninformative feature, whose users are sampled at a rate that depends on conversion."""
    order_counts = aggregate_events(events, "user", ORDER_COUNT)
    sampling_rates = np.where(order_counts["feature"] > 0, converter_rate, non_converter_rate)
    sample_mask = np.random.default_rng(0).random(len(order_counts)) < sampling_rates
    return order_counts.filter(sample_mask).with_columns(feature=ROW_INDEX % 50 + 18)


LEAKING_TABLE_BUILDERS = {
    "lifetime revenue": lambda events: aggregate_events(events, "user", REVENUE),
    "revenue, partly from before the export": lambda events: aggregate_events(events, "user", REVENUE).with_columns(
        col("feature") + 500 * (ROW_INDEX % 3 == 0)
    ),
    "customer or prospect": lambda events: aggregate_events(
        events, "user", pl.when(IS_PURCHASE.any()).then(pl.lit("a")).otherwise(pl.lit("b"))
    ),
    "noisy order count": lambda events: add_noise(aggregate_events(events, "user", ORDER_COUNT)),
    "noisy cart count": lambda events: add_noise(aggregate_events(events, "user", CART_COUNT)),
    "noisy session count": lambda events: add_noise(aggregate_events(events, "user", SESSION_COUNT)),
    "event count": lambda events: aggregate_events(events, "user", pl.len()),
    "orders in the last month": lambda events: aggregate_events(
        events, "user", (IS_PURCHASE & (col("time").dt.month() > 5)).sum()
    ),
    "days since the last event": lambda events: aggregate_events(
        events, "user", (events["time"].max() - col("time").max()).dt.total_days()
    ),
    "only customers, dated by their first visit": lambda events: sample_user_table(events, 0.7, 0).join(
        events.group_by("user").agg(time=col("time").min()), "user"
    ),
    "sign-up date and revenue": lambda events: aggregate_events(events, "user", REVENUE, date=FIRST_DATE),
    "sign-up date and session count": lambda events: aggregate_events(events, "user", SESSION_COUNT, date=FIRST_DATE),
    "weekly snapshots dated by their start": lambda events: build_snapshots(events, "user", ORDER_COUNT, "1w"),
    "daily snapshots dated 01:00": lambda events: build_snapshots(events, "user", CART_COUNT, "1d").with_columns(
        col("date").dt.combine(pl.time(1))
    ),
    "total sales": lambda events: aggregate_events(events, "item", ORDER_COUNT),
    "noisy total sales": lambda events: add_noise(aggregate_events(events, "item", ORDER_COUNT)),
    "launch date and sales": lambda events: aggregate_events(events, "item", ORDER_COUNT, date=date(2024, 1, 1)),
}


@pytest.mark.parametrize("table_name", LEAKING_TABLE_BUILDERS)
def test_leaking_table_column_is_rejected_by_name(events, table_name):
    side_table = LEAKING_TABLE_BUILDERS[table_name](events)
    with pytest.raises(ClickheatError, match=r"leakage in the column 'feature' of the --\w+ table.*remove the column"):
        build_examples(events, side_table)


def test_revenue_is_rejected_if_no_user_has_two_sessions(events):
    session_number = FOLLOWS_SESSION_GAP.fill_null(True).cum_sum().over("user")
    single_session_events = events.with_columns(user=pl.format("{}-{}", "user", session_number))
    side_table = aggregate_events(single_session_events, "user", REVENUE)
    with pytest.raises(ClickheatError, match=r"show which users have a purchase.*--ignore-check attribute_leakage"):
        build_examples(single_session_events, side_table)
    options = {"moments": "start", "layout": "classic", "users": side_table, "ignore_check": "attribute_leakage"}
    assert load_dataset(single_session_events, DatasetConfig.from_options(options)).examples.attribute_codes.size


@pytest.mark.parametrize("absence", ["no row", "null"])
def test_absence_from_an_undated_table_does_not_predict_the_label(events, absence):
    side_table = sample_user_table(events, 0.9, 0.05)
    if absence == "null":
        side_table = events.select(col("user").unique()).join(side_table, "user", "left")
    examples = build_examples(events, side_table)
    codes = examples.attribute_codes[:, 0]
    labels = examples.moments["label"].to_numpy()
    assert np.isfinite(codes).all()
    assert abs(np.corrcoef(codes, labels)[0, 1]) < 0.05


def simulate_business(purchase_rates, repeat_factor, user_count=2500, seed=0):
    """Return events in which each user has a `segment`, which is a key of `purchase_rates`.

    `repeat_factor` multiplies the purchase rate of a user who has bought.
    """
    generator = np.random.default_rng(seed)
    rows = []
    for user_index in range(user_count):
        segment = generator.choice(list(purchase_rates))
        purchase_rate = purchase_rates[segment]
        for hour in np.sort(generator.choice(24 * 50, generator.integers(1, 8), replace=False)):
            has_purchase = generator.random() < purchase_rate
            has_cart = has_purchase or generator.random() < 0.15
            if has_purchase:
                purchase_rate = purchase_rates[segment] * repeat_factor
            names = ["pageload"] * generator.integers(1, 5) + ["add_to_cart"] * has_cart + ["purchase"] * has_purchase
            for minute, name in enumerate(names):
                time = EXPORT_START + timedelta(hours=int(hour), minutes=minute)
                rows.append((f"u{user_index}", time, name, str(segment)))
    return pl.DataFrame(rows, ["user", "time", "event", "segment"], orient="row")


BUSINESSES = {
    "single purchase": ({"a": 0.02, "b": 0.02, "c": 0.08, "d": 0.35}, 0),
    "rare second purchase": ({"a": 0.03, "b": 0.03, "c": 0.1, "d": 0.35}, 0.4),
    "one region without shipping": ({"a": 0, "b": 0.1}, 1),
    "most regions without shipping": (dict.fromkeys("abcdefghi", 0) | {"j": 0.3}, 1),
    "single purchase and a region without shipping": ({"a": 0, "b": 0.2}, 0),
    "wholesale and retail": ({"a": 0.03, "b": 0.03, "c": 0.9}, 1),
}


@pytest.mark.parametrize("business", BUSINESSES)
def test_valid_segment_is_accepted_as_an_event_column_and_in_a_table(business):
    events = simulate_business(*BUSINESSES[business])
    side_table = events.select("user", "segment").unique()
    options = {"moments": "start", "layout": "classic", "attributes": "segment", "users": side_table}
    assert load_dataset(events, DatasetConfig.from_options(options)).examples.attribute_codes.shape[1] == 2


@pytest.mark.parametrize(
    "backfilled_value",
    [
        IS_PURCHASE.any().over("user", "session"),
        (col("event") == "add_to_cart").any().over("user", "session"),
        IS_PURCHASE.any().over("user") | col("user").str.contains("[01]$"),
    ],
)
def test_event_column_backfilled_by_session_or_partly_valid_is_rejected(events, backfilled_value):
    events = events.with_columns(session=FOLLOWS_SESSION_GAP.fill_null(True).cum_sum().over("user"))
    options = {"attributes": "flag", "moments": "start", "layout": "classic"}
    with pytest.raises(ClickheatError, match="leakage in the event column 'flag'"):
        load_dataset(events.with_columns(flag=backfilled_value), DatasetConfig.from_options(options))


@pytest.mark.parametrize("moments", ["click", "start", "last", "daily"])
def test_backfilled_event_column_is_rejected(events, moments):
    options = {"attributes": "customer", "moments": moments, "horizon": "1d"}
    with pytest.raises(ClickheatError, match="leakage in the event column 'customer'"):
        load_dataset(events.with_columns(customer=IS_PURCHASE.any().over("user")), DatasetConfig.from_options(options))


def test_event_column_that_is_set_during_the_session_is_accepted_for_last_moments(events):
    events = events.with_columns(step=pl.when(col("event").str.contains("cart|checkout")).then(pl.lit("basket")))
    dataset = load_dataset(events, DatasetConfig.from_options({"attributes": "step", "moments": "last"}))
    assert "step" in [column.name for column in dataset.examples.encoder.attributes.columns]


@pytest.mark.parametrize("key", ["user", "item"])
def test_totals_from_before_the_export_are_accepted(all_events, events, key):
    earlier_events = all_events.filter(col("time") < EXPORT_START)
    side_table = aggregate_events(earlier_events, key, REVENUE, carts=CART_COUNT, visits=SESSION_COUNT)
    assert len(build_examples(events, side_table).encoder.attributes.columns) == 3


def test_strong_persistent_attribute_is_accepted_with_and_without_oversampling(events):
    is_member = col("user").str.contains("[01]$")
    member_biased_events = read(events.filter(~IS_PURCHASE | is_member | (ROW_INDEX % 6 == 0)))
    tables = read_side_tables(SideTableConfig(users=aggregate_events(events, "user", is_member.first())), {})
    for sample_fraction in (1, 0.5):
        max_event_count = int(sample_fraction * len(member_biased_events.table))
        sample = UserSampler(InMemoryShards(member_biased_events)).sample_users(max_event_count, seed=0)
        examples = build_dataset(sample, Settings(moments="start"), tables).examples
        labels = examples.moments["label"].to_numpy()
        member_mask = examples.attribute_codes[:, 0] > 0
        assert labels[member_mask].mean() > 3 * labels[~member_mask].mean()


@pytest.mark.parametrize("key", ["user", "item"])
@pytest.mark.parametrize("aggregation", [ORDER_COUNT, CART_COUNT])
def test_end_of_day_snapshots_are_accepted(events, key, aggregation):
    examples = build_examples(events, build_snapshots(events, key, aggregation, "1d"))
    assert len(examples.encoder.attributes.columns) == 1


def test_end_of_day_snapshot_counts_only_orders_of_earlier_days(events):
    examples = build_examples(events, build_snapshots(events, "user", ORDER_COUNT, "1d"))
    first_order_dates = aggregate_events(events.filter(IS_PURCHASE), "user", FIRST_DATE)
    moments = examples.moments.join(first_order_dates, "user", "left", maintain_order="left")
    has_earlier_order = (moments["feature"] < moments["time"].dt.date()).fill_null(False).to_numpy()
    np.testing.assert_array_equal(examples.attribute_codes[:, 0] > -1, has_earlier_order)


@pytest.mark.parametrize(
    ("dates", "timezone", "expected_times"),
    [
        (["2024-03-31"], "UTC", ["04-01 00:00"]),
        ([date(2024, 3, 31)], "Europe/Berlin", ["03-31 22:00"]),
        (
            [date(2024, 9, 7), date(2024, 9, 8)],
            "America/Santiago",
            ["09-08 04:00", "09-09 03:00"],
        ),  # DST skips midnight
        ([20240331], "UTC", ["04-01 00:00"]),
        (["2024-03-31 00:00:00"], "Europe/Berlin", ["03-31 22:00"]),
        (["2024-03-31T00:00:00Z"], "Europe/Berlin", ["04-01 00:00"]),
        (["2024-03-30", "2024-03-31 00:00", "2024-03-31 09:30"], "UTC", ["03-31 00:00", "03-31 00:00", "03-31 09:30"]),
    ],
)
def test_row_with_a_date_becomes_valid_at_the_end_of_that_day(dates, timezone, expected_times):
    side_table = pl.DataFrame({"user": "ada", "date": dates, "feature": 1})
    times = read_side_tables(SideTableConfig(users=side_table), {"timezone": timezone})["user"]["time"]
    assert times.dt.to_string("%m-%d %H:%M").to_list() == expected_times


def test_last_visit_dates_are_excluded_from_the_attributes(events):
    last_event_time = col("time").max()
    side_table = aggregate_events(events, "user", last_event_time, day_last_seen=last_event_time.dt.date())
    assert build_examples(events, side_table).attribute_codes.size == 0


def test_ga4_event_columns_are_accepted_for_last_moments(real_data):
    attributes = load_dataset(
        real_data / "ga4" / "train", DatasetConfig.from_options({"moments": "last"})
    ).examples.encoder.attributes
    assert {"referred", "engagement"} <= {column.name for column in attributes.columns}


def test_retailrocket_item_table_is_accepted(real_data):
    directory = real_data / "retailrocket"
    attributes = load_dataset(
        directory / "train", DatasetConfig.from_options({"items": directory / "items.parquet"})
    ).examples.encoder.attributes
    assert {column.name for column in attributes.columns} == {"available", "categoryid"}
