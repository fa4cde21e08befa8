"""Directory listing, Hive partitions, codec suffixes, and exports of many small files."""

import polars as pl
import pytest

from clickheat import ClickheatError
from clickheat.data.ingest.export import Export
from clickheat.data.ingest.reader import read, read_in_memory

EVENTS = pl.DataFrame(
    {"user": list("abc") * 8, "time": range(1717581600, 1717581624), "event": ["view", "add to cart"] * 12}
)


def list_rows(events):
    return events.table.select("user", pl.col("time").dt.epoch("s"), "event").sort("time").rows()


def write_table(table, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    writers = {".csv": table.write_csv, ".jsonl": table.write_ndjson}
    writers.get(path.suffix, table.write_parquet)(path)


def write_small_files(directory, table, suffix=".csv"):
    for index, rows in enumerate(table.iter_slices(2)):
        write_table(rows, directory / f"{index:02}{suffix}")


@pytest.mark.parametrize(
    "name",
    [
        *("license/a.csv", "readme_clicks.csv", "licensees.csv", "_success_page/a.csv"),
        *("a.parquet.sz", "a.parquet.lz4", "a.parquet.br"),
    ],
)
def test_data_file_is_read_whatever_its_name(tmp_path, name):
    write_table(EVENTS[:10], tmp_path / "first.csv")
    write_table(EVENTS[10:], tmp_path / name)
    assert list_rows(read(tmp_path)) == EVENTS.rows()


@pytest.mark.parametrize("name", ["README.md", "LICENSE", "LICENSE-MIT", ".backup/a.csv"])
def test_skipped_file_is_reported_and_marker_file_is_not(tmp_path, name):
    write_table(EVENTS, tmp_path / "a.csv")
    (tmp_path / "_SUCCESS").touch()
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("Some text.\n")
    (warning,) = read(tmp_path).warnings
    assert f": 1, first {tmp_path / name}" in warning


def test_linked_directory_is_read_once_and_broken_link_raises_error(tmp_path):
    write_table(EVENTS[:10], tmp_path / "export/a.csv")
    write_table(EVENTS[10:], tmp_path / "other/a.csv")
    (tmp_path / "export/link").symlink_to(tmp_path / "other")
    (tmp_path / "export/cycle").symlink_to(tmp_path / "export")
    assert list_rows(read(tmp_path / "export")) == EVENTS.rows()
    (tmp_path / "export/b.csv").symlink_to(tmp_path / "deleted.csv")
    with pytest.raises(ClickheatError, match=r"b\.csv cannot be read"):
        read(tmp_path / "export")


@pytest.mark.parametrize("suffix", [".csv", ".jsonl", ".parquet"])
def test_partition_key_is_a_column_but_does_not_replace_user_or_time(tmp_path, suffix):
    for (name,), rows in EVENTS.group_by("event"):
        directory = tmp_path / "timestamp=2024-06-05" / f"event={name.replace(' ', '%20')}"
        write_table(rows.drop("event"), directory / f"part-0{suffix}")
    assert list_rows(read(tmp_path)) == EVENTS.rows()
    chunk_rows = [row for chunk in Export.open(tmp_path, {}).iter_chunks(8) for row in list_rows(read_in_memory(chunk))]
    assert sorted(chunk_rows) == sorted(EVENTS.rows())


@pytest.mark.parametrize("suffix", [".csv", ".jsonl"])
@pytest.mark.parametrize(("ending", "expected_drop_counts"), [("", {}), ("\n\n", {"blank row": 1})])
def test_line_ending_of_small_file_does_not_affect_the_next_file(tmp_path, suffix, ending, expected_drop_counts):
    write_small_files(tmp_path, EVENTS, suffix)
    path = tmp_path / f"03{suffix}"
    path.write_text(path.read_text().rstrip() + ending)
    events = read(tmp_path)
    assert list_rows(events) == EVENTS.rows()
    assert events.dropped_row_counts == expected_drop_counts


@pytest.mark.parametrize("suffix", [".csv", ".parquet"])
def test_small_files_are_deduplicated_against_an_overlapping_file(tmp_path, suffix):
    write_small_files(tmp_path, EVENTS, suffix)
    write_table(EVENTS[4:10], tmp_path / "copy.csv")
    assert list_rows(read(tmp_path)) == EVENTS.rows()


@pytest.mark.parametrize("row", ["a,soon,view", "9.06E+17,1717581600,view"])
def test_error_names_the_invalid_one_of_many_small_files(tmp_path, row):
    write_small_files(tmp_path, EVENTS)
    (tmp_path / "07.csv").write_text(f"user,time,event\n{row}\n")
    with pytest.raises(ClickheatError, match=r"07\.csv"):
        read(tmp_path)
