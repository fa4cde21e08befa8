"""Binary indicators of user behavior, and those that distinguish each segment: the `traits` of profiles.csv."""

from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np
import polars as pl

from clickheat.dataset.examples import Examples

MAX_INDICATORS_PER_SEGMENT = 4
MIN_EFFECT_SIZE = 0.1  # in units of half of Cohen's h
MAX_CORRELATION = 0.75  # with a stronger indicator of the same segment
RESULT_SCHEMA = {"segment": pl.Int64, "trait": pl.String, "share": pl.Float64, "others": pl.Float64}


class Indicator(NamedTuple):
    """A property of some users."""

    description: str  # completes "they have"
    user_mask: np.ndarray
    dimension: str | None = None  # a segment lists at most one indicator of each dimension


def find_distinctive_indicators(samples: Mapping[int, Iterable[Indicator]], segment_sizes: np.ndarray) -> pl.DataFrame:
    """Return the indicators that most distinguish each segment from the others, as a table with RESULT_SCHEMA.

    `samples` maps each segment number to the indicators of a sample of its members, and `segment_sizes` has the same
    order. Within a segment, the strongest indicator is first.
    """
    if not samples:
        return pl.DataFrame(schema=RESULT_SCHEMA)
    indicators_by_segment = [list(sample) for sample in samples.values()]
    indicators = indicators_by_segment[0]
    matrices = [np.column_stack([indicator.user_mask for indicator in sample]) for sample in indicators_by_segment]
    pooled_matrix = np.concatenate(matrices)  # (users, indicators)
    fractions_by_segment = np.stack([matrix.mean(0) for matrix in matrices])  # (segments, indicators)
    segment_numbers = np.array(list(samples))

    rows = []
    for segment_number, fractions in zip(segment_numbers, fractions_by_segment, strict=True):
        weights = segment_sizes * (segment_numbers != segment_number)
        baselines = np.minimum(weights @ fractions_by_segment / weights.sum(), 1) if weights.any() else fractions
        effect_sizes = np.arcsin(np.sqrt(fractions)) - np.arcsin(np.sqrt(baselines))
        for index in _select_indicators(effect_sizes, indicators, pooled_matrix):
            rows.append((segment_number, indicators[index].description, fractions[index], baselines[index]))
    return pl.DataFrame(rows, RESULT_SCHEMA, orient="row")


def _select_indicators(effect_sizes: np.ndarray, indicators: list[Indicator], pooled_matrix: np.ndarray) -> list[int]:
    """Return the indices of the largest `effect_sizes`, skipping indicators that are redundant with a stronger one."""

    def is_redundant(index: int, stronger_index: int) -> bool:
        dimension = indicators[index].dimension
        if dimension and dimension == indicators[stronger_index].dimension:
            return True
        return np.corrcoef(pooled_matrix[:, [index, stronger_index]].T)[0, 1] > MAX_CORRELATION

    candidate_count = (effect_sizes > MIN_EFFECT_SIZE).sum()
    selected_indices: list[int] = []
    for index in np.argsort(-effect_sizes, kind="stable")[:candidate_count]:
        if len(selected_indices) == MAX_INDICATORS_PER_SEGMENT:
            break
        if not any(is_redundant(index, stronger_index) for stronger_index in selected_indices):
            selected_indices.append(index)
    return selected_indices


def iter_attribute_indicators(examples: Examples) -> Iterator[Indicator]:
    """Yield a high and a low indicator for each numeric attribute, and one per level for each categorical attribute."""
    for column, codes in zip(examples.encoder.attributes.columns, examples.attribute_codes.T, strict=True):
        if column.levels is None:
            yield Indicator(f"a high {column.name}", codes > 1 / 3)
            yield Indicator(f"a low {column.name}", codes < -1 / 3)
        else:
            for level_index, level in enumerate(column.levels):
                yield Indicator(f"{column.name} “{level}”", codes == level_index)
