"""Time the rendering of classic heatmaps and their PNG images against implementations in common libraries."""

import itertools
import runpy
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from common import get_dataset_directory, list_split_directories
from timing import measure_min_seconds

import clickheat
from clickheat.data.ingest.side_tables import read_moments

COUNTING_PEER_NAMES = ("polars", "duckdb", "numpy")
COUNTING_ROUND_COUNT = 10
IMAGE_ROUND_COUNT = 2
CLICKHEAT_IMAGE_COUNT = 30_000
MATPLOTLIB_IMAGE_COUNT = 200
REPORTED_IMAGE_COUNT = 1000  # both durations are scaled to this many images


def compare_rendering(dataset_name: str, peers_directory: Path) -> dict[str, Any]:
    """Time clickheat and the functions of render_peers.py in `peers_directory` on the test moments of `dataset_name`.

    Return pairs of clickheat's and the peer's seconds for counts and for images, and the fastest counting peer's name.
    """
    peer_functions = runpy.run_path(str(peers_directory / "render_peers.py"))
    events = clickheat.read(list_split_directories(dataset_name)).table
    events = events.select("user", "time", pl.col("event").cast(pl.String)).rechunk()
    moments = read_moments(get_dataset_directory(dataset_name) / "moments.parquet").rechunk()

    counting_peers = [peer_functions[f"with_{peer_name}"] for peer_name in COUNTING_PEER_NAMES]
    clickheat_seconds, *peer_seconds = time_counting(dataset_name, events, moments, counting_peers)
    return {
        "counts": [clickheat_seconds, min(peer_seconds)],
        "fastest_peer": COUNTING_PEER_NAMES[np.argmin(peer_seconds)],
        "images": time_images(events, moments, peer_functions["with_matplotlib"]),
    }


def list_event_names(events: pl.DataFrame) -> list[str]:
    """Return the distinct event names in `events`, sorted."""
    return events["event"].unique().sort().to_list()


def bind_peer_arguments(peer: Callable, events: pl.DataFrame, moments: pl.DataFrame) -> Callable[[], Any]:
    """Bind `peer` to its arguments: `events` and `moments` with times in microseconds, and the sorted event names."""
    time_us = pl.col("time").dt.epoch("us")
    return partial(peer, events.with_columns(time_us), moments.with_columns(time_us), list_event_names(events))


def time_counting(dataset_name: str, events: pl.DataFrame, moments: pl.DataFrame, peers: list[Callable]) -> list[float]:
    """Return the seconds that clickheat and each of `peers` take to count `events`. Exit if their counts differ."""
    count_with_clickheat = partial(clickheat.render, events, moments, layout="classic", raw=True)
    peer_calls = [bind_peer_arguments(peer, events, moments) for peer in peers]
    heatmaps = count_with_clickheat()
    has_equal_rows = heatmaps.rows == list_event_names(events)
    if not has_equal_rows or not all(np.array_equal(heatmaps.values, peer_call()) for peer_call in peer_calls):
        sys.exit(f"The counts of clickheat and of a peer differ on {dataset_name}.")
    del heatmaps  # frees the memory before timing
    return measure_min_seconds(count_with_clickheat, *peer_calls, round_count=COUNTING_ROUND_COUNT)


def time_images(events: pl.DataFrame, moments: pl.DataFrame, peer: Callable) -> list[float]:
    """Return the seconds per `REPORTED_IMAGE_COUNT` PNG images of clickheat and `peer`, on evenly spaced `moments`."""
    clickheat_rows = np.linspace(0, len(moments) - 1, CLICKHEAT_IMAGE_COUNT, dtype=int)
    peer_rows = np.linspace(0, len(moments) - 1, MATPLOTLIB_IMAGE_COUNT, dtype=int)
    with tempfile.TemporaryDirectory() as directory:
        output_directories = (f"{directory}/{round_index}" for round_index in itertools.count())

        def write_images() -> object:
            output_directory = next(output_directories)
            return clickheat.render(events, moments[clickheat_rows], layout="classic", out=output_directory, png=True)

        clickheat_seconds, peer_seconds = measure_min_seconds(
            write_images, bind_peer_arguments(peer, events, moments[peer_rows]), round_count=IMAGE_ROUND_COUNT
        )
    return [
        REPORTED_IMAGE_COUNT * clickheat_seconds / CLICKHEAT_IMAGE_COUNT,
        REPORTED_IMAGE_COUNT * peer_seconds / MATPLOTLIB_IMAGE_COUNT,
    ]
