"""Atomic writes: output is written to a temporary path beside its destination, and then renamed."""

import json
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any

import polars as pl

from clickheat.core.errors import ClickheatError
from clickheat.core.temporary import BACKUP_DIRECTORY_NAME, open_temporary_directory

CSV_TIME_FORMAT = "%Y-%m-%dT%H:%M:%S%.6f%:z"


@dataclass(frozen=True)
class OutputPath(os.PathLike[str]):
    """A path that an `OutputGuard` has authorized. The functions of this module overwrite no other path."""

    path: Path
    display_name: str  # the path as the user wrote it

    def __fspath__(self) -> str:
        return str(self.path)

    def __str__(self) -> str:
        return self.display_name


class _WriteError(ClickheatError):
    """The file system rejected a write."""


def resolve_local_path(path: str | os.PathLike[str]) -> Path:
    """Return `path` as an absolute path, with `~` expanded and symbolic links resolved. A URL is refused."""
    if re.match(r"[a-z][a-z0-9]+:/", os.fspath(path)):  # pathlib removes the second slash of a URL
        raise ClickheatError("--out cannot be a URL. Write to a disk, and copy the result from there.")
    return Path(os.path.expanduser(path)).resolve()


def _resolve_destination(output_path: str | os.PathLike[str]) -> Path:
    destination = resolve_local_path(output_path)
    if destination.exists() and not isinstance(output_path, OutputPath):
        raise ClickheatError(f"{destination} already exists, and is left alone. Remove it, or choose another name.")
    return destination


@contextmanager
def _open_temporary_path(destination: Path) -> Iterator[Path]:
    """Yield a path with the name of `destination`, in a temporary directory on the same file system."""
    try:
        with open_temporary_directory(destination.parent) as temporary_directory:
            yield temporary_directory / destination.name
    except (OSError, _WriteError) as error:
        # In nested writes, the message names the outermost destination and not a temporary file inside it.
        cause = error.__cause__ if isinstance(error, _WriteError) else error
        reason = getattr(cause, "strerror", None) or cause
        message = f"Could not write {destination}: {reason}. Free some space or choose another --out."
        raise _WriteError(message) from cause


@contextmanager
def write_file_atomically(output_path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a temporary path that is renamed to `output_path` if the block succeeds."""
    destination = _resolve_destination(output_path)
    with _open_temporary_path(destination) as temporary_path:
        yield temporary_path
        _copy_permissions(destination, temporary_path)
        temporary_path.replace(destination)


@contextmanager
def write_directory_atomically(output_path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a temporary directory that is renamed to `output_path` if the block succeeds."""
    destination = _resolve_destination(output_path)
    with _open_temporary_path(destination) as temporary_path:
        temporary_path.mkdir()
        yield temporary_path
        if destination.exists():
            _copy_permissions(destination, temporary_path)
            backup_directory = temporary_path.with_name(BACKUP_DIRECTORY_NAME)  # restored unless both renames succeed
            backup_directory.mkdir()
            destination.rename(backup_directory / destination.name)
        temporary_path.rename(destination)


def _copy_permissions(old_path: Path, new_path: Path) -> None:
    """Give `new_path`, and each path in it, the owner, mode and ACL of any counterpart at `old_path`."""
    if not old_path.exists() or new_path.is_symlink() or old_path.is_dir() != new_path.is_dir():
        return
    if new_path.is_dir():
        for child_path in new_path.iterdir():
            _copy_permissions(old_path / child_path.name, child_path)
    old_status = old_path.stat()
    new_status = new_path.stat()
    for user_id, group_id in ((-1, old_status.st_gid), (old_status.st_uid, -1)):
        with suppress(OSError, AttributeError):  # the change may need root, and Windows has no `chown`
            os.chown(new_path, user_id, group_id)
    shutil.copystat(old_path, new_path)
    os.utime(new_path, ns=(new_status.st_atime_ns, new_status.st_mtime_ns))  # `copystat` also copied the times


def write_json(value: Any, path: Path) -> None:
    """Write `value` to `path` as JSON. NaN and infinity raise ValueError."""
    path.write_text(json.dumps(value, indent=1, allow_nan=False) + "\n", encoding="utf-8")


def check_table_suffix(path: str | os.PathLike[str]) -> None:
    """Raise ClickheatError unless the suffix of `path` is a table format that can be written."""
    if Path(path).suffix.lower() not in (".parquet", ".csv"):
        raise ClickheatError(f"Cannot tell how to write {path}. End the name in .parquet or .csv.")


def write_table(table: pl.DataFrame, path: str | os.PathLike[str]) -> None:
    """Write `table` as Parquet or CSV, according to the suffix of `path`."""
    write_table_chunks([table], path)


def write_table_chunks(chunks: Iterable[pl.DataFrame], path: str | os.PathLike[str]) -> int:
    """Write `chunks` as one table, with at most two of them in memory, and return the row count."""
    check_table_suffix(path)
    with write_file_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        if temporary_path.suffix.lower() == ".csv":
            return _write_csv(chunks, file)
        return _write_parquet(iter(chunks), file)


def _write_csv(chunks: Iterable[pl.DataFrame], file: IO[bytes]) -> int:
    text_columns = pl.selectors.string(include_categorical=True) | pl.selectors.enum()
    row_count = 0
    for chunk_index, chunk in enumerate(chunks):
        escaped_chunk = chunk.with_columns(_escape_formulas(text_columns.cast(pl.String)))
        with _translate_write_errors():
            escaped_chunk.write_csv(file, include_header=chunk_index == 0, datetime_format=CSV_TIME_FORMAT)
        row_count += len(chunk)
    return row_count


def _write_parquet(chunks: Iterator[pl.DataFrame], file: IO[bytes]) -> int:
    """Write a single chunk with Polars. Several need PyArrow, which is slow to import but can append to a file."""
    first_chunks = list(islice(chunks, 2))
    if len(first_chunks) == 1:
        with _translate_write_errors():
            first_chunks[0].write_parquet(file)
        return len(first_chunks[0])

    from pyarrow.parquet import ParquetWriter

    chunks = chain(iter(first_chunks), chunks)
    del first_chunks  # lets them be freed once they are written
    row_count = 0
    writer = None
    with ExitStack() as stack:
        for chunk in chunks:
            arrow_table = chunk.to_arrow()
            writer = writer or stack.enter_context(ParquetWriter(file, arrow_table.schema, use_dictionary=False))
            writer.write_table(arrow_table)
            row_count += len(chunk)
    return row_count


@contextmanager
def _translate_write_errors() -> Iterator[None]:
    """Convert the ComputeError with which Polars reports a full disk to OSError."""
    try:
        yield
    except pl.exceptions.ComputeError as error:
        raise OSError(str(error)) from error


def _escape_formulas(text: pl.Expr) -> pl.Expr:
    """Prefix spreadsheet formulas with an apostrophe. Negative integers, which occur as ids, are left unchanged."""
    return text.str.replace(r"^([=+@\t\r]|-\d*[^\d])", "'$1")
