"""Fit XGBoost, with penalties scaled to the dataset and early stopping on the validation split."""

from typing import Any

import numpy as np

from clickheat.core.objectives import TWEEDIE_POWER, LogLoss, SquaredError, TweedieDeviance
from clickheat.core.progress import show_progress
from clickheat.dataset.examples import Examples
from clickheat.dataset.sampling import count_rare_outcome_users, find_rare_outcomes
from clickheat.models.features import FeatureGroup, compute_features, list_engineered_features, list_rfm_features
from clickheat.models.trees import TreeModel
from clickheat.models.xgboost_import import xgboost
from clickheat.training.trainer import TrainerResult, TrainingInput, sample_tabular_moments

EARLY_STOPPING_ROUNDS = 20
MIN_PENALTY_UNIT = 5  # daily moments rarely repeat a label, but still need regularization
QUANTILE_SAMPLE_SIZE = 5000  # moments from which the edges of the histogram bins are computed
MAX_SMALL_DATASET_SIZE = 30_000  # moments; up to this, a task that the user states gets half the learning rate
ROW_SUBSAMPLE_FRACTION = 0.7
OBJECTIVE_PARAMETERS: dict[str, dict[str, Any]] = {
    LogLoss.name: {"objective": "binary:logistic"},
    TweedieDeviance.name: {"objective": "reg:tweedie", "tweedie_variance_power": TWEEDIE_POWER},
    SquaredError.name: {"objective": "reg:squarederror"},
}
REFIT_ROUND_FACTOR = 1.15  # the refit has more data, which supports more trees


def fit_rfm_trees(training_input: TrainingInput) -> TrainerResult:
    """Fit the `xgb-rfm` model.

    It stops earlier than `xgb`: with so few features, the small gains of late rounds overfit the most active users.
    """
    feature_groups = list_rfm_features(training_input.train.encoder)
    return _fit_trees(training_input, feature_groups, column_fraction=0.6, bin_count=256, min_skill_gain=0.002)


def fit_engineered_trees(training_input: TrainingInput) -> TrainerResult:
    """Fit the `xgb` model."""
    feature_groups = list_engineered_features(training_input.train.encoder)
    return _fit_trees(training_input, feature_groups, column_fraction=0.2, bin_count=64, min_skill_gain=0.0003)


def _fit_trees(
    training_input: TrainingInput,
    feature_groups: list[FeatureGroup],
    column_fraction: float,
    bin_count: int,
    min_skill_gain: float,
) -> TrainerResult:
    """Fit trees on `feature_groups` and the `extra_features`. Each tree uses `column_fraction` of the features."""
    name = training_input.model_name
    feature_groups = [*feature_groups, *training_input.hyperparameters.extra_features]
    train_sample = sample_tabular_moments(training_input, training_input.train)
    parameters = _make_parameters(training_input, train_sample) | {
        "colsample_bytree": column_fraction,
        "max_bin": bin_count,
    }
    train_matrix = _build_quantile_matrix(feature_groups, train_sample, bin_count)
    booster = _train_with_early_stopping(training_input, parameters, train_matrix, feature_groups, min_skill_gain)

    def refit_trees(examples: Examples) -> TreeModel:
        is_conversion = examples.encoder.task.is_conversion
        round_factor = REFIT_ROUND_FACTOR
        if not is_conversion:  # a long horizon leaves many moments out of the training split
            round_factor = max(round_factor, (len(examples) / len(training_input.train)) ** 0.5)
        round_count = round(round_factor * booster.num_boosted_rounds())
        with show_progress(f"Refitting {name} on all moments", 1) as advance_progress:
            sample = sample_tabular_moments(training_input, examples)
            matrix = _build_quantile_matrix(feature_groups, sample, bin_count)
            refitted_booster = _train_booster(parameters, matrix, round_count)
            advance_progress(1)
        return TreeModel(name, refitted_booster, feature_groups)

    return TrainerResult(TreeModel(name, booster, feature_groups), refit_trees)


