"""Remove query strings, e-mail addresses and IP addresses from text that is displayed or stored.

>>> scrub_text("/reset?token=abc"), scrub_text("mail to ada@example.com"), scrub_text("Need help?")
('/reset', 'mail to [e-mail]', 'Need help?')
>>> redact_text("sent by 203.0.113.9 and 2001:db8::1 at 10:00:00")
'sent by [address] and [address] at 10:00:00'
"""

import hashlib
import re

import polars as pl

QUERY_STRING_PATTERN = r"\?[^\s?].*|[#;&][\w.%-]+=.*"
EMAIL_PATTERN = r"[\w.+%-]{1,64}(?:@|%40|%2540)[\w-]{1,63}(?:\.[\w-]{1,63})*\.[A-Za-z]{2,24}"
PHONE_NUMBER_PATTERN = r"^\+[0-9]{8,15}$"
PRIVATE_TEXT_MARKERS = ("?", "=", "@", "%")  # every query string and e-mail address contains one of these

_OCTET = "(?:25[0-5]|2[0-4][0-9]|1?[0-9]?[0-9])"
_HEX = "[0-9a-fA-F]"
_IPV4_PATTERN = rf"\b{_OCTET}(?:\.{_OCTET}){{3}}\b"
_IPV6_PATTERN = rf"\b[23fF]{_HEX}{{3}}(?:(?::{_HEX}{{1,4}}){{7}}|(?::{_HEX}{{1,4}})*::(?:{_HEX}{{1,4}}:?)*)"
_LOG_USER_ID_PATTERN = rf"^[^#\s]*[.:][^#\s]*#{_HEX}{{8}}$"  # a client address or host name, and a user agent hash
IP_ADDRESS_PATTERN = f"{_LOG_USER_ID_PATTERN}|{_IPV4_PATTERN}|{_IPV6_PATTERN}"

MAX_QUOTED_LENGTH = 60
MAX_REDACTED_LENGTH = 400  # longer values are truncated before redaction, to bound the regex time
ID_DIGEST_BYTES = 8


def scrub_text(text: str) -> str:
    """Return `text` without its query string and e-mail addresses."""
    without_query = re.sub(QUERY_STRING_PATTERN, "", text, flags=re.DOTALL)
    return re.sub(EMAIL_PATTERN, "[e-mail]", without_query)


def scrub_id(text: str) -> str:
    """Scrub the id `text`. If that changes it, append a hash so that distinct ids remain distinct."""
    return _append_hash_if_changed(scrub_text(text), text)


def redact_text(text: str) -> str:
    """Scrub `text` and replace its IP addresses, for display in a report or a message."""
    return re.sub(IP_ADDRESS_PATTERN, "[address]", scrub_text(text))


def quote_value(value: object) -> str:
    """Return `value` redacted, truncated and quoted, for use in a message."""
    text = redact_text(str(value)[:MAX_REDACTED_LENGTH])
    if len(text) > MAX_QUOTED_LENGTH:
        text = f"{text[:MAX_QUOTED_LENGTH]}..."
    return repr(text)


def hash_text(text: str, digest_size: int = 4) -> str:
    """Return a stable hexadecimal hash of `text`, of `digest_size` bytes."""
    return hashlib.blake2b(text.encode(), digest_size=digest_size).hexdigest()


def pseudonymize_id(user_id: str) -> str:
    """Return `user_id` with any personal data replaced by a hash, as a run stores it. The function is idempotent.

    >>> pseudonymize_id("203.0.113.9#0a1b2c3d")[:10], pseudonymize_id("u17")
    ('[address]#', 'u17')
    """
    # Version 0.1.0 stored the scrubbed id. Hashing that id gives it the same pseudonym as the original.
    scrubbed_id = scrub_id(user_id)
    redacted_id = re.sub(IP_ADDRESS_PATTERN, "[address]", scrubbed_id)
    redacted_id = re.sub(PHONE_NUMBER_PATTERN, "[phone]", redacted_id)
    return _append_hash_if_changed(redacted_id, scrubbed_id)


def pseudonymize_ids(user_ids: pl.Series) -> pl.Series:
    """Apply `pseudonymize_id` to each of `user_ids`."""
    # The search for marker characters is much faster than the patterns of `find_private_values`.
    candidates = user_ids.filter(user_ids.str.contains_any(list(PRIVATE_TEXT_MARKERS)))
    address_ids = user_ids.filter(user_ids.str.contains(f"{IP_ADDRESS_PATTERN}|{PHONE_NUMBER_PATTERN}")).unique()
    private_ids = list({*find_private_values(candidates), *address_ids})
    if not private_ids:
        return user_ids
    return user_ids.replace(private_ids, [pseudonymize_id(user_id) for user_id in private_ids])


def find_private_values(values: pl.Series) -> list[str]:
    """Return the distinct `values` that `scrub_text` would change."""
    return values.filter(values.str.contains(f"{QUERY_STRING_PATTERN}|{EMAIL_PATTERN}")).unique().to_list()


def _append_hash_if_changed(sanitized_text: str, original_text: str) -> str:
    if sanitized_text == original_text:
        return original_text
    return f"{sanitized_text}#{hash_text(original_text, ID_DIGEST_BYTES)}"
