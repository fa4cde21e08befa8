"""The assignment of rows to users, including the rows that a server sent."""

import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from clickheat.data.ingest.identity import MISSING_ID_FILLED_REASON, SHARED_ACCOUNT_REASON, SYNTHETIC_ID_REPLACED_REASON
from clickheat.data.ingest.parsing.ids import PLACEHOLDER_ID_REASON
from clickheat.data.ingest.reader import read

START_EPOCH = 1741986300


def make_table(*rows, columns=("visitor_id", "user_id", "event")):
    """Return a generic table of `rows`, with times one minute apart."""
    table = pl.DataFrame(rows, schema=list(columns), orient="row")
    return table.with_columns(time=START_EPOCH + 60 * pl.int_range(pl.len()))


def read_user_ids(table, **options):
    return read(table, **options).table["user"].to_list()


@pytest.mark.parametrize("account", [0, -1, 0.0, "0", "Guest", "anonymous", "00000000-0000-0000-0000-000000000000"])
def test_placeholder_account_ids_become_null(account):
    events = read(make_table(("a", account, "view"), ("b", account, "view"), (None, account, "purchase")))
    assert events.table["user"].to_list() == ["a", "b"]
    assert "account" not in events.table
    assert events.changed_row_counts == {PLACEHOLDER_ID_REASON: 3}
    assert events.invalid_row_counts == {"purchase": 1}


def test_user_id_zero_and_country_code_na_are_not_null_tokens():
    rows = [(user_id, "NA", "view") for user_id in ("0", "NA", "None", "nan", "guest")]
    events = read(make_table(*rows, columns=("user", "country", "event")))
    assert events.table.select("user", "country").rows() == [("0", "NA")]

    integer_table = make_table((0, 1, "view"), (1, 2, "view")).cast({"visitor_id": pl.UInt8})
    assert read_user_ids(integer_table) == ["0", "1"]


def test_invalid_rows_are_counted_by_canonical_event_name():
    table = make_table(
        ("a", None, "View"), (None, None, " view"), (None, None, "buy"), (None, None, None), ("a", None, "buy")
    )
    events = read(table.with_columns(table["time"].scatter(4, None)))
    assert events.invalid_row_counts == {"View": 1, "buy": 2}


@pytest.mark.parametrize(("ada_id", "bob_id"), [("hash-1", "hash-2"), ("backend", "backend"), (None, None)])
def test_server_side_orders_are_assigned_to_latest_user_of_account(ada_id, bob_id):
    browser_rows = [("old", "ada", "view"), ("a", "ada", "view"), ("b", "bob", "view")]
    server_rows = [(ada_id, "ada", "purchase"), (ada_id, "ada", "Order Shipped"), (bob_id, "bob", "purchase")]
    events = read(make_table(*browser_rows, *server_rows, ("later", "ada", "view")))
    assert events.table["user"].to_list() == ["old", "a", "b", "a", "a", "b", "later"]
    replaced_count = events.changed_row_counts.get(SYNTHETIC_ID_REPLACED_REASON, 0)
    filled_count = events.changed_row_counts.get(MISSING_ID_FILLED_REASON, 0)
    assert replaced_count + filled_count == 3


@pytest.mark.parametrize("first_row", [("phone", None, "view"), ("phone", "ada", "Application Opened")])
def test_order_from_device_that_has_browsed_is_not_reassigned(first_row):
    table = make_table(first_row, ("laptop", "ada", "view"), ("phone", "ada", "purchase"))
    assert read_user_ids(table) == ["phone", "laptop", "phone"]


def test_unmatched_buyers_are_not_merged_under_shared_server_id():
    rows = [("backend", account, "purchase") for account in ("ada", "bob", "cy", None)]
    events = read(make_table(*rows))
    assert events.table["user"].to_list() == ["backend", "account:bob", "account:cy"]
    assert events.invalid_row_counts == {"purchase": 1}


def test_row_with_server_sender_does_not_count_as_browsing():
    rows = [("a", "ada", "view", "web"), ("hash", "ada", "Points Earned", "server"), ("hash", "ada", "buy", "server")]
    table = make_table(*rows, columns=("visitor_id", "user_id", "event", "platform"))
    assert read_user_ids(table) == ["a"] * 3


def test_accounts_are_matched_when_user_column_is_explicit():
    table = make_table(("a", "ada", "view"), (None, "ada", "purchase"), columns=("cookie", "user_id", "event"))
    assert read_user_ids(table, user="cookie") == ["a", "a"]


def test_app_id_is_fallback_for_missing_cookie_id():
    table = make_table(("a", None, "view"), (None, "app", "view"), columns=("cookie_id", "app_instance_id", "event"))
    events = read(table)
    assert events.table["user"].to_list() == ["a", "app"]
    assert read_user_ids(table, **events.plan) == ["a", "app"]


def test_account_shared_by_more_than_five_users_becomes_null():
    guest_rows = [(f"v{index}", "999", "view") for index in range(6)]
    guest_order = (None, "999", "purchase")
    events = read(make_table(*guest_rows, ("a", "ada", "view"), guest_order))
    assert events.table["account"].drop_nulls().to_list() == ["ada"]
    assert events.changed_row_counts[SHARED_ACCOUNT_REASON] == 7
    assert read_user_ids(make_table(*guest_rows[:5], guest_order))[-1] == "v4"


@settings(max_examples=25, derandomize=True, deadline=None, database=None)
@given(
    rows=st.lists(
        st.tuples(
            st.sampled_from(["a", "b", "c", None]), st.sampled_from(["ada", "bob"]), st.sampled_from(["view", "buy"])
        ),
        min_size=2,
        max_size=10,
    )
)
def test_future_events_do_not_change_user_assignment(rows):
    prefix_length = len(rows) // 2
    assert read_user_ids(make_table(*rows))[:prefix_length] == read_user_ids(make_table(*rows[:prefix_length]))


def test_plan_without_rules_version_disables_current_rules():
    rows = [
        ("a", "ada", "view", 5, None, "Googlebot/2.1"),
        *[("hash", "ada", "purchase", value, "7", None) for value in (5, 5, -5)],
        ("a", "ada", "session_end", None, None, None),
    ]
    table = make_table(*rows, columns=("visitor_id", "user_id", "event", "price", "order_id", "user_agent"))
    fields = {"user": ["visitor_id"], "account": ["user_id"], "time": ["time"], "event": ["event"], "value": ["price"]}
    events = read(table, learned={"format": "table", "fields": fields, "attributes": {}})
    assert events.table.select("user", "account", "event").rows() == [row[:3] for row in rows]
    assert read(table, **events.plan).table.equals(events.table)
    assert read(table).table["event"].to_list() == ["purchase", "refund"]


def test_user_fields_in_plan_override_posthog_defaults():
    rows = [("u1", "d", "new", "view", '{"$device_id": "d"}'), ("u2", "ada", "known", "buy", '{"$device_id": "d"}')]
    table = make_table(*rows, columns=("uuid", "distinct_id", "person_id", "event", "properties"))
    table = table.rename({"time": "timestamp"})
    schema = {"format": "posthog", "fields": {"user": ["person_id", "distinct_id"]}, "attributes": {}}
    assert read_user_ids(table) == ["d", "d"]
    assert read_user_ids(table, learned=schema) == ["new", "known"]
