"""Measure the decoded size of Parquet and Avro files before their rows are loaded, and apply its limit."""

import os
import zlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from clickheat.data.ingest.limits import check_decoded_size

AVRO_SYNC_MARKER_BYTES = 16
AVRO_DEFLATE_ENTRY = b"avro.codec\x0edeflate"  # of the header's metadata; Snappy cannot reach the maximum ratio
INFLATE_BLOCK_BYTES = 1 << 14


def check_parquet_file(origin: object, path_or_content: Path | bytes) -> None:
    """Apply `check_parquet_metadata` to a local file or its content. Polars reports any damage."""
    import pyarrow.parquet

    open_stream = pyarrow.OSFile if isinstance(path_or_content, Path) else pyarrow.BufferReader
    with suppress(pyarrow.ArrowException, OSError), open_stream(os.fspath(path_or_content)) as stream:
        check_parquet_metadata(origin, pyarrow.parquet.read_metadata(stream), stream.size())


def check_parquet_metadata(origin: object, metadata: Any, file_bytes: int) -> None:
    """Raise an error if the sizes in `metadata`, a `pyarrow.parquet.FileMetaData`, exceed the limit."""
    row_groups = [metadata.row_group(index) for index in range(metadata.num_row_groups)]
    row_count = sum(row_group.num_rows for row_group in row_groups)
    decoded_bytes = sum(row_group.total_byte_size for row_group in row_groups)
    check_decoded_size(origin, row_count, decoded_bytes, file_bytes)


def check_avro_content(origin: object, content: bytes) -> None:
    """Raise an error once the blocks of the Avro file `content` exceed the limit. Polars reports any damage."""
    sync_marker = content[-AVRO_SYNC_MARKER_BYTES:]
    header, *blocks = content.split(sync_marker) if sync_marker else [b""]
    row_count = 0
    decoded_bytes = 0
    for block in blocks:
        block_row_count, offset = _read_varint(block, 0)
        _, offset = _read_varint(block, offset)
        row_count += block_row_count
        for byte_count in _iter_inflated_sizes(block[offset:]) if AVRO_DEFLATE_ENTRY in header else [len(block)]:
            decoded_bytes += byte_count
            check_decoded_size(origin, row_count, decoded_bytes, len(content))


def _read_varint(data: bytes, offset: int) -> tuple[int, int]:
    """Return the non-negative zigzag integer at `offset` in `data`, and the offset after it."""
    value = 0
    for index, byte in enumerate(data[offset : offset + 10]):
        value |= (byte & 0x7F) << (7 * index)
        if byte < 0x80:
            return value >> 1, offset + index + 1
    return 0, len(data)


def _iter_inflated_sizes(data: bytes) -> Iterator[int]:
    """Yield the decompressed size of each successive part of the deflate stream `data`, up to any damage."""
    decompressor = zlib.decompressobj(-zlib.MAX_WBITS)
    try:
        for offset in range(0, len(data), INFLATE_BLOCK_BYTES):
            yield len(decompressor.decompress(data[offset : offset + INFLATE_BLOCK_BYTES]))
    except zlib.error:
        return
