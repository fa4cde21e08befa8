"""Recognize the column names, table names and values with which contact exports record consent.

The terms cover the exports of Klaviyo, Mailchimp, HubSpot, Shopify and Salesforce. A column name is recognized only if
all of its words are, so that an unknown negation such as `no_marketing` cannot reverse its meaning.

>>> [classify_column_name(name) for name in ("Accepts SMS Marketing", "HasOptedOutOfEmail", "no_marketing")]
['consent', 'opt_out', None]
>>> parse_flags(normalize_values(pl.Series(["Yes", "2024-01-03", "1970-01-01 00:00:00", None, "maybe"]))).to_list()
[True, True, False, False, None]
"""

import re
from typing import Literal

import polars as pl

from clickheat.data.ingest.parsing.series import nullify_unless

type Channel = Literal["all", "email", "phone"]
type Polarity = Literal["consent", "opt_out"]  # what a true value in a column means

# Patterns for names. They apply to the result of `split_words`, or to that without its spaces.
CONSENT_TERMS = (
    "consent(?:ed)?|opt(?:ed)? ?in|subscribed?|subscriber|marketing|marketable|newsletter|permission|contactable"
    "|e?mailable|(?:email|sms) ?subscription|(?:ok ?to|can|accepts?|allows?) ?(?:email|sms|text|contact)"
)
OPT_OUT_TERMS = (
    "unsub(?:scribed?|scribes|scription)?|opt(?:ed)? ?outs?|do ?not ?(?:contact|e?mail|call|text|sms|market)|dnc"
    "|suppress(?:ed|ions?)?|bounce[ds]?|quarantined|b(?:lack|lock)list(?:ed)?|withdrawn|revoked"
    "|spam ?(?:report|complaint)"
)
NEUTRAL_TERMS = (
    r"is|has|hs|person|contact|customer|user|buyer|global|portal|hard|all|from|of|to|for|and|status|state|flag|given|c|\d"
    "|accepts?|allows?|can|receive|subscriptions|address|reason|enum|at|on|date|time|timestamp"
    "|emails?|sms|text|messag(?:es?|ing)|phone|mobile"
)
RECOGNIZED_NAME_PATTERN = re.compile(f"(?:{OPT_OUT_TERMS}|{CONSENT_TERMS}|{NEUTRAL_TERMS})+")
MAX_RECOGNIZED_NAME_LENGTH = 64  # bounds the backtracking of that pattern
VENDOR_OPT_OUT_PATTERN = re.compile("optedoutofemail.+|cleantime|invalidemailaddress|hsemailbadaddress")
POSSIBLE_CONSENT_PATTERN = re.compile(
    rf"\b(?:{OPT_OUT_TERMS}|{CONSENT_TERMS})\b|consent|subscri|marketing|newsletter|suppress|gdpr|dsgvo|ccpa|privacy"
    r"|\b(?:do ?not|dont|dnd|no (?:e ?mail|mail|sms|contact)|opt|block|spam|complain|refus|object(?:ed|ion)|promo)"
    "|einwillig|zustimm|werbung|abgemeldet|abmeld|widerspr|abonn|in?scri|suscri|consenso|descadastr|toestemming"
    r"|afgemeld|afmeld|uitgeschreven|nieuwsbrief|samtyc?k|zgod|wypis|\bbaja\b|соглас|рассылк|отпис|同意|配信|退订"
)
# No upload file is for these channels.
UNUSED_CHANNEL_PATTERN = re.compile(r"\btransactional\b|^(?!.*(?:mail|sms)).*\b(?:fax|whats ?app|push)\b")
# The vendors' standard columns that are not about consent, although their values may look like flags or states.
UNRELATED_NAME_PATTERN = re.compile(
    r"\b(?:(?:country|province|region)(?: code)?|locale|language|gender|double opt ?in)$"
    "|^(?:cc|vip|(?:mailing |other |billing |shipping )?state(?: code)?|(?:hs )?(?:lead|clean) status"
    "|tax exempt|verified email|valid email address|can delete|default address default"
    "|(?:is )?(?:converted|unread by owner|person account|priority record|partner|customer portal)"
    "|can allow portal self reg|allow customer portal self registration"
    "|currently ?in ?workflow.*|currently enrolled in .*|now in sequence|contact unworked|is a contact"
    "|has been enriched|marketing contact until next update|email confirmed|member has accessed private content"
    "|hs (?:is contact|is unworked|is enriched|sequences is enrolled|marketable until renewal))$"
)
# In a column with one of these words, 0 and 1 are numbers.
NUMERIC_NAME_PATTERN = re.compile(
    r"\b(?:total|num|number|count|average|orders|spent|value|revenue|clv|score|rating|prediction|likelihood|days|id"
    r"|version|sessions|visits|pageviews|sends|latitude|longitude|gmtoff|dstoff|leid|emails \w+ed|hs email \w+)\b"
)
DELETION_NAME_PATTERN = re.compile("(?:is )?(?:deleted|archived)")
# A column with one of these words describes a consent or a sent message.
DETAIL_NAME_PATTERN = re.compile(
    r"^\$consent|\b(?:method|source|ip|id|level|version|form|details?|updated?|changed|campaign|other|name|url|token"
    r"|double|confirmation|until|open(?:ed)?|click(?:ed)?|reply|replied|send date|sent|delivered|count|codes?)\b"
)
DATE_NAME_PATTERN = re.compile(r"\b(?:at|on|date|time|timestamp)$")
FREE_TEXT_NAME_PATTERN = re.compile("reason|suppressions")
OPT_OUT_TABLE_PATTERN = re.compile(
    rf"(?:(?:e ?mail|sms|all|global|hard) )*(?:{OPT_OUT_TERMS}|(?:non|not|never) ?subscribed"
    r"|(?:cleaned|archived|pending)(?= members| email audience| segment|$))\b"
)

