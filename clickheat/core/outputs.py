"""Protect inputs, the files of runs and unrelated files from being overwritten.

A command creates one `OutputGuard` from all its inputs, and authorizes each output before it starts computing. Only an
`OutputPath` from a guard can overwrite a file, so a write that bypasses the guard can only create a new one.
"""

import csv
import os
import re
import shutil
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from fnmatch import fnmatchcase
from glob import glob
from pathlib import Path

import polars as pl

from clickheat.core.errors import ClickheatError
from clickheat.core.files import OutputPath, check_table_suffix, resolve_local_path, write_directory_atomically
from clickheat.core.manifest import MANIFEST_NAME, DirectoryKind, DirectoryManifest

IMAGE_METADATA = {"Software": "clickheat"}
DEFAULT_AUDIENCE_FILE_NAME = "audience.csv"
SEGMENTS_FILE_NAME = "segments.json"  # the only file of a run that a later command, `cluster`, may rewrite


class OutputGuard:
    """Authorizes the outputs of a command. Its `inputs` are paths, globs, lists of them, data frames or runs."""

    def __init__(self, *inputs: object, force: bool = False) -> None:
        self.force = force
        self.input_paths = _find_local_paths(inputs)

    def authorize_file(
        self, output_path: str | os.PathLike[str], is_replaceable: Callable[[Path], bool], description: str
    ) -> OutputPath:
        """Authorize writing a file. An existing file must satisfy `is_replaceable`, which `description` explains."""
        path = resolve_local_path(output_path)
        if path.exists() and not path.is_file():
            raise ClickheatError(f"{output_path} is not a plain file. Give the name of a file.")
        self._check_location(path)
        if path.exists() and path.stat().st_size and not is_replaceable(path):
            raise ClickheatError(
                f"{output_path} exists and is not {description}, so it is left alone. Remove it, or name another."
            )
        return OutputPath(path, str(output_path))

    def authorize_table(
        self, output_path: str | os.PathLike[str], columns: Collection[str], optional_columns: Collection[str] = ()
    ) -> OutputPath:
        """Authorize writing a table.

        An existing table must have all `columns`, and its other columns must match a glob in `optional_columns`.
        """

        def has_expected_columns(path: Path) -> bool:
            existing_columns = set(_read_column_names(path))
            extra_columns = existing_columns - set(columns)
            return (
                bool(existing_columns)
                and existing_columns >= set(columns)
                and all(any(fnmatchcase(name, pattern) for pattern in optional_columns) for name in extra_columns)
            )

        check_table_suffix(output_path)
        description = f"a table of this command ({', '.join(columns or optional_columns)})"
        return self.authorize_file(output_path, has_expected_columns, description)

    def authorize_image(self, output_path: str | os.PathLike[str]) -> OutputPath:
        """Authorize writing a PNG file. An existing file must contain `IMAGE_METADATA`."""
        if Path(output_path).suffix.lower() != ".png":
            raise ClickheatError(f"Cannot write an image to {output_path}. End the name in .png.")
        return self.authorize_file(output_path, _has_image_metadata, "an image that this version of clickheat wrote")

    @contextmanager
    def open_directory(self, output_path: str | os.PathLike[str], kind: DirectoryKind) -> Iterator[Path]:
        """Yield a temporary directory that is renamed to `output_path` if the block succeeds.

        With `force`, it replaces a directory of the same `kind`, and keeps the files that the user added to it.
        """
        path = resolve_local_path(output_path)
        self._check_directory(path, kind)
        with write_directory_atomically(OutputPath(path, str(output_path))) as temporary_directory:
            yield temporary_directory
            DirectoryManifest(kind, frozenset(os.listdir(temporary_directory))).write(temporary_directory)
            self._check_directory(path, kind)  # the destination may have changed during a long computation
            if old_manifest := DirectoryManifest.read(path):
                user_file_names = set(os.listdir(path)) - {MANIFEST_NAME, *old_manifest.file_names}
                _copy_user_files(path, temporary_directory, user_file_names)

    def _check_directory(self, path: Path, kind: DirectoryKind) -> None:
        self._check_location(path)
        if not path.exists() or (path.is_dir() and not any(path.iterdir())):
            return
        manifest = DirectoryManifest.read(path)
        if manifest is None:
            raise ClickheatError(
                f"{path} exists and clickheat did not write it, so it is left alone. Choose another --out."
            )
        if manifest.kind != kind:
            raise ClickheatError(
                f"{path} is a {manifest.kind} directory, and this command writes a {kind} directory. --force replaces "
                "only a directory of the same kind. Remove it, or choose another --out."
            )
        if nested_run := _find_nested_run(path, manifest):
            raise ClickheatError(f"{path} holds another run, {nested_run}. Move that out, or choose another --out.")
        if not self.force:
            raise ClickheatError(f"{path} already exists. Pass --force to replace it, or choose another --out.")

    def _check_location(self, path: Path) -> None:
        """Refuse a `path` that overlaps an input, or that belongs to a directory written by clickheat."""
        if path.exists():
            for input_path in self.input_paths:
                if _overlaps_input(input_path, path):
                    raise ClickheatError(
                        f"{input_path} is an input, and writing {path} would replace it or part of it. "
                        "Choose another name for the output."
                    )
        if path.name != SEGMENTS_FILE_NAME and (directory := _find_owning_directory(path)):
            raise ClickheatError(
                f"{path} is part of {directory}, which clickheat wrote as a whole. Choose another name for the output."
            )


