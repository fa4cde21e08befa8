"""Simulate the events and reviews of a shop. Each iteration simulates the next session of all remaining users.

A session's purchase intent depends on the user, the traffic source, and whether the cart has items. The result for a
seed depends on the order of all calls to the random generator, in every module of this package.

>>> simulate_events(users=50, seed=1).columns
['user', 'time', 'event', 'item', 'value', 'category', 'device', 'source', 'country']
"""

from collections.abc import Iterator

import numpy as np
import polars as pl

from clickheat.core.durations import DAY, MINUTE, SECOND
from clickheat.data.ingest.events import TIME_DTYPE
from clickheat.data.simulator.catalog import CATEGORIES, ITEMS_PER_CATEGORY, SimulatedCatalog, make_item_ids
from clickheat.data.simulator.cohorts import START_TIME_US, sample_user_ids, split_cohorts
from clickheat.data.simulator.distributions import (
    AttributeLevel,
    sample_attribute,
    sample_bernoulli,
    sample_time_of_day,
)
from clickheat.data.simulator.sessions import (
    EMAIL_OPEN,
    EVENT_NAMES,
    ScheduledSessions,
    SessionOutcomes,
    simulate_sessions,
)
from clickheat.data.simulator.users import COUNTRIES, DEVICES, SimulatedUsers, sample_users

USERS_PER_REVIEW = 4
WEEKDAY_WEIGHTS = np.array([1.1, 1.05, 1.0, 1.0, 0.9, 0.85, 1.1])  # from Monday
MIN_SESSION_GAP_US = 35 * MINUTE  # above the 30 minutes of inactivity that end a session

TRAFFIC_SOURCES = {
    "organic": AttributeLevel(0.4, 0.0),
    "paid": AttributeLevel(0.2, 0.15),
    "social": AttributeLevel(0.14, -0.45),
    "other": AttributeLevel(0.26, 0.1),
}
NEWSLETTER_SOURCE_CODE = len(TRAFFIC_SOURCES)
NEWSLETTER_INTENT_EFFECT = 0.2


def simulate_events(users: int = 15_000, days: int = 60, seed: int = 0) -> pl.DataFrame:
    """Return the events of `users` users over `days` days. The result is deterministic for a given `seed`.

    With the defaults, about 4% of the users' last sessions convert.
    """
    return pl.concat(simulate_cohorts(users, days, seed))


def simulate_cohorts(user_count: int, day_count: int, seed: int) -> Iterator[pl.DataFrame]:
    """Return an iterator over the events of one cohort of users at a time. Each table is sorted by time."""
    cohorts = split_cohorts(user_count, day_count, seed)
    catalog = SimulatedCatalog.from_seed(seed, day_count)
    return (_simulate_cohort(catalog, cohort, day_count, seed) for cohort in cohorts)


