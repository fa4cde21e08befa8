"""Evaluate rules on complete sessions, and live: at each click before a purchase.

A complete session includes the pages and the duration of the checkout, so `confidence` partly measures an effect of
the purchase. The live metrics use only the session up to each click, and so measure predictive value.
"""

from collections.abc import Sequence
from datetime import datetime
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from clickheat.applications.studies.rules.terms import Rule, describe_rule, format_rule_sql
from clickheat.data.shards.shards import PartitionLoader
from clickheat.data.timeline.days import to_microseconds
from clickheat.data.timeline.timeline import NEVER

# `support_6plus` counts only sessions with at least this many pages, the minimum for a purchase in the paper's shop.
MIN_PURCHASE_PAGE_COUNT = 6

METRIC_SCHEMA = {
    "sentence": pl.String,
    "condition": pl.String,
    "support": pl.Float64,
    "support_6plus": pl.Float64,
    "confidence": pl.Float64,
    "lift": pl.Float64,
    "matches": pl.Int64,
    "buyers": pl.Int64,
    "earlier_confidence": pl.Float64,
    "later_confidence": pl.Float64,
    "later_matches": pl.Int64,
    "live_confidence": pl.Float64,
    "live_matches": pl.Int64,
    "live_recall": pl.Float64,
    "later_live_confidence": pl.Float64,
}


class LiveMatchCounts(NamedTuple):
    """Counts of the sessions that matched a rule at any click before a purchase, overall and in the test period."""

    session_count: int
    conversion_count: int
    test_session_count: int
    test_conversion_count: int
    member_conversion_count: int  # converting sessions that also end in the group; later views can move a session


def count_live_matches(
    rules: Sequence[Rule], click_state_loaders: Sequence[PartitionLoader], group_name: str, test_start: datetime | None
) -> list[LiveMatchCounts]:
    """Count the live matches of each rule in one customer group, loading one shard's click states at a time."""
    if not rules:
        return []
    test_start_us = to_microseconds(test_start) if test_start else NEVER
    is_test = pl.col("start").dt.epoch() >= test_start_us
    counts = np.zeros((len(rules), len(LiveMatchCounts._fields)), np.int64)
    for load_click_states in click_state_loaders:
        click_states = load_click_states().drop("user")
        member_sessions = click_states.filter(pl.col("session").is_last_distinct(), group=group_name)["session"]
        is_member = pl.col("session").is_in(member_sessions.implode())
        live_states = click_states.filter("live", group=group_name).with_columns(is_member=is_member).lazy()
        for rule_index, rule in enumerate(rules):
            matched_states = live_states.filter(pl.sql_expr(format_rule_sql(rule)))
            matched_sessions = matched_states.select("session", "buy", "start", "is_member").unique("session")
            shard_counts = matched_sessions.select(
                session_count=pl.len(),
                conversion_count=pl.col("buy").sum(),
                test_session_count=is_test.sum(),
                test_conversion_count=(is_test & pl.col("buy")).sum(),
                member_conversion_count=(pl.col("is_member") & pl.col("buy")).sum(),
            )
            counts[rule_index] += shard_counts.collect().row(0)
    return [LiveMatchCounts(*rule_counts) for rule_counts in counts.tolist()]


def compute_rule_metrics(rule: Rule, sessions: pl.DataFrame, live_counts: LiveMatchCounts) -> dict[str, Any]:
    """Return the `METRIC_SCHEMA` values of `rule` on one customer group's `sessions`.

    The rule is evaluated through its SQL condition, so the metrics can be reproduced from `sessions.parquet`.
    """
    condition = format_rule_sql(rule)
    is_test = pl.col("later")
    is_long = pl.col("pages") >= MIN_PURCHASE_PAGE_COUNT
    matches = sessions.select("buy", "later", "pages", is_match=pl.sql_expr(condition)).filter("is_match")
    converting_matches = matches.filter("buy")
    conversion_count = int(sessions["buy"].sum())
    long_session_count = sessions.select(is_long.sum()).item()
    confidence = len(converting_matches) / len(matches)
    return {
        "sentence": f"{describe_rule(rule)}: {confidence:.0%} bought",
        "condition": condition,
        "support": len(converting_matches) / len(sessions),
        "support_6plus": _divide_or_none(len(converting_matches.filter(is_long)), long_session_count),
        "confidence": confidence,
        "lift": confidence * len(sessions) / conversion_count,
        "matches": len(matches),
        "buyers": len(converting_matches),
        "earlier_confidence": matches.filter(~is_test)["buy"].mean(),
        "later_confidence": matches.filter(is_test)["buy"].mean(),
        "later_matches": matches["later"].sum(),
        "live_confidence": _divide_or_none(live_counts.conversion_count, live_counts.session_count),
        "live_matches": live_counts.session_count,
        "live_recall": live_counts.member_conversion_count / conversion_count,
        "later_live_confidence": _divide_or_none(live_counts.test_conversion_count, live_counts.test_session_count),
    }


def _divide_or_none(numerator: int, denominator: int) -> float | None:
    return numerator / denominator if denominator else None
