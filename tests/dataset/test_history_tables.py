"""Columns of a history table that were rewritten by later rows are found, and valid columns are retained."""

import numpy as np
import polars as pl
import pytest
from polars import col

from clickheat.core.configuration import DatasetConfig
from clickheat.dataset.history_tables import find_rewritten_columns
from clickheat.dataset.loader import load_dataset

NEXT_DAY = col("day").shift(-1).over("user")
IS_FINAL = NEXT_DAY.is_null()
VERSION = pl.int_range(pl.len()).over("user")


@pytest.fixture(scope="module")
def history():
    """A table in which each of 300 users has one to three rows."""
    generator = np.random.default_rng(0)
    user_indices = np.repeat(np.arange(300), generator.choice([1, 1, 1, 2, 3], 300))
    table = pl.DataFrame({"user": user_indices.astype(str), "day": generator.integers(1, 40, len(user_indices))})
    table = table.with_columns(col("day").cum_sum().over("user"))
    return table.with_columns(time=pl.datetime(2024, 1, 1) + pl.duration(days="day"))


REWRITTEN_VALUES = {
    "flag": IS_FINAL.cast(pl.Float64),
    "flag with deleted users": (IS_FINAL & ~col("user").str.ends_with("7")).cast(pl.Float64),
    "status": pl.when(IS_FINAL).then(pl.lit("open")).otherwise(pl.lit("closed")),
    "end or null": NEXT_DAY,
    "end or sentinel": NEXT_DAY.fill_null(99991231),
    "time of the last write": NEXT_DAY.fill_null(col("day")),
    "duration until the export": NEXT_DAY.fill_null(130) - col("day"),
    "descending version": VERSION.reverse().over("user"),
    "version count": pl.len().over("user"),
}
VALID_VALUES = {
    "version": VERSION,
    "final state": pl.when(VERSION > 0).then(pl.lit("customer")).otherwise(pl.lit("prospect")),
    "constant": col("user").cast(pl.Float64) % 4,
    "days since the previous row": col("day").diff().over("user"),
}


@pytest.mark.parametrize("name", REWRITTEN_VALUES | VALID_VALUES)
def test_column_is_classified_by_its_values(history, name):
    table = history.select("user", "time", feature=(REWRITTEN_VALUES | VALID_VALUES)[name])
    assert find_rewritten_columns("user", table.reverse()) == ["feature"] * (name in REWRITTEN_VALUES)


def test_copy_of_a_final_value_is_rewritten(history):
    tier = (col("day") % 3).cast(pl.String)
    table = history.select(
        "user",
        "time",
        tier=tier,
        current_tier=tier.last().over("user"),
        first_tier=tier.first().over("user"),
        tier_alias=tier,
    )
    assert find_rewritten_columns("user", table.reverse()) == ["current_tier"]


def test_column_of_a_small_table_is_classified_by_its_name(history):
    table = history.head(3).select("user", "time", IsCurrent=1, dbt_valid_to=1, current_balance=1, weekend_time=1)
    assert find_rewritten_columns("user", table) == ["IsCurrent", "dbt_valid_to"]


def test_rewritten_column_is_no_attribute(shop_events):
    days = shop_events.select("user", day=col("time").dt.date()).unique().sort("user", "day")
    table = days.with_columns(newest=IS_FINAL, age=col("user").rank("dense") % 50)
    dataset = load_dataset(shop_events, DatasetConfig.from_options({"users": table, "moments": "start"}))
    assert dataset.examples.encoder.attributes.tables["user"].columns == ["user", "time", "age"]
