"""Summarize an audience before it is sent: its size, expected outcome, statistical power and reach."""

import math
from dataclasses import dataclass
from functools import partial
from statistics import NormalDist
from typing import Self

import numpy as np
import polars as pl

from clickheat.applications.campaigns.audience import Audience, get_campaign_duration
from clickheat.applications.campaigns.campaign import RANK_DESCRIPTIONS
from clickheat.applications.campaigns.draw_record import CONTROL_GROUP, MAILED_GROUP
from clickheat.core.configuration import DEFAULT_HORIZON
from clickheat.core.durations import format_duration
from clickheat.core.formatting import format_amount
from clickheat.data.ingest.events import Events
from clickheat.data.shards.shards import Shards
from clickheat.data.validation.coverage import TIME_US
from clickheat.inference.run import Run
from clickheat.tasks.task import Task

CONFIDENCE_Z_SCORE = NormalDist().inv_cdf(0.975)  # a two-sided 95% confidence level
POWER_Z_SCORE = NormalDist().inv_cdf(0.8)  # 80% power
LIFT_ITERATION_COUNT = 50
MIN_LOOKBACK_COVERAGE = 0.9  # the fraction of the lookback that the events must cover for the reach to be reported


@dataclass(frozen=True)
class MissingAudience:
    """Replaces an `AudienceSummary` if the audience is empty or could not be built."""

    reason: str

    def format_summary(self) -> str:
        """Return the reason why there is no audience."""
        return self.reason


@dataclass(frozen=True, kw_only=True)
class AudienceSummary:
    """The summary statistics of an audience. All expectations assume that no campaign is sent."""

    file_name: str | None
    task: Task
    rank_column: str
    horizon: str  # such as "7d"
    mailed_count: int
    control_count: int
    score_sum: float  # the sum of the mailed group's scores
    account_count: int | None  # mailed people with an account id; None if the events have no account column
    eligible_count: int  # the people who were ranked; the two groups are the top of that ranking
    ineligible_count: int  # the recently active people for whom the outcome is no longer possible
    min_score: float  # the lowest score in the two groups
    score_fraction: float  # the two groups' positive scores divided by those of all eligible people
    mean_score: float  # of the contactable people
    detectable_lift: float | None  # see `find_detectable_lift`; for an outcome task, in either direction
    reachable_buyer_fraction: float | None  # see `compute_reachable_buyer_fraction`; None for an outcome task

    @classmethod
    def from_audience(
        cls, audience: Audience, run: Run, shards: Shards, file_name: str | None
    ) -> Self | MissingAudience:
        """Summarize `audience`, which `run` ranked on the events in `shards` and which is written to `file_name`."""
        members = audience.members
        task = run.task
        if members.is_empty():
            noun = "visitor" if task.is_conversion else "user"
            return MissingAudience(f"No recently active {noun} meets the selection criteria, so the audience is empty.")
        score_column = task.objective.score_column
        mailed = members.filter(group=MAILED_GROUP)
        contactable = members.filter("contactable")
        mean_score = float(contactable[score_column].sum()) / max(len(contactable), 1)
        min_score = members.select(pl.col(score_column).min()).item()
        group_sizes = [len(contactable.filter(group=group)) for group in (MAILED_GROUP, CONTROL_GROUP)]
        horizon = format_duration(get_campaign_duration(task))
        reachable_buyer_fraction = None
        if task.is_conversion:
            horizon = run.settings.horizon or DEFAULT_HORIZON
            detectable_lift = find_detectable_lift(mean_score, *group_sizes)
            reachable_buyer_fraction = compute_reachable_buyer_fraction(
                shards, audience.cutoff_time_us, task.max_event_age, task.horizon_us
            )
        elif task.objective.is_classification:  # a change toward 50% is the harder one to detect
            detectable_lift = find_detectable_lift(min(mean_score, 1 - mean_score), *group_sizes)
        else:
            similar_moments = run.held_out.predictions.filter(pl.col(score_column) >= min_score)
            detectable_lift = find_detectable_difference(similar_moments["label"].to_numpy(), *group_sizes)
        return cls(
            file_name=file_name,
            task=task,
            rank_column=audience.rank_column,
            horizon=horizon,
            mailed_count=len(mailed),
            control_count=len(members) - len(mailed),
            score_sum=float(mailed[score_column].sum()),
            account_count=mailed["account"].count() if audience.has_accounts else None,
            eligible_count=audience.eligible_count,
            ineligible_count=audience.ineligible_count,
            min_score=min_score,
            score_fraction=float(members[score_column].clip(0).sum()) / (audience.eligible_score_sum or 1),
            mean_score=mean_score,
            detectable_lift=detectable_lift,
            reachable_buyer_fraction=reachable_buyer_fraction,
        )

    def format_summary(self) -> str:
        """Return the statistics as a paragraph for the log."""
        sentences = [self._describe_ranking()]
        if self.ineligible_count:
            sentences.append(
                f"It omits {self.ineligible_count:,} recently active people with {self.task.ineligibility_description}."
            )
        if self.account_count is None:
            sentences.append("The events have no account ids, so people are listed by user id.")
        elif self.mailed_count:
            sentences.append(f"{self.account_count / self.mailed_count:.0%} of them have an account id.")
        if self.control_count:
            sentences.append(f"Another {self.control_count:,} are the control group: do not mail them.")
        if self.mailed_count + self.control_count < self.eligible_count:
            sentences.append(self._describe_selection())
        sentences.append(self._describe_power())
        if self.reachable_buyer_fraction is not None:
            sentences.append(
                f"Of all buyers in the last {self.horizon}, {self.reachable_buyer_fraction:.0%} were active in the "
                "lookback before it, so an audience could have included them."
            )
        return " ".join(sentences)

    def _describe_ranking(self) -> str:
        location = f" in {self.file_name}" if self.file_name else ""
        subject = f"The audience{location} ranks {self.mailed_count:,} people by"
        if self.task.is_conversion:
            return (
                f"{subject} {RANK_DESCRIPTIONS[self.rank_column]} within {self.horizon}; about "
                f"{self.score_sum:,.0f} are expected to buy."
            )
        if self.task.objective.is_classification:
            return (
                f"{subject} the probability of {self.task.outcome_description}; without a campaign, that is expected "
                f"of about {self.score_sum:,.0f} of them."
            )
        return (
            f"{subject} the prediction of {self.task.outcome_description}; without a campaign, their expected total "
            f"is {format_amount(self.score_sum)}."
        )

    def _describe_selection(self) -> str:
        threshold = ""
        total = "the expected buyers" if self.task.is_conversion else "the expected cases"
        if self.rank_column == "probability":
            threshold = f" (probability {self.min_score:.2%} or more)"
        elif self.rank_column == "prediction":
            threshold = f" (prediction {format_amount(self.min_score)} or more)"
            total = "the sum of the positive predictions"
        return (
            f"The selection{threshold} includes {self.score_fraction:.0%} of {total} among "
            f"{self.eligible_count:,} eligible people; --top 100% selects everyone."
        )

    def _describe_power(self) -> str:
        if self.detectable_lift is None:
            return "The groups are too small to detect any lift."
        if self.task.is_conversion:
            return (
                f"The minimum detectable lift is from a conversion rate of {self.mean_score:.2%} to "
                f"{self.mean_score + self.detectable_lift:.2%}."
            )
        if self.task.objective.is_classification:
            return (
                f"The minimum detectable change is {100 * self.detectable_lift:.1f} percentage points, from a rate of "
                f"{self.mean_score:.1%}."
            )
        return (
            f"The minimum detectable change is {format_amount(self.detectable_lift)} per person, from a mean of "
            f"{format_amount(self.mean_score)}."
        )


