"""Examples: moments together with everything that a model may read about them. Heatmaps are rendered on demand."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import polars as pl

from clickheat.core.objectives import Objective
from clickheat.data.ingest.events import TIME_DTYPE
from clickheat.data.timeline.days import to_local_day
from clickheat.data.timeline.item_stats import ItemStats
from clickheat.data.timeline.timeline import MomentWindows, Timeline
from clickheat.dataset.encoder import Encoder
from clickheat.heatmap.history import EventHistory, find_previous_occurrences
from clickheat.tasks.side_targets import SideTargetInput


@dataclass(frozen=True)
class Examples:
    """A set of moments in one timeline. Selecting moments is cheap, because the event arrays are shared."""

    encoder: Encoder
    item_stats: ItemStats
    event_table: pl.DataFrame  # the source of the timeline; only its attribute columns are read
    timeline: Timeline
    history: EventHistory
    windows: MomentWindows
    attribute_codes: np.ndarray  # (moments, attribute columns)
    label_table: pl.DataFrame | None = None  # see tasks.label_table; None for moments that are only scored

    @classmethod
    def from_timeline(
        cls,
        encoder: Encoder,
        item_stats: ItemStats,
        event_table: pl.DataFrame,
        timeline: Timeline,
        user_index: np.ndarray,
        cutoff_time: np.ndarray,
    ) -> Self:
        """Return unlabeled examples for each pair of `user_index` and `cutoff_time`."""
        timeline = encoder.event_names.translate_timeline(timeline)
        timeline = encoder.catalog.fill_categories(timeline)
        history = encoder.renderer.build_history(event_table, timeline, item_stats)
        windows = encoder.locate_windows(timeline, user_index, cutoff_time)
        attribute_codes = encoder.attributes.encode_moments(event_table, timeline, windows)
        return cls(encoder, item_stats, event_table, timeline, history, windows, attribute_codes)

    def __len__(self) -> int:
        return len(self.windows.cutoff_time)

    @property
    def keys(self) -> pl.DataFrame:
        """Each moment's `user` and `time`."""
        user_id = self.timeline.user_ids.gather(self.windows.user_index)
        return pl.DataFrame({"user": user_id, "time": pl.Series(self.windows.cutoff_time).cast(TIME_DTYPE)})

    @property
    def moments(self) -> pl.DataFrame:
        """The label table of labeled examples."""
        assert self.label_table is not None, "these examples have no labels"
        return self.label_table

    @property
    def label(self) -> np.ndarray:
        return self.moments["label"].to_numpy()

    @property
    def weight(self) -> np.ndarray:
        """Each moment's inverse sampling probability, up to a common factor."""
        return self.moments["weight"].to_numpy()

    @property
    def objective(self) -> Objective:
        return self.encoder.task.objective

    @property
    def mean_label(self) -> float:
        """The weighted mean of the labels."""
        return float(np.average(self.label, weights=self.weight.astype(np.float64)))

    def compute_last_event_ages(self) -> pl.Series:
        """Return the time since each moment's latest event, or null if its window is empty."""
        ages_us = self.windows.cutoff_time - self.timeline.time[self.windows.end - 1]
        empty_indices = np.flatnonzero(self.windows.end <= self.windows.begin)
        return pl.Series(ages_us).cast(pl.Duration("us")).scatter(empty_indices, None)

    def replace_moments(self, user_index: np.ndarray, cutoff_time: np.ndarray) -> Self:
        """Return unlabeled examples of other moments in the same timeline."""
        windows = self.encoder.locate_windows(self.timeline, user_index, cutoff_time)
        attribute_codes = self.encoder.attributes.encode_moments(self.event_table, self.timeline, windows)
        return replace(self, windows=windows, attribute_codes=attribute_codes, label_table=None)

    def keep_events(
        self, event_indices: np.ndarray, user_ids: pl.Series, user_offsets: np.ndarray, windows: MomentWindows
    ) -> Self:
        """Return unlabeled examples at `windows`, in a timeline of only `event_indices`."""
        timeline = self.timeline.take_events(event_indices, user_ids, user_offsets)
        history = EventHistory(
            user_offsets=user_offsets,
            time=self.history.time[event_indices],
            event_row=self.history.event_row[event_indices],
            page_row=self.history.page_row[event_indices],
            role_code=self.history.role_code[event_indices],
            value=self.history.value[event_indices],
            multiplicity=self.history.multiplicity[event_indices],
            previous_index=find_previous_occurrences(timeline),
            signals=self.history.signals[event_indices],
            measures=self.history.measures[event_indices],
        )
        return replace(self, timeline=timeline, history=history, windows=windows, label_table=None)

    def take_rows(self, rows: np.ndarray | slice, weights: np.ndarray | None = None) -> Self:
        """Return the moments at `rows`. If `weights` is given, it replaces their weights."""
        label_table = None if self.label_table is None else self.label_table[rows]
        if label_table is not None and weights is not None:
            label_table = label_table.with_columns(weight=weights)
        windows = self.windows.take_rows(rows)
        return replace(self, windows=windows, attribute_codes=self.attribute_codes[rows], label_table=label_table)

    def select_splits(self, *splits: str) -> Self:
        """Return the moments whose `split` is one of `splits`."""
        return self.take_rows(np.flatnonzero(self.moments["split"].is_in(splits).to_numpy()))

    def select_uniform_sample(self) -> Self:
        """Return the moments that form a uniform sample, if converting users were oversampled."""
        uniform_mask = self.moments["uniform"].to_numpy()
        return self if uniform_mask.all() else self.take_rows(np.flatnonzero(uniform_mask))

    def subsample_users(self, max_moment_count: int | None) -> Self:
        """Return the moments of a random fraction of the users, so that about `max_moment_count` remain."""
        if max_moment_count is None or len(self) <= max_moment_count:
            return self
        user_mask = np.random.default_rng(0).random(len(self.timeline.user_ids)) < max_moment_count / len(self)
        return self.take_rows(np.flatnonzero(user_mask[self.windows.user_index]))

    def iter_batches(self, batch_size: int) -> Iterator[Self]:
        """Yield consecutive batches. Empty examples yield one empty batch, so that results keep their shape."""
        for start in range(0, max(len(self), 1), batch_size):
            yield self.take_rows(slice(start, start + batch_size))

    def render_heatmaps(self) -> np.ndarray:
        """Return intensities as uint8 (moments, rows, columns)."""
        return self.encoder.renderer.render_heatmaps(self.history, self.windows)

    def encode_context(self) -> np.ndarray:
        """Return the time of day, the weekday and the attributes, as float32 (moments, inputs)."""
        return self.encoder.encode_context(self.windows.cutoff_time, self.timeline.timezone, self.attribute_codes)

    def make_side_targets(self) -> np.ndarray:
        """Return the task's side targets, as float32 (moments, targets)."""
        side_target_input = SideTargetInput(
            windows=self.windows,
            label_time=self.moments["label_time"].to_physical().to_numpy(writable=True),
            user_offsets=self.history.user_offsets,
            time=self.history.time,
            role_code=self.history.role_code,
            value=self.history.value,
            multiplicity=self.history.multiplicity,
            event_row=self.history.event_row,
            page_row=self.history.page_row,
            row_count=self.encoder.renderer.counted_row_count,
        )
        return self.encoder.task.make_side_targets(side_target_input)

    def get_trend(self) -> np.ndarray:
        """Return each moment's trend, which the calibration adds to its logit.

        For purchases, it is the log ratio of the conversion rate in the preceding days to the training rate. For any
        other outcome, it is the seasonal term, or 0 if there is none.
        """
        day = to_local_day(self.windows.cutoff_time, self.timeline.timezone)
        if not self.encoder.task.is_conversion:
            seasonal_logits = np.array(self.item_stats.seasonal_logits or [0.0])
            return seasonal_logits[day % len(seasonal_logits)]
        return self.item_stats.conversion_trend[self.item_stats.get_slots(day)]
