"""Decide which contact rows refuse which channel. Input that may record a refusal is never ignored by default."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import polars as pl

from clickheat.applications.campaigns import consent_terms as terms
from clickheat.applications.campaigns.addresses import normalize_email
from clickheat.applications.campaigns.consent_terms import Channel, Polarity
from clickheat.applications.campaigns.contact_tables import ContactTable
from clickheat.core.configuration import ConsentConfig
from clickheat.core.errors import ClickheatError
from clickheat.core.progress import log
from clickheat.data.ingest import privacy
from clickheat.data.ingest.columns import format_names
from clickheat.data.ingest.parsing.fields import find_name

MAX_LISTED_INPUT_COUNT = 10
NO_CONSENT_COLUMN = "none"  # the value of --consent that states that no other input records a refusal


@dataclass(frozen=True)
class ConsentRule:
    """The refusals that one column of a contact table records, or that the table's name implies."""

    description: str  # names the column or the table in messages
    channel: Channel
    refusal_mask: pl.Series
    grants_sms: bool = False  # whether the rows outside `refusal_mask` consent to SMS


def find_consent_rules(tables: Sequence[ContactTable], config: ConsentConfig) -> list[list[ConsentRule]]:
    """Return the rules of each of `tables`.

    Raise ClickheatError if another column or table may record a refusal, unless `config.consent` is set.
    """
    _check_named_columns(tables, config)
    rules_by_table = []
    ambiguous_inputs = []
    # Tables whose names differ only in digits are parts of one table.
    table_kinds = {
        (re.sub(r"\d", "", table.name), *table.other_columns.columns) for table in tables if not _is_opt_out_list(table)
    }
    for table in tables:
        rules, ambiguous_columns = _read_rules(table, config)
        rules_by_table.append(rules)
        ambiguous_inputs += [f"column {privacy.quote_value(name)} of {table.origin}" for name in ambiguous_columns]
        has_refusal_term = re.search(terms.REFUSAL_TEXT_PATTERN, terms.split_words(table.name))
        lacks_status = len(table_kinds) > 1 and not (rules and table.has_keys)
        if lacks_status or (has_refusal_term and not _is_opt_out_list(table)):
            ambiguous_inputs.append(f"the table {table.origin}")

    description = "; ".join(ambiguous_inputs[:MAX_LISTED_INPUT_COUNT])
    if ambiguous_inputs and not config.consent:
        raise ClickheatError(
            f"The contacts may record a refusal that clickheat cannot interpret, in {description}. "
            "Pass --consent COLUMN if yes in that column means consent, or --opt-out COLUMN if it means a refusal. "
            "Start the name of a file or worksheet of refusals with 'unsubscribed'. "
            f"Pass --consent {NO_CONSENT_COLUMN} if the rest records no refusal."
        )
    if ambiguous_inputs:
        log.warning(f"Not interpreted as consent, because --consent is set: {description}.")
    return rules_by_table


def _check_named_columns(tables: Sequence[ContactTable], config: ConsentConfig) -> None:
    column_names = list(dict.fromkeys(name for table in tables for name in table.other_columns.columns))
    for option, name in _list_named_columns(config):
        if not find_name(column_names, name):
            raise ClickheatError(
                f"{option} names {name!r}, but the contacts have no such column. "
                f"Besides ids and addresses, they have {format_names(column_names) or 'no columns'}."
            )


def _list_named_columns(config: ConsentConfig) -> list[tuple[str, str]]:
    """Return the option and the name of each column that `config` names."""
    values = {"--consent": config.consent, "--sms-consent": config.sms_consent, "--opt-out": config.opt_out}
    named_columns = []
    for option, value in values.items():
        names = [value] if isinstance(value, str) else value or []
        named_columns += [
            (option, name) for name in names if (option, name.lower()) != ("--consent", NO_CONSENT_COLUMN)
        ]
    return named_columns


def _is_opt_out_list(table: ContactTable) -> bool:
    return any(terms.OPT_OUT_TABLE_PATTERN.match(terms.split_words(part)) for part in table.name_parts)


