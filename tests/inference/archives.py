"""Extraction of the archives that hold what earlier releases stored."""

import sqlite3
import tarfile
import time
from contextlib import closing
from pathlib import Path


def extract_archive(file_name, directory):
    """Extract the archive `file_name` into `directory`, and return `directory`."""
    with tarfile.open(Path(__file__).with_name(file_name)) as archive:
        archive.extractall(directory, filter="data")
    _reset_arrival_times(directory / "state" / "events.sqlite")
    return directory


def _reset_arrival_times(database_path):
    """Shift the events' arrival times to the present, because the server deletes events after its retention period."""
    with closing(sqlite3.connect(database_path)) as connection, connection:
        (latest_arrival_ns,) = connection.execute("SELECT max(arrived) FROM events").fetchone()
        offset_ns = time.time_ns() - latest_arrival_ns
        connection.execute("UPDATE events SET arrived = arrived + ? WHERE arrived > 0", (offset_ns,))
