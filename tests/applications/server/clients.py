"""An in-process test server, and builders for its requests."""

import json
from contextlib import closing, contextmanager
from datetime import UTC, datetime, timedelta

from fastapi.testclient import TestClient

from clickheat.applications.server.app import create_app
from clickheat.applications.server.history_import import enable_raw_ids
from clickheat.applications.server.service import ScoringService
from clickheat.applications.server.store import EventStore
from clickheat.data.shards.shards import InMemoryShards

BASE_TIME = datetime(2024, 5, 1, 12, tzinfo=UTC)


@contextmanager
def open_test_client(run, state_directory, history=None, token=None):
    """Yield a client of an in-process server. `client.service` is the server's ScoringService."""
    with closing(EventStore(state_directory)) as store:
        history_shards = None if history is None else InMemoryShards(enable_raw_ids(run).read_events(history))
        service = ScoringService(run, store, history_shards)
        with TestClient(create_app(service, token), base_url="http://127.0.0.1") as client:
            client.service = service
            yield client


def make_event(name="product_view", seconds=0, **fields):
    """Return an event of the user "ada" at `seconds` after BASE_TIME, updated with `fields`."""
    return {"user": "ada", "time": format_time(seconds), "event": name} | fields


def make_segment_call(call_type, seconds=0, **fields):
    """Return a call of Segment's HTTP API at `seconds` after BASE_TIME, updated with `fields`."""
    return {"type": call_type, "messageId": f"{call_type}-{seconds}", "timestamp": format_time(seconds)} | fields


def format_time(seconds):
    return (BASE_TIME + timedelta(seconds=seconds)).isoformat()


def write_json_lines(path, records):
    path.write_text("\n".join(map(json.dumps, records)))
    return path


def to_json_records(table):
    return json.loads(table.write_json())


def get_event_counts(client, *user_ids):
    return [client.get(f"/visitors/{user_id}").json().get("events", 0) for user_id in user_ids]


def get_probabilities(scores):
    return [score["probability"] for score in scores]
