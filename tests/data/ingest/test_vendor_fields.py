"""The vendor-specific amounts, accounts, attributes, event names and epochs."""

import json

import polars as pl
import pytest

from clickheat.data.ingest.reader import read

START_EPOCH = 1741986300


@pytest.fixture
def read_records(tmp_path):
    def write_and_read(records, **options):
        path = tmp_path / "events.jsonl"
        path.write_text("\n".join(map(json.dumps, records)))
        return read(path, **options)

    return write_and_read


def make_ga4_event(event_name, **fields):
    return {"user_pseudo_id": "a", "event_timestamp": START_EPOCH * 10**6, "event_name": event_name, **fields}


def make_amplitude_event(event_name, **properties):
    return {
        "amplitude_id": 1,
        "event_type": event_name,
        "event_time": "2025-03-14 10:00:00",
        "event_properties": properties,
    }


def make_mixpanel_event(event_name, seconds=0, delay_seconds=None):
    properties = {"distinct_id": "a", "time": START_EPOCH + seconds}
    if delay_seconds is not None:
        properties["mp_processing_time_ms"] = (START_EPOCH + seconds + delay_seconds) * 1000
    return {"event": event_name, "properties": properties}


def make_shopify_order(user_id, amount, currency):
    checkout = {
        "order": {"id": user_id, "customer": {"id": 88}},
        "totalPrice": {"amount": amount, "currencyCode": currency},
    }
    return {
        "clientId": user_id,
        "name": "checkout_completed",
        "timestamp": "2025-03-14T10:00:00Z",
        "data": {"checkout": checkout},
    }


def get_seconds(events):
    return (events.table["time"].dt.epoch("s") - START_EPOCH).to_list()


def test_ga4_uses_converted_amounts(read_records):
    events = read_records(
        [
            make_ga4_event("view_item", items=[{"item_id": "x", "price": 900, "price_in_usd": 6}]),
            make_ga4_event("purchase", ecommerce={"purchase_revenue": 1800, "purchase_revenue_in_usd": 12}),
            make_ga4_event("purchase", ecommerce={"purchase_revenue_in_usd": 0}),
            make_ga4_event("in_app_purchase", user_pseudo_id="b", event_value_in_usd=3),
            make_ga4_event("screen_view", event_value_in_usd=1),
        ]
    )
    assert events.table["value"].to_list() == [6, 12, None, 3, None]
    assert (events.roles["in_app_purchase"], events.roles["screen_view"]) == ("purchase", "view")


def test_ga4_local_amounts_are_not_added(read_records):
    parameters = [[{"key": "currency", "value": {"string_value": currency}}] for currency in ("EUR", "JPY")]
    records = [
        make_ga4_event("purchase", ecommerce={"purchase_revenue": 9}, event_params=entry) for entry in parameters
    ]
    assert "value" not in read_records(records).table


@pytest.mark.parametrize(("properties", "expected_value"), [({}, 21), ({"$revenue": 19}, 19)])
def test_amplitude_revenue_is_a_purchase(read_records, properties, expected_value):
    record = make_amplitude_event("revenue_amount", **{"$productId": "x", "$price": 7, "$quantity": 3} | properties)
    events = read_records([record])
    assert events.roles == {"revenue_amount": "purchase"}
    assert events.table.select("item", "value").row(0) == ("x", expected_value)
    assert read_records([record, make_amplitude_event("Order Completed")]).roles == {"Order Completed": "purchase"}


def test_shopify_has_account_and_currency(read_records):
    events = read_records([make_shopify_order("a", 5, "EUR")])
    assert events.table.select("account", "value").row(0) == ("88", 5)
    assert "value" not in read_records([make_shopify_order("a", 5, "EUR"), make_shopify_order("b", 700, "JPY")]).table


def test_snowplow_tsv_has_attributes_and_base_currency(tmp_path):
    values_by_index = {3: "2025-03-14 10:00:00", 5: "transaction", 15: "a", 18: "JP", 44: "search", 61: "900"}
    values_by_index |= {101: "Tablet", 108: "JPY", 109: "5.5", 114: "EUR"}
    path = tmp_path / "enriched.tsv"
    path.write_text("\t".join(values_by_index.get(index, "") for index in range(131)) + "\n")
    events = read(path)
    assert events.table.select("country", "source", "device", "value").row(0) == ("JP", "search", "Tablet", 5.5)
    assert events.plan["learned"]["orders"] == {"currency": "EUR"}


def test_checkout_steps_have_the_checkout_role():
    table = pl.DataFrame(
        {"user": "a", "time": START_EPOCH, "event": ["Checkout Step Viewed", "Checkout Step Completed"]}
    )
    assert list(read(table).roles.values()) == ["checkout", "checkout"]


def test_telemetry_is_dropped_unless_the_plan_predates_it(read_records):
    records = list(map(make_mixpanel_event, ["view", "$mp_session_record", "$feature_flag_called", "$web_vitals"]))
    events = read_records(records)
    assert events.event_names == read_records(records, **events.plan).event_names == ["view"]
    del events.plan["learned"]["telemetry_events"]
    assert len(read_records(records, **events.plan).table) == 4


@pytest.mark.parametrize(
    ("delays_seconds", "expected_shifts"),
    [
        ([18002, 18001, 14403, 50000, None], [18000, 18000, 14400, 18000, 18000]),
        ([-19799, -19795], [-19800, -19800]),
        ([2, 1, 3600], [0, 0, 0]),
        ([500, 7000, 3600], [0, 0, 0]),
    ],
)
def test_local_mixpanel_epochs_are_converted(read_records, delays_seconds, expected_shifts):
    events = read_records([make_mixpanel_event("view", delay_seconds=delay) for delay in delays_seconds])
    assert get_seconds(events) == expected_shifts
    assert get_seconds(read_records([make_mixpanel_event("view")], **events.plan)) == expected_shifts[:1]


def test_earlier_plan_keeps_local_epochs(read_records):
    records = [make_mixpanel_event("view", delay_seconds=18000)]
    plan = read_records(records).plan
    del plan["learned"]["epoch_shift_us"]
    del plan["learned"]["fields"]["received_time_ms"]
    assert get_seconds(read_records(records, **plan)) == [0]
