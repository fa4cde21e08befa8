"""Measure accuracy, time and memory on the tasks of other industries, with only the options of each task.json."""

import json
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import polars as pl
from common import (
    HYPERPARAMETERS,
    TRIAL_DIRECTORY,
    WORK_DIRECTORY,
    format_table,
    get_dataset_directory,
    list_split_directories,
    load_or_measure,
    select_by_mode,
    write_page,
)
from sklearn.metrics import roc_auc_score
from speed_processes import CommandCall, time_cli_call

import clickheat
from clickheat.core.objectives import fit_objective
from clickheat.dataset import dataset, encoder

TASK_NAMES = select_by_mode(("game", "oulad", "mooc", "globo", "retail"), trial=("course",))
CALENDAR_TASK_NAMES = select_by_mode(("globo", "retail"), trial=("course",))
MODEL_NAMES = ("xgb-rfm", "cnn", "blend")
NO_CALENDAR_NAME = "blend, no calendar"
BOOTSTRAP_SAMPLE_COUNT = select_by_mode(200, trial=5)
OUTPUT_DIRECTORY = WORK_DIRECTORY / "outcomes"

METHOD_TEXT = (
    "Each model is trained once, with seed 0 and only the options in its task.json, and scores the task's test "
    "moments. The metric is ROC-AUC for classes, and skill for amounts. A lead is over the better `peer_` row, which "
    "is an independent XGBoost on RFM or engineered features. Intervals are 95%, from resampling users. *No calendar* "
    "removes the inputs for the hour and the weekday, and the seasonal term."
)
TIME_TEXT = (
    "## Time and memory\n\n`train` and `score` with the default model, as two commands, once each. Memory is the peak "
    "of either. *A tenth* keeps every tenth row of the label table."
)


def get_task_directory(task_name: str) -> Path:
    """Return the directory of `task_name`. In trial mode, write one for a simulated course site."""
    if not TRIAL_DIRECTORY:
        return get_dataset_directory("tasks") / task_name
    directory = WORK_DIRECTORY / task_name
    if not directory.exists():
        directory.mkdir(parents=True)
        clickheat.simulate(directory / "events.parquet", business="course", users=500)
        labels = pl.from_pandas(clickheat.make_labels(directory / "events.parquet", target="none(*)"))
        labels.filter(time=pl.max("time")).with_columns(peer_constant=0.5).write_parquet(directory / "test.parquet")
        (directory / "task.json").write_text(json.dumps({"target": "none(*)"}))
    return directory


def read_options(directory: Path) -> dict[str, Any]:
    """Return the options of `train` in the task.json of `directory`, with complete paths."""
    options = json.loads((directory / "task.json").read_text())
    return options | {name: directory / options[name] for name in ("labels", "users") if name in options}


def train_and_score(task_name: str, model_name: str) -> list[float]:
    """Return the scores of the test moments of `task_name`, from a model that is trained in this process."""
    directory = get_task_directory(task_name)
    with ExitStack() as stack:
        if model_name == NO_CALENDAR_NAME:
            model_name = "blend"
            stack.enter_context(patch.object(encoder, "TIME_INPUTS_BY_HOUR", 0 * encoder.TIME_INPUTS_BY_HOUR))
            stack.enter_context(patch.object(dataset, "fit_seasonal_logits", return_value=[]))
        events_path = directory / "events.parquet"
        run = clickheat.train(events_path, model_name, hyperparameters=HYPERPARAMETERS, **read_options(directory))
        return run.score_table(events_path, at=directory / "test.parquet").to_series(2).to_list()


def time_commands(name: str, training_events: Path, events: list[Path], at: Path, **options: Any) -> dict[str, Any]:
    """Return the time and the memory of `train` and `score`, and the scores. `name` is that of their outputs."""
    run_directory = OUTPUT_DIRECTORY / name
    scores_path = OUTPUT_DIRECTORY / f"{name}.parquet"
    training = time_cli_call(CommandCall("train", [training_events], options | {"out": run_directory}))
    scoring = time_cli_call(CommandCall("score", [run_directory, events], {"at": at, "out": scores_path}))
    return {
        "seconds": training["seconds"] + scoring["seconds"],
        "GiB": max(training["GiB"], scoring["GiB"]),
        "scores": pl.read_parquet(scores_path).to_series(2).to_list(),
    }


