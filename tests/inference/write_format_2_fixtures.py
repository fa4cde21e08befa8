"""Write format2.tar.xz from simulated events.

Run this script with commit 4fbc2c7 on PYTHONPATH: the archive records what that release stored and computed.

    python write_format_2_fixtures.py format2.tar.xz
"""

import json
import re
import signal
import subprocess
import sys
import tarfile
import tempfile
from contextlib import chdir
from datetime import UTC, datetime
from pathlib import Path
from urllib.request import Request, urlopen

import numpy as np
import polars as pl

import clickheat

USER_COUNT = 1500
MOMENT_COUNT = 300
TRAINING_END = datetime(2024, 4, 22, tzinfo=UTC)
SERVER_USER_COUNT = 6


def write_inputs():
    """Write the events, the training events, a table of user attributes and the moments to score."""
    generator = np.random.default_rng(0)
    events = pl.from_pandas(clickheat.simulate(users=USER_COUNT, seed=2))
    events = events.with_columns(scroll=generator.integers(0, 100, len(events)))
    events.write_parquet("events.parquet")
    events.filter(pl.col("time") < TRAINING_END).write_parquet("training.parquet")

    users = events.select("user").unique(maintain_order=True)
    users = users.with_columns(
        age=generator.integers(18, 80, len(users)),
        tier=generator.choice(["basic", "gold"], len(users)),
    )
    users.write_parquet("users.parquet")
    events.select("user", "time").sample(MOMENT_COUNT, seed=0).write_parquet("moments.parquet")


def write_runs():
    """Write the directory of `run`, a run from a Learner, and a format 1 run that was saved again."""
    clickheat.run("training.parquet", "run", users="users.parquet", measures="scroll:max")

    learner = clickheat.learner(clickheat.dataloaders("training.parquet"), "cnn")
    with learner.no_bar():
        learner.fit_one_cycle(1)
    clickheat.from_learner(learner).save("learner")

    with tempfile.TemporaryDirectory() as directory:
        with tarfile.open(Path(__file__).with_name("format1.tar.xz")) as archive:
            archive.extractall(directory, filter="data")
        clickheat.load(Path(directory) / "blend").save("resaved-format-1")


def write_expected_outputs():
    """Write the scores, embeddings and segments of the stored runs."""
    for run_path in ("run", "run/daily", "learner", "resaved-format-1"):
        run = clickheat.load(run_path)
        name = Path(run_path).name
        run.score("events.parquet", "moments.parquet").to_parquet(f"expected/{name}-scores.parquet")
        embeddings = run.embed("events.parquet", "moments.parquet")
        embeddings.head(40).to_parquet(f"expected/{name}-embeddings.parquet")
    clickheat.cluster("run", "training.parquet").to_parquet("expected/segments.parquet")


def write_audience():
    """Write an audience, its measured uplift, and the groups of the next audience in the same directory."""
    Path("campaign").mkdir()
    clickheat.audience("run", "training.parquet", out="campaign/list.csv", top="60%", control=0.3)
    clickheat.evaluate("run", "events.parquet", audience="campaign/list.csv").to_parquet("expected/uplift.parquet")

    clickheat.audience("run", "events.parquet", out="campaign/next.csv", top="60%", control=0.3)
    for path in list(Path("campaign").glob("*next.*")):
        path.rename(Path("expected") / path.name)


def send_request(method, url, body=None):
    """Return the JSON response to one request."""
    content = None if body is None else json.dumps(body, default=str).encode()
    with urlopen(Request(url, content, {"Content-Type": "application/json"}, method=method)) as response:
        return json.load(response)


def record_server_responses(address):
    """Send some users' events, erase the first user, and return the responses for the others."""
    events = pl.read_parquet("events.parquet").filter(pl.col("time") >= TRAINING_END)
    user_ids = events["user"].unique(maintain_order=True).head(SERVER_USER_COUNT).to_list()
    send_request("POST", f"{address}/events", events.filter(pl.col("user").is_in(user_ids)).to_dicts())
    erased_user_id, *remaining_user_ids = user_ids
    send_request("DELETE", f"{address}/visitors/{erased_user_id}")
    return {
        "erased_user": erased_user_id,
        "users": [send_request("GET", f"{address}/visitors/{user_id}") for user_id in remaining_user_ids],
        "health": send_request("GET", f"{address}/health"),
    }


def write_server_state():
    """Start a server on a free loopback port, and keep its state directory and responses."""
    command = [sys.executable, "-m", "clickheat", "serve", "run", "--port", "0", "--state", "state"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as server:
        try:
            matches = (re.search(r"http://127\.0\.0\.1:\d+", line) for line in server.stdout)
            address = next(filter(None, matches)).group()
            responses = record_server_responses(address)
        finally:
            server.send_signal(signal.SIGINT)
            server.communicate()
    Path("expected/server.json").write_text(json.dumps(responses, indent=1))


def write_archive(archive_path):
    """Write every fixture into a temporary directory, and pack it into `archive_path`."""
    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        Path("expected").mkdir()
        write_inputs()
        write_runs()
        write_expected_outputs()
        clickheat.render("events.parquet", out="rendered", moments="last", measures="scroll:max")
        write_audience()
        write_server_state()
        Path("run/report.html").unlink()  # large, and never read back
        with tarfile.open(archive_path, "w:xz") as archive:
            for path in sorted(Path().iterdir()):
                archive.add(path)


if __name__ == "__main__":
    write_archive(Path(sys.argv[1]).resolve())
