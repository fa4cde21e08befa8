"""Parse the lines of an NCSA Combined log, which may have extra fields at any position.

Lines are split at quotation marks, which is much faster than a regular expression. The resulting strings are called
*parts*. A part with an odd index is a quoted field, and one with an even index is the text between two such fields.

>>> line = b'192.0.2.1 - - [14/Mar/2025:09:00:00] 15 "GET / HTTP/1.1" 200 5 "-" "Mozilla/5.0" "203.0.113.9"'
>>> parse_lines(line, "UTC", Counter(), extra_part_indices=[7]).select("client", "request", "status", "part_7").row(0)
('192.0.2.1', 'GET / HTTP/1.1', 200, '203.0.113.9')
"""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Self

import polars as pl

from clickheat.data.ingest.drop_reasons import BLANK_ROW, UNREADABLE_LINE, drop_rows
from clickheat.data.ingest.parsing.times import parse_log_times
from clickheat.data.ingest.unreadable_rows import count_log_requests

TIME_FIELD_PATTERN = r"\[(\d\d/\w{3}/\d{4}:|\d{4}-\d\d-\d\d[T ])\d\d:\d\d:\d\d[^\]]{0,18}\]"
REQUEST_PATTERN = r"^[A-Z]+ \S+ HTTP/"
BROWSER_AGENT_PATTERN = "^Mozilla/"
STATUS_PATTERN = r"[1-5]\d\d"
PREFETCH_PATTERN = '"prefetch[";]'  # the Purpose or Sec-Purpose header, if the server logs it

COMBINED_PART_COUNT = 7  # of a line whose only quoted fields are the request, the referrer and the agent
LAYOUT_SAMPLE_BYTES = 10_000
MIN_STATUS_MATCH_FRACTION = 0.8  # of the sampled lines, for a word to be identified as the status code


class LogLineLayout(NamedTuple):
    """The index of the part that contains each field."""

    time_index: int
    request_index: int
    referrer_index: int
    agent_index: int
    status_word_index: int  # among the words of the part after the request
    has_extra_quoted_fields: bool

    @classmethod
    def from_sample(cls, text: str) -> Self:
        """Infer the most common layout of the lines in `text`. A field that is not found has its Combined position."""
        lines = [line.split('"') for line in text.split("\n")]
        time_index = _find_part_index(lines, TIME_FIELD_PATTERN, start=0, default=0)
        request_index = _find_part_index(lines, REQUEST_PATTERN, start=time_index + 1, default=time_index + 1)
        agent_index = _find_part_index(lines, BROWSER_AGENT_PATTERN, start=request_index + 2, default=request_index + 4)
        return cls(
            time_index=time_index,
            request_index=request_index,
            referrer_index=_find_referrer_index(lines, request_index, agent_index),
            agent_index=agent_index,
            status_word_index=_find_status_word_index(lines, request_index),
            has_extra_quoted_fields=max(map(len, lines)) > COMBINED_PART_COUNT,
        )


def parse_lines(
    block: bytes, timezone: str, dropped_row_counts: Counter[str], extra_part_indices: Sequence[int] = ()
) -> pl.DataFrame:
    """Return `client`, `time`, `request`, `status`, `referrer_host`, `agent` and `is_prefetch` per line of `block`.

    Each of `extra_part_indices` adds a column `part_<index>`. `timezone` applies to times without an offset. Blank and
    unreadable lines are dropped, and counted in `dropped_row_counts`.
    """
    block = _normalize_block(block)
    layout = LogLineLayout.from_sample(_get_layout_sample(block))
    table = _extract_fields(block, layout, extra_part_indices)
    table = table.with_columns(time=parse_log_times(table["time"], timezone))
    is_unreadable = pl.any_horizontal(pl.col("client", "time", "status", "agent").is_null())
    table = table.with_columns(is_unreadable=is_unreadable & ~pl.col("is_blank"))
    if table["is_unreadable"].any():
        lines = pl.scan_lines(block).collect().to_series()
        count_log_requests(lines.filter(table["is_unreadable"]), dropped_row_counts)
    table = drop_rows(table, table["is_blank"], BLANK_ROW, dropped_row_counts)
    table = drop_rows(table, table["is_unreadable"], UNREADABLE_LINE, dropped_row_counts)
    return table.drop("is_blank", "is_unreadable")


def _normalize_block(block: bytes) -> bytes:
    """Return `block` as valid UTF-8 with line feeds, and with escaped backslashes and quotes in hexadecimal."""
    if not block.isascii():
        block = block.decode("utf-8-sig", errors="replace").encode()
    if b"\n" not in block:
        block = block.replace(b"\r", b"\n")
    if b"\\" in block:
        block = block.replace(b"\\\\", b"\\x5c").replace(b'\\"', b"\\x22")
    return block


