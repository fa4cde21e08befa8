"""Detect the dialect of a delimited text file, and scan all of its columns as text."""

import csv
import io
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import polars as pl

from clickheat.core.errors import ClickheatError
from clickheat.data.ingest.containers.headers import (
    HEADER_SEARCH_ROWS,
    PROBABLE_HEADER_NAME_COUNT,
    count_recognized_names,
    find_header_row,
    make_column_names,
)
from clickheat.data.ingest.drop_reasons import LINE_TOO_LONG, UNREADABLE_LINE
from clickheat.data.ingest.formats.vendors import GENERIC_TABLE, SNOWPLOW_HEADER, TAOBAO_EVENTS, TAOBAO_HEADER
from clickheat.data.ingest.parsing.fields import find_name
from clickheat.data.ingest.roles import infer_role
from clickheat.data.ingest.sources import MAX_LINE_BYTES, InputFile

SEPARATORS = ",;\t|"
OVERFLOW_COLUMN = "\0overflow"  # non-null in rows that have more fields than the header
BINARY_CHECK_LENGTH = 1000
HEAD_BLOCK_COUNT = 3
TRUNCATION_CHECK_LINES = 2000
MIN_DISTINCT_TIMES = 6  # needed to conclude that a time column has a fixed width


@dataclass(frozen=True, kw_only=True)
class CsvDialect:
    """The parameters needed to scan a delimited text file."""

    separator: str
    quote_character: str | None
    line_terminator: str
    skipped_line_count: int  # lines before the first data row, including the header
    column_names: Sequence[str]

    def scan_head(self, head: str) -> pl.LazyFrame:
        """Scan the complete rows in `head`, the result of `InputFile.read_head`."""
        content = head.encode()
        if len(content) > MAX_LINE_BYTES - 4:  # the file continues; the margin allows for a byte order mark
            terminator = self.line_terminator.encode()
            content = content[: content.rfind(terminator) + 1]
            while self.quote_character and content.count(b'"') % 2:
                last_quote_index = content.rfind(b'"')
                content = content[: content.rfind(terminator, 0, last_quote_index) + 1]
        return self._scan_csv(content)

    def scan_file(self, file: InputFile, dropped_row_counts: Counter[str]) -> pl.LazyFrame:
        """Scan the data rows of `file`. A truncated last row is dropped and counted in `dropped_row_counts`."""
        tail = _read_tail(file) if self.line_terminator == "\n" else b""
        table = self._scan_csv(file.get_path_or_content())
        if _is_last_row_truncated(tail, self.separator, self.column_names[-1]):
            dropped_row_counts[UNREADABLE_LINE] += 1
            table = table.filter(pl.int_range(pl.len()) < pl.len() - 1)
        return table

    def extract_data_lines(self, content: bytes) -> bytes | None:
        """Return the lines of `content` below the header, each terminated, or None if the last row is truncated."""
        if _is_last_row_truncated(content, self.separator, self.column_names[-1]):
            return None
        return (content.removesuffix(b"\n") + b"\n").split(b"\n", self.skipped_line_count)[-1]

    def _scan_csv(self, source: Path | bytes) -> pl.LazyFrame:
        return pl.scan_csv(
            source,
            has_header=False,
            separator=self.separator,
            quote_char=self.quote_character,
            eol_char=self.line_terminator,
            skip_lines=self.skipped_line_count,
            schema=dict.fromkeys([*self.column_names, OVERFLOW_COLUMN], pl.String),
            missing_columns="insert",
            truncate_ragged_lines=True,
            raise_if_empty=False,
            glob=False,
        )


def detect_dialect(file: InputFile, head: str) -> CsvDialect:
    """Infer the dialect of `file` from `head`, its first lines."""
    if "\0" in head[:BINARY_CHECK_LENGTH]:
        raise ClickheatError(
            f"{file} is not UTF-8 text. Save it with the UTF-8 encoding. If it is compressed or in a binary format, "
            "rename it with that format's suffix."
        )
    line_terminator = "\r" if "\r" in head and "\n" not in head else "\n"
    if line_terminator == "\n":
        _read_tail(file, HEAD_BLOCK_COUNT)  # raises an error for an overlong line before it is parsed as a header
    if _is_headerless_snowplow(head, line_terminator):
        return CsvDialect(
            separator="\t",
            quote_character=None,
            line_terminator=line_terminator,
            skipped_line_count=0,
            column_names=SNOWPLOW_HEADER,
        )
    return _infer_dialect(head, line_terminator)


