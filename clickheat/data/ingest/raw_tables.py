"""The unparsed values of a source. Small files are combined, because Polars has a fixed cost for each operation."""

from codecs import BOM_UTF8
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import batched, groupby
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from clickheat.core.errors import ClickheatError
from clickheat.data.ingest.containers.opening import track_files
from clickheat.data.ingest.containers.table_sources import DelimitedSource, JsonSource, TableSource
from clickheat.data.ingest.drop_reasons import drop_blank_rows
from clickheat.data.ingest.formats.vendors import FieldPaths, Vendor
from clickheat.data.ingest.sources import translate_read_errors

MAX_SMALL_TABLE_ROWS = 100_000
MAX_SMALL_TEXT_ROWS = 2000
MIN_CONCATENATED_TABLE_COUNT = 10
MAX_CONCATENATED_TEXT_COUNT = 200

type FieldReader = Callable[[TableSource, Vendor], pl.DataFrame]


@dataclass(kw_only=True)
class ConcatenatedSource(TableSource):
    """The origin of a table that consists of the rows of several files."""

    file_row_counts: list[tuple[str, int]]  # the origin and the row count of each file

    @classmethod
    def from_sources(cls, sources: Sequence[TableSource], row_counts: list[int]) -> TableSource:
        """Return the origin of a table that has `row_counts` rows of each of `sources`."""
        return cls(
            origin=sources[0].origin,
            separator=sources[0].separator,
            origin_codes={
                column: np.repeat([source.origin_codes[column] for source in sources], row_counts)
                for column in sources[0].origin_codes
            },
            file_row_counts=[(source.origin, count) for source, count in zip(sources, row_counts, strict=True)],
        )


class RawTable(NamedTuple):
    """The unparsed values of one source, with one column per field path of its vendor."""

    source: TableSource
    vendor: Vendor
    table: pl.DataFrame

    def get_fields(self, column: str) -> list[pl.Series]:
        """Return the non-empty fields that the output `column` is read from, in order of precedence."""
        return get_non_empty_fields(self.table, self.vendor.fields.get(column, ()))

    def iter_file_slices(self) -> Iterator[tuple[str, slice]]:
        """Yield the origin and the rows of each file in `table`."""
        if not isinstance(self.source, ConcatenatedSource):
            yield self.source.origin, slice(None)
            return
        offset = 0
        for origin, row_count in self.source.file_row_counts:
            yield origin, slice(offset, offset + row_count)
            offset += row_count


def get_non_empty_fields(table: pl.DataFrame, paths: FieldPaths) -> list[pl.Series]:
    """Return the columns `paths` of `table` that exist and have a value."""
    return [table[path] for path in paths if path in table.columns and table[path].count()]


def iter_raw_tables(
    sources: list[TableSource], vendors: list[Vendor], read_fields: FieldReader, combine_files: bool
) -> Iterator[RawTable]:
    """Yield the fields of `sources` without blank rows. If `combine_files` is true, read small text files together."""
    pairs = zip(track_files(sources, "Reading"), vendors, strict=True)
    for (vendor, text_format), group in groupby(pairs, lambda pair: (pair[1], _get_small_text_format(pair[0]))):
        can_combine = combine_files and text_format is not None and not vendor.event_list_field
        max_source_count = MAX_CONCATENATED_TEXT_COUNT if can_combine else 1
        for group_sources in batched((source for source, _ in group), max_source_count, strict=False):
            has_many_sources = len(group_sources) >= MIN_CONCATENATED_TABLE_COUNT
            if has_many_sources and (raw_table := _read_concatenated_text(group_sources, vendor, read_fields)):
                yield raw_table
                continue
            for source in group_sources:
                yield RawTable(source, vendor, drop_blank_rows(read_fields(source, vendor), source.dropped_row_counts))


def _get_small_text_format(source: TableSource) -> tuple[object, ...] | None:
    """Return a key that is equal for small files whose lines can be concatenated, or None for any other `source`."""
    text_format: object
    if isinstance(source, DelimitedSource) and source.dialect.line_terminator == "\n":
        text_format = source.dialect
    elif isinstance(source, JsonSource) and not source.is_array:
        text_format = source.envelope_key
    else:
        return None
    return (text_format, source.partition_values) if source.estimated_row_count <= MAX_SMALL_TEXT_ROWS else None


def _read_concatenated_text(sources: Sequence[Any], vendor: Vendor, read_fields: FieldReader) -> RawTable | None:
    """Read the lines of the text `sources` as one file. Return None unless each line results in one row."""
    contents = []
    for source in sources:
        with translate_read_errors(source.origin):
            content = b"".join(source.file.iter_bytes()).removeprefix(BOM_UTF8)
        is_json = isinstance(source, JsonSource)
        contents.append(content.removesuffix(b"\n") + b"\n" if is_json else source.dialect.extract_data_lines(content))
    if None in contents:
        return None

    file = replace(sources[0].file, chunk_content=b"".join(contents))
    combined_source = replace(sources[0], file=file, dropped_row_counts=Counter())
    if isinstance(combined_source, JsonSource):
        combined_source.columns = list(dict.fromkeys(column for source in sources for column in source.columns))
    else:
        combined_source.dialect = replace(combined_source.dialect, skipped_line_count=0)
    try:
        table = drop_blank_rows(read_fields(combined_source, vendor), Counter())
    except ClickheatError:
        return None
    row_counts = [content.count(b"\n") for content in contents]
    if len(table) != sum(row_counts):
        return None
    return RawTable(ConcatenatedSource.from_sources(sources, row_counts), vendor, table)


def concatenate_small_tables(raw_tables: list[RawTable]) -> list[RawTable]:
    """Return `raw_tables` with each long run of small tables that have the same vendor and schema concatenated."""

    def get_group_key(raw_table: RawTable) -> tuple[object, ...] | None:
        source, vendor, table = raw_table
        is_small = len(table) <= MAX_SMALL_TABLE_ROWS and not isinstance(source, ConcatenatedSource)
        return (vendor, source.separator, table.columns, table.dtypes) if is_small else None

    results = []
    for key, group in groupby(raw_tables, get_group_key):
        group_tables = list(group)
        if key and len(group_tables) >= MIN_CONCATENATED_TABLE_COUNT:
            results.append(_concatenate_tables(group_tables))
        else:
            results += group_tables
    return results


def _concatenate_tables(raw_tables: Sequence[RawTable]) -> RawTable:
    sources = [raw_table.source for raw_table in raw_tables]
    row_counts = [len(raw_table.table) for raw_table in raw_tables]
    table = pl.concat([raw_table.table for raw_table in raw_tables], rechunk=True)
    return RawTable(ConcatenatedSource.from_sources(sources, row_counts), raw_tables[0].vendor, table)