# Values, in the form that `normalize_values` returns.
NULL_VALUES = ("", "none", "n/a", "na", "nan", "nat", "<na>", "[]", "{}")
TRUE_WORDS = (
    *("true", "yes", "y", "checked", "ja", "j", "wahr", "oui", "vrai", "si", "sí", "sì", "verdadero", "vero", "sim"),
    *("verdadeiro", "waar", "tak", "evet", "да", "はい", "是"),
)
FALSE_WORDS = (
    *("false", "no", "n", "unchecked", "nein", "falsch", "non", "faux", "falso", "não", "nao", "nee", "onwaar"),
    *("nej", "nei", "nie", "hayır", "нет", "いいえ", "否"),
)
TRUE_VALUES = (*TRUE_WORDS, "t", "1", "1.0", "on", "x")
FALSE_VALUES = (*FALSE_WORDS, "f", "0", "0.0", "off")
# A state has the same meaning in a column of either polarity.
CONSENT_STATES = ("subscribed", "opted in", "opt in", "optin", "granted", "active", "confirmed", "marketing contact")
EXPLICIT_REFUSAL_STATES = (
    *("unsubscribed", "unsubscribe", "never subscribed", "not subscribed", "non subscribed", "nonsubscribed"),
    *("opted out", "opt out", "optout", "do not contact", "do not email", "suppressed", "bounced", "cleaned"),
    "non marketing contact",
)
REFUSAL_STATES = (
    *EXPLICIT_REFUSAL_STATES,
    *("denied", "declined", "revoked", "withdrawn", "not opted in", "pending", "unconfirmed", "transactional"),
    *("archived", "inactive", "held", "invalid", "redacted", "deleted"),
)
REFUSAL_TEXT_PATTERN = (
    rf"\b(?:{OPT_OUT_TERMS}|(?:non|not|never) ?subscribed|no (?:marketing|consent|newsletter|emails?)|abgemeldet"
    r"|d[ée]s(?:abonn|inscri|uscri|cadastr)\w*|disiscritt[oa]|de baja|afgemeld|uitgeschreven)\b"
)

DATE_PATTERN = r"^(?:\d{1,4}[ ./]\d{1,2}[ ./]\d{1,4}|(?:\d\d? )?[a-z]{3,9}\.? (?:\d\d?,? )?\d{4}\b|\d{8,}(?:\.\d+)?$)"
YEAR_PATTERN = r"^(?:\d\d?[ ./]\d\d?[ ./]|(?:\d\d? )?[a-z]+\.? (?:\d\d?,? )?)?(\d{4})(?:\D|$|\d{4}$|\d{10}$)"
# Systems write a missing date as year 0, 1, 1753, 1899, 1900, 1970 or 9999, among others.
MIN_YEAR = 1990
MAX_YEAR = 2098
SHORT_NULL_DATE_PATTERN = (
    r"^(?:0+$|(?:0?[01].0?[01].(?:00|01|70)|(?:12.3[01]|3[01].12).[69]9|[07]0.0[01].0[01])(?:\D|$))"
)


def split_words(name: str) -> str:
    """Return the words of `name` in lower case, separated by single spaces."""
    spaced_name = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", " ", name)
    return re.sub(r"(?:[^\w$]|_)+", " ", spaced_name).strip().lower()


def classify_column_name(name: str) -> Polarity | None:
    """Return the polarity of the column `name`, or None if it is not a recognized name."""
    compact_name = split_words(name).replace(" ", "")
    if VENDOR_OPT_OUT_PATTERN.fullmatch(compact_name):
        return "opt_out"
    if len(compact_name) > MAX_RECOGNIZED_NAME_LENGTH or not RECOGNIZED_NAME_PATTERN.fullmatch(compact_name):
        return None
    if re.search(OPT_OUT_TERMS, compact_name):
        return "opt_out"
    return "consent" if re.search(CONSENT_TERMS, compact_name) and "reason" not in compact_name else None


def infer_channel(name: str) -> Channel:
    """Return the channel that the column or table `name` mentions, or "all" if it mentions both or neither."""
    words = split_words(name)
    mentions_email = bool(re.search("mail|bounce|newsletter", words))
    mentions_phone = bool(re.search(r"sms|\btext|phone|mobile|(?:\b|not)call", words))
    if mentions_email == mentions_phone:
        return "all"
    return "email" if mentions_email else "phone"


def normalize_values(text: pl.Series) -> pl.Series:
    """Return `text` in lower case, with spaces for underscores and hyphens, and with null for `NULL_VALUES`."""
    normalized_text = text.str.to_lowercase().str.replace_many(["_", "-"], [" ", " "])
    return nullify_unless(normalized_text, ~normalized_text.is_in(NULL_VALUES))


def parse_flags(values: pl.Series) -> pl.Series:
    """Return whether each of the normalized `values` is true or a real date, with null if it is neither type."""
    year = values.str.extract(YEAR_PATTERN).cast(pl.Int32)
    null_date_mask = ~year.is_between(MIN_YEAR, MAX_YEAR).fill_null(True) | values.str.contains(SHORT_NULL_DATE_PATTERN)
    date_mask = values.str.contains(DATE_PATTERN)
    return pl.select(
        pl.when(values.is_null() | values.is_in(FALSE_VALUES))
        .then(False)
        .when(values.is_in(TRUE_VALUES))
        .then(True)
        .when(date_mask)
        .then(~null_date_mask)
    ).to_series()
