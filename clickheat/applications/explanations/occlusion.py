"""Explain a score by occlusion: remove a group of events, render the heatmap again, and score it again.

A group is a moment's events in one heatmap row and one age span. Masking the group's cells is not sufficient, because
the cumulative count, pause and item rows also depend on its events. Removing the events keeps all rows consistent,
works for every model, and gives a value that `score` reproduces.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from clickheat.applications.explanations.age_spans import get_age_spans
from clickheat.core.formatting import format_amount
from clickheat.core.objectives import Objective
from clickheat.core.progress import show_progress
from clickheat.data.timeline.timeline import MomentWindows
from clickheat.dataset.encoder import Encoder
from clickheat.dataset.examples import Examples
from clickheat.inference.run import Run
from clickheat.tasks.task import Task

MOMENTS_PER_BATCH = 50  # each moment is scored once for each of its groups
MIN_SIGNAL_USER_COUNT = 10  # a group's mean effect is reported only if this many sampled users have the group
MAX_OVERLAP_FRACTION = 0.5  # a group gets no sentence if earlier sentences cover a larger fraction of its events


class EventGroup(NamedTuple):
    """A moment's events in one heatmap row and one age span."""

    row_index: int
    span_index: int
    event_mask: np.ndarray  # one entry for each event in the moment's window


@dataclass(frozen=True)
class Explanation:
    """One moment's score and heatmap, and the effect of each group of its events."""

    user_id: str
    time_us: int
    score: float
    task: Task
    heatmap: np.ndarray
    effects: pl.DataFrame  # one row per group, by descending absolute `change`; `rank` is its sentence's number or null
    sentences: list[str]

    def describe_score(self) -> str:
        """Return a phrase with the score and what it predicts."""
        score_text = format_score(self.score, self.task.objective)
        relation = "chance of" if self.task.objective.is_classification else "predicted for"
        return f"{score_text} {relation} {self.task.outcome_description}"

    def format_numbered_sentences(self) -> list[str]:
        """Return `sentences`, numbered with the ranks in `effects`, or the reason why there are none."""
        if self.sentences:
            return [f"{rank}. {sentence}" for rank, sentence in enumerate(self.sentences, 1)]
        if self.heatmap.any():
            return ["No group of events that can be taken away changes the score."]
        if self.task.is_conversion:
            return ["The visitor has no events that the model can see, so the score is that of a stranger."]
        return ["The user has no events that the model can see, so the score is that of a user without a history."]


def explain_moment(run: Run, examples: Examples, max_sentence_count: int = 3) -> Explanation:
    """Explain the single moment in `examples`, with sentences for up to `max_sentence_count` of the largest effects."""
    score = float(run.predict(examples)[0])
    effects = _add_derived_columns(_compute_occlusion_effects(run, examples), examples.encoder)
    effects = effects.with_row_index("group_index")
    effects = effects.sort(pl.col("change").abs(), descending=True, maintain_order=True)
    top_effects = _select_top_effects(effects, examples, score, max_sentence_count)
    rank_by_group_index = {effect["group_index"]: rank for rank, effect in enumerate(top_effects, 1)}
    rank_column = pl.col("group_index").replace_strict(rank_by_group_index, default=None, return_dtype=pl.Int64)
    return Explanation(
        user_id=examples.timeline.user_ids[int(examples.windows.user_index[0])],
        time_us=int(examples.windows.cutoff_time[0]),
        score=score,
        task=run.task,
        heatmap=examples.render_heatmaps()[0],
        effects=effects.with_columns(rank=rank_column).drop("group_index", "moment_index"),
        sentences=[_format_effect(effect, run.task.objective) for effect in top_effects],
    )


