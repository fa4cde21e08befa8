"""Build labeled, split examples from events. Everything that is fitted here sees only the training period."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import polars as pl

from clickheat.core.configuration import Settings
from clickheat.core.errors import ClickheatError
from clickheat.core.objectives import find_positives
from clickheat.core.progress import log
from clickheat.data.ingest.events import Events
from clickheat.data.ingest.side_tables import parse_time_option
from clickheat.data.timeline.catalog import ItemCatalog
from clickheat.data.timeline.event_names import EventNames
from clickheat.data.timeline.item_labels import ItemLabelCounts
from clickheat.data.timeline.item_stats import ItemStats
from clickheat.data.timeline.timeline import MomentWindows, Timeline
from clickheat.dataset.attributes import Attributes
from clickheat.dataset.encoder import Encoder
from clickheat.dataset.examples import Examples
from clickheat.dataset.leakage import check_leakage
from clickheat.dataset.leakage_events import describe_leaking_events, find_leaking_events
from clickheat.dataset.leakage_outcomes import check_outcome_leakage
from clickheat.dataset.seasons import fit_seasonal_logits
from clickheat.dataset.settings import get_layout, load_task
from clickheat.dataset.user_sampling import SamplingRates, TrainingSample
from clickheat.heatmap.adaptive import AdaptiveLayout
from clickheat.heatmap.measures import ENGAGEMENT_MEASURE, parse_measures, validate_measures
from clickheat.heatmap.renderer import Renderer
from clickheat.heatmap.rows import RowSchema
from clickheat.tasks.split import assign_splits, check_split
from clickheat.tasks.task import Task


@dataclass(frozen=True)
class Dataset:
    """Labeled moments, split by time, with the events and settings from which they were built."""

    events: Events
    settings: Settings
    examples: Examples  # every labeled moment, with the columns `split`, `weight` and `uniform`
    sampling_rates: SamplingRates

    @cached_property
    def validation(self) -> Examples:
        return self.examples.select_splits("validation")

    @cached_property
    def has_test(self) -> bool:
        return bool((self.examples.moments["split"] == "test").any())

    @cached_property
    def is_split_by_time(self) -> bool:
        """Whether every validation moment is later than every training moment."""
        time = pl.col("time")
        split = pl.col("split")
        is_later = time.filter(split == "validation").min() > time.filter(split == "train").max()
        return bool(self.examples.moments.select(is_later).item())

    @property
    def refit_examples(self) -> Examples:
        """The moments on which the final model is fitted: all of them, except a test split that the user gave."""
        if self.examples.encoder.task.has_given_split and self.has_test:
            return self.examples.select_splits("train", "validation")
        return self.examples

    @cached_property
    def held_out(self) -> Examples:
        """The moments on which models are evaluated: the test period if there is one, else the validation period."""
        examples = self.examples.select_splits("test") if self.has_test else self.validation
        return examples.select_uniform_sample()


def build_dataset(
    sample: TrainingSample,
    settings: Settings,
    side_tables: dict[str, pl.DataFrame] | None = None,
    *,
    task: Task | None = None,
    with_test_split: bool = True,
    renderer: Renderer | None = None,
    heatmaps_only: bool = False,
    moments: pl.DataFrame | None = None,
    training_end: int | None = None,
) -> Dataset:
    """Label and split the moments of `sample`, and fit an encoder on the training period.

    `task` defaults to that of `settings`. A `renderer` that is passed in is not refitted. With `heatmaps_only`, no
    model will be trained: validation errors are only logged, attributes are omitted, and a classic heatmap has a row
    for every event name. `moments` replaces the result of `make_split_labels`, and `training_end` that of
    `find_training_end`.
    """
    task = task or load_task(settings, sample.events)
    events = sample.events
    if moments is None:
        moments = make_split_labels(sample, task, settings, with_test_split)
    if heatmaps_only:
        sample.validated.validator.log_issues(fatal=True)
    else:
        sample.validated.validator.raise_on_errors(task)
        check_split(moments, task, sample.timeline.duration, with_test_split or bool(settings.test_from))

    leaking_names = _find_leaking_names(sample, task, moments)
    sample = sample._replace(timeline=sample.timeline.exclude_names(leaking_names))
    if leaking_names and task.stated_target:
        moments = _drop_moments_of_excluded_events(moments, sample.timeline, task)
        if not heatmaps_only:
            check_split(moments, task, sample.timeline.duration, with_test_split or bool(settings.test_from))
    is_training_moment = (moments["split"] == "train").to_numpy()
    training_moments = moments.select("user_index", "time", "session", "label", "label_time").filter(is_training_moment)
    task = task.fit(sample.timeline, moments)
    training_end = training_end or find_training_end(training_moments, sample.timeline)
    is_training_event = sample.timeline.time <= training_end

    item_stats = _fit_item_stats(sample, training_end)
    if not task.is_conversion:
        item_stats = _fit_label_statistics(item_stats, sample.timeline, task, moments)
    renderer = renderer or _fit_rows(sample, settings, task, is_training_event, heatmaps_only)
    event_names = _fit_event_names(sample, renderer, is_training_event).exclude_names(leaking_names)
    timeline = event_names.translate_timeline(sample.timeline)
    encoder = Encoder(task, renderer, Attributes([], {}), ItemCatalog.from_timeline(timeline), event_names)

    needs_item_signals = not (heatmaps_only and renderer.layout.counts_only)
    history = renderer.build_history(events.table, timeline, item_stats if needs_item_signals else None)
    cutoff_time = moments["time"].to_physical().to_numpy()
    windows = encoder.locate_windows(timeline, moments["user_index"].to_numpy(), cutoff_time)
    training_windows = windows.take_rows(is_training_moment)
    if not heatmaps_only:
        _check_histories(training_windows)
    if renderer.scale_min is None:
        if isinstance(renderer.layout, AdaptiveLayout):
            renderer = renderer.drop_empty_rows(history, training_windows)
        encoder = replace(encoder, renderer=renderer.fit_scales(history, training_windows))
    if not heatmaps_only:
        attributes = _fit_attributes(sample, timeline, encoder, side_tables or {}, training_moments, training_windows)
        encoder = replace(encoder, attributes=attributes)

    attribute_codes = encoder.attributes.encode_moments(events.table, timeline, windows)
    item_stats = replace(item_stats)  # drops the cached index, which is large and is rebuilt on demand
    examples = Examples(encoder, item_stats, events.table, timeline, history, windows, attribute_codes, moments)
    if not task.is_conversion and "attribute_leakage" not in events.validation.ignored_checks:
        check_outcome_leakage(examples)
    return Dataset(events, settings, examples, sample.rates)


def make_split_labels(sample: TrainingSample, task: Task, settings: Settings, with_test_split: bool) -> pl.DataFrame:
    """Return the label table of `sample`, with the columns `weight`, `uniform` and `split`."""
    test_from = parse_time_option(settings.test_from, sample.events.plan, "--test-from")
    moments = task.make_labels(sample.timeline, event_gaps=sample.validated.validator.activity.event_gaps)
    moments = sample.validated.validator.drop_invalid_moments(moments)
    moments = sample.rates.add_weight_columns(sample.timeline, moments)
    return assign_splits(moments, task, with_test_split, test_from)


def _find_leaking_names(sample: TrainingSample, task: Task, moments: pl.DataFrame) -> list[str]:
    """Return the events that reveal an outcome task's labels. For purchases, validation has already dropped them."""
    if task.is_conversion or "target_leakage" in sample.events.validation.ignored_checks:
        return []
    training_moments = moments.select("user_index", "time", "label").filter(moments["split"] == "train")
    names = find_leaking_events(sample.timeline, training_moments, task.stated_target)
    if names:
        log.warning(describe_leaking_events(names))
    return names


