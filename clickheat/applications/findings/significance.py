"""Compute the test statistics for groups of sessions with fewer orders than expected.

The functions read a table with one row per group, and these columns:

- `session_count`, `order_count`: weighted counts of the group's sessions, and of those with an order.
- `expected_count`: the weighted sum of the sessions' order probabilities.
- `sampling_variance`: the variance of `expected_count` that results from sampling users.
- `other_*`: the same four sums over the sessions outside the group.
- `baseline_count`: `expected_count`, scaled by the other sessions' ratio of actual to expected orders.
"""

import numpy as np
import polars as pl
from scipy.special import betainc, rel_entr, softmax

MIN_DISPERSION_GROUP_COUNT = 20  # a dimension's dispersion is estimated only if it has at least this many groups
MAX_DISPERSION_WEIGHT = 30  # in orders; limits the influence of a large group on that estimate
MIN_NON_ORDER_COUNT = 1e-9  # `betainc` and the likelihood ratio need a positive count
QUADRATURE_Z_SCORES = np.linspace(-10, 4, 71)  # grid for integrating over the standard normal distribution


def compute_lower_tail_probabilities(
    order_counts: np.ndarray, expected_counts: np.ndarray, session_counts: np.ndarray, log_rate_stds: np.ndarray
) -> np.ndarray:
    """Return the probability of at most `order_counts` orders in `session_counts` sessions.

    The count is binomial. Its rate is log-normal, with median `expected_counts / session_counts` and a log standard
    deviation of `log_rate_stds`.

    >>> compute_lower_tail_probabilities(
    ...     order_counts=np.array([0.0, 26.0]),
    ...     expected_counts=np.array([31.0, 31.0]),
    ...     session_counts=np.array([90.0, 90.0]),
    ...     log_rate_stds=np.array([0.1, 0.1]),
    ... ) < 1e-6
    array([ True, False])
    """
    median_rates = expected_counts / session_counts
    rate_factors = np.exp(log_rate_stds[:, None] * QUADRATURE_Z_SCORES)  # (groups, grid points)
    rates = np.minimum(median_rates[:, None] * rate_factors, 1)
    non_order_counts = np.maximum(session_counts - order_counts, MIN_NON_ORDER_COUNT)
    binomial_cdf = betainc(non_order_counts[:, None], order_counts[:, None] + 1, 1 - rates)
    quadrature_weights = softmax(-(QUADRATURE_Z_SCORES**2) / 2)
    return binomial_cdf @ quadrature_weights


def estimate_dispersion_variance(groups: pl.DataFrame) -> float:
    """Estimate the variance of log(orders / baseline) among `groups`, in excess of Poisson and sampling noise.

    Return 0 if there are fewer than `MIN_DISPERSION_GROUP_COUNT` groups.
    """
    if len(groups) < MIN_DISPERSION_GROUP_COUNT:
        return 0
    order_counts = groups["order_count"].to_numpy()
    baseline_counts = groups["baseline_count"].to_numpy()
    squared_errors = (order_counts - baseline_counts) ** 2
    excess_variances = squared_errors - order_counts - groups["sampling_variance"].to_numpy()
    weights = np.minimum(baseline_counts, MAX_DISPERSION_WEIGHT)
    relative_variance = np.average(excess_variances / baseline_counts**2, weights=weights)
    return float(np.log1p(max(relative_variance, 0)))


def compute_p_values(groups: pl.DataFrame, dispersion_variance: float) -> np.ndarray:
    """Return the one-sided p-value of each row of `groups` for an order count below its baseline.

    The variance of the log rate is the sum of `dispersion_variance`, the estimation error of the other sessions'
    order rate, and the errors from sampling users.
    """
    log_rate_variance = (
        dispersion_variance
        + 1 / pl.col("other_order_count")
        + pl.col("sampling_variance") / pl.col("expected_count") ** 2
        + pl.col("other_sampling_variance") / pl.col("other_expected_count") ** 2
    )
    return compute_lower_tail_probabilities(
        order_counts=groups["order_count"].to_numpy(),
        expected_counts=groups["baseline_count"].to_numpy(),
        session_counts=groups["session_count"].to_numpy(),
        log_rate_stds=groups.select(log_rate_variance.sqrt()).to_series().to_numpy(),
    )


def compute_log_likelihood_ratios(groups: pl.DataFrame) -> np.ndarray:
    """Return, for each row of `groups`, the log likelihood ratio of a separate order rate against a pooled rate."""
    # Each array has shape (groups, 2): the group, then the other sessions.
    session_counts = groups.select("session_count", "other_session_count").to_numpy()
    order_counts = groups.select("order_count", "other_order_count").to_numpy()
    expected_counts = groups.select("expected_count", "other_expected_count").to_numpy()
    total_order_counts = order_counts.sum(axis=1, keepdims=True)
    total_expected_counts = expected_counts.sum(axis=1, keepdims=True)
    pooled_order_counts = expected_counts * total_order_counts / total_expected_counts
    non_order_counts = np.maximum(session_counts - order_counts, MIN_NON_ORDER_COUNT)
    pooled_non_order_counts = np.maximum(session_counts - pooled_order_counts, MIN_NON_ORDER_COUNT)
    order_terms = rel_entr(order_counts, pooled_order_counts)
    non_order_terms = rel_entr(non_order_counts, pooled_non_order_counts)
    return (order_terms + non_order_terms).sum(axis=1)
