"""The HTTP endpoints, tested in process. test_process.py tests a server on a real port."""

import asyncio
import gzip
import json
import sqlite3
import time
from dataclasses import replace
from datetime import timedelta

import numpy as np
import polars as pl
import pytest

import clickheat
from clickheat.applications.server import history_cache
from clickheat.applications.server.parsing import EventParser
from clickheat.applications.server.service import ScoringService
from clickheat.applications.server.store import EventStore
from clickheat.dataset.encoder import MAX_HISTORY_EVENTS
from tests.applications.server.clients import (
    BASE_TIME,
    get_probabilities,
    make_event,
    open_test_client,
    to_json_records,
)


def compute_batch_scores(run, events, moments):
    return run.score_table(events, moments.select("user", "time"))["probability"].to_numpy()


def compute_live_scores(client, events):
    return get_probabilities(client.post("/events", json=to_json_records(events)).json())


def filter_top_users(events, user_count):
    user_ids = events["user"].value_counts().sort("count", "user")["user"][-user_count:]
    return events.filter(pl.col("user").is_in(user_ids.to_list()))


def make_user_table(events):
    return events.select("user").unique().with_columns(age=pl.col("user").str.tail(2).cast(pl.Int32))


@pytest.mark.parametrize(("shuffle", "cache_bytes"), [(True, 10**6), (False, 10**6), (False, 5000)])
def test_live_scores_equal_batch_scores_with_late_and_tied_events(
    run, shop_events, client, monkeypatch, shuffle, cache_bytes
):
    monkeypatch.setattr(history_cache, "MAX_CACHE_BYTES", cache_bytes)
    events = filter_top_users(shop_events, 3).with_columns(pl.col("time").dt.truncate("1m"))
    events = events.sample(fraction=1, shuffle=shuffle, seed=0)
    assert events.select("user", "time").is_duplicated().any()
    sent_count = 0
    all_scores = []
    for batch_size in (1, 1, 1, 30, 1, 1, 60, 1, len(events)):
        batch = events.slice(sent_count, batch_size)
        sent_count += batch_size
        if batch_size == 1:
            live_scores = [client.post("/events", json=to_json_records(batch)[0]).json()["probability"]]
        else:
            live_scores = compute_live_scores(client, batch)
        all_scores += live_scores
        np.testing.assert_allclose(live_scores, compute_batch_scores(run, events.head(sent_count), batch), atol=1e-5)
    assert np.ptp(all_scores) > 0.05


