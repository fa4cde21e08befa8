"""Fit the simple baselines: the base rate, logistic regression and a kernel SVM.

For amounts, the last two become generalized linear models of the same features.
"""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from sklearn.kernel_approximation import Nystroem
from sklearn.linear_model import LogisticRegression, TweedieRegressor
from sklearn.svm import LinearSVC

from clickheat.core.objectives import TWEEDIE_POWER, TweedieDeviance
from clickheat.core.progress import track_progress
from clickheat.dataset.examples import Examples
from clickheat.models.linear import (
    ConstantModel,
    LinearModel,
    LinearParameters,
    compute_log_rfm,
    compute_logits,
    transform_features,
)
from clickheat.training.calibration import fit_platt_scaling
from clickheat.training.trainer import TrainerResult, TrainingInput, sample_tabular_moments

type Solver = Callable[[np.ndarray, Examples], LinearParameters]  # takes a sample's features and the sample

MAX_VALIDATION_SAMPLE_SIZE = 100_000
MAX_LOGISTIC_SAMPLE_SIZE = 200_000
MAX_SVM_SAMPLE_SIZE = 30_000
NYSTROEM_COMPONENT_COUNT = 128

# The search grids. An inverse penalty is scikit-learn's C. A gamma is divided by the feature count.
LOGISTIC_INVERSE_PENALTIES = (0.001, 0.01, 0.1, 1.0)
SVM_INVERSE_PENALTIES = (0.02, 0.5)
SVM_GAMMAS = (0.1, 0.5)


def fit_base_rate(training_input: TrainingInput) -> TrainerResult:
    """Fit the `base-rate` model, which predicts the weighted mean label of the training moments."""

    def fit_model(examples: Examples) -> ConstantModel:
        return ConstantModel(
            training_input.model_name, {"logit": examples.objective.to_logits(examples.mean_label).reshape(1)}
        )

    return TrainerResult(fit_model(training_input.train), refit=fit_model)


def fit_logistic(training_input: TrainingInput) -> TrainerResult:
    """Fit the `logistic` model, and tune its L2 penalty."""
    solvers = [partial(_solve_logistic, inverse_penalty) for inverse_penalty in LOGISTIC_INVERSE_PENALTIES]
    return _run_grid_search(training_input, solvers, MAX_LOGISTIC_SAMPLE_SIZE)


def fit_svm(training_input: TrainingInput) -> TrainerResult:
    """Fit the `svm` model, and tune its penalty and its kernel width."""
    solvers = [
        partial(_solve_svm, inverse_penalty, gamma, training_input.seed)
        for gamma in SVM_GAMMAS
        for inverse_penalty in SVM_INVERSE_PENALTIES
    ]
    return _run_grid_search(training_input, solvers, MAX_SVM_SAMPLE_SIZE)


def _run_grid_search(training_input: TrainingInput, solvers: Sequence[Solver], max_sample_size: int) -> TrainerResult:
    """Fit a model with each of `solvers`, and return the one with the lowest validation log loss."""
    name = training_input.model_name
    train_sample = sample_tabular_moments(training_input, training_input.train, max_sample_size)
    train_features = compute_log_rfm(train_sample)
    validation_sample = sample_tabular_moments(training_input, training_input.validation, MAX_VALIDATION_SAMPLE_SIZE)
    validation_features = compute_log_rfm(validation_sample)

    objective = train_sample.objective
    candidates = []
    validation_losses = []
    for solver in track_progress(solvers, f"Tuning {name}", len(solvers)):
        parameters = solver(train_features, train_sample)
        predictions = objective.to_predictions(compute_logits(validation_features, parameters))
        candidates.append(parameters)
        validation_losses.append(
            validation_sample.weight @ objective.compute_losses(validation_sample.label, predictions)
        )
    best_index = int(np.argmin(validation_losses))

    def refit_model(examples: Examples) -> LinearModel:
        sample = sample_tabular_moments(training_input, examples, max_sample_size)
        return LinearModel(name, solvers[best_index](compute_log_rfm(sample), sample))

    return TrainerResult(LinearModel(name, candidates[best_index]), refit_model)


def _fit_standardization(features: np.ndarray) -> LinearParameters:
    return {"mean": features.mean(0), "scale": features.std(0) + 1e-3}


def _solve_logistic(inverse_penalty: float, features: np.ndarray, sample: Examples) -> LinearParameters:
    parameters = _fit_standardization(features)
    return parameters | fit_glm(inverse_penalty, transform_features(features, parameters), sample)


def fit_glm(inverse_penalty: float, features: np.ndarray, sample: Examples) -> LinearParameters:
    """Return the `weight` and `bias` of a generalized linear model with the objective of `sample`."""
    if sample.objective.is_classification:
        classifier = LogisticRegression(alpha=1 / inverse_penalty, solver="newton-cholesky")
        classifier.fit(features, sample.label, sample.weight)
        return {"weight": classifier.coef_[0], "bias": classifier.intercept_}
    power = TWEEDIE_POWER if isinstance(sample.objective, TweedieDeviance) else 0
    regression = TweedieRegressor(
        power=power, alpha=1 / inverse_penalty / sample.weight.sum(), solver="newton-cholesky"
    )
    regression.fit(features, sample.objective.standardize_labels(sample.label), sample.weight)
    return {"weight": regression.coef_, "bias": np.array([regression.intercept_])}


def _solve_svm(
    inverse_penalty: float, gamma: float, seed: int, features: np.ndarray, sample: Examples
) -> LinearParameters:
    """Fit a linear SVM on a Nyström approximation of an RBF kernel, with balanced classes and Platt scaling."""
    parameters = _fit_standardization(features)
    moment_count, feature_count = features.shape
    component_count = min(NYSTROEM_COMPONENT_COUNT, moment_count)
    nystroem = Nystroem(gamma=gamma / feature_count, n_components=component_count, random_state=seed)
    nystroem.fit(transform_features(features, parameters))
    parameters |= {
        "gamma": np.array([nystroem.gamma]),
        "centres": nystroem.components_,
        "whitening": nystroem.normalization_.T,
    }
    kernel_features = transform_features(features, parameters) @ parameters["whitening"]
    if not sample.objective.is_classification:
        return parameters | fit_glm(inverse_penalty, kernel_features, sample)

    labels = sample.label
    weights = sample.weight
    class_weights = np.where(labels, 1 / weights[labels].sum(), 1 / weights[~labels].sum()) * moment_count / 2
    svm = LinearSVC(C=inverse_penalty, dual=False, tol=1e-2).fit(kernel_features, labels, weights * class_weights)
    platt_scaling = fit_platt_scaling(svm.decision_function(kernel_features), labels, weights, l2_penalty=1e-3)
    return parameters | {
        "weight": platt_scaling.slope * svm.coef_[0],
        "bias": platt_scaling.slope * svm.intercept_ + platt_scaling.intercept,
    }
