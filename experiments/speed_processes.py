"""Measure the time and peak memory of a clickheat command in a subprocess, through the CLI or the Python API."""

import json
import subprocess
import sys
from pathlib import Path
from typing import Any, NamedTuple, TypedDict

import clickheat

INPUT_ERROR_EXIT_CODE = 2
KIB_PER_GIB = 2**20
ERROR_OUTPUT_LENGTH = 400  # the number of characters to print from the end of a failed process's output

# A process inherits its parent's peak memory, so the measured process is started by this small intermediate one.
LAUNCHER_SOURCE = """
import resource, subprocess, sys, time
start_time = time.perf_counter()
exit_code = subprocess.call(sys.argv[1:])
seconds = time.perf_counter() - start_time
print("\\n", exit_code, seconds, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""
# Makes `serve` return as soon as it listens.
DISABLE_SERVER_LOOP_SOURCE = """
from clickheat.applications.server import listener
listener.run_app = lambda *_: None
"""
CLI_SOURCE = """
from clickheat.cli import main
main()
"""
API_SOURCE = """
import json, sys, time, clickheat
command_name, arguments, options = json.loads(sys.argv[1])
start_time = time.perf_counter()
getattr(clickheat, command_name.replace("-", "_"))(*arguments, **options)
print(time.perf_counter() - start_time)
"""


class CommandCall(NamedTuple):
    """A clickheat command with its positional arguments and options. An argument may be a list of paths."""

    name: str
    arguments: list[Any]
    options: dict[str, Any]

    @property
    def writes_directory(self) -> bool:
        """Whether the `out` option names a directory."""
        return "out" in self.options and not Path(self.options["out"]).suffix


class ProcessMeasurement(TypedDict):
    """The resources that one process used."""

    seconds: float
    GiB: float  # peak resident memory
    refused: bool  # whether clickheat rejected the input with a ClickheatError


def time_cli_call(call: CommandCall, checkout: Path | None = None) -> ProcessMeasurement:
    """Measure `call` as a complete command. If `checkout` is given, use the clickheat in that directory."""
    argv = ["-c", DISABLE_SERVER_LOOP_SOURCE + CLI_SOURCE] if call.name == "serve" else ["-m", "clickheat"]
    argv.append(call.name)
    for argument in call.arguments:
        argv += argument if isinstance(argument, list) else [argument]
    for option_name, value in call.options.items():
        argv += [f"--{option_name}", value]
    if call.writes_directory:
        argv.append("--force")
    measurement, _ = time_python_process(argv, checkout)
    return measurement


def time_api_call(call: CommandCall) -> ProcessMeasurement:
    """Measure `call` through the Python API. The time covers only the function call and the imports it triggers."""
    options = dict(call.options)
    if call.name in ("score", "embed"):
        options = {}  # without `out`, these functions return their table
    elif call.writes_directory:
        options["force"] = True
    source = DISABLE_SERVER_LOOP_SOURCE + API_SOURCE if call.name == "serve" else API_SOURCE
    serialized_call = json.dumps([call.name, call.arguments, options], default=str)
    measurement, output = time_python_process(["-c", source, serialized_call])
    if not measurement["refused"]:
        measurement["seconds"] = float(output.split()[-1])
    return measurement


def time_python_process(argv: list[Any], checkout: Path | None = None) -> tuple[ProcessMeasurement, str]:
    """Run Python with `argv`, and return its measurement and its output. The process must not start subprocesses.

    If `checkout` is given, run in that directory, with the interpreter and libraries of its `.venv`. Exit if the
    process fails for any reason other than a ClickheatError.
    """
    interpreter = checkout / ".venv/bin/python" if checkout else sys.executable
    command = [sys.executable, "-S", "-c", LAUNCHER_SOURCE, interpreter, *map(str, argv)]
    launcher_result = subprocess.run(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=True, cwd=checkout
    )
    output, _, measurement_line = launcher_result.stdout.rstrip().rpartition("\n")
    exit_code, seconds, peak_memory_kib = map(float, measurement_line.split())
    is_refused = exit_code == INPUT_ERROR_EXIT_CODE or clickheat.ClickheatError.__name__ in output
    if exit_code:
        print(argv, output[-ERROR_OUTPUT_LENGTH:], file=sys.stderr)
        if not is_refused:
            sys.exit(1)
    return ProcessMeasurement(seconds=seconds, GiB=peak_memory_kib / KIB_PER_GIB, refused=is_refused), output
