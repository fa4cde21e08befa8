"""Live orders have the same lines and amounts as the same events in a file."""

import random

import polars as pl
import pytest

import clickheat
from clickheat.applications.server import order_lines
from clickheat.applications.server.schema import hash_id
from clickheat.applications.server.store import NO_LIMIT
from clickheat.data.ingest.roles import normalize_event_name
from tests.applications.server.clients import make_event, make_segment_call, open_test_client, write_json_lines

DAY_SECONDS = 86_400


@pytest.fixture(scope="module")
def run(shop_events):
    """Return a run that was trained on prices, quantities and totals in euros."""
    total = pl.when(pl.col("event") == "purchase").then("value")
    export = shop_events.with_columns(price="value", revenue=total, quantity=1, currency=pl.lit("EUR")).drop("value")
    return clickheat.train(export, "logistic")


def make_purchase(seconds, order_id, item=None, **fields):
    return make_event("purchase", seconds, order_id=order_id, item=item, **fields)


def make_table(events):
    return pl.DataFrame(events, infer_schema_length=None)


def read_live_rows(client, user_id):
    rows = client.service.store.read_rows(hash_id(user_id), 0, 0, NO_LIMIT)
    return sorted((row[:4] for row in rows), key=str)


def assert_live_rows_equal_file_rows(run, client, export):
    table = run.read_events(export).table.with_columns(pl.col("time").to_physical())
    for (user_id,), user_rows in table.group_by("user"):
        expected_rows = [
            (row["time"], normalize_event_name(row["event"]), row.get("item"), row.get("value"))
            for row in user_rows.iter_rows(named=True)
        ]
        assert read_live_rows(client, user_id) == sorted(expected_rows, key=str)


ORDER_EVENTS = [
    make_event(item="sku-1001", price=4, quantity=3),
    make_purchase(10, "quantity", "sku-1001", price=4, quantity=3),
    *(make_purchase(20, "total", f"sku-100{index}", price=10, revenue=30) for index in range(3)),
    make_purchase(90, "total", "sku-1000", price=10, revenue=30),
    *(make_purchase(100, None, f"sku-100{index}", price=7, revenue=14) for index in range(2)),
    make_purchase(110, "yen", price=900, currency="JPY"),
    *(make_purchase(day * DAY_SECONDS, "renewal", revenue=9) for day in (1, 9)),
    *(make_purchase(day * DAY_SECONDS, "reloads", revenue=8) for day in (2, 6, 10)),
    *(make_purchase(seconds, "pending", revenue=2) for seconds in (200, 300)),
    *(make_purchase(seconds, "shared", user=f"u{index}", revenue=3) for index in range(5) for seconds in (0, 60)),
    *(make_purchase(10 * index + delay, "7", user=f"v{index}", total=3) for index in range(6) for delay in (0, 5, 25)),
]


@pytest.mark.parametrize(("seed", "request_size"), [(0, 100), (1, 1), (2, 3)])
def test_live_orders_equal_file_orders_in_any_arrival_order(run, client, seed, request_size):
    events = random.Random(seed).sample(ORDER_EVENTS, len(ORDER_EVENTS))
    for start in range(0, len(events), request_size):
        client.post("/events", json=events[start : start + request_size]).raise_for_status()
    assert_live_rows_equal_file_rows(run, client, make_table(events))
    values = [value for *_, value in read_live_rows(client, "ada") if value]
    assert sorted(values) == [2, 2, 4, 8, 9, 9, 12, 14, 30]
    stateless_score = client.post("/score", json=[event for event in events if event["user"] == "ada"]).json()
    assert client.get("/visitors/ada").json()["probability"] == pytest.approx(stateless_score["probability"])


@pytest.mark.parametrize("is_history_first", [False, True])
def test_order_in_history_and_live_counts_once(run, tmp_path, is_history_first):
    history = [make_purchase(60, order_id, "sku-1", price=5, revenue=10) for order_id in "AB"]
    history += [make_purchase(5, "C", "sku-1", price=5, revenue=10), make_event(seconds=-5)]
    live_events = [
        make_purchase(600, "A", "sku-1", price=5, revenue=10),
        make_purchase(0, "B", "sku-1", price=5, revenue=10),
        make_purchase(5, "C", "sku-2", price=5, revenue=10),
    ]
    export = make_table(history + live_events)
    with open_test_client(run, tmp_path, make_table(history) if is_history_first else None) as client:
        client.post("/events", json=live_events)
    for restart_history in (None, make_table(history)) if is_history_first else (make_table(history),):
        with open_test_client(run, tmp_path, restart_history) as client:
            assert_live_rows_equal_file_rows(run, client, export)


@pytest.mark.parametrize("fields", [{}, {"revenue": 500}])
def test_large_order_is_not_read_in_full_for_each_line(run, client, monkeypatch, fields):
    line_counts = []
    find_revised_lines = order_lines.find_revised_lines

    def record_line_count(lines, *arguments):
        line_counts.append(len(lines))
        return find_revised_lines(lines, *arguments)

    monkeypatch.setattr(order_lines, "find_revised_lines", record_line_count)
    events = [make_purchase(0, "A", f"sku-{index:03}", price=5, **fields) for index in range(100)]
    events.append(events[50] | {"time": make_event(seconds=60)["time"]})
    client.post("/events", json=events[:95])
    for event in events[95:]:
        client.post("/events", json=event)
    assert line_counts[0] == 95
    assert max(line_counts[1:]) < 12
    assert_live_rows_equal_file_rows(run, client, make_table(events))

    for item, revenue in (("a-first-item", 500), ("sku-777", 3)):  # each of these changes earlier lines
        events.append(make_purchase(0, "A", item, price=5, revenue=revenue))
        client.post("/events", json=events[-1])
        assert_live_rows_equal_file_rows(run, client, make_table(events))


@pytest.mark.parametrize("seconds_per_line", [0, 1, -1])
def test_large_order_whose_lines_exceed_its_total_equals_file_order(run, client, seconds_per_line):
    events = [
        make_purchase(index // 2 * seconds_per_line, "A", f"sku-{index:03}", price=5, revenue=180)
        for index in range(76)
    ]
    client.post("/events", json=events[:68])
    for event in events[68:]:
        client.post("/events", json=event)
    assert_live_rows_equal_file_rows(run, client, make_table(events))


def test_live_segment_calls_equal_exported_calls(run, client, tmp_path):
    def make_call(seconds, event_name, **properties):
        return make_segment_call("track", seconds, anonymousId="a", event=event_name, properties=properties)

    calls = [
        make_call(0, "Product View", product_id="sku-1001", price=4, quantity=2),
        make_call(3, "Purchase", order_id="A", price=4, quantity=2, currency="EUR"),
        make_call(4, "Purchase", order_id="B", price=4, revenue=11, currency="EUR"),
        make_call(5, "Purchase", order_id="C", total=700, currency="JPY"),
        make_call(9, "$feature_flag_called"),
    ]
    client.post("/v1/batch", json={"batch": calls})
    assert_live_rows_equal_file_rows(run, client, write_json_lines(tmp_path / "segment.jsonl", calls))
