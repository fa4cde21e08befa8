"""Select the moments that `render` outputs, and fit the renderer for them."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import polars as pl

from clickheat.core.configuration import Settings
from clickheat.core.errors import ClickheatError
from clickheat.data.ingest.events import Events
from clickheat.data.ingest.side_tables import parse_time_option
from clickheat.data.shards.shards import Shards
from clickheat.data.timeline.factorization import factorize, find_indices
from clickheat.data.timeline.item_stats import ItemStats
from clickheat.data.timeline.timeline import MomentWindows, Timeline
from clickheat.data.validation.validator import DataValidator
from clickheat.dataset.dataset import build_dataset
from clickheat.dataset.encoder import Encoder
from clickheat.dataset.examples import Examples
from clickheat.dataset.settings import get_layout, get_task, load_task
from clickheat.dataset.user_sampling import UserSampler
from clickheat.heatmap.history import EventHistory
from clickheat.heatmap.renderer import Renderer
from clickheat.heatmap.rows import RowSchema
from clickheat.tasks.label_task import LabelTask
from clickheat.tasks.split import PERIODS, assign_splits, find_period_start_times, split_by_time
from clickheat.tasks.task import Task

OUTPUT_COLUMNS = ("user", "time", "label", "split", "step")
OUTCOME_OUTPUT_COLUMNS = (*OUTPUT_COLUMNS, "label_time")
OUTPUT_INDEX_COLUMN = "row"


@dataclass(frozen=True)
class RenderJob:
    """The moments of one shard, ready to be rendered."""

    renderer: Renderer
    history: EventHistory
    windows: MomentWindows
    moments: pl.DataFrame
    output_indices: np.ndarray  # each moment's row in the output

    def render_values(self, raw: bool, rows: slice = slice(None)) -> np.ndarray:
        """Return the heatmaps of the moments at `rows`: raw values if `raw`, and otherwise intensities."""
        render = self.renderer.render_raw_values if raw else self.renderer.render_heatmaps
        return np.ascontiguousarray(render(self.history, self.windows.take_rows(rows)))


class RenderPlan(NamedTuple):
    """The work of one call of `render`."""

    task: Task
    renderer: Renderer
    moment_count: int  # an estimate, if the moments of the shards have not been labeled yet
    jobs: Iterable[RenderJob]


@dataclass(frozen=True)
class _ShardEncoder:
    """What is fitted on the training sample, and then applied to every shard."""

    encoder: Encoder
    item_stats: ItemStats
    validator: DataValidator
    daily_volume: pl.DataFrame
    period_start_times: dict[str, int]

    def make_job(self, events: Events, requested_moments: pl.DataFrame | None = None) -> RenderJob:
        timeline = replace(Timeline.from_events(events), global_daily_volume=self.daily_volume)
        model_timeline = self.encoder.event_names.translate_timeline(timeline)  # an excluded event creates no moment
        moments = self.encoder.task.make_labels(model_timeline, event_gaps=self.validator.activity.event_gaps)
        moments = self.validator.drop_invalid_moments(moments)
        moments = split_by_time(
            moments,
            test_from=self.period_start_times.get("test"),
            validation_from=self.period_start_times.get("validation"),
        )
        return self._encode_moments(events, timeline, moments, requested_moments)

    def make_label_job(self, events: Events, rows: pl.DataFrame) -> RenderJob:
        """Return the job for the shard's `rows` from `_join_split_labels`."""
        labels = rows.drop(OUTPUT_INDEX_COLUMN, strict=False).drop_nulls("label").unique(["user", "time"])
        timeline = replace(Timeline.from_events(events), global_daily_volume=self.daily_volume)
        timeline = timeline.add_users(labels["user"].unique().sort())
        moments = LabelTask(labels=labels).label_all_moments(timeline).cast({"split": pl.Enum(PERIODS)})
        is_requested = OUTPUT_INDEX_COLUMN in rows.columns
        requested_moments = rows.select("user", "time", OUTPUT_INDEX_COLUMN) if is_requested else None
        return self._encode_moments(events, timeline, moments, requested_moments)

    def _encode_moments(
        self, events: Events, timeline: Timeline, moments: pl.DataFrame, requested_moments: pl.DataFrame | None
    ) -> RenderJob:
        user_index = moments["user_index"].to_numpy()
        cutoff_time = moments["time"].to_physical().to_numpy()
        examples = Examples.from_timeline(
            self.encoder, self.item_stats, events.table, timeline, user_index, cutoff_time
        )
        return _make_job(replace(examples, label_table=moments), requested_moments)


