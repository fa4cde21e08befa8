"""Events written in the format of each vendor are read back unchanged."""

import csv
import gzip
import json
import zipfile
from collections import Counter
from datetime import UTC, datetime, timedelta
from operator import attrgetter
from typing import NamedTuple

import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from clickheat import ClickheatError
from clickheat.data.ingest.formats.vendors import SNOWPLOW_HEADER, VENDORS
from clickheat.data.ingest.reader import read

START_TIME = datetime(2025, 3, 29, 9, tzinfo=UTC)


class SourceEvent(NamedTuple):
    """A vendor-independent event, from which the `make_*_record` functions build records."""

    message_id: str
    user_id: str
    time: datetime
    role: str
    item: str
    value: float

    def select_by_role(self, view, cart, purchase):
        return {"view": view, "cart": cart, "purchase": purchase}[self.role]

    def to_epoch(self, ticks_per_second):
        return int(self.time.timestamp()) * ticks_per_second

    @property
    def naive_time(self):
        return f"{self.time:%Y-%m-%d %H:%M:%S}"

    @property
    def segment_name(self):
        return self.select_by_role("Product Viewed", "Product Added", "Order Completed")

    @property
    def properties(self):
        if self.role == "purchase":
            return {"total": self.value, "products": [{"product_id": self.item, "price": 1}]}
        return {"product_id": self.item, "price": self.value}


def make_source_events(rows):
    """Return an event for each of `rows`: user id, seconds since `START_TIME`, role, item and value."""
    return [
        SourceEvent(f"m{index}", user_id, START_TIME + timedelta(seconds=seconds), role, item, value)
        for index, (user_id, seconds, role, item, value) in enumerate(rows)
    ]


SOURCE_EVENT_LISTS = st.lists(
    st.tuples(
        st.sampled_from(["0", "7", "007", "9060000000000000001", "9060000000000000002"]),
        st.integers(0, 3 * 86400),
        st.sampled_from(["view", "cart", "purchase"]),
        st.sampled_from(["1", "01", "123456789012345678"]),
        st.integers(1, 500_000).map(lambda cents: cents / 100),
    ),
    min_size=1,
    max_size=12,
).map(make_source_events)
SESSION = make_source_events([("7", 0, "view", "1", 5.0), ("7", 60, "cart", "1", 5.0), ("7", 90, "purchase", "1", 6.5)])


def make_ga4_record(event):
    return {
        "event_timestamp": str(event.to_epoch(10**6)),
        "event_name": event.select_by_role("view_item", "add_to_cart", "purchase"),
        "user_pseudo_id": event.user_id,
        "event_params": [{"key": "page_title", "value": {"string_value": f"Page {event.item}"}}],
        "items": [{"item_id": event.item, "price": event.value}],
        "user_ltv": {"revenue": 9},
        "device": {"category": "mobile"},
    }


def make_segment_record(event):
    call = {
        "messageId": event.message_id,
        "anonymousId": event.user_id,
        "timestamp": event.time.isoformat(),
        "type": "track",
    }
    return call | {"event": event.segment_name, "properties": event.properties}


def make_segment_warehouse_record(event):
    row = {
        "id": event.message_id,
        "anonymous_id": event.user_id,
        "received_at": "2030-01-01 00:00:00",
        "timestamp": event.naive_time,
    }
    return row | {"event": event.segment_name.lower().replace(" ", "_"), "product_id": event.item, "price": event.value}


def make_snowplow_record(event):
    entities = [
        {"schema": "iglu:com.example/page/jsonschema/1-0-0", "data": {"id": "not an item"}},
        {"schema": "iglu:com.example/product/jsonschema/1-0-0", "data": {"id": event.item, "price": event.value}},
    ]
    return dict.fromkeys(SNOWPLOW_HEADER, "") | {
        "collector_tstamp": event.naive_time,
        "event": "unstruct",
        "event_id": event.message_id,
        "domain_userid": event.user_id,
        "contexts": json.dumps({"data": entities}),
        "unstruct_event": json.dumps(
            {"data": {"data": {"type": event.select_by_role("product_view", "add_to_cart", "transaction")}}}
        ),
        "event_name": "snowplow_ecommerce_action",
    }


def make_snowflake_record(event):
    return {
        "COLLECTOR_TSTAMP": event.time.replace(tzinfo=None),
        "DOMAIN_USERID": event.user_id,
        "EVENT": "unstruct",
        "EVENT_NAME": "snowplow_ecommerce_action",
        "UNSTRUCT_EVENT_COM_X_ECOMMERCE_SNOWPLOW_ECOMMERCE_ACTION_1": json.dumps({"type": event.role}),
        "CONTEXTS_COM_X_ECOMMERCE_PRODUCT_1": json.dumps([{"id": event.item, "price": event.value}]),
    }


