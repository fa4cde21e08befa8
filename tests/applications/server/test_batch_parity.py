"""The server selects the same moments, roles and users as batch scoring of the same events."""

import random
from contextlib import closing
from datetime import datetime

import polars as pl
import pytest

import clickheat
from clickheat.applications.server.history_import import enable_raw_ids
from clickheat.applications.server.service import ScoringService
from clickheat.applications.server.store import EventStore
from clickheat.core.configuration import InputConfig
from clickheat.data.shards import shards
from tests.applications.server.clients import make_event, make_segment_call, open_test_client, write_json_lines

BROWSER_CONTEXT = {"userAgent": "Mozilla/5.0 (X11; Linux) Firefox/131.0"}
SERVER_CONTEXT = {"library": {"name": "analytics-python"}}


@pytest.fixture(scope="module")
def run(shop_events):
    return clickheat.train(shop_events, "logistic")


def make_call(seconds, user_id, account_id=None, event_name="product_view", **fields):
    return make_segment_call("track", seconds, event=event_name, anonymousId=user_id, userId=account_id, **fields)


def post_calls(client, calls):
    for call in calls:
        client.post("/v1/webhook", json=call).raise_for_status()


def assert_live_scores_equal_batch_scores(run, client, export):
    """Compare the default moment, the probability and the event count of each user, and return the counts."""
    events = run.read_events(export)
    event_counts = dict(events.table["user"].value_counts().rows())
    for user_id, time, probability in run.score_table(events).select("user", "time", "probability").rows():
        response = client.get(f"/visitors/{user_id}").json()
        assert response.get("events") == event_counts[user_id], user_id
        assert datetime.fromisoformat(response["time"]) == time
        assert response["probability"] == pytest.approx(probability, abs=1e-6)
    return event_counts


@pytest.mark.parametrize(
    ("event_names", "seconds"),
    [
        (["add_to_cart", "purchase", "product_view", "purchase"], [0, 10, 20, 30]),
        (["add_to_cart", "checkout", "Order Completed"], [0, 10, 10]),
        (["product_view", "purchase"], [0, 4000]),
        (["purchase", "product_view"], [0, 4000]),
        (["purchase"], [0]),
        (["add_to_cart", "revenue_amount", "product_view", "purchase"], [0, 10, 20, 30]),
    ],
)
def test_default_moment_equals_that_of_batch_scoring(run, client, event_names, seconds):
    events = list(map(make_event, event_names, seconds, strict=True))
    client.post("/events", json=events)
    assert_live_scores_equal_batch_scores(run, client, pl.DataFrame(events))
    response = client.get("/visitors/ada").json()
    assert "before any purchase" in response["moment"]
    assert client.post("/score", json=events).json().items() <= response.items()
    assert client.get("/visitors/ada", params={"at": response["time"]}).json()["moment"] == "the given time"


@pytest.mark.parametrize("other_event_count", [0, 100])
@pytest.mark.parametrize("history_length", [0, 5, 7])
def test_placeholder_account_is_detected_in_history_and_live_events_together(
    run, tmp_path, history_length, other_event_count
):
    other_calls = [make_call(-1 - index, "other") for index in range(other_event_count)]
    guest_calls = [make_call(index, f"u{index}", "shop-guest") for index in range(7)]
    guest_calls.insert(2, make_call(1.5, None, "shop-guest", "purchase"))
    guest_calls.append(make_call(9, "synthetic", "shop-guest", "purchase"))
    if history_length:
        history_calls = other_calls + guest_calls[:history_length]
        live_calls = guest_calls[history_length:]
    else:  # the account is a placeholder until the other events arrive
        history_calls = [make_call(-200, "other")]
        live_calls = [*guest_calls, other_calls]
    history = write_json_lines(tmp_path / "history.jsonl", history_calls)
    export = write_json_lines(tmp_path / "all.jsonl", history_calls[: not history_length] + other_calls + guest_calls)
    with open_test_client(run, tmp_path, history) as client:
        post_calls(client, live_calls)
        event_counts = assert_live_scores_equal_batch_scores(run, client, export)
    assert [event_counts["u1"], event_counts["u6"]] == ([2, 2] if other_event_count else [1, 1])
    with open_test_client(run, tmp_path, history) as client:
        assert_live_scores_equal_batch_scores(run, client, export)


@pytest.mark.parametrize("seed", range(3))
def test_alias_chain_is_followed_in_any_arrival_order(run, client, tmp_path, seed):
    calls = [make_call(0, "laptop", "a0")]
    calls += [
        make_segment_call("alias", index + 1, previousId=f"a{index}", userId=f"a{index + 1}") for index in range(4)
    ]
    calls += [
        make_call(5, None, "a4", "add_to_cart"),
        make_call(6, "phone", "a4"),
        make_segment_call("alias", 7, previousId="a4", userId="a5"),
        make_call(8, None, "a5", "checkout"),
    ]
    post_calls(client, random.Random(seed).sample(calls, len(calls)))
    export = write_json_lines(tmp_path / "all.jsonl", calls)
    assert assert_live_scores_equal_batch_scores(run, client, export) == {"laptop": 2, "phone": 2}


@pytest.mark.parametrize(
    ("event_name", "context", "expected_counts"),
    [("purchase", BROWSER_CONTEXT, {"tablet": 2}), ("Coupon Granted", SERVER_CONTEXT, {"tablet": 1, "7": 1})],
)
def test_first_history_event_links_account_only_if_browser_sent_it(run, tmp_path, event_name, context, expected_counts):
    calls = [make_call(0, "tablet", "7", event_name, context=context), make_call(5000, None, "7")]
    with open_test_client(run, tmp_path, write_json_lines(tmp_path / "history.jsonl", calls[:1])) as client:
        post_calls(client, calls[1:])
        export = write_json_lines(tmp_path / "all.jsonl", calls)
        assert assert_live_scores_equal_batch_scores(run, client, export) == expected_counts


@pytest.mark.parametrize("is_sharded", [False, True])
def test_identify_and_alias_calls_in_history_link_live_events(run, tmp_path, monkeypatch, is_sharded):
    history_calls = [make_call(index, f"device-{index}") for index in range(20)]
    history_calls += [
        make_segment_call("identify", 20, anonymousId="device-0", userId="7"),
        make_segment_call("alias", 21, previousId="device-1", userId="old"),
        make_segment_call("alias", 22, previousId="old", userId="new"),
    ]
    live_calls = [make_call(30, None, "7", "checkout"), make_call(31, None, "new", "checkout")]
    history = write_json_lines(tmp_path / "history.jsonl", history_calls)
    with monkeypatch.context() as patch:
        if is_sharded:
            patch.setattr(shards, "MAX_IN_MEMORY_ROWS", 0)
            patch.setattr(shards, "ROWS_PER_SHARD", 6)
        with enable_raw_ids(run).open_events(history, InputConfig()) as history_shards:
            assert isinstance(history_shards, shards.SpilledShards) == is_sharded
            with closing(EventStore(tmp_path)) as store:
                ScoringService(run, store, history_shards)
    with open_test_client(run, tmp_path) as client:
        post_calls(client, live_calls)
        export = write_json_lines(tmp_path / "all.jsonl", history_calls + live_calls)
        event_counts = assert_live_scores_equal_batch_scores(run, client, export)
    assert [event_counts["device-0"], event_counts["device-1"]] == [2, 2]
