"""Determinism, aggregate statistics and output formats of the simulator."""

from pathlib import Path

import polars as pl
import pytest

import clickheat
from clickheat.data.simulator.sessions import EVENT_NAMES
from clickheat.data.simulator.shop import simulate_events, simulate_reviews


@pytest.fixture(scope="module")
def shop_events():
    time_gap = pl.col("time").diff().over("user")
    starts_session = time_gap.is_null() | (time_gap > pl.duration(minutes=30))
    return simulate_events().sort("user", "time").with_columns(session=starts_session.cum_sum())


@pytest.fixture(scope="module")
def sessions(shop_events):
    event_flags = {name: (pl.col("event") == name).any() for name in ("add_to_cart", "purchase")}
    return shop_events.group_by("session", maintain_order=True).agg(pl.col("user").first(), **event_flags)


def test_events_are_deterministic_per_seed():
    assert simulate_events(200, seed=3).equals(simulate_events(200, seed=3))
    assert not simulate_events(200, seed=3).equals(simulate_events(200, seed=4))


@pytest.mark.parametrize(("user_count", "day_count"), [(1, 1), (300, 2), (40, 400)])
def test_every_user_has_events_within_period(user_count, day_count):
    events = simulate_events(user_count, day_count)
    assert events["user"].n_unique() == user_count
    assert (events["time"].max() - events["time"].min()).days < day_count


def test_conversion_abandonment_and_return_rates_are_in_expected_ranges(shop_events, sessions):
    assert set(shop_events["event"]) == set(EVENT_NAMES)
    assert 0.035 < sessions.group_by("user").last()["purchase"].mean() < 0.047
    assert 0.5 < 1 - sessions.filter("add_to_cart")["purchase"].mean() < 0.8
    assert 0.3 < (sessions["user"].unique_counts() > 1).mean() < 0.6


def test_purchase_follows_cart_and_checkout(shop_events):
    annotated_events = shop_events.with_columns(
        previous_event=pl.col("event").shift(), cart_count=(pl.col("event") == "add_to_cart").cum_sum().over("user")
    )
    purchases = annotated_events.filter(event="purchase")
    assert set(purchases["previous_event"]) == {"checkout"}
    assert purchases["cart_count"].min() > 0
    assert purchases["value"].min() > 0


def test_small_shop_has_purchases_in_every_week():
    weekly_purchases = simulate_events(1500).filter(event="purchase").group_by(pl.col("time").dt.week()).len()
    assert len(weekly_purchases) == 9
    assert weekly_purchases["len"].min() >= 5


def test_reviews_have_valid_ratings_and_item_ids(shop_events):
    reviews = simulate_reviews()
    assert reviews.columns == ["item", "time", "rating"]
    assert set(reviews["rating"]) == {1, 2, 3, 4, 5}
    assert set(reviews["item"]) <= set(shop_events["item"])


def test_csv_parquet_and_log_outputs_contain_equal_funnel_events(tmp_path):
    rows_by_format = []
    for file_name in ("shop.csv", "shop.parquet", "shop.log"):
        simulated_events = clickheat.simulate(tmp_path / file_name, users=400, reviews=tmp_path / "reviews.csv")
        events = clickheat.read(tmp_path / file_name)
        funnel_names = [event_name for event_name, role in events.roles.items() if role in ("cart", "purchase")]
        funnel_events = events.table.filter(pl.col("event").is_in(funnel_names))
        assert events.table["user"].n_unique() == 400
        assert len(funnel_events) == simulated_events["event"].isin(["add_to_cart", "purchase"]).sum()
        rows_by_format.append(funnel_events.select(pl.col("time").dt.truncate("1s"), "source").sort(pl.all()).rows())
    assert rows_by_format[0] == rows_by_format[1] == rows_by_format[2]
    assert events.roles["/checkout/thank-you"] == "purchase"
    assert "login" in events.roles.values()
    assert events.dropped_row_counts.keys() == {"not a page", "robot", "staff"}
    assert len(pl.read_csv(tmp_path / "reviews.csv")) == 100


@pytest.mark.parametrize(
    "options", [{"users": 0}, {"days": 0}, {"seed": -1}, {"out": "shop.txt"}, {"reviews": "r.log"}]
)
def test_invalid_options_raise_error(options):
    with pytest.raises(clickheat.ClickheatError):
        clickheat.simulate(**options)


def test_bundled_sample_is_read_without_dropped_rows():
    events = clickheat.read(Path(__file__).parents[3] / "data" / "sample.csv")
    assert events.dropped_row_counts == {}
    assert "purchase" in events.roles.values()
