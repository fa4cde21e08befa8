"""Derive the age bins of a heatmap from the question and the data.

>>> bin_edges = compute_bin_edges(first_edge=DAY, history=12 * DAY, required_edges=[4 * DAY])
>>> [edge // DAY for edge in bin_edges]
[0, 1, 2, 3, 4, 5, 7, 10, 56]
"""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence

import numpy as np

from clickheat.core.durations import DAY, HOUR, MINUTE, SECOND
from clickheat.data.timeline.days import to_local_time

STANDARD_EDGES = (
    *(seconds * SECOND for seconds in (1, 3, 10, 30)),
    *(minutes * MINUTE for minutes in (1, 3, 10, 30)),
    *(hours * HOUR for hours in (1, 2, 4, 8, 16)),
    *(days * DAY for days in (1, 2, 3, 5, 7, 10, 14, 21, 30, 45, 60, 90, 120, 180, 270, 365, 550, 730, 1460, 3650)),
)
HISTORY_FACTOR = 4
BINS_PER_HORIZON = 50  # the first bin is at most this fraction of the horizon wide, unless the times are coarser


def find_time_resolution(times: np.ndarray, timezone: str) -> int:
    """Return the largest of a day, an hour, a minute and a second of which all `times` are multiples."""
    local_times = to_local_time(times, timezone)
    units = (unit for unit in (DAY, HOUR, MINUTE) if not (times % unit).any() or not (local_times % unit).any())
    return next(units, SECOND)


def round_up_to_edge(age: float) -> int:
    """Return the first of STANDARD_EDGES that exceeds `age`, or else the last one."""
    return STANDARD_EDGES[min(bisect_right(STANDARD_EDGES, age), len(STANDARD_EDGES) - 1)]


def compute_bin_edges(first_edge: int, history: int, required_edges: Sequence[int]) -> tuple[int, ...]:
    """Return 0, the `required_edges`, and the STANDARD_EDGES that enclose the ages from `first_edge` to `history`.

    The last bin is widened, since users have longer histories when they are scored than they had in training.
    """
    begin = max(bisect_right(STANDARD_EDGES, first_edge) - 1, 0)
    end = bisect_left(STANDARD_EDGES, history) + 1
    *inner_edges, last_edge = sorted({0, *STANDARD_EDGES[begin:end], *required_edges})
    return (*inner_edges, HISTORY_FACTOR * last_edge)
