"""The event store: durability, erasure, history import and migration."""

import hashlib
import sqlite3
from contextlib import closing

import polars as pl
import pytest

import clickheat
from clickheat.api.audiences import enable_account_ids
from clickheat.applications.server.schema import hash_id
from clickheat.applications.server.store import EventStore
from tests.applications.server.clients import BASE_TIME, make_event, make_segment_call, open_test_client

FORMAT_1_SCHEMA = """
PRAGMA page_size = 1024;
CREATE TABLE events (
    user TEXT, time INTEGER, arrived INTEGER, event TEXT NOT NULL, item TEXT, value REAL, attributes TEXT,
    account TEXT, id TEXT, PRIMARY KEY (user, time, arrived)
) WITHOUT ROWID;
CREATE INDEX by_arrival ON events (arrived);
CREATE INDEX by_account ON events (account, time) WHERE account IS NOT NULL;
CREATE UNIQUE INDEX by_id ON events (user, id) WHERE id IS NOT NULL;
CREATE TABLE forgotten (digest BLOB PRIMARY KEY) WITHOUT ROWID;
PRAGMA user_version = 1;
"""


def read_all_files(directory):
    return b"".join(path.read_bytes() for path in directory.iterdir())


def make_history_table(user_id):
    return pl.DataFrame(
        {
            "user": [hash_id(user_id)],
            "time": 5,
            "event": "view",
            "is_order": False,
            "is_server_side": False,
            "inferred": False,
        }
    )


def make_interleaved_events(make_item_id):
    """Return 12 events for each of 200 users, interleaved so that SQLite splits pages and moves rows."""
    user_ids = [f"visitor{index * 37 % 200:03}" for index in range(200)]
    return [
        make_event(
            seconds=seconds,
            user=user_id,
            account=f"account-{user_id}",
            id=f"{user_id}-{seconds}",
            item=make_item_id(user_id),
        )
        for seconds in range(12)
        for user_id in user_ids
    ]


def get_journal_mode(store):
    return store._connection.execute("PRAGMA journal_mode").fetchall()[0][0]


def test_erased_user_is_not_restored_from_history(run, tmp_path):
    user_id = "shop/secret-id"
    history = pl.DataFrame([make_event(user=user_id), make_event()])
    with open_test_client(run, tmp_path, history) as client:
        client.post("/events", json=make_event("checkout", 5, user=user_id))
        assert client.delete(f"/visitors/{user_id}").json() == {"erased": 2}
        erased_user_score = client.post("/events", json=make_event(seconds=9, user=user_id)).json()
        new_user_score = client.post("/events", json=make_event(seconds=9, user="new")).json()
        assert erased_user_score == new_user_score
        assert client.delete(f"/visitors/{user_id}").json() == {"erased": 1}
    with open_test_client(run, tmp_path, history) as client:
        assert client.get(f"/visitors/{user_id}").status_code == 404
        assert client.get("/visitors/ada").status_code == 200


def test_history_marks_synthetic_ids_and_omits_erased_accounts(run, tmp_path):
    history = pl.DataFrame(
        [
            make_event("purchase", 0, account="active"),
            make_event("purchase", 60, account="active"),
            make_event("product_view", 60, account="active"),
            make_event("product_view", 0, user="bob", account="erased"),
            make_event("purchase", 0, user="cy", account="other"),
        ]
    )
    with open_test_client(run, tmp_path) as client:
        client.delete("/visitors/erased")
    query = "SELECT event, inferred, made_up, account FROM events WHERE user = ? ORDER BY time, arrived"
    with open_test_client(enable_account_ids(run), tmp_path, history) as client:
        connection = client.service.store._connection
        rows = {user_id: connection.execute(query, [hash_id(user_id)]).fetchall() for user_id in ("ada", "bob", "cy")}
    assert rows["ada"] == [
        ("purchase", 1, hash_id("ada"), hash_id("active")),
        ("product_view", 0, None, hash_id("active")),
        ("purchase", 0, None, hash_id("active")),
    ]
    assert rows["bob"] == [("product_view", 0, None, None)]
    assert rows["cy"] == [("purchase", 1, hash_id("cy"), hash_id("other"))]


@pytest.mark.parametrize(
    ("make_item_id", "expects_vacuum"), [(lambda _: "sku-1001", False), (lambda user_id: f"/lists/{user_id}", True)]
)
def test_erased_id_is_absent_from_state_files(run, client, tmp_path, make_item_id, expects_vacuum):
    client.post("/events", json=make_interleaved_events(make_item_id)).raise_for_status()
    statements = []
    client.service.store._connection.set_trace_callback(statements.append)
    for index in range(0, 200, 5):
        user_id = f"visitor{index:03}"
        assert client.delete(f"/visitors/{user_id}").json() == {"erased": 12}
        assert user_id.encode() not in read_all_files(tmp_path)
    assert any("VACUUM;" in statement for statement in statements) == expects_vacuum
    assert client.get("/visitors/visitor001").json()["events"] == 12


