"""Define the commands that the speed benchmark times on each input."""

from pathlib import Path

import polars as pl
from common import DATASET_NAMES, HYPERPARAMETERS, SIMULATED_USER_COUNT, list_split_directories
from speed_inputs import BENCHMARK_DIRECTORY, SIMULATED_DAY_COUNT, SIMULATED_USER_COUNTS, prepare_input
from speed_processes import CommandCall

import clickheat
from clickheat.data.simulator.shop import simulate_events

DEFAULT_HORIZON = "7d"
SHORT_HORIZONS = {"ga4": "3d", "taobao": "12h"}  # for the datasets that cover a short period
EVALUATION_TRAINING_FRACTION = 0.6


def prepare_evaluation_run() -> Path:
    """Return the directory of the run that `evaluate` applies to simulated inputs, and train it on first use.

    The run is trained on the first days of a small shop, so that every simulated input has later days to evaluate.
    """
    run_directory = BENCHMARK_DIRECTORY / "evaluation_run"
    if not run_directory.exists():
        events = simulate_events(SIMULATED_USER_COUNT, days=SIMULATED_DAY_COUNT)
        training_events = events.filter(pl.col("time") < events["time"].quantile(EVALUATION_TRAINING_FRACTION))
        clickheat.train(training_events, "cnn", hyperparameters=HYPERPARAMETERS, out=run_directory)
    return run_directory


def prepare_calls(input_name: str) -> dict[str, CommandCall]:
    """Return the call of each table row for `input_name`. Later calls read the runs that earlier calls write."""
    events_path = prepare_input(input_name)
    output_directory = BENCHMARK_DIRECTORY / input_name
    cnn_directory = output_directory / "cnn"
    daily_directory = output_directory / "daily"
    horizon = SHORT_HORIZONS.get(input_name, DEFAULT_HORIZON)
    if input_name in DATASET_NAMES:
        evaluate_arguments = [cnn_directory, list_split_directories(input_name)]
    else:
        evaluate_arguments = [prepare_evaluation_run(), events_path]

    def make_call(command_name: str, arguments: list[object], output_name: str, **options: object) -> CommandCall:
        return CommandCall(command_name, arguments, options | {"out": output_directory / output_name})

    calls = {}
    if input_name == "tiny":
        calls["demo"] = make_call("demo", [], "demo")
    if input_name in SIMULATED_USER_COUNTS:
        user_count = SIMULATED_USER_COUNTS[input_name]
        calls["simulate"] = make_call("simulate", [], "simulated.parquet", users=user_count, days=SIMULATED_DAY_COUNT)
    return calls | {
        "inspect": CommandCall("inspect", [events_path], {}),
        "render --moments last --layout classic": make_call(
            "render", [events_path], "heatmaps", moments="last", layout="classic"
        ),
        "train --model cnn": make_call("train", [events_path], cnn_directory.name, model="cnn"),
        "train --model xgb --moments daily": make_call(
            "train", [events_path], daily_directory.name, model="xgb", moments="daily", horizon=horizon
        ),
        "compare": make_call("compare", [events_path], "compared"),
        "run": make_call("run", [events_path], "run"),
        "score": make_call("score", [cnn_directory, events_path], "scores.parquet"),
        "embed": make_call("embed", [cnn_directory, events_path], "embeddings.parquet"),
        "audience": make_call("audience", [daily_directory, events_path], "audience.csv", top="100%"),
        "evaluate": make_call("evaluate", evaluate_arguments, "weekly"),
        "top-losses": make_call("top-losses", [cnn_directory], "losses.png"),
        "explain": make_call("explain", [cnn_directory, events_path], "explained.png"),
        "cluster": make_call("cluster", [cnn_directory, events_path], "segments"),
        "serve --history": CommandCall(
            "serve", [cnn_directory], {"history": events_path, "port": 0, "state": output_directory / "state"}
        ),
        "trendiness": make_call("trendiness", [events_path], "trends"),
        "rules": make_call("rules", [events_path], "rules"),
    }
