"""Compute the curves and tables that the report shows for the held-out moments of a target or a label table."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import polars as pl

from clickheat.applications.explanations.diagnostics import (
    compute_calibration_curve,
    compute_precision_recall_curve,
    list_plotted_models,
)
from clickheat.applications.explanations.gains import TARGETED_FRACTIONS, TOP_FRACTION
from clickheat.core.durations import DAY
from clickheat.core.objectives import Objective, find_positives
from clickheat.core.scorecard import compute_amount_metrics, compute_probability_metrics
from clickheat.data.timeline.timeline import NEVER
from clickheat.dataset.examples import Examples
from clickheat.inference.run import Run

CALIBRATION_QUANTILES = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.98, 0.995)
AGE_BIN_EDGES_DAYS = (1, 3, 7, 14, 30, 90)
EVENT_COUNT_BIN_EDGES = (0, 5, 20, 100, 500)
MIN_GROUP_USER_COUNT = 5  # on each side of `find_positives`; a group with fewer has null metrics


@dataclass(frozen=True)
class TopMeanCurves:
    """The mean label in each top fraction of the held-out moments, ranked by a model or by a baseline rule."""

    model_curves: dict[str, np.ndarray]  # model name -> mean label at each of TARGETED_FRACTIONS; the run's is first
    rule_curves: dict[str, np.ndarray]
    mean_label: float
    model_bottom_mean: float  # the mean label in the `TOP_FRACTION` that the run's model ranks last

    @property
    def model_top_mean(self) -> float:
        """The mean label in the `TOP_FRACTION` of the run's model."""
        return _get_top_mean(next(iter(self.model_curves.values())))

    @property
    def best_rule_name(self) -> str:
        return max(self.rule_curves, key=lambda name: _get_top_mean(self.rule_curves[name]))

    @property
    def rule_top_mean(self) -> float:
        """The mean label in the `TOP_FRACTION` of the best baseline rule."""
        return _get_top_mean(self.rule_curves[self.best_rule_name])


@dataclass(frozen=True)
class OutcomeDiagnostics:
    """The data of the charts and tables in the report of an outcome task."""

    top_means: TopMeanCurves
    precision_recall_curves: pl.DataFrame | None  # as in `Diagnostics`; None for amounts
    calibration_curves: pl.DataFrame  # as in `Diagnostics`
    group_tables: dict[str, pl.DataFrame]  # grouping -> `compute_group_table`; each has more than one group


def compute_outcome_diagnostics(run: Run, held_out: Examples) -> OutcomeDiagnostics:
    """Compute the diagnostics of `run`. `held_out` must have the moments of its held-out predictions, in order."""
    predictions = run.held_out.predictions
    objective = run.task.objective
    model_names = list_plotted_models(run)
    labels = predictions["label"].to_numpy()
    ages_us, event_counts = measure_activity(held_out)

    precision_recall_curves = None
    if objective.is_classification:
        precision_recall_curves = pl.concat(compute_precision_recall_curve(predictions, name) for name in model_names)
    groupings = {"last event": _bin_ages(ages_us), "earlier events": _bin_event_counts(event_counts)}
    return OutcomeDiagnostics(
        top_means=TopMeanCurves(
            model_curves={name: compute_top_means(labels, predictions[name].to_numpy()) for name in model_names},
            rule_curves=compute_rule_curves(labels, ages_us, event_counts),
            mean_label=float(labels.mean()),
            model_bottom_mean=_get_top_mean(compute_top_means(labels, -predictions[run.model.name].to_numpy())),
        ),
        precision_recall_curves=precision_recall_curves,
        calibration_curves=pl.concat(
            compute_calibration_curve(predictions, name, CALIBRATION_QUANTILES) for name in model_names
        ),
        group_tables={
            name: compute_group_table(predictions, groups, objective)
            for name, groups in groupings.items()
            if groups.n_unique() > 1
        },
    )


