"""The SQLite store of acknowledged events. Each commit is synced to disk, so it survives a crash or a power failure."""

import sqlite3
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import polars as pl
from filelock import FileLock, Timeout

from clickheat.applications.server import erasure, schema, stored_statistics
from clickheat.applications.server.erasure import IdKind
from clickheat.applications.server.history_writer import replace_history_rows
from clickheat.applications.server.order_lines import OrderLine, PendingOrders, make_order_key
from clickheat.applications.server.parsing import EventRow, LiveEvent
from clickheat.applications.server.schema import IdHash, hash_id
from clickheat.applications.server.user_resolver import BEFORE_ALL_EVENTS_US, Reassignment, UserResolver
from clickheat.core.durations import DAY
from clickheat.core.errors import ClickheatError
from clickheat.data.ingest.cleaning import MAX_DAYS_FROM_MEDIAN
from clickheat.data.ingest.events import ReadPlan
from clickheat.data.ingest.plan import get_learned_schema
from clickheat.data.timeline.item_stats import ItemStats

BUSY_TIMEOUT_SECONDS = 0.05
EXPIRY_BATCH_SIZE = 200
NO_LIMIT = -1  # SQLite treats a negative LIMIT as unlimited

# In these statements, `event = ''` is IGNORED_EVENT, and `arrived < 0` selects the rows from --history.
INSERT_LIVE_EVENT = """
INSERT INTO events (
    user, inferred, made_up, time, event, item, value, attributes, account, id, previous_id,
    order_id, order_value, is_total, line_value, is_order, tolerance, arrived
) VALUES (?,?,?,?,?,?,?,?,?,?,?,?,?,?,?,?,?,?) ON CONFLICT (user, id) WHERE id IS NOT NULL DO NOTHING
"""
# The parameters are a live event's user, time, event, item and tolerance.
DELETE_HISTORY_DUPLICATE = """
DELETE FROM events WHERE user = ?1 AND (time, arrived) = (
    SELECT time, arrived FROM events
    WHERE user = ?1 AND time BETWEEN ?2 - ?5 AND ?2 + ?5 AND +arrived < 0 AND event = history_name(?3) AND item IS ?4
    ORDER BY abs(time - ?2) LIMIT 1
)
"""
SELECT_LIVE_EVENTS_UNTIL = (
    "SELECT user, time, event, item, tolerance FROM events WHERE arrived > 0 AND time - tolerance <= ?"
)
# The file reader has already resolved the accounts that occur only in --history.
SELECT_INFERRED_ACCOUNTS = """
SELECT account FROM events WHERE account NOTNULL AND inferred INTERSECT SELECT account FROM events WHERE arrived > 0
UNION SELECT previous_id FROM events WHERE previous_id NOTNULL
"""
SELECT_ORDERS_IN_HISTORY_AND_LIVE = """
SELECT order_id, user FROM events INDEXED BY orders WHERE order_id NOTNULL
GROUP BY order_id, user HAVING min(arrived) < 0 AND max(arrived) > 0
"""
FROM_USER_EVENTS = "FROM events WHERE user = ?1 AND event != ''"
SELECT_LATEST_ROWS = (
    f"SELECT time, event, item, value, attributes {FROM_USER_EVENTS} AND time >= ?2 ORDER BY time DESC LIMIT ?3"
)
SELECT_NTH_LATEST_TIME = f"SELECT time {FROM_USER_EVENTS} AND time <= ?2 ORDER BY time DESC LIMIT ?3, 1"
SELECT_COUNT_AND_LATEST_TIME = (
    f"SELECT count(*), coalesce(max(time) FILTER (WHERE time < ?2), max(time)) {FROM_USER_EVENTS}"
)
DELETE_EXPIRED_EVENTS = """
DELETE FROM events WHERE arrived > 0 AND arrived IN (
    SELECT arrived FROM events WHERE arrived > 0 AND arrived <= ? ORDER BY arrived LIMIT ?
) RETURNING user
"""


