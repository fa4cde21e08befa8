"""Tabular features computed from a fine heatmap's raw values. Each reduces a range of columns in one row."""

from bisect import bisect_left
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from clickheat.core.durations import parse_duration
from clickheat.core.kernels import compile_kernel
from clickheat.core.threads import map_slices
from clickheat.data.timeline.timeline import MomentWindows
from clickheat.heatmap.history import EventHistory
from clickheat.heatmap.layout import Layout
from clickheat.heatmap.renderer import Renderer
from clickheat.heatmap.rows import RowIndex

SUM, MAX, SESSION_MAX, SESSION_MEAN, PER_EVENT, EVENT_CODE = range(6)  # the reductions
BATCH_SIZE = 256  # heatmaps that stay in the CPU cache between rendering and reduction


class StatisticSpec(NamedTuple):
    """A `statistic` to compute for each of `input_names`, and the output column of the first result."""

    column_offset: int
    statistic: str
    input_names: tuple[str, ...]


def write_heatmap_statistics(
    specs: tuple[StatisticSpec, ...], renderer: Renderer, history: EventHistory, windows: MomentWindows, out: np.ndarray
) -> None:
    """Write the statistics in `specs` to their columns of `out`, which has shape (moments, features)."""
    plan = _build_plan(specs, renderer.layout, tuple(renderer.row_index), len(renderer.rows.event_names))

    def reduce_batch(moment_slice: slice) -> None:
        raw_values = renderer.render_raw_values(history, windows.take_rows(moment_slice))
        raw_values = np.ascontiguousarray(raw_values.swapaxes(1, 2))
        _reduce_heatmaps(raw_values, plan, renderer.row_index["all events so far"], out[moment_slice])

    map_slices(reduce_batch, len(out), BATCH_SIZE)


@lru_cache(maxsize=8)
def _build_plan(
    specs: tuple[StatisticSpec, ...], layout: Layout, row_names: tuple[str, ...], event_row_count: int
) -> np.ndarray:
    """Return (output column, reduction, heatmap row, begin column, end column) for each feature in `specs`."""
    row_index = RowIndex(row_names)
    plan = []
    for column_offset, statistic, input_names in specs:
        for output_column, name in enumerate(input_names, column_offset):
            if statistic == "event number":  # its input names are column labels
                plan.append((output_column, EVENT_CODE, event_row_count, layout.column_labels.index(name), 0))
            else:
                reduction, begin_column, end_column = _parse_statistic(statistic, layout)
                plan.append((output_column, reduction, row_index[name], begin_column, end_column))
    return np.array(plan, np.uint32).reshape(-1, 5)


def _parse_statistic(statistic: str, layout: Layout) -> tuple[int, int, int]:
    """Return the reduction of `statistic`, and the begin and end of the column range that it reduces."""
    bin_count = layout.bin_count
    last_click_column = bin_count  # the click panel follows the age bins

    def count_bins_within(age: str) -> int:
        return min(bisect_left(layout.bin_edges, parse_duration(age)), bin_count)

    match statistic.split():
        case ["within", age]:
            return SUM, count_bins_within(age) - 1, count_bins_within(age)
        case ["all", "history"]:
            return SUM, bin_count - 1, bin_count
        case ["sum", "within", age]:
            return SUM, 0, count_bins_within(age)
        case ["sum"]:
            return SUM, 0, bin_count
        case ["max"]:
            return MAX, 0, bin_count
        case ["last", "click"]:
            return SUM, last_click_column, last_click_column + 1
        case [lag, "back"]:
            click_column = last_click_column + int(lag)
            return SUM, click_column, click_column + 1
        case ["session", "max"]:
            return SESSION_MAX, last_click_column, layout.column_count
        case ["session", "mean"]:
            return SESSION_MEAN, last_click_column, layout.column_count
        case ["per", "event", *_]:
            return PER_EVENT, last_click_column, last_click_column + 1
    raise KeyError(statistic)


@compile_kernel(error_model="numpy")
def _reduce_heatmaps(raw_values: np.ndarray, plan: np.ndarray, session_row: int, out: np.ndarray) -> None:
    """Apply `plan` to `raw_values`, which has shape (moments, columns, rows), and write the results to `out`.

    `session_row` holds the open session's cumulative event count, so it is positive in that session's click columns.
    """
    for moment_index in range(len(raw_values)):
        for feature_index in range(len(plan)):
            reduction = plan[feature_index, 1]
            row = plan[feature_index, 2]
            begin_column = plan[feature_index, 3]
            end_column = plan[feature_index, 4]
            value = np.float32(0)
            if reduction == SUM:
                for column in range(begin_column, end_column):
                    value += raw_values[moment_index, column, row]
            elif reduction == MAX:
                value = raw_values[moment_index, begin_column, row]
                for column in range(begin_column, end_column):
                    value = max(value, raw_values[moment_index, column, row])
            elif reduction == SESSION_MAX:
                value = np.float32(-np.inf)
                for column in range(begin_column, end_column):
                    in_session = np.float32(raw_values[moment_index, column, session_row] > 0)
                    value = max(value, raw_values[moment_index, column, row] * in_session)
            elif reduction == SESSION_MEAN:
                click_count = np.float32(0)
                for column in range(begin_column, end_column):
                    in_session = np.float32(raw_values[moment_index, column, session_row] > 0)
                    value += raw_values[moment_index, column, row] * in_session
                    click_count += in_session
                value /= click_count + np.float32(1e-6)
            elif reduction == PER_EVENT:
                session_event_count = raw_values[moment_index, begin_column, session_row]
                value = raw_values[moment_index, begin_column, row] / (session_event_count + np.float32(1))
            else:  # EVENT_CODE: the sum of the 1-based rows of the click's events; `row` is the event row count
                for event_row in range(row):
                    value += raw_values[moment_index, begin_column, event_row] * np.float32(event_row + 1)
            out[moment_index, plan[feature_index, 0]] = value
