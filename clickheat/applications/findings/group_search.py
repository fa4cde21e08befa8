"""Test every group of sessions at one funnel step for a shortfall of orders.

A group is defined by one value of a dimension, or of each of two dimensions. Its baseline is the ratio of actual to
expected orders in the other sessions that have a value for those dimensions. A failure in the group therefore
cannot lower its baseline.
"""

from itertools import combinations
from typing import NamedTuple

import numpy as np
import polars as pl

from clickheat.applications.findings.funnel import DAY_DIMENSION, MISSING_CODE, VISIT_STEP, FunnelStep
from clickheat.applications.findings.significance import (
    compute_log_likelihood_ratios,
    compute_p_values,
    estimate_dispersion_variance,
)

# Minimum standard deviation of log(orders / expected orders) among groups without a failure. It decreases along the
# funnel, because behavior reveals more of a user's intent. The values were chosen by judgment, and checked on the
# simulator and the public data sets. At any shop size, they hide a loss of less than about a third of a group's orders
# at the checkout, half at the cart, and four fifths at the visit.
MIN_DISPERSION_STD_BY_STEP = {VISIT_STEP: 0.45, "cart": 0.18, "checkout": 0.12}
MIN_LANDING_ITEM_DISPERSION_STD = 0.9  # purchase intent varies widely among the items on which sessions start
MIN_EXPECTED_ORDER_COUNT = 3  # a group is tested only if both it and the other sessions reach this count
FAMILY_SIZES = (1, 2)  # numbers of dimensions that define a group
SUM_COLUMNS = ("session_count", "order_count", "expected_count", "sampling_variance")


class GroupFamily(NamedTuple):
    """The set of groups defined by one dimension or by a pair of dimensions."""

    dimensions: tuple[str, ...]
    includes_later_days: bool = False  # if true, a day code selects that day and all later days


class SessionGroup(NamedTuple):
    """A tested group, identified by one code for each dimension of its family."""

    family: GroupFamily
    codes: tuple[int, ...]
    missing_order_count: float  # baseline count minus actual count
    penalized_log_likelihood_ratio: float  # of a failure in this group, minus the log of its Bonferroni factor

    def compute_mask(self, step: FunnelStep) -> np.ndarray:
        """Return the mask of the sessions of `step` that belong to this group."""
        member_mask = np.ones(len(step.session_index), bool)
        for dimension, code in zip(self.family.dimensions, self.codes, strict=True):
            session_codes = step.dimension_codes.get(dimension, MISSING_CODE)
            if self.family.includes_later_days and dimension == DAY_DIMENSION:
                member_mask &= session_codes >= code
            else:
                member_mask &= session_codes == code
        return member_mask


class GroupSearchResult(NamedTuple):
    """The outcome of testing all groups at one step."""

    significant_groups: list[SessionGroup]
    tested_group_count: int


def search_groups(
    step: FunnelStep,
    probabilities: np.ndarray,
    baseline_mask: np.ndarray,
    eligible_mask: np.ndarray,
    significance_level: float,
) -> GroupSearchResult:
    """Test the groups of the sessions in `eligible_mask`, given each session's order probability in `probabilities`.

    Sessions outside `baseline_mask` are ignored. A weighted Bonferroni correction limits the family-wise error rate to
    `significance_level`: half of it is allocated to single dimensions and half to pairs, in equal parts per family.
    A dimension with thousands of items therefore does not reduce the power of the test of three devices.
    """
    session_terms = _compute_session_terms(step, probabilities, baseline_mask)
    expected_counts = session_terms["expected_count"].to_numpy()
    frequent_masks = {
        dimension: _compute_frequent_value_mask(codes, expected_counts)
        for dimension, codes in step.dimension_codes.items()
    }
    families = _list_families(list(step.dimension_codes))
    variance_by_dimension: dict[str, float] = {}
    significant_groups = []
    tested_group_count = 0
    for family in families:
        dimension_masks = [frequent_masks[dimension] for dimension in family.dimensions]
        member_mask = np.all([eligible_mask, baseline_mask, *dimension_masks], axis=0)
        groups = _aggregate_groups(step, family, session_terms, member_mask)
        tested_group_count += len(groups)

        # Single dimensions are listed first, so the other families reuse their variances.
        if len(family.dimensions) == 1 and not family.includes_later_days:
            (dimension,) = family.dimensions
            min_variance = _get_min_dispersion_std(step.name, dimension) ** 2
            variance_by_dimension[dimension] = max(min_variance, estimate_dispersion_variance(groups))
        dispersion_variance = sum(variance_by_dimension[dimension] for dimension in family.dimensions)

        same_size_family_count = sum(len(other.dimensions) == len(family.dimensions) for other in families)
        bonferroni_factor = max(len(groups), 1) * len(FAMILY_SIZES) * same_size_family_count
        significant_groups += _test_family(family, groups, dispersion_variance, significance_level, bonferroni_factor)
    return GroupSearchResult(significant_groups, tested_group_count)


