"""Reject the attributes of an outcome task that nearly determine its label, or that were computed after a moment.

The checks fit no parameters, so they may read all labels and events, including those of the test period.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl

from clickheat.core.check_names import append_check_name
from clickheat.core.errors import ClickheatError
from clickheat.core.objectives import find_positives
from clickheat.data.timeline.timeline import NEVER
from clickheat.dataset.attribute_columns import AttributeColumn
from clickheat.dataset.examples import Examples
from clickheat.dataset.leakage import (
    CHECK_NAME,
    MAX_AUC,
    MIN_CLASS_COUNT,
    compute_ordered_auc,
    find_certain_groups,
    format_event_column_error,
    format_table_error,
)
from clickheat.dataset.leakage_histories import EntityHistories

MAX_MOMENT_COUNT = 100_000  # above this, the checks read a sample of the users
MAX_AMOUNT_AUC = 0.98  # for amounts above the median, which a valid earlier amount predicts well
MAX_AUC_GAIN = 0.1  # over the AUC for a target's earlier periods, which a persistent trait predicts equally well
MAX_FLAG_VALUE_COUNT = 3  # a numeric column with no more values is treated as categorical


def check_outcome_leakage(examples: Examples) -> None:
    """Raise ClickheatError if an attribute of the labeled `examples` reveals their labels or their later events."""
    columns = examples.encoder.attributes.columns
    if not columns:
        return
    user_stride = len(examples) // MAX_MOMENT_COUNT + 1
    if user_stride > 1:
        examples = examples.take_rows(np.flatnonzero(examples.windows.user_index % user_stride == 0))
    labels = LabelSample(examples)
    histories = {key: EntityHistories(examples, key) for key in ("user", "item")}
    for column, codes in zip(columns, examples.attribute_codes.T, strict=True):
        group_indices = np.unique(codes, return_inverse=True)[1]
        is_categorical = column.levels is not None or int(group_indices.max(initial=0)) < MAX_FLAG_VALUE_COUNT
        entities = histories["item" if column.source == "item" else "user"]
        if labels.is_determined_by(group_indices, is_categorical):
            _raise_leakage_error(examples, column, "nearly determine the label")
        if column.source != "item" and labels.is_user_outcome_determined_by(group_indices):
            _raise_leakage_error(examples, column, "show which users ever have the outcome")
        if is_categorical and column.source != "item" and entities.has_departed_group(group_indices):
            _raise_leakage_error(examples, column, "show which users have left by the end of the events")
        if not is_categorical and (statistic_name := entities.find_reproduced_statistic(codes)):
            _raise_leakage_error(examples, column, f"match each {entities.key}'s {statistic_name}, after its moments")


def _raise_leakage_error(examples: Examples, column: AttributeColumn, leakage_reason: str) -> None:
    if column.source == "event":
        message = format_event_column_error(column.name, leakage_reason)
    else:
        is_dated = "time" in examples.encoder.attributes.tables[column.source].columns
        message = format_table_error(column.source, column.name, leakage_reason, is_dated)
    raise ClickheatError(append_check_name(message, CHECK_NAME))


@dataclass(frozen=True)
class LabelSample:
    """The labels of `examples`, which are sorted by user and time. `group_indices` has an entry for each of them."""

    examples: Examples

    def is_determined_by(self, group_indices: np.ndarray, is_categorical: bool) -> bool:
        """Return whether the groups nearly determine the labels, and not because the outcome is a user's habit."""
        is_classification = self.examples.objective.is_classification
        auc = _compute_cross_fitted_auc(group_indices, self._positive_mask, self._user_ranks)
        is_determined = auc >= (MAX_AUC if is_classification else MAX_AMOUNT_AUC)
        if is_classification and is_categorical and len(self._user_offsets) == len(group_indices):
            weights = np.ones(len(group_indices))
            is_determined |= bool(find_certain_groups(group_indices, self._positive_mask, weights).any())
        # Every user is active within the lookback, so a habit of inactivity shows only before it.
        task = self.examples.encoder.task
        delays_us = (task.horizon_us, task.horizon_us + task.max_event_age)
        return is_determined and all(
            auc - self._compute_earlier_auc(group_indices, delay_us) > MAX_AUC_GAIN for delay_us in delays_us
        )

    def is_user_outcome_determined_by(self, group_indices: np.ndarray) -> bool:
        """Return whether the groups at each user's first moment show who ever has an outcome that occurs only once."""
        if self._single_outcome_mask is None:
            return False
        first_groups = group_indices[self._user_offsets]
        return (
            _compute_cross_fitted_auc(first_groups, self._single_outcome_mask, np.arange(len(first_groups))) >= MAX_AUC
        )

    @cached_property
    def _positive_mask(self) -> np.ndarray:
        return find_positives(self.examples.label)

    @cached_property
    def _user_ranks(self) -> np.ndarray:
        return np.unique(self.examples.windows.user_index, return_inverse=True)[1]

    @cached_property
    def _user_offsets(self) -> np.ndarray:
        return np.flatnonzero(np.diff(self._user_ranks, prepend=-1))

    @cached_property
    def _single_outcome_mask(self) -> np.ndarray | None:
        """Whether each user has a positive label, or None unless most users' positive labels share one horizon."""
        if not self.examples.objective.is_classification or not self._positive_mask.any():
            return None
        positives = pl.DataFrame({"user": self._user_ranks, "time": self.examples.windows.cutoff_time})
        spans = positives.filter(self._positive_mask).group_by("user").agg(pl.max("time") - pl.min("time"))
        if np.median(spans["time"].to_numpy()) > self.examples.encoder.task.horizon_us:
            return None
        return np.logical_or.reduceat(self._positive_mask, self._user_offsets)

    def _compute_earlier_auc(self, group_indices: np.ndarray, delay_us: int) -> float:
        """Return the AUC of the groups for the target at `delay_us` before each moment, or 0.5 without a target."""
        timeline = self.examples.timeline
        earlier = timeline.locate_windows(
            self.examples.windows.user_index, self.examples.windows.cutoff_time - delay_us, NEVER // 2
        )
        has_started = earlier.end > earlier.begin
        earlier = earlier.take_rows(has_started)
        labels = self.examples.encoder.task.compute_labels(timeline, earlier.user_index, earlier.cutoff_time)
        if labels is None:
            return 0.5
        return _compute_cross_fitted_auc(
            group_indices[has_started], find_positives(labels), self._user_ranks[has_started]
        )


def _compute_cross_fitted_auc(group_indices: np.ndarray, labels: np.ndarray, user_ranks: np.ndarray) -> float:
    """Return the ROC-AUC of each group's positive rate among the other half of the users, or 0.5 if users are few."""
    if min(np.count_nonzero(np.bincount(user_ranks[mask])) for mask in (labels, ~labels)) < MIN_CLASS_COUNT:
        return 0.5
    fold_by_user = np.random.default_rng(0).integers(2, size=user_ranks.max() + 1)
    cell_indices = 2 * group_indices + fold_by_user[user_ranks]
    cell_count = 2 * (group_indices.max() + 1)
    positive_counts = np.bincount(cell_indices, labels, cell_count)
    negative_counts = np.bincount(cell_indices, ~labels, cell_count)
    rates = (positive_counts + labels.mean()) / (positive_counts + negative_counts + 1)
    score_ranks = np.unique(rates.reshape(-1, 2)[:, ::-1].ravel(), return_inverse=True)[1]
    return compute_ordered_auc(np.bincount(score_ranks, positive_counts), np.bincount(score_ranks, negative_counts))
