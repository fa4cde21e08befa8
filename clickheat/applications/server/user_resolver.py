"""Decide which user a stored event belongs to.

These are the rules of `data.ingest.identity` in incremental form: events may arrive in any order, and a late event can
change the user of events that are already stored. The `schema` module describes the columns `inferred` and `made_up`.
"""

import sqlite3
from collections.abc import Iterator
from typing import NamedTuple

from clickheat.applications.server.field_readers import IGNORED_EVENT
from clickheat.applications.server.parsing import LiveEvent
from clickheat.applications.server.schema import IdHash, hash_id
from clickheat.applications.server.shared_accounts import SharedAccounts
from clickheat.data.ingest.formats.vendors import GENERIC_TABLE

BEFORE_ALL_EVENTS_US = -(2**62)
MAX_ALIAS_DEPTH = 16  # a late event updates this many alias calls of a chain, which bounds its cost

SELECT_LAST_USER_OF_ACCOUNT = (
    "SELECT user FROM events WHERE account = ? AND inferred = 0 AND time <= ? ORDER BY time DESC LIMIT 1"
)
# An event that this process stored with a synthetic id proves that the id had not browsed by then, so the search
# starts after it. Otherwise each line of a server's order would scan all earlier lines.
SELECT_BROWSING_EVENT = """
SELECT 1 FROM events WHERE user = ?1 AND time <= ?2 AND inferred = 0 AND event != '' AND time > coalesce((
    SELECT iif(inferred AND arrived > ?3, time, NULL) FROM events WHERE made_up = ?1 AND time <= ?2
    ORDER BY time DESC LIMIT 1
), -1e18) LIMIT 1
"""
SELECT_LAST_ARRIVAL = "SELECT coalesce(max(arrived), 0) FROM events WHERE arrived > 0"
SELECT_FIRST_ORDER_ACCOUNT = (
    "SELECT account FROM events WHERE made_up = ? AND time <= ? AND is_order ORDER BY time LIMIT 1"
)
SELECT_INFERRED = "SELECT user, time, arrived, account, order_id FROM events WHERE inferred = 1"
SELECT_INFERRED_BY_ACCOUNT = f"{SELECT_INFERRED} AND account = ? AND time >= ?"
SELECT_INFERRED_BY_SYNTHETIC_ID = f"{SELECT_INFERRED} AND made_up = ? AND time >= ?"
SELECT_LAST_SYNTHETIC_TIME = "SELECT coalesce(max(time), -1e18) FROM events WHERE made_up IS NOT NULL"
UPDATE_USER = "UPDATE OR REPLACE events SET user = ?1, inferred = ?2 WHERE user = ?3 AND time = ?4 AND arrived = ?5"
SELECT_EVENTS_TO_UNLINK = "SELECT user, time, arrived, made_up, order_id FROM events WHERE inferred = 1 AND account = ?"
SELECT_ALIAS_CALLS = "SELECT user, time, arrived, account FROM events WHERE previous_id = ? AND time >= ? ORDER BY time"
UNASSIGNED_USER = b""  # the user of the events that have only a placeholder account. No id has this hash.


class ResolvedUser(NamedTuple):
    """The user to whom an event is assigned."""

    user_hash: IdHash
    is_inferred: bool = False  # the event had no user id, or a synthetic one
    synthetic_id_hash: IdHash | None = None


class Reassignment(NamedTuple):
    """The transfer of one stored event to another user."""

    old_user_hash: IdHash
    new_user_hash: IdHash
    order_hash: IdHash | None


