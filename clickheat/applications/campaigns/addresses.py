"""Normalize e-mail addresses and phone numbers to the form that ad and mail platforms match on.

>>> emails = pl.Series([" Ada.L+shop@GMail.com", "Ada.L+shop@example.com", "none"]).to_frame("email")
>>> emails.select(canonicalize_gmail(normalize_email(pl.col("email")))).to_series().to_list()
['adal@gmail.com', 'ada.l+shop@example.com', None]
>>> to_e164("0176 1234 5678", "de"), to_e164("0044 20 7946 0958", None), to_e164("0176 1234 5678", None)
('+4917612345678', '+442079460958', None)
"""

import re

import phonenumbers
import polars as pl

EMAIL_PATTERN = r"^([^@\s,;]+@[^@\s,;]+\.[^@\s,;]+)$"
ROUNDED_NUMBER_PATTERN = r"\+?\d([.,]\d+)?[eE]\+?\d+"  # scientific notation, as in 1.76123E+10
MIN_INTERNATIONAL_DIGIT_COUNT = 11  # without a "+", a shorter number cannot be distinguished from a national number


def normalize_email(emails: pl.Expr) -> pl.Expr:
    """Return `emails` trimmed and in lower case, with null for each value that is not an e-mail address.

    A display name and a `mailto:` scheme are removed.
    """
    bare_emails = emails.str.strip_chars().str.to_lowercase().str.replace(r"^[^<>]*<([^<>]*)>$", "$1")
    return bare_emails.str.strip_prefix("mailto:").str.extract(EMAIL_PATTERN)


def canonicalize_gmail(emails: pl.Expr) -> pl.Expr:
    """Remove the dots and the `+suffix`, which Gmail ignores, from the Gmail addresses in the normalized `emails`."""
    local_part = emails.str.extract(r"^([^+@]*)").str.replace_all(".", "", literal=True)
    gmail_domain = emails.str.extract(r"(@(?:gmail|googlemail)\.com)$")
    return pl.coalesce(local_part + gmail_domain, emails)


def normalize_phone_text(phones: pl.Expr) -> pl.Expr:
    """Return `phones` without the `.0` of a number that was stored as a float."""
    return phones.str.replace(r"^(\+?\d+)[.,]0+$", "$1")


def to_e164(text: str, country: str | None) -> str | None:
    """Return the phone number `text` in E.164 format, or None if it is incomplete or its country is unknown.

    `country` is an ISO 3166 code such as "DE". It applies only if `text` has no "+".
    """
    if re.fullmatch(ROUNDED_NUMBER_PATTERN, text):
        return None
    if "+" in text:
        number = _parse_number(text, None)
    elif country and country.upper() in phonenumbers.SUPPORTED_REGIONS:
        number = _parse_number_in_region(text, country.upper())
    elif country and not text.startswith("00"):  # it may be a national number, which would get a wrong country code
        number = None
    else:
        number = _parse_number_without_plus(text)
    if number is None:
        return None
    return phonenumbers.format_number(number, phonenumbers.PhoneNumberFormat.E164)


def _parse_number_in_region(text: str, region: str) -> phonenumbers.PhoneNumber | None:
    """Parse a number of `region` that may be national, or international without its "+".

    If both readings are valid and differ, only an international mobile number is accepted.
    """
    number = _parse_valid_number(text, region)
    digits = phonenumbers.normalize_digits_only(text)
    if not digits.startswith(str(phonenumbers.country_code_for_region(region))):
        return number
    international_number = _parse_valid_number(f"+{digits}", None)
    if international_number is None or international_number == number:
        return number
    is_mobile = phonenumbers.number_type(international_number) == phonenumbers.PhoneNumberType.MOBILE
    return international_number if is_mobile or number is None else None


def _parse_number_without_plus(text: str) -> phonenumbers.PhoneNumber | None:
    """Parse an international number that starts with 00, or whose "+" a spreadsheet removed."""
    digits = phonenumbers.normalize_digits_only(text)
    if len(digits) < MIN_INTERNATIONAL_DIGIT_COUNT:
        return None
    return _parse_valid_number("+" + digits.removeprefix("00"), None)


def _parse_valid_number(text: str, region: str | None) -> phonenumbers.PhoneNumber | None:
    number = _parse_number(text, region)
    return number if number and phonenumbers.is_valid_number(number) else None


def _parse_number(text: str, region: str | None) -> phonenumbers.PhoneNumber | None:
    try:
        number = phonenumbers.parse(text, region)
    except phonenumbers.NumberParseException:
        return None
    is_complete = phonenumbers.is_possible_number_with_reason(number) == phonenumbers.ValidationResult.IS_POSSIBLE
    return number if is_complete else None
