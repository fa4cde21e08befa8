"""The trendiness measures of an item on a day, computed over a window of the preceding calendar days.

| ct  | The fraction of the item's views that were in converting sessions   |
| mbt | The same fraction over its view, cart, wishlist and review events   |
| pop | The count of its positive reviews minus that of its negative ones   |
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np
import polars as pl
from scipy.stats import binom, false_discovery_control

from clickheat.data.timeline.factorization import find_indices
from clickheat.data.timeline.item_counts import IndexedCounts, compute_window_sums, index_counts

WINDOW_LENGTHS = (2, 3, 4, 5, 6)  # in days
MEASURE_COLUMNS = ("ct", "mbt", "pop")
EVENT_COUNT_COLUMNS = ("views", "views_bought", "actions", "actions_bought", "visits", "visits_bought")
COUNT_COLUMNS = (*EVENT_COUNT_COLUMNS, "positive", "negative")
MAX_TRENDING_ITEMS = 20
FALSE_DISCOVERY_RATE = 0.05
CHUNK_ROW_COUNT = 1_000_000


@dataclass(frozen=True)
class ItemTrends:
    """The daily counts of each item, from which the measures are computed for any day and window."""

    item_ids: pl.Series  # the timeline's items, followed by those that occur only in unsampled events or in reviews
    daily_counts: IndexedCounts  # of COUNT_COLUMNS
    has_reviews: bool

    @classmethod
    def from_daily_counts(cls, daily_counts: pl.DataFrame, item_ids: pl.Series, reviews: pl.DataFrame | None) -> Self:
        """Index the results of `compute_daily_counts` and `read_reviews`, preserving the codes of `item_ids`."""
        counts = daily_counts.select("item", "day", *EVENT_COUNT_COLUMNS)
        counts = counts.filter(pl.max_horizontal("actions", "visits") > 0)
        if reviews is None:
            counts = counts.with_columns(positive=pl.lit(0, pl.UInt8), negative=pl.lit(0, pl.UInt8))
        else:
            # IndexedCounts is unsigned, so `pop` is stored as its positive and negative parts.
            pop = pl.col("pop")
            review_counts = reviews.select("item", "day", positive=pop.clip(0), negative=(-pop).clip(0))
            counts = pl.concat([counts, review_counts], how="diagonal_relaxed").fill_null(0)
        item_ids = pl.concat([item_ids, counts["item"].unique().sort()]).unique(maintain_order=True)
        item_codes = find_indices(counts["item"], item_ids)
        indexed_counts = index_counts(item_codes, counts["day"].to_numpy(), counts.select(COUNT_COLUMNS), len(item_ids))
        return cls(item_ids, indexed_counts, has_reviews=reviews is not None)

    def compute_measures(self, item_codes: np.ndarray, days: np.ndarray, window_length: int) -> pl.DataFrame:
        """Return `COUNT_COLUMNS` and `MEASURE_COLUMNS` for each pair of `item_codes` and `days`.

        A fraction is null if its denominator is 0, and `pop` is null without reviews.
        """
        window_sums = compute_window_sums(self.daily_counts, item_codes, days, window_length)
        counts = pl.DataFrame(dict(zip(COUNT_COLUMNS, window_sums, strict=True))).cast(pl.Int32)
        return counts.with_columns(
            ct=(pl.col("views_bought") / pl.col("views")).fill_nan(None),
            mbt=(pl.col("actions_bought") / pl.col("actions")).fill_nan(None),
            pop=pl.col("positive") - pl.col("negative") if self.has_reviews else pl.lit(None, pl.Int32),
        )

    def iter_table_chunks(self, first_day: int, last_day: int) -> Iterator[pl.DataFrame]:
        """Yield `items.parquet` in chunks: a row for each day, item and window that contains an event or a review."""
        active_days = self.daily_counts.day
        item_codes = np.repeat(np.arange(len(self.item_ids), dtype=np.int32), np.diff(self.daily_counts.item_offsets))
        same_item_mask = np.diff(item_codes, append=-1) == 0
        next_active_days = np.where(same_item_mask, np.roll(active_days, -1), last_day).clip(max=last_day)
        start_day = pl.max_horizontal(pl.col("day") + 1, first_day)
        output_days = pl.int_ranges(start_day, "end_day", dtype=pl.Int32)
        for window_length in WINDOW_LENGTHS:
            # An active day produces rows for the next `window_length` days. To avoid duplicates, they end at the
            # item's next active day.
            end_days = np.minimum(active_days + window_length, next_active_days) + 1
            day_ranges = pl.DataFrame({"item": item_codes, "day": active_days, "end_day": end_days})
            for offset in range(0, max(len(day_ranges), 1), CHUNK_ROW_COUNT):
                chunk = day_ranges.slice(offset, CHUNK_ROW_COUNT)
                keys = chunk.select("item", day=output_days).explode("day").drop_nulls()
                measures = self.compute_measures(keys["item"].to_numpy(), keys["day"].to_numpy(), window_length)
                yield measures.select(
                    keys["day"].cast(pl.Date),
                    self.item_ids.gather(keys["item"]).alias("item"),
                    pl.lit(window_length, pl.Int32).alias("window"),
                    *MEASURE_COLUMNS,
                )

    def find_trending_items(self, day: int) -> pl.DataFrame:
        """Return the top items with an above-average conversion rate in the longest window before `day`.

        Items are ranked by the p-value of a binomial test, because MBT would rank first every item with a single,
        converting session. `beyond_chance` marks significance at `FALSE_DISCOVERY_RATE` over all items.
        """
        item_codes = np.arange(len(self.item_ids), dtype=np.int32)
        days = np.full(len(self.item_ids), day, np.int32)
        latest_mbt = self.compute_measures(item_codes, days, min(WINDOW_LENGTHS))["mbt"]
        items = self.compute_measures(item_codes, days, max(WINDOW_LENGTHS))
        items = items.with_columns(item=self.item_ids, latest_mbt=latest_mbt).filter(pl.col("visits") > 0)

        session_counts = items["visits"].to_numpy()
        conversion_counts = items["visits_bought"].to_numpy()
        baseline_rate = conversion_counts.sum() / max(session_counts.sum(), 1)
        p_values = binom.sf(conversion_counts - 1, session_counts, baseline_rate)
        significant_mask = false_discovery_control(p_values) <= FALSE_DISCOVERY_RATE
        items = items.with_columns(p_value=p_values, beyond_chance=significant_mask)

        above_baseline_mask = conversion_counts > baseline_rate * session_counts
        top_items = items.filter(above_baseline_mask).sort("p_value", "item").head(MAX_TRENDING_ITEMS)
        return top_items.select(
            "item", "ct", "mbt", "latest_mbt", "pop", "beyond_chance", sessions="visits", buying="visits_bought"
        )
