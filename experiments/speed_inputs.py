"""Generate the input files of the speed benchmark."""

from pathlib import Path

import numpy as np
import polars as pl
from common import DATASET_NAMES, WORK_DIRECTORY, get_dataset_directory
from speed_processes import time_python_process

from clickheat.core.files import write_directory_atomically
from clickheat.data.simulator.shop import simulate_events

BENCHMARK_DIRECTORY = WORK_DIRECTORY / "speed"
SIMULATED_USER_COUNTS = {"tiny": 1000, "10M": 1_080_000}
SIMULATED_DAY_COUNT = 30

LARGE_CATALOG_SUFFIX = ", million items"  # added to the name of an input whose items are split into variants
LARGE_CATALOG_ITEM_COUNT = 1_000_000

SINGLE_USER_INPUT = "one busy visitor"
MANY_NAMES_INPUT = "5,000 names"
MANY_USERS_INPUT = "one event each"
EDGE_CASE_INPUTS = (SINGLE_USER_INPUT, MANY_NAMES_INPUT, MANY_USERS_INPUT)
EDGE_CASE_EVENT_COUNT = 1_000_000
EDGE_CASE_NAME_COUNT = 5000
MAX_JITTER_MS = 600_000


def prepare_input(input_name: str) -> Path:
    """Return the path of the events of `input_name`. A simulated input is written on first use."""
    if input_name in DATASET_NAMES:
        return get_dataset_directory(input_name) / "train"
    path = BENCHMARK_DIRECTORY / f"{input_name}.parquet"
    if path.exists():
        return path
    if input_name in SIMULATED_USER_COUNTS:
        options = ["--users", SIMULATED_USER_COUNTS[input_name], "--days", SIMULATED_DAY_COUNT, "--out", path]
        time_python_process(["-m", "clickheat", "simulate", *options])
    elif input_name in EDGE_CASE_INPUTS:
        make_edge_case_events(input_name).write_parquet(path)
    else:
        copy_count = 10 if input_name.startswith("100M") else 1
        write_shop_copies(path, copy_count, has_large_catalog=input_name.endswith(LARGE_CATALOG_SUFFIX))
    return path


def write_shop_copies(directory: Path, copy_count: int, has_large_catalog: bool) -> None:
    """Write `copy_count` copies of the `10M` input to `directory`, each with different user ids.

    If `has_large_catalog` is true, split each item into variants by a hash of the user id.
    """
    events = pl.scan_parquet(prepare_input("10M"))
    item_id = pl.col("item")
    if has_large_catalog:
        item_count = events.select(pl.n_unique("item")).collect().item()
        variant_number = pl.col("user").hash() % (LARGE_CATALOG_ITEM_COUNT // item_count)
        item_id = pl.col("item") + "-" + variant_number.cast(pl.String)
    with write_directory_atomically(directory) as temporary_directory:
        for copy_index in range(copy_count):
            copied_events = events.with_columns(pl.col("user") + str(copy_index)).with_columns(item_id)
            copied_events.sink_parquet(temporary_directory / f"{copy_index}.parquet")


def make_edge_case_events(input_name: str) -> pl.DataFrame:
    """Return the demo's events, which provide the conversions, and a million more for the edge case `input_name`."""
    events = simulate_events()
    non_purchase_events = events.filter(pl.col("event") != "purchase")
    extra_events = non_purchase_events.sample(EDGE_CASE_EVENT_COUNT, with_replacement=True, seed=0)
    event_number = pl.Series(np.random.default_rng(0).permutation(EDGE_CASE_EVENT_COUNT))
    extra_events = extra_events.with_columns(pl.col("time") + pl.duration(milliseconds=event_number % MAX_JITTER_MS))
    replaced_columns = {
        SINGLE_USER_INPUT: {"user": pl.lit("robot")},
        MANY_NAMES_INPUT: {"event": "name " + (event_number % EDGE_CASE_NAME_COUNT).cast(pl.String)},
        MANY_USERS_INPUT: {"user": "passer-by " + event_number.cast(pl.String)},
    }
    return pl.concat([events, extra_events.with_columns(**replaced_columns[input_name])])
