"""Compute the curves, tables and explanations that the report shows for the held-out moments."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from clickheat.applications.explanations.gains import GainsCurves, score_baseline_rules
from clickheat.applications.explanations.losses import USER_TYPE, bin_click_numbers, compute_loss_table
from clickheat.applications.explanations.occlusion import Explanation, compute_key_signals, explain_moment
from clickheat.core.objectives import find_positives
from clickheat.core.scorecard import compute_gains, compute_probability_metrics
from clickheat.dataset.examples import Examples
from clickheat.inference.run import Run

COMPARED_MODELS = ("xgb-rfm", "xgb", "cnn")  # plotted with the run's model, if they were trained
CLICK_BIN_STARTS = (1, 2, 3, 6, 11, 21, 51)
SIGNAL_SAMPLE_SIZE = 1200  # approximate number of moments sampled for the key signals
MIN_GROUP_CONVERTER_COUNT = 5  # a group with fewer converting users has null metrics

# Bin edges of the calibration curve. Bins are narrower at high probabilities, where most conversions are.
CALIBRATION_QUANTILES = (0.3, 0.5, 0.65, 0.8, 0.9, 0.95, 0.98, 0.995)
MIN_SESSIONS_PER_BIN = 100  # approximate; a quantile is dropped if fewer sessions lie above it
MAX_REQUIRED_QUANTILE = 0.8  # quantiles up to this value are kept for any session count

PRECISION_RECALL_POINT_COUNT = 300
MIN_TARGETED_MOMENT_COUNT = 20  # at the first point of the precision-recall curve


@dataclass(frozen=True)
class ModelExplanations:
    """What a model relies on and where it errs, on the held-out moments of any task."""

    loss_table: pl.DataFrame
    key_signals: pl.DataFrame
    example: Explanation  # of the positive moment at the upper quartile of the score


@dataclass(frozen=True)
class Diagnostics:
    """The data of the charts and tables in the report of a conversion task."""

    model_names: list[str]  # the run's model is first
    gains: GainsCurves
    pre_cart_gains: GainsCurves  # of the moments before the session's first cart event
    precision_recall_curves: pl.DataFrame  # columns: model, recall, precision
    calibration_curves: pl.DataFrame  # columns: model, predicted, actual
    metrics_by_click: pl.DataFrame  # columns: model, clicks, moments, buyers, converted, and the probability metrics
    metrics_by_user_type: pl.DataFrame  # as `metrics_by_click`, with a `visitor` column instead of `clicks`
    explanations: ModelExplanations


def compute_diagnostics(run: Run, held_out: Examples) -> Diagnostics:
    """Compute the diagnostics of `run`, which must not have been refitted on the held-out period.

    `held_out` must contain the moments of `run.held_out.predictions`, in the same order.
    """
    predictions = run.held_out.predictions
    model_names = list_plotted_models(run)

    windows = held_out.windows
    baseline_scores = score_baseline_rules(
        held_out.timeline, windows.user_index, windows.cutoff_time, run.task.is_session_level
    )
    scored_moments = predictions.hstack(baseline_scores)
    pre_cart_moments = scored_moments.filter(~pl.col("carted"))
    return Diagnostics(
        model_names=model_names,
        gains=GainsCurves.from_moments(scored_moments, model_names),
        pre_cart_gains=GainsCurves.from_moments(pre_cart_moments, model_names[:1]),
        precision_recall_curves=pl.concat(compute_precision_recall_curve(predictions, name) for name in model_names),
        calibration_curves=pl.concat(compute_calibration_curve(predictions, name) for name in model_names),
        metrics_by_click=_compute_group_metrics(predictions, bin_click_numbers(CLICK_BIN_STARTS), model_names),
        metrics_by_user_type=_compute_group_metrics(predictions, USER_TYPE, model_names),
        explanations=compute_explanations(run, held_out),
    )


def compute_explanations(run: Run, held_out: Examples) -> ModelExplanations:
    """Compute the explanations of `run`. The arguments are those of `compute_diagnostics`."""
    scores = run.held_out.predictions[run.task.objective.score_column].to_numpy()
    example_index = _select_example_index(held_out, scores)
    return ModelExplanations(
        loss_table=compute_loss_table(run.held_out, run.task),
        key_signals=compute_key_signals(run, held_out, scores, SIGNAL_SAMPLE_SIZE),
        example=explain_moment(run, held_out.take_rows(slice(example_index, example_index + 1))),
    )


def list_plotted_models(run: Run) -> list[str]:
    """Return the name of the model of `run`, followed by those of COMPARED_MODELS that it has results for."""
    candidate_names = dict.fromkeys([run.model.name, *COMPARED_MODELS])
    return [name for name in candidate_names if name in run.held_out.metrics]


def _select_example_index(examples: Examples, scores: np.ndarray) -> int:
    """Return the index at the upper quartile of `scores` among the positive `examples` with events, or else all."""
    candidate_mask = find_positives(examples.label) & (examples.windows.end > examples.windows.begin)
    candidate_indices = np.flatnonzero(candidate_mask) if candidate_mask.any() else np.arange(len(scores))
    sorted_indices = candidate_indices[np.argsort(scores[candidate_indices], kind="stable")]
    return int(sorted_indices[len(sorted_indices) * 3 // 4])


def compute_precision_recall_curve(predictions: pl.DataFrame, model_name: str) -> pl.DataFrame:
    """Compute the recall and precision of `model_name` at geometrically spaced fractions of the top-ranked moments."""
    labels = predictions["label"].to_numpy()
    min_fraction = min(MIN_TARGETED_MOMENT_COUNT / len(labels), 1)
    targeted_fractions = np.geomspace(min_fraction, 1, PRECISION_RECALL_POINT_COUNT)
    recall = compute_gains(labels, predictions[model_name].to_numpy(), targeted_fractions)
    precision = recall * labels.mean() / targeted_fractions
    return pl.DataFrame({"recall": recall, "precision": precision, "model": model_name})


def compute_calibration_curve(
    predictions: pl.DataFrame, model_name: str, quantiles: Sequence[float] = CALIBRATION_QUANTILES
) -> pl.DataFrame:
    """Compute the mean score of `model_name` and the mean label in each bin between `quantiles` of the score."""
    session_count = predictions["session"].n_unique()
    max_quantile = max(1 - MIN_SESSIONS_PER_BIN / session_count, MAX_REQUIRED_QUANTILE)
    quantiles = [quantile for quantile in quantiles if quantile <= max_quantile]
    probabilities = predictions[model_name].to_numpy()
    bin_indices = np.searchsorted(np.quantile(probabilities, quantiles), probabilities)
    binned_predictions = predictions.select(bin_index=bin_indices, predicted=model_name, actual="label")
    bin_means = binned_predictions.group_by("bin_index").mean().sort("bin_index")
    return bin_means.select("predicted", "actual", model=pl.lit(model_name))


def _compute_group_metrics(predictions: pl.DataFrame, group_key: pl.Expr, model_names: list[str]) -> pl.DataFrame:
    """Compute each model's metrics for each value of `group_key`.

    A group with fewer than `MIN_GROUP_CONVERTER_COUNT` converting users keeps its counts and has null metrics.
    """
    key_name = group_key.meta.output_name()
    groups = predictions.with_columns(group_key).sort(key_name).group_by(key_name, maintain_order=True)
    rows = []
    for (key_value,), group in groups:
        labels = group["label"].to_numpy()
        converter_count = group.filter("label")["user"].n_unique()
        group_summary = {
            key_name: key_value,
            "moments": len(group),
            "buyers": converter_count,
            "converted": float(labels.mean()),
        }
        has_enough_converters = converter_count >= MIN_GROUP_CONVERTER_COUNT
        for model_name in model_names:
            metrics = compute_probability_metrics(labels, group[model_name].to_numpy())
            reported_metrics = metrics if has_enough_converters else dict.fromkeys(metrics)
            rows.append({"model": model_name, **group_summary, **reported_metrics})
    return pl.DataFrame(rows, infer_schema_length=None)
