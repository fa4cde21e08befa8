"""Kernels work without a writable cache directory."""

import os
import subprocess
import sys

KERNEL_SCRIPT = """
from clickheat.core.kernels import compile_kernel

@compile_kernel()
def add_one(value):
    return value + 1

print(add_one(1))
"""


def test_kernel_runs_if_no_cache_directory_can_be_created(tmp_path):
    (tmp_path / "script.py").write_text(KERNEL_SCRIPT)
    for name in ("__pycache__", "home"):
        (tmp_path / name).touch()  # a file in place of a directory also stops root
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("XDG_", "NUMBA_"))}
    environment["HOME"] = str(tmp_path / "home")
    assert subprocess.check_output([sys.executable, tmp_path / "script.py"], env=environment, text=True) == "2\n"
