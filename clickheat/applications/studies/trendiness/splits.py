"""The study's two evaluation protocols: the paper's random split, and a split by time.

Each F1 score is reported with `everyone_buys_f1`, the F1 of a constant positive prediction, which is 2/3 on balanced
classes.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import holidays
import numpy as np
import polars as pl

from clickheat.applications.studies.trendiness.features import add_features
from clickheat.applications.studies.trendiness.items import ItemTrends
from clickheat.core.scorecard import BOOTSTRAP_SAMPLE_COUNT, compute_probability_metrics, find_best_threshold
from clickheat.data.timeline.item_counts import compute_daily_counts
from clickheat.data.timeline.timeline import Timeline
from clickheat.tasks.session_conversion import SessionConversion
from clickheat.tasks.split import check_split, split_by_time

LOOKUP_FRACTION = 0.6  # of all sessions: the random split computes the item measures from these
TRAIN_FRACTION = 0.8  # of the remaining sessions, after class balancing
PAPER_THRESHOLD = 0.5
INTERVAL_QUANTILES = (0.025, 0.975)


@dataclass(frozen=True)
class RandomSplit:
    """The paper's protocol: class-balanced sessions from the entire period, split at random."""

    train_table: pl.DataFrame
    test_table: pl.DataFrame

    @cached_property
    def _bootstrap_weights(self) -> np.ndarray:
        return np.random.default_rng(0).poisson(size=(BOOTSTRAP_SAMPLE_COUNT, len(self.test_table))).astype(np.float32)

    def evaluate_probabilities(self, probabilities: np.ndarray, control_probabilities: np.ndarray) -> dict[str, float]:
        """Return the metrics at `PAPER_THRESHOLD`, and the F1 gain over the control with its 95% bootstrap interval."""
        labels = self.test_table["label"].to_numpy()
        predictions = probabilities > PAPER_THRESHOLD
        control_predictions = control_probabilities > PAPER_THRESHOLD
        metrics = compute_classification_metrics(labels, predictions)
        control_metrics = compute_classification_metrics(labels, control_predictions)

        bootstrap_f1 = _compute_f1(labels, predictions, self._bootstrap_weights)
        control_bootstrap_f1 = _compute_f1(labels, control_predictions, self._bootstrap_weights)
        gain_low, gain_high = np.quantile(bootstrap_f1 - control_bootstrap_f1, INTERVAL_QUANTILES).tolist()
        return metrics | {"gain": metrics["f1"] - control_metrics["f1"], "gain_low": gain_low, "gain_high": gain_high}


@dataclass(frozen=True)
class TemporalSplit:
    """A split by time: class-balanced sessions of the training period, and all sessions after it.

    The column `part` of `test_table` is "validation" or "test" for the last click of each session in those periods,
    and "live" for every click in the test period.
    """

    train_table: pl.DataFrame
    test_table: pl.DataFrame

    def evaluate_scores(self, scores: np.ndarray) -> dict[str, float | None]:
        """Return the test metrics of `scores`, at the threshold that maximizes F1 in the validation period."""
        labels = self.test_table["label"].to_numpy()
        parts = self.test_table["part"]
        validation_mask = (parts == "validation").to_numpy()
        test_mask = (parts == "test").to_numpy()
        live_mask = (parts == "live").to_numpy()

        threshold = find_best_threshold(labels[validation_mask], scores[validation_mask])
        predictions = scores >= threshold
        validation_metrics = compute_classification_metrics(labels[validation_mask], predictions[validation_mask])
        test_metrics = compute_classification_metrics(labels[test_mask], predictions[test_mask])

        metrics: dict[str, float | None] = {"validation_f1": validation_metrics["f1"]}
        metrics |= {f"later_{name}": value for name, value in test_metrics.items()}
        for prefix, row_mask in (("later", test_mask), ("live", live_mask)):
            ranking_metrics = compute_probability_metrics(labels[row_mask], scores[row_mask])
            metrics |= {f"{prefix}_{name}": ranking_metrics[name] for name in ("roc_auc", "pr_auc")}
        return metrics


