"""Logs that are not a shop's clickstream: without an event column, with counts, or with order lines only."""

import polars as pl
import pytest

from clickheat.core.errors import ClickheatError
from clickheat.data.ingest.reader import read
from clickheat.data.ingest.side_tables import read_moments, read_side_table

DAYS = ["2024-03-01", "2024-03-01", "2024-03-02"]


def make_log(**columns):
    return pl.DataFrame({"user": ["a", "a", "b"], "date": DAYS, **columns})


def test_rows_without_event_column_are_named_event():
    events = read(make_log(sport=["run", "run", "swim"], level=["1", "2", "3"]))
    assert events.table["event"].to_list() == ["event"] * 3
    assert events.roles == {}
    assert "No event column" in events.warnings[0]
    assert events.warnings[0].endswith("Text columns: 'sport'.")


def test_plan_without_event_column_ignores_a_later_one():
    events = read(make_log(type=["x", "y", "z"]), **read(make_log()).plan)
    assert events.event_names == ["event"]
    assert events.warnings == ()


def test_plan_with_event_column_requires_it():
    plan = read(make_log(action=["run", "run", "swim"])).plan
    with pytest.raises(ClickheatError, match="has no event column"):
        read(make_log(), **plan)


@pytest.mark.parametrize("other_column", ["event", "label", "plan"])
def test_different_tables_without_event_column_are_rejected(tmp_path, other_column):
    make_log(score=[1, 2, 3]).write_csv(tmp_path / "a.csv")
    make_log(**{other_column: ["x", "y", "z"]}).write_csv(tmp_path / "b.csv")
    with pytest.raises(ClickheatError, match="no event column"):
        read(tmp_path)


def test_count_column_is_read_and_zero_counts_are_dropped():
    events = read(make_log(**{"Sum Clicks": ["1,200", "1,200", "0"]}), count="sum_clicks")
    assert events.table["count"].to_list() == [1200, 1200]
    assert events.table.schema["count"] == pl.Int32
    assert events.has_counts
    assert events.attributes == ()
    assert events.dropped_row_counts == {"count of 0": 1}
    assert read(events.table, **events.plan).table.equals(events.table)


def test_count_column_is_not_inferred():
    assert "count" not in read(make_log(count=[1, 2, 3])).table
    events = read(make_log(count=[1, 2, 3]), attributes="count")
    assert events.attributes == ("count",)
    assert not events.has_counts


@pytest.mark.parametrize(
    "counts", [[1, -1, 2], [1.0, 1.5, 2.0], [1, None, 2], ["1", "many", "2"], [1, 2**31, 2], [None] * 3]
)
def test_invalid_counts_are_rejected(counts):
    with pytest.raises(ClickheatError, match="column 'n', which --count names"):
        read(make_log(n=counts), count="n")


def test_plan_with_counts_requires_the_column():
    with pytest.raises(ClickheatError, match="no column 'n', which --count names"):
        read(make_log(), **read(make_log(n=[1, 2, 3]), count="n").plan)


def test_identical_purchase_counts_are_all_kept():
    events = read(make_log(event=["purchase"] * 3, n=[2, 2, 1], revenue=[5, 5, 7]), count="n")
    assert events.table.select("count", "value").rows() == [(2, 5), (2, 5), (1, 7)]


def test_order_lines_are_valued_at_quantity_times_price():
    lines = make_log(
        order_id=[7, 7, 8], StockCode=["A", "A", "B"], Quantity=["2", "2", "3-"], UnitPrice=[1.5, 1.5, 4.0]
    )
    events = read(lines, attributes="UnitPrice")
    assert events.table.select("item", "value").rows() == [("A", 3), ("A", 3), ("B", -12)]
    assert events.dropped_row_counts == events.changed_row_counts == {}
    for table in (lines, events.table):
        assert read(table, **events.plan).table["value"].to_list() == [3, 3, -12]


@pytest.mark.parametrize("columns", [{}, {"event": ["purchase"] * 3}])
def test_equal_amounts_on_one_date_are_separate(columns):
    events = read(make_log(revenue=[5, 5, 7], **columns), timezone="Asia/Kolkata")
    assert events.table["value"].to_list() == [5, 5, 7]


def make_daily_visits(first_day, last_day, visit_count):
    days = range(first_day, last_day + 1)
    rows = [(user, f"2024-03-{day:02}") for day in days for user in "abc" for _ in range(visit_count)]
    return pl.DataFrame(rows, ["user", "date"], orient="row")


