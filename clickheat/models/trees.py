"""The `xgb` and `xgb-rfm` models: gradient-boosted trees on tabular features."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from clickheat.core.errors import ClickheatError
from clickheat.dataset.examples import Examples
from clickheat.models.base import Model, ModelConfig
from clickheat.models.features import FEATURE_BATCH_SIZE, FeatureGroup, compute_features
from clickheat.models.xgboost_import import xgboost


@dataclass(frozen=True, eq=False, repr=False)
class TreeModel(Model):
    """An XGBoost `booster`, and the `features` that define its input columns."""

    booster: xgboost.Booster
    features: list[FeatureGroup]

    def predict_logits(self, examples: Examples) -> np.ndarray:
        batch_logits = []
        for batch in examples.iter_batches(FEATURE_BATCH_SIZE):
            feature_values = compute_features(self.features, batch)
            batch_logits.append(self.booster.inplace_predict(feature_values, predict_type="margin", missing=0).ravel())
        return np.concatenate(batch_logits)

    def save(self, directory: Path) -> ModelConfig:
        if any(callable(statistic) for statistic, _ in self.features):
            raise ClickheatError(
                f"{self.name} uses extra_features, which are functions and cannot be saved in a run. "
                "Train without them to save it."
            )
        (directory / f"{self.name}.ubj").write_bytes(self.booster.save_raw("ubj"))
        return {"kind": "trees", "name": self.name, "features": self.features}

    @classmethod
    def load(cls, config: ModelConfig, directory: Path) -> Self:
        """Restore the model that `save` wrote to `directory`."""
        booster_bytes = (directory / f"{config['name']}.ubj").read_bytes()
        booster = xgboost.Booster(model_file=bytearray(booster_bytes))
        return cls(config["name"], booster, [(statistic, names) for statistic, names in config["features"]])
