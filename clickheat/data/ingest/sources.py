"""`InputFile`: open a local file, a URL or a member of an archive, and read it in blocks of bounded size."""

import io
import lzma
import mmap
import os
import posixpath
import re
import tarfile
import tempfile
import uuid
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from pathlib import Path, PurePath
from typing import IO, Self

import numpy as np
import polars as pl

from clickheat.core.errors import ClickheatError
from clickheat.core.urls import open_file_system
from clickheat.data.ingest.drop_reasons import LINE_TOO_LONG
from clickheat.data.ingest.limits import check_compression_ratio, limit_blank_lines
from clickheat.data.ingest.privacy import redact_text
from clickheat.data.ingest.unreadable_rows import count_long_line_texts

MAX_LINE_BYTES = 1 << 20  # a longer line is dropped from JSON lines and access logs, and is an error in a table
LONG_LINE_EXCERPT_BYTES = 1 << 14  # of each end of a dropped line, which are searched for a purchase
BLOCK_BYTES = 16 << 20
SIZE_SAMPLE_BYTES = 1 << 18
TYPICAL_LINE_BYTES = 150
MAX_ERROR_DETAIL_LENGTH = 120

CODEC_BY_SUFFIX = {
    ".gz": "gzip",
    ".gzip": "gzip",
    ".tgz": "gzip",
    ".bz2": "bz2",
    ".zst": "zstd",
    ".br": "brotli",
    ".lz4": "lz4",
    ".xz": "xz",
    ".txz": "xz",
}
TAR_SUFFIXES = (".tar", ".tgz", ".txz")
PARQUET_SUFFIXES = (".parquet", ".pq")
PAGE_CODEC_SUFFIXES = (".sz", ".snappy")  # these follow a Parquet suffix, and name no stream codec
ARROW_SUFFIXES = (".arrow", ".feather", ".ipc", ".arrows")
AVRO_SUFFIXES = (".avro",)
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods")
ZIP_ENCRYPTED_FLAG = 1
DECOMPRESSION_ERRORS = (EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, tarfile.TarError, NotImplementedError)

# Columns that identify the file of a row. The leading space prevents a collision with an attribute name.
FILE_CODE_COLUMN = " file"
DIRECTORY_CODE_COLUMN = " directory"

type OriginCodes = dict[str, int | np.ndarray]  # one of those columns -> the code of all rows, or of each row


