"""Storage for the rows of an export between the stages of `reader.read_export`.

`InMemoryChunkStore` holds the export as one chunk. `shards.splitting.SpilledChunkStore` holds any number of chunks in
temporary files.
"""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence

import polars as pl

from clickheat.core.durations import DAY
from clickheat.data.ingest import overlaps
from clickheat.data.ingest.batches import RowBatch
from clickheat.data.ingest.cleaning import count_event_names
from clickheat.data.ingest.export import Export
from clickheat.data.ingest.stages import GroupStep, finalize_rows, parse_rows


class ChunkStore(ABC):
    """Holds the chunks of `export` and runs stages on them. The methods are declared in the order of their calls."""

    def __init__(self, export: Export) -> None:
        self.export = export

    @abstractmethod
    def parse_chunks(self, steps: Sequence[GroupStep]) -> None:
        """Run `parse_rows` on each chunk. `steps` are the group steps that follow, for which rows may be prepared."""

    @abstractmethod
    def find_file_periods(self) -> pl.DataFrame:
        """Return `overlaps.find_file_periods` of all rows."""

    @abstractmethod
    def sample_fingerprints(self, file_periods: pl.DataFrame) -> pl.DataFrame:
        """Return the fingerprints of the rows that `overlaps.is_sampled` selects for `file_periods`."""

    @abstractmethod
    def partition_fingerprints(self) -> overlaps.FingerprintMapper:
        """Partition the fingerprints of all rows by row hash, and return a function that maps over the partitions."""

    @abstractmethod
    def drop_duplicates(self, duplicates: pl.DataFrame | None) -> None:
        """Drop the rows that have a fingerprint in `duplicates`, and release the data kept for overlap detection."""

    @abstractmethod
    def apply_step(self, step: GroupStep, remaining_steps: Sequence[GroupStep]) -> None:
        """Run `step` on each group of rows. `remaining_steps` follow it."""

    @abstractmethod
    def finalize_chunks(self) -> RowBatch:
        """Complete `finalize_rows` for all rows, and return a batch with their combined schema and statistics.

        The table of that batch is empty unless the rows are in memory.
        """

    @abstractmethod
    def count_raw_event_names(self) -> Counter[str]:
        """Return the number of finalized rows with each raw event name."""

    @abstractmethod
    def compute_time_span(self) -> int:
        """Return the microseconds between the earliest and the latest finalized row, or 0 if there are no rows."""

    @abstractmethod
    def count_daily_events(self) -> pl.DataFrame:
        """Return the number of finalized `events` on each UTC `day`."""


class InMemoryChunkStore(ChunkStore):
    """Holds the complete export as a single chunk in memory."""

    def __init__(self, export: Export) -> None:
        super().__init__(export)
        self.batch = RowBatch()

    def parse_chunks(self, steps: Sequence[GroupStep]) -> None:
        self.batch = parse_rows(self.export)

    def find_file_periods(self) -> pl.DataFrame:
        return overlaps.find_file_periods(self.batch.table)

    def sample_fingerprints(self, file_periods: pl.DataFrame) -> pl.DataFrame:
        sample = self.batch.table.filter(overlaps.is_sampled(overlaps.EPOCH_SECOND, file_periods))
        return overlaps.compute_fingerprints(sample)

    def partition_fingerprints(self) -> overlaps.FingerprintMapper:
        return overlaps.make_single_partition_mapper(overlaps.compute_fingerprints(self.batch.table))

    def drop_duplicates(self, duplicates: pl.DataFrame | None) -> None:
        overlaps.drop_duplicates(self.batch, duplicates)
        self.batch.export_row_count = len(self.batch.table)

    def apply_step(self, step: GroupStep, remaining_steps: Sequence[GroupStep]) -> None:
        step.apply(self.batch, self.export)

    def finalize_chunks(self) -> RowBatch:
        finalize_rows(self.batch, self.export)
        return self.batch

    def count_raw_event_names(self) -> Counter[str]:
        return count_event_names(self.batch.table["event"])

    def compute_time_span(self) -> int:
        times_us = self.batch.table["time"].to_physical()
        return times_us.max() - times_us.min() if len(times_us) else 0  # type: ignore[operator, return-value]

    def count_daily_events(self) -> pl.DataFrame:
        days = self.batch.table["time"].to_physical() // DAY
        return days.alias("day").value_counts(name="events")