def compute_key_signals(run: Run, examples: Examples, scores: np.ndarray, sample_size: int) -> pl.DataFrame:
    """Estimate each group's mean effect from about `sample_size` moments of `examples`.

    The column `share` is the fraction of moments that have the group. Rows are sorted by descending product of
    `share` and the absolute `change`. Moments with high `scores` are few and contain the rare events, so they
    are oversampled, and inverse-probability weights remove the bias.
    """
    magnitudes = np.abs(scores)
    importances = magnitudes + (magnitudes.mean() or 1)
    inclusion_probabilities = np.minimum(sample_size * importances / importances.sum(), 1)
    sample_mask = np.random.default_rng(0).random(len(inclusion_probabilities)) < inclusion_probabilities
    sample_indices = np.flatnonzero(sample_mask)
    sample_weights = 1 / inclusion_probabilities[sample_indices]
    effects = _compute_sample_effects(run, examples, sample_indices, sample_weights)

    weight = pl.col("weight")
    signals = effects.group_by("row", "span", maintain_order=True).agg(
        (pl.col(run.task.objective.score_column, "without") * weight).sum() / weight.sum(),
        share=weight.sum() / sample_weights.sum(),
        user_count=pl.col("user_index").n_unique(),
    )
    signals = signals.filter(pl.col("user_count") >= MIN_SIGNAL_USER_COUNT)
    signals = _add_derived_columns(signals, examples.encoder)
    return signals.sort(pl.col("change").abs() * pl.col("share"), descending=True, maintain_order=True)


def format_percent(probability: float) -> str:
    """Format `probability` as a percentage with one decimal place, or two if it is below 1%.

    >>> format_percent(0.314), format_percent(0.0031)
    ('31.4%', '0.31%')
    """
    return f"{probability:.1%}" if probability >= 0.01 else f"{probability:.2%}"


def format_score(score: float, objective: Objective) -> str:
    """Format `score` as a percentage if `objective` predicts classes, and otherwise as an amount."""
    return format_percent(score) if objective.is_classification else format_amount(score)


def _select_top_effects(
    effects: pl.DataFrame, examples: Examples, score: float, max_count: int
) -> list[dict[str, Any]]:
    """Return the first `max_count` rows of `effects` that change the formatted `score`.

    An event can be in both an event row and a page row, so a group that mostly overlaps the selected ones is skipped.
    """
    groups = list(_iter_event_groups(examples, 0))
    event_count = examples.windows.end[0] - examples.windows.begin[0]
    covered_mask = np.zeros(event_count, bool)
    top_effects: list[dict[str, Any]] = []
    for effect in effects.iter_rows(named=True):
        if len(top_effects) >= max_count:
            break
        event_mask = groups[effect["group_index"]].event_mask
        changes_score = format_score(effect["without"], examples.objective) != format_score(score, examples.objective)
        if changes_score and covered_mask[event_mask].mean() <= MAX_OVERLAP_FRACTION:
            covered_mask |= event_mask
            top_effects.append(effect)
    return top_effects


def _compute_sample_effects(
    run: Run, examples: Examples, sample_indices: np.ndarray, sample_weights: np.ndarray
) -> pl.DataFrame:
    """Compute the occlusion effects at `sample_indices` in batches, adding the columns `weight` and `user_index`."""
    batch_tables = []
    with show_progress("Computing the effects of events on the score", len(sample_indices)) as advance_progress:
        for batch_offset in range(0, len(sample_indices), MOMENTS_PER_BATCH):
            batch_slice = slice(batch_offset, batch_offset + MOMENTS_PER_BATCH)
            batch = examples.take_rows(sample_indices[batch_slice])
            effects = _compute_occlusion_effects(run, batch)
            moment_indices = effects["moment_index"].to_numpy()
            weights = sample_weights[batch_slice][moment_indices]
            user_indices = batch.windows.user_index[moment_indices]
            batch_tables.append(effects.with_columns(weight=weights, user_index=user_indices))
            advance_progress(len(batch))
    return pl.concat(batch_tables)


def _iter_event_groups(examples: Examples, moment_index: int) -> Iterator[EventGroup]:
    """Yield the groups of the moment at `moment_index`, except those whose removal moves it to an earlier session."""
    layout = examples.encoder.renderer.layout
    task = examples.encoder.task
    history = examples.history
    event_slice = slice(examples.windows.begin[moment_index], examples.windows.end[moment_index])
    ages_us = examples.windows.cutoff_time[moment_index] - history.time[event_slice]
    span_ends_us = [layout.bin_edges[span.end_column] for span in get_age_spans(layout, task)]
    span_indices = np.searchsorted(span_ends_us, ages_us, side="right")
    session_indices = examples.timeline.sessions.index_by_event[event_slice]
    for row_indices in (history.event_row[event_slice], history.page_row[event_slice]):
        rendered_mask = (row_indices >= 0) & (ages_us < layout.history_us)
        group_keys = set(zip(row_indices[rendered_mask].tolist(), span_indices[rendered_mask].tolist(), strict=True))
        for row_index, span_index in sorted(group_keys):
            event_mask = (row_indices == row_index) & (span_indices == span_index)
            # A moment at a click moves to the latest remaining event, if there is one.
            can_move = _has_movable_moments(task) and ages_us[-1] <= 0 and not event_mask.all()
            changes_session = can_move and session_indices[~event_mask][-1] != session_indices[-1]
            if not changes_session:
                yield EventGroup(row_index, span_index, event_mask)