@dataclass(frozen=True)
class InputFile:
    """A local or remote file, a member of an archive, or an in-memory chunk of one of these."""

    path: Path | str  # a string is an fsspec URL
    member: str = ""  # the path inside a zip or tar archive
    archive_cache_key: str = ""  # unique to each listing of an archive, so that a rewritten archive is opened again
    chunk_content: bytes | None = field(default=None, repr=False)  # if set, it is read instead of the file

    def __str__(self) -> str:
        return f"{self.path}/{self.member}" if self.member else str(self.path)

    @cached_property
    def suffixes(self) -> list[str]:
        """The suffixes in lower case, or one empty string if there are none."""
        return [suffix.lower() for suffix in PurePath(str(self)).suffixes] or [""]

    @cached_property
    def name(self) -> str:
        """The last component of the path."""
        return PurePath(str(self)).name

    @property
    def format_suffix(self) -> str:
        """The suffix of the decompressed file, such as `.csv` for `day.csv.gz`."""
        *leading_suffixes, last_suffix = self.suffixes
        has_codec_suffix = last_suffix in CODEC_BY_SUFFIX or last_suffix in PAGE_CODEC_SUFFIXES
        if leading_suffixes and has_codec_suffix and last_suffix not in TAR_SUFFIXES:
            return leading_suffixes[-1]
        return last_suffix

    @property
    def codec(self) -> str | None:
        """The compression codec that the last suffix indicates, if any."""
        return CODEC_BY_SUFFIX.get(self.suffixes[-1])

    @property
    def is_binary(self) -> bool:
        """Whether the suffix indicates a binary table format."""
        return self.format_suffix in (*PARQUET_SUFFIXES, *ARROW_SUFFIXES, *AVRO_SUFFIXES, *WORKBOOK_SUFFIXES)

    @property
    def is_archive(self) -> bool:
        """Whether the suffix indicates a zip or tar archive."""
        return self.format_suffix in TAR_SUFFIXES or self.suffixes[-1] == ".zip"

    @property
    def _is_zip_member(self) -> bool:
        return bool(self.member) and str(self.path).lower().endswith(".zip")

    def list_members(self) -> list["InputFile"]:
        """Return the files in this archive, sorted by path."""
        cache_key = uuid.uuid4().hex
        with translate_read_errors(self):
            if self.format_suffix in TAR_SUFFIXES:
                names = list(_extract_tar(self.path, cache_key))
            else:
                names = [
                    member.filename for member in _open_zip(self.path, cache_key).infolist() if not member.is_dir()
                ]
        return [InputFile(self.path, name, cache_key) for name in sorted(names)]

    @contextmanager
    def open(self, decompress: bool = True) -> Iterator[IO[bytes]]:
        """Open the file as a binary stream. If `decompress` is true, apply the codec that its suffix indicates."""
        if self.chunk_content is not None:
            yield io.BytesIO(self.chunk_content)
            return
        with ExitStack() as stack:
            stream: IO[bytes]
            if self._is_zip_member:
                stream = stack.enter_context(_open_zip(self.path, self.archive_cache_key).open(self.member))
            elif self.member:
                import pyarrow

                stream = pyarrow.BufferReader(_extract_tar(self.path, self.archive_cache_key)[self.member])
            elif isinstance(self.path, str):
                import fsspec

                stream = stack.enter_context(fsspec.open(self.path, expand=False))
            else:
                stream = stack.enter_context(self.path.open("rb"))
            if decompress and self.codec:
                stream = stack.enter_context(_decompress_stream(stream, self.codec))
            yield stream

    def get_path_or_content(self, decompress: bool = True) -> Path | bytes:
        """Return the local path if a library can read the file directly, or else the file's content."""
        needs_extraction = self.member or (decompress and self.codec)
        if isinstance(self.path, Path) and self.chunk_content is None and not needs_extraction:
            return self.path.absolute()
        return b"".join(self.iter_bytes(decompress))

    def iter_bytes(self, decompress: bool = True) -> Iterator[bytes]:
        """Yield the content in blocks of `MAX_LINE_BYTES`. Raise an error past `MAX_COMPRESSION_RATIO`."""
        codec = self.codec if decompress and self.chunk_content is None else None
        with self.open(decompress=False) as stored_stream:
            stream = _decompress_stream(stored_stream, codec) if codec else stored_stream
            byte_count = 0
            while data := stream.read(MAX_LINE_BYTES):
                byte_count += len(data)
                check_compression_ratio(self, byte_count, stored_stream.tell())
                yield data

    def read_head(self) -> str:
        """Return the first `MAX_LINE_BYTES` bytes as text, for format detection."""
        with self.open() as stream:
            return stream.read(MAX_LINE_BYTES).decode("utf-8-sig", errors="replace")

    def estimate_size(self) -> tuple[int, int]:
        """Return the approximate line count and byte count of the decompressed file.

        A line longer than `TYPICAL_LINE_BYTES` counts as several lines, because it needs more memory.
        """
        with self.open() as stream:
            sample = stream.read(SIZE_SAMPLE_BYTES)
        if self.chunk_content is not None:
            byte_count = len(self.chunk_content)
        elif len(sample) < SIZE_SAMPLE_BYTES:
            byte_count = len(sample)
        else:
            byte_count = self._get_stored_size()
            if self.codec:  # assume the compression ratio that zlib achieves on the sample
                byte_count = byte_count * len(sample) // len(zlib.compress(sample))
        line_count = byte_count * sample.count(b"\n") // max(len(sample), 1)
        return max(line_count, byte_count // TYPICAL_LINE_BYTES, 1), byte_count

    def _get_stored_size(self) -> int:
        """Return the size in bytes before `codec` is applied."""
        if self._is_zip_member:
            return _open_zip(self.path, self.archive_cache_key).getinfo(self.member).file_size
        with self.open(decompress=False) as stream:
            return stream.seek(0, os.SEEK_END)

    def iter_chunks(
        self, lines_per_chunk: int, dropped_row_counts: Counter[str], quote_character: str | None = None
    ) -> Iterator[Self]:
        """Yield in-memory chunks of about `lines_per_chunk` lines, counting overlong lines in `dropped_row_counts`.

        If `quote_character` is set, no chunk ends inside a quoted field.
        """
        line_count, byte_count = self.estimate_size()
        chunk_bytes = byte_count * lines_per_chunk // line_count
        buffer = bytearray()
        quote_count = 0
        for block in self.iter_blocks(dropped_row_counts, chunk_bytes // 8):
            # An open quote postpones the split. At twice the chunk size, the quote is assumed to be unmatched.
            has_open_quote = quote_count % 2 == 1
            is_full = len(buffer) >= chunk_bytes * (2 if has_open_quote else 0.9)
            # An unterminated last line stays with the preceding lines, which are needed to detect truncation.
            if is_full and block.endswith(b"\n"):
                yield replace(self, chunk_content=bytes(buffer))
                buffer = bytearray()
                quote_count = 0
            buffer += block
            if quote_character:
                quote_count += block.count(quote_character.encode())
        if buffer.strip():
            yield replace(self, chunk_content=bytes(buffer))

    def iter_blocks(self, dropped_row_counts: Counter[str], min_block_bytes: int = BLOCK_BYTES) -> Iterator[bytes]:
        """Yield blocks of complete lines, each of about `min_block_bytes` or more, except the last.

        A line longer than `MAX_LINE_BYTES` is counted in `dropped_row_counts` and skipped without being buffered.
        """
        segments: list[bytes] = []
        block_bytes = 0
        partial_line = b""
        skipped_line_start: bytes | None = None  # while it is set, `partial_line` is only the end of the line
        for data in limit_blank_lines(self, self.iter_bytes()):
            first_line_end = data.find(b"\n") + 1
            last_line_end = data.rfind(b"\n") + 1
            partial_line += data[: first_line_end or None]
            if skipped_line_start is None and len(partial_line) > MAX_LINE_BYTES:
                dropped_row_counts[LINE_TOO_LONG] += 1
                skipped_line_start = partial_line[:LONG_LINE_EXCERPT_BYTES]
            if skipped_line_start is not None:
                partial_line = partial_line[-LONG_LINE_EXCERPT_BYTES:]
            if not first_line_end:
                continue
            if skipped_line_start is not None:
                count_long_line_texts(skipped_line_start + partial_line, dropped_row_counts)
                skipped_line_start = None
                partial_line = b""
            segments += [partial_line, data[first_line_end:last_line_end]]
            block_bytes += last_line_end
            partial_line = data[last_line_end:]
            if block_bytes >= min_block_bytes:
                yield b"".join(segments)
                segments = []
                block_bytes = 0
        if skipped_line_start is not None:
            count_long_line_texts(skipped_line_start + partial_line, dropped_row_counts)
            partial_line = b""
        yield b"".join([*segments, partial_line])


def add_origin_columns(table: pl.DataFrame, origin_codes: OriginCodes) -> pl.DataFrame:
    """Return `table` with a column for each entry of `origin_codes`."""
    return table.with_columns(pl.lit(code, pl.UInt32).alias(column) for column, code in origin_codes.items())


def _decompress_stream(stream: IO[bytes], codec: str) -> IO[bytes]:
    if codec == "xz":
        return lzma.LZMAFile(stream)
    import pyarrow

    return pyarrow.CompressedInputStream(stream, codec)


def check_zip_archive(origin: object, archive: zipfile.ZipFile) -> None:
    """Raise an error if `archive` is encrypted or exceeds the maximum compression ratio."""
    members = archive.infolist()
    if any(member.flag_bits & ZIP_ENCRYPTED_FLAG for member in members):
        raise ClickheatError(f"{origin} is protected by a password. Extract it first.")
    decompressed_bytes = sum(member.file_size for member in members)
    check_compression_ratio(origin, decompressed_bytes, sum(member.compress_size for member in members))


@lru_cache(maxsize=2)
def _open_zip(path: Path | str, cache_key: str) -> zipfile.ZipFile:
    """Open the zip archive at `path`, so that its members share one parsed index. Only the cache uses `cache_key`."""
    if isinstance(path, str):
        file_system, location = open_file_system(path)
        archive = zipfile.ZipFile(file_system.open(location))
    else:
        archive = zipfile.ZipFile(path)
    check_zip_archive(path, archive)
    return archive


@lru_cache(maxsize=2)
def _extract_tar(path: Path | str, cache_key: str) -> dict[str, memoryview]:
    """Map each member name of the tar archive at `path` to its content. `cache_key` is used only by the cache.

    A compressed archive does not support seeking. It is decompressed once, to a memory-mapped anonymous file in the
    system's temporary directory, which is deleted when the result is released.
    """
    with tempfile.TemporaryFile() as decompressed_file:
        decompressed_file.writelines(InputFile(path).iter_bytes())
        decompressed_file.seek(0)
        with tarfile.open(fileobj=decompressed_file, mode="r:") as archive:
            members = [member for member in archive if member.isfile()]
        content = memoryview(mmap.mmap(decompressed_file.fileno(), 0, access=mmap.ACCESS_READ))
    return {
        posixpath.normpath(member.name): content[member.offset_data : member.offset_data + member.size]
        for member in members
    }


@contextmanager
def translate_read_errors(origin: object) -> Iterator[None]:
    """Convert I/O, decompression and Polars errors to a `ClickheatError` that names `origin`."""
    try:
        yield
    except (OSError, *DECOMPRESSION_ERRORS, pl.exceptions.PolarsError) as error:
        detail = str(getattr(error, "strerror", None) or error)
        if "utf-8" in detail.lower() or "utf8" in detail.lower():
            raise ClickheatError(f"{origin} is not UTF-8 text. Save it with the UTF-8 encoding.") from None
        if re.match("could not parse|CSV malformed", detail):
            detail = "a quotation mark is never closed, or occurs inside an unquoted field"
        # Polars includes file content in its messages, which may be personal data.
        detail = re.split(r"[\n`]", detail)[0][:MAX_ERROR_DETAIL_LENGTH]
        detail = redact_text(detail).rstrip(". ")
        raise ClickheatError(
            f"{origin} cannot be read: {detail}. If it is damaged or truncated, export or copy it again."
        ) from None
