"""Time function calls, for the speed experiments."""

import time
from collections.abc import Callable

import numpy as np


def time_call[T](function: Callable[[], T], clock: Callable[[], float] = time.perf_counter) -> tuple[T, float]:
    """Call `function`, and return its result and the elapsed seconds on `clock`."""
    start_time = clock()
    result = function()
    return result, clock() - start_time


def measure_min_seconds(*functions: Callable[[], object], round_count: int) -> list[float]:
    """Return the minimum duration in seconds of each of `functions`, over `round_count` rounds.

    Each round calls every function once, so that changes in the machine's speed affect all of them equally.
    """
    seconds_by_round = []
    for _ in range(round_count):
        seconds_by_round.append([time_call(function)[1] for function in functions])
    return np.min(seconds_by_round, axis=0).tolist()
