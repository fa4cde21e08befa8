"""Open paths or a DataFrame as `TableSource`s, detecting each file's format from its suffix and its first lines."""

import json
import os
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import polars as pl

from clickheat.core.errors import ClickheatError
from clickheat.core.progress import log, track_progress
from clickheat.data.ingest.containers import json_lines
from clickheat.data.ingest.containers.binary_sizes import check_parquet_file
from clickheat.data.ingest.containers.delimited import detect_dialect
from clickheat.data.ingest.containers.file_selection import (
    SIDECAR_NAME_PATTERN,
    OpenResult,
    describe_skipped_files,
    find_sidecar_files,
)
from clickheat.data.ingest.containers.table_sources import (
    AccessLogSource,
    AvroSource,
    ColumnarSource,
    DelimitedSource,
    JsonSource,
    RemoteParquetSource,
    TableSource,
)
from clickheat.data.ingest.containers.unsupported_logs import (
    detect_text_log_format,
    make_log_format_error,
    starts_with_http_request,
)
from clickheat.data.ingest.containers.workbook import WorkbookSource, read_worksheets
from clickheat.data.ingest.drop_reasons import LINE_TOO_LONG
from clickheat.data.ingest.formats.log_lines import TIME_FIELD_PATTERN
from clickheat.data.ingest.limits import check_column_count
from clickheat.data.ingest.listing import find_input_files
from clickheat.data.ingest.sources import (
    ARROW_SUFFIXES,
    AVRO_SUFFIXES,
    MAX_LINE_BYTES,
    PARQUET_SUFFIXES,
    WORKBOOK_SUFFIXES,
    InputFile,
    translate_read_errors,
)

DATAFRAME_ORIGIN = "The frame"
JSON_SUFFIXES = {".json", ".jsonl", ".ndjson"}
MAX_JSON_ARRAY_BYTES = 64 << 20  # an array is parsed in memory by the json module
JSON_SAMPLE_BYTES = 1 << 19
ACCESS_LOG_SEARCH_LENGTH = 20_000
MIN_PROGRESS_FILE_COUNT = 200
_JSON_ARRAY_PATTERN = re.compile(r"\s*\[\s*[{\]]")
_ACCESS_LOG_LINE_PATTERN = re.compile(rf'^\S+ .{{0,200}}{TIME_FIELD_PATTERN}( "|.{{0,200}}"[A-Z]+ )', re.MULTILINE)


def open_table_sources(source: Any) -> list[TableSource]:
    """Open `source`, which is a path, several paths, or a pandas or Polars DataFrame. Sidecar files are skipped."""
    table_sources, origins_by_reason = open_input(source)
    source_warnings = [warning for table_source in table_sources for warning in table_source.warnings]
    for warning in (*describe_skipped_files(origins_by_reason), *source_warnings):
        log.warning(warning)
    return table_sources


def open_input(source: Any, force_access_log: bool = False) -> tuple[list[TableSource], dict[str, list[str]]]:
    """Return the table sources of `source`, which is paths or a DataFrame, and the paths of skipped files by reason.

    If `force_access_log` is true, a text file is opened as an access log even if its first lines do not match.
    """
    if isinstance(source, pl.DataFrame | pl.LazyFrame):
        return [TableSource(origin=DATAFRAME_ORIGIN, table=source.lazy())], {}
    if _is_pandas_dataframe(source):
        return [TableSource(origin=DATAFRAME_ORIGIN, table=_convert_from_pandas(source).lazy())], {}

    files, hidden_paths = find_input_files(_list_paths(source))
    # Errors are deferred, because a sidecar file need not be readable.
    open_results = {file: _try_open_file(file, force_access_log) for file in track_files(files, "Opening")}
    sidecar_files = find_sidecar_files(open_results)
    for file in sidecar_files:
        del open_results[file]
    table_sources = []
    for result in open_results.values():
        if isinstance(result, ClickheatError):
            raise result
        table_sources += result.worksheets if isinstance(result, WorkbookSource) else [result]
    return table_sources, {
        "hidden files or documentation": hidden_paths,
        "manifests, checksums, schemas or the like": [str(file) for file in sidecar_files],
    }


def open_all_tables(source: Any) -> list[TableSource]:
    """Open `source` without skipping any data file, and open each worksheet as `WORKBOOK/WORKSHEET`."""
    if isinstance(source, pl.DataFrame | pl.LazyFrame) or _is_pandas_dataframe(source):
        return open_table_sources(source)
    files, _ = find_input_files(_list_paths(source))
    table_sources = []
    for file in files:
        with translate_read_errors(file):
            if file.format_suffix in WORKBOOK_SUFFIXES:
                for name, table in read_worksheets(file).items():
                    table_sources.append(TableSource(origin=f"{file}/{name}", table=table.lazy()))
            else:
                table_sources.append(_open_file(file, force_access_log=False))
    return table_sources


def _list_paths(source: Any) -> list[Any]:
    is_collection = isinstance(source, Iterable) and not isinstance(source, str | Mapping)
    paths = list(source) if is_collection else [source]
    if not all(isinstance(path, str | os.PathLike) for path in paths):
        raise ClickheatError(f"Cannot read this {type(source).__name__}. Pass paths, or a pandas or Polars DataFrame.")
    return paths


