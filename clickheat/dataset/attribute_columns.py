"""The encoding of one attribute: numbers become quantile ranks, and text becomes level indices.

>>> AttributeColumn("user", "tier", levels=["Gold"]).encode_values(pl.Series([" gold", "basic", None])).tolist()
[0.0, 1.0, nan]
"""

import math
import re
import unicodedata
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import polars as pl

from clickheat.data.ingest.privacy import IP_ADDRESS_PATTERN
from clickheat.data.ingest.side_tables import to_snake_case
from clickheat.data.timeline.factorization import factorize

MAX_LEVELS = 48
MAX_QUANTILES = 33
RANK_STEPS = 16  # ranks from -1 to 1 are rounded up to multiples of 1 / RANK_STEPS
MIN_USER_COUNT = 30  # a value that fewer users have could identify them, so it is never stored
MIN_Z_SCORE = 3  # for the difference between a level's conversion rate and that of the other users
MIN_VECTORIZED_LENGTH = 2000  # shorter columns, as in live scoring, are encoded faster by Python than by Polars
# A numeric column is an identifier if over this fraction of its distinct values are integers of at least this size.
MIN_IDENTIFIER_FRACTION = 0.9
MIN_IDENTIFIER_VALUE = 10**6

PERSONAL_COLUMN_PATTERN = re.compile(
    r"(^|_)(zip(code)?|plz|post_?code|postal(code)?|dob|birth_?(date|day)|date_?of_?birth)(_|$)"
)
DATE_PATTERN = r"^(\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{4})([ T]|$)"


@dataclass(frozen=True)
class AttributeColumn:
    """One attribute and its fitted encoding. A text column has `levels`, and a numeric column has `quantiles`."""

    source: str  # "event", "user" or "item"
    name: str
    levels: list[str] | None = None
    quantiles: list[float] | None = None

    @classmethod
    def fit(cls, source: str, values: pl.Series, user_indices: np.ndarray, labels: np.ndarray) -> Self:
        """Fit the encoding of `values`. Like `user_indices` and `labels`, it has one entry per training moment.

        A text column keeps only its predictive levels, because the others would only let a model overfit.
        """
        if values.dtype.is_numeric():
            return cls(source, values.name, quantiles=_fit_quantiles(values, user_indices))
        text = normalize_text_variants(values.cast(pl.String))
        levels = find_predictive_levels(text, user_indices, labels)
        levels = levels.filter(~levels.str.contains(IP_ADDRESS_PATTERN))
        return cls(source, values.name, levels=levels.head(MAX_LEVELS).to_list())

    def to_json(self) -> dict[str, Any]:
        """Return the JSON object that is stored in model.json."""
        return {"source": self.source, "name": self.name, "levels": self.levels, "quantiles": self.quantiles}

    @classmethod
    def from_json(cls, json_data: dict[str, Any]) -> Self:
        """Restore an instance from the result of `to_json`."""
        return cls(
            source=json_data["source"],
            name=json_data["name"],
            levels=json_data["levels"],
            quantiles=json_data["quantiles"],
        )

    def encode_values(self, values: pl.Series) -> np.ndarray:
        """Return a code for each of the `values`, or NaN for a missing one.

        The code of a number is its rank from -1 to 1. The code of a text is its index in `levels`, or `len(levels)`.
        """
        if self.levels is not None:
            return _encode_text(values.cast(pl.String), self.levels)
        assert self.quantiles is not None
        numbers = values.cast(pl.Float64, strict=False).to_numpy()
        ranks = np.interp(numbers, self.quantiles, np.linspace(-1, 1, len(self.quantiles)))
        rounded_ranks = np.ceil(ranks * RANK_STEPS) / RANK_STEPS
        return np.where(np.isnan(numbers), np.nan, rounded_ranks)

    @property
    def input_names(self) -> list[str]:
        """The name of each column that `expand_codes` returns. Stored tree models refer to these names."""
        suffixes = ["rank", "missing"] if self.levels is None else [*map(repr, self.levels), "other"]
        return [f"{self.source} {self.name}: {suffix}" for suffix in suffixes]

    def expand_codes(self, codes: np.ndarray) -> np.ndarray:
        """Return the model inputs for `codes`: one-hot levels, or the rank and a missing-value indicator."""
        if self.levels is not None:
            return codes[:, None] == np.arange(len(self.levels) + 1)
        return np.column_stack([np.nan_to_num(codes), np.isnan(codes)])


def normalize_text_variants(text: pl.Series) -> pl.Series:
    """Return `text` with one form for all values that differ only in case, outer whitespace or Unicode composition."""
    variants = text.drop_nulls().unique()
    stripped = pl.first().str.strip_chars().str.normalize("NFC")
    canonical_form = stripped.min().over(stripped.str.to_lowercase())
    canonical_values = variants.to_frame().select(canonical_form).to_series()
    if canonical_values.equals(variants):
        return text
    return text.replace(variants, canonical_values)


