"""`score` and `embed`: apply a run to events, and return or write one row per moment."""

from pathlib import Path
from typing import TYPE_CHECKING

from clickheat.api.common import make_output_guard, parse_options
from clickheat.api.configuration import EmbedConfig, MomentsOption
from clickheat.core.configuration import InputConfig
from clickheat.core.files import OutputPath, write_table_chunks
from clickheat.core.progress import log
from clickheat.data.ingest.events import Source
from clickheat.inference.model_selection import select_embedding_run
from clickheat.inference.run import PredictFunction, Run, resolve_run

if TYPE_CHECKING:
    import pandas as pd


@parse_options
def score(
    run: Run | str | Path,
    events: Source,
    at: MomentsOption = None,
    *,
    out: str | Path | None = None,
    config: InputConfig,
) -> "pd.DataFrame | None":
    """Return `user`, `time` and `probability` for each row of `at`, or else at the task's default moments.

    For an amount, the last column is `prediction`.

    A session model scores each user's last session before any purchase. A daily model scores the recently active users
    at the midnight nearest to the end of the events. `attrs["summary"]` names the moment and counts the other users.

    A daily network adds `churn` and, if purchases have values, `revenue`. With `out`, the rows are streamed to that
    file in bounded memory, and nothing is returned.
    """
    scoring_run = resolve_run(run)
    output_path = None
    if out is not None:
        guard = make_output_guard(config, run, events, at)
        columns = ["user", "time", scoring_run.task.objective.score_column]
        output_path = guard.authorize_table(out, columns, ["churn", "revenue"])
    return _predict(scoring_run, Run.predict_scores, events, at, config, output_path)


@parse_options
def embed(
    run: Run | str | Path,
    events: Source,
    at: MomentsOption = None,
    *,
    out: str | Path | None = None,
    config: EmbedConfig,
) -> "pd.DataFrame | None":
    """Return `user`, `time`, `e0`, `e1`, …: the network's last hidden layer. `at` and `out` are as for `score`.

    For a directory written by `run`, the daily network is used, unless `moments="click"`.
    """
    embedding_run = select_embedding_run(run, config.moments)
    output_path = None
    if out is not None:
        guard = make_output_guard(config, embedding_run, events, at)
        output_path = guard.authorize_table(out, ["user", "time", "e0"], ["e[0-9]*"])
    return _predict(embedding_run, Run.predict_embeddings, events, at, config.input, output_path)


def _predict(
    run: Run,
    predict: PredictFunction,
    events: Source,
    moments: Source | None,
    config: InputConfig,
    output_path: OutputPath | None,
) -> "pd.DataFrame | None":
    """Write the predictions to `output_path`, or return them if it is None."""
    with run.stream_predictions(predict, events, moments, config) as stream:
        if output_path is None:
            return stream.to_pandas()
        row_count = write_table_chunks(stream, output_path)
    log.info(f"Wrote {row_count:,} rows to {output_path}")
    return None
