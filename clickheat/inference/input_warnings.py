"""Warn when the events give a run less information than it had in training."""

import numpy as np
import polars as pl

from clickheat.core.durations import DAY
from clickheat.core.progress import log
from clickheat.data.shards.shards import Shards
from clickheat.data.timeline.days import to_local_day
from clickheat.inference.storage import StoredRun

MIN_HISTORY_FRACTION = 0.8  # of the history that a typical training moment had
MAX_STATISTICS_AGE_DAYS = 7


def log_input_warnings(run: StoredRun, shards: Shards, cutoff_time: int | None = None) -> None:
    """Log what `shards` lacks for a score at `cutoff_time`, which defaults to the median event time."""
    if cutoff_time is None:
        cutoff_time = _find_median_time(shards.daily_volume)
    _warn_of_short_history(run, max(cutoff_time - shards.period.start, 0))
    if run.encoder.task.is_conversion:
        _warn_of_stale_statistics(run, cutoff_time)
    _warn_of_missing_columns(run, shards.metadata.table.columns)


def _find_median_time(daily_volume: pl.DataFrame) -> int:
    """Return the time of the last event on the day that contains the median event."""
    event_count = pl.col("events")
    return daily_volume.filter(event_count.cum_sum() > event_count.sum() // 2)["last"][0]


def _warn_of_short_history(run: StoredRun, history_duration: int) -> None:
    if history_duration < MIN_HISTORY_FRACTION * run.expected_history:
        log.warning(
            f"This run expects {run.expected_history / DAY:.1f} days of history before a moment, and was given "
            f"{history_duration / DAY:.1f}. Returning users may look new; pass the earlier events too."
        )


def _warn_of_stale_statistics(run: StoredRun, cutoff_time: int) -> None:
    active_days = run.item_stats.active_days
    if not len(active_days):
        return
    age_days = to_local_day(np.array([cutoff_time]), "UTC")[0] - active_days[-1]
    if age_days > MAX_STATISTICS_AGE_DAYS:
        log.warning(
            f"The latest item statistics are {age_days} days old. To update them, pass the events of all users from "
            "three days before the end of training on, or later ones with --update-statistics. Or retrain."
        )


def _warn_of_missing_columns(run: StoredRun, columns: list[str]) -> None:
    encoder = run.encoder
    expected_columns = [column.name for column in encoder.attributes.columns if column.source == "event"]
    # With a catalog, the category is looked up from the item.
    rows = encoder.renderer.rows
    expected_columns += [*rows.signal_keys, *rows.label_signal_keys] if encoder.catalog.table.is_empty() else ["item"]
    if missing_columns := [name for name in dict.fromkeys(expected_columns) if name not in columns]:
        log.warning(
            f"The run was trained with {', '.join(missing_columns)}, which these events lack. Scores are less accurate."
        )
