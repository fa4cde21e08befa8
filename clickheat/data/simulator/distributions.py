"""Sampling functions of the simulator."""

from typing import NamedTuple

import numpy as np

from clickheat.core.durations import HOUR
from clickheat.core.metrics import sigmoid

HOUR_WEIGHTS = np.array([3, 2, 1, 1, 1, 2, 3, 5, 7, 8, 9, 9, 10, 9, 9, 9, 9, 10, 11, 13, 14, 13, 9, 5])


class AttributeLevel(NamedTuple):
    """One value of a categorical attribute, such as the device "mobile"."""

    probability: float
    intent_effect: float  # added to the purchase intent


def sample_bernoulli(log_odds: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return a mask in which each element is true with probability `sigmoid(log_odds)`."""
    return rng.random(len(log_odds)) < sigmoid(log_odds)


def sample_attribute(
    levels: dict[str, AttributeLevel], sample_size: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return `sample_size` random indices into `levels`, and the intent effect of each."""
    probabilities, intent_effects = np.array(list(levels.values())).T
    codes = rng.choice(len(levels), sample_size, p=probabilities)
    return codes, intent_effects[codes]


def sample_time_of_day(sample_size: int, rng: np.random.Generator) -> np.ndarray:
    """Return `sample_size` times in microseconds since midnight, distributed according to `HOUR_WEIGHTS`."""
    hours = rng.choice(24, sample_size, p=HOUR_WEIGHTS / HOUR_WEIGHTS.sum())
    return hours * HOUR + rng.integers(HOUR, size=sample_size)
