"""Build the upload files for ad and mail platforms. The formats follow each platform's documentation."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import polars as pl

from clickheat.applications.campaigns.addresses import canonicalize_gmail
from clickheat.applications.campaigns.audience import Audience
from clickheat.applications.campaigns.contacts import Contacts
from clickheat.applications.campaigns.control_group import is_in_control_group
from clickheat.applications.campaigns.draw_record import CONTROL_GROUP, EARLIER_GROUP, MAILED_GROUP
from clickheat.applications.campaigns.identity import PERSON_ID
from clickheat.core.errors import ClickheatError
from clickheat.core.progress import log
from clickheat.data.ingest.events import Events
from clickheat.data.ingest.parsing.ids import parse_ids
from clickheat.data.shards.shards import Shards

type MatchKeys = dict[str, pl.Expr]  # the header and values of each column by which a platform identifies a person

EMAIL = pl.col("email")
PHONE = pl.col("phone")
GA4_DAY_PROPERTY = "clickheat_day"
GA4_TIER_PROPERTY = "clickheat_tier"


@dataclass(frozen=True, kw_only=True)
class Platform:
    """The format of one platform's upload file."""

    headers: tuple[str, ...]  # all columns that the file can have
    get_match_keys: Callable[[pl.DataFrame], MatchKeys]  # takes the audience's addresses
    is_hashed: bool = False  # whether the match keys are written as SHA-256 digests
    min_person_count: int = 1
    sends_sms: bool = False  # whether the platform sends messages to the phone numbers


def _clear_formulas(values: pl.Expr) -> pl.Expr:
    """Return `values` with null for each that a spreadsheet would run as a formula.

    Other output files escape such a value with an apostrophe, but that would make an address invalid.
    """
    return pl.when(~values.str.contains(r"^[=+@\-\s]")).then(values)


def _get_ga4_match_keys(addresses: pl.DataFrame) -> MatchKeys:
    """Return the user id as `client_id` if `addresses` has stream ids, and otherwise the account id as `user_id`."""
    is_permitted = ~pl.col("refuses_email").fill_null(False)
    if addresses["stream_id"].count():
        has_stream_id = _clear_formulas(pl.col("stream_id")).is_not_null()
        return {"client_id": _clear_formulas(pl.when(has_stream_id & is_permitted).then("user"))}
    is_email = pl.col("account").str.contains("@")  # GA4 prohibits e-mail addresses as ids
    return {"user_id": _clear_formulas(pl.when(~is_email & is_permitted).then("account"))}


PLATFORMS = {
    # support.google.com/google-ads/answer/7659867. The Gmail rule is that of Google's data-manager-python library, and
    # the minimum is the one that Google's partners report.
    "google-ads": Platform(
        headers=("Email", "Phone"),
        get_match_keys=lambda _: {"Email": canonicalize_gmail(EMAIL), "Phone": PHONE},
        is_hashed=True,
        min_person_count=100,
    ),
    # Meta's Business Help on formatting a customer list. The hashing is that of Meta's Python Business SDK.
    "meta": Platform(
        headers=("email", "phone"),
        get_match_keys=lambda _: {"email": EMAIL, "phone": PHONE.str.strip_prefix("+")},
        is_hashed=True,
        min_person_count=100,
    ),
    # help.klaviyo.com/hc/en-us/articles/115005078967 and 115005078807
    "klaviyo": Platform(
        headers=("Email", "Phone Number"),
        get_match_keys=lambda _: {"Email": _clear_formulas(EMAIL), "Phone Number": pl.col("sms_phone")},
        sends_sms=True,
    ),
    # support.google.com/analytics/answer/10071143
    "ga4": Platform(
        headers=("user_id", "client_id", "stream_id", GA4_DAY_PROPERTY, GA4_TIER_PROPERTY),
        get_match_keys=_get_ga4_match_keys,
    ),
}


def parse_platforms(names: Sequence[str] | str) -> list[str]:
    """Return the distinct platforms in `names`, the value of `--for`. A string is split at commas."""
    raw_names = names.split(",") if isinstance(names, str) else names
    platform_names = [raw_name.strip().lower() for raw_name in raw_names]
    for name in platform_names:
        if name not in PLATFORMS:
            raise ClickheatError(f"--for cannot be {name!r}. Choose from {', '.join(PLATFORMS)}.")
    return list(dict.fromkeys(platform_names))


