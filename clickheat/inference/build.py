"""Assemble a Run from a dataset and the models that `clickheat.training` fits on it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from clickheat.data.ingest.side_tables import parse_time_option
from clickheat.dataset.dataset import Dataset
from clickheat.dataset.examples import Examples
from clickheat.inference.run import Run
from clickheat.inference.trained_moments import TrainedMoments
from clickheat.training.fit import UserModel
from clickheat.training.hyperparameters import Hyperparameters
from clickheat.training.selection import ModelSelection, train_and_select_model


class TrainingResult(NamedTuple):
    """The selected model's Run before and after the refit. Both store the held-out results of `evaluated_run`."""

    evaluated_run: Run  # fitted on the training split only
    final_run: Run  # refitted on all labeled moments or, without a refit, `evaluated_run` itself
    held_out_examples: Examples  # the moments on which `evaluated_run` was evaluated


def build_run(
    dataset: Dataset,
    model_names: Sequence[str],
    *,
    refit: bool,
    selected_model: str | None = None,
    estimators: Mapping[str, UserModel] | None = None,
    hyperparameters: Hyperparameters | None = None,
    baseline_names: Sequence[str] = (),
) -> TrainingResult:
    """Train `model_names` and `estimators` on `dataset`, and return the runs of `selected_model` or else of the best.

    If `refit` is true, the final run's model is fitted again on all labeled moments. `baseline_names` are further
    models to compare, which are never selected.
    """
    selection = train_and_select_model(
        dataset,
        model_names,
        refit=refit,
        selected_name=selected_model,
        estimators=estimators,
        hyperparameters=hyperparameters or Hyperparameters(),
        baseline_names=baseline_names,
    )
    evaluated_run = _assemble_evaluated_run(dataset, selection)
    final_run = evaluated_run
    if refit:
        final_run = replace(
            evaluated_run,
            model=selection.final.model,
            calibration=selection.final.calibration,
            forecaster=selection.final.forecaster,
            trained_until=dataset.examples.item_stats.counted_until,
            trained_moments=_record_moments(dataset, is_refitted=True),
        )
    return TrainingResult(evaluated_run, final_run, selection.held_out_examples)


def _assemble_evaluated_run(dataset: Dataset, selection: ModelSelection) -> Run:
    examples = dataset.examples
    end_time = examples.item_stats.counted_until
    test_start_time = parse_time_option(dataset.settings.test_from, dataset.events.plan, "--test-from")
    median_history_us = np.median(examples.windows.cutoff_time) - examples.timeline.period.start
    return Run(
        model=selection.evaluated.model,
        calibration=selection.evaluated.calibration,
        forecaster=selection.evaluated.forecaster,
        encoder=examples.encoder,
        item_stats=examples.item_stats,
        settings=dataset.settings,
        plan=dataset.events.plan,
        period=(int(examples.timeline.time.min()), end_time),
        trained_until=end_time if test_start_time is None else min(test_start_time - 1, end_time),
        expected_history=int(min(median_history_us, examples.encoder.renderer.layout.history_us)),
        cold_start_rate=selection.cold_start_rate,
        held_out=selection.held_out_results,
        trained_moments=_record_moments(dataset, is_refitted=False),
    )


def _record_moments(dataset: Dataset, is_refitted: bool) -> TrainedMoments | None:
    """Return the moments that fitted or tuned the model, or None if a task computes its labels from later events."""
    task = dataset.examples.encoder.task
    if task.is_conversion or task.stated_target:
        return None
    examples = dataset.refit_examples if is_refitted else dataset.examples.select_splits("train", "validation")
    return TrainedMoments.from_moments(examples.moments)
