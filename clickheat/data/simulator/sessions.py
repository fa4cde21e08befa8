"""Simulate one session for each of many users, advancing all active sessions by one event per step.

A session has a latent purchase intent. It affects the session's length, the time spent on each page, how often an
item is viewed again, and whether it is added to the cart and purchased.
"""

from typing import NamedTuple

import numpy as np
import polars as pl

from clickheat.core.durations import DAY, SECOND
from clickheat.data.simulator.catalog import CATEGORIES, MEDIAN_PRICE, SimulatedCatalog
from clickheat.data.simulator.distributions import sample_bernoulli
from clickheat.data.simulator.users import NO_ITEM, SimulatedUsers

EVENT_NAMES = (
    "pageload",
    "product_view",
    "add_to_cart",
    "wishlist",
    "checkout",
    "purchase",
    "email_click",
    "email_open",
)
PAGELOAD, PRODUCT_VIEW, ADD_TO_CART, WISHLIST, CHECKOUT, PURCHASE, EMAIL_CLICK, EMAIL_OPEN = range(len(EVENT_NAMES))
SESSION_END = -1  # a code that is sampled like an event, but never recorded
MAX_SESSION_EVENTS = 150
MAX_DWELL_SECONDS = 1500  # below the 30 minutes of inactivity that end a session


class ScheduledSessions(NamedTuple):
    """The sessions to simulate next, at most one per user."""

    user_indices: np.ndarray
    start_times_us: np.ndarray  # since the start of the simulation
    from_email_mask: np.ndarray


class SessionOutcomes(NamedTuple):
    """The result of `simulate_sessions`. The arrays have one element per session."""

    events: pl.DataFrame  # `session_index`, `time`, `event`, `item` and `value`
    end_times_us: np.ndarray
    purchase_mask: np.ndarray


def simulate_sessions(
    catalog: SimulatedCatalog,
    users: SimulatedUsers,
    sessions: ScheduledSessions,
    initial_intents: np.ndarray,
    rng: np.random.Generator,
) -> SessionOutcomes:
    """Simulate `sessions`, starting from `initial_intents`, and update the carts of `users` in place."""
    session_count = len(sessions.user_indices)
    times_us = sessions.start_times_us.copy()
    intents = initial_intents.copy()
    purchase_mask = np.zeros(session_count, bool)
    day_indices = sessions.start_times_us // DAY
    category_codes, item_codes = _sample_first_items(catalog, users, sessions.user_indices, day_indices, rng)
    landing_event_codes = np.where(rng.random(session_count) < 0.4, PRODUCT_VIEW, PAGELOAD)

    # `event_codes` and the arrays that are created in the loop have one element per active session.
    active_indices = np.arange(session_count)
    event_codes = np.where(sessions.from_email_mask, EMAIL_CLICK, landing_event_codes)
    step_events = []
    for step_index in range(MAX_SESSION_EVENTS):
        user_indices = sessions.user_indices[active_indices]
        current_item_codes = item_codes[active_indices]
        prices = catalog.price[current_item_codes]
        event_columns = _apply_events(users, user_indices, event_codes, current_item_codes, prices)
        step_events.append({"session_index": active_indices, "time": times_us[active_indices], **event_columns})

        is_purchase = event_codes == PURCHASE
        purchase_mask[active_indices[is_purchase]] = True
        intents[active_indices] += rng.normal(0, 0.15, len(active_indices)) - 2.5 * is_purchase
        intent = intents[active_indices]
        appeal = catalog.appeal[day_indices[active_indices], current_item_codes]
        item_interest = intent + appeal - 0.3 * np.log(prices / MEDIAN_PRICE)

        has_cart = users.has_cart(user_indices)
        next_event_codes = _sample_next_events(event_codes, intent, item_interest, has_cart, step_index == 0, rng)
        dwell_us = _sample_dwell_times(event_codes, users.log_seconds_per_page[user_indices], item_interest, rng)

        # The next product view shows the same item again, or another item, possibly in another category.
        repeats_item = sample_bernoulli(-1.9 + 0.5 * item_interest, rng)
        new_item_indices = active_indices[(next_event_codes == PRODUCT_VIEW) & ~repeats_item]
        new_category_indices = new_item_indices[sample_bernoulli(-1.6 - 0.5 * intents[new_item_indices], rng)]
        category_codes[new_category_indices] = rng.integers(len(CATEGORIES), size=len(new_category_indices))
        item_codes[new_item_indices] = catalog.sample_items(
            category_codes[new_item_indices], day_indices[new_item_indices], rng
        )

        continue_mask = next_event_codes != SESSION_END
        active_indices = active_indices[continue_mask]
        event_codes = next_event_codes[continue_mask]
        times_us[active_indices] += dwell_us[continue_mask]
        if not len(active_indices):
            break

    columns = {name: np.concatenate([events[name] for events in step_events]) for name in step_events[0]}
    events = pl.DataFrame(columns, nan_to_null=True).with_columns(pl.col("item").replace(NO_ITEM, None))
    return SessionOutcomes(events, times_us, purchase_mask)


