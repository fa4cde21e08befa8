"""Damaged and oversized input, and the removal of secrets from events and error messages."""

import gzip
import json
import zipfile
from collections import Counter

import polars as pl
import pytest

from clickheat import ClickheatError
from clickheat.data.ingest import limits
from clickheat.data.ingest.reader import read
from clickheat.data.ingest.sources import MAX_LINE_BYTES, InputFile

EVENTS = pl.DataFrame(
    {"user": [f"u{index}" for index in range(40)], "time": range(1741986300, 1741986340), "event": "look"}
)
JSON_TEXT = EVENTS.write_ndjson()
CSV_TEXT = EVENTS.write_csv()
LOG_LINE_TEMPLATE = '192.0.2.1 - - [14/Mar/2025:09:00:00 +0000] "GET {} HTTP/1.1" 200 5 "{}" "Mozilla/5.0"\n'
SECRETS = ["/reset?token=SECRET", "SECRET@example.com", "/u/SECRET%40example.com", "/a#access_token=SECRET"]


def make_nested_line(depth):
    return '{"user": "a", "time": 1741986300, "event": "look", "x": ' + "[" * depth + "]" * depth + "}\n"


@pytest.mark.parametrize(
    ("extra_line", "expected_drop_counts"),
    [
        (make_nested_line(63), {}),
        (make_nested_line(64), {"JSON nested past 64 levels": 1}),
        (make_nested_line(200_000), {"JSON nested past 64 levels": 1}),
        (make_nested_line(1).replace("[]", json.dumps('\\"' + "[" * 99)), {}),
        (make_nested_line(1).replace("[]", "NaN"), {}),
        (make_nested_line(1).replace("[]", f'"{"x" * 3 * MAX_LINE_BYTES}"'), {"line over 1 MB": 1}),
        (make_nested_line(1)[:30] + "\n", {"unreadable line": 1}),
        ("[1]\n", {"unreadable line": 1}),
        (make_nested_line(1).replace("1741986300", "0"), {"time over 10 years from the rest": 1}),
        (make_nested_line(1).replace("1741986300", str(2**63 - 1)), {"no readable time": 1}),
    ],
    ids=lambda value: str(value)[-30:],
)
@pytest.mark.parametrize("is_first_line", [True, False])
def test_invalid_json_line_is_dropped_and_other_lines_are_read(
    tmp_path, extra_line, expected_drop_counts, is_first_line
):
    (tmp_path / "a.jsonl").write_text(extra_line + JSON_TEXT if is_first_line else JSON_TEXT + extra_line)
    events = read(tmp_path / "a.jsonl")
    assert events.dropped_row_counts == expected_drop_counts
    assert len(events.table) == len(EVENTS) + (0 if expected_drop_counts else 1)


def test_iter_blocks_drops_only_overlong_lines(tmp_path):
    lines = [b"a" * length + b"\n" for length in (5, MAX_LINE_BYTES - 1, 700_000, MAX_LINE_BYTES, 0, 700_000)]
    (tmp_path / "a").write_bytes(b"".join(lines) + b"end")
    dropped_row_counts = Counter()
    blocks = InputFile(tmp_path / "a").iter_blocks(dropped_row_counts, min_block_bytes=10)
    assert b"".join(blocks) == b"".join(lines[:3] + lines[4:]) + b"end"
    assert dropped_row_counts == {"line over 1 MB": 1}


@pytest.mark.parametrize("text", [CSV_TEXT + "x" * 2 * MAX_LINE_BYTES, "x" * 2 * MAX_LINE_BYTES], ids=["last", "only"])
def test_overlong_line_in_csv_raises_error(tmp_path, text):
    (tmp_path / "a.csv").write_text(text)
    with pytest.raises(ClickheatError, match=r"a\.csv has a line over 1 MB"):
        read(tmp_path / "a.csv")


@pytest.mark.parametrize("column_order", [("user", "time", "event"), ("user", "event", "time")])
def test_truncated_last_csv_row_is_dropped_and_counted(tmp_path, column_order):
    text = EVENTS.select(column_order).write_csv()
    for truncated_length in range(text.rindex("u39") + 1, len(text) - 1):
        (tmp_path / "a.csv").write_text(text[:truncated_length])
        events = read(tmp_path / "a.csv")
        assert len(events.table) == 39
        assert events.dropped_row_counts == {"unreadable line": 1}


@pytest.mark.parametrize("name", ["a.csv.gz", "a.jsonl.gz", "a.log.gz", "a.parquet", "a.zip", "a.xlsx"])
def test_truncated_compressed_or_binary_file_raises_error_with_file_name(tmp_path, name):
    path = tmp_path / name
    if name.endswith(".gz"):
        text_by_suffix = {".csv": CSV_TEXT, ".jsonl": JSON_TEXT, ".log": LOG_LINE_TEMPLATE.format("/", "-") * 9}
        path.write_bytes(gzip.compress(text_by_suffix[path.suffixes[0]].encode()))
    elif name.endswith(".zip"):
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr("a.csv", CSV_TEXT)
    elif name.endswith(".xlsx"):
        EVENTS.write_excel(path)
    else:
        EVENTS.write_parquet(path)
    assert len(read(path).table)
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(ClickheatError, match=f"{name} cannot be read"):
        read(path)


