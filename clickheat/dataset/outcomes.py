"""The secondary outcomes of daily examples, from which churn and revenue are forecast."""

from dataclasses import replace

import numpy as np

from clickheat.dataset.examples import Examples
from clickheat.tasks.daily_conversion import DailyConversion


def find_returns(examples: Examples) -> np.ndarray:
    """Return whether the user of each moment has any event within the horizon."""
    return _get_daily_task(examples).find_returns(examples.timeline, examples.windows)


def label_returns(examples: Examples) -> Examples:
    """Return `examples` with `find_returns` as their label."""
    return replace(examples, label_table=examples.moments.with_columns(label=find_returns(examples)))


def measure_spend(examples: Examples) -> np.ndarray:
    """Return the total value that the user of each moment purchases within the horizon."""
    return _get_daily_task(examples).measure_spend(examples.timeline, examples.windows)


def _get_daily_task(examples: Examples) -> DailyConversion:
    task = examples.encoder.task
    assert isinstance(task, DailyConversion), "only daily examples have these outcomes"
    return task
