"""The tasks that `SpilledChunkStore` runs on a pool. Each applies one stage to one chunk and spills the result."""

import secrets
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import polars as pl

from clickheat.data.ingest import overlaps
from clickheat.data.ingest.batches import RowBatch
from clickheat.data.ingest.cleaning import count_event_names
from clickheat.data.ingest.export import Export
from clickheat.data.ingest.parsing.date_order import AmbiguousDateError
from clickheat.data.ingest.parsing.decisions import ParsingDecisions
from clickheat.data.ingest.stages import GroupStep, finalize_rows, parse_rows
from clickheat.data.shards.scratch import PartitionReader, ScratchDirectory, SpillFile
from clickheat.data.timeline.days import count_daily_volume


class SpilledFingerprints(NamedTuple):
    """The row fingerprints of one chunk, for overlap detection."""

    chunk_id: int  # also a column of `spill_file`
    file_periods: pl.DataFrame
    spill_file: SpillFile


class FinalizedRows(NamedTuple):
    """Rows that have passed every stage, partitioned by user, with their statistics."""

    spill_file: SpillFile
    empty_table: pl.DataFrame  # has the schema of the rows, with `event` as String
    raw_name_counts: Counter[str]
    daily_volume: pl.DataFrame


class SpilledChunk(NamedTuple):
    """The result of one task. Rows that no remaining step applies to are finalized early, which saves passes."""

    statistics: RowBatch  # has no rows
    row_count: int  # before finalization
    pending_rows: SpillFile | None  # partitioned for the next step
    finalized_rows: FinalizedRows | None
    fingerprints: SpilledFingerprints | None = None  # set by parsing, if the export has multiple files


@dataclass(frozen=True)
class ChunkProcessor:
    """Applies a stage and spills the rows for `remaining_steps`. It is pickled and sent to the workers."""

    scratch: ScratchDirectory
    shard_count: int
    remaining_steps: Sequence[GroupStep]

    def parse_chunk(self, decisions: ParsingDecisions | None, chunk: Export) -> SpilledChunk | None:
        """Parse `chunk`. Return None if its date order is ambiguous and the global `decisions` are not known yet."""
        try:
            batch = parse_rows(chunk, decisions)
        except AmbiguousDateError:
            if decisions:
                raise
            return None
        fingerprints = self._spill_fingerprints(batch.table)
        overlaps.drop_duplicates(batch, None)
        return self._spill_batch(batch, chunk)._replace(fingerprints=fingerprints)

    def parse_without_duplicates(self, decisions: ParsingDecisions, task: tuple[Export, pl.DataFrame]) -> SpilledChunk:
        """Parse a chunk again and drop its duplicates. `task` is the chunk and the fingerprints of its duplicates."""
        chunk, duplicates = task
        batch = parse_rows(chunk, decisions)
        overlaps.drop_duplicates(batch, duplicates)
        return self._spill_batch(batch, chunk)

    def apply_step(
        self, step: GroupStep, export: Export, export_row_count: int, read_partition: PartitionReader
    ) -> SpilledChunk:
        """Apply `step` to the rows that `read_partition` loads."""
        batch = RowBatch(read_partition(), export_row_count=export_row_count)
        step.apply(batch, export)
        return self._spill_batch(batch, export)

    def _spill_fingerprints(self, table: pl.DataFrame) -> SpilledFingerprints | None:
        if not all(name in table for name in overlaps.ORIGIN_COLUMNS):
            return None
        chunk_id = secrets.randbits(62)
        fingerprints = overlaps.compute_fingerprints(table).with_columns(chunk_id=pl.lit(chunk_id, pl.Int64))
        spill_file = self.scratch.write_partitions([fingerprints])
        return SpilledFingerprints(chunk_id, overlaps.find_file_periods(table), spill_file)

    def _spill_batch(self, batch: RowBatch, export: Export) -> SpilledChunk:
        row_count = len(batch.table)
        pending_rows = self._spill_pending_rows(batch)
        finalized_rows = None
        if pending_rows is None or not batch.table.is_empty():
            finalized_rows = self._spill_finalized_rows(batch, export)
        return SpilledChunk(replace(batch, table=pl.DataFrame()), row_count, pending_rows, finalized_rows)

    def _spill_pending_rows(self, batch: RowBatch) -> SpillFile | None:
        """Move the rows with a key for any remaining step from `batch` to a file, partitioned for the next step."""
        table = batch.table
        key_columns = [name for step in self.remaining_steps for name in step.key_columns if name in table]
        if not key_columns:
            return None
        pending_mask = table.select(pl.any_horizontal(pl.col(name).is_not_null() for name in key_columns)).to_series()
        if not pending_mask.any():
            return None
        next_step = self.remaining_steps[0]
        batch.table = table.filter(~pending_mask)
        return self.scratch.write_hash_partitions(table.filter(pending_mask), next_step.key_columns, self.shard_count)

    def _spill_finalized_rows(self, batch: RowBatch, export: Export) -> FinalizedRows:
        finalize_rows(batch, export)
        table = batch.table
        return FinalizedRows(
            spill_file=self.scratch.write_hash_partitions(table, ["user"], self.shard_count),
            empty_table=table.clear().cast({"event": pl.String}),
            raw_name_counts=count_event_names(table["event"]),
            daily_volume=count_daily_volume(table["time"]),
        )