def test_restart_removes_remnants_of_erased_events(run, tmp_path):
    erased_indices = list(range(0, 200, 2))
    events = make_interleaved_events(lambda user_id: f"item{user_id[-3:]}.")
    with open_test_client(run, tmp_path) as client:
        client.post("/events", json=events).raise_for_status()
        for index in erased_indices:
            client.delete(f"/visitors/visitor{index:03}")
    EventStore(tmp_path).close()
    state_bytes = read_all_files(tmp_path)
    assert [index for index in range(200) if f"item{index:03}.".encode() not in state_bytes] == erased_indices


def test_erasing_account_removes_account_only_events_and_links(run, tmp_path):
    calls = [
        make_segment_call("page", 0, anonymousId="a"),
        make_segment_call("alias", 1, previousId="a", userId="7"),
        make_segment_call("page", 2, userId="7"),
    ]
    with open_test_client(run, tmp_path) as client:
        client.post("/v1/batch", json={"batch": calls})
        assert client.delete("/visitors/7").json() == {"erased": 1}
    export = tmp_path / "export.jsonl"
    pl.DataFrame([calls[0] | {"userId": "7"}]).write_ndjson(export)
    with open_test_client(run, tmp_path, export) as client:
        client.post("/v1/page", json=make_segment_call("page", 3, userId="7"))
        assert [client.get(f"/visitors/{user_id}").json()["events"] for user_id in ("a", "7")] == [1, 1]


def test_synchronous_mode_is_full(tmp_path):
    with closing(EventStore(tmp_path)) as store:
        assert store._connection.execute("PRAGMA synchronous").fetchone() == (2,)  # FULL


def test_format_1_migration_preserves_events_and_hashes_ids(run, client, tmp_path):
    state_directory = tmp_path / "old"
    state_directory.mkdir()
    time_us = int(BASE_TIME.timestamp()) * 10**6
    arrival_ns = 4 * 10**18
    rows = [
        ("secret-1", time_us, arrival_ns, "add_to_cart", "sku-1001", 20, '{"device":"mobile"}', "secret-2", "secret-3"),
        ("7.0", time_us, arrival_ns + 1, "product_view", None, None, None, None, None),
    ]
    with closing(sqlite3.connect(state_directory / "events.sqlite")) as connection, connection:
        connection.executescript(FORMAT_1_SCHEMA)
        connection.executemany("INSERT INTO events VALUES (?,?,?,?,?,?,?,?,?)", rows)
        connection.execute("INSERT INTO forgotten VALUES (?)", [hashlib.blake2b(b"ada", digest_size=16).digest()])
    event = make_event("add_to_cart", user="secret-1", item="sku-1001", value=20, device="mobile", id="secret-3")
    expected = client.post("/events", json=event).json()
    with open_test_client(run, state_directory, pl.DataFrame([make_event()])) as migrated_client:
        assert b"secret" not in read_all_files(state_directory)
        assert migrated_client.service.store._connection.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
        assert migrated_client.post("/events", json=event).json() == expected
        migrated_client.post("/v1/page", json=make_segment_call("page", 1, userId="secret-2"))
        responses = [migrated_client.get(f"/visitors/{user_id}") for user_id in ("secret-1", "7.0", "ada")]
    assert [response.json().get("events") for response in responses] == [2, 1, None]


@pytest.mark.parametrize(("has_other_reader", "expected_mode"), [(False, "delete"), (True, "wal")])
def test_history_import_uses_rollback_journal_unless_database_is_shared(tmp_path, has_other_reader, expected_mode):
    modes_during_import = []

    def iter_tables(store):
        modes_during_import.append(get_journal_mode(store))
        yield make_history_table("ada")

    with closing(EventStore(tmp_path)) as store, closing(sqlite3.connect(tmp_path / "events.sqlite")) as reader:
        if has_other_reader:
            reader.execute("SELECT * FROM events").fetchall()
        store.replace_history(iter_tables(store))
        assert modes_during_import == [expected_mode]
        assert get_journal_mode(store) == "wal"
        assert store.summarize_user(hash_id("ada")) == (1, 5)


def test_failed_history_import_preserves_previous_history(tmp_path):
    def iter_tables():
        yield make_history_table("bob")
        raise clickheat.ClickheatError("unreadable")

    with closing(EventStore(tmp_path)) as store:
        store.replace_history([make_history_table("ada")])
        with pytest.raises(clickheat.ClickheatError, match="unreadable"):
            store.replace_history(iter_tables())
        assert [store.summarize_user(hash_id(user_id))[0] for user_id in ("ada", "bob")] == [1, 0]
        assert get_journal_mode(store) == "wal"


def test_live_queries_do_not_scan_events_table(client):
    connection = client.service.store._connection
    orders = [make_event("purchase", seconds, order_id="A") for seconds in (0, 600)]
    statements = []
    connection.set_trace_callback(statements.append)
    client.post("/events", json=orders).raise_for_status()
    client.service.store.delete_expired_events(2**62)
    connection.set_trace_callback(None)
    assert any("UPDATE events" in statement for statement in statements)
    plan_steps = [
        detail for statement in statements for *_, detail in connection.execute(f"EXPLAIN QUERY PLAN {statement}")
    ]
    assert plan_steps
    assert not [step for step in plan_steps if step.startswith("SCAN events")]
