"""Find the events that reveal the label of an outcome task at or before its moment.

An event leaks if nearly all moments that follow it have labels of one class, far beyond that class's base rate. Valid
events can be as predictive, so three kinds are exempt or need more evidence: the events that a target counts, the
event that makes up most of the log, and events that recur, such as a monthly payment.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import polars as pl

from clickheat.core.check_names import append_check_name
from clickheat.core.durations import DAY, HOUR
from clickheat.core.kernels import compile_kernel
from clickheat.core.metrics import EPSILON
from clickheat.core.objectives import find_positives
from clickheat.data.ingest.columns import format_names
from clickheat.data.timeline.timeline import NEVER, Timeline, find_upper_bound
from clickheat.data.validation import thresholds
from clickheat.data.validation.interface import MAX_LISTED_NAMES
from clickheat.tasks.targets import Target

CHECK_NAME = "target_leakage"

# An event is tested within each of these ages before a moment. The last is the entire history.
MAX_AGES_US = np.array([thresholds.IMMEDIATE_LEAKAGE_US, HOUR, DAY, 7 * DAY, NEVER // 2])
MIN_USER_COUNT = 20  # with the event; fewer cannot tell a leak from a strong predictor
MIN_RECURRENCE_US = 7 * DAY  # an event recurs if most of its users have it again after more than this
TOP_AMOUNT_QUANTILE = 0.9


class LabelClass(NamedTuple):
    """A set of moments with similar labels."""

    moment_mask: np.ndarray
    min_coverage: float  # the fraction of them that a leaking event must precede


def find_leaking_events(timeline: Timeline, moments: pl.DataFrame, target: Target | None) -> list[str]:
    """Return the event names in `timeline` that reveal the labels of `moments`, which are sorted by user and time."""
    name_count = len(timeline.event_names)
    event_counts = np.bincount(timeline.event_code, minlength=name_count)
    is_candidate = (event_counts >= MIN_USER_COUNT) & (
        event_counts <= thresholds.MAJORITY_FRACTION * len(timeline.time)
    )
    if target and target.is_selective and is_candidate.any():
        is_candidate[timeline.event_code[target.compute_amounts(timeline) != 0]] = False
    if moments.is_empty() or not is_candidate.any():
        return []

    # A recurring event says what a user habitually does, unless it singles out the moments of a class.
    min_recurring_coverage = np.where(
        MAX_AGES_US <= MIN_RECURRENCE_US, thresholds.MAJORITY_FRACTION, thresholds.MIN_DOMINANT_FRACTION
    )
    is_recurring = _find_recurring_events(timeline.user_offsets, timeline.time, timeline.event_code, name_count)
    moment_offsets = np.searchsorted(moments["user_index"].to_numpy(), np.arange(len(timeline.user_offsets)))
    moment_times = moments["time"].to_physical().to_numpy().copy()  # a read-only array would compile the kernel again

    is_leaking = np.zeros(name_count, bool)
    for moment_mask, min_coverage in _generate_label_classes(moments["label"].to_numpy(), target):
        if moment_mask.all() or not moment_mask.any():
            continue
        user_counts, moment_counts, class_counts = _count_following_moments(
            timeline.user_offsets,
            timeline.time,
            timeline.event_code,
            is_candidate,
            moment_offsets,
            moment_times,
            np.append(0, np.cumsum(moment_mask)),
            MAX_AGES_US,
        )
        min_coverages = np.maximum(min_coverage, is_recurring[:, None] * min_recurring_coverage)
        has_coverage = class_counts >= min_coverages * moment_mask.sum()
        exception_rates = 1 - class_counts / np.maximum(moment_counts, 1)
        is_leaking |= (has_coverage & _is_certain(exception_rates, user_counts, 1 - moment_mask.mean())).any(axis=1)
    return [timeline.event_names[code] for code in np.flatnonzero(is_leaking)]


def describe_leaking_events(names: list[str]) -> str:
    """Return the warning about `names`, a result of `find_leaking_events`."""
    message = (
        f"Target leakage: these events nearly determine the label: {format_names(names, MAX_LISTED_NAMES)}. They "
        "occur at or before its moment, so they are excluded from all models."
    )
    return append_check_name(message, CHECK_NAME)


def _generate_label_classes(labels: np.ndarray, target: Target | None) -> Iterator[LabelClass]:
    """Yield the classes of `labels` that an event may reveal."""
    outcome_mask = labels == 0 if target and target.function == "none" else labels != 0
    if target and not target.is_selective:  # the target counts every event, so activity validly predicts more of it
        yield LabelClass(~outcome_mask, 0)
        return
    # Where the outcome is rare, many valid events precede none, as a payment precedes no first subscription.
    is_outcome_rare = outcome_mask.mean() < thresholds.MAJORITY_FRACTION
    yield LabelClass(~outcome_mask, thresholds.MIN_DOMINANT_FRACTION if is_outcome_rare else 0)
    if labels.dtype == bool:
        yield LabelClass(outcome_mask, 0)
        return
    # A range of amounts leaves much undetermined, so the event must also account for most of that range.
    for moment_mask in (outcome_mask, find_positives(labels), labels > np.quantile(labels, TOP_AMOUNT_QUANTILE)):
        yield LabelClass(moment_mask, thresholds.MAJORITY_FRACTION)


def _is_certain(exception_rates: np.ndarray, user_counts: np.ndarray, base_rate: float) -> np.ndarray:
    """Return a mask of the `exception_rates` that are near zero, and significantly far below their `base_rate`."""
    max_rate = min(1 - thresholds.MIN_DOMINANT_FRACTION, thresholds.MAX_RESIDUAL_RATIO * base_rate)
    is_testable = user_counts >= MIN_USER_COUNT
    # This is the Chernoff bound of a binomial tail. A user's moments are correlated, so each user counts once.
    rates = np.clip(exception_rates, EPSILON, base_rate)
    divergences = rates * np.log(rates / base_rate) + (1 - rates) * np.log((1 - rates) / (1 - base_rate))
    p_values = np.exp(-user_counts * divergences)
    max_p_value = thresholds.MAX_LEAKAGE_P_VALUE / max(int(is_testable.any(axis=1).sum()), 1)  # a Bonferroni correction
    return is_testable & (exception_rates <= max_rate) & (p_values < max_p_value)


@compile_kernel()
def _find_recurring_events(
    user_offsets: np.ndarray, times: np.ndarray, event_codes: np.ndarray, name_count: int
) -> np.ndarray:
    first_index = np.full(name_count, -1)  # of the latest user who has the event
    recurring_user = np.full(name_count, -1)
    balance = np.zeros(name_count, np.int64)  # the users for whom the event recurs, minus the others
    for user_index in range(len(user_offsets) - 1):
        for event_index in range(user_offsets[user_index], user_offsets[user_index + 1]):
            code = event_codes[event_index]
            if first_index[code] < user_offsets[user_index]:
                first_index[code] = event_index
                balance[code] -= 1
            elif (
                recurring_user[code] != user_index and times[event_index] - times[first_index[code]] > MIN_RECURRENCE_US
            ):
                recurring_user[code] = user_index
                balance[code] += 2
    return balance > 0


@compile_kernel()
def _count_following_moments(
    user_offsets: np.ndarray,
    times: np.ndarray,
    event_codes: np.ndarray,
    is_candidate: np.ndarray,
    moment_offsets: np.ndarray,
    moment_times: np.ndarray,
    cumulative_class_counts: np.ndarray,
    max_ages_us: np.ndarray,
) -> np.ndarray:
    """Return (3, names, ages): the users and moments with the event within the age, and such moments in the class."""
    counts = np.zeros((3, len(is_candidate), len(max_ages_us)), np.int64)
    counted_ends = np.zeros((len(is_candidate), len(max_ages_us)), np.int64)  # earlier moments are already counted
    for user_index in range(len(user_offsets) - 1):
        user_begin = moment_offsets[user_index]
        user_end = moment_offsets[user_index + 1]
        for event_index in range(user_offsets[user_index], user_offsets[user_index + 1]):
            code = event_codes[event_index]
            if not is_candidate[code]:
                continue
            next_moment = find_upper_bound(moment_times, user_begin, user_end, times[event_index] - 1)
            for age_index in range(len(max_ages_us)):
                begin = max(next_moment, counted_ends[code, age_index])
                end = find_upper_bound(moment_times, begin, user_end, times[event_index] + max_ages_us[age_index])
                if end > begin:
                    counts[0, code, age_index] += counted_ends[code, age_index] <= user_begin
                    counts[1, code, age_index] += end - begin
                    counts[2, code, age_index] += cumulative_class_counts[end] - cumulative_class_counts[begin]
                    counted_ends[code, age_index] = end
    return counts
