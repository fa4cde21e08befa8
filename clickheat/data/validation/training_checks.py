"""Checks of the labels, user ids and event names in the training events."""

from clickheat.data.ingest.columns import format_names
from clickheat.data.ingest.privacy import quote_value
from clickheat.data.timeline.days import format_intervals, to_date
from clickheat.data.validation import thresholds
from clickheat.data.validation.input_checks import report_purchase_only_users
from clickheat.data.validation.interface import (
    MAX_LISTED_NAMES,
    TaskRequirements,
    ValidationIssue,
    format_new_names,
)
from clickheat.data.validation.training_activity import TrainingActivity


def check_conversion_event(activity: TrainingActivity, task: TaskRequirements) -> list[ValidationIssue]:
    """Reject events without any conversion."""
    if activity.daily.conversion_rate:
        return []
    conversion = activity.metadata.plan.get("conversion")
    cause = f"No event is named {quote_value(conversion)}" if conversion else "No conversion event was recognized"
    names = format_names(activity.event_count_by_name)
    message = (
        f"{cause}, so no label is positive. Give --conversion one of {names}. To predict another outcome, such as "
        "churn, state it with --target or --labels."
    )
    return [ValidationIssue(message, is_error=True)]


def check_target_gaps(activity: TrainingActivity, task: TaskRequirements) -> list[ValidationIssue]:
    """Reject a target whose events stop before the data ends, and warn about earlier periods without them."""
    visits = activity.visits
    if not visits or not activity.target_gaps:
        return []
    if stop := visits.find_target_stop():
        subject, stop_day = stop
        message = (
            f"The target reads {quote_value(subject)}, which stops on {to_date(stop_day)} while other events continue, "
            "so later labels would be wrong. If it was renamed, list both names in --target"
            f"{format_new_names(visits.find_successors(subject, stop_day))}. Otherwise add the missing events, or end "
            "the export before that day."
        )
        return [ValidationIssue(message, is_error=True)]
    message = f"{visits.describe_target_gaps()} Moments whose label window overlaps those days are excluded."
    return [ValidationIssue(message)]


def check_purchase_gaps(activity: TrainingActivity, task: TaskRequirements) -> list[ValidationIssue]:
    """Reject purchases that stop before the data ends, and warn about earlier periods without purchases."""
    stop_index = activity.regular.find_stop_index(activity.conversion_counts)
    if stop_index is not None:
        successors = [
            successor
            for name in activity.stop_index_by_name
            if activity.metadata.roles.get(name) == "purchase"
            for successor in activity.find_successors(name, thresholds.MAX_CONFIRMED_SUCCESSOR_FACTOR)
        ]
        message = (
            f"Purchases stop on {to_date(activity.regular.days[stop_index])}, while other events continue. If the "
            f"event was renamed, give its new name with --conversion{format_new_names(successors)}. Otherwise add "
            "the missing orders, or end the export before that day, also if the shop has been closed since then."
        )
        return [ValidationIssue(message, is_error=True)]
    if activity.purchase_gaps:
        periods = format_intervals([gap.padded_interval for gap in activity.purchase_gaps])
        message = (
            f"Purchases are missing around {periods}, while other events continue. Moments whose label window overlaps "
            "those days are excluded."
        )
        return [ValidationIssue(message)]
    return []


def check_shared_ids(activity: TrainingActivity, task: TaskRequirements) -> list[ValidationIssue]:
    """Warn about user ids that probably stand for a robot or for many people."""
    return [ValidationIssue(activity.profile.user_volumes.describe_shared_id(user)) for user in activity.shared_ids]


def check_user_histories(activity: TrainingActivity, task: TaskRequirements) -> list[ValidationIssue]:
    """Reject a user column in which every value is unique."""
    user_count = activity.profile.user_count
    if user_count < thresholds.MIN_PATTERN_EVENT_COUNT or user_count < activity.event_count:
        return []
    message = "Every id has one event, so no user has a history. Select the column of user ids with --user."
    return [ValidationIssue(message, is_error=True)]


def check_email_ids(activity: TrainingActivity, task: TaskRequirements) -> list[ValidationIssue]:
    """Warn about user ids that are e-mail addresses."""
    email_count = activity.profile.email_id_count
    if not email_count:
        return []
    message = f"{email_count:,} user ids are e-mail addresses. Output tables with a row per user will contain them."
    return [ValidationIssue(message)]


