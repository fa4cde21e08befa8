"""Build the funnel: each session's features when it first reached a step, and whether an order followed.

The features use only the events up to that click. They exclude earlier purchases, because a failure removes those too.
A *dimension* is a categorical variable by which sessions are grouped: an attribute, the item, the category or the day.
"""

from dataclasses import dataclass

import numpy as np
import polars as pl

from clickheat.core.durations import HOUR, MINUTE
from clickheat.data.ingest.events import MAX_VALUE, Events
from clickheat.data.ingest.formats.vendors import VENDOR_ATTRIBUTES
from clickheat.data.timeline.days import to_local_day
from clickheat.data.timeline.factorization import factorize
from clickheat.data.timeline.timeline import CART, CHECKOUT, NEVER, PURCHASE, STATISTICS_KEYS, VIEW, WISHLIST, Timeline
from clickheat.dataset.user_sampling import SamplingRates
from clickheat.tasks.session_conversion import LABEL_DELAY

VISIT_STEP = "visit"
DAY_DIMENSION = "day"  # the day on which the session started, in the shop's time zone
MISSING_CODE = -1  # the code of a session that has no value for a dimension


@dataclass(frozen=True, kw_only=True)
class FunnelStep:
    """The sessions that reached one funnel step before any purchase. Each array has one entry per session."""

    name: str  # visit, cart or checkout
    session_index: np.ndarray
    user_index: np.ndarray
    start_time_us: np.ndarray  # of the session
    order_mask: np.ndarray  # true if the session has a purchase
    weight: np.ndarray  # inverse sampling rate of the user, relative to that of a converting user
    behavior_features: pl.DataFrame  # counts and durations, quantized as floor(log2(1 + value))
    dimension_codes: dict[str, np.ndarray]  # dimension -> the code of each session's value


@dataclass(frozen=True)
class Funnel:
    """The funnel steps of a shop, and the values that their dimension codes represent."""

    steps: list[FunnelStep]  # visit, cart and checkout; a step that no session reached is omitted
    dimension_values: dict[str, pl.Series]  # dimension -> its values, indexed by code
    mean_order_value: float | None  # None if the purchases have no values


@dataclass(frozen=True)
class _EncodedDimensions:
    """The dimensions of a timeline as integer codes."""

    values: dict[str, pl.Series]  # dimension -> its values, indexed by code
    attribute_codes: dict[str, np.ndarray]  # attribute -> one code per event
    product_codes: dict[str, np.ndarray]  # item or category -> one code per event
    day_codes: np.ndarray  # one code per session, in chronological order of the days


def build_funnel(events: Events, rates: SamplingRates) -> Funnel:
    """Build the funnel of `events`, whose users were sampled at `rates`.

    Sessions that started within `LABEL_DELAY` of the last event are excluded, because their outcome is not yet known.
    """
    timeline = Timeline.from_events(events)
    start_times_us = timeline.time[timeline.sessions.first_event]
    dimensions = _encode_dimensions(events, timeline, start_times_us)
    user_weights = np.where(timeline.has_purchase, 1, rates.converter_rate / rates.non_converter_rate)
    reach_times_by_step = {
        VISIT_STEP: start_times_us,
        "cart": timeline.find_first_times(timeline.role_code == CART),
        "checkout": timeline.find_first_times(timeline.role_code == CHECKOUT),
    }
    steps = [
        _build_step(step_name, reach_times_us, timeline, dimensions, user_weights)
        for step_name, reach_times_us in reach_times_by_step.items()
    ]
    nonempty_steps = [step for step in steps if len(step.session_index)]
    return Funnel(nonempty_steps, dimensions.values, _compute_mean_order_value(timeline))


def _encode_dimensions(events: Events, timeline: Timeline, start_times_us: np.ndarray) -> _EncodedDimensions:
    """Encode the attributes of `events`, the items and categories of `timeline`, and the days of `start_times_us`."""
    values = {}
    attribute_codes = {}
    for attribute in events.attributes:
        if attribute in VENDOR_ATTRIBUTES:  # these describe behavior, so they do not define groups
            continue
        dimension = f"{attribute} column" if attribute == DAY_DIMENSION else attribute
        column = events.table[attribute].cast(pl.String).gather(timeline.source_row)
        values[dimension], attribute_codes[dimension] = factorize(column)
    product_codes = {}
    for dimension in STATISTICS_KEYS:
        values[dimension], product_codes[dimension] = timeline.get_ids_and_codes(dimension)
    values["category"] = values["category"].replace(timeline.category_labels)
    days, day_codes = np.unique(to_local_day(start_times_us, timeline.timezone), return_inverse=True)
    values[DAY_DIMENSION] = pl.Series(days).cast(pl.Date).cast(pl.String)
    return _EncodedDimensions(values, attribute_codes, product_codes, day_codes)


