"""Look up the product category of each event, in the `--items` table or in the events' `category` column."""

import polars as pl

from clickheat.core.errors import ClickheatError
from clickheat.data.ingest.columns import format_names
from clickheat.data.ingest.formats.vendors import GENERIC_TABLE


def look_up_categories(event_table: pl.DataFrame, items: pl.DataFrame | None) -> pl.Series:
    """Return the category of each row of `event_table`. A category in `items` takes precedence over the event's."""
    has_category_column = "category" in event_table.columns
    if items is not None:
        categories = _join_item_categories(event_table, items)
        return categories.fill_null(event_table["category"]) if has_category_column else categories
    if not has_category_column:
        raise ClickheatError(
            "--group requires categories, but the events have no category column. Pass a table of items and their "
            "categories with --items, or define the categories of an access log with --site."
        )
    return event_table["category"]


def _join_item_categories(event_table: pl.DataFrame, items: pl.DataFrame) -> pl.Series:
    """Return the category in `items` of each event's item, as of the event's time if `items` has a `time` column."""
    column_name = _find_category_column(items)
    if "item" not in event_table.columns:
        raise ClickheatError("--items cannot be joined, because the events have no item column. Select it with --item.")
    category = pl.col(column_name).cast(pl.String)
    if items[column_name].dtype.is_float():
        category = category.str.strip_suffix(".0")
    items = items.with_columns(item_category=category).drop_nulls("item_category")

    event_keys = event_table.select("item", "time").with_row_index()
    if "time" in items.columns:
        history = items.sort("time", "item_category")
        joined_events = event_keys.sort("time").join_asof(history, on="time", by="item", check_sortedness=False)
    else:
        category_by_item = items.group_by("item").agg(pl.col("item_category").min())
        joined_events = event_keys.join(category_by_item, on="item", how="left")
    return joined_events.sort("index")["item_category"]


def _find_category_column(items: pl.DataFrame) -> str:
    aliases = {alias.replace("_", "") for alias in GENERIC_TABLE.fields["category"]}
    for column_name in items.columns:
        if column_name.lower().replace("_", "").replace(" ", "") in aliases:
            return column_name
    raise ClickheatError(
        f"The --items table has no category column; its columns are {format_names(items.columns)}. "
        "Add a column named 'category'."
    )
