"""Fit a Calibration: its slope on the validation split, and its intercept on the most recent labeled moments."""

import numpy as np

from clickheat.core.objectives import LogLoss, Objective
from clickheat.dataset.examples import Examples
from clickheat.dataset.sampling import count_rare_outcome_users, find_rare_outcomes, sample_by_importance
from clickheat.models.calibration import Calibration

INTERCEPT_SAMPLE_SIZE = 40_000
SLOW_MODEL_INTERCEPT_SAMPLE_SIZE = 10_000
MIN_SLOPE_CHANGE = -0.99  # keeps the slope positive, so that calibration preserves the ranking


def fit_platt_scaling(
    logits: np.ndarray,
    labels: np.ndarray,
    weights: np.ndarray,
    l2_penalty: float,
    with_slope: bool = True,
    objective: Objective = LogLoss(),
) -> Calibration:
    """Return the slope and intercept that minimize the weighted loss of `logits`.

    `l2_penalty` shrinks the result towards the identity, with about the influence of that many conversions.
    If `with_slope` is false, the slope is fixed at 1.
    """
    from scipy.optimize import minimize

    logits = logits.astype(np.float64)
    center = float(np.average(logits, weights=weights * np.abs(labels, dtype=float) + 1e-9))
    design_matrix = np.column_stack([logits - center, np.ones(len(logits))])

    def compute_loss_and_gradient(coefficients: np.ndarray) -> tuple[float, np.ndarray]:
        predictions = objective.to_predictions(logits + design_matrix @ coefficients)
        loss = weights @ objective.compute_losses(labels, predictions) + l2_penalty * coefficients @ coefficients / 2
        gradient = (
            design_matrix.T @ (weights * objective.compute_gradients(labels, predictions)) + l2_penalty * coefficients
        )
        return loss, gradient

    slope_bounds = (MIN_SLOPE_CHANGE, None) if with_slope else (0, 0)
    bounds = [slope_bounds, (None, None)]
    solution = minimize(compute_loss_and_gradient, np.zeros(2), jac=True, method="L-BFGS-B", bounds=bounds)
    slope_change, offset = solution.x
    return Calibration(
        slope=float(1 + slope_change), intercept=float(offset - slope_change * center), objective=objective
    )


def fit_slope(logits: np.ndarray, validation: Examples, l2_penalty: float) -> float:
    """Return the calibration slope for the `logits` of `validation`, on which the model was not trained.

    `l2_penalty` is measured in users with the rare outcome, because the moments of one user have the same outcome.
    """
    moments_per_user = int(find_rare_outcomes(validation.moments).sum()) / count_rare_outcome_users(validation.moments)
    l2_penalty *= moments_per_user
    return fit_platt_scaling(
        logits, validation.label, validation.weight, l2_penalty, objective=validation.objective
    ).slope


def fit_intercept(logits: np.ndarray, recent_sample: Examples, slope: float, trend_weight: float) -> Calibration:
    """Return the Calibration whose intercept minimizes the loss on `recent_sample`.

    `recent_sample` may overlap the model's training data.
    """
    adjusted_logits = slope * logits + trend_weight * recent_sample.get_trend()
    platt_scaling = fit_platt_scaling(
        adjusted_logits,
        recent_sample.label,
        recent_sample.weight,
        l2_penalty=1,
        with_slope=False,
        objective=recent_sample.objective,
    )
    return Calibration(slope, platt_scaling.intercept, trend_weight, recent_sample.objective)


def sample_recent_moments(examples: Examples, max_moment_count: int | None = None) -> Examples:
    """Return a weighted sample of the later half of `examples`. A slow model passes its `max_moment_count`."""
    cutoff_times = examples.windows.cutoff_time
    recent_indices = np.flatnonzero(cutoff_times >= np.median(cutoff_times))
    moments = examples.moments.select("user_index", "label", "step", "carted", "returning")[recent_indices]
    sample_size = INTERCEPT_SAMPLE_SIZE
    if max_moment_count is not None:
        sample_size = min(SLOW_MODEL_INTERCEPT_SAMPLE_SIZE, max_moment_count)
    rng = np.random.default_rng(0)
    sample_indices, weights = sample_by_importance(moments, examples.weight[recent_indices], sample_size, rng)
    return examples.take_rows(recent_indices[sample_indices], weights)
