"""Keep the files of a campaign that a new audience replaces, so that `evaluate --audience` can still measure it."""

import filecmp
import shutil
from collections.abc import Mapping, Sequence
from datetime import date
from itertools import count
from pathlib import Path

import polars as pl

from clickheat.applications.campaigns.draw_record import (
    EARLIER_GROUP,
    get_control_path,
    get_record_path,
    read_record,
)
from clickheat.core.files import resolve_local_path, write_directory_atomically
from clickheat.core.progress import log


def archive_campaign(audience_path: Path, replacements: Mapping[Path, Path], upload_paths: Sequence[Path] = ()) -> bool:
    """Copy the campaign at `audience_path`, with its `upload_paths`, to `NAME.archive/DAY/`. Return whether it did.

    `replacements` maps each path that is about to be replaced to its new file, which does not exist if the path is
    about to be deleted. Nothing is copied if no content would be lost.
    """
    record_path = get_record_path(audience_path)
    if not any(_loses_content(path, new_path, path == record_path) for path, new_path in replacements.items()):
        return False

    # Audiences that differ only in their suffix have the same record.
    list_paths = dict.fromkeys([audience_path, *(audience_path.with_suffix(suffix) for suffix in (".csv", ".parquet"))])
    candidate_paths = [*list_paths, *map(get_control_path, list_paths), record_path, *upload_paths]
    paths = [path for path in candidate_paths if path.is_file()]
    archive_directory = _find_unused_directory(audience_path, _read_draw_day(record_path, paths[0]))
    with write_directory_atomically(archive_directory) as temporary_directory:
        for path in paths:
            _link_or_copy(resolve_local_path(path), temporary_directory / path.name)
    log.info(
        f"The previous audience's files are now in {archive_directory}. "
        f"Measure that campaign with `clickheat evaluate --audience {archive_directory / paths[0].name}`."
    )
    return True


def _loses_content(path: Path, new_path: Path, is_record: bool) -> bool:
    if not path.is_file() or not path.stat().st_size:
        return False
    if not new_path.is_file():
        return True
    if is_record:
        return not _read_members(path).equals(_read_members(new_path))
    return not filecmp.cmp(path, new_path, shallow=False)


def _read_members(record_path: Path) -> pl.DataFrame:
    return read_record(record_path).filter(pl.col("group") != EARLIER_GROUP)


def _read_draw_day(record_path: Path, fallback_path: Path) -> date:
    """Return the day of the draw, or else the day on which `fallback_path` was modified."""
    if record_path.is_file() and len(members := _read_members(record_path)):
        # The time is a midnight in the shop's time zone. The shift gives its date for UTC offsets of -10 to +13 hours.
        draw_day: date = members["time"].dt.offset_by("13h").dt.date()[0]
        return draw_day
    return date.fromtimestamp(fallback_path.stat().st_mtime)


def _find_unused_directory(audience_path: Path, draw_day: date) -> Path:
    """Return the first of `NAME.archive/DAY`, `NAME.archive/DAY.2`, ... that does not exist."""
    parent_directory = audience_path.with_suffix(".archive")
    names = (f"{draw_day}.{number}" if number > 1 else str(draw_day) for number in count(1))
    return next(parent_directory / name for name in names if not (parent_directory / name).exists())


def _link_or_copy(source_path: Path, target_path: Path) -> None:
    """Create a hard link, which keeps the owner as well as the mode, or else a copy with the same mode."""
    try:
        target_path.hardlink_to(source_path)
    except OSError:
        shutil.copy2(source_path, target_path)
