"""Atomic writes keep the permissions of what they replace, and leave no temporary files."""

import os
import stat
import subprocess
import sys

import polars as pl

from clickheat.core.files import OutputPath, write_directory_atomically, write_table
from clickheat.core.temporary import open_temporary_directory

TABLE = pl.DataFrame({"email": ["ada@example.com"]})
# Exits without any cleanup at the first rename to the directory `run`, when the old one has been moved away.
INTERRUPTED_REPLACEMENT = """
import os, pathlib, sys
from clickheat.core.files import OutputPath, write_directory_atomically
destination = pathlib.Path(sys.argv[1])
sys.addaudithook(lambda event, args: event == "os.rename" and str(args[1]) == str(destination) and os._exit(9))
with write_directory_atomically(OutputPath(destination, "run")):
    pass
"""


def get_mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def test_replaced_file_keeps_its_mode_and_gets_a_new_modification_time(tmp_path):
    path = tmp_path / "list.csv"
    write_table(TABLE, path)
    path.chmod(0o640)
    os.utime(path, (0, 0))
    write_table(TABLE, OutputPath(path, "list.csv"))
    assert get_mode(path) == 0o640
    assert path.stat().st_mtime > 0


def test_replaced_directory_keeps_its_mode_and_those_of_its_files(tmp_path):
    directory = tmp_path / "run"
    write_table(TABLE, directory / "daily" / "list.csv")
    (directory / "daily" / "list.csv").chmod(0o600)
    directory.chmod(0o750)
    with write_directory_atomically(OutputPath(directory, "run")) as temporary_directory:
        write_table(TABLE, temporary_directory / "daily" / "list.csv")
    assert get_mode(directory) == 0o750
    assert get_mode(directory / "daily" / "list.csv") == 0o600


def test_next_write_restores_the_output_of_a_killed_process_and_removes_its_temporary_files(tmp_path):
    write_table(TABLE, tmp_path / "run" / "list.csv")
    assert subprocess.run([sys.executable, "-c", INTERRUPTED_REPLACEMENT, tmp_path / "run"]).returncode == 9
    assert not (tmp_path / "run").exists()
    write_table(TABLE, tmp_path / "other.csv")
    assert sorted(os.listdir(tmp_path)) == ["other.csv", "run"]
    assert pl.read_csv(tmp_path / "run" / "list.csv").equals(TABLE)


def test_temporary_directory_in_use_is_not_removed(tmp_path):
    with open_temporary_directory(tmp_path) as directory:
        write_table(TABLE, tmp_path / "list.csv")
        assert directory.is_dir()
    assert os.listdir(tmp_path) == ["list.csv"]
