"""The outcomes of a conversion task in the week after a cutoff time: returns, purchases and spend."""

import numpy as np
import polars as pl

from clickheat.applications.segments.assignment import SegmentAssignment
from clickheat.applications.segments.segmentation import Segmentation
from clickheat.core.durations import DAY
from clickheat.data.timeline.timeline import NEVER, PURCHASE, Timeline
from clickheat.tasks.daily_conversion import is_priced_purchase

WEEK = 7 * DAY
MIN_OUTCOME_USER_COUNT = 20  # a segment with fewer users gets null rates of later outcomes


def compute_next_week_outcomes(timeline: Timeline, start_us: int) -> pl.DataFrame:
    """Return `returned`, `bought` and `spent` in the week after `start_us`, with one row per user index.

    `spent` is null if no purchase in `timeline` has a value.
    """

    def sum_by_user(event_mask: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
        return np.bincount(timeline.user_index[event_mask], weights, len(timeline.user_ids))

    week_mask = (timeline.time > start_us) & (timeline.time <= start_us + WEEK)
    purchase_mask = week_mask & (timeline.role_code == PURCHASE)
    outcomes = pl.DataFrame({"returned": sum_by_user(week_mask) > 0, "bought": sum_by_user(purchase_mask) > 0})

    priced_mask = is_priced_purchase(timeline)
    if not priced_mask.any():
        return outcomes.with_columns(spent=pl.lit(None, pl.Float64))
    spend_mask = week_mask & priced_mask
    spend = sum_by_user(spend_mask, timeline.value[spend_mask])
    return outcomes.with_columns(spent=pl.Series(spend).cast(pl.Float64))


def count_conversion_outcomes(
    segmentation: Segmentation, current: SegmentAssignment, previous: SegmentAssignment, week_start_us: int
) -> pl.DataFrame:
    """Return each segment's size in `current`, and the outcomes after `week_start_us` of its members in `previous`."""
    segment_count = segmentation.segment_count
    timeline = current.examples.timeline
    last_event_indices = timeline.user_offsets[current.examples.windows.user_index + 1] - 1
    last_session_indices = timeline.sessions.index_by_event[last_event_indices]
    converted_mask = timeline.sessions.purchase_time[last_session_indices] != NEVER

    all_outcomes = compute_next_week_outcomes(timeline, week_start_us)
    has_spend = not all_outcomes["spent"].has_nulls()
    outcomes = all_outcomes[previous.examples.windows.user_index]
    return pl.DataFrame(
        {
            "segment": np.arange(1, segment_count + 1),
            "name": segmentation.names,
            "visitors": current.sum_by_segment(segment_count),
            "converted": current.sum_by_segment(segment_count, converted_mask).astype(np.int64),
            "followed": previous.sum_by_segment(segment_count),
            "returned_later": previous.sum_by_segment(segment_count, outcomes["returned"]).astype(np.int64),
            "converted_later": previous.sum_by_segment(segment_count, outcomes["bought"]).astype(np.int64),
            "spent_later": previous.sum_by_segment(segment_count, outcomes["spent"]) if has_spend else None,
        },
        schema_overrides={"spent_later": pl.Float64},
    )


def add_conversion_rates(counts: pl.DataFrame) -> pl.DataFrame:
    """Return the profile table, given the sum of the shards' results of `count_conversion_outcomes`."""

    def divide_by_outcome_user_count(column: str) -> pl.Expr:
        return pl.when(pl.col("followed") >= MIN_OUTCOME_USER_COUNT).then(pl.col(column) / pl.col("followed"))

    table = counts.with_columns(pl.col("spent_later").round(2))
    user_fractions = table["visitors"] / table["visitors"].sum()
    table.insert_column(table.get_column_index("visitors") + 1, user_fractions.alias("share"))
    return table.with_columns(
        conversion_rate=(pl.col("converted") / pl.col("visitors")).fill_nan(None),
        later_return_rate=divide_by_outcome_user_count("returned_later"),
        later_conversion_rate=divide_by_outcome_user_count("converted_later"),
        later_spend=divide_by_outcome_user_count("spent_later"),
    )
