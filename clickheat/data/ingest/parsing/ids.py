"""Parse id columns of any dtype to text.

>>> parse_ids(pl.Series("id", ["007", " 7", "7.0", "7.10", "(not set)"]), "a.csv").to_list()
['007', '7', '7', '7.10', None]
>>> raw_ids = pl.Series("id", ["0", "guest", "NA"])
>>> parse_ids(raw_ids, "a.csv", null_tokens=NULL_USER_TOKENS).to_list()
['0', None, None]
>>> parse_ids(raw_ids, "a.csv", null_tokens=NULL_ACCOUNT_TOKENS).to_list()
[None, None, None]
>>> parse_order_ids(pl.Series(["A7", "7.0", "(not set)", "0", "9.06E+17"])).to_list()
['A7', '7', None, None, None]
"""

from collections import Counter

import polars as pl

from clickheat.core.errors import ClickheatError
from clickheat.data.ingest import privacy
from clickheat.data.ingest.parsing.series import (
    NULL_TOKENS,
    cast_to_text,
    expand_case_variants,
    find_characters,
    find_matching_indices,
    indices_to_mask,
    nullify_unless,
)

# Scientific notation, in which spreadsheets write long ids: 9.06E+17.
ROUNDED_ID_PATTERN = r"^\d+([.,]\d+)?[eE]\+\d+$"
PADDING_CHARACTERS = (" ", "\t", "\xa0")

# Text that means a missing id. Other columns keep these values: the country code NA is Namibia.
NULL_ID_TOKENS = (
    NULL_TOKENS
    | expand_case_variants("none", "n/a", "(none)", "(null)")
    | {"NA", "<NA>", "#N/A", "nan", "NaN", "NAN", "[object Object]"}
)
# Placeholders that shops and devices send for every unidentified user.
NULL_USER_TOKENS = NULL_ID_TOKENS | expand_case_variants(
    *("guest", "anonymous", "anon", "unknown", "unidentified", "not set", "not_set", "false", "true", "-", "-1"),
    *("anonymous user", "anonymous_user", "guest user", "guest_user", "not logged in", "not_logged_in", "logged_out"),
    *("00000000-0000-0000-0000-000000000000", "0" * 32),
)
# Zero is a placeholder for an account, but not for a user, because users may be numbered from 0.
NULL_ACCOUNT_TOKENS = NULL_USER_TOKENS | {"0" * digit_count for digit_count in range(1, 25)}

# Keys of `changed` in the output of `inspect --json`.
NORMALIZED_ID_REASON = "id without its padding or its .0"
PLACEHOLDER_ID_REASON = "placeholder id, such as guest, left empty"


def parse_ids(
    raw_ids: pl.Series,
    origin: str,
    changed_row_counts: Counter[str] | None = None,
    null_tokens: frozenset[str] = NULL_ID_TOKENS,
) -> pl.Series:
    """Return `raw_ids` as text, with null for `null_tokens`, and add the changed rows to `changed_row_counts`.

    Raise an error that names `origin` if the ids were rounded, because rounding merges distinct ids.
    """
    min_valid_integer = 1 if "0" in null_tokens else 0
    if raw_ids.dtype.is_integer() and (raw_ids.min() or 0) >= min_valid_integer:  # type: ignore[operator]
        return raw_ids.cast(pl.String)
    if raw_ids.dtype.is_float():
        _check_float_precision(raw_ids, origin)
    raw_text = cast_to_text(raw_ids, origin)
    text = _normalize_ids(raw_text, origin)
    null_indices = find_matching_indices(text, pl.Series(list(null_tokens)))
    ids = nullify_unless(text, ~indices_to_mask(len(text), null_indices)) if len(null_indices) else text

    if changed_row_counts is not None and text is not raw_text:
        changed_row_counts[NORMALIZED_ID_REASON] += int((ids != raw_text).sum())
    if changed_row_counts is not None and ids is not text:
        placeholder_mask = text.gather(null_indices).is_in(null_tokens - NULL_ID_TOKENS)
        changed_row_counts[PLACEHOLDER_ID_REASON] += int(placeholder_mask.sum())
    return ids


def parse_order_ids(text: pl.Series) -> pl.Series:
    """Return the order ids in `text`, with null for placeholders and rounded ids, which would merge distinct orders."""
    rounded_mask = text.str.strip_chars().str.contains(ROUNDED_ID_PATTERN)
    return parse_ids(nullify_unless(text, ~rounded_mask), "", null_tokens=NULL_ACCOUNT_TOKENS)


def _normalize_ids(text: pl.Series, origin: str) -> pl.Series:
    """Remove padding and the suffix `.0` from `text`. Return the same object if neither can occur in it."""
    present_characters = find_characters(text, (*PADDING_CHARACTERS, "+", "."))
    if not present_characters.isdisjoint(PADDING_CHARACTERS):
        text = text.str.strip_chars()
    if "+" in present_characters:
        _reject_rounded_ids(text.filter(text.str.contains(ROUNDED_ID_PATTERN)), origin)
    if "." in present_characters and text.str.ends_with(".0").any():  # integers that were stored as floats
        text = text.zip_with(~text.str.contains(r"^-?\d+\.0$"), text.str.strip_suffix(".0"))
    return text


def _check_float_precision(float_ids: pl.Series, origin: str) -> None:
    """Raise an error if any of `float_ids` is fractional, or too large for its dtype to store exactly."""
    significand_bits = 24 if float_ids.dtype == pl.Float32 else 53
    float_ids = float_ids.fill_nan(None)
    inexact_mask = (float_ids.abs() >= 2**significand_bits) | (float_ids != float_ids.floor())
    _reject_rounded_ids(float_ids.filter(inexact_mask), origin)


def _reject_rounded_ids(rounded_ids: pl.Series, origin: str) -> None:
    if len(rounded_ids):
        raise ClickheatError(
            f"{origin}: column {rounded_ids.name!r} holds {privacy.quote_value(rounded_ids[0])} "
            f"({len(rounded_ids):,} such rows). These ids were stored as numbers and rounded, which merges distinct "
            "ids. Export the data again with that column as text."
        )
