"""Resolve users to people. A *person* is an account if the events name one, and otherwise a user.

A user id identifies a device, which several people may share. A cart or purchase event is therefore attributed to the
account that was logged in at its time.
"""

from collections.abc import Sequence

import numpy as np
import polars as pl

from clickheat.data.ingest.events import Events
from clickheat.data.validation.coverage import TIME_US

# The control group is assigned by a hash of this id, so its format must not change.
PERSON_ID = pl.coalesce("account:" + pl.col("account"), "user:" + pl.col("user")).alias("person")
MAX_DEVICES_PER_ACCOUNT = 25  # an account id with more devices is treated as a placeholder

# A churn audience contains only regular users: those who were active on at least this many days.
MIN_REGULAR_USER_DAY_COUNT = 3
MIN_REGULAR_BUYER_DAY_COUNT = 2


def ensure_account_column(table: pl.DataFrame) -> pl.DataFrame:
    """Return `table` with an all-null `account` column added if it has none."""
    if "account" in table.columns:
        return table
    return table.with_columns(account=pl.lit(None, pl.String))


def summarize_users(
    events: Events, cutoff_time_us: int, lookback_us: int, excluded_names: Sequence[str] = ()
) -> pl.DataFrame:
    """Return a row per `user` and `account` pair, with the times of its latest `cart` and `purchase` events.

    `cart` and `last_seen` consider only the `lookback_us` up to `cutoff_time_us`. `last_seen` is the time of the user's
    latest event, and is set only in the row of their latest account. A row without `last_seen` is kept if it has an
    account, because its purchase also applies to the account's other devices. `last_seen` ignores `excluded_names`.
    """
    logins = _find_logins(events.table)
    devices = logins.unique(["user", "account"], keep="last", maintain_order=True).drop("time")
    latest_accounts = devices.unique("user", keep="last")

    is_recent = TIME_US.is_between(cutoff_time_us - lookback_us, cutoff_time_us, closed="right")
    recent_events = events.table.filter(is_recent)
    activity = recent_events.filter(~pl.col("event").is_in(excluded_names)) if excluded_names else recent_events
    last_seen = activity.group_by("user").agg(last_seen=pl.col("time").max())
    carts = _attribute_to_accounts(events.filter_by_role("cart", recent_events), logins)
    purchases = _attribute_to_accounts(events.filter_by_role("purchase"), logins)

    partial_summaries = [
        last_seen.join(latest_accounts, "user", "left"),
        devices,
        carts.select("user", account="attributed_account", cart=TIME_US),
        purchases.select("user", account="attributed_account", purchase=TIME_US),
    ]
    users = pl.concat(partial_summaries, how="diagonal").group_by("user", "account").max()
    return users.filter(pl.col("last_seen").is_not_null() | pl.col("account").is_not_null())


def find_regular_users(events: Events, cutoff_time_us: int) -> pl.Series:
    """Return the ids of the users who were active on enough days up to `cutoff_time_us` to count as regular."""
    past_events = events.table.filter(cutoff_time_us >= TIME_US)
    local_date = pl.col("time").dt.convert_time_zone(events.timezone).dt.date()
    activity = past_events.group_by("user").agg(day_count=local_date.n_unique())
    buyer_ids = events.filter_by_role("purchase", past_events)["user"]
    is_buyer = pl.col("user").is_in(buyer_ids.implode())
    min_day_count = pl.when(is_buyer).then(MIN_REGULAR_BUYER_DAY_COUNT).otherwise(MIN_REGULAR_USER_DAY_COUNT)
    return activity.filter(pl.col("day_count") >= min_day_count)["user"]


def clear_placeholder_accounts(users: pl.DataFrame) -> pl.DataFrame:
    """Return `users` with null for each account id that has more than `MAX_DEVICES_PER_ACCOUNT` devices.

    `users` must hold the summaries of all shards. The reader already clears the placeholders that it recognizes by
    name or by their fraction of all events; this rule finds those with few events.
    """
    device_counts = users.drop_nulls("account").group_by("account").len("device_count")
    placeholder_ids = device_counts.filter(pl.col("device_count") > MAX_DEVICES_PER_ACCOUNT)["account"]
    if placeholder_ids.is_empty():
        return users
    account = pl.when(~pl.col("account").is_in(placeholder_ids.implode())).then("account")
    return users.group_by("user", account=account).agg(pl.exclude("account").max())


def total_by_identity(amounts: pl.DataFrame, events: Events) -> pl.DataFrame:
    """Return the sum of `amount` per `user`, `account` and `attributed_account`. `amounts` has rows of `events`."""
    attributed_rows = _attribute_to_accounts(amounts, _find_logins(events.table), ["amount"])
    return attributed_rows.group_by("user", "account", "attributed_account").agg(pl.col("amount").sum())


def total_by_person(people: pl.DataFrame, totals: pl.DataFrame) -> np.ndarray:
    """Return for each row of `people` the sum of the `totals` of their account and of their listed device.

    `totals` is the result of `total_by_identity` for all shards. Another account's events on the device do not count.
    """
    people = people.select("user", person_account="account").with_row_index("person_index")
    totals = totals.with_row_index("total_index")
    account_matches = people.join(totals, left_on="person_account", right_on="attributed_account")
    device_matches = people.join(totals, "user").filter(
        pl.col("account").is_null() | pl.col("person_account").is_null()
    )
    column_names = ["person_index", "total_index", "amount"]
    matches = pl.concat([account_matches[column_names], device_matches[column_names]]).unique()
    matches = matches.sort("amount")  # a fixed order of summation
    return np.bincount(matches["person_index"].to_numpy(), matches["amount"].to_numpy(), len(people))


def _find_logins(event_table: pl.DataFrame) -> pl.DataFrame:
    """Return `user`, `account` and `time` of the events that have an account id, sorted by time."""
    logins = ensure_account_column(event_table).select("user", "account", "time").drop_nulls("account")
    return logins.sort("time", "account")


def _attribute_to_accounts(
    event_table: pl.DataFrame, logins: pl.DataFrame, extra_columns: Sequence[str] = ()
) -> pl.DataFrame:
    """Return `user`, `time`, `account`, `extra_columns` and `attributed_account` for each row of `event_table`.

    The attributed account is the event's account, or else its device's previous login, or else its next login.
    """
    event_table = ensure_account_column(event_table).select("user", "time", "account", *extra_columns).sort("time")
    logins = logins.filter(pl.col("user").is_in(event_table["user"].implode()))
    for strategy in ("backward", "forward"):
        event_table = event_table.join_asof(
            logins.rename({"account": strategy}), on="time", by="user", strategy=strategy, check_sortedness=False
        )
    attributed_account = pl.coalesce("account", "backward", "forward")
    return event_table.select("user", "time", "account", *extra_columns, attributed_account=attributed_account)
