"""Temporary files that hold partitioned tables.

Each task writes one spill file with one byte range per partition. A partition is loaded by reading its byte range from
every file. The files take about 17 bytes per event of the simulated shop.
"""

import io
import tempfile
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl

from clickheat.core.errors import ClickheatError
from clickheat.core.temporary import PREFIX, open_temporary_directory
from clickheat.core.urls import is_url, open_file_system
from clickheat.data.ingest.parsing.series import cast_to_enum

PARTITION_HASH_SEED = 0x5EED  # differs from the seeds of user sampling, so that samples are independent of shards
# A String column is dictionary-encoded if each value occurs at least this often per partition on average. Every
# partition stores the complete dictionary.
MIN_ROWS_PER_CATEGORY = 50
SAMPLE_ROWS_PER_CATEGORY = 4  # sizes the sample from which the number of distinct values is estimated


class SpillFile(NamedTuple):
    """A temporary file with one Arrow IPC stream per partition."""

    path: str
    offsets: np.ndarray  # partition i is the byte range offsets[i]:offsets[i + 1]
    is_dictionary_encoded: bool = False  # whether Enum columns are decoded to String on loading


@dataclass(frozen=True)
class PartitionReader:
    """A callable that loads one partition from multiple spill files. It holds no data, so it is cheap to pickle."""

    scratch: "ScratchDirectory"
    paths: list[str]
    start_offsets: list[int]
    end_offsets: list[int]
    is_dictionary_encoded: bool

    def __call__(self) -> pl.DataFrame:
        with self.scratch.translate_errors():
            file_system, _ = open_file_system(self.scratch.url)
            buffers = file_system.cat_ranges(self.paths, self.start_offsets, self.end_offsets, on_error="raise")
        tables = map(pl.read_ipc_stream, buffers)
        if self.is_dictionary_encoded:
            tables = map(_decode_text_columns, tables)
        return pl.concat(tables, how="diagonal_relaxed", rechunk=True)


@dataclass(frozen=True)
class ScratchDirectory:
    """A directory for spill files, at a local path or an fsspec URL."""

    url: str

    def write_partitions(self, partitions: Iterable[pl.DataFrame]) -> SpillFile:
        """Write `partitions` to a new file. The name is random, so a retried task never overwrites another's output."""
        file_system, directory = open_file_system(self.url)
        path = f"{directory}/{uuid.uuid4().hex}"
        offsets = [0]
        with self.translate_errors(), file_system.open(path, "wb") as file:
            for partition in partitions:
                buffer = io.BytesIO()
                partition.write_ipc_stream(buffer, compression="lz4")
                byte_count = file.write(buffer.getbuffer())
                offsets.append(offsets[-1] + byte_count)
        return SpillFile(path, np.array(offsets))

    def write_hash_partitions(self, table: pl.DataFrame, key_columns: Sequence[str], partition_count: int) -> SpillFile:
        """Write `table` to a new file, partitioned by the hash of each row's first non-null value in `key_columns`."""
        partition_indices = _assign_partitions(table, key_columns, partition_count)
        partition_sizes = np.bincount(partition_indices, minlength=partition_count)
        sorted_row_indices = np.argsort(partition_indices, kind="stable")
        row_indices_by_partition = np.split(sorted_row_indices, np.cumsum(partition_sizes)[:-1])

        max_category_count = len(table) // partition_count // MIN_ROWS_PER_CATEGORY
        table = _encode_text_columns(table.cast({pl.Categorical: pl.String}), max_category_count)
        spill_file = self.write_partitions(table[row_indices] for row_indices in row_indices_by_partition)
        return spill_file._replace(is_dictionary_encoded=True)

    def make_readers(self, spill_files: Sequence[SpillFile]) -> list[PartitionReader]:
        """Return one reader per partition. All `spill_files` must have the same partition count and encoding."""
        paths = [spill_file.path for spill_file in spill_files]
        offsets = np.array([spill_file.offsets for spill_file in spill_files])  # (files, partitions + 1)
        return [
            PartitionReader(self, paths, start_offsets, end_offsets, spill_files[0].is_dictionary_encoded)
            for start_offsets, end_offsets in pairwise(offsets.T.tolist())
        ]

    def make_reader(self, spill_file: SpillFile) -> PartitionReader:
        """Return the reader of a `spill_file` that has a single partition."""
        (reader,) = self.make_readers([spill_file])
        return reader

    def remove_files(self, spill_files: Sequence[SpillFile]) -> None:
        """Delete `spill_files`."""
        with self.translate_errors():
            file_system, _ = open_file_system(self.url)
            for spill_file in spill_files:
                file_system.rm_file(spill_file.path)

    @contextmanager
    def translate_errors(self) -> Iterator[None]:
        """Re-raise an `OSError` as a `ClickheatError` that names --scratch."""
        try:
            yield
        except OSError as error:
            parent_directory = self.url.rpartition("/")[0]
            raise ClickheatError(
                f"Cannot store temporary files in {parent_directory}: {error.strerror or error}. Set --scratch to a "
                "directory that has space for a copy of the events and is accessible to every worker."
            ) from None


