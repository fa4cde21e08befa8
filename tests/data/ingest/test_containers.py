"""Archives and binary formats, the selection of event files in a directory, and unsupported log formats."""

import io
import json
import lzma
import tarfile
from datetime import UTC, datetime, timedelta
from decimal import Decimal

import polars as pl
import pytest
from polars.testing import assert_frame_equal

from clickheat import ClickheatError
from clickheat.core.configuration import ShardConfig
from clickheat.data.ingest.export import Export
from clickheat.data.ingest.reader import read
from clickheat.data.ingest.side_tables import read_side_table
from clickheat.data.shards import shards

START_TIME = datetime(2025, 3, 14, 9, tzinfo=UTC)
EVENTS = pl.DataFrame(
    {
        "user": [f"00{index % 7}" for index in range(60)],
        "time": [START_TIME + timedelta(minutes=index) for index in range(60)],
        "event": ["view", "view", "purchase"] * 20,
    }
)
CSV_CONTENT = EVENTS.write_csv().encode()


def select_sorted_rows(events):
    return events.table.select("user", "time", pl.col("event").cast(pl.String)).sort("time")


def write_tar(path):
    members = {
        "./a.csv": EVENTS[:25].write_csv().encode(),
        "./b/c.csv.xz": lzma.compress(EVENTS[25:].write_csv().encode()),
    }
    members |= {"./._a.csv": b"\0\5", "./manifest.json": b'{\n"rows": 60\n}', "./none.csv": b""}
    mode = {".tar": "w", ".xz": "w:xz"}.get(path.suffix, "w:gz")
    with tarfile.open(path, mode) as archive:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))


WRITER_BY_FILE_NAME = {
    "day.csv.xz": lambda path: path.write_bytes(lzma.compress(CSV_CONTENT)),
    "day.tar": write_tar,
    "day.tar.gz": write_tar,
    "day.tgz": write_tar,
    "day.tar.xz": write_tar,
    "day.arrow": EVENTS.write_ipc,
    "day.arrows": EVENTS.write_ipc_stream,
    "day.feather": lambda path: EVENTS.cast({"event": pl.Categorical}).write_ipc(path, compression="zstd"),
    "day.avro": lambda path: EVENTS.with_columns(pl.col("time").dt.replace_time_zone(None)).write_avro(path, "snappy"),
}


@pytest.mark.parametrize("name", WRITER_BY_FILE_NAME)
def test_sharded_read_equals_in_memory_read_for_each_container(tmp_path, monkeypatch, name):
    WRITER_BY_FILE_NAME[name](tmp_path / name)
    assert_frame_equal(select_sorted_rows(read(tmp_path / name)), EVENTS)
    monkeypatch.setattr(shards, "MAX_IN_MEMORY_ROWS", 10)
    monkeypatch.setattr(shards, "ROWS_PER_SHARD", 20)
    with shards.open_shards(tmp_path / name, {}, ShardConfig()) as event_shards:
        shard_tables = list(event_shards.map_events(select_sorted_rows, "Reading"))
    assert len(shard_tables) > 1
    assert_frame_equal(pl.concat(shard_tables).sort("time"), EVENTS)


@pytest.mark.parametrize("name", WRITER_BY_FILE_NAME)
def test_truncated_container_raises_error_with_file_name(tmp_path, name):
    path = tmp_path / name
    WRITER_BY_FILE_NAME[name](path)
    truncated_size = 1000 if name == "day.tar" else path.stat().st_size // 2  # most of a small tar file is padding
    path.write_bytes(path.read_bytes()[:truncated_size])
    with pytest.raises(ClickheatError, match=name):
        read(path)


def test_rewritten_tar_archive_is_not_read_from_cache(tmp_path):
    write_tar(tmp_path / "day.tgz")
    read(tmp_path / "day.tgz")
    EVENTS[:5].write_csv(tmp_path / "a.csv")
    with tarfile.open(tmp_path / "day.tgz", "w:gz") as archive:
        archive.add(tmp_path / "a.csv", "a.csv")
    assert len(read(tmp_path / "day.tgz").table) == 5


def test_bigquery_avro_with_nested_records_and_decimals_is_parsed(tmp_path):
    row = {"user_pseudo_id": "1.5", "event_timestamp": 1741942800_000000, "event_name": "view_item"}
    row |= {"device": {"category": "mobile"}, "items": [{"item_id": "k1"}], "price": Decimal("9.50")}
    pl.DataFrame([row]).write_avro(tmp_path / "events_20250314.avro", name="Root")
    table = read(tmp_path).table
    assert table.select("user", "time", "item", "value", "device").rows() == [("1.5", START_TIME, "k1", 9.5, "mobile")]


