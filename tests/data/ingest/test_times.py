"""Parsing of timestamp formats, time zones, epochs and the order of day and month."""

from contextlib import nullcontext
from datetime import UTC, date, datetime, time, timedelta, timezone

import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from clickheat import ClickheatError
from clickheat.data.ingest.parsing.times import parse_time_columns
from clickheat.data.ingest.plan import parse_times
from clickheat.data.ingest.reader import read
from clickheat.data.ingest.side_tables import parse_time_option, read_moments
from clickheat.inference.migrations import format_2

EXPECTED_TIME = datetime(2025, 3, 14, 21, 5, tzinfo=UTC)


def parse_raw_times(*raw_times, timezone_name="UTC", date_order=None):
    (times,), _ = parse_time_columns([("a.csv", pl.Series("time", raw_times))], timezone_name, date_order)
    return times.to_list()


@pytest.mark.parametrize(
    "raw_time",
    [
        *("2025-03-14 21:05", "2025/3/14 21:05:00", "2025-03-14T21:05:00.000000000Z", "2025-03-14 21:05:00 UTC"),
        *("2025-03-14 23:05:00+02", "2025-03-14T15:35:00-0530", "2025-03-14 22:05:00 +01:00", "20250314T210500Z"),
        *("14.03.2025 21:05", "14/03/25 21:05", "14-03-25 21:05:00", "3/14/2025 9:05:00 PM", "3/14/25, 9:05 pm"),
        *("14 March 2025 21:05", "14-Mar-25 21:05", "Mar 14, 2025 9:05 PM", "Fri, 14 Mar 2025 21:05:00 GMT"),
        *("14/Mar/2025:21:05:00 +0000", "Fri Mar 14 2025 22:05:00 GMT+0100 (Central European Standard Time)"),
        *("20250314210500", "1741986300", " 1741986300.000", "1741986300000", "1741986300000000000"),
        *(1741986300, 1741986300.0, 1741986300_000, 1741986300_000_000, 1741986300_000_000_000, 20250314210500),
        EXPECTED_TIME.astimezone(timezone(timedelta(hours=9))),
    ],
)
def test_common_timestamp_formats_are_parsed(raw_time):
    assert parse_raw_times(raw_time, None) == [EXPECTED_TIME, None]


@pytest.mark.parametrize(
    "raw_time", ["2025-02-30 10:00", "2025-03-14 25:00", "2025-03-14 21:05:00 EST", "soon", 10**30 / 1]
)
def test_invalid_or_uncertain_time_is_null(raw_time):
    assert parse_raw_times(raw_time) == [None]


@settings(max_examples=30, derandomize=True, deadline=None, database=None)
@given(
    st.lists(
        st.tuples(
            st.datetimes(datetime(2001, 1, 1), datetime(2040, 1, 1), timezones=st.just(UTC)),
            st.integers(-48, 56),
            st.sampled_from("T "),
        ),
        min_size=1,
        max_size=8,
    )
)
def test_fraction_and_utc_offset_may_differ_between_rows(rows):
    raw_times = []
    for utc_time, offset_quarter_hours, separator in rows:
        local_time = utc_time.astimezone(timezone(timedelta(minutes=15 * offset_quarter_hours)))
        raw_times.append(local_time.isoformat(separator))
    assert parse_raw_times(*raw_times, timezone_name="Asia/Tokyo") == [utc_time for utc_time, *_ in rows]


def test_timezone_applies_only_to_naive_times():
    for raw_time in ("2025-03-14 22:05:00", "14.03.2025 22:05", datetime(2025, 3, 14, 22, 5), 1741986300):
        assert parse_raw_times(raw_time, timezone_name="Europe/Berlin") == [EXPECTED_TIME]
    assert parse_raw_times(date(2025, 3, 14), timezone_name="Europe/Berlin") == [datetime(2025, 3, 13, 23, tzinfo=UTC)]


