"""Deduplicate the rows of files whose periods overlap.

Identical rows can be distinct events, and a random split can put them in different files. A row is therefore a
duplicate only where its file is redundant: during one day, or during the period of another file, nearly all of the
file's rows also occur in other files. Files are first compared within each directory, and then directories are
compared with each other. If two overlapping exports are each split at random, they must be in separate directories.

The comparison uses one fingerprint per row, with the columns of `ORIGIN_COLUMNS`, `second`, `row_hash` and
`non_null_count`. Fingerprints may be partitioned, provided that equal values of `row_hash` are in the same partition.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial, reduce
from typing import NamedTuple

import numpy as np
import polars as pl

from clickheat.core.durations import DAY, SECOND
from clickheat.data.ingest.batches import RowBatch
from clickheat.data.ingest.drop_reasons import drop_rows
from clickheat.data.ingest.formats.vendors import DEFAULT_EVENT_NAME
from clickheat.data.ingest.parsing.series import indices_to_mask
from clickheat.data.ingest.sources import DIRECTORY_CODE_COLUMN, FILE_CODE_COLUMN

OVERLAP_REASON = "also in an overlapping file"
ORIGIN_COLUMNS = (FILE_CODE_COLUMN, DIRECTORY_CODE_COLUMN)
# A file is redundant in a time window if at least this fraction and count of its distinct rows occur in other files.
MIN_SHARED_FRACTION = 0.95
MIN_SHARED_COUNT = 2
SAMPLING_PERIOD_SECONDS = 61  # a prime, so that times rounded to minutes or hours are not oversampled
SECONDS_PER_DAY = DAY // SECOND
DATE_RESOLUTION_SECONDS = 900  # midnight in every time zone is a multiple of this

# Times are compared in whole seconds, because file formats truncate fractions differently.
EPOCH_SECOND = (pl.col("time").to_physical() // SECOND).alias("second")

type PartitionFunction = Callable[[pl.DataFrame], pl.DataFrame]
type FingerprintMapper = Callable[[PartitionFunction], Iterable[pl.DataFrame]]  # calls the function on each partition


class ComparisonLevel(NamedTuple):
    """One round of comparison, in which the units are either files or directories."""

    unit_column: str
    match_columns: tuple[str, ...]  # fingerprints of different units match if they are equal in these columns
    last_seconds: pl.DataFrame  # each unit and its `last` second
    boundaries: pl.Series  # the seconds at which a unit starts or ends; with the midnights, they delimit the intervals
    redundant_intervals: pl.DataFrame | None = None  # each unit and `interval_start` for which the unit is redundant


def find_file_periods(table: pl.DataFrame) -> pl.DataFrame:
    """Return the `first` and `last` second of each file in `table`, or an empty frame if the export has one file."""
    if FILE_CODE_COLUMN not in table:
        return pl.DataFrame()
    periods = []
    offset = 0
    for row_count, file_code in table[FILE_CODE_COLUMN].rle().struct.unnest().rows():  # a file's rows are contiguous
        times_us = table["time"].slice(offset, row_count).to_physical()
        periods.append((file_code, table[DIRECTORY_CODE_COLUMN][offset], times_us.min(), times_us.max()))
        offset += row_count
    schema = {FILE_CODE_COLUMN: pl.UInt32, DIRECTORY_CODE_COLUMN: pl.UInt32, "first": pl.Int64, "last": pl.Int64}
    return pl.DataFrame(periods, schema, orient="row").with_columns(pl.col("first", "last") // SECOND).drop_nulls()


def merge_periods(periods: pl.DataFrame, key_columns: Sequence[str]) -> pl.DataFrame:
    """Return the enclosing period of each group of `periods` that is equal in `key_columns`."""
    return periods.group_by(key_columns).agg(pl.min("first"), pl.max("last"))


def has_overlap(periods: pl.DataFrame) -> bool:
    """Return whether any two of `periods` intersect."""
    if len(periods) < 2:
        return False
    starts_before_previous_end = pl.col("first") <= pl.col("last").cum_max().shift()
    return periods.sort("first").select(starts_before_previous_end.any()).item()


def is_sampled(second: pl.Expr, file_periods: pl.DataFrame) -> pl.Expr:
    """Return whether `second` is in the sample that is searched for duplicates before all rows are.

    Every overlap starts and ends at an endpoint of `file_periods`, so the endpoints are always included.
    """
    endpoints = pl.concat([file_periods["first"], file_periods["last"]])
    return (second % SAMPLING_PERIOD_SECONDS == 0) | second.is_in(endpoints.implode())


def compute_fingerprints(table: pl.DataFrame) -> pl.DataFrame:
    """Return the fingerprint of each row of `table`. `row_hash` covers the second, user, event, item and count,
    and the value of a row without an event name.

    `row_hash` is null for a row without a time, and for a row with a vendor key, which is deduplicated by that key.
    """

    def coalesce_text(*names: str) -> pl.Expr:
        columns = [pl.col(name).cast(pl.String) for name in names if name in table]
        return pl.coalesce(*columns, pl.lit(""))

    if "client" in table:  # an access log, whose user ids are not derived yet
        user_values = [coalesce_text("client"), coalesce_text("agent")]
    else:
        user_values = [coalesce_text("user", "account", "stand_in")]
    hashed_values = [EPOCH_SECOND, *user_values, coalesce_text("event"), coalesce_text("item")]
    if table.schema.get("count") == pl.Int32:  # an attribute of that name has another type
        hashed_values.append(pl.col("count"))
    value = pl.col("value") if "value" in table else pl.lit(None, pl.Float64)
    unnamed_value = pl.when(coalesce_text("event") == DEFAULT_EVENT_NAME).then(value)
    hashed_values.append(unnamed_value.cast(pl.Float32).fill_null(0))  # file formats differ in precision
    row_hash = reduce(lambda combined, value: combined.hash() ^ value.hash(), hashed_values)

    is_comparable = pl.col("time").is_not_null()
    if "key" in table:
        is_comparable &= pl.col("key").is_null()
    return table.select(
        *ORIGIN_COLUMNS,
        EPOCH_SECOND,
        row_hash=pl.when(is_comparable).then(row_hash),
        non_null_count=pl.sum_horizontal(pl.all().is_not_null()).cast(pl.UInt16),
    )


def make_single_partition_mapper(fingerprints: pl.DataFrame) -> FingerprintMapper:
    """Return a mapper whose only partition is `fingerprints`."""
    return lambda function: [function(fingerprints)]


def find_duplicates(map_fingerprints: FingerprintMapper, file_periods: pl.DataFrame) -> pl.DataFrame:
    """Return the fingerprints of the rows to drop, among those that `map_fingerprints` maps over."""
    match_columns_by_unit = {
        FILE_CODE_COLUMN: (DIRECTORY_CODE_COLUMN, "row_hash"),
        DIRECTORY_CODE_COLUMN: ("row_hash",),
    }
    levels: list[ComparisonLevel] = []
    for unit_column, match_columns in match_columns_by_unit.items():
        unit_periods = merge_periods(file_periods, [unit_column])
        if not has_overlap(unit_periods):
            continue
        boundaries = pl.concat([unit_periods["first"], unit_periods["last"] + 1]).unique().sort()
        level = ComparisonLevel(unit_column, match_columns, unit_periods.select(unit_column, "last"), boundaries)
        interval_counts = pl.concat(map_fingerprints(partial(_count_shared_rows, tuple(levels), level)))
        redundant_intervals = _find_redundant_intervals(interval_counts, unit_periods, unit_column)
        levels.append(level._replace(redundant_intervals=redundant_intervals))
    return pl.concat(map_fingerprints(partial(_select_duplicates, levels)))


def drop_duplicates(batch: RowBatch, duplicates: pl.DataFrame | None) -> None:
    """Drop the rows of `batch` that have a fingerprint in `duplicates`, and drop `ORIGIN_COLUMNS`."""
    table = batch.table
    batch.table = table.drop(ORIGIN_COLUMNS, strict=False)
    if duplicates is not None:
        key_columns = [FILE_CODE_COLUMN, "row_hash"]
        fingerprints = compute_fingerprints(table).select(key_columns).with_row_index()
        row_indices = fingerprints.join(duplicates, on=key_columns, how="semi")["index"]
        drop_mask = indices_to_mask(len(table), row_indices)
        batch.table = drop_rows(batch.table, drop_mask, OVERLAP_REASON, batch.dropped_row_counts)


def _count_occurrences(fingerprints: pl.DataFrame, level: ComparisonLevel) -> pl.DataFrame:
    """Return the distinct rows of each unit, with their `occurrence_count` and `interval_start`."""
    second = pl.col("second")
    distinct_rows = fingerprints.group_by(level.unit_column, *level.match_columns).agg(
        second.first(), pl.max("non_null_count"), occurrence_count=pl.len()
    )
    boundaries = pl.lit(level.boundaries)
    previous_boundary = boundaries.gather(boundaries.search_sorted(second, "right") - 1)
    previous_midnight = second - second % SECONDS_PER_DAY
    return distinct_rows.with_columns(interval_start=pl.max_horizontal(previous_boundary, previous_midnight))


def _count_shared_rows(
    previous_levels: Sequence[ComparisonLevel], level: ComparisonLevel, fingerprints: pl.DataFrame
) -> pl.DataFrame:
    """Return the `distinct_count` and the `shared_count` of rows for each unit and interval.

    A row is shared if it occurs equally often in multiple units, except that one unit may be truncated and have fewer
    occurrences. This excludes frequent rows that a random split distributes unevenly over many files. Identical
    rows are usual if times are dates, so such a row can be truncated only on the last date of its unit.
    """
    distinct_rows = _count_occurrences(_remove_duplicates(previous_levels, fingerprints), level)
    max_occurrence_count = pl.max("occurrence_count").over(level.match_columns)
    distinct_rows = distinct_rows.with_columns(is_truncated=pl.col("occurrence_count") < max_occurrence_count)

    truncated_unit_count = pl.sum("is_truncated").over(level.match_columns)
    complete_unit_count = pl.len().over(level.match_columns) - truncated_unit_count
    can_be_truncated = (pl.col("second") % DATE_RESOLUTION_SECONDS != 0) | (pl.col("second") == pl.col("last"))
    has_copy = pl.when("is_truncated").then(can_be_truncated).otherwise(complete_unit_count > 1)
    return (
        distinct_rows.join(level.last_seconds, level.unit_column)
        .with_columns(is_shared=(truncated_unit_count <= 1) & has_copy)
        .group_by(level.unit_column, "interval_start")
        .agg(shared_count=pl.sum("is_shared"), distinct_count=pl.len())
    )


def _find_redundant_intervals(
    interval_counts: pl.DataFrame, unit_periods: pl.DataFrame, unit_column: str
) -> pl.DataFrame:
    """Return each unit and `interval_start` for which the unit is redundant, given counts from all partitions."""
    totals = (
        interval_counts.group_by(unit_column, "interval_start")
        .agg(pl.sum("shared_count", "distinct_count").cast(pl.Int64))
        .sort(unit_column, "interval_start")
    )
    candidates = totals.filter(pl.sum("shared_count").over(unit_column) > 0)
    redundant_intervals = [totals.clear()]
    for unit_counts in candidates.partition_by(unit_column):
        redundant_intervals.append(unit_counts.filter(_compute_redundancy_mask(unit_counts, unit_periods)))
    return pl.concat(redundant_intervals).select(unit_column, "interval_start", is_redundant=True)


def _compute_redundancy_mask(unit_counts: pl.DataFrame, unit_periods: pl.DataFrame) -> np.ndarray:
    """Return whether each interval of one unit lies in a window in which nearly all rows of the unit are shared.

    The windows are the UTC days and the `unit_periods`. `unit_counts` must be sorted by `interval_start`.
    """
    interval_starts = unit_counts["interval_start"].to_numpy()
    midnights = np.unique(interval_starts - interval_starts % SECONDS_PER_DAY)
    first_seconds = np.concatenate([midnights, unit_periods["first"]])
    last_seconds = np.concatenate([midnights + SECONDS_PER_DAY - 1, unit_periods["last"]])
    begin_indices = np.searchsorted(interval_starts, first_seconds)
    end_indices = np.searchsorted(interval_starts, last_seconds, "right")

    counts = unit_counts.select("shared_count", "distinct_count").to_numpy()
    prefix_sums = np.cumsum(np.vstack([[0, 0], counts]), axis=0)
    shared_counts, distinct_counts = (prefix_sums[end_indices] - prefix_sums[begin_indices]).T
    window_mask = (shared_counts >= MIN_SHARED_COUNT) & (shared_counts >= MIN_SHARED_FRACTION * distinct_counts)

    # The cumulative sum is the number of redundant windows that contain each interval.
    begin_counts = np.bincount(begin_indices[window_mask], minlength=len(unit_counts) + 1)
    end_counts = np.bincount(end_indices[window_mask], minlength=len(unit_counts) + 1)
    return np.cumsum(begin_counts - end_counts)[:-1] > 0


def _remove_duplicates(levels: Sequence[ComparisonLevel], fingerprints: pl.DataFrame) -> pl.DataFrame:
    """Return the comparable `fingerprints` that are not duplicates at any of `levels`.

    A row is kept in the unit where it occurs most often. Ties go to the unit with the most non-null values.
    """
    fingerprints = fingerprints.drop_nulls("row_hash")
    for level in levels:
        if level.redundant_intervals is None or level.redundant_intervals.is_empty():
            continue
        duplicates = (
            _count_occurrences(fingerprints, level)
            .join(level.redundant_intervals, [level.unit_column, "interval_start"], "left")
            .filter(pl.col("is_redundant").any().over(level.match_columns))
            .sort("occurrence_count", "non_null_count", level.unit_column, descending=[True, True, False])
            .filter(~pl.struct(level.match_columns).is_first_distinct())
        )
        fingerprints = fingerprints.join(duplicates, [level.unit_column, "row_hash"], "anti")
    return fingerprints


def _select_duplicates(levels: Sequence[ComparisonLevel], fingerprints: pl.DataFrame) -> pl.DataFrame:
    deduplicated = _remove_duplicates(levels, fingerprints)
    return fingerprints.drop_nulls("row_hash").join(deduplicated, [FILE_CODE_COLUMN, "row_hash"], "anti")
