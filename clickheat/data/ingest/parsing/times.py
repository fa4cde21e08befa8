"""Parse time columns to UTC, inferring the epoch unit and the order of day and month from all files of an export.

>>> raw_times = pl.Series(["13/03/2024 9:05 PM", "2024-03-14T10:00:00+02:00"])
>>> (times,), date_order = parse_time_columns([("a.csv", raw_times)], "UTC")
>>> times.dt.to_string("%d %b %H:%M").to_list(), date_order
(['13 Mar 21:05', '14 Mar 08:00'], 'dmy')
"""

import zoneinfo
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import polars as pl

from clickheat.core.durations import SECOND
from clickheat.core.errors import ClickheatError
from clickheat.data.ingest.events import TIME_DTYPE
from clickheat.data.ingest.parsing.date_order import resolve_date_order
from clickheat.data.ingest.parsing.decisions import ParsingDecisions
from clickheat.data.ingest.parsing.numbers import parse_numeric_column
from clickheat.data.ingest.parsing.series import (
    cast_to_text,
    coalesce_series,
    make_null_series,
    nullify_unless,
    parse_labels,
)
from clickheat.data.ingest.parsing.time_text import (
    ACCESS_LOG_TIME_FORMATS,
    ISO_FORMATS,
    localize_times,
    nullify_out_of_range,
    parse_regional_times,
    parse_with_formats,
    sample_non_null,
)
from clickheat.data.ingest.privacy import quote_value

UNITS_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
# 1973 to 2128. An epoch has the unit that puts it in this range, or else the export's most common unit.
PLAUSIBLE_EPOCH_SECONDS = (10**8, 5 * 10**9)
MAX_EARLY_TIME_US = 631_152_000 * SECOND  # 1990
SERIAL_DATE_RANGE = (20_000, 70_000)  # 1954 to 2091 as spreadsheet serial dates, which count days
COLUMN_SAMPLE_SIZE = 1000

NUMBER_PATTERN = r"^\s*-?\d[\d,' ]*([.,]\d+)?([eE]\+?\d+)?\s*$"
ROUNDED_EPOCH_PATTERN = r"^\d([.,]\d{1,7})?[eE]\+[01]?\d$"  # 1.74199E+12
_MONTH = "(0[1-9]|1[0-2])"
_DAY = r"(0[1-9]|[12]\d|3[01])"
_HOUR = r"([01]\d|2[0-3])"
# 20241026, 2024102608, 202410260814, 20241026081405 and 20241026081405123.
COMPACT_DATE_PATTERN = rf"^\s*(19|20)\d\d{_MONTH}{_DAY}( ?{_HOUR}([0-5]\d([0-5]\d(\.\d+|\d{{3}})?)?)?)?\s*$"
# 241026, 2410260814, 261024, 26102024 and 10262024081405. As epochs, these would be decades off.
AMBIGUOUS_COMPACT_DATE_PATTERN = (
    rf"^\s*((2\d{_MONTH}{_DAY}|[0-3]?\d[0-3]\d20[0-3]\d)({_HOUR}([0-5]\d){{1,2}})?|[0-3]\d{_MONTH}2\d)\s*$"
)
# Excel stores a time without a date on its day zero, and pandas writes a timedelta with its days.
TIME_OF_DAY_PREFIX_PATTERN = r"^(1899-12-3\d |0 days )"
# 01:30:00, 3 days 04:00:00, 90s, Day 3, W12 and PT5M.
RELATIVE_TIME_PATTERN = (
    r"(?i)^([+-]?\d+:\d\d(:[\d.]+)?$|[+-]?[\d.]+ ?(w|weeks?|d|days?|h|hours?|m|min\w*|s|sec\w*|ms)\b"
    r"|(day|week|month|[dwt])[ _+-]*\d+$|PT?[\d.]+[WDHMS])"
)


def validate_timezone(timezone: str | None) -> str:
    """Return the name that Polars uses for `timezone`, or "UTC" for None. Raise an error if it is unknown."""
    name = timezone or "UTC"
    try:
        zoneinfo.ZoneInfo(name)
        return pl.Series(dtype=TIME_DTYPE).dt.convert_time_zone(name).dtype.time_zone  # type: ignore[attr-defined]
    except KeyError, ValueError, OSError, pl.exceptions.PolarsError:
        raise ClickheatError(
            f"{timezone!r} is not a time zone. Set --timezone to an IANA name such as Europe/Berlin."
        ) from None


