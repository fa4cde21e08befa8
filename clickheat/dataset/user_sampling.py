"""Sampling of users, for inputs that exceed a budget of events. A sampled user keeps all of their events.

Users who convert carry most of the information, so they get up to half of the budget however rare they are. Weights
correct for this oversampling.
"""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import polars as pl

from clickheat.core.errors import ClickheatError
from clickheat.core.progress import log
from clickheat.data.ingest.events import Events
from clickheat.data.ingest.privacy import quote_value
from clickheat.data.shards.shards import Shards
from clickheat.data.timeline.timeline import Timeline
from clickheat.data.validation.interface import ANY_CONVERSION_TASK, TaskRequirements
from clickheat.data.validation.validated_events import ValidatedEvents, validate_training_events
from clickheat.tasks.task import Task

MAX_SAMPLE_EVENTS = 3_000_000  # the budget for purposes other than training, where the task sets it
CONVERTER_BUDGET_FRACTION = 0.5
HASH_SEED_OFFSET = 2**32  # makes the sample independent of other hashes of the user id
HASH_RANGE = 2.0**64


@dataclass(frozen=True)
class SamplingRates:
    """The probabilities with which users with and without a purchase are sampled."""

    converter_rate: float = 1.0
    non_converter_rate: float = 1.0
    seed: int = 0

    def add_weight_columns(self, timeline: Timeline, moments: pl.DataFrame) -> pl.DataFrame:
        """Add the `weight` and the `uniform` flag of each moment's user to `moments`."""
        user_index = moments["user_index"].to_numpy()
        return moments.with_columns(
            weight=self.compute_user_weights(timeline)[user_index],
            uniform=self.compute_uniform_mask(timeline.user_ids)[user_index],
        )

    def compute_user_weights(self, timeline: Timeline) -> np.ndarray:
        """Return the weight of each user in `timeline`, which corrects for the oversampling of converters."""
        return np.where(timeline.has_purchase, 1, self.converter_rate / self.non_converter_rate).astype(np.float32)

    def compute_uniform_mask(self, user_ids: pl.Series) -> np.ndarray:
        """Return a mask of the `user_ids` that are sampled even without a purchase. They form a uniform sample."""
        return self._hash_to_unit_interval(user_ids) <= self.non_converter_rate

    def sample_events(self, events: Events) -> pl.DataFrame:
        """Return the rows of `events` that belong to sampled users."""
        hashes = self._hash_to_unit_interval(events.table["user"])
        candidate_mask = hashes <= self.converter_rate
        candidates = events.table.filter(candidate_mask)
        uniform_mask = pl.Series(hashes[candidate_mask] <= self.non_converter_rate)
        converter_ids = events.filter_by_role("purchase", candidates)["user"].implode()
        sample = candidates.filter(pl.col("user").is_in(converter_ids) | uniform_mask)
        # A filtered table still references the strings of the dropped rows. The copy releases them.
        return pl.read_ipc_stream(sample.write_ipc_stream(None).getvalue())

    def _hash_to_unit_interval(self, user_ids: pl.Series) -> np.ndarray:
        return user_ids.hash(HASH_SEED_OFFSET + self.seed).to_numpy() / HASH_RANGE


class UserSample(NamedTuple):
    """The events of the sampled users, and the rates at which they were sampled."""

    events: Events
    rates: SamplingRates = SamplingRates()


class TrainingSample(NamedTuple):
    """A sample of users to train on, with the validation result and the counts of all users."""

    events: Events
    timeline: Timeline
    rates: SamplingRates
    validated: ValidatedEvents


