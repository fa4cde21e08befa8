"""Match the shop's contacts, with their addresses and refusals, to the people of an audience."""

from dataclasses import dataclass, field, replace
from typing import Self

import polars as pl

from clickheat.applications.campaigns.addresses import canonicalize_gmail, to_e164
from clickheat.applications.campaigns.consent import ConsentRule, find_consent_rules
from clickheat.applications.campaigns.contact_tables import COLUMN_ALIASES, read_contact_tables
from clickheat.applications.campaigns.identity import PERSON_ID
from clickheat.core.configuration import ConsentConfig
from clickheat.core.errors import ClickheatError
from clickheat.core.progress import log
from clickheat.data.ingest.events import Source
from clickheat.data.ingest.parsing.fields import find_name

CONTACT_SCHEMA = pl.Schema(
    {"contact_index": pl.UInt32(), **dict.fromkeys(COLUMN_ALIASES, pl.String()), "grants_sms": pl.Boolean()}
)
REFUSAL_SCHEMA = pl.Schema({"contact_index": pl.UInt32(), "rule": pl.String(), "channel": pl.String()})

PHONE_SUFFIX = pl.col("phone").str.replace_all(r"\D", "").str.tail(7)  # equal in every notation of one number
MAILBOX = canonicalize_gmail(pl.col("email")).str.replace("@googlemail.com", "@gmail.com", literal=True)


