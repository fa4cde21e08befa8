"""Checks for events that a run was trained with and that have stopped, unless a subset of users explains it."""

import numpy as np

from clickheat.data.ingest.columns import format_names
from clickheat.data.ingest.roles import infer_role
from clickheat.data.timeline.days import MIN_ACTIVE_RATIO, to_date
from clickheat.data.validation import thresholds
from clickheat.data.validation.activity import (
    ALL_SESSIONS,
    FUNNEL_STEPS,
    estimate_typical_fraction,
    get_dimension_values,
)
from clickheat.data.validation.interface import (
    MAX_LISTED_NAMES,
    TaskRequirements,
    ValidationIssue,
    format_new_names,
)
from clickheat.data.validation.scoring_activity import ScoringActivity, TrainingBaseline


def check_purchase_drift(activity: ScoringActivity, task: TaskRequirements) -> list[ValidationIssue]:
    """Reject events whose latest days lack the expected purchases, and warn if they may be a file of non-buyers."""
    uncounted_activity = activity.uncounted_activity
    baseline = activity.baseline
    # A subset of engaged users converts more often than the baseline, as its own earlier days show.
    input_rate = estimate_typical_fraction(activity.daily.conversion_counts, activity.daily.session_counts)
    expected_rate = max(baseline.conversion_rate, input_rate)
    stop_index = uncounted_activity.find_stop_index(
        uncounted_activity.conversion_counts, expected_rate, thresholds.MIN_SUCCESSOR_SESSIONS
    )
    if stop_index is None:
        return []
    stop_day = int(uncounted_activity.days[stop_index])
    day_mask = uncounted_activity.days >= stop_day
    missed_count = baseline.conversion_rate * uncounted_activity.session_counts[day_mask].sum()
    is_significant = missed_count >= thresholds.MIN_MISSED_SESSIONS
    may_be_complete = activity.matches_baseline is not False and activity.has_baseline_volume(day_mask)
    new_names = _find_new_names(activity)
    successors = _find_purchase_successors(activity, new_names, stop_day, may_be_complete)

    if successors or (is_significant and _contains_buyers(activity, day_mask)):
        purchase_names = [name for name, role in baseline.event_names.role_by_name.items() if role == "purchase"]
        message = (
            f"{format_names(purchase_names) or 'The purchase event'} has vanished from the events since "
            f"{to_date(stop_day)}, so recent buyers would be scored as non-buyers. If it was renamed, give the new "
            f"name with --conversion{format_new_names(successors or new_names)}. Otherwise add the missing orders to "
            "the export. To score only users who did not buy, include their earlier events. If the shop has taken no "
            "orders since then, as on a public holiday, override this check."
        )
        return [ValidationIssue(message, is_error=True)]
    if is_significant and may_be_complete and activity.matches_baseline is None:
        message = (
            f"The events have no purchase since {to_date(stop_day)}, and are treated as a subset of users who did not "
            "buy. If they contain all users, add the orders."
        )
        return [ValidationIssue(message)]
    return []


def check_event_drift(activity: ScoringActivity, task: TaskRequirements) -> list[ValidationIssue]:
    """Reject an unknown new name of an event with a role, or a missing funnel step. Warn if other events stop."""
    uncounted_activity = activity.uncounted_activity
    baseline = activity.baseline
    baseline_names = get_dimension_values(baseline.stats.baseline_fractions, "event")
    new_names = _find_new_names(activity)
    shared_name_count = len(set(baseline_names) & set(uncounted_activity.event_names))
    has_baseline_names = shared_name_count > thresholds.MAJORITY_FRACTION * len(baseline_names)
    may_be_complete = activity.matches_baseline is None and has_baseline_names

    issues = []
    stopped_names = []
    for name in baseline_names:
        role = baseline.event_names.role_by_name.get(name)
        expected_fraction = baseline.get_session_fraction(f"event {name}")
        stop_index = uncounted_activity.find_stop_index(uncounted_activity.get_event_counts(name), expected_fraction)
        if role == "purchase" or stop_index is None:
            continue
        stop_day = int(uncounted_activity.days[stop_index])
        day_mask = uncounted_activity.days >= stop_day
        successors = activity.daily.find_successors(
            new_names, stop_day, expected_fraction, thresholds.MAX_SUCCESSOR_FACTOR
        )
        is_complete = activity.matches_baseline or (may_be_complete and activity.has_baseline_volume(day_mask))
        if (role and successors) or (is_complete and _is_step_missing(activity, f"role {role}", day_mask)):
            message = (
                f"{format_names([name])} has vanished from the events since {to_date(stop_day)}, and the run's scores "
                f"depend on it. If it was renamed{format_new_names(successors)}, restore the old name in the export. "
                "Otherwise retrain on these events."
            )
            issues.append(ValidationIssue(message, is_error=True))
        elif is_complete:
            stopped_names.append(name)
    if stopped_names:
        names = format_names(stopped_names, MAX_LISTED_NAMES)
        message = f"The run was trained with {names}, which the latest events lack. Consider retraining."
        issues.append(ValidationIssue(message))
    return issues


