"""Build `Events` from a cleaned batch: its read plan, column sources, roles and row counts."""

from collections import Counter

import polars as pl

from clickheat.core.errors import ClickheatError
from clickheat.core.progress import log
from clickheat.data.ingest.amounts import get_currency, list_currency_warnings
from clickheat.data.ingest.batches import RowBatch
from clickheat.data.ingest.cleaning import group_by_canonical_name
from clickheat.data.ingest.columns import ATTRIBUTE_OPTIONS, REQUIRED_COLUMNS, parse_extra_attributes, suggest_columns
from clickheat.data.ingest.events import Events, ExportSchema, OrderRules, ReadPlan, list_event_names
from clickheat.data.ingest.export import Export
from clickheat.data.ingest.formats.log_requests import count_request_events
from clickheat.data.ingest.formats.vendors import (
    AMOUNT_DETAIL_FIELDS,
    DEFAULT_ATTRIBUTES,
    GENERIC_TABLE,
    QUANTITY_FIELD,
    Vendor,
)
from clickheat.data.ingest.parsing.decisions import MIXED_CURRENCIES
from clickheat.data.ingest.plan import get_learned_schema, get_rules_version, has_current_rules, has_order_rules
from clickheat.data.ingest.roles import assign_roles, find_order_page_roles, normalize_event_name
from clickheat.data.ingest.unreadable_rows import count_unreadable_purchases, pop_text_counts


def build_events(batch: RowBatch, export: Export) -> Events:
    """Return `Events` for the cleaned `batch`, whose table may be empty if it has the schema of all rows of `export`.

    Raise `ClickheatError` if the export has no events, or if a column named by an option has no values.
    """
    event_names = list_event_names(batch.table)
    reason_counts = batch.dropped_row_counts.copy()
    text_counts = pop_text_counts(reason_counts)
    if export.is_access_log:
        text_counts = count_request_events(text_counts, export.site)
    dropped_row_counts = _sort_positive_counts(reason_counts)
    drop_summary = "; ".join(f"{reason}: {count:,}" for reason, count in dropped_row_counts.items())
    if not event_names:
        cause = f"Every row was dropped ({drop_summary})" if drop_summary else "It has no rows"
        raise ClickheatError(f"{export.origin} contains no events. {cause}. Check the export and the selected columns.")

    if get_currency(export.plan, batch.decisions) == MIXED_CURRENCIES:
        batch.table = batch.table.drop("value", strict=False)
    vendor = export.vendor.apply_decisions(batch.decisions)
    column_sources = _describe_column_sources(batch, export, vendor)
    _check_named_columns(export, column_sources)
    _warn_if_user_column_changed(export, column_sources)
    if drop_summary:
        log.info(f"Dropped rows: {drop_summary}.")

    plan = _build_plan(batch, export, _infer_schema(batch, export, vendor))
    explicit_roles = get_learned_schema(plan).get("roles", {}) | export.site.roles
    roles = assign_roles(event_names, plan.get("conversion"), explicit_roles)
    unreadable_purchase_counts = count_unreadable_purchases(text_counts, roles, plan.get("conversion"))
    invalid_row_counts = batch.invalid_row_counts + unreadable_purchase_counts
    return Events(
        table=batch.table.select(*REQUIRED_COLUMNS, pl.exclude(REQUIRED_COLUMNS)),
        roles=roles,
        attributes=tuple(get_learned_schema(plan)["attributes"]),
        plan=plan,
        format=vendor.name,
        column_sources={column: source for column, source in column_sources.items() if column in batch.table},
        dropped_row_counts=dropped_row_counts,
        changed_row_counts=_sort_positive_counts(batch.changed_row_counts),
        invalid_row_counts=group_by_canonical_name(invalid_row_counts, event_names, vendor),
        warnings=batch.warnings + export.warnings + list_currency_warnings(export.plan, batch.decisions),
    )


def _sort_positive_counts(counts: Counter[str]) -> dict[str, int]:
    return {reason: count for reason, count in sorted(counts.items()) if count > 0}


def _find_non_empty_paths(batch: RowBatch, vendor: Vendor) -> dict[str, list[str]]:
    """Return the field paths of each output column that have at least one value in `batch`."""
    return {
        column: [path for path in paths if path in batch.non_empty_fields] for column, paths in vendor.fields.items()
    }


def _describe_column_sources(batch: RowBatch, export: Export, vendor: Vendor) -> dict[str, str]:
    """Return a description of the source fields of each output column that has values."""
    if export.log_rules:
        return export.log_rules.column_descriptions
    paths_by_column = _find_non_empty_paths(batch, vendor)
    return {column: ", else ".join(paths) for column, paths in paths_by_column.items() if paths}


def _check_named_columns(export: Export, column_sources: dict[str, str]) -> None:
    """Raise `ClickheatError` if a field named by --item, --value or --attributes has no values."""
    option_by_column = {column: f"--{column}" for column in ("item", "value") if export.plan.get(column)}
    option_by_column |= dict.fromkeys(parse_extra_attributes(export.plan), ATTRIBUTE_OPTIONS)
    for column, option in option_by_column.items():
        if column not in column_sources:
            source = export.table_sources[0]
            path = export.vendor.fields[column][0]
            suggestion = "" if source.has_field(path) else suggest_columns(source, path)
            raise ClickheatError(
                f"{source.origin} has no values in {path!r}, which {option} names.{suggestion} Name another column."
            )


