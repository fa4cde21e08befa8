"""The category of each item in the training events, used for later events that have an item but no category."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import polars as pl

from clickheat.data.timeline.factorization import factorize
from clickheat.data.timeline.timeline import Timeline


@dataclass(frozen=True)
class ItemCatalog:
    """A mapping from item id to category id."""

    table: pl.DataFrame  # columns `item` and `category`

    @classmethod
    def from_timeline(cls, timeline: Timeline) -> Self:
        """Collect the items whose events in `timeline` all have the same category.

        Other items are omitted, so that `fill_categories` never changes a training event.
        """
        code_pairs = pl.DataFrame({"item": timeline.item_code, "category": timeline.category_code}).unique()
        has_both_codes = pl.min_horizontal("item", "category") >= 0
        code_pairs = code_pairs.filter(pl.col("item").is_unique(), has_both_codes).sort("item")
        item_ids = timeline.item_ids.gather(code_pairs["item"])
        category_ids = timeline.category_ids.gather(code_pairs["category"])
        return cls(pl.DataFrame({"item": item_ids, "category": category_ids}))

    @cached_property
    def _category_by_item(self) -> dict[str, str]:
        return dict(self.table.iter_rows())

    def fill_categories(self, timeline: Timeline) -> Timeline:
        """Return `timeline` with each missing category replaced by the category of the event's item."""
        missing_indices = np.flatnonzero((timeline.category_code < 0) & (timeline.item_code >= 0))
        if self.table.is_empty() or not len(missing_indices):
            return timeline
        item_categories = [self._category_by_item.get(item_id) for item_id in timeline.item_ids.to_list()]
        category_ids, codes = factorize(pl.concat([pl.Series(item_categories, dtype=pl.String), timeline.category_ids]))
        code_by_item = codes[: len(item_categories)]
        code_by_old_code = np.append(codes[len(item_categories) :], np.int32(-1))  # the last entry maps -1 to itself
        category_code = code_by_old_code[timeline.category_code]
        category_code[missing_indices] = code_by_item[timeline.item_code[missing_indices]]
        return replace(timeline, category_ids=category_ids, category_code=category_code)
