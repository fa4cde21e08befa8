"""How the labels of earlier moments relate to the items and categories of those moments' latest clicks."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import polars as pl

from clickheat.core.objectives import find_positives
from clickheat.data.timeline.days import to_local_day
from clickheat.data.timeline.factorization import factorize, find_indices
from clickheat.data.timeline.timeline import STATISTICS_KEYS, Timeline

SIGNAL_NAMES = ("label count", "label odds")
# The prior shrinks the odds of a rare id towards those of all ids. It has at least this many moments, and rare labels.
PRIOR_MOMENT_COUNT = 30
PRIOR_RARE_LABEL_COUNT = 3
DAYS_PER_CODE = 2**32  # combines an id's code and a day into one sort key


@dataclass(frozen=True)
class ItemLabelCounts:
    """For each `key`, `id` and `day`: the number of labels that became known (`count`), and of `positive` ones."""

    table: pl.DataFrame

    @classmethod
    def from_moments(cls, timeline: Timeline, moments: pl.DataFrame) -> Self:
        """Count the label table `moments`. Of the moments that follow the same click, only the first counts."""
        is_positive = find_positives(moments["label"].to_numpy())
        day = to_local_day(moments["label_time"].to_physical().to_numpy(), timeline.timezone)
        user_index = moments["user_index"].to_numpy()
        end = timeline.locate_windows(user_index, moments["time"].to_physical().to_numpy(), history_us=0).end
        click_index = np.cumsum(timeline.click_start_mask)
        clicks = pl.DataFrame({"click": click_index[end - 1], "day": day, "positive": is_positive})
        clicks = clicks.filter(end > timeline.user_offsets[user_index]).filter(pl.col("click").is_first_distinct())

        tables = []
        for key in STATISTICS_KEYS:
            ids, id_codes = timeline.get_ids_and_codes(key)
            events = pl.DataFrame({"click": click_index, "code": id_codes}).filter(pl.col("code") >= 0).unique()
            counts = events.join(clicks, "click").group_by("code", "day").agg(pl.sum("positive"), count=pl.len())
            tables.append(counts.select("day", "count", "positive", key=pl.lit(key), id=ids.gather(counts["code"])))
        return cls(pl.concat(tables).sort("key", "id", "day"))

    def compute_signals(self, timeline: Timeline, key: str) -> np.ndarray:
        """Return float32 (events, SIGNAL_NAMES) for `key`, from the labels that were known before each event's day.

        The odds are relative to those of all ids. Both signals are 0 for an event without an id.
        """
        table = self.table.filter(key=key)
        counted_ids, row_codes = factorize(table["id"], sort=False)
        ids, id_codes = timeline.get_ids_and_codes(key)
        event_codes = np.append(find_indices(ids, counted_ids), -1)[id_codes]
        event_days = to_local_day(timeline.time, timeline.timezone)

        counts = table.select("count", "positive").to_numpy().astype(np.float64)
        row_days = table["day"].to_numpy()
        count, positive = _sum_earlier_rows(counts, row_codes, row_days, event_codes, event_days)
        total_count, total_positive = _sum_earlier_rows(counts, 0 * row_codes, row_days, 0 * event_codes, event_days)
        prior_rate = (total_positive + 1) / (total_count + 2)
        prior_count = np.maximum(PRIOR_RARE_LABEL_COUNT / np.minimum(prior_rate, 1 - prior_rate), PRIOR_MOMENT_COUNT)
        rate = (positive + prior_count * prior_rate) / (count + prior_count)
        odds_ratio = rate / (1 - rate) * (1 - prior_rate) / prior_rate
        return (np.column_stack([1 + count, odds_ratio]) * (id_codes >= 0)[:, None]).astype(np.float32)


def _sum_earlier_rows(
    values: np.ndarray, row_codes: np.ndarray, row_days: np.ndarray, codes: np.ndarray, days: np.ndarray
) -> np.ndarray:
    """Return the sums of `values` over the rows that have each of `codes` and precede its day, as (columns, codes)."""
    row_keys = row_codes.astype(np.int64) * DAYS_PER_CODE + row_days
    row_order = np.argsort(row_keys, kind="stable")
    sorted_keys = row_keys[row_order]
    running_sums = np.vstack([np.zeros(values.shape[1]), np.cumsum(values[row_order], axis=0)])
    code_keys = codes.astype(np.int64) * DAYS_PER_CODE
    begin = np.searchsorted(sorted_keys, code_keys - DAYS_PER_CODE // 2)
    end = np.searchsorted(sorted_keys, code_keys + days)
    return (running_sums[end] - running_sums[begin]).T
