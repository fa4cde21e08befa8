"""Sharded processing gives the same results as in-memory processing, and removes its temporary files."""

import gzip
import json
from dataclasses import replace
from datetime import UTC, datetime
from operator import attrgetter

import fsspec
import numpy as np
import pandas as pd
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import clickheat
from clickheat.core.configuration import DatasetConfig, ShardConfig
from clickheat.data.shards import shards
from clickheat.data.simulator.access_log import write_access_log
from clickheat.data.simulator.shop import simulate_events
from clickheat.dataset.loader import load_dataset
from clickheat.inference.build import build_run
from clickheat.tasks.daily_conversion import DailyConversion
from clickheat.tasks.session_conversion import SessionConversion

START_EPOCH = 1741986300
FAST_HYPERPARAMETERS = clickheat.Hyperparameters(members=1, min_steps=40, max_rounds=30)


@pytest.fixture
def force_sharding(monkeypatch):
    """A function after whose call every export is split into shards of `rows_per_shard` rows."""

    def set_shard_size(rows_per_shard=2500):
        monkeypatch.setattr(shards, "MAX_IN_MEMORY_ROWS", 0)
        monkeypatch.setattr(shards, "ROWS_PER_SHARD", rows_per_shard)

    return set_shard_size


def assert_shards_equal_in_memory_read(source, **options):
    """Assert that the shards of `source` have the rows and metadata of `read`, and return the shard count."""
    expected = clickheat.read(source, **options)
    with shards.open_shards(source, options, ShardConfig()) as actual:
        tables = list(actual.map_events(attrgetter("table"), ""))
    assert isinstance(actual, shards.SpilledShards)
    assert sum(table["user"].n_unique() for table in tables) == expected.table["user"].n_unique()
    assert_frame_equal(pl.concat(tables), expected.table, check_row_order=False, check_column_order=False)
    assert replace(actual.metadata, table=None, warnings=()) == replace(expected, table=None, warnings=())
    assert actual.event_count == len(expected.table)
    return len(tables)


def write_irregular_csv(shop_events, path):
    """Write a CSV file with quoted line breaks, a title above the header, and a truncated last line."""
    content = shop_events.with_columns(note=pl.lit('two\nlines, "quoted"')).write_csv().encode()
    path.with_suffix(".csv.gz").write_bytes(gzip.compress(b"Shop report\n\n" + content + b"u1,20"))


def write_day_first_csv(shop_events, path):
    """Write dates whose order of day and month is ambiguous in the first chunks."""
    shop_events.with_columns(pl.col("time").dt.strftime("%d/%m/%Y %H:%M:%S")).write_csv(path.with_suffix(".csv"))


def write_heterogeneous_parquet(shop_events, path):
    """Write outlier times in the first rows, and new values in the last rows. Return the read options."""
    row_index = pl.int_range(pl.len())
    is_trailing_row = row_index > len(shop_events) - 40
    shop_events.with_columns(
        event=pl.when(is_trailing_row).then(pl.col("event").str.to_uppercase()).otherwise("event"),
        time=pl.when(row_index < 900).then(datetime(1970, 1, 1, tzinfo=UTC)).otherwise("time"),
        size=pl.when(is_trailing_row).then(pl.lit("XL")).otherwise(pl.lit("42")),
        browser=pl.when(is_trailing_row).then(pl.lit("firefox")),
    ).write_parquet(path.with_suffix(".parquet"))
    return {"attributes": "size"}


def write_segment_calls(shop_events, path):
    """Write redeliveries in other chunks than their originals, and orders that have only an account id."""
    calls = []
    for index, (user_id, time, event) in enumerate(shop_events.select("user", "time", "event").rows()):
        call = {"messageId": str(index), "type": "track", "event": event, "timestamp": time.isoformat()}
        call["userId"] = f"a{user_id}"
        if event != "purchase":
            call["anonymousId"] = user_id
        calls.append(call)
    path.with_suffix(".jsonl").write_text("\n".join(map(json.dumps, calls + calls[::7])))


