"""Log loss and skill, the metrics by which models are selected.

>>> compute_skill(np.array([True, False]), np.array([0.5, 0.5]))
0.0
"""

import numpy as np

EPSILON = 1e-7


def sigmoid(logits: np.ndarray) -> np.ndarray:
    """Convert log odds to probabilities."""
    return 0.5 + 0.5 * np.tanh(np.asarray(logits, np.float64) / 2)


def logit(probability: np.ndarray | float) -> np.ndarray:
    """Convert probabilities to finite log odds."""
    clipped = _clip_probability(probability)
    return np.log(clipped / (1 - clipped))


def compute_log_losses(label: np.ndarray, probability: np.ndarray | float) -> np.ndarray:
    """Return the log loss of each moment."""
    clipped = _clip_probability(probability)
    return -np.log(np.where(label, clipped, 1 - clipped))


def compute_skill(label: np.ndarray, probability: np.ndarray) -> float:
    """Return the fraction of the best constant prediction's log loss that `probability` removes."""
    model_loss = compute_log_losses(label, probability).sum()
    constant_loss = compute_log_losses(label, label.mean()).sum()
    return float(1 - model_loss / constant_loss)


def _clip_probability(probability: np.ndarray | float) -> np.ndarray:
    return np.clip(np.asarray(probability, np.float64), EPSILON, 1 - EPSILON)
