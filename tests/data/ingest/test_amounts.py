"""The value of events: quantities, totals, currencies, and their equality for files and single records."""

import json
import random
from itertools import compress

import polars as pl
import pytest

from clickheat.data.ingest.amounts import INVALID_VALUE_REASON, OTHER_CURRENCY_REASON
from clickheat.data.ingest.reader import read
from clickheat.data.ingest.record_amounts import AmountReader

START_EPOCH = 1741986300


def make_table(**columns):
    """Return one user's events with `columns`. By default they are purchases, one minute apart."""
    table = pl.DataFrame(columns)
    defaults = {"user": pl.lit("a"), "time": START_EPOCH + 60 * pl.int_range(pl.len()), "event": pl.lit("purchase")}
    return table.with_columns(**{name: value for name, value in defaults.items() if name not in columns})


def make_order(**columns):
    """Return the lines of one order, which have distinct items and the same time."""
    table = make_table(**{"order_id": "17", "time": START_EPOCH} | columns)
    return table.with_columns(item=pl.int_range(pl.len()))


def read_values(source, **options):
    table = read(source, **options).table.sort("time", maintain_order=True)
    return table["value"].to_list() if "value" in table else None


def write_json_lines(path, records):
    path.write_text("\n".join(map(json.dumps, records)))
    return path


@pytest.mark.parametrize(("price", "quantity"), [("price", "quantity"), ("Unit Price", "QTY")])
def test_purchase_value_is_price_times_quantity(price, quantity):
    table = make_table(event=["cart", "purchase", "purchase"], **{price: [4.0, 4.0, 5.0], quantity: [3, 3, None]})
    assert read_values(table) == [4, 12, 5]


@pytest.mark.parametrize("name", ["value", "amount", "revenue", "line_total", "order_total"])
def test_quantity_does_not_multiply_totals(name):
    assert read_values(make_table(quantity=[3], **{name: [12.0]})) == [12]


def test_negative_quantity_is_a_refund():
    events = read(make_table(price=[4.0, -4.0], quantity=[-2, -2]))
    assert events.table.select("event", "value").rows() == [("refund", -8), ("refund", -8)]


@pytest.mark.parametrize("name", ["revenue", "total", "grandTotal", "order_value", "value"])
def test_total_outranks_price_only_for_purchases(name):
    table = make_table(event=["view", "purchase", "purchase"], price=[4.0, 4.0, 5.0], **{name: [9.0, 9.0, None]})
    assert read_values(table) == [4, 9, 5]


def test_total_joined_to_earlier_events_is_not_read():
    assert read_values(make_table(event=["view", "purchase"], price=[None, 4.0], order_total=9.0)) == [None, 9]


@pytest.mark.parametrize(
    ("columns", "expected_total"),
    [
        ({"order_total": [60, 60, 60]}, 60),
        ({"order_total": [60, 60, 60], "order_id": None}, 60),
        ({"order_total": [15, 15], "price": [20, 20]}, 15),
        ({"order_total": [45, None], "price": [20, 20]}, 45),
        ({"total": [18, None], "price": [20, 2]}, 18),
        ({"revenue": [60, 60, 60]}, 60),
        ({"revenue": [10, 10, 40]}, 60),
        ({"revenue": [44, 44], "price": [20, 20]}, 44),
        ({"revenue": [22, 22], "price": [20, 20]}, 44),
        ({"total": [40, 40], "price": [20, 10], "quantity": [2, 4]}, 80),
        ({"value": [40, 40], "price": [20, 20]}, 40),
        ({"value": [20, 20]}, 40),
        ({"price": [20, 20]}, 40),
        ({"line_total": [20, 20]}, 40),
    ],
)
def test_order_total_counts_once_and_line_amounts_are_summed(columns, expected_total):
    order = make_order(**columns)
    table = read(order).table
    assert len(table) == len(order)
    assert table["value"].sum() == expected_total
    assert read(order.reverse()).table.reverse().equals(table)


def test_later_line_does_not_change_earlier_values():
    order = make_order(time=[START_EPOCH, START_EPOCH, START_EPOCH + 9], revenue=[10, 10, 40])
    assert read_values(order)[:2] == read_values(order[:2])


def test_invalid_amount_is_null_and_falls_back_to_price():
    events = read(make_table(revenue=[9e15, -9e15, None], price=[4.0, None, 1e9], quantity=[1, 1, 10**9]))
    assert events.table["value"].to_list() == [4, None, None]
    assert events.changed_row_counts == {INVALID_VALUE_REASON: 2}


@pytest.mark.parametrize(
    ("text", "currency"),
    [
        ("R$ 1.234,50", "BRL"),
        ("US$1,234.50", "USD"),
        ("$1,234.50", "USD"),
        ("CHF1'234.50", "CHF"),
        ("Fr. 1234.50", "CHF"),
        ("1 234,50 zł", "PLN"),
        ("1\xa0234,50 Kč", "CZK"),
        ("1.234,50 kr.", "KR"),
        ("1234,5 руб.", "RUB"),
        ("Rs.1,234.50", "INR"),
        ("1234.5 eur", "EUR"),
        ("QAR 1234.5", "QAR"),
    ],
)
def test_currency_signs_are_parsed(text, currency):
    events = read(make_table(price=[text]))
    assert events.table["value"].item() == 1234.5
    assert events.plan["learned"]["orders"] == {"currency": currency}
    assert not events.changed_row_counts


