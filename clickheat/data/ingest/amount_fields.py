"""Infer from its name what an amount field means, and rank the amount fields of a source.

>>> classify_amount_field("Order Total").kind, classify_amount_field("items[0].price_in_usd").currency
(<AmountKind.ORDER_TOTAL: 0>, 'USD')
>>> [field.path for field in rank_purchase_fields(("price", "revenue", "revenue_usd"))]
['revenue_usd', 'revenue', 'price']
"""

import re
from enum import IntEnum
from functools import lru_cache
from typing import NamedTuple

from clickheat.data.ingest.formats.vendors import GENERIC_TABLE, FieldPaths, Vendor
from clickheat.data.ingest.parsing.currencies import CURRENCY_CODES
from clickheat.data.ingest.parsing.fields import split_condition


class AmountKind(IntEnum):
    """What an amount refers to, in order of precedence for a purchase."""

    ORDER_TOTAL = 0
    TOTAL = 1  # of the order, unless the prices of its lines show that it is the total of a line
    LINE_TOTAL = 2
    VALUE = 3  # of a line, unless the prices of the order's lines show that it is the total of the order
    PRICE = 4  # of one unit


# The field names of each kind, in lower case and without punctuation.
_NAMES_BY_KIND = {
    AmountKind.ORDER_TOTAL: "ordertotal ordervalue orderrevenue orderamount grandtotal "
    "totalordervalue ordertotalamount "
    "purchaserevenue purchasetotal transactionrevenue transactiontotal invoicetotal carttotal baskettotal trtotal",
    AmountKind.TOTAL: "total revenue totalprice totalamount totalrevenue totalvalue purchasevalue purchaseamount "
    "transactionvalue transactionamount grossrevenue netrevenue saleamount salesamount amountpaid paidamount",
    AmountKind.LINE_TOTAL: "linetotal lineamount linerevenue linevalue lineitemtotal rowtotal itemtotal itemrevenue "
    "productrevenue",
    AmountKind.VALUE: "value amount",
    AmountKind.PRICE: "price itemprice productprice unitprice lineitemprice priceeach priceperunit",
}
_KIND_BY_NAME = {name: kind for kind, names in _NAMES_BY_KIND.items() for name in names.split()}
_SNOWPLOW_CONVERTED_TOTAL = "trtotalbase"


class AmountField(NamedTuple):
    """A field that holds amounts."""

    path: str
    kind: AmountKind
    is_recognized: bool  # if false, `kind` is the default VALUE
    is_converted: bool  # whether all of its amounts are in one currency, regardless of the currency of payment
    currency: str | None  # the currency code that starts or ends the name


@lru_cache(maxsize=4096)
def classify_amount_field(path: str) -> AmountField:
    """Return the meaning of the field `path`, from its last step. Shopify's `price.amount` counts as `price`."""
    last_step = split_condition(path)[0].removesuffix(".amount").rpartition(".")[2]
    words = [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+|\d+", last_step)]
    if "".join(words) == _SNOWPLOW_CONVERTED_TOTAL:
        return AmountField(path, AmountKind.ORDER_TOTAL, is_recognized=True, is_converted=True, currency=None)
    currency = None
    if len(words) > 1 and words[-1].upper() in CURRENCY_CODES:
        currency = words[-1].upper()
        words = words[:-2] if words[-2] == "in" else words[:-1]
    elif len(words) > 1 and words[0].upper() in CURRENCY_CODES:
        currency = words[0].upper()
        words = words[1:]
    name = "".join(words)
    return AmountField(path, _KIND_BY_NAME.get(name, AmountKind.VALUE), name in _KIND_BY_NAME, bool(currency), currency)


def rank_purchase_fields(paths: FieldPaths) -> list[AmountField]:
    """Return the fields `paths` in order of precedence for a purchase: prices last, and converted amounts first."""
    fields = map(classify_amount_field, paths)
    return sorted(fields, key=lambda field: (field.kind == AmountKind.PRICE, not field.is_converted, field.kind))


def rank_product_fields(paths: FieldPaths, vendor: Vendor) -> list[AmountField]:
    """Return the fields `paths` in order of precedence for an event that is not a purchase: prices first.

    In a generic table, a total is omitted unless it is the first of `paths`. A join may have copied it to the events
    before the purchase, where it would leak the target.
    """
    fields = [classify_amount_field(path) for path in paths]
    if vendor.name == GENERIC_TABLE.name:
        fields[1:] = [field for field in fields[1:] if field.kind >= AmountKind.VALUE]
    return sorted(fields, key=lambda field: (field.kind != AmountKind.PRICE, not field.is_converted))


def rank_line_fields(paths: FieldPaths, has_quantity: bool) -> list[AmountField]:
    """Return the fields `paths` in order of precedence for a row of a log without event names.

    Such rows are not grouped into orders, so a field that may repeat the total of an order comes last.
    """
    kinds = [AmountKind.PRICE, AmountKind.TOTAL] if has_quantity else [AmountKind.TOTAL, AmountKind.PRICE]
    kinds = [AmountKind.LINE_TOTAL, AmountKind.VALUE, *kinds, AmountKind.ORDER_TOTAL]
    return sorted(
        map(classify_amount_field, paths), key=lambda field: (not field.is_converted, kinds.index(field.kind))
    )


def list_line_fields(total: AmountField, paths: FieldPaths) -> list[AmountField]:
    """Return the fields among `paths` that show whether `total` refers to an order or to one line."""
    if total.kind not in (AmountKind.TOTAL, AmountKind.VALUE):
        return []
    line_kinds = (AmountKind.LINE_TOTAL, AmountKind.PRICE)
    return [
        field for field in rank_purchase_fields(paths) if field.kind in line_kinds and field.currency == total.currency
    ]
