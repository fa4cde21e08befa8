"""Parse JSON values with the column parsers that read files, so that live events and exported events agree.

A column parser has a large fixed cost per call, so unambiguous values take a fast path and other results are cached.

>>> [make_id_reader().read(raw_value) for raw_value in (7, "7.0", " (not set) ", None)]
['7', '7', None, None]
"""

import re
from collections import Counter
from collections.abc import Callable, Iterable
from datetime import datetime
from functools import partial
from typing import Any

import polars as pl

from clickheat.core.durations import SECOND
from clickheat.data.ingest.cleaning import clean_event_names
from clickheat.data.ingest.events import ReadPlan
from clickheat.data.ingest.formats.vendors import Vendor
from clickheat.data.ingest.parsing.ids import NULL_ID_TOKENS, ROUNDED_ID_PATTERN, parse_ids
from clickheat.data.ingest.parsing.series import NULL_TOKENS, parse_labels, scrub_private_values
from clickheat.data.ingest.plan import parse_times, parse_values
from clickheat.data.ingest.privacy import PRIVATE_TEXT_MARKERS, scrub_id
from clickheat.data.ingest.roles import normalize_event_name
from clickheat.data.timeline.days import to_microseconds

IGNORED_EVENT = ""  # replaces the name of an event that no model reads, such as `identify`
SOURCE_NAME = "body"  # takes the role of the file name in calls to the column parsers
MAX_TEXT_LENGTH = 1000
MAX_ABSOLUTE_VALUE = 1e38  # cached records store values as float32
MAX_EXACT_FLOAT_ID = 2**53  # float64 cannot represent every integer from this value on
MAX_CACHE_ENTRIES = 4096
ROUNDED_ID_MESSAGE = "must be a string, or an integer that was not rounded"
PRIVATE_TEXT_CHARACTERS = frozenset(PRIVATE_TEXT_MARKERS)
ISO_TIME_PATTERN = re.compile(r"20\d\d-\d\d-\d\d[T ][0-2]\d:\d\d:\d\d(\.\d{1,9})?(Z|[+-][01]\d:[0-5]\d)?")
# Unix times in seconds, milliseconds, microseconds and nanoseconds. A compact date such as 20240501120000 has none of
# these lengths.
EPOCH_DIGIT_COUNTS = (10, 13, 16, 19)
MICROSECOND_DIGIT_COUNT = 16


class FieldReader:
    """Parses the raw JSON values of one field.

    `parse_column` parses a Series of strings. `fast_path` parses one value, or returns None to defer to `parse_column`.
    Both return a ValueError, and do not raise it, for an invalid value.
    """

    def __init__(
        self, parse_column: Callable[[pl.Series], Iterable[Any]], fast_path: Callable[[Any], Any] = lambda _: None
    ) -> None:
        self._parse_column = parse_column
        self._fast_path = fast_path
        self._cache: dict[str, Any] = {}

    def read(self, raw_value: Any) -> Any:
        """Return the parsed `raw_value`, None if it is missing, or a ValueError that describes the expected format."""
        if type(raw_value) is str and raw_value in self._cache:
            return self._cache[raw_value]
        if raw_value is None or raw_value != raw_value:  # the second test is true for NaN
            return None
        value = self._try_fast_path(raw_value)
        if value is not None:
            return value
        self.prefetch_values([raw_value])
        return self._cache[_to_text(raw_value)]

    def prefetch_values(self, raw_values: list[Any]) -> None:
        """Parse and cache the `raw_values` that have no fast path, in one call to the column parser."""
        if len(self._cache) > MAX_CACHE_ENTRIES and any(_to_text(value) not in self._cache for value in raw_values):
            self._cache.clear()
        texts = {_to_text(value) for value in raw_values if value is not None and self._try_fast_path(value) is None}
        uncached_texts = [text for text in texts if text not in self._cache]
        if uncached_texts:
            parsed_values = self._parse_column(pl.Series(uncached_texts))
            self._cache.update(zip(uncached_texts, parsed_values, strict=True))

    def _try_fast_path(self, raw_value: Any) -> Any:
        if isinstance(raw_value, (dict, list)) or (type(raw_value) is str and len(raw_value) > MAX_TEXT_LENGTH):
            return ValueError(f"must be a number, or a string of at most {MAX_TEXT_LENGTH} characters")
        return self._fast_path(raw_value)


def make_id_reader(null_tokens: frozenset[str] = NULL_ID_TOKENS) -> FieldReader:
    """Return a reader of user, account or message ids, which treats `null_tokens` as missing."""

    def parse_column(texts: pl.Series) -> pl.Series:
        return parse_ids(texts, SOURCE_NAME, null_tokens=null_tokens)

    return FieldReader(parse_column, partial(_parse_simple_id, null_tokens))