def write_server_side_orders(shop_events, path):
    """Write repeated orders with one synthetic user id, a guest account shared by many users, and robot rows."""
    row_index = pl.int_range(pl.len())
    is_purchase = pl.col("event") == "purchase"
    table = shop_events.select(
        "time",
        "event",
        visitor_id=pl.when(is_purchase).then(pl.lit("backend")).otherwise("user"),
        user_id=pl.when(row_index % 4 == 0).then(pl.lit("999")).when(row_index % 4 > 1).then("a" + pl.col("user")),
        order_id=pl.when(is_purchase).then(row_index),
        user_agent=pl.when(row_index % 50 == 0).then(pl.lit("Googlebot/2.1")),
    )
    repeated_orders = table.filter(is_purchase).with_columns(pl.col("time") + pl.duration(seconds=5))
    pl.concat([table, repeated_orders]).write_parquet(path.with_suffix(".parquet"))


def write_order_lines(shop_events, path):
    """Write each order as two lines in different chunks, with a local total, a converted total and sometimes an id."""
    row_index = pl.int_range(pl.len())
    table = shop_events.select("user", "time", "event", "item", order_id=pl.when(row_index % 2 == 0).then(row_index))
    table = table.with_columns(price=700, currency=pl.lit("JPY"), total_usd=pl.when(row_index > 900).then(9))
    second_lines = table.filter(pl.col("event") == "purchase").with_columns(item=pl.lit("gift"))
    pl.concat([table, second_lines]).write_parquet(path.with_suffix(".parquet"))


def write_mixed_currencies(shop_events, path):
    """Write one currency in the first rows, and another in the last rows."""
    row_index = pl.int_range(pl.len())
    currency = pl.when(row_index < 10).then(pl.lit("EUR")).when(row_index > pl.len() - 10).then(pl.lit("JPY"))
    shop_events.with_columns(value=5, currency=currency).write_parquet(path.with_suffix(".parquet"))


def write_flattened_ga4(shop_events, path):
    table = shop_events.select(user_pseudo_id="user", event_timestamp="time", event_name="event")
    pl.concat(table.with_columns(key=pl.lit(key)) for key in "ab").write_parquet(path.with_suffix(".parquet"))


def write_log_file(shop_events, path):
    write_access_log(shop_events, path.with_suffix(".log"), 0)


def write_multiple_files(shop_events, path):
    for index, table in enumerate(shop_events.iter_slices(700)):
        table.write_parquet(path.with_name(f"part-{index}.parquet"))


@pytest.mark.parametrize(
    "write_export",
    [
        write_irregular_csv,
        write_day_first_csv,
        write_heterogeneous_parquet,
        write_segment_calls,
        write_server_side_orders,
        write_order_lines,
        write_mixed_currencies,
        write_flattened_ga4,
        write_log_file,
        write_multiple_files,
    ],
)
def test_chunked_read_equals_in_memory_read(write_export, shop_events, tmp_path, force_sharding):
    options = write_export(shop_events, tmp_path / "events") or {}
    force_sharding(5000 if write_export is write_log_file else 800)
    assert assert_shards_equal_in_memory_read(tmp_path, **options) > 3


@pytest.fixture
def five_chunk_table(force_sharding):
    """A table of 100 views that is read in chunks of 20 rows."""
    force_sharding(20)
    return pl.DataFrame({"user": [str(index % 30) for index in range(100)], "time": START_EPOCH, "event": "view"})


def read_and_compare_with_shards(table, **options):
    """Assert that sharding does not change the events of `table`, and return them."""
    assert assert_shards_equal_in_memory_read(table, **options) > 3
    return clickheat.read(table, **options)


@pytest.mark.parametrize("column", ["value", "weight"])
@pytest.mark.parametrize(("last_text", "expected_value", "decimal_mark"), [("2,5", 1299, ","), ("2.5", 1.299, ".")])
def test_decimal_mark_from_one_chunk_applies_to_all(five_chunk_table, column, last_text, expected_value, decimal_mark):
    table = five_chunk_table.with_columns(pl.Series(column, ["1.299"] * 99 + [last_text]))
    events = read_and_compare_with_shards(table, attributes="weight" if column == "weight" else None)
    assert events.table[column].to_list() == [expected_value] * 99 + [2.5]
    assert events.plan["learned"]["decimal_marks"] == {column: decimal_mark}


