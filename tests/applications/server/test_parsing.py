"""A live event is parsed like the same row in a file."""

import json
from dataclasses import replace
from datetime import UTC, datetime, timedelta, timezone

import polars as pl
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import clickheat
from clickheat.applications.server.parsing import EventParser, MalformedRequestError
from clickheat.data.ingest.roles import normalize_event_name

TIME_TEMPLATES = [
    "{:%Y-%m-%dT%H:%M:%S.%f}999Z",
    "{:%Y-%m-%d %H:%M:%S}",
    "{:%Y-%m-%d %H:%M:%S} UTC",
    " {:%Y-%m-%d} ",
    "{:%Y%m%d%H%M%S}",
    "{:%Y%m%d}",
    "{:%d/%m/%Y %H:%M}",
    "{:%b %d, %Y %I:%M %p}",
    "{:%a, %d %b %Y %T} GMT",
]
TIME_FORMATTERS = [
    lambda time: time.isoformat(),
    lambda time: time.astimezone(timezone(timedelta(hours=-3.5))).isoformat(timespec="milliseconds"),
    lambda time: int(time.timestamp()),
    lambda time: time.timestamp(),
    lambda time: int(time.timestamp() * 1000),
    lambda time: f"{int(time.timestamp())}123456",
    lambda time: int(time.timestamp()) * 10**9 + 123456789,
    lambda time: int(f"{time:%Y%m%d%H%M%S}"),
    *(template.format for template in TIME_TEMPLATES),
]
RAW_IDS = [7, 7.0, "7.0", " 7 ", "007", "7.10", "a.0", 2**70, "ada@example.com", "/p?token=1", "1+1", "a\nb", "\xa0é"]
NULL_LIKE_VALUES = [None, "", " ", "NULL", "(not set)", "NA", "nan", "None", "nUll", "guest", 0, -1]
RAW_AMOUNTS = [19.99, 1299, "1,299", "1.299", "$1,299.00", "1.234,50 €", "2,5", "(3)", "1e3", "cheap", "n/a", 0]
RAW_EVENT_NAMES = ["view", " Add  To_Cart", "/search?q=ada", "mail ada@example.com", "x" * 300, 4]
RAW_LABELS = ["mobile", " tablet ", "Desktop", "a?b=1", True, 3]
DST_TRANSITIONS = [datetime(2024, 10, 27, 2, 30, tzinfo=UTC), datetime(2024, 3, 31, 2, 30, tzinfo=UTC)]

TIME_STRATEGY = st.one_of(
    st.datetimes(datetime(2023, 1, 1), datetime(2026, 1, 1), timezones=st.just(UTC)), st.sampled_from(DST_TRANSITIONS)
)
RECORD_STRATEGY = st.fixed_dictionaries(
    {
        "user": st.sampled_from(RAW_IDS),
        "time": st.builds(lambda format_time, time: format_time(time), st.sampled_from(TIME_FORMATTERS), TIME_STRATEGY),
        "event": st.sampled_from(RAW_EVENT_NAMES),
        "item": st.sampled_from(RAW_IDS + NULL_LIKE_VALUES),
        "account": st.sampled_from(RAW_IDS + NULL_LIKE_VALUES),
        "value": st.sampled_from(RAW_AMOUNTS + NULL_LIKE_VALUES),
        "device": st.sampled_from(RAW_LABELS + NULL_LIKE_VALUES),
    }
)


@pytest.fixture(scope="module", params=[".", ","])
def run(request, shop_events):
    """Return a run trained on an export with day-first local times and the decimal mark `request.param`."""
    export = shop_events.with_columns(
        pl.col("time").dt.to_string("%d/%m/%Y %H:%M:%S"),
        pl.col("value").cast(pl.String).str.replace(r"\.", request.param),
        account=pl.col("user"),
    )
    return clickheat.train(export, "logistic", timezone="Europe/Berlin")


def to_text(value):
    return value if value is None or isinstance(value, str) else json.dumps(value)


@settings(max_examples=20, phases=[Phase.generate])
@given(records=st.lists(RECORD_STRATEGY, min_size=4, max_size=8))
def test_live_event_fields_equal_file_row_fields(run, records):
    for record, event in zip(records, EventParser(run).parse_events(records, ""), strict=True):
        export = pl.DataFrame([{name: to_text(value) for name, value in record.items()}])
        table = clickheat.read(export, **run.plan).table
        expected = table.with_columns(pl.col("time").to_physical()).row(0, named=True)
        assert event.user == expected["user"]
        assert event.time == expected["time"]
        assert event.event == normalize_event_name(expected["event"])
        assert event.item == expected.get("item")
        assert event.value == expected.get("value")
        assert event.account == expected.get("account")
        assert json.loads(event.attributes or "{}").get("device") == expected.get("device")


def test_read_plan_resolves_ambiguous_dates_and_decimal_marks(run):
    record = {"user": "7.0", "time": "01/05/2024 14:00", "event": "view", "value": "1,299"}
    for decimal_mark, expected_value in {".": 1299, ",": 1.299}.items():
        plan = run.plan | {"learned": run.plan["learned"] | {"decimal_marks": {"value": decimal_mark}}}
        (event,) = EventParser(replace(run, plan=plan)).parse_events([record], "")
        assert (event.user, event.time, event.value) == ("7", 1714564800 * 10**6, expected_value)
    with pytest.raises(MalformedRequestError, match="time: must be a time"):
        EventParser(replace(run, plan=run.plan | {"dates": None})).parse_events([record], "")
