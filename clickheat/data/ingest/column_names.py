"""Infer the user, time, event and item columns of a table that has none of the names in `GENERIC_TABLE`.

Each column has tiers of candidates. The first non-empty tier decides, and a tier with several candidates is an error.

>>> split_words("InvoiceDate"), split_words("Customer ID")
(['invoice', 'date'], ['customer', 'id'])
"""

import re
from collections.abc import Iterable, Iterator

import polars as pl

from clickheat.core.durations import DAY
from clickheat.core.errors import ClickheatError
from clickheat.data.ingest.containers.table_sources import TableSource
from clickheat.data.ingest.parsing.series import parse_labels
from clickheat.data.ingest.parsing.times import format_time_of_day, parse_time_columns
from clickheat.data.ingest.privacy import quote_value

# The patterns for names match the result of `_normalize_name`.
_ID = "(id|uuid|guid|key|code|no|nbr|num|number)"
_USER = (
    "(user|customer|cust|client|visitor|member|account|player|gamer|student|learner|subscriber|listener|reader|viewer"
    "|reviewer|buyer|shopper|guest|patient|donor|rider|passenger|borrower|employee|person|household)"
)
# In order of precedence: a product before its variant, and a unit of content before its collection.
_ITEM_TIERS = (
    "(item|product|prod|sku|stock|article)",
    "(track|song|video|movie|film|episode|book|story|news|post|content|lesson|exercise|question|problem|listing|recipe)",
    "(course|album|show|podcast|game|hotel|restaurant|business)",
)
_ITEM_PREFIX = "((click|clicked|event|view|viewed|played|watched) )?"
_EVENT = "(event|action|activity|behaviou?r|interaction|verb)"
NAME_PATTERNS_BY_COLUMN = {
    "user": (f"{_USER} ?{_ID}|id ?{_USER}|msno", f"{_USER}( ?name)?", f".+ {_USER} ?{_ID}"),
    "item": (*(f"{_ITEM_PREFIX}{noun} ?{_ID}|id ?{noun}" for noun in _ITEM_TIERS), "asin|isbn|id site"),
    "event": (f"(user )?{_EVENT}( ?(type|name|kind))?", f"{_EVENT} ?(code|type id)"),
}
TIME_NAME_PATTERN = (
    r"(.*(timestamp|datetime|date|time)|(.+ )?(ts|dt|dat|tstamp|epoch)|.+ (at|on))( (utc|local|unix|epoch|s|ms|us|ns))*"
    r"|(date|time|timestamp) .+|as of"
)
# Times that describe the user, the label or the export, instead of the event.
OTHER_TIME_PATTERN = (
    r"\b(birth\w*|dob|sign ?up|signed up|(un)?regist\w+|join\w*|since|expir\w+|due|first|last|next|label|updated?"
    r"|modified|load\w*|ingest\w*|export\w*)\b"
)
PERIOD_NAME_PATTERN = r".*\b(day|week|month|hour|minute|second|elapsed|offset)s?\b.*"

TIME_OF_DAY_PATTERN = r"^\d{1,2}(:\d\d|\.\d\d\.\d\d$)"
SEPARATED_DATE_PATTERN = r"^(\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\w{1,3}[-/.]\d{4})([ T]|$)"
TEXT_DATE_PATTERN = r"^\d{1,4}[-/.]\w{1,3}[-/.]\d\d?|[A-Za-z]{3}.*\b(19|20)\d\d\b"
NUMERIC_DATE_PATTERN = r"^((19|20)\d{6}|[6-9]\d{8}(\d{3})*|[12]\d{9,18})(\.\d+)?$"  # a compact date or an epoch
DATE_ONLY_PATTERN = r"^(\d+[-/.]\w+[-/.]\d+|20\d{6})$"


def infer_column(source: TableSource, column: str) -> str | None:
    """Return the column of `source` that holds `column`, which is "user", "time", "event" or "item", or None."""
    names = _list_flat_columns(source)
    tiers: Iterable[list[str]]
    if column == "time":
        tiers = _iter_time_tiers(source, names)
    else:
        tiers = (_match_names(names, pattern) for pattern in NAME_PATTERNS_BY_COLUMN[column])
    candidates = next(filter(None, tiers), [])
    if len(candidates) > 1:
        raise ClickheatError(
            f"{source.origin} has several columns that could be the {column} column: "
            f"{', '.join(map(quote_value, candidates))}. Rename one to {column!r} or, in the events, name it with "
            f"--{column}."
        )
    if candidates and column == "time":
        return _find_time_of_day_column(source, candidates[0]) or candidates[0]
    return candidates[0] if candidates else None


