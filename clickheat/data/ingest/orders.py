"""Group purchases into orders, so that each order and its total count once, and separate refunds from purchases."""

import polars as pl

from clickheat.core.durations import DAY, SECOND
from clickheat.data.ingest.amount_fields import AmountKind, classify_amount_field
from clickheat.data.ingest.amounts import IS_TOTAL_COLUMN, LINE_VALUE_COLUMN
from clickheat.data.ingest.batches import RowBatch
from clickheat.data.ingest.columns import is_internal_column
from clickheat.data.ingest.drop_reasons import drop_rows
from clickheat.data.ingest.events import TIME_DTYPE, ReadPlan
from clickheat.data.ingest.export import Export
from clickheat.data.ingest.formats.vendors import Vendor
from clickheat.data.ingest.parsing.ids import parse_order_ids
from clickheat.data.ingest.parsing.series import indices_to_mask, make_null_series
from clickheat.data.ingest.plan import get_learned_schema, has_latest_rules, has_order_rules
from clickheat.data.ingest.raw_event_names import is_purchase
from clickheat.data.ingest.roles import REVENUE_EVENT

REFUND_EVENT = "refund"
REFUND_REASON = "purchase with a negative value read as a refund"
REPEATED_ORDER_REASON = "order seen again"
REPEATED_TOTAL_REASON = "value that another line of the order includes left empty"

MAX_ORDER_LINE_DELAY_US = SECOND  # rows of one order within this delay were written together
MAX_RELOAD_GAP_US = 6 * DAY  # an order id that recurs after a longer gap is a renewal
MAX_BUYERS_PER_ORDER_ID = 3  # an id is a placeholder from the time at which more users have used it
PLACEHOLDER_ORDER_PATTERN = r"(?i)^(pending|processing|draft|new|tbd|temp|unassigned)$"

# Internal columns. Without an order id, the purchases of one user at one time are one order.
ORDER_TIME_COLUMN = "order_time_us"
ORDER_GROUP_COLUMNS = ("order", ORDER_TIME_COLUMN)
ORDER_INDEX_COLUMN = " order_index"  # the leading space prevents a collision with an attribute name
HAS_ID_COLUMN = " has_order_id"

PURCHASE_SCHEMA = {
    "time": pl.Int64,
    "item": pl.String,
    "value": pl.Float64,
    IS_TOTAL_COLUMN: pl.Boolean,
    LINE_VALUE_COLUMN: pl.Float64,
}
type Purchase = tuple[int, str | None, float | None, bool, float | None]  # a row of `PURCHASE_SCHEMA`


def rename_refunds(batch: RowBatch, export: Export) -> None:
    """Rename the purchases with a negative value to `REFUND_EVENT`."""
    table = batch.table
    if "value" not in table:
        return
    negative_mask = table["value"] < 0
    if negative_mask.any():
        refund_mask = (negative_mask & is_purchase(table["event"], export)).fill_null(False)
        batch.table = table.with_columns(event=pl.when(refund_mask).then(pl.lit(REFUND_EVENT)).otherwise("event"))
        batch.changed_row_counts[REFUND_REASON] += int(refund_mask.sum())


def normalize_order_ids(batch: RowBatch, export: Export) -> None:
    """Set `order` to null where it is a placeholder or the row is not a purchase."""
    table = batch.table
    if "order" not in table:
        return
    row_indices = table["order"].is_not_null().arg_true()
    purchase_indices = row_indices.filter(is_purchase(table["event"].gather(row_indices), export))
    order_ids = parse_order_ids(table["order"].gather(purchase_indices))
    batch.table = table.with_columns(order=make_null_series(len(table)).scatter(purchase_indices, order_ids))


def add_order_times(batch: RowBatch, export: Export) -> None:
    """Add `ORDER_TIME_COLUMN` to the purchases, if the export can have order totals."""
    table = batch.table
    if has_order_totals(export):
        order_time = pl.when(is_purchase(table["event"], export)).then(pl.col("time").to_physical())
        batch.table = table.with_columns(order_time.alias(ORDER_TIME_COLUMN))


def has_order_totals(export: Export) -> bool:
    """Return whether a value of `export` can be an order total that the lines of the order repeat."""
    paths = export.vendor.fields.get("value", ())
    has_total_field = len(paths) > 1 or any(classify_amount_field(path).kind <= AmountKind.TOTAL for path in paths)
    return has_order_rules(export.plan) and has_total_field


