"""Compute gains curves, the recall in each top fraction of a ranking, for models and for baseline rules."""

from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np
import polars as pl

from clickheat.core.scorecard import aggregate_sessions, compute_gains
from clickheat.data.ingest.events import Events
from clickheat.data.ingest.privacy import pseudonymize_ids
from clickheat.data.shards.shards import Shards
from clickheat.data.timeline.timeline import CART, CHECKOUT, NEVER, PURCHASE, Timeline
from clickheat.inference.run import Run

BASELINE_RULES = ("has a cart", "most recent first", "most clicks first")
TARGETED_FRACTIONS = np.linspace(0, 1, 401)
TOP_FRACTION = 0.1  # the fraction of a ranking whose recall the report quotes
MIN_RULE_SCORE = -NEVER  # ranks last; assigned if the user has no event that the rule requires


@dataclass(frozen=True)
class GainsCurves:
    """Gains curves over one set of sessions. Each session counts once, at its maximum score."""

    curves: dict[str, np.ndarray]  # model or baseline rule name -> recall at each of TARGETED_FRACTIONS
    buyer_count: int  # distinct users with a positive label

    @classmethod
    def from_moments(cls, moments: pl.DataFrame, model_names: list[str]) -> Self:
        """Compute the curves from labeled `moments` with a score column for each model and each baseline rule."""
        curves = {}
        for name in (*model_names, *BASELINE_RULES):
            session_labels, session_scores = aggregate_sessions(moments, name)
            curves[name] = compute_gains(session_labels, session_scores, TARGETED_FRACTIONS)
        return cls(curves, moments.filter("label")["user"].n_unique())

    def get_top_recall(self, name: str) -> float:
        """Return the recall at `TOP_FRACTION` of the model or baseline rule called `name`."""
        return float(np.interp(TOP_FRACTION, TARGETED_FRACTIONS, self.curves[name]))

    @property
    def model_name(self) -> str:
        """The name of the evaluated model, whose curve is first."""
        return next(iter(self.curves))

    @property
    def best_rule_name(self) -> str:
        """The name of the baseline rule with the highest recall at `TOP_FRACTION`."""
        return max(BASELINE_RULES, key=self.get_top_recall)


def score_baseline_rules(
    timeline: Timeline, user_indices: np.ndarray, cutoff_times_us: np.ndarray, in_session: bool
) -> pl.DataFrame:
    """Score each moment with each of the `BASELINE_RULES`, using only the events up to its cutoff time.

    - "has a cart" is the recency of the user's latest cart or checkout event, unless a purchase follows that event.
    - "most recent first" is the recency of the user's latest event. If `in_session` is true, it is the recency of
      the previous session, and new users rank last.
    - "most clicks first" is the number of clicks after the first one in the latest session.
    """
    last_event_indices = timeline.locate_windows(user_indices, cutoff_times_us, history_us=0).end - 1
    session_offsets = timeline.sessions.first_event[timeline.sessions.index_by_event[last_event_indices]]
    user_offsets = timeline.user_offsets[user_indices]

    def find_latest_events(*role_codes: int) -> np.ndarray:
        """Return the index of the latest event with one of `role_codes`, which may belong to a preceding user."""
        role_mask = np.isin(timeline.role_code, role_codes)
        matching_indices = np.where(role_mask, np.arange(len(role_mask)), -1)
        return np.maximum.accumulate(matching_indices)[last_event_indices]

    def compute_recency(event_indices: np.ndarray) -> np.ndarray:
        """Return the negated age of each event, or `MIN_RULE_SCORE` if it does not belong to the moment's user."""
        return np.where(event_indices >= user_offsets, timeline.time[event_indices] - cutoff_times_us, MIN_RULE_SCORE)

    cart_recency = compute_recency(find_latest_events(CART, CHECKOUT))
    purchase_recency = compute_recency(find_latest_events(PURCHASE))
    cart_scores = np.where(cart_recency > purchase_recency, cart_recency, MIN_RULE_SCORE)
    recency_scores = compute_recency(session_offsets - 1 if in_session else last_event_indices)
    click_numbers = np.cumsum(timeline.click_start_mask)
    click_scores = click_numbers[last_event_indices] - click_numbers[session_offsets]
    return pl.DataFrame([cart_scores, recency_scores, click_scores], BASELINE_RULES)


def compute_audience_gains(daily_run: Run, shards: Shards) -> GainsCurves:
    """Compute the gains of `daily_run` on its held-out moments. `shards` must hold the events it was trained on."""
    model_name = daily_run.model.name
    moments = daily_run.held_out.predictions.select("user", "time", "session", "label", model_name)
    scored_shards = shards.map_events(partial(_add_baseline_scores, moments), "Scoring the baseline rules")
    return GainsCurves.from_moments(pl.concat(scored_shards), [model_name])


def _add_baseline_scores(moments: pl.DataFrame, events: Events) -> pl.DataFrame:
    """Return the `moments` of the users in `events`, with a score column for each baseline rule."""
    timeline = Timeline.from_events(events)
    # A run stores pseudonymized user ids, so the join key must be pseudonymized too.
    users = pseudonymize_ids(timeline.user_ids).alias("user").to_frame().with_row_index("user_index")
    shard_moments = moments.join(users, "user")
    user_indices = shard_moments["user_index"].to_numpy()
    cutoff_times_us = shard_moments["time"].to_physical().to_numpy()
    return shard_moments.hstack(score_baseline_rules(timeline, user_indices, cutoff_times_us, in_session=False))