def _check_opt_out_keys(table: ContactTable) -> None:
    """Raise ClickheatError unless the rows of the opt-out list `table` can be matched to people."""
    if not table.has_keys:
        raise ClickheatError(
            f"{table.origin} lists refusals, but has no column user, account, email or phone. Add a header row."
        )
    if len(table.keys) and not any(table.keys[name].count() for name in ("user", "account", "email", "phone")):
        raise ClickheatError(
            f"{table.origin} lists refusals, but no row has a valid id or address. Export the addresses unhashed."
        )
    if "email" in table.key_names:
        return
    for column in table.other_columns.select(normalize_email(pl.all())):
        if column.count() > column.null_count():
            raise ClickheatError(
                f"{table.origin} lists refusals, and {_describe_column(column)} holds e-mail addresses. "
                "Rename it to email, or remove it if they are not the addresses that refuse."
            )


def _read_rules(table: ContactTable, config: ConsentConfig) -> tuple[list[ConsentRule], list[str]]:
    """Return the rules of `table`, and the names of its other columns that may record a refusal."""
    all_rows_mask = pl.repeat(True, len(table.keys), eager=True)
    table_description = f"the table {table.name!r}"
    if _is_opt_out_list(table):
        _check_opt_out_keys(table)
        return [ConsentRule(table_description, terms.infer_channel(table.name), all_rows_mask)], []

    rules = []
    if terms.split_words(table.name_parts[-1]).startswith("subscribed"):
        rules.append(ConsentRule(table_description, "email", ~all_rows_mask))
    unread_columns = table.other_columns.to_dict()
    for option, name in _list_named_columns(config):
        if raw_name := find_name(table.other_columns.columns, name):
            rules.append(_read_named_column(table.other_columns[raw_name], option, table.origin))
            unread_columns.pop(raw_name, None)

    has_status = any(rule.channel != "phone" for rule in rules)
    rules += _read_recognized_columns(list(unread_columns.values()), table.origin, has_status)
    unrecognized_columns = [
        terms.normalize_values(column)
        for name, column in unread_columns.items()
        if not terms.classify_column_name(name) and not terms.UNUSED_CHANNEL_PATTERN.search(terms.split_words(name))
    ]
    rules += filter(None, map(_read_status_column, unrecognized_columns))
    if not rules and any(option == "--consent" for option, _ in _list_named_columns(config)):
        rules.append(ConsentRule(f"{table_description}, which has no consent column", "all", all_rows_mask))
    has_consent_column = any(rule.channel != "phone" and "bounce" not in rule.description.lower() for rule in rules)
    return rules, [column.name for column in unrecognized_columns if _may_record_refusal(column, has_consent_column)]


def _read_named_column(column: pl.Series, option: str, origin: str) -> ConsentRule:
    """Return the rule of a `column` that `option` names. A recognized opt-out column keeps its polarity."""
    polarity = "opt_out" if option == "--opt-out" else terms.classify_column_name(column.name) or "consent"
    if option == "--sms-consent":
        return ConsentRule(
            _describe_column(column), "phone", _parse_refusals(column, polarity, origin), grants_sms=True
        )
    rule = _read_column(column, polarity, origin)
    if option == "--consent" and rule.channel == "phone":  # otherwise no row would need consent for its e-mail address
        return replace(rule, channel="all")
    return rule


def _read_recognized_columns(columns: list[pl.Series], origin: str, has_status: bool) -> Iterator[ConsentRule]:
    """Yield a rule for each of `columns` with a recognized name.

    The date of a consent is often missing for imported subscribers, so it is read only if no status supersedes it.
    `has_status` is true if the table's name or an option already gives the status for e-mail.
    """
    consent_names = [column.name for column in columns if terms.classify_column_name(column.name) == "consent"]
    date_names = {name for name in consent_names if terms.DATE_NAME_PATTERN.search(terms.split_words(name))}
    status_channels = {terms.infer_channel(name) for name in consent_names if name not in date_names}
    if has_status or status_channels - {"phone"}:
        status_channels.update(("all", "email"))
    for column in columns:
        is_superseded = column.name in date_names and terms.infer_channel(column.name) in status_channels
        if not is_superseded and (polarity := terms.classify_column_name(column.name)):
            yield _read_column(column, polarity, origin)


def _read_column(column: pl.Series, polarity: Polarity, origin: str) -> ConsentRule:
    refusal_mask = _parse_refusals(column, polarity, origin)
    grants_sms = polarity == "consent" and _mentions_sms(column.name)
    return ConsentRule(_describe_column(column), terms.infer_channel(column.name), refusal_mask, grants_sms)


