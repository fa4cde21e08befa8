"""Checks of the purchases in all events that a run is applied to, including the days that the run has counted."""

from clickheat.data.timeline.days import format_intervals
from clickheat.data.validation import thresholds
from clickheat.data.validation.input_checks import report_purchase_only_users
from clickheat.data.validation.interface import TaskRequirements, ValidationIssue
from clickheat.data.validation.scoring_activity import ScoringInput


def check_purchase_gaps(activity: ScoringInput, task: TaskRequirements) -> list[ValidationIssue]:
    """Warn about periods without purchases. Commands whose result depends on such a period reject or exclude it."""
    if not activity.purchase_gaps:
        return []
    periods = format_intervals([gap.interval for gap in activity.purchase_gaps])
    message = (
        f"Purchases are missing around {periods}, while other events continue. Users who bought then are scored as "
        "non-buyers. Add the missing orders if you have them."
    )
    return [ValidationIssue(message)]


def check_unattributed_purchases(activity: ScoringInput, task: TaskRequirements) -> list[ValidationIssue]:
    """Reject purchases under ids that have no other event, unless the training events had such purchases too."""
    is_order_list = activity.purchase_count > thresholds.MAJORITY_FRACTION * activity.event_count
    if is_order_list or not activity.baseline.has_attributed_purchases:
        return []
    return report_purchase_only_users(activity.purchases.purchase_only_user_count, activity.purchases.buyer_count)
