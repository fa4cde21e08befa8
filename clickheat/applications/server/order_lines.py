"""Apply the file reader's order rules to stored purchases, so that each order and its total count once.

A purchase keeps its name and value as first read in `order_event` and `order_value`, so a later line can revise
`event` and `value` in both directions. Each order is resolved once per transaction.
"""

import re
import sqlite3
from collections.abc import Iterable
from typing import NamedTuple

from clickheat.applications.server.field_readers import IGNORED_EVENT
from clickheat.applications.server.parsing import EventRow, LiveEvent
from clickheat.applications.server.schema import IdHash, hash_id
from clickheat.data.ingest import orders
from clickheat.data.ingest.events import ReadPlan
from clickheat.data.ingest.formats.vendors import GENERIC_TABLE, VENDORS
from clickheat.data.ingest.plan import has_order_rules

TIME_KEY_BYTES = 8  # the length of an order key that is a time, which differs from that of a hash
MAX_SMALL_ORDER_LINES = 64

SELECT_LINES = """
SELECT arrived, time, item, coalesce(order_value, value), is_total, line_value,
    coalesce(order_event, event), event, value
FROM events INDEXED BY {index} WHERE order_id = :order AND user = :user {clauses}
"""
SELECT_ALL_LINES = SELECT_LINES.format(index="orders", clauses="")
SELECT_NTH_LINE = SELECT_LINES.format(index="orders", clauses="LIMIT 1 OFFSET :offset")
# The earlier arrivals that the order rules compare any line with: the first, the last, and the extreme totals.
IS_STORED = "AND arrived < :first_arrival"
IS_COUNTED_TOTAL = f"{IS_STORED} AND is_total = 1 AND event != ''"
SELECT_BOUNDARY_LINES = [
    SELECT_LINES.format(index="orders", clauses=f"{IS_STORED} ORDER BY time, item LIMIT 3"),
    SELECT_LINES.format(index="orders", clauses=f"{IS_STORED} ORDER BY time DESC, item DESC LIMIT 1"),
    SELECT_LINES.format(index="orders", clauses=f"{IS_STORED} AND event != '' ORDER BY time DESC, item DESC LIMIT 2"),
    SELECT_LINES.format(index="order_values", clauses=f"{IS_COUNTED_TOTAL} ORDER BY order_value LIMIT 1"),
    SELECT_LINES.format(index="order_values", clauses=f"{IS_COUNTED_TOTAL} ORDER BY order_value DESC LIMIT 1"),
]
# Whether the sum of the lines is too large for a repeated total to be that of the order. No subset of lines shows it.
SELECT_EXCEEDS_TOTAL = """
SELECT total(line_value) + max(line_value) > 2 * min(order_value)
FROM events INDEXED BY order_values WHERE order_id = :order AND user = :user AND is_total = 1
"""
# The earliest lines that a line with `:item` and `:value` can repeat.
SELECT_SIMILAR_LINES = [
    SELECT_LINES.format(index="order_items", clauses="AND item = :item ORDER BY time LIMIT 2"),
    SELECT_LINES.format(index="order_values", clauses="AND is_total IS NULL AND order_value = :value LIMIT 1"),
    SELECT_LINES.format(index="order_values", clauses="AND is_total = 1 AND order_value = :value LIMIT 1"),
]
SELECT_NEXT_BUYER = "SELECT user, time FROM events WHERE order_id = ? AND user NOT IN ({}) ORDER BY time LIMIT 1"
UPDATE_LINE = """
UPDATE events SET event = ?, value = ?, order_event = ?, order_value = ? WHERE user = ? AND time = ? AND arrived = ?
"""


class OrderLine(NamedTuple):
    """A purchase. `event` and `value` are the current results, and the other fields are as first read."""

    arrival: int
    time_us: int
    item: str | None
    order_value: float | None
    is_total: bool | None
    line_value: float | None
    order_event: str
    event: str
    value: float | None

    @classmethod
    def from_event(cls, event: LiveEvent, arrival: int) -> OrderLine:
        """Return the line of the purchase `event`."""
        amount = (event.value, event.is_total, event.line_value)
        return cls(arrival, event.time, event.item, *amount, event.event, event.event, event.value)


