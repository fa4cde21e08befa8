"""Estimate a campaign's uplift: the mean outcome of the mailed group minus that of the control group."""

import math
from typing import NamedTuple

import numpy as np
import polars as pl

from clickheat.applications.campaigns.campaign_groups import CampaignGroups
from clickheat.applications.campaigns.campaign_outcomes import GroupOutcomes
from clickheat.applications.campaigns.control_group import compute_control_weight
from clickheat.applications.campaigns.summary import CONFIDENCE_Z_SCORE
from clickheat.core.durations import DAY
from clickheat.core.errors import ClickheatError
from clickheat.core.formatting import format_amount
from clickheat.tasks.task import Task


class MeanEstimate(NamedTuple):
    """A group's mean outcome, or a difference of two, with its 95% confidence interval."""

    person_count: int
    total: float
    mean: float
    lower_bound: float
    upper_bound: float


class UpliftColumns(NamedTuple):
    """The names of the columns of an uplift table that depend on the task."""

    total: str
    mean: str


def get_uplift_columns(task: Task) -> UpliftColumns:
    """Return the names of the sum and of the mean of the outcome of `task`."""
    if task.is_conversion:
        return UpliftColumns("buyers", "rate")
    return UpliftColumns("positives", "rate") if task.objective.is_classification else UpliftColumns("total", "mean")


def estimate_uplift(groups: CampaignGroups, outcomes: GroupOutcomes, task: Task) -> pl.DataFrame:
    """Return the mean `outcomes` of `groups`, as the rows `mailed`, `control` and `difference`.

    In the row `difference`, the total is the part of the mailed group's total that the campaign caused.
    """
    control_weights = None
    if "lots" in groups.control.columns:  # only groups from a draw record have assignment values
        weight = compute_control_weight(pl.col("control_share"))
        control_weights = groups.control.select(weight).to_series().to_numpy()
    if task.objective.is_classification:
        mailed = _estimate_rate(outcomes.mailed)
        control = _estimate_rate(outcomes.control, control_weights)
    else:
        if min(map(len, outcomes)) < 2:
            raise ClickheatError(
                f"A group of {groups.audience_name} has only one person, so its variance is unknown. Create the next "
                "audience with a larger --top or --control."
            )
        pooled_variance = float(np.concatenate(outcomes).var(ddof=1))
        mailed = _estimate_mean(outcomes.mailed, pooled_variance)
        control = _estimate_mean(outcomes.control, pooled_variance, control_weights)

    estimates = {"mailed": mailed, "control": control, "difference": _estimate_difference(mailed, control)}
    day_count = (groups.stop_time_us - groups.start_time_us) / DAY
    rows = [(name, *estimate, day_count) for name, estimate in estimates.items()]
    schema = {"group": str, "people": int} | dict.fromkeys([*get_uplift_columns(task), "low", "high", "days"], float)
    return pl.DataFrame(rows, schema, orient="row")


def describe_uplift(uplift_table: pl.DataFrame, task: Task) -> str:
    """Return a sentence on whether the campaign changed the outcome, given the result of `estimate_uplift`."""
    difference = uplift_table.row(-1, named=True)
    if task.is_conversion:
        outcome = "conversions"
    elif task.objective.is_classification:
        outcome = f"the {task.outcome_name} rate"
    else:
        outcome = f"the mean {task.outcome_name}"
    if difference["low"] > 0:
        conclusion = f"raised {outcome}"
    elif difference["high"] < 0:
        conclusion = f"lowered {outcome}"
    else:
        conclusion = "made no clear difference" if task.is_conversion else f"made no clear difference to {outcome}"

    if not task.objective.is_classification:
        mean, low, high, total = (format_difference(difference[name]) for name in ("mean", "low", "high", "total"))
        return f"The campaign {conclusion}: {mean} per person (95% interval {low} to {high}), or {total} in total."
    lower_bound = difference["low"] * difference["people"]
    upper_bound = difference["high"] * difference["people"]
    change = f"{difference[get_uplift_columns(task).total]:+,.0f} {'buyers' if task.is_conversion else 'users'}"
    sentence = f"The campaign {conclusion}: {change} (95% interval {lower_bound:+,.0f} to {upper_bound:+,.0f})."
    return f"{sentence} Lower is better." if task.predicts_absence else sentence


def format_difference(amount: float) -> str:
    """Format `amount` with its sign.

    >>> format_difference(0.5), format_difference(-1234.0)
    ('+0.500', '-1,234')
    """
    return format_amount(amount) if amount < 0 else f"+{format_amount(amount)}"


def _compute_effective_sample_size(outcomes: np.ndarray, weights: np.ndarray | None) -> float:
    """Return Kish's effective sample size."""
    return len(outcomes) if weights is None else float(weights.sum() ** 2 / (weights**2).sum())


def _estimate_rate(positive_mask: np.ndarray, weights: np.ndarray | None = None) -> MeanEstimate:
    """Return the mean of `positive_mask` with its Wilson interval."""
    rate = float(np.average(positive_mask, weights=weights))
    shrinkage = CONFIDENCE_Z_SCORE**2 / _compute_effective_sample_size(positive_mask, weights)
    center = (rate + shrinkage / 2) / (1 + shrinkage)
    margin = math.sqrt(shrinkage * rate * (1 - rate) + shrinkage**2 / 4) / (1 + shrinkage)
    return MeanEstimate(
        person_count=len(positive_mask),
        total=float(positive_mask.sum()),
        mean=rate,
        lower_bound=max(center - margin, 0),
        upper_bound=min(center + margin, 1),
    )


def _estimate_mean(amounts: np.ndarray, min_variance: float, weights: np.ndarray | None = None) -> MeanEstimate:
    """Return the mean of `amounts` with its t interval.

    A small group often lacks the rare large amounts, so its variance is raised to `min_variance`, that of both groups.
    """
    from scipy.special import stdtrit

    mean = float(np.average(amounts, weights=weights))
    variance = max(float(amounts.var(ddof=1)), min_variance)
    standard_error = math.sqrt(variance / _compute_effective_sample_size(amounts, weights))
    margin = float(stdtrit(len(amounts) - 1, 0.975)) * standard_error
    return MeanEstimate(len(amounts), float(amounts.sum()), mean, mean - margin, mean + margin)


def _estimate_difference(mailed: MeanEstimate, control: MeanEstimate) -> MeanEstimate:
    """Return the mean of `mailed` minus that of `control`. The intervals are combined by Newcombe's method."""
    difference = mailed.mean - control.mean
    return MeanEstimate(
        person_count=mailed.person_count,
        total=difference * mailed.person_count,
        mean=difference,
        lower_bound=difference - math.hypot(mailed.mean - mailed.lower_bound, control.upper_bound - control.mean),
        upper_bound=difference + math.hypot(mailed.upper_bound - mailed.mean, control.mean - control.lower_bound),
    )