def test_counts_without_event_column_are_read_in_chunks(five_chunk_table):
    clicks = pl.int_range(pl.len()) // 25  # all counts of the first chunk are 0
    table = five_chunk_table.drop("event").with_columns(clicks=clicks)
    events = read_and_compare_with_shards(table, count="clicks")
    assert events.table["count"].sum() == table["clicks"].sum()


def test_chunk_with_ambiguous_epochs_uses_unit_of_other_chunks(five_chunk_table):
    table = five_chunk_table.with_columns(time=pl.Series([5 * 10**10] * 40 + [2 * 10**11] * 60))
    schema = clickheat.read(five_chunk_table).plan["learned"] | {"has_relative_times": True}
    events = read_and_compare_with_shards(table, learned=schema)
    assert events.table["time"].dt.year().to_list() == [1971] * 40 + [1976] * 60
    assert events.plan["learned"]["epoch_unit"] == "ms"


def test_id_normalization_is_independent_of_other_rows_in_chunk(five_chunk_table):
    table = five_chunk_table.with_columns(user=pl.Series(["7.0"] * 96 + ["7", "ada", "123.10", "123.1"]))
    assert read_and_compare_with_shards(table).table["user"].to_list() == ["7"] * 97 + ["ada", "123.10", "123.1"]


def test_canonical_event_name_uses_row_counts_of_all_chunks(five_chunk_table):
    table = five_chunk_table.with_columns(event=pl.Series((["View"] * 11 + ["view"] * 9) * 4 + ["view"] * 20))
    assert read_and_compare_with_shards(table).table["event"].unique().to_list() == ["view"]


def test_alias_chains_are_resolved_across_shards(tmp_path, force_sharding):
    calls = []
    for user in range(40):
        calls.append({"type": "page", "anonymousId": f"device-{user}", "userId": f"{user}-0"})
        calls += [{"type": "alias", "previousId": f"{user}-{n}", "userId": f"{user}-{n + 1}"} for n in range(3)]
        calls.append({"type": "track", "event": "Order Completed", "userId": f"{user}-3"})
    records = [call | {"messageId": index, "timestamp": 1_741_986_300 + index} for index, call in enumerate(calls)]
    path = tmp_path / "segment.jsonl"
    path.write_text("\n".join(map(json.dumps, records)))
    force_sharding(50)
    assert_shards_equal_in_memory_read(path)
    assert clickheat.read(path).table["user"].n_unique() == 40


def test_invalid_rows_are_counted_across_chunks(five_chunk_table):
    table = five_chunk_table.with_columns(user=pl.Series(["NA", "a"] * 50), event=pl.Series(["View", "view"] * 50))
    assert read_and_compare_with_shards(table).invalid_row_counts == {"view": 50}


def test_item_fallback_is_decided_from_all_chunks(five_chunk_table):
    one_item = [{"item_id": "a"}]
    two_items = [{"item_id": "a"}, {"item_id": "b"}]
    table = five_chunk_table.select(user_pseudo_id="user", event_timestamp="time", page_title=pl.lit("Title"))
    table = table.with_columns(event_name=pl.lit("view_item"), items=pl.Series([one_item] * 60 + [two_items] * 40))
    assert read_and_compare_with_shards(table).table["item"].unique().to_list() == ["Title"]


def test_outlier_time_boundary_is_equal_in_memory_and_in_shards(five_chunk_table):
    boundary = START_EPOCH - 3653 * 86400
    times = [boundary - 86400, boundary - 60, boundary + 60] + [START_EPOCH] * 97
    table = five_chunk_table.with_columns(time=pl.Series(times))
    assert len(read_and_compare_with_shards(table).table) == 99