def _sample_first_items(
    catalog: SimulatedCatalog,
    users: SimulatedUsers,
    user_indices: np.ndarray,
    day_indices: np.ndarray,
    rng: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the initial category code and item code of each session. An item in the cart takes precedence."""
    favorite_mask = rng.random(len(user_indices)) < 0.6
    random_category_codes = rng.integers(len(CATEGORIES), size=len(user_indices))
    category_codes = np.where(favorite_mask, users.favorite_category_code[user_indices], random_category_codes)
    random_item_codes = catalog.sample_items(category_codes, day_indices, rng)
    item_codes = np.where(users.has_cart(user_indices), users.cart_item_code[user_indices], random_item_codes)
    return category_codes, item_codes


def _apply_events(
    users: SimulatedUsers, user_indices: np.ndarray, event_codes: np.ndarray, item_codes: np.ndarray, prices: np.ndarray
) -> dict[str, np.ndarray]:
    """Update the carts of `user_indices` for `event_codes`, and return the `event`, `item` and `value` columns."""
    is_addition = event_codes == ADD_TO_CART
    users.cart_item_code[user_indices[is_addition]] = item_codes[is_addition]
    users.cart_value[user_indices[is_addition]] += prices[is_addition]

    is_purchase = event_codes == PURCHASE
    purchased_item_codes = np.where(is_purchase, users.cart_item_code[user_indices], NO_ITEM)
    purchase_values = np.where(is_purchase, users.cart_value[user_indices], np.nan)
    users.clear_carts(user_indices[is_purchase])

    is_item_event = is_addition | (event_codes == PRODUCT_VIEW) | (event_codes == WISHLIST)
    return {
        "event": event_codes.astype(np.int8),
        "item": np.where(is_item_event, item_codes, purchased_item_codes).astype(np.int16),
        "value": np.where(is_item_event, prices, purchase_values),
    }


def _sample_next_events(
    event_codes: np.ndarray,
    intent: np.ndarray,
    item_interest: np.ndarray,
    has_cart: np.ndarray,
    is_first_event: bool,
    rng: np.random.Generator,
) -> np.ndarray:
    """Return the code of the event that follows each of `event_codes`, or `SESSION_END`."""
    is_view = event_codes == PRODUCT_VIEW
    is_addition = event_codes == ADD_TO_CART
    is_checkout = event_codes == CHECKOUT
    exit_log_odds = -1.5 - 0.45 * intent + 0.9 * is_first_event - 0.3 * has_cart + 0.9 * is_checkout
    exit_mask = sample_bernoulli(exit_log_odds, rng)
    # The first true mask determines the next event.
    mask_by_event_code = {
        PURCHASE: is_checkout & sample_bernoulli(-0.6 + 0.5 * intent, rng),
        SESSION_END: exit_mask,
        ADD_TO_CART: is_view & sample_bernoulli(-3.75 + 0.85 * item_interest - 0.7 * has_cart, rng),
        WISHLIST: is_view & sample_bernoulli(-4.0 + 0.4 * item_interest, rng),
        CHECKOUT: has_cart & sample_bernoulli(-3.2 + 0.4 * intent + 1.4 * is_addition, rng),
        PRODUCT_VIEW: sample_bernoulli(0.3 + 0.2 * intent, rng),
    }
    return np.select(list(mask_by_event_code.values()), list(mask_by_event_code), default=PAGELOAD)


def _sample_dwell_times(
    event_codes: np.ndarray, log_seconds_per_page: np.ndarray, item_interest: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Return the microseconds between each of `event_codes` and the next event."""
    interest_effect = np.where(event_codes == PRODUCT_VIEW, 0.15 * item_interest, 0)
    is_checkout = event_codes == CHECKOUT
    seconds = rng.lognormal(log_seconds_per_page + interest_effect + is_checkout, 0.9)
    return (np.clip(seconds, 1, MAX_DWELL_SECONDS) * SECOND).astype(np.int64)
