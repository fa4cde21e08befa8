"""`clickheat serve` in a subprocess, listening on 127.0.0.1."""

import re
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace

import httpx
import pytest
from segment.analytics import Client

import clickheat
from clickheat.tasks.registry import make_task

AUTHORIZATION_HEADERS = {"Authorization": "Bearer s3cret"}
TORCH_FREE_MAIN_SCRIPT = """
import sys
from clickheat.cli import main

def fail_on_torch_import(event, arguments):
    assert (event, arguments[:1]) != ("import", ("torch",)), "torch was imported"

sys.addaudithook(fail_on_torch_import)
main()
"""


@contextmanager
def start_server(run_directory, state_directory):
    """Start a server on a free port, and yield its process, its URL and a client."""
    arguments = ["serve", run_directory, "--port", "0", "--state", state_directory, "--token", "s3cret"]
    command = [sys.executable, "-c", TORCH_FREE_MAIN_SCRIPT, *arguments]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            url = wait_for_url(process)
            with httpx.Client(base_url=url, headers=AUTHORIZATION_HEADERS, trust_env=False, timeout=60) as client:
                client.get("/health").raise_for_status()
                yield process, url, client
        finally:
            process.kill()


def wait_for_url(process):
    for line in process.stderr:
        if match := re.search(r"http://127\.0\.0\.1:\d+", line):
            return match[0]
    pytest.fail("the server exited without logging its URL")


def send_segment_calls(url):
    """Send three calls for the user "a1" with Segment's client library, and return the errors."""
    errors = []
    client = Client("s3cret", host=url, gzip=True, max_retries=1, on_error=lambda error, _: errors.append(error))
    client.page(anonymous_id="a1")
    client.identify("7", anonymous_id="a1")
    client.track("7", "Product Added", {"product_id": "sku-1001", "price": 19.99})
    client.shutdown()
    return errors


def test_acknowledged_events_survive_sigkill(run_directory, tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    ready_to_kill = threading.Event()

    def send_until_disconnected(client, user_id):
        for acknowledged_count in range(500):
            event = {"user": user_id, "time": 1714564800 + acknowledged_count, "event": "pageload"}
            try:
                client.post("/events", json=event).raise_for_status()
            except httpx.TransportError:
                return acknowledged_count
            if acknowledged_count == 20:
                ready_to_kill.set()

    with start_server(run_directory, tmp_path) as (process, url, client), ThreadPoolExecutor(4) as executor:
        assert not send_segment_calls(url)
        expected = client.get("/visitors/a1").json()
        futures = {user_id: executor.submit(send_until_disconnected, client, user_id) for user_id in "wxyz"}
        assert ready_to_kill.wait(60)
        process.kill()
        acknowledged_counts = {user_id: future.result() for user_id, future in futures.items()}
    assert expected["events"] == 2
    with start_server(run_directory, tmp_path) as (_, _, client):
        assert client.get("/visitors/a1").json() == expected
        for user_id, acknowledged_count in acknowledged_counts.items():
            stored_count = client.get(f"/visitors/{user_id}").json().get("events", 0)
            assert stored_count in (acknowledged_count, acknowledged_count + 1)


def test_non_loopback_host_requires_token(run_directory, monkeypatch):
    monkeypatch.setattr(socket.socket, "bind", lambda *_: pytest.fail("the token must be checked before binding"))
    for host in ("0.0.0.0", "::", ""):
        with pytest.raises(clickheat.ClickheatError, match="needs a token"):
            clickheat.serve(run_directory, host=host, token="")


def test_port_in_use_raises_error(run_directory, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as listener, pytest.raises(clickheat.ClickheatError, match="--port"):
        clickheat.serve(run_directory, port=listener.getsockname()[1], state=tmp_path)


@pytest.mark.parametrize("moments", ["start", "last", "daily"])
def test_serve_rejects_run_without_click_moments(run, tmp_path, moments):
    task = make_task(moments, horizon="7d")
    unservable_run = replace(run, encoder=replace(run.encoder, task=task))
    with pytest.raises(clickheat.ClickheatError, match=f"{moments} moments.*--moments click"):
        clickheat.serve(unservable_run, port=0, state=tmp_path / "state")
    assert not (tmp_path / "state").exists()
