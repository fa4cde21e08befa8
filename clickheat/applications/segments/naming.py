"""Name each segment after the behavior of most of its members.

For an outcome task, a name lists the segment's most distinctive indicators. For a conversion task, names depend only on
event roles, not on event names.

The base name is the first behavior in a fixed list that at least half of the members show. Segments with the same base
name each add a qualifier that distinguishes them, as in "One quick look, quiet for days". If there is none, the
later segment is "less likely to buy", because segments are numbered in descending order of probability.
"""

from collections import Counter

import numpy as np
import polars as pl

from clickheat.applications.segments.outcomes import WEEK
from clickheat.applications.segments.window_events import WindowEvents
from clickheat.core.durations import DAY, MINUTE
from clickheat.data.timeline.timeline import CART, CHECKOUT, PURCHASE, WISHLIST
from clickheat.dataset.examples import Examples

LAPSED_SEGMENT_NAME = "Not seen lately"
DEFAULT_BASE_NAME = "Looked around"
DEFAULT_OUTCOME_NAME = "Typical activity"
MIN_INDICATORS_PER_NAME = 2  # more are added if an earlier segment has the same name
MIN_MEMBER_FRACTION = 0.5  # to whom a base name or a qualifier must apply
MIN_QUALIFIER_CONTRAST = 0.2  # a qualifier's fraction, minus its mean fraction in other segments with the base name

type MemberFractions = dict[str, float]  # for each description, the fraction of a segment's members to whom it applies


def name_segments_by_indicators(segment_numbers: list[int], indicators: pl.DataFrame) -> dict[int, str]:
    """Return a unique name for each of `segment_numbers`, given the result of `find_distinctive_indicators`."""
    names = {}
    used_sets = set()  # the same indicators in another order do not make another name
    for segment_number in segment_numbers:
        common_indicators = indicators.filter(pl.col("share") >= MIN_MEMBER_FRACTION, segment=segment_number)
        descriptions = common_indicators["trait"].to_list()
        lengths = range(MIN_INDICATORS_PER_NAME, max(len(descriptions), MIN_INDICATORS_PER_NAME) + 1)
        unused_lengths = [length for length in lengths if frozenset(descriptions[:length]) not in used_sets]
        selected_descriptions = descriptions[: min(unused_lengths, default=MIN_INDICATORS_PER_NAME)]
        used_sets.add(frozenset(selected_descriptions))
        phrase = ", ".join(selected_descriptions) or DEFAULT_OUTCOME_NAME
        suffix = "" if unused_lengths else f" ({segment_number})"
        names[segment_number] = phrase[0].upper() + phrase[1:] + suffix
    return names


def name_segments(samples: dict[int, Examples], is_daily: bool) -> dict[int, str]:
    """Return a unique name for each segment number in `samples`, which holds a sample of each segment's members."""
    base_names = {}
    qualifier_fractions = {}
    for segment_number, sample in samples.items():
        events = WindowEvents.from_examples(sample, is_daily)
        base_names[segment_number] = _select_base_name(_measure_behaviors(sample, events, is_daily))
        qualifier_fractions[segment_number] = _measure_qualifiers(sample, events, is_daily)

    names = {}
    usage_counts: Counter[str] = Counter()
    for segment_number, base_name in base_names.items():
        peer_fractions = [
            qualifier_fractions[peer_number]
            for peer_number in samples
            if peer_number != segment_number and base_names[peer_number] == base_name
        ]
        qualifiers = _rank_qualifiers(qualifier_fractions[segment_number], peer_fractions)
        candidates = [f"{base_name}, {qualifier}" for qualifier in qualifiers]
        candidates += [base_name, f"{base_name}, less likely to buy"]
        name = next((candidate for candidate in candidates if not usage_counts[candidate]), candidates[-1])
        usage_counts[name] += 1
        names[segment_number] = name if usage_counts[name] == 1 else f"{name} ({usage_counts[name]})"
    return names


def _select_base_name(behavior_fractions: MemberFractions) -> str:
    for name, fraction in behavior_fractions.items():
        if fraction >= MIN_MEMBER_FRACTION:
            return name
    return DEFAULT_BASE_NAME


