"""Erasure removes exactly one person, and reports failure while their data is on disk."""

import sqlite3
from contextlib import closing

import polars as pl
import pytest

from clickheat.api.audiences import enable_account_ids
from tests.applications.server.clients import get_event_counts, make_event, open_test_client

# The visitor "5" and the account "5" are different people. The latter browses as "phone".
EVENTS = [
    make_event(seconds=0, user=None, account="5"),
    make_event(seconds=1, user="5", account="9"),
    make_event(seconds=2, user="phone", account="5"),
    make_event("checkout", 3, user=None, account="5"),
    make_event("purchase", 4, user="synthetic", account="5"),
]
USER_IDS = ("5", "account:5", "phone")


@pytest.mark.parametrize("is_history", [False, True])
@pytest.mark.parametrize(("kind", "expected_counts"), [("visitor", [0, 1, 3]), ("account", [1, 0, 1])])
def test_ambiguous_id_erases_only_the_given_kind(run, tmp_path, is_history, kind, expected_counts):
    run = enable_account_ids(run)
    history = pl.DataFrame(EVENTS)
    with open_test_client(run, tmp_path, history if is_history else None) as client:
        client.post("/events", json=[] if is_history else EVENTS)
        assert client.delete("/visitors/5").status_code == 409
        assert client.delete("/visitors/5?kind=person").status_code == 422
        assert get_event_counts(client, *USER_IDS) == [1, 1, 3]
        assert client.delete(f"/visitors/5?kind={kind}").status_code == 200
        assert get_event_counts(client, *USER_IDS) == expected_counts
    with open_test_client(run, tmp_path, history) as client:
        assert get_event_counts(client, *USER_IDS) == expected_counts


def test_id_that_is_visitor_and_account_of_one_person_needs_no_kind(client):
    client.post("/events", json=[make_event(user=None, account="5"), make_event(seconds=1, user="5", account="5")])
    assert client.delete("/visitors/5").json() == {"erased": 2}


@pytest.mark.parametrize("item", ["secret-item", "/secret-item/ada"])
def test_erasure_fails_while_a_reader_blocks_the_checkpoint(client, tmp_path, item):
    client.post("/events", json=make_event(item=item))
    with closing(sqlite3.connect(tmp_path / "events.sqlite", isolation_level=None)) as reader:
        reader.execute("BEGIN")
        reader.execute("SELECT * FROM events").fetchall()
        assert [client.delete("/visitors/ada").status_code for _ in range(2)] == [503, 503]
    assert client.delete("/visitors/ada").status_code == 200
    assert not any(b"secret-item" in path.read_bytes() for path in tmp_path.iterdir())
    assert client.service.store._connection.execute("SELECT kind FROM erased_ids").fetchall() == [("visitor",)]
