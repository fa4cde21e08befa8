"""Assign users to segments as of a cutoff time, at the moments that `score` uses.

A daily network embeds each user at the cutoff time. It is trained only on recently active users, so all other users
form one lapsed segment. A session network embeds each user in their last session before any purchase, so that no
segment merely identifies the users who have just paid. An outcome task is treated like a daily one, unless it is asked
at events: then each user is embedded at their last event. Users who are not eligible for the outcome are omitted.
"""

from typing import NamedTuple

import numpy as np
import polars as pl

from clickheat.applications.segments.segmentation import Segmentation
from clickheat.core.progress import show_progress
from clickheat.data.timeline.timeline import NEVER
from clickheat.dataset.examples import Examples
from clickheat.inference.run import Run
from clickheat.training.clustering import fit_clustering, fit_outcome_clustering

CLUSTER_SAMPLE_SIZE = 30_000  # users on whom k-means is fitted


class SegmentAssignment(NamedTuple):
    """Users in random order, with their segments."""

    examples: Examples  # one moment per user
    segment_numbers: np.ndarray  # 1-based
    map_coordinates: np.ndarray  # (users, 2); NaN for lapsed users

    def sum_by_segment(self, segment_count: int, values: np.ndarray | pl.Series | None = None) -> np.ndarray:
        """Return each segment's sum of `values`, which has one element per user, or else its number of users."""
        return np.bincount(self.segment_numbers, values, segment_count + 1)[1:]


def fit_segments(run: Run, examples: Examples, segment_count: int | None, cutoff_time_us: int) -> Segmentation:
    """Fit an unnamed segmentation on a sample of the users in `examples`, from their events up to `cutoff_time_us`."""
    has_lapsed_segment = not (run.task.is_session_level or run.task.has_per_user_moments)
    lapsed_after_us = run.task.max_event_age if has_lapsed_segment else None
    user_examples, active_rows = _select_user_moments(examples, lapsed_after_us, cutoff_time_us, CLUSTER_SAMPLE_SIZE)
    sample = user_examples.take_rows(active_rows)
    embeddings = run.model.compute_embeddings(sample)
    predictions = run.predict(sample)
    if run.task.is_conversion:
        clustering = fit_clustering(embeddings, predictions, segment_count, has_lapsed_segment)
    else:
        objective = run.task.objective
        clustering = fit_outcome_clustering(embeddings, predictions, objective, segment_count, has_lapsed_segment)
    return Segmentation.from_clustering(clustering, run.fingerprint, lapsed_after_us)


def assign_users(
    run: Run,
    examples: Examples,
    segmentation: Segmentation,
    cutoff_time_us: int,
    max_user_count: int | None = None,
    max_idle_us: int = NEVER,
) -> SegmentAssignment:
    """Assign the users in `examples` to segments, from their events up to `cutoff_time_us`.

    With `max_user_count`, assign a random sample that has at most that many users who are not lapsed. Without a
    lapsed segment, only the users with an event within `max_idle_us` before the cutoff are assigned.
    """
    user_examples, active_rows = _select_user_moments(
        examples, segmentation.lapsed_after_us, cutoff_time_us, max_user_count, max_idle_us
    )
    batch_results = []
    with show_progress(f"Assigning {len(active_rows):,} users to segments", len(active_rows)) as advance:
        for batch in user_examples.take_rows(active_rows).iter_batches(CLUSTER_SAMPLE_SIZE):
            embeddings = run.model.compute_embeddings(batch)
            batch_results.append(segmentation.assign_embeddings(embeddings))
            advance(len(batch))
    batch_numbers, batch_coordinates = zip(*batch_results, strict=True)

    segment_numbers = np.full(len(user_examples), segmentation.segment_count)  # lapsed users keep this last number
    segment_numbers[active_rows] = np.concatenate(batch_numbers)
    map_coordinates = np.full((len(user_examples), 2), np.nan)
    map_coordinates[active_rows] = np.concatenate(batch_coordinates)
    return SegmentAssignment(user_examples, segment_numbers, map_coordinates)


def _select_user_moments(
    examples: Examples,
    lapsed_after_us: int | None,
    cutoff_time_us: int,
    max_user_count: int | None,
    max_idle_us: int = NEVER,
) -> tuple[Examples, np.ndarray]:
    """Return one example per user in random order, and the rows of up to `max_user_count` users who are not lapsed.

    A user whose first moment is after `cutoff_time_us`, or who is not eligible then, gets no example.
    """
    timeline = examples.timeline
    user_indices = np.random.default_rng(0).permutation(len(timeline.user_ids))
    user_indices = user_indices[np.diff(timeline.user_offsets)[user_indices] > 0]  # all events may be excluded
    first_event_times = timeline.time[timeline.user_offsets[user_indices]]
    first_moment_times = first_event_times + (examples.encoder.task.first_event_delay or 0)
    eligible_mask = examples.encoder.task.is_eligible(
        timeline, user_indices, np.full(len(user_indices), cutoff_time_us)
    )
    user_indices = user_indices[eligible_mask & (first_moment_times <= cutoff_time_us)]
    cutoff_times = np.full(len(user_indices), cutoff_time_us)
    windows = timeline.locate_windows(user_indices, cutoff_times, lapsed_after_us or max_idle_us)
    active_mask = windows.end > windows.begin

    if lapsed_after_us is not None:
        sample_mask = np.cumsum(active_mask) <= (max_user_count or len(user_indices))
        user_examples = examples.replace_moments(user_indices[sample_mask], cutoff_times[sample_mask])
        return user_examples, np.flatnonzero(active_mask[sample_mask])

    last_event_indices = windows.end[active_mask][:max_user_count] - 1
    moment_times = examples.encoder.task.find_latest_moments(timeline, last_event_indices)
    user_examples = examples.replace_moments(timeline.user_index[last_event_indices], moment_times)
    return user_examples, np.arange(len(user_examples))
