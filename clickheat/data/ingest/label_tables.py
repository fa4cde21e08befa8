"""Read the table that `--labels` names.

>>> table = pl.DataFrame({"user": [7, 8], "time": "2024-10-26", "label": ["yes", "no"]})
>>> read_labels(table, ReadPlan())["label"].to_list()
[True, False]
"""

import polars as pl

from clickheat.core.errors import ClickheatError
from clickheat.data.ingest.columns import find_first_column
from clickheat.data.ingest.containers.opening import open_table_sources
from clickheat.data.ingest.containers.table_sources import TableSource
from clickheat.data.ingest.events import MAX_VALUE, ReadPlan, Source
from clickheat.data.ingest.parsing.decisions import ParsingDecisions
from clickheat.data.ingest.parsing.numbers import find_decimal_marks, parse_numeric_column
from clickheat.data.ingest.privacy import quote_value
from clickheat.data.ingest.side_tables import (
    find_moment_columns,
    parse_moments,
    parse_required_times,
    read_rows,
    require_column,
)

NUMBER_BY_WORD = {"true": 1.0, "false": 0.0, "yes": 1.0, "no": 0.0, "t": 1.0, "f": 0.0, "y": 1.0, "n": 0.0}
# `validation` and `unused` are what `render` writes.
PERIOD_BY_SPLIT = {
    "train": "train",
    "valid": "validation",
    "val": "validation",
    "validation": "validation",
    "test": "test",
    "unused": "unused",
}


def read_labels(source: Source, plan: ReadPlan) -> pl.DataFrame:
    """Return `user`, `time`, `label` and any `label_time` and `split`, with one row per moment, sorted by both keys.

    `label` is Boolean if every label is 0 or 1, and otherwise Float64.
    """
    tables = [_read_source_labels(table_source, plan) for table_source in open_table_sources(source)]
    if len({tuple(table.columns) for table in tables}) > 1:
        raise ClickheatError("Only some of the --labels files have `split` or `label_time`. Give all the same columns.")
    labels = pl.concat(tables).unique().sort("user", "time")
    if labels.is_empty():
        raise ClickheatError("The --labels table has no rows. Give it a row with user, time and label per moment.")
    _check_conflicts(labels)
    if "label_time" in labels.columns:
        _check_label_times(labels)
    is_binary = labels["label"].is_in([0.0, 1.0]).all()
    return labels.cast({"label": pl.Boolean}) if is_binary else labels


def _read_source_labels(source: TableSource, plan: ReadPlan) -> pl.DataFrame:
    moment_columns = find_moment_columns(source, plan)
    label_column = require_column(source, "label", ["label"])
    label_time_column = find_first_column(source, ["label_time"])
    split_column = find_first_column(source, ["split"])
    raw_table = read_rows(source, [*moment_columns, label_column, *filter(None, [label_time_column, split_column])])

    labels = parse_moments(source, raw_table[list(moment_columns)], plan)
    labels = labels.with_columns(label=parse_label_values(source, raw_table[label_column]))
    if label_time_column:
        labels = labels.with_columns(label_time=parse_required_times(source, raw_table[label_time_column], plan))
    if split_column:
        labels = labels.with_columns(split=parse_splits(source, raw_table[split_column]))
    return labels


def parse_label_values(source: TableSource, values: pl.Series) -> pl.Series:
    """Return the labels in `values` as Float64, with 0 and 1 for classes. Raise an error if one is invalid."""
    if values.dtype == pl.Boolean or values.dtype.is_numeric():
        numbers = values.cast(pl.Float64)
    else:
        text = values.cast(pl.String).str.strip_chars()
        decimal_mark = ParsingDecisions().resolve_decision("decimal_mark", find_decimal_marks(text))
        numbers = text.str.to_lowercase().replace_strict(NUMBER_BY_WORD, default=None, return_dtype=pl.Float64)
        numbers = numbers.fill_null(parse_numeric_column(text, decimal_mark or source.default_decimal_mark))
    invalid_mask = ~(numbers.abs() < MAX_VALUE).fill_null(False)
    _check_values(source, values, invalid_mask, "Write true or false, 0 or 1, or an amount, or remove these rows.")
    return numbers


def parse_splits(source: TableSource, values: pl.Series) -> pl.Series:
    """Return the period that each of `values` names. Raise an error if one is invalid."""
    text = values.cast(pl.String).str.strip_chars().str.to_lowercase()
    periods = text.replace_strict(PERIOD_BY_SPLIT, default=None, return_dtype=pl.String)
    _check_values(source, values, periods.is_null(), "Write train, valid or test.")
    return periods


def _check_values(source: TableSource, values: pl.Series, invalid_mask: pl.Series, remedy: str) -> None:
    if not invalid_mask.any():
        return
    row_index = invalid_mask.arg_true()[0]
    first_value = "is empty" if values[row_index] is None else f"has {quote_value(str(values[row_index]))}"
    raise ClickheatError(
        f"{source.origin}: column {values.name!r} cannot be read in {invalid_mask.sum():,} rows. Data row "
        f"{row_index + 1:,} {first_value}. {remedy}"
    )


def _check_conflicts(labels: pl.DataFrame) -> None:
    conflicts = labels.filter(pl.struct("user", "time").is_duplicated())
    if conflicts.is_empty():
        return
    user_id, time = conflicts.select("user", "time").row(0)
    first_rows = conflicts.filter(user=user_id, time=time)
    column_name = next(column.name for column in first_rows if column.n_unique() > 1)
    raise ClickheatError(
        f"The --labels table has conflicting rows for {conflicts.n_unique(['user', 'time']):,} moments. For example, "
        f"user {quote_value(user_id)} at {time:%Y-%m-%d %H:%M:%S} UTC has more than one {column_name}. Keep one row "
        "per user and time."
    )


def _check_label_times(labels: pl.DataFrame) -> None:
    if early_count := (labels["label_time"] < labels["time"]).sum():
        raise ClickheatError(
            f"In {early_count:,} rows of the --labels table, label_time is before time, so the label was already known "
            "at its moment. Set time to when the prediction is made, and label_time to when the outcome is known."
        )
