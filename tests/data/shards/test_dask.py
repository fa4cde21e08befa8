"""Commands on a Dask cluster with a scheduler and two worker processes, all on 127.0.0.1."""

import os
import signal
import socket

import pandas as pd
import polars as pl
import pytest
from distributed import LocalCluster
from polars.testing import assert_frame_equal

import clickheat
from clickheat.data.shards import pool
from clickheat.data.simulator.shop import simulate_events
from clickheat.inference.run import Run


@pytest.fixture(scope="module")
def cluster():
    with LocalCluster(
        n_workers=2,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
        worker_dashboard_address="127.0.0.1:0",
    ) as local_cluster:
        yield local_cluster


@pytest.fixture(scope="module")
def events_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("events")
    for index, table in enumerate(simulate_events(users=1500, days=90, seed=0).iter_slices(5000)):
        table.write_parquet(directory / f"{index}.parquet")
    return directory


def test_cluster_scores_equal_local_scores(cluster, run_directory, events_directory, tmp_path, cli):
    output_path = tmp_path / "scores.parquet"
    events_url = events_directory.as_uri()
    process = cli("score", run_directory, events_url, "--scheduler", cluster.scheduler_address, "--out", output_path)
    assert process.returncode == 0, process.stderr
    expected = clickheat.load(run_directory).score_table(events_directory)
    assert_frame_equal(pl.read_parquet(output_path), expected, abs_tol=1e-6)
    assert list(tmp_path.iterdir()) == [output_path]


def test_cluster_training_and_audience_equal_local_results(cluster, events_directory, monkeypatch):
    monkeypatch.chdir(events_directory.parent)  # the workers have a different working directory
    relative_path = events_directory.name

    def build_audience(**options):
        run = clickheat.train(relative_path, "xgb-rfm", moments="daily", **options)
        return clickheat.audience(run, relative_path, **options)

    expected = build_audience()
    pd.testing.assert_frame_equal(build_audience(scheduler=cluster.scheduler_address), expected)


def test_killed_worker_does_not_change_scores(cluster, run_directory, events_directory, tmp_path, monkeypatch):
    task_log_path = tmp_path / "tasks"
    killed_pid_path = tmp_path / "tasks.killed"
    output_path = tmp_path / "scores.parquet"

    def predict_and_kill_third_task(run, examples):
        """Log the process id of each task, and kill the process of the third one."""
        with task_log_path.open("a") as file:
            file.write(f"{os.getpid()}\n")
        if len(task_log_path.read_text().split()) >= 3 and not killed_pid_path.exists():
            killed_pid_path.write_text(str(os.getpid()))
            os.kill(os.getpid(), signal.SIGKILL)
        return pl.DataFrame({"probability": run.predict(examples)})

    monkeypatch.setattr(Run, "predict_scores", predict_and_kill_third_task)
    clickheat.score(run_directory, events_directory, out=output_path, scheduler=cluster.scheduler_address)
    assert int(killed_pid_path.read_text()) != os.getpid()
    assert len(set(task_log_path.read_text().split())) >= 2
    expected = clickheat.load(run_directory).score_table(events_directory)
    assert_frame_equal(pl.read_parquet(output_path), expected, abs_tol=1e-6)
    assert not list(tmp_path.glob(".clickheat*"))


def test_worker_error_is_propagated_and_temporary_files_are_removed(cluster, run_directory, tmp_path):
    invalid_events = pl.DataFrame({"user": ["a"] * 9, "time": "soon", "event": "view"})
    with pytest.raises(clickheat.ClickheatError, match="not a date and time"):
        clickheat.score(run_directory, invalid_events, scheduler=cluster.scheduler_address, scratch=tmp_path)
    assert not list(tmp_path.iterdir())


def test_unreachable_scheduler_raises_error(run_directory, events_directory, monkeypatch):
    monkeypatch.setattr(pool, "TIMEOUT_SECONDS", 1)
    with socket.socket() as reserved_socket:
        reserved_socket.bind(("127.0.0.1", 0))  # bound but not listening, so connections are refused
        _, port = reserved_socket.getsockname()
        with pytest.raises(clickheat.ClickheatError, match="Cannot connect to a Dask scheduler"):
            clickheat.score(run_directory, events_directory, scheduler=f"tcp://127.0.0.1:{port}")


def test_worker_unpickles_function_once_for_all_tasks(cluster):
    completed_tasks = []  # each unpickled copy of `count_tasks` has a separate list

    def count_tasks(task):
        completed_tasks.append(task)
        return len(completed_tasks)

    with pool.open_pool(cluster.scheduler_address) as task_pool:
        assert max(task_pool.map(count_tasks, range(6))) >= 3


def test_cluster_scores_of_target_run_equal_local_scores(cluster, amount_case):
    run = clickheat.load(amount_case.run_directory)
    scores = run.score_table(amount_case.events_path, scheduler=cluster.scheduler_address)
    assert_frame_equal(scores, run.score_table(amount_case.events_path), abs_tol=1e-6)


def test_cluster_training_on_labels_equals_local_training(cluster, date_label_case):
    def train_and_score(**options):
        run = clickheat.train(date_label_case.events_path, "logistic", **date_label_case.options, **options)
        return run.score_table(date_label_case.events_path, date_label_case.labels, **options)

    assert_frame_equal(train_and_score(scheduler=cluster.scheduler_address), train_and_score(), abs_tol=1e-6)