class UserResolver:
    """Resolves users by querying and updating the `events` table of `connection`."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self._execute = connection.execute
        self.shared_accounts = SharedAccounts(connection)
        (self._start_arrival_ns,) = self._execute(SELECT_LAST_ARRIVAL).fetchone()
        # Events after the latest event with a synthetic id can skip a query.
        (self._last_synthetic_time_us,) = self._execute(SELECT_LAST_SYNTHETIC_TIME).fetchone()

    def has_browsed(self, user_hash: IdHash, time_us: int) -> bool:
        """Return whether `user_hash` has a browsing event by `time_us`. If not, its orders have a synthetic id."""
        return self._execute(SELECT_BROWSING_EVENT, (user_hash, time_us, self._start_arrival_ns)).fetchone() is not None

    def resolve_user(self, event: LiveEvent) -> ResolvedUser:
        """Return the user of `event`. If its user id is missing or synthetic, that is the last user of its account."""
        user_hash = hash_id(event.user) if event.user else None
        may_be_synthetic = event.is_order or event.from_server
        if user_hash and (not may_be_synthetic or self.has_browsed(user_hash, event.time)):
            return ResolvedUser(user_hash)

        account_id = event.previous_id or event.account
        account_hash = hash_id(account_id) if account_id else None
        is_inferred = not event.previous_id  # an alias call states the link explicitly
        is_placeholder = account_hash in self.shared_accounts
        last_user_hash = None if is_placeholder else self._find_last_user(account_hash, event.time)
        if last_user_hash:
            return ResolvedUser(last_user_hash, is_inferred, user_hash)
        if user_hash and not self._is_shared_by_accounts(event, user_hash, account_hash):
            return ResolvedUser(user_hash, is_inferred, user_hash)
        if is_placeholder and is_inferred:
            return ResolvedUser(UNASSIGNED_USER, is_inferred, user_hash)
        # In a generic table, user ids and account ids may come from the same range of integers.
        fallback_id = f"account:{account_id}" if event.vendor_name == GENERIC_TABLE.name else str(account_id)
        return ResolvedUser(hash_id(fallback_id), is_inferred, user_hash)

    def reassign_later_events(
        self, event: LiveEvent, user: ResolvedUser, account_hash: IdHash | None
    ) -> list[Reassignment]:
        """Reassign the stored events that would have had another user if `event` had arrived before them."""
        if user.synthetic_id_hash:
            self._last_synthetic_time_us = max(self._last_synthetic_time_us, event.time)
        reassignments: list[Reassignment] = []
        if user.is_inferred:
            return reassignments
        self.shared_accounts.record_user(account_hash, user.user_hash)
        if event.time <= self._last_synthetic_time_us and event.event != IGNORED_EVENT:
            reassignments.extend(self._restore_user_id(user.user_hash, event.time))
        if account_hash:
            reassignments.extend(self.reassign_account_events(account_hash, event.time))
        return reassignments

    def reassign_account_events(self, account_hash: IdHash | None, start_us: int) -> Iterator[Reassignment]:
        """Assign each inferred event of `account_hash` from `start_us` on to the account's last user at that time.

        The alias calls of the account follow in the same way, and so do the events of their accounts.
        """
        pending_accounts = [(account_hash, start_us, 0)]
        while pending_accounts:
            account_hash, start_us, depth = pending_accounts.pop()
            if account_hash in self.shared_accounts:
                continue
            rows = self._execute(SELECT_INFERRED_BY_ACCOUNT, (account_hash, start_us)).fetchall()
            for old_user_hash, time_us, arrival, _, order_hash in rows:
                new_user_hash = self._find_last_user(account_hash, time_us)
                if new_user_hash and new_user_hash != old_user_hash:
                    self._execute(UPDATE_USER, (new_user_hash, True, old_user_hash, time_us, arrival))
                    yield Reassignment(old_user_hash, new_user_hash, order_hash)
            if depth < MAX_ALIAS_DEPTH:
                changed_calls = self._reassign_alias_calls(account_hash, start_us)
                pending_accounts += [(alias_hash, time_us, depth + 1) for alias_hash, time_us in changed_calls]

    def apply_account_status(self, account_hash: IdHash) -> Iterator[Reassignment]:
        """Reassign the inferred events of `account_hash`, which has become or has ceased to be a placeholder."""
        if account_hash in self.shared_accounts:
            return self._unlink_account(account_hash)
        return self.reassign_account_events(account_hash, BEFORE_ALL_EVENTS_US)

    def _reassign_alias_calls(self, previous_hash: IdHash | None, start_us: int) -> list[tuple[IdHash, int]]:
        """Update the alias calls of `previous_hash` from `start_us` on. Return each changed call's account and time."""
        changed_calls = []
        rows = self._execute(SELECT_ALIAS_CALLS, (previous_hash, start_us)).fetchall()
        for old_user_hash, time_us, arrival, account_hash in rows:
            new_user_hash = self._find_last_user(previous_hash, time_us)
            if new_user_hash and new_user_hash != old_user_hash:
                self._execute(UPDATE_USER, (new_user_hash, False, old_user_hash, time_us, arrival))
                changed_calls.append((account_hash, time_us))
        return changed_calls

    def _restore_user_id(self, user_hash: IdHash, start_us: int) -> Iterator[Reassignment]:
        """Reassign to `user_hash`, which browsed at `start_us`, the later events on which it counted as synthetic."""
        rows = self._execute(SELECT_INFERRED_BY_SYNTHETIC_ID, (user_hash, start_us)).fetchall()
        for old_user_hash, time_us, arrival, account_hash, order_hash in rows:
            self._execute(UPDATE_USER, (user_hash, False, old_user_hash, time_us, arrival))
            yield Reassignment(old_user_hash, user_hash, order_hash)
            yield from self.reassign_account_events(account_hash, time_us)

    def _unlink_account(self, account_hash: IdHash | None) -> Iterator[Reassignment]:
        """Return the inferred events of a placeholder account to their own user ids, or else to UNASSIGNED_USER."""
        rows = self._execute(SELECT_EVENTS_TO_UNLINK, (account_hash,)).fetchall()
        for old_user_hash, time_us, arrival, synthetic_id_hash, order_hash in rows:
            new_user_hash = synthetic_id_hash or UNASSIGNED_USER
            if new_user_hash != old_user_hash:
                self._execute(UPDATE_USER, (new_user_hash, True, old_user_hash, time_us, arrival))
                yield Reassignment(old_user_hash, new_user_hash, order_hash)

    def _find_last_user(self, account_hash: IdHash | None, time_us: int) -> IdHash | None:
        row = self._execute(SELECT_LAST_USER_OF_ACCOUNT, (account_hash, time_us)).fetchone()
        return row[0] if row else None

    def _is_shared_by_accounts(self, event: LiveEvent, user_hash: IdHash, account_hash: IdHash | None) -> bool:
        """Return whether `event` is an order, and the first order under `user_hash` was for another account."""
        if not event.is_order or account_hash is None:
            return False
        row = self._execute(SELECT_FIRST_ORDER_ACCOUNT, (user_hash, event.time)).fetchone()
        return row is not None and row[0] != account_hash