def _build_step(
    step_name: str,
    reach_times_us: np.ndarray,
    timeline: Timeline,
    dimensions: _EncodedDimensions,
    user_weights: np.ndarray,
) -> FunnelStep:
    """Build one step from `reach_times_us`, the time at which each session first reached it, or `NEVER`."""
    sessions = timeline.sessions
    start_times_us = timeline.time[sessions.first_event]
    labeled_mask = start_times_us + LABEL_DELAY < timeline.end_time
    session_indices = np.flatnonzero((reach_times_us < sessions.purchase_time) & labeled_mask)
    user_indices = timeline.user_index[sessions.first_event[session_indices]]
    user_offsets = timeline.user_offsets[user_indices]
    end_offsets = timeline.locate_windows(user_indices, reach_times_us[session_indices], history_us=0).end

    if step_name == VISIT_STEP:  # the product is that of the session's first click
        product_event_mask = timeline.time == start_times_us[sessions.index_by_event]
        product_begin_offsets = sessions.first_event[session_indices]
    else:  # the product is that of the user's latest cart event, in any session
        product_event_mask = timeline.role_code == CART
        product_begin_offsets = user_offsets

    dimension_codes = {}
    for dimension, event_codes in dimensions.attribute_codes.items():
        dimension_codes[dimension] = _find_latest_codes(timeline, event_codes, user_offsets, end_offsets)
    for dimension, event_codes in dimensions.product_codes.items():
        masked_codes = np.where(product_event_mask, event_codes, MISSING_CODE)
        dimension_codes[dimension] = _find_latest_codes(timeline, masked_codes, product_begin_offsets, end_offsets)
    dimension_codes = {name: codes for name, codes in dimension_codes.items() if (codes != MISSING_CODE).any()}
    # The group search requires the day to be the last dimension.
    dimension_codes[DAY_DIMENSION] = dimensions.day_codes[session_indices]

    return FunnelStep(
        name=step_name,
        session_index=session_indices,
        user_index=user_indices,
        start_time_us=start_times_us[session_indices],
        order_mask=sessions.purchase_time[session_indices] != NEVER,
        weight=user_weights[user_indices],
        behavior_features=_compute_behavior_features(timeline, session_indices, end_offsets),
        dimension_codes=dimension_codes,
    )


def _find_latest_codes(
    timeline: Timeline, event_codes: np.ndarray, begin_offsets: np.ndarray, end_offsets: np.ndarray
) -> np.ndarray:
    """Return the latest non-missing value of `event_codes` in each event range from `begin_offsets` to `end_offsets`.

    The maximum code of a click represents that click, so that the result is independent of the input row order.
    """
    click_index_by_event = np.cumsum(timeline.click_start_mask, dtype=np.int32) - 1
    click_codes = np.maximum.reduceat(event_codes, np.flatnonzero(timeline.click_start_mask))
    valid_click_indices = np.where(click_codes == MISSING_CODE, -1, np.arange(len(click_codes)))
    latest_click_indices = np.maximum.accumulate(valid_click_indices)[click_index_by_event[end_offsets - 1]]
    in_range_mask = latest_click_indices >= click_index_by_event[begin_offsets]
    return np.where(in_range_mask, click_codes[latest_click_indices], MISSING_CODE)


def _compute_behavior_features(
    timeline: Timeline, session_indices: np.ndarray, end_offsets: np.ndarray
) -> pl.DataFrame:
    """Compute the quantized features of the sessions at `session_indices` from the events before `end_offsets`."""
    times_us = timeline.time
    session_offsets = timeline.sessions.first_event[session_indices]
    user_offsets = timeline.user_offsets[timeline.user_index[session_offsets]]
    cart_mask = timeline.role_code == CART
    returning_mask = session_offsets > user_offsets
    session_gaps_us = np.where(returning_mask, times_us[session_offsets] - times_us[session_offsets - 1], 0)
    features = {
        "click_count": _count_in_ranges(timeline.click_start_mask, session_offsets, end_offsets),
        "duration_minutes": (times_us[end_offsets - 1] - times_us[session_offsets]) / MINUTE,
        "view_count": _count_in_ranges(timeline.role_code == VIEW, session_offsets, end_offsets),
        "cart_count": _count_in_ranges(cart_mask, session_offsets, end_offsets),
        "wishlist_count": _count_in_ranges(timeline.role_code == WISHLIST, session_offsets, end_offsets),
        "previous_session_count": session_indices - timeline.sessions.index_by_event[user_offsets],
        "previous_cart_count": _count_in_ranges(cart_mask, user_offsets, session_offsets),
        "session_gap_hours": session_gaps_us / HOUR,
    }
    return pl.DataFrame({name: np.log2(1 + values).astype(np.int8) for name, values in features.items()})


def _count_in_ranges(event_mask: np.ndarray, begin_offsets: np.ndarray, end_offsets: np.ndarray) -> np.ndarray:
    """Count the true values of `event_mask` in each half-open range from `begin_offsets` to `end_offsets`."""
    cumulative_counts = np.append(0, np.cumsum(event_mask, dtype=np.int32))
    return cumulative_counts[end_offsets] - cumulative_counts[begin_offsets]


def _compute_mean_order_value(timeline: Timeline) -> float | None:
    """Return the mean order value, or None if the total is not positive. The purchases of one click are one order."""
    purchase_mask = (timeline.role_code == PURCHASE) & (np.abs(timeline.value) < MAX_VALUE)
    total_value = timeline.value[purchase_mask].sum(dtype=np.float64)
    if total_value <= 0:
        return None
    click_numbers = np.cumsum(timeline.click_start_mask)
    order_count = len(np.unique(click_numbers[purchase_mask]))
    return float(total_value / order_count)