@dataclass(frozen=True)
class TimeColumn:
    """A partly parsed time column. Its values are partitioned by the information that is needed to parse them."""

    times_us: pl.Series  # parsed values: datetimes, ISO 8601 text, and epochs whose magnitude determines their unit
    unit_counts: Counter[str]  # epoch unit -> number of epochs whose magnitude determines that unit
    epochs: pl.Series  # all numeric values; those that are null in `times_us` need a default unit
    text: pl.Series  # the remaining values, which may need the order of day and month
    timezone: str

    @classmethod
    def from_raw_values(cls, values: pl.Series, origin: str, timezone: str, compact_dates: bool) -> Self:
        """Partition `values`. If `compact_dates` is true, a number such as 20241026 is a date instead of an epoch."""
        times_us = epochs = text = make_null_series(len(values), pl.Null)
        if values.dtype == pl.Date or isinstance(values.dtype, pl.Datetime):
            times_us = _convert_datetimes(values, timezone)
        elif values.dtype.is_numeric() and not compact_dates:
            epochs = values.cast(pl.Int64, strict=False) if values.dtype.is_integer() else parse_numeric_column(values)
        else:
            raw_text = cast_to_text(values, origin)
            times_us = parse_with_formats(raw_text, ISO_FORMATS, timezone)
            if times_us.count() < raw_text.count():
                unparsed_text = nullify_unless(raw_text, times_us.is_null()) if times_us.count() else raw_text
                epochs, text = _split_epochs_from_text(unparsed_text, compact_dates)

        times_by_unit = _convert_plausible_epochs(epochs)
        unit_counts = Counter({unit: unit_times.count() for unit, unit_times in times_by_unit.items()})
        non_empty_columns = [column for column in (times_us, *times_by_unit.values()) if column.count()]
        return cls(coalesce_series(non_empty_columns or [times_us]), unit_counts, epochs, text, timezone)

    def count_small_epochs(self) -> Counter[str]:
        """Count the positive epochs of unknown unit.

        Those in `SERIAL_DATE_RANGE` count as "days". The others count as "relative": they indicate that the export
        measures time from an arbitrary origin.
        """
        if self.unit_counts.total() == self.epochs.count():
            return Counter()
        small_epochs = self.epochs.filter(self.times_us.is_null() & (self.epochs > 0))
        serial_date_count = int(small_epochs.is_between(*SERIAL_DATE_RANGE).sum())
        return Counter(days=serial_date_count, relative=len(small_epochs) - serial_date_count)

    def count_origins(self) -> Counter[str]:
        """Count the numbers that are `no_epoch` in any unit, the `early` epochs, and the `other` values."""
        no_epoch_count = self.epochs.count() - self.unit_counts.total()
        early_count = int((self.times_us < MAX_EARLY_TIME_US).sum()) if self.unit_counts.total() else 0
        other_count = self.times_us.count() + self.text.count() - early_count
        return Counter(no_epoch=no_epoch_count, early=early_count, other=other_count)

    def parse_microseconds(
        self, date_order: str | None, default_unit: str | None, is_relative: bool = False
    ) -> pl.Series:
        """Return all values as microseconds since the epoch.

        `default_unit` applies to epochs whose magnitude does not determine their unit. Epochs in `SERIAL_DATE_RANGE`
        become null, unless `is_relative` indicates that the export measures time from an arbitrary origin.
        """
        columns = [self.times_us.cast(pl.Int64)]
        if self.unit_counts.total() < self.epochs.count():
            epochs = self.epochs
            if not is_relative:
                epochs = nullify_unless(epochs, ~epochs.is_between(*SERIAL_DATE_RANGE))
            columns.append(_convert_epochs(epochs, default_unit or "s"))
        if self.text.count():
            columns.append(parse_regional_times(self.text, self.timezone, date_order))
        return coalesce_series(columns).alias("time")