def find_detectable_lift(base_rate: float, mailed_count: int, control_count: int) -> float | None:
    """Return the smallest increase of `base_rate` that a two-sided test at the 5% level detects with 80% power.

    Return None if the groups are too small to detect any increase.

    >>> round(find_detectable_lift(0.02, mailed_count=3826, control_count=3826), 4)
    0.01
    """
    if not (mailed_count and control_count):
        return None
    lift = 0.0
    for _ in range(LIFT_ITERATION_COUNT):  # fixed-point iteration, because the standard errors depend on the lift
        mailed_rate = base_rate + lift
        pooled_rate = base_rate + lift * mailed_count / (mailed_count + control_count)
        null_variance = pooled_rate * (1 - pooled_rate) * (1 / mailed_count + 1 / control_count)
        mailed_variance = mailed_rate * (1 - mailed_rate) / mailed_count
        control_variance = base_rate * (1 - base_rate) / control_count
        alternative_variance = mailed_variance + control_variance
        lift = CONFIDENCE_Z_SCORE * math.sqrt(null_variance) + POWER_Z_SCORE * math.sqrt(alternative_variance)
        if base_rate + lift > 1:
            return None
    return lift


def find_detectable_difference(labels: np.ndarray, mailed_count: int, control_count: int) -> float | None:
    """Return `find_detectable_lift` for the mean of an amount that varies as `labels` do.

    >>> round(find_detectable_difference(np.array([-1.0, 0.0, 1.0]), mailed_count=200, control_count=200), 2)
    0.28
    """
    if not (mailed_count and control_count) or len(labels) < 2:
        return None
    standard_error = labels.std(ddof=1) * math.sqrt(1 / mailed_count + 1 / control_count)
    return float((CONFIDENCE_Z_SCORE + POWER_Z_SCORE) * standard_error)


def compute_reachable_buyer_fraction(
    shards: Shards, cutoff_time_us: int, lookback_us: int, horizon_us: int
) -> float | None:
    """Return the fraction of the buyers in the `horizon_us` before `cutoff_time_us` whom an audience could have listed.

    These are the buyers with an event in the `lookback_us` before that period. Return None if `shards` does not cover
    that lookback, or if there are no buyers.
    """
    start_time_us = cutoff_time_us - horizon_us
    if shards.period.start > start_time_us - MIN_LOOKBACK_COVERAGE * lookback_us:
        return None
    compute_shard_mask = partial(_compute_reachable_mask, start_time_us, cutoff_time_us, lookback_us)
    reachable_mask = pl.concat(shards.map_events(compute_shard_mask, "Finding recent buyers"))
    if reachable_mask.is_empty():
        return None
    return float(reachable_mask.sum()) / len(reachable_mask)


def _compute_reachable_mask(start_time_us: int, stop_time_us: int, lookback_us: int, events: Events) -> pl.Series:
    """Return whether each buyer in (`start_time_us`, `stop_time_us`] had an event in the preceding `lookback_us`."""
    is_in_period = TIME_US.is_between(start_time_us, stop_time_us, closed="right")
    is_in_lookback = TIME_US.is_between(start_time_us - lookback_us, start_time_us, closed="right")
    buyer_ids = events.filter_by_role("purchase").filter(is_in_period)["user"].unique()
    active_user_ids = events.table.select("user", "time").filter(is_in_lookback)["user"]
    active_buyer_ids = active_user_ids.filter(active_user_ids.is_in(buyer_ids.implode()))
    return buyer_ids.is_in(active_buyer_ids.implode())
