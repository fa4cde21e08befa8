"""Convert a model's logits to calibrated probabilities or amounts.

>>> Calibration(slope=2.0, intercept=-1.0)(np.array([0.5])).tolist()
[0.5]
"""

from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from clickheat.core.objectives import LogLoss, Objective


@dataclass(frozen=True)
class Calibration:
    """Platt scaling with a trend term: the prediction for `slope * logit + intercept + trend_weight * trend`."""

    slope: float = 1.0
    intercept: float = 0.0
    trend_weight: float = 0.0
    objective: Objective = field(default=LogLoss())  # that of the task, which stores it

    def __call__(self, logits: np.ndarray, trend: np.ndarray | float = 0.0) -> np.ndarray:
        """Return the predictions for `logits`. `trend` is the result of `Examples.get_trend`."""
        return self.objective.to_predictions(
            self.slope * logits.astype(np.float64) + self.intercept + self.trend_weight * trend
        )

    def to_json(self) -> dict[str, Any]:
        """Return the JSON object that is stored in model.json."""
        return {
            "slope": self.slope,
            "intercept": self.intercept,
            "trend_weight": self.trend_weight,
        }

    @classmethod
    def from_json(cls, json_object: dict[str, Any], objective: Objective = LogLoss()) -> Self:
        """Restore an instance from the result of `to_json`."""
        return cls(
            slope=json_object["slope"],
            intercept=json_object["intercept"],
            trend_weight=json_object["trend_weight"],
            objective=objective,
        )
