"""Evaluate a saved model period by period on moments that it was not trained on, against its held-out metrics."""

import math
from datetime import timedelta
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from clickheat.applications.campaigns.evaluation_moments import find_evaluation_moments
from clickheat.core.configuration import SideTableConfig
from clickheat.core.durations import DAY
from clickheat.core.objectives import Objective, SquaredError
from clickheat.core.scorecard import compute_amount_metrics, compute_probability_metrics
from clickheat.data.shards.shards import Shards
from clickheat.data.timeline.days import DAYS_PER_WEEK, EPOCH, to_local_day
from clickheat.data.validation.coverage import TimeCoverage
from clickheat.dataset.user_sampling import UserSample
from clickheat.inference.forecasts import select_forecast_metrics
from clickheat.inference.input_warnings import log_input_warnings
from clickheat.inference.run import Run
from clickheat.tasks.task import Task

# Values of the column `period`, besides "week 1" or "period 1" and so on.
HELD_OUT_PERIOD = "held-out"
ALL_LATER_PERIOD = "all later"

STEADY_STATUS = "steady"  # the `verdict` of a period with enough data and no degradation

MIN_OUTCOME_USER_COUNT = 10  # observed or predicted users with a nonzero label, for a period to be diagnosed
DRIFT_Z_SCORE = 2.58  # a two-sided test at the 1% level
# A smaller change than these does not justify retraining, even if it is significant.
MIN_SKILL_RATIO = 0.9  # skill divided by held-out skill
MAX_RATE_RATIO = 1.25  # between the mean label and the mean score, in either direction
MAX_STANDARDIZED_BIAS = 0.25  # for signed amounts: the mean error, in standard deviations of the training labels


class MetricEstimate(NamedTuple):
    """The value of a metric, and its standard error."""

    value: float
    standard_error: float


def get_period_day_count(task: Task) -> int:
    """Return the length of an evaluation period: a week, or the whole weeks that span an outcome's horizon."""
    week_count = 1 if task.is_conversion else math.ceil(task.horizon_us / (DAYS_PER_WEEK * DAY))
    return DAYS_PER_WEEK * max(week_count, 1)


def get_period_noun(task: Task) -> str:
    """Return the word for an evaluation period of `task`."""
    return "week" if get_period_day_count(task) == DAYS_PER_WEEK else "period"


def get_user_count_column(task: Task) -> str:
    """Return the name of the column that counts a period's users with a positive label, or all users for an amount."""
    if task.is_conversion:
        return "converting_visitors"
    return "positive_users" if task.objective.is_classification else "users"


def compute_weekly_metrics(
    run: Run,
    shards: Shards,
    sample: UserSample,
    coverage: TimeCoverage,
    side_table_config: SideTableConfig,
    labels: pl.DataFrame | None = None,
) -> pl.DataFrame:
    """Return the metrics of `run`: a row for the held-out moments, one per period of new ones, and one for all periods.

    The metrics are computed on `sample`, which has all users of `shards` or of `labels`, or a uniform sample of them.
    """
    task = run.task
    validation = run.validate_events(shards)
    updated_run = run.prepare_for_events(shards, side_table_config, validation)
    moments = find_evaluation_moments(run, shards, sample, coverage, validation, labels)
    examples = updated_run.encode(sample.events, moments)
    log_input_warnings(updated_run, shards, int(np.median(examples.windows.cutoff_time)))
    local_day = to_local_day(examples.windows.cutoff_time, run.timezone)
    period_number = (local_day - local_day.min()) // get_period_day_count(task) + 1
    moments = moments.with_columns(score=run.predict(examples), day=local_day, period=period_number).with_row_index()
    partitions = moments.sort("period").partition_by("period")
    moments_by_period = {f"{get_period_noun(task)} {rows['period'][0]}": rows for rows in partitions}
    moments_by_period[ALL_LATER_PERIOD] = moments

    predictions = run.held_out.predictions
    held_out_day = to_local_day(predictions["time"].to_physical().to_numpy(), run.timezone)
    held_out_moments = predictions.select("user", "label", score=task.objective.score_column, day=held_out_day)
    held_out_skill = _estimate_skill(held_out_moments, task.objective)
    forecast_metrics = select_forecast_metrics(run.held_out.metrics[run.model.name])
    rows = [_compute_period_metrics(HELD_OUT_PERIOD, held_out_moments, task) | forecast_metrics | {"verdict": ""}]

    for period, period_moments in moments_by_period.items():
        if run.forecaster:
            period_examples = examples.take_rows(period_moments["index"].to_numpy())
            probabilities = period_moments["score"].to_numpy()
            forecast_metrics = run.forecaster.compute_metrics(run.model, period_examples, probabilities)
        status = _diagnose_period(period_moments, held_out_moments, held_out_skill, task)
        rows.append(_compute_period_metrics(period, period_moments, task) | forecast_metrics | {"verdict": status})
    return pl.DataFrame(rows, infer_schema_length=None)


