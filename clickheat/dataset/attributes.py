"""The attributes of a moment: event columns and side tables of users and items, as of the moment's time."""

from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
import polars as pl

from clickheat.core.errors import ClickheatError
from clickheat.core.kernels import compile_kernel
from clickheat.core.progress import log
from clickheat.data.ingest.columns import format_names
from clickheat.data.ingest.events import Events
from clickheat.data.timeline.factorization import factorize
from clickheat.data.timeline.timeline import MomentWindows, Timeline
from clickheat.dataset.attribute_columns import (
    AttributeColumn,
    find_predictive_levels,
    is_identifier,
    normalize_text_variants,
)
from clickheat.dataset.history_tables import find_rewritten_columns
from clickheat.dataset.imputation import select_donors
from clickheat.dataset.side_tables import encode_table, get_stored_ids, index_table, look_up_codes

MAX_COLUMNS = 64


@dataclass(frozen=True)
class Attributes:
    """The attribute columns of a run, and the encoded side tables that supply them."""

    columns: list[AttributeColumn]
    tables: dict[str, pl.DataFrame]  # the results of `encode_table`, by key ("user" or "item")
    donors: dict[str, pl.DataFrame] = field(default_factory=dict)  # the results of `select_donors`, for undated tables

    @classmethod
    def fit(
        cls,
        events: Events,
        timeline: Timeline,
        tables: dict[str, pl.DataFrame],
        windows: MomentWindows,
        moments: pl.DataFrame,
    ) -> Self:
        """Fit the encoding of each event attribute and each column of `tables` on the training `moments`.

        `windows` locates `moments` in `timeline`.
        """
        user_indices = moments["user_index"].to_numpy()
        labels = moments["label"].to_numpy()
        columns = []
        for name in events.attributes:
            values = _get_latest_event_values(events.table[name], timeline, windows)
            columns.append(AttributeColumn.fit("event", values, user_indices, labels))

        encoded_tables = {}
        donors = {}
        for key, table in tables.items():
            table_columns, encoded_table = _fit_table(key, table, timeline, windows, user_indices, labels)
            if not table_columns:
                continue
            columns += table_columns
            encoded_tables[key] = encoded_table
            if "time" not in table.columns:
                donors[key] = _fit_donors(key, encoded_table, timeline, windows)
        if len(columns) > MAX_COLUMNS:
            raise ClickheatError(
                f"There are {len(columns)} attribute columns, and the limit is {MAX_COLUMNS}. Remove some from "
                "--attributes, --users or --items."
            )
        return cls(columns, encoded_tables, donors)

    def with_tables(self, tables: dict[str, pl.DataFrame]) -> Self:
        """Return a copy in which the encoded form of `tables`, which hold raw values, replaces the stored tables."""
        encoded_tables = dict(self.tables)
        for key, table in tables.items():
            columns = self._select_columns(key)
            if columns:
                indexed_table = index_table(key, table, [column.name for column in columns])
                encoded_tables[key] = encode_table(key, indexed_table, columns)
        return replace(self, tables=encoded_tables)

    def encode_moments(self, events: pl.DataFrame, timeline: Timeline, windows: MomentWindows) -> np.ndarray:
        """Return the attribute codes for `windows` as an array of (moments, columns), with NaN for missing values.

        `events` is the table that `timeline.source_row` indexes.
        """
        codes = np.full((len(windows.cutoff_time), len(self.columns)), np.nan, np.float32)
        joined_tables = {
            key: _join_table(key, table, self.donors.get(key), timeline, windows) for key, table in self.tables.items()
        }
        for column_index, column in enumerate(self.columns):
            if column.source != "event":
                codes[:, column_index] = joined_tables[column.source][column.name].to_numpy()
            elif column.name in events.columns:
                event_codes = _encode_event_column(column, events[column.name], timeline.source_row)
                codes[:, column_index] = _get_latest_numbers(event_codes, timeline, windows)
        return codes

    @property
    def text_columns(self) -> dict[str, list[str]]:
        """The names of the text columns of each side table."""
        return {
            key: [column.name for column in self._select_columns(key) if column.levels is not None]
            for key in self.tables
        }

    @property
    def input_names(self) -> list[str]:
        """The name of each model input that `expand_codes` returns."""
        return [name for column in self.columns for name in column.input_names]

    def expand_codes(self, codes: np.ndarray) -> list[np.ndarray]:
        """Return one block of model inputs for each column of `codes`, the result of `encode_moments`."""
        return [column.expand_codes(codes[:, column_index]) for column_index, column in enumerate(self.columns)]

    def _select_columns(self, source: str) -> list[AttributeColumn]:
        return [column for column in self.columns if column.source == source]


