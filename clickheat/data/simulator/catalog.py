"""The items of the simulated shop. Each has a fixed price and an appeal that drifts from day to day."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import polars as pl

from clickheat.data.simulator.distributions import sample_bernoulli

CATEGORIES = ("audio", "books", "clothing", "garden", "kitchen", "shoes", "sport", "toys")
ITEMS_PER_CATEGORY = 50
ITEM_COUNT = len(CATEGORIES) * ITEMS_PER_CATEGORY
MEDIAN_PRICE = 35
TREND_AUTOCORRELATION = 0.9  # per day, which gives a half-life of about a week


@dataclass(frozen=True)
class SimulatedCatalog:
    """Item properties by item code. The codes of one category are consecutive."""

    price: np.ndarray  # (item_count,)
    appeal: np.ndarray  # (day_count, item_count)

    @classmethod
    def from_seed(cls, seed: int, day_count: int) -> Self:
        """Generate a catalog from `seed`. Appeal is a constant quality plus an AR(1) trend over `day_count` days."""
        rng = np.random.default_rng([seed, 0])
        price = np.ceil(rng.lognormal(np.log(MEDIAN_PRICE), 0.7, ITEM_COUNT)) - 0.01
        quality = rng.normal(0, 0.3, ITEM_COUNT)
        trend = rng.normal(0, 0.6, (day_count, ITEM_COUNT))
        noise_scale = np.sqrt(1 - TREND_AUTOCORRELATION**2)
        for day_index in range(1, day_count):
            trend[day_index] = TREND_AUTOCORRELATION * trend[day_index - 1] + noise_scale * trend[day_index]
        return cls(price, quality + trend)

    def sample_items(self, category_codes: np.ndarray, day_indices: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Return an item code for each pair of `category_codes` and `day_indices`.

        Two candidates are sampled, with a bias toward the low codes of the category, which are its best sellers.
        The candidate with the higher appeal on that day is more likely to be selected.
        """
        popularity_ranks = (rng.random((2, len(day_indices))) ** 2 * ITEMS_PER_CATEGORY).astype(int)
        first_codes, second_codes = category_codes * ITEMS_PER_CATEGORY + popularity_ranks
        appeal_difference = self.appeal[day_indices, first_codes] - self.appeal[day_indices, second_codes]
        return np.where(sample_bernoulli(appeal_difference, rng), first_codes, second_codes)


def make_item_ids() -> pl.Series:
    """Return the item ids, indexed by item code."""
    return pl.Series([f"sku-{1000 + item_code}" for item_code in range(ITEM_COUNT)])
