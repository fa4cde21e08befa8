"""Score each user's last session, for `last_sessions.csv`."""

from functools import partial

import numpy as np
import polars as pl

from clickheat.data.ingest.events import SESSION_TIMEOUT, Events
from clickheat.data.shards.shards import Shards
from clickheat.data.timeline.timeline import NEVER
from clickheat.inference.run import Run


def score_last_sessions(run: Run, shards: Shards) -> pl.DataFrame:
    """Return each user's `probability`, `bought` and `open`, for the `shards` on which `run` was trained."""
    tables = shards.map_events(partial(_score_shard, run, shards.period.end), "Scoring each user's last session")
    return pl.concat(tables).sort("probability", "user", descending=[True, False])


def _score_shard(run: Run, end_time: int, events: Events) -> pl.DataFrame:
    examples = run.encode(events)
    timeline = examples.timeline
    last_event_index = timeline.user_offsets[1:] - 1
    moment_time = run.task.find_latest_moments(timeline, last_event_index)
    examples = examples.replace_moments(np.arange(len(last_event_index)), moment_time)
    has_purchase = timeline.sessions.purchase_time[timeline.sessions.index_by_event[last_event_index]] != NEVER
    is_open = timeline.time[last_event_index] + SESSION_TIMEOUT >= end_time
    return examples.keys.with_columns(probability=run.predict(examples), bought=has_purchase, open=is_open)
