"""Read an export into `Events`. Every input row is either kept, or counted under a drop reason.

`read_export` is the only sequence of stages. Its `ChunkStore` determines whether the rows are one chunk in memory or
many chunks in temporary files.

>>> events = read(pl.DataFrame({"Visitor ID": [7, 7], "ts": [1729930445, 1729930481], "action": ["view", "Buy"]}))
>>> events.table["user"].to_list(), events.roles
(['7', '7'], {'Buy': 'purchase', 'view': 'view'})
"""

from typing import NamedTuple, Unpack

import polars as pl

from clickheat.core.durations import DAY
from clickheat.data.ingest import cleaning, overlaps
from clickheat.data.ingest.batches import RowBatch
from clickheat.data.ingest.chunk_store import ChunkStore, InMemoryChunkStore
from clickheat.data.ingest.events import Events, ReadPlan, Source, list_event_names
from clickheat.data.ingest.export import Export
from clickheat.data.ingest.metadata import build_events
from clickheat.data.ingest.parsing.times import make_relative_time_error
from clickheat.data.ingest.plan import allows_relative_times, has_latest_rules
from clickheat.data.ingest.stages import list_group_steps


class GlobalCorrections(NamedTuple):
    """The corrections that depend on row counts of the complete export, and are therefore applied last."""

    canonical_names: dict[str, str]  # raw event name -> canonical name
    valid_day_range: cleaning.DayRange | None = None  # None if there are no outlier times

    def correct_table(self, table: pl.DataFrame) -> pl.DataFrame:
        """Return `table` with canonical event names and without outlier times."""
        if self.valid_day_range:
            table = cleaning.filter_day_range(table, self.valid_day_range)
        return cleaning.rename_events(table, self.canonical_names)


def read(source: Source, **options: Unpack[ReadPlan]) -> Events:
    """Read files, directories, glob patterns, or a pandas or Polars frame into memory.

    `read(other_source, **events.plan)` reads another export in the same way as `events`.
    """
    if isinstance(source, Events):
        return source
    return read_in_memory(Export.open(source, options))


def read_in_memory(export: Export) -> Events:
    """Read and clean `export` as a single chunk."""
    events, _ = read_export(InMemoryChunkStore(export))
    return events


def read_export(store: ChunkStore) -> tuple[Events, GlobalCorrections]:
    """Read and clean `store.export`.

    If `store` keeps its rows in temporary files, the returned `Events` has metadata but no rows, and the returned
    corrections must be applied to the rows when they are loaded.
    """
    steps = list_group_steps(store.export)
    store.parse_chunks(steps)
    store.drop_duplicates(_find_duplicates_across_files(store))
    for index, step in enumerate(steps):
        store.apply_step(step, steps[index + 1 :])
    batch = store.finalize_chunks()
    _reject_relative_times(batch, store.export)
    corrections = _find_global_corrections(store, batch)
    batch.table = corrections.correct_table(batch.table)
    return build_events(batch, store.export), corrections


def _find_duplicates_across_files(store: ChunkStore) -> pl.DataFrame | None:
    """Return the fingerprints of the rows that overlapping files duplicate, or None if a cheaper test excludes any."""
    file_periods = store.find_file_periods()
    if not overlaps.has_overlap(file_periods):
        return None
    map_sample = overlaps.make_single_partition_mapper(store.sample_fingerprints(file_periods))
    if overlaps.find_duplicates(map_sample, file_periods).is_empty():
        return None
    return overlaps.find_duplicates(store.partition_fingerprints(), file_periods)


def _reject_relative_times(batch: RowBatch, export: Export) -> None:
    if batch.decisions.get_decision("time_origin") == "relative" and not allows_relative_times(export.plan):
        raise make_relative_time_error(export.origin, export.vendor.fields["time"][0])


def _find_global_corrections(store: ChunkStore, batch: RowBatch) -> GlobalCorrections:
    """Return the corrections for the finalized rows in `store`, and count the affected rows in `batch`."""
    canonical_names = cleaning.resolve_canonical_names(
        list_event_names(batch.table), store.count_raw_event_names, store.export.vendor, batch.changed_row_counts
    )
    if store.compute_time_span() < cleaning.MAX_DAYS_FROM_MEDIAN * DAY:
        return GlobalCorrections(canonical_names)
    export = store.export
    origin = (
        f"{export.origin} (column {export.vendor.fields['time'][0]!r})" if not export.is_access_log else export.origin
    )
    day_range = cleaning.find_valid_day_range(
        store.count_daily_events(), batch.dropped_row_counts, origin, has_latest_rules(export.plan)
    )
    return GlobalCorrections(canonical_names, day_range)
