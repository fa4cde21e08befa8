"""The purchases of all events that a run is applied to. They are counted without sorting the events into sessions."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import polars as pl

from clickheat.data.ingest.events import Events
from clickheat.data.timeline.days import to_local_day
from clickheat.data.validation.activity import ALL_SESSIONS, DailyActivity


@dataclass(frozen=True, kw_only=True)
class PurchaseCounts:
    """The counts of one shard, or the sum over several."""

    daily_visits: DailyActivity  # all events of a user on one day count as one session
    purchase_count: int
    buyer_count: int
    purchase_only_user_count: int  # users whose events are all purchases without an account id

    @classmethod
    def from_events(cls, timezone: str, events: Events) -> Self:
        """Count `events` by their day in `timezone`."""
        day = to_local_day(events.table["time"].to_physical().to_numpy(), timezone)
        table = events.table.select("event", user=pl.col("user").hash(), day=day)
        purchases = events.filter_by_role("purchase", table)
        visit_counts = table.group_by("day").agg(sessions=pl.col("user").n_unique())
        buyer_counts = purchases.group_by("day").agg(bought=pl.col("user").n_unique())
        daily_counts = visit_counts.join(buyer_counts, "day", how="left").fill_null(0)

        anonymous_purchases = events.filter_by_role("purchase")
        if "account" in anonymous_purchases.columns:
            anonymous_purchases = anonymous_purchases.filter(pl.col("account").is_null())
        purchases_per_buyer = anonymous_purchases["user"].hash().value_counts()
        events_per_buyer = table.join(purchases_per_buyer, "user", how="semi")["user"].value_counts()
        return cls(
            daily_visits=DailyActivity(daily_counts.with_columns(dimension=pl.lit(ALL_SESSIONS))),
            purchase_count=len(purchases),
            buyer_count=purchases["user"].n_unique(),
            purchase_only_user_count=len(purchases_per_buyer.join(events_per_buyer, ["user", "count"])),
        )

    @classmethod
    def from_shard_counts(cls, shard_counts: Sequence[Self]) -> Self:
        """Add up the `shard_counts` of disjoint sets of users."""
        return cls(
            daily_visits=DailyActivity.from_shard_activities(counts.daily_visits for counts in shard_counts),
            purchase_count=sum(counts.purchase_count for counts in shard_counts),
            buyer_count=sum(counts.buyer_count for counts in shard_counts),
            purchase_only_user_count=sum(counts.purchase_only_user_count for counts in shard_counts),
        )
