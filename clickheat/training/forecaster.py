"""Fit a Forecaster: linear heads for churn and spend on a daily network's embeddings, and their RFM baselines.

The heads are fitted by maximum likelihood, so they need no separate calibration.
"""

from dataclasses import replace

import numpy as np
import polars as pl

from clickheat.dataset.dataset import Dataset
from clickheat.dataset.examples import Examples
from clickheat.dataset.outcomes import label_returns, measure_spend
from clickheat.models.base import Model
from clickheat.models.forecaster import (
    CONVERSION_BASELINE_NAME,
    RETURN_BASELINE_NAME,
    CalibratedModel,
    Forecaster,
    LinearHead,
    standardize_embeddings,
)
from clickheat.tasks.daily_conversion import DailyConversion
from clickheat.training.calibration import sample_recent_moments
from clickheat.training.fit import fit_models
from clickheat.training.hyperparameters import Hyperparameters

BASELINE_MODEL_NAME = "xgb-rfm"
MAX_RETURN_RATE = 0.99  # above this rate in any split, churn is too rare to learn
MIN_SPEND_MOMENT_COUNT = 10  # training moments with a nonzero spend that a revenue forecast requires
SPEND_SAMPLE_SIZE = 20_000  # converting moments on which the spend head is fitted
# Each L2 penalty shrinks a head's weights towards zero with about the influence of that many moments.
RETURN_L2_PENALTY = 1000
SPEND_L2_PENALTY = 3000
SCALE_EPSILON = 1e-3


def fit_forecasters(
    dataset: Dataset, evaluated_model: Model, final_model: Model, hyperparameters: Hyperparameters
) -> tuple[Forecaster, Forecaster] | tuple[None, None]:
    """Return a Forecaster for `evaluated_model` and one for `final_model`, which is the same model or its refit.

    Both are None unless the model is a daily network and some users churn.
    """
    if not isinstance(dataset.examples.encoder.task, DailyConversion) or not evaluated_model.has_embeddings:
        return None, None
    return_dataset = replace(dataset, examples=label_returns(dataset.examples))
    return_rates = return_dataset.examples.moments.group_by("split").agg(pl.col("label").mean())["label"]
    if (return_rates > MAX_RETURN_RATE).any():
        return None, None

    # The trend measures conversions, so it does not apply to return visits.
    baseline_inputs = {RETURN_BASELINE_NAME: (return_dataset, replace(hyperparameters, trend_weight=0))}
    train_examples = dataset.examples.select_splits("train")
    if np.count_nonzero(measure_spend(_select_conversions(train_examples))) >= MIN_SPEND_MOMENT_COUNT:
        baseline_inputs[CONVERSION_BASELINE_NAME] = (dataset, hyperparameters)

    refit = final_model is not evaluated_model
    evaluated_baselines = {}
    final_baselines = {}
    for name, (baseline_dataset, baseline_hyperparameters) in baseline_inputs.items():
        evaluated_baselines[name], final_baselines[name] = _fit_baseline(
            baseline_dataset, baseline_hyperparameters, refit
        )

    evaluated_forecaster = _fit_forecaster(evaluated_model, train_examples, evaluated_baselines)
    if not refit:
        return evaluated_forecaster, evaluated_forecaster
    return evaluated_forecaster, _fit_forecaster(final_model, dataset.examples, final_baselines)


def _fit_baseline(
    dataset: Dataset, hyperparameters: Hyperparameters, refit: bool
) -> tuple[CalibratedModel, CalibratedModel]:
    """Fit XGBoost on RFM features, and return it before and after the optional `refit` on all moments."""
    fit_results = fit_models(dataset, [BASELINE_MODEL_NAME], replace(hyperparameters, extra_features=()))
    fit_result = fit_results[BASELINE_MODEL_NAME]
    baseline = CalibratedModel(fit_result.model, fit_result.calibration)
    if not refit:
        return baseline, baseline
    return baseline, CalibratedModel(*fit_result.refit(dataset.examples))


def _fit_forecaster(network: Model, examples: Examples, baselines: dict[str, CalibratedModel]) -> Forecaster:
    """Fit the heads on `examples`, the moments on which `network` was trained."""
    conversions = _select_conversions(examples)
    spend_head = _fit_spend_head(network, conversions) if CONVERSION_BASELINE_NAME in baselines else None
    # A model's name determines its file name, so each baseline needs a distinct one.
    renamed_baselines = {
        name: CalibratedModel(replace(model, name=name), calibration)
        for name, (model, calibration) in baselines.items()
    }
    return Forecaster(
        return_head=_fit_return_head(network, examples),
        spend_head=spend_head,
        mean_spend=float(np.average(measure_spend(conversions), weights=conversions.weight)),
        baselines=renamed_baselines,
    )


def _fit_return_head(network: Model, examples: Examples) -> LinearHead:
    """Fit the logit of a visit within the horizon, on the later half of `examples`."""
    from sklearn.linear_model import LogisticRegression

    sample = sample_recent_moments(label_returns(examples))
    weights = sample.weight / sample.weight[sample.label].mean()
    embeddings = network.compute_embeddings(sample)
    mean = embeddings.mean(0)
    scale = embeddings.std(0) + SCALE_EPSILON
    regression = LogisticRegression(alpha=RETURN_L2_PENALTY, solver="newton-cholesky")
    regression.fit(standardize_embeddings(embeddings, mean, scale), sample.label, weights)
    return LinearHead(mean.tolist(), scale.tolist(), regression.coef_[0].tolist(), float(regression.intercept_[0]))


def _fit_spend_head(network: Model, conversions: Examples) -> LinearHead:
    """Fit the log of the expected spend within the horizon. Poisson regression preserves the total spend."""
    from sklearn.linear_model import PoissonRegressor

    sample = conversions.subsample_users(SPEND_SAMPLE_SIZE)
    spend = measure_spend(sample)
    mean_spend = np.average(spend, weights=sample.weight)
    embeddings = network.compute_embeddings(sample)
    mean = embeddings.mean(0)
    scale = embeddings.std(0) + SCALE_EPSILON
    regression = PoissonRegressor(alpha=SPEND_L2_PENALTY / len(sample), solver="newton-cholesky")
    regression.fit(standardize_embeddings(embeddings, mean, scale), spend / mean_spend, sample.weight)
    bias = float(regression.intercept_ + np.log(mean_spend))
    return LinearHead(mean.tolist(), scale.tolist(), regression.coef_.tolist(), bias)


def _select_conversions(examples: Examples) -> Examples:
    return examples.take_rows(np.flatnonzero(examples.label))