def find_predictive_levels(text: pl.Series, user_indices: np.ndarray, labels: np.ndarray) -> pl.Series:
    """Return the frequent values of `text` whose conversion rate differs significantly, by descending z-score.

    Each user counts once per value: with any of their Boolean `labels`, or with the mean of numbers from 0 to 1.
    """
    user_label = pl.col("label").any() if labels.dtype == bool else pl.col("label").mean()
    moments = pl.DataFrame({"level": text, "user_index": user_indices, "label": labels}).drop_nulls()
    users = moments.group_by("level", "user_index").agg(user_label)
    levels = users.group_by("level").agg(user_count=pl.len(), converter_count=pl.col("label").sum())

    user_count = pl.col("user_count")
    converter_count = pl.col("converter_count")
    expected_count = user_count * converter_count.sum() / user_count.sum()
    variance = expected_count * (1 - expected_count / user_count) * (1 - user_count / user_count.sum())
    levels = levels.with_columns(z_score=(converter_count - expected_count).abs() / (variance + 1).sqrt())
    levels = levels.filter(user_count >= MIN_USER_COUNT, pl.col("z_score") >= MIN_Z_SCORE)
    return levels.sort("z_score", pl.col("level").str.to_lowercase(), descending=True)["level"]


def is_identifier(values: pl.Series) -> bool:
    """Return whether `values` are dates, postal codes, or mostly unique large integers such as phone numbers."""
    if PERSONAL_COLUMN_PATTERN.search(to_snake_case(values.name)):
        return True
    distinct_values = values.drop_nulls().unique()
    if not values.dtype.is_numeric():
        return distinct_values.str.contains(DATE_PATTERN).sum() > len(distinct_values) / 2
    is_large_integer = (distinct_values >= MIN_IDENTIFIER_VALUE) & (distinct_values == distinct_values.floor())
    return is_large_integer.sum() > max(MIN_IDENTIFIER_FRACTION * len(distinct_values), values.count() / 2)


def _fit_quantiles(values: pl.Series, user_indices: np.ndarray) -> list[float]:
    """Return up to MAX_QUANTILES distinct quantiles of `values`.

    A quantile that fewer than MIN_USER_COUNT users have is rounded, so that a run stores no user's exact value.
    """
    observations = pl.DataFrame({"value": values, "user_index": user_indices}).filter(pl.col("value").is_finite())
    if observations.is_empty():
        return [0.0]
    probabilities = np.linspace(0, 1, MAX_QUANTILES)
    quantiles = np.unique(np.quantile(observations["value"].to_numpy(), probabilities)).tolist()
    if len(quantiles) == 1:
        return [0.0]

    exact_matches = observations.filter(pl.col("value").is_in(quantiles))
    user_counts = dict(exact_matches.group_by("value").agg(pl.n_unique("user_index")).rows())
    neighbor_distances = np.minimum(np.diff(quantiles, prepend=-np.inf), np.diff(quantiles, append=np.inf))
    stored_quantiles = set()
    for quantile, distance in zip(quantiles, neighbor_distances, strict=True):
        if user_counts.get(quantile, 0) >= MIN_USER_COUNT:
            stored_quantiles.add(quantile)
        else:
            decimal_count = -math.floor(math.log10(distance))
            stored_quantiles.add(round(quantile, decimal_count))
    return sorted(stored_quantiles)


def _normalize_text(value: str) -> str:
    return unicodedata.normalize("NFC", value.strip()).lower()


def _encode_text(text: pl.Series, levels: list[str]) -> np.ndarray:
    """Return the index in `levels` of each value of `text`: `len(levels)` if there is no match, and NaN for null."""
    # A run of version 0.1.0 can have levels that differ only in case, so an exact match takes precedence.
    exact_indices = {level: index for index, level in enumerate(levels)}
    normalized_indices = {_normalize_text(level): index for level, index in reversed(exact_indices.items())}
    other_index = len(levels)

    def find_level_index(value: str) -> int:
        if value in exact_indices:
            return exact_indices[value]
        return normalized_indices.get(_normalize_text(value), other_index)

    if len(text) < MIN_VECTORIZED_LENGTH:
        return np.array([np.nan if value is None else find_level_index(value) for value in text.to_list()], np.float32)

    distinct_values, value_codes = factorize(text, sort=False)
    normalized_values = distinct_values.str.strip_chars().str.normalize("NFC").str.to_lowercase()
    is_level = normalized_values.is_in(list(normalized_indices))
    level_indices = np.full(len(distinct_values) + 1, other_index, np.float32)
    level_indices[-1] = np.nan  # null has the value code -1
    matching_values = distinct_values.filter(is_level)
    level_indices[is_level.arg_true().to_numpy()] = [find_level_index(value) for value in matching_values]
    return level_indices[value_codes]
