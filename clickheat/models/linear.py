"""The simple baselines: a constant, and linear models of RFM features with an optional RBF kernel."""

from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Self

import numpy as np
from safetensors.numpy import load_file, save

from clickheat.core.durations import SECOND
from clickheat.dataset.examples import Examples
from clickheat.models.base import Model, ModelConfig
from clickheat.models.features import FEATURE_BATCH_SIZE, compute_features, list_rfm_features

type LinearParameters = dict[str, np.ndarray]  # the keys are stored in the model's safetensors file
MAX_Z_SCORE = 4  # standardized features are clipped to this magnitude, so that rare events do not extrapolate


@dataclass(frozen=True, eq=False, repr=False)
class LinearModel(Model):
    """A linear model of log RFM features.

    `parameters` has `mean`, `scale`, `weight` and `bias`. A kernel model also has `gamma`, `centres` and the Nyström
    `whitening` matrix.
    """

    kind: ClassVar[str] = "linear"

    parameters: LinearParameters

    def predict_logits(self, examples: Examples) -> np.ndarray:
        batches = examples.iter_batches(FEATURE_BATCH_SIZE)
        return np.concatenate([compute_logits(compute_log_rfm(batch), self.parameters) for batch in batches])

    def save(self, directory: Path) -> ModelConfig:
        tensors = {name: np.ascontiguousarray(array) for name, array in self.parameters.items()}
        (directory / f"{self.name}.safetensors").write_bytes(save(tensors))
        return {"kind": self.kind, "name": self.name}

    @classmethod
    def load(cls, config: ModelConfig, directory: Path) -> Self:
        """Restore the model that `save` wrote to `directory`."""
        return cls(config["name"], load_file(directory / f"{config['name']}.safetensors"))


class ConstantModel(LinearModel):
    """A model that predicts `parameters["logit"]` for every moment."""

    kind = "constant"
    needs_calibration = False

    def predict_logits(self, examples: Examples) -> np.ndarray:
        return np.repeat(self.parameters["logit"], len(examples))


def compute_log_rfm(examples: Examples) -> np.ndarray:
    """Return log(1 + x) of the RFM features. The age of an event that did not occur is twice the lookback."""
    renderer = examples.encoder.renderer
    features = compute_features(list_rfm_features(examples.encoder), examples)
    event_row_count = len(renderer.rows.event_names)
    ages = features[:, event_row_count : 2 * event_row_count]
    ages[ages == 0] = 2 * renderer.layout.lookback / SECOND
    return np.log1p(features, dtype=np.float64)


def compute_logits(features: np.ndarray, parameters: LinearParameters) -> np.ndarray:
    """Return the logits of the model with `parameters`, given the `features` from `compute_log_rfm`."""
    weight = parameters["weight"]
    if "whitening" in parameters:
        weight = parameters["whitening"] @ weight
    return transform_features(features, parameters) @ weight + parameters["bias"]


def transform_features(features: np.ndarray, parameters: LinearParameters) -> np.ndarray:
    """Return the z-scores of `features` or, if `parameters` has kernel centers, their RBF similarity to each."""
    z_scores = ((features - parameters["mean"]) / parameters["scale"]).clip(-MAX_Z_SCORE, MAX_Z_SCORE)
    centers = parameters.get("centres")
    if centers is None:
        return z_scores
    squared_distances = (z_scores**2).sum(1)[:, None] - 2 * z_scores @ centers.T + (centers**2).sum(1)
    return np.exp(-parameters["gamma"] * squared_distances)
