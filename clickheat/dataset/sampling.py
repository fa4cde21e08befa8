"""Importance sampling of moments: informative moments are sampled more often, and weights remove the bias."""

import numpy as np
import polars as pl

from clickheat.core.objectives import find_positives

MAX_DEPTH_BUCKET = 7  # clicks are grouped by log2(step + 1), up to this value
RATE_EXPONENT = 0.75  # a negative moment's importance is its stratum's conversion rate to this power
MIN_AMOUNT_RATIO = 0.1  # added to the ratio of a user's mean amount to the overall mean
SCALING_ITERATIONS = 50


def find_rare_outcomes(moments: pl.DataFrame) -> np.ndarray:
    """Return a mask of the `moments` in the smaller class, such as conversions. Amounts are divided at their median."""
    positive_mask = find_positives(moments["label"].to_numpy())
    return ~positive_mask if len(moments) / 2 < positive_mask.sum() < len(moments) else positive_mask


def count_rare_outcomes(moments: pl.DataFrame) -> int:
    """Return the number of sessions with a rare outcome in the label table `moments`."""
    return moments["session"].filter(find_rare_outcomes(moments)).n_unique()


def count_rare_outcome_users(moments: pl.DataFrame) -> int:
    """Return the number of users with a rare outcome in the label table `moments`."""
    return moments["user_index"].filter(find_rare_outcomes(moments)).n_unique()


def count_independent_labels(moments: pl.DataFrame, horizon_us: int) -> int:
    """Return the number of `moments`, counting those of one user within one `horizon_us` once, as they overlap."""
    return moments.select("user_index", pl.col("time").to_physical() // max(horizon_us, 1)).n_unique()


def sample_by_importance(
    moments: pl.DataFrame, weights: np.ndarray, sample_size: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Sample about `sample_size` rows of `moments`, and return their indices and their corrected `weights`."""
    if len(moments) <= sample_size:
        return np.arange(len(moments)), weights.copy()
    if moments["label"].dtype == pl.Boolean:
        inclusion_probability = _compute_class_probabilities(moments, weights, sample_size)
    else:
        inclusion_probability = _compute_amount_probabilities(moments, sample_size)
    row_indices = np.flatnonzero(rng.random(len(moments)) < inclusion_probability)
    return row_indices, (weights[row_indices] / inclusion_probability[row_indices]).astype(np.float32)


def _compute_amount_probabilities(moments: pl.DataFrame, sample_size: int) -> np.ndarray:
    """Return inclusion probabilities that grow with the root of a user's mean amount, as the loss's gradient does."""
    user_index = moments["user_index"].to_numpy()
    magnitudes = np.abs(moments["label"].to_numpy())
    moment_counts = np.bincount(user_index)
    user_means = np.bincount(user_index, magnitudes) / np.maximum(moment_counts, 1)
    importance = np.sqrt(user_means / (magnitudes.mean() or 1) + MIN_AMOUNT_RATIO)
    return _scale_to_probabilities(importance, moment_counts, sample_size)[user_index]


def _compute_class_probabilities(moments: pl.DataFrame, weights: np.ndarray, sample_size: int) -> np.ndarray:
    """Return inclusion probabilities that grow with the weight and, for the common class, with its stratum's rate.

    A stratum combines the depth in the session, `carted` and `returning`. Its rate is that of the rare class.
    """
    label = find_rare_outcomes(moments)
    depth_bucket = np.log2(moments["step"].to_numpy() + 1).clip(max=MAX_DEPTH_BUCKET).astype(int)
    stratum = 4 * depth_bucket + 2 * moments["carted"].to_numpy() + moments["returning"].to_numpy()

    positive_weight = np.bincount(stratum, label * weights)
    total_weight = np.bincount(stratum, weights)
    smoothed_rate = (positive_weight + 1) / (total_weight + total_weight.sum() / positive_weight.sum())

    group = 2 * stratum + label  # a stratum's negative moments, then its positive ones
    group_size = np.bincount(group, minlength=2 * len(smoothed_rate))
    importance = np.column_stack([smoothed_rate**RATE_EXPONENT, np.ones(len(smoothed_rate))]).ravel()
    importance *= np.bincount(group, weights, len(importance)) / np.maximum(group_size, 1)

    return _scale_to_probabilities(importance, group_size, sample_size)[group]


def _scale_to_probabilities(importance: np.ndarray, group_size: np.ndarray, sample_size: int) -> np.ndarray:
    """Return probabilities, proportional to `importance` but at most 1, with an expected total of `sample_size`."""
    scale = sample_size / (group_size @ importance)
    for _ in range(SCALING_ITERATIONS):
        scale *= sample_size / (group_size @ np.minimum(scale * importance, 1))
    return np.minimum(scale * importance, 1)