def measure_activity(examples: Examples) -> tuple[np.ndarray, np.ndarray]:
    """Return the age of each moment's latest event, which is NEVER without one, and its number of events so far."""
    timeline = examples.timeline
    windows = timeline.locate_windows(examples.windows.user_index, examples.windows.cutoff_time, NEVER // 2)
    cumulative_counts = np.append(0, np.cumsum(timeline.multiplicity, dtype=np.int64))
    ages_us = np.where(windows.end > windows.begin, windows.cutoff_time - timeline.time[windows.end - 1], NEVER)
    return ages_us, cumulative_counts[windows.end] - cumulative_counts[windows.begin]


def compute_top_means(labels: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Return the mean of `labels` in each of the top TARGETED_FRACTIONS by `scores`. Ties are split evenly.

    >>> compute_top_means(np.array([6.0, -2.0, 4.0, -12.0]), np.array([3, 2, 2, 1]))[[0, 200, 400]].tolist()
    [6.0, 3.5, -1.0]
    """
    _, score_ranks = np.unique(-scores, return_inverse=True)
    cumulative_row_counts = np.append(0, np.cumsum(np.bincount(score_ranks)))
    cumulative_label_sums = np.append(0, np.cumsum(np.bincount(score_ranks, labels)))
    row_counts = np.maximum(TARGETED_FRACTIONS * len(labels), 1)
    return np.interp(row_counts, cumulative_row_counts, cumulative_label_sums) / row_counts


def compute_rule_curves(labels: np.ndarray, ages_us: np.ndarray, event_counts: np.ndarray) -> dict[str, np.ndarray]:
    """Return the top means of a ranking by recency and of one by event count, each in its better direction."""
    rule_pairs = (
        {"most recent first": -ages_us, "least recent first": ages_us},
        {"most events first": event_counts, "fewest events first": -event_counts},
    )
    curves = {}
    for scores_by_rule in rule_pairs:
        pair_curves = {name: compute_top_means(labels, scores) for name, scores in scores_by_rule.items()}
        name, curve = max(pair_curves.items(), key=lambda item: _get_top_mean(item[1]))
        curves[name] = curve
    return curves


def compute_group_table(predictions: pl.DataFrame, groups: pl.Series, objective: Objective) -> pl.DataFrame:
    """Return `group`, `moments`, `users`, `actual`, `predicted`, `ranking` and `skill` for each value of `groups`.

    `ranking` is the ROC-AUC for classes, and the rank correlation for amounts.
    """
    rows = []
    for group in predictions.with_columns(group=groups).sort("group").partition_by("group"):
        labels = group["label"].to_numpy()
        scores = group[objective.score_column].to_numpy()
        positive_mask = find_positives(labels)
        rarer_user_count = min(group["user"].filter(mask).n_unique() for mask in (positive_mask, ~positive_mask))
        metrics: dict[str, float | None] = {}
        if rarer_user_count >= MIN_GROUP_USER_COUNT and objective.is_classification:
            metrics = compute_probability_metrics(labels, scores)
        elif rarer_user_count >= MIN_GROUP_USER_COUNT:
            metrics = compute_amount_metrics(labels, scores, objective)
        rows.append(
            {
                "group": group["group"][0],
                "moments": len(group),
                "users": group["user"].n_unique(),
                "actual": float(labels.mean()),
                "predicted": float(scores.mean()),
                "ranking": metrics.get("roc_auc" if objective.is_classification else "rank_correlation"),
                "skill": metrics.get("skill"),
            }
        )
    return pl.DataFrame(rows, infer_schema_length=None)


def _get_top_mean(curve: np.ndarray) -> float:
    return float(np.interp(TOP_FRACTION, TARGETED_FRACTIONS, curve))


def _bin_ages(ages_us: np.ndarray) -> pl.Series:
    inner_names = [f"{start} to {end} days ago" for start, end in pairwise(AGE_BIN_EDGES_DAYS)]
    names = ["in the last day", *inner_names, f"at least {AGE_BIN_EDGES_DAYS[-1]} days ago", "none"]
    edges_us = [*(days * DAY for days in AGE_BIN_EDGES_DAYS), NEVER]
    return pl.Series(names, dtype=pl.Enum(names)).gather(np.searchsorted(edges_us, ages_us, side="right"))


def _bin_event_counts(event_counts: np.ndarray) -> pl.Series:
    inner_names = [f"{start + 1} to {end}" for start, end in pairwise(EVENT_COUNT_BIN_EDGES)]
    names = ["none", *inner_names, f"over {EVENT_COUNT_BIN_EDGES[-1]}"]
    return pl.Series(names, dtype=pl.Enum(names)).gather(np.searchsorted(EVENT_COUNT_BIN_EDGES, event_counts))
