"""Fit, tune and calibrate models on a dataset."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from clickheat.core.errors import ClickheatError
from clickheat.core.progress import track_progress
from clickheat.dataset.dataset import Dataset
from clickheat.dataset.examples import Examples
from clickheat.models.base import Model, predict_logits_with_progress
from clickheat.models.blend import BlendModel
from clickheat.models.calibration import Calibration
from clickheat.models.held_out import RESERVED_COLUMNS
from clickheat.models.networks import NATIVE_NETWORK_NAMES, PRETRAINED_NETWORK_NAMES
from clickheat.training.calibration import fit_intercept, fit_slope, sample_recent_moments
from clickheat.training.hyperparameters import Hyperparameters
from clickheat.training.trainer import Trainer, TrainerResult, TrainingInput

if TYPE_CHECKING:
    from fastai.learner import Learner
    from sklearn.base import BaseEstimator

type UserModel = BaseEstimator | Learner  # a value of the `estimators=` keyword

BLEND_NAME = "blend"
BLEND_COMPONENT_NAMES = ("cnn", "xgb")
# Models are fitted in this order, in which the blend follows its components.
DEFAULT_MODEL_NAMES = ("base-rate", "logistic", "svm", "xgb-rfm", "xgb", *NATIVE_NETWORK_NAMES, BLEND_NAME)
MODEL_NAMES = (*DEFAULT_MODEL_NAMES, *PRETRAINED_NETWORK_NAMES)


class EvaluationSets(NamedTuple):
    """The moments on which all models of one `fit_models` call are calibrated and evaluated."""

    validation: Examples  # determines the calibration slope
    held_out: Examples  # the test split or, without one, the validation split
    recent: Examples  # a sample of the latest moments outside the test split; determines the calibration intercept

    @classmethod
    def from_dataset(cls, dataset: Dataset, max_moment_count: int | None) -> EvaluationSets:
        """Select the sets from `dataset`. With `max_moment_count`, each is subsampled to about that size."""
        validation = dataset.validation.subsample_users(max_moment_count)
        if dataset.has_test:
            held_out = dataset.held_out.subsample_users(max_moment_count)
            non_test_examples = dataset.examples.select_splits("train", "validation")
        else:
            held_out = validation.select_uniform_sample()
            non_test_examples = dataset.examples
        return cls(validation, held_out, sample_recent_moments(non_test_examples, max_moment_count))


class EvaluationLogits(NamedTuple):
    """A model's uncalibrated logits on each of the EvaluationSets."""

    validation: np.ndarray
    held_out: np.ndarray
    recent: np.ndarray


@dataclass(frozen=True)
class FitResult:
    """A model fitted on the training split, with its calibration and its logits."""

    trainer_result: TrainerResult
    calibration: Calibration
    evaluation_sets: EvaluationSets
    logits: EvaluationLogits
    seconds: float  # the time to fit, predict and calibrate
    reduces_period_effects: bool = False

    @property
    def model(self) -> Model:
        return self.trainer_result.model

    def refit(self, examples: Examples) -> tuple[Model, Calibration]:
        """Return a new model fitted on `examples`, and a calibration with a new intercept.

        A conversion model keeps its slope. In other tasks, the training split can be a small part of `examples`, so
        the slope's difference from 1 shrinks to that part.
        """
        model = self.trainer_result.refit(_reduce_period_effects(examples) if self.reduces_period_effects else examples)
        if not model.needs_calibration:
            return model, self.calibration
        recent_sample = sample_recent_moments(examples, self.trainer_result.max_moment_count)
        logits = model.predict_logits(recent_sample)
        slope = self.calibration.slope
        if not examples.encoder.task.is_conversion:
            slope = 1 + (slope - 1) * float((examples.moments["split"] == "train").to_numpy().mean())
        return model, fit_intercept(logits, recent_sample, slope, self.calibration.trend_weight)