def find_date_column(source: TableSource, time_column: str) -> str | None:
    """Return the date column that is named like `time_column`, or else the only date column, or None."""
    names = _match_names(_exclude_other_times(_list_flat_columns(source)), ".+ date")
    only_name = names[0] if len(names) == 1 else None
    return _find_sibling_column(source, time_column, "time", "date") or only_name


def find_timestamp_column(source: TableSource, date_column: str) -> str | None:
    """Return the only column that has the dates of `date_column` with a time of day, if `date_column` has none."""
    names = [name for name in _list_flat_columns(source) if name != date_column]
    candidates = _match_names(_exclude_other_times(names), TIME_NAME_PATTERN)
    if not (candidates and _has_values(source, date_column, DATE_ONLY_PATTERN)):
        return None
    matches = [name for name in candidates if _has_times_on_dates(source, name, date_column)]
    return matches[0] if len(matches) == 1 else None


def split_words(name: str) -> list[str]:
    """Return the words of the column `name`, in lower case."""
    return re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


def _normalize_name(name: str) -> str:
    return " ".join(split_words(name))


def _list_flat_columns(source: TableSource) -> list[str]:
    return [name for name in source.columns if not source.is_nested(name)]


def _match_names(names: list[str], pattern: str) -> list[str]:
    return [name for name in names if re.fullmatch(pattern, _normalize_name(name))]


def _exclude_other_times(names: list[str]) -> list[str]:
    return [name for name in names if not re.search(OTHER_TIME_PATTERN, _normalize_name(name))]


def _iter_time_tiers(source: TableSource, names: list[str]) -> Iterator[list[str]]:
    """Yield the tiers of time columns. The last ones hold no dates, so that parsing reports what they do hold."""
    event_names = _exclude_other_times(names)
    time_names = _match_names(event_names, TIME_NAME_PATTERN)
    date_pattern = f"{TEXT_DATE_PATTERN}|{NUMERIC_DATE_PATTERN}"
    dated_names = [name for name in time_names if _has_values(source, name, date_pattern)]
    yield [name for name in dated_names if name not in source.partition_values and _normalize_name(name) != "dt"]
    yield dated_names
    period_names = _match_names(names, PERIOD_NAME_PATTERN)
    yield [name for name in _exclude_other_times(period_names) if _has_values(source, name, date_pattern)]
    yield [name for name in event_names if _has_values(source, name, SEPARATED_DATE_PATTERN)]
    yield time_names
    yield period_names[:1]


def _has_values(source: TableSource, column: str, pattern: str) -> bool:
    """Return whether most values in the first rows of `column` match `pattern`."""
    sample = source.sample_field(column)
    if not (sample.dtype.is_numeric() or sample.dtype in (pl.String, pl.Categorical, pl.Enum, pl.Date, pl.Datetime)):
        return False
    sample = parse_labels(sample, source.origin).drop_nulls()
    return sample.str.contains(pattern).sum() * 2 > len(sample)


def _find_sibling_column(source: TableSource, column: str, word: str, sibling_word: str) -> str | None:
    sibling_words = [sibling_word if other_word == word else other_word for other_word in split_words(column)]
    matches = (name for name in _list_flat_columns(source) if name != column and split_words(name) == sibling_words)
    return next(matches, None)


def _find_time_of_day_column(source: TableSource, date_column: str) -> str | None:
    """Return the column of times of day that is named like `date_column`, or None."""
    column = _find_sibling_column(source, date_column, "date", "time")
    if (
        column
        and format_time_of_day(source.sample_field(column), source.origin).str.contains(TIME_OF_DAY_PATTERN).any()
    ):
        return column
    return None


def _has_times_on_dates(source: TableSource, time_column: str, date_column: str) -> bool:
    """Return whether, in the first rows, `time_column` has times of day on the dates of `date_column` in any zone."""
    try:
        columns = [(source.origin, source.sample_field(name)) for name in (time_column, date_column)]
        (times, dates), _ = parse_time_columns(columns, "UTC")
    except ClickheatError:
        return False
    offsets_us = times.to_physical() - dates.to_physical()
    is_on_date = offsets_us.is_between(-DAY * 14 // 24, DAY * 36 // 24).fill_null(False)
    return is_on_date.sum() == dates.count() and (offsets_us % DAY != 0).any()