def _drop_moments_of_excluded_events(moments: pl.DataFrame, timeline: Timeline, task: Task) -> pl.DataFrame:
    """Drop the `moments` whose lookback has only excluded events, since an empty lookback would reveal the label."""
    user_index = moments["user_index"].to_numpy()
    cutoff_time = moments["time"].to_physical().to_numpy()
    was_covered = task.is_covered(timeline.unfiltered or timeline, user_index, cutoff_time)
    return moments.filter(~was_covered | task.is_covered(timeline, user_index, cutoff_time))


def _check_histories(training_windows: MomentWindows) -> None:
    if not (training_windows.end > training_windows.begin).any():
        raise ClickheatError(
            "No training label has an event of its user at or before its time, so there is nothing to learn from. "
            "Check the time column of the --labels table, or add the earlier events."
        )


def find_training_end(training_moments: pl.DataFrame, timeline: Timeline) -> int:
    """Return the latest time on which a training label depends, or the last event's time if there is no label."""
    if training_moments.is_empty():
        return int(timeline.time.max())
    return max(int(training_moments["label_time"].to_physical().to_numpy().max()), int(timeline.time.min()))


def _fit_item_stats(sample: TrainingSample, training_end: int) -> ItemStats:
    """Return the item statistics of all users, including those who are not in `sample`."""
    validated = sample.validated
    daily_counts = validated.scan.daily_counts.drop_days(validated.validator.days_without_purchases)
    item_stats = ItemStats.from_counts(daily_counts, sample.events.timezone, training_end, validated.shards.period.end)
    return replace(item_stats, baseline_fractions=validated.daily_activity.compute_baseline_fractions())


