"""Split an export into shards of users, with the same result as reading it in memory.

The export is parsed in chunks. Each group step then takes one pass over the rows that it applies to: one pass for a
vendor's event key, two for accounts and one for order ids.
"""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import polars as pl

from clickheat.core.progress import track_progress
from clickheat.data.ingest import overlaps
from clickheat.data.ingest.batches import RowBatch
from clickheat.data.ingest.chunk_store import ChunkStore
from clickheat.data.ingest.containers.table_sources import TextSource
from clickheat.data.ingest.events import Events
from clickheat.data.ingest.export import Export
from clickheat.data.ingest.parsing.decisions import ParsingDecisions
from clickheat.data.ingest.reader import GlobalCorrections, read_export
from clickheat.data.ingest.sources import FILE_CODE_COLUMN
from clickheat.data.ingest.stages import GroupStep
from clickheat.data.shards.chunk_tasks import ChunkProcessor, FinalizedRows, SpilledChunk, SpilledFingerprints
from clickheat.data.shards.pool import TaskPool
from clickheat.data.shards.scratch import PartitionReader, ScratchDirectory, SpillFile
from clickheat.data.timeline.days import count_daily_volume

MAX_PENDING_TEXT_CHUNKS = 6  # the task for a chunk of a text file contains its bytes, which this process must hold


@dataclass(frozen=True)
class ShardLoader:
    """A callable that loads the events of one shard and applies `corrections` to them."""

    metadata: Events
    read_partition: PartitionReader
    corrections: GlobalCorrections

    def __call__(self) -> Events:
        table = self.corrections.correct_table(self.read_partition())
        return replace(self.metadata, table=table.select(self.metadata.table.columns))


class SplitResult(NamedTuple):
    """Events that are partitioned by user in temporary files."""

    metadata: Events  # has no rows
    loaders: list[ShardLoader]
    daily_volume: pl.DataFrame


def split_events(events: Events, scratch: ScratchDirectory, shard_count: int, rows_per_chunk: int) -> SplitResult:
    """Write the in-memory `events` to `shard_count` shards in `scratch`."""
    metadata = replace(events, table=events.table.clear())
    chunks = events.table.iter_slices(rows_per_chunk)
    spill_files = [scratch.write_hash_partitions(chunk, ["user"], shard_count) for chunk in chunks]
    corrections = GlobalCorrections({name: name for name in events.event_names})
    loaders = [ShardLoader(metadata, reader, corrections) for reader in scratch.make_readers(spill_files)]
    return SplitResult(metadata, loaders, count_daily_volume(events.table["time"]))


def split_export(
    export: Export, scratch: ScratchDirectory, pool: TaskPool, shard_count: int, rows_per_chunk: int
) -> SplitResult:
    """Read and clean `export` on `pool`, and write it to `shard_count` shards in `scratch`."""
    store = SpilledChunkStore(export, scratch, pool, shard_count, rows_per_chunk)
    metadata, corrections = read_export(store)
    readers = scratch.make_readers([rows.spill_file for rows in store.finalized_rows])
    loaders = [ShardLoader(metadata, reader, corrections) for reader in readers]
    daily_volume = store.count_daily_events()
    if corrections.valid_day_range:
        daily_volume = daily_volume.filter(pl.col("day").is_between(*corrections.valid_day_range))
    return SplitResult(metadata, loaders, daily_volume)


