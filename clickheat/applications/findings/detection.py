"""Detect findings: groups of sessions with significantly fewer orders than their behavior predicts.

The search is greedy. It selects the group with the highest likelihood ratio, excludes its sessions from the baseline,
refits the order models, and repeats. Groups with the same sessions are therefore reported once, and each finding is
measured by models that were fitted without the sessions of any finding.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from clickheat.applications.findings.funnel import DAY_DIMENSION, VISIT_STEP, Funnel, FunnelStep, build_funnel
from clickheat.applications.findings.group_search import SessionGroup, search_groups
from clickheat.applications.findings.order_model import ExpectedOrderModel
from clickheat.data.ingest.events import Events
from clickheat.data.ingest.privacy import redact_text
from clickheat.data.timeline.timeline import STATISTICS_KEYS
from clickheat.dataset.user_sampling import SamplingRates

FINDINGS_FILE_NAME = "findings.csv"
SIGNIFICANCE_LEVEL = 0.05  # maximum probability of any false finding; divided equally among the funnel steps
MAX_FINDING_COUNT = 10  # each finding requires another refit and search
NO_SAMPLING = SamplingRates()
FINDINGS_SCHEMA = {
    "kind": pl.String,
    "subject": pl.String,
    "sessions": pl.Int64,
    "orders": pl.Int64,
    "expected_orders": pl.Float64,
    "value_at_stake": pl.Float64,
}


@dataclass(frozen=True, kw_only=True)
class Finding:
    """One group with a significant shortfall. The first six fields are the columns of findings.csv."""

    kind: str  # the dimensions and the step, such as "device at checkout"
    subject: str  # the group's condition, such as "device = tablet"
    sessions: int
    orders: int  # sessions with a purchase
    expected_orders: float
    value_at_stake: float  # missing orders times the mean order value, or times 1 if purchases have no values
    step_name: str  # the step after which the orders are missing: visit, cart or checkout
    # The fractions of the group's sessions and of the other sessions that reached the step.
    # None for the visit step, and for a group that is defined by an item or a category.
    step_reach_fractions: tuple[float, float] | None

    def to_row(self) -> dict[str, Any]:
        """Return this finding's row of findings.csv."""
        return {
            "kind": self.kind,
            "subject": self.subject,
            "sessions": self.sessions,
            "orders": self.orders,
            "expected_orders": self.expected_orders,
            "value_at_stake": self.value_at_stake,
        }


@dataclass(frozen=True)
class Findings:
    """The result of `find_shortfalls`."""

    shortfalls: list[Finding]  # by descending `value_at_stake`
    tested_group_count: int  # a group counts once for each step at which it was tested
    mean_order_value: float | None

    @property
    def table(self) -> pl.DataFrame:
        """The content of findings.csv."""
        return pl.DataFrame([finding.to_row() for finding in self.shortfalls], schema=FINDINGS_SCHEMA)


class _Candidate(NamedTuple):
    """A group with a significant shortfall at one step."""

    step: FunnelStep
    group: SessionGroup


class _GreedySearchResult(NamedTuple):
    """The selected candidates, and the baseline against which to measure them."""

    selected_candidates: list[_Candidate]
    probabilities: dict[str, np.ndarray]  # step name -> order probabilities, fitted without the selected groups
    tested_group_count: int  # in the first iteration


def find_shortfalls(events: Events, rates: SamplingRates = NO_SAMPLING, after_time_us: int | None = None) -> Findings:
    """Detect the findings in `events`, whose users were sampled at `rates`.

    If `after_time_us` is given, only sessions that started after that time can be in a finding. Earlier sessions are
    still part of the baseline, so `events` should include them: without them, a shop-wide decline is undetectable.
    """
    funnel = build_funnel(events, rates)
    eligible_masks = {step.name: _compute_eligible_mask(step, after_time_us) for step in funnel.steps}
    search_result = _run_greedy_search(funnel, eligible_masks)
    scale_factor = 1 / rates.converter_rate
    findings = []
    for step, group in search_result.selected_candidates:
        probabilities = search_result.probabilities[step.name]
        finding = _build_finding(funnel, step, group, probabilities, eligible_masks, scale_factor)
        if finding.value_at_stake > 0:
            findings.append(finding)
    findings.sort(key=lambda finding: finding.value_at_stake, reverse=True)
    return Findings(findings, search_result.tested_group_count, funnel.mean_order_value)


def _compute_eligible_mask(step: FunnelStep, after_time_us: int | None) -> np.ndarray:
    """Return the mask of the sessions of `step` that started after `after_time_us`, or of all if it is None."""
    if after_time_us is None:
        return np.ones(len(step.session_index), bool)
    return step.start_time_us > after_time_us


