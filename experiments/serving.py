"""Measure the server's throughput and latency, its durability when killed, and its memory growth. Requires `wrk`.

The script starts every server itself, on 127.0.0.1, and sends it a simulated shop's events in time order.
"""

import json
import socket
import sqlite3
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import httpx
import numpy as np
import polars as pl
import psutil
from common import HYPERPARAMETERS, SIMULATED_USER_COUNT, format_table, select_by_mode, write_page
from serving_baselines import serve_baselines
from serving_clients import (
    HOST,
    USER_PREFIX_PLACEHOLDER,
    WRK_CONNECTION_COUNT,
    run_wrk,
    send_open_loop,
    write_wrk_files,
)

import clickheat
from clickheat.applications.server.schema import hash_id
from clickheat.data.simulator.shop import simulate_events

TRAINING_USER_COUNT = min(SIMULATED_USER_COUNT, 3000)
MAX_CONNECT_ATTEMPTS = 3000
CONNECT_INTERVAL_SECONDS = 0.02
BASELINE_FLAG = "--parse-only"  # makes this script run the baseline server

ROUND_COUNT = select_by_mode(3, trial=1)
ROUND_SECONDS = select_by_mode(3, trial=1)
LATENCY_TEST_SECONDS = select_by_mode(8, trial=0.2)
PARSE_ONLY_ENDPOINT = "parse only"
TUTORIAL_ENDPOINT = "parse only, tutorial style"

KILL_COUNT = select_by_mode(20, trial=1)
KILL_TEST_REQUESTS_PER_SECOND = 3000
REQUESTS_BEFORE_KILL_RANGE = (500, 1500)

MEMORY_TEST_USER_COUNT = select_by_mode(1_000_000, trial=1000)
MEMORY_TEST_BATCH_SIZE = select_by_mode(10_000, trial=100)
MEMORY_TEST_START_TIME = 1_715_000_000  # in Unix seconds
BYTES_PER_MIB = 2**20


class ServerProcess(NamedTuple):
    """A running server and its port on `HOST`."""

    process: psutil.Popen
    port: int


@contextmanager
def start_server(run_directory: Path, state_directory: Path | None) -> Iterator[ServerProcess]:
    """Serve `run_directory` in a subprocess, which is killed on exit.

    If `state_directory` is None, serve the baseline endpoints instead.
    """
    with socket.create_server((HOST, 0)) as temporary_listener:
        _, port = temporary_listener.getsockname()
    if state_directory:
        arguments = ["-m", "clickheat", "serve", run_directory, "--port", port, "--state", state_directory]
    else:
        arguments = [__file__, BASELINE_FLAG, run_directory, port]
    process = psutil.Popen([sys.executable, *map(str, arguments)], stderr=subprocess.DEVNULL)
    server = ServerProcess(process, port)
    try:
        wait_until_listening(server)
        yield server
    finally:
        process.kill()
        process.wait()


def wait_until_listening(server: ServerProcess) -> None:
    """Wait until `server` accepts a connection or exits, for at most `MAX_CONNECT_ATTEMPTS` attempts."""
    for _ in range(MAX_CONNECT_ATTEMPTS):
        with socket.socket() as connection:
            is_listening = connection.connect_ex((HOST, server.port)) == 0
        if is_listening or server.process.poll() is not None:
            return
        time.sleep(CONNECT_INTERVAL_SECONDS)


def get_cpu_seconds(process: psutil.Process) -> float:
    """Return the user and system CPU time of `process`."""
    cpu_times = process.cpu_times()
    return cpu_times.user + cpu_times.system


def measure_throughput(server: ServerProcess, path: str, directory: Path, user_prefix: str) -> tuple[float, float]:
    """Saturate `path` on `server` for one round. Return the requests per second and CPU microseconds per request."""
    initial_cpu_seconds = get_cpu_seconds(server.process)
    request_count, elapsed_seconds = run_wrk(server.port, path, directory, user_prefix, ROUND_SECONDS)
    cpu_seconds = get_cpu_seconds(server.process) - initial_cpu_seconds
    return request_count / elapsed_seconds, 1e6 * cpu_seconds / request_count