def make_item_reader() -> FieldReader:
    """Return a reader of item ids, which scrubs personal data from them."""

    def parse_column(texts: pl.Series) -> pl.Series:
        return scrub_private_values(parse_ids(texts, SOURCE_NAME), scrub_id)[0]

    return FieldReader(parse_column, _parse_simple_item)


def make_label_reader() -> FieldReader:
    """Return a reader of a categorical attribute, which scrubs personal data from it."""

    def parse_column(texts: pl.Series) -> pl.Series:
        return scrub_private_values(parse_labels(texts, SOURCE_NAME))[0]

    return FieldReader(parse_column, _parse_simple_label)


def make_time_reader(plan: ReadPlan, timezone: str) -> FieldReader:
    """Return a reader of times, as Unix time in microseconds. A time without an offset is in `timezone`."""

    def parse_column(texts: pl.Series) -> list[int | ValueError]:
        error = ValueError("must be a time like 2024-10-26T08:14:05Z, or seconds or milliseconds since 1970")
        return [error if time_us is None else time_us for time_us in parse_times(texts, plan).to_physical()]

    return FieldReader(parse_column, partial(_parse_simple_time, timezone))


def make_number_reader(plan: ReadPlan, column: str) -> FieldReader:
    """Return a reader of numbers, which uses the decimal mark that `plan` has for `column`."""

    def parse_column(texts: pl.Series) -> pl.Series:
        return parse_values(texts, plan, column).clip(-MAX_ABSOLUTE_VALUE, MAX_ABSOLUTE_VALUE)

    return FieldReader(parse_column, _parse_simple_number)


def make_event_name_reader(vendor: Vendor) -> FieldReader:
    """Return a reader of normalized event names. An event that `vendor` ignores gets the name IGNORED_EVENT."""

    def parse_column(texts: pl.Series) -> list[str | None]:
        raw_names = parse_labels(texts, SOURCE_NAME).to_frame("event").with_row_index()
        cleaned_names = dict(clean_event_names(raw_names.drop_nulls(), vendor, Counter(), Counter()).rows())
        return [
            raw_name and normalize_event_name(cleaned_names.get(index, IGNORED_EVENT))
            for index, raw_name in raw_names.rows()
        ]

    return FieldReader(parse_column)


def _parse_simple_id(null_tokens: frozenset[str], raw_value: Any) -> str | ValueError | None:
    if isinstance(raw_value, float):
        is_inexact = abs(raw_value) >= MAX_EXACT_FLOAT_ID or raw_value % 1
        return ValueError(ROUNDED_ID_MESSAGE) if is_inexact else None
    text = _to_text(raw_value)
    if "+" in text and re.match(ROUNDED_ID_PATTERN, text.strip()):
        return ValueError(ROUNDED_ID_MESSAGE)
    is_normalized = text == text.strip() and text not in null_tokens and not text.endswith(".0")
    return text if is_normalized else None


def _parse_simple_item(raw_value: Any) -> str | ValueError | None:
    item = _parse_simple_id(NULL_ID_TOKENS, raw_value)
    if isinstance(item, str) and not PRIVATE_TEXT_CHARACTERS.isdisjoint(item):
        return scrub_id(item)
    return item


def _parse_simple_label(raw_value: Any) -> str | None:
    if not isinstance(raw_value, str) or raw_value != raw_value.strip() or raw_value in NULL_TOKENS:
        return None
    return raw_value if PRIVATE_TEXT_CHARACTERS.isdisjoint(raw_value) else None


def _parse_simple_time(timezone: str, raw_value: Any) -> int | None:
    """Parse an ISO 8601 time, or a Unix time between 1e9 and 4e9 seconds (the years 2001 to 2096)."""
    text = str(raw_value)
    if len(text) in EPOCH_DIGIT_COUNTS and text.isascii() and text.isdigit() and text[0] in "123":
        return int(text.ljust(MICROSECOND_DIGIT_COUNT, "0")[:MICROSECOND_DIGIT_COUNT])
    if isinstance(raw_value, float) and 1e9 < raw_value < 4e9:
        return round(raw_value * SECOND)
    if not ISO_TIME_PATTERN.fullmatch(text):
        return None
    try:
        return to_microseconds(datetime.fromisoformat(text), timezone)
    except ValueError:
        return None


def _parse_simple_number(raw_value: Any) -> float | None:
    if isinstance(raw_value, int | float) and abs(raw_value) < MAX_ABSOLUTE_VALUE:
        return float(raw_value)
    return None


def _to_text(raw_value: Any) -> str:
    return str(raw_value).lower() if isinstance(raw_value, bool) else str(raw_value)
