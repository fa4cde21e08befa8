"""Estimate how the level of the labels follows the time of year, from the daily activity of over a year.

The yearly profile comes from the session counts, which cover more days than the labels and do not depend on how much
history a moment has. The labels only determine its coefficient.
"""

import numpy as np
import polars as pl

from clickheat.core.durations import DAY
from clickheat.core.objectives import Objective
from clickheat.data.timeline.days import DAYS_PER_WEEK, DAYS_PER_YEAR, to_local_day

MIN_REPEATED_WEEKS = 13  # that also occur a year earlier, which shows whether the pattern repeats
MIN_LABELED_WEEKS = 26
MAX_ACTIVITY_FACTOR = 2.0  # the profile is clipped to this factor in both directions


def fit_seasonal_logits(
    session_counts: pl.DataFrame, moments: pl.DataFrame, objective: Objective, horizon_us: int, timezone: str
) -> list[float]:
    """Return the seasonal term of the logit for each day modulo DAYS_PER_YEAR, or an empty list if it is unknown.

    `session_counts` has `day` and `sessions`. Its days after the last `label_time` in `moments` are not read.
    """
    if not horizon_us or moments.is_empty():
        return []
    end_day = to_local_day(moments["label_time"].to_physical().to_numpy(), timezone).max()
    days, counts = session_counts.filter(pl.col("day") < end_day).select("day", "sessions").to_numpy().T
    if not len(days) or days.max() - days.min() < DAYS_PER_YEAR + MIN_REPEATED_WEEKS * DAYS_PER_WEEK:
        return []
    activity = _remove_growth(np.bincount(days - days.min(), counts))
    profile = np.roll(_compute_profile(activity, max(horizon_us // DAY, DAYS_PER_WEEK)), days.min())
    weight = _measure_repetition(activity) * _fit_coefficient(profile, moments, objective, timezone)
    return (weight * profile).tolist() if weight else []


def _remove_growth(activity: np.ndarray) -> np.ndarray:
    """Divide the daily `activity` by its exponential trend, which is measured between the same days of two years."""
    yearly_growth = activity[DAYS_PER_YEAR:].sum() / activity[:-DAYS_PER_YEAR].sum()
    return activity / yearly_growth ** (np.arange(len(activity)) / DAYS_PER_YEAR)


def _compute_profile(activity: np.ndarray, window_days: int) -> np.ndarray:
    """Return the log ratio of the activity in the `window_days` from each day of the year to its yearly mean."""
    day_of_year = np.arange(len(activity)) % DAYS_PER_YEAR
    mean_activity = np.bincount(day_of_year, activity) / np.bincount(day_of_year)
    windows = (np.arange(DAYS_PER_YEAR)[:, None] + np.arange(window_days)) % DAYS_PER_YEAR
    ratio = mean_activity[windows].mean(1) / mean_activity.mean()
    return np.log(ratio.clip(1 / MAX_ACTIVITY_FACTOR, MAX_ACTIVITY_FACTOR))


def _measure_repetition(activity: np.ndarray) -> float:
    """Return the correlation of the weekly `activity` with that of a year earlier, or 0 if it is not positive."""
    weekly_activity = np.convolve(activity, np.ones(DAYS_PER_WEEK), "valid")
    table = pl.DataFrame({"later": weekly_activity[DAYS_PER_YEAR:], "earlier": weekly_activity[:-DAYS_PER_YEAR]})
    return max(table.select(pl.corr("later", "earlier").fill_nan(0)).item(), 0)


def _fit_coefficient(profile: np.ndarray, moments: pl.DataFrame, objective: Objective, timezone: str) -> float:
    """Return the slope of the weekly mean label's logit on `profile`, given a linear and a logarithmic trend."""
    day = to_local_day(moments["time"].to_physical().to_numpy(), timezone)
    table = pl.DataFrame(
        {"week": (day - day.min()) // DAYS_PER_WEEK, "label": moments["label"], "season": profile[day % DAYS_PER_YEAR]}
    )
    weeks = table.group_by("week").agg(pl.col("label", "season").mean(), size=pl.len()).sort("week")
    if len(weeks) < MIN_LABELED_WEEKS:
        return 0
    week, label, season, size = weeks.to_numpy().T
    design_matrix = np.column_stack([season, np.ones(len(week)), week, np.log1p(week)])
    weights = np.sqrt(size)
    return float(np.linalg.lstsq(design_matrix * weights[:, None], objective.to_logits(label) * weights)[0][0])
