"""Resolve paths, directories, globs, URLs and archives to input files."""

import glob
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from clickheat.core.errors import ClickheatError
from clickheat.core.urls import is_url, open_file_system
from clickheat.data.ingest.sources import InputFile, translate_read_errors

# These patterns match a path relative to the directory or archive that is listed.
# Files that operating systems and tools write, which never contain rows. They are not reported.
MARKER_PATH_PATTERN = re.compile(
    r"(^|/)(__MACOSX/|\.git/|(\._|~\$)[^/]*$|(\.DS_Store|\.git\w+|\.keep|_SUCCESS|_(common_)?metadata)$)|\.crc$",
    re.IGNORECASE,
)
# Hidden files and documentation, which are reported as skipped.
SKIPPED_PATH_PATTERN = re.compile(r"(^|/)(\.|(readme|licen[cs]e)(\.txt)?$)|\.(md|rst|toml)$", re.IGNORECASE)


def find_input_files(locations: Sequence[str | os.PathLike[str]]) -> tuple[list[InputFile], list[str]]:
    """Return the distinct files in `locations`, sorted by path, and the skipped hidden files and documentation."""
    skipped_paths: list[str] = []
    path_by_sort_key: dict[tuple[str, ...], Path | str] = {}
    for location in map(os.path.expanduser, locations):
        entries = _list_remote_files(location) if is_url(location) else _list_local_files(location)
        paths = _select_data_files(entries, skipped_paths)
        if not paths:
            raise ClickheatError(
                f"{location} is empty: it contains no data files. Pass the directory that contains the export."
            )
        for path in paths:
            sort_key = path.resolve().parts if isinstance(path, Path) else (path,)
            path_by_sort_key[sort_key] = path

    files = []
    for _, path in sorted(path_by_sort_key.items()):
        file = InputFile(path)
        if file.is_archive:
            files += _select_data_files({member: member.member for member in file.list_members()}, skipped_paths)
        else:
            files.append(file)
    if not files:
        raise ClickheatError("There are no events to read: no data file was passed or found in the archive.")
    return files, sorted(skipped_paths)


def _select_data_files[T](relative_path_by_file: dict[T, str], skipped_paths: list[str]) -> list[T]:
    """Return the keys of `relative_path_by_file` that may contain rows, and extend `skipped_paths`."""
    data_files = []
    for file, relative_path in relative_path_by_file.items():
        if MARKER_PATH_PATTERN.search(relative_path):
            continue
        if SKIPPED_PATH_PATTERN.search(relative_path):
            skipped_paths.append(str(file))
        else:
            data_files.append(file)
    return data_files


def _check_matches(location: str, matches: Sequence[str]) -> None:
    if not matches:
        raise ClickheatError(
            f"{location} does not exist. Pass a file, a directory or a glob pattern such as 'events_*.csv'."
        )


def _list_local_files(location: str) -> dict[Path | str, str]:
    """Map each file under the path or glob `location` to its path relative to the match, which may be ""."""
    matches = [location] if os.path.exists(location) else sorted(glob.glob(location, recursive=True))
    _check_matches(location, matches)
    relative_paths: dict[Path | str, str] = {}
    for root in map(Path, matches):
        if root.is_file():
            relative_paths[root] = ""
        elif root.is_dir():
            for path in _walk_directory(root, visited_directories=set()):
                relative_paths.setdefault(path, path.relative_to(root).as_posix())
        else:
            raise ClickheatError(f"{root} is not a regular file or a directory. Save the data to a file first.")
    return relative_paths


def _walk_directory(directory: Path, visited_directories: set[Path]) -> Iterator[Path]:
    """Yield the files under `directory`, following symbolic links. A broken link is yielded, so that it is reported."""
    if directory.resolve() in visited_directories:
        return
    visited_directories.add(directory.resolve())
    with translate_read_errors(directory):
        paths = sorted(directory.iterdir())
    for path in paths:
        if path.is_dir():
            yield from _walk_directory(path, visited_directories)
        elif path.is_file() or not path.exists():
            yield path


def _list_remote_files(url: str) -> dict[Path | str, str]:
    """Map the URL of each file under `url`, which may be a glob, to its path relative to the match."""
    file_system, location = open_file_system(url)
    url_prefix = url.rstrip("/").removesuffix(location.strip("/"))  # the scheme, and the host if the paths omit it
    with translate_read_errors(url):
        matches = [location] if file_system.exists(location) else file_system.glob(location)
        _check_matches(url, matches)
        return {
            url_prefix + path.lstrip("/"): path.removeprefix(match)
            for match in matches
            for path in file_system.find(match)
        }
