"""Reading generic tables: CSV dialects, workbooks, DataFrames, moment tables and attribute tables."""

import json
import subprocess
import sys
from datetime import UTC, datetime

import pandas as pd
import polars as pl
import pytest

from clickheat import ClickheatError
from clickheat.core.files import write_table
from clickheat.data.ingest.reader import read
from clickheat.data.ingest.roles import infer_role
from clickheat.data.ingest.side_tables import read_moments, read_side_table

REFERENCE_CSV = """user_id,timestamp,event,item_id,price
007,2025-03-14 09:00:00,view,11,1234.5
7,2025-03-14 09:01:30,view,,
7,2025-03-15 21:02:00,purchase,12,9.99
"""
NOON = datetime(2025, 3, 14, 12, tzinfo=UTC)


@pytest.fixture
def write_file(tmp_path):
    def write_content(content, name="shop.csv"):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write_content


def make_events(**columns):
    """Return a table of `columns`, with constant defaults for `user`, `time` and `event`."""
    row_count = len(next(iter(columns.values())))
    defaults = {"user": ["a"] * row_count, "time": [NOON] * row_count, "event": ["view"] * row_count}
    return pl.DataFrame(defaults | columns)


INDEXED_CSV = "".join(f"{index or ''},{line}\n" for index, line in enumerate(REFERENCE_CSV.splitlines()))
CSV_VARIANTS = {
    "bom and crlf": "\ufeff" + REFERENCE_CSV.replace("\n", "\r\n"),
    "cr": REFERENCE_CSV.replace("\n", "\r"),
    "tabs": REFERENCE_CSV.replace(",", "\t"),
    "semicolons": REFERENCE_CSV.replace(",", ";").replace("1234.5", "1.234,50 €").replace("9.99", "9,99"),
    "thousands": REFERENCE_CSV.replace("1234.5", '"$1,234.50"'),
    "titles": '\nShop report\n"From 14 to 15 March, 2025",,,,\n\n' + REFERENCE_CSV,
    "blank rows": REFERENCE_CSV.replace("\n7", "\n\n,,,,\n7") + "\n\n",
    "index column": INDEXED_CSV.replace(",", "\t"),
    "spaces": REFERENCE_CSV.replace(",", " , "),
    "trailing separator": REFERENCE_CSV.replace("\n", ",\n"),
    "no final newline": REFERENCE_CSV.rstrip(),
    "mixed-case header": REFERENCE_CSV.replace(
        "user_id,timestamp,event,item_id", '"USER ID",TimeStamp,Event Name,ItemId'
    ),
    "padded event name": REFERENCE_CSV.replace("view,,", "view ,,"),
    "float item ids": REFERENCE_CSV.replace(",11,", ",11.0,").replace(",12,", ",12.0,"),
    "separate date and time columns": REFERENCE_CSV.replace("timestamp", "date,time").replace(" ", ","),
}


@pytest.mark.parametrize("text", CSV_VARIANTS.values(), ids=CSV_VARIANTS)
def test_csv_variants_are_parsed_to_equal_tables(write_file, text):
    assert read(write_file(text)).table.rows() == [
        ("007", datetime(2025, 3, 14, 9, tzinfo=UTC), "view", "11", 1234.5),
        ("7", datetime(2025, 3, 14, 9, 1, 30, tzinfo=UTC), "view", None, None),
        ("7", datetime(2025, 3, 15, 21, 2, tzinfo=UTC), "purchase", "12", 9.99),
    ]


def test_workbook_with_title_typed_values_and_extra_worksheet_equals_csv(write_file, tmp_path):
    from xlsxwriter import Workbook

    expected = read(write_file(REFERENCE_CSV)).table
    typed_table = expected.with_columns(pl.col("time").dt.replace_time_zone(None), pl.col("item").cast(int))
    with Workbook(tmp_path / "shop.xlsx") as workbook:
        workbook.add_worksheet("Notes").write(0, 0, "Exported on Monday")
        typed_table.write_excel(workbook, "Events", position="B3")
        workbook.get_worksheet_by_name("Events").write(0, 0, "Shop report")
    assert read(tmp_path / "shop.xlsx").table.equals(expected)


