"""Select the labeled moments on which `evaluate` measures a run. The run was trained on none of them."""

from dataclasses import replace

import numpy as np
import polars as pl

from clickheat.core.check_names import append_check_name
from clickheat.core.durations import DAY
from clickheat.core.errors import ClickheatError
from clickheat.core.progress import log
from clickheat.data.ingest.events import Source
from clickheat.data.ingest.label_tables import read_labels
from clickheat.data.ingest.privacy import quote_value
from clickheat.data.shards.shards import Shards
from clickheat.data.timeline.days import to_datetime
from clickheat.data.timeline.timeline import Timeline
from clickheat.data.validation.coverage import TIME_US, TimeCoverage
from clickheat.data.validation.scoring import ScoringValidation
from clickheat.data.validation.shared_ids import UserVolumes
from clickheat.dataset.user_sampling import UserSample
from clickheat.inference.export_coverage import check_eligibility_is_known, find_earliest_moment_time
from clickheat.inference.run import Run
from clickheat.tasks.task import Task


class NoEvaluationDataError(ClickheatError):
    """The events contain no moment that is after the training data and has a known label."""


def read_evaluation_labels(source: Source | None, task: Task, shards: Shards) -> pl.DataFrame | None:
    """Read `--labels` with the label type of `task`. Return None if `task` computes the labels from the events."""
    if source is None:
        if task.is_conversion or task.stated_target:
            return None
        raise ClickheatError(
            "This run was trained on a label table, so the events do not determine its outcome. Pass --labels with "
            "the user, time and label of moments that it was not trained on or, with --audience, of the people in "
            "the list and in its control file."
        )
    if task.is_conversion:
        raise ClickheatError("This run predicts purchases, which it finds in the events. Omit --labels.")
    labels = read_labels(source, shards.metadata.plan)
    if not task.objective.is_classification:
        return labels.cast({"label": pl.Float64})
    if labels["label"].dtype != pl.Boolean:
        raise ClickheatError(
            "This run predicts a class, but the --labels table has amounts. Write true or false, or 0 or 1."
        )
    return labels


def find_evaluation_moments(
    run: Run,
    shards: Shards,
    sample: UserSample,
    coverage: TimeCoverage,
    validation: ScoringValidation,
    labels: pl.DataFrame | None,
) -> pl.DataFrame:
    """Return `user`, `time` and `label` for the users of `sample`, from `labels` or else from their later events."""
    timeline = Timeline.from_events(sample.events)
    timeline = replace(timeline, timezone=run.timezone, global_daily_volume=shards.daily_volume)
    if labels is None:
        moments = _label_later_moments(run, shards, timeline, coverage, validation)
        problem = (
            f"No moment after {_format_time(run.trained_until)} has a known label yet, which takes "
            f"{run.task.label_delay_description}. Pass a longer period without gaps."
        )
    else:
        moments = _drop_trained_labels(run, labels)
        moments = moments.filter(sample.rates.compute_uniform_mask(moments["user"]))
        _check_user_ids(moments["user"], timeline)
        moments = _drop_labels_after_events(run, moments, coverage)
        problem = f"The events end at {_format_time(coverage.end_time)}, before all new labels. Pass the later events."
    moments = _drop_shared_ids(moments, timeline, shards, run.task)
    if moments.is_empty():
        raise NoEvaluationDataError(problem)
    return _drop_moments_without_lookback(run, moments, shards)


def _label_later_moments(
    run: Run, shards: Shards, timeline: Timeline, coverage: TimeCoverage, validation: ScoringValidation
) -> pl.DataFrame:
    """Return the moments of `timeline` that are after the training data of `run` and labeled within `coverage`."""
    if coverage.end_time <= run.trained_until:
        raise NoEvaluationDataError(
            f"The run was trained on events up to {_format_time(run.trained_until)}, and the input has no later "
            "events. Pass newer events; the run's held-out metrics are in its metrics.json."
        )
    run.task.check_events(shards.metadata)
    check_eligibility_is_known(run, shards)
    timeline = run.encoder.event_names.translate_timeline(timeline)  # excluded events count only for the labels
    moments = run.task.make_labels(timeline, coverage.find_complete_until(run.timezone), validation.event_gaps)
    return validation.drop_invalid_moments(moments.filter(run.trained_until < TIME_US))


