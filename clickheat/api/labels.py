"""`make_labels`: write or return the label table of a target."""

from pathlib import Path
from typing import TYPE_CHECKING

import polars as pl

from clickheat.api.common import make_output_guard, parse_options
from clickheat.api.configuration import MakeLabelsConfig
from clickheat.core.configuration import HeatmapConfig
from clickheat.core.errors import ClickheatError
from clickheat.core.files import write_table_chunks
from clickheat.core.progress import log
from clickheat.data.ingest.events import Source
from clickheat.data.shards.shards import open_shards
from clickheat.dataset.settings import get_task, make_read_plan
from clickheat.dataset.target_labels import LABEL_COLUMNS, iter_target_labels
from clickheat.tasks.target_task import TargetTask

if TYPE_CHECKING:
    import pandas as pd


@parse_options
def make_labels(events: Source, *, out: str | Path | None = None, config: MakeLabelsConfig) -> "pd.DataFrame | None":
    """Return `user`, `time`, `label` and `label_time` for each moment of `target`, sorted by user and time.

    With `out`, the rows are streamed to that file in bounded memory, and nothing is returned.
    """
    heatmap_config = HeatmapConfig(
        target=config.target, target_where=config.target_where, horizon=config.horizon, lookback=config.lookback
    )
    task = get_task(heatmap_config)
    if not isinstance(task, TargetTask):
        raise ClickheatError("make-labels needs a --target, such as --target 'none(*)' for churn.")
    output_path = None if out is None else make_output_guard(config, events).authorize_table(out, LABEL_COLUMNS)

    plan = make_read_plan(config.reading, heatmap_config)
    with open_shards(events, plan, config.sharding, validation=config.validation) as shards:
        task.check_events(shards.metadata)
        chunks = iter_target_labels(shards, task)
        if output_path is None:
            return pl.concat(chunks).to_pandas()
        row_count = write_table_chunks(chunks, output_path)
    log.info(f"Wrote {row_count:,} labels for {task.outcome_description} to {output_path}")
    return None