def _run_greedy_search(funnel: Funnel, eligible_masks: dict[str, np.ndarray]) -> _GreedySearchResult:
    """Select one group per iteration, until none is significant or `MAX_FINDING_COUNT` are selected."""
    models = {step.name: ExpectedOrderModel(step) for step in funnel.steps}
    baseline_masks = {step.name: np.ones(len(step.session_index), bool) for step in funnel.steps}
    selected_candidates: list[_Candidate] = []
    tested_group_count = 0
    while True:
        probabilities = {name: model.predict_probabilities(baseline_masks[name]) for name, model in models.items()}
        candidates = []
        for step in funnel.steps:
            step_result = search_groups(
                step,
                probabilities[step.name],
                baseline_masks[step.name],
                eligible_masks[step.name],
                significance_level=SIGNIFICANCE_LEVEL / len(funnel.steps),
            )
            candidates += [_Candidate(step, group) for group in step_result.significant_groups]
            if not selected_candidates:
                tested_group_count += step_result.tested_group_count
        if not candidates or len(selected_candidates) == MAX_FINDING_COUNT:
            return _GreedySearchResult(selected_candidates, probabilities, tested_group_count)
        best_candidate = _select_best_candidate(candidates)
        selected_candidates.append(best_candidate)
        baseline_masks = _exclude_group(funnel, best_candidate.group, baseline_masks)


def _select_best_candidate(candidates: list[_Candidate]) -> _Candidate:
    """Select the group with the highest likelihood ratio, at the latest step that explains most of its shortfall.

    `candidates` must be in funnel order.
    """
    best_group = max((group for _, group in candidates), key=lambda group: group.penalized_log_likelihood_ratio)
    matches = [
        candidate
        for candidate in candidates
        if candidate.group.family == best_group.family and candidate.group.codes == best_group.codes
    ]
    max_missing_count = max(candidate.group.missing_order_count for candidate in matches)
    return next(
        candidate for candidate in reversed(matches) if candidate.group.missing_order_count > max_missing_count / 2
    )


def _exclude_group(funnel: Funnel, group: SessionGroup, baseline_masks: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Return `baseline_masks` without the sessions that belong to `group` at any step."""
    member_indices = np.concatenate([step.session_index[group.compute_mask(step)] for step in funnel.steps])
    return {
        step.name: baseline_masks[step.name] & ~np.isin(step.session_index, member_indices) for step in funnel.steps
    }


def _build_finding(
    funnel: Funnel,
    step: FunnelStep,
    group: SessionGroup,
    probabilities: np.ndarray,
    eligible_masks: dict[str, np.ndarray],
    scale_factor: float,
) -> Finding:
    """Estimate the counts of `group` for the whole shop. `scale_factor` is the inverse sampling rate of converters."""
    step_member_mask = group.compute_mask(step) & eligible_masks[step.name]
    weighted_residuals = step.weight * (probabilities - step.order_mask)
    missing_order_count = scale_factor * weighted_residuals[step_member_mask].sum()

    is_product_group = any(dimension in STATISTICS_KEYS for dimension in group.family.dimensions)
    if step.name == VISIT_STEP or is_product_group:
        counting_step = step
        member_mask = step_member_mask
        reach_fractions = None
    else:
        # Attributes and the day apply to the whole session, so sessions that did not reach the step are counted too.
        counting_step = funnel.steps[0]
        reached_mask = np.isin(counting_step.session_index, step.session_index)
        member_mask = group.compute_mask(counting_step) & eligible_masks[VISIT_STEP]
        member_mask[reached_mask] = step_member_mask
        member_reach_fraction = np.average(reached_mask, weights=counting_step.weight * member_mask)
        other_reach_fraction = np.average(reached_mask, weights=counting_step.weight * ~member_mask)
        reach_fractions = (float(member_reach_fraction), float(other_reach_fraction))

    order_count = round(scale_factor * counting_step.order_mask[member_mask].sum())
    expected_order_count = round(float(order_count + missing_order_count), 1)
    order_value = funnel.mean_order_value or 1
    return Finding(
        kind=f"{' and '.join(group.family.dimensions)} at {step.name}",
        subject=_format_group_condition(funnel, group),
        sessions=round(scale_factor * counting_step.weight[member_mask].sum()),
        orders=order_count,
        expected_orders=expected_order_count,
        value_at_stake=round((expected_order_count - order_count) * order_value, 2),
        step_name=step.name,
        step_reach_fractions=reach_fractions,
    )


def _format_group_condition(funnel: Funnel, group: SessionGroup) -> str:
    """Format the condition that defines `group`, such as "browser = Safari and day >= 2024-04-12"."""
    conditions = []
    for dimension, code in zip(group.family.dimensions, group.codes, strict=True):
        operator = ">=" if group.family.includes_later_days and dimension == DAY_DIMENSION else "="
        value = redact_text(funnel.dimension_values[dimension][code])
        conditions.append(f"{dimension} {operator} {value}")
    return " and ".join(conditions)
