"""Find the columns of a dated side table that were rewritten when a later row of the same id was added.

Such a column, like `is_current` or `valid_to`, tells a model that a change is coming. A row is *superseded* if its id
has a later row, and is otherwise *final*.
"""

import re
from itertools import product

import polars as pl

from clickheat.data.ingest.side_tables import to_snake_case

REWRITTEN_NAME_PATTERN = re.compile(
    r"(^|_)((valid|effective|active)_?(to|until|till|through|thru|end)|end_?(date|time|at|ts))(_|$)"
    r"|(^|_)((current|latest)_(flag|row)|(updated|modified|superseded|replaced)_(at|on|by))$"
    r"|^((row|record)_)?(is_?)?(current|latest|superseded)$"
)
MIN_SUPERSEDED_ROW_COUNT = 10  # with fewer, the patterns below can arise by chance
MAX_EXCEPTION_FRACTION = 0.01  # of the superseded rows, which a faulty job may have left unchanged
MIN_RANK_CORRELATION = 0.99
MAX_SAMPLED_ID_COUNT = 20_000


def find_rewritten_columns(key: str, table: pl.DataFrame) -> list[str]:
    """Return the columns of the raw `table` whose name or values show that they describe an id's later rows."""
    if "time" not in table.columns:
        return []
    names = [name for name in table.columns if name not in (key, "time")]
    distinct_ids = table[key].unique().sort()
    sampled_ids = distinct_ids.gather_every(len(distinct_ids) // MAX_SAMPLED_ID_COUNT + 1)
    table = table.filter(pl.col(key).is_in(sampled_ids.implode()))

    rows = table.select(id=key, time=pl.col("time").to_physical())
    versions = rows.unique().sort("time")
    versions = versions.with_columns(next_time=pl.col("time").shift(-1).over("id"), version_count=pl.len().over("id"))
    rows = rows.join(versions, ["id", "time"], maintain_order="left")
    copied_names = _find_copies_of_final_values(key, table, names)
    return [name for name in names if name in copied_names or _is_rewritten(name, rows.with_columns(value=table[name]))]


def _find_copies_of_final_values(key: str, table: pl.DataFrame, names: list[str]) -> set[str]:
    """Return the `names` that repeat the final value of a changing column in every row, as `current_tier` may."""
    table = table.sort("time", *names)
    final_values = table.select(pl.col(name).last().over(key) for name in names)
    change_counts = {name: int(table[name].ne_missing(final_values[name]).sum()) for name in names}
    source_names = [name for name in names if change_counts[name] >= MIN_SUPERSEDED_ROW_COUNT]
    return {
        name
        for name, source_name in product(names, source_names)
        if table[name].dtype == table[source_name].dtype
        and table[name].ne_missing(final_values[source_name]).sum()
        <= MAX_EXCEPTION_FRACTION * change_counts[source_name]
    }


def _is_rewritten(name: str, rows: pl.DataFrame) -> bool:
    if REWRITTEN_NAME_PATTERN.search(to_snake_case(name)):
        return True
    superseded_rows = rows.filter(pl.col("next_time").is_not_null())
    if len(superseded_rows) < MIN_SUPERSEDED_ROW_COUNT:
        return False
    if _marks_final_rows(rows.filter(pl.col("next_time").is_null()), superseded_rows):
        return True
    return rows["value"].dtype.is_numeric() and (_counts_versions(rows) or _follows_next_time(superseded_rows))


def _marks_final_rows(final_rows: pl.DataFrame, superseded_rows: pl.DataFrame) -> bool:
    """Return whether one value, which may be null, is in most final rows and in almost no superseded row.

    It must hold for the ids with the fewest rows too. That excludes a valid final state, such as "customer".
    """
    version_count = pl.col("version_count")
    changed_rows = final_rows.filter(version_count > 1)
    least_changed_rows = final_rows.filter(version_count == version_count.min())
    is_marker = pl.col("value").eq_missing(changed_rows["value"].mode().sort()[0])
    if len(superseded_rows.filter(is_marker)) > MAX_EXCEPTION_FRACTION * len(superseded_rows):
        return False
    return all(
        2 * rows.filter(is_marker)["id"].n_unique() > rows["id"].n_unique()
        for rows in (changed_rows, least_changed_rows)
    )


def _counts_versions(rows: pl.DataFrame) -> bool:
    """Return whether the values are the total number of rows of their id."""
    return rows["version_count"].n_unique() > 1 and rows["value"].eq_missing(rows["version_count"]).all()


def _follows_next_time(superseded_rows: pl.DataFrame) -> bool:
    """Return whether the values encode the time of the next row, or the duration until then, in any unit."""
    rows = superseded_rows.drop_nulls("value").with_columns(duration=pl.col("next_time") - pl.col("time"))
    if len(rows) < MIN_SUPERSEDED_ROW_COUNT:
        return False
    correlations = rows.select(pl.corr(name, "value", method="spearman") for name in ("next_time", "duration")).row(0)
    return any(abs(correlation or 0) >= MIN_RANK_CORRELATION for correlation in correlations)