def test_chunked_read_of_real_ga4_files_equals_in_memory_read(real_data, force_sharding):
    force_sharding(20_000)
    paths = sorted((real_data / "ga4" / "test").iterdir())[:2]
    assert assert_shards_equal_in_memory_read(paths) > 2


def test_date_order_ambiguous_in_all_chunks_raises_error(shop_events, tmp_path, force_sharding):
    write_day_first_csv(shop_events.filter(pl.col("time") < datetime(2024, 3, 12, tzinfo=UTC)), tmp_path / "events")
    force_sharding(200)
    with pytest.raises(clickheat.ClickheatError, match="--dates"):
        clickheat.inspect(tmp_path)


@pytest.fixture(scope="module")
def extended_shop():
    """Events that extend past the training period, so that scoring updates the item statistics."""
    return simulate_events(users=1500, days=90, seed=0)


@pytest.mark.parametrize("command", [clickheat.score, clickheat.embed])
def test_sharded_scores_and_embeddings_equal_in_memory_results(command, run_directory, extended_shop, force_sharding):
    unknown_user_moments = extended_shop.select(user="user" + pl.lit("?"), time="time")[:9]
    moments = pl.concat([extended_shop.select("user", "time"), unknown_user_moments])
    moments = moments.sample(6000, with_replacement=True, seed=0)
    expected_by_default = command(run_directory, extended_shop)
    expected_at_moments = command(run_directory, extended_shop, moments)

    force_sharding()
    pd.testing.assert_frame_equal(command(run_directory, extended_shop), expected_by_default, atol=1e-5)
    pd.testing.assert_frame_equal(command(run_directory, extended_shop, moments), expected_at_moments, atol=1e-5)
    events = clickheat.read(extended_shop)
    pd.testing.assert_frame_equal(command(run_directory, events, moments[:1]), expected_at_moments[:1], atol=1e-5)


@pytest.mark.parametrize("name", ["scores.csv", "scores.parquet"])
def test_output_written_in_chunks_equals_in_memory_output(name, run_directory, shop_file, tmp_path, force_sharding):
    in_memory_path = tmp_path / f"in-memory-{name}"
    sharded_path = tmp_path / name
    clickheat.score(run_directory, shop_file, out=in_memory_path)
    force_sharding()
    clickheat.score(run_directory, shop_file, out=sharded_path)

    read_table = pl.read_csv if name.endswith("csv") else pl.read_parquet
    assert len(read_table(sharded_path)) == 1500
    assert_frame_equal(read_table(sharded_path), read_table(in_memory_path))
    assert set(tmp_path.iterdir()) == {sharded_path, in_memory_path}


def test_empty_shards_do_not_change_results(run_directory, extended_shop, force_sharding):
    user_id = extended_shop["user"].tail(300).mode().sort()[0]
    events = extended_shop.filter(pl.col("user") == user_id)
    expected_scores = clickheat.score(run_directory, events)
    expected_summary = clickheat.inspect(events)
    force_sharding(2)
    pd.testing.assert_frame_equal(clickheat.score(run_directory, events), expected_scores)
    assert clickheat.inspect(events) == expected_summary


def test_audience_merges_devices_of_account_across_shards(shop_events, extended_shop, force_sharding):
    run = clickheat.train(shop_events, "xgb-rfm", moments="daily")
    user_number = pl.col("user").str.slice(1).cast(pl.Int32)
    events = extended_shop.with_columns(account=pl.when(user_number % 3 > 0).then(user_number % 200))
    expected_audience = clickheat.audience(run, events)
    expected_summary = clickheat.inspect(events)
    force_sharding()
    assert expected_audience["account"].count() > 20
    pd.testing.assert_frame_equal(clickheat.audience(run, events), expected_audience)
    assert clickheat.inspect(events) == expected_summary


