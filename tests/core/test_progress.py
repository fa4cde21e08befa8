"""A background function returns its result or raises its error, and is cancelled when the block exits."""

import itertools
import threading

import pytest

from clickheat.core.progress import run_in_background, track_progress


def test_function_runs_on_another_thread():
    with run_in_background(threading.current_thread) as wait_for_result:
        assert wait_for_result() is not threading.current_thread()


def test_error_is_raised_when_result_is_awaited():
    with run_in_background(lambda: 1 / 0) as wait_for_result, pytest.raises(ZeroDivisionError):
        wait_for_result()


def test_early_exit_cancels_infinite_loop():
    started = threading.Event()
    stopped = threading.Event()

    def count_forever():
        try:
            for _ in track_progress(itertools.count(), "Counting", 1):
                started.set()
        finally:
            stopped.set()

    with pytest.raises(KeyboardInterrupt), run_in_background(count_forever):
        started.wait()
        raise KeyboardInterrupt
    assert stopped.is_set()
