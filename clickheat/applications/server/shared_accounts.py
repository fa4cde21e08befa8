"""Detect placeholder accounts, such as `web-guest`, among all stored events, with the limits of the file reader.

The event counts and the results are in temporary tables, so they follow every deletion and every rollback.
"""

import sqlite3
from collections.abc import Iterable

from clickheat.applications.server.schema import IdHash
from clickheat.data.ingest.identity import MAX_ACCOUNT_ROW_FRACTION, MAX_USERS_PER_ACCOUNT

INCREMENT_COUNT = """
INSERT INTO account_counts SELECT {account}, {increment} WHERE {account} NOTNULL
ON CONFLICT DO UPDATE SET event_count = event_count + {increment};
"""
INCREMENT_NEW_COUNT = INCREMENT_COUNT.format(account="new.account", increment=1)
DECREMENT_OLD_COUNT = INCREMENT_COUNT.format(account="old.account", increment=-1)
CREATE_COUNTERS = (
    "CREATE TEMP TABLE total_count AS SELECT count(*) AS event_count FROM events",
    "CREATE TEMP TABLE account_counts (account BLOB PRIMARY KEY, event_count INTEGER) WITHOUT ROWID",
    "INSERT INTO account_counts SELECT account, count(*) FROM events WHERE account NOTNULL GROUP BY account",
    "CREATE TEMP TABLE detected_accounts (account BLOB PRIMARY KEY) WITHOUT ROWID",
    f"""CREATE TEMP TRIGGER count_insert AFTER INSERT ON events
    BEGIN UPDATE total_count SET event_count = event_count + 1; {INCREMENT_NEW_COUNT} END""",
    f"""CREATE TEMP TRIGGER count_delete AFTER DELETE ON events
    BEGIN UPDATE total_count SET event_count = event_count - 1; {DECREMENT_OLD_COUNT} END""",
    f"""CREATE TEMP TRIGGER count_update AFTER UPDATE OF account ON events
    BEGIN {DECREMENT_OLD_COUNT} {INCREMENT_NEW_COUNT} END""",
)
COUNTER_TRIGGERS = ("count_insert", "count_delete", "count_update")
COUNTER_TABLES = ("total_count", "account_counts", "detected_accounts")
SELECT_FREQUENT_ACCOUNTS = f"""
SELECT account FROM account_counts
WHERE event_count > {MAX_ACCOUNT_ROW_FRACTION} * (SELECT event_count FROM total_count)
"""
SELECT_USERS = f"SELECT DISTINCT user FROM events WHERE account = ? AND inferred = 0 LIMIT {MAX_USERS_PER_ACCOUNT + 1}"


class SharedAccounts:
    """The accounts that are placeholders among all events of `connection`.

    A placeholder of --history alone remains one, because the file reader has removed it from the rows.
    """

    def __init__(self, connection: sqlite3.Connection) -> None:
        self._execute = connection.execute
        self._history_accounts = {digest for (digest,) in self._execute("SELECT digest FROM shared_accounts")}
        self._users_by_account: dict[IdHash, set[IdHash]] = {}  # a cache for the frequent accounts
        self.drop_counters()
        for statement in CREATE_COUNTERS:
            self._execute(statement)
        self.update_all_accounts()

    def __contains__(self, account_hash: IdHash | None) -> bool:
        if account_hash is None:
            return False
        return account_hash in self._history_accounts or account_hash in self.list_detected_accounts()

    def list_detected_accounts(self) -> list[IdHash]:
        """Return the placeholders as of the latest `update_accounts`, except those of --history alone."""
        return [account_hash for (account_hash,) in self._execute("SELECT account FROM detected_accounts")]

    def drop_counters(self) -> None:
        """Drop the temporary tables and their triggers, which would slow down a bulk insert."""
        for name in COUNTER_TRIGGERS:
            self._execute(f"DROP TRIGGER IF EXISTS temp.{name}")
        for name in COUNTER_TABLES:
            self._execute(f"DROP TABLE IF EXISTS temp.{name}")

    def record_user(self, account_hash: IdHash | None, user_hash: IdHash) -> None:
        """Record that an event of `account_hash` was stored for `user_hash`, which is not inferred."""
        if account_hash in self._users_by_account:
            user_hashes = self._users_by_account[account_hash]
            if len(user_hashes) <= MAX_USERS_PER_ACCOUNT:
                user_hashes.add(user_hash)

    def update_accounts(self, account_hashes: Iterable[IdHash]) -> list[IdHash]:
        """Evaluate `account_hashes` and the current placeholders, and return the accounts whose result changed."""
        detected_hashes = set(self.list_detected_accounts())
        changed_hashes = []
        for account_hash in sorted(detected_hashes.union(account_hashes)):
            is_shared = self._exceeds_limits(account_hash)
            if is_shared == (account_hash in detected_hashes):
                continue
            changed_hashes.append(account_hash)
            if is_shared:
                self._execute("INSERT INTO detected_accounts VALUES (?)", (account_hash,))
            else:
                self._execute("DELETE FROM detected_accounts WHERE account = ?", (account_hash,))
        return changed_hashes

    def update_all_accounts(self) -> list[IdHash]:
        """Evaluate every account, and return those whose result changed."""
        return self.update_accounts(account_hash for (account_hash,) in self._execute(SELECT_FREQUENT_ACCOUNTS))

    def _exceeds_limits(self, account_hash: IdHash) -> bool:
        if not self._execute(f"{SELECT_FREQUENT_ACCOUNTS} AND account = ?", (account_hash,)).fetchall():
            self._users_by_account.pop(account_hash, None)
            return False
        if account_hash not in self._users_by_account:
            rows = self._execute(SELECT_USERS, (account_hash,))
            self._users_by_account[account_hash] = {user_hash for (user_hash,) in rows}
        return len(self._users_by_account[account_hash]) > MAX_USERS_PER_ACCOUNT
