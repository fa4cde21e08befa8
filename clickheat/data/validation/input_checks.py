"""Checks of rows and times. They apply to training and to scoring, and any subset of the users passes them."""

import numpy as np

from clickheat.core.durations import DAY
from clickheat.data.ingest.drop_reasons import INVALID_ROW_REASONS
from clickheat.data.ingest.events import Events
from clickheat.data.ingest.roles import assign_roles
from clickheat.data.timeline.days import DataPeriod, format_intervals, to_local_time
from clickheat.data.validation import thresholds
from clickheat.data.validation.interface import InputActivity, TaskRequirements, ValidationIssue


def count_invalid_rows(metadata: Events) -> int:
    """Return the number of rows that the reader dropped as unusable, which excludes duplicates and robots."""
    return sum(metadata.dropped_row_counts.get(reason, 0) for reason in INVALID_ROW_REASONS)


def count_invalid_purchases(metadata: Events) -> int:
    """Return the number of purchase rows that the reader dropped as unreadable, or for lack of a user id or a time."""
    roles = assign_roles(metadata.invalid_row_counts, metadata.plan.get("conversion")) | metadata.roles
    return sum(count for name, count in metadata.invalid_row_counts.items() if roles.get(name) == "purchase")


def report_purchase_only_users(purchase_only_user_count: int, buyer_count: int) -> list[ValidationIssue]:
    """Return an error if most buyers have no event other than purchases."""
    if purchase_only_user_count < max(thresholds.MAJORITY_FRACTION * buyer_count, thresholds.MIN_CASES_FOR_ERROR):
        return []
    message = (
        f"{purchase_only_user_count / buyer_count:.0%} of the buyers have no other event, so the sessions that led to "
        "their purchases would be labeled as not converting. Select a column of ids that visits and orders share with "
        "--user, or remove the orders that were not placed on the site."
    )
    return [ValidationIssue(message, is_error=True)]


def check_reader_warnings(activity: InputActivity, task: TaskRequirements) -> list[ValidationIssue]:
    """Report the warnings that the reader recorded."""
    return [ValidationIssue(message) for message in activity.metadata.warnings]


def check_invalid_rows(activity: InputActivity, task: TaskRequirements) -> list[ValidationIssue]:
    """Warn if the reader dropped many rows as unusable."""
    invalid_count = count_invalid_rows(activity.metadata)
    invalid_fraction = invalid_count / (invalid_count + activity.event_count)
    if invalid_fraction <= thresholds.MAX_INVALID_FRACTION:
        return []
    message = (
        f"{invalid_fraction:.0%} of the rows could not be used. If many lack a user id, select another column with "
        "--user."
    )
    return [ValidationIssue(message)]


def check_invalid_purchases(activity: InputActivity, task: TaskRequirements) -> list[ValidationIssue]:
    """Report purchases that are unusable much more often than other rows are."""
    invalid_purchase_count = count_invalid_purchases(activity.metadata)
    if invalid_purchase_count < thresholds.MIN_CASES_FOR_WARNING:
        return []
    purchase_fraction = invalid_purchase_count / (invalid_purchase_count + activity.purchase_count)
    invalid_other_count = count_invalid_rows(activity.metadata) - invalid_purchase_count
    other_fraction = invalid_other_count / max(invalid_other_count + activity.event_count - activity.purchase_count, 1)
    if purchase_fraction < thresholds.MAX_INVALID_PURCHASE_FACTOR * other_fraction + thresholds.MAX_INVALID_FRACTION:
        return []
    message = (
        f"{purchase_fraction:.0%} of the purchases have no user id or no time, or are unreadable, compared with "
        f"{other_fraction:.0%} of the other rows, so many buyers would be labeled as non-buyers. Repair those rows, "
        "select a column that has their ids with --user, or remove the orders that were not placed on the site."
    )
    is_error = (
        invalid_purchase_count >= thresholds.MIN_CASES_FOR_ERROR
        and purchase_fraction >= other_fraction + thresholds.INVALID_PURCHASE_ERROR_MARGIN
    )
    return [ValidationIssue(message, is_error)]


def check_event_gaps(activity: InputActivity, task: TaskRequirements) -> list[ValidationIssue]:
    """Warn about intervals of more than a day that lack events."""
    gaps = activity.event_gaps
    if not gaps:
        return []
    message = (
        f"The events have gaps ({format_intervals(gaps)}). Moments whose label window overlaps a gap are excluded, "
        "and later moments lack that history. Add the missing files if you have them."
    )
    return [ValidationIssue(message)]


def check_time_origin(activity: InputActivity, task: TaskRequirements) -> list[ValidationIssue]:
    """Reject times that are all in 1970."""
    period = DataPeriod.from_daily_volume(activity.daily_volume)
    if activity.skip_time_checks or period.end >= thresholds.MIN_PLAUSIBLE_TIME_US:
        return []
    message = (
        "Every time is in 1970, so the time column has another origin or unit. Select a column of dates and times "
        "with --time, or add the origin to this column."
    )
    return [ValidationIssue(message, is_error=True)]


def check_time_of_day(activity: InputActivity, task: TaskRequirements) -> list[ValidationIssue]:
    """Reject dates without a time of day, if `task` depends on the order of events."""
    if activity.skip_time_checks or not task.requires_event_order:
        return []
    utc_times = np.concatenate([activity.daily_volume["first"].to_numpy(), activity.daily_volume["last"].to_numpy()])
    local_times = to_local_time(utc_times, activity.metadata.timezone)
    if (utc_times % DAY).any() and (local_times % DAY).any():
        return []
    message = (
        "Every time is midnight, so the order and timing of clicks are unknown. Select a column with the time of day "
        "with --time. Dates suffice for --moments daily, --target and --labels."
    )
    return [ValidationIssue(message, is_error=True)]
