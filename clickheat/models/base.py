"""The interface that every fitted model implements."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from clickheat.core.errors import ClickheatError
from clickheat.core.progress import track_progress
from clickheat.dataset.examples import Examples

type ModelConfig = dict[str, Any]  # a JSON object with the model's `kind`, its `name`, and the keys of that kind
PREDICTION_BATCH_SIZE = 32_768  # moments per step of a progress bar


@dataclass(frozen=True, eq=False, repr=False)
class Model(ABC):
    """An immutable fitted model. A refit creates a new instance."""

    has_embeddings: ClassVar[bool] = False
    needs_calibration: ClassVar[bool] = True

    name: str

    @abstractmethod
    def predict_logits(self, examples: Examples) -> np.ndarray:
        """Return the uncalibrated conversion logit of each moment in `examples`."""

    def compute_embeddings(self, examples: Examples) -> np.ndarray:
        """Return the activations of the network's last hidden layer, with shape (moments, dimensions)."""
        raise NotImplementedError

    def require_embeddings(self) -> None:
        """Raise ClickheatError if the model does not implement `compute_embeddings`."""
        if not self.has_embeddings:
            raise ClickheatError(f"{self.name} has no network, so it has no embeddings. Train with --model cnn.")

    def save(self, directory: Path) -> ModelConfig:
        """Write the model's files to `directory`, and return the config that `load_model` needs."""
        raise ClickheatError(f"{self.name} is your own estimator, which cannot be saved in a run.")


def predict_logits_with_progress(model: Model, examples: Examples, description: str) -> np.ndarray:
    """Return the logits of `model`, with a progress bar if `examples` spans more than one batch."""
    if not len(examples):
        return np.empty(0)
    if len(examples) <= PREDICTION_BATCH_SIZE:
        return model.predict_logits(examples)
    batch_count = math.ceil(len(examples) / PREDICTION_BATCH_SIZE)
    batches = track_progress(examples.iter_batches(PREDICTION_BATCH_SIZE), description, batch_count)
    return np.concatenate([model.predict_logits(batch) for batch in batches])
