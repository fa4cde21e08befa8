"""`explain`: show which events raised and lowered one user's score, or the scores of all users."""

from datetime import datetime
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import polars as pl

from clickheat.api.common import attach_summary, make_output_guard, parse_options
from clickheat.api.configuration import ExplainConfig, VisitorOption
from clickheat.applications.explanations.diagnostics import SIGNAL_SAMPLE_SIZE
from clickheat.applications.explanations.occlusion import compute_key_signals, explain_moment, format_score
from clickheat.applications.report.heatmaps import plot_explanation, plot_signals
from clickheat.applications.report.style import write_png
from clickheat.core.durations import format_duration
from clickheat.core.errors import ClickheatError
from clickheat.core.files import OutputPath
from clickheat.core.objectives import Objective
from clickheat.core.progress import log
from clickheat.data.ingest.events import Events, Source
from clickheat.data.ingest.privacy import pseudonymize_id, pseudonymize_ids, quote_value
from clickheat.data.ingest.side_tables import parse_time_option, read_moments
from clickheat.data.shards.shards import Shards
from clickheat.data.timeline.days import to_datetime
from clickheat.dataset.examples import Examples
from clickheat.dataset.user_sampling import sample_uniformly
from clickheat.inference.input_warnings import log_input_warnings
from clickheat.inference.run import Run, resolve_run
from clickheat.models.networks import PRETRAINED_NETWORK_NAMES
from clickheat.tasks.task import Task

if TYPE_CHECKING:
    import pandas as pd

SUMMARY_SIGNAL_COUNT = 3
# Key signals are computed on a sample of moments, which is selected from a larger scored sample of candidates.
CANDIDATE_SAMPLE_SIZE = 50 * SIGNAL_SAMPLE_SIZE
PRETRAINED_SIGNAL_SAMPLE_SIZE = SIGNAL_SAMPLE_SIZE // 8  # pretrained networks are slow to score
PRETRAINED_CANDIDATE_SAMPLE_SIZE = 2 * PRETRAINED_SIGNAL_SAMPLE_SIZE


@parse_options
def explain(
    run: Run | str | Path,
    events: Source,
    visitor: VisitorOption = None,
    out: str | Path | None = None,
    *,
    config: ExplainConfig,
) -> "pd.DataFrame":
    """Return a row for each event and age, strongest first, with the score and its value `without` them.

    With a `visitor`, the moment that `score` uses or the time `at` is explained, and the strongest three rows have a
    `sentence`. Otherwise the rows are means over all users. The score's column is `probability` or, for an amount,
    `prediction`. `out` is a PNG file.
    """
    image_path = None if out is None else make_output_guard(config, run, events).authorize_image(out)
    run = resolve_run(run)
    if visitor is None and config.at is not None and (run.task.is_conversion or run.task.is_asked_at_events):
        raise ClickheatError("--at is a moment of one user. Name that user with --visitor.")
    with run.open_events(events, config.input) as shards:
        run = run.prepare_for_events(shards, config.input.side_tables)
        if visitor is None:
            return _explain_population(run, shards, config.at, image_path)
        return _explain_user(run, _encode_user(run, shards, str(visitor), config.at), image_path)


def _explain_user(run: Run, examples: Examples, image_path: OutputPath | None) -> "pd.DataFrame":
    explanation = explain_moment(run, examples)
    if image_path:
        write_png(plot_explanation(explanation, run.encoder.renderer), image_path)
    sentence_by_rank = dict(enumerate(explanation.sentences, 1))
    sentence = pl.col("rank").replace_strict(sentence_by_rank, default=None, return_dtype=pl.String)
    score_column = run.task.objective.score_column
    table = explanation.effects.select("event", "when", "events", score_column, "without", "change", sentence=sentence)
    time = to_datetime(explanation.time_us)
    headline = f"{explanation.describe_score()}, at {time:%Y-%m-%d %H:%M:%S} UTC."
    return attach_summary(table, [headline, *explanation.format_numbered_sentences()])


def _encode_user(run: Run, shards: Shards, user_id: str, time: str | datetime | None) -> Examples:
    """Encode the moment of `user_id` at `time`, or their default moment if `time` is None."""
    user_events = shards.collect_events(partial(_filter_user_events, user_id), "Finding the user")
    if user_events.table.is_empty():
        _report_unknown_user(run.task, shards, user_id, time)
    else:
        user_id = user_events.table["user"][0]
    if time is None:
        examples = _encode_default_moment(run, shards, user_events)
    else:
        moment = pl.DataFrame({"user": user_id, "time": [time]})
        examples = run.encode(user_events, read_moments(moment, user_events.plan))
    windows = examples.windows
    if not run.task.is_eligible(examples.timeline, windows.user_index, windows.cutoff_time)[0]:
        log.warning(f"The model was not trained on users with {run.task.ineligibility_description}, like this one.")
    log_input_warnings(run, shards, int(windows.cutoff_time[0]))
    return examples


