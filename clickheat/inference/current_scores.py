"""Score the users of the training events at the task's default moments, for the `scores.csv` of a run."""

from functools import partial

import polars as pl

from clickheat.data.ingest.events import Events
from clickheat.data.shards.shards import Shards
from clickheat.inference.run import Run

SCORES_FILE_NAME = "scores.csv"


def score_default_moments(run: Run, shards: Shards) -> pl.DataFrame:
    """Return the rows that `score` gives for the `shards` on which `run` was trained, by descending score."""
    tables = shards.map_events(partial(_score_shard, run, run.find_reference_time(shards)), "Scoring the users")
    return pl.concat(tables).sort(run.task.objective.score_column, "user", descending=[True, False])


def _score_shard(run: Run, reference_time: int, events: Events) -> pl.DataFrame:
    examples = run.encode_default_moments(events, reference_time)
    return examples.keys.hstack(run.predict_scores(examples))