def _parse_refusals(column: pl.Series, polarity: Polarity, origin: str) -> pl.Series:
    """Return whether each row of `column` refuses. Null is false in `polarity`, and an unknown value is an error."""
    values = terms.normalize_values(column)
    flags = terms.parse_flags(values)
    if polarity == "consent":
        flags = ~flags
    elif terms.FREE_TEXT_NAME_PATTERN.search(column.name.lower()):
        flags = flags.fill_null(True)
    else:  # a count, such as that of bounces
        flags = flags.fill_null(values.cast(pl.Float64, strict=False) != 0)
    refusal_mask = pl.select(
        pl.when(values.is_in(terms.REFUSAL_STATES))
        .then(True)
        .when(values.is_in(terms.CONSENT_STATES) & (polarity == "consent" or values != "active"))
        .then(False)
        .otherwise(flags)
    ).to_series()
    invalid_values = column.filter(refusal_mask.is_null())
    if len(invalid_values):
        raise ClickheatError(
            f"{origin}: column {column.name!r} holds {privacy.quote_value(invalid_values[0])}, which is neither "
            f"yes nor no ({len(invalid_values):,} rows affected). Write true or false, or remove the column if it "
            "does not record consent."
        )
    return refusal_mask


def _holds_only_states(values: pl.Series) -> bool:
    """Return whether all normalized `values` are states, and one of them is unambiguously about a subscription."""
    has_explicit_state = values.is_in(["subscribed", *terms.EXPLICIT_REFUSAL_STATES]).any()
    return has_explicit_state and values.is_in([*terms.CONSENT_STATES, *terms.REFUSAL_STATES]).all()


def _read_status_column(values: pl.Series) -> ConsentRule | None:
    """Return the rule of an unrecognized column, or None if its normalized `values` have no explicit state."""
    channel = terms.infer_channel(values.name)
    if _holds_only_states(values):
        consent_mask = values.is_in(terms.CONSENT_STATES).fill_null(False)
        if consent_mask.any():
            return ConsentRule(_describe_column(values), channel, ~consent_mask, _mentions_sms(values.name))
        return ConsentRule(_describe_column(values), channel, values.is_not_null())
    refusal_mask = values.is_in(terms.EXPLICIT_REFUSAL_STATES).fill_null(False)
    return ConsentRule(_describe_column(values), channel, refusal_mask) if refusal_mask.any() else None


def _may_record_refusal(values: pl.Series, has_consent_column: bool) -> bool:
    """Return whether the column name or the normalized `values` mention consent, or the values are flags or states.

    If `has_consent_column`, the vendors' standard columns and the details of a consent record no refusal.
    """
    words = terms.split_words(values.name)
    if not values.count() or _holds_only_states(values):
        return False
    if values.str.contains(terms.REFUSAL_TEXT_PATTERN).any():
        return True
    mentions_consent = bool(terms.POSSIBLE_CONSENT_PATTERN.search(words))
    has_flags_or_states = _holds_flags(values) or values.is_in(terms.REFUSAL_STATES).any()
    if not has_consent_column:
        return mentions_consent or has_flags_or_states or "status" in words
    is_channel_status = "status" in words and terms.infer_channel(values.name) != "all"
    if (mentions_consent or is_channel_status) and not terms.DETAIL_NAME_PATTERN.search(words):
        return True
    return has_flags_or_states and not _is_unrelated_to_consent(values)


def _holds_flags(values: pl.Series) -> bool:
    """Return whether the normalized `values` are all flags, or are yes, no and one other value such as `unknown`."""
    distinct_values = set(values.drop_nulls().unique())
    other_values = distinct_values.difference(terms.TRUE_VALUES, terms.FALSE_VALUES)
    has_yes_and_no = all(distinct_values.intersection(words) for words in (terms.TRUE_WORDS, terms.FALSE_WORDS))
    return len(other_values) <= (1 if has_yes_and_no else 0)


def _is_unrelated_to_consent(values: pl.Series) -> bool:
    """Return whether the normalized `values` are a vendor's standard column, a quantity, or an unset deletion flag."""
    words = terms.split_words(values.name)
    if terms.DELETION_NAME_PATTERN.fullmatch(words):
        return values.is_in(terms.FALSE_VALUES).all()
    if terms.UNRELATED_NAME_PATTERN.search(words):
        return True
    is_numeric = values.cast(pl.Float64, strict=False).count() == values.count()
    return is_numeric and bool(terms.NUMERIC_NAME_PATTERN.search(words))


def _mentions_sms(name: str) -> bool:
    return bool(re.search(r"sms|\btext", terms.split_words(name)))


def _describe_column(column: pl.Series) -> str:
    return f"column {privacy.quote_value(column.name)}"
