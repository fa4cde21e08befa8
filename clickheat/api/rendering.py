"""`render`: heatmaps as an array, or as a directory of arrays and images."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import polars as pl

from clickheat.api.common import open_optional_directory, parse_options
from clickheat.api.configuration import MomentsOption, RenderConfig
from clickheat.core.configuration import Settings
from clickheat.core.errors import ClickheatError
from clickheat.core.files import resolve_local_path
from clickheat.data.ingest.events import Source
from clickheat.data.ingest.side_tables import read_moments
from clickheat.data.shards.shards import open_shards
from clickheat.dataset.heatmap_writer import render_in_memory, write_heatmaps
from clickheat.dataset.render_plan import plan_rendering
from clickheat.dataset.rendered import write_description
from clickheat.dataset.settings import get_task, make_read_plan

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True, repr=False)
class Heatmaps:
    """The result of `render`, with the labels of its rows and columns."""

    values: np.ndarray  # (moments, rows, columns): float32 if raw, else uint8 intensities with 0 for empty
    rows: list[str]
    columns: list[str]
    table: pl.DataFrame

    @property
    def moments(self) -> "pd.DataFrame":
        """`user` and `time` in the order of `values`; without `at`, also `label` and `split`; with PNGs, `image`."""
        return self.table.to_pandas()


@parse_options
def render(
    events: Source, at: MomentsOption = None, *, out: str | Path | None = None, config: RenderConfig
) -> Heatmaps:
    """Render each row of `at`, or else every labeled moment. With `raw`, the values are counts and not intensities.

    With `out`, write a directory that `train` accepts, with an image per moment if `png`. `values` then stays on disk.
    """
    settings = Settings(**config.heatmap.to_json(), labels=config.heatmap.labels, seed=config.seed)
    get_task(settings)  # reports an invalid option before the events are read
    if config.png and out is None:
        raise ClickheatError("PNG files need a directory. Pass out= as well.")
    with (
        open_optional_directory(out, "pictures", config, events, at) as directory,
        open_shards(
            events, make_read_plan(config.reading, settings), config.sharding, validation=config.validation
        ) as shards,
    ):
        requested_moments = None if at is None else read_moments(at, shards.metadata.plan)
        plan = plan_rendering(shards, requested_moments, settings, raw_values_only=config.raw and not directory)
        if directory:
            moments = write_heatmaps(plan, directory, config.raw, config.png, shards.event_count)
            write_description(directory, shards, plan, config.reading, settings, config.raw)
        else:
            values, moments = render_in_memory(plan, config.raw)
    if out is not None:
        values = np.load(resolve_local_path(out) / "heatmaps.npy", mmap_mode="r")
    return Heatmaps(values, plan.renderer.row_labels, plan.renderer.layout.column_labels, moments)