class SpilledChunkStore(ChunkStore):
    """Holds the chunks of an export in temporary files, and processes them on a pool."""

    def __init__(
        self, export: Export, scratch: ScratchDirectory, pool: TaskPool, shard_count: int, rows_per_chunk: int
    ) -> None:
        super().__init__(export)
        self._scratch = scratch
        self._pool = pool
        self._shard_count = shard_count
        self._rows_per_chunk = rows_per_chunk
        self._max_pending = MAX_PENDING_TEXT_CHUNKS if isinstance(export.table_sources[0], TextSource) else None

        self._parser = ChunkProcessor(scratch, shard_count, remaining_steps=())
        self._decisions = ParsingDecisions()
        self._parsed_chunks: list[SpilledChunk] = []  # one per chunk of the export
        self._step_results: list[list[SpilledChunk]] = []  # for each executed step, one per partition
        self._partitioned_fingerprints: list[SpillFile] = []

    @property
    def finalized_rows(self) -> list[FinalizedRows]:
        """The rows that have passed every stage."""
        return [chunk.finalized_rows for chunk in self._all_chunks if chunk.finalized_rows]

    @property
    def _all_chunks(self) -> list[SpilledChunk]:
        return [chunk for chunks in (self._parsed_chunks, *self._step_results) for chunk in chunks]

    @property
    def _fingerprints(self) -> list[SpilledFingerprints]:
        """One entry per parsed chunk, or none if the export has a single file."""
        return [chunk.fingerprints for chunk in self._parsed_chunks if chunk.fingerprints]

    def parse_chunks(self, steps: Sequence[GroupStep]) -> None:
        """Parse each chunk independently, then parse again those whose decisions differ from the global ones."""
        self._parser = replace(self._parser, remaining_steps=steps)
        row_count = self.export.estimated_row_count
        chunk_count = math.ceil(row_count / self._rows_per_chunk)
        results = self._pool.map(partial(self._parser.parse_chunk, None), self._iter_chunks(), self._max_pending)
        parsed_chunks = list(track_progress(results, f"Splitting about {row_count:,} rows into shards", chunk_count))

        while True:
            self._decisions = ParsingDecisions.from_chunk_decisions(
                chunk.statistics.decisions for chunk in parsed_chunks if chunk
            )
            consistent_chunks = [chunk if self._is_consistent(chunk) else None for chunk in parsed_chunks]
            if all(consistent_chunks):
                break
            parsed_chunks = self._parse_missing_chunks(consistent_chunks)
        self._parsed_chunks = [chunk for chunk in consistent_chunks if chunk]

    def find_file_periods(self) -> pl.DataFrame:
        if not self._fingerprints:
            return pl.DataFrame()
        chunk_periods = pl.concat(fingerprints.file_periods for fingerprints in self._fingerprints)
        return overlaps.merge_periods(chunk_periods, overlaps.ORIGIN_COLUMNS)

    def sample_fingerprints(self, file_periods: pl.DataFrame) -> pl.DataFrame:
        return pl.concat(self._pool.map(partial(_sample_fingerprints, file_periods), self._make_fingerprint_readers()))

    def partition_fingerprints(self) -> overlaps.FingerprintMapper:
        partition_chunk = partial(_partition_fingerprints, self._scratch, self._shard_count)
        self._partitioned_fingerprints = list(self._pool.map(partition_chunk, self._make_fingerprint_readers()))
        readers = self._scratch.make_readers(self._partitioned_fingerprints)
        return lambda function: self._pool.map(partial(_apply_to_partition, function), readers)

    def drop_duplicates(self, duplicates: pl.DataFrame | None) -> None:
        """Parse the chunks that contain `duplicates` again, because their spilled rows do not record their files."""
        self._scratch.remove_files(self._partitioned_fingerprints)
        self._scratch.remove_files([fingerprints.spill_file for fingerprints in self._fingerprints])
        if duplicates is None:
            return

        duplicates = duplicates.select("chunk_id", FILE_CODE_COLUMN, "row_hash")
        duplicates_by_id = duplicates.partition_by("chunk_id", as_dict=True, include_key=False)
        duplicates_by_chunk = [duplicates_by_id.get((fingerprints.chunk_id,)) for fingerprints in self._fingerprints]
        tasks = (
            (chunk, chunk_duplicates)
            for chunk, chunk_duplicates in zip(self._iter_chunks(), duplicates_by_chunk, strict=True)
            if chunk_duplicates is not None
        )
        parse_chunk = partial(self._parser.parse_without_duplicates, self._decisions)
        results = self._pool.map(parse_chunk, tasks, self._max_pending)
        for index, chunk_duplicates in enumerate(duplicates_by_chunk):
            if chunk_duplicates is not None:
                self._parsed_chunks[index] = next(results)

    def apply_step(self, step: GroupStep, remaining_steps: Sequence[GroupStep]) -> None:
        input_chunks = self._step_results[-1] if self._step_results else self._parsed_chunks
        spill_files = [chunk.pending_rows for chunk in input_chunks if chunk.pending_rows]
        if not spill_files:
            return
        processor = ChunkProcessor(self._scratch, self._shard_count, remaining_steps)
        export = replace(self.export, table_sources=[])  # a source may hold a data frame, which must not be pickled
        export_row_count = sum(chunk.row_count for chunk in self._parsed_chunks)
        apply_step = partial(processor.apply_step, step, export, export_row_count)
        results = self._pool.map(apply_step, self._scratch.make_readers(spill_files))
        self._step_results.append(list(track_progress(results, "Matching rows across chunks", self._shard_count)))
        self._scratch.remove_files(spill_files)

    def finalize_chunks(self) -> RowBatch:
        """Merge the schemas and statistics. The tasks have already finalized each row after its last step."""
        batch = RowBatch.merge_statistics([chunk.statistics for chunk in self._all_chunks])
        empty_table = pl.concat([rows.empty_table for rows in self.finalized_rows], how="diagonal_relaxed")
        batch.table = empty_table.cast({"event": pl.Enum(sorted(self.count_raw_event_names()))})
        return batch

    def count_raw_event_names(self) -> Counter[str]:
        return sum((rows.raw_name_counts for rows in self.finalized_rows), Counter())

    def compute_time_span(self) -> int:
        return self.count_daily_events().select(pl.max("last") - pl.min("first")).item() or 0

    def count_daily_events(self) -> pl.DataFrame:
        """Return `count_daily_volume` of all finalized rows."""
        daily_volumes = pl.concat(rows.daily_volume for rows in self.finalized_rows)
        return daily_volumes.group_by("day").agg(pl.sum("events"), pl.min("first"), pl.max("last")).sort("day")

    def _iter_chunks(self) -> Iterator[Export]:
        return self.export.iter_chunks(self._rows_per_chunk)

    def _is_consistent(self, chunk: SpilledChunk | None) -> bool:
        return chunk is not None and chunk.statistics.decisions.is_consistent_with(self._decisions)

    def _parse_missing_chunks(self, parsed_chunks: list[SpilledChunk | None]) -> list[SpilledChunk | None]:
        """Return `parsed_chunks` with each None replaced by the result of parsing with the global decisions."""
        tasks = (chunk for chunk, result in zip(self._iter_chunks(), parsed_chunks, strict=True) if result is None)
        results = self._pool.map(partial(self._parser.parse_chunk, self._decisions), tasks, self._max_pending)
        return [chunk or next(results) for chunk in parsed_chunks]

    def _make_fingerprint_readers(self) -> list[PartitionReader]:
        return [self._scratch.make_reader(fingerprints.spill_file) for fingerprints in self._fingerprints]


def _sample_fingerprints(file_periods: pl.DataFrame, read_fingerprints: PartitionReader) -> pl.DataFrame:
    return read_fingerprints().filter(overlaps.is_sampled(pl.col("second"), file_periods))


def _partition_fingerprints(
    scratch: ScratchDirectory, partition_count: int, read_fingerprints: PartitionReader
) -> SpillFile:
    return scratch.write_hash_partitions(read_fingerprints(), ["row_hash"], partition_count)


def _apply_to_partition(function: overlaps.PartitionFunction, read_partition: PartitionReader) -> pl.DataFrame:
    return function(read_partition())