def _infer_dialect(head: str, line_terminator: str) -> CsvDialect:
    """Try each separator on `head`. Choose the header with the most recognized names, and then the most columns."""
    candidates = []
    for separator in SEPARATORS:
        rows, line_offsets = _parse_leading_rows(head, separator, line_terminator)
        header_index = find_header_row(rows)
        header = rows[header_index]
        name_count = count_recognized_names(header)
        taobao_start_index = _find_taobao_start(rows) if name_count < PROBABLE_HEADER_NAME_COUNT else None
        if taobao_start_index is not None:
            return CsvDialect(
                separator=separator,
                quote_character='"',
                line_terminator=line_terminator,
                skipped_line_count=line_offsets[taobao_start_index],
                column_names=TAOBAO_HEADER,
            )
        score = (name_count, len(header))
        candidates.append((score, separator, header, line_offsets[header_index + 1]))

    _, separator, header, skipped_line_count = max(candidates, key=lambda candidate: candidate[0])
    # A tab-separated file uses quoting only if some field starts with a quote.
    is_quoted = separator != "\t" or re.search(r'(^|\t)"', head, re.MULTILINE)
    return CsvDialect(
        separator=separator,
        quote_character='"' if is_quoted else None,
        line_terminator=line_terminator,
        skipped_line_count=skipped_line_count,
        column_names=make_column_names(header),
    )


def _parse_leading_rows(head: str, separator: str, line_terminator: str) -> tuple[list[list[str]], list[int]]:
    """Return the first rows of `head`, and the line offset of each row followed by the end offset of the last."""
    body = head.lstrip("\r\n")
    blank_line_count = head[: len(head) - len(body)].count(line_terminator)
    first_line_length = body.find(line_terminator) + 1 or len(body)
    leading_text = body[: max(first_line_length, csv.field_size_limit())]
    reader = csv.reader(io.StringIO(leading_text, newline=None), delimiter=separator)
    rows = []
    line_offsets = [blank_line_count]
    try:
        for row in islice(reader, HEADER_SEARCH_ROWS):
            rows.append(row)
            line_offsets.append(blank_line_count + reader.line_num)
    except csv.Error:  # the first line has a field over the size limit, so `separator` does not split it
        return [[""]], [blank_line_count, blank_line_count + 1]
    return rows, line_offsets


def _is_headerless_snowplow(head: str, line_terminator: str) -> bool:
    first_line = head.lstrip("\r\n").partition(line_terminator)[0]
    return first_line.count("\t") == len(SNOWPLOW_HEADER) - 1 and "collector_tstamp" not in first_line.lower()


def _find_taobao_start(rows: list[list[str]]) -> int | None:
    """Return the index of the first data row if `rows` are mostly in the headerless Taobao format, or else None."""
    wide_indices = [index for index, row in enumerate(rows) if len(row) >= len(TAOBAO_HEADER)]
    taobao_row_count = sum(_is_taobao_row(rows[index]) for index in wide_indices)
    return wide_indices[0] if taobao_row_count * 2 > len(wide_indices) else None


def _is_taobao_row(row: Sequence[str]) -> bool:
    user_id, _, _, event_name, _, *extra_fields = row
    return event_name.strip().lower() in TAOBAO_EVENTS and user_id.strip()[:1].isdigit() and not any(extra_fields)


def reject_long_lines(file: InputFile, dropped_row_counts: Counter[str]) -> None:
    """Raise an error if `dropped_row_counts` records that a line of `file` exceeded `MAX_LINE_BYTES`."""
    if dropped_row_counts[LINE_TOO_LONG]:
        raise ClickheatError(f"{file} has a line over 1 MB, which is the limit for a table. Remove that line.")


def _read_tail(file: InputFile, max_block_count: int | None = None) -> bytes:
    """Return the last lines of `file`, or of its first `max_block_count` blocks. An overlong line is an error."""
    tail = b""
    dropped_row_counts = Counter[str]()
    for block in islice(file.iter_blocks(dropped_row_counts, min_block_bytes=0), max_block_count):
        is_short_block = len(block) < MAX_LINE_BYTES // 2
        tail = tail[-MAX_LINE_BYTES:] + block if is_short_block else block
        reject_long_lines(file, dropped_row_counts)
    return tail


def _is_last_row_truncated(tail: bytes, separator: str, last_column: str) -> bool:
    """Return whether `tail` ends in an unterminated line that lacks fields or the end of its time or event name.

    Truncation inside any other `last_column` cannot be detected.
    """
    if tail.endswith(b"\n"):
        return False
    lines = tail.decode(errors="replace").split("\n")[-TRUNCATION_CHECK_LINES:]
    *previous_rows, last_row = (line.rstrip("\r").split(separator) for line in lines)
    previous_rows = [row for row in previous_rows[1:] if len(row) > 2]  # the first line may be the header
    last_row_text = "".join(last_row)
    if not previous_rows or not last_row_text.strip() or last_row_text.count('"') % 2:
        return False
    if len(last_row) < min(map(len, previous_rows)):
        return True

    last_value = last_row[-1]
    previous_values = {row[-1] for row in previous_rows}
    if find_name(GENERIC_TABLE.fields["time"], last_column):
        lengths = {len(value) for value in previous_values}
        has_fixed_width = len(previous_values) >= MIN_DISTINCT_TIMES and len(lengths) == 1
        return has_fixed_width and len(last_value) < min(lengths)
    if find_name(GENERIC_TABLE.fields["event"], last_column):
        is_valid_name = last_value in previous_values or infer_role(last_value)
        return not is_valid_name and any(value.startswith(last_value) for value in previous_values)
    return False
