"""Measure every command's time and memory on inputs of every size, and compare clickheat with peer implementations.

    python experiments/speed.py [--release DIRECTORY] [--measure PATTERN] [PEERS]

PEERS is a directory with render_peers.py, boost.py, features.py and events.py. DIRECTORY is a checkout of version 0.1.0
in which `make install` has been run. Inputs, outputs and cached timings are stored under runs/, and take up to about
50 GB. The full benchmark takes hours, so the regular expression PATTERN can select the table cells to measure, by names
such as "CLI ga4 rules". The page also shows every cached cell.
"""

import argparse
import re
import shutil
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import polars as pl
from common import (
    DATASET_NAMES,
    LARGE_DATASET_NAMES,
    format_table,
    is_cached,
    load_or_measure,
    select_by_mode,
    write_page,
)
from speed_commands import prepare_calls
from speed_inputs import BENCHMARK_DIRECTORY, EDGE_CASE_INPUTS, LARGE_CATALOG_SUFFIX, SINGLE_USER_INPUT
from speed_peers import compare_with_release, compare_with_torch_import, compare_with_xgboost
from speed_processes import CommandCall, ProcessMeasurement, time_api_call, time_cli_call
from speed_rendering import compare_rendering

type MeasurementGrid = dict[str, dict[str, ProcessMeasurement]]  # by row name, then by input name

TIMERS = {"CLI": time_cli_call, "API": time_api_call}
CLI_INPUTS = select_by_mode(("tiny", *reversed(DATASET_NAMES), *EDGE_CASE_INPUTS, "10M", "100M"), trial=("tiny",))
API_INPUTS = select_by_mode(("tiny", "ga4", SINGLE_USER_INPUT, "10M"), trial=("tiny",))
LARGE_CATALOG_INPUTS = select_by_mode(("10M" + LARGE_CATALOG_SUFFIX, "100M" + LARGE_CATALOG_SUFFIX), trial=())
LARGE_CATALOG_ROWS = ("train --model cnn", "score")

PEERS_TEXT = (
    '- Classic counts are `render(events, at, layout="classic", raw=True)` for the test moments, from frames in '
    "memory. Polars, DuckDB and NumPy give exactly the same array. clickheat's time includes validating the input.\n"
    "- clickheat's PNGs are written to disk, with labels, scales and arrays; matplotlib encodes in memory.\n"
    "- The XGBoost baseline has engineered features and tries two depths. From files, it is timed once inside a "
    "running process, and clickheat is timed once as two complete commands.\n"
    "- `score` starts from events that each side has already read, and ends with the test moments' probabilities.\n"
    "- `demo`, `run` and the XGBoost from files are timed once. The others are the best of several alternating "
    "repetitions. Each version runs on its own Python and libraries, and scores `10M` with its own `cnn` of the "
    "`tiny` shop."
)
INPUTS_TEXT = (
    "Seconds / peak GiB of the whole process, one run each, with the kernels already compiled. The machine's speed "
    "varies by about a quarter between runs. `tiny` and `10M` are simulated shops of 30 days and 400 items, with "
    "about 9,000 and 10 million events, and `100M` is ten copies of `10M` with different user ids. The three edge "
    "cases add a million simulated events to the demo's shop: all from one user, with 5,000 event names, or each from "
    "a new user. The real data sets are read from their training directories."
)
COMMANDS_TEXT = (
    "`score` and `embed` apply the `cnn` to every user, and `audience` lists all users of the last week, with "
    "reasons. `evaluate` reads the real data sets' test directories, and the simulated shops with a model of a small "
    "shop's first 18 days. `serve` starts with no state and is timed until it listens; requests have [their own "
    "benchmark](serving.md). `demo` and `simulate` read no input, so their other cells are empty."
)
LARGE_CATALOG_TEXT = "The same shops with 2,500 variants of each item."
API_TEXT = (
    "Each function call is timed alone in a new process, from paths to a pandas frame, on a small, a real, an "
    "edge-case and a large input."
)


def measure_call(interface: str, call: CommandCall) -> ProcessMeasurement:
    """Measure `call` through `interface`, which is "CLI" or "API"."""
    measurement = TIMERS[interface](call)
    if "state" in call.options:  # so that every server starts without stored events
        shutil.rmtree(call.options["state"], ignore_errors=True)
    return measurement


def measure_grid(
    interface: str, input_names: Sequence[str], pattern: str, row_names: Sequence[str] | None = None
) -> MeasurementGrid:
    """Return the cells for `interface` and `input_names` that are cached or whose name matches `pattern`.

    If `row_names` is given, only those rows are included.
    """
    grid = {}
    for input_name in input_names:
        for row_name, call in prepare_calls(input_name).items():
            if row_names and row_name not in row_names:
                continue
            cell_name = f"{interface} {input_name} {row_name}"
            cache_key = f"speed {cell_name}"
            if re.search(pattern, cell_name) or is_cached(cache_key):
                measurement = load_or_measure(cache_key, partial(measure_call, interface, call))
                grid.setdefault(row_name, {})[input_name] = measurement
    return grid


def format_measurement(measurement: ProcessMeasurement | None) -> str | None:
    """Format `measurement` as seconds and peak GiB. Return None for a cell that was not measured."""
    if measurement is None:
        return None
    if measurement["refused"]:
        return f"{measurement['seconds']:.1f} refused"
    return f"{measurement['seconds']:.1f} / {measurement['GiB']:.1f}"


