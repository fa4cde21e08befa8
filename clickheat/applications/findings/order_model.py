"""Estimate each session's order probability from behavior features only.

The run's model cannot serve as this baseline. It uses devices and items as features and was trained on the same
sessions, so it would predict no orders for a failing device and hide the failure.
"""

import numpy as np
import polars as pl
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import OneHotEncoder

from clickheat.applications.findings.funnel import FunnelStep

FOLD_COUNT = 5
CLASS_COUNT = 2  # sessions without an order, and with one
L2_PENALTY = 5.0
PSEUDOCOUNT = 0.5  # total weight added to each class, so that a fold with only one class can be fitted


class ExpectedOrderModel:
    """Logistic regressions for one funnel step, cross-fitted so that a user's orders never affect their predictions.

    A *pattern* is a distinct row of behavior features. The regressions are fitted on the weighted session count of
    each pattern and class, which makes refitting fast.
    """

    def __init__(self, step: FunnelStep) -> None:
        self.step = step
        self.fold_indices = step.user_index % FOLD_COUNT
        patterns = step.behavior_features.unique().sort(pl.all())
        indexed_features = step.behavior_features.join(
            patterns.with_row_index("pattern_index"), patterns.columns, "left", maintain_order="left"
        )
        self.pattern_indices = indexed_features["pattern_index"].to_numpy().astype(np.int64)
        self.pattern_features = OneHotEncoder(sparse_output=False).fit_transform(patterns.to_numpy())

    def predict_probabilities(self, baseline_mask: np.ndarray) -> np.ndarray:
        """Return each session's order probability, fitted on the sessions in `baseline_mask` of the other folds."""
        pattern_count = len(self.pattern_features)
        session_counts = self._count_sessions(baseline_mask)
        features = np.tile(self.pattern_features, (CLASS_COUNT, 1))
        labels = np.repeat([False, True], pattern_count)
        probabilities = np.empty((FOLD_COUNT, pattern_count))
        for fold_index in range(FOLD_COUNT):
            training_counts = session_counts.sum(axis=0) - session_counts[fold_index]
            sample_weights = training_counts + PSEUDOCOUNT / pattern_count
            model = LogisticRegression(alpha=L2_PENALTY, solver="newton-cholesky")
            model.fit(features, labels, sample_weights)
            probabilities[fold_index] = model.predict_proba(self.pattern_features)[:, 1]
        return probabilities[self.fold_indices, self.pattern_indices]

    def _count_sessions(self, session_mask: np.ndarray) -> np.ndarray:
        """Return the weighted counts of the sessions in `session_mask`, with shape (folds, classes * patterns)."""
        pattern_count = len(self.pattern_features)
        flat_indices = (self.fold_indices * CLASS_COUNT + self.step.order_mask) * pattern_count + self.pattern_indices
        weights = self.step.weight * session_mask
        session_counts = np.bincount(flat_indices, weights, minlength=FOLD_COUNT * CLASS_COUNT * pattern_count)
        return session_counts.reshape(FOLD_COUNT, CLASS_COUNT * pattern_count)
