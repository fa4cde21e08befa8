"""Compute an audience's `reason` column by occlusion: remove each group of a user's events, and predict again.

A reason names the action and the type of browsing whose removal lowers the probability most, the larger effect first.
They are ranked separately because browsing usually has the largest effect, and would hide an action such as a cart.
For an outcome task, the actions are the log's own event names, and inactivity takes the place of browsing.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import polars as pl

from clickheat.core.durations import DAY
from clickheat.data.timeline.timeline import CART, CHECKOUT, LOGIN, PURCHASE, REVIEW, WISHLIST, MomentWindows, Timeline
from clickheat.dataset.examples import Examples
from clickheat.inference.run import Run

MIN_RELATIVE_DECREASE = 0.1  # an occlusion that lowers a conversion probability by a smaller fraction is not reported
MIN_LOGIT_DECREASE = 0.1  # the same for an outcome task, whose scores can be close to 1 or negative
MIN_INACTIVITY_US = 2 * DAY
ACTION_DESCRIPTIONS = {
    CART: "added to the cart",
    CHECKOUT: "reached the checkout",
    WISHLIST: "added to a wishlist",
    PURCHASE: "converted before",
    LOGIN: "logged in",
    REVIEW: "wrote a review",
}
COUNT_TEXT = pl.when(pl.col("count") == 1).then(pl.lit("")).otherwise(pl.format(" {} times, the latest", "count"))
AGE_TEXT = (
    pl.when(pl.col("age_us") < DAY)
    .then(pl.lit("in the last day"))
    .when(pl.col("age_us") < 2 * DAY)
    .then(pl.lit("1 day ago"))
    .otherwise(pl.format("{} days ago", pl.col("age_us") // DAY))
)


class ReasonOcclusion(NamedTuple):
    """A group of events to remove, and the text that describes it. The masks have an entry per timeline event."""

    removed_mask: np.ndarray
    counted_mask: np.ndarray  # the events that the column `count` counts
    description: pl.Expr  # reads the columns `count` and `age_us`
    is_action: bool  # false for browsing and inactivity


def find_reasons(run: Run, examples: Examples, scores: np.ndarray, cutoff_time_us: int) -> pl.Series:
    """Return a sentence per example that explains its entry in `scores`, with ages as of `cutoff_time_us`.

    `examples` must have at most one example per user. If no occlusion lowers the score enough, the sentence gives only
    the age of the latest event and, for an outcome task, the event count.
    """
    timeline = examples.timeline
    windows = examples.windows
    begin_by_user, end_by_user = np.zeros((2, len(timeline.user_ids)), np.int64)
    begin_by_user[windows.user_index] = windows.begin
    end_by_user[windows.user_index] = windows.end
    event_index = np.arange(len(timeline.time))
    window_end = end_by_user[timeline.user_index]
    visible_mask = (event_index >= begin_by_user[timeline.user_index]) & (event_index < window_end)

    latest_event_age_us = cutoff_time_us - timeline.time[windows.end - 1]
    if run.task.is_conversion:
        max_scores = (1 - MIN_RELATIVE_DECREASE) * scores
        occlusions = _iter_conversion_occlusions(timeline, visible_mask, window_end - 1)
        default_text = "visited " + AGE_TEXT
        effects = []
    else:
        objective = run.task.objective
        max_scores = objective.to_predictions(objective.to_logits(scores) - MIN_LOGIT_DECREASE)
        occlusions = _iter_name_occlusions(run, timeline, visible_mask, window_end - 1)
        default_text = _describe_events("event")
        effects = [_evaluate_inactivity(run, examples, latest_event_age_us)]

    effects += [_evaluate_occlusion(run, examples, visible_mask, occlusion, cutoff_time_us) for occlusion in occlusions]
    candidates = pl.concat(effects)
    is_decrease = candidates["occluded_score"].to_numpy() < max_scores[candidates["example_index"].to_numpy()]
    candidates = candidates.filter(is_decrease).sort("occluded_score", "description")
    strongest_effects = candidates.unique(["example_index", "is_action"], keep="first", maintain_order=True)
    descriptions = strongest_effects.group_by("example_index").agg(pl.col("description").str.join("; "))

    event_count = _sum_multiplicities(timeline, visible_mask)[windows.user_index]
    reasons = pl.DataFrame(
        {"example_index": np.arange(len(examples)), "age_us": latest_event_age_us, "count": event_count}
    )
    reasons = reasons.join(descriptions, "example_index", "left", maintain_order="left")
    text = pl.coalesce("description", default_text)
    return reasons.select(text.str.head(1).str.to_uppercase() + text.str.slice(1)).to_series()


def _iter_conversion_occlusions(
    timeline: Timeline, visible_mask: np.ndarray, last_event_index: np.ndarray
) -> Iterator[ReasonOcclusion]:
    """Yield an occlusion for each action, one for browsing in earlier sessions, and one for that in the last session.

    `last_event_index` maps each event to the last visible event of its user.
    """
    for role_code, action_description in ACTION_DESCRIPTIONS.items():
        action_mask = visible_mask & (timeline.role_code == role_code)
        description = pl.format("{}{} {}", pl.lit(action_description), COUNT_TEXT, AGE_TEXT)
        yield ReasonOcclusion(action_mask, action_mask, description, is_action=True)

    browsing_mask = visible_mask & ~np.isin(timeline.role_code, list(ACTION_DESCRIPTIONS))
    session_index = timeline.sessions.index_by_event
    last_session_mask = session_index == session_index[last_event_index]
    session_start_mask = (np.diff(session_index, prepend=-1) > 0) | ~np.roll(visible_mask, 1)
    yield ReasonOcclusion(
        removed_mask=browsing_mask & ~last_session_mask,
        counted_mask=visible_mask & session_start_mask,
        description=pl.format("made {} visits", "count"),
        is_action=False,
    )

    before_last_click_mask = timeline.time < timeline.time[last_event_index]
    yield ReasonOcclusion(
        removed_mask=browsing_mask & last_session_mask & before_last_click_mask,
        counted_mask=visible_mask & last_session_mask & timeline.click_start_mask,
        description=pl.format("made {} clicks on the last visit", "count"),
        is_action=False,
    )


def _iter_name_occlusions(
    run: Run, timeline: Timeline, visible_mask: np.ndarray, last_event_index: np.ndarray
) -> Iterator[ReasonOcclusion]:
    """Yield an occlusion for each event name that has a heatmap row.

    A user without other events keeps the last click, because few training moments have an empty history.
    """
    row_names = run.encoder.renderer.rows.event_names
    last_click_mask = timeline.time == timeline.time[last_event_index]
    for name in row_names:
        code_mask = np.array([event_name == name for event_name in timeline.event_names])
        name_mask = visible_mask & code_mask[timeline.event_code]
        has_other_events = _count_events_per_user(timeline, visible_mask & ~name_mask) > 0
        removed_mask = name_mask & (has_other_events[timeline.user_index] | ~last_click_mask)
        description = _describe_events(f"{name} event" if len(row_names) > 1 else "event")
        yield ReasonOcclusion(removed_mask, name_mask, description, is_action=True)


def _describe_events(noun: str) -> pl.Expr:
    """Return a text such as "3 login events, the latest 2 days ago", given the `noun` "login event"."""
    plural_suffix = pl.when(pl.col("count") == 1).then(pl.lit("")).otherwise(pl.lit("s, the latest"))
    return pl.format("{} {}{} {}", "count", pl.lit(noun), plural_suffix, AGE_TEXT)


def _evaluate_inactivity(run: Run, examples: Examples, latest_event_age_us: np.ndarray) -> pl.DataFrame:
    """Return the score of each inactive user's example if its moment directly followed the latest event."""
    example_index = np.flatnonzero(latest_event_age_us >= MIN_INACTIVITY_US)
    windows = examples.windows.take_rows(example_index)
    moment_time = run.task.find_latest_moments(examples.timeline, windows.end - 1)
    scores = run.predict(examples.replace_moments(windows.user_index, moment_time))
    effects = pl.DataFrame(
        {"example_index": example_index, "occluded_score": scores, "age_us": latest_event_age_us[example_index]}
    )
    description = pl.format("no event for {} days", pl.col("age_us") // DAY)
    return effects.select("example_index", "occluded_score", description=description, is_action=False)


def _evaluate_occlusion(
    run: Run, examples: Examples, visible_mask: np.ndarray, occlusion: ReasonOcclusion, cutoff_time_us: int
) -> pl.DataFrame:
    """Return the score without the events of `occlusion`, and their description, for each example that has any."""
    timeline = examples.timeline
    affected_user_mask = _count_events_per_user(timeline, occlusion.removed_mask) > 0
    example_index = np.flatnonzero(affected_user_mask[examples.windows.user_index])
    user_index = examples.windows.user_index[example_index]
    cutoff_time = examples.windows.cutoff_time[example_index]

    keep_mask = visible_mask & ~occlusion.removed_mask & affected_user_mask[timeline.user_index]
    user_offsets = np.append(0, np.cumsum(_count_events_per_user(timeline, keep_mask)))
    occluded_windows = MomentWindows(user_index, cutoff_time, user_offsets[user_index], user_offsets[user_index + 1])
    occluded_examples = examples.take_rows(example_index).keep_events(
        np.flatnonzero(keep_mask), timeline.user_ids, user_offsets, occluded_windows
    )

    counted_index = np.flatnonzero(occlusion.counted_mask)
    last_counted_index = np.zeros(len(timeline.user_ids), np.int64)
    np.maximum.at(last_counted_index, timeline.user_index[counted_index], counted_index)
    count_events = _sum_multiplicities if occlusion.is_action else _count_events_per_user
    effects = pl.DataFrame(
        {
            "example_index": example_index,
            "occluded_score": run.predict(occluded_examples),
            "count": count_events(timeline, occlusion.counted_mask)[user_index],
            "age_us": cutoff_time_us - timeline.time[last_counted_index[user_index]],
        }
    )
    return effects.select(
        "example_index", "occluded_score", description=occlusion.description, is_action=occlusion.is_action
    )


def _sum_multiplicities(timeline: Timeline, event_mask: np.ndarray) -> np.ndarray:
    """Return for each user the number of events that the rows in `event_mask` stand for."""
    sums = np.bincount(timeline.user_index[event_mask], timeline.multiplicity[event_mask], len(timeline.user_ids))
    return sums.astype(np.int64)


def _count_events_per_user(timeline: Timeline, event_mask: np.ndarray) -> np.ndarray:
    return np.bincount(timeline.user_index[event_mask], minlength=len(timeline.user_ids))