def validate_model_names(model_names: Sequence[str], estimator_names: Sequence[str] = ()) -> None:
    """Raise ClickheatError if one of `model_names` is unknown, or one of `estimator_names` is reserved or malformed."""
    for name in model_names:
        if name not in MODEL_NAMES:
            raise ClickheatError(f"There is no model called {name!r}. Choose from {', '.join(MODEL_NAMES)}.")
    for name in estimator_names:
        if name in (*MODEL_NAMES, *RESERVED_COLUMNS) or not name.replace("-", "_").isidentifier():
            raise ClickheatError(
                f"Your model cannot be called {name!r}. Use an identifier, with optional hyphens, that is not the "
                "name of a built-in model or of a column in predictions.parquet."
            )


def fit_models(
    dataset: Dataset,
    model_names: Sequence[str],
    hyperparameters: Hyperparameters | None = None,
    estimators: Mapping[str, UserModel] | None = None,
) -> dict[str, FitResult]:
    """Fit `model_names` and `estimators` on the training split, and tune and calibrate them on the validation split.

    Requesting the blend adds its components to the result, and the blend reuses their fits.
    """
    validate_model_names(model_names)
    hyperparameters = hyperparameters or Hyperparameters()
    estimators = estimators or {}
    ordered_names = [*_resolve_model_names(model_names), *estimators]
    is_conversion = dataset.examples.encoder.task.is_conversion
    network_share = hyperparameters.get_network_share(is_conversion)
    train_examples = dataset.examples.select_splits("train")
    # Users' estimators and Learners have their own samples, and the base rate has no features.
    is_adjusted = not is_conversion and dataset.is_split_by_time
    adjusted_names = {name for name in ordered_names if is_adjusted and name in MODEL_NAMES and name != "base-rate"}
    adjusted_examples = _reduce_period_effects(train_examples) if adjusted_names else train_examples

    trainer_results = {}
    training_seconds = {}
    for name in ordered_names:
        if name == BLEND_NAME:
            continue
        start_time = time.perf_counter()
        trainer = _make_user_trainer(name, estimators[name], dataset) if name in estimators else _import_trainer(name)
        examples = adjusted_examples if name in adjusted_names else train_examples
        training_input = TrainingInput(name, examples, dataset.validation, dataset.settings, hyperparameters)
        trainer_results[name] = trainer(training_input)
        training_seconds[name] = time.perf_counter() - start_time

    # The slowest model limits the evaluation sets of all, so that the models are compared on the same moments.
    moment_limits = [result.max_moment_count for result in trainer_results.values() if result.max_moment_count]
    evaluation_sets = EvaluationSets.from_dataset(dataset, min(moment_limits, default=None))

    fit_results: dict[str, FitResult] = {}
    for name in track_progress(ordered_names, "Scoring the held-out moments", len(ordered_names)):
        start_time = time.perf_counter()
        if name == BLEND_NAME:
            network_fit, tree_fit = (fit_results[component] for component in BLEND_COMPONENT_NAMES)
            trainer_result, logits = _blend_fits(network_fit, tree_fit, network_share)
            training_seconds[name] = network_fit.seconds + tree_fit.seconds
        else:
            trainer_result = trainer_results[name]
            logits = _predict_evaluation_logits(trainer_result.model, evaluation_sets, dataset.has_test)
        calibration = _fit_calibration(trainer_result.model, logits, evaluation_sets, hyperparameters)
        seconds = training_seconds[name] + time.perf_counter() - start_time
        fit_results[name] = FitResult(
            trainer_result, calibration, evaluation_sets, logits, seconds, name in adjusted_names
        )
    return fit_results


def import_trainers(model_names: Sequence[str]) -> list[Trainer]:
    """Import and return the trainers of `model_names`. The blend has none."""
    return [_import_trainer(name) for name in model_names if name != BLEND_NAME]


