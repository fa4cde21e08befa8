"""The endpoints of Segment's HTTP API."""

import json
from datetime import UTC, datetime, timedelta

import pytest

import clickheat
from tests.applications.server.clients import (
    BASE_TIME,
    get_event_counts,
    make_segment_call,
    open_test_client,
    write_json_lines,
)

PRODUCT_PROPERTIES = {"product_id": "sku-1001", "price": 20}


def post_batch(client, *calls, **batch_fields):
    response = client.post("/v1/batch", json={"batch": calls, **batch_fields})
    assert response.status_code == 200
    return response.json()


@pytest.mark.parametrize("is_reversed", [False, True])
def test_live_scores_equal_export_scores_in_either_arrival_order(run, client, tmp_path, is_reversed):
    mobile_context = {"device": {"type": "mobile"}}
    irregular_properties = {"product_id": 1.5, "category": ["a", "b"], "revenue": "n/a", "price": "$1,299"}
    cart_call = make_segment_call("track", 9, userId="7", event="Add To Cart", properties=PRODUCT_PROPERTIES)
    calls = [
        make_segment_call(
            "track", 0, anonymousId="a1", event="Product View", properties=PRODUCT_PROPERTIES, context=mobile_context
        ),
        make_segment_call("track", 2, anonymousId="a1", event="Product View", properties=irregular_properties),
        make_segment_call("identify", 5, anonymousId="a1", userId=7),
        cart_call,
        cart_call,
        make_segment_call("page", 12, userId="8"),
        make_segment_call("page", 15, anonymousId="phone", userId="7"),
        make_segment_call("track", 20, userId="7", event="Checkout"),
    ]
    for call in reversed(calls) if is_reversed else calls:
        post_batch(client, call)
        get_event_counts(client, "a1", "phone", "7")  # fills the cache, so that a missing invalidation fails the test
    assert get_event_counts(client, "a1", "phone", "7", "8") == [3, 2, 0, 1]

    export = write_json_lines(tmp_path / "segment.jsonl", calls)
    expected = dict(run.score_table(export).select("user", "probability").rows())
    live_scores = {user_id: client.get(f"/visitors/{user_id}").json()["probability"] for user_id in expected}
    assert live_scores == pytest.approx(expected, abs=1e-6)


def test_naive_timestamp_is_utc_regardless_of_run_timezone(shop_events, tmp_path):
    timestamps = ("2024-05-01 12:00:00", "20240501120000")  # each is also the id of its user
    calls = [make_segment_call("page", anonymousId=timestamp, timestamp=timestamp) for timestamp in timestamps]
    run = clickheat.train(shop_events, "logistic", timezone="Asia/Tokyo")
    with open_test_client(run, tmp_path) as client:
        post_batch(client, *calls)
        stored_times = {client.get(f"/visitors/{user_id}").json()["time"] for user_id in timestamps}
    assert stored_times == {BASE_TIME.isoformat()}


def test_batch_stores_valid_calls_and_reports_invalid_calls(client):
    invalid_calls = [
        make_segment_call("page", 1, anonymousId="a", timestamp="?"),
        make_segment_call("page", 2),
        make_segment_call("track", 3, anonymousId="a"),
        7,
        make_segment_call("alias", userId="7"),
    ]
    result = post_batch(client, make_segment_call("page", anonymousId="a"), *invalid_calls)
    assert [error["field"] for error in result["errors"]] == [
        "batch[1].timestamp",
        "batch[2].anonymousId",
        "batch[3].event",
        "batch[4].anonymousId",
        "batch[5].previousId",
    ]
    assert result["accepted"] == 1
    assert result["refused"] == 5
    assert get_event_counts(client, "a") == [1]
    assert [client.post("/v1/batch", content=body).status_code for body in (b"{", b"[]", b"{}")] == [400] * 3


def test_batch_context_supplies_defaults_for_call_context(run, client):
    batch_context = {"device": {"type": "mobile"}, "campaign": {"medium": "email"}}
    call_context = {"library": {"name": "analytics-python"}, "device": {"id": "x"}, "campaign": {"medium": "paid"}}
    post_batch(client, make_segment_call("page", anonymousId="a", context=call_context), context=batch_context)
    (attributes,) = client.service.store._connection.execute("SELECT attributes FROM events").fetchone()
    assert json.loads(attributes) == {"device": "mobile", "source": "paid"}


@pytest.mark.parametrize("path", ["track", "page", "screen", "t", "p", "s"])
def test_url_path_determines_type_of_single_call(client, path):
    link_call = make_segment_call(None, anonymousId="a", userId="7")
    for link_path in ("identify", "group"):
        assert client.post(f"/v1/{link_path}", json=link_call).status_code == 200
    assert client.post(f"/v1/{path}", json={"userId": "7", "event": "Add To Cart"}).json()["accepted"] == 1
    assert get_event_counts(client, "a", "7") == [1, 0]
    response = client.post(f"/v1/{path}", json={"event": "Add To Cart"})
    assert response.status_code == 400
    assert response.json()["field"] == "anonymousId"


def test_batch_is_accepted_at_alternative_paths(client):
    for seconds, path in enumerate(("b", "import", "import/", "unknown")):
        client.post(f"/v1/{path}", json={"batch": [make_segment_call("page", seconds, anonymousId="a")]})
    assert get_event_counts(client, "a") == [3]