@dataclass(frozen=True)
class UserSampler:
    """Takes any number of samples from `shards`, which it validates once."""

    shards: Shards
    task: TaskRequirements = ANY_CONVERSION_TASK  # determines the checks and repairs

    @cached_property
    def validated(self) -> ValidatedEvents:
        return validate_training_events(self.shards, self.task)

    def select_all_users(self) -> TrainingSample:
        """Return all events in memory."""
        if self.validated.scan.sorted_events:
            events, timeline = self.validated.scan.sorted_events
        else:
            events = _collect_all_events(self.validated.shards)
            timeline = Timeline.from_events(events)
        return TrainingSample(events, timeline, SamplingRates(), self.validated)

    def sample_for_task(self, task: Task, seed: int) -> TrainingSample:
        """Return the users on whom `task` is trained. If it has a label table, they include those without events."""
        user_ids = task.labeled_user_ids
        if user_ids is None:
            return self.sample_users(task.max_training_events, seed, oversample_converters=task.is_conversion)
        if self.shards.event_count <= task.max_training_events:
            sample = self.select_all_users()
        else:
            sample = self._sample_labeled_users(user_ids, task.max_training_events, seed)
        sampled_ids = user_ids.filter(sample.rates.compute_uniform_mask(user_ids))
        timeline = sample.timeline.add_users(sampled_ids)
        _check_labeled_users(sampled_ids, timeline)
        return sample._replace(timeline=timeline)

    def _sample_labeled_users(self, user_ids: pl.Series, max_events: int, seed: int) -> TrainingSample:
        shards = self.validated.shards.transform_events(partial(_select_users, user_ids))
        event_count = sum(shards.map_events(lambda events: len(events.table), "Counting the labeled users' events"))
        rate = min(max_events / max(event_count, 1), 1)
        return self._collect_sample(shards, SamplingRates(rate, rate, seed))

    def _collect_sample(self, shards: Shards, rates: SamplingRates) -> TrainingSample:
        events = shards.collect_events(rates.sample_events, "Sampling users")
        events = replace(events, table=events.table.rechunk())
        if rates.converter_rate == rates.non_converter_rate:
            log.info(f"Training on {rates.converter_rate:.1%} of the users")
        else:
            log.info(
                f"Training on {rates.converter_rate:.1%} of the users who converted and "
                f"{rates.non_converter_rate:.1%} of the others"
            )
        timeline = replace(Timeline.from_events(events), global_daily_volume=self.shards.daily_volume)
        return TrainingSample(events, timeline, rates, self.validated)

    def sample_users(self, max_events: int, seed: int, oversample_converters: bool = True) -> TrainingSample:
        """Return a sample of about `max_events` events, or all events if there are no more than that."""
        if self.shards.event_count <= max_events:
            return self.select_all_users()
        rates = self._compute_rates(max_events, seed, oversample_converters)
        return self._collect_sample(self.validated.shards, rates)

    def _compute_rates(self, max_events: int, seed: int, oversample_converters: bool) -> SamplingRates:
        event_count = self.shards.event_count
        converter_event_count = self.validated.scan.converter_event_count
        converter_rate = max_events / event_count
        if oversample_converters:
            oversampled_rate = CONVERTER_BUDGET_FRACTION * max_events / max(converter_event_count, 1)
            converter_rate = min(max(oversampled_rate, converter_rate), 1)
        if converter_event_count == event_count or not oversample_converters:
            return SamplingRates(converter_rate, converter_rate, seed)
        remaining_budget = max_events - converter_rate * converter_event_count
        non_converter_rate = remaining_budget / (event_count - converter_event_count)
        return SamplingRates(converter_rate, min(non_converter_rate, converter_rate), seed)


def sample_uniformly(shards: Shards, user_ids: pl.Series | None = None) -> UserSample:
    """Return all events, or a uniform sample of users if there are more than MAX_SAMPLE_EVENTS. No check is run.

    Given `user_ids`, only their events are considered.
    """
    event_count = shards.event_count
    if user_ids is not None:
        shards = shards.transform_events(partial(_select_users, user_ids))
        event_count = sum(shards.map_events(lambda events: len(events.table), "Counting the labeled users' events"))
    if event_count <= MAX_SAMPLE_EVENTS:
        return UserSample(_collect_all_events(shards))
    rate = MAX_SAMPLE_EVENTS / event_count
    rates = SamplingRates(rate, rate)
    return UserSample(shards.collect_events(rates.sample_events, f"Sampling {rate:.1%} of the users"), rates)


def _select_users(user_ids: pl.Series, events: Events) -> Events:
    return replace(events, table=events.table.filter(pl.col("user").is_in(user_ids.implode())))


def _check_labeled_users(user_ids: pl.Series, timeline: Timeline) -> None:
    """Raise ClickheatError if none of the labeled `user_ids` has an event in `timeline`, and warn if most have none."""
    missing_ids = timeline.user_ids.filter(np.diff(timeline.user_offsets) == 0)
    if len(missing_ids) <= len(user_ids) / 2:
        return
    message = (
        f"{len(missing_ids):,} of the {len(user_ids):,} user ids in the --labels table, such as "
        f"{quote_value(missing_ids[0])}, match no events. Use the same ids in both, or select the events' column of "
        "those ids with --user."
    )
    if len(missing_ids) == len(user_ids):
        raise ClickheatError(message)
    log.warning(message)


def _collect_all_events(shards: Shards) -> Events:
    return shards.collect_events(lambda events: events.table, "Collecting the events")