def merge_orders(batch: RowBatch, export: Export) -> None:
    """Drop the purchases that repeat an order of the same user, and count the total of each order once."""
    table = batch.table
    purchases = _select_purchases(table)
    if purchases.is_empty():
        return
    repeat_indices, uncounted_indices = _resolve_orders(purchases, export.vendor, export.plan)
    if len(uncounted_indices):
        table = table.with_columns(table["value"].clone().scatter(uncounted_indices.sort(), None))
        batch.changed_row_counts[REPEATED_TOTAL_REASON] += len(uncounted_indices)
    drop_mask = indices_to_mask(len(table), repeat_indices)
    batch.table = drop_rows(table, drop_mask, REPEATED_ORDER_REASON, batch.dropped_row_counts)


def resolve_purchases(
    purchases: list[Purchase], vendor: Vendor, plan: ReadPlan, order_id: str | None
) -> tuple[list[int], list[int]]:
    """Apply `merge_orders` to the `purchases` of one user and `order_id`.

    Return the indices of the purchases to drop, and of those whose value becomes null.
    """
    table = pl.DataFrame(purchases, PURCHASE_SCHEMA, orient="row").with_row_index("key")
    table = table.with_columns(user=pl.lit(""), order=pl.lit(order_id, pl.String))
    repeat_indices, uncounted_indices = _resolve_orders(table, vendor, plan)
    return sorted(repeat_indices), sorted(uncounted_indices)


def _select_purchases(table: pl.DataFrame) -> pl.DataFrame:
    """Return the rows with a value in `ORDER_GROUP_COLUMNS`, with all columns of `PURCHASE_SCHEMA`.

    The row index in `table` is stored in `key`, a reserved name that cannot collide with an attribute.
    """
    has_group = [pl.col(name).is_not_null() for name in ORDER_GROUP_COLUMNS if name in table]
    if not has_group:
        return pl.DataFrame()
    row_indices = table.select(pl.any_horizontal(has_group)).to_series().arg_true()
    columns = [name for name in table.columns if name in ("order", *PURCHASE_SCHEMA) or not is_internal_column(name)]
    purchases = table.select(columns)[row_indices].with_columns(pl.col("time").to_physical(), key=row_indices)
    # REVENUE_EVENT forms orders of its own, so that it never replaces the purchase that it accompanies.
    user = pl.col("user")
    is_revenue_event = pl.col("event").cast(pl.String).str.to_lowercase() == REVENUE_EVENT
    purchases = purchases.with_columns(user=pl.when(is_revenue_event).then(user + "\0").otherwise(user))
    optional_columns = pl.DataFrame(schema=PURCHASE_SCHEMA | {"order": pl.String})
    return pl.concat([purchases, optional_columns], how="diagonal_relaxed").drop_nulls(["user", "time"])


def _resolve_orders(purchases: pl.DataFrame, vendor: Vendor, plan: ReadPlan) -> tuple[pl.Series, pl.Series]:
    """Return the `key` of each repeated purchase, and of each other purchase whose value another row includes."""
    order = pl.col("order")
    has_order_id = order.is_not_null()
    starts_order = pl.lit(False)
    if has_order_rules(plan):
        has_order_id &= ~_is_shared_id(purchases) & ~order.str.contains(PLACEHOLDER_ORDER_PATTERN)
        max_gap_us = pl.when(HAS_ID_COLUMN).then(MAX_RELOAD_GAP_US).otherwise(0)
        starts_order = pl.col("time").diff() > max_gap_us
        if has_latest_rules(plan):
            starts_order |= ~pl.col(HAS_ID_COLUMN) & _is_dated_amount(vendor, plan)

    data_columns = sorted(name for name in purchases.columns if not is_internal_column(name))
    sort_columns = dict.fromkeys(("user", "order", "time", "item", "value", *data_columns, *PURCHASE_SCHEMA))
    is_first_row = pl.struct("user", "order").is_first_distinct()
    purchases = (
        purchases.with_columns(has_order_id.alias(HAS_ID_COLUMN))
        .filter(pl.struct("user", "order").is_duplicated())
        .sort(list(sort_columns), nulls_last=True)  # a total order, independent of file order
        .with_columns((is_first_row | starts_order).cum_sum().alias(ORDER_INDEX_COLUMN))
    )
    is_repeat = ~pl.col(ORDER_INDEX_COLUMN).is_first_distinct() & ~_is_order_line(vendor.has_order_lines)
    repeat_mask = purchases.select(is_repeat & pl.col(HAS_ID_COLUMN)).to_series()
    return purchases["key"].filter(repeat_mask), _find_uncounted_values(purchases.filter(~repeat_mask))


