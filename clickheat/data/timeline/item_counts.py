"""Daily counts for each item, and their sums over the days before a given day.

A session is counted on the day on which it times out, so the counts of a day are final when that day ends.
"""

from typing import NamedTuple

import numpy as np
import polars as pl

from clickheat.core.kernels import compile_kernel
from clickheat.data.ingest.events import SESSION_TIMEOUT
from clickheat.data.timeline.days import to_local_day
from clickheat.data.timeline.factorization import sort_by_group
from clickheat.data.timeline.timeline import (
    CART,
    NEVER,
    PURCHASE,
    REVIEW,
    VIEW,
    WISHLIST,
    Sessions,
    Timeline,
    find_upper_bound,
)

MAX_UINT16 = 2**16 - 1

# These column names are stored in a run. The suffix `_bought` restricts a count to sessions with a purchase.
COUNT_COLUMNS = (
    # Counts of the item's events:
    "views",
    "views_bought",
    "actions",  # views, carts, wishlists and reviews
    "actions_bought",
    "events",
    # Counts of sessions:
    "visits",  # with an event of the item before any purchase
    "visits_bought",
    "visits_carted",  # visits with a cart event of any item
    "bounces",  # visits of a single click
    "exits",  # without a purchase, whose last click has the item
    "carts",
    "carts_bought",
    "purchases",
)


def get_session_days(timeline: Timeline) -> np.ndarray:
    """Return the local day on which each session of `timeline` is counted."""
    return to_local_day(timeline.time[timeline.sessions.last_event] + SESSION_TIMEOUT, timeline.timezone)


def compute_daily_counts(timeline: Timeline, key: str = "item") -> pl.DataFrame:
    """Return the COUNT_COLUMNS for each value of `key` ("item" or "category") and each `day`, sorted by both."""
    ids, item_codes = timeline.get_ids_and_codes(key)
    session_days = get_session_days(timeline)
    distinct_days, day_ranks = np.unique(session_days, return_inverse=True)
    event_day_ranks = day_ranks.astype(np.int32)[timeline.sessions.index_by_event]

    # Two stable sorts order the events by item, day and session, and omit those without an item.
    day_order = _argsort_codes(np.where(item_codes < 0, -1, event_day_ranks), len(distinct_days))
    event_order = day_order[_argsort_codes(item_codes[day_order], len(ids))]

    has_cart = timeline.find_first_times(timeline.role_code == CART) != NEVER
    row_keys, counts = _count_item_days(
        event_order, item_codes, timeline.role_code, timeline.time, timeline.sessions, session_days, has_cart
    )
    key_table = pl.DataFrame({key: ids.gather(row_keys[:, 0]), "day": row_keys[:, 1]})
    return key_table.hstack(pl.DataFrame(counts, list(COUNT_COLUMNS), orient="row"))


def _argsort_codes(codes: np.ndarray, code_count: int) -> np.ndarray:
    _, order = sort_by_group(codes, np.zeros(len(codes), np.int64), code_count)
    return order


@compile_kernel()
def _count_item_days(
    event_order: np.ndarray,
    item_codes: np.ndarray,
    role_codes: np.ndarray,
    times: np.ndarray,
    sessions: Sessions,
    session_days: np.ndarray,
    session_has_cart: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the (item code, day) pairs and their COUNT_COLUMNS. `event_order` sorts by item, day and session."""
    row_keys = np.empty((len(event_order), 2), np.int32)
    counts = np.zeros((len(event_order), len(COUNT_COLUMNS)), np.int32)
    row = -1
    position = 0
    while position < len(event_order):  # one iteration for each item and session
        item_code = item_codes[event_order[position]]
        session_index = sessions.index_by_event[event_order[position]]
        day = session_days[session_index]
        if row < 0 or row_keys[row, 0] != item_code or row_keys[row, 1] != day:
            row += 1
            row_keys[row, 0] = item_code
            row_keys[row, 1] = day

        purchase_time = sessions.purchase_time[session_index]
        is_converted = purchase_time != NEVER
        end_time = times[sessions.last_event[session_index]]
        view_count = action_count = event_count = 0
        is_visit = is_exit = is_carted = is_purchased = 0
        while position < len(event_order):
            event_index = event_order[position]
            if item_codes[event_index] != item_code or sessions.index_by_event[event_index] != session_index:
                break
            role_code = role_codes[event_index]
            view_count += role_code == VIEW
            action_count += role_code in (VIEW, CART, WISHLIST, REVIEW)
            event_count += 1
            is_visit |= times[event_index] < purchase_time
            is_exit |= times[event_index] == end_time and not is_converted
            is_carted |= role_code == CART
            is_purchased |= role_code == PURCHASE
            position += 1

        is_single_click = times[sessions.first_event[session_index]] == end_time
        increments = (  # in the order of COUNT_COLUMNS
            view_count,
            view_count * is_converted,
            action_count,
            action_count * is_converted,
            event_count,
            is_visit,
            is_visit * is_converted,
            is_visit * session_has_cart[session_index],
            is_visit * is_single_click,
            is_exit,
            is_carted,
            is_carted * is_converted,
            is_purchased,
        )
        for column_index, increment in enumerate(increments):
            counts[row, column_index] += increment
    return row_keys[: row + 1], counts[: row + 1]


class IndexedCounts(NamedTuple):
    """Daily counts, sorted by item and day for sums over windows of days."""

    item_offsets: np.ndarray  # the rows of item i are item_offsets[i]:item_offsets[i + 1]
    day: np.ndarray
    counts: np.ndarray  # (rows, count columns); uint16, unless a value needs uint32


def index_counts(item_codes: np.ndarray, days: np.ndarray, counts: pl.DataFrame, item_count: int) -> IndexedCounts:
    """Sort the rows of `counts` by `item_codes` and `days`. Several rows may have the same item and day."""
    item_offsets, row_order = sort_by_group(item_codes, days, item_count)
    fits_uint16 = all((column.max() or 0) <= MAX_UINT16 for column in counts)  # type: ignore[operator]
    sorted_counts = np.empty(counts.shape, np.uint16 if fits_uint16 else np.uint32)
    for column_index, column in enumerate(counts):
        sorted_counts[:, column_index] = column.to_numpy()[row_order]
    return IndexedCounts(item_offsets, days[row_order].astype(np.int32, copy=False), sorted_counts)


@compile_kernel(_nrt=False)
def accumulate_counts(indexed: IndexedCounts, item_code: int, first_day: int, end_day: int, out: np.ndarray) -> None:
    """Add the counts of `item_code` on the days `first_day:end_day` to `out`. Code -1 has no counts."""
    if item_code < 0:
        return
    item_begin = indexed.item_offsets[item_code]
    end_row = find_upper_bound(indexed.day, item_begin, indexed.item_offsets[item_code + 1], end_day - 1)
    first_row = find_upper_bound(indexed.day, item_begin, end_row, first_day - 1)
    for row in range(first_row, end_row):
        for column_index in range(len(out)):
            out[column_index] += indexed.counts[row, column_index]


@compile_kernel()
def compute_window_sums(indexed: IndexedCounts, item_codes: np.ndarray, days: np.ndarray, day_count: int) -> np.ndarray:
    """Sum the counts of each of `item_codes` over the `day_count` days before its entry in `days`.

    The result has the shape (count columns, len(item_codes)).
    """
    sums = np.zeros((len(item_codes), indexed.counts.shape[1]), np.uint32)
    for index, item_code in enumerate(item_codes):
        accumulate_counts(indexed, item_code, days[index] - day_count, days[index], sums[index])
    return sums.T.astype(np.float32)