def test_long_numeric_ids_in_workbook_raise_error(tmp_path):
    make_events(user=[9060000000000123456, 9060000000000123457], time=[1, 2]).write_excel(tmp_path / "shop.xlsx")
    with pytest.raises(ClickheatError, match=r"'user'.*rounded"):
        read(tmp_path / "shop.xlsx")


EXPECTED_MESSAGE_BY_CONTENT = {
    "": "is empty",
    "user,time,event\n": "no rows",
    "user,event\na,view\n": "no time column.*--time",
    "when,event\n1,view\n": "no user column.*--user",
    "user;time;event\n9,06e+17;1;view\n": "'user'.*rounded",
    "user,time,event\na,soon,view\n": "'time' holds 'soon'",
    "user,time,event\nnull,1729930445,view\n": "no user id: 1",
    "user,time,event\n" + "a,1,view,more\n" * 3: "more fields than the header",
    'user,time,event\na,1,"view\n': "quotation mark",
    b"user,time,event\n\xe9,1,view\n": "not UTF-8",
    "user,time,event\n".encode("utf-16"): "not UTF-8",
}


@pytest.mark.parametrize(("content", "expected_message"), EXPECTED_MESSAGE_BY_CONTENT.items())
def test_invalid_csv_error_names_file_and_cause(write_file, content, expected_message):
    with pytest.raises(ClickheatError, match=rf"shop\.csv.*{expected_message}"):
        read(write_file(content))


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({"item": "skew"}, "no column 'skew'"),
        ({"attributes": "plan"}, "no column 'plan'"),
        ({"timezone": "Mars/Base"}, "not a time zone"),
        ({"format": "piwik"}, "not a format"),
        ({"format": "ga4"}, "no time column"),
        ({"dates": "ydm"}, "dmy"),
    ],
)
def test_invalid_option_raises_error(write_file, options, expected_message):
    with pytest.raises(ClickheatError, match=expected_message):
        read(write_file(REFERENCE_CSV), **options)


def test_rows_with_null_user_tokens_are_dropped_and_counted():
    events = read(make_events(user=[None, "", " ", "NULL", "undefined", "(not set)", "0", "NA", "0012E003"]))
    assert events.table["user"].to_list() == ["0", "0012E003"]
    assert events.dropped_row_counts == {"no user id": 7}


def test_anonymous_id_takes_precedence_over_account_id():
    table = make_events(visitor_id=["1", "1", None, None], user_id=[None, "5", "5", "1"]).drop("user")
    assert read(table).table["user"].to_list() == ["1", "1", "1", "account:1"]
    events_by_account = read(table, user="user_id")
    assert events_by_account.table["user"].to_list() == ["5", "5", "1"]
    assert read(table, **events_by_account.plan).table["user"].to_list() == ["5", "5", "1"]


def test_pandas_ids_are_parsed_as_text_and_rounded_ids_raise_error():
    table = pd.DataFrame({"user": [1.0, None, 2.0], "event": pd.Categorical(["a", "b", "a"]), "item": [1, "x", None]})
    table.index = pd.DatetimeIndex(["2025-03-14 13:00"] * 3, name="time")
    assert read(table, timezone="Europe/Berlin").table.rows() == [("1", NOON, "a", "1"), ("2", NOON, "a", None)]
    with pytest.raises(ClickheatError, match="rounded"):
        read(table.assign(user=9.06e17))


@pytest.mark.parametrize(
    ("raw_prices", "separator", "expected"),
    [
        (["1,234", "2.5"], ";", [1234, 2.5]),
        (["1.234", "2,5"], ",", [1234, 2.5]),
        (["1.234"], ";", [1234]),
        (["1.234"], ",", [1.234]),
        (["1 234,5 EUR", "(3,00)", "1,2,3", "inf"], ",", [1234.5, -3, None, None]),
    ],
)
def test_ambiguous_numbers_use_inferred_decimal_mark(write_file, raw_prices, separator, expected):
    path = write_file(make_events(price=raw_prices).write_csv(separator=separator))
    assert read(path).table["value"].to_list() == expected


