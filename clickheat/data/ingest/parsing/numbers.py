"""Parse numeric columns that may contain currency symbols, thousands separators and decimal commas.

>>> parse_numeric_column(pl.Series(["1.234,50 €", "2,5", "1,234", "n/a"]), ".").to_list()
[1234.5, 2.5, 1234.0, None]
"""

from collections import Counter

import polars as pl

from clickheat.data.ingest.parsing.series import nullify_unless, parse_labels

# In `1,234` and `1.234`, the separator may be a decimal mark or a thousands separator.
AMBIGUOUS_NUMBER_PATTERN = r"^[+-]?[1-9]\d{0,2}[.,]\d{3}$"
# Text that means a missing number, including the error values of spreadsheets.
MISSING_NUMBER_PATTERN = r"(?i)^(n/?a|nan|-|[+-]?inf(inity)?|#(n/a|div/0!|value!|ref!|num!|name\?|null!))$"
PATTERN_BY_DECIMAL_MARK = {
    ",": r"^[+-]?(\d*,\d+|\d{1,3}(\.\d{3})+(,\d+)?)$",
    ".": r"^[+-]?(\d*\.\d+|\d{1,3}(,\d{2,3})*,\d{3}(\.\d+)?)$",
}
DECIMAL_MARK_SAMPLE_SIZE = 1000


def parse_numeric_column(values: pl.Series, decimal_mark: str = ".") -> pl.Series:
    """Return `values` as Float64, with null for anything that is not a finite number.

    `decimal_mark` applies only to ambiguous values such as `1,234` and `1.234`.
    """
    if not (values.dtype.is_numeric() or values.dtype == pl.Boolean):
        values = values.cast(pl.String)
    numbers = values.cast(pl.Float64, strict=False)
    if values.dtype == pl.String and (decimal_mark == "," or numbers.count() < values.count()):
        distinct_values = values.drop_nulls().unique()
        distinct_numbers = _parse_formatted_numbers(distinct_values, decimal_mark)
        numbers = values.replace_strict(distinct_values, distinct_numbers, default=None).cast(pl.Float64)
    return nullify_unless(numbers, numbers.is_finite())


def is_numeric_column(values: pl.Series, origin: str) -> bool:
    """Return whether each of `values` is a number or is missing. A number with a leading zero counts as text."""
    if values.dtype.is_numeric():
        return True
    text = parse_labels(values, origin).unique().drop_nulls()
    text = text.filter(~text.str.contains(MISSING_NUMBER_PATTERN))
    has_leading_zero = text.str.contains(r"^0\d").any()
    return not (has_leading_zero or parse_numeric_column(text).has_nulls())


def find_decimal_marks(values: pl.Series) -> Counter[str]:
    """Return a count of 1 for each decimal mark that occurs unambiguously in `values`."""
    if values.dtype != pl.String:
        return Counter()
    sample_marks = _find_unambiguous_marks(values.head(DECIMAL_MARK_SAMPLE_SIZE).unique())
    if "." in sample_marks:  # a decimal comma can occur only in the values that Polars cannot cast
        values = values.filter(values.cast(pl.Float64, strict=False).is_null() & values.is_not_null())
    return Counter(sample_marks | _find_unambiguous_marks(values.unique()))


def _find_unambiguous_marks(text: pl.Series) -> set[str]:
    if text.is_empty():
        return set()
    text = _strip_symbols(text)
    text = text.filter(~text.str.contains(AMBIGUOUS_NUMBER_PATTERN))
    return {mark for mark, pattern in PATTERN_BY_DECIMAL_MARK.items() if text.str.contains(pattern).any()}


def _strip_symbols(text: pl.Series) -> pl.Series:
    """Remove currency symbols, currency codes and spaces from `text`, and rewrite `(3)`, `3-` and `−3` as `-3`."""
    text = text.str.normalize("NFKC").str.replace_all(r"^\s*[A-Z]{3}\s|[A-Z]{3}\s*$|[\p{Sc}\s'’]", "")
    return text.str.replace("−", "-").str.replace(r"^\((.*)\)$|^(\d[\d.,]*\d|\d)-$", "-$1$2")


def _parse_formatted_numbers(text: pl.Series, decimal_mark: str) -> pl.Series:
    text = _strip_symbols(text)
    # An ambiguous value is true in both masks.
    comma_mask = text.str.contains(PATTERN_BY_DECIMAL_MARK[","])
    point_mask = text.str.contains(PATTERN_BY_DECIMAL_MARK["."])
    return pl.select(
        pl.when(comma_mask if decimal_mark == "," else comma_mask & ~point_mask)
        .then(text.str.replace_all(".", "", literal=True).str.replace(",", "."))
        .when(point_mask)
        .then(text.str.replace_all(",", ""))
        .otherwise(text)
        .cast(pl.Float64, strict=False)
    ).to_series()