def time_task(task_name: str, label_stride: int = 1) -> dict[str, Any]:
    """Return the result of `time_commands` for `task_name`, on every `label_stride`th row of its labels."""
    directory = get_task_directory(task_name)
    options = read_options(directory)
    if label_stride > 1:
        labels = pl.read_parquet(options["labels"]).gather_every(label_stride)
        options["labels"] = OUTPUT_DIRECTORY / "labels.parquet"
        labels.write_parquet(options["labels"], mkdir=True)
    events_path = directory / "events.parquet"
    return time_commands(
        f"{task_name}-{label_stride}", events_path, [events_path], directory / "test.parquet", **options
    )


def measure_commands() -> dict[str, dict[str, Any]]:
    """Return the result of `time_commands` for each task, for a tenth of one task's labels, and for Retailrocket."""
    shop_paths = list_split_directories("retailrocket")
    shop_moments_path = get_dataset_directory("retailrocket") / "moments.parquet"
    measure_by_name = {name: partial(time_task, name) for name in TASK_NAMES} | {
        "mooc, a tenth": partial(time_task, "mooc", label_stride=10),
        "retailrocket": partial(time_commands, "retailrocket", shop_paths[0], shop_paths, shop_moments_path),
    }
    return {name: load_or_measure(f"outcome time {name}", measure) for name, measure in measure_by_name.items()}


def compute_metric(labels: np.ndarray, scores: np.ndarray) -> float:
    """Return the ROC-AUC of Boolean `labels`, or the skill of amounts."""
    if labels.dtype == bool:
        return float(roc_auc_score(labels, scores))
    return fit_objective(labels).compute_skill(labels, scores)


def evaluate_scores(test: pl.DataFrame, scores_by_model: dict[str, np.ndarray]) -> pl.DataFrame:
    """Return a row of metrics for each peer in `test` and each of `scores_by_model`."""
    peer_names = [name for name in test.columns if name.startswith("peer_")]
    scores_by_model = {name: test[name].to_numpy() for name in peer_names} | scores_by_model
    labels = test["label"].to_numpy()
    user_codes = test["user"].rank("dense").to_numpy() - 1
    user_count = user_codes.max() + 1
    rng = np.random.default_rng(0)
    samples = [np.arange(len(test))]  # the observed value comes first
    for _ in range(BOOTSTRAP_SAMPLE_COUNT):
        draw_counts = np.bincount(rng.integers(user_count, size=user_count), minlength=user_count)
        samples.append(np.repeat(samples[0], draw_counts[user_codes]))
    metrics = {
        name: np.array([compute_metric(labels[rows], scores[rows]) for rows in samples])
        for name, scores in scores_by_model.items()
    }
    best_peer = max(peer_names, key=lambda name: metrics[name][0])
    return pl.DataFrame(
        {
            "model": f"`{name}`",
            "ROC-AUC" if labels.dtype == bool else "skill": _format_interval(metrics[name], ".4f"),
            "lead": None if name in peer_names else _format_interval(metrics[name] - metrics[best_peer], "+.4f"),
            "predicted / actual": f"{scores.mean() / labels.mean():.2f}",
        }
        for name, scores in scores_by_model.items()
    )


def _format_interval(values: np.ndarray, number_format: str) -> str:
    low, high = np.quantile(values[1:], [0.025, 0.975])
    return f"{values[0]:{number_format}} ({low:{number_format}} to {high:{number_format}})"


def main() -> None:
    measurements = {} if TRIAL_DIRECTORY else measure_commands()
    sections = []
    for task_name in TASK_NAMES:
        scores_by_model = {}
        for model_name in [*MODEL_NAMES, NO_CALENDAR_NAME] if task_name in CALENDAR_TASK_NAMES else MODEL_NAMES:
            if model_name == "blend" and measurements:
                scores = measurements[task_name]["scores"]
            else:
                measure = partial(train_and_score, task_name, model_name)
                scores = load_or_measure(f"outcome scores {task_name} {model_name}", measure)
            scores_by_model[model_name] = np.array(scores)
        test = pl.read_parquet(get_task_directory(task_name) / "test.parquet")
        sections.append(f"## {task_name}\n\n{format_table(evaluate_scores(test, scores_by_model))}")
    if measurements:
        rows = [{"task": name, "seconds": row["seconds"], "GiB": row["GiB"]} for name, row in measurements.items()]
        sections += [TIME_TEXT, format_table(pl.DataFrame(rows), digits=1)]
    write_page(__file__, "# Other outcomes and industries", METHOD_TEXT, *sections)


if __name__ == "__main__":
    main()
