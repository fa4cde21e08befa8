"""Metrics for evaluating predictions on held-out moments."""

from typing import Any

import numpy as np
import polars as pl

from clickheat.core.metrics import compute_skill
from clickheat.core.objectives import TWEEDIE_POWER, LogLoss, Objective

TOP_PERCENTAGES = (1, 5, 10)
BOOTSTRAP_SAMPLE_COUNT = 500
MIN_NET_FRACTION = 0.5  # the sum of signed labels, relative to the sum of their magnitudes


def compute_probability_metrics(label: np.ndarray, probability: np.ndarray) -> dict[str, float | None]:
    """Return ranking and calibration metrics. They are None if `label` has only one class."""
    from sklearn.metrics import average_precision_score, roc_auc_score

    if label.all() or not label.any():
        return dict.fromkeys(("roc_auc", "pr_auc", "skill", "predicted_over_actual", "calibration_error"))
    decile_edges = np.quantile(probability, np.arange(1, 10) / 10)
    decile = np.searchsorted(decile_edges, probability)
    error_by_decile = np.bincount(decile, probability - label)
    return {
        "roc_auc": float(roc_auc_score(label, probability)),
        "pr_auc": float(average_precision_score(label, probability)),
        "skill": compute_skill(label, probability),
        "predicted_over_actual": float(probability.mean() / label.mean()),
        "calibration_error": float(np.abs(error_by_decile).sum() / len(label)),
    }


def compute_amount_metrics(label: np.ndarray, prediction: np.ndarray, objective: Objective) -> dict[str, float | None]:
    """Return the metrics of predicted amounts. One that `label` leaves undefined is None.

    `top_10` is the fraction of the labels' total in the 10% of moments with the highest prediction. Ratios to that
    total are undefined if negative labels cancel much of it.
    """
    metrics: dict[str, float | None] = dict.fromkeys(("skill", "rank_correlation", "top_10", "predicted_over_actual"))
    if len(label) and label.min() < label.max():
        metrics["skill"] = objective.compute_skill(label, prediction)
        if prediction.min() < prediction.max():
            table = pl.DataFrame({"label": label, "prediction": prediction})
            metrics["rank_correlation"] = table.select(pl.corr("label", "prediction", method="spearman")).item()
    if label.sum() > MIN_NET_FRACTION * np.abs(label).sum():
        metrics["predicted_over_actual"] = float(prediction.sum() / label.sum())
        metrics["top_10"] = float(compute_gains(label / label.mean(), prediction, np.array([0.1]))[0])
    return metrics | {"mean_absolute_error": float(np.abs(prediction - label).mean()) if len(label) else None}


def compute_revenue_metrics(spend: np.ndarray, forecast: np.ndarray) -> dict[str, float | None]:
    """Return metrics of a revenue `forecast`. They are None if `spend` is all zero.

    `skill` is the fraction of a constant's Tweedie deviance that the forecast removes, and `top_10` is the fraction of
    `spend` in the 10% of moments with the highest forecast.
    """
    from sklearn.metrics import d2_tweedie_score

    if not spend.any():
        return dict.fromkeys(("skill", "top_10", "predicted_over_actual"))
    return {
        "skill": float(d2_tweedie_score(spend, np.maximum(forecast, 1e-9), power=TWEEDIE_POWER)),
        "top_10": float(compute_gains(spend, forecast, np.array([0.1]))[0]),
        "predicted_over_actual": float(forecast.sum() / spend.sum()),
    }


def compute_gains(label: np.ndarray, score: np.ndarray, fractions: np.ndarray) -> np.ndarray:
    """Return the recall within each of the top `fractions` of the rows, ranked by `score`. Ties are split evenly.

    >>> compute_gains(np.array([1, 0, 1, 0]), np.array([0.9, 0.5, 0.5, 0.1]), np.array([0.25, 0.5])).tolist()
    [0.5, 0.75]
    """
    _, score_rank = np.unique(-score, return_inverse=True)
    cumulative_row_count = np.append(0, np.cumsum(np.bincount(score_rank)))
    cumulative_label_sum = np.append(0, np.cumsum(np.bincount(score_rank, label)))
    recall = cumulative_label_sum / max(cumulative_label_sum[-1], 1)
    return np.interp(fractions * len(label), cumulative_row_count, recall)


def aggregate_sessions(moments: pl.DataFrame, model_name: str) -> tuple[np.ndarray, np.ndarray]:
    """Return each session's label and its maximum probability in the column `model_name`.

    The maximum is used because a shop acts once per session, when the score first exceeds its threshold.
    """
    sessions = moments.group_by("session").agg(pl.col("label").any(), pl.col(model_name).max())
    return sessions["label"].to_numpy(), sessions[model_name].to_numpy()