def test_event_name_variants_are_merged_by_frequency():
    events = read(make_events(event=["Add To Cart", "add_to_cart", "add_to_cart", " ADD_TO_CART", "other", " "]))
    assert events.event_names == ["add_to_cart", "other"]
    assert events.changed_row_counts == {"event name respelled": 2}
    assert events.dropped_row_counts == {"no event name": 1}


def test_event_name_missing_from_enum_sample_is_preserved():
    assert read(make_events(event=["view", "buy", *["view"] * 50_000])).table["event"].to_list()[:2] == ["view", "buy"]


def test_conversion_option_replaces_default_purchase_event():
    table = make_events(event=["Sign Up", "purchase", "view"])
    assert read(table, conversion="sign_up").roles == {"Sign Up": "purchase", "view": "view"}
    assert read(table, conversion="absent").roles == {"view": "view"}


@pytest.mark.parametrize("name", ["remove_from_cart", "Order Refunded", "refund", "/cart", "/contact/thank-you"])
def test_infer_role_ignores_partial_matches(name):
    assert infer_role(name) is None


def test_only_default_attributes_are_read_without_option():
    table = make_events(Device=["mobile"], converted=[True], visits=["3"])
    assert read(table).attributes == ("device",)
    assert read(table, attributes="visits").table.select("device", "visits").rows() == [("mobile", 3.0)]


def test_stored_plan_applies_to_subsequent_files(write_file):
    first_path = write_file("who,when,what,thing,size\na,13/03/2025 12:00,join,x,L\n")
    events = read(first_path, user="who", time="when", event="what", item="thing", attributes="size", conversion="join")
    options = json.loads(json.dumps(events.plan))
    next_events = read(write_file("What,When,Who,size,price\nlook,01/04/2025 12:00,b,38,5\n"), **options)
    assert next_events.table.rows() == [("b", datetime(2025, 4, 1, 12, tzinfo=UTC), "look", "38")]
    assert read(make_events(item=["x"]), **options).table.rows() == [("a", NOON, "view", "x")]


def test_files_with_different_columns_are_concatenated_unless_user_column_differs(write_file, tmp_path):
    write_file(REFERENCE_CSV, "1.csv")
    make_events(user_id=[7]).drop("user").write_parquet(tmp_path / "2.parquet")
    write_file("Notes on this export", "README.md")
    assert read(tmp_path).table.row(-1) == ("7", NOON, "view", None, None)
    write_file(REFERENCE_CSV.replace("user_id", "visitor_id"), "3.csv")
    with pytest.raises(ClickheatError, match=r"3\.csv is keyed by 'visitor_id'"):
        read(str(tmp_path / "*.csv"))


def test_moments_round_trip_through_csv_in_order(tmp_path):
    moments = pl.DataFrame({"user": ["z", "=1+1", "-5", "-a", "007", "z"], "time": NOON, "label": True})
    write_table(moments, tmp_path / "at.csv")
    assert read_moments(tmp_path / "at.csv", {"timezone": "Asia/Tokyo"}).equals(moments.drop("label"))
    assert read_moments(moments.clear(), None).shape == (0, 2)
    for invalid_moments in (make_events(user=["a", None]), make_events(time=[NOON, None])):
        with pytest.raises(ClickheatError, match="data row 2"):
            read_moments(invalid_moments, None)


def test_side_table_time_is_read_only_from_valid_from_columns(write_file):
    users = read_side_table(write_file("customer_id;signup_date;age;zip\n'=a;2020-01-01;41,5;10115\n"), "user", {})
    assert users.to_dicts() == [{"user": "=a", "signup_date": "2020-01-01", "age": 41.5, "zip": "10115"}]
    items = pl.DataFrame({"timestamp": [NOON], "itemid": [3], "available": [True], "categoryid": ["9"]})
    assert read_side_table(items, "item", {}).rows() == [("3", NOON, 1.0, "9")]


def test_reader_import_does_not_load_pandas_torch_or_numba():
    code = "import sys, clickheat.data.ingest.reader; print(sorted({'pandas', 'torch', 'numba'} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"
