"""Events partitioned by a hash of the user id, so that each shard can be processed independently.

A small export is a single shard in memory, and a large one is many shards in temporary files. Both implement `Shards`,
so callers of `open_shards` need not distinguish them. The events of one user are never split across shards.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import pairwise
from typing import Any

import numpy as np
import polars as pl

from clickheat.core.configuration import ShardConfig, ValidationConfig
from clickheat.core.progress import track_progress
from clickheat.data.ingest.containers.table_sources import TableSource
from clickheat.data.ingest.events import Events, ReadPlan, Source
from clickheat.data.ingest.export import Export
from clickheat.data.ingest.reader import read_in_memory
from clickheat.data.shards.pool import TaskPool, open_pool
from clickheat.data.shards.scratch import ScratchDirectory, SpillFile, open_scratch_directory
from clickheat.data.shards.splitting import split_events, split_export
from clickheat.data.timeline.days import DataPeriod, count_daily_volume

MAX_IN_MEMORY_ROWS = 3_000_000
ROWS_PER_SHARD = 1_000_000

type PartitionLoader = Callable[[], pl.DataFrame]  # loads the rows of a table that belong to one shard


class Shards(ABC):
    """The interface to events partitioned by user. Each `description` labels a progress bar."""

    metadata: Events  # the event names, roles, plan and schema; its table may be empty, so use `map_events` for rows
    daily_volume: pl.DataFrame  # `count_daily_volume` of all shards

    @cached_property
    def period(self) -> DataPeriod:
        """The time range of the events, excluding outliers."""
        return DataPeriod.from_daily_volume(self.daily_volume)

    @property
    def event_count(self) -> int:
        """The number of events in all shards."""
        return int(self.daily_volume["events"].sum())

    @abstractmethod
    def map_events[T](
        self, function: Callable[..., T], description: str, partitions: Sequence[PartitionLoader] | None = None
    ) -> Iterator[T]:
        """Yield `function(events)` for each shard, or `function(events, rows)` with its rows of `partitions`."""

    @abstractmethod
    def map_events_sorted(
        self,
        function: Callable[..., pl.DataFrame],
        description: str,
        key: str,
        partitions: Sequence[PartitionLoader] | None = None,
    ) -> Iterator[pl.DataFrame]:
        """Merge the results of `map_events` by the column `key`, and yield the sorted rows in chunks.

        Each result of `function` must already be sorted by `key`. The merge is stable.
        """

    @abstractmethod
    def transform_events(self, transform: Callable[[Events], Events]) -> Shards:
        """Return shards in which `transform` is applied to the events of each shard and to `metadata`."""

    @abstractmethod
    def split_source(self, source: TableSource) -> Iterable[TableSource]:
        """Split the `source` of another table into chunks that fit in memory."""

    @abstractmethod
    def partition_table(self, chunks: Iterable[pl.DataFrame], by: str = "user") -> Sequence[PartitionLoader]:
        """Partition the table in `chunks` by the column `by`. Partitions by `user` correspond to the shards."""

    @abstractmethod
    def materialize_partitions(
        self, function: Callable[[Events], pl.DataFrame], description: str
    ) -> Sequence[PartitionLoader]:
        """Compute `function(events)` once for each shard, and return loaders for the results."""

    def collect_events(self, select_rows: Callable[[Events], pl.DataFrame], description: str) -> Events:
        """Concatenate the rows that `select_rows` returns for each shard into one `Events` in memory."""
        table = pl.concat(self.map_events(select_rows, description))
        return replace(self.metadata, table=table)


class InMemoryShards(Shards):
    """A single shard that holds all `events` in memory."""

    def __init__(self, events: Events) -> None:
        self.metadata = events

    @cached_property
    def daily_volume(self) -> pl.DataFrame:  # type: ignore[override]
        return count_daily_volume(self.metadata.table["time"])

    def map_events[T](
        self, function: Callable[..., T], description: str, partitions: Sequence[PartitionLoader] | None = None
    ) -> Iterator[T]:
        tables = [load_partition() for load_partition in partitions or ()]
        yield function(self.metadata, *tables)

    def map_events_sorted(
        self,
        function: Callable[..., pl.DataFrame],
        description: str,
        key: str,
        partitions: Sequence[PartitionLoader] | None = None,
    ) -> Iterator[pl.DataFrame]:
        return self.map_events(function, description, partitions)

    def transform_events(self, transform: Callable[[Events], Events]) -> Shards:
        return InMemoryShards(transform(self.metadata))

    def split_source(self, source: TableSource) -> Iterable[TableSource]:
        return [source]

    def partition_table(self, chunks: Iterable[pl.DataFrame], by: str = "user") -> Sequence[PartitionLoader]:
        table = pl.concat(chunks)
        return [lambda: table]

    def materialize_partitions(
        self, function: Callable[[Events], pl.DataFrame], description: str
    ) -> Sequence[PartitionLoader]:
        table = function(self.metadata)
        return [lambda: table]


@dataclass(eq=False)
class SpilledShards(Shards):
    """Shards in temporary files under `scratch`, which are loaded and processed on `pool`."""

    metadata: Events
    loaders: Sequence[Callable[[], Events]]
    daily_volume: pl.DataFrame
    scratch: ScratchDirectory
    pool: TaskPool

    def map_events[T](
        self, function: Callable[..., T], description: str, partitions: Sequence[PartitionLoader] | None = None
    ) -> Iterator[T]:
        tasks = zip(self.loaders, partitions, strict=True) if partitions else zip(self.loaders)
        results = self.pool.map(partial(_load_and_apply, function), tasks)
        return track_progress(results, description, len(self.loaders))

    def map_events_sorted(
        self,
        function: Callable[..., pl.DataFrame],
        description: str,
        key: str,
        partitions: Sequence[PartitionLoader] | None = None,
    ) -> Iterator[pl.DataFrame]:
        boundaries = self._estimate_key_quantiles(key, partitions)
        spill_result = partial(_spill_range_partitions, function, self.scratch, boundaries)
        spill_files = list(self.map_events(spill_result, description, partitions))
        readers = track_progress(self.scratch.make_readers(spill_files), "Sorting rows", len(boundaries) + 1)
        return (read_partition().sort(key, maintain_order=True) for read_partition in readers)

    def transform_events(self, transform: Callable[[Events], Events]) -> Shards:
        loaders = [partial(_load_and_apply, transform, [load_events]) for load_events in self.loaders]
        return replace(self, metadata=transform(self.metadata), loaders=loaders)

    def split_source(self, source: TableSource) -> Iterable[TableSource]:
        return source.iter_chunks(ROWS_PER_SHARD)

    def partition_table(self, chunks: Iterable[pl.DataFrame], by: str = "user") -> Sequence[PartitionLoader]:
        spill_files = [self.scratch.write_hash_partitions(chunk, [by], len(self.loaders)) for chunk in chunks]
        return self.scratch.make_readers(spill_files)

    def materialize_partitions(
        self, function: Callable[[Events], pl.DataFrame], description: str
    ) -> Sequence[PartitionLoader]:
        spill_files = self.map_events(partial(_spill_result, function, self.scratch), description)
        return [self.scratch.make_reader(spill_file) for spill_file in spill_files]

    def _estimate_key_quantiles(self, key: str, partitions: Sequence[PartitionLoader] | None) -> pl.Series:
        """Return the values of `key` that divide all rows into one range of about equal size per shard.

        Every shard is a random sample of the keys, so the quantiles are those of the first shard.
        """
        first_table = partitions[0]() if partitions else self.loaders[0]().table
        sorted_keys = first_table[key].unique().sort()
        if sorted_keys.is_empty():
            return sorted_keys
        shard_count = len(self.loaders)
        return sorted_keys.gather(np.arange(1, shard_count) * len(sorted_keys) // shard_count)


def _load_and_apply[T](function: Callable[..., T], loaders: Sequence[Callable[[], Any]]) -> T:
    return function(*(load_argument() for load_argument in loaders))


def _spill_result(function: Callable[[Events], pl.DataFrame], scratch: ScratchDirectory, events: Events) -> SpillFile:
    return scratch.write_partitions([function(events)])


def _spill_range_partitions(
    function: Callable[..., pl.DataFrame], scratch: ScratchDirectory, boundaries: pl.Series, *arguments: Any
) -> SpillFile:
    """Write the sorted table `function(*arguments)`, partitioned at `boundaries` of the column with the same name."""
    table = function(*arguments)
    row_offsets = [0, *table[boundaries.name].search_sorted(boundaries).to_list(), len(table)]
    return scratch.write_partitions(table[begin:end] for begin, end in pairwise(row_offsets))


@contextmanager
def open_shards(
    source: Source | Export,
    plan: ReadPlan,
    config: ShardConfig,
    other_row_count: int = 0,
    validation: ValidationConfig | None = None,
) -> Iterator[Shards]:
    """Read `source` with `plan` and yield its shards. Any temporary files are deleted on exit.

    `other_row_count` is the length of a table that will be passed to `partition_table`. The events are kept in memory
    unless they or that table exceed `MAX_IN_MEMORY_ROWS`, or `config` names a Dask scheduler. `validation` is
    recorded in the metadata of every shard.
    """
    data = source if isinstance(source, Events | Export) else Export.open(source, plan)
    event_count = len(data.table) if isinstance(data, Events) else data.estimated_row_count
    row_count = max(event_count, other_row_count)
    record_validation = partial(replace, validation=validation or ValidationConfig())
    if row_count <= MAX_IN_MEMORY_ROWS and not config.scheduler:
        yield InMemoryShards(record_validation(data if isinstance(data, Events) else read_in_memory(data)))
        return

    with open_scratch_directory(config.scratch) as scratch, open_pool(config.scheduler) as pool:
        min_shard_count = pool.max_pending if config.scheduler else 1
        shard_count = max(math.ceil(row_count / ROWS_PER_SHARD), min_shard_count)
        if isinstance(data, Events):
            result = split_events(data, scratch, shard_count, ROWS_PER_SHARD)
        else:
            result = split_export(data, scratch, pool, shard_count, ROWS_PER_SHARD)
        shards = SpilledShards(result.metadata, result.loaders, result.daily_volume, scratch, pool)
        yield shards.transform_events(record_validation)
