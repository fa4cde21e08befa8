"""The rows of a label table that a run was fitted on. Their times do not identify them if the split is by user."""

import hashlib
from dataclasses import dataclass
from typing import Self

import numpy as np
import polars as pl

from clickheat.data.timeline.factorization import factorize


@dataclass(frozen=True)
class TrainedMoments:
    """`user_hash`, `time` and `label_time` of each moment, sorted in that order. No id or label is stored."""

    table: pl.DataFrame

    @classmethod
    def from_moments(cls, moments: pl.DataFrame) -> Self:
        """Record the label table `moments`."""
        table = moments.select(_hash_user_ids(moments["user"]), "time", "label_time")
        return cls(table.sort("user_hash", "time"))

    @property
    def end_time(self) -> int:
        """The time of the latest moment."""
        return int(self.table["time"].to_physical().to_numpy().max())

    def compute_overlap_mask(self, moments: pl.DataFrame) -> pl.Series:
        """Return whether each of `moments` is a recorded one, or lies between one and its `label_time`."""
        windows = self.table.with_columns(pl.col("label_time").cum_max().over("user_hash"), trained_time="time")
        queries = moments.select(_hash_user_ids(moments["user"]), "time").with_row_index().sort("time")
        matches = queries.join_asof(windows, on="time", by="user_hash", check_sortedness=False).sort("index")
        overlaps = (pl.col("time") == pl.col("trained_time")) | (pl.col("time") < pl.col("label_time"))
        return matches.select(overlaps.fill_null(False)).to_series()


def _hash_user_ids(user_ids: pl.Series) -> pl.Series:
    distinct_ids, codes = factorize(user_ids, sort=False)
    digests = b"".join(hashlib.blake2b(user_id.encode(), digest_size=8).digest() for user_id in distinct_ids.to_list())
    return pl.Series("user_hash", np.frombuffer(digests, "<u8")[codes])
