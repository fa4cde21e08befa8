"""Robots, refunds, duplicate orders and server-sent events are handled live as they are in a file."""

import random
from dataclasses import replace

import polars as pl
import pytest

from clickheat.api.audiences import enable_account_ids
from tests.applications.server.clients import (
    get_event_counts,
    make_event,
    make_segment_call,
    open_test_client,
    write_json_lines,
)

BROWSER_CONTEXT = {"userAgent": "Mozilla/5.0 (X11; Linux) Firefox/131.0"}
ROBOT_CONTEXT = {"userAgent": "Googlebot/2.1"}
SERVER_CONTEXT = {"library": {"name": "analytics-python"}}


def make_track_call(event_name, seconds, user_id, account_id=None, context=BROWSER_CONTEXT, **properties):
    ids = {"anonymousId": user_id, "userId": account_id}
    return make_segment_call("track", seconds, event=event_name, properties=properties, context=context, **ids)


TRACK_CALLS = [
    make_track_call("Product View", 0, "laptop", "7", product_id="sku-1001"),
    make_track_call("Product View", 1, "laptop", context=ROBOT_CONTEXT),
    make_track_call("Product View", 2, "crawler", "7", context=ROBOT_CONTEXT),
    make_track_call("Order Completed", 10, "synthetic-1", "7", context={}, order_id="A", total=20),
    make_track_call("Order Completed", 70, "laptop", "7", order_id="A", total=20),  # a duplicate of order A
    make_track_call("Order Completed", 90, "laptop", "7", order_id="B", total=-20),
    make_track_call("Coupon Granted", 95, "synthetic-2", "7", context=SERVER_CONTEXT),
    make_track_call("Product View", 100, "phone"),
    make_track_call("Order Completed", 110, "phone", "7", order_id="C", total=5),  # "phone" has browsed, so keeps it
    make_track_call("Order Completed", 120, None, "7", order_id="D", total=5),
    make_track_call("Order Completed", 125, "tablet", "7", order_id="F", total=5),  # sent by a browser, so it stays
    make_track_call("Page Viewed", 130, "guest-1", "guest"),
    make_track_call("Order Completed", 140, "guest-2", "guest", order_id="E", total=5),
]


def assert_live_state_equals_file(run, client, export, user_ids, expected_counts):
    """Assert that the server and `export` give the same scores, and `expected_counts` of events per user."""
    responses = {user_id: client.get(f"/visitors/{user_id}") for user_id in user_ids}
    live_users = {user_id: response.json() for user_id, response in responses.items() if response.is_success}
    live_counts = {user_id: body["events"] for user_id, body in live_users.items()}
    live_scores = {user_id: body["probability"] for user_id, body in live_users.items()}
    events = run.read_events(export)
    file_counts = dict(events.table["user"].value_counts().rows())
    file_scores = dict(run.score_table(events).select("user", "probability").rows())
    assert live_counts == file_counts == expected_counts
    assert live_scores == pytest.approx(file_scores, abs=1e-5)


@pytest.mark.parametrize("seed", range(6))
def test_row_rules_are_independent_of_arrival_order(run, client, tmp_path, seed):
    calls = random.Random(seed).sample(TRACK_CALLS, len(TRACK_CALLS)) if seed else TRACK_CALLS
    for call in calls:
        client.post("/v1/batch", json={"batch": [call]})
        client.get("/visitors/laptop")  # fills the cache, so that a missing invalidation fails the test
    export = write_json_lines(tmp_path / "segment.jsonl", TRACK_CALLS)
    user_ids = {call["anonymousId"] or "7" for call in TRACK_CALLS}
    expected_counts = {"laptop": 4, "phone": 3, "tablet": 1, "guest-1": 1, "guest-2": 1}
    assert_live_state_equals_file(run, client, export, user_ids, expected_counts)


