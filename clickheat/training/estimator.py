"""Fit a user's scikit-learn estimator, so that it can be compared with the built-in models."""

from dataclasses import dataclass

import numpy as np
from sklearn.base import BaseEstimator, clone, is_classifier, is_regressor

from clickheat.core.errors import ClickheatError
from clickheat.core.metrics import logit
from clickheat.core.objectives import TweedieDeviance
from clickheat.dataset.examples import Examples
from clickheat.models.base import Model
from clickheat.models.features import FEATURE_BATCH_SIZE, compute_features, list_engineered_features
from clickheat.training.trainer import TrainerResult, TrainingInput

MAX_MOMENTS_PER_CLASS = 150_000
MIN_PROBABILITY = 1e-4  # some classifiers return exactly 0 or 1, whose logit is infinite
MIN_AMOUNT_RATIO = 0.05  # to the mean label; some regressors return 0 or less, whose logarithm is not finite


@dataclass(frozen=True, eq=False, repr=False)
class EstimatorModel(Model):
    """A fitted scikit-learn classifier or regressor. It cannot be saved in a run."""

    estimator: BaseEstimator
    logit_offset: float  # corrects for the different sampling rates of the two classes

    def predict_logits(self, examples: Examples) -> np.ndarray:
        feature_batches = map(_compute_estimator_features, examples.iter_batches(FEATURE_BATCH_SIZE))
        if not examples.objective.is_classification:
            predictions = np.concatenate([self.estimator.predict(features) for features in feature_batches])
            if isinstance(examples.objective, TweedieDeviance):
                predictions = np.maximum(predictions, MIN_AMOUNT_RATIO * examples.objective.scale)
            return examples.objective.to_logits(predictions)
        if not hasattr(self.estimator, "predict_proba"):
            return np.concatenate([self.estimator.decision_function(features) for features in feature_batches])
        probabilities = np.concatenate([self.estimator.predict_proba(features)[:, 1] for features in feature_batches])
        return logit(probabilities.clip(MIN_PROBABILITY, 1 - MIN_PROBABILITY)) + self.logit_offset


def fit_estimator(estimator: BaseEstimator, training_input: TrainingInput) -> TrainerResult:
    """Fit a clone of `estimator` on the features of `xgb`.

    Not every estimator accepts sample weights, so each class is sampled uniformly and the logits are corrected.
    """
    is_classification = training_input.train.objective.is_classification
    if is_regressor(estimator) if is_classification else is_classifier(estimator):
        expected_kind = "classifier" if is_classification else "regressor"
        raise ClickheatError(f"These labels need a {expected_kind}, which {training_input.model_name!r} is not.")

    def fit_model(examples: Examples) -> EstimatorModel:
        examples = examples.select_uniform_sample()
        class_indices = examples.label.astype(int) if is_classification else np.zeros(len(examples), int)
        class_rates = np.minimum(MAX_MOMENTS_PER_CLASS / np.bincount(class_indices), 1)
        rng = np.random.default_rng(training_input.seed)
        sample_mask = rng.random(len(examples)) < class_rates[class_indices]
        sample = examples.take_rows(np.flatnonzero(sample_mask))
        fitted_estimator = clone(estimator).fit(_compute_estimator_features(sample), sample.label)
        logit_offset = np.log(class_rates[0] / class_rates[-1])
        return EstimatorModel(training_input.model_name, fitted_estimator, logit_offset)

    return TrainerResult(fit_model(training_input.train), refit=fit_model)


def _compute_estimator_features(examples: Examples) -> np.ndarray:
    """Return the features of `xgb`, transformed with arcsinh to compress their heavy tails."""
    return np.arcsinh(compute_features(list_engineered_features(examples.encoder), examples))