@pytest.mark.parametrize(
    ("first_table", "second_table", "expected_row_count"),
    [
        (make_daily_visits(1, 6, 2), make_daily_visits(4, 9, 2), 54),
        (pl.concat([make_daily_visits(1, 3, 2), make_daily_visits(4, 4, 1)]), make_daily_visits(4, 9, 2), 54),
        (make_daily_visits(1, 6, 1), make_daily_visits(1, 5, 3), 63),
        (make_daily_visits(1, 6, 1).with_columns(value=1), make_daily_visits(1, 6, 1).with_columns(value=2), 36),
    ],
    ids=["overlap", "incomplete last day", "different multiplicities", "different values"],
)
def test_dated_rows_are_duplicates_only_in_overlapping_files(tmp_path, first_table, second_table, expected_row_count):
    first_table.write_csv(tmp_path / "a.csv")
    second_table.write_parquet(tmp_path / "b.parquet")
    assert len(read(tmp_path).table) == expected_row_count


TIMES = ["2024-03-01 08:00:00", "2024-03-01 09:00:00", "2024-03-02 10:00:00"]
EPOCHS_MS = [1709280000000, 1709283600000, 1709373600000]


@pytest.mark.parametrize(
    ("columns", "expected_source"),
    [
        ({"click_timestamp": EPOCHS_MS, "session_start": EPOCHS_MS}, "click_timestamp"),
        ({"InvoiceDate": TIMES}, "InvoiceDate"),
        ({"played_at": TIMES, "play_time": [30, 40, 50], "signup_date": DAYS}, "played_at"),
        ({"played_at": TIMES, "date": DAYS}, "played_at"),
        ({"shipped_at": TIMES[::-1], "date": DAYS}, "date"),
        ({"t_dat": DAYS}, "t_dat"),
        ({"transaction_date": [20240301] * 3, "membership_expire_date": [20240401] * 3}, "transaction_date"),
        ({"order_date": DAYS, "order_time": ["08:00", "09:00", "10:00"]}, "order_time"),
        ({"order_date": DAYS, "time": ["08:00", "09:00", "10:00"]}, "time"),
        ({"fecha": pl.Series(DAYS).str.to_date(), "week": [9, 9, 9]}, "fecha"),
    ],
)
def test_time_column_is_inferred(columns, expected_source):
    table = pl.DataFrame({"user": ["a", "a", "b"], **columns})
    events = read(table)
    assert events.column_sources["time"] == expected_source
    assert events.table["time"].dt.month().to_list() == [3, 3, 3]
    assert read(table, **events.plan).table.equals(events.table)


@pytest.mark.parametrize(
    "names",
    [
        ("id_student", "course_id", "activity_type"),
        ("msno", "click_article_id", "user_action"),
        ("PlayerID", "track_id", "verb"),
        ("OwnerUserId", "PostId", "ActionName"),
    ],
)
def test_user_item_and_event_columns_are_inferred(names):
    table = pl.DataFrame({"date": DAYS, "owner": "z", **dict.fromkeys(names, "x")})
    events = read(table)
    assert tuple(events.column_sources[column] for column in ("user", "item", "event")) == names
    assert read_moments(table)["user"].to_list() == ["x"] * 3


@pytest.mark.parametrize(
    ("option", "names"), [("user", ["student_id", "learner_id"]), ("time", ["order_date", "ship_date"])]
)
def test_equally_fitting_columns_are_rejected_unless_one_is_named(option, names):
    table = pl.DataFrame({"user": "a", "time": DAYS, **dict.fromkeys(names, DAYS)}).drop(option)
    with pytest.raises(ClickheatError, match=f"'{names[0]}', '{names[1]}'.*--{option}"):
        read(table)
    plan = read(table, **{option: names[1]}).plan
    assert read(table, **plan).column_sources[option] == names[1]
    assert len(read_moments(table, plan)) == 3


def test_user_table_accepts_the_columns_of_the_events():
    table = pl.DataFrame({"who": "a", "seen": TIMES, "level": 1})
    plan = read(table, user="who", time="seen").plan
    assert read_side_table(table, "user", plan, is_snapshot=True).columns == ["user", "time", "level"]


@pytest.mark.parametrize("file_name", ["log.csv", "log.parquet", "log.jsonl"])
def test_further_columns_keep_their_names_and_types(tmp_path, file_name):
    columns = {
        "amount": [-2.5, 1.0, 3.0],
        "Net Sum [EUR]": [-1.0, 0.0, 2.0],
        "sku": list("xyz"),
        "Paid": [True, None, False],
    }
    log = make_log(**columns)
    {".csv": log.write_csv, ".parquet": log.write_parquet, ".jsonl": log.write_ndjson}[(tmp_path / file_name).suffix](
        tmp_path / file_name
    )
    events = read(tmp_path / file_name, attributes=",".join(columns))
    assert events.table.select(*columns).equals(log.select(*columns))
    assert events.table.select("item", "value").rows() == log.select("sku", "amount").rows()
    assert read(events.table, **events.plan).table.select(events.table.columns).equals(events.table)
    with pytest.raises(ClickheatError, match=r"'amuont'.*Nearest names: 'amount'"):
        read(tmp_path / file_name, attributes="amuont")