def parse_time_columns(
    columns: Sequence[tuple[str, pl.Series]],
    timezone: str,
    date_order: str | None = None,
    default_unit: str | None = None,
    decisions: ParsingDecisions | None = None,
) -> tuple[list[pl.Series], str | None]:
    """Parse `columns`, which holds the origin and the raw times of each file. Invalid values become null.

    Return the parsed columns and the order of day and month. That order and the epoch unit are inferred from all
    files together, and recorded in `decisions`. A date that contradicts `date_order` is an error, whereas
    `default_unit` applies only if no epoch determines a unit. Relative times are parsed as if their origin were 1970,
    so the caller must check the decision "time_origin" of all chunks.
    """
    decisions = decisions or ParsingDecisions()
    time_columns = [_partition_column(values, origin, timezone) for origin, values in columns]

    text_columns = [
        (origin, time_column.text)
        for (origin, _), time_column in zip(columns, time_columns, strict=True)
        if time_column.text.count()
    ]
    date_order = resolve_date_order(text_columns, date_order, decisions)

    if any(time_column.epochs.count() for time_column in time_columns):
        unit_counts = sum((time_column.unit_counts for time_column in time_columns), Counter[str]())
        default_unit = decisions.resolve_decision("epoch_unit", unit_counts) or default_unit

    decisions.resolve_decision("time_origin", sum(map(TimeColumn.count_origins, time_columns), Counter()))
    small_epoch_counts = [time_column.count_small_epochs() for time_column in time_columns]
    is_relative = False
    if any(small_epoch_counts):
        is_relative = decisions.resolve_decision("clock", sum(small_epoch_counts, Counter())) == "relative"
    if not is_relative:
        for (origin, values), counts in zip(columns, small_epoch_counts, strict=True):
            _reject_serial_dates(values, counts["days"], origin)

    parsed_columns = [
        time_column.parse_microseconds(date_order, default_unit, is_relative).cast(TIME_DTYPE)
        for time_column in time_columns
    ]
    return parsed_columns, date_order


def parse_log_times(text: pl.Series, timezone: str) -> pl.Series:
    """Parse the access log timestamps in `text`, with null for invalid ones. `timezone` is the default time zone."""
    # A busy server writes many consecutive lines with the same timestamp, which is parsed once.
    run_indices = text.rle_id()
    run_text = text.filter(run_indices.diff().fill_null(1) > 0)
    times_us = parse_with_formats(run_text, ACCESS_LOG_TIME_FORMATS, timezone)
    if not times_us.count():
        times_us = parse_with_formats(run_text, ISO_FORMATS, timezone)
    return times_us.cast(TIME_DTYPE).gather(run_indices)


def format_time_of_day(values: pl.Series, origin: str) -> pl.Series:
    """Return `values`, which are text, times or durations since midnight, as text such as 08:14:05."""
    if isinstance(values.dtype, pl.Duration):
        datetimes = values.dt.total_microseconds().cast(pl.Datetime("us"))
        # A duration outside 0 to 24 hours keeps its date, and is therefore reported as invalid.
        return datetimes.dt.to_string("%Y-%m-%d %H:%M:%S%.f").str.strip_prefix("1970-01-01 ")
    if values.dtype == pl.Time:
        return values.dt.to_string("%H:%M:%S%.f")
    return parse_labels(values, origin).str.replace(TIME_OF_DAY_PREFIX_PATTERN, "")


def join_date_and_time(dates: pl.Series, times_of_day: pl.Series, origin: str) -> pl.Series:
    """Return the text of `dates`, without any midnight that follows them, joined with `times_of_day`."""
    date_text = parse_labels(dates, origin).str.replace(r"[ T]0?0:00(:00.*)?$", "")
    return date_text + " " + format_time_of_day(times_of_day, origin)


def check_parsed_times(origin: str, raw_times: pl.Series, times: pl.Series, max_invalid_count: int = 0) -> None:
    """Raise an error if more than `max_invalid_count` non-empty `raw_times`, or all of them, are null in `times`."""
    if not times.has_nulls():
        return
    invalid_values = parse_labels(raw_times.filter(times.is_null()), origin).drop_nulls()
    allowed_count = max_invalid_count if times.count() else 0
    if len(invalid_values) > allowed_count:
        if invalid_values.str.contains(RELATIVE_TIME_PATTERN).all():
            raise make_relative_time_error(origin, raw_times.name, f"values such as {quote_value(invalid_values[0])}")
        raise ClickheatError(
            f"{origin}: column {raw_times.name!r} holds {quote_value(invalid_values[0])}, which is not a date and time "
            f"({len(invalid_values):,} of {len(raw_times):,} rows). Write times like 2024-10-26 08:14:05, "
            "with any time zone like +02:00 or [Europe/Berlin], or name another column with --time."
        )


def make_relative_time_error(
    origin: str, column: str, content: str = "numbers that are not Unix timestamps, such as day numbers or offsets"
) -> ClickheatError:
    """Return the error for a time `column` whose values, which `content` describes, have no known origin."""
    return ClickheatError(
        f"{origin}: column {column!r} holds relative times instead of dates: {content}. Add them to their start date "
        "(any date, if it is unknown) and write times like 2024-10-26 08:14:05, in the events and in every other "
        "table. If another column of the events holds dates, name it with --time."
    )


