"""The complete training sequence: fit the candidate models, compare them, and refit the selected one."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from clickheat.dataset.dataset import Dataset
from clickheat.dataset.examples import Examples
from clickheat.models.base import Model
from clickheat.models.calibration import Calibration
from clickheat.models.forecaster import Forecaster
from clickheat.models.held_out import HeldOutResults
from clickheat.tasks.split import find_split_method
from clickheat.training.compare import compare_models
from clickheat.training.fit import UserModel, fit_models
from clickheat.training.forecaster import fit_forecasters
from clickheat.training.hyperparameters import Hyperparameters

MIN_EMPTY_MOMENT_COUNT = 30
INACTIVE_QUANTILE = 0.95  # of the age of a moment's latest event


@dataclass(frozen=True)
class ModelBundle:
    """A model with the calibration and the optional forecaster that were fitted for it."""

    model: Model
    calibration: Calibration
    forecaster: Forecaster | None


@dataclass(frozen=True)
class ModelSelection:
    """The selected model before and after its refit, and the held-out results of every candidate."""

    evaluated: ModelBundle  # fitted on the training split; `held_out_results` describes it
    final: ModelBundle  # refitted on all labeled moments or, without a refit, equal to `evaluated`
    held_out_results: HeldOutResults
    held_out_examples: Examples
    cold_start_rate: float | None  # see `StoredRun`


def train_and_select_model(
    dataset: Dataset,
    model_names: Sequence[str],
    *,
    refit: bool,
    selected_name: str | None,
    estimators: Mapping[str, UserModel] | None,
    hyperparameters: Hyperparameters,
    baseline_names: Sequence[str] = (),
) -> ModelSelection:
    """Fit and compare the base rate, `model_names` and `estimators`, and select `selected_name` or else the best.

    If `refit` is true, the selected model is then fitted again on all labeled moments of `dataset`. `baseline_names`
    are further models to compare, which are never selected.
    """
    fit_results = fit_models(dataset, ["base-rate", *baseline_names, *model_names], hyperparameters, estimators)
    selected_name, held_out_results = compare_models(fit_results, selected_name, baseline_names)
    if not dataset.examples.encoder.task.is_conversion:
        held_out_results = _add_label_summary(held_out_results, dataset)
    selected_fit = fit_results[selected_name]
    model = selected_fit.model
    calibration = selected_fit.calibration
    held_out_examples = selected_fit.evaluation_sets.held_out

    final_model, final_calibration = selected_fit.refit(dataset.refit_examples) if refit else (model, calibration)
    del fit_results, selected_fit  # releases their copy of the training moments

    forecaster, final_forecaster = fit_forecasters(dataset, model, final_model, hyperparameters)
    if forecaster:
        probabilities = held_out_results.predictions["probability"].to_numpy()
        forecast_metrics = forecaster.compute_metrics(model, held_out_examples, probabilities)
        model_metrics = held_out_results.metrics[selected_name] | forecast_metrics
        held_out_results = replace(held_out_results, metrics=held_out_results.metrics | {selected_name: model_metrics})

    return ModelSelection(
        evaluated=ModelBundle(model, calibration, forecaster),
        final=ModelBundle(final_model, final_calibration, final_forecaster),
        held_out_results=held_out_results,
        held_out_examples=held_out_examples,
        cold_start_rate=_estimate_cold_start_rate(dataset.examples.select_splits("train")),
    )


def _add_label_summary(results: HeldOutResults, dataset: Dataset) -> HeldOutResults:
    """Return `results` with the outcome, the split method and the held-out labels' counts in each model's metrics."""
    task = dataset.examples.encoder.task
    predictions = results.predictions
    summary = {
        "outcome": task.outcome_description,
        "split_method": find_split_method(dataset.examples.moments, task, predictions["split"][0]),
        "moments": len(predictions),
        "users": predictions["user"].n_unique(),
        "mean_label": predictions["label"].mean(),
    }
    return replace(results, metrics={name: summary | metrics for name, metrics in results.metrics.items()})


def _estimate_cold_start_rate(examples: Examples) -> float | None:
    """Return the prediction for a user without events, or None if `examples` has enough of them to train a model.

    For a task that the user states, it is the mean label of the moments that are longest after an event.
    """
    if examples.encoder.task.is_conversion:
        return _estimate_first_click_rate(examples.moments)
    windows = examples.windows
    has_events = windows.end > windows.begin
    if np.count_nonzero(~has_events) >= MIN_EMPTY_MOMENT_COUNT:
        return None
    age = np.where(has_events, windows.cutoff_time - examples.timeline.time[windows.end - 1], np.iinfo(np.int64).max)
    return float(examples.label[age >= np.quantile(age, INACTIVE_QUANTILE, method="lower")].mean())


def _estimate_first_click_rate(moments: pl.DataFrame) -> float:
    """Return the conversion rate at new users' first clicks, with the overall rate as a prior of weight 1."""
    weight = pl.col("weight")
    positive_weight = weight * pl.col("label")
    is_first_click = (pl.col("step") == 0) & ~pl.col("returning")
    overall_rate = positive_weight.sum() / weight.sum()
    rate = (positive_weight.filter(is_first_click).sum() + overall_rate) / (weight.filter(is_first_click).sum() + 1)
    return float(moments.select(rate).item())