@dataclass(frozen=True, kw_only=True)
class Contacts:
    """The rows of all contact tables, and the refusals that they record.

    In the methods, `people` has the columns `user` and `account`, and `devices` has each such pair in the events.
    """

    table: pl.DataFrame = field(default_factory=CONTACT_SCHEMA.to_frame)
    refusals: pl.DataFrame = field(default_factory=REFUSAL_SCHEMA.to_frame)  # a row per contact row and refusing rule
    rule_descriptions: tuple[str, ...] = ()
    allows_sms_only: bool = False  # whether a person who refused e-mail stays eligible if they consent to SMS

    @classmethod
    def from_source(cls, source: Source, config: ConsentConfig, allows_sms_only: bool = False) -> Self:
        """Read the contacts in `source`, which is the value of `--contacts`."""
        tables = read_contact_tables(source)
        rules_by_table = find_consent_rules(tables, config)
        contact_rows = []
        refusals = [REFUSAL_SCHEMA.to_frame()]
        row_offset = 0
        for table, rules in zip(tables, rules_by_table, strict=True):
            grants_sms = any(rule.grants_sms for rule in rules)  # a refusal in the same row overrides this
            rows = table.keys.with_row_index("contact_index", row_offset).with_columns(grants_sms=grants_sms)
            contact_rows.append(rows)
            refusals += [_list_refusals(rows, rule) for rule in rules]
            row_offset += len(rows)
        all_rows = pl.concat(contact_rows)
        return cls(
            table=all_rows,
            refusals=_extend_to_same_mailbox(pl.concat(refusals), all_rows),
            rule_descriptions=tuple(dict.fromkeys(rule.description for rules in rules_by_table for rule in rules)),
            allows_sms_only=allows_sms_only,
        )

    def adapt_to_user_column(self, user_column: str) -> Self:
        """Return contacts whose account ids also match users, if the events' `user_column` holds account ids."""
        if not find_name([user_column], *COLUMN_ALIASES["account"]):
            return self
        return replace(self, table=self.table.with_columns(user=pl.coalesce("account", "user")))

    def drop_opted_out_people(self, people: pl.DataFrame, devices: pl.DataFrame) -> pl.DataFrame:
        """Return `people` without those who refused in any of their contact rows, and log the count of each rule."""
        self._check_account_refusals(people, devices)
        contact_rows = self._match_people(people, devices)
        refusals = contact_rows.join(self.refusals, "contact_index")
        is_removed = pl.col("channel") != "phone"
        if self.allows_sms_only:
            sms_rows = self._apply_consent(contact_rows.filter(_has_refusal(refusals, "email", "all")), refusals)
            sms_person_ids = sms_rows.drop_nulls("sms_phone")["person"]
            is_removed &= ~pl.col("person").is_in(sms_person_ids.implode())
        refusals = refusals.with_columns(is_removed=is_removed)
        self._log_refusals(refusals, len(people))
        return people.filter(~PERSON_ID.is_in(refusals.filter("is_removed")["person"].implode()))

    def find_addresses(self, people: pl.DataFrame, devices: pl.DataFrame) -> pl.DataFrame:
        """Return the contact rows of `people`, with `person`, `sms_phone` and `refuses_email` added.

        Phone numbers are in E.164 format. An address is null if its person, or another row that has it, refuses it.
        """
        contact_rows = self._match_people(people, devices)
        return self._apply_consent(contact_rows, contact_rows.join(self.refusals, "contact_index"), warn=True)

    def _check_account_refusals(self, people: pl.DataFrame, devices: pl.DataFrame) -> None:
        """Raise ClickheatError if a refusal has only an account id, and nothing links account ids to users."""
        linked_rows = self.table.drop_nulls(["user", "account"])
        if people["account"].count() or devices["account"].count() or len(linked_rows):
            return
        account_only_rows = self.table.drop_nulls("account").filter(
            pl.all_horizontal(pl.col("email", "phone").is_null())
        )
        unmatched_refusals = self.refusals.join(account_only_rows, "contact_index", "semi")
        if len(unmatched_refusals):
            raise ClickheatError(
                f"Refusals in {unmatched_refusals['rule'].min()!s} have only an account id, but neither the events "
                "nor the other contacts link account ids to users. Add a column user or email to these rows."
            )

    def _apply_consent(self, contact_rows: pl.DataFrame, refusals: pl.DataFrame, warn: bool = False) -> pl.DataFrame:
        """Return the addresses in `contact_rows` that `refusals`, which has a column `person`, permits."""
        addresses = _normalize_phones(contact_rows)
        invalid_phone_count = contact_rows["phone"].count() - addresses["phone"].count()
        if warn and invalid_phone_count:
            log.warning(
                f"{invalid_phone_count:,} phone numbers are ignored, because they are invalid, rounded or of an "
                "unknown country. Write them as text with + and the country code, or add a country column with codes "
                "such as DE."
            )
        phone_refusals = self.refusals.filter(pl.col("channel") != "email")
        refused_phones = self.table.join(phone_refusals, "contact_index", "semi")
        addresses = _clear_matching_phones(addresses, refused_phones)
        refuses_email = _has_refusal(refusals, "email", "all")
        phone = pl.when(~_has_refusal(refusals, "phone", "all")).then("phone")
        return addresses.with_columns(
            email=pl.when(~refuses_email).then("email"),
            phone=pl.when(~refuses_email).then(phone),
            sms_phone=pl.when("grants_sms").then(phone),
            refuses_email=refuses_email,
        )

    def _log_refusals(self, refusals: pl.DataFrame, person_count: int) -> None:
        if not self.rule_descriptions:
            log.warning("The contacts have no consent column, so nobody was removed. Name one with --consent.")
            return
        removals = refusals.filter("is_removed")
        lines = [f"Consent removed {removals['person'].n_unique():,} of {person_count:,} eligible people."]
        for description in self.rule_descriptions:
            rule_refusals = refusals.filter(rule=description)
            line = f"  By {description}: {rule_refusals.filter('is_removed')['person'].n_unique():,} people removed"
            for channel, address_name in (("email", "e-mail address"), ("phone", "phone number")):
                withheld_count = rule_refusals.filter(is_removed=False, channel=channel)["person"].n_unique()
                if withheld_count:
                    line += f", and the {address_name} of {withheld_count:,} withheld"
            lines.append(f"{line}.")
        log_report = log.warning if len(refusals) else log.info  # the Python API displays only warnings
        log_report("\n".join(lines))

    def exclude_addresses(
        self, addresses: pl.DataFrame, excluded_people: pl.DataFrame, devices: pl.DataFrame
    ) -> pl.DataFrame:
        """Return `addresses` without any e-mail address or phone number that may reach one of `excluded_people`."""
        excluded_rows = self._match_people(excluded_people, devices, include_shared_devices=True)
        remaining_addresses = addresses.join(excluded_rows, "contact_index", "anti", maintain_order="left")
        is_excluded_mailbox = MAILBOX.is_in(excluded_rows.select(MAILBOX).to_series().implode())
        remaining_addresses = remaining_addresses.with_columns(email=pl.when(~is_excluded_mailbox).then("email"))
        for column in ("phone", "sms_phone"):
            remaining_addresses = _clear_matching_phones(remaining_addresses, excluded_rows, column)
        return remaining_addresses

    def _match_people(
        self, people: pl.DataFrame, devices: pl.DataFrame, include_shared_devices: bool = False
    ) -> pl.DataFrame:
        """Return the contact rows that match an account or a device of `people`, once for each matching `person`.

        A contact row that assigns such a device to another account in `devices` matches only with
        `include_shared_devices`.
        """
        people = people.select(PERSON_ID, "user", "account")
        contact_ids = self.table.select("contact_index", "user", contact_account="account")

        account_devices = people.drop("user").join(devices, "account")
        device_matches = pl.concat([people, account_devices], how="diagonal").join(contact_ids, "user")
        if not include_shared_devices:
            contact_account = pl.col("contact_account")
            is_in_events = contact_account.is_in(devices["account"].implode())
            is_other_account = (contact_account != pl.col("account")) & is_in_events
            device_matches = device_matches.filter(~is_other_account.fill_null(False))

        # A person's accounts are the one in the events, and those that the contact rows of their devices name.
        event_accounts = people.select("person", contact_account="account")
        accounts = pl.concat([event_accounts, device_matches.select("person", "contact_account")]).unique()
        account_matches = accounts.join(contact_ids, "contact_account")

        key_columns = ["person", "contact_index"]
        matches = pl.concat([device_matches.select(key_columns), account_matches.select(key_columns)]).unique()
        return matches.join(self.table, "contact_index").sort("contact_index", "person")