def measure_latency(server: ServerProcess, bodies: list[str], requests_per_second: float) -> dict[str, float]:
    """Send `bodies` to `server` at `requests_per_second`, and return the table columns of the latency percentiles."""
    request_count = int(LATENCY_TEST_SECONDS * requests_per_second)
    new_user_bodies = [body.replace(USER_PREFIX_PLACEHOLDER, "paced") for body in bodies[:request_count]]
    latencies_ms = 1000 * send_open_loop(server.port, new_user_bodies, requests_per_second)
    assert not np.isnan(latencies_ms).any(), "some requests were not acknowledged"
    return {f"p{percentile} ms": float(np.percentile(latencies_ms, percentile)) for percentile in (50, 99)}


def measure_endpoints(directory: Path, bodies: list[str]) -> pl.DataFrame:
    """Return the throughput of the baselines and of the runs in `directory`, and the runs' latency on `bodies`."""
    with (
        start_server(directory / "cnn", None) as baseline_server,
        start_server(directory / "cnn", directory / "cnn.state") as cnn_server,
        start_server(directory / "blend", directory / "blend.state") as blend_server,
    ):
        endpoints = {
            PARSE_ONLY_ENDPOINT: (baseline_server, "/events"),
            TUTORIAL_ENDPOINT: (baseline_server, "/tutorial"),
            "cnn": (cnn_server, "/events"),
            "blend": (blend_server, "/events"),
        }
        rates = {name: [] for name in endpoints}
        cpu_times_us = {name: [] for name in endpoints}
        for round_index in range(ROUND_COUNT):
            for name, (server, path) in endpoints.items():
                rate, cpu_time_us = measure_throughput(server, path, directory, user_prefix=f"r{round_index}")
                rates[name].append(rate)
                cpu_times_us[name].append(cpu_time_us)

        median_rates = {name: np.median(rates[name]) for name in endpoints}
        rows = []
        for name, (server, _) in endpoints.items():
            row = {
                "endpoint": name,
                "requests/s": round(median_rates[name]),
                "of parse only": median_rates[name] / median_rates[PARSE_ONLY_ENDPOINT],
                "of tutorial style": median_rates[name] / median_rates[TUTORIAL_ENDPOINT],
                "CPU µs each": round(np.median(cpu_times_us[name])),
            }
            if server is not baseline_server:
                row |= measure_latency(server, bodies, median_rates[name] / 2)
            rows.append(row)
    return pl.DataFrame(rows)


def measure_durability(directory: Path, bodies: list[str]) -> str:
    """Kill a server repeatedly while it receives `bodies`, and describe how many acknowledged events were lost."""
    state_directory = directory / "killed.state"
    acknowledged_hashes = set()
    in_flight_count = 0
    request_counts = np.random.default_rng(0).integers(*REQUESTS_BEFORE_KILL_RANGE, KILL_COUNT)
    for kill_index, request_count in enumerate(request_counts):
        event_ids = [f"{kill_index}-{request_index}" for request_index in range(request_count)]
        bodies_with_ids = [
            json.dumps(json.loads(body) | {"id": event_id}) for body, event_id in zip(bodies, event_ids, strict=False)
        ]
        with start_server(directory / "cnn", state_directory) as server:
            latencies = send_open_loop(server.port, bodies_with_ids, KILL_TEST_REQUESTS_PER_SECOND, server.process.kill)
        for event_id, latency in zip(event_ids, latencies, strict=True):
            if np.isnan(latency):
                in_flight_count += 1
            else:
                acknowledged_hashes.add(hash_id(event_id))

    with closing(sqlite3.connect(state_directory / "events.sqlite")) as connection:
        stored_hashes = {id_hash for (id_hash,) in connection.execute("SELECT id FROM events")}
        integrity_result = connection.execute("PRAGMA integrity_check").fetchone()[0]
    lost_count = len(acknowledged_hashes - stored_hashes)
    return (
        f"The server was killed {KILL_COUNT} times with `kill -9` at {KILL_TEST_REQUESTS_PER_SECOND:,} requests/s, "
        f"with {in_flight_count:,} requests in flight in total: {lost_count} of {len(acknowledged_hashes):,} "
        f"acknowledged events were lost. The result of SQLite's integrity check is: {integrity_result}."
    )