def _rank_qualifiers(fractions: MemberFractions, peer_fractions: list[MemberFractions]) -> list[str]:
    """Return the qualifiers that are common in `fractions` and rarer in `peer_fractions`, by descending contrast."""
    if not peer_fractions:
        return []
    contrasts = {}
    for qualifier, fraction in fractions.items():
        contrast = fraction - np.mean([peer[qualifier] for peer in peer_fractions])
        if fraction >= MIN_MEMBER_FRACTION and contrast >= MIN_QUALIFIER_CONTRAST:
            contrasts[qualifier] = contrast
    return sorted(contrasts, key=lambda qualifier: -contrasts[qualifier])


def _measure_behaviors(sample: Examples, events: WindowEvents, is_daily: bool) -> MemberFractions:
    """Return the fraction of `sample` that matches each base name, in descending order of priority."""
    roles = sample.timeline.role_code[events.event_index]
    purchase_mask = roles == PURCHASE
    last_purchase_indices = np.full(events.user_count, -1)
    np.maximum.at(last_purchase_indices, events.example_index[purchase_mask], events.event_index[purchase_mask])
    after_purchase_mask = events.event_index > last_purchase_indices[events.example_index]
    open_checkout_mask = after_purchase_mask & (roles == CHECKOUT)
    open_cart_mask = after_purchase_mask & np.isin(roles, (CART, CHECKOUT))
    if is_daily:
        week_mask = events.age_us < WEEK
        user_masks = {
            "Left a checkout this week": events.has_event(open_checkout_mask & week_mask),
            "Left a cart this week": events.has_event(open_cart_mask & week_mask),
            "Bought lately": events.has_event(purchase_mask & week_mask),
            "Bought or filled a cart": events.has_event(np.isin(roles, (CART, CHECKOUT, PURCHASE)) & week_mask),
        }
    else:
        user_masks = {
            "Reached the checkout": events.has_event(open_checkout_mask & events.last_session_mask),
            "Filled a cart": events.has_event(open_cart_mask & events.last_session_mask),
        }
    session_counts = _count_sessions(sample, events)
    user_masks |= {
        "Past buyer came back": last_purchase_indices >= 0,
        "Came back after a cart": events.has_event(open_cart_mask),
        "Keeps a wishlist": events.has_event(roles == WISHLIST),
        "Keeps coming back": session_counts >= 4,
        "Came back": session_counts >= 2,
        "One long visit": (session_counts == 1) & events.has_event(events.time_to_last_event_us > 5 * MINUTE),
        "One quick look": (session_counts == 1) & ~events.has_event(events.time_to_last_event_us >= MINUTE),
        "One short visit": session_counts == 1,
    }
    return {name: float(mask.mean()) for name, mask in user_masks.items()}


def _measure_qualifiers(sample: Examples, events: WindowEvents, is_daily: bool) -> MemberFractions:
    """Return the fraction of `sample` that matches each qualifier."""
    session_counts = _count_sessions(sample, events)
    click_counts = events.count_events(sample.timeline.click_start_mask[events.event_index])
    purchase_mask = sample.timeline.role_code[events.event_index] == PURCHASE
    user_masks = {
        "first visit": session_counts == 1,
        "several visits": session_counts >= 2,
        "frequent visitor": session_counts >= 8,
        "past buyer": events.has_event(purchase_mask & ~events.last_session_mask),
        "one click": click_counts == 1,
        "a few clicks": (click_counts >= 2) & (click_counts <= 5),
        "many clicks": click_counts > 10,
    }
    if is_daily:
        user_masks |= {
            "seen in the last day": events.has_event(events.age_us < DAY),
            "seen in the last 3 days": events.has_event(events.age_us < 3 * DAY),
            "quiet for days": ~events.has_event(events.age_us < 3 * DAY),
        }
    return {qualifier: float(mask.mean()) for qualifier, mask in user_masks.items()}


def _count_sessions(sample: Examples, events: WindowEvents) -> np.ndarray:
    session_indices = sample.timeline.sessions.index_by_event[events.event_index]
    session_start_mask = np.diff(session_indices, prepend=-1) != 0
    return events.count_events(session_start_mask)