def test_nonexistent_and_ambiguous_daylight_saving_times_are_resolved():
    assert parse_raw_times("2025-03-30 02:30:00", "2025-10-26 02:30:00", timezone_name="Europe/Berlin") == [
        datetime(2025, 3, 30, 1, 30, tzinfo=UTC),
        datetime(2025, 10, 26, 0, 30, tzinfo=UTC),
    ]


def test_date_order_is_inferred_across_files():
    files = [("a.csv", pl.Series(["04/03/2025 10:00"])), ("b.csv", pl.Series(["04/13/2025 10:00"]))]
    times, date_order = parse_time_columns(files, "UTC")
    assert times[0].item().month == 4
    assert date_order == "mdy"
    assert parse_raw_times("04/03/2025", date_order="dmy")[0].month == 3


@pytest.mark.parametrize(
    ("raw_times", "date_order", "expected_message"),
    [
        (["04/03/2025 10:00"], None, "ambiguous"),
        (["04-03-25 10:00:00"], None, "ambiguous"),
        (["13/03/2025", "03/14/2025"], None, "one format"),
        (["13/03/2025"], "mdy", "--dates dmy"),
        (["1.74199E+12"], None, "rounded"),
        ([45730.88], None, "day numbers"),
    ],
)
def test_ambiguous_inconsistent_or_rounded_times_raise_error(raw_times, date_order, expected_message):
    with pytest.raises(ClickheatError, match=expected_message):
        parse_raw_times(*raw_times, date_order=date_order)


@pytest.mark.parametrize("raw_times", [[45400], [45400.5], ["45400", "45401"], ["45400,25"], ["2024-04-17", "45400"]])
@pytest.mark.parametrize("epoch_unit", [None, "ms"])
def test_spreadsheet_serial_date_is_not_parsed_as_epoch(raw_times, epoch_unit):
    plan = {"learned": {"format": "table", "fields": {}, "attributes": {}, "epoch_unit": epoch_unit}}
    with pytest.raises(ClickheatError, match="day numbers"):
        read_moments(pl.DataFrame({"user": "a", "time": raw_times}), plan)
    with pytest.raises(ClickheatError, match="--test-from"):
        parse_time_option(raw_times[-1], plan, "--test-from")
    assert parse_times(pl.Series(raw_times), plan)[-1] is None


def test_serial_dates_in_events_raise_error():
    with pytest.raises(ClickheatError, match="day numbers"):
        read(pl.DataFrame({"user": "a", "event": "view", "time": [45400, 45401]}))


@pytest.mark.parametrize(
    ("column", "raw_times"),
    [
        ("date", [-10, 0, 25]),
        ("day", [1, 2, 3]),
        ("week_no", ["1", "2", "3"]),
        ("timestamp", [0.0, 6.0, 45400.5, 90000.0]),
        ("timestamp", [0, 2 * 10**8, 5 * 10**8]),
        ("timestamp", [-3, -2, -1]),
        ("elapsed_time", pl.Series([1, 2], dtype=pl.Duration("ms"))),
        ("time", ["0 days 00:00:05", "3 days 04:00:00"]),
        ("time", ["00:00:05", "31:04:00"]),
        ("date", ["Day 1", "Day 2"]),
    ],
)
def test_relative_times_are_rejected(column, raw_times):
    table = pl.DataFrame({column: raw_times}).with_columns(user=pl.lit("a"))
    for read_table in (read, read_moments):
        with pytest.raises(ClickheatError, match=f"column '{column}' holds relative times.*start date"):
            read_table(table)


@pytest.mark.parametrize(("trained_until_us", "is_relative"), [(10**12, True), (1729930445 * 10**6, False)])
def test_only_earlier_runs_trained_on_relative_times_read_them(tmp_path, trained_until_us, is_relative):
    plan = read(pl.DataFrame({"user": "a", "event": "view", "time": [1729930445]})).plan
    description = {"settings": {"moments": "click"}, "plan": plan, "trained_until_us": trained_until_us}
    plan = format_2.convert_description(description, tmp_path)["plan"]
    table = pl.DataFrame({"user": "a", "event": "view", "time": [60, 45400, 90000]})
    with nullcontext() if is_relative else pytest.raises(ClickheatError, match="relative times"):
        assert read_moments(table, read(table, **plan).plan)["time"].dt.epoch("s").to_list() == [60, 45400, 90000]