def make_amplitude_record(event):
    row = {
        "amplitude_id": f"1{event.user_id}",
        "device_id": event.user_id,
        "event_time": event.naive_time,
        "uuid": event.message_id,
        "event_id": 0,
    }
    return row | {"event_type": event.segment_name, "event_properties": event.properties}


def make_mixpanel_record(event):
    ids = {"distinct_id": f"$device:{event.user_id}", "$device_id": event.user_id, "$insert_id": event.message_id}
    return {"event": event.segment_name, "properties": {"time": event.to_epoch(1)} | ids | event.properties}


def make_mixpanel_warehouse_record(event):
    row = {
        "name": event.segment_name,
        "time": event.naive_time,
        "distinct_id": f"$device:{event.user_id}",
        "device_id": event.user_id,
    }
    return row | {"insert_id": event.message_id, "properties": json.dumps(event.properties)}


def make_posthog_record(event):
    row = {
        "uuid": event.message_id,
        "distinct_id": f"c{event.user_id}",
        "person_id": event.user_id,
        "timestamp": event.time,
    }
    return row | {"event": event.segment_name, "properties": json.dumps(event.properties, indent=1)}


def make_shopify_record(event):
    variant = {"product": {"id": event.item}, "price": {"amount": event.value}}
    order = {"checkout": {"lineItems": [{"variant": variant}], "totalPrice": {"amount": event.value}}}
    return {
        "id": event.message_id,
        "clientId": event.user_id,
        "timestamp": event.time.isoformat(),
        "type": "standard",
        "name": event.select_by_role("product_viewed", "product_added_to_cart", "checkout_completed"),
        "data": event.select_by_role({"productVariant": variant}, {"cartLine": {"merchandise": variant}}, order),
    }


def make_wrapped_shopify_record(event):
    return {"received": 1, "payload": make_shopify_record(event)}


def make_retailrocket_record(event):
    name = event.select_by_role("view", "addtocart", "transaction")
    return {"timestamp": event.to_epoch(1000), "visitorid": event.user_id, "event": name, "itemid": event.item}


def make_taobao_record(event):
    return dict(enumerate([event.user_id, event.item, 5, event.select_by_role("pv", "cart", "buy"), event.to_epoch(1)]))


def make_rees46_record(event):
    row = {
        "event_time": f"{event.naive_time} UTC",
        "event_type": event.role,
        "product_id": event.item,
        "price": event.value,
    }
    return row | {"user_id": event.user_id, "user_session": event.message_id}


def make_otto_record(event):
    return {
        "session": event.user_id,
        "events": [
            {"aid": event.item, "ts": event.to_epoch(1000), "type": event.select_by_role("clicks", "carts", "orders")}
        ],
    }


def make_jdata_record(event):
    time = f"{event.time + timedelta(hours=8):%Y-%m-%d %H:%M:%S}"
    return {
        "user_id": f"{event.user_id}.0",
        "sku_id": event.item,
        "time": time,
        "model_id": "",
        "type": event.select_by_role(1, 2, 4),
    }


def make_table_record(event):
    return {
        "Customer ID": event.user_id,
        "Timestamp": event.naive_time,
        "Action": event.role,
        "SKU": event.item,
        "Price": event.value,
    }


def write_records(path, records):
    """Write `records` in the file format of the extension of `path`. A `.bare.csv` file has no header."""
    extension = path.name.partition(".")[2]
    if extension == "parquet":
        pl.DataFrame(records).write_parquet(path)
    elif extension == "xlsx":
        pl.DataFrame(records).write_excel(path)
    elif extension == "json":
        path.write_text(json.dumps(records, indent=1))
    elif extension == "tsv":
        path.write_text("".join("\t".join(record.values()) + "\n" for record in records))
    elif extension.endswith("csv"):
        with path.open("w", newline="") as stream:
            writer = csv.writer(stream)
            if extension == "csv":
                writer.writerow(records[0].keys())
            writer.writerows(record.values() for record in records)
    else:
        lines = "".join(json.dumps(record) + "\n" for record in records).encode()
        if extension == "zip":
            with zipfile.ZipFile(path, "w") as archive:
                archive.writestr("1/day.json.gz", gzip.compress(lines))
        else:
            path.write_bytes(gzip.compress(lines) if extension.endswith("gz") else lines)
    return path