def test_user_sample_preserves_conversion_rate_and_item_counts(monkeypatch, force_sharding):
    events = simulate_events(users=20_000, seed=3)
    population = load_dataset(events, with_test_split=False).examples
    force_sharding(40_000)
    monkeypatch.setattr(SessionConversion, "max_training_events", 100_000)
    dataset = load_dataset(events, DatasetConfig.from_options({"epochs": 0.3}), with_test_split=False)
    sample = dataset.examples
    assert len(sample.timeline.time) == pytest.approx(100_000, rel=0.1)
    assert sample.label.mean() > 1.25 * population.mean_label
    assert sample.mean_label == pytest.approx(population.mean_label, rel=0.08)
    assert sample.select_uniform_sample().label.mean() == pytest.approx(population.mean_label, rel=0.1)
    for key, counts in population.item_stats.counts.by_key.items():
        assert_frame_equal(sample.item_stats.counts.by_key[key], counts, check_row_order=False)

    moments = population.moments.select("user", "time").gather_every(7)
    monkeypatch.undo()  # scoring is faster in memory
    for model in ("base-rate", "xgb-rfm", "cnn"):
        run = build_run(
            dataset, [model], refit=True, selected_model=model, hyperparameters=FAST_HYPERPARAMETERS
        ).final_run
        assert run.score(events, moments)["probability"].mean() == pytest.approx(population.mean_label, rel=0.12)


@pytest.mark.usefixtures("disabled_png_encoding")
def test_run_reports_all_users_when_training_on_sample_of_shards(shop_events, tmp_path, monkeypatch, force_sharding):
    force_sharding()
    for task_class in (SessionConversion, DailyConversion):
        monkeypatch.setattr(task_class, "max_training_events", len(shop_events) // 2)
    clickheat.run(shop_events, tmp_path / "run", epochs=0.1, hyperparameters=FAST_HYPERPARAMETERS)
    assert pl.read_csv(tmp_path / "run" / "last_sessions.csv")["user"].n_unique() == 1500
    assert f"{len(shop_events):,} events by 1,500 visitors" in (tmp_path / "run" / "report.html").read_text()
    assert [path.name for path in tmp_path.iterdir()] == ["run"]


@pytest.mark.parametrize("exception", [RuntimeError, KeyboardInterrupt])
def test_exception_removes_temporary_files(exception, run_directory, shop_file, tmp_path, force_sharding, monkeypatch):
    temporary_files = []

    def raise_exception(run, examples):
        temporary_files.extend(path for path in tmp_path.rglob("*") if path.is_file())
        raise exception

    force_sharding()
    monkeypatch.setattr(clickheat.Run, "predict", raise_exception)
    with pytest.raises(exception):
        clickheat.score(run_directory, shop_file, out=tmp_path / "scores.parquet")
    assert temporary_files
    assert not list(tmp_path.iterdir())


def test_invalid_scratch_directory_raises_error_that_names_option(run_directory, shop_file, force_sharding):
    force_sharding()
    with pytest.raises(clickheat.ClickheatError, match="--scratch"):
        clickheat.score(run_directory, shop_file, scratch=shop_file / "below a file")


def test_events_and_scratch_directory_accept_fsspec_urls(run_directory, shop_events, force_sharding):
    file_system = fsspec.filesystem("memory")
    with file_system.open("/shop/events/a.parquet", "wb") as file:
        shop_events[:9000].write_parquet(file, row_group_size=2000)
    file_system.pipe({"/shop/events/b.csv": shop_events[9000:].write_csv().encode(), "/shop/events/_SUCCESS": b""})
    expected = clickheat.score(run_directory, shop_events)
    pd.testing.assert_frame_equal(clickheat.score(run_directory, "memory://shop/events"), expected)

    force_sharding()
    scores = clickheat.score(run_directory, "memory://shop/events/*", scratch="memory://shop/scratch")
    np.testing.assert_allclose(scores["probability"], expected["probability"], atol=1e-6)
    assert not file_system.find("/shop/scratch")

    for url, message in (("memory://shop/none", "does not exist"), ("nosuch://shop", "Cannot reach")):
        with pytest.raises(clickheat.ClickheatError, match=message):
            clickheat.score(run_directory, url)
    with pytest.raises(clickheat.ClickheatError, match="cannot be a URL"):
        clickheat.simulate("memory://shop/new.parquet", users=10)
