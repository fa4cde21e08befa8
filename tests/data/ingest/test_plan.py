"""A read plan supplies defaults for ambiguous values in subsequent files, and never overrides unambiguous ones."""

import json
from datetime import UTC, datetime

import polars as pl
import pytest

from clickheat.data.ingest.plan import parse_times, parse_values
from clickheat.data.ingest.reader import read
from clickheat.data.ingest.side_tables import parse_time_option, read_moments

EPOCH_SECONDS = 1741986300
EXPECTED_TIME = datetime(2025, 3, 14, 21, 5, tzinfo=UTC)


def make_events(time=EPOCH_SECONDS, price="1"):
    return pl.DataFrame({"user": "a", "event": "view", "time": time, "price": price})


@pytest.fixture(scope="module")
def plan():
    """A plan learned from an export with millisecond epochs and a decimal comma, after a JSON round trip."""
    return json.loads(json.dumps(read(make_events(EPOCH_SECONDS * 1000, "2,5")).plan))


def test_plan_resolves_ambiguous_epoch_unit_and_decimal_mark(plan):
    plan = plan | {"learned": plan["learned"] | {"has_relative_times": True}}
    events = read(make_events(86_400_000, "1.299"), **plan)
    assert events.table.select("time", "value").row(0) == (datetime(1970, 1, 2, tzinfo=UTC), 1299)
    assert events.plan == plan
    assert parse_time_option("86400000", plan, "--test-from") == 86_400 * 10**6
    assert parse_values(pl.Series(["1.299", "1,299", "2.5", "free"]), plan).to_list() == [1299, 1.299, 2.5, None]


def test_unambiguous_values_override_plan(plan):
    events = read(make_events(price=["1.299", "2.5"]), **plan)
    assert events.table.select("time", "value").rows() == [(EXPECTED_TIME, 1.299), (EXPECTED_TIME, 2.5)]
    assert read(make_events(price=1.299), **plan).table["value"].item() == 1.299
    assert read_moments(make_events(), plan)["time"].item() == EXPECTED_TIME


def test_plan_defaults_to_seconds_and_decimal_point():
    fields = {"user": ["user"], "time": ["time"], "event": ["event"], "value": ["price"]}
    events = read(make_events(price="1,299"), learned={"format": "table", "fields": fields, "attributes": {}})
    assert events.table.select("time", "value").row(0) == (EXPECTED_TIME, 1299)


def test_parse_times_is_independent_of_other_rows(plan):
    raw_times = [
        str(EPOCH_SECONDS),
        f"{EPOCH_SECONDS}000",
        f"{EPOCH_SECONDS}.0",
        "20250314210500",
        "2025-03-14T22:05:00+01:00",
    ]
    raw_times += ["14/03/2025 21:05", "3/14/2025 9:05 PM", "04/03/2025", "soon", None]
    times = parse_times(pl.Series(raw_times), plan).to_list()
    assert times == [EXPECTED_TIME] * 7 + [None] * 3
    assert times == [parse_times(pl.Series([raw_time], dtype=pl.String), plan).item() for raw_time in raw_times]


@pytest.mark.parametrize(
    ("format_name", "timezone", "expected_hour"),
    [("table", "Europe/Berlin", 11), ("ga4", "Europe/Berlin", 12), ("jdata", None, 4)],
)
def test_naive_time_uses_vendor_timezone_or_plan_timezone(format_name, timezone, expected_hour):
    plan = {"timezone": timezone, "learned": {"format": format_name, "fields": {}, "attributes": {}}}
    assert parse_times(pl.Series(["2025-03-14 12:00:00"]), plan).item().hour == expected_hour
