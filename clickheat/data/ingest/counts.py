"""Parse the column that --count names: the number of events that each row stands for."""

import polars as pl

from clickheat.core.errors import ClickheatError
from clickheat.data.ingest.parsing.series import cast_to_text
from clickheat.data.ingest.privacy import quote_value

MAX_COUNT = 2**31 - 1


def convert_counts(raw_counts: pl.Series, numbers: pl.Series, origin: str) -> pl.Series:
    """Return `numbers`, the parsed `raw_counts`, as Int32. Raise an error unless all are non-negative integers."""
    valid_mask = (numbers.is_between(0, MAX_COUNT) & (numbers == numbers.floor())).fill_null(False)
    if valid_mask.all():
        return numbers.cast(pl.Int32)
    invalid_counts = cast_to_text(raw_counts.filter(~valid_mask), origin)
    first_value = invalid_counts[0]
    problem = f"holds {quote_value(first_value)}" if first_value else "has an empty value"
    raise ClickheatError(
        f"{origin}: column {raw_counts.name!r}, which --count names, {problem} ({len(invalid_counts):,} of "
        f"{len(raw_counts):,} rows are invalid). A count must be an integer from 0 to {MAX_COUNT:,}. Correct those "
        "rows, or name the column with --value if it holds amounts."
    )