def _drop_trained_labels(run: Run, labels: pl.DataFrame) -> pl.DataFrame:
    """Return the `labels` that `run` was not trained on. If they have a test split, only its rows are considered."""
    if "split" in labels.columns and (labels["split"] == "test").any():
        labels = labels.filter(split="test")
    if run.trained_moments is None:
        new_labels = labels.filter(run.trained_until < TIME_US)
    else:
        new_labels = labels.filter(~run.trained_moments.compute_overlap_mask(labels))
    if new_labels.is_empty():
        raise NoEvaluationDataError(
            f"The run was trained on all {len(labels):,} rows of the --labels table, or on labels whose horizon "
            "includes them. Pass labels of later moments or of other users; the run's held-out metrics are in its "
            "metrics.json."
        )
    if len(new_labels) < len(labels):
        log.info(
            f"Omitting {len(labels) - len(new_labels):,} of the {len(labels):,} labels, because the run was trained "
            "on them or on labels whose horizon includes them."
        )
    return new_labels


def _check_user_ids(user_ids: pl.Series, timeline: Timeline) -> None:
    if len(user_ids) and not user_ids.is_in(timeline.user_ids.implode()).any():
        raise ClickheatError(
            f"The user ids of the new labels, such as {quote_value(user_ids[0])}, match no events. Use the same ids "
            "in both, or select the events' column of those ids with --user."
        )


def _drop_labels_after_events(run: Run, labels: pl.DataFrame, coverage: TimeCoverage) -> pl.DataFrame:
    """Drop the `labels` whose history the events lack. They may follow the events by as much as in training."""
    training_delay_us = run.trained_moments.end_time - run.period[1] if run.trained_moments else 0
    covered_labels = labels.filter(coverage.end_time + max(training_delay_us, 0) + DAY >= TIME_US)
    if 0 < len(covered_labels) < len(labels):
        log.warning(
            f"Omitting {len(labels) - len(covered_labels):,} labels whose time is after the end of the events, "
            f"{_format_time(coverage.end_time)}."
        )
    return covered_labels


def _drop_moments_without_lookback(run: Run, moments: pl.DataFrame, shards: Shards) -> pl.DataFrame:
    """Drop the `moments` of an outcome task whose lookback starts before the events, since they lack inactive users."""
    if run.task.is_conversion:
        return moments
    earliest_time_us = find_earliest_moment_time(run, shards)
    covered_moments = moments.filter(earliest_time_us <= TIME_US)
    if len(covered_moments) == len(moments):
        return moments
    message = append_check_name(
        f"The events do not cover the lookback of the {len(moments) - len(covered_moments):,} moments before "
        f"{_format_time(earliest_time_us)}, so those cannot be evaluated. Pass the earlier events too.",
        "short_history",
    )
    if covered_moments.is_empty():
        raise NoEvaluationDataError(message)
    log.warning(message)
    return covered_moments


def _drop_shared_ids(moments: pl.DataFrame, timeline: Timeline, shards: Shards, task: Task) -> pl.DataFrame:
    """Drop the `moments` of the shared ids in `shards`, as training does, and log a warning for each id."""
    if "shared_ids" in shards.metadata.validation.ignored_checks:
        return moments
    if len(timeline.time) == shards.event_count:
        volumes = UserVolumes.from_event_counts(timeline.user_ids, np.diff(timeline.user_offsets))
    else:  # `timeline` has only a sample of the users
        volumes = UserVolumes.from_shard_volumes(list(shards.map_events(UserVolumes.from_events, "Counting users")))
    for user in volumes.find_shared_ids(task):
        log.warning(append_check_name(volumes.describe_shared_id(user), "shared_ids"))
        moments = moments.filter(pl.col("user") != user.user_id)
    return moments


def _format_time(time_us: int) -> str:
    return f"{to_datetime(time_us):%Y-%m-%d %H:%M} UTC"