def build_random_split(
    timeline: Timeline,
    sessions: pl.DataFrame,
    reviews: pl.DataFrame | None,
    calendar: holidays.HolidayBase,
    seed: int,
    min_class_size: int,
) -> RandomSplit | None:
    """Split `sessions` as the paper does, or return None if a class has fewer than `min_class_size` rows.

    The item measures are computed from a random `LOOKUP_FRACTION` of all sessions, which is excluded from both tables.
    """
    rng = np.random.default_rng([seed, 1])
    lookup_mask = rng.random(len(timeline.sessions.first_event)) < LOOKUP_FRACTION
    remaining_sessions = sessions.filter(~lookup_mask[sessions["session"].to_numpy()])
    balanced_sessions = _balance_classes(remaining_sessions, seed)
    class_size = len(balanced_sessions) // 2
    if class_size < min_class_size:
        return None

    lookup_item_codes = np.where(lookup_mask[timeline.sessions.index_by_event], timeline.item_code, -1)
    lookup_counts = compute_daily_counts(replace(timeline, item_code=lookup_item_codes))
    trends = ItemTrends.from_daily_counts(lookup_counts, timeline.item_ids, reviews)
    feature_table = add_features(timeline, balanced_sessions, trends, calendar)
    is_train = pl.int_range(pl.len()).over("label") < round(TRAIN_FRACTION * class_size)
    return RandomSplit(feature_table.filter(is_train), feature_table.filter(~is_train))


def build_temporal_split(
    timeline: Timeline,
    sessions: pl.DataFrame,
    trends: ItemTrends,
    calendar: holidays.HolidayBase,
    test_from_us: int | None,
    seed: int,
) -> TemporalSplit:
    """Split `sessions` into the periods that `compare` uses, by the time of each session's first click.

    Raises `ClickheatError` if a period has too few conversions.
    """
    clicks = split_by_time(SessionConversion().make_labels(timeline), True, test_from_us)
    session_periods = clicks.filter(pl.col("step") == 0).select("session", "split")
    sessions = sessions.join(session_periods, on="session", maintain_order="left")
    check_split(sessions, SessionConversion(), timeline.duration)

    period = pl.col("split")
    train_moments = _balance_classes(sessions.filter(period == "train"), seed)
    held_out_sessions = sessions.filter(period.is_in(["validation", "test"])).with_columns(part=period.cast(pl.String))
    live_clicks = clicks.join(sessions.filter(period == "test"), on="session", how="semi", maintain_order="left")
    test_moments = pl.concat([held_out_sessions, live_clicks.with_columns(part=pl.lit("live"))])
    return TemporalSplit(
        train_table=add_features(timeline, train_moments, trends, calendar),
        test_table=add_features(timeline, test_moments, trends, calendar),
    )


def compute_classification_metrics(labels: np.ndarray, predictions: np.ndarray) -> dict[str, float]:
    """Return the F1, precision and accuracy of Boolean `predictions`, and the F1 of a constant positive prediction.

    >>> compute_classification_metrics(np.array([True, True, False, False]), np.array([True, False, False, False]))
    {'f1': 0.6666666666666666, 'everyone_buys_f1': 0.6666666666666666, 'precision': 1.0, 'accuracy': 0.75}
    """
    weights = np.ones(len(labels))
    constant_predictions = np.ones(len(labels), bool)
    true_positive_count = int((labels & predictions).sum())
    return {
        "f1": float(_compute_f1(labels, predictions, weights)),
        "everyone_buys_f1": float(_compute_f1(labels, constant_predictions, weights)),
        "precision": true_positive_count / max(int(predictions.sum()), 1),
        "accuracy": float((labels == predictions).mean()),
    }


def _compute_f1(labels: np.ndarray, predictions: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the weighted F1 score, or one score per row if `weights` is a matrix."""
    true_positive_weight = weights @ (labels & predictions)
    return 2 * true_positive_weight / np.maximum(weights @ labels + weights @ predictions, 1)


def _balance_classes(sessions: pl.DataFrame, seed: int) -> pl.DataFrame:
    """Shuffle `sessions`, and downsample the majority class to the size of the minority class."""
    positive_count = int(sessions["label"].sum())
    class_size = min(positive_count, len(sessions) - positive_count)
    shuffled_sessions = sessions[np.random.default_rng(seed).permutation(len(sessions))]
    return shuffled_sessions.filter(pl.int_range(pl.len()).over("label") < class_size)
