"""Assign each row to the user who caused it, including the rows that the shop's server sent.

The user id is the id from before login, so a login never splits a user. A server knows the account id but rarely the
user id, so it sends either no user id or a synthetic one. Such rows are matched to a user by their *alias*: the
account id, or else the vendor's fallback id. Only earlier rows determine the match, so a live event is assigned to the
same user as in an export.

>>> is_order_event("Order Completed"), is_order_event("order_shipped"), is_order_event("Order History Viewed")
(True, True, False)
>>> senders = pl.Series(["analytics-python", "srv", "python-requests/2.32", "analytics.js", "okhttp/4.12"])
>>> is_server_sender(senders).to_list()
[True, True, True, False, False]
"""

import re
from typing import NamedTuple

import numpy as np
import polars as pl

from clickheat.data.ingest.batches import RowBatch
from clickheat.data.ingest.cleaning import get_ignored_event_reasons
from clickheat.data.ingest.export import Export
from clickheat.data.ingest.formats.vendors import GENERIC_TABLE
from clickheat.data.ingest.parsing.series import coalesce_series, find_matching_indices, indices_to_mask
from clickheat.data.ingest.plan import has_current_rules, has_latest_rules
from clickheat.data.ingest.raw_event_names import sanitize_event_name
from clickheat.data.ingest.roles import infer_role, normalize_event_name

ALIAS_COLUMNS = ("account", "stand_in")  # in order of precedence
SYNTHETIC_ID_COLUMN = "made_up"  # an internal column: whether the user id of the row is synthetic

# Internal columns of alias calls.
ALIAS_GROUP_COLUMN = "alias_group"  # a constant, which puts all alias calls in one batch
LINK_TIME_COLUMN = "alias_link_time"  # the time of the row that provided the call's user id, if any

# Keys of `changed_row_counts`.
SYNTHETIC_ID_REPLACED_REASON = "made-up visitor id: given to the visitor seen earlier with that account"
MISSING_ID_FILLED_REASON = "no visitor id: given to the visitor seen earlier with that account"
FALLBACK_ID_REASON = "no visitor id: kept under another id"
SHARED_SERVER_ID_REASON = "visitor id that a server gives to many buyers left empty"
SHARED_ACCOUNT_REASON = "account id that many visitors share left empty"

# Matches the normalized names of the events, other than purchases, that back-office systems send.
BACK_OFFICE_PATTERN = re.compile(
    r"(^|_)(refund(ed)?|cancell?ed|shipped|delivered|fulfilled|returned|renewed|paid|charged|succeeded|bounced"
    r"|order_(created|confirmed|updated)|ordered_product|(e?mail|sms)_(sent|opened)|sign(ed)?_?up|account_created)(_|$)"
)
# Matches the platforms, tracking libraries and user agents of servers, but not those of mobile apps.
SERVER_SENDER_PATTERN = (
    r"(?i)^(srv$|server|back-?end|http/|batch/|import|aiohttp|axios|curl|guzzle|faraday|undici)"
    r"|^(@segment/)?(analytics-|posthog-|amplitude-)?(python|node|ruby|php|go|java|csharp|dotnet|\.net)\b"
)
# Matches the user agents of browsers, and the platforms and tracking libraries of browsers and mobile apps.
CLIENT_SENDER_PATTERN = (
    r"(?i)^(mozilla/|(web|mob|ios|android|iphone)$|analytics\.js)"
    r"|^(@segment/)?(analytics|posthog|amplitude)-(js|ts|ios|android|swift|kotlin|flutter|react-native)\b"
)

# An account that exceeds both limits is a placeholder for guests.
MAX_USERS_PER_ACCOUNT = 5
MAX_ACCOUNT_ROW_FRACTION = 0.1
ACCOUNT_SAMPLE_SIZE = 2000


class EventNameClasses(NamedTuple):
    """Raw event names, classified by what they imply about the sender."""

    orders: list[str]
    views: list[str]
    ignored_names: list[str]


def is_order_event(name: str) -> bool:
    """Return whether the event `name` is a purchase or a back-office event. Neither implies that the user browsed."""
    if role := infer_role(name):
        return role == "purchase"
    return bool(BACK_OFFICE_PATTERN.search(normalize_event_name(name)))


