"""The outcomes of an outcome task by segment: the mean prediction now, and the mean label one horizon earlier."""

import numpy as np
import polars as pl

from clickheat.applications.segments.assignment import SegmentAssignment
from clickheat.applications.segments.outcomes import MIN_OUTCOME_USER_COUNT
from clickheat.applications.segments.segmentation import Segmentation
from clickheat.core.objectives import Objective
from clickheat.inference.run import Run


def count_task_outcomes(
    run: Run, segmentation: Segmentation, current: SegmentAssignment, previous: SegmentAssignment | None
) -> pl.DataFrame:
    """Return each segment's size and total prediction in `current`, and its size and total label in `previous`.

    Lapsed users get no prediction. `previous` is None if the labels cannot be computed from the events.
    """
    segment_count = segmentation.segment_count
    active_rows = np.flatnonzero(current.segment_numbers <= len(segmentation.centroids))
    predictions = np.full(len(current.examples), np.nan)
    predictions[active_rows] = run.predict(current.examples.take_rows(active_rows))
    counts = pl.DataFrame(
        {
            "segment": np.arange(1, segment_count + 1),
            "name": segmentation.names,
            "users": current.sum_by_segment(segment_count),
            "prediction_total": current.sum_by_segment(segment_count, predictions).astype(np.float64),
        }
    )
    if previous is None:
        return counts.with_columns(followed=pl.lit(None, pl.Int64), later_total=pl.lit(None, pl.Float64))
    windows = previous.examples.windows
    labels = run.task.compute_labels(previous.examples.timeline, windows.user_index, windows.cutoff_time)
    return counts.with_columns(
        followed=previous.sum_by_segment(segment_count),
        later_total=previous.sum_by_segment(segment_count, labels).astype(np.float64),
    )


def add_task_means(counts: pl.DataFrame, objective: Objective) -> pl.DataFrame:
    """Return the profile table, given the sum of the shards' results of `count_task_outcomes`."""
    later_total = pl.col("later_total")
    return counts.select(
        "segment",
        "name",
        "users",
        (pl.col("users") / pl.sum("users")).alias("share"),
        (pl.col("prediction_total") / pl.col("users")).fill_nan(None).alias(f"mean_{objective.score_column}"),
        "followed",
        later_total.cast(pl.Int64) if objective.is_classification else later_total.round(6),
        later_mean=pl.when(pl.col("followed") >= MIN_OUTCOME_USER_COUNT).then(later_total / pl.col("followed")),
    )