def check_conversion_rate(activity: TrainingActivity, task: TaskRequirements) -> list[ValidationIssue]:
    """Report an export that seems to contain only buyers.

    If all users buy without such a filter, as in a wholesale portal, most of them buy more than once.
    """
    if activity.has_only_purchases and not task.requires_event_order:
        return []
    buyer_count = activity.profile.buyer_count
    user_count = activity.profile.user_count
    conversion_rate = activity.daily.conversion_rate
    has_repeat_buyers = activity.profile.repeat_buyer_count > thresholds.MAJORITY_FRACTION * buyer_count
    is_customer_base = has_repeat_buyers and conversion_rate < thresholds.MIN_DOMINANT_FRACTION
    min_buyer_count = max(thresholds.BUYER_WARNING_FRACTION * user_count, thresholds.MIN_CASES_FOR_WARNING)
    if buyer_count >= min_buyer_count and not is_customer_base:
        message = (
            f"Every visitor buys, or nearly ({buyer_count:,} of {user_count:,}), so the export seems to contain only "
            "buyers. Export the visitors who did not convert too, or select a rarer event with --conversion."
        )
        is_error = buyer_count >= max(thresholds.MIN_DOMINANT_FRACTION * user_count, thresholds.MIN_CASES_FOR_ERROR)
        return [ValidationIssue(message, is_error)]
    if conversion_rate > thresholds.MAJORITY_FRACTION:
        message = f"{conversion_rate:.0%} of sessions convert. Check --conversion, and that non-buyers are included."
        return [ValidationIssue(message)]
    return []


def check_unattributed_purchases(activity: TrainingActivity, task: TaskRequirements) -> list[ValidationIssue]:
    """Report purchases that are separated from the preceding clicks by their user id or by their time."""
    profile = activity.profile
    opening_count = profile.opening_purchase_count
    is_subscription = profile.renewal_count > thresholds.MAJORITY_FRACTION * opening_count
    if is_subscription or (activity.has_only_purchases and not task.requires_event_order):
        return []
    if issues := report_purchase_only_users(profile.purchase_only_user_count, profile.buyer_count):
        return issues

    if not task.requires_event_order or opening_count < thresholds.MIN_CASES_FOR_WARNING:
        return []
    opening_fraction = opening_count / int(activity.daily.conversion_counts.sum())
    if opening_fraction < thresholds.OPENING_PURCHASE_WARNING_FRACTION:
        return []
    message = (
        f"{opening_fraction:.0%} of the purchases open their session, so no click precedes them. If orders are logged "
        "late or by another clock, correct their times, or use --moments daily."
    )
    is_error = (
        opening_count >= thresholds.MIN_CASES_FOR_ERROR
        and opening_fraction >= thresholds.OPENING_PURCHASE_ERROR_FRACTION
    )
    return [ValidationIssue(message, is_error)]


def check_target_leakage(activity: TrainingActivity, task: TaskRequirements) -> list[ValidationIssue]:
    """Warn about events that occur almost only in converting sessions."""
    issues = []
    if activity.leaking_names:
        message = (
            "Target leakage: these events occur almost only in sessions with a purchase: "
            f"{format_names(activity.leaking_names, MAX_LISTED_NAMES)}. They precede the purchase, "
            "so they are excluded from all models."
        )
        issues.append(ValidationIssue(message))
    retained_names = [name for name in activity.leakage_candidates if name not in activity.leaking_names]
    if retained_names:
        message = (
            "These events occur almost only in sessions with a purchase: "
            f"{format_names(retained_names, MAX_LISTED_NAMES)}. They remain model inputs, because they are rare or "
            "never precede the purchase."
        )
        issues.append(ValidationIssue(message))
    return issues


def check_renamed_events(activity: TrainingActivity, task: TaskRequirements) -> list[ValidationIssue]:
    """Warn about events whose name changes within the data."""
    return [
        ValidationIssue(
            f"An event was renamed within the data, so models read {quote_value(alias)} as {quote_value(name)}."
        )
        for alias, name in activity.aliases.items()
    ]


def check_discontinued_events(activity: TrainingActivity, task: TaskRequirements) -> list[ValidationIssue]:
    """Warn about cart or checkout events that stop before the data ends."""
    if not activity.discontinued_names:
        return []
    names = format_names(activity.discontinued_names, MAX_LISTED_NAMES)
    return [ValidationIssue(f"These events stop before the data ends, so they are excluded from all models: {names}.")]
