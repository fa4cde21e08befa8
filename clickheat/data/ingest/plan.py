"""Apply a read plan to raw values. The plan only resolves values that are ambiguous on their own.

>>> plan = ReadPlan(timezone="Europe/Berlin", dates="dmy")
>>> parse_times(pl.Series(["01/05/2024 12:00", "20240501120000", "1714557600", "soon"]), plan).dt.hour().to_list()
[10, 10, 10, None]
>>> parse_values(pl.Series(["1,299", "2,5"]), plan).to_list()
[1299.0, 2.5]
"""

from dataclasses import replace

import polars as pl

from clickheat.data.ingest.events import TIME_DTYPE, ExportSchema, ReadPlan
from clickheat.data.ingest.formats.vendors import (
    AMOUNT_DETAIL_FIELDS,
    CLEANING_FIELDS,
    GENERIC_TABLE,
    RECEIVED_TIME_FIELD,
    VENDORS,
    Vendor,
)
from clickheat.data.ingest.parsing.numbers import parse_numeric_column
from clickheat.data.ingest.parsing.series import nullify_unless
from clickheat.data.ingest.parsing.times import TimeColumn

RULES_VERSION = 3


def has_current_rules(plan: ReadPlan) -> bool:
    """Return whether `plan` uses the rules for robots, synthetic ids, repeated orders, refunds and backdated events.

    A run stored by clickheat 0.1 was trained without them. It also reads without them, so its scores do not change.
    """
    return get_rules_version(plan) >= 2


def has_latest_rules(plan: ReadPlan) -> bool:
    """Return whether `plan` uses the rules for alias calls, browsers' purchases, in-app browsers and category case.

    A run stored by clickheat 0.2 or earlier reads without them, so its scores do not change.
    """
    return get_rules_version(plan) >= 3


def get_rules_version(plan: ReadPlan) -> int:
    """Return the version of the cleaning rules with which `plan` reads."""
    return get_learned_schema(plan).get("rules", 1) if plan.get("learned") else RULES_VERSION


def has_order_rules(plan: ReadPlan) -> bool:
    """Return whether `plan` uses the rules for quantities, totals, currencies, shared order ids and renewals.

    A run that was stored without `OrderRules` reads the first amount field that has a number, as it was trained.
    """
    return not plan.get("learned") or (has_current_rules(plan) and "orders" in get_learned_schema(plan))


def allows_relative_times(plan: ReadPlan) -> bool:
    """Return whether `plan` reads small numbers as times in 1970, because its run was trained on such times."""
    return get_learned_schema(plan).get("has_relative_times", False)


def get_plan_currency(plan: ReadPlan) -> str | None:
    """Return the currency of the export that `plan` was inferred from, or None if it named none."""
    order_rules = get_learned_schema(plan).get("orders")
    return order_rules["currency"] if order_rules else None


def adapt_vendor(vendor: Vendor, plan: ReadPlan) -> Vendor:
    """Return `vendor`, without the fields and event names of the current rules if `plan` predates those rules."""
    schema = plan.get("learned")
    if not schema:
        return vendor
    unused_columns: list[str] = []
    if not has_order_rules(plan):
        unused_columns += AMOUNT_DETAIL_FIELDS
    if "epoch_shift_us" not in schema:
        unused_columns.append(RECEIVED_TIME_FIELD)
    if not has_current_rules(plan):
        unused_columns += CLEANING_FIELDS
        vendor = replace(vendor, backdated_events=(), flattening_columns=())
    fields = {column: paths for column, paths in vendor.fields.items() if column not in unused_columns}
    return replace(vendor, fields=fields, telemetry_events=tuple(schema.get("telemetry_events", ())))


def get_learned_schema(plan: ReadPlan) -> ExportSchema:
    """Return the schema in `plan`, or an empty schema if no export has been read with it."""
    return plan.get("learned") or ExportSchema(format=GENERIC_TABLE.name, fields={}, attributes={})


def parse_times(values: pl.Series, plan: ReadPlan) -> pl.Series:
    """Parse each of `values` independently as a UTC time. Unparsable values and ambiguous dates become null."""
    schema = get_learned_schema(plan)
    vendor = VENDORS.get(schema["format"], GENERIC_TABLE)
    timezone = vendor.resolve_timezone(plan.get("timezone"))
    epoch_unit = schema.get("epoch_unit")
    column = TimeColumn.from_raw_values(values, "", timezone, compact_dates=True)
    if plan.get("dates") or not column.text.count():
        return column.parse_microseconds(plan.get("dates"), epoch_unit).cast(TIME_DTYPE)

    day_first = column.parse_microseconds("dmy", epoch_unit)
    month_first = column.parse_microseconds("mdy", epoch_unit)
    is_unambiguous = (day_first == month_first).fill_null(True)
    return nullify_unless(day_first.fill_null(month_first), is_unambiguous).cast(TIME_DTYPE)


def parse_values(values: pl.Series, plan: ReadPlan, column: str = "value") -> pl.Series:
    """Parse each of `values` independently as a number or null. `column` is "value" or a numeric attribute.

    Ambiguous text such as `1.234` uses the decimal mark of `column` in `plan`, so numbers that are already parsed must
    be passed in a numeric Series.
    """
    decimal_marks = get_learned_schema(plan).get("decimal_marks", {})
    return parse_numeric_column(values, decimal_marks.get(column, "."))