def _find_new_names(activity: ScoringActivity) -> list[str]:
    """Return the event names that have no role and that the run does not know."""
    event_names = activity.baseline.event_names
    if not event_names.role_by_name:  # a run of format 1 may have no record of its names
        return []
    return [
        name
        for name in activity.uncounted_activity.event_names
        if not infer_role(name) and event_names.is_unknown(name)
    ]


def _find_purchase_successors(
    activity: ScoringActivity, new_names: list[str], stop_day: int, may_be_complete: bool
) -> list[str]:
    """Return the `new_names` that may have replaced the purchase event on `stop_day`."""
    rate = activity.baseline.conversion_rate
    candidates = activity.daily.find_successors(new_names, stop_day, rate, thresholds.MAX_CONFIRMED_SUCCESSOR_FACTOR)
    successors = [name for name in candidates if _occurs_in_funnel(activity, name)]
    if successors or not may_be_complete or _find_buyer_step(activity.baseline, thresholds.MAX_STEP_ABANDONMENT):
        return successors
    # Without a funnel step that identifies buyers, only the frequency can identify the new purchase event.
    return activity.daily.find_successors(new_names, stop_day, rate, thresholds.MAX_SUCCESSOR_FACTOR)


def _occurs_in_funnel(activity: ScoringActivity, name: str) -> bool:
    """Return whether the event `name` mostly occurs in sessions with a cart or checkout, as a purchase does."""
    uncounted_activity = activity.uncounted_activity
    min_count = max(
        thresholds.MIN_SUCCESSOR_SESSIONS,
        thresholds.MAJORITY_FRACTION * uncounted_activity.get_event_counts(name).sum(),
        thresholds.MIN_FUNNEL_CONVERSION_FRACTION * uncounted_activity.get_counts(ALL_SESSIONS, "in_funnel").sum(),
    )
    return bool(uncounted_activity.get_event_counts(name, "in_funnel").sum() >= min_count)


def _find_buyer_step(baseline: TrainingBaseline, max_abandonment: float) -> str | None:
    """Return the funnel step with the lowest fraction of non-converting sessions, if it is below `max_abandonment`."""

    def compute_abandonment(step: str) -> float:
        return baseline.get_non_converting_fraction(step) / baseline.get_session_fraction(step)

    steps = [step for step in baseline.funnel_steps if compute_abandonment(step) < max_abandonment]
    return min(steps, key=compute_abandonment, default=None)


def _contains_buyers(activity: ScoringActivity, day_mask: np.ndarray) -> bool:
    """Return whether the days in `day_mask` seem to contain all users, with the carts and checkouts of the buyers."""
    has_complete_days = bool(activity.matches_baseline or activity.plausible_days)
    if activity.matches_baseline is False or not (has_complete_days or activity.has_baseline_volume(day_mask)):
        return False
    max_abandonment = thresholds.MAX_STEP_ABANDONMENT
    if activity.matches_baseline_exactly:
        max_abandonment = thresholds.MAX_STEP_ABANDONMENT_ON_EXACT_MATCH
    step = _find_buyer_step(activity.baseline, max_abandonment)
    if step is None:
        return has_complete_days
    observed_count = activity.uncounted_activity.get_counts(step)[day_mask].sum()
    if not observed_count:
        return has_complete_days

    session_count = activity.uncounted_activity.session_counts[day_mask].sum()
    expected_from_non_buyers = session_count * activity.baseline.get_non_converting_fraction(step)
    expected_from_buyers = session_count * activity.baseline.get_session_fraction(step) - expected_from_non_buyers
    min_fraction = thresholds.MIN_BUYER_STEP_FRACTION if has_complete_days else thresholds.MAJORITY_FRACTION
    return bool(observed_count > expected_from_non_buyers + min_fraction * expected_from_buyers)


def _is_step_missing(activity: ScoringActivity, dimension: str, day_mask: np.ndarray) -> bool:
    """Return whether `dimension` is a funnel step that is missing on the days in `day_mask`, despite purchases."""
    if dimension not in FUNNEL_STEPS:
        return False
    uncounted_activity = activity.uncounted_activity
    conversion_count = uncounted_activity.conversion_counts[day_mask].sum()
    expected_count = activity.baseline.conversion_rate * uncounted_activity.session_counts[day_mask].sum()
    has_purchases = conversion_count >= max(thresholds.MAJORITY_FRACTION * expected_count, 1)
    step_count = uncounted_activity.get_counts(dimension)[day_mask].sum()
    return bool(has_purchases and step_count <= MIN_ACTIVE_RATIO * conversion_count)