def test_one_relative_time_among_moments_is_rejected():
    with pytest.raises(ClickheatError, match="relative times"):
        read_moments(pl.DataFrame({"user": "a", "time": [1729930445, 1729930446, 12]}))


def test_continuous_log_longer_than_twenty_years_is_complete():
    times = [f"{year}-{month:02}-01" for year in range(1996, 2024) for month in (1, 4, 7, 10)]
    events = read(pl.DataFrame({"user": "a", "time": [*times, "1970-01-01"]}))
    assert len(events.table) == len(times)


@pytest.mark.parametrize(
    "raw_time",
    [
        *(2025031421, "2025031421", "20250314 21", "2025-03-14T21", 202503142100, 20250314210000000),
        *("2025-03-15T06:00:00[Asia/Seoul]", "2025-03-14 17:00 America/New_York", "14.03.2025 22:00 (Europe/Oslo)"),
        *("2025-03-14T22:00:00+01:00[Europe/Oslo]", "2025-03-14 21:00 (UTC)"),
    ],
)
def test_compact_times_and_zone_names_are_parsed(raw_time):
    assert parse_raw_times(raw_time, None) == [EXPECTED_TIME.replace(minute=0), None]


@pytest.mark.parametrize("zone", ["(EST)", "(Pacific Time)", "[Mars/Base]"])
def test_time_with_unknown_zone_and_no_offset_is_null(zone):
    assert parse_raw_times(f"2025-03-14 21:05 {zone}") == [None]


@pytest.mark.parametrize("raw_time", [250314, 2503142105, "250314210500", "14032025", "03142025210500"])
def test_compact_time_without_leading_full_year_raises_error(raw_time):
    with pytest.raises(ClickheatError, match="four-digit year"):
        parse_raw_times(raw_time)


@pytest.mark.parametrize("raw_times", [["24/06/05"], ["24.06.05 10:00", "24.06.30 10:00"], ["24-06-05", "25-01-02"]])
def test_possible_two_digit_year_first_requires_date_order(raw_times):
    with pytest.raises(ClickheatError, match="--dates ymd"):
        parse_raw_times(*raw_times)
    assert parse_raw_times(*raw_times, date_order="ymd")[0].date() == date(2024, 6, 5)
    assert parse_raw_times(*raw_times, date_order="dmy")[0].date() == date(2005, 6, 24)


def test_two_digit_year_last_is_inferred_from_the_shorter_period():
    assert parse_raw_times("28/06/24", "29/06/24")[0].date() == date(2024, 6, 28)


@pytest.mark.parametrize(
    "time_of_day", [timedelta(hours=21, minutes=5, seconds=0.25), time(21, 5, 0, 250_000), "0 days 21:05:00.250000"]
)
def test_time_of_day_is_added_to_the_date_column(time_of_day):
    table = pl.DataFrame({"user": "a", "event": "view", "date": date(2025, 3, 14), "time": [time_of_day]})
    assert read(table).table["time"].to_list() == [EXPECTED_TIME.replace(microsecond=250_000)]


@pytest.mark.parametrize("time_of_day", [2105, 0.875, timedelta(hours=25)])
def test_ambiguous_or_out_of_range_time_of_day_raises_error(time_of_day):
    table = pl.DataFrame({"user": "a", "event": "view", "date": date(2025, 3, 14), "time": [time_of_day]})
    with pytest.raises(ClickheatError, match="column 'time'"):
        read(table)


def test_year_one_is_not_read_as_a_two_digit_year():
    table = pl.DataFrame({"user": "a", "time": ["0001-01-01T00:00:00Z", "2003-01-01T00:00:00Z"], "event": "view"})
    assert read(table).table["time"].dt.year().to_list() == [2003]
