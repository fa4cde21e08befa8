"""Forecast churn and revenue with linear heads on a daily network's embeddings."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import polars as pl

from clickheat.core.metrics import sigmoid
from clickheat.core.scorecard import compute_probability_metrics, compute_revenue_metrics
from clickheat.dataset.examples import Examples
from clickheat.dataset.outcomes import find_returns, measure_spend
from clickheat.models.base import PREDICTION_BATCH_SIZE, Model, ModelConfig
from clickheat.models.calibration import Calibration
from clickheat.models.loading import load_model

# The baselines' model names, which are also their file names in a run directory.
RETURN_BASELINE_NAME = "rfm-returns"
CONVERSION_BASELINE_NAME = "rfm-converts"
METRIC_NAMES = ("roc_auc", "skill", "top_10", "predicted_over_actual")
MAX_Z_SCORE = 4  # standardized embeddings are clipped to this magnitude, so that a head does not extrapolate


class CalibratedModel(NamedTuple):
    """A model and the calibration of its logits."""

    model: Model
    calibration: Calibration

    def predict_probabilities(self, examples: Examples) -> np.ndarray:
        """Return the calibrated probability of each moment in `examples`."""
        return self.calibration(self.model.predict_logits(examples), examples.get_trend())


@dataclass(frozen=True)
class LinearHead:
    """A linear function of an embedding that is standardized with `mean` and `scale`."""

    mean: list[float]
    scale: list[float]
    weight: list[float]
    bias: float

    def __call__(self, embeddings: np.ndarray) -> np.ndarray:
        return standardize_embeddings(embeddings, np.array(self.mean), np.array(self.scale)) @ self.weight + self.bias

    def to_json(self) -> dict[str, Any]:
        """Return the JSON object that is stored in model.json."""
        return {
            "mean": self.mean,
            "scale": self.scale,
            "weight": self.weight,
            "bias": self.bias,
        }

    @classmethod
    def from_json(cls, json_object: dict[str, Any]) -> Self:
        """Restore an instance from the result of `to_json`."""
        return cls(
            mean=json_object["mean"],
            scale=json_object["scale"],
            weight=json_object["weight"],
            bias=json_object["bias"],
        )


@dataclass(frozen=True)
class Forecaster:
    """The churn and revenue heads of a daily network, and the RFM baselines that they are evaluated against."""

    return_head: LinearHead  # the logit of a visit within the horizon
    spend_head: LinearHead | None  # the log of a converting user's expected spend; None if purchases have no values
    mean_spend: float  # of a converting user within the horizon
    baselines: dict[str, CalibratedModel]

    def predict(self, network: Model, examples: Examples, probability: np.ndarray) -> pl.DataFrame:
        """Return the column `churn` and, if there is a `spend_head`, the column `revenue`.

        `churn` is the probability of no visit within the horizon. `probability` is that of a conversion.
        """
        return_probabilities = []
        expected_spends = []
        for batch in examples.iter_batches(PREDICTION_BATCH_SIZE):
            embeddings = network.compute_embeddings(batch)
            has_events = batch.windows.end > batch.windows.begin
            return_probabilities.append(sigmoid(self.return_head(embeddings)) * has_events)
            if self.spend_head:
                expected_spends.append(np.where(has_events, np.exp(self.spend_head(embeddings)), self.mean_spend))
        # A conversion implies a visit, so its probability is a lower bound.
        return_probability = np.maximum(np.concatenate(return_probabilities), probability)
        columns = {"churn": 1 - return_probability}
        if self.spend_head:
            columns["revenue"] = probability * np.concatenate(expected_spends)
        return pl.DataFrame(columns)

    def compute_metrics(self, network: Model, examples: Examples, probability: np.ndarray) -> dict[str, float | None]:
        """Return metrics such as `churn_roc_auc` and `revenue_rfm_skill`, for `examples` whose horizon has elapsed."""
        forecasts = self.predict(network, examples, probability)
        churn_mask = ~find_returns(examples)
        baseline_churn = 1 - self.baselines[RETURN_BASELINE_NAME].predict_probabilities(examples)
        metrics_by_forecast = {
            "churn": compute_probability_metrics(churn_mask, forecasts["churn"].to_numpy()),
            "churn_rfm": compute_probability_metrics(churn_mask, baseline_churn),
        }
        if self.spend_head:
            spend = measure_spend(examples)
            baseline_probability = self.baselines[CONVERSION_BASELINE_NAME].predict_probabilities(examples)
            metrics_by_forecast |= {
                "revenue": compute_revenue_metrics(spend, forecasts["revenue"].to_numpy()),
                "revenue_mean_spend": compute_revenue_metrics(spend, probability * self.mean_spend),
                "revenue_rfm": compute_revenue_metrics(spend, baseline_probability * self.mean_spend),
            }
        return {
            f"{forecast_name}_{metric_name}": metrics[metric_name]
            for forecast_name, metrics in metrics_by_forecast.items()
            for metric_name in METRIC_NAMES
            if metric_name in metrics
        }

    def save(self, directory: Path) -> ModelConfig:
        """Write the baselines to `directory`, and return the config that `load` needs."""
        baseline_configs = {
            name: [model.save(directory), calibration.to_json()]
            for name, (model, calibration) in self.baselines.items()
        }
        return {
            "returning": self.return_head.to_json(),
            "spending": self.spend_head.to_json() if self.spend_head else None,
            "mean_spend": self.mean_spend,
            "baselines": baseline_configs,
        }

    @classmethod
    def load(cls, config: ModelConfig, directory: Path) -> Self:
        """Restore the forecaster that `save` wrote to `directory`."""
        baselines = {
            name: CalibratedModel(load_model(model_config, directory), Calibration.from_json(calibration_json))
            for name, (model_config, calibration_json) in config["baselines"].items()
        }
        return cls(
            return_head=LinearHead.from_json(config["returning"]),
            spend_head=LinearHead.from_json(config["spending"]) if config["spending"] else None,
            mean_spend=config["mean_spend"],
            baselines=baselines,
        )


def standardize_embeddings(embeddings: np.ndarray, mean: np.ndarray, scale: np.ndarray) -> np.ndarray:
    """Return the float64 z-scores of `embeddings`, clipped to MAX_Z_SCORE."""
    return ((embeddings - mean) / scale).clip(-MAX_Z_SCORE, MAX_Z_SCORE).astype(np.float64)