def measure_memory(directory: Path) -> str:
    """Send one event from each of many new users to the `cnn` in `directory`, and describe the memory and disk use."""
    state_directory = directory / "memory.state"
    memory_mib_by_batch = []
    with (
        start_server(directory / "cnn", state_directory) as server,
        httpx.Client(trust_env=False, timeout=60) as client,
    ):
        for batch_start in range(0, MEMORY_TEST_USER_COUNT, MEMORY_TEST_BATCH_SIZE):
            events = [
                {"user": f"v{user_index}", "time": MEMORY_TEST_START_TIME + user_index, "event": "pageload"}
                for user_index in range(batch_start, batch_start + MEMORY_TEST_BATCH_SIZE)
            ]
            client.post(f"http://{HOST}:{server.port}/events", json=events).raise_for_status()
            memory_mib_by_batch.append(server.process.memory_info().rss // BYTES_PER_MIB)

    total_batch_count = len(memory_mib_by_batch)
    memory_texts = [
        f"{memory_mib_by_batch[batch_count - 1]} MiB after {batch_count * MEMORY_TEST_BATCH_SIZE:,}"
        for batch_count in (10, total_batch_count // 2, total_batch_count)
    ]
    disk_mib = sum(path.stat().st_size for path in state_directory.iterdir()) // BYTES_PER_MIB
    return (
        f"Resident memory as new users send one event each: {', '.join(memory_texts)}. "
        f"The state then takes {disk_mib} MiB on disk."
    )


def describe_method(network_count: int, load_average: float) -> str:
    """Return the page's method paragraph, for a `cnn` of `network_count` networks and the initial `load_average`."""
    return (
        "Each request carries one event of a simulated shop, and the load generator runs on the same machine. Rates "
        f"are the median of {ROUND_COUNT} rounds of {ROUND_SECONDS} s of `wrk` with {WRK_CONNECTION_COUNT} "
        f"connections. Latency is measured over {LATENCY_TEST_SECONDS} s of random arrivals at half of the row's rate, "
        "from each request's scheduled time. *Parse only* is the server's HTTP stack and parser, without storing or "
        "scoring; *tutorial style* parses the body with a pydantic parameter instead. The `cnn` is an ensemble of "
        f"{network_count} networks. The machine's load average before the first round was {load_average:.1f}."
    )


def main() -> None:
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        training_events = simulate_events(TRAINING_USER_COUNT)
        blend_run = clickheat.train(training_events, "blend", hyperparameters=HYPERPARAMETERS, out=directory / "blend")
        network = blend_run.model.network
        replace(blend_run, model=network).save(directory / "cnn")

        events = simulate_events(SIMULATED_USER_COUNT).with_columns(user=USER_PREFIX_PLACEHOLDER + pl.col("user"))
        bodies = events.write_ndjson().splitlines()
        write_wrk_files(directory, bodies)
        write_page(
            __file__,
            "# Live scoring on loopback",
            describe_method(len(network.graphs), load_average=psutil.getloadavg()[0]),
            format_table(measure_endpoints(directory, bodies), digits=2),
            measure_durability(directory, bodies),
            measure_memory(directory),
        )


if __name__ == "__main__":
    if BASELINE_FLAG in sys.argv:
        serve_baselines(run_directory=sys.argv[2], host=HOST, port=int(sys.argv[3]))
    else:
        main()
