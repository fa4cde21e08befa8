"""The users of the simulated shop: their latent parameters, attributes and carts."""

from dataclasses import dataclass

import numpy as np

from clickheat.data.simulator.catalog import CATEGORIES
from clickheat.data.simulator.distributions import AttributeLevel, sample_attribute

DEVICES = {
    "mobile": AttributeLevel(0.58, -0.2),
    "desktop": AttributeLevel(0.35, 0.25),
    "tablet": AttributeLevel(0.07, 0.0),
}
COUNTRIES = {
    "DE": AttributeLevel(0.45, 0.1),
    "GB": AttributeLevel(0.2, 0.0),
    "FR": AttributeLevel(0.15, 0.0),
    "NL": AttributeLevel(0.1, 0.0),
    "US": AttributeLevel(0.1, -0.5),
}
EXISTING_CUSTOMER_FRACTION = 0.15
NO_ITEM = -1


@dataclass(frozen=True)
class SimulatedUsers:
    """Arrays with one element per user. The last three are updated in place, and persist between sessions."""

    device_code: np.ndarray
    country_code: np.ndarray
    is_existing_customer: np.ndarray  # a customer since before the first day
    loyalty: np.ndarray  # baseline log-odds of returning after a session
    propensity: np.ndarray  # baseline purchase intent
    favorite_category_code: np.ndarray
    log_seconds_per_page: np.ndarray
    is_subscribed: np.ndarray  # to the newsletter
    cart_item_code: np.ndarray  # the item added last, or NO_ITEM
    cart_value: np.ndarray

    def has_cart(self, user_indices: np.ndarray) -> np.ndarray:
        """Return a mask of the `user_indices` whose cart is not empty."""
        return self.cart_item_code[user_indices] != NO_ITEM

    def clear_carts(self, user_indices: np.ndarray) -> None:
        """Empty the carts of `user_indices`."""
        self.cart_item_code[user_indices] = NO_ITEM
        self.cart_value[user_indices] = 0


def sample_users(user_count: int, rng: np.random.Generator) -> SimulatedUsers:
    """Return `user_count` random users with empty carts."""
    device_code, device_effect = sample_attribute(DEVICES, user_count, rng)
    country_code, country_effect = sample_attribute(COUNTRIES, user_count, rng)
    is_existing_customer = rng.random(user_count) < EXISTING_CUSTOMER_FRACTION
    return SimulatedUsers(
        device_code=device_code,
        country_code=country_code,
        is_existing_customer=is_existing_customer,
        loyalty=rng.normal(-0.9, 0.9, user_count) + 2.0 * is_existing_customer,
        is_subscribed=rng.random(user_count) < np.where(is_existing_customer, 0.7, 0.15),
        propensity=rng.normal(0, 0.7, user_count) + device_effect + country_effect + 0.3 * is_existing_customer,
        favorite_category_code=rng.integers(len(CATEGORIES), size=user_count),
        log_seconds_per_page=rng.normal(3.1, 0.4, user_count),
        cart_item_code=np.full(user_count, NO_ITEM),
        cart_value=np.zeros(user_count),
    )
