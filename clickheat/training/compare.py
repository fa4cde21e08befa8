"""Evaluate fitted models on the same held-out moments, and select one."""

from collections.abc import Collection

import numpy as np
import polars as pl

from clickheat.core.objectives import Objective
from clickheat.core.scorecard import (
    compute_amount_metrics,
    compute_class_scorecard,
    compute_scorecard,
    compute_skill_leads,
    find_best_threshold,
)
from clickheat.data.ingest.privacy import pseudonymize_ids
from clickheat.models.held_out import AGE_COLUMN, MAX_TOP_LOSS_COUNT, MOMENT_COLUMNS, HeldOutResults, compress_heatmaps
from clickheat.training.fit import BLEND_NAME, MODEL_NAMES, FitResult


def compare_models(
    fit_results: dict[str, FitResult], selected_name: str | None = None, baseline_names: Collection[str] = ()
) -> tuple[str, HeldOutResults]:
    """Return the name of the selected model, and the held-out results of all `fit_results`.

    `selected_name` defaults to the blend if it was fitted, and otherwise to the best built-in model on validation data
    that is not in `baseline_names`.
    """
    evaluation_sets = next(iter(fit_results.values())).evaluation_sets
    held_out = evaluation_sets.held_out
    objective = held_out.objective
    held_out_trend = held_out.get_trend()
    uniform_mask = evaluation_sets.validation.moments["uniform"].to_numpy()
    validation = evaluation_sets.validation.select_uniform_sample()
    validation_trend = validation.get_trend()

    validation_scores = {}
    held_out_scores = {}
    for name, result in fit_results.items():
        validation_scores[name] = result.calibration(result.logits.validation[uniform_mask], validation_trend)
        held_out_scores[name] = result.calibration(result.logits.held_out, held_out_trend)
    predictions = held_out.moments.select(MOMENT_COLUMNS)
    if not held_out.encoder.task.is_conversion:
        predictions = predictions.with_columns(held_out.compute_last_event_ages().alias(AGE_COLUMN))
    predictions = predictions.hstack(pl.DataFrame(held_out_scores))

    skill_leads = compute_skill_leads(predictions, list(fit_results), objective)
    metrics = {}
    for name, result in fit_results.items():
        if objective.is_classification:
            threshold = find_best_threshold(validation.label, validation_scores[name])
            if held_out.encoder.task.is_conversion:
                scorecard = compute_scorecard(predictions, name, threshold)
            else:
                scorecard = compute_class_scorecard(held_out.label, held_out_scores[name], threshold)
        else:
            scorecard = compute_amount_metrics(held_out.label, held_out_scores[name], objective)
        metrics[name] = scorecard | {
            "seconds": result.seconds,
            "period": predictions["split"][0],
            "skill_lead": skill_leads[name],
        }

    if selected_name is None:
        candidate_scores = {name: scores for name, scores in validation_scores.items() if name not in baseline_names}
        selected_name = _select_model(validation.label, candidate_scores, objective)
    predictions = predictions.with_columns(
        pseudonymize_ids(predictions["user"]), pl.col(selected_name).alias(objective.score_column)
    )
    top_losses = _find_top_losses(predictions, objective)
    heatmaps = held_out.take_rows(top_losses["index"].to_numpy()).render_heatmaps()
    return selected_name, HeldOutResults(predictions, metrics, top_losses.drop("index"), compress_heatmaps(heatmaps))


def _select_model(labels: np.ndarray, scores_by_model: dict[str, np.ndarray], objective: Objective) -> str:
    built_in_names = [name for name in scores_by_model if name in MODEL_NAMES]
    if BLEND_NAME in built_in_names:
        return BLEND_NAME
    return max(built_in_names, key=lambda name: objective.compute_skill(labels, scores_by_model[name]))


def _find_top_losses(predictions: pl.DataFrame, objective: Objective) -> pl.DataFrame:
    """Return the rows of `predictions` with the highest loss, at most one per user, with `loss` and `index`.

    A converting session is represented by its last moment, where the model has the most information. Any other
    session is represented by its highest-scoring moment.
    """
    losses = objective.compute_losses(predictions["label"].to_numpy(), predictions[objective.score_column].to_numpy())
    is_underpredicted = pl.col("label") > pl.col(objective.score_column)
    return (
        predictions.with_columns(loss=losses)
        .with_row_index()
        .filter(~is_underpredicted | pl.col("session").is_last_distinct())
        .sort("loss", descending=True, maintain_order=True)
        .filter(pl.col("user").is_first_distinct())
        .filter(pl.int_range(pl.len()).over(is_underpredicted, "returning", "step") < MAX_TOP_LOSS_COUNT)
    )
