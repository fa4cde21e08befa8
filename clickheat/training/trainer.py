"""The input and the result of a trainer, and the sampling of training moments."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from clickheat.core.configuration import Settings
from clickheat.dataset.examples import Examples
from clickheat.dataset.sampling import count_rare_outcome_users, count_rare_outcomes, sample_by_importance
from clickheat.models.base import Model
from clickheat.training.hyperparameters import Hyperparameters


@dataclass(frozen=True)
class TrainingInput:
    """The input for one model, which is fitted on `train` and tuned on `validation`."""

    model_name: str
    train: Examples
    validation: Examples
    settings: Settings
    hyperparameters: Hyperparameters

    @property
    def seed(self) -> int:
        return self.settings.seed


class TrainerResult(NamedTuple):
    """An uncalibrated model, and the function that refits it."""

    model: Model
    refit: Callable[[Examples], Model]  # fits a new model on other examples, without tuning again
    max_moment_count: int | None = None  # per evaluation set, for a model that is too slow to score every moment


type Trainer = Callable[[TrainingInput], TrainerResult]


def sample_tabular_moments(training_input: TrainingInput, examples: Examples, max_size: int | None = None) -> Examples:
    """Return the weighted sample of `examples` on which trees or a linear model are fitted or tuned."""
    hyperparameters = training_input.hyperparameters
    sample_size = hyperparameters.compute_tabular_sample_size(count_rare_outcome_users(examples.moments))
    if not examples.encoder.task.is_conversion:
        sample_size = min(sample_size, hyperparameters.max_tabular_outcome_moments)
    if max_size:
        sample_size = min(sample_size, max_size)
    rng = np.random.default_rng(training_input.seed)
    return sample_training_moments(examples, hyperparameters, rng, sample_size)


def sample_training_moments(
    examples: Examples, hyperparameters: Hyperparameters, rng: np.random.Generator, sample_size: int | None = None
) -> Examples:
    """Return a weighted sample of about `sample_size` moments, by default as many as `hyperparameters` specifies.

    A session's late clicks are down-weighted, because they repeat the label of its early clicks. The factor depends
    only on the moment's past, so it does not bias the probabilities.
    """
    moments = examples.moments
    weights = examples.weight
    if examples.encoder.task.has_repeated_labels:
        click_numbers = moments["step"].to_numpy() + 1
        click_weights = np.minimum(hyperparameters.early_clicks / click_numbers, 1) ** 0.5
        weights = (weights * click_weights / np.average(click_weights, weights=weights)).astype(np.float32)
    sample_size = sample_size or hyperparameters.compute_sample_size(count_rare_outcomes(moments))
    sample_indices, sample_weights = sample_by_importance(moments, weights, sample_size, rng)
    return examples.take_rows(sample_indices, sample_weights)
