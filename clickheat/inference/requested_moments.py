"""Read the table of moments that `--at` names, and distribute it over the shards."""

from collections.abc import Iterator, Sequence

import numpy as np
import polars as pl

from clickheat.data.ingest.containers.table_sources import TableSource
from clickheat.data.ingest.side_tables import read_source_moments
from clickheat.data.shards.shards import PartitionLoader, Shards

ROW_INDEX_COLUMN = "row"  # a moment's position in the user's table
TIME_SAMPLE_SIZE = 1000  # per chunk, for estimating the median


def partition_moments(
    sources: Sequence[TableSource], shards: Shards
) -> tuple[Sequence[PartitionLoader] | None, int | None]:
    """Return each shard's part of the moments in `sources`, and their median time. Both are None without `sources`."""
    if not sources:
        return None, None
    sampled_times: list[int] = []

    def read_chunks() -> Iterator[pl.DataFrame]:
        row_count = 0
        for source in sources:
            for chunk in shards.split_source(source):
                moments = read_source_moments(chunk, shards.metadata.plan)
                sampled_times.extend(moments["time"].to_physical().gather_every(len(moments) // TIME_SAMPLE_SIZE + 1))
                row_index = pl.int_range(row_count, row_count + len(moments), eager=True)
                yield moments.with_columns(row_index.alias(ROW_INDEX_COLUMN))
                row_count += len(moments)

    partitions = shards.partition_table(read_chunks())
    return partitions, int(np.median(sampled_times)) if sampled_times else None