def _fit_table(
    key: str,
    table: pl.DataFrame,
    timeline: Timeline,
    windows: MomentWindows,
    user_indices: np.ndarray,
    labels: np.ndarray,
) -> tuple[list[AttributeColumn], pl.DataFrame]:
    """Return the columns of the side `table` that a model can use, and the encoded table."""
    rewritten_names = find_rewritten_columns(key, table)
    if rewritten_names:
        log.warning(
            f"Ignoring these --{key}s columns, which reveal whether or when a later row replaces a row: "
            f"{format_names(rewritten_names)}"
        )
    is_dated = "time" in table.columns
    column_names = [name for name in table.columns if name not in (key, "time", *rewritten_names)]
    candidate_names = [name for name in column_names if not is_identifier(table[name])]
    indexed_table = index_table(key, table, candidate_names)
    columns = []
    for values in _join_table(key, indexed_table, None, timeline, windows):
        column = AttributeColumn.fit(key, values, user_indices, labels)
        is_numeric = column.levels is None
        if is_numeric or column.levels or (is_dated and _is_missingness_predictive(values, user_indices, labels)):
            columns.append(column)

    used_names = {column.name for column in columns}
    ignored_names = [name for name in column_names if name not in used_names]
    if ignored_names:
        log.info(
            f"Ignoring these --{key}s columns, which hold identifiers, dates or non-predictive text: "
            f"{format_names(ignored_names)}"
        )
    return columns, encode_table(key, indexed_table, columns)


def _is_missingness_predictive(values: pl.Series, user_indices: np.ndarray, labels: np.ndarray) -> bool:
    missingness = values.is_null().cast(pl.String)
    return len(find_predictive_levels(missingness, user_indices, labels)) > 0


def _fit_donors(key: str, table: pl.DataFrame, timeline: Timeline, windows: MomentWindows) -> pl.DataFrame:
    """Return the donors of the encoded, undated `table`, and log how many values of the training ids they supply."""
    id_codes = get_id_codes(key, timeline, windows).unique().drop_nulls()
    training_ids = get_stored_ids(key, timeline).gather(id_codes)
    codes = training_ids.alias(key).to_frame().join(table, key, "left").drop(key)
    missing_counts = [f"{column.name!r} for {column.null_count():,}" for column in codes if column.has_nulls()]
    if missing_counts:
        log.info(
            f"Of {len(codes):,} training {key}s, the undated --{key}s table lacks {', '.join(missing_counts)}. These "
            "values are drawn from its other rows, because absence can reveal a purchase. If an empty cell means 0 or "
            "none, write that value."
        )
    return select_donors(key, table, training_ids)


def _join_table(
    key: str, table: pl.DataFrame, donors: pl.DataFrame | None, timeline: Timeline, windows: MomentWindows
) -> pl.DataFrame:
    """Return the row of `table` for each of the `windows`."""
    return look_up_codes(key, table, donors, timeline, get_id_codes(key, timeline, windows), windows.cutoff_time)


def get_id_codes(key: str, timeline: Timeline, windows: MomentWindows) -> pl.Series:
    """Return the index of each moment's user, or the code of the item in that user's latest event with one."""
    if key == "user":
        return pl.Series(windows.user_index)
    return _get_latest_codes(timeline.item_code, timeline, windows)


def _encode_event_column(column: AttributeColumn, values: pl.Series, source_rows: np.ndarray) -> np.ndarray:
    """Return the codes of `values` at `source_rows`. Select the rows first if that leaves fewer values to encode."""
    if len(source_rows) < len(values):
        return column.encode_values(values.gather(source_rows))
    return column.encode_values(values)[source_rows]


def _get_latest_event_values(values: pl.Series, timeline: Timeline, windows: MomentWindows) -> pl.Series:
    """Return each moment's latest non-null entry in `values`, a column of the event table."""
    if values.dtype.is_numeric():
        numbers = values.to_numpy()[timeline.source_row]
        return pl.Series(values.name, _get_latest_numbers(numbers, timeline, windows))
    text = normalize_text_variants(values.cast(pl.String)).gather(timeline.source_row)
    distinct_values, value_codes = factorize(text)
    return distinct_values.gather(_get_latest_codes(value_codes, timeline, windows)).alias(values.name)


def _get_latest_codes(value_codes: np.ndarray, timeline: Timeline, windows: MomentWindows) -> pl.Series:
    """Return each moment's latest entry in `value_codes` other than -1, or null if it has none."""
    nullable_codes = np.where(value_codes < 0, np.nan, value_codes)
    latest_codes = _get_latest_numbers(nullable_codes, timeline, windows)
    return pl.Series(latest_codes, nan_to_null=True).cast(pl.UInt32)


def _get_latest_numbers(values: np.ndarray, timeline: Timeline, windows: MomentWindows) -> np.ndarray:
    """Return each moment's latest non-NaN entry in `values`, which has one entry per event of `timeline`.

    Among simultaneous events the greatest value is used, so that the order of the input rows has no effect.
    """
    return _forward_fill(values.astype(np.float64), timeline.user_offsets, timeline.time, windows.begin, windows.end)


@compile_kernel()
def _forward_fill(
    values: np.ndarray, user_offsets: np.ndarray, times: np.ndarray, window_begins: np.ndarray, window_ends: np.ndarray
) -> np.ndarray:
    source_indices = np.empty(len(values), np.int64)  # for each event, the event that supplies its value, or -1
    for user_index in range(len(user_offsets) - 1):
        source_index = -1
        for event_index in range(user_offsets[user_index], user_offsets[user_index + 1]):
            value = values[event_index]
            if not np.isnan(value) and (
                source_index < 0 or times[event_index] > times[source_index] or value > values[source_index]
            ):
                source_index = event_index
            source_indices[event_index] = source_index

    latest_values = np.full(len(window_ends), np.nan)
    for moment_index in range(len(window_ends)):
        begin = window_begins[moment_index]
        end = window_ends[moment_index]
        if end > begin and source_indices[end - 1] >= begin:
            latest_values[moment_index] = values[source_indices[end - 1]]
    return latest_values
