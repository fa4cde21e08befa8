"""The statistics that a run stores about items, categories and all sessions, summed over windows of active days.

An inactive day does not advance the windows: its counts are merged with those of the next active day. Events after a
gap are therefore scored with the latest statistics that have enough data.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import polars as pl

from clickheat.data.timeline.days import compute_min_active_count, to_local_day
from clickheat.data.timeline.factorization import factorize, find_indices
from clickheat.data.timeline.item_counts import (
    COUNT_COLUMNS,
    MAX_UINT16,
    IndexedCounts,
    compute_daily_counts,
    compute_window_sums,
    get_session_days,
    index_counts,
)
from clickheat.data.timeline.item_labels import ItemLabelCounts
from clickheat.data.timeline.timeline import NEVER, STATISTICS_KEYS, Timeline

TREND_DAY_COUNT = 7  # one of each weekday
TREND_PRIOR_COUNT = 20  # conversions added to both sides of the trend ratio, which shrinks it toward 1
MAX_TREND_FACTOR = 2.0  # the ratio is clipped to this factor in both directions

# For each dimension of the daily activity: the fraction of all sessions that have it, and that have it but no purchase.
type SessionFractions = dict[str, tuple[float, float]]
type TablePartitioner = Callable[[Iterable[pl.DataFrame], str], Sequence[Callable[[], pl.DataFrame]]]


@dataclass(frozen=True)
class DailyCounts:
    """Counts by day for each item, each category and all sessions. The counts of different users can be added."""

    by_key: dict[str, pl.DataFrame]  # for each of STATISTICS_KEYS, rows from `compute_daily_counts` in any order
    session_counts: pl.DataFrame  # for each `day`, the number of `sessions` and of those with a purchase (`bought`)

    @classmethod
    def from_timeline(cls, timeline: Timeline) -> Self:
        """Count the events and sessions of `timeline`."""
        sessions = pl.DataFrame({"day": get_session_days(timeline), "bought": timeline.sessions.purchase_time != NEVER})
        session_counts = sessions.group_by("day").agg(sessions=pl.len(), bought=pl.col("bought").sum()).sort("day")
        by_key = {key: _downcast_counts(compute_daily_counts(timeline, key)) for key in STATISTICS_KEYS}
        return cls(by_key, session_counts)

    @classmethod
    def from_shard_counts(cls, shard_counts: Iterable[Self], partition_table: TablePartitioner) -> Self:
        """Add up `shard_counts`.

        There may be millions of items, so `partition_table` (the method of `Shards`) splits their counts by item, and
        the partitions are summed one at a time.
        """
        category_tables = []
        session_tables = []

        def stream_item_tables() -> Iterator[pl.DataFrame]:
            for counts in shard_counts:
                category_tables.append(counts.by_key["category"])
                session_tables.append(counts.session_counts)
                yield counts.by_key["item"]

        partition_loaders = partition_table(stream_item_tables(), "item")
        item_tables = (load_partition() for load_partition in partition_loaders)
        if len(session_tables) > 1:  # a single shard already has one row for each item and day
            item_tables = (_sum_item_counts(table) for table in item_tables)
        by_key = {
            "item": _concat_tables(item_tables),
            "category": _downcast_counts(_sum_tables(category_tables, "category", "day")),
        }
        return cls(by_key, _sum_tables(session_tables, "day"))

    def append_counts(self, new_counts: Self) -> Self:
        """Return these counts together with `new_counts`."""
        by_key = {key: _concat_tables([table, new_counts.by_key[key]]) for key, table in self.by_key.items()}
        return type(self)(by_key, _sum_tables([self.session_counts, new_counts.session_counts], "day"))

    def drop_ids(self) -> Self:
        """Return only the session counts."""
        return replace(self, by_key={key: table.clear() for key, table in self.by_key.items()})

    def drop_days(self, days: list[int]) -> Self:
        """Return the counts without those of `days`."""
        if not days:
            return self
        return self._map_tables(lambda table: table.filter(~pl.col("day").is_in(days)))

    def remap_days(self, day_mapping: dict[int, int]) -> Self:
        """Return only the counts of the keys of `day_mapping`, each assigned to the day that it maps to."""
        mapped_day = pl.col("day").replace_strict(day_mapping, default=None, return_dtype=pl.Int32)
        return self._map_tables(lambda table: table.with_columns(mapped_day).drop_nulls("day"))

    def _map_tables(self, transform: Callable[[pl.DataFrame], pl.DataFrame]) -> Self:
        by_key = {key: transform(table) for key, table in self.by_key.items()}
        return type(self)(by_key, transform(self.session_counts))


@dataclass(frozen=True)
class ItemStats:
    """Daily counts, indexed for sums over the active days before any given day.

    The indexed counts measure time in *slots*. The slot of a day is the number of active days before it.
    """

    counts: DailyCounts
    counted_until: int  # the time of the last counted event; only later events are added, so none is counted twice
    min_daily_sessions: float  # the session count from which a day is active
    baseline_rate: float  # the fraction of the training sessions that convert
    baseline_fractions: SessionFractions = field(default_factory=dict)  # of the latest training days
    label_counts: ItemLabelCounts | None = None  # for a task that the user states, which has no other item counts
    seasonal_logits: list[float] = field(default_factory=list)  # for such a task too; see `fit_seasonal_logits`

    def to_json(self) -> dict[str, Any]:
        """Return the JSON object that is stored in model.json. The daily counts are stored as Parquet files."""
        return {
            "counted_until": self.counted_until,
            "full_day": self.min_daily_sessions,
            "usual_rate": self.baseline_rate,
            "shares": self.baseline_fractions,
            **({"seasonal_logits": self.seasonal_logits} if self.seasonal_logits else {}),
        }

    @classmethod
    def from_json(cls, json_data: dict[str, Any], counts: DailyCounts) -> Self:
        """Restore an instance from the result of `to_json` and the daily `counts`."""
        return cls(
            counts=counts,
            counted_until=json_data["counted_until"],
            min_daily_sessions=json_data["full_day"],
            baseline_rate=json_data["usual_rate"],
            baseline_fractions=json_data["shares"],
            seasonal_logits=json_data.get("seasonal_logits", []),
        )

    @classmethod
    def from_counts(cls, counts: DailyCounts, timezone: str, training_end: int, counted_until: int) -> Self:
        """Fit `min_daily_sessions` and `baseline_rate` on the days of `counts` before the time `training_end`."""
        training_end_day = to_local_day(np.array([training_end]), timezone)[0]
        last_training_day = max(training_end_day - 1, counts.session_counts["day"][0])
        training_days = counts.session_counts.filter(pl.col("day") <= last_training_day)
        session_counts = training_days["sessions"].to_numpy()
        baseline_rate = float(training_days["bought"].sum()) / float(session_counts.sum())
        return cls(counts, counted_until, compute_min_active_count(session_counts), baseline_rate)

    def add_counts(self, new_counts: DailyCounts, end_time: int) -> Self:
        """Return the statistics extended by `new_counts`, which cover the events from `counted_until` to `end_time`."""
        return replace(self, counts=self.counts.append_counts(new_counts), counted_until=end_time)

    @property
    def ids_by_key(self) -> dict[str, pl.Series]:
        """The item ids and the category ids that have counts, in the order of their codes."""
        return {key: ids for key, (ids, _) in self._index_by_key.items()}

    def encode_ids(self, key: str, ids: pl.Series) -> np.ndarray:
        """Return the code of each of `ids` in `counts_by_id[key]`, or -1 for an id without counts."""
        return find_indices(ids, self.ids_by_key[key])

    @cached_property
    def active_days(self) -> np.ndarray:
        """The sorted days that have at least `min_daily_sessions` sessions."""
        return self.counts.session_counts.filter(pl.col("sessions") >= self.min_daily_sessions)["day"].to_numpy()

    def get_slots(self, days: np.ndarray) -> np.ndarray:
        """Return the slot of each of `days`."""
        return np.searchsorted(self.active_days, days).astype(np.int32)

    @property
    def counts_by_id(self) -> dict[str, IndexedCounts]:
        """The indexed counts of each item, and of each category."""
        return {key: indexed for key, (_, indexed) in self._index_by_key.items()}

    @cached_property
    def global_counts(self) -> dict[str, IndexedCounts]:
        """The indexed sums over all items, and over all categories, each under the code 0."""
        return {
            key: self._index_totals(_sum_tables([table.drop(key)], "day")) for key, table in self.counts.by_key.items()
        }

    @cached_property
    def conversion_trend(self) -> np.ndarray:
        """For each slot, the log ratio of the conversion rate in the preceding slots to `baseline_rate`."""
        slots = np.arange(len(self.active_days) + 1, dtype=np.int32)
        indexed = self._index_totals(self.counts.session_counts)
        session_counts, conversion_counts = compute_window_sums(indexed, np.zeros_like(slots), slots, TREND_DAY_COUNT)
        ratio = (conversion_counts + TREND_PRIOR_COUNT) / (session_counts * self.baseline_rate + TREND_PRIOR_COUNT)
        return np.log(ratio.clip(1 / MAX_TREND_FACTOR, MAX_TREND_FACTOR))

    @cached_property
    def _index_by_key(self) -> dict[str, tuple[pl.Series, IndexedCounts]]:
        index_by_key = {}
        for key, table in self.counts.by_key.items():
            id_runs = table[key].rle().struct  # the rows of one id are mostly adjacent, so this hashes fewer strings
            ids, run_codes = factorize(id_runs.field("value"), sort=False)
            row_codes = np.repeat(run_codes, id_runs.field("len"))
            index_by_key[key] = (ids, self._index_table(table.drop(key), row_codes, len(ids)))
        return index_by_key

    def _index_totals(self, table: pl.DataFrame) -> IndexedCounts:
        return self._index_table(table, np.zeros(len(table), np.int32), code_count=1)

    def _index_table(self, table: pl.DataFrame, codes: np.ndarray, code_count: int) -> IndexedCounts:
        return index_counts(codes, self.get_slots(table["day"].to_numpy()), table.drop("day"), code_count)


def _concat_tables(tables: Iterable[pl.DataFrame]) -> pl.DataFrame:
    return pl.concat(tables, how="vertical_relaxed", rechunk=False)


def _sum_tables(tables: Iterable[pl.DataFrame], *keys: str) -> pl.DataFrame:
    return _concat_tables(tables).group_by(keys).sum().sort(keys)


def _sum_item_counts(table: pl.DataFrame) -> pl.DataFrame:
    """Sum the rows of `table` that have the same item and day."""
    sums = _downcast_counts(_sum_tables([table], "item", "day"))
    # Appending "" copies each distinct id once, so that the string buffers of `table` can be freed.
    distinct_ids = sums["item"].rle().struct.field("value") + ""
    return sums.with_columns(item=distinct_ids.gather(sums["item"].rle_id()))


def _downcast_counts(table: pl.DataFrame) -> pl.DataFrame:
    """Cast each of the COUNT_COLUMNS in `table` to UInt16 if its values fit, and otherwise to UInt32."""
    max_values = table.select(pl.col(COUNT_COLUMNS).max().fill_null(0)).row(0, named=True)
    return table.cast({name: pl.UInt16 if value <= MAX_UINT16 else pl.UInt32 for name, value in max_values.items()})