def make_order_key(event: LiveEvent, plan: ReadPlan) -> bytes | None:
    """Return the key of the order of `event`, if any. Without an order id, the purchases at one time are one order."""
    if not (event.is_purchase and has_order_rules(plan)):
        return hash_id(event.order_id) if event.order_id else None
    if event.order_id and not re.match(orders.PLACEHOLDER_ORDER_PATTERN, event.order_id):
        return hash_id(event.order_id)
    return None if event.value is None else event.time.to_bytes(TIME_KEY_BYTES, signed=True)


def find_revised_lines(lines: list[OrderLine], has_id: bool, vendor_name: str, plan: ReadPlan) -> list[OrderLine]:
    """Return those of the `lines` of one user and order whose `event` or `value` changes, with the new results."""
    lines = [line for line in lines if line.order_event != IGNORED_EVENT]  # format 2 did not keep a repeat's name
    lines.sort(key=lambda line: line.arrival)
    repeat_indices: set[int] = set()
    uncounted_indices: set[int] = set()
    may_repeat = has_id and len({line.item for line in lines} - {None}) < len(lines)
    if len(lines) > 1 and (may_repeat or any(line.is_total for line in lines)):
        purchases = [
            (line.time_us, line.item, line.order_value, bool(line.is_total), line.line_value) for line in lines
        ]
        vendor = VENDORS.get(vendor_name, GENERIC_TABLE)
        results = orders.resolve_purchases(purchases, vendor, plan, "1" if has_id else None)
        repeat_indices, uncounted_indices = map(set, results)
    revised_lines = []
    for index, line in enumerate(lines):
        event_name = IGNORED_EVENT if index in repeat_indices else line.order_event
        value = None if index in uncounted_indices else line.order_value
        if (event_name, value) != (line.event, line.value):
            revised_lines.append(line._replace(event=event_name, value=value))
    return revised_lines


def resolve_orders(events: list[LiveEvent], plan: ReadPlan) -> list[EventRow]:
    """Return the rows of one user's `events` after the order rules, without using the store."""
    lines_by_order: dict[bytes, list[OrderLine]] = {}
    for index, event in enumerate(events):
        if order_key := make_order_key(event, plan):
            lines_by_order.setdefault(order_key, []).append(OrderLine.from_event(event, index))
    events = events.copy()
    for order_key, lines in lines_by_order.items():
        for line in find_revised_lines(lines, len(order_key) != TIME_KEY_BYTES, events[0].vendor_name, plan):
            events[line.arrival] = events[line.arrival]._replace(event=line.event, value=line.value)
    return [event.to_row() for event in events if event.event != IGNORED_EVENT]


