"""The names of the validation checks, which `--ignore-check` accepts. docs/validation.md describes them."""

CHECK_NAMES = (
    "reader_warnings",
    "invalid_rows",
    "invalid_purchases",
    "conversion_event",
    "purchase_gaps",
    "target_gaps",
    "event_gaps",
    "short_history",
    "time_origin",
    "time_of_day",
    "shared_ids",
    "user_histories",
    "email_ids",
    "conversion_rate",
    "unattributed_purchases",
    "target_leakage",
    "renamed_events",
    "discontinued_events",
    "purchase_drift",
    "event_drift",
    "attribute_leakage",
)
# These checks and their repairs assume a shop, so they apply only to conversion tasks.
SHOP_CHECK_NAMES = frozenset(
    {
        "invalid_purchases",
        "conversion_event",
        "purchase_gaps",
        "conversion_rate",
        "unattributed_purchases",
        "discontinued_events",
        "purchase_drift",
    }
)


def append_check_name(message: str, check_name: str) -> str:
    """Return `message` with the option that overrides its check.

    >>> append_check_name("Every time is in 1970.", "time_origin")
    'Every time is in 1970. [--ignore-check time_origin]'
    """
    return f"{message} [--ignore-check {check_name}]"
