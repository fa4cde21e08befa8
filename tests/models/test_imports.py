"""The native libraries are imported in a safe order, and with telemetry disabled."""

import os
import subprocess
import sys

import pytest

# Prints the first of the watched modules that the import of sys.argv[1] reaches, and the telemetry setting by then.
IMPORT_TRACER = """
import importlib, os, sys
module_name, platform, *watched_names = sys.argv[1:]
def report_import(event, args):
    if event == "import" and args[0] == "clickheat.models.xgboost_import":
        sys.platform = platform
    if event == "import" and args[0] in watched_names:
        print(args[0], os.environ.get("ORT_DISABLE_TELEMETRY"), flush=True)
        os._exit(0)
sys.addaudithook(report_import)
importlib.import_module(module_name)
"""


def trace_first_import(module_name, platform, *watched_names):
    environment = os.environ | {"ORT_DISABLE_TELEMETRY": "0"}
    command = [sys.executable, "-c", IMPORT_TRACER, module_name, platform, *watched_names]
    return subprocess.check_output(command, env=environment, text=True).split()


def test_telemetry_is_disabled_before_onnxruntime_is_imported():
    assert trace_first_import("clickheat.models.networks.predictor", sys.platform, "onnxruntime") == [
        "onnxruntime",
        "1",
    ]


@pytest.mark.parametrize(("platform", "expected_name"), [("darwin", "torch"), ("linux", "xgboost")])
def test_torch_is_imported_before_xgboost_only_on_macos(platform, expected_name):
    assert trace_first_import("clickheat.models.trees", platform, "torch", "xgboost")[0] == expected_name
