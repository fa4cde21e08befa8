"""Divide the ages of events into a few spans that fit the task, and describe them in words.

>>> from clickheat.heatmap.classic import ClassicLayout
>>> from clickheat.tasks.registry import make_task
>>> [span.description for span in get_age_spans(ClassicLayout.from_options(), make_task("click"))]
['in the last 5 minutes', '5 to 30 minutes ago', '30 minutes to 1 day ago', '1 to 7 days ago']
"""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from clickheat.core.durations import DAY, HOUR, MINUTE, SECOND, format_duration
from clickheat.data.ingest.events import SESSION_TIMEOUT
from clickheat.heatmap.layout import Layout
from clickheat.tasks.task import Task

CONVERSION_SPAN_EDGES_US = (5 * MINUTE, SESSION_TIMEOUT, DAY, 7 * DAY)
OUTCOME_SPAN_EDGES_US = (10 * MINUTE, 4 * HOUR, *(days * DAY for days in (1, 3, 7, 30, 90, 365)))
UNIT_NAMES = {"s": "second", "m": "minute", "h": "hour", "d": "day"}


class AgeSpan(NamedTuple):
    """A range of event ages: a half-open range of columns in the heatmap's clock panel, and its description."""

    start_column: int
    end_column: int
    description: str


def get_age_spans(layout: Layout, task: Task) -> list[AgeSpan]:
    """Partition the clock panel's columns of `layout` into the age spans of `task`.

    A first column of at most one second holds only the latest click, and is a separate span.
    """
    bin_edges = layout.bin_edges
    span_edges_us = list(CONVERSION_SPAN_EDGES_US)
    if not task.is_conversion:
        span_edges_us = [edge_us for edge_us in OUTCOME_SPAN_EDGES_US if edge_us > bin_edges[1]]
    if bin_edges[1] <= SECOND:
        span_edges_us.append(bin_edges[1])
    edge_columns = np.searchsorted(bin_edges, span_edges_us).clip(max=layout.bin_count)
    boundary_columns = sorted({0, layout.bin_count, *edge_columns.tolist()})
    spans = [
        AgeSpan(start_column, end_column, format_age_range(bin_edges[start_column], bin_edges[end_column]))
        for start_column, end_column in pairwise(boundary_columns)
    ]
    min_age_us = bin_edges[spans[-1].start_column]
    if not task.is_conversion and min_age_us > SECOND:  # the last bin is widened beyond the training events
        spans[-1] = spans[-1]._replace(description=f"over {format_duration_in_words(min_age_us)} ago")
    return spans


def format_duration_in_words(duration_us: int) -> str:
    """Format `duration_us` with an unabbreviated unit, such as "7 days"."""
    short_form = format_duration(duration_us)
    amount = short_form[:-1]
    unit_name = UNIT_NAMES[short_form[-1]]
    return f"1 {unit_name}" if amount == "1" else f"{amount} {unit_name}s"


def format_age_range(min_age_us: int, max_age_us: int) -> str:
    """Format the range from `min_age_us` to `max_age_us` as a phrase, such as "5 to 30 minutes ago"."""
    if max_age_us <= SECOND:
        return "at the latest click"
    max_age_text = format_duration_in_words(max_age_us)
    if min_age_us == 0:
        return f"in the last {max_age_text.removeprefix('1 ')}"
    if min_age_us <= SECOND:
        return f"up to {max_age_text} ago"
    min_age_text = format_duration_in_words(min_age_us)
    has_same_unit = format_duration(min_age_us)[-1] == format_duration(max_age_us)[-1]
    if has_same_unit:
        min_age_text = min_age_text.split()[0]
    return f"{min_age_text} to {max_age_text} ago"
