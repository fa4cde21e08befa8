"""The predictions, metrics and top losses that a run stores for its held-out moments. They precede any refit."""

import io
import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import polars as pl

from clickheat.core.files import write_json, write_table
from clickheat.data.ingest.privacy import pseudonymize_ids

MOMENT_COLUMNS = ("user", "time", "label", "split", "session", "step", "carted", "returning")
AGE_COLUMN = "last_event_age"  # null if the model reads no event; the predictions of a conversion task lack it
RESERVED_COLUMNS = (
    *MOMENT_COLUMNS,
    AGE_COLUMN,
    "probability",
    "prediction",
    "loss",
    "index",
)  # a model's name must differ from these
MAX_TOP_LOSS_COUNT = 48  # top losses stored for each combination of `label`, `returning` and `step`


@dataclass(frozen=True)
class HeldOutResults:
    """The results of every compared model on the same held-out moments."""

    predictions: pl.DataFrame  # MOMENT_COLUMNS, a column per model, and the selected model's as its score column
    metrics: dict[str, dict[str, Any]]  # model name -> scorecard
    top_losses: pl.DataFrame  # rows of `predictions` with their `loss`, at most one per user, by descending loss
    compressed_heatmaps: bytes  # the heatmaps of `top_losses`, from `compress_heatmaps`

    @cached_property
    def heatmaps(self) -> np.ndarray:
        """The heatmap of each row of `top_losses`, with shape (moments, rows, columns)."""
        return np.load(io.BytesIO(self.compressed_heatmaps))["pictures"]

    def save(self, directory: Path) -> None:
        """Write the results to the run `directory`."""
        write_table(_pseudonymize_users(self.predictions), directory / "predictions.parquet")
        write_json(self.metrics, directory / "metrics.json")
        write_table(_pseudonymize_users(self.top_losses), directory / "worst.parquet")
        (directory / "worst.npz").write_bytes(self.compressed_heatmaps)

    @classmethod
    def load(cls, directory: Path, compressed_heatmaps: bytes) -> Self:
        """Read the files that `save` wrote to `directory`. `compressed_heatmaps` is the content of worst.npz."""
        return cls(
            predictions=pl.read_parquet(directory / "predictions.parquet", glob=False),
            metrics=json.loads((directory / "metrics.json").read_text(encoding="utf-8")),
            top_losses=pl.read_parquet(directory / "worst.parquet", glob=False),
            compressed_heatmaps=compressed_heatmaps,
        )


def _pseudonymize_users(table: pl.DataFrame) -> pl.DataFrame:
    """Pseudonymize the `user` column, which has raw ids if it was loaded from format 1 or from a copy of that."""
    return table.with_columns(pseudonymize_ids(table["user"]))


def compress_heatmaps(heatmaps: np.ndarray) -> bytes:
    """Return `heatmaps` in the format of worst.npz."""
    buffer = io.BytesIO()
    np.savez_compressed(buffer, pictures=heatmaps)
    return buffer.getvalue()