def test_live_score_equals_batch_score_beyond_max_history_events(run, shop_events, client):
    event_count = MAX_HISTORY_EVENTS + 600
    times = pl.Series([BASE_TIME + timedelta(seconds=index // 7 * 20) for index in range(event_count)])
    events = shop_events.head(event_count).with_columns(user=pl.lit("robot"), time=times)
    client.post("/events", json=to_json_records(events[:-1]))
    live_score = client.post("/events", json=to_json_records(events)[-1]).json()
    assert live_score["probability"] == pytest.approx(compute_batch_scores(run, events, events[-1:])[0], abs=1e-6)


def test_live_scores_use_side_tables_conversion_and_timezone_of_run(shop_events, tmp_path):
    items = shop_events.drop_nulls("item").group_by("item").agg(pl.col("time").min(), price=pl.col("value").min())
    users = make_user_table(shop_events)
    options = {"conversion": "checkout", "timezone": "Asia/Tokyo", "items": items, "users": users, "epochs": 0.2}
    run = clickheat.train(shop_events, "cnn", test_from="2024-04-20", **options)
    events = filter_top_users(shop_events, 5)
    local_time_events = events.with_columns(
        pl.col("time").dt.convert_time_zone("Asia/Tokyo").dt.replace_time_zone(None)
    )
    with open_test_client(run, tmp_path) as client:
        live_scores = compute_live_scores(client, local_time_events)
    np.testing.assert_allclose(live_scores, compute_batch_scores(run, events, events), atol=1e-6)


def test_live_scores_equal_batch_scores_for_classic_layout_without_optional_columns(shop_events, tmp_path):
    run = clickheat.train(shop_events.select("user", "time", "event"), "xgb-rfm", layout="classic")
    events = filter_top_users(shop_events, 3)
    with open_test_client(run, tmp_path) as client:
        live_scores = compute_live_scores(client, events)
        assert client.post("/score", json=[]).json()["probability"] == run.cold_start_rate
    np.testing.assert_allclose(live_scores, compute_batch_scores(run, events, events), atol=1e-6)


def test_micro_batch_returns_matching_scores_to_each_request(run, shop_events, tmp_path):
    service = ScoringService(run, EventStore(tmp_path))
    events = filter_top_users(shop_events, 4)
    parsed_events = EventParser(run).parse_events(to_json_records(events), "")
    scored_mask = np.arange(len(events)) % 3 > 0

    async def submit_concurrently():
        futures = [
            service.submit_events([event], needs_scores)
            for event, needs_scores in zip(parsed_events, scored_mask, strict=True)
        ]
        return await asyncio.gather(*futures)

    results = asyncio.run(submit_concurrently())
    live_scores = get_probabilities(score for scores in results for score in scores)
    np.testing.assert_allclose(live_scores, compute_batch_scores(run, events, events)[scored_mask], atol=1e-5)


def test_history_adds_events_and_item_statistics_once_across_restarts(run, shop_events, tmp_path):
    events = shop_events.with_columns(pl.col("time") + timedelta(days=60))
    history = events[:-40]
    live_events = events[-60:]  # 20 of these are also in the history
    for _ in range(2):
        with open_test_client(run, tmp_path, history) as client:
            live_scores = compute_live_scores(client, live_events.with_row_index("id"))
        np.testing.assert_allclose(live_scores, compute_batch_scores(run, events, live_events), atol=1e-5)


def test_score_is_independent_of_events_and_clocks_of_other_users(client):
    expected = client.post("/events", json=make_event(item="sku-1001")).json()
    other_events = [make_event("purchase", -200_000, user=f"u{index}", item="sku-1001") for index in range(200)]
    other_events.append(make_event(user="bob", time="2999-01-01"))
    assert client.post("/events", json=other_events).status_code == 200
    assert client.get("/visitors/ada").json()["probability"] == expected["probability"]


def test_latest_event_time_ignores_far_future_event(client):
    events = [make_event("add_to_cart"), make_event(time="2999-01-01")]
    client.post("/events", json=events)
    assert client.post("/score", json=events).json()["time"] == BASE_TIME.isoformat()
    assert client.get("/visitors/ada").json()["time"] == BASE_TIME.isoformat()


def test_account_only_event_resolves_to_same_user_as_in_file(shop_events, tmp_path):
    run = clickheat.train(
        shop_events.with_columns(account="user"), "cnn", users=make_user_table(shop_events), epochs=0.2
    )
    user_id = shop_events["user"][0]
    events = [
        make_event(user=user_id, account="7"),
        make_event(user="8"),
        make_event("checkout", 5, user=None, account=7),
        make_event("add_to_cart", 9, user=None, account="8"),
    ]
    with open_test_client(run, tmp_path) as client:
        live_scores = get_probabilities(client.post("/events", json=events).json())
    table = pl.DataFrame(events, schema=dict.fromkeys(events[0], pl.String))
    moments = table.with_columns(user=pl.Series([user_id, "8", user_id, "account:8"]))
    np.testing.assert_allclose(live_scores, compute_batch_scores(run, table, moments), atol=1e-6)


def test_events_are_deduplicated_by_message_id(client):
    first_score = client.post("/events", json=make_event("add_to_cart", id="e1")).json()
    assert client.post("/events", json=make_event("add_to_cart", id="e1")).json() == first_score
    client.post("/events", json=[make_event(id=2), make_event(id="2"), make_event(), make_event()])
    assert client.get("/visitors/ada").json()["events"] == 4


def test_score_endpoint_is_stateless(client):
    history = [make_event("add_to_cart", 30, id=1), make_event(), make_event("add_to_cart", 30, id=1)]
    latest_score = client.post("/score", json=history).json()
    earliest_score = client.post("/score", json={"events": history, "at": BASE_TIME.isoformat()}).json()
    assert client.get("/visitors/ada").status_code == 404
    stored_scores = client.post("/events", json=history).json()[:2]
    assert get_probabilities(stored_scores) == pytest.approx(get_probabilities([latest_score, earliest_score]))
    assert client.post("/score", json=[make_event(), make_event(user="bob")]).json()["field"] == "events[1].user"


def test_events_expire_by_arrival_time_not_event_time(run, tmp_path, monkeypatch):
    with open_test_client(run, tmp_path) as client, monkeypatch.context() as patch:
        expired_arrival_ns = time.time_ns() - 1001 * client.service.retention_us
        patch.setattr(time, "time_ns", lambda: expired_arrival_ns)
        client.post("/events", json=[make_event(time="2999-01-01")] * 150)
        patch.undo()
        client.post("/events", json=make_event(user="replayed", time="2001-01-01"))
    with open_test_client(run, tmp_path) as client:
        assert [client.get(f"/visitors/{user_id}").status_code for user_id in ("ada", "replayed")] == [404, 200]


@pytest.mark.parametrize(
    ("body", "expected_field"),
    [
        ({"time": 1, "event": "view"}, "user"),
        (make_event(user=" null "), "user"),
        (make_event(user=1.5), "user"),
        (make_event(user="NA", account=0), "user"),
        (make_event(user="guest"), "user"),
        (make_event(user="x" * 2000), "user"),
        (make_event(time="noon"), "time"),
        (make_event(time=True), "time"),
        (make_event(time=1e300), "time"),
        (make_event(event=["view"]), "event"),
        (make_event(value=[1]), "value"),
        (make_event(user="1.2E+17"), "user"),
        (make_event(device={}), "device"),
        ([make_event(), make_event(item={})], "[1].item"),
        ([make_event(), 7], "[1]"),
        ("text", "body"),
    ],
)
def test_malformed_event_returns_422_with_field_path(client, body, expected_field):
    response = client.post("/events", json=body)
    assert response.status_code == 422
    assert response.json()["field"] == expected_field
    assert client.get("/visitors/ada").status_code == 404


def test_oversized_body_returns_413_and_invalid_json_returns_422(client):
    large_body = json.dumps([make_event()] * 20_000).encode()
    oversized_bodies = [large_body, iter([large_body]), gzip.compress(large_body)]
    assert [client.post("/events", content=body).status_code for body in oversized_bodies] == [413] * 3
    invalid_bodies = [b"{", b"", b"[" * 5000, b"\xff", b"\x1f\x8bno"]
    assert [client.post("/events", content=body).status_code for body in invalid_bodies] == [422] * 5
    assert client.post("/events", json=[]).json() == []


def test_failed_write_returns_503_and_stores_nothing(client, tmp_path):
    blocking_connection = sqlite3.connect(tmp_path / "events.sqlite", isolation_level=None)
    blocking_connection.execute("BEGIN IMMEDIATE")
    assert client.post("/events", json=make_event()).status_code == 503
    assert client.get("/health").status_code == 503
    blocking_connection.close()

    expected = client.post("/events", json=make_event(user="bob")).json()
    client.service.store._connection.execute("PRAGMA max_page_count = 20")  # simulates a full disk
    assert client.post("/events", json=[make_event(), make_event(user="bob")] * 1000).status_code == 503
    assert client.get("/visitors/bob").json()["probability"] == expected["probability"]
    assert client.get("/visitors/ada").status_code == 404

    assert client.post("/events", json=make_event()).status_code == 200
    assert client.get("/health").status_code == 200


def test_token_is_required_except_for_health_and_docs(run, tmp_path):
    with open_test_client(run, tmp_path, token="s3cret") as client:
        assert {client.get(path).status_code for path in ("/health", "/docs", "/openapi.json")} == {200}
        for headers in ({}, {"Authorization": "Bearer wrong"}, {"Authorization": "Basic ?"}):
            assert client.post("/events", json=make_event(), headers=headers).status_code == 401
            assert client.delete("/visitors/ada", headers=headers).status_code == 401
        assert client.post("/events", json=make_event(), headers={"Authorization": "Bearer s3cret"}).status_code == 200
        assert client.get("/visitors/ada", auth=("s3cret", "")).json()["events"] == 1


def test_non_loopback_origin_returns_403_without_token(client):
    expected_statuses = {"http://localhost:3000": 200, "http://[::1]": 200, "https://shop.example": 403, "null": 403}
    for origin, expected_status in expected_statuses.items():
        response = client.post("/events", json=make_event(), headers={"Origin": origin})
        assert response.status_code == expected_status, origin


def test_forwarded_request_needs_a_token(run, client, tmp_path):
    header_names = ["Forwarded", "X-Forwarded-Proto", "X_Forwarded_For", "X-Real-IP", "Via", "CF-Connecting-IP"]
    header_names += ["True-Client-IP", "Fastly-Client-IP", "X-Envoy-External-Address", "X-Original-URI", "CDN-Loop"]
    header_names += ["X-NginX-Proxy", "X-Scheme", "X-Host", "X-Amz-Cf-Id", "X-Real-Port", "Remote-User"]
    for name in header_names:
        assert client.delete("/visitors/ada", headers={name: "192.0.2.1"}).status_code == 403, name
    local_headers = {"X-Request-Id": "1", "X-Requested-With": "fetch", "Sec-Fetch-User": "?1", "Traceparent": "0"}
    assert client.post("/events", json=make_event(), headers=local_headers).status_code == 200
    with open_test_client(run, tmp_path / "other", token="s3cret") as token_client:
        assert token_client.delete("/visitors/ada", headers={"Via": "a"}, auth=("s3cret", "")).status_code == 200


def test_restart_without_history_keeps_events_and_item_statistics(run, tmp_path, monkeypatch):
    updated_stats = replace(run.item_stats, baseline_rate=run.item_stats.baseline_rate / 2)
    monkeypatch.setattr(type(run), "prepare_for_events", lambda *_: replace(run, item_stats=updated_stats))
    events = [make_event(item="sku-1001"), make_event("add_to_cart", 5, item="sku-1001")]
    with open_test_client(run, tmp_path, pl.DataFrame(events)) as client:
        expected = client.get("/visitors/ada").json()
    with open_test_client(run, tmp_path) as client:
        assert client.service.scorer.item_stats.baseline_rate == updated_stats.baseline_rate
        client.post("/events", json=events[1])  # a duplicate of a stored history row
        assert client.get("/visitors/ada").json() == expected
        retrained_stats = replace(run.item_stats, counted_until=1)
        assert client.service.store.load_item_stats(retrained_stats) is retrained_stats


def test_store_rejects_locked_directory_and_newer_format(client, tmp_path):
    with pytest.raises(clickheat.ClickheatError, match="Another server"):
        EventStore(tmp_path)
    newer_directory = tmp_path / "newer"
    newer_directory.mkdir()
    sqlite3.connect(newer_directory / "events.sqlite").execute("PRAGMA user_version = 99").connection.close()
    with pytest.raises(clickheat.ClickheatError, match="newer clickheat"):
        EventStore(newer_directory)


def test_id_in_url_is_normalized_like_id_in_body(client):
    client.post("/events", json=[make_event(user=user_id) for user_id in (7, "7.0", 7.0, " 7 ", "007")])
    assert client.get("/visitors/7.0").json()["events"] == 4
    assert client.get("/visitors/null").status_code == 404
    assert client.delete("/visitors/%207.0").json() == {"erased": 4}
