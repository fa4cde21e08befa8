"""Compare the speed of `clickheat.read` with that of Polars alone, on the files of a simulated shop.

    python experiments/reading_speed.py [--rows 10000000] [--repeats 2]

The script prints a table. The current results are in experiments/notes.md.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import polars as pl
from common import select_by_mode

from clickheat.core.files import write_table
from clickheat.data.ingest.reader import read
from clickheat.data.simulator.access_log import write_access_log
from clickheat.data.simulator.shop import simulate_events

EVENTS_PER_USER = 10
TABLE_HEADER = "| Input | Rows | read | read_csv and sort | Rows a second |\n| --- | --- | --- | --- | --- |"


def measure_best_time(function: Callable[[], object], repeat_count: int) -> float:
    """Return the minimum seconds of `repeat_count` calls of `function`, including the time to free its result."""
    durations = []
    for _ in range(repeat_count):
        start_time = time.perf_counter()
        function()
        durations.append(time.perf_counter() - start_time)
    return min(durations)


def read_with_polars(path: Path) -> pl.DataFrame:
    """Read the CSV file at `path` with Polars alone, and sort it by user and time."""
    return pl.read_csv(path).sort("user", "time")


def print_row(input_name: str, row_count: int, seconds: float, baseline_seconds: float | None = None) -> None:
    """Print the table row of `input_name`, which clickheat reads in `seconds` and Polars in `baseline_seconds`."""
    baseline_text = f"{baseline_seconds:.2f} s" if baseline_seconds else ""
    print(f"| {input_name} | {row_count:,} | {seconds:.2f} s | {baseline_text} | {row_count / seconds:,.0f} |")


def make_csv_tables(events: pl.DataFrame) -> dict[str, pl.DataFrame]:
    """Return the variants of `events` that are written as CSV files, by input name."""
    narrow_table = events.select("user", "time", "event", "item", "value")
    integer_table = narrow_table.with_columns(pl.col("user").str.slice(1).cast(int), pl.col("time").dt.epoch("ms"))
    return {"CSV, ISO times": narrow_table, "CSV, integer ids and times": integer_table, "CSV, with attributes": events}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rows", type=int, default=select_by_mode(10_000_000, trial=3000))
    parser.add_argument("--repeats", type=int, default=2)
    arguments = parser.parse_args()
    events = simulate_events(users=arguments.rows // EVENTS_PER_USER).head(arguments.rows)

    print(TABLE_HEADER)
    seconds = measure_best_time(partial(read, events.select("user", "time", "event")), arguments.repeats)
    print_row("Polars frame", len(events), seconds)
    with tempfile.TemporaryDirectory() as directory:
        csv_path = Path(directory, "shop.csv")
        for input_name, table in make_csv_tables(events).items():
            csv_path.unlink(missing_ok=True)
            write_table(table, csv_path)
            seconds = measure_best_time(partial(read, csv_path), arguments.repeats)
            baseline_seconds = measure_best_time(partial(read_with_polars, csv_path), arguments.repeats)
            print_row(input_name, len(table), seconds, baseline_seconds)

        log_path = Path(directory, "shop.log")
        write_access_log(events.head(arguments.rows // 3), log_path)
        line_count = pl.scan_lines(log_path).select(pl.len()).collect().item()
        seconds = measure_best_time(partial(read, log_path), arguments.repeats)
        print_row("Access log", line_count, seconds)


if __name__ == "__main__":
    main()
