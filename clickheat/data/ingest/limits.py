"""Limits that reject input whose cost is out of proportion to its size. docs/inputs.md lists them."""

from collections.abc import Iterable, Iterator

from clickheat.core.errors import ClickheatError

MAX_COLUMN_COUNT = 10_000  # as in BigQuery
MAX_BLANK_LINE_COUNT = 2_000_000  # a spreadsheet can append up to 1,048,576 empty rows
MAX_COMPRESSION_RATIO = 300
MAX_UNCHECKED_BYTES = 16 << 20  # smaller content may have any compression ratio
# Valid Parquet and Avro files can have large constant columns, and encode a repeated row in less than a bit.
MAX_UNCHECKED_DECODED_BYTES = 1 << 30
MIN_DECODED_ROW_BYTES = 32

BLANK_LINE_BYTES = b' \t\r,;|"{}[]'
BLOCK_SAMPLE_BYTES = 4096
MIN_BLANK_LINE_FRACTION = 0.9  # of a block, for its lines to count as blank


def check_column_count(origin: object, column_count: int) -> None:
    """Raise an error if `column_count` exceeds `MAX_COLUMN_COUNT`."""
    if column_count > MAX_COLUMN_COUNT:
        raise ClickheatError(
            f"{origin} has {column_count:,} columns or distinct JSON keys, and the limit is {MAX_COLUMN_COUNT:,}. "
            "Export only the columns that you need."
        )


def check_compression_ratio(origin: object, decompressed_bytes: int, compressed_bytes: int) -> None:
    """Raise an error if `decompressed_bytes` exceeds `compressed_bytes` by more than `MAX_COMPRESSION_RATIO`."""
    if decompressed_bytes > max(MAX_UNCHECKED_BYTES, MAX_COMPRESSION_RATIO * compressed_bytes):
        raise ClickheatError(
            f"{origin} expands to over {MAX_COMPRESSION_RATIO} times its compressed size, which is the limit. "
            "If its content is valid, decompress it first."
        )


def check_decoded_size(origin: object, row_count: int, decoded_bytes: int, file_bytes: int) -> None:
    """Raise an error if a Parquet or Avro file of `file_bytes` expands by more than `MAX_COMPRESSION_RATIO`."""
    decoded_bytes = max(decoded_bytes, MIN_DECODED_ROW_BYTES * row_count)
    if decoded_bytes > max(MAX_UNCHECKED_DECODED_BYTES, MAX_COMPRESSION_RATIO * file_bytes):
        raise ClickheatError(
            f"{origin} expands to over 1 GB and over {MAX_COMPRESSION_RATIO} times its size, which is the limit. "
            "If its content is valid, split it into smaller files."
        )


def limit_blank_lines(origin: object, blocks: Iterable[bytes]) -> Iterator[bytes]:
    """Yield `blocks`. Raise an error once those that are almost entirely blank exceed `MAX_BLANK_LINE_COUNT` lines.

    Only the start of each block is examined, so that valid input is read no slower.
    """
    blank_line_count = 0
    for block in blocks:
        sample_lines = block[:BLOCK_SAMPLE_BYTES].translate(None, BLANK_LINE_BYTES).split(b"\n")
        if sample_lines.count(b"") >= MIN_BLANK_LINE_FRACTION * len(sample_lines):
            blank_line_count += block.count(b"\n")
        if blank_line_count > MAX_BLANK_LINE_COUNT:
            raise ClickheatError(
                f"{origin} has over {MAX_BLANK_LINE_COUNT:,} blank lines, which is the limit. Remove them."
            )
        yield block
