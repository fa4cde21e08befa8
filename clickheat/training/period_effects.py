"""Reduce the changes over time that all users' labels share, such as a holiday or a season, before a model is fitted.

Histories grow with the export, so a model could recognize a period by them, learn its level, and extrapolate that to
later moments. With smaller effects it mainly learns how users differ, and the calibration sets the level.
"""

from dataclasses import replace

import numpy as np
import polars as pl

from clickheat.core.objectives import TweedieDeviance
from clickheat.dataset.examples import Examples
from clickheat.dataset.sampling import sample_by_importance
from clickheat.models.linear import compute_log_rfm
from clickheat.training.linear import fit_glm

PERIOD_COUNT = 12  # each has about the same number of moments
SAMPLE_SIZE = 40_000
INVERSE_PENALTY = 0.1
# Of each effect. A level can persist, so what remains lets a model follow the latest periods in part.
REMOVED_FRACTION = 0.5


def reduce_period_effects(examples: Examples) -> Examples:
    """Return `examples` with labels or weights that offset each period's effect in a linear model of RFM."""
    cutoff_time = examples.windows.cutoff_time
    period_starts = np.unique(np.quantile(cutoff_time, np.arange(1, PERIOD_COUNT) / PERIOD_COUNT))
    period_index = np.searchsorted(period_starts, cutoff_time)

    rows, weights = sample_by_importance(examples.moments, examples.weight, SAMPLE_SIZE, np.random.default_rng(0))
    sample = examples.take_rows(rows, weights / weights.mean())
    indicators = np.eye(PERIOD_COUNT)[period_index[rows]]
    features = compute_log_rfm(sample)
    z_scores = (features - features.mean(0)) / (features.std(0) + 1e-3)
    effects = fit_glm(INVERSE_PENALTY, np.hstack([indicators, z_scores]), sample)["weight"][period_index]
    effects = REMOVED_FRACTION * (effects - effects.mean())

    if examples.objective.is_classification:
        factors = np.exp(np.where(examples.label, -effects, effects) / 2)
        column = pl.Series("weight", examples.weight * factors, pl.Float32)
    elif isinstance(examples.objective, TweedieDeviance):
        column = pl.Series("label", examples.label / np.exp(effects))
    else:
        column = pl.Series("label", examples.label - examples.objective.scale * effects)
    return replace(examples, label_table=examples.moments.with_columns(column))
