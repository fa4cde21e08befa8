"""The list of named checks."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from clickheat.core.check_names import append_check_name
from clickheat.data.validation import event_drift, input_checks, outcome_input, scoring_checks, training_checks
from clickheat.data.validation.interface import InputActivity, TaskRequirements, ValidationIssue
from clickheat.data.validation.outcome_input import OutcomeInput
from clickheat.data.validation.scoring_activity import ScoringActivity, ScoringInput
from clickheat.data.validation.training_activity import TrainingActivity


@dataclass(frozen=True)
class ValidationCheck[Activity: InputActivity]:
    """A named check, which runs on every activity that is an instance of `activity_type`."""

    name: str
    activity_type: type[Activity]
    find_issues: Callable[[Activity, TaskRequirements], list[ValidationIssue]]


# Issues are reported in this order, and only the first error is raised.
CHECKS: tuple[ValidationCheck, ...] = (
    ValidationCheck("reader_warnings", InputActivity, input_checks.check_reader_warnings),
    ValidationCheck("invalid_rows", InputActivity, input_checks.check_invalid_rows),
    ValidationCheck("invalid_purchases", InputActivity, input_checks.check_invalid_purchases),
    ValidationCheck("conversion_event", TrainingActivity, training_checks.check_conversion_event),
    ValidationCheck("purchase_gaps", TrainingActivity, training_checks.check_purchase_gaps),
    ValidationCheck("target_gaps", TrainingActivity, training_checks.check_target_gaps),
    ValidationCheck("event_gaps", InputActivity, input_checks.check_event_gaps),
    ValidationCheck("time_origin", InputActivity, input_checks.check_time_origin),
    ValidationCheck("time_of_day", InputActivity, input_checks.check_time_of_day),
    ValidationCheck("shared_ids", TrainingActivity, training_checks.check_shared_ids),
    ValidationCheck("user_histories", TrainingActivity, training_checks.check_user_histories),
    ValidationCheck("email_ids", TrainingActivity, training_checks.check_email_ids),
    ValidationCheck("conversion_rate", TrainingActivity, training_checks.check_conversion_rate),
    ValidationCheck("unattributed_purchases", TrainingActivity, training_checks.check_unattributed_purchases),
    ValidationCheck("target_leakage", TrainingActivity, training_checks.check_target_leakage),
    ValidationCheck("renamed_events", TrainingActivity, training_checks.check_renamed_events),
    ValidationCheck("discontinued_events", TrainingActivity, training_checks.check_discontinued_events),
    ValidationCheck("purchase_drift", ScoringActivity, event_drift.check_purchase_drift),
    ValidationCheck("event_drift", ScoringActivity, event_drift.check_event_drift),
    ValidationCheck("purchase_gaps", ScoringInput, scoring_checks.check_purchase_gaps),
    ValidationCheck("unattributed_purchases", ScoringInput, scoring_checks.check_unattributed_purchases),
    ValidationCheck("target_gaps", OutcomeInput, outcome_input.check_target_gaps),
    ValidationCheck("event_drift", OutcomeInput, outcome_input.check_event_drift),
)


def run_checks(activity: InputActivity, task: TaskRequirements) -> list[ValidationIssue]:
    """Return the issues of all checks that apply to `activity` and are not skipped, each with the name of its check."""
    return [
        replace(issue, message=append_check_name(issue.message, check.name), check_name=check.name)
        for check in CHECKS
        if isinstance(activity, check.activity_type) and not activity.ignores_check(check.name)
        for issue in check.find_issues(activity, task)
    ]
