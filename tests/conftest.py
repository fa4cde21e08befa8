"""Shared fixtures. Session-scoped fixtures are built once, so tests must not modify their values."""

import gc
import os
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import settings
from typer.testing import CliRunner

import clickheat
from clickheat.cli import app
from clickheat.data.simulator.shop import simulate_events

pytest_plugins = ["tests.outcome_fixtures"]

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("seeded")

gc.set_threshold(100_000)  # as in the CLI: each full collection traverses the million objects that PyTorch imports


def pytest_collection_modifyitems(items):
    """Move the modules of this directory, which are the slowest, to the front, so that no worker idles at the end."""
    items.sort(key=lambda item: item.path.parent != Path(__file__).parent)


@pytest.fixture(scope="session")
def shop_events():
    """The events of a simulated shop with 1,500 users, as a Polars frame."""
    return simulate_events(users=1500, seed=0)


@pytest.fixture(scope="session")
def shop_file(shop_events, tmp_path_factory):
    path = tmp_path_factory.mktemp("shop") / "events.parquet"
    shop_events.write_parquet(path)
    return path


@pytest.fixture(scope="session")
def run_directory(shop_file, tmp_path_factory):
    """The output of `compare` on the shop: the results of every model, and the blend."""
    directory = tmp_path_factory.mktemp("runs") / "shop"
    clickheat.compare(shop_file, out=directory)
    return directory


@pytest.fixture(scope="session")
def real_data():
    directory = os.environ.get("CLICKHEAT_DATA")
    if not directory or not Path(directory).is_dir():
        pytest.skip("CLICKHEAT_DATA does not name a directory of real data")
    return Path(directory)


@pytest.fixture(scope="session")
def cli():
    """A function that runs the command line in a new process."""

    def run_command(*arguments):
        return subprocess.run([sys.executable, "-m", "clickheat", *map(str, arguments)], capture_output=True, text=True)

    return run_command


@pytest.fixture(scope="session")
def invoke_command():
    """A function that runs the command line in this process, which saves its imports, and returns its stdout."""

    def invoke(*arguments):
        result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.stdout

    return invoke


@pytest.fixture
def disabled_png_encoding(monkeypatch):
    """Replace each figure's PNG with no bytes, for a test of a report's text. Encoding takes seconds per report."""
    monkeypatch.setattr("clickheat.applications.report.style.encode_png", lambda figure: b"")