def _make_parameters(training_input: TrainingInput, train_sample: Examples) -> dict[str, Any]:
    """Return the XGBoost parameters that both tree models use.

    A user's positive moments have a single outcome, so the penalties scale with their mean total weight per user.
    """
    hyperparameters = training_input.hyperparameters
    positive_weight = train_sample.weight[find_rare_outcomes(train_sample.moments)].sum()
    weight_per_user = positive_weight / count_rare_outcome_users(training_input.train.moments)
    penalty_unit = max(weight_per_user, MIN_PENALTY_UNIT)
    is_conversion = train_sample.encoder.task.is_conversion
    has_cheap_rounds = not is_conversion and len(training_input.train) <= MAX_SMALL_DATASET_SIZE
    return {
        **OBJECTIVE_PARAMETERS[train_sample.objective.name],
        "eta": hyperparameters.tree_learning_rate / (2 if has_cheap_rounds else 1),
        "max_depth": hyperparameters.get_tree_depth(is_conversion),
        "min_child_weight": hyperparameters.tree_child_weight * penalty_unit,
        "reg_lambda": hyperparameters.tree_l2 * (penalty_unit if is_conversion else weight_per_user),
        "subsample": ROW_SUBSAMPLE_FRACTION,
        "seed": training_input.seed,
    }


def _build_quantile_matrix(feature_groups: list[FeatureGroup], sample: Examples, bin_count: int) -> xgboost.DMatrix:
    """Return the binned features of `sample`. The bin edges come from about QUANTILE_SAMPLE_SIZE of its rows."""
    features = compute_features(feature_groups, sample)
    row_stride = len(features) // QUANTILE_SAMPLE_SIZE + 1
    reference_matrix = xgboost.QuantileDMatrix(features[::row_stride], max_bin=bin_count, missing=0)
    labels = sample.objective.standardize_labels(sample.label)
    return xgboost.QuantileDMatrix(
        features, labels, weight=sample.weight, ref=reference_matrix, max_bin=bin_count, missing=0
    )


def _train_with_early_stopping(
    training_input: TrainingInput,
    parameters: dict[str, Any],
    train_matrix: xgboost.DMatrix,
    feature_groups: list[FeatureGroup],
    min_skill_gain: float,
) -> xgboost.Booster:
    """Train until EARLY_STOPPING_ROUNDS rounds add less than `min_skill_gain` to the validation skill.

    Return the booster truncated at its lowest validation loss, with at least `min_rounds` trees.
    """
    hyperparameters = training_input.hyperparameters
    sample = sample_tabular_moments(training_input, training_input.validation)
    features = compute_features(feature_groups, sample)
    validation_matrix = xgboost.DMatrix(features, missing=0)
    objective = sample.objective

    def compute_loss(predictions: np.ndarray | float) -> float:
        return float(np.average(objective.compute_losses(sample.label, predictions), weights=sample.weight))

    def evaluate_round(standardized_predictions: np.ndarray, _: xgboost.DMatrix) -> tuple[str, float]:
        return "loss", compute_loss(objective.offset + objective.scale * standardized_predictions)

    baseline_loss = compute_loss(sample.mean_label)
    min_loss_gain = min_skill_gain * baseline_loss
    early_stopping = xgboost.callback.EarlyStopping(rounds=EARLY_STOPPING_ROUNDS, min_delta=min_loss_gain)
    evaluation_history: dict[str, Any] = {}
    with show_progress(f"Training {training_input.model_name}", 1) as advance_progress:
        booster = _train_booster(
            parameters | {"disable_default_eval_metric": True},
            train_matrix,
            hyperparameters.max_rounds,
            evals=[(validation_matrix, "validation")],
            custom_metric=evaluate_round,
            callbacks=[early_stopping],
            evals_result=evaluation_history,
        )
        advance_progress(1)
    validation_losses = evaluation_history["validation"]["loss"]
    min_round_count = min(hyperparameters.min_rounds, len(validation_losses))
    best_round_count = min_round_count + int(np.argmin(validation_losses[min_round_count - 1 :]))
    return booster[:best_round_count]


def _train_booster(
    parameters: dict[str, Any], matrix: xgboost.DMatrix, round_count: int, **train_options: Any
) -> xgboost.Booster:
    mean_label = float(np.average(matrix.get_label(), weights=matrix.get_weight()))
    parameters = parameters | {"base_score": mean_label}
    return xgboost.train(parameters, matrix, round_count, verbose_eval=False, **train_options)