def _assign_partitions(table: pl.DataFrame, key_columns: Sequence[str], partition_count: int) -> np.ndarray:
    """Return the partition index of each row of `table`. Rows with a null key are distributed round-robin."""
    keys = [pl.col(name).cast(pl.String) for name in key_columns if name in table.columns]
    key = pl.coalesce(keys or [pl.lit(None, pl.String)])
    row_index = pl.int_range(pl.len(), dtype=pl.UInt64)
    hash_value = pl.when(key.is_null()).then(row_index).otherwise(key.hash(PARTITION_HASH_SEED))
    partition_indices = table.select((hash_value % partition_count).cast(pl.UInt16)).to_series().to_numpy()
    return partition_indices[: len(table)]  # a literal key can yield one value for an empty table


def _encode_text_columns(table: pl.DataFrame, max_category_count: int) -> pl.DataFrame:
    """Cast the String columns with at most about `max_category_count` distinct values to Enum.

    An Enum column is written and read twice as fast.
    """
    stride = len(table) // (SAMPLE_ROWS_PER_CATEGORY * max_category_count + 1) + 1
    sample = table.select(pl.col(pl.String)).gather_every(stride)
    column_names = [values.name for values in sample if values.n_unique() <= max_category_count]
    return table.with_columns(cast_to_enum(table[name]) for name in column_names)


def _decode_text_columns(table: pl.DataFrame) -> pl.DataFrame:
    return table.with_columns(
        dtype.categories.gather(table[name].to_physical()).alias(name)
        for name, dtype in table.schema.items()
        if isinstance(dtype, pl.Enum)
    )


@contextmanager
def open_scratch_directory(parent: str | Path | None) -> Iterator[ScratchDirectory]:
    """Create a hidden directory in `parent`, and delete it on exit, including after an exception.

    `parent` is a path or an fsspec URL, and defaults to the temporary directory of the system.
    """
    if is_url(parent):
        yield from _use_remote_directory(str(parent))
        return
    parent_path = Path(parent or tempfile.gettempdir()).expanduser().absolute()
    with ExitStack() as stack:
        with ScratchDirectory(str(parent_path)).translate_errors():
            directory = stack.enter_context(open_temporary_directory(parent_path))
        yield ScratchDirectory(str(directory))


def _use_remote_directory(parent_url: str) -> Iterator[ScratchDirectory]:
    scratch = ScratchDirectory(f"{parent_url.rstrip('/')}/{PREFIX}{uuid.uuid4().hex}")
    file_system, directory = open_file_system(scratch.url)
    with scratch.translate_errors():
        file_system.makedirs(directory)
    try:
        yield scratch
    finally:
        with suppress(FileNotFoundError):
            file_system.rm(directory, recursive=True)