def find_best_threshold(label: np.ndarray, probability: np.ndarray) -> float:
    """Return the decision threshold with the highest F1 score."""
    from sklearn.metrics import precision_recall_curve

    precision, recall, thresholds = precision_recall_curve(label, probability)
    half_f1 = precision * recall / (precision + recall + 1e-12)
    return float(thresholds[np.argmax(half_f1[:-1])])


def compute_scorecard(moments: pl.DataFrame, model_name: str, threshold: float) -> dict[str, Any]:
    """Return all metrics of the probabilities in the column `model_name` of `moments`."""
    return {
        **_compute_ranking_metrics(moments, model_name),
        "before_cart": _compute_ranking_metrics(moments.filter(~pl.col("carted")), model_name),
        **_compute_threshold_metrics(moments["label"].to_numpy(), moments[model_name].to_numpy(), threshold),
    }


def compute_class_scorecard(label: np.ndarray, probability: np.ndarray, threshold: float) -> dict[str, Any]:
    """Return all metrics of a task with classes, in which every moment has a label of its own."""
    return {
        "positives": int(label.sum()),
        **compute_probability_metrics(label, probability),
        **_compute_top_recalls(label, probability),
        **_compute_threshold_metrics(label, probability, threshold),
    }


def _compute_threshold_metrics(label: np.ndarray, probability: np.ndarray, threshold: float) -> dict[str, float]:
    predicted_label = probability >= threshold
    positive_count = int(label.sum())
    predicted_count = int(predicted_label.sum())
    true_positive_count = int((predicted_label & label).sum())
    return {
        "threshold": threshold,
        "precision": true_positive_count / max(predicted_count, 1),
        "recall": true_positive_count / max(positive_count, 1),
        "f1": 2 * true_positive_count / max(predicted_count + positive_count, 1),
        "accuracy": float((predicted_label == label).mean()),
        "base_rate_accuracy": float(max(label.mean(), 1 - label.mean())),
    }


def _compute_ranking_metrics(moments: pl.DataFrame, model_name: str) -> dict[str, Any]:
    session_label, session_score = aggregate_sessions(moments, model_name)
    return {
        "moments": len(moments),
        **compute_probability_metrics(moments["label"].to_numpy(), moments[model_name].to_numpy()),
        "sessions": len(session_label),
        "converting_sessions": int(session_label.sum()),
        **_compute_top_recalls(session_label, session_score),
    }


def _compute_top_recalls(label: np.ndarray, score: np.ndarray) -> dict[str, float | None]:
    recalls = compute_gains(label, score, np.array(TOP_PERCENTAGES) / 100)
    has_positives = label.any()
    metrics = {}
    for percentage, recall in zip(TOP_PERCENTAGES, recalls, strict=True):
        metrics[f"recall_top_{percentage}"] = float(recall) if has_positives else None
        metrics[f"lift_top_{percentage}"] = float(100 * recall / percentage) if has_positives else None
    return metrics


def compute_skill_leads(
    moments: pl.DataFrame, model_names: list[str], objective: Objective = LogLoss()
) -> dict[str, dict[str, dict[str, float]]]:
    """Return each model's lead in skill over each other model, as `leads[model][baseline]`.

    Each lead has a 95% interval from a Bayesian bootstrap over users. Labels that are all equal define no skill, and
    therefore no lead.
    """
    label = moments["label"].to_numpy()
    if label.min() == label.max():
        return {name: {} for name in model_names}
    user_index = moments["user"].rank("dense").to_numpy().astype(np.int64) - 1
    predictions = [label.mean(), *(moments[name].to_numpy() for name in model_names)]
    user_losses = np.stack([np.bincount(user_index, objective.compute_losses(label, values)) for values in predictions])

    rng = np.random.default_rng(0)
    user_count = user_losses.shape[1]
    resampled_losses = [user_losses @ rng.standard_exponential(user_count) for _ in range(BOOTSTRAP_SAMPLE_COUNT)]
    total_losses = np.array([user_losses.sum(1), *resampled_losses])  # (1 + samples, 1 + models)
    skills = dict(zip(model_names, (1 - total_losses[:, 1:] / total_losses[:, :1]).T, strict=True))
    return {
        name: {baseline: _summarize_lead(skills[name] - skills[baseline]) for baseline in skills if baseline != name}
        for name in skills
    }


def _summarize_lead(differences: np.ndarray) -> dict[str, float]:
    """Summarize `differences`, in which the observed value comes first and the bootstrap samples follow."""
    low, high = np.quantile(differences[1:], [0.025, 0.975])
    return {"lead": float(differences[0]), "low": float(low), "high": float(high)}
