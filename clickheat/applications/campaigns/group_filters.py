"""Infer how an audience file was filtered after its draw, and apply the same filter to its control group.

The top of an audience converts more than the rest even without a campaign, so it must be compared with the top of the
control group. A filter is a conjunction of *predicates*, each a range of one column or a subset of its categories.
"""

from collections.abc import Iterator
from itertools import combinations
from pathlib import Path

import polars as pl

from clickheat.core.errors import ClickheatError

type GroupPair = tuple[pl.DataFrame, pl.DataFrame]  # the mailed group and the control group

MAX_PREDICATE_COUNT = 3
# An audience file must retain this fraction of the people whom a filter selects. The removed rest counts as mailed,
# which can only bias the uplift toward zero.
MIN_RETAINED_FRACTION = 0.95
SIGNIFICANCE_LEVEL = 1e-4  # a difference between the groups with a smaller p-value is attributed to a filter
ROUNDING_TOLERANCE = 0.011  # of a difference of two `cumulative_score` values, which are rounded to two decimals

RANGE_COLUMNS = ("rank", "last_seen", "user", "account")
CATEGORICAL_FEATURES = (
    pl.col("tier"),
    pl.col("account").is_null(),
    pl.col("reason").str.contains("(?i)cart"),
    pl.col("reason").str.contains("(?i)checkout"),
)


def filter_recorded_groups(retained: pl.DataFrame, mailed: pl.DataFrame, control: pl.DataFrame) -> GroupPair | None:
    """Return `mailed` and `control` under the filter that reduces `mailed` to `retained`, or None if there is none.

    All three are rows of a draw record. Of the filters that fit, the narrowest is used, and of those the shortest.
    """
    range_predicates = [_infer_range_predicate(column_name, retained, mailed) for column_name in RANGE_COLUMNS]
    predicates = [*_iter_category_predicates(retained), *range_predicates]
    predicates = [predicate for predicate in predicates if len(mailed.filter(predicate)) < len(mailed)]
    candidate_filters = [
        [pl.lit(True), *conjunction]
        for predicate_count in range(MAX_PREDICATE_COUNT + 1)
        for conjunction in combinations(predicates, predicate_count)
    ]
    narrowest_filter = min(candidate_filters, key=lambda candidate: len(mailed.filter(candidate)))
    filtered_mailed = mailed.filter(narrowest_filter)
    if len(retained) < MIN_RETAINED_FRACTION * len(filtered_mailed):
        return None
    return filtered_mailed, control.filter(narrowest_filter)


def align_groups(mailed: pl.DataFrame, control: pl.DataFrame, audience_path: Path) -> GroupPair:
    """Return `mailed` and `control`, each without the rows that a filter evidently removed from the other.

    The filter is inferred from the two tables alone. Raise `ClickheatError` if the groups still differ afterward.
    """
    if "score" not in (*mailed.columns, *control.columns):
        return mailed, control
    common_columns = [name for name in mailed.columns if name in control.columns]
    if "score" in common_columns:
        aligned_control = _drop_unmatched_rows(control, mailed.select(common_columns))
        aligned_mailed = _drop_unmatched_rows(mailed, aligned_control.select(common_columns))
        is_filter_inferred = len(aligned_mailed) + len(aligned_control) < len(mailed) + len(control)
        has_one_sided_removal = _has_removed_rows(mailed) != _has_removed_rows(control)
        has_unexplained_removal = has_one_sided_removal and not is_filter_inferred
        if not has_unexplained_removal and _have_same_distribution(aligned_mailed, aligned_control):
            return aligned_mailed, aligned_control
    raise ClickheatError(
        f"{audience_path} and its control group were filtered differently, so their difference does not measure the "
        "campaign. Restore both original files, or filter both by the same rule and keep their columns."
    )


def _iter_category_predicates(group: pl.DataFrame) -> Iterator[pl.Expr]:
    """Yield a predicate for each of the `CATEGORICAL_FEATURES` in `group`, which selects the values that occur."""
    for feature in CATEGORICAL_FEATURES:
        column_name = feature.meta.root_names()[0]
        if column_name in group.columns:
            observed_values = group.select(feature.unique()).to_series()
            yield feature.is_in(observed_values.implode())


def _infer_range_predicate(column_name: str, retained: pl.DataFrame, mailed: pl.DataFrame) -> pl.Expr:
    """Return a predicate for the range of `column_name` in `retained`, without any bound that `mailed` also has."""
    retained_values = retained[column_name]
    predicate = pl.lit(True)
    if retained_values.has_nulls():
        return predicate
    if retained_values.min() != mailed[column_name].min():
        predicate &= pl.col(column_name) >= retained_values.min()
    if retained_values.max() != mailed[column_name].max():
        predicate &= pl.col(column_name) <= retained_values.max()
    return predicate


def _drop_unmatched_rows(group: pl.DataFrame, reference: pl.DataFrame) -> pl.DataFrame:
    """Return `group` without each category or score range whose absence from `reference` is significant."""
    from scipy.stats import hypergeom

    predicates = [
        *_iter_category_predicates(reference),
        pl.col("score") >= reference["score"].min(),
        pl.col("score") <= reference["score"].max(),
    ]
    for predicate in predicates:
        matched_rows = group.filter(predicate)
        unmatched_count = len(group) - len(matched_rows)
        p_value = hypergeom.pmf(0, len(group) + len(reference), unmatched_count, len(reference))
        if p_value < SIGNIFICANCE_LEVEL:
            group = matched_rows
    return group


def _has_removed_rows(group: pl.DataFrame) -> bool:
    """Return whether `cumulative_score` shows that interior rows of `group` were removed."""
    if "cumulative_score" not in group.columns:
        return False
    ranking = group.sort("cumulative_score", "score", descending=[False, True])
    original_sum = float(ranking["cumulative_score"].diff().sum())
    retained_sum = float(ranking["score"][1:].sum())
    return retained_sum < MIN_RETAINED_FRACTION * original_sum - ROUNDING_TOLERANCE


def _have_same_distribution(mailed: pl.DataFrame, control: pl.DataFrame) -> bool:
    """Return whether the scores of `mailed` and `control` pass a two-sample Kolmogorov-Smirnov test."""
    from scipy.stats import ks_2samp

    if mailed.is_empty() or control.is_empty():
        return False
    samples = (group["score"].cast(pl.Float32).drop_nulls().to_numpy() for group in (mailed, control))
    return ks_2samp(*samples, method="asymp").pvalue >= SIGNIFICANCE_LEVEL
