"""Invalid input exits with status 2 and its cause, and a failure never damages existing output."""

import errno
import json
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import polars as pl
import pytest

import clickheat
from clickheat import ClickheatError
from clickheat.core.files import write_table
from clickheat.core.outputs import OutputGuard


def read_all_files(directory):
    return {path.relative_to(directory): path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.fixture
def existing_run(run_directory, tmp_path):
    return shutil.copytree(run_directory, tmp_path / "run")


@pytest.mark.parametrize(
    ("corrupt_events", "expected_phrases"),
    [
        (lambda shop_events: shop_events.drop("time"), ["--time"]),
        (lambda shop_events: shop_events.clear(), ["events.csv"]),
        (lambda shop_events: shop_events.filter(pl.col("event") != "purchase"), ["add_to_cart", "--conversion"]),
        (lambda shop_events: shop_events.sort("time").head(300), ["Too few conversions or days", "longer period"]),
    ],
)
def test_invalid_events_exit_2_with_cause(cli, shop_events, tmp_path, corrupt_events, expected_phrases):
    corrupt_events(shop_events).write_csv(tmp_path / "events.csv")
    result = cli("run", tmp_path / "events.csv", "--out", tmp_path / "run")
    assert result.returncode == 2
    assert "Traceback" not in result.stderr
    assert all(phrase in result.stderr for phrase in expected_phrases)
    assert [path.name for path in tmp_path.iterdir()] == ["events.csv"]


@pytest.mark.parametrize(
    "options",
    [
        {"model": "gru"},
        {"moments": "weekly"},
        {"lookback": "soon"},
        {"test_from": "March"},
        {"epochs": 0},
        {"seed": -1},
    ],
)
def test_error_names_invalid_option_value(shop_events, options):
    with pytest.raises(ClickheatError, match=str(*options.values())):
        clickheat.train(shop_events, **options)


def test_truncation_of_any_run_file_is_detected(existing_run):
    for path in [path for path in existing_run.iterdir() if path.name != ".clickheat"]:
        original_content = path.read_bytes()
        path.write_bytes(original_content[: len(original_content) // 2])
        with pytest.raises(ClickheatError, match=rf"damaged: {path.name}.*train again"):
            clickheat.load(existing_run)
        path.write_bytes(original_content)


def test_newer_format_version_is_refused(existing_run):
    (existing_run / "model.json").write_text(json.dumps({"format_version": 99}))
    with pytest.raises(ClickheatError, match="Upgrade"):
        clickheat.load(existing_run)


def test_only_clickheat_directory_is_replaced_and_only_with_force(shop_events, existing_run, tmp_path):
    with pytest.raises(ClickheatError, match="--force"):
        clickheat.train(shop_events, "base-rate", out=existing_run)
    with pytest.raises(ClickheatError, match="did not write it"):
        clickheat.train(shop_events, "base-rate", out=tmp_path, force=True)
    (existing_run / "my notes.txt").write_text("keep")
    clickheat.train(shop_events, "base-rate", out=existing_run, force=True)
    assert clickheat.load(existing_run).model.name == "base-rate"
    assert not (existing_run / "cnn-1.onnx").exists()
    assert (existing_run / "my notes.txt").read_text() == "keep"


def test_full_disk_preserves_existing_run(existing_run):
    original_files = read_all_files(existing_run.parent)
    with (
        pytest.raises(ClickheatError, match="No space"),
        OutputGuard(force=True).open_directory(existing_run, "run") as temporary_directory,
    ):
        (temporary_directory / "model.json").write_text("{")
        raise OSError(errno.ENOSPC, "No space left on device")
    assert read_all_files(existing_run.parent) == original_files


def test_write_failure_exits_2_and_preserves_existing_run(shop_file, existing_run):
    resource = pytest.importorskip("resource")
    original_files = read_all_files(existing_run.parent)
    command = ["train", shop_file, "--model", "base-rate", "--out", existing_run, "--force"]
    result = subprocess.run(
        [sys.executable, "-B", "-m", "clickheat", *command],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096)),
        capture_output=True,
        text=True,
    )
    assert result.returncode == 2
    assert f"Could not write {existing_run}:" in result.stderr
    assert read_all_files(existing_run.parent) == original_files


def test_sigint_preserves_existing_run_and_removes_temporary_files(shop_file, existing_run):
    original_files = read_all_files(existing_run.parent)
    command = [sys.executable, "-m", "clickheat", "run", shop_file, "--out", existing_run, "--force"]
    with subprocess.Popen(command, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)) as process:
        while not list(existing_run.parent.glob(".clickheat-*/run")) and process.poll() is None:
            time.sleep(0.02)
        process.send_signal(signal.SIGINT)
    assert process.returncode == 130
    assert read_all_files(existing_run.parent) == original_files
    assert list(existing_run.parent.iterdir()) == [existing_run]


def test_exit_after_torch_import_runs_exit_handlers_with_empty_stderr():
    program = "import atexit, torch._dynamo, clickheat.cli; atexit.register(print, 'cleaned up'); clickheat.cli.main()"
    result = subprocess.run([sys.executable, "-c", program, "--help"], capture_output=True, text=True)
    assert (result.returncode, result.stdout.splitlines()[-1], result.stderr) == (0, "cleaned up", "")


def test_scores_never_overwrite_their_input(cli, run_directory, shop_file, tmp_path):
    events = shutil.copy(shop_file, tmp_path)
    assert cli("score", run_directory, tmp_path, "--out", events).returncode == 2
    assert pl.read_parquet(events).equals(pl.read_parquet(shop_file))


def test_csv_output_escapes_spreadsheet_formulas(tmp_path):
    write_table(pl.DataFrame({"user": ["=1+1", "@a", "-2+3", "-5", "007"]}), tmp_path / "out.csv")
    assert (tmp_path / "out.csv").read_text().split() == ["user", "'=1+1", "'@a", "'-2+3", "-5", "007"]


def test_run_never_replaces_its_rendered_input_directory(shop_events, run_directory, tmp_path):
    rendered_directory = tmp_path / "pictures"
    clickheat.render(shop_events, out=rendered_directory, moments="last")
    with pytest.raises(ClickheatError, match="is an input"):
        clickheat.run(rendered_directory, rendered_directory, force=True)
    assert clickheat.score(run_directory, rendered_directory).equals(clickheat.score(run_directory, shop_events))


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_stdout_on_a_full_disk_exits_2_without_a_traceback():
    with open("/dev/full", "w") as full_device:
        result = subprocess.run(
            [sys.executable, "-m", "clickheat", "--help"], stdout=full_device, stderr=subprocess.PIPE
        )
    assert result.returncode == 2
    assert result.stderr == b"Error: Could not write the output: No space left on device.\n"


@pytest.mark.usefixtures("disabled_png_encoding")
def test_failure_of_the_daily_model_keeps_the_main_model(shop_events, tmp_path, monkeypatch):
    def raise_memory_error(*_, **__):
        raise MemoryError("cannot allocate")

    monkeypatch.setattr("clickheat.api.daily_model.build_run", raise_memory_error)
    monkeypatch.setattr("clickheat.api.pipeline.DEFAULT_MODEL_NAMES", ["base-rate", "logistic"])
    monkeypatch.setattr("clickheat.api.pipeline._write_segments", lambda *_: None)  # segments need a network
    clickheat.run(shop_events, tmp_path / "run")
    assert clickheat.load(tmp_path / "run").model.name == "logistic"
    assert not (tmp_path / "run" / "audience.csv").exists()
    assert "MemoryError: cannot allocate" in (tmp_path / "run" / "report.html").read_text()
