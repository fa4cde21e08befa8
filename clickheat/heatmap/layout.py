"""A layout defines the rows and columns of a heatmap and fills its cells. The most recent column is on the left."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from clickheat.core.durations import format_duration
from clickheat.data.timeline.timeline import MomentWindows
from clickheat.heatmap.history import EventHistory
from clickheat.heatmap.rows import RowSchema

MOMENTS_PER_CHUNK = 1024  # the unit of work of one rendering thread


class IntensityScales(NamedTuple):
    """The parameters of intensity = 1 + slope * (log2 |value| - log_min). Both have the shape (rows, columns)."""

    log_min: np.ndarray
    slope: np.ndarray


@dataclass(frozen=True)
class Layout(ABC):
    """The columns of a heatmap: a clock panel of age bins, optionally followed by a panel of the latest clicks."""

    name: ClassVar[str]
    counts_only: ClassVar[bool]  # whether it renders exact event counts and no rows that are derived from them

    lookback: int  # in microseconds
    bin_edges: tuple[int, ...]  # event ages in microseconds; each bin includes its lower edge only
    click_count: int = 0  # the number of columns in the click panel

    @property
    def history_us(self) -> int:
        """The age at which an event leaves the heatmap."""
        return self.bin_edges[-1]

    @property
    def bin_count(self) -> int:
        """The number of columns in the clock panel."""
        return len(self.bin_edges) - 1

    @property
    def column_count(self) -> int:
        """The number of columns in both panels."""
        return self.bin_count + self.click_count

    @property
    def panels(self) -> dict[str, slice]:
        """The columns of each non-empty panel. The keys are input names of stored ONNX graphs."""
        panels = {"clock": slice(0, self.bin_count), "clicks": slice(self.bin_count, self.column_count)}
        return {name: columns for name, columns in panels.items() if columns.stop > columns.start}

    @property
    def column_labels(self) -> list[str]:
        """The display label of each column."""
        bin_labels = [
            f"{format_duration(min_age)} to {format_duration(max_age)}" for min_age, max_age in pairwise(self.bin_edges)
        ]
        click_labels = [f"{offset} back" if offset else "last click" for offset in range(self.click_count)]
        return bin_labels + click_labels

    def with_history(self, min_history_us: int) -> Self:
        """Return the layout with its last bin extended to `min_history_us`.

        A layout that has no bin for events older than the lookback is returned unchanged.
        """
        if self.history_us <= self.lookback:
            return self
        return replace(self, bin_edges=(*self.bin_edges[:-1], max(self.history_us, min_history_us)))

    def to_json(self) -> dict[str, Any]:
        """Return the JSON object that is stored in model.json and layout.json."""
        return {"name": self.name, "lookback": self.lookback, "edges": self.bin_edges, "clicks": self.click_count}

    @classmethod
    def from_json(cls, json_data: dict[str, Any]) -> Self:
        """Restore an instance from the result of `to_json`."""
        return cls(lookback=json_data["lookback"], bin_edges=tuple(json_data["edges"]), click_count=json_data["clicks"])

    @abstractmethod
    def list_row_names(self, schema: RowSchema) -> list[str]:
        """Return the name of each row that `fill_heatmaps` produces for `schema`, from top to bottom."""

    @abstractmethod
    def fill_heatmaps(
        self, schema: RowSchema, history: EventHistory, windows: MomentWindows, scales: IntensityScales | None
    ) -> np.ndarray:
        """Return an array of (moments, rows, columns): uint8 intensities, or float32 raw values if `scales` is None."""
