"""Convert epochs that count in a local time zone to UTC, by the UTC times at which the vendor received the events.

The raw exports of Mixpanel projects created before 2023 have such epochs.
"""

from collections import Counter

import polars as pl

from clickheat.core.durations import HOUR, MINUTE
from clickheat.data.ingest.parsing.decisions import ParsingDecisions

OFFSET_STEP_US = 15 * MINUTE  # every UTC offset is a multiple of this
MAX_OFFSET_US = 14 * HOUR
MAX_DELIVERY_DELAY_US = MINUTE


def convert_local_epochs(
    times: pl.Series, received_times_ms: pl.Series, decisions: ParsingDecisions, default_shift_us: int
) -> pl.Series:
    """Return `times` in UTC. They are shifted if most were received a whole UTC offset before or after they occurred.

    `default_shift_us` applies if the rows do not determine a shift.
    """
    delay_us = (received_times_ms * 1000 - times.to_physical()).round()
    row_shifts_us = (delay_us / OFFSET_STEP_US).round() * OFFSET_STEP_US
    is_offset = ((delay_us - row_shifts_us).abs() <= MAX_DELIVERY_DELAY_US) & (row_shifts_us.abs() <= MAX_OFFSET_US)
    row_shifts_us = pl.select(pl.when(is_offset).then(row_shifts_us).cast(pl.Int64)).to_series()

    # A row with any other delay counts as evidence against a shift.
    shift_counts = row_shifts_us.filter(delay_us.is_not_null()).fill_null(0).cast(pl.String).value_counts()
    outcome = decisions.resolve_decision("epoch_shift", Counter(dict(shift_counts.rows())))
    shift_us = int(outcome or default_shift_us)
    if not shift_us:
        return times
    is_same_zone = (row_shifts_us - shift_us).abs().is_in([0, HOUR])  # daylight saving time changes the offset
    shifts_us = pl.select(pl.when(is_same_zone).then(row_shifts_us).otherwise(shift_us)).to_series()
    return (times.to_physical() + shifts_us).cast(times.dtype)
