"""The type of each column of a side table."""

from datetime import UTC, datetime

import polars as pl
import pytest

from clickheat.data.ingest.side_tables import read_side_table


@pytest.mark.parametrize(
    ("name", "value", "expected_value"),
    [
        ("total_paid", 3, 3.0),
        ("MaxBid", 3, 3.0),
        ("is_android", 1, 1.0),
        ("spend_with_code", 2.5, 2.5),
        ("brand_id", 3, "3"),
        ("tariffID", 3, "3"),
        ("categoryid", 3, "3"),
    ],
)
def test_number_is_text_only_in_an_id_column(name, value, expected_value):
    assert read_side_table(pl.DataFrame({"user": "ada", name: value}), "user")[name].item() == expected_value


@pytest.mark.parametrize(
    ("rows", "expected_values"),
    [
        (",kg\nada,61\nbob,70.5", [61, 70.5]),
        ("text,kg\nada,61\nbob,70.5", [None, 61, 70.5]),
        ("".join(f"u{index},{index}\n" for index in range(10)) + "ada,unknown", [*range(10), None]),
        ("ada,38\nbob,XL\ncy,40", ["38", "XL", "40"]),
    ],
)
def test_units_and_rare_text_do_not_make_a_numeric_column_text(rows, expected_values, tmp_path):
    path = tmp_path / "users.csv"
    path.write_text(f"user,measure\n{rows}\n")
    assert read_side_table(path, "user")["measure"].to_list() == expected_values


def test_text_column_of_a_run_remains_text():
    table = read_side_table(pl.DataFrame({"user": "ada", "size": 38}), "user", text_columns=["size"])
    assert table["size"].item() == "38"


@pytest.mark.parametrize(
    ("values", "expected_values"),
    [
        (["R$ 1.200,50", "R$ 7,00"], [1200.5, 7.0]),
        (["12 zł", "3,5 zł"], [12.0, 3.5]),
        (["US$12", "$3"], [12.0, 3.0]),
        (["12 €", "¥300"], [None, None]),
        (["R15", "R16"], ["R15", "R16"]),
        (["6 ft", "one size"], ["6 ft", "one size"]),
    ],
)
def test_currency_signs_are_removed_from_amounts_in_one_currency(values, expected_values):
    table = pl.DataFrame({"item": ["a", "b"], "price": values})
    assert read_side_table(table, "item")["price"].to_list() == expected_values


@pytest.mark.parametrize(
    ("directory", "content", "expected_day"),
    [
        ("dt=2025-03-04", "user,age\nada,30\n", 5),
        ("year=2025/month=3/day=4", "user,age\nada,30\n", 5),
        ("dt=2025-03-04", "user,age,valid_from\nada,30,2025-03-01\n", 2),
    ],
)
def test_hive_partitions_become_attributes_and_snapshot_dates(directory, content, expected_day, tmp_path):
    path = tmp_path / "country=PL" / directory / "part-0.csv"
    path.parent.mkdir(parents=True)
    path.write_text(content)
    row = read_side_table(tmp_path, "user", is_snapshot=True).row(0, named=True)
    assert row == {"user": "ada", "time": datetime(2025, 3, expected_day, tzinfo=UTC), "age": 30, "country": "PL"}