# The format name, record factory and file extension of each case.
EXPORTS = [
    ("ga4", make_ga4_record, "jsonl"),
    ("ga4", make_ga4_record, "parquet"),
    ("segment", make_segment_record, "jsonl.gz"),
    ("segment", make_segment_record, "json"),
    ("segment-warehouse", make_segment_warehouse_record, "csv"),
    ("snowplow", make_snowplow_record, "tsv"),
    ("snowplow", make_snowplow_record, "csv"),
    ("snowplow", make_snowflake_record, "parquet"),
    ("amplitude", make_amplitude_record, "zip"),
    ("mixpanel", make_mixpanel_record, "jsonl"),
    ("mixpanel-warehouse", make_mixpanel_warehouse_record, "csv"),
    ("posthog", make_posthog_record, "parquet"),
    ("shopify", make_shopify_record, "jsonl"),
    ("shopify", make_wrapped_shopify_record, "jsonl"),
    ("retailrocket", make_retailrocket_record, "csv"),
    ("taobao", make_taobao_record, "bare.csv"),
    ("rees46", make_rees46_record, "csv"),
    ("otto", make_otto_record, "jsonl"),
    ("otto", make_otto_record, "parquet"),
    ("jdata", make_jdata_record, "csv"),
    *(("table", make_table_record, extension) for extension in ("csv", "parquet", "xlsx", "jsonl")),
]
FORMATS_WITHOUT_VALUES = ("retailrocket", "taobao", "otto", "jdata")


def parametrize_exports(exports):
    ids = [f"{format_name}.{extension}" for format_name, _, extension in exports]
    return pytest.mark.parametrize(("format_name", "make_record", "extension"), exports, ids=ids)


def test_every_vendor_has_a_test_case():
    assert {format_name for format_name, *_ in EXPORTS} == {*VENDORS, "table"}


@parametrize_exports(EXPORTS)
@settings(max_examples=6, derandomize=True, deadline=None, database=None)
@given(source_events=SOURCE_EVENT_LISTS)
def test_events_round_trip_through_every_format(tmp_path_factory, format_name, make_record, extension, source_events):
    path = tmp_path_factory.mktemp("export") / f"export.{extension}"
    write_records(path, [make_record(event) for event in source_events])
    events = read(path)
    assert events.format == format_name
    assert events.dropped_row_counts == {}

    columns = ["user_id", "time", "role", "item"]
    if format_name not in FORMATS_WITHOUT_VALUES:
        columns.append("value")
    actual = events.table.with_columns(
        user_id="user", role=pl.col("event").cast(pl.String).replace_strict(events.roles)
    )
    assert Counter(actual.select(columns).rows()) == Counter(map(attrgetter(*columns), source_events))

    stored_plan = json.loads(json.dumps(events.plan))
    assert read(path, **stored_plan).table.equals(events.table)


# The paths of the account id, the order id and the user agent in the records of each factory.
CLEANING_FIELD_PATHS = {
    make_ga4_record: ("user_id", "ecommerce.transaction_id", "user_agent"),
    make_segment_record: ("userId", "properties.order_id", "context.userAgent"),
    make_segment_warehouse_record: ("user_id", "order_id", "context_user_agent"),
    make_snowplow_record: ("user_id", "tr_orderid", "useragent"),
    make_snowflake_record: ("USER_ID", "TR_ORDERID", "USERAGENT"),
    make_amplitude_record: ("user_id", "event_properties.order_id", "user_agent"),
    make_mixpanel_record: ("properties.$user_id", "properties.order_id", "properties.$user_agent"),
    make_mixpanel_warehouse_record: ("user_id", "order_id", "user_agent"),
    make_posthog_record: ("distinct_id", "order_id", "user_agent"),
    make_table_record: ("Account ID", "Order ID", "User Agent"),
}


def make_record_with_cleaning_fields(make_record, event, account, order_id, agent):
    record = make_record(event)
    for path, value in zip(CLEANING_FIELD_PATHS[make_record], (account, order_id, agent), strict=True):
        parent_name, _, name = path.rpartition(".")
        parent = record.setdefault(parent_name, {}) if parent_name else record
        parent[name] = value
    if make_record is make_table_record:
        return {"Visitor ID": record.pop("Customer ID"), **record}
    return record


