"""Drop rows and count them by reason. The reasons are keys in the output of `inspect --json`."""

from collections import Counter

import polars as pl

NO_USER = "no user id"
NO_TIME = "no readable time"
NO_EVENT = "no event name"
UNREADABLE_LINE = "unreadable line"
TOO_MANY_FIELDS = "more fields than the header"
LINE_TOO_LONG = "line over 1 MB"
JSON_TOO_DEEP = "JSON nested past 64 levels"
OUTLIER_TIME = "time over 10 years from the rest"
BLANK_ROW = "blank row"
ZERO_COUNT = "count of 0"

# Reasons that indicate data loss, unlike the intentional removal of duplicates and robots.
INVALID_ROW_REASONS = (
    NO_USER,
    NO_TIME,
    NO_EVENT,
    UNREADABLE_LINE,
    TOO_MANY_FIELDS,
    LINE_TOO_LONG,
    JSON_TOO_DEEP,
    OUTLIER_TIME,
)


def drop_rows(table: pl.DataFrame, drop_mask: pl.Series, reason: str, dropped_row_counts: Counter[str]) -> pl.DataFrame:
    """Return `table` without the rows in `drop_mask`, and add their count to `dropped_row_counts[reason]`."""
    row_count = int(drop_mask.sum())
    dropped_row_counts[reason] += row_count
    return table.filter(~drop_mask.fill_null(False)) if row_count else table


def drop_blank_rows(table: pl.DataFrame, dropped_row_counts: Counter[str]) -> pl.DataFrame:
    """Return `table` without the rows whose values are all null or empty. One value may consist of whitespace."""
    has_nulls = any(column.has_nulls() for column in table)
    can_be_blank = all(column.has_nulls() or column.dtype == pl.String for column in table)
    if not (has_nulls and can_be_blank):
        return table

    is_empty_by_column = [
        pl.nth(index).fill_null("") == "" if dtype == pl.String else pl.nth(index).is_null()
        for index, dtype in enumerate(table.dtypes)
    ]
    # Only the rows with at most one non-empty value are stripped of whitespace and tested again.
    candidate_mask = table.select(pl.sum_horizontal(is_empty_by_column) >= table.width - 1).to_series()
    blank_mask = candidate_mask
    if candidate_mask.any():
        candidates = table.filter(candidate_mask).with_columns(pl.col(pl.String).str.strip_chars())
        is_blank = candidates.select(pl.all_horizontal(is_empty_by_column)).to_series()
        blank_mask = candidate_mask.scatter(candidate_mask.arg_true(), is_blank)
    return drop_rows(table, blank_mask, BLANK_ROW, dropped_row_counts)