def is_server_sender(senders: pl.Series) -> pl.Series:
    """Return whether each platform, tracking library or user agent in `senders` identifies a server."""
    return _match_senders(senders, SERVER_SENDER_PATTERN)


def is_client_sender(senders: pl.Series) -> pl.Series:
    """Return whether each of `senders` identifies a browser or a mobile app."""
    return _match_senders(senders, CLIENT_SENDER_PATTERN)


def mark_server_rows(batch: RowBatch, export: Export) -> None:
    """Add the columns `from_server` and `from_client`, according to `sender` and `agent`, and drop `sender`.

    A server may forward the user agent of a browser, so `from_server` takes precedence.
    """
    table = batch.table
    sender_columns = [name for name in ("sender", "agent") if name in table]
    if sender_columns and _build_alias_expression(table) is not None:
        server_masks = [is_server_sender(table[name]) for name in sender_columns]
        table = table.with_columns(from_server=pl.any_horizontal(server_masks))
        if has_latest_rules(export.plan):
            client_masks = [is_client_sender(table[name]) for name in sender_columns]
            table = table.with_columns(from_client=pl.any_horizontal(client_masks) & ~pl.col("from_server"))
        batch.table = table.drop("sender", strict=False)


def mark_synthetic_ids(batch: RowBatch, export: Export) -> None:
    """Add `SYNTHETIC_ID_COLUMN`, which is true where a server sent a row with a user id that had not browsed yet.

    A synthetic id that has already ordered for a different alias identifies the server itself, and is set to null.
    """
    table = batch.table
    alias = _build_alias_expression(table)
    if alias is None:
        return
    event_names = classify_event_names(table["event"], export)
    synthetic_rows = _find_synthetic_id_rows(table, alias, event_names)
    if synthetic_rows.is_empty():
        return

    orders = synthetic_rows.filter(pl.col("event").is_in(event_names.orders)).sort("time", "alias", nulls_last=True)
    shared_id_orders = orders.filter(pl.col("alias").ne_missing(pl.col("alias").first().over("user")))
    batch.changed_row_counts[SHARED_SERVER_ID_REASON] += len(shared_id_orders)
    user_ids = table["user"]
    if not shared_id_orders.is_empty():
        user_ids = user_ids.clone().scatter(shared_id_orders["index"], None)
    synthetic_mask = indices_to_mask(len(table), synthetic_rows["index"])
    batch.table = table.with_columns(user_ids, synthetic_mask.alias(SYNTHETIC_ID_COLUMN))


def assign_alias_calls(batch: RowBatch, export: Export) -> None:
    """Assign each alias call without a user id to the latest user of the account `previous_id`, or else to that id.

    The call then links its `account` to that user, as any other row with both ids does.
    """
    table = batch.table
    if "previous_id" not in table or "account" not in table or not table["previous_id"].count():
        return
    has_previous_id = pl.col("previous_id").is_not_null()
    is_unassigned = has_previous_id | pl.col("user").is_null() | _get_flag_expression(table, SYNTHETIC_ID_COLUMN)
    matches = _match_previous_users(table, pl.coalesce("previous_id", "account"), is_unassigned)
    previous_users = table["previous_id"].clone().scatter(matches["index"], matches["matched_user"])
    match_times = table["time"].clear(len(table)).scatter(matches["index"], matches["matched_time"])
    link_time = pl.when(pl.col("user").is_not_null()).then("time").otherwise(match_times)
    batch.table = table.with_columns(
        pl.coalesce("user", pl.when(has_previous_id).then(previous_users)),
        pl.when(has_previous_id).then(link_time).alias(LINK_TIME_COLUMN),
        pl.when(has_previous_id).then(pl.lit("alias")).alias(ALIAS_GROUP_COLUMN),
    )