def test_alias_resolves_to_previous_user_or_account(client):
    first_alias = make_segment_call("alias", 1, previousId="a", userId="old")
    post_batch(client, make_segment_call("page", 0, anonymousId="a"), first_alias)
    client.post("/v1/alias", json=make_segment_call("alias", 2, previousId="old", userId="new"))
    post_batch(client, make_segment_call("page", 3, userId="old"), make_segment_call("page", 4, userId="new"))
    assert get_event_counts(client, "a", "old", "new") == [3, 0, 0]


def test_write_key_in_body_authorizes_only_segment_endpoints(run, tmp_path):
    page_call = make_segment_call("page", anonymousId="a")
    with open_test_client(run, tmp_path, token="s3cret") as client:
        for credentials in ({}, {"writeKey": "wrong"}, {"writeKey": ["s3cret"]}, {"writeKey": "é"}):
            assert client.post("/v1/batch", json={"batch": [page_call], **credentials}).status_code == 401
            assert client.post("/v1/page", json=page_call | credentials).status_code == 401
        assert client.post("/events", json={"writeKey": "s3cret"}).status_code == 401
        post_batch(client, page_call, writeKey="s3cret")
        assert client.post("/v1/page", json={"anonymousId": "a", "writeKey": "s3cret"}).status_code == 200
        assert client.get("/visitors/a", auth=("s3cret", "")).json()["events"] == 2


@pytest.mark.parametrize(
    ("skew_seconds", "call_fields", "is_corrected"),
    [(3600, {}, True), (-86400, {}, True), (0, {}, False), (3600, {"receivedAt": "2024-05-01T12:00:01Z"}, False)],
)
def test_clock_skew_is_corrected_unless_segment_corrected_it(client, skew_seconds, call_fields, is_corrected):
    sent_time = datetime.now(UTC) + timedelta(seconds=skew_seconds)
    post_batch(client, make_segment_call("page", anonymousId="a", **call_fields), sentAt=sent_time.isoformat())
    correction = datetime.fromisoformat(client.get("/visitors/a").json()["time"]) - BASE_TIME
    expected_seconds = pytest.approx(-skew_seconds, abs=2) if is_corrected else 0
    assert correction.total_seconds() == expected_seconds


def test_skew_corrected_call_is_deduplicated_against_history(run, tmp_path):
    def post_with_clock_skew(client, offsets_seconds):
        calls = [make_segment_call("page", 3600 + seconds, anonymousId="a") for seconds in offsets_seconds]
        sent_time = datetime.now(UTC) + timedelta(hours=1)
        post_batch(client, *calls, sentAt=sent_time.isoformat())

    history_calls = [make_segment_call("page", seconds - 0.137, anonymousId="a") for seconds in (-60, 0, 1, 2, 30)]
    export = write_json_lines(tmp_path / "a.jsonl", history_calls)
    with open_test_client(run, tmp_path / "state") as client:
        post_with_clock_skew(client, (0, 1, 2))
    for _ in range(2):
        with open_test_client(run, tmp_path / "state", export) as client:
            post_with_clock_skew(client, (2, 30, 31))
            assert get_event_counts(client, "a") == [6]


def test_webhook_accepts_every_call_type_and_lists(client):
    calls = [
        make_segment_call("identify", 0, anonymousId="a", userId="7"),
        make_segment_call("page", 1, anonymousId="a"),
        make_segment_call("track", 2, userId="7", event="Checkout"),
        make_segment_call("group", 3, userId="7"),
        [make_segment_call("screen", 4, userId="7"), make_segment_call("delete", 5, userId="7")],
    ]
    assert [client.post("/v1/webhook", json=call).json()["accepted"] for call in calls] == [1] * 5
    assert get_event_counts(client, "a") == [3]


def test_defective_value_in_any_field_does_not_lose_other_calls(client):
    raw_values = [rb'"tea \ud83c"', rb'"\uDF75\ud83c\\"', b'"tea \xf0\x9f"', b'"a\nb"', rb'"\u0000"', b'"1.2E+17"']
    raw_values += [b"9" * 5000, b"9" * 400, b"-1e999", b"NaN", b"true", b"[" * 300 + b"]" * 300, b'{"a": []}']
    raw_values += [b'"9999-12-31T23:59:59-23:59"', b'"0000-00-00"', b"9223372036854775807"]
    call_fields = ["anonymousId", "userId", "messageId", "timestamp", "sentAt", "type", "event", "context"]
    overrides = [{name: "@"} for name in (*call_fields, "properties")]
    property_names = ["product_id", "total", "price", "quantity", "currency", "order_id", "products", "category"]
    overrides += [{"properties": {"price": 5, name: "@"}} for name in property_names]
    overrides += [{"context": {"userAgent": "@", "library": {"name": "@"}}}]
    overrides += [{"type": "alias", "anonymousId": None, "userId": "7", "previousId": "@"}]
    for index, raw_value in enumerate(raw_values):
        base_call = make_segment_call("track", anonymousId=f"b{index}", event="Order Completed", messageId=None)
        calls = [base_call | override for override in overrides]
        calls.append(make_segment_call("page", index, anonymousId="a"))
        body = json.dumps({"batch": calls}).encode().replace(b'"@"', raw_value)
        assert client.post("/v1/batch", content=body).status_code == 200, raw_value
    assert get_event_counts(client, "a") == [len(raw_values)]