def match_contacts(
    audience: Audience, contacts: Contacts | None, platform_names: Sequence[str], stream_ids: pl.DataFrame
) -> tuple[Audience, dict[str, pl.DataFrame]]:
    """Return `audience` with `contactable` set from `contacts`, and an upload table for each of `platform_names`.

    `contactable` is set in both groups, so that `evaluate` compares equivalent subsets. The upload tables contain only
    the mailed group, without any address that may also reach a member of a control group. `stream_ids` is the result
    of `find_stream_ids`.
    """
    addresses = _find_member_addresses(audience, contacts, stream_ids)
    contacts = contacts or Contacts()
    match_keys = {name: PLATFORMS[name].get_match_keys(addresses) for name in platform_names}
    key_values = [values for platform_keys in match_keys.values() for values in platform_keys.values()]
    usable_addresses = addresses.filter(pl.coalesce(key_values or [EMAIL, PHONE]).is_not_null())
    record = audience.record.with_columns(contactable=PERSON_ID.is_in(usable_addresses["person"].implode()))

    matched_count = usable_addresses.filter(group=MAILED_GROUP)["person"].n_unique()
    mailed_count = len(audience.record.filter(group=MAILED_GROUP))
    log.info(f"{matched_count:,} of the audience's {mailed_count:,} people have a usable address or id.")
    has_unused_phones = addresses["phone"].count() and not contacts.table["grants_sms"].any()
    if has_unused_phones and any(PLATFORMS[name].sends_sms for name in platform_names):
        log.warning(
            "No phone number is written for messaging, because the contacts have no column of SMS consent. "
            "Name one with --sms-consent."
        )

    mailed_addresses = contacts.exclude_addresses(
        addresses.filter(group=MAILED_GROUP), _find_active_control_members(audience), audience.devices
    )
    uploads = {name: _build_upload_table(name, match_keys[name], mailed_addresses) for name in platform_names}
    return replace(audience, record=record), uploads


def find_stream_ids(shards: Shards) -> pl.DataFrame:
    """Return `user` and `event_stream_id`, the GA4 stream of the user's latest event, if the events have stream ids."""
    if "stream_id" not in shards.metadata.table.columns:
        return pl.DataFrame(schema={"user": pl.String, "event_stream_id": pl.String})
    return pl.concat(shards.map_events(_find_latest_streams, "Reading the stream ids"))


def _find_latest_streams(events: Events) -> pl.DataFrame:
    rows = events.table.select("user", "time", "stream_id").drop_nulls()
    streams = rows.group_by("user").agg(pl.col("stream_id").sort_by("time", "stream_id").last())
    return streams.select("user", event_stream_id=parse_ids(streams["stream_id"], "The events"))


def _find_member_addresses(audience: Audience, contacts: Contacts | None, stream_ids: pl.DataFrame) -> pl.DataFrame:
    """Return the members of `audience` in rank order: those in `contacts` with their rows, or all if it is None."""
    members = audience.members.with_row_index("rank").with_columns(PERSON_ID)
    addresses = (contacts or Contacts()).find_addresses(members, audience.devices)
    addresses = addresses.rename({"account": "contact_account"}).drop("user")
    addresses = members.join(addresses, "person", "inner" if contacts else "left").join(stream_ids, "user", "left")
    return addresses.sort("rank", "contact_index").with_columns(
        account=pl.coalesce("account", "contact_account"), stream_id=pl.coalesce("event_stream_id", "stream_id")
    )


def _find_active_control_members(audience: Audience) -> pl.DataFrame:
    """Return the control group of `audience`, and those of earlier draws whose horizon has not ended."""
    record = audience.record
    mailed_ids = record.filter(group=MAILED_GROUP).select(PERSON_ID).to_series()
    previous_control_members = record.filter(
        pl.col("group") == EARLIER_GROUP,
        pl.col("stop").to_physical() > audience.cutoff_time_us,
        is_in_control_group(pl.col("control_share")),
        ~PERSON_ID.is_in(mailed_ids.implode()),
    )
    return pl.concat([record.filter(group=CONTROL_GROUP), previous_control_members])


def _build_upload_table(platform_name: str, match_keys: MatchKeys, addresses: pl.DataFrame) -> pl.DataFrame:
    """Return the upload table for `platform_name`, in which each value of `match_keys` occurs only once."""
    key_headers = list(match_keys)
    distinct_keys = {header: pl.when(values.is_first_distinct()).then(values) for header, values in match_keys.items()}
    rows = addresses.with_columns(**distinct_keys).filter(pl.coalesce(key_headers).is_not_null())
    _warn_if_below_minimum(platform_name, rows["person"].n_unique())

    if platform_name == "ga4":
        id_headers = [*key_headers, "stream_id"] if "client_id" in match_keys else key_headers
        day = pl.col("time").dt.date()
        return rows.select(*id_headers, day.alias(GA4_DAY_PROPERTY), pl.col("tier").alias(GA4_TIER_PROPERTY))
    upload = rows.select(key_headers)
    if PLATFORMS[platform_name].is_hashed:
        return pl.DataFrame([_hash_column(column) for column in upload])
    return upload


def _warn_if_below_minimum(platform_name: str, person_count: int) -> None:
    min_person_count = PLATFORMS[platform_name].min_person_count
    if person_count >= min_person_count:
        return
    if platform_name == "ga4":
        remedy = "It needs account ids, or a stream_id column in the events or the contacts."
    else:
        remedy = "Increase --top, or add contacts."
    log.warning(
        f"The {platform_name} file has {person_count:,} people, which is under its minimum of {min_person_count}. "
        f"{remedy}"
    )


def _hash_column(column: pl.Series) -> pl.Series:
    digests = [text and hashlib.sha256(text.encode()).hexdigest() for text in column]
    return pl.Series(column.name, digests, pl.String)
