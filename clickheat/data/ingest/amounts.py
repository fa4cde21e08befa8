"""Derive the `value` of each row from its amount fields, and keep the values of an export in one currency.

`orders.merge_orders` then counts a total once if the lines of an order repeat it. `record_amounts` applies the
same rules to single events.
"""

from collections import Counter
from typing import NamedTuple

import polars as pl

from clickheat.data.ingest.amount_fields import (
    AmountField,
    AmountKind,
    classify_amount_field,
    list_line_fields,
    rank_line_fields,
    rank_product_fields,
    rank_purchase_fields,
)
from clickheat.data.ingest.events import MAX_VALUE, ReadPlan
from clickheat.data.ingest.export import Export
from clickheat.data.ingest.formats.vendors import CURRENCY_FIELD, QUANTITY_FIELD, Vendor
from clickheat.data.ingest.parsing.currencies import DEFAULT_BY_SHARED_SIGN, parse_currencies
from clickheat.data.ingest.parsing.decisions import CONVERTED_PREFIX, MIXED_CURRENCIES, ParsingDecisions
from clickheat.data.ingest.parsing.series import nullify_unless
from clickheat.data.ingest.plan import get_plan_currency
from clickheat.data.ingest.privacy import quote_value
from clickheat.data.ingest.raw_event_names import is_purchase

# Internal columns, which are null except on purchases.
IS_TOTAL_COLUMN = "value_is_total"  # true if `value` may be the total of the order, and otherwise null
LINE_VALUE_COLUMN = "value_of_line"  # the amount of the row's line, if another field than `value` provides it

# Keys of `changed_row_counts`.
INVALID_VALUE_REASON = "value out of range left empty"
OTHER_CURRENCY_REASON = "value in another currency left empty"

MAX_LISTED_CURRENCY_COUNT = 5


class ParsedAmounts(NamedTuple):
    """The content of one amount field."""

    numbers: pl.Series
    currencies: pl.Series | None  # from the signs in the values; see `split_currencies`


def compute_values(
    table: pl.DataFrame,
    amounts_by_path: dict[str, ParsedAmounts],
    vendor: Vendor,
    export: Export,
    changed_row_counts: Counter[str],
) -> pl.DataFrame:
    """Return `table`, the rows of one source, with `value` and the internal columns that describe it.

    In the result, `CURRENCY_FIELD` is the currency of `value`, with `CONVERTED_PREFIX` if the vendor converted it.
    """
    inputs = _build_input_table(table, amounts_by_path, changed_row_counts)
    paths = vendor.fields["value"]
    product_fields = [field for field in rank_product_fields(paths, vendor) if field.path in amounts_by_path]
    purchase_fields = rank_purchase_fields(tuple(amounts_by_path))
    if vendor.has_unnamed_events:  # each row may be an order line
        line_fields = rank_line_fields(tuple(amounts_by_path), QUANTITY_FIELD in vendor.fields)
        values = _select_values(inputs, {field: _build_amount(inputs, field) for field in line_fields})
    else:
        values = _select_values(inputs, {field: pl.col(f"number {field.path}") for field in product_fields})

    has_totals = any(field.kind <= AmountKind.TOTAL for field in purchase_fields)
    if has_totals or QUANTITY_FIELD in table or len(purchase_fields) > 1 or not product_fields:
        purchase_indices = is_purchase(table["event"], export).arg_true()
        purchase_values = _select_purchase_values(inputs[purchase_indices], purchase_fields)
        values = pl.concat([values, purchase_values.clear()], how="diagonal")
        values = values.with_columns(
            values[column.name].clone().scatter(purchase_indices, column) for column in purchase_values
        )
    table = table.drop(QUANTITY_FIELD, CURRENCY_FIELD, strict=False)
    return table.with_columns(column for column in values if column.count() or column.name == "value")


def _build_input_table(
    table: pl.DataFrame, amounts_by_path: dict[str, ParsedAmounts], changed_row_counts: Counter[str]
) -> pl.DataFrame:
    """Return the quantity and currency in `table`, and the valid `number PATH` and `sign PATH` of each field."""
    columns = {name: table[name] for name in (QUANTITY_FIELD, CURRENCY_FIELD) if name in table}
    if CURRENCY_FIELD in columns:
        columns[CURRENCY_FIELD] = parse_currencies(columns[CURRENCY_FIELD])
    for path, (numbers, currencies) in amounts_by_path.items():
        valid_numbers = nullify_unless(numbers, numbers.abs() < MAX_VALUE)
        changed_row_counts[INVALID_VALUE_REASON] += numbers.count() - valid_numbers.count()
        if classify_amount_field(path).is_converted:  # GA4 converts a missing amount to zero
            valid_numbers = nullify_unless(valid_numbers, (valid_numbers != 0).fill_null(True))
        columns[f"number {path}"] = valid_numbers
        if currencies is not None:
            columns[f"sign {path}"] = currencies
    return pl.DataFrame(columns)


def _select_values(inputs: pl.DataFrame, amounts: dict[AmountField, pl.Expr]) -> pl.DataFrame:
    value = _select_by_field(amounts, pl.Float64)
    currency = _select_by_field({field: _build_currency(inputs, field) for field in amounts}, pl.String)
    return inputs.with_columns(value.alias("value"), currency.alias(CURRENCY_FIELD)).select("value", CURRENCY_FIELD)