def _report_unknown_user(task: Task, shards: Shards, user_id: str, time: str | datetime | None) -> None:
    """Raise ClickheatError for a `user_id` without events, or only warn if a label table can have such a moment."""
    first_rows = shards.collect_events(lambda events: events.table.head(1), "Finding an example id")
    example_id = pseudonymize_id(first_rows.table["user"][0])
    message = (
        f"The events have no {_get_user_noun(task)} {quote_value(user_id)}. Give --visitor an id as it appears in the "
        f"events, like {quote_value(example_id)}."
    )
    if task.is_conversion:
        raise ClickheatError(message)
    if time is None:
        raise ClickheatError(f"{message} For the score of a user without events, pass --at.")
    log.warning(message)


def _get_user_noun(task: Task) -> str:
    return "visitor" if task.is_conversion else "user"


def _encode_default_moment(run: Run, shards: Shards, user_events: Events) -> Examples:
    """Encode the default moment of the user of `user_events`. Raise ClickheatError if the model does not cover them."""
    reference_time = run.find_reference_time(shards)
    examples = run.encode_default_moments(user_events, reference_time)
    if len(examples):
        return examples
    timeline = examples.timeline
    if not run.task.is_eligible(timeline, np.array([0]), np.array([reference_time]))[0]:
        raise ClickheatError(
            f"The model does not cover this user, who has {run.task.ineligibility_description}. To explain a moment "
            "before that event, pass --at."
        )
    if not len(timeline.time):
        raise ClickheatError("The model does not cover this user, who has only events that it excludes.")
    if run.task.first_event_delay:
        raise ClickheatError(
            f"The model scores a user {format_duration(run.task.first_event_delay)} after their first event, and the "
            "events end before then. Pass later events, or name a moment with --at."
        )
    (latest_moment,) = run.task.find_latest_moments(timeline, timeline.user_offsets[1:] - 1)
    raise ClickheatError(
        f"The model does not cover this {_get_user_noun(run.task)}, who has no event in the "
        f"{format_duration(run.task.max_event_age)} before {run.task.describe_default_moment(reference_time)}. "
        "To explain the moment after their last event, "
        f"pass --at {to_datetime(latest_moment):%Y-%m-%dT%H:%M:%SZ}."
    )


def _filter_user_events(user_id: str, events: Events) -> pl.DataFrame:
    """Return the rows of `user_id`, which may be the pseudonym that a report shows."""
    user_ids = events.table["user"].unique()
    matching_ids = user_ids.filter(pseudonymize_ids(user_ids) == user_id)
    raw_id = next(iter(matching_ids), user_id)
    return events.table.filter(pl.col("user") == raw_id)


def _explain_population(
    run: Run, shards: Shards, time: str | datetime | None, image_path: OutputPath | None
) -> "pd.DataFrame":
    examples = run.encode(sample_uniformly(shards).events, daily_volume=shards.daily_volume)
    if run.task.is_conversion:
        log_input_warnings(run, shards)
        moments = run.task.make_labels(examples.timeline).select("user_index", pl.col("time").to_physical())
    else:  # the labels may be absent, or need a horizon that the events do not cover
        reference_time = parse_time_option(time, shards.metadata.plan, "--at") or run.find_reference_time(shards)
        log_input_warnings(run, shards, reference_time)
        user_index, cutoff_time = run.task.find_default_moments(examples.timeline, reference_time)
        moments = pl.DataFrame({"user_index": user_index, "time": cutoff_time})
    signals = _compute_population_signals(run, examples, moments)
    if signals.is_empty():
        raise ClickheatError("These events are too few for a summary of all users. Pass more, or name one --visitor.")
    if image_path:
        write_png(plot_signals(signals, run.encoder.renderer, run.task), image_path)
    objective = run.task.objective
    table = signals.select("event", "when", "share", objective.score_column, "without", "change")
    top_signals = table.head(SUMMARY_SIGNAL_COUNT).to_dicts()
    return attach_summary(table, [_describe_signal(signal, objective) for signal in top_signals])


def _compute_population_signals(run: Run, examples: Examples, moments: pl.DataFrame) -> pl.DataFrame:
    """Return the events with the largest effect on scores, over a sample of `moments` (`user_index`, `time`)."""
    if moments.is_empty():
        return pl.DataFrame()
    is_pretrained = run.model.name in PRETRAINED_NETWORK_NAMES
    sample_size = PRETRAINED_SIGNAL_SAMPLE_SIZE if is_pretrained else SIGNAL_SAMPLE_SIZE
    candidate_count = PRETRAINED_CANDIDATE_SAMPLE_SIZE if is_pretrained else CANDIDATE_SAMPLE_SIZE
    moments = moments.sample(min(len(moments), candidate_count), seed=0)
    candidates = examples.replace_moments(moments["user_index"].to_numpy(), moments["time"].to_numpy())
    return compute_key_signals(run, candidates, run.predict(candidates), sample_size)


def _describe_signal(signal: dict[str, Any], objective: Objective) -> str:
    score = format_score(signal[objective.score_column], objective)
    scores = f"mean score {score}, and {format_score(signal['without'], objective)} without it"
    return f"“{signal['event']}” {signal['when']}, in {signal['share']:.1%} of moments: {scores}."
