"""Build the dataset of a rendered directory, from its events and the labels in its moments.parquet."""

from dataclasses import replace

import polars as pl

from clickheat.core.configuration import Settings
from clickheat.core.errors import ClickheatError
from clickheat.core.progress import log
from clickheat.dataset.dataset import Dataset, build_dataset, find_training_end, make_split_labels
from clickheat.dataset.rendered import RenderedDirectory
from clickheat.dataset.rendered_labels import KEY_COLUMNS, RenderedLabels
from clickheat.dataset.user_sampling import TrainingSample
from clickheat.tasks.label_task import LabelTask
from clickheat.tasks.split import PERIODS, assign_splits, check_split, find_period_start_times, split_by_time
from clickheat.tasks.task import Task


def build_rendered_dataset(
    rendered: RenderedDirectory, sample: TrainingSample, settings: Settings, side_tables: dict[str, pl.DataFrame]
) -> Dataset:
    """Return the dataset of `rendered`, whose events are in `sample`. Its rows and scales are not fitted again."""
    task = rendered.task
    training_end = None
    if rendered.original_labels is None:
        computed_moments = _compute_conversion_moments(rendered.labels, sample, task, settings)
        labels = _drop_unknown_moments(rendered.labels, computed_moments).compare_with(computed_moments)
        task = replace(task, has_edited_split=labels.has_edited_split)
        moments = _replace_labels(computed_moments, labels, task)
        if not labels.has_edited_split:  # deleted rows must not change the item signals in the other heatmaps
            training_end = find_training_end(computed_moments.filter(split="train"), sample.timeline)
    else:
        labels = rendered.labels.compare_with(rendered.original_labels)
        if added_count := len(labels.table.join(rendered.original_labels, KEY_COLUMNS, "anti")):
            log.warning(f"{added_count:,} moments in {labels.path} had no label when it was written. They are added.")
        task = replace(task, has_edited_split=labels.has_edited_split)
        if isinstance(task, LabelTask):
            has_given_split = rendered.has_given_split or labels.has_edited_split
            task = task.with_labels(labels.table if has_given_split else labels.table.drop("split", strict=False))
        sample = sample._replace(timeline=sample.timeline.add_users(labels.table["user"].unique(maintain_order=True)))
        split_settings = replace(settings, test_from=None) if "split" in labels.table.columns else settings
        moments = make_split_labels(sample, LabelTask(labels=labels.table), split_settings, with_test_split=True)

    if labels.has_edited_split:
        settings = replace(settings, test_from=None)
    has_test_split = bool((moments["split"] == "test").any())
    if labels.is_edited:
        _check_edited_split(labels, moments, task, sample.timeline.duration, has_test_split)
    return build_dataset(
        sample,
        settings,
        side_tables,
        task=task,
        with_test_split=has_test_split,
        renderer=rendered.renderer,
        moments=moments,
        training_end=training_end,
    )


def _compute_conversion_moments(
    labels: RenderedLabels, sample: TrainingSample, task: Task, settings: Settings
) -> pl.DataFrame:
    """Return the labeled and split moments that `render` computed for a conversion task."""
    moments = make_split_labels(sample, task, settings, with_test_split=True)
    if len(sample.events.table) <= task.max_training_events or "split" not in labels.table.columns:
        return moments
    start_times = find_period_start_times(labels.table)  # `render` took them from a sample of the users
    return split_by_time(moments, test_from=start_times.get("test"), validation_from=start_times.get("validation"))


def _drop_unknown_moments(labels: RenderedLabels, computed_moments: pl.DataFrame) -> RenderedLabels:
    """Return the `labels` of `computed_moments`, since a conversion task cannot describe any other moment."""
    table = labels.table.join(computed_moments, KEY_COLUMNS, "semi", maintain_order="left")
    message = (
        f"{len(labels.table) - len(table):,} of the {len(labels.table):,} labeled rows in {labels.path} are not "
        "moments of its task, and cannot be used. For your own moments, train on the directory's events.parquet and "
        "pass this file as --labels."
    )
    if table.is_empty():
        raise ClickheatError(message)
    if len(table) < len(labels.table):
        log.warning(message)
    return replace(labels, table=table)


def _replace_labels(computed_moments: pl.DataFrame, labels: RenderedLabels, task: Task) -> pl.DataFrame:
    """Return those of `computed_moments` that have `labels`, with the label and any split of those."""
    moments = computed_moments.join(labels.table, KEY_COLUMNS, suffix="_edited", maintain_order="left")
    moments = moments.with_columns(label="label_edited")
    if "split" in labels.table.columns:
        moments = moments.with_columns(split=pl.col("split_edited").cast(pl.Enum(PERIODS)))
    moments = moments.select(computed_moments.columns)
    return assign_splits(moments, task, with_test_split=True, test_from=None) if task.has_edited_split else moments


def _check_edited_split(
    labels: RenderedLabels, moments: pl.DataFrame, task: Task, duration: int, has_test_split: bool
) -> None:
    """Run `check_split` with a message that names the edited file, which is the likely cause of a failure."""
    try:
        check_split(moments, task, duration, has_test_split)
    except ClickheatError as error:
        raise ClickheatError(f"The edited labels in {labels.path} cannot be trained on. {error}") from error
