"""Parse timestamps that are written as text, in ISO 8601 and common regional formats, to UTC microseconds."""

import zoneinfo
from functools import cache
from typing import NamedTuple

import polars as pl

from clickheat.core.durations import HOUR, MINUTE, SECOND
from clickheat.data.ingest.parsing.series import make_null_series, nullify_unless

MAX_TIME_US = 253_402_000_000 * SECOND  # shortly before the year 10000, where Python's datetime ends
MIN_TIME_US = -30_000_000_000 * SECOND  # about the year 1000; an earlier time is a misread two-digit year
MONTH_NAMES = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
MONTH_NUMBER_BY_NAME = {name: str(number) for number, name in enumerate(MONTH_NAMES, 1)}
TWO_DIGIT_YEAR_PIVOT = 70  # 69 is 2069, and 70 is 1970
FORMAT_SAMPLE_SIZE = 50
NUMERIC_DATE_PATTERN = r"^(?:[A-Za-z]+,? +)?(\d{1,2})[-/.] ?(\d{1,2})[-/.] ?\d{2}"  # 26/10/24, Sat 10/26/2024
TWO_DIGIT_DATE_PATTERN = r"^\s*(?:[A-Za-z]+,? +)?(\d\d)[-/.] ?(\d{1,2})[-/.] ?(\d{1,2})(\D|$)"  # 24/10/26


class TimeFormat(NamedTuple):
    """A strptime format. Polars parses these much faster than it matches `TIMESTAMP_PATTERN`."""

    pattern: str
    has_timezone: bool


ISO_FORMATS = [
    TimeFormat(f"%Y-%m-%d{separator}%H:%M:%S{fraction}{timezone}", has_timezone=bool(timezone))
    for timezone in ("", "Z", " UTC", "+00:00", "%#z")
    for separator in "T "
    for fraction in ("", "%.3f", "%.6f", "%.f")
]
ACCESS_LOG_TIME_FORMATS = [
    TimeFormat(f"%d/%b/%Y:%H:%M:%S{fraction}{timezone}", has_timezone=bool(timezone))
    for fraction in ("", "%.f")
    for timezone in (" %z", "")
]

# The general fallback. It accepts no time zone abbreviation other than UTC and GMT.
TIMESTAMP_PATTERN = (
    # An optional weekday.
    r"(?i)^(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? +)?"
    # The date: 20241026, 2024-10-26, 26/10/24 or 10/26/24, 26 Oct 2024, or Oct 26, 2024.
    r"(?:(?P<year0>\d{4})(?P<month0>\d\d)(?P<day0>\d\d)"
    r"|(?P<year1>\d{4})[-/.年] ?(?P<month1>\d{1,2}|[a-z]{3})[-/.月] ?(?P<day1>\d{1,2})[日.]?"
    r"|(?P<first_number>\d{1,2})[-/.] ?(?P<second_number>\d{1,2})[-/.] ?(?P<year2>\d{4}|\d\d)\b"
    r"|(?P<day3>\d{1,2})(?:st|nd|rd|th|\.)?[-/ ]?(?P<month3>[a-z]{3})[a-z]*\.?,?[-/ ]?(?P<year3>\d{4}|\d\d)\b"
    r"|(?P<month4>[a-z]{3})[a-z]*\.?[- ]+(?P<day4>\d{1,2})(?:st|nd|rd|th)?,?[- ]+(?P<year4>\d{4}|\d\d)\b)"
    # An optional time of day.
    r"(?:(?:,?\s+(?:at )?|[T:_])?(?P<hour>\d{1,2})[:.]?(?P<minute>\d\d)"
    r"(?:[:.]?(?P<second>\d\d)(?:[.,]?(?P<fraction>\d{1,9}))?)?\s*(?:(?P<meridiem>[ap])\.?m\b\.?)?)?"
    # An optional UTC offset.
    r"\s*(?P<utc>Z|UTC|GMT)? ?(?:(?P<offset_sign>[+-])(?P<offset_hours>\d{1,2}):?(?P<offset_minutes>\d\d)?)?"
    # An optional zone name, which applies only without an offset: [Asia/Tokyo], (Asia/Tokyo) or Asia/Tokyo.
    r"(?: UTC| ?[(\[](?P<bracketed_zone>.*)[)\]]| ?(?P<zone>[a-z]+/[\w/+-]+))?$"
)
# A date and an hour without minutes, at the start of a value: 2024102608, 20241026T08 or 2024-10-26 08.
DATE_HOUR_PATTERN = r"^(\d{8}[ T_]?\d\d|\d{4}-\d\d-\d\d[ T_]\d\d)($|[Z+ (\[])"