def get_retraining_advice(weekly_metrics: pl.DataFrame, task: Task) -> str:
    """Return a sentence on whether to retrain, given the result of `compute_weekly_metrics`.

    The advice follows the latest period with enough outcomes, or else the row for all periods. An incomplete last
    period is ignored if it is steady, because it may have too little data to show a degradation.
    """
    *period_rows, total_row = weekly_metrics.filter(pl.col("period") != HELD_OUT_PERIOD).rows(named=True)
    if len(period_rows) > 1:
        last_row = period_rows[-1]
        day_count = (last_row["last_day"] - last_row["first_day"]).days + 1
        if last_row["verdict"] == STEADY_STATUS and day_count < get_period_day_count(task):
            period_rows.pop()

    insufficient_data_status = _get_insufficient_data_status(task)
    diagnosed_rows = [row for row in (total_row, *period_rows) if row["verdict"] != insufficient_data_status]
    if not diagnosed_rows:
        data = "events" if task.is_conversion or task.stated_target else "labels"
        return f"There are {insufficient_data_status} to evaluate the model yet. Evaluate again with more {data}."
    latest_row = diagnosed_rows[-1]
    period = f"From {latest_row['first_day']} to {latest_row['last_day']}"
    if latest_row["verdict"] == STEADY_STATUS:
        return f"{period} the model was not significantly worse than on held-out data. There is no need to retrain."
    if task.is_conversion and not latest_row["converting_visitors"]:
        return f"{period} nobody converted. Check that the export still contains the conversion event."
    if not task.is_conversion and latest_row["skill"] is None:
        source = "the export still contains the target's events" if task.stated_target else "the labels are complete"
        return f"{period} all labels were equal. Check that {source}."
    return f"{period} the model {latest_row['verdict']}, by a significant margin. Retrain it on recent events."


def _get_insufficient_data_status(task: Task) -> str:
    return "too few conversions" if task.is_conversion else "too few outcomes"


def _compute_period_metrics(period: str, moments: pl.DataFrame, task: Task) -> dict[str, Any]:
    labels = moments["label"].to_numpy()
    scores = moments["score"].to_numpy()
    local_days = moments["day"].to_numpy()
    if task.objective.is_classification:
        user_ids = moments.filter("label")["user"]
        metrics = compute_probability_metrics(labels, scores)
    else:
        user_ids = moments["user"]
        metrics = compute_amount_metrics(labels, scores, task.objective)
    return {
        "period": period,
        "first_day": EPOCH.date() + timedelta(days=int(local_days.min())),
        "last_day": EPOCH.date() + timedelta(days=int(local_days.max())),
        "moments": len(moments),
        get_user_count_column(task): user_ids.n_unique(),
        "actual": float(labels.mean()),
        "predicted": float(scores.mean()),
        **metrics,
    }