def _import_trainer(model_name: str) -> Trainer:
    """Import the trainer on demand, so that training one model does not import the libraries of the others."""
    match model_name:
        case "base-rate":
            from clickheat.training.linear import fit_base_rate

            return fit_base_rate
        case "logistic":
            from clickheat.training.linear import fit_logistic

            return fit_logistic
        case "svm":
            from clickheat.training.linear import fit_svm

            return fit_svm
        case "xgb-rfm":
            from clickheat.training.trees import fit_rfm_trees

            return fit_rfm_trees
        case "xgb":
            from clickheat.training.trees import fit_engineered_trees

            return fit_engineered_trees
        case _ if model_name in NATIVE_NETWORK_NAMES:
            from clickheat.training.networks import fit_network_ensemble

            return fit_network_ensemble
        case _ if model_name in PRETRAINED_NETWORK_NAMES:
            from clickheat.training.networks import fit_pretrained_network

            return fit_pretrained_network
    raise ValueError(f"no trainer for model {model_name!r}")


def _reduce_period_effects(examples: Examples) -> Examples:
    from clickheat.training.period_effects import reduce_period_effects  # scikit-learn is slow to import

    return reduce_period_effects(examples)


def _make_user_trainer(name: str, user_model: UserModel, dataset: Dataset) -> Trainer:
    is_learner = hasattr(user_model, "dls")  # an isinstance test would import fastai
    if not is_learner:
        from clickheat.training.estimator import fit_estimator

        return partial(fit_estimator, user_model)

    from clickheat.training.dataloaders import HeatmapDataLoaders
    from clickheat.training.networks import export_learner

    dls = user_model.dls
    if not isinstance(dls, HeatmapDataLoaders) or dls.data.examples is not dataset.examples:
        raise ClickheatError(
            f"The Learner {name!r} was trained on other DataLoaders, which may contain these test moments. "
            "Pass `compare` the DataLoaders from `clickheat.dataloaders` that the Learner was created with."
        )
    return partial(export_learner, user_model)


def _resolve_model_names(model_names: Sequence[str]) -> list[str]:
    """Return `model_names` and the components of a requested blend, in the order of MODEL_NAMES."""
    required_names = set(model_names)
    if BLEND_NAME in required_names:
        required_names.update(BLEND_COMPONENT_NAMES)
    return [name for name in MODEL_NAMES if name in required_names]


def _predict_evaluation_logits(model: Model, evaluation_sets: EvaluationSets, has_test: bool) -> EvaluationLogits:
    validation_logits = predict_logits_with_progress(model, evaluation_sets.validation, f"Validating {model.name}")
    if has_test:
        held_out_logits = predict_logits_with_progress(model, evaluation_sets.held_out, f"Testing {model.name}")
    else:
        held_out_logits = validation_logits[evaluation_sets.validation.moments["uniform"].to_numpy()]
    return EvaluationLogits(validation_logits, held_out_logits, model.predict_logits(evaluation_sets.recent))


def _fit_calibration(
    model: Model, logits: EvaluationLogits, evaluation_sets: EvaluationSets, hyperparameters: Hyperparameters
) -> Calibration:
    if not model.needs_calibration:
        return Calibration(objective=evaluation_sets.validation.objective)
    l2_penalty = hyperparameters.slope_l2 if model.name in DEFAULT_MODEL_NAMES else hyperparameters.loose_slope_l2
    slope = fit_slope(logits.validation, evaluation_sets.validation, l2_penalty)
    is_conversion = evaluation_sets.validation.encoder.task.is_conversion
    trend_weight = hyperparameters.trend_weight if is_conversion else 1  # a seasonal term includes its coefficient
    return fit_intercept(logits.recent, evaluation_sets.recent, slope, trend_weight)


def _blend_fits(
    network_fit: FitResult, tree_fit: FitResult, network_weight: float
) -> tuple[TrainerResult, EvaluationLogits]:
    """Return the blend of two fitted models, and its logits, which are computed from theirs."""

    def refit_blend(examples: Examples) -> BlendModel:
        network = network_fit.trainer_result.refit(examples)
        trees = tree_fit.trainer_result.refit(examples)
        return BlendModel(BLEND_NAME, network, trees, network_weight)

    blend = BlendModel(BLEND_NAME, network_fit.model, tree_fit.model, network_weight)
    logits = EvaluationLogits(*map(blend.combine_logits, network_fit.logits, tree_fit.logits, strict=True))
    return TrainerResult(blend, refit_blend), logits