def _partition_column(values: pl.Series, origin: str, timezone: str) -> TimeColumn:
    """Build a `TimeColumn`, using a sample of `values` to detect compact dates and rounded epochs."""
    if isinstance(values.dtype, pl.Duration):
        raise make_relative_time_error(origin, values.name, "durations")
    compact_dates = False
    if not values.dtype.is_temporal():
        sample = cast_to_text(sample_non_null(values, COLUMN_SAMPLE_SIZE), origin)
        _reject_rounded_epochs(sample, origin)
        compact_dates = _has_majority_match(sample, COMPACT_DATE_PATTERN)
        if not compact_dates:
            _reject_ambiguous_compact_dates(sample, origin)
    return TimeColumn.from_raw_values(values, origin, timezone, compact_dates)


def _reject_rounded_epochs(sample: pl.Series, origin: str) -> None:
    if _has_majority_match(sample, ROUNDED_EPOCH_PATTERN):
        raise ClickheatError(
            f"{origin}: column {sample.name!r} holds {quote_value(sample[0])}: a spreadsheet rounded the times. "
            "Export the data again with that column as text."
        )


def _reject_ambiguous_compact_dates(sample: pl.Series, origin: str) -> None:
    if len(sample) and sample.str.contains(AMBIGUOUS_COMPACT_DATE_PATTERN).all():
        raise ClickheatError(
            f"{origin}: column {sample.name!r} holds {quote_value(sample[0])}, which is ambiguous: a date without "
            "separators must start with a four-digit year. Write times like 2024-10-26 08:14:05 or 20241026081405."
        )


def _reject_serial_dates(values: pl.Series, serial_date_count: int, origin: str) -> None:
    """Raise an error if `serial_date_count` exceeds 1% of `values`."""
    if serial_date_count > len(values) // 100:
        raise ClickheatError(
            f"{origin}: column {values.name!r} holds five-digit numbers, which may be a spreadsheet's day numbers "
            "or relative times. Format the column as dates and times, or add the start date to it."
        )


def _has_majority_match(sample: pl.Series, pattern: str) -> bool:
    return sample.str.contains(pattern).sum() * 2 > len(sample)


def _convert_datetimes(values: pl.Series, timezone: str) -> pl.Series:
    """Convert the Date or Datetime `values` to microseconds since the epoch. `timezone` applies to naive values."""
    if getattr(values.dtype, "time_zone", None):
        return nullify_out_of_range(values.dt.epoch("us"))
    return nullify_out_of_range(localize_times(values.cast(pl.Datetime("us")), timezone))


def _split_epochs_from_text(text: pl.Series, compact_dates: bool) -> tuple[pl.Series, pl.Series]:
    """Return the epochs in `text` as numbers, and the remaining values as text."""
    if text.str.contains(":", literal=True).all():  # fast path: a value with a time of day is not an epoch
        return make_null_series(len(text), pl.Int64), text
    candidates = nullify_unless(text, ~text.str.contains(COMPACT_DATE_PATTERN)) if compact_dates else text
    epochs = candidates.cast(pl.Int64, strict=False)
    if epochs.count() == text.count():
        return epochs, text.clear()
    numeric_mask = candidates.str.contains(NUMBER_PATTERN)
    if numeric_mask.sum() > epochs.count():
        epochs = parse_numeric_column(nullify_unless(candidates, numeric_mask))
    return epochs, nullify_unless(text, epochs.is_null())


def _convert_plausible_epochs(epochs: pl.Series) -> dict[str, pl.Series]:
    """Map each unit to the `epochs` that it puts within `PLAUSIBLE_EPOCH_SECONDS`, in microseconds."""
    min_epoch = epochs.min() or 0
    max_epoch = epochs.max() or 0
    times_by_unit = {}
    for unit, units_per_second in UNITS_PER_SECOND.items():
        lower_bound, upper_bound = (seconds * units_per_second for seconds in PLAUSIBLE_EPOCH_SECONDS)
        if min_epoch <= upper_bound and max_epoch >= lower_bound:  # type: ignore[operator]
            plausible_epochs = nullify_unless(epochs, epochs.is_between(lower_bound, upper_bound))
            times_by_unit[unit] = _convert_epochs(plausible_epochs, unit)
    return times_by_unit


def _convert_epochs(epochs: pl.Series, unit: str) -> pl.Series:
    """Convert `epochs` from `unit` to microseconds."""
    if epochs.dtype.is_float():
        times_us = epochs * (SECOND / UNITS_PER_SECOND[unit])
        return nullify_out_of_range(times_us.round().cast(pl.Int64, strict=False))
    if unit == "ns":
        return epochs // 1000
    microseconds_per_unit = SECOND // UNITS_PER_SECOND[unit]
    return nullify_out_of_range(epochs, microseconds_per_unit) * microseconds_per_unit