def _get_layout_sample(block: bytes) -> str:
    """Return a sample of `block` that starts at the first line from a browser, whose agent field can be recognized."""
    agent_offset = max(block.find(b'"Mozilla/'), 0)
    line_offset = block.rfind(b"\n", 0, agent_offset) + 1
    return block[line_offset : line_offset + LAYOUT_SAMPLE_BYTES].decode(errors="replace")


def _extract_fields(block: bytes, layout: LogLineLayout, extra_part_indices: Sequence[int]) -> pl.DataFrame:
    """Return the fields of each line of `block`, with `time` still as text."""
    # The part after the last standard field is null if the line is truncated before that field's closing quote.
    trailing_index = max(layout.agent_index, layout.referrer_index) + 1
    last_index = max([trailing_index, *(index + 1 for index in extra_part_indices)])
    parts = pl.col("line").str.splitn('"', last_index + 1).struct.unnest()
    is_prefetch = pl.col("line").str.contains(PREFETCH_PATTERN) if layout.has_extra_quoted_fields else pl.lit(False)

    prefix = pl.concat_str(map(_get_part, range(layout.time_index + 1))) if layout.time_index else _get_part(0)
    status_text = _get_part(layout.request_index + 1)  # starts with a space
    if layout.status_word_index:
        status_text = " " + status_text.str.split(" ").list.get(layout.status_word_index + 1, null_on_oob=True)
    referrer_authority = _get_part(layout.referrer_index).str.split_exact("/", 2).struct[2]
    return (
        pl.scan_lines(block)
        .select(parts, is_prefetch=is_prefetch)
        .with_columns(client_and_time=prefix.str.split_exact(" [", 1))
        .select(
            "is_prefetch",
            *(_get_part(index).alias(f"part_{index}") for index in extra_part_indices),
            client=_parse_client(pl.col("client_and_time").struct[0]),
            time=pl.col("client_and_time").struct[1].str.split_exact("]", 0).struct[0],
            request=_get_part(layout.request_index),
            status=status_text.str.slice(1, 3).cast(pl.UInt16, strict=False),
            referrer_host=referrer_authority.str.split_exact(":", 0).struct[0],
            agent=pl.when(_get_part(trailing_index).is_not_null()).then(_get_part(layout.agent_index)),
            is_blank=_get_part(1).is_null() & (_get_part(0).str.len_bytes() < 2),
        )
        .collect()
    )


def _get_part(index: int) -> pl.Expr:
    return pl.col(f"field_{index}")  # Polars' name for a field of the struct that `splitn` returns


def _parse_client(text: pl.Expr) -> pl.Expr:
    """Return the client address in `text`, which has the form `[host] client ident account`.

    If the client field is a list of forwarded addresses, return the first.
    """
    split_at_ident = text.str.split_exact(" - ", 1)
    words = split_at_ident.struct[0].str.split_exact(",", 0).struct[0].str.split(" ")
    has_ident = split_at_ident.struct[1].is_null()  # the field is "-" unless it has a value
    return words.list.get(pl.when(has_ident).then(-3).otherwise(-1), null_on_oob=True)


def _find_part_index(lines: list[list[str]], pattern: str, start: int, default: int) -> int:
    """Return the most common index in `lines` of the first match of `pattern`, in every second part from `start`."""
    match_indices = []
    for parts in lines:
        for index in range(start, len(parts), 2):
            if re.search(pattern, parts[index]):
                match_indices.append(index)
                break
    return _compute_mode(match_indices, default)


def _find_referrer_index(lines: list[list[str]], request_index: int, agent_index: int) -> int:
    """Return the index of the quoted field between the request and the agent that most often contains a URL."""
    first_index = request_index + 2
    url_indices = [
        index
        for parts in lines
        for index in range(first_index, min(agent_index, len(parts)), 2)
        if "://" in parts[index]
    ]
    default = agent_index - 2 if agent_index > first_index else agent_index + 2
    return _compute_mode(url_indices, default)


def _find_status_word_index(lines: list[list[str]], request_index: int) -> int:
    """Return the index of the first word after the request that is an HTTP status code in most `lines`."""
    word_lists = [parts[request_index + 1].split() for parts in lines if len(parts) > request_index + 2]
    match_counts = Counter(
        index for words in word_lists for index, word in enumerate(words) if re.fullmatch(STATUS_PATTERN, word)
    )
    min_match_count = MIN_STATUS_MATCH_FRACTION * len(word_lists)
    return min((index for index, count in match_counts.items() if count >= min_match_count), default=0)


def _compute_mode(indices: Iterable[int], default: int) -> int:
    counts = Counter(indices)
    return max(counts, key=counts.__getitem__, default=default)
