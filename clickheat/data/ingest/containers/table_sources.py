"""`TableSource`: a common interface that lists and reads the raw fields of a file or DataFrame in any format."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import polars as pl

from clickheat.core.errors import ClickheatError
from clickheat.core.urls import open_file_system
from clickheat.data.ingest.containers import json_lines
from clickheat.data.ingest.containers.binary_sizes import check_avro_content, check_parquet_metadata
from clickheat.data.ingest.containers.delimited import OVERFLOW_COLUMN, CsvDialect, reject_long_lines
from clickheat.data.ingest.drop_reasons import BLANK_ROW, TOO_MANY_FIELDS, UNREADABLE_LINE, drop_rows
from clickheat.data.ingest.parsing import fields
from clickheat.data.ingest.sources import InputFile, OriginCodes, translate_read_errors
from clickheat.data.ingest.unreadable_rows import count_field_texts, count_json_texts

SAMPLE_ROW_COUNT = 1000

type JsonPaths = Mapping[str, list[fields.ParsedPath]]  # a column of JSON text -> the paths to decode from it


@dataclass(kw_only=True)
class TableSource:
    """A table of raw values. The base class wraps a LazyFrame, and subclasses read specific file formats."""

    origin: str  # the name used in messages
    table: pl.LazyFrame = field(default_factory=pl.LazyFrame)
    separator: str | None = None  # set only for delimited text
    dropped_row_counts: Counter[str] = field(default_factory=Counter)  # reason -> rows dropped while reading
    origin_codes: OriginCodes = field(default_factory=dict)  # file and directory codes, in a multi-file export
    partition_values: dict[str, str | None] = field(default_factory=dict)  # constant columns, from directory names
    warnings: tuple[str, ...] = ()

    @cached_property
    def schema(self) -> pl.Schema:
        """The schema of `table` and the partition columns."""
        with translate_read_errors(self.origin):
            return self._add_partition_columns(self.table).collect_schema()

    @property
    def columns(self) -> list[str]:
        """The names of the top-level columns."""
        return [name for name in self.schema if name != OVERFLOW_COLUMN]

    @property
    def default_decimal_mark(self) -> str:
        """The decimal mark to assume if neither the values nor the read plan determine one."""
        return "," if self.separator == ";" else "."

    @cached_property
    def estimated_row_count(self) -> int:
        """The number of rows, which is approximate for text files."""
        with translate_read_errors(self.origin):
            return self.table.select(pl.len()).collect().item()

    def iter_chunks(self, rows_per_chunk: int) -> Iterator["TableSource"]:
        """Yield sources of about `rows_per_chunk` rows. Each can be read independently, also in another process."""
        if self.estimated_row_count <= rows_per_chunk:
            yield replace(self, dropped_row_counts=Counter())
            return
        with translate_read_errors(self.origin):
            for chunk_number, chunk in enumerate(self._split_rows(rows_per_chunk), 1):
                yield replace(
                    chunk,
                    origin=f"{self.origin} (in part {chunk_number})",
                    origin_codes=self.origin_codes,
                    partition_values=self.partition_values,
                )

    def _split_rows(self, rows_per_chunk: int) -> Iterator["TableSource"]:
        for chunk in self.table.collect_batches(chunk_size=rows_per_chunk):
            yield TableSource(origin=self.origin, table=chunk.lazy())

    def _scan_all_rows(self) -> pl.LazyFrame:
        return self.table

    def _add_partition_columns(self, table: pl.LazyFrame) -> pl.LazyFrame:
        if not self.partition_values:
            return table
        return table.with_columns(pl.lit(value, pl.String).alias(key) for key, value in self.partition_values.items())

    def has_field(self, field_path: str) -> bool:
        """Return whether `field_path` exists. A path into JSON text exists only if it has a value in the first rows."""
        if fields.build_expression(self.schema, field_path) is not None:
            return True
        json_paths = self._find_json_paths([field_path])
        return bool(json_paths) and self.sample_field(field_path, json_paths).count() > 0

    def is_nested(self, column: str) -> bool:
        """Return whether `column` contains lists or structs."""
        return self.schema[column].is_nested()

    def sample_field(self, field_path: str, json_paths: JsonPaths | None = None) -> pl.Series:
        """Return the values of `field_path` in the first rows, after decoding `json_paths`."""
        with translate_read_errors(self.origin):
            sample = self._add_partition_columns(self.table.head(SAMPLE_ROW_COUNT))
            sample = _decode_json_columns(sample, json_paths or {})
            expression = fields.build_expression(sample.collect_schema(), field_path)
            return pl.Series() if expression is None else sample.select(expression).collect().to_series()

    def read_fields(self, field_paths: Iterable[str], list_column: str | None = None) -> pl.DataFrame:
        """Return a column for each of `field_paths` that exists, named after the path.

        If `list_column` is set, each element of that column becomes a row.
        """
        field_paths = list(field_paths)
        with translate_read_errors(self.origin):
            table = self._add_partition_columns(self._scan_all_rows())
            table = _decode_json_columns(table, self._find_json_paths(field_paths))
            if OVERFLOW_COLUMN not in self.schema:
                return _select_fields(table, field_paths, list_column)
            selected = _select_fields(table, [*field_paths, OVERFLOW_COLUMN], list_column)
        return self._drop_overflow_rows(selected)

    def _drop_overflow_rows(self, table: pl.DataFrame) -> pl.DataFrame:
        """Drop the rows with more fields than the header. Raise an error if they exceed both 2 rows and 1%."""
        if not table[OVERFLOW_COLUMN].count():
            return table.drop(OVERFLOW_COLUMN)
        overflow_mask = (table[OVERFLOW_COLUMN].str.strip_chars() != "").fill_null(False)
        row_numbers = overflow_mask.arg_true() + 1
        if len(row_numbers) > max(2, len(table) // 100):
            raise ClickheatError(
                f"{self.origin}: {len(row_numbers):,} rows have {TOO_MANY_FIELDS}, the first being data row "
                f"{row_numbers[0]:,}. Put quotation marks around values that contain a {self.separator!r}."
            )
        valid_rows = drop_rows(table, overflow_mask, TOO_MANY_FIELDS, self.dropped_row_counts)
        count_field_texts(table.filter(overflow_mask), self.dropped_row_counts)
        return valid_rows.drop(OVERFLOW_COLUMN)

    def _find_json_paths(self, field_paths: list[str]) -> JsonPaths:
        """Group the `field_paths` that continue inside a text column by that column."""
        json_paths: dict[str, list[fields.ParsedPath]] = {}
        for path in fields.list_referenced_paths(field_paths):
            column, steps = fields.find_root_column(self.schema, path) or ("", ())
            if steps and self.schema[column] == pl.String:
                json_paths.setdefault(column, []).append(steps)
        return json_paths


@dataclass(kw_only=True)
class ColumnarSource(TableSource):
    """A Parquet or Arrow file, in which any range of rows can be read independently."""

    def _split_rows(self, rows_per_chunk: int) -> Iterator[TableSource]:
        for offset in range(0, self.estimated_row_count, rows_per_chunk):
            yield TableSource(origin=self.origin, table=self.table.slice(offset, rows_per_chunk))


@dataclass(kw_only=True)
class RemoteParquetSource(TableSource):
    """A Parquet file at an fsspec URL. Polars cannot open these, so PyArrow fetches the required row groups."""

    fragment: Any  # a pyarrow.dataset.ParquetFileFragment

    @classmethod
    def from_url(cls, url: str) -> TableSource:
        """Open the Parquet file at `url`."""
        from pyarrow import dataset

        file_system, path = open_file_system(url)
        fragments = dataset.dataset([path], filesystem=file_system, format="parquet").get_fragments()
        fragment = next(fragments)
        check_parquet_metadata(url, fragment.metadata, file_system.size(path))
        return cls._from_fragment(url, fragment)

    @classmethod
    def _from_fragment(cls, origin: str, fragment: Any) -> TableSource:
        from pyarrow import dataset

        arrow_dataset = dataset.FileSystemDataset(
            [fragment], fragment.physical_schema, fragment.format, fragment.filesystem
        )
        return cls(origin=origin, table=pl.scan_pyarrow_dataset(arrow_dataset), fragment=fragment)

    @cached_property
    def estimated_row_count(self) -> int:
        return sum(row_group.num_rows for row_group in self.fragment.row_groups)

    def _split_rows(self, rows_per_chunk: int) -> Iterator[TableSource]:
        for row_group in self.fragment.split_by_row_group():
            yield self._from_fragment(self.origin, row_group)


@dataclass(kw_only=True)
class AvroSource(TableSource):
    """An Avro file. `table` contains only the first rows, and reading more loads the entire file into memory."""

    file: InputFile

    @classmethod
    def from_file(cls, file: InputFile) -> TableSource:
        """Open `file` and read its first rows."""
        check_avro_content(file, b"".join(file.iter_bytes()))
        return cls(origin=str(file), table=_read_avro(file, max_row_count=SAMPLE_ROW_COUNT).lazy(), file=file)

    @cached_property
    def estimated_row_count(self) -> int:
        with translate_read_errors(self.origin):
            return len(_read_avro(self.file, self.columns[:1]))

    def _scan_all_rows(self) -> pl.LazyFrame:
        return _read_avro(self.file).lazy()

    def _split_rows(self, rows_per_chunk: int) -> Iterator[TableSource]:
        for chunk in _read_avro(self.file).iter_slices(rows_per_chunk):
            yield TableSource(origin=self.origin, table=chunk.lazy())


def _read_avro(file: InputFile, columns: list[str] | None = None, max_row_count: int | None = None) -> pl.DataFrame:
    try:
        return pl.read_avro(file.get_path_or_content(), columns=columns, n_rows=max_row_count)
    except pl.exceptions.PanicException:
        raise ClickheatError(
            f"{file} is damaged, or has an Avro type that cannot be read: a map, or a decimal of over 38 digits. "
            "Export it without that column, or as Parquet."
        ) from None


@dataclass(kw_only=True)
class TextSource(TableSource):
    """A text file, which is split into chunks at line boundaries."""

    file: InputFile

    @cached_property
    def estimated_row_count(self) -> int:
        with translate_read_errors(self.origin):
            line_count, _ = self.file.estimate_size()
        return line_count

    def _split_rows(self, rows_per_chunk: int) -> Iterator[TableSource]:
        dropped_row_counts = Counter[str]()
        for chunk in self.file.iter_chunks(rows_per_chunk, dropped_row_counts):
            yield replace(self, file=chunk, dropped_row_counts=dropped_row_counts.copy())
            dropped_row_counts.clear()


@dataclass(kw_only=True)
class DelimitedSource(TextSource):
    """A delimited text file. `table` contains only the first rows, and `read_fields` scans the entire file."""

    dialect: CsvDialect

    def _scan_all_rows(self) -> pl.LazyFrame:
        return self.dialect.scan_file(self.file, self.dropped_row_counts)

    def _split_rows(self, rows_per_chunk: int) -> Iterator[TableSource]:
        dialect = self.dialect
        dropped_row_counts = Counter[str]()
        chunks: Iterable[InputFile] = [self.file]
        if dialect.line_terminator == "\n":  # `InputFile.iter_chunks` supports no other terminator
            chunks = self.file.iter_chunks(rows_per_chunk, dropped_row_counts, dialect.quote_character)
        for chunk in chunks:
            reject_long_lines(self.file, dropped_row_counts)
            yield replace(self, file=chunk, dialect=dialect, dropped_row_counts=Counter())
            dialect = replace(dialect, skipped_line_count=0)  # only the first chunk has a header
        reject_long_lines(self.file, dropped_row_counts)


@dataclass(kw_only=True)
class JsonSource(TextSource):
    """A file of JSON lines, or a JSON array.

    `columns` and `has_field` inspect only the first records, so they miss a field that is omitted from all of them.
    """

    records: list[dict[str, Any]]  # the first records of JSON lines, or all records of an array
    is_array: bool = False

    @cached_property
    def envelope_key(self) -> str | None:
        """The key that contains the event, if a collector wrapped each event in another object."""
        for key, value in self.records[0].items():
            if isinstance(value, dict) and "timestamp" in value and ("clientId" in value or "messageId" in value):
                return key
        return None

    @cached_property
    def sample_events(self) -> list[dict[str, Any]]:
        """The first records, without their envelopes."""
        records = self.records[: json_lines.SAMPLE_RECORD_COUNT]
        events = [record.get(self.envelope_key) if self.envelope_key else record for record in records]
        return [event | self.partition_values for event in events if isinstance(event, dict)]

    @cached_property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(key for event in self.sample_events for key in event))

    def has_field(self, field_path: str) -> bool:
        if field_path in self.columns:
            return True
        if field_path.isidentifier():
            return False
        return any(fields.get_field_value(event, field_path) is not None for event in self.sample_events)

    def is_nested(self, column: str) -> bool:
        return column in self._nested_columns

    @cached_property
    def _nested_columns(self) -> set[str]:
        return {key for event in self.sample_events for key, value in event.items() if isinstance(value, dict | list)}

    def sample_field(self, field_path: str, json_paths: JsonPaths | None = None) -> pl.Series:
        values = (fields.get_field_value(event, field_path) for event in self.sample_events)
        return pl.Series([None if value is None else str(value) for value in values], dtype=pl.String)

    def read_fields(self, field_paths: Iterable[str], list_column: str | None = None) -> pl.DataFrame:
        field_paths = list(field_paths)
        record_dtype = self._build_record_dtype(field_paths)
        tables = []
        with translate_read_errors(self.origin):
            for lines in self._iter_line_batches():
                object_lines = lines.filter(lines.str.starts_with("{"))
                self.dropped_row_counts[UNREADABLE_LINE] += len(lines) - len(object_lines)
                count_json_texts(lines.filter(~lines.str.starts_with("{")), self.dropped_row_counts)
                records = json_lines.decode_lines(object_lines, record_dtype, self.dropped_row_counts).drop_nulls()
                events = records.struct.field(self.envelope_key) if self.envelope_key else records
                table = self._add_partition_columns(events.struct.unnest().lazy())
                tables.append(_select_fields(table, field_paths, list_column))
        return pl.concat(tables)

    def _build_record_dtype(self, field_paths: list[str]) -> pl.DataType:
        """Return the dtype of a record that contains only `field_paths`, including its envelope."""
        envelope_steps = (self.envelope_key,) if self.envelope_key else ()
        parsed_paths: list[fields.ParsedPath] = []
        for path in fields.list_referenced_paths(field_paths):
            if "*" not in path:
                steps = (path,) if path in self.columns else fields.parse_path(path)
                parsed_paths.append((*envelope_steps, *steps))
        return fields.build_json_dtype(parsed_paths)

    def _split_rows(self, rows_per_chunk: int) -> Iterator[TableSource]:
        if self.is_array:
            return iter([replace(self, dropped_row_counts=Counter())])
        return super()._split_rows(rows_per_chunk)

    def _iter_line_batches(self) -> Iterator[pl.Series]:
        """Yield batches of stripped, non-blank lines."""
        if self.is_array:
            yield pl.Series([json.dumps(record) for record in self.records])
            return
        for block in self.file.iter_blocks(self.dropped_row_counts):
            lines = pl.scan_lines(block).collect().to_series().str.strip_chars(" \t\r\ufeff")
            self.dropped_row_counts[BLANK_ROW] += int((lines == "").sum())
            yield lines.filter(lines != "")


@dataclass(kw_only=True)
class AccessLogSource(TextSource):
    """An access log. It has no columns, and is parsed by `formats.access_log`."""


def _decode_json_columns(table: pl.LazyFrame, json_paths: JsonPaths) -> pl.LazyFrame:
    """Decode the text columns of `table` that are keys of `json_paths`. A value that is not JSON becomes null."""
    decoded_columns = []
    for column, parsed_paths in json_paths.items():
        dtype = fields.build_json_dtype(parsed_paths)
        text = pl.selectors.by_name(column).as_expr()
        decoded_columns.append(text.map_batches(partial(_decode_json_text, dtype), dtype, is_elementwise=True))
    return table.with_columns(decoded_columns)


def _decode_json_text(dtype: pl.DataType, text: pl.Series) -> pl.Series:
    return json_lines.decode_lines(text, dtype, Counter())  # the rows are kept, so the drop counts are discarded


def _select_fields(table: pl.LazyFrame, field_paths: list[str], list_column: str | None) -> pl.DataFrame:
    if list_column and list_column in table.collect_schema():
        # Each element is wrapped in a list again, so that a path such as `events[0].ts` addresses it.
        table = table.explode(list_column).with_columns(pl.concat_list(list_column))
    schema = table.collect_schema()
    expressions = {path: fields.build_expression(schema, path) for path in field_paths}
    return table.select(
        expression.alias(path) for path, expression in expressions.items() if expression is not None
    ).collect()
