"""Recognize currency signs and codes, and separate them from the numbers that they accompany.

>>> numbers, currencies = split_currencies(pl.Series(["R$ 20,50", "-CHF12", "5 zł", "US$3", "$4", "7"]))
>>> numbers.to_list(), currencies.to_list()
(['20,50', '-12', '5', '3', '4', '7'], ['BRL', 'CHF', 'PLN', 'USD', '$', None])
>>> normalize_currency("€"), normalize_currency(" eur"), normalize_currency("$"), normalize_currency("n/a")
('EUR', 'EUR', 'USD', None)
"""

import re
import unicodedata

import polars as pl

from clickheat.data.ingest.parsing.ids import NULL_USER_TOKENS

# The signs of common currencies in upper case, separated by spaces. Any other sign or code identifies itself.
_SIGNS_BY_CODE = {
    "AUD": "A$ AU$ $AU",
    "BGN": "ЛВ",
    "BRL": "R$",
    "CAD": "C$ CA$ $CA",
    "CHF": "FR SFR",
    "CNY": "元 CN¥ RMB",
    "CZK": "KČ",
    "EUR": "€ EURO EUROS",
    "HKD": "HK$",
    "HUF": "FT",
    "IDR": "RP",
    "ILS": "₪",
    "INR": "₹",
    "JPY": "円 JP¥",
    "KES": "KSH",
    "KRW": "₩ 원",
    "MXN": "MX$",
    "MYR": "RM",
    "NZD": "NZ$",
    "PEN": "S/",
    "PHP": "₱",
    "PLN": "ZŁ ZL",
    "RON": "LEI",
    "RSD": "DIN ДИН",
    "RUB": "₽ РУБ Р",
    "SGD": "S$",
    "THB": "฿",
    "TRY": "₺ TL",
    "TWD": "NT$",
    "UAH": "₴ ГРН",
    "USD": "US$ $US",
    "VND": "₫ Đ",
    "ZAR": "R",
}
_CODE_BY_SIGN = {sign: code for code, signs in _SIGNS_BY_CODE.items() for sign in signs.split()}
# Signs that several currencies use, so that a currency column overrides them, and their meaning without one.
DEFAULT_BY_SHARED_SIGN = {"$": "USD", "£": "GBP", "¥": "JPY", "RS": "INR", "KR": "KR"}
CURRENCY_CODES = frozenset(
    (*_SIGNS_BY_CODE, "AED", "ARS", "CLP", "COP", "DKK", "EGP", "GBP", "NGN", "NOK", "SAR", "SEK")
)

_KNOWN_SIGNS = sorted((*_CODE_BY_SIGN, *DEFAULT_BY_SHARED_SIGN, *CURRENCY_CODES), key=lambda sign: (-len(sign), sign))
_SIGN_PATTERN = rf"[A-Z]{{0,3}}\p{{Sc}}[A-Z]{{0,3}}|(?i:{'|'.join(map(re.escape, _KNOWN_SIGNS))})\.??"
_AMOUNT_PATTERN = (
    rf"^(?<lead>[-+−(]?)\s*(?:(?<prefix>{_SIGN_PATTERN}|[A-Z]{{3}}\s)\s*)?"
    r"(?<number>[-+−(]?(?:\d(?:[\d\s.,'’]*\d)?|\B[.,]\d+))(?:[.,][-–])?"
    rf"\s*(?<suffix>{_SIGN_PATTERN}|[A-Z]{{3}})?(?<tail>\)?)$"
)


def normalize_currency(name: str) -> str | None:
    """Return the code of the currency sign or code `name`, or None if it is a placeholder."""
    sign = unicodedata.normalize("NFKC", name).strip().upper().removesuffix(".")
    if sign in NULL_USER_TOKENS:
        return None
    return _CODE_BY_SIGN.get(sign) or DEFAULT_BY_SHARED_SIGN.get(sign, sign)


def parse_currencies(names: pl.Series) -> pl.Series:
    """Apply `normalize_currency` to each of the strings `names`."""
    codes = {name: normalize_currency(name) for name in names.unique().drop_nulls()}
    if all(name == code for name, code in codes.items()):
        return names
    return names.replace_strict(codes, default=None, return_dtype=pl.String)


def split_currencies(values: pl.Series) -> tuple[pl.Series, pl.Series | None]:
    """Return `values` without their currency signs, and the currency of each, or None if no value has a sign.

    A currency is a code, or a key of `DEFAULT_BY_SHARED_SIGN`.
    """
    if isinstance(values.dtype, pl.Categorical | pl.Enum):
        values = values.cast(pl.String)
    if values.dtype != pl.String or values.cast(pl.Float64, strict=False).count() == values.count():
        return values, None
    distinct_values = values.unique().drop_nulls()
    parts = distinct_values.str.normalize("NFKC").str.strip_chars().str.extract_groups(_AMOUNT_PATTERN)
    amounts = parts.struct.unnest().select(
        text=distinct_values,
        number=pl.concat_str("lead", "number", "tail"),
        sign=pl.coalesce("suffix", "prefix").str.strip_chars(" .").str.to_uppercase().replace(_CODE_BY_SIGN),
    )
    amounts = amounts.drop_nulls("sign")
    if amounts.is_empty():
        return values, None
    currencies = values.replace_strict(amounts["text"], amounts["sign"], default=None)
    return values.replace(amounts["text"], amounts["number"]), currencies
