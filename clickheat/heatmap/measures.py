"""Measures: user-defined rows whose cells hold the sum or the maximum of a numeric event column.

>>> parse_measures("scroll:max, discount:sum")
['max of scroll', 'sum of discount']
"""

from collections.abc import Sequence

import numpy as np
import polars as pl

from clickheat.core.errors import ClickheatError
from clickheat.core.kernels import compile_kernel
from clickheat.data.timeline.timeline import MAX_VALUE, Timeline
from clickheat.heatmap.history import EventHistory

# This measure is added by default if the vendor reports how long a page was in focus.
ENGAGEMENT_MEASURE = "sum of engagement"
AGGREGATIONS = ("sum", "max")
MAX_MEASURES = 32


def parse_measures(text: str | None) -> list[str]:
    """Parse `text`, the value of `--measures`, into distinct row names."""
    measures = []
    for entry in text.split(",") if text else []:
        column, _, aggregation = entry.rpartition(":")
        column = column.strip()
        aggregation = aggregation.strip().lower()
        if not column or aggregation not in AGGREGATIONS:
            raise ClickheatError(
                f"Cannot parse --measures {text!r}. Pass COLUMN:sum or COLUMN:max entries, separated by commas."
            )
        measures.append(f"{aggregation} of {column}")
    if len(measures) > MAX_MEASURES:
        raise ClickheatError(f"--measures has {len(measures)} entries. Pass at most {MAX_MEASURES}.")
    return list(dict.fromkeys(measures))


def get_measure_column(measure: str) -> str:
    """Return the name of the event column that `measure` aggregates."""
    return measure.partition(" of ")[2]


def compute_maximum_mask(measures: Sequence[str]) -> np.ndarray:
    """Return a mask over `measures` that is true for a maximum and false for a sum."""
    return np.array([measure.startswith("max") for measure in measures], bool)


def validate_measures(measures: list[str], events: pl.DataFrame) -> None:
    """Raise ClickheatError if the column of one of the `measures` is missing from `events` or is not numeric."""
    for column in map(get_measure_column, measures):
        if column not in events.columns or not events[column].dtype.is_numeric():
            raise ClickheatError(
                f"--measures needs numbers in the column {column!r}, but it is missing, empty or contains text. "
                "Name a numeric column."
            )


def extract_measure_values(measures: list[str], events: pl.DataFrame, timeline: Timeline) -> np.ndarray:
    """Return a float32 array of (timeline events, `measures`), with NaN for missing values.

    `events` is the table that `timeline.source_row` indexes.
    """
    values = np.full((len(timeline.time), len(measures)), np.nan, np.float32)
    for measure_index, column in enumerate(map(get_measure_column, measures)):
        if column == "value":
            values[:, measure_index] = timeline.value
        elif column in events.columns:
            column_values = events[column].cast(pl.Float32, strict=False).to_numpy()
            values[:, measure_index] = column_values[timeline.source_row]
    return values


@compile_kernel()
def fill_measures(
    history: EventHistory,
    cutoff_time: int,
    begin: int,
    end: int,
    bin_edges: np.ndarray,
    maximum_mask: np.ndarray,
    grid: np.ndarray,
) -> None:
    """Aggregate the events `begin:end` into `grid`, one moment's array of (measures, columns).

    Any columns of `grid` after the age bins are the click panel.
    """
    bin_count = len(bin_edges) - 1
    for row, is_maximum in enumerate(maximum_mask):
        bin_index = 0
        click_column = bin_count
        # A cell's first value overwrites the initial zero, which would otherwise hide a negative maximum.
        last_written_bin = -1
        last_written_click = -1
        for event_index in range(end - 1, begin - 1, -1):
            while bin_index < bin_count and cutoff_time - history.time[event_index] >= bin_edges[bin_index + 1]:
                bin_index += 1
            if bin_index == bin_count:
                break
            if event_index < end - 1 and history.time[event_index] < history.time[event_index + 1]:
                click_column += 1
            value = history.measures[event_index, row]
            if not abs(value) < MAX_VALUE:  # also skips NaN
                continue
            if bin_index == last_written_bin:
                grid[row, bin_index] = _aggregate_values(grid[row, bin_index], value, is_maximum)
            else:
                grid[row, bin_index] = value
            if click_column < grid.shape[1]:
                if click_column == last_written_click:
                    grid[row, click_column] = _aggregate_values(grid[row, click_column], value, is_maximum)
                else:
                    grid[row, click_column] = value
            last_written_bin = bin_index
            last_written_click = click_column


@compile_kernel()
def _aggregate_values(accumulated_value: float, value: float, is_maximum: bool) -> float:
    return max(accumulated_value, value) if is_maximum else accumulated_value + value