def test_shared_synthetic_id_does_not_merge_accounts(run, tmp_path):
    calls = [make_track_call("Order Completed", index, "server", f"buyer{index}", {}, total=5) for index in range(3)]
    export = write_json_lines(tmp_path / "segment.jsonl", calls[:1])
    with open_test_client(run, tmp_path, export) as client:
        client.post("/v1/batch", json={"batch": calls[1:]})
        write_json_lines(export, calls)
        user_ids = ["server", "buyer0", "buyer1", "buyer2"]
        assert_live_state_equals_file(run, client, export, user_ids, {"server": 1, "buyer1": 1, "buyer2": 1})


def test_history_order_stays_with_user_who_browsed_live(run, tmp_path):
    live_calls = [make_track_call("Product View", 0, "phone"), make_track_call("Product View", 5, "laptop", "7")]
    order_call = make_track_call("Order Completed", 10, "phone", "7", total=5)
    with open_test_client(run, tmp_path / "state") as client:
        client.post("/v1/batch", json={"batch": live_calls})
    history = write_json_lines(tmp_path / "history.jsonl", [order_call])
    export = write_json_lines(tmp_path / "all.jsonl", [*live_calls, order_call])
    with open_test_client(run, tmp_path / "state", history) as client:
        assert_live_state_equals_file(run, client, export, ["phone", "laptop"], {"phone": 2, "laptop": 1})


@pytest.mark.parametrize(("rules_version", "expected_count"), [(2, 5), (1, 7)])
def test_events_endpoint_applies_rules_version_of_run(run, tmp_path, rules_version, expected_count):
    run = replace(run, plan=run.plan | {"learned": run.plan["learned"] | {"rules": rules_version}})
    events = [
        make_event("Product Viewed", item="sku-1001", device=" Mobile "),
        make_event(seconds=1, user_agent="Googlebot/2.1"),
        make_event("purchase", 5, item="sku-1001", order_id=7.0, value=9),
        make_event("purchase", 5, item="sku-1002", order_id=7.0, value=9),
        make_event("purchase", 60, item="sku-1001", order_id=7.0, value=9),
        make_event("purchase", 4000, value=-9),
        make_event("Product Added", 4010, item="sku-1003", device="MOBILE"),
    ]
    with open_test_client(run, tmp_path) as client:
        client.post("/events", json=events)
        stored_score = client.get("/visitors/ada").json()
        assert_live_state_equals_file(run, client, pl.DataFrame(events), ["ada"], {"ada": expected_count})
        assert client.post("/score", json=events).json()["probability"] == pytest.approx(stored_score["probability"])


def test_renamed_event_is_deduplicated_against_history(run, tmp_path):
    events = [make_event("Product Added", item="sku-1001")]
    with open_test_client(run, tmp_path, pl.DataFrame(events)) as client:
        client.post("/events", json=events)
        assert client.get("/visitors/ada").json()["events"] == 1


@pytest.mark.parametrize("is_purchase_first", [False, True])
def test_placeholder_account_does_not_move_purchases(run, client, tmp_path, is_purchase_first):
    views = [make_track_call("Product View", index, f"u{index}", "shop-guest") for index in range(8)]
    purchases = [
        make_track_call("Order Completed", 20, "buyer", "shop-guest", total=5),
        make_track_call("Order Completed", 21, None, "shop-guest", total=5),
    ]
    for call in purchases + views if is_purchase_first else views + purchases:
        client.post("/v1/batch", json={"batch": [call]})
    export = write_json_lines(tmp_path / "segment.jsonl", views + purchases)
    expected_counts = {"buyer": 1} | {f"u{index}": 1 for index in range(8)}
    assert_live_state_equals_file(run, client, export, ["shop-guest", *expected_counts], expected_counts)


def test_placeholder_account_of_history_applies_to_live_events_after_restart(run, tmp_path):
    history = pl.DataFrame([make_event(user=f"u{index}", account="shop-guest") for index in range(8)])
    with open_test_client(enable_account_ids(run), tmp_path, history):
        pass
    events = [make_event(seconds=5, account="shop-guest"), make_event("purchase", 9, user="bob", account="shop-guest")]
    with open_test_client(run, tmp_path) as client:
        client.post("/events", json=events)
        assert get_event_counts(client, "ada", "bob") == [1, 1]