def _warn_if_user_column_changed(export: Export, column_sources: dict[str, str]) -> None:
    """Log a warning if a generic table lacks the user column of the plan, and another one was inferred."""
    schema = export.plan.get("learned")
    if not schema or export.plan.get("user") or not schema["format"] == export.vendor.name == GENERIC_TABLE.name:
        return
    previous_column = schema["fields"]["user"][0]
    current_column = column_sources.get("user")
    if not export.table_sources[0].has_field(previous_column) and current_column not in (None, "user"):
        log.warning(
            f"User ids are read from column {current_column!r}, but the read plan used {previous_column!r}. "
            "Name the column with --user if this is wrong."
        )


def _build_plan(batch: RowBatch, export: Export, schema: ExportSchema) -> ReadPlan:
    """Return the plan for later exports: `schema`, and the options that it does not already record."""
    site = dict(export.site.content)
    if host := batch.decisions.get_decision("host"):
        site["hosts"] = [host]

    plan = ReadPlan()
    if export.plan.get("count"):
        plan["count"] = schema["fields"]["count"][0]
    if conversion := export.plan.get("conversion"):
        plan["conversion"] = conversion
    if timezone := export.plan.get("timezone"):
        plan["timezone"] = timezone
    if date_order := export.plan.get("dates") or batch.decisions.get_decision("dates"):
        plan["dates"] = date_order
    if site:
        plan["site"] = site
    plan["learned"] = schema
    return plan


def _infer_schema(batch: RowBatch, export: Export, vendor: Vendor) -> ExportSchema:
    """Return the schema of `export`. A property that its data leaves ambiguous keeps the value in `export.plan`."""
    fields = _select_schema_fields(batch, vendor)
    schema = ExportSchema(format=vendor.name, fields=fields, attributes=_infer_attribute_types(batch, export))
    if has_current_rules(export.plan):
        schema["rules"] = get_rules_version(export.plan)
    if roles := _infer_roles(batch, export):
        schema["roles"] = roles
    if has_order_rules(export.plan):
        currency = get_currency(export.plan, batch.decisions)
        schema["orders"] = OrderRules(currency=None if currency == MIXED_CURRENCIES else currency)
    previous_schema = get_learned_schema(export.plan)
    if previous_schema.get("has_relative_times"):
        schema["has_relative_times"] = True
    if vendor.telemetry_events:
        schema["telemetry_events"] = list(vendor.telemetry_events)
    if not export.plan.get("learned") or "epoch_shift_us" in previous_schema:
        shift_us = batch.decisions.get_decision("epoch_shift") or previous_schema.get("epoch_shift_us", 0)
        schema["epoch_shift_us"] = int(shift_us)
    schema["decimal_marks"] = _infer_decimal_marks(batch, export, list(fields))
    schema["epoch_unit"] = batch.decisions.get_decision("epoch_unit") or previous_schema.get("epoch_unit")
    return schema


def _infer_roles(batch: RowBatch, export: Export) -> dict[str, str]:
    """Return the roles that depend on the other event names. They are inferred from the first export only."""
    if schema := export.plan.get("learned"):
        return schema.get("roles", {})
    if export.plan.get("conversion"):
        return {}
    event_names = list_event_names(batch.table)
    roles = find_order_page_roles(event_names)
    if page_names := [name for name in event_names if normalize_event_name(name) in roles]:
        log.warning(
            f"The event {page_names[0]!r} is read as a page view, because another event is clearly a purchase. If it "
            "is the purchase, name it with --conversion. If both are, give them the same name."
        )
    return roles


def _select_schema_fields(batch: RowBatch, vendor: Vendor) -> dict[str, list[str]]:
    """Return the field paths to record per column: all those of a vendor, or the non-empty ones of a generic table."""
    absent_columns = {"item", "value", *DEFAULT_ATTRIBUTES} - set(batch.table.columns)
    if "value" in absent_columns:
        absent_columns.update(AMOUNT_DETAIL_FIELDS)
    is_generic_table = vendor.name == GENERIC_TABLE.name
    fields = {}
    for column, non_empty_paths in _find_non_empty_paths(batch, vendor).items():
        if column not in absent_columns and not column.startswith("part_"):
            fields[column] = non_empty_paths if is_generic_table and non_empty_paths else list(vendor.fields[column])
    if is_generic_table and "value" in fields:  # the first path is significant: see `rank_product_fields`
        fields["value"] = list(dict.fromkeys((vendor.fields["value"][0], *fields["value"])))
    return fields


def _infer_attribute_types(batch: RowBatch, export: Export) -> dict[str, str]:
    """Return "text", "boolean" or "number" for each attribute column in `batch`."""
    previous_schema = export.plan.get("learned")
    default_names = previous_schema["attributes"] if previous_schema else DEFAULT_ATTRIBUTES
    names = [*default_names, *parse_extra_attributes(export.plan)]
    dtypes = batch.table.schema
    type_by_dtype = {pl.String: "text", pl.Boolean: "boolean"}
    return {name: type_by_dtype.get(dtypes[name].base_type(), "number") for name in names if name in dtypes}


def _infer_decimal_marks(batch: RowBatch, export: Export, columns: list[str]) -> dict[str, str]:
    """Return the decimal mark of each numeric one of `columns`: from the data, the plan or the file's delimiter."""
    first_source = export.table_sources[0]
    default_mark = first_source.default_decimal_mark if first_source.separator else None
    previous_marks = get_learned_schema(export.plan).get("decimal_marks", {})
    decimal_marks = {}
    for column in columns:
        mark = batch.decisions.get_decision("decimal_mark", column) or previous_marks.get(column, default_mark)
        if mark and (column == QUANTITY_FIELD or batch.table.schema.get(column) == pl.Float64):
            decimal_marks[column] = mark
    return decimal_marks
