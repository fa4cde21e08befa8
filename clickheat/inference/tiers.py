"""Tiers: low, medium or high probability. A run fixes the thresholds, so a tier has the same meaning on every day.

>>> Tiers.from_probabilities(np.linspace(0, 1, 101))(np.array([0.5, 0.9, 0.99])).tolist()
['low', 'medium', 'high']
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

TIER_NAMES = np.array(["low", "medium", "high"])
TOP_FRACTIONS = np.array(
    [0.2, 0.05]
)  # of the held-out moments: those that are at least medium, and those that are high


@dataclass(frozen=True)
class Tiers:
    """Maps probabilities to tier names."""

    thresholds: np.ndarray  # the probabilities that medium and high exceed

    @classmethod
    def from_probabilities(cls, held_out_probabilities: np.ndarray) -> Self:
        """Set the thresholds at fixed quantiles of `held_out_probabilities`."""
        return cls(np.quantile(held_out_probabilities, 1 - TOP_FRACTIONS))

    def __call__(self, probability: np.ndarray) -> np.ndarray:
        return TIER_NAMES[np.searchsorted(self.thresholds, probability)]