@parametrize_exports([export for export in EXPORTS if export[1] in CLEANING_FIELD_PATHS])
@settings(max_examples=4, derandomize=True, deadline=None, database=None)
@given(source_events=SOURCE_EVENT_LISTS, server_id_template=st.sampled_from(["backend", "hash-{}"]))
def test_cleaning_rules_apply_in_every_format(
    tmp_path_factory, format_name, make_record, extension, source_events, server_id_template
):
    """Each user logs in first. A server sends each order twice and refunds it. One row is from a robot."""
    login_time = START_TIME - timedelta(minutes=1)
    user_ids = sorted({event.user_id for event in source_events})
    logins = [SourceEvent(f"in{user_id}", user_id, login_time, "view", "1", 1.0) for user_id in user_ids]
    browser_events = logins + [event for event in source_events if event.role != "purchase"]
    orders = [event for event in source_events if event.role == "purchase"]
    orders.append(logins[0]._replace(message_id="buy", time=START_TIME, role="purchase"))

    # Each row is an event, its account id, its order id and its user agent.
    rows = [(event, f"c{event.user_id}", "", "Mozilla/5.0 Firefox/131.0") for event in browser_events]
    rows.append((logins[0]._replace(message_id="bot", user_id="bot"), "", "", "Googlebot/2.1"))
    for order in orders:
        original = order._replace(user_id=server_id_template.format(order.user_id))
        repeat = original._replace(message_id=f"{order.message_id}+", time=order.time + timedelta(days=4))
        refund = original._replace(message_id=f"{order.message_id}-", value=-order.value)
        for event in (original, repeat, refund):
            rows.append((event, f"c{order.user_id}", order.message_id, "python-requests/2.32"))
    records = [make_record_with_cleaning_fields(make_record, *row) for row in rows]

    events = read(write_records(tmp_path_factory.mktemp("export") / f"export.{extension}", records))
    assert events.format == format_name
    assert events.dropped_row_counts == {"robot": 1, "order seen again": len(orders)}
    actual = events.table.select("user", "time", pl.col("event").cast(pl.String).replace(events.roles))
    refunds = [order._replace(role="refund") for order in orders]
    expected = [(event.user_id, event.time, event.role) for event in browser_events + orders + refunds]
    assert Counter(actual.rows()) == Counter(expected)


@pytest.mark.parametrize("event_name", ["session_end", "$session_end", "[Amplitude] End Session", "Session Ended"])
@pytest.mark.parametrize(
    ("make_record", "event_column"),
    [(make_amplitude_record, "event_type"), (make_segment_record, "event"), (make_table_record, "Action")],
)
def test_backdated_events_are_dropped_in_any_format(tmp_path, make_record, event_column, event_name):
    records = [make_record(SESSION[0]), make_record(SESSION[1]) | {event_column: event_name}]
    events = read(write_records(tmp_path / "a.jsonl", records))
    assert len(events.table) == 1
    assert list(events.dropped_row_counts.values()) == [1]


@pytest.mark.parametrize(
    "make_record", [make_segment_record, make_amplitude_record, make_mixpanel_record, make_shopify_record]
)
def test_redelivered_events_are_dropped_regardless_of_file_order(tmp_path, make_record):
    records = [make_record(event) for event in SESSION]
    first_path = write_records(tmp_path / "a.jsonl", records)
    second_path = write_records(tmp_path / "b.jsonl", records[1:])
    events = read([second_path, first_path, second_path])
    assert len(events.table) == 3
    assert events.dropped_row_counts == {"delivered more than once": 2}
    assert events.table.equals(read(tmp_path).table)


def test_redelivery_requires_all_key_fields_to_match(tmp_path):
    view = make_snowplow_record(SESSION[0])
    records = [view | {"event_fingerprint": fingerprint} for fingerprint in "aab"]
    records += [view | {"event_id": ""}] * 2
    for name in ("page_ping", "transaction_item"):
        records.append(view | {"event_id": name, "event": name, "event_name": name})
    events = read(write_records(tmp_path / "a.tsv", records))
    assert len(events.table) == 4
    assert events.dropped_row_counts == {
        "delivered more than once": 1,
        "not behaviour: page_ping": 1,
        "not behaviour: transaction_item": 1,
    }


def test_server_side_order_is_assigned_to_previously_identified_user(tmp_path):
    view, cart, order = map(make_segment_record, SESSION)
    calls = [
        view | {"type": "page", "event": None},
        cart | {"type": "identify", "userId": "ada"},
        order | {"anonymousId": None, "userId": "ada"},
        view | {"messageId": "too early", "anonymousId": None, "userId": "ada"},
    ]
    events = read(write_records(tmp_path / "a.jsonl", calls))
    assert events.table.select("user", "event").rows() == [
        ("7", "page"),
        ("7", "Order Completed"),
        ("ada", "Product Viewed"),
    ]
    assert events.dropped_row_counts == {"not behaviour: identify": 1}
    assert sum(events.changed_row_counts.values()) == 2