def test_epoch_unit_is_inferred_per_value():
    table = pl.DataFrame({"user": "a", "time": [1741986300, 1741986300_000] * 10, "event": "view"})
    assert read(table).table["time"].dt.epoch("s").to_list() == [1741986300] * 20


def test_large_fraction_of_outlier_times_raises_error():
    with pytest.raises(ClickheatError, match="placeholder date"):
        read(pl.DataFrame({"user": "a", "time": [1741986300, 1741986301, 0] * 10, "event": "view"}))


def test_secrets_are_removed_from_columns_and_items_remain_distinct():
    values = pl.Series([*SECRETS, "/reset?x=2"])
    table = EVENTS.head(5).with_columns(event=values, item=values, source=values)
    events = read(table)
    assert "SECRET" not in events.table.write_csv() + json.dumps([events.roles, events.plan, events.event_names])
    assert events.table["item"].n_unique() == 5
    assert events.changed_row_counts == {"query string or e-mail address removed": 15}


def test_secrets_are_removed_from_access_log_events(tmp_path):
    targets = [f"{prefix}{secret.lstrip('/')}" for secret in SECRETS for prefix in ("/", "/products/", "/category/")]
    lines = [LOG_LINE_TEMPLATE.format(target, "https://shop.test?x=SECRET") for target in targets]
    (tmp_path / "a.log").write_text("".join(lines))
    events = read(tmp_path / "a.log")
    assert len(events.table) == len(targets)
    assert "secret" not in (events.table.write_csv() + json.dumps(events.plan)).lower()


@pytest.mark.parametrize("secret", SECRETS)
@pytest.mark.parametrize("text", ["user,time,event\na,{},b\n", "{},1,b\nc,2,d\n", 'user,time,event\na,1,"{}\n'])
def test_error_messages_omit_secrets(tmp_path, text, secret):
    (tmp_path / "a.csv").write_text(text.format(secret))
    with pytest.raises(ClickheatError) as error:
        read(tmp_path / "a.csv")
    assert "SECRET" not in str(error.value)


@pytest.mark.parametrize("name", ["a.csv.gz", "a.csv.zip", "a.tar.gz"])
def test_content_over_the_compression_ratio_raises_error(tmp_path, monkeypatch, name):
    monkeypatch.setattr(limits, "MAX_UNCHECKED_BYTES", MAX_LINE_BYTES)
    content = CSV_TEXT.encode() + b"a\n" * MAX_LINE_BYTES
    if name.endswith(".zip"):
        with zipfile.ZipFile(tmp_path / name, "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr("a.csv", content)
    else:
        (tmp_path / name).write_bytes(gzip.compress(content))
    with pytest.raises(ClickheatError, match="300 times its compressed size"):
        read(tmp_path / name)


@pytest.mark.parametrize(
    "text",
    [CSV_TEXT + ",,\n" * 3_000_000, JSON_TEXT + "\n" * 4_000_000, "\n" * 2_000_000 + CSV_TEXT],
    ids=["csv", "json", "leading"],
)
def test_too_many_blank_lines_raise_error(tmp_path, text):
    (tmp_path / "a.txt").write_text(text)
    with pytest.raises(ClickheatError, match="blank lines"):
        read(tmp_path / "a.txt")


@pytest.mark.parametrize("writer", [pl.DataFrame.write_csv, pl.DataFrame.write_ndjson])
def test_column_count_is_limited(tmp_path, monkeypatch, writer):
    writer(EVENTS, tmp_path / "a.txt")
    monkeypatch.setattr(limits, "MAX_COLUMN_COUNT", 3)
    assert len(read(tmp_path / "a.txt").table) == len(EVENTS)
    monkeypatch.setattr(limits, "MAX_COLUMN_COUNT", 2)
    with pytest.raises(ClickheatError, match="3 columns or distinct JSON keys"):
        read(tmp_path / "a.txt")


@pytest.mark.parametrize("suffix", ["parquet", "avro"])
@pytest.mark.parametrize(("row_count", "text_length"), [(200_000, 1), (2, 3_000_000)])
def test_decoded_size_of_binary_files_is_limited(tmp_path, monkeypatch, suffix, row_count, text_length):
    path = tmp_path / f"events.{suffix}"
    table = EVENTS.head(1).with_columns(note=pl.lit("x" * text_length)).sample(row_count, with_replacement=True)
    if suffix == "avro":
        table.write_avro(path, compression="deflate", name="event")
    else:
        table.write_parquet(path, statistics=False, use_pyarrow=True, pyarrow_options={"use_dictionary": False})
    assert len(read(path).table) == row_count

    monkeypatch.setattr(limits, "MAX_UNCHECKED_DECODED_BYTES", 1 << 20)
    with pytest.raises(ClickheatError, match="300 times its size"):
        read(path)