class StoreChanges(NamedTuple):
    """The effects of one write, for updating caches."""

    inserted_rows: dict[int, tuple[IdHash, EventRow]]  # by arrival
    modified_users: set[IdHash]  # users for whom an earlier event was removed or reassigned


class EventStore:
    """The events in `state_directory`, which is locked so that only one server uses it."""

    def __init__(self, state_directory: Path) -> None:
        path = state_directory / "events.sqlite"
        self._lock = FileLock(state_directory / "lock", timeout=0, thread_local=False)
        try:
            state_directory.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._lock.acquire()
            self._open_database(path)
            self.set_read_plan(ReadPlan(), str)
            self._load_history_summary()
            self._last_arrival_ns = self._fetch_value("SELECT max(arrived) FROM events WHERE arrived > 0") or 0
        except Timeout:
            raise ClickheatError(
                f"Another server is using {state_directory}. Stop it, or choose another --state."
            ) from None
        except (OSError, sqlite3.Error) as error:
            raise ClickheatError(f"Cannot store events in {path}: {error}. Choose another --state.") from error

    def _open_database(self, path: Path) -> None:
        path.touch(mode=0o600)
        self._connection = sqlite3.connect(
            path, timeout=BUSY_TIMEOUT_SECONDS, isolation_level=None, check_same_thread=False
        )
        format_version = self._fetch_value("PRAGMA user_version")
        if format_version > schema.FORMAT_VERSION:
            raise ClickheatError(f"{path} was written by a newer clickheat. Upgrade, or choose another --state.")
        schema.initialize_database(self._connection, format_version)
        erasure.vacuum_if_due(self._connection, erasure.VACUUM_AT_START)

    def close(self) -> None:
        """Close the database and release the lock."""
        self._connection.close()
        self._lock.release()

    @contextmanager
    def open_transaction(self) -> Iterator[None]:
        """Commit when the block succeeds. Roll back if the block or the commit fails."""
        with self._connection:
            self._connection.execute("BEGIN IMMEDIATE")
            yield

    @contextmanager
    def _open_bulk_transaction(self) -> Iterator[None]:
        """Open a transaction with a rollback journal, because writes slow down as the write-ahead log grows."""
        with suppress(sqlite3.OperationalError):  # the mode cannot change while another connection has the file open
            self._fetch_value("PRAGMA journal_mode = DELETE")
        try:
            with self.open_transaction():
                yield
        finally:
            self._fetch_value("PRAGMA journal_mode = WAL")

    def insert_events(self, events: list[LiveEvent]) -> StoreChanges:
        """Insert `events` within the caller's transaction.

        An event with a message id that is already stored is skipped. An event replaces its duplicate from --history.
        """
        self._last_arrival_ns = max(self._last_arrival_ns, time.time_ns())
        changes = StoreChanges({}, set())
        if not events:
            return changes
        pending_orders = PendingOrders(self._connection, self._plan)
        for event in events:
            self._last_arrival_ns += 1
            self._insert_event(event, self._last_arrival_ns, changes, pending_orders)
        account_hashes = {hash_id(event.account) for event in events if event.account}
        for account_hash in self.user_resolver.shared_accounts.update_accounts(account_hashes):
            reassignments = self.user_resolver.apply_account_status(account_hash)
            _record_reassignments(reassignments, events[-1].vendor_name, changes, pending_orders)
        for user_hash, line in pending_orders.update_lines():
            if line.arrival in changes.inserted_rows:
                inserted_user_hash, (*_, attributes) = changes.inserted_rows[line.arrival]
                row = (line.time_us, line.event, line.item, line.value, attributes)
                changes.inserted_rows[line.arrival] = (inserted_user_hash, row)
            else:
                changes.modified_users.add(user_hash)
        return changes

    def _insert_event(
        self, event: LiveEvent, arrival_ns: int, changes: StoreChanges, pending_orders: PendingOrders
    ) -> None:
        """Insert `event`, and record the effects in `changes` and `pending_orders`."""
        user = self.user_resolver.resolve_user(event)
        row = event.to_row()
        account_hash = hash_id(event.account) if event.account else None
        message_hash = hash_id(event.message_id) if event.message_id else None
        order_key = make_order_key(event, self._plan)
        order_fields = (order_key, event.value if order_key else None, event.is_total or None, event.line_value)
        id_hashes = (account_hash, message_hash, hash_id(event.previous_id) if event.previous_id else None)
        parameters = (*user, *row, *id_hashes, *order_fields, event.is_order, event.time_tolerance_us)
        is_inserted = self._connection.execute(INSERT_LIVE_EVENT, (*parameters, arrival_ns)).rowcount
        if not is_inserted:
            return
        changes.inserted_rows[arrival_ns] = (user.user_hash, row)

        if event.time - event.time_tolerance_us <= self._history_end_us:
            match_parameters = (user.user_hash, event.time, event.event, event.item, event.time_tolerance_us)
            if self._connection.execute(DELETE_HISTORY_DUPLICATE, match_parameters).rowcount:
                changes.modified_users.add(user.user_hash)
        if order_key:
            pending_orders.add_line(
                order_key, user.user_hash, OrderLine.from_event(event, arrival_ns), event.vendor_name
            )
        reassignments = self.user_resolver.reassign_later_events(event, user, account_hash)
        _record_reassignments(reassignments, event.vendor_name, changes, pending_orders)

    def set_read_plan(self, plan: ReadPlan, to_history_name: Callable[[str], str | None]) -> None:
        """Set the `plan` of the order rules, and the function that maps a live event's name to that in --history."""
        self._plan = plan
        self._connection.create_function("history_name", 1, to_history_name, deterministic=True)

    def replace_history(self, tables: Iterable[pl.DataFrame]) -> None:
        """Atomically replace the rows from --history with `tables` from `convert_history`, except for erased ids."""
        connection = self._connection
        with self._open_bulk_transaction():
            self.user_resolver.shared_accounts.drop_counters()
            replace_history_rows(connection, tables, self.user_resolver)
            self._load_history_summary()
            moved_orders = list(self._reassign_inferred_events())
            overlapping_live_events = connection.execute(SELECT_LIVE_EVENTS_UNTIL, (self._history_end_us,))
            connection.executemany(DELETE_HISTORY_DUPLICATE, overlapping_live_events)
            for account_hash in self.user_resolver.shared_accounts.update_all_accounts():  # duplicates were counted
                moved_orders += _list_moved_orders(self.user_resolver.apply_account_status(account_hash))
            self._resolve_orders([*moved_orders, *connection.execute(SELECT_ORDERS_IN_HISTORY_AND_LIVE)])

    def _load_history_summary(self) -> None:
        self._history_end_us = self._fetch_value("SELECT max(time) FROM history_end") or BEFORE_ALL_EVENTS_US
        self.user_resolver = UserResolver(self._connection)

    def save_item_stats(self, run_stats: ItemStats, updated_stats: ItemStats) -> None:
        """Store `updated_stats`, the result of applying --history to `run_stats`."""
        with self.open_transaction():
            stored_statistics.save_item_stats(self._connection, run_stats, updated_stats)

    def load_item_stats(self, run_stats: ItemStats) -> ItemStats:
        """Return `run_stats`, as updated by the stored history."""
        return stored_statistics.load_item_stats(self._connection, run_stats)

    def _reassign_inferred_events(self) -> Iterator[tuple[bytes | None, IdHash]]:
        """Resolve the users of inferred events again after the history has changed, and yield the affected orders."""
        account_hashes = [account_hash for (account_hash,) in self._connection.execute(SELECT_INFERRED_ACCOUNTS)]
        for account_hash in account_hashes + self.user_resolver.shared_accounts.list_detected_accounts():
            yield from _list_moved_orders(self.user_resolver.apply_account_status(account_hash))

    def _resolve_orders(self, orders: list[tuple[bytes | None, IdHash]]) -> None:
        """Apply the order rules to `orders`, which are pairs of an order key and a user."""
        pending_orders = PendingOrders(self._connection, self._plan)
        for order_key, user_hash in orders:
            pending_orders.invalidate_orders(order_key, [user_hash], get_learned_schema(self._plan)["format"])
        pending_orders.update_lines()

    def read_rows(self, user_hash: IdHash, min_time_us: int, lookback_us: int, max_event_count: int) -> list[EventRow]:
        """Return the events of `user_hash` that are needed to score any moment from `min_time_us` on, oldest first.

        A moment reads `lookback_us` of history and at most `max_event_count` events (or NO_LIMIT). Events with the same
        time are returned together.
        """
        start_us = min_time_us - lookback_us
        rows = self._connection.execute(SELECT_LATEST_ROWS, (user_hash, start_us, max_event_count)).fetchall()
        if len(rows) == max_event_count:
            min_required_time_us = self._fetch_value(SELECT_NTH_LATEST_TIME, user_hash, min_time_us, max_event_count)
            if min_required_time_us is not None:
                start_us = max(start_us, min_required_time_us)
            rows = self._connection.execute(SELECT_LATEST_ROWS, (user_hash, start_us, NO_LIMIT)).fetchall()
        return rows[::-1]

    def summarize_user(self, user_hash: IdHash) -> tuple[int, int | None]:
        """Return the event count of `user_hash` and their latest event time, or None as the time if there is no event.

        Times in the far future come from incorrect clocks, and are used only if the user has no other event.
        """
        return self._connection.execute(SELECT_COUNT_AND_LATEST_TIME, (user_hash, get_max_plausible_time())).fetchone()

    def delete_id(self, plain_id: str, kind: IdKind | None) -> list[IdHash]:
        """Delete the events and account links of `plain_id`, and return each event's user hash.

        `kind` is required only if the id is ambiguous. Call `purge_deleted_rows` afterwards.
        """
        with self.open_transaction():
            kinds = (kind,) if kind else erasure.resolve_id_kinds(self._connection, plain_id)
            return erasure.delete_id(self._connection, plain_id, kinds)

    def purge_deleted_rows(self) -> None:
        """Remove the data of deleted ids from the files, or raise IncompleteErasureError."""
        erasure.purge_deleted_rows(self._connection)

    def delete_expired_events(self, max_arrival_ns: int) -> list[IdHash]:
        """Delete up to EXPIRY_BATCH_SIZE live events that arrived by `max_arrival_ns`, and return their user hashes."""
        deleted_rows = self._connection.execute(DELETE_EXPIRED_EVENTS, (max_arrival_ns, EXPIRY_BATCH_SIZE))
        return [user_hash for (user_hash,) in deleted_rows]

    def _fetch_value(self, query: str, *parameters: object) -> Any:
        """Return the first column of the first row of `query`, or None if there is no row."""
        row = self._connection.execute(query, parameters).fetchone()
        return row[0] if row else None


def get_max_plausible_time() -> int:
    """Return the time, in microseconds, from which an event is assumed to come from an incorrect clock."""
    return time.time_ns() // 1000 + MAX_DAYS_FROM_MEDIAN * DAY


def _list_moved_orders(reassignments: Iterable[Reassignment]) -> list[tuple[bytes | None, IdHash]]:
    """Return the order key of each of `reassignments`, paired with its old user and with its new user."""
    return [(order_hash, user_hash) for *user_hashes, order_hash in reassignments for user_hash in user_hashes]


def _record_reassignments(
    reassignments: Iterable[Reassignment], vendor_name: str, changes: StoreChanges, pending_orders: PendingOrders
) -> None:
    """Add the users of `reassignments` to `changes`, and their orders to `pending_orders`."""
    for order_key, user_hash in _list_moved_orders(reassignments):
        pending_orders.invalidate_orders(order_key, [user_hash], vendor_name)
        changes.modified_users.add(user_hash)