def _has_movable_moments(task: Task) -> bool:
    """Return whether a moment at a click follows the latest remaining event.

    A midnight stays fixed, although in a log of dates it coincides with the events of its day.
    """
    return task.is_conversion or task.is_asked_at_events


def _compute_occlusion_effects(run: Run, examples: Examples) -> pl.DataFrame:
    """Return one row per moment and group, with the score and its value `without` the group's events."""
    rows = []
    remaining_event_indices = []
    for moment_index in range(len(examples)):
        window_offset = examples.windows.begin[moment_index]
        for group in _iter_event_groups(examples, moment_index):
            event_count = examples.history.multiplicity[window_offset + np.flatnonzero(group.event_mask)].sum()
            rows.append((moment_index, group.row_index, group.span_index, int(event_count)))
            remaining_event_indices.append(window_offset + np.flatnonzero(~group.event_mask))
    schema = dict.fromkeys(("moment_index", "row", "span", "events"), pl.Int64)
    effects = pl.DataFrame(rows, schema, orient="row")
    moment_indices = effects["moment_index"].to_numpy(writable=True)
    occluded_examples = _build_occluded_examples(examples.take_rows(moment_indices), remaining_event_indices)
    scores = pl.Series(run.task.objective.score_column, run.predict(examples)[moment_indices])
    return effects.with_columns(scores, without=run.predict(occluded_examples))


def _build_occluded_examples(examples: Examples, remaining_event_indices: list[np.ndarray]) -> Examples:
    """Return `examples` with each moment as a separate user who has only its `remaining_event_indices`.

    The cutoff time of a moment at a click moves to the latest remaining event.
    """
    timeline = examples.timeline
    windows = examples.windows
    event_indices = np.concatenate([np.empty(0, np.int64), *remaining_event_indices])
    user_offsets = np.cumsum([0, *map(len, remaining_event_indices)])
    begin_offsets = user_offsets[:-1]
    end_offsets = user_offsets[1:]

    at_click_mask = windows.cutoff_time == timeline.time[windows.end - 1]
    move_mask = at_click_mask & (end_offsets > begin_offsets) & _has_movable_moments(examples.encoder.task)
    cutoff_times_us = windows.cutoff_time.copy()
    cutoff_times_us[move_mask] = timeline.time[event_indices[end_offsets[move_mask] - 1]]

    user_indices = np.arange(len(remaining_event_indices), dtype=np.int32)
    occluded_windows = MomentWindows(user_indices, cutoff_times_us, begin_offsets, end_offsets)
    user_ids = timeline.user_ids.gather(windows.user_index)
    return examples.keep_events(event_indices, user_ids, user_offsets, occluded_windows)


def _add_derived_columns(effects: pl.DataFrame, encoder: Encoder) -> pl.DataFrame:
    """Add to `effects` the row label (`event`), the span description (`when`) and the `change` in the score."""
    row_labels = pl.Series(encoder.renderer.row_labels)
    span_descriptions = pl.Series([span.description for span in get_age_spans(encoder.renderer.layout, encoder.task)])
    return effects.with_columns(
        event=row_labels.gather(effects["row"]),
        when=span_descriptions.gather(effects["span"]),
        change=pl.col(encoder.task.objective.score_column) - pl.col("without"),
    )


def _format_effect(effect: dict[str, Any], objective: Objective) -> str:
    """Format `effect`, a row of the effects table, as a sentence."""
    event_count_text = "1 event" if effect["events"] == 1 else f"{effect['events']:,} events"
    direction = "raised" if effect["change"] > 0 else "lowered"
    occluded_score = format_score(effect["without"], objective)
    score_text = f"from {occluded_score} to {format_score(effect[objective.score_column], objective)}"
    return f"“{effect['event']}” {effect['when']} ({event_count_text}) {direction} the score {score_text}."
