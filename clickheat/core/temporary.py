"""Private temporary directories. One that a killed process left behind is removed when the next is created beside it.

A process holds the lock `NAME.lock` for as long as it uses the directory `NAME`.
"""

import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

PREFIX = ".clickheat-"
LOCK_SUFFIX = ".lock"
BACKUP_DIRECTORY_NAME = ".replaced"  # holds an output directory while its replacement is renamed


@contextmanager
def open_temporary_directory(parent: Path) -> Iterator[Path]:
    """Yield a new hidden directory in `parent`, and delete it on exit."""
    parent.mkdir(parents=True, exist_ok=True)
    for lock_path in parent.glob(f"{PREFIX}*{LOCK_SUFFIX}"):
        with suppress(OSError), _own_directory(lock_path.with_suffix(""), timeout_seconds=0):
            pass  # OSError: the directory is in use, or belongs to another user

    directory = parent / f"{PREFIX}{uuid.uuid4().hex}"
    with _own_directory(directory, timeout_seconds=-1):
        directory.mkdir(mode=0o700)
        yield directory


@contextmanager
def _own_directory(directory: Path, timeout_seconds: float) -> Iterator[None]:
    """Hold the lock of `directory`, and on exit delete both. A negative `timeout_seconds` waits indefinitely."""
    lock_path = directory.with_name(directory.name + LOCK_SUFFIX)
    with FileLock(lock_path, timeout=timeout_seconds):
        try:
            yield
        finally:
            _restore_backups(directory)
            shutil.rmtree(directory, ignore_errors=True)
            with suppress(OSError):  # Windows deletes the file on release instead
                lock_path.unlink()


def _restore_backups(directory: Path) -> None:
    """Move each backup in `directory` back beside it, if its replacement never arrived."""
    for backup_path in directory.glob(f"{BACKUP_DIRECTORY_NAME}/*"):
        original_path = directory.parent / backup_path.name
        if not original_path.exists():
            backup_path.rename(original_path)
