"""The `blend` model: a weighted mean of the logits of a network and of boosted trees."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from clickheat.dataset.examples import Examples
from clickheat.models.base import Model, ModelConfig


@dataclass(frozen=True, eq=False, repr=False)
class BlendModel(Model):
    """An ensemble of `network` and `trees`. Its embeddings are those of `network`."""

    has_embeddings = True

    network: Model
    trees: Model
    network_weight: float  # the trees have weight 1 - network_weight

    def predict_logits(self, examples: Examples) -> np.ndarray:
        return self.combine_logits(self.network.predict_logits(examples), self.trees.predict_logits(examples))

    def combine_logits(self, network_logits: np.ndarray, tree_logits: np.ndarray) -> np.ndarray:
        """Return the weighted mean of `network_logits` and `tree_logits`."""
        return self.network_weight * network_logits + (1 - self.network_weight) * tree_logits

    def compute_embeddings(self, examples: Examples) -> np.ndarray:
        return self.network.compute_embeddings(examples)

    def save(self, directory: Path) -> ModelConfig:
        return {
            "kind": "blend",
            "name": self.name,
            "network_share": self.network_weight,
            "network": self.network.save(directory),
            "trees": self.trees.save(directory),
        }