def follow_alias_chains(batch: RowBatch, export: Export) -> None:
    """Assign each alias call to the user of an earlier alias call, if that is the latest link of its `previous_id`."""
    table = batch.table
    if LINK_TIME_COLUMN not in table:
        return
    calls = table.select("user", "time", "account", "previous_id", LINK_TIME_COLUMN).with_row_index()
    calls = calls.drop_nulls(["previous_id", "time"]).sort("time", "user", "account").with_row_index("call")
    parents = calls.select("time", previous_id="account", parent="call", parent_time="time").drop_nulls()
    calls = calls.join_asof(parents, on="time", by="previous_id", check_sortedness=False)
    is_latest_link = (pl.col("parent_time") > pl.col(LINK_TIME_COLUMN)).fill_null(True)
    root_indices = calls.select(pl.coalesce(pl.when(is_latest_link).then("parent"), "call")).to_series()
    for _ in range(len(calls).bit_length()):  # pointer jumping, which also terminates on a cycle
        root_indices = root_indices.gather(root_indices)
    calls = calls.with_columns(pl.col("user").gather(root_indices)).sort("index")
    batch.table = table.with_columns(table["user"].clone().scatter(calls["index"], calls["user"]))


def assign_users(batch: RowBatch, export: Export) -> None:
    """Assign each row with a missing or synthetic user id to the user who most recently had the same alias.

    Without such a user, a synthetic id is kept, and a missing id is replaced by `stand_in`, or else by `account`.
    """
    alias = _build_alias_expression(batch.table)
    if alias is None:
        return
    is_unassigned = pl.col("user").is_null() | _get_flag_expression(batch.table, SYNTHETIC_ID_COLUMN)
    if has_current_rules(export.plan):
        _nullify_shared_accounts(batch, is_unassigned)
    table = batch.table
    if SYNTHETIC_ID_COLUMN not in table and not table["user"].has_nulls():
        return

    matches = _match_previous_users(table, alias, is_unassigned)
    user_ids = table["user"].clone().scatter(matches["index"], matches["matched_user"])
    batch.table = table.with_columns(user=pl.coalesce(user_ids, *_list_fallback_ids(table, export)))
    batch.changed_row_counts[SYNTHETIC_ID_REPLACED_REASON] += int((matches["user"] != matches["matched_user"]).sum())
    batch.changed_row_counts[MISSING_ID_FILLED_REASON] += matches["user"].null_count()
    batch.changed_row_counts[FALLBACK_ID_REASON] += batch.table["user"].count() - user_ids.count()


def _match_senders(senders: pl.Series, pattern: str) -> pl.Series:
    distinct_senders = senders.unique().drop_nulls()
    matching_senders = distinct_senders.filter(distinct_senders.str.contains(pattern))
    return senders.is_in(matching_senders.implode()).fill_null(False)


def _build_alias_expression(table: pl.DataFrame) -> pl.Expr | None:
    """Return an expression for the alias of each row, or None if `table` has none of `ALIAS_COLUMNS`."""
    alias_columns = [name for name in ALIAS_COLUMNS if name in table]
    return pl.coalesce(alias_columns) if alias_columns else None


def _get_flag_expression(table: pl.DataFrame, column: str) -> pl.Expr:
    """Return the Boolean `column`, which is false where it is null or absent from `table`."""
    return pl.col(column).fill_null(False) if column in table else pl.lit(False)


def classify_event_names(events: pl.Series, export: Export) -> EventNameClasses:
    """Classify the distinct raw names in `events`."""
    conversion_name = normalize_event_name(export.plan.get("conversion") or "")
    ignored_names = get_ignored_event_reasons(export.vendor)
    classes = EventNameClasses(orders=[], views=[], ignored_names=[])
    for raw_name in events.unique().drop_nulls():
        name = sanitize_event_name(raw_name, export.vendor)
        normalized_name = normalize_event_name(name)
        role = infer_role(name)
        if is_order_event(name) or (normalized_name == conversion_name and not role):
            classes.orders.append(raw_name)
        if role == "view":
            classes.views.append(raw_name)
        if normalized_name in ignored_names:
            classes.ignored_names.append(raw_name)
    return classes