@pytest.mark.parametrize(
    "columns",
    [
        {"price": [5, 700], "Currency Code": ["EUR", "JPY"]},
        {"price": ["€5", "¥700"]},
        {"price": ["$5", "CA$7"]},
        {"price": ["5 SEK", "7 NOK"]},
        {"price": ["$5", "$7"], "currency": ["USD", "AUD"]},
    ],
)
def test_values_in_several_currencies_are_omitted(columns):
    events = read(make_table(**columns))
    assert "value" not in events.table
    assert "2 currencies" in events.warnings[0]
    assert read_values(make_table(price=[5]), **events.plan) is None


@pytest.mark.parametrize(
    "columns",
    [
        {"price": [5, 7, 0], "currency": ["eur", "€", "USD"]},
        {"price": [5, 7, 0], "currency": ["EUR", "(not set)", "n/a"]},
        {"price": ["€5", "7 EUR", "0"]},
        {"price": ["$5", "CA$7", "$0"], "currency": "CAD"},
        {"revenue": [700, 6, 0], "revenue_usd": [5, 7, 0], "currency": ["JPY", "EUR", "EUR"]},
    ],
)
def test_values_in_one_currency_are_kept(columns):
    events = read(make_table(**columns))
    assert events.table["value"].to_list() == [5, 7, 0]
    assert not events.warnings


def test_unconverted_values_are_omitted_beside_converted_values():
    table = make_table(revenue=[700, 800, 6], revenue_in_usd=[5, None, None], currency=["JPY", "JPY", "USD"])
    assert read_values(table) == [5, None, 6]


def test_plan_omits_values_in_another_currency():
    plan = read(make_table(price=["€5"])).plan
    table = make_table(price=[700, 7], currency=["JPY", "EUR"], paid_eur=[4, 7])
    events = read(table, **plan)
    assert events.table["value"].to_list() == [None, 7]
    assert events.changed_row_counts == {OTHER_CURRENCY_REASON: 1}
    assert "the training events is 'EUR'" in events.warnings[0]
    assert read_values(table[:1], **plan) is None
    assert read_values(table, **plan | {"value": "paid_eur"}) == [4, 7]


def test_plan_reads_only_its_amount_columns():
    table = make_table(price=[4], quantity=3, revenue=9)
    assert read_values(table, **read(table.drop("quantity", "revenue")).plan) == [4]
    assert read_values(table, **read(table.drop("revenue")).plan) == [12]
    assert read_values(make_table(value=[2]), **read(table).plan) == [2]


def test_plan_without_order_rules_reads_the_first_amount_field():
    fields = {"user": ["user"], "time": ["time"], "event": ["event"], "value": ["price"]}
    plan = {"learned": {"format": "table", "fields": fields, "attributes": {}, "rules": 2}}
    table = make_table(price=[4, 700], quantity=3, revenue=9, currency=["EUR", "JPY"])
    assert read_values(table, **plan) == [4, 700]


def test_quantity_and_currency_can_be_attributes():
    table = read(make_table(price=[4], quantity=3, currency="EUR"), attributes="quantity,currency").table
    assert table.select("value", "quantity", "currency").row(0) == (12, 3, "EUR")


def test_single_records_have_the_values_of_a_file(tmp_path):
    choices = {
        "event": ["view", "purchase", "purchase"],
        "price": [None, 4, -4, "€2,50", "¥300", 9e15, "free"],
        "revenue": [None, None, 11.5, "12 EUR", 0],
        "order_total": [None, None, None, 30],
        "quantity": [None, 2, "3", -1],
        "currency": [None, "EUR", "JPY"],
    }
    generator = random.Random(0)
    records = [
        {"user": "a", "time": START_EPOCH + index, "order_id": f"order-{index}"}
        | {name: generator.choice(values) for name, values in choices.items()}
        for index in range(300)
    ]
    plan = read(make_table(price=[1], revenue=1, order_total=1, quantity=1, currency="EUR", order_id="A")).plan
    reader = AmountReader(plan)
    amounts = [reader.read_amount(record, record["event"] == "purchase") for record in records]
    path = write_json_lines(tmp_path / "events.jsonl", records)
    assert [amount.value for amount in amounts] == read_values(path, **plan)

    table = read(path, **plan | {"learned": plan["learned"] | {"keeps_raw_ids": True}}).table
    purchases = table.filter(event="purchase").drop_nulls("value").sort("time")
    expected = purchases.select("value", pl.col("raw:value_is_total").fill_null(False), "raw:value_of_line").rows()
    is_purchase = [record["event"] == "purchase" for record in records]
    assert [
        amount for amount in compress(amounts, is_purchase) if amount.value is not None and amount.value >= 0
    ] == expected


@pytest.mark.parametrize(
    ("columns", "expected_values"),
    [
        ({"price": [10, 20], "units_sold": 3}, [30, 60]),
        ({"price": [10, 20], "net_revenue": [25, 50]}, [25, 50]),
        ({"amount": [50, 7500], "currency": ["USD", "JPY"], "usd_amount": [50, 51]}, [50, 51]),
        ({"revenue": [50, 60], "currency": ["EUR", "\uff25\uff35\uff32"]}, [50, 60]),
        ({"revenue": [50, 7500], "payment_currency": ["USD", "JPY"]}, []),
        ({"revenue": [50, 7500], "currency_id": [840, 392]}, []),
    ],
)
def test_less_common_names_of_amount_columns_are_recognized(columns, expected_values):
    table = read(pl.DataFrame({"user": ["a", "b"], "time": 1741986300, "event": "purchase"} | columns)).table
    assert list(table.get_column("value", default=[])) == expected_values
