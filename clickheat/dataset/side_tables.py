"""Side tables of user and item attributes: indexing, encoding, and the lookup of rows.

In every function, `key` is "user" or "item" and names the table's id column. A *dated* table also has a `time` column,
which says when each row became valid.
"""

from collections.abc import Sequence

import numpy as np
import polars as pl

from clickheat.core.errors import ClickheatError
from clickheat.data.ingest.events import TIME_DTYPE
from clickheat.data.ingest.privacy import pseudonymize_ids
from clickheat.data.timeline.timeline import Timeline
from clickheat.dataset.attribute_columns import AttributeColumn, normalize_text_variants
from clickheat.dataset.imputation import impute_codes

OPTIONAL_TIME_COLUMN = pl.selectors.by_name("time", require_all=False)


def index_table(key: str, table: pl.DataFrame, column_names: Sequence[str]) -> pl.DataFrame:
    """Return the `column_names` of `table`, deduplicated and sorted for `look_up_codes`.

    User ids are pseudonymized. In a dated table, a null value is filled from the previous row of the same id.
    """
    missing_names = [name for name in column_names if name not in table.columns]
    if missing_names:
        raise ClickheatError(f"The --{key}s table lacks the column {missing_names[0]!r}, which the run uses. Add it.")
    ids = pseudonymize_ids(table[key]) if key == "user" else table[key]
    columns = [_normalize_column(table[name]) for name in column_names]
    table = table.select(ids, OPTIONAL_TIME_COLUMN, *columns).unique()
    if "time" in table.columns:
        table = table.sort("time", pl.exclude("time"))
        return table.with_columns(pl.exclude(key, "time").forward_fill().over(key))
    duplicate_count = len(table) - table[key].n_unique()
    if duplicate_count:
        raise ClickheatError(
            f"The --{key}s table has {duplicate_count} rows that repeat an id with different values. Keep one row per "
            f"{key}, or add a `time` column that says when each row became valid."
        )
    return table.sort(key)


def encode_table(key: str, table: pl.DataFrame, columns: Sequence[AttributeColumn]) -> pl.DataFrame:
    """Return the indexed `table` with Float32 codes for `columns` instead of values. A run stores only this form."""
    code_columns = []
    for column in columns:
        codes = column.encode_values(table[column.name]).astype(np.float32)
        code_columns.append(pl.Series(column.name, codes, nan_to_null=True))
    return table.select(key, OPTIONAL_TIME_COLUMN, *code_columns)


def _look_up_rows(key: str, table: pl.DataFrame, ids: pl.Series, times_us: np.ndarray) -> pl.DataFrame:
    """Return the row of the indexed `table` for each of the `ids`, as of the corresponding time in `times_us`.

    User ids must already be pseudonymized. An id without a row gets nulls.
    """
    queries = ids.alias(key).to_frame()
    if "time" not in table.columns:
        return queries.join(table, key, "left", maintain_order="left").drop(key)
    time_order = np.argsort(times_us, kind="stable")
    queries = queries.with_columns(time=pl.Series(times_us).cast(TIME_DTYPE))
    matches = queries[time_order].join_asof(table, on="time", by=key, check_sortedness=False)
    return matches[np.argsort(time_order)].drop(key, "time")


def look_up_codes(
    key: str,
    table: pl.DataFrame,
    donors: pl.DataFrame | None,
    timeline: Timeline,
    id_codes: np.ndarray | pl.Series,
    times_us: np.ndarray,
) -> pl.DataFrame:
    """Return the row of `table` for each of `id_codes`, which index the user ids or the item ids of `timeline`.

    Missing values are imputed if the table has `donors`.
    """
    rows = _look_up_rows(key, table, get_stored_ids(key, timeline).gather(id_codes), times_us)
    if donors is None:
        return rows
    ids = timeline.user_ids if key == "user" else timeline.item_ids
    return impute_codes(rows, ids.gather(id_codes), donors)


def get_stored_ids(key: str, timeline: Timeline) -> pl.Series:
    """Return the user ids or the item ids of `timeline` in the form that an indexed table has."""
    return pseudonymize_ids(timeline.user_ids) if key == "user" else timeline.item_ids


def _normalize_column(values: pl.Series) -> pl.Series:
    return normalize_text_variants(values) if values.dtype == pl.String else values
