"""The entry point of the `clickheat` command: logging, signals and exit codes."""

import atexit
import errno
import gc
import logging
import os
import signal
import sys
from contextlib import suppress

from clickheat.cli.commands import app
from clickheat.core.errors import ClickheatError
from clickheat.core.progress import log

USER_ERROR_STATUS = 2
BROKEN_PIPE_STATUS = 1
FULL_DISK_ERROR_CODES = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
SIGTERM_STATUS = 128 + signal.SIGTERM


def main() -> None:
    """Run the command in `sys.argv`, and exit with its status."""
    gc.set_threshold(100_000)  # importing PyTorch allocates a million objects and creates no garbage
    log.addHandler(logging.StreamHandler())
    log.setLevel(logging.INFO)
    log.propagate = False
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(SIGTERM_STATUS))  # unwinding removes temporary directories
    try:
        status = _run_command()
        sys.stdout.flush()
    except ClickheatError as error:
        print(f"Error: {error}", file=sys.stderr)
        status = USER_ERROR_STATUS
    except BrokenPipeError:  # the reader of stdout, such as `head`, has exited
        status = BROKEN_PIPE_STATUS
    except OSError as error:
        if error.errno not in FULL_DISK_ERROR_CODES:
            raise
        print(f"Error: Could not write {error.filename or 'the output'}: {error.strerror}.", file=sys.stderr)
        status = USER_ERROR_STATUS
    _exit_without_finalization(status)


def _run_command() -> int:
    """Run the command in `sys.argv`, and return its exit status."""
    try:
        app(prog_name="clickheat")
    except SystemExit as system_exit:
        if not isinstance(system_exit.code, int):
            raise
        return system_exit.code
    return 0


def _exit_without_finalization(status: int) -> None:
    """Run the exit handlers and end the process, without freeing the interpreter's objects.

    On 73,000 events, a normal exit adds about 40% to the time of `inspect` and `score`, and 15% to that of `train`.
    """
    atexit._run_exitfuncs()
    with suppress(OSError):  # `main` has reported it
        sys.stderr.flush()
        sys.stdout.flush()
    os._exit(status)