def format_grid(grid: MeasurementGrid, input_names: Sequence[str]) -> str:
    """Format `grid` as a Markdown table with a column for each of `input_names`."""
    rows = []
    for row_name, measurements in grid.items():
        cell_texts = {input_name: format_measurement(measurements.get(input_name)) for input_name in input_names}
        rows.append({"": f"`{row_name}`"} | cell_texts)
    return format_table(pl.DataFrame(rows, infer_schema_length=None))


def describe_scaling(grid: MeasurementGrid, small_input: str, large_input: str) -> str:
    """Return a sentence with the ratio of the time on `large_input` to that on `small_input`, per row of `grid`."""
    ratio_texts = []
    for row_name, measurements in grid.items():
        if small_input in measurements and large_input in measurements:
            ratio = measurements[large_input]["seconds"] / measurements[small_input]["seconds"]
            ratio_texts.append(f"`{row_name}` {ratio:.1f}")
    return f"Ten times the events take this many times as long: {'; '.join(ratio_texts)}."


def make_comparison_row(workload: str, baseline: str, seconds: list[float]) -> dict[str, object]:
    """Return the table row of `workload`. `seconds` holds clickheat's duration and that of `baseline`."""
    clickheat_seconds, baseline_seconds = seconds
    return {
        "work": workload,
        "against": baseline,
        "ours, s": clickheat_seconds,
        "theirs, s": baseline_seconds,
        "lead": f"{baseline_seconds / clickheat_seconds:.2f}×",
    }


def make_dataset_rows(dataset_name: str, peers_directory: Path) -> list[dict[str, object]]:
    """Return the table rows that compare clickheat with the peers in `peers_directory`, on `dataset_name`."""
    modeling = load_or_measure(
        f"speed xgboost {dataset_name}", partial(compare_with_xgboost, dataset_name, peers_directory)
    )
    rendering = load_or_measure(
        f"speed rendering {dataset_name}", partial(compare_rendering, dataset_name, peers_directory)
    )
    comparisons = [
        (f"classic counts, {dataset_name}", f"the fastest peer, {rendering['fastest_peer']}", rendering["counts"]),
        (f"1,000 PNGs, {dataset_name}", "pandas and matplotlib", rendering["images"]),
        (f"`train --model cnn` and `score`, {dataset_name}", "XGBoost from files", modeling["end_to_end"]),
        (f"`score` with `cnn`, {dataset_name}", "its features and prediction", modeling["score"]),
    ]
    return [make_comparison_row(*comparison) for comparison in comparisons]


def make_release_rows(release_directory: Path) -> list[dict[str, object]]:
    """Return the table rows that compare clickheat with the checkout in `release_directory`, and with Polars."""
    seconds = load_or_measure("speed release", partial(compare_with_release, release_directory.resolve()))
    return [
        make_comparison_row("`demo`", "version 0.1.0", seconds["demo"]),
        make_comparison_row("`run`, ga4", "version 0.1.0", seconds["run"]),
        make_comparison_row("`score` with `cnn`, `10M`", "version 0.1.0", seconds["score"]),
        make_comparison_row("the same", "Polars, reading and sorting only", seconds["sort"]),
    ]


def make_peers_section(peers_directory: Path, release_directory: Path | None) -> list[str]:
    """Return the heading, table and notes of the comparisons with `peers_directory` and `release_directory`."""
    rows = []
    for dataset_name in LARGE_DATASET_NAMES:
        rows += make_dataset_rows(dataset_name, peers_directory)
    if release_directory:
        rows += make_release_rows(release_directory)
    small_file_seconds = load_or_measure("speed small file", partial(compare_with_torch_import, DATASET_NAMES[0]))
    rows.append(make_comparison_row("`score` of 1,000 rows", "`import torch`", small_file_seconds))
    return ["## Against peers", format_table(pl.DataFrame(rows), digits=2), PEERS_TEXT]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peers", nargs="?", type=Path)
    parser.add_argument("--release", type=Path)
    parser.add_argument("--measure", default=select_by_mode("", trial="inspect"))
    arguments = parser.parse_args()
    BENCHMARK_DIRECTORY.mkdir(parents=True, exist_ok=True)

    peers_section = make_peers_section(arguments.peers, arguments.release) if arguments.peers else []
    cli_grid = measure_grid("CLI", CLI_INPUTS, arguments.measure)
    api_grid = measure_grid("API", API_INPUTS, arguments.measure)
    large_catalog_grid = measure_grid("CLI", LARGE_CATALOG_INPUTS, arguments.measure, LARGE_CATALOG_ROWS)

    # The page records placeholders instead of this machine's paths.
    recorded_arguments = []
    if arguments.release:
        recorded_arguments.append("--release DIRECTORY")
    if arguments.peers:
        recorded_arguments.append("PEERS")
    write_page(
        __file__,
        "# Speed",
        *peers_section,
        "## Every command",
        INPUTS_TEXT,
        COMMANDS_TEXT,
        format_grid(cli_grid, CLI_INPUTS),
        describe_scaling(cli_grid, "10M", "100M"),
        "## A million items",
        LARGE_CATALOG_TEXT,
        format_grid(large_catalog_grid, LARGE_CATALOG_INPUTS),
        describe_scaling(large_catalog_grid, "10M" + LARGE_CATALOG_SUFFIX, "100M" + LARGE_CATALOG_SUFFIX),
        "## Through the API",
        API_TEXT,
        format_grid(api_grid, API_INPUTS),
        arguments=recorded_arguments,
    )


if __name__ == "__main__":
    main()