def omit_keys(record, *keys):
    return {key: value for key, value in record.items() if key not in keys}


def test_segment_warehouse_tables_are_merged_by_id(tmp_path):
    records = [make_segment_warehouse_record(event) for event in SESSION]
    tracks = [omit_keys(record, "product_id", "price") for record in records]
    write_records(tmp_path / "a_tracks.csv", tracks)
    write_records(tmp_path / "order_completed.csv", records[2:])
    write_records(tmp_path / "pages.csv", [omit_keys(tracks[0], "event") | {"id": "p", "path": "/"}])
    assert dict(read(tmp_path).table.select("event", "value").rows()) == {
        "page": None,
        "product_viewed": None,
        "product_added": None,
        "order_completed": 6.5,
    }


def test_ga4_item_falls_back_to_page_title_and_plan_records_it(tmp_path):
    records = [make_ga4_record(event) | {"items": [{"item_id": "1"}, {"item_id": "2"}]} for event in SESSION]
    events = read(write_records(tmp_path / "first.jsonl", records))
    assert events.table["item"].to_list() == ["Page 1"] * 3

    single_item_path = write_records(tmp_path / "later.parquet", [make_ga4_record(SESSION[0])])
    assert read(single_item_path).table["item"].item() == "1"
    assert read(single_item_path, **events.plan).table["item"].item() == "Page 1"

    generic_table = pl.DataFrame({"user": ["a"], "time": [START_TIME], "event": ["view_item"], "item": ["x"]})
    assert read(generic_table, **events.plan).table["item"].item() == "x"


def test_ga4_daily_table_supersedes_intraday_table_and_user_ltv_is_rejected(tmp_path):
    for name in ("events_20250329", "events_intraday_20250329", "events_intraday_20250330"):
        records = [make_ga4_record(event) | {"user_pseudo_id": name} for event in SESSION]
        write_records(tmp_path / f"{name}.jsonl", records)
    events = read(tmp_path)
    assert len(events.table) == 6
    assert events.attributes == ("device",)
    with pytest.raises(ClickheatError, match="gives purchases away"):
        read(tmp_path, attributes="user_ltv.revenue")


def test_timezone_option_does_not_override_utc_of_vendor(tmp_path):
    path = write_records(tmp_path / "a.jsonl", [make_amplitude_record(SESSION[0])])
    assert read(path, timezone="Asia/Tokyo").table["time"].item() == START_TIME


def test_nested_field_absent_from_json_sample_is_read(tmp_path):
    view = make_segment_record(SESSION[0])
    views = [view | {"messageId": index, "properties": "of another type"} for index in range(2500)]
    path = write_records(tmp_path / "a.jsonl", [*views, make_segment_record(SESSION[2])])
    assert read(path).table["value"].drop_nulls().to_list() == [6.5]


def test_mixed_formats_raise_error_that_names_both_files(tmp_path):
    write_records(tmp_path / "one.jsonl", [make_segment_record(event) for event in SESSION])
    write_records(tmp_path / "two.csv", [make_rees46_record(event) for event in SESSION])
    with pytest.raises(ClickheatError, match=r"one\.jsonl is in the segment format, but .*two\.csv is in the rees46"):
        read(tmp_path)


@pytest.mark.parametrize("file_name", ["a.jsonl", "a.parquet"])
def test_ga4_attributes_include_engagement_and_referral_flag_but_not_source_value(tmp_path, file_name):
    def make_parameter(key, text=None, number=None):
        return {"key": key, "value": {"string_value": text, "int_value": number}}

    parameters = [
        make_parameter("source", "shop.test"),
        make_parameter("engagement_time_msec", number=1500),
        make_parameter("page_title", "A"),
    ]
    records = [
        make_ga4_record(event) | {"event_params": [parameter]}
        for event, parameter in zip(SESSION, parameters, strict=True)
    ]
    table = pl.DataFrame(records)
    write_table = table.write_ndjson if file_name.endswith("jsonl") else table.write_parquet
    write_table(tmp_path / file_name)
    events = read(tmp_path / file_name)
    assert events.table.select("referred", "engagement").rows() == [("yes", None), (None, 1500.0), (None, None)]
    assert {"referred", "engagement"} <= set(events.attributes)
    assert "shop.test" not in events.table.write_csv()


def test_engagement_column_of_generic_table_requires_attributes_option_and_may_be_text():
    table = pl.DataFrame({"user": ["a"], "time": [1729930445], "event": ["view"], "engagement": ["high"]})
    assert "engagement" not in read(table).table
    assert read(table, attributes="engagement").table["engagement"].to_list() == ["high"]