def _diagnose_period(
    moments: pl.DataFrame, held_out_moments: pl.DataFrame, held_out_skill: MetricEstimate | None, task: Task
) -> str:
    """Return the `verdict` for `moments`: any significant miscalibration, and any loss against `held_out_skill`."""
    objective = task.objective
    label = pl.col("label").cast(pl.Float64)
    score = pl.col("score")
    # The rarer class is tested, because the ratio of two rates near 1 hides a large change.
    is_complemented = (
        not task.is_conversion and objective.is_classification and held_out_moments["label"].to_numpy().mean() > 0.5
    )
    if is_complemented:
        label = 1 - label
        score = 1 - score
    users = moments.group_by("user").agg(
        label=label.sum(), score=score.sum(), mean_score=score.mean(), moment_count=pl.len()
    )
    if objective.is_classification:
        predicted_user_count = users["mean_score"].to_numpy().sum()
    else:
        predicted_user_count = len(users) * (held_out_moments["label"].to_numpy() != 0).mean()
    if max(np.count_nonzero(users["label"].to_numpy()), predicted_user_count) < MIN_OUTCOME_USER_COUNT:
        return _get_insufficient_data_status(task)

    degradations = []
    if bias_sign := _find_bias_sign(users, objective):
        is_underestimate = (bias_sign > 0) != is_complemented
        degradations.append("predicts too low" if is_underestimate else "predicts too high")
    skill = _estimate_skill(moments, objective)
    if skill and held_out_skill:
        sampling_margin = DRIFT_Z_SCORE * np.hypot(held_out_skill.standard_error, skill.standard_error)
        tolerance = max(sampling_margin, (1 - MIN_SKILL_RATIO) * held_out_skill.value)
        if held_out_skill.value - skill.value > tolerance:
            degradations.append("has lost skill")
    return " and ".join(degradations) or STEADY_STATUS


def _find_bias_sign(users: pl.DataFrame, objective: Objective) -> int:
    """Return the sign of the `users`' total label minus their total score, or 0 unless it is significant and large."""
    label_sums = users["label"].to_numpy()
    score_sums = users["score"].to_numpy()
    if isinstance(objective, SquaredError):  # the sums can be near 0, so their ratio has no meaning
        mean_error = _estimate_ratio(label_sums - score_sums, users["moment_count"].to_numpy())
        min_error = max(DRIFT_Z_SCORE * mean_error.standard_error, MAX_STANDARDIZED_BIAS * objective.scale)
        return int(np.sign(mean_error.value)) if abs(mean_error.value) > min_error else 0
    ratio = _estimate_ratio(label_sums, score_sums)
    is_significant = abs(ratio.value - 1) > DRIFT_Z_SCORE * ratio.standard_error
    is_large = not 1 / MAX_RATE_RATIO < ratio.value < MAX_RATE_RATIO
    return int(np.sign(ratio.value - 1)) if is_significant and is_large else 0


def _estimate_skill(moments: pl.DataFrame, objective: Objective) -> MetricEstimate | None:
    """Return the skill of the scores of `moments`, or None if all labels are equal."""
    labels = moments["label"].to_numpy()
    if labels.min() == labels.max():
        return None
    user_codes = moments["user"].rank("dense").to_numpy()
    model_losses = np.bincount(user_codes, objective.compute_losses(labels, moments["score"].to_numpy()))
    baseline_losses = np.bincount(user_codes, objective.compute_losses(labels, labels.mean()))
    loss_ratio = _estimate_ratio(model_losses, baseline_losses)
    return MetricEstimate(1 - loss_ratio.value, loss_ratio.standard_error)


def _estimate_ratio(numerators: np.ndarray, denominators: np.ndarray) -> MetricEstimate:
    """Return the sum of `numerators` divided by the sum of `denominators`. Both have one entry per user.

    The standard error is clustered by user, because the labels of one user's moments are correlated.
    """
    ratio = numerators.sum() / denominators.sum()
    standard_error = np.linalg.norm(numerators - ratio * denominators) / denominators.sum()
    return MetricEstimate(ratio, standard_error)