def _list_families(dimensions: list[str]) -> list[GroupFamily]:
    """List the families of single `dimensions`, then those of pairs, then the variants that include later days."""
    subsets = [subset for size in FAMILY_SIZES for subset in combinations(dimensions, size)]
    exact_families = [GroupFamily(subset) for subset in subsets]
    day_range_families = [
        GroupFamily(subset, includes_later_days=True) for subset in subsets if DAY_DIMENSION in subset
    ]
    return exact_families + day_range_families


def _get_min_dispersion_std(step_name: str, dimension: str) -> float:
    """Return the lower bound on the dispersion among the groups of `dimension` at `step_name`."""
    if step_name == VISIT_STEP and dimension == "item":
        return MIN_LANDING_ITEM_DISPERSION_STD
    return MIN_DISPERSION_STD_BY_STEP[step_name]


def _compute_session_terms(step: FunnelStep, probabilities: np.ndarray, baseline_mask: np.ndarray) -> pl.DataFrame:
    """Return each session's contribution to the `SUM_COLUMNS`, which is zero outside `baseline_mask`.

    The weights limit each user to one expected order, so that a single bot or tester cannot cause a finding.
    """
    user_expected_counts = np.bincount(step.user_index, probabilities)[step.user_index]
    weights = baseline_mask * step.weight / np.maximum(user_expected_counts, 1)
    expected_counts = weights * probabilities
    sampling_variances = expected_counts * (step.weight - 1) * np.minimum(user_expected_counts, 1)
    return pl.DataFrame([weights, weights * step.order_mask, expected_counts, sampling_variances], SUM_COLUMNS)


def _compute_frequent_value_mask(codes: np.ndarray, expected_counts: np.ndarray) -> np.ndarray:
    """Return the mask of sessions whose value in `codes` has at least `MIN_EXPECTED_ORDER_COUNT` expected orders."""
    nonnegative_codes = codes - MISSING_CODE
    frequent_code_mask = np.bincount(nonnegative_codes, expected_counts) >= MIN_EXPECTED_ORDER_COUNT
    return (codes != MISSING_CODE) & frequent_code_mask[nonnegative_codes]


def _aggregate_groups(
    step: FunnelStep, family: GroupFamily, session_terms: pl.DataFrame, member_mask: np.ndarray
) -> pl.DataFrame:
    """Sum the `session_terms` in `member_mask` into one row for each testable group of `family`.

    The result has a key column for each dimension, and the columns that the `significance` module describes.
    """
    key_columns = {f"key{index}": step.dimension_codes[dimension] for index, dimension in enumerate(family.dimensions)}
    key_names = list(key_columns)
    members = session_terms.with_columns(**key_columns).filter(member_mask)
    groups = members.group_by(key_names).sum().sort(key_names, descending=True)
    if family.includes_later_days:
        # The day is the last key and is in descending order, so a cumulative sum adds all later days.
        partition_keys = key_names[:-1] or pl.lit(0)
        groups = groups.with_columns(pl.col(SUM_COLUMNS).cum_sum().over(partition_keys))

    non_missing_mask = np.all([codes != MISSING_CODE for codes in key_columns.values()], axis=0)
    totals = {name: session_terms[name].to_numpy().sum(where=non_missing_mask) for name in SUM_COLUMNS}
    groups = groups.with_columns(**{f"other_{name}": total - pl.col(name) for name, total in totals.items()})
    groups = groups.filter(
        pl.min_horizontal("expected_count", "other_expected_count") >= MIN_EXPECTED_ORDER_COUNT,
        pl.col("other_order_count") >= 1,
    )
    baseline_count = pl.col("expected_count") * pl.col("other_order_count") / pl.col("other_expected_count")
    return groups.with_columns(baseline_count=baseline_count)


def _test_family(
    family: GroupFamily,
    groups: pl.DataFrame,
    dispersion_variance: float,
    significance_level: float,
    bonferroni_factor: int,
) -> list[SessionGroup]:
    """Return the `groups` whose shortfall has a p-value of at most `significance_level / bonferroni_factor`."""
    groups = groups.filter(pl.col("order_count") < pl.col("baseline_count"))
    p_values = compute_p_values(groups, dispersion_variance)
    groups = groups.filter(p_values <= significance_level / bonferroni_factor)
    group_codes = groups.select("^key.$").rows()
    missing_order_counts = groups["baseline_count"] - groups["order_count"]
    penalized_ratios = compute_log_likelihood_ratios(groups) - np.log(bonferroni_factor)
    return [
        SessionGroup(family, codes, missing_order_count, penalized_ratio)
        for codes, missing_order_count, penalized_ratio in zip(
            group_codes, missing_order_counts, penalized_ratios, strict=True
        )
    ]