def nullify_out_of_range(epochs: pl.Series, microseconds_per_unit: int = 1) -> pl.Series:
    """Return `epochs` with null for times before `MIN_TIME_US` or after `MAX_TIME_US`."""
    min_epoch = MIN_TIME_US // microseconds_per_unit
    max_epoch = MAX_TIME_US // microseconds_per_unit
    return nullify_unless(epochs, epochs.is_between(min_epoch, max_epoch))


def sample_non_null(values: pl.Series, sample_size: int) -> pl.Series:
    """Return at most `sample_size` evenly spaced non-null elements of `values`."""
    values = values.drop_nulls()
    return values.gather_every(len(values) // sample_size + 1)


def localize_times(naive_times: pl.Series, timezone: str) -> pl.Series:
    """Interpret `naive_times` in `timezone`, and return microseconds since the epoch.

    At a daylight saving transition, an ambiguous time is its first occurrence, and a nonexistent time is an hour later.
    """
    if timezone == "UTC":
        return naive_times.dt.epoch("us")
    naive_times_us = nullify_out_of_range(naive_times.dt.epoch("us"))

    def localize_with_shift(shift_us: int) -> pl.Series:
        shifted_times = (naive_times_us + shift_us).cast(pl.Datetime("us"))
        return shifted_times.dt.replace_time_zone(timezone, ambiguous="earliest", non_existent="null").dt.epoch("us")

    times_us = localize_with_shift(0)
    if times_us.count() == naive_times_us.count():
        return times_us
    return times_us.fill_null(localize_with_shift(HOUR))


def parse_with_formats(text: pl.Series, formats: list[TimeFormat], timezone: str) -> pl.Series:
    """Parse `text` to microseconds since the epoch, with null for values that match none of `formats`.

    The format that matches the most values of a sample is applied first. The remaining values are parsed recursively.
    """
    sample = sample_non_null(text, FORMAT_SAMPLE_SIZE).to_frame("text")
    parsers = [
        pl.col("text").str.to_datetime(time_format.pattern, time_unit="us", strict=False, cache=False)
        for time_format in formats
    ]
    match_counts = sample.select(parser.count().alias(str(index)) for index, parser in enumerate(parsers)).row(0)
    if not max(match_counts):
        return make_null_series(len(text), pl.Int64)

    best_index = match_counts.index(max(match_counts))
    datetimes = text.to_frame("text").lazy().select(parsers[best_index]).collect().to_series()
    times_us = datetimes.dt.epoch("us") if formats[best_index].has_timezone else localize_times(datetimes, timezone)
    times_us = nullify_out_of_range(times_us)
    unparsed_indices = (datetimes.is_null() & text.is_not_null()).arg_true()
    if unparsed_indices.is_empty():
        return times_us
    return times_us.scatter(unparsed_indices, parse_with_formats(text.gather(unparsed_indices), formats, timezone))


def parse_regional_times(text: pl.Series, timezone: str, date_order: str | None) -> pl.Series:
    """Parse `text` to microseconds since the epoch, with null for values that do not match `TIMESTAMP_PATTERN`.

    `date_order` is "mdy", "ymd" or by default "dmy". `timezone` applies to values without a UTC offset or zone name.
    """
    if date_order == "ymd":
        text = text.str.replace(TWO_DIGIT_DATE_PATTERN, "20${1}-${2}-${3}${4}")
        text = nullify_unless(text, ~text.str.strip_chars().str.contains(NUMERIC_DATE_PATTERN))
    date_template = "%m{0}%d{0}%Y" if date_order == "mdy" else "%d{0}%m{0}%Y"
    common_formats = [
        TimeFormat(f"{date_template.format(separator)} {time_of_day}", has_timezone=False)
        for separator in "/.-"
        for time_of_day in ("%H:%M:%S", "%H:%M")
    ]
    times_us = parse_with_formats(text, common_formats, timezone)
    unparsed_indices = (times_us.is_null() & text.is_not_null()).arg_true()
    fallback_times_us = _parse_with_pattern(text.gather(unparsed_indices), timezone, date_order)
    return times_us.scatter(unparsed_indices, fallback_times_us)


def _parse_with_pattern(text: pl.Series, timezone: str, date_order: str | None) -> pl.Series:
    stripped_text = text.str.strip_chars().str.replace(DATE_HOUR_PATTERN, "${1}:00${2}").to_frame("text").lazy()
    groups = stripped_text.select(pl.col("text").str.extract_groups(TIMESTAMP_PATTERN)).unnest("text")
    parsed = groups.select(
        naive_time=_build_naive_time(date_order),
        offset_us=_build_utc_offset(),
        zone=pl.coalesce("bracketed_zone", "zone", pl.lit(timezone)),
    ).collect()
    times_us = parsed["naive_time"].dt.epoch("us") - parsed["offset_us"]
    local_rows = parsed.with_row_index().filter(pl.col("offset_us").is_null())
    local_rows = local_rows.filter(pl.col("zone").is_in([timezone, *_list_zone_names()]))
    for (zone,), rows in local_rows.group_by("zone"):
        times_us = times_us.scatter(rows["index"], localize_times(rows["naive_time"], zone))
    return nullify_out_of_range(times_us)


@cache
def _list_zone_names() -> list[str]:
    """Return the zone names that a value may contain. Abbreviations such as EST are excluded as ambiguous."""
    iana_names = [name for name in zoneinfo.available_timezones() if "/" in name]
    return ["UTC", "GMT", *iana_names]


def _build_naive_time(date_order: str | None) -> pl.Expr:
    """Return an expression that combines the groups of `TIMESTAMP_PATTERN` into a naive datetime."""
    day_group = "second_number" if date_order == "mdy" else "first_number"
    month_group = "first_number" if date_order == "mdy" else "second_number"

    year_groups = ("year0", "year1", "year2", "year3", "year4")
    year = _coalesce_to_integer(*year_groups)
    century = pl.when(year < TWO_DIGIT_YEAR_PIVOT).then(2000).otherwise(1900)
    year = pl.when(pl.coalesce(year_groups).str.len_chars() == 2).then(century + year).otherwise(year)
    month = pl.coalesce("month0", "month1", month_group, "month3", "month4")
    month = month.str.to_lowercase().replace(MONTH_NUMBER_BY_NAME)
    day = pl.coalesce("day0", "day1", day_group, "day3", "day4")

    meridiem = pl.col("meridiem")
    hour = _coalesce_to_integer("hour").fill_null(0)
    hour = pl.when(meridiem.is_null()).then(hour).otherwise(hour % 12 + 12 * meridiem.is_in(["p", "P"]))
    minute = _coalesce_to_integer("minute").fill_null(0)
    second = _coalesce_to_integer("second").fill_null(0)
    microsecond = pl.col("fraction").str.pad_end(6, "0").str.head(6).cast(pl.Int64, strict=False).fill_null(0)

    text = pl.format("{}-{}-{} {}:{}:{}", year, month, day, hour, minute, second)
    naive_time = text.str.to_datetime("%Y-%m-%d %H:%M:%S", time_unit="us", strict=False)
    return naive_time + pl.duration(microseconds=microsecond)


def _build_utc_offset() -> pl.Expr:
    """Return an expression for the UTC offset in microseconds, which is null if the text specifies none."""
    hours = _coalesce_to_integer("offset_hours")
    minutes = _coalesce_to_integer("offset_minutes").fill_null(0)
    magnitude = hours * HOUR + minutes * MINUTE
    numeric_offset = pl.when(pl.col("offset_sign") == "-").then(-magnitude).otherwise(magnitude)
    return pl.coalesce(numeric_offset, pl.when(pl.col("utc").is_not_null()).then(0))


def _coalesce_to_integer(*group_names: str) -> pl.Expr:
    return pl.coalesce(group_names).cast(pl.Int64, strict=False)
