"""The summary of an input that `inspect` prints and the report shows."""

from typing import Any

from clickheat.data.ingest.columns import format_names
from clickheat.data.timeline.days import to_datetime
from clickheat.data.validation.input_checks import count_invalid_rows
from clickheat.data.validation.interface import ANY_OUTCOME_TASK, MAX_LISTED_NAMES
from clickheat.data.validation.validator import DataValidator

TIME_FORMAT = "%Y-%m-%dT%H:%M:%SZ"


def build_input_summary(validator: DataValidator) -> dict[str, Any]:
    """Return the counts and issues of `validator` as JSON values.

    `conversions` counts purchase events, and `conversion_rate` is the fraction of the sessions that have one.
    """
    activity = validator.activity
    metadata = activity.metadata
    warnings = [issue.message for issue in validator.issues]
    if activity.task is ANY_OUTCOME_TASK:
        warnings.append(
            "No event was recognized as a purchase, so purchases cannot be predicted. Other outcomes can, with "
            "--target or --labels. Is one of the events a purchase? Give --conversion one of "
            f"{format_names(activity.event_count_by_name, MAX_LISTED_NAMES)}."
        )
    return {
        "format": metadata.format,
        "columns": metadata.column_sources,
        "attributes": list(metadata.attributes),
        "events": activity.event_count,
        "users": activity.profile.user_count,
        "sessions": int(activity.daily.session_counts.sum()),
        "conversions": activity.purchase_count,
        "conversion_rate": activity.daily.conversion_rate,
        "first": to_datetime(activity.daily_volume["first"][0]).strftime(TIME_FORMAT),
        "last": to_datetime(activity.daily_volume["last"][-1]).strftime(TIME_FORMAT),
        "event_names": [
            {"name": name, "role": metadata.roles.get(name), "count": count}
            for name, count in activity.event_count_by_name.items()
            if count
        ],
        "skipped": count_invalid_rows(metadata),
        "set_aside": metadata.dropped_row_counts,
        "changed": metadata.changed_row_counts,
        "warnings": warnings,
    }
