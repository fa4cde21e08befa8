"""Rows that cannot be parsed are judged against the purchases, and not only against all rows."""

import json

import pytest

import clickheat
from clickheat.data.ingest.reader import read
from clickheat.data.ingest.sources import MAX_LINE_BYTES

ROW_COUNT = 4000
CORRUPTIONS = {
    "truncated JSON": ("events.jsonl", lambda line: line[:-1]),
    "prefixed JSON": ("events.jsonl", lambda line: f"retry {line}"),
    "extra CSV field": ("events.csv", lambda line: f"{line},gift"),
}


def write_export(path, corrupt_line, corrupt_offset):
    """Write rows of which every 100th is a `paid` event. In every 200, corrupt the one at `corrupt_offset`."""
    lines = ["user,time,event"] if path.suffix == ".csv" else []
    for index in range(ROW_COUNT):
        row = {
            "user": f"u{index // 10}",
            "time": str(1_700_000_000 + 60 * index),
            "event": "paid" if index % 100 == 99 else "view",
        }
        line = ",".join(row.values()) if path.suffix == ".csv" else json.dumps(row)
        lines.append(corrupt_line(line) if index % 200 == corrupt_offset else line)
    path.write_text("\n".join(lines) + "\n")


@pytest.mark.parametrize(("file_name", "corrupt_line"), CORRUPTIONS.values(), ids=CORRUPTIONS)
def test_unreadable_rows_are_reported_only_if_they_are_purchases(file_name, corrupt_line, tmp_path):
    path = tmp_path / file_name
    write_export(path, corrupt_line, corrupt_offset=99)
    summary = clickheat.inspect(path, conversion="paid")
    assert list(summary["set_aside"].values()) == [20]
    assert [warning[:20] for warning in summary["warnings"]] == ["50% of the purchases"]

    write_export(path, corrupt_line, corrupt_offset=50)
    assert clickheat.inspect(path, conversion="paid")["warnings"] == []


LOG_LINE = '192.0.2.7 - - [14/Mar/2025:09:00:00 +0000] "GET {} HTTP/1.1" {} 5 "-" "Mozilla/5.0 (X11) Firefox/131.0"'
LOG_CORRUPTIONS = {
    "truncated": lambda line: line[:-5],
    "invalid time": lambda line: line.replace("Mar", "???"),
    "no quotes": lambda line: line.replace('"', "", 1),
    "over 1 MB": lambda line: line.replace("X11", "x" * MAX_LINE_BYTES),
}


@pytest.mark.parametrize("corrupt_line", LOG_CORRUPTIONS.values(), ids=LOG_CORRUPTIONS)
def test_unreadable_log_lines_count_as_lost_purchases(corrupt_line, tmp_path):
    requests = [("/checkout/thank-you?order=12", 200), ("/checkout/thank-you", 500), ("/about", 200)]
    valid_lines = [LOG_LINE.format(*request) for request in requests]
    path = tmp_path / "access.log"
    path.write_text("\n".join([*valid_lines, *valid_lines, *map(corrupt_line, valid_lines)]))
    assert read(path).invalid_row_counts == {"/checkout/thank-you": 1}


def test_json_lines_over_1_mb_count_as_lost_purchases(tmp_path):
    record = {"user": "a", "time": 1_700_000_000, "event": "purchase"}
    padding = {"note": "x" * 2 * MAX_LINE_BYTES}
    records = [record, record | padding, record | padding | {"event": "view"}, record, padding | record]
    path = tmp_path / "events.jsonl"
    path.write_text("\n".join(map(json.dumps, records)))
    events = read(path)
    assert len(events.table) == 2
    assert events.dropped_row_counts == {"line over 1 MB": 3}
    assert events.invalid_row_counts == {"purchase": 2}
