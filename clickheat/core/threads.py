"""Process slices of an array on all cores. The function must release the GIL, as Numba, Polars and ONNX Runtime do.

>>> map_slices(lambda rows: rows.start, 5, 2)
[0, 2, 4]
"""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

THREAD_COUNT = os.process_cpu_count() or 1
MIN_PARALLEL_SLICES = 3  # for fewer slices, starting threads costs more than it saves


def map_slices[T](function: Callable[[slice], T], length: int, slice_size: int) -> list[T]:
    """Call `function` on consecutive slices of `slice_size` that cover `length`, and return the results in order."""
    slices = [slice(start, start + slice_size) for start in range(0, length, slice_size)]
    if len(slices) < MIN_PARALLEL_SLICES or THREAD_COUNT == 1:
        return [function(rows) for rows in slices]
    with ThreadPoolExecutor(THREAD_COUNT) as executor:
        return list(executor.map(function, slices))
