"""The variants of vendor formats that data warehouses and pipelines export."""

import json

import polars as pl
import pytest

from clickheat.data.ingest.cleaning import FLATTENED_ROW_REASON
from clickheat.data.ingest.reader import read

START_EPOCH = 1741986300
ACTION_COLUMN = "unstruct_event_com_snowplowanalytics_snowplow_ecommerce_snowplow_ecommerce_action_1"
ROWS_BEYOND_SAMPLE = 2100  # more lines than the JSON reader samples to infer the columns


def write_json_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def read_user_events(source):
    """Return the user id and event name of each row of `source`, sorted by time."""
    return read(source).table.sort("time").select("user", "event").rows()


def test_ga4_is_detected_when_leading_rows_lack_user_id(tmp_path):
    record = {"event_timestamp": str(START_EPOCH * 10**6), "event_name": "page_view", "event_params": []}
    write_json_lines(tmp_path / "a.json", [record])
    write_json_lines(tmp_path / "b.json", [record] * ROWS_BEYOND_SAMPLE + [record | {"user_pseudo_id": "1.2"}])
    events = read(tmp_path)
    assert events.format == "ga4"
    assert events.table["user"].to_list() == ["1.2"]
    assert events.invalid_row_counts == {"page_view": 2101}


@pytest.mark.parametrize("columns", [["key"], ["item_id"], ["event_params.key", "item_id"]])
def test_flattened_ga4_rows_are_collapsed_to_one_per_event(columns):
    table = pl.DataFrame(
        {"user_pseudo_id": "1.2", "event_timestamp": START_EPOCH, "event_name": ["scroll"] * 2 + ["purchase"]}
    )
    for name in columns:
        table = table.join(pl.DataFrame({name: ["b", "a"]}), how="cross")
    events = read(table)
    assert sorted(events.table["event"]) == ["purchase", "scroll", "scroll"]
    assert events.dropped_row_counts == {FLATTENED_ROW_REASON: len(table) - 3}


@pytest.mark.parametrize(
    ("event_column", "prefix"), [("name", ""), ("mp_event_name", "mp_"), ("event", "mp_reserved_"), ("event", "$")]
)
def test_mixpanel_warehouse_columns_are_read_with_any_prefix(tmp_path, event_column, prefix):
    view = {event_column: "view", "time": START_EPOCH, "distinct_id": "ada", f"{prefix}insert_id": "1"}
    view[f"{prefix}device_id"] = "d"
    order = {event_column: "buy", "time": START_EPOCH + 9, "distinct_id": "ada", f"{prefix}insert_id": "2"}
    path = write_json_lines(tmp_path / "a.jsonl", [view, order, order])
    assert read_user_events(path) == [("d", "view"), ("d", "buy")]


def test_segment_server_table_is_matched_to_user_of_screens_table(tmp_path):
    record = {"id": "1", "user_id": "ada", "timestamp": START_EPOCH, "received_at": START_EPOCH}
    pl.DataFrame([record | {"anonymous_id": "app"}]).write_csv(tmp_path / "screens.csv")
    order = {"id": "2", "timestamp": START_EPOCH + 9, "event": "order_completed", "event_text": "Order Completed"}
    pl.DataFrame([record | order]).write_csv(tmp_path / "order_completed.csv")
    assert read_user_events(tmp_path) == [("app", "screen"), ("app", "order_completed")]


@pytest.mark.parametrize("convert_case", [str.lower, str.upper])
def test_snowplow_json_lines_support_app_sessions_and_multiple_entity_versions(tmp_path, convert_case):
    base = {"collector_tstamp": START_EPOCH, "event": "unstruct", "event_name": "snowplow_ecommerce_action"}
    app_session = {"contexts_com_snowplowanalytics_snowplow_client_session_1": [{"userId": "app"}]}
    view = base | {"event_id": "1", "domain_userid": "web", f"{ACTION_COLUMN}_0_2": {"type": "product_view"}}
    order = base | {"event_id": "2", "collector_tstamp": START_EPOCH + 9, ACTION_COLUMN: {"type": "transaction"}}
    records = [{convert_case(name): value for name, value in record.items()} for record in (view, order | app_session)]
    path = write_json_lines(tmp_path / "a.jsonl", records)
    expected = [("web", "product_view"), ("app", "transaction")]
    assert read_user_events(path) == expected
    assert read_user_events(pl.read_ndjson(path)) == expected


def test_account_field_absent_from_json_sample_is_read(tmp_path):
    view = {"time": START_EPOCH, "event": "view", "visitor_id": "a"}
    order = {"time": START_EPOCH + 9, "event": "buy", "user_id": "ada"}
    path = write_json_lines(tmp_path / "a.jsonl", [view] * ROWS_BEYOND_SAMPLE + [view | {"user_id": "ada"}, order])
    assert read_user_events(path)[-1] == ("a", "buy")


def test_snowplow_entity_absent_from_json_sample_is_read(tmp_path):
    view = {"collector_tstamp": START_EPOCH, "domain_userid": "a", "event": "page_view"}
    order = view | {"event_name": "snowplow_ecommerce_action", ACTION_COLUMN: {"type": "transaction"}}
    path = write_json_lines(tmp_path / "a.jsonl", [view] * ROWS_BEYOND_SAMPLE + [order])
    assert read(path).event_names == ["page_view", "transaction"]
