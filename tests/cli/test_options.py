"""The commands take the released options, and pass each to the Python function of the same name."""

import inspect
import subprocess
import sys

import pytest
import typer
from typer.testing import CliRunner

import clickheat
from clickheat.cli import app

COMMANDS = typer.main.get_command(app).commands
READ_FLAGS = "user time event item value conversion timezone dates format attributes site"
HEATMAP_FLAGS = "moments horizon layout lookback bins rows test-from"
INPUT_FLAGS = f"{READ_FLAGS} users items"
FIT_FLAGS = f"{INPUT_FLAGS} {HEATMAP_FLAGS} out force json seed epochs weights scheduler scratch"
RELEASED_FLAGS = {
    "demo": "out seed classic force json",
    "run": FIT_FLAGS,
    "train": f"{FIT_FLAGS} model",
    "compare": f"{FIT_FLAGS} models",
    "score": f"{INPUT_FLAGS} out at scheduler scratch",
    "embed": f"{INPUT_FLAGS} out at scheduler scratch",
    "inspect": f"{READ_FLAGS} json scheduler scratch",
    "simulate": "out users days seed reviews",
    "render": f"{READ_FLAGS} {HEATMAP_FLAGS} out at raw png force",
    "top-losses": "out count",
    "explain": f"{INPUT_FLAGS} out visitor at",
    "cluster": f"{INPUT_FLAGS} out k refit segments force",
    "trendiness": f"{READ_FLAGS} out reviews country cnn no-cnn force test-from seed",
    "rules": f"{READ_FLAGS} out group items thresholds min-support min-confidence force test-from",
    "audience": f"{INPUT_FLAGS} out abandoned-cart top min-probability exclude-bought control seed day scheduler"
    " scratch contacts consent sms-consent opt-out for",
    "evaluate": f"{INPUT_FLAGS} audience json out force",
    "serve": f"{READ_FLAGS} port state history host token",
}


@pytest.mark.parametrize("name", RELEASED_FLAGS)
def test_released_flags_are_accepted(name):
    flags = {flag for option in COMMANDS[name].params for flag in option.opts + option.secondary_opts}
    assert {f"--{flag}" for flag in RELEASED_FLAGS[name].split()} <= flags


@pytest.mark.parametrize("name", COMMANDS)
def test_each_flag_is_keyword_of_python_function(name):
    keywords = inspect.signature(getattr(clickheat, name.replace("-", "_"))).parameters
    assert {option.name for option in COMMANDS[name].params} - {"as_json"} <= set(keywords)


def test_function_receives_only_explicit_options_with_parsed_types(monkeypatch):
    calls = []
    monkeypatch.setattr(clickheat, "serve", lambda run, **options: calls.append(options))
    environment = {"CLICKHEAT_TOKEN": "secret", "OMP_NUM_THREADS": "1"}
    CliRunner().invoke(app, ["serve", "run", "--port", "0", "--history", "a", "--history", "b"], env=environment)
    assert calls == [{"port": 0, "history": ["a", "b"], "token": "secret"}]


def test_help_and_signature_show_declared_default():
    assert "[default: 15000]" in CliRunner().invoke(app, ["simulate", "--help"]).stdout
    assert inspect.signature(clickheat.simulate).parameters["users"].default == 15_000


def test_unknown_keyword_raises_type_error():
    with pytest.raises(TypeError, match=r"Unknown option 'user'.*users"):
        clickheat.simulate(user=5)


def list_imported_modules(*arguments):
    command = [sys.executable, "-X", "importtime", "-m", "clickheat", *arguments]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stderr.splitlines()
    return {line.rpartition("|")[2].strip() for line in lines}


def test_help_imports_no_heavy_library():
    module_names = list_imported_modules("train", "--help")
    assert "typer" in module_names
    assert not module_names & {"polars", "numpy", "numba", "pandas", "torch"}


def test_score_command_imports_neither_pandas_nor_torch(shop_file, tmp_path):
    clickheat.train(shop_file, "base-rate", out=tmp_path / "run")
    module_names = list_imported_modules("score", tmp_path / "run", shop_file, "--out", tmp_path / "scores.parquet")
    assert "polars" in module_names
    assert not module_names & {"pandas", "torch"}