class PendingOrders:
    """The orders that one transaction changes in the `events` table of `connection`."""

    def __init__(self, connection: sqlite3.Connection, plan: ReadPlan) -> None:
        self._execute = connection.execute
        self._plan = plan
        self._vendor_names: dict[tuple[bytes, IdHash], str] = {}  # by order key and user
        self._new_lines: dict[tuple[bytes, IdHash], list[OrderLine]] = {}
        self._invalidated_orders: set[tuple[bytes, IdHash]] = set()

    def add_line(self, order_key: bytes, user_hash: IdHash, line: OrderLine, vendor_name: str) -> None:
        """Record that `line` was inserted."""
        order = (order_key, user_hash)
        self._vendor_names[order] = vendor_name
        self._new_lines.setdefault(order, []).append(line)

    def invalidate_orders(self, order_key: bytes | None, user_hashes: Iterable[IdHash], vendor_name: str) -> None:
        """Record that any line of `order_key`, if it is not None, may have changed for `user_hashes`."""
        if order_key is None:
            return
        for user_hash in user_hashes:
            self._vendor_names[order_key, user_hash] = vendor_name
            self._invalidated_orders.add((order_key, user_hash))

    def update_lines(self) -> list[tuple[IdHash, OrderLine]]:
        """Resolve the pending orders, and update and return each line that changes, with its user."""
        for (order_key, user_hash), vendor_name in list(self._vendor_names.items()):
            buyers = self._find_first_buyers(order_key)
            is_shared = len(buyers) > orders.MAX_BUYERS_PER_ORDER_ID
            if (is_shared and user_hash in buyers) or (order_key, user_hash) in self._invalidated_orders:
                self.invalidate_orders(order_key, buyers, vendor_name)  # the id may be shared from another time
        updated_lines = []
        for (order_key, user_hash), vendor_name in self._vendor_names.items():
            for line in self._resolve_order(order_key, user_hash, vendor_name):
                results = (line.event, line.value, line.order_event, line.order_value)
                self._execute(UPDATE_LINE, (*results, user_hash, line.time_us, line.arrival))
                updated_lines.append((user_hash, line))
        return updated_lines

    def _resolve_order(self, order_key: bytes, user_hash: IdHash, vendor_name: str) -> list[OrderLine]:
        """Return the revised lines of an order. A large order is read in full only if an earlier line changes."""
        order = (order_key, user_hash)
        parameters: dict[str, object] = {"order": order_key, "user": user_hash}
        buyers = self._find_first_buyers(order_key)
        is_shared = len(buyers) > orders.MAX_BUYERS_PER_ORDER_ID
        has_id = len(order_key) != TIME_KEY_BYTES and not is_shared
        if order not in self._invalidated_orders:
            new_lines = self._new_lines[order]
            if relevant_lines := self._select_relevant_lines(parameters, new_lines):
                revised_lines = find_revised_lines(relevant_lines, has_id, vendor_name, self._plan)
                revises_stored_line = any(line.arrival < new_lines[0].arrival for line in revised_lines)
                if not (revises_stored_line or self._depends_on_line_sum(parameters, relevant_lines + revised_lines)):
                    return revised_lines
        all_lines = self._fetch_lines([SELECT_ALL_LINES], parameters)
        if not is_shared:
            return find_revised_lines(all_lines, has_id, vendor_name, self._plan)
        shared_time_us = max(buyers.values())
        earlier_lines = [line for line in all_lines if line.time_us < shared_time_us]
        later_lines = [line for line in all_lines if line.time_us >= shared_time_us]
        revised_lines = find_revised_lines(earlier_lines, True, vendor_name, self._plan)
        return revised_lines + find_revised_lines(later_lines, False, vendor_name, self._plan)

    def _select_relevant_lines(self, parameters: dict[str, object], new_lines: list[OrderLine]) -> list[OrderLine]:
        """Return `new_lines` and the few lines that decide their results, or nothing if all lines are needed."""
        if not self._fetch_lines([SELECT_NTH_LINE], parameters | {"offset": len(new_lines) + MAX_SMALL_ORDER_LINES}):
            return []
        lines = self._fetch_lines(SELECT_BOUNDARY_LINES, parameters | {"first_arrival": new_lines[0].arrival})
        is_late = min(line.time_us for line in new_lines) < max(line.time_us for line in lines)
        if is_late and any(line.is_total for line in (*lines, *new_lines)):  # any later line may change
            return []
        times_us = [line.time_us for line in (*lines, *new_lines)]
        if max(times_us) - min(times_us) > orders.MAX_RELOAD_GAP_US:  # renewals depend on every gap
            return []
        for line in new_lines:
            lines += self._fetch_lines(SELECT_SIMILAR_LINES, parameters | {"item": line.item, "value": line.value})
        return list({line.arrival: line for line in (*lines, *new_lines)}.values())

    def _depends_on_line_sum(self, parameters: dict[str, object], lines: list[OrderLine]) -> bool:
        """Return whether one of `lines` has an uncounted total, which the sum of all lines of the order contradicts."""
        has_uncounted_total = any(line.value is None and line.order_value is not None for line in lines)
        return has_uncounted_total and bool(self._execute(SELECT_EXCEEDS_TOTAL, parameters).fetchone()[0])

    def _fetch_lines(self, queries: list[str], parameters: dict[str, object]) -> list[OrderLine]:
        return [OrderLine._make(row) for query in queries for row in self._execute(query, parameters)]

    def _find_first_buyers(self, order_key: bytes) -> dict[IdHash, int]:
        """Map the first MAX_BUYERS_PER_ORDER_ID + 1 users of an order id to their first time, if that limit applies."""
        buyers: dict[IdHash, int] = {}
        if len(order_key) == TIME_KEY_BYTES or not has_order_rules(self._plan):
            return buyers
        for _ in range(orders.MAX_BUYERS_PER_ORDER_ID + 1):
            query = SELECT_NEXT_BUYER.format(",".join("?" * len(buyers)))
            row = self._execute(query, (order_key, *buyers)).fetchone()
            if row is None:
                break
            buyers[row[0]] = row[1]
        return buyers
