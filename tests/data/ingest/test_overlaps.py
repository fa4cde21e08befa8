"""The deduplication of rows across files whose periods overlap."""

from datetime import UTC, datetime

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

from clickheat.core.configuration import ShardConfig
from clickheat.data.ingest.overlaps import OVERLAP_REASON
from clickheat.data.ingest.reader import read
from clickheat.data.shards import shards

SECONDS_PER_HOUR = 3600
SECONDS_PER_DAY = 24 * SECONDS_PER_HOUR
START_EPOCH = int(datetime(2025, 3, 10, tzinfo=UTC).timestamp())
RNG = np.random.default_rng(0)
DISTINCT_EVENTS = pl.DataFrame(
    {
        "user": RNG.integers(0, 30, 500).astype(str),
        "time": START_EPOCH + RNG.integers(0, 5 * SECONDS_PER_DAY, 500),
        "event": RNG.choice(["view", "cart", "purchase"], 500),
        "item": RNG.integers(0, 9, 500).astype(str),
    }
)
# A fifth of the distinct rows occur twice. These are separate events and must be kept.
EVENTS = pl.concat([DISTINCT_EVENTS, DISTINCT_EVENTS[:100]]).sample(fraction=1, shuffle=True, seed=0)


def select_hours(start_hour, end_hour):
    start_epoch = START_EPOCH + start_hour * SECONDS_PER_HOUR
    end_epoch = START_EPOCH + end_hour * SECONDS_PER_HOUR
    return EVENTS.filter(pl.col("time").is_between(start_epoch, end_epoch, "left"))


def split_randomly(table, directory, file_count, seed):
    shuffled = table.sample(fraction=1, shuffle=True, seed=seed)
    return {f"{directory}/{index}.csv": shuffled.gather_every(file_count, index) for index in range(file_count)}


# For each case, the rows of each file.
EXPORTS = {
    "overlapping days": {"a.csv": select_hours(0, 72), "b.parquet": select_hours(48, 120)},
    "truncated day": {"a.csv": select_hours(0, 61), "b.jsonl": select_hours(48, 120)},
    "overlapping hours": {"a.csv": select_hours(0, 61), "b.csv": select_hours(58, 120)},
    "three copies": {"a.csv": EVENTS, "b.csv": EVENTS, "c.csv": select_hours(24, 48)},
    "duplicated purchases": {"a.csv": EVENTS.filter(event="purchase"), "b.csv": EVENTS},
    "daily and weekly files": {
        **{f"days/{day}.csv": select_hours(24 * day, 24 * day + 24) for day in range(5)},
        "week.csv": select_hours(30, 120),
    },
    "two randomly split exports": {
        **split_randomly(select_hours(0, 80), "old", file_count=3, seed=1),
        **split_randomly(select_hours(40, 120), "new", file_count=4, seed=2),
    },
    "split by user": {f"{index}.csv": EVENTS.filter(pl.col("user").cast(int) % 3 == index) for index in range(3)},
    "split by event": {f"{name}.csv": EVENTS.filter(event=name) for name in ("view", "cart", "purchase")},
    "split randomly": split_randomly(EVENTS, "all", file_count=8, seed=3),
    "split by time": {f"{index}.csv": table for index, table in enumerate(EVENTS.sort("time").iter_slices(35))},
}


def write_export(directory, table_by_path):
    for relative_path, table in table_by_path.items():
        path = directory / relative_path
        path.parent.mkdir(exist_ok=True)
        writers = {".csv": table.write_csv, ".parquet": table.write_parquet, ".jsonl": table.write_ndjson}
        writers[path.suffix](path)


def cast_to_input_types(events):
    return events.table.with_columns(pl.col("time").dt.epoch("s"), pl.col("event").cast(pl.String))


@pytest.mark.parametrize("case", EXPORTS)
def test_each_event_is_read_once_in_memory_and_in_shards(tmp_path, monkeypatch, case):
    write_export(tmp_path, EXPORTS[case])
    duplicate_count = sum(map(len, EXPORTS[case].values())) - len(EVENTS)
    events = read(tmp_path)
    assert_frame_equal(cast_to_input_types(events), EVENTS, check_row_order=False)
    assert events.dropped_row_counts == ({OVERLAP_REASON: duplicate_count} if duplicate_count else {})

    monkeypatch.setattr(shards, "MAX_IN_MEMORY_ROWS", 10)
    monkeypatch.setattr(shards, "ROWS_PER_SHARD", 250)
    with shards.open_shards(tmp_path, {}, ShardConfig()) as spilled_shards:
        sharded_table = pl.concat(spilled_shards.map_events(cast_to_input_types, "Reading"))
        assert_frame_equal(sharded_table, EVENTS, check_row_order=False)
        assert spilled_shards.metadata.dropped_row_counts == events.dropped_row_counts


def test_deduplication_prefers_row_with_more_non_null_values(tmp_path):
    EVENTS.write_csv(tmp_path / "a.csv")
    EVENTS.with_columns(value=5, time=pl.col("time") * 1000 + 250).write_parquet(tmp_path / "b.parquet")
    assert read(tmp_path).table["value"].to_list() == [5] * len(EVENTS)


def test_overlapping_access_logs_are_deduplicated(tmp_path):
    lines = [
        f'192.0.2.1 - - [14/Mar/2025:09:0{index // 2}:00 +0000] "GET / HTTP/1.1" 200 5 "-" "M"\n' for index in range(12)
    ]
    (tmp_path / "access.log").write_text("".join(lines[4:]))
    (tmp_path / "access.log.1").write_text("".join(lines[:9]))
    events = read(tmp_path)
    assert len(events.table) == 12
    assert events.dropped_row_counts == {OVERLAP_REASON: 5}


@pytest.mark.parametrize("file_count", [2, 5, 12])
def test_random_split_of_mostly_identical_rows_is_not_deduplicated(tmp_path, file_count):
    midnight = pl.col("time") // SECONDS_PER_DAY * SECONDS_PER_DAY
    table = pl.concat([EVENTS] * 3).select("user", time=midnight, event=pl.lit("view"))
    write_export(tmp_path, split_randomly(table, ".", file_count, seed=0))
    assert len(read(tmp_path).table) == len(table)