def _find_synthetic_id_rows(table: pl.DataFrame, alias: pl.Expr, event_names: EventNameClasses) -> pl.DataFrame:
    """Return the server-side rows that precede the first browsing of their user id, with their `index` in `table`."""
    event = pl.col("event")
    has_server_sender = _get_flag_expression(table, "from_server") & alias.is_not_null()
    is_server_order = event.is_in(event_names.orders) & ~_get_flag_expression(table, "from_client")
    is_server_side = is_server_order | (has_server_sender & ~event.is_in(event_names.views))

    candidate_ids = table.select(pl.col("user").filter(is_server_side & alias.is_not_null()).drop_nulls()).to_series()
    row_indices = find_matching_indices(table["user"], candidate_ids)
    rows = table.select("user", "time", "event", alias=alias, is_server_side=is_server_side)[row_indices]
    rows = rows.with_columns(index=row_indices)

    browsing_rows = rows.filter(~pl.col("is_server_side"), ~event.is_in(event_names.ignored_names))
    first_browsing_times = browsing_rows.group_by("user").agg(first_browsing_time=pl.min("time"))
    server_rows = rows.filter("is_server_side").drop_nulls("time").join(first_browsing_times, "user", "left")
    return server_rows.filter((pl.col("time") < pl.col("first_browsing_time")).fill_null(True))


def _match_previous_users(table: pl.DataFrame, alias: pl.Expr, is_unassigned: pl.Expr) -> pl.DataFrame:
    """Return `index`, `user`, `matched_user` and `matched_time` of each unassigned row with an earlier assigned row.

    The two rows have the same `alias`.
    """
    rows = (
        table.lazy()
        .select("user", "time", alias=alias, is_unassigned=is_unassigned)
        .with_row_index()
        .drop_nulls(["alias", "time"])
    )
    unassigned_rows = rows.filter("is_unassigned").sort("time").collect()
    assigned_rows = (
        rows.filter(~pl.col("is_unassigned"), pl.col("alias").is_in(unassigned_rows["alias"].implode()))
        .select("alias", "time", matched_user="user", matched_time="time")
        .sort("time", "matched_user")
        .collect()
    )
    matches = unassigned_rows.join_asof(assigned_rows, on="time", by="alias", check_sortedness=False)
    return matches.drop_nulls("matched_user")


def _list_fallback_ids(table: pl.DataFrame, export: Export) -> list[pl.Expr]:
    """Return expressions for the user id of a row that has none and matches no user, in order of precedence."""
    fallback_ids = []
    if "stand_in" in table:
        fallback_ids.append(pl.col("stand_in").str.strip_prefix("$device:"))
    if "account" in table:
        # In a generic table, user ids and account ids may both be sequential integers and would collide.
        prefix = "account:" if export.vendor.name == GENERIC_TABLE.name else ""
        fallback_ids.append(prefix + pl.col("account"))
    return fallback_ids


def _nullify_shared_accounts(batch: RowBatch, is_unassigned: pl.Expr) -> None:
    """Set to null the aliases that exceed both `MAX_ACCOUNT_ROW_FRACTION` and `MAX_USERS_PER_ACCOUNT`."""
    table = batch.table
    max_row_count = MAX_ACCOUNT_ROW_FRACTION * batch.export_row_count
    aliases = coalesce_series([table[name] for name in ALIAS_COLUMNS if name in table]).alias("alias")

    # Only the aliases that exceed half of the limit in a random sample are counted exactly.
    sample_size = min(len(table), ACCOUNT_SAMPLE_SIZE)
    sample_indices = np.random.default_rng(0).choice(len(table), sample_size, replace=False)
    sample_counts = aliases.gather(sample_indices).drop_nulls().value_counts()
    candidates = sample_counts.filter(pl.col("count") * len(table) > max_row_count * sample_size / 2)["alias"]

    for candidate in candidates:
        row_mask = (aliases == candidate).fill_null(False)
        row_count = int(row_mask.sum())
        if row_count <= max_row_count:
            continue
        user_count = table.filter(row_mask, ~is_unassigned)["user"].n_unique()
        if user_count > MAX_USERS_PER_ACCOUNT:
            alias_columns = pl.selectors.by_name(*ALIAS_COLUMNS, require_all=False)
            batch.table = batch.table.with_columns(pl.when(~row_mask).then(alias_columns))
            batch.changed_row_counts[SHARED_ACCOUNT_REASON] += row_count