def simulate_reviews(users: int = 15_000, days: int = 60, seed: int = 0) -> pl.DataFrame:
    """Return `item`, `time` and a `rating` from 1 to 5 for reviews of the shop with the same `days` and `seed`.

    The number of reviews is proportional to `users`. The expected rating increases with the item's appeal on that day.
    """
    rng = np.random.default_rng([seed, 2])
    catalog = SimulatedCatalog.from_seed(seed, days)
    review_count = max(users // USERS_PER_REVIEW, 1)
    day_indices = rng.integers(days, size=review_count)
    category_codes = rng.integers(len(CATEGORIES), size=review_count)
    item_codes = catalog.sample_items(category_codes, day_indices, rng)
    times_of_day_us = sample_time_of_day(review_count, rng) // SECOND * SECOND
    ratings = np.rint(rng.normal(3.7 + catalog.appeal[day_indices, item_codes], 1.0))
    return pl.DataFrame(
        {
            "item": make_item_ids().gather(item_codes),
            "time": pl.Series(START_TIME_US + day_indices * DAY + times_of_day_us).cast(TIME_DTYPE),
            "rating": np.clip(ratings, 1, 5).astype(np.int64),
        }
    ).sort("time", "item", "rating")


def _simulate_cohort(catalog: SimulatedCatalog, cohort: range, day_count: int, seed: int) -> pl.DataFrame:
    rng = np.random.default_rng([seed, 1, cohort.start])
    duration_us = day_count * DAY
    users = sample_users(len(cohort), rng)
    sessions = _schedule_first_sessions(users, day_count, rng)
    tables = []
    while len(sessions.user_indices):
        source_codes, intents = _sample_sources_and_intents(users, sessions, rng)
        outcomes = simulate_sessions(catalog, users, sessions, intents, rng)
        session_indices = outcomes.events["session_index"].to_numpy()
        session_events = outcomes.events.drop("session_index").with_columns(
            user=sessions.user_indices[session_indices], source=source_codes[session_indices].astype(np.int8)
        )
        sessions, email_events = _schedule_next_sessions(
            users, sessions.user_indices, intents, outcomes, duration_us, rng
        )
        tables += [session_events, email_events]

    events = pl.concat(tables, how="diagonal").filter(pl.col("time") < duration_us).sort("time", "user", "event")
    return _decode_events(events, users, sample_user_ids(cohort, rng))


def _schedule_first_sessions(users: SimulatedUsers, day_count: int, rng: np.random.Generator) -> ScheduledSessions:
    """Return a first session for each of `users`. Existing customers tend to appear early in the period."""
    user_count = len(users.propensity)
    day_weights = np.resize(WEEKDAY_WEIGHTS, day_count)
    new_user_days = rng.choice(day_count, user_count, p=day_weights / day_weights.sum())
    existing_customer_days = rng.exponential(day_count / 4, user_count).astype(int) % day_count
    day_indices = np.where(users.is_existing_customer, existing_customer_days, new_user_days)
    start_times_us = day_indices * DAY + sample_time_of_day(user_count, rng)
    return ScheduledSessions(np.arange(user_count), start_times_us, from_email_mask=np.zeros(user_count, bool))


def _sample_sources_and_intents(
    users: SimulatedUsers, sessions: ScheduledSessions, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return the traffic source code and the initial purchase intent of each of `sessions`."""
    user_indices = sessions.user_indices
    source_codes, source_effects = sample_attribute(TRAFFIC_SOURCES, len(user_indices), rng)
    source_codes[sessions.from_email_mask] = NEWSLETTER_SOURCE_CODE
    source_effects[sessions.from_email_mask] = NEWSLETTER_INTENT_EFFECT
    mean_intents = users.propensity[user_indices] + source_effects + 0.5 * users.has_cart(user_indices)
    return source_codes, mean_intents + rng.normal(0, 0.8, len(user_indices))


def _schedule_next_sessions(
    users: SimulatedUsers,
    user_indices: np.ndarray,
    intents: np.ndarray,
    outcomes: SessionOutcomes,
    duration_us: int,
    rng: np.random.Generator,
) -> tuple[ScheduledSessions, pl.DataFrame]:
    """Return the next sessions of the `user_indices` that return within `duration_us`, and the e-mail opens.

    The subscriptions and carts of `users` are updated in place.
    """
    user_count = len(user_indices)
    has_purchased = outcomes.purchase_mask
    has_cart = users.has_cart(user_indices)
    users.is_subscribed[user_indices] |= has_purchased & (rng.random(user_count) < 0.6)
    return_log_odds = users.loyalty[user_indices] + 0.25 * intents + 0.8 * has_cart + 0.5 * has_purchased
    return_mask = sample_bernoulli(np.minimum(return_log_odds, 2.0), rng)

    log_median_delay_days = np.select([has_purchased, has_cart], [2.3, 0.0], default=1.1)
    delays_us = rng.lognormal(log_median_delay_days, 1.2) * DAY
    start_times_us = _sample_start_times(outcomes.end_times_us, delays_us, rng)
    cart_retention_probability = 0.8 * np.exp(-delays_us / (10 * DAY))
    users.clear_carts(user_indices[rng.random(user_count) > cart_retention_probability])

    # A subscriber may open an e-mail at the start time. The session then starts shortly after it.
    open_mask = rng.random(user_count) < np.where(has_cart, 0.6, 0.4)
    open_mask &= users.is_subscribed[user_indices] & (start_times_us < duration_us)
    email_events = _make_email_events(user_indices[open_mask], start_times_us[open_mask])
    start_times_us += open_mask * rng.integers(5 * SECOND, 90 * SECOND, user_count)
    return_mask |= open_mask & (rng.random(user_count) < 0.15)

    keep_mask = return_mask & (start_times_us < duration_us)
    return ScheduledSessions(user_indices[keep_mask], start_times_us[keep_mask], open_mask[keep_mask]), email_events


def _sample_start_times(end_times_us: np.ndarray, delays_us: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Add `delays_us` to `end_times_us`, sampling a new time of day if the delay exceeds half a day."""
    start_times_us = (end_times_us + delays_us).astype(np.int64)
    resampled_times_us = start_times_us // DAY * DAY + sample_time_of_day(len(start_times_us), rng)
    start_times_us = np.where(delays_us > DAY / 2, resampled_times_us, start_times_us)
    return np.maximum(start_times_us, end_times_us + MIN_SESSION_GAP_US)


def _make_email_events(user_indices: np.ndarray, times_us: np.ndarray) -> pl.DataFrame:
    event_codes = np.full(len(user_indices), EMAIL_OPEN, np.int8)
    events = pl.DataFrame({"time": times_us, "event": event_codes, "user": user_indices})
    return events.with_columns(source=pl.lit(NEWSLETTER_SOURCE_CODE, pl.Int8))


def _decode_events(events: pl.DataFrame, users: SimulatedUsers, user_ids: pl.Series) -> pl.DataFrame:
    """Replace the integer codes in `events` with text, and the relative times with millisecond timestamps."""
    user_indices = events["user"]
    item_codes = events["item"]
    return pl.DataFrame(
        {
            "user": user_ids.gather(user_indices),
            "time": (events["time"] // 1000 * 1000 + START_TIME_US).cast(TIME_DTYPE),
            "event": pl.Series(EVENT_NAMES).gather(events["event"]),
            "item": make_item_ids().gather(item_codes),
            "value": events["value"].round(2),
            "category": pl.Series(CATEGORIES).gather(item_codes // ITEMS_PER_CATEGORY),
            "device": pl.Series(list(DEVICES)).gather(users.device_code).gather(user_indices),
            "source": pl.Series([*TRAFFIC_SOURCES, "newsletter"]).gather(events["source"]),
            "country": pl.Series(list(COUNTRIES)).gather(users.country_code).gather(user_indices),
        }
    )
