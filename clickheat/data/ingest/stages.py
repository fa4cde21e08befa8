"""The stages that each row passes through: `parse_rows`, the group steps, and `finalize_rows`.

Each stage is a function of one `RowBatch`, so it can run on a complete export or on one chunk of it.
"""

from collections.abc import Callable
from typing import NamedTuple

import polars as pl

from clickheat.data.ingest import account_links, cleaning, identity, orders
from clickheat.data.ingest.amounts import IS_TOTAL_COLUMN, LINE_VALUE_COLUMN, nullify_other_currencies
from clickheat.data.ingest.batches import RowBatch, read_batch
from clickheat.data.ingest.export import Export
from clickheat.data.ingest.formats import access_log
from clickheat.data.ingest.formats.vendors import CURRENCY_FIELD, RECEIVED_TIME_FIELD
from clickheat.data.ingest.parsing.decisions import ParsingDecisions
from clickheat.data.ingest.parsing.series import nullify_unless
from clickheat.data.ingest.plan import get_learned_schema, has_current_rules, has_latest_rules


class GroupStep(NamedTuple):
    """A cleaning rule that compares rows, so all rows of a group must be in the same batch.

    The group of a row is its first non-null value among `key_columns`. `apply` must not modify rows without one.
    """

    key_columns: tuple[str, ...]
    apply: Callable[[RowBatch, Export], None]


def parse_rows(export: Export, decisions: ParsingDecisions | None = None) -> RowBatch:
    """Read `export` with the optional preset `decisions`, and apply the rules that depend on single rows."""
    batch = read_batch(export, decisions)
    if export.plan.get("count"):
        cleaning.drop_zero_counts(batch)
    if RECEIVED_TIME_FIELD in export.vendor.fields:
        cleaning.convert_times_to_utc(batch, export)
    if has_current_rules(export.plan) and not export.is_access_log:
        identity.mark_server_rows(batch, export)
        cleaning.drop_robots(batch, export)
        orders.rename_refunds(batch, export)
        orders.normalize_order_ids(batch, export)
        orders.add_order_times(batch, export)
    if get_learned_schema(export.plan).get("keeps_raw_ids"):
        copy_raw_ids(batch)
    if CURRENCY_FIELD in batch.table:
        batch.table = nullify_other_currencies(batch.table, export.plan, batch.decisions, batch.changed_row_counts)
    return batch


def copy_raw_ids(batch: RowBatch) -> None:
    """Copy the id columns that the group steps change to `raw:NAME`. The copies are binary to avoid scrubbing."""
    columns = ("order", "account", "user") if "account" in batch.table else ("order",)
    copies = {f"raw:{name}": batch.table[name].cast(pl.Binary) for name in columns if name in batch.table}
    copies |= {f"raw:{name}": batch.table[name] for name in ("from_client", "from_server") if name in batch.table}
    if "order" in batch.table:  # and the amounts of order lines, before a repeated total is removed
        amount_columns = [name for name in ("value", IS_TOTAL_COLUMN, LINE_VALUE_COLUMN) if name in batch.table]
        has_order = batch.table["order"].is_not_null()
        copies |= {f"raw:{name}": nullify_unless(batch.table[name], has_order) for name in amount_columns}
    batch.table = batch.table.with_columns(**copies)


def list_group_steps(export: Export) -> list[GroupStep]:
    """Return the group steps that the fields of `export` require, in order of execution."""
    fields = export.vendor.fields
    uses_current_rules = has_current_rules(export.plan)
    steps = []
    if export.is_access_log:
        steps.append(GroupStep(("client",), _build_page_views))
    if "key" in fields:
        steps.append(GroupStep(("key",), cleaning.drop_redelivered_rows))
    if any(name.startswith("part_") for name in fields):
        steps.append(GroupStep(("time",), cleaning.drop_flattened_rows))
    if any(name in fields for name in identity.ALIAS_COLUMNS):
        if uses_current_rules:
            steps.append(GroupStep(("user",), identity.mark_synthetic_ids))
        if "previous_id" in fields and has_latest_rules(export.plan):
            steps.append(GroupStep(("previous_id", "account"), identity.assign_alias_calls))
            steps.append(GroupStep((identity.ALIAS_GROUP_COLUMN,), identity.follow_alias_chains))
        steps.append(GroupStep(identity.ALIAS_COLUMNS, identity.assign_users))
    has_orders = export.is_access_log or "order" in fields or orders.has_order_totals(export)
    if uses_current_rules and has_orders and not export.plan.get("count"):
        steps.append(GroupStep(orders.ORDER_GROUP_COLUMNS, orders.merge_orders))
    if "account" in fields and export.vendor.ignored_events and get_learned_schema(export.plan).get("keeps_raw_ids"):
        steps.append(GroupStep(("user",), account_links.attach_account_links))
    return steps


def finalize_rows(batch: RowBatch, export: Export) -> None:
    """Apply the single-row rules that must follow the group steps. Afterwards `event` is an Enum of the raw names."""
    cleaning.drop_incomplete_rows(batch)
    batch.table = cleaning.drop_ignored_events(batch.table, export.vendor, batch.dropped_row_counts)
    cleaning.drop_unused_columns(batch, export)
    cleaning.scrub_text_columns(batch)


def _build_page_views(batch: RowBatch, export: Export) -> None:
    batch.table, batch.warnings = access_log.build_page_views(batch.table, export.site, batch.dropped_row_counts)
    orders.normalize_order_ids(batch, export)
    if get_learned_schema(export.plan).get("keeps_raw_ids"):
        copy_raw_ids(batch)
