"""Helpers that the experiment scripts share: locate the datasets, cache results and write Markdown pages.

Set CLICKHEAT_TRIAL to a directory for trial mode, which checks in seconds that a script works and measures nothing. A
small simulated shop replaces the public datasets, `select_by_mode` returns small sizes, and pages are written to that
directory.
"""

import json
import os
import platform
import re
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np
import polars as pl

import clickheat
from clickheat.core.files import write_directory_atomically, write_table
from clickheat.data.simulator.shop import simulate_events
from clickheat.data.timeline.timeline import Timeline
from clickheat.tasks.registry import make_task
from clickheat.training.fit import FitResult
from clickheat.training.hyperparameters import Hyperparameters

TRIAL_DIRECTORY = os.environ.get("CLICKHEAT_TRIAL")


def select_by_mode[T](full: T, trial: T) -> T:
    """Return `trial` in trial mode, and `full` otherwise."""
    return trial if TRIAL_DIRECTORY else full


DATASET_NAMES = select_by_mode(("retailrocket", "ga4", "taobao"), trial=("retailrocket",))
LARGE_DATASET_NAMES = tuple(name for name in DATASET_NAMES if name != "taobao")
SIMULATED_USER_COUNT = select_by_mode(15_000, trial=1500)
HYPERPARAMETERS = select_by_mode(
    Hyperparameters(),
    trial=Hyperparameters(
        max_moments=500,
        max_outcome_moments=500,
        members=1,
        min_steps=2,
        max_rounds=3,
        tree_child_weight=0.1,
        epoch_flops=5e9,
        held_out_flops=3e10,
    ),
)
WORK_DIRECTORY = Path(TRIAL_DIRECTORY or "runs").resolve()  # holds the files that persist between runs of a script
CACHE_DIRECTORY = WORK_DIRECTORY / "experiments"
MAX_PRINTED_LENGTH = 2000  # characters of a cached result
TRIAL_TRAINING_FRACTION = 0.75
NOTES_HEADING = "\n\n## Notes\n"


def get_dataset_directory(dataset_name: str) -> Path:
    """Return the directory of the public dataset `dataset_name`, whose layout data/README.md describes.

    In trial mode, return the directory of a simulated dataset, which is written on first use.
    """
    if TRIAL_DIRECTORY:
        trial_dataset_directory = WORK_DIRECTORY / "shop"
        if not trial_dataset_directory.exists():
            _write_trial_dataset(trial_dataset_directory)
        return trial_dataset_directory
    if not os.environ.get("CLICKHEAT_DATA"):
        sys.exit("Set CLICKHEAT_DATA to the directory that holds the public datasets. See data/README.md.")
    return Path(os.environ["CLICKHEAT_DATA"]) / dataset_name


def list_split_directories(dataset_name: str) -> list[Path]:
    """Return the `train` and `test` directories of the dataset `dataset_name`."""
    dataset_directory = get_dataset_directory(dataset_name)
    return [dataset_directory / "train", dataset_directory / "test"]


def _write_trial_dataset(directory: Path) -> None:
    """Write a simulated shop to `directory`, in the layout of a public dataset."""
    events = simulate_events(SIMULATED_USER_COUNT)
    is_test = pl.col("time") > events["time"].quantile(TRIAL_TRAINING_FRACTION, "lower")
    timeline = Timeline.from_events(clickheat.read(events))
    test_moments = make_task("click").make_labels(timeline).filter(is_test)
    tables = {
        "train/events": events.filter(~is_test),
        "test/events": events.filter(is_test),
        "moments": test_moments.select("user", "time", "step", "label", peer_constant=pl.col("label").mean()),
        "items": events.select(itemid="item", categoryid="category").drop_nulls().unique(maintain_order=True),
    }
    with write_directory_atomically(directory) as temporary_directory:
        for name, table in tables.items():
            write_table(table, temporary_directory / f"{name}.parquet")


def is_cached(cache_key: str) -> bool:
    """Return whether a result is cached under `cache_key`."""
    return (CACHE_DIRECTORY / f"{cache_key}.json").exists()


def load_or_measure[T](cache_key: str, measure: Callable[[], T]) -> T:
    """Return the result cached under `cache_key`. If there is none, call `measure` and cache its result as JSON.

    The cache lets an interrupted experiment resume. Delete `CACHE_DIRECTORY` to measure again.
    """
    path = CACHE_DIRECTORY / f"{cache_key}.json"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(measure()))
        print(cache_key, path.read_text()[:MAX_PRINTED_LENGTH], flush=True)
    return json.loads(path.read_text())


def predict_held_out(fit_result: FitResult) -> np.ndarray:
    """Return the calibrated probabilities of the held-out moments of `fit_result`."""
    conversion_trend = fit_result.evaluation_sets.held_out.get_trend()
    return fit_result.calibration(fit_result.logits.held_out, conversion_trend)


def format_skill_lead(skill_lead: dict[str, float], digits: int = 4) -> str:
    """Format `skill_lead`, one entry of `compute_skill_leads`, as the difference followed by its interval."""
    return f"{skill_lead['lead']:+.{digits}f} ({skill_lead['low']:+.{digits}f} to {skill_lead['high']:+.{digits}f})"


def format_table(table: pl.DataFrame, digits: int = 4) -> str:
    """Format `table` as Markdown. Floats have `digits` decimal places, and nulls are empty cells."""
    lines = []
    for row in [table.columns, ["---"] * table.width, *table.rows()]:
        cell_texts = [_format_cell(value, digits) for value in row]
        lines.append(f"| {' | '.join(cell_texts)} |")
    return "\n".join(lines)


def _format_cell(value: object, digits: int) -> str:
    if value is None:
        return ""
    if isinstance(value, float):
        return f"{value:.{digits}f}"
    return str(value)


def describe_hardware() -> str:
    """Return this machine's core count, processor model and Python version, as text."""
    cpu_info = Path("/proc/cpuinfo").read_text() if sys.platform == "linux" else ""
    model_match = re.search(r"model name\s*: (.*)", cpu_info)
    processor_name = model_match[1] if model_match else platform.processor()
    return f"{os.cpu_count()} cores of {processor_name}, Python {platform.python_version()}"


def write_page(script_file: str, *sections: str, arguments: list[str] | None = None) -> None:
    """Write `sections` to the Markdown page beside `script_file`, and print them.

    The next paragraph records the hardware and the command, with `arguments` if given and otherwise `sys.argv`. The
    page's existing text from `NOTES_HEADING` onwards is not generated, and is kept.
    """
    script_path = Path(script_file)
    if arguments is None:
        arguments = sys.argv[1:]
    command = " ".join(["python", f"experiments/{script_path.name}", *arguments])
    published_path = script_path.with_suffix(".md")
    published_text = published_path.read_text(encoding="utf-8") if published_path.exists() else ""
    _, heading, notes = published_text.partition(NOTES_HEADING)
    text = "\n\n".join([*sections, f"Made by `{command}` on {describe_hardware()}."]) + heading + notes.rstrip()
    output_path = select_by_mode(published_path, trial=WORK_DIRECTORY / published_path.name)
    output_path.parent.mkdir(parents=True, exist_ok=True)
    output_path.write_text(text + "\n", encoding="utf-8")
    print(text)
