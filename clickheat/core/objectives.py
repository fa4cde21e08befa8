"""Objectives: how a model's raw output, its *logit*, maps to a prediction, and the loss by which it is judged.

>>> objective = fit_objective(np.array([0.0, 0.0, 30.0]))
>>> objective.name, objective.to_predictions(np.zeros(1)).tolist()
('tweedie', [10.0])
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from clickheat.core.metrics import compute_log_losses, logit, sigmoid

TWEEDIE_POWER = 1.5
MIN_AMOUNT_RATIO = 1e-9  # the lower bound of a prediction, relative to `scale`
MAX_AMOUNT_LOGIT = 20


@dataclass(frozen=True)
class Objective(ABC):
    """A link function and a loss. Models are fitted to the labels from `standardize_labels`."""

    name: ClassVar[str]
    is_classification: ClassVar[bool] = False
    score_column: ClassVar[str] = "prediction"  # the name under which predictions are written

    offset: float = 0.0
    scale: float = 1.0

    @abstractmethod
    def to_predictions(self, logits: np.ndarray) -> np.ndarray:
        """Return the expected label for each of `logits`."""

    @abstractmethod
    def to_logits(self, predictions: np.ndarray | float) -> np.ndarray:
        """Invert `to_predictions`."""

    @abstractmethod
    def compute_losses(self, labels: np.ndarray, predictions: np.ndarray | float) -> np.ndarray:
        """Return the loss of each moment, which does not depend on the unit of the labels."""

    @abstractmethod
    def compute_gradients(self, labels: np.ndarray, predictions: np.ndarray) -> np.ndarray:
        """Return the derivative of `compute_losses` with respect to each logit."""

    def standardize_labels(self, labels: np.ndarray) -> np.ndarray:
        """Return `labels` without their unit, as float32."""
        return ((labels - self.offset) / self.scale).astype(np.float32)

    def compute_skill(self, labels: np.ndarray, predictions: np.ndarray) -> float:
        """Return the fraction of the best constant prediction's loss that `predictions` remove."""
        model_loss = self.compute_losses(labels, predictions).sum()
        constant_loss = self.compute_losses(labels, labels.mean()).sum()
        return float(1 - model_loss / constant_loss)

    def to_json(self) -> dict[str, Any]:
        """Return the JSON object that is stored in model.json."""
        return {"name": self.name, "offset": self.offset, "scale": self.scale}

    @staticmethod
    def from_json(json_data: dict[str, Any]) -> Objective:
        """Restore an instance from the result of `to_json`."""
        return OBJECTIVE_TYPES[json_data["name"]](json_data["offset"], json_data["scale"])


class LogLoss(Objective):
    """The objective of Boolean labels. A logit is the log odds."""

    name = "log-loss"
    is_classification = True
    score_column = "probability"

    def to_predictions(self, logits: np.ndarray) -> np.ndarray:
        return sigmoid(logits)

    def to_logits(self, predictions: np.ndarray | float) -> np.ndarray:
        return logit(predictions)

    def compute_losses(self, labels: np.ndarray, predictions: np.ndarray | float) -> np.ndarray:
        return compute_log_losses(labels, predictions)

    def compute_gradients(self, labels: np.ndarray, predictions: np.ndarray) -> np.ndarray:
        return predictions - labels


class TweedieDeviance(Objective):
    """The objective of amounts that cannot be negative. A logit is the log of the ratio to the mean training label.

    The formulas are those of TWEEDIE_POWER, divided by 4.
    """

    name = "tweedie"

    def to_predictions(self, logits: np.ndarray) -> np.ndarray:
        return self.scale * np.exp(np.minimum(logits, MAX_AMOUNT_LOGIT, dtype=np.float64))

    def to_logits(self, predictions: np.ndarray | float) -> np.ndarray:
        return 2 * np.log(self._compute_roots(predictions))

    def compute_losses(self, labels: np.ndarray, predictions: np.ndarray | float) -> np.ndarray:
        roots = self._compute_roots(predictions)
        return (np.sqrt(np.maximum(labels, 0) / self.scale) - roots) ** 2 / roots

    def compute_gradients(self, labels: np.ndarray, predictions: np.ndarray) -> np.ndarray:
        roots = self._compute_roots(predictions)
        return (roots - np.maximum(labels, 0) / self.scale / roots) / 2

    def _compute_roots(self, predictions: np.ndarray | float) -> np.ndarray:
        return np.sqrt(np.maximum(np.asarray(predictions) / self.scale, MIN_AMOUNT_RATIO))


class SquaredError(Objective):
    """The objective of amounts that can be negative. A logit is the z-score among the training labels."""

    name = "squared-error"

    def to_predictions(self, logits: np.ndarray) -> np.ndarray:
        return self.offset + self.scale * np.asarray(logits, np.float64)

    def to_logits(self, predictions: np.ndarray | float) -> np.ndarray:
        return (np.asarray(predictions) - self.offset) / self.scale

    def compute_losses(self, labels: np.ndarray, predictions: np.ndarray | float) -> np.ndarray:
        return ((predictions - labels) / self.scale) ** 2 / 2

    def compute_gradients(self, labels: np.ndarray, predictions: np.ndarray) -> np.ndarray:
        return (predictions - labels) / self.scale


OBJECTIVE_TYPES: dict[str, type[Objective]] = {
    LogLoss.name: LogLoss,
    TweedieDeviance.name: TweedieDeviance,
    SquaredError.name: SquaredError,
}


def fit_objective(training_labels: np.ndarray, has_negative_labels: bool = False) -> Objective:
    """Return the objective for the type of `training_labels`, with their scale."""
    if training_labels.dtype == bool:
        return LogLoss()
    if not len(training_labels):
        return SquaredError() if has_negative_labels else TweedieDeviance()
    mean = float(training_labels.mean())
    if has_negative_labels:
        return SquaredError(mean, float(training_labels.std()) or 1.0)
    return TweedieDeviance(scale=mean or 1.0)


def find_positives(labels: np.ndarray) -> np.ndarray:
    """Return a mask of the true `labels` or, for amounts, of those above the median.

    If the median is the maximum, the mask selects the labels that equal it.

    >>> find_positives(np.array([0.0, 0.0, 8.0])).tolist(), find_positives(np.array([1.0, 5.0, 5.0])).tolist()
    ([False, False, True], [False, True, True])
    """
    if labels.dtype == bool or not len(labels):
        return labels.astype(bool, copy=False)
    median = np.median(labels)
    return labels > median if labels.max() > median else labels >= median
