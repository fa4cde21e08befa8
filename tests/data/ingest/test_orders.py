"""The deduplication of purchases by order id, and the detection of refunds."""

import random

import polars as pl
import pytest

from clickheat.data.ingest.orders import REFUND_REASON, REPEATED_ORDER_REASON
from clickheat.data.ingest.reader import read

START_EPOCH = 1741986300


def read_orders(*rows, **options):
    """Read `rows` of user id, seconds since `START_EPOCH`, event name, order id, item and price."""
    table = pl.DataFrame(rows, schema=["user", "time", "event", "order_id", "item", "price"], orient="row")
    return read(table.with_columns(pl.col("time") + START_EPOCH), **options)


def test_repeated_orders_are_dropped_but_order_lines_are_not():
    order_lines = [("a", 0, "purchase", "7", item, 5) for item in "xxy"] + [("a", 3, "purchase", "7", "z", 5)]
    repeated_lines = [(user_id, second + 3600, *values) for user_id, second, *values in order_lines]
    order_total = ("a", 9, "buy", "7", None, 20)
    events = read_orders(*repeated_lines, order_total, *order_lines)
    assert events.table.equals(read_orders(*order_lines).table)
    assert len(events.table) == 4
    assert events.dropped_row_counts == {REPEATED_ORDER_REASON: 5}


def test_order_lines_without_item_are_distinguished_by_value():
    rows = [("a", second, "purchase", "7", None, price) for second in (0, 60) for price in (5, 6)]
    assert read_orders(*rows).table["value"].to_list() == [5, 6]


@pytest.mark.parametrize("order_id", [None, "(not set)", "0", "NA", "9.06E+17"])
def test_purchases_with_invalid_order_id_are_not_deduplicated(order_id):
    rows = [("a", second, "purchase", order_id, "x", 5) for second in (0, 60)]
    assert len(read_orders(*rows).table) == 2


def test_order_id_is_only_compared_between_purchases_of_one_user():
    rows = [("a", 0, "checkout"), ("a", 60, "purchase"), ("b", 120, "purchase"), ("a", 180, "refund")]
    assert len(read_orders(*[(*row, "7", "x", 5) for row in rows]).table) == 4


@pytest.mark.parametrize(("name", "conversion"), [("Purchase", None), ("booked", "booked")])
def test_purchase_with_negative_value_is_renamed_to_refund(name, conversion):
    rows = [("a", 0, name, "7", "x", 0), ("a", 60, name, "7", "x", -5), ("a", 90, "coupon", None, None, -1)]
    events = read_orders(*rows, conversion=conversion)
    assert events.table["event"].to_list() == [name, "refund", "coupon"]
    assert events.changed_row_counts == {REFUND_REASON: 1}


@pytest.mark.parametrize(
    ("order_id", "user_ids", "expected_count"), [("Pending", "a", 2), ("77", "abcd", 8), ("77", "abc", 3)]
)
def test_placeholder_or_shared_order_id_is_not_deduplicated(order_id, user_ids, expected_count):
    rows = [(user_id, second, "purchase", order_id, "x", 5) for user_id in user_ids for second in (0, 60)]
    assert len(read_orders(*rows).table) == expected_count


@pytest.mark.parametrize("period_days", [7, 30, 365])
def test_renewals_count_but_their_reloads_do_not(period_days):
    renewal_seconds = [index * period_days * 86400 for index in range(3)]
    rows = [("a", second + delay, "purchase", "7", "x", 5) for second in renewal_seconds for delay in (0, 30, 7200)]
    events = read_orders(*rows)
    assert (events.table["time"].dt.epoch("s") - START_EPOCH).to_list() == renewal_seconds

    del events.plan["learned"]["orders"]
    assert len(read_orders(*rows, **events.plan).table) == 1


def test_order_id_is_shared_only_from_the_first_purchase_of_its_fourth_user():
    purchases = [("a", 0), ("a", 10), ("b", 20), ("c", 30), ("d", 40), ("a", 40), ("a", 50), ("d", 60)]
    events = read_orders(*[(*purchase, "purchase", "77", "x", 5) for purchase in purchases])
    assert sorted(events.table["time"].dt.epoch("s") - START_EPOCH) == [0, 20, 30, 40, 40, 50, 60]


@pytest.mark.parametrize("seed", range(3))
def test_later_purchases_do_not_change_earlier_rows(seed):
    rng = random.Random(seed)
    choices_by_column = {
        "user": "aaabbcde",
        "time": [START_EPOCH + second for second in (0, 1, 2, 60, 61, 3600, 700_000)],
        "event": ["purchase"],
        "order_id": [None, *map(str, range(1, 16))],
        "item": [None, "x", "y"],
        "price": [None, 5.0, 10.0],
        "total": [None, 10.0, 15.0],
    }
    table = pl.DataFrame({name: rng.choices(choices, k=300) for name, choices in choices_by_column.items()})
    all_rows = read(table).table
    for cutoff in (START_EPOCH, START_EPOCH + 1, START_EPOCH + 60):
        actual = all_rows.filter(pl.col("time").dt.epoch("s") <= cutoff)
        assert actual.equals(read(table.filter(pl.col("time") <= cutoff)).table)


def test_revenue_event_does_not_replace_the_purchase_of_its_order():
    events = read_orders(("a", 0, "revenue_amount", "7", None, 5), ("a", 5, "purchase", "7", None, 5))
    assert events.filter_by_role("purchase").select("event", "value").rows() == [("purchase", 5)]
