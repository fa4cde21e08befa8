"""Infer the order of day, month and year in numeric dates such as 04/03/25."""

from collections import Counter

import polars as pl

from clickheat.core.errors import ClickheatError
from clickheat.data.ingest.parsing.decisions import ParsingDecisions
from clickheat.data.ingest.parsing.time_text import NUMERIC_DATE_PATTERN, TWO_DIGIT_DATE_PATTERN, parse_regional_times
from clickheat.data.ingest.privacy import quote_value

ISO_DATE_PATTERN = r"^(\d{4})-(\d\d)-(\d\d)"

type OriginColumns = list[tuple[str, pl.Series]]  # the origin and a text column of each file


class AmbiguousDateError(ClickheatError):
    """No date determines the order of day, month and year. Another chunk of the export may determine it."""


def resolve_date_order(columns: OriginColumns, required_order: str | None, decisions: ParsingDecisions) -> str | None:
    """Return the order of the dates in `columns`, and record it in `decisions`. It is None if no date depends on it."""
    if required_order not in (None, "dmy", "mdy", "ymd"):
        raise ClickheatError(
            f"--dates must be dmy (day first), mdy (month first) or ymd (year first), not {required_order!r}."
        )
    date_order = required_order
    if required_order != "ymd":
        date_columns = [(origin, _list_distinct_dates(text)) for origin, text in columns]
        if not required_order:
            _check_year_position(date_columns, decisions)
        date_order = _infer_date_order(date_columns, required_order or decisions.get_decision("dates"))
    if date_order:
        decisions.resolve_decision("dates", Counter([date_order]))
    return date_order


def restore_swapped_dates(column: pl.Series) -> pl.Series:
    """Undo a spreadsheet's swap of day and month in the text `column`, or return `column` itself if there was none.

    A spreadsheet in another locale converts only the dates whose day is at most 12, which are then read as ISO dates,
    and leaves the others as text. Such a column is unchanged only if swapping would lengthen its period.
    """
    converted_mask = column.str.contains(ISO_DATE_PATTERN)
    if not converted_mask.any() or converted_mask.all():
        return column
    converted_dates = column.filter(converted_mask).str.head(len("2024-10-26")).unique()
    text_dates = _list_distinct_dates(column.filter(column.str.contains(NUMERIC_DATE_PATTERN)))
    examples = _find_date_order_examples([("", text_dates)])
    date_orders = examples.keys() - {"ambiguous"}
    if len(date_orders) != 1 or (converted_dates.str.tail(2) > "12").any():
        return column
    text_dates = text_dates.str.extract(r"(\d+[-/.] ?\d+[-/.] ?\d+)")
    date_order = min(date_orders)

    def swap_day_and_month(dates: pl.Series) -> pl.Series:
        return dates.str.replace(ISO_DATE_PATTERN, "$1-$3-$2")

    def measure_period_us(dates: pl.Series) -> int:
        times_us = parse_regional_times(pl.concat([dates, text_dates]), "UTC", date_order).drop_nulls().to_list()
        return max(times_us, default=0) - min(times_us, default=0)

    if measure_period_us(swap_day_and_month(converted_dates)) > measure_period_us(converted_dates):
        return column
    return swap_day_and_month(column)


def _list_distinct_dates(text: pl.Series) -> pl.Series:
    """Return the sorted distinct prefixes of `text` that contain the date."""
    dates = text.str.head(len("26/10/2024")).unique()
    if not dates.str.contains(r"^\d").all():  # a weekday or spaces precede the date
        dates = text.str.strip_chars().str.head(20).str.split_exact(":", 0).struct[0].unique()
    return dates.drop_nulls().sort().alias(text.name)


def _check_year_position(date_columns: OriginColumns, decisions: ParsingDecisions) -> None:
    """Raise an error if the dates with two-digit years are more plausible with the year first than with it last."""
    date_counts = Counter[str]()
    example = ""
    for origin, dates in date_columns:
        for numbers in dates.str.extract_groups(TWO_DIGIT_DATE_PATTERN).struct.unnest().drop_nulls().rows():
            date = "/".join(numbers[:3])
            date_counts[date] += 1
            example = example or f"{origin}: column {dates.name!r} holds {date!r}"
    if date_counts and decisions.resolve_decision("year_position", date_counts) == "ambiguous":
        raise AmbiguousDateError(
            f"{example}, which is ambiguous: the two-digit year may come first or last. Pass --dates ymd (year first), "
            "--dates dmy or --dates mdy, or write dates like 2024-10-26."
        )


def _infer_date_order(columns: OriginColumns, required_order: str | None) -> str | None:
    """Return "dmy" or "mdy", or None if no date in `columns` depends on the order and `required_order` is None.

    Raise an error if the dates contradict each other or `required_order`, or if the order remains ambiguous.
    """
    examples = _find_date_order_examples(columns)
    observed_orders = examples.keys() - {"ambiguous"}
    if len(observed_orders) == 2:
        raise ClickheatError(
            f"{examples['dmy']}, with the day first, but {examples['mdy']}, with the month first. "
            "Write all dates in one format, preferably like 2024-10-26."
        )
    observed_order = min(observed_orders, default=None)
    if examples and not observed_order and not required_order:
        raise AmbiguousDateError(
            f"{examples['ambiguous']}, which is ambiguous: no date shows whether the day or the month comes first. "
            "Pass --dates dmy or --dates mdy, or write dates like 2024-10-26."
        )
    if required_order and observed_order and observed_order != required_order:
        raise ClickheatError(
            f"{examples[observed_order]}, but the expected date order is {required_order}. "
            f"Pass --dates {observed_order}."
        )
    return required_order or observed_order


def _find_date_order_examples(columns: OriginColumns) -> dict[str, str]:
    """Map each of "dmy", "mdy" and "ambiguous" that occurs in `columns` to a description of an example date."""
    examples: dict[str, str] = {}
    for origin, dates in columns:
        first_number = dates.str.extract(NUMERIC_DATE_PATTERN, 1).cast(pl.Int32)
        second_number = dates.str.extract(NUMERIC_DATE_PATTERN, 2).cast(pl.Int32)
        mask_by_order = {
            "dmy": (first_number > 12) & (second_number <= 12),
            "mdy": (second_number > 12) & (first_number <= 12),
            "ambiguous": first_number != second_number,
        }
        for date_order, mask in mask_by_order.items():
            if mask.any():
                example_date = dates.filter(mask)[0].rsplit(" ", 1)[0]
                examples.setdefault(date_order, f"{origin}: column {dates.name!r} holds {quote_value(example_date)}")
    return examples