def _is_dated_amount(vendor: Vendor, plan: ReadPlan) -> pl.Expr:
    """Return whether a row has no time of day, and neither a field name nor a price marks it as an order line."""
    paths = get_learned_schema(plan)["fields"].get("value") or vendor.fields.get("value", ())
    if any(classify_amount_field(path).kind == AmountKind.ORDER_TOTAL for path in paths):
        return pl.lit(False)
    local_time = pl.col("time").cast(TIME_DTYPE).dt.convert_time_zone(plan.get("timezone") or "UTC")
    return (local_time.dt.time() == pl.time(0)) & pl.col(LINE_VALUE_COLUMN).is_null()


def _is_shared_id(purchases: pl.DataFrame) -> pl.Expr:
    """Return whether more than `MAX_BUYERS_PER_ORDER_ID` users have used the order id of a row by its time."""
    first_uses = purchases.drop_nulls("order").group_by("order", "user").agg(pl.min("time"))
    first_uses = first_uses.filter(pl.len().over("order") > MAX_BUYERS_PER_ORDER_ID)
    if first_uses.is_empty():
        return pl.lit(False)
    start_times = first_uses.group_by("order").agg(pl.col("time").sort().get(MAX_BUYERS_PER_ORDER_ID))
    start_time = pl.col("order").replace_strict(start_times["order"], start_times["time"], default=None)
    return (pl.col("time") >= start_time).fill_null(False)


def _is_order_line(allow_repeated_items: bool) -> pl.Expr:
    """Return whether a row is a separate line of its order, in a table whose orders are sorted by time.

    A line has a new item, or has no item and a new value and was written with the first row of the order. With
    `allow_repeated_items`, rows of the same item that were written together are separate lines too.
    """
    time = pl.col("time")
    item = pl.col("item")
    is_written_with_first_row = time - time.min().over(ORDER_INDEX_COLUMN) <= MAX_ORDER_LINE_DELAY_US

    is_new_item = pl.struct(ORDER_INDEX_COLUMN, "item").is_first_distinct()
    first_row_has_item = item.first().over(ORDER_INDEX_COLUMN).is_not_null()
    is_item_line = is_new_item & (is_written_with_first_row | first_row_has_item)
    if allow_repeated_items:
        is_item_line |= time - time.min().over(ORDER_INDEX_COLUMN, "item") <= MAX_ORDER_LINE_DELAY_US

    is_new_value = pl.col("value").is_not_null() & pl.struct(ORDER_INDEX_COLUMN, "value").is_first_distinct()
    is_value_line = is_written_with_first_row & is_new_value
    return pl.when(item.is_not_null()).then(is_item_line).otherwise(is_value_line)


def _find_uncounted_values(purchases: pl.DataFrame) -> pl.Series:
    """Return the `key` of each of the sorted `purchases` whose value another row of its order already includes.

    Each row is compared only with the rows up to its own time, so a later line never changes an earlier value.
    """

    def accumulate(expression: pl.Expr) -> pl.Expr:
        return expression.over(ORDER_INDEX_COLUMN)

    if not purchases[IS_TOTAL_COLUMN].any():
        return purchases["key"].clear()
    is_total = pl.col(IS_TOTAL_COLUMN).fill_null(False)
    total = pl.when(is_total).then("value")
    line_value = pl.col(LINE_VALUE_COLUMN)
    rows = purchases.drop_nulls("value").select(
        "key",
        "time",
        "value",
        ORDER_INDEX_COLUMN,
        is_total=is_total,
        is_first_total=is_total & (accumulate(is_total.cum_sum()) == 1),
        min_total=accumulate(total.cum_min().forward_fill()),
        max_total=accumulate(total.cum_max().forward_fill()),
        line_sum=accumulate(line_value.fill_null(0).cum_sum()),
        max_line=accumulate(line_value.fill_null(0).cum_max()),
        first_total_time=accumulate(pl.when(is_total).then("time").min()),
        first_time=accumulate(pl.min("time")),
    )
    statistics = pl.col("min_total", "max_total", "line_sum", "max_line")
    rows = rows.with_columns(statistics.last().over(ORDER_INDEX_COLUMN, "time"))

    # Equal totals are the totals of single lines if they are closer to the largest line than to the sum of the lines.
    is_closer_to_sum = 2 * pl.col("max_total") >= pl.col("line_sum") + pl.col("max_line")
    has_single_line = pl.col("line_sum") == pl.col("max_line")
    is_order_total = (pl.col("min_total") == pl.col("max_total")) & (is_closer_to_sum | has_single_line)
    follows_lines = pl.col("first_total_time") > pl.col("first_time")
    is_uncounted = pl.when(follows_lines).then("is_total").otherwise(~pl.col("is_first_total"))
    return rows.filter(is_order_total & is_uncounted)["key"]
