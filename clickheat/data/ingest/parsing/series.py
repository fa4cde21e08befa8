"""Helpers for Polars Series: masking, conversion to text, and removal of null tokens and personal data."""

from collections.abc import Callable

import numpy as np
import polars as pl

from clickheat.core.errors import ClickheatError
from clickheat.core.threads import map_slices
from clickheat.data.ingest import privacy

SEARCH_SLICE_ROWS = 50_000
ENUM_SAMPLE_SIZE = 20_000
UUID_GROUPS_PATTERN = r"^(.{8})(.{4})(.{4})(.{4})(.{12})$"


def expand_case_variants(*tokens: str) -> frozenset[str]:
    """Return each of `tokens` unchanged, in upper case and in title case."""
    return frozenset(variant for token in tokens for variant in (token, token.upper(), token.title()))


# Text that means null in every column.
NULL_TOKENS = expand_case_variants("", "null", "undefined", "(not set)", "\\N")


def nullify_unless(values: pl.Series, keep_mask: pl.Series) -> pl.Series:
    """Return `values` with null in every row where `keep_mask` is false."""
    if keep_mask.all():
        return values
    return pl.select(pl.when(keep_mask).then(values)).to_series()


def coalesce_series(columns: list[pl.Series]) -> pl.Series:
    """Return the first non-null value of `columns` in each row."""
    return pl.select(pl.coalesce(columns)).to_series() if len(columns) > 1 else columns[0]


def make_null_series(length: int, dtype: type[pl.DataType] = pl.String) -> pl.Series:
    """Return a Series of `length` nulls of type `dtype`."""
    return pl.repeat(None, length, dtype=dtype, eager=True)


def indices_to_mask(length: int, indices: pl.Series | np.ndarray) -> pl.Series:
    """Return a Boolean Series of `length` rows that is true at `indices`."""
    mask = np.zeros(length, bool)
    mask[np.asarray(indices)] = True
    return pl.Series(mask)


def find_matching_indices(text: pl.Series, values: pl.Series) -> pl.Series:
    """Return the indices of the rows of `text` that equal one of `values`."""
    # The lazy engine uses all cores, whereas `Series.is_in` uses one.
    match_mask = text.to_frame().lazy().select(pl.first().is_in(values.implode())).collect().to_series()
    return match_mask.arg_true()


def find_characters(text: pl.Series, characters: tuple[str, ...]) -> set[str]:
    """Return the subset of `characters` that may occur in `text`.

    Only the last UTF-8 byte of each character is searched for, so a multi-byte character can be a false positive.
    On 3 million ids, a byte search in the joined text is 4 to 10 times faster than `str.contains_any`.
    """

    def search_slice(row_slice: slice) -> set[str]:
        joined_bytes = text[row_slice].str.join("").cast(pl.Binary).item()
        return {character for character in characters if character.encode()[-1] in joined_bytes}

    return set().union(*map_slices(search_slice, len(text), SEARCH_SLICE_ROWS))


def cast_to_text(values: pl.Series, origin: str) -> pl.Series:
    """Cast `values` to String, writing integral floats without `.0`. `origin` names the file in an error."""
    if values.dtype.is_float():
        floats = values.fill_nan(None)
        integers = floats.cast(pl.Int64, strict=False)
        text = nullify_unless(integers, integers == floats).cast(pl.String)
        return text if text.count() == floats.count() else text.fill_null(floats.cast(pl.String))
    if values.dtype == pl.Binary and _is_binary_id_column(values):
        return values.bin.encode("hex").str.replace(UUID_GROUPS_PATTERN, "$1-$2-$3-$4-$5")
    try:
        if not (values.dtype.is_nested() or values.dtype == pl.Object):
            return values.cast(pl.String)
    except pl.exceptions.PolarsError:
        pass
    raise ClickheatError(
        f"{origin}: column {values.name!r} does not hold plain text or numbers. Choose another column."
    )


def _is_binary_id_column(values: pl.Series) -> bool:
    """Return whether the Binary `values` have one length and are not text, as is true of UUIDs and hashes."""
    if values.bin.size().drop_nulls().n_unique() != 1:
        return False
    try:
        return values.cast(pl.String).str.contains(r"[\x00-\x08]").any()
    except pl.exceptions.PolarsError:
        return True


def cast_to_enum(text: pl.Series) -> pl.Series:
    """Cast `text` to an Enum of its sorted distinct values.

    The categories are taken from a sample, which usually contains all of them. On 3 million event names, this is
    3 times faster than calling `unique` on the full column.
    """

    def cast_with_categories(categories: pl.Series) -> pl.Series:
        dtype = pl.Enum(categories.drop_nulls().sort())
        return text.to_frame().lazy().select(pl.first().cast(dtype, strict=False)).collect().to_series()

    sampled_categories = text.gather_every(len(text) // ENUM_SAMPLE_SIZE + 1).unique()
    encoded = cast_with_categories(sampled_categories)
    if encoded.count() == text.count():
        return encoded
    missed_values = text.filter(encoded.is_null())
    return cast_with_categories(pl.concat([sampled_categories, missed_values]).unique())


def parse_labels(values: pl.Series, origin: str) -> pl.Series:
    """Return `values` as stripped text, with null for `NULL_TOKENS`. `origin` names the file in an error."""
    text = cast_to_text(values, origin).str.strip_chars()
    return nullify_unless(text, ~text.is_in(NULL_TOKENS))


def is_boolean_column(values: pl.Series, origin: str) -> bool:
    """Return whether `values` has a value, and each is true or false in any case."""
    if values.dtype.is_numeric():
        return False
    labels = parse_labels(values.unique(), origin).drop_nulls()
    return len(labels) > 0 and labels.str.to_lowercase().is_in(["true", "false"]).all()


def parse_booleans(values: pl.Series, origin: str) -> pl.Series:
    """Return `values` as Boolean, with null for anything but true, false, 1 and 0."""
    labels = parse_labels(values, origin).str.to_lowercase()
    return labels.replace_strict({"true": True, "false": False, "1": True, "0": False}, default=None)


def scrub_private_values(
    text: pl.Series, scrub_value: Callable[[str], str] = privacy.scrub_text
) -> tuple[pl.Series, int]:
    """Apply `scrub_value` to the values of `text` that contain a query string or an e-mail address.

    Return the resulting column and the number of changed rows.
    """
    if not find_characters(text, privacy.PRIVATE_TEXT_MARKERS):
        return text, 0
    private_values = privacy.find_private_values(text)
    if not private_values:
        return text, 0
    replacements = [scrub_value(value) for value in private_values]
    changed_count = int(text.is_in(private_values).sum())
    return text.replace(private_values, replacements), changed_count