def _find_nested_run(directory: Path, manifest: DirectoryManifest) -> Path | None:
    """Return a run inside `directory` that was not written together with it, or None."""
    for model_file in directory.glob("*/**/model.json"):
        candidate = model_file.parent
        is_listed = candidate.parent == directory and candidate.name in manifest.file_names
        is_component = is_listed and DirectoryManifest.read(candidate) is None
        if _is_run_directory(candidate) and not is_component:
            return candidate
    return None


def _copy_user_files(old_directory: Path, new_directory: Path, file_names: set[str]) -> None:
    """Copy `file_names` to `new_directory`. A name that is already in use there gets the prefix `earlier.`."""
    for file_name in sorted(file_names):
        source = old_directory / file_name
        target = new_directory / file_name
        while os.path.lexists(target) or (target.name != file_name and target.name in file_names):
            target = target.with_name(f"earlier.{target.name}")
        if source.is_dir() and not source.is_symlink():
            shutil.copytree(source, target, symlinks=True)
        else:
            shutil.copy2(source, target, follow_symlinks=False)


def _find_local_paths(source: object) -> list[Path]:
    """Return the local files and directories that `source` refers to. A data frame refers to none."""
    if isinstance(source, list | tuple | set):
        return [path for element in source for path in _find_local_paths(element)]
    if not isinstance(source, str | os.PathLike):
        run_directory = getattr(source, "directory", None)
        return [run_directory] if isinstance(run_directory, Path) else []
    pattern = os.fspath(source).split("::")[-1]  # the last component of a chained fsspec URL is the file
    pattern = os.path.expanduser(re.sub(r"^(file|local):(//)?", "", pattern))
    exact_matches = [path for path in (source, pattern) if os.path.exists(path)]
    return [Path(path) for path in exact_matches or glob(pattern, recursive=True)]


def _overlaps_input(input_path: Path, output_path: Path) -> bool:
    """Return whether replacing `output_path` would modify `input_path`. Files added to a run are not inputs."""
    if _is_within(input_path, output_path):
        return True
    if not input_path.is_dir() or _is_run_directory(input_path):
        return False
    if _is_within(output_path, input_path):
        return True
    return any(_is_within(file, output_path) for file in input_path.rglob("*") if file.exists())


def _is_within(path: Path, ancestor: Path) -> bool:
    """Return whether `path` is `ancestor` or is inside it, after resolving links."""
    path = path.resolve()
    return path.exists() and any(ancestor.samefile(candidate) for candidate in (path, *path.parents))


def _is_run_directory(directory: Path) -> bool:
    return all(os.path.isfile(directory / file_name) for file_name in ("model.json", "metrics.json"))


def _find_owning_directory(path: Path) -> Path | None:
    """Return the output directory with which `path` was written, or None, as for a file that the user added."""
    for directory in path.parents:
        if manifest := DirectoryManifest.read(directory):
            if path.relative_to(directory).parts[0] in (MANIFEST_NAME, *manifest.file_names):
                return directory
        elif _is_run_directory(directory) and path.exists():  # without a manifest, any file may belong to the run
            return directory
    return None


def _read_column_names(path: Path) -> list[str]:
    """Return the column names of the table at `path`, or an empty list if it is unreadable."""
    try:
        if path.suffix.lower() == ".parquet":
            return pl.scan_parquet(path, glob=False, hive_partitioning=False).collect_schema().names()
        with path.open(encoding="utf-8-sig", newline="") as file:
            return next(csv.reader(file), [])
    except OSError, ValueError, csv.Error, pl.exceptions.PolarsError:
        return []


def _has_image_metadata(path: Path) -> bool:
    from PIL import Image

    try:
        with Image.open(path) as image:
            return IMAGE_METADATA.items() <= image.info.items()
    except OSError:
        return False