def _select_purchase_values(inputs: pl.DataFrame, fields: list[AmountField]) -> pl.DataFrame:
    paths = tuple(field.path for field in fields)
    amounts = {field: _build_amount(inputs, field) for field in fields}
    line_values = {}
    total_flags: dict[AmountField, pl.Expr] = {}
    for field in fields:
        line_amounts = [amounts[line_field] for line_field in list_line_fields(field, paths)]
        line_values[field] = pl.coalesce(*line_amounts, pl.lit(None, pl.Float64))
        total_flags[field] = pl.when(line_values[field].is_not_null() | (field.kind <= AmountKind.TOTAL)).then(True)
    columns = {
        "value": _select_by_field(amounts, pl.Float64),
        CURRENCY_FIELD: _select_by_field({field: _build_currency(inputs, field) for field in fields}, pl.String),
        IS_TOTAL_COLUMN: _select_by_field(total_flags, pl.Boolean),
        LINE_VALUE_COLUMN: _select_by_field(line_values, pl.Float64),
    }
    return inputs.select(**columns)


def _select_by_field(expressions: dict[AmountField, pl.Expr], dtype: type[pl.DataType]) -> pl.Expr:
    """Return, in each row, the expression of the first field in `expressions` that has a number."""
    result = pl.lit(None, dtype)
    for field, expression in reversed(expressions.items()):
        result = pl.when(pl.col(f"number {field.path}").is_not_null()).then(expression).otherwise(result)
    return result


def _build_amount(inputs: pl.DataFrame, field: AmountField) -> pl.Expr:
    """Return the amount of a purchase in `field`. It is negative if the price or the quantity is."""
    number = pl.col(f"number {field.path}")
    if field.kind != AmountKind.PRICE or QUANTITY_FIELD not in inputs:
        return number
    quantity = pl.col(QUANTITY_FIELD).fill_null(1)
    amount = number * pl.when(number < 0).then(quantity.abs()).otherwise(quantity)
    return pl.when(amount.abs() < MAX_VALUE).then(amount)


def _build_currency(inputs: pl.DataFrame, field: AmountField) -> pl.Expr:
    """Return the currency of `field`: from its name, else from a unique sign, the currency column or a shared sign."""
    if field.currency:
        return pl.lit(CONVERTED_PREFIX + field.currency)
    currency = pl.col(CURRENCY_FIELD) if CURRENCY_FIELD in inputs else pl.lit(None, pl.String)
    if f"sign {field.path}" in inputs:
        sign = pl.col(f"sign {field.path}")
        unique_sign = pl.when(~sign.is_in(list(DEFAULT_BY_SHARED_SIGN))).then(sign)
        currency = pl.coalesce(unique_sign, currency, sign.replace(DEFAULT_BY_SHARED_SIGN))
    return CONVERTED_PREFIX + currency if field.is_converted else currency


def nullify_other_currencies(
    table: pl.DataFrame, plan: ReadPlan, decisions: ParsingDecisions, changed_row_counts: Counter[str]
) -> pl.DataFrame:
    """Return `table` without `CURRENCY_FIELD`, and with null for the values that are not in the export's currency.

    A value that names no currency is kept. If no currency can be selected, `build_events` drops the entire column.
    """
    currencies = table[CURRENCY_FIELD].filter(table["value"] != 0).drop_nulls()
    row_counts = Counter(dict(currencies.value_counts().rows()))
    if row_counts:
        inferred_currency = decisions.resolve_decision("currency", row_counts)
        currency = get_plan_currency(plan) or inferred_currency
        other_names = [name for name in row_counts if name.removeprefix(CONVERTED_PREFIX) != currency]
        if other_names and currency != MIXED_CURRENCIES:
            is_other = pl.col(CURRENCY_FIELD).is_in(other_names) & (pl.col("value") != 0)
            changed_row_counts[OTHER_CURRENCY_REASON] += table.select(is_other.sum()).item()
            table = table.with_columns(value=pl.when(is_other).then(None).otherwise("value"))
    return table.drop(CURRENCY_FIELD)


def get_currency(plan: ReadPlan, decisions: ParsingDecisions) -> str | None:
    """Return the currency of an export's values, `MIXED_CURRENCIES`, or None if no value names one."""
    return get_plan_currency(plan) or decisions.get_decision("currency")


def list_currency_warnings(plan: ReadPlan, decisions: ParsingDecisions) -> tuple[str, ...]:
    """Return a warning if values were omitted because of their currency."""
    currency = get_currency(plan, decisions)
    evidence = decisions.evidence.get(("currency", ""), Counter())
    other_currencies = sorted({name.removeprefix(CONVERTED_PREFIX) for name in evidence} - {currency})
    if not (currency and other_currencies):
        return ()
    names = ", ".join(map(quote_value, other_currencies[:MAX_LISTED_CURRENCY_COUNT]))
    if currency == MIXED_CURRENCIES:
        cause = f"All values are left out, because they are in {len(other_currencies)} currencies ({names})."
        remedy = "export one currency, or convert them in a column such as 'value_usd'"
    else:
        owner = "the training events" if get_plan_currency(plan) else "the converted values"
        cause = f"Values in {names} are left out, because the currency of {owner} is {quote_value(currency)}."
        remedy = f"convert them in a column such as {quote_value(f'value_{currency.lower()}')}"
    return (f"{cause} To include them in heatmaps and revenue, {remedy} and name it with --value.",)
