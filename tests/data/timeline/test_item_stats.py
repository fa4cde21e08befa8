from datetime import UTC, datetime, timedelta

import numpy as np
import polars as pl
import pytest

from clickheat.data.ingest.reader import read
from clickheat.data.timeline.item_counts import compute_daily_counts, compute_window_sums, index_counts
from clickheat.data.timeline.item_stats import DailyCounts, ItemStats
from clickheat.data.timeline.timeline import STATISTICS_KEYS, Timeline
from clickheat.heatmap.signals import compute_signals

MIDNIGHT = datetime(1970, 1, 1, tzinfo=UTC) + timedelta(days=20_000)


def compute_stats(table):
    timeline = Timeline.from_events(read(table))
    return ItemStats.from_counts(DailyCounts.from_timeline(timeline), "UTC", timeline.end_time, timeline.end_time)


def extend_stats(stats, events):
    timeline = Timeline.from_events(events)
    uncounted_timeline = timeline.filter_events(timeline.time > stats.counted_until)
    return stats.add_counts(DailyCounts.from_timeline(uncounted_timeline), timeline.end_time)


def test_session_is_counted_on_the_day_of_its_timeout():
    rows = [("a", -50, "view"), ("a", -40, "view"), ("b", -35, "view"), ("b", -33, "cart"), ("b", -29, "purchase")]
    table = pl.DataFrame(
        [(user, MIDNIGHT + timedelta(minutes=minutes), event, "x") for user, minutes, event in rows],
        ["user", "time", "event", "item"],
        orient="row",
    )
    counts = compute_daily_counts(Timeline.from_events(read(table)))
    assert counts.select("day", "views", "views_bought", "actions", "visits", "carts", "purchases").rows() == [
        (19_999, 2, 0, 2, 1, 0, 0),
        (20_000, 1, 1, 2, 1, 1, 1),
    ]


def test_repeated_training_events_are_not_counted_twice(shop_events):
    cutoff_time = shop_events["time"].quantile(0.8, "lower")
    stats = compute_stats(shop_events.filter(pl.col("time") <= cutoff_time))
    actual = extend_stats(stats, read(shop_events)).counts.by_key["item"]
    expected = extend_stats(stats, read(shop_events.filter(pl.col("time") > cutoff_time))).counts.by_key["item"]
    assert actual.sort(actual.columns).equals(expected.sort(actual.columns))
    assert actual["views"].sum() == compute_stats(shop_events).counts.by_key["item"]["views"].sum()


def test_inactive_days_do_not_advance_the_signal_windows(shop_events):
    stats = compute_stats(shop_events)
    item_id = shop_events["item"].drop_nulls().mode().sort()[0]

    def compute_last_signals(*day_offsets):
        times = [shop_events["time"].max() + timedelta(days=day_offset) for day_offset in day_offsets]
        events = read(pl.DataFrame({"time": times, "user": "z", "event": "view", "item": item_id}))
        return compute_signals(Timeline.from_events(events), extend_stats(stats, events), ["item"])[-1]

    assert compute_last_signals(2).any()
    np.testing.assert_array_equal(compute_last_signals(80, 85, 90), compute_last_signals(2))


def test_extended_stats_give_the_signals_of_stats_from_all_events(shop_events):
    cutoff_time = shop_events["time"].quantile(0.7, "lower")
    # A session that spans the cutoff is counted in two parts, so its user is excluded.
    is_near_cutoff = pl.col("time").is_between(cutoff_time - timedelta(minutes=30), cutoff_time, closed="right")
    table = shop_events.filter(~is_near_cutoff.any().over("user"))
    timeline = Timeline.from_events(read(table))
    extended_stats = extend_stats(compute_stats(table.filter(pl.col("time") <= cutoff_time)), read(table))
    actual = compute_signals(timeline, extended_stats, STATISTICS_KEYS)
    expected = compute_signals(timeline, compute_stats(table), STATISTICS_KEYS)
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("max_count", [5, 200_000])
def test_window_sums_accept_unsorted_rows_and_counts_beyond_uint16(max_count):
    rng = np.random.default_rng(0)
    item_codes, days = rng.integers(6, size=(2, 200), dtype=np.int32)
    counts = pl.DataFrame({"visits": rng.integers(max_count, size=200)})
    indexed = index_counts(item_codes, days, counts, item_count=6)
    sums = compute_window_sums(indexed, np.array([2, -1], np.int32), np.array([5, 5], np.int32), day_count=3)
    expected_sum = counts["visits"].filter((item_codes == 2) & (days >= 2) & (days < 5)).sum()
    assert sums.tolist() == [[expected_sum, 0]]
