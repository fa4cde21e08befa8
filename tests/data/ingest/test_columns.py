"""The inference of the user and event columns, binary ids, and files without a header."""

import uuid

import polars as pl
import pytest

from clickheat import ClickheatError
from clickheat.data.ingest.reader import read

EVENTS = pl.DataFrame(
    {"user_id": [f"u{index}" for index in range(12)], "time": range(1717581600, 1717581612), "event": "view"}
)


@pytest.mark.parametrize("column", ["client_id", "device_id"])
@pytest.mark.parametrize("values", [["shop"] * 12, [0, 1, 2] * 4])
def test_id_that_many_users_share_is_rejected_unless_named(column, values):
    table = EVENTS.with_columns(pl.Series(column, values))
    with pytest.raises(ClickheatError, match=f"'{column}' may identify a tenant.*--user user_id"):
        read(table)
    assert read(table, user="user_id").table["user"].n_unique() == 12
    assert read(table, user=column).table["user"].n_unique() == len(set(values))


@pytest.mark.parametrize("client_ids", [list("aabbccddeeff"), ["a", *[None] * 11]])
def test_shared_or_sparse_client_id_is_accepted(client_ids):
    events = read(EVENTS.with_columns(client_id=pl.Series(client_ids)))
    assert events.column_sources["user"] == "client_id"


@pytest.mark.parametrize(("page_view_type", "other_type"), [(1, 2), ("pageview", "custom")])
def test_page_view_without_event_name_is_named_by_its_type(page_view_type, other_type):
    table = EVENTS.head(3).select("time", session_id="user_id", website_id=1, url_path=pl.lit("/"), distinct_id=None)
    table = table.with_columns(
        event_type=pl.Series([page_view_type, other_type, other_type]), event_name=pl.Series(["", "purchase", None])
    )
    events = read(table)
    assert events.table["event"].to_list() == ["page_view", "purchase"]
    assert events.dropped_row_counts == {"no event name": 1}
    assert read(table, **events.plan).table.equals(events.table)


@pytest.mark.parametrize("user_id", [uuid.UUID(int=7), uuid.uuid5(uuid.NAMESPACE_DNS, "shop.test")])
def test_binary_uuid_equals_its_text_form(user_id):
    assert read(EVENTS.with_columns(user_id=pl.lit(user_id.bytes))).table["user"][0] == str(user_id)


def test_binary_text_of_uuid_length_is_read_as_text():
    assert read(EVENTS.with_columns(user_id=pl.lit(b"visitor-00000001"))).table["user"][0] == "visitor-00000001"


@pytest.mark.parametrize("time", ["2024-06-05T10:00:00Z", "13/06/2024", "1717581600"])
@pytest.mark.parametrize("options", [{}, {"user": "visitor"}])
def test_missing_header_is_named_as_the_cause(tmp_path, time, options):
    (tmp_path / "a.csv").write_text(f"ann,{time},view\nbob,{time},order\n")
    with pytest.raises(ClickheatError, match="no header row"):
        read(tmp_path / "a.csv", **options)
