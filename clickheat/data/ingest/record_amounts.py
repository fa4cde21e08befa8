"""Apply the rules of `amounts` to one JSON record, without the fixed cost of a Polars call.

>>> AmountReader(ReadPlan()).read_amount({"price": "R$ 20,50", "quantity": 2}, is_purchase=True).value
41.0
"""

import sys
from functools import lru_cache
from typing import Any, NamedTuple

import polars as pl

from clickheat.data.ingest.amount_fields import (
    AmountField,
    AmountKind,
    classify_amount_field,
    list_line_fields,
    rank_product_fields,
    rank_purchase_fields,
)
from clickheat.data.ingest.events import MAX_VALUE, ReadPlan
from clickheat.data.ingest.formats.vendors import CURRENCY_FIELD, GENERIC_TABLE, QUANTITY_FIELD, Vendor
from clickheat.data.ingest.parsing.currencies import DEFAULT_BY_SHARED_SIGN, normalize_currency, split_currencies
from clickheat.data.ingest.parsing.fields import get_field_value
from clickheat.data.ingest.plan import get_learned_schema, get_plan_currency, parse_values

TEXT_CACHE_SIZE = 4096
MAX_AMOUNT_TEXT_LENGTH = 100


class RecordAmount(NamedTuple):
    """The amount of one event. The last two fields are inputs of `orders.resolve_purchases`."""

    value: float | None = None
    is_total: bool = False
    line_value: float | None = None


class AmountReader:
    """Reads the amounts of records in the format `vendor`, as a file is read with `plan`.

    `plan` must satisfy `has_order_rules`.
    """

    def __init__(self, plan: ReadPlan, vendor: Vendor = GENERIC_TABLE) -> None:
        schema = get_learned_schema(plan)
        learned_fields = schema["fields"] if schema["format"] == vendor.name else {}
        fields = vendor.fields | {column: tuple(paths) for column, paths in learned_fields.items()}
        self._paths = fields.get("value", ())
        self._quantity_paths = fields.get(QUANTITY_FIELD, ())
        self._currency_paths = tuple(
            dict.fromkeys(fields.get(CURRENCY_FIELD, ()) + vendor.fields.get(CURRENCY_FIELD, ()))
        )
        if learned_fields and QUANTITY_FIELD not in learned_fields:
            self._quantity_paths = ()
        if vendor is GENERIC_TABLE:  # the column name of `Events`, which a plain table may use too
            self._paths = tuple(dict.fromkeys((*self._paths, "value")))
        self._purchase_fields = rank_purchase_fields(self._paths)
        self._product_fields = rank_product_fields(self._paths, vendor)
        self._plan = plan
        self._currency = get_plan_currency(plan)
        self._parse_text = lru_cache(TEXT_CACHE_SIZE)(self._parse_uncached_text)

    def read_amount(self, record: dict[str, Any], is_purchase: bool) -> RecordAmount:
        """Return the amount in the nested or flat `record`. An invalid amount, or one in another currency, is None."""
        for field in self._purchase_fields if is_purchase else self._product_fields:
            number, sign = self._read_number(record, field.path)
            if number is None:
                continue
            if number and self._currency and self._find_currency(record, field, sign) not in (None, self._currency):
                return RecordAmount()
            if not is_purchase:
                return RecordAmount(number)
            line_fields = list_line_fields(field, self._paths)
            line_values = (self._read_purchase_amount(record, line_field) for line_field in line_fields)
            line_value = next((value for value in line_values if value is not None), None)
            is_total = field.kind <= AmountKind.TOTAL or line_value is not None
            return RecordAmount(self._read_purchase_amount(record, field), is_total, line_value)
        return RecordAmount()

    def _read_purchase_amount(self, record: dict[str, Any], field: AmountField) -> float | None:
        number, _ = self._read_number(record, field.path)
        if number is None or field.kind != AmountKind.PRICE:
            return number
        quantities = (
            self._parse_number(get_field_value(record, path), QUANTITY_FIELD) for path in self._quantity_paths
        )
        quantity = next((quantity for quantity, _ in quantities if quantity is not None), 1)
        amount = number * (abs(quantity) if number < 0 else quantity)
        return amount if abs(amount) < MAX_VALUE else None

    def _find_currency(self, record: dict[str, Any], field: AmountField, sign: str | None) -> str | None:
        if field.currency or (sign and sign not in DEFAULT_BY_SHARED_SIGN):
            return field.currency or sign
        names = (get_field_value(record, path) for path in self._currency_paths)
        name = next((str(name) for name in names if isinstance(name, str | int)), "")
        return normalize_currency(name) or DEFAULT_BY_SHARED_SIGN.get(sign or "")

    def _read_number(self, record: dict[str, Any], path: str) -> tuple[float | None, str | None]:
        """Return the valid number at `path` in `record`, and its currency sign."""
        number, sign = self._parse_number(get_field_value(record, path), "value")
        if number is None or abs(number) >= MAX_VALUE or (number == 0 and classify_amount_field(path).is_converted):
            return None, None
        return float(number), sign

    def _parse_number(self, raw_value: Any, column: str) -> tuple[float | None, str | None]:
        if type(raw_value) in (int, float) and abs(raw_value) < sys.float_info.max:
            return raw_value, None
        if isinstance(raw_value, str) and len(raw_value) <= MAX_AMOUNT_TEXT_LENGTH:
            return self._parse_text(raw_value, column)
        return None, None

    def _parse_uncached_text(self, text: str, column: str) -> tuple[float | None, str | None]:
        numbers, signs = split_currencies(pl.Series([text.encode(errors="replace").decode()]))
        return parse_values(numbers, self._plan, column).item(), None if signs is None else signs.item()