@pytest.mark.parametrize(
    ("name", "content", "reason"),
    [
        ("manifest.json", json.dumps({"entries": [{"url": "s3://b/x"}]}, indent=2), "manifests"),
        ("batch-7.json", '{"files": ["part-1.csv"], "created_at": "2025-03-15"}', "manifests"),
        ("contents.txt", "part-1.csv\n", "manifests"),
        ("part-1.csv.sha256", "ab12\n", "manifests"),
        ("MD5SUMS", "ab12  part-1.csv\n", "manifests"),
        ("events_schema.json", '{"user": "string", "time": "timestamp", "event": "string"}', "manifests"),
        ("schema.json", '[{"name": "user", "type": "STRING"}, {"name": "time", "type": "TIMESTAMP"}]', "manifests"),
        ("users.csv", "user,created_at,type\n001,2025-01-01,business\n", "tables of users"),
        ("identifies/part-1.csv", "user,time,email\n001,2025-01-01,a@b.test\n", "tables of users"),
        ("mp_people_data_20250314.jsonl", '{"distinct_id": "001"}', "tables of users"),
    ],
)
def test_sidecar_files_and_entity_tables_are_skipped_with_warning(tmp_path, name, content, reason):
    (tmp_path / "part-1.csv").write_bytes(CSV_CONTENT)
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text(content)
    for source in (tmp_path, str(tmp_path / "*")):
        events = read(source)
        assert_frame_equal(select_sorted_rows(events), EVENTS)
        (warning,) = (warning for warning in events.warnings if "passed over" in warning)
        assert reason in warning
        assert f": 1, first {tmp_path / name}" in warning


@pytest.mark.parametrize("name", ["users_2.csv", "user_events.csv", "with_metadata.csv", "monday.csv"])
@pytest.mark.parametrize("column", ["user", "time", "event"])
def test_event_file_without_required_column_raises_error(tmp_path, name, column):
    (tmp_path / "users_1.csv").write_bytes(CSV_CONTENT)
    EVENTS.drop(column).write_csv(tmp_path / name)
    with pytest.raises(ClickheatError, match=f"{name} has no {column} column"):
        read(tmp_path)


def test_event_files_with_sidecar_or_entity_names_are_read(tmp_path):
    for offset, name in enumerate(["customers.csv", "guests.csv", "new_schema.csv"]):
        EVENTS.gather_every(3, offset).write_csv(tmp_path / name)
    assert_frame_equal(select_sorted_rows(read(tmp_path)), EVENTS)


def test_superseded_ga4_tables_are_skipped(tmp_path):
    expected_names = ["events_20250313", "events_fresh_20250314", "events_intraday_20250315"]
    directory = tmp_path / "events_20250315"
    directory.mkdir()
    superseded_names = ["events_fresh_20250313", "events_intraday_20250313", "events_intraday_20250314"]
    for name in [*expected_names, *superseded_names]:
        (directory / f"{name}.csv").write_bytes(CSV_CONTENT)
    export = Export.open(directory, {})
    expected_origins = [str(directory / f"{name}.csv") for name in expected_names]
    assert [source.origin for source in export.table_sources] == expected_origins
    assert "full table: 3" in export.warnings[0]


def test_side_table_directory_may_contain_manifest(tmp_path):
    (tmp_path / "users.csv").write_text("user,age\n001,30\n")
    (tmp_path / "manifest.json").write_text('{"files": ["users.csv"]}')
    assert read_side_table(tmp_path, "user").rows() == [("001", 30.0)]


@pytest.mark.parametrize(
    ("content", "format_name"),
    [
        ("#Software: Microsoft Internet Information Services\n#Fields: date c-ip\n2025-03-14 192.0.2.1", "IIS"),
        ("#Version: 1.0\n#Fields: date x-edge-location c-ip\n2025-03-14\tOSL\t192.0.2.1", "CloudFront"),
        ('https 2025-03-14T09:00:00.1Z app/a/b 192.0.2.1:5 10.0.0.1:80 200 "GET / HTTP/1.1"', "load balancer"),
        ('2025-03-14T09:00:00.1Z shop 192.0.2.1:5 10.0.0.1:80 200 "GET / HTTP/1.1"', "load balancer"),
        ('haproxy[1]: 192.0.2.1:5 [14/Mar/2025:09:00:00.6] in web/a 1/0/3/6/9 200 "GET / HTTP/1.1"', "HAProxy"),
        ("a" * 64 + ' shop [14/Mar/2025:09:00:00 +0000] 192.0.2.1 - "GET / HTTP/1.1" 200 "-" "M"', "S3"),
        ('{"ClientIP": "192.0.2.1", "EdgeStartTimestamp": 1741942800, "ClientRequestURI": "/"}', "Cloudflare"),
        ("192.0.2.1 | 14 March | GET / HTTP/1.1 | 200", "unknown log format"),
    ],
)
def test_unsupported_log_error_names_format_and_omits_ip_address(tmp_path, content, format_name):
    (tmp_path / "web.log").write_text(content + "\n")
    with pytest.raises(ClickheatError, match=f"{format_name}.*Combined") as error:
        read(tmp_path / "web.log")
    assert "192.0" not in str(error.value)
    assert "--user" not in str(error.value)


def test_side_table_skips_whitespace_lines_and_parses_spreadsheet_errors_as_null(tmp_path):
    (tmp_path / "users.csv").write_text("user,time,income\na,2025-03-14,5.5\n  \nb,2025-03-14,#DIV/0!\n")
    assert read_side_table(tmp_path / "users.csv", "user")["income"].to_list() == [5.5, None]
