"""The load generators of serving.py: `wrk` for throughput, and an open-loop client for latency."""

import select
import socket
import subprocess
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path

import numpy as np

HOST = "127.0.0.1"
WRK_CONNECTION_COUNT = 64
OPEN_LOOP_CONNECTION_COUNT = 2 * WRK_CONNECTION_COUNT
RESPONSE_TIMEOUT_SECONDS = 10  # measured from the scheduled time of the last request
POLL_INTERVAL_SECONDS = 0.1
RECEIVE_BUFFER_SIZE = 4096
USER_PREFIX_PLACEHOLDER = "@"  # replaced in each round, so that every round sends new user ids

# The script's arguments are a file with one request body per line, and the replacement for the placeholder.
WRK_SCRIPT = """
local requests, request_index = {}, 0
function init(args)
  local headers = {["Content-Type"] = "application/json"}
  for line in io.lines(args[1]) do
    local body = line:gsub("@", args[2])
    requests[#requests + 1] = wrk.format("POST", nil, headers, body)
  end
end
function request()
  request_index = request_index % #requests + 1
  return requests[request_index]
end
function done(summary)
  local errors = summary.errors
  local error_count = errors.status + errors.connect + errors.read + errors.write + errors.timeout
  print(summary.requests, summary.duration / 1e6, error_count)
end
"""


def write_wrk_files(directory: Path, bodies: list[str]) -> None:
    """Write `WRK_SCRIPT` and the request `bodies` to `directory`, for `run_wrk`."""
    (directory / "events.jsonl").write_text("\n".join(bodies))
    (directory / "replay.lua").write_text(WRK_SCRIPT)


def run_wrk(port: int, path: str, directory: Path, user_prefix: str, duration_seconds: int) -> tuple[float, float]:
    """Post the bodies in `directory` to `path` as fast as possible. Return the request count and elapsed seconds."""
    options = ["-t1", f"-c{WRK_CONNECTION_COUNT}", f"-d{duration_seconds}s", "-s", directory / "replay.lua"]
    command = ["wrk", *options, f"http://{HOST}:{port}{path}", "--", directory / "events.jsonl", user_prefix]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    request_count, elapsed_seconds, error_count = map(float, output.splitlines()[-1].split())
    assert not error_count, output
    return request_count, elapsed_seconds


def encode_request(body: str) -> bytes:
    """Return the HTTP request that posts `body` to `/events`."""
    headers = f"Host: {HOST}\r\nContent-Type: application/json\r\nContent-Length: {len(body)}"
    return f"POST /events HTTP/1.1\r\n{headers}\r\n\r\n{body}".encode()


def send_open_loop(
    port: int, bodies: list[str], requests_per_second: float, on_last_request: Callable[[], object] | None = None
) -> np.ndarray:
    """Post `bodies` at the times of a Poisson process, and call `on_last_request` right after the last one is sent.

    The schedule does not depend on the server's responses. Return each request's latency in seconds, from its scheduled
    time to its acknowledgement, or NaN if it was not acknowledged.
    """
    requests = [encode_request(body) for body in bodies]
    request_count = len(requests)
    connections = [socket.create_connection((HOST, port)) for _ in range(OPEN_LOOP_CONNECTION_COUNT)]
    idle_connections = deque(connections)
    in_flight = {}  # for each busy connection, its request's index and the response bytes received so far
    latencies = np.full(request_count, np.nan)
    arrival_offsets = np.random.default_rng(0).exponential(1 / requests_per_second, request_count).cumsum()
    scheduled_times = (time.perf_counter() + arrival_offsets).tolist()
    deadline = scheduled_times[-1] + RESPONSE_TIMEOUT_SECONDS
    sent_count = 0

    while (in_flight or sent_count < request_count) and time.perf_counter() < deadline:
        # Send every request that is due, as long as a connection is idle.
        while idle_connections and sent_count < request_count and scheduled_times[sent_count] <= time.perf_counter():
            connection = idle_connections.popleft()
            in_flight[connection] = (sent_count, b"")
            connection.sendall(requests[sent_count])
            sent_count += 1
            if on_last_request and sent_count == request_count:
                on_last_request()

        # Wait for responses until the next request is due.
        timeout = POLL_INTERVAL_SECONDS
        if idle_connections and sent_count < request_count:
            timeout = max(scheduled_times[sent_count] - time.perf_counter(), 0)
        readable_connections, _, _ = select.select(list(in_flight), [], [], timeout)

        for connection in readable_connections:
            request_index, response = in_flight.pop(connection)
            try:
                chunk = connection.recv(RECEIVE_BUFFER_SIZE)
            except ConnectionError:
                continue
            response += chunk
            if response.startswith(b"HTTP/1.1 200") and response.endswith(b"}"):
                latencies[request_index] = time.perf_counter() - scheduled_times[request_index]
                idle_connections.append(connection)
            elif chunk:
                in_flight[connection] = (request_index, response)

    for connection in connections:
        connection.close()
    return latencies