def _normalize_phones(contact_rows: pl.DataFrame) -> pl.DataFrame:
    raw_phones = contact_rows.select("phone", "country").iter_rows()
    phones = [phone and to_e164(phone, country) for phone, country in raw_phones]
    return contact_rows.with_columns(phone=pl.Series(phones, dtype=pl.String))


def _clear_matching_phones(addresses: pl.DataFrame, excluded_rows: pl.DataFrame, column: str = "phone") -> pl.DataFrame:
    """Return `addresses` with null for each number in `column` that `excluded_rows` has in any notation."""
    # Parsing is slow, so parse only the excluded numbers whose last digits occur in `addresses`.
    phone_suffixes = addresses.select(phone=column).select(PHONE_SUFFIX).to_series()
    candidate_rows = excluded_rows.filter(PHONE_SUFFIX.is_in(phone_suffixes.implode()))
    excluded_phones = _normalize_phones(candidate_rows)["phone"]
    # A number that cannot be parsed excludes every number with the same last digits.
    unparsed_suffixes = candidate_rows.filter(excluded_phones.is_null()).select(PHONE_SUFFIX).to_series()
    excluded_mask = addresses[column].is_in(excluded_phones.implode()) | phone_suffixes.is_in(
        unparsed_suffixes.implode()
    )
    return addresses.with_columns(pl.when(~excluded_mask).then(column).alias(column))


def _list_refusals(contact_rows: pl.DataFrame, rule: ConsentRule) -> pl.DataFrame:
    refusing_rows = contact_rows.filter(rule.refusal_mask).select("contact_index")
    return refusing_rows.with_columns(rule=pl.lit(rule.description), channel=pl.lit(rule.channel))


def _extend_to_same_mailbox(refusals: pl.DataFrame, contact_rows: pl.DataFrame) -> pl.DataFrame:
    """Return `refusals`, repeated for each of `contact_rows` that has the mailbox of a refusing row."""
    mailboxes = contact_rows.select("contact_index", mailbox=MAILBOX)
    refused_mailboxes = refusals.join(mailboxes, "contact_index").drop("contact_index").unique()
    return pl.concat([refusals, mailboxes.join(refused_mailboxes, "mailbox").drop("mailbox")]).unique()


def _has_refusal(refusals: pl.DataFrame, *channels: str) -> pl.Expr:
    """Return whether a row's `person` refuses one of `channels` in `refusals`."""
    return pl.col("person").is_in(refusals.filter(pl.col("channel").is_in(channels))["person"].implode())