def _fit_label_statistics(item_stats: ItemStats, timeline: Timeline, task: Task, moments: pl.DataFrame) -> ItemStats:
    """Return `item_stats` with the statistics of an outcome task's labels in place of the shop's item counts."""
    moments = moments.select("user_index", "time", "label", "label_time").filter(moments["split"] != "test")
    counts = item_stats.counts.drop_ids()
    return replace(
        item_stats,
        counts=counts,
        label_counts=ItemLabelCounts.from_moments(timeline, moments),
        seasonal_logits=fit_seasonal_logits(
            counts.session_counts, moments, task.objective, task.horizon_us, timeline.timezone
        ),
    )


def _fit_rows(
    sample: TrainingSample, settings: Settings, task: Task, is_training_event: np.ndarray, heatmaps_only: bool
) -> Renderer:
    """Return a renderer whose rows are selected from the training events. It has no intensity scales yet."""
    layout = get_layout(settings, task)
    include_pages = not layout.counts_only
    include_unseen_names = heatmaps_only and layout.counts_only
    rows = RowSchema.fit(
        sample.timeline, is_training_event, settings.rows, include_pages, include_unseen_names, task.is_conversion
    )

    measures = parse_measures(settings.measures)
    validate_measures(measures, sample.events.table)
    has_engagement = sample.events.table.schema.get("engagement") == pl.Float64
    if has_engagement and not layout.counts_only and not settings.rows:
        measures = list(dict.fromkeys([*measures, ENGAGEMENT_MEASURE]))
    return Renderer.from_layout(layout, replace(rows, measures=measures))


def _fit_event_names(sample: TrainingSample, renderer: Renderer, is_training_event: np.ndarray) -> EventNames:
    """Return the event names that the model reads: those of the training period, and those that have a row."""
    timeline = sample.timeline
    observed_codes = np.flatnonzero(np.bincount(timeline.event_code[is_training_event]))
    observed_names = [timeline.event_names[code] for code in observed_codes]
    return sample.validated.validator.event_names.restrict_to_observed([*observed_names, *renderer.rows.event_names])


def _fit_attributes(
    sample: TrainingSample,
    timeline: Timeline,
    encoder: Encoder,
    side_tables: dict[str, pl.DataFrame],
    training_moments: pl.DataFrame,
    training_windows: MomentWindows,
) -> Attributes:
    """Fit the encoding of the attributes, and refuse any that leaks a conversion."""
    if not encoder.task.is_conversion:
        positive_mask = find_positives(training_moments["label"].to_numpy())
        training_moments = training_moments.with_columns(label=positive_mask.astype(np.float32))
    attributes = Attributes.fit(sample.events, timeline, side_tables, training_windows, training_moments)
    if encoder.task.is_conversion:
        user_weights = sample.rates.compute_user_weights(timeline)
        check_leakage(replace(encoder, attributes=attributes), sample.events, timeline, user_weights)
    return attributes