def track_files[T](files: Sequence[T], action: str) -> Iterable[T]:
    """Return an iterable of `files` that shows the progress of `action`, such as "Opening", if there are many."""
    if len(files) < MIN_PROGRESS_FILE_COUNT:
        return files
    return track_progress(files, f"{action} {len(files):,} files", len(files))


def _try_open_file(file: InputFile, force_access_log: bool) -> OpenResult:
    try:
        with translate_read_errors(file):
            source = _open_file(file, force_access_log)
        check_column_count(file, len(source.columns))
    except ClickheatError as error:
        return error
    return source


def _open_file(file: InputFile, force_access_log: bool) -> TableSource:
    origin = str(file)
    if file.format_suffix in PARQUET_SUFFIXES:
        return _open_parquet(file)
    if file.format_suffix == ".arrows":
        return TableSource(origin=origin, table=pl.read_ipc_stream(file.get_path_or_content()).lazy())
    if file.format_suffix in ARROW_SUFFIXES:
        table = pl.scan_ipc(file.get_path_or_content(), glob=False, hive_partitioning=False)
        return ColumnarSource(origin=origin, table=table)
    if file.format_suffix in AVRO_SUFFIXES:
        return AvroSource.from_file(file)
    if file.format_suffix in WORKBOOK_SUFFIXES:
        return WorkbookSource.from_file(file)
    return _open_text_file(file, force_access_log)


def _open_parquet(file: InputFile) -> TableSource:
    decompress = file.suffixes[-1] == ".xz"  # in .parquet.zst and .parquet.gz, the suffix names the page codec
    if isinstance(file.path, str) and not (file.member or decompress):
        return RemoteParquetSource.from_url(file.path)
    path_or_content = file.get_path_or_content(decompress)
    check_parquet_file(file, path_or_content)
    table = pl.scan_parquet(path_or_content, glob=False, hive_partitioning=False)
    return ColumnarSource(origin=str(file), table=table)


def _open_text_file(file: InputFile, force_access_log: bool) -> TableSource:
    origin = str(file)
    head = file.read_head()
    if not head.strip():
        if len(head) > MAX_LINE_BYTES // 2:
            raise ClickheatError(f"{file} starts with over 500 kB of blank lines, which is the limit. Remove them.")
        return TableSource(origin=origin)
    if not JSON_SUFFIXES.isdisjoint(file.suffixes[-2:]) or head.lstrip().startswith('{"'):
        return _open_json_array(file) if _JSON_ARRAY_PATTERN.match(head) else _open_json_lines(file)

    if format_name := detect_text_log_format(head):
        raise make_log_format_error(origin, format_name)
    has_log_line = _ACCESS_LOG_LINE_PATTERN.search(head[:ACCESS_LOG_SEARCH_LENGTH])
    if has_log_line or (force_access_log and not SIDECAR_NAME_PATTERN.search(file.name)):
        return AccessLogSource(origin=origin, file=file)
    if starts_with_http_request(head):
        raise make_log_format_error(origin, "an unknown log format")

    dialect = detect_dialect(file, head)
    check_column_count(file, len(dialect.column_names))
    table = dialect.scan_head(head)
    return DelimitedSource(origin=origin, table=table, separator=dialect.separator, file=file, dialect=dialect)


def _open_json_array(file: InputFile) -> TableSource:
    with file.open() as stream:
        content = stream.read(MAX_JSON_ARRAY_BYTES)
    try:
        elements: Sequence[Any] = json.loads(content)
    except ValueError, RecursionError:
        raise ClickheatError(
            f"{file} is a JSON array that is truncated, nested too deeply or over 64 MB. Write one event per line."
        ) from None
    if not elements:
        return TableSource(origin=str(file))
    records = [element if isinstance(element, dict) else {} for element in elements]
    return JsonSource(origin=str(file), file=file, records=records, is_array=True)


def _open_json_lines(file: InputFile) -> TableSource:
    dropped_row_counts = Counter[str]()
    first_block = next(file.iter_blocks(dropped_row_counts, min_block_bytes=JSON_SAMPLE_BYTES))
    records = json_lines.parse_sample_records(first_block.decode("utf-8-sig", errors="replace"))
    if not records:
        has_long_line = dropped_row_counts[LINE_TOO_LONG] > 0
        cause = "has a line over 1 MB" if has_long_line else "does not start with lines of JSON objects"
        raise ClickheatError(f"{file} {cause}. Write one event per line, in UTF-8, nested at most 64 levels deep.")
    return JsonSource(origin=str(file), file=file, records=records)


def _is_pandas_dataframe(value: object) -> bool:
    """Return whether `value` is a pandas DataFrame, without importing pandas."""
    return any(base.__module__.startswith("pandas") and base.__name__ == "DataFrame" for base in type(value).__mro__)


def _convert_from_pandas(frame: Any) -> pl.DataFrame:
    """Convert `frame` and its named index to Polars. A column of mixed types is converted to text."""
    if any(name is not None and name not in frame.columns for name in frame.index.names):
        frame = frame.reset_index(allow_duplicates=True)
    columns: dict[str, Any] = {}
    for name, pandas_column in frame.items():
        try:
            column = pl.from_pandas(pandas_column)
        except TypeError, ValueError, OverflowError, NotImplementedError, pl.exceptions.PolarsError:
            column = pl.from_pandas(pandas_column.astype("string"))
        columns.setdefault(str(name), column)
    return pl.DataFrame(columns)