def plan_rendering(
    shards: Shards, requested_moments: pl.DataFrame | None, settings: Settings, raw_values_only: bool
) -> RenderPlan:
    """Plan the heatmaps that training would see, for `requested_moments` or else for every labeled moment.

    The rows, the scales and the dates of the split are fitted on the sample of users that training would read. A
    requested moment gets its label and split, if it has them, unless the caller needs `raw_values_only`.
    """
    max_event_count = get_task(settings).max_training_events
    sample_has_all_users = shards.event_count <= max_event_count
    is_plain_counts = (
        raw_values_only
        and settings.is_conversion
        and get_layout(settings, get_task(settings)).counts_only
        and not settings.measures
    )
    if is_plain_counts and requested_moments is not None and sample_has_all_users:
        return _plan_plain_counts(shards, requested_moments, settings)

    task = load_task(settings, shards.metadata)
    sample = UserSampler(shards, task).sample_for_task(task, settings.seed)
    examples = build_dataset(sample, settings, task=task, heatmaps_only=True).examples
    task = examples.encoder.task
    if requested_moments is None and not task.is_conversion and not len(examples):
        raise ClickheatError(
            f"No moment has a label: the events must continue for {task.label_delay_description} after a midnight. "
            "Export a longer period, pass a shorter --horizon, or render unlabeled moments with --at."
        )
    renderer = examples.encoder.renderer
    if requested_moments is not None:
        requested_moments = requested_moments.with_columns(pl.int_range(pl.len()).alias(OUTPUT_INDEX_COLUMN))
    if sample_has_all_users:  # fitting has already encoded every moment
        job = _make_job(examples, requested_moments)
        return RenderPlan(task, renderer, len(job.moments), [job])

    shards = sample.validated.shards
    validator = sample.validated.validator
    encoder = examples.encoder
    if isinstance(task, LabelTask):  # each shard gets only its own labels
        encoder = replace(encoder, task=replace(task, labels=None))
    shard_encoder = _ShardEncoder(
        encoder, examples.item_stats, validator, shards.daily_volume, find_period_start_times(examples.moments)
    )
    rows = requested_moments
    make_job: Callable[..., RenderJob] = shard_encoder.make_job
    if isinstance(task, LabelTask):
        test_from = parse_time_option(settings.test_from, shards.metadata.plan, "--test-from")
        rows = _join_split_labels(task, validator, test_from, requested_moments)
        make_job = shard_encoder.make_label_job
    estimated_count = round(examples.weight.sum(dtype=np.float64) / sample.rates.converter_rate)
    jobs = shards.map_events(make_job, "Rendering", None if rows is None else shards.partition_table([rows]))
    if requested_moments is None:
        jobs = _assign_consecutive_rows(jobs)
    return RenderPlan(task, renderer, estimated_count if rows is None else len(rows), jobs)


def _join_split_labels(
    task: LabelTask, validator: DataValidator, test_from: int | None, requested_moments: pl.DataFrame | None
) -> pl.DataFrame:
    """Return the labels of `task` with their split, or `requested_moments` with the columns of any matching labels."""
    assert task.labels is not None
    labels = assign_splits(validator.drop_invalid_moments(task.labels), task, with_test_split=True, test_from=test_from)
    if requested_moments is None:
        return labels
    return requested_moments.join(labels, ["user", "time"], "left", maintain_order="left")


def _make_job(examples: Examples, requested_moments: pl.DataFrame | None) -> RenderJob:
    """Return the job for the labeled `examples`, or for `requested_moments` in their timeline."""
    moments = examples.moments.select(OUTPUT_COLUMNS if examples.encoder.task.is_conversion else OUTCOME_OUTPUT_COLUMNS)
    output_indices = np.arange(len(moments))
    if requested_moments is not None:
        output_indices = requested_moments[OUTPUT_INDEX_COLUMN].to_numpy()
        moments = requested_moments.drop(OUTPUT_INDEX_COLUMN).join(
            moments, ["user", "time"], "left", maintain_order="left"
        )
        user_index = find_indices(moments["user"], examples.timeline.user_ids)
        examples = examples.replace_moments(user_index, moments["time"].to_physical().to_numpy())
    return RenderJob(examples.encoder.renderer, examples.history, examples.windows, moments, output_indices)


def _plan_plain_counts(shards: Shards, moments: pl.DataFrame, settings: Settings) -> RenderPlan:
    """Plan raw classic heatmaps. They need no validation, labels, scales or item statistics, so none is computed."""
    events = shards.collect_events(lambda shard: shard.table.select("user", "time", "event"), "Collecting the events")
    user_ids, user_index = factorize(moments["user"], sort=False)
    timeline = Timeline.from_events(events, user_ids)
    rows = RowSchema.fit(timeline, slice(None), settings.rows, include_pages=False, include_unseen=True)
    renderer = Renderer.from_layout(get_layout(settings, get_task(settings)), rows)
    history = renderer.build_history(events.table, timeline, None)
    windows = timeline.locate_windows(user_index, moments["time"].to_physical().to_numpy(), renderer.layout.history_us)
    job = RenderJob(renderer, history, windows, moments, np.arange(len(moments)))
    return RenderPlan(get_task(settings), renderer, len(moments), [job])


def _assign_consecutive_rows(jobs: Iterable[RenderJob]) -> Iterator[RenderJob]:
    """Offset the `output_indices` of each job by the row count of the jobs before it."""
    row_count = 0
    for job in jobs:
        yield replace(job, output_indices=job.output_indices + row_count)
        row_count += len(job.output_indices)
