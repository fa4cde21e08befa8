"""Time clickheat against baselines: an engineered XGBoost model, an earlier release, Polars and `import torch`.

Every comparison is a pair of durations in seconds: clickheat's, then the baseline's.
"""

import importlib
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl
from common import get_dataset_directory, list_split_directories
from speed_inputs import BENCHMARK_DIRECTORY, prepare_input
from speed_processes import CommandCall, time_cli_call, time_python_process
from timing import measure_min_seconds, time_call

import clickheat

ROUND_COUNT = 5
LARGE_INPUT_ROUND_COUNT = 2
SMALL_FILE_ROW_COUNT = 1000
READ_AND_SORT_SOURCE = "import sys, polars; polars.read_parquet(sys.argv[1]).sort('user', 'time')"


def compare_with_xgboost(dataset_name: str, peers_directory: Path) -> dict[str, list[float]]:
    """Time the `cnn` and the XGBoost model in `peers_directory` on `dataset_name`: end to end, and scoring only."""
    sys.path.append(str(peers_directory))
    sys.dont_write_bytecode = True
    events_module = importlib.import_module("events")
    features_module = importlib.import_module("features")
    boost_module = importlib.import_module("boost")

    training_directory, test_directory = list_split_directories(dataset_name)
    event_directories = [training_directory, test_directory]
    moments_path = get_dataset_directory(dataset_name) / "moments.parquet"
    run_directory = BENCHMARK_DIRECTORY / dataset_name / "cnn"
    scores_path = BENCHMARK_DIRECTORY / dataset_name / "test-scores.parquet"
    train_call = CommandCall("train", [training_directory], {"model": "cnn", "out": run_directory})
    score_call = CommandCall("score", [run_directory, event_directories], {"at": moments_path, "out": scores_path})
    clickheat_seconds = time_cli_call(train_call)["seconds"] + time_cli_call(score_call)["seconds"]

    def build_peer_features(events: pl.DataFrame, *moment_tables: pl.DataFrame) -> list[np.ndarray]:
        event_arrays = features_module.arrays(events)
        feature_matrices = []
        for moments in moment_tables:
            _, feature_matrix = features_module.build(event_arrays, features_module.rows(events, moments))
            feature_matrices.append(feature_matrix)
        return feature_matrices

    def train_and_score_peer() -> tuple:
        events, training_moments, test_moments = events_module.load(dataset_name)
        training_features, test_features = build_peer_features(events, training_moments, test_moments)
        booster = boost_module.fit(training_features, training_moments)
        booster.inplace_predict(test_features)
        return events, test_moments, booster

    (peer_events, peer_moments, booster), peer_seconds = time_call(train_and_score_peer)

    run = clickheat.load(run_directory)
    moments = pl.read_parquet(moments_path, columns=["user", "time"])
    events = run.read_events(event_directories)
    scoring_seconds = measure_min_seconds(
        lambda: run.score(events, moments),
        lambda: booster.inplace_predict(*build_peer_features(peer_events, peer_moments)),
        round_count=ROUND_COUNT,
    )
    return {"end_to_end": [clickheat_seconds, peer_seconds], "score": scoring_seconds}


def compare_with_release(checkout: Path) -> dict[str, list[float]]:
    """Time `demo`, `run` and `score` against the release in `checkout`, and `score` against a Polars read and sort."""
    ga4_path = get_dataset_directory("ga4").resolve() / "train"
    large_path = prepare_input("10M")
    small_path = prepare_input("tiny")
    current_directory = BENCHMARK_DIRECTORY / "current"
    release_directory = BENCHMARK_DIRECTORY / "release"

    def time_both_versions(make_call: Callable[[Path], CommandCall], round_count: int = 1) -> list[float]:
        """Time the call that `make_call` returns for each version's output directory."""
        return measure_min_seconds(
            partial(time_cli_call, make_call(current_directory)),
            partial(time_cli_call, make_call(release_directory), checkout),
            round_count=round_count,
        )

    # The first two results are discarded: `run` compiles the kernels, and `train` writes the run that `score` reads.
    time_both_versions(lambda directory: CommandCall("run", [small_path], {"out": directory / "warmup"}))
    time_both_versions(lambda directory: CommandCall("train", [small_path], {"model": "cnn", "out": directory / "cnn"}))
    score_seconds = time_both_versions(
        lambda directory: CommandCall("score", [directory / "cnn", large_path], {"out": directory / "scores.parquet"}),
        LARGE_INPUT_ROUND_COUNT,
    )
    demo_seconds = time_both_versions(lambda directory: CommandCall("demo", [], {"out": directory / "demo"}))
    run_seconds = time_both_versions(lambda directory: CommandCall("run", [ga4_path], {"out": directory / "run"}))
    read_and_sort = partial(time_python_process, ["-c", READ_AND_SORT_SOURCE, large_path])
    [sort_seconds] = measure_min_seconds(read_and_sort, round_count=LARGE_INPUT_ROUND_COUNT)
    return {"demo": demo_seconds, "run": run_seconds, "score": score_seconds, "sort": [score_seconds[0], sort_seconds]}


def compare_with_torch_import(dataset_name: str) -> list[float]:
    """Time `score` on a small file from `dataset_name`, with the run of `compare_with_xgboost`, and `import torch`."""
    events_path = BENCHMARK_DIRECTORY / "small.parquet"
    scores_path = BENCHMARK_DIRECTORY / "small-scores.parquet"
    run_directory = BENCHMARK_DIRECTORY / dataset_name / "cnn"
    test_events = pl.read_parquet(get_dataset_directory(dataset_name) / "test" / "events.parquet")
    test_events.head(SMALL_FILE_ROW_COUNT).write_parquet(events_path)
    return measure_min_seconds(
        partial(time_python_process, ["-m", "clickheat", "score", run_directory, events_path, "--out", scores_path]),
        partial(time_python_process, ["-c", "import torch"]),
        round_count=ROUND_COUNT,
    )
