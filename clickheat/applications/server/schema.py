"""The SQLite schema of the server's state, and the migrations from older formats.

The columns of `events` that are not self-explanatory:

- `user`, `account`, `id` (the message id), `made_up`, `previous_id` and `order_id` hold results of `hash_id`.
- `arrived` is unique: the arrival time in nanoseconds for a live event, and negative for an event from --history.
- `tolerance` is the maximum difference, in microseconds, from the same event's time in an export.
- `inferred` is 1 if the event had no user id or a synthetic one, so that `user` is inferred from the account.
- `made_up` is that synthetic id: one that a shop's server generated, and that had no browsing event by then.
- `previous_id` is the id for which an alias call without a user id makes `account` another name.
- `order_event`, `order_value`, `is_total` and `line_value` are the inputs of the rules in `order_lines`.

`erased_ids` holds the hashes of erased ids, which keeps them out of a later --history. `shared_accounts`, `history_end`
and `item_statistics` describe the stored history.
"""

import hashlib
import sqlite3
from functools import partial

from clickheat.applications.server.field_readers import FieldReader, make_id_reader

FORMAT_VERSION = 3
type IdHash = bytes

CONNECTION_PRAGMAS = """
PRAGMA page_size = 1024;
PRAGMA journal_mode = WAL;
PRAGMA synchronous = FULL;
PRAGMA fullfsync = ON;
PRAGMA wal_autocheckpoint = 2000;
PRAGMA secure_delete = ON;
PRAGMA cache_size = -32000;
PRAGMA journal_size_limit = 64000000;
"""
CREATE_ACCOUNT_INDEX = "CREATE INDEX accounts ON events (account, inferred, time) WHERE account IS NOT NULL"
CREATE_FORMAT_2 = f"""
CREATE TABLE events (
    user BLOB, time INTEGER, arrived INTEGER,
    event TEXT NOT NULL, item TEXT, value REAL, attributes TEXT, account BLOB, id BLOB,
    tolerance INTEGER, inferred INTEGER, made_up BLOB, is_order INTEGER, order_id BLOB,
    PRIMARY KEY (user, time, arrived)
) WITHOUT ROWID;
CREATE INDEX arrivals ON events (arrived) WHERE arrived > 0;  -- a query must repeat this condition to use the index
{CREATE_ACCOUNT_INDEX};
CREATE INDEX made_up_ids ON events (made_up, time) WHERE made_up IS NOT NULL;
CREATE INDEX orders ON events (user, order_id) WHERE order_id IS NOT NULL;
CREATE UNIQUE INDEX ids ON events (user, id) WHERE id IS NOT NULL;
CREATE TABLE IF NOT EXISTS forgotten (digest BLOB PRIMARY KEY) WITHOUT ROWID;
CREATE TABLE vacuum_due (due INTEGER PRIMARY KEY);  -- has a row while pages may hold remnants of erased events
"""
# Format 1 stored ids as plain text.
MIGRATE_FORMAT_1 = f"""
ALTER TABLE events RENAME TO format_1;
{CREATE_FORMAT_2}
INSERT OR IGNORE INTO events (user, time, arrived, event, item, value, attributes, account, id, tolerance, inferred)
SELECT migrate_id(user), time, arrived, event, item, value, attributes, migrate_id(account), migrate_id(id), 0, 0
FROM format_1;
DROP TABLE format_1;
INSERT INTO vacuum_due VALUES (1);
"""
# Format 2 erased an id both as a visitor and as an account.
MIGRATE_FORMAT_2 = """
CREATE TABLE erased_ids (digest BLOB, kind TEXT, PRIMARY KEY (digest, kind)) WITHOUT ROWID;
INSERT INTO erased_ids SELECT digest, 'visitor' FROM forgotten UNION ALL SELECT digest, 'account' FROM forgotten;
DROP TABLE forgotten;
CREATE TABLE shared_accounts (digest BLOB PRIMARY KEY) WITHOUT ROWID;
CREATE TABLE history_end (time INTEGER);  -- the maximum is the time of the latest event from --history
INSERT INTO history_end SELECT max(time) FROM events WHERE arrived < 0;
CREATE TABLE item_statistics (run_fingerprint TEXT, description TEXT, name TEXT, counts BLOB);
ALTER TABLE events ADD COLUMN order_event TEXT;
ALTER TABLE events ADD COLUMN order_value REAL;
ALTER TABLE events ADD COLUMN is_total INTEGER;
ALTER TABLE events ADD COLUMN line_value REAL;
ALTER TABLE events ADD COLUMN previous_id BLOB;
CREATE INDEX alias_calls ON events (previous_id, time) WHERE previous_id IS NOT NULL;
DROP INDEX orders;
CREATE INDEX orders ON events (order_id, user, time, item) WHERE order_id IS NOT NULL;
CREATE INDEX order_times ON events (order_id, time, user) WHERE order_id IS NOT NULL;
CREATE INDEX order_items ON events (order_id, user, item) WHERE order_id IS NOT NULL;
CREATE INDEX order_values ON events (order_id, user, is_total, order_value, line_value) WHERE order_id IS NOT NULL;
"""
UPGRADE_SCRIPTS = (CREATE_FORMAT_2 + MIGRATE_FORMAT_2, MIGRATE_FORMAT_1 + MIGRATE_FORMAT_2, MIGRATE_FORMAT_2)


def hash_id(plain_id: str) -> IdHash:
    """Return the hash that represents `plain_id` in the database.

    SQLite leaves remnants of moved rows in its pages, so an id that must be erasable is never stored as plain text.
    """
    return hashlib.blake2b(plain_id.encode(), digest_size=16).digest()


def initialize_database(connection: sqlite3.Connection, format_version: int) -> None:
    """Configure `connection`, and atomically create the tables (`format_version` 0) or migrate older ones."""
    connection.executescript(CONNECTION_PRAGMAS)
    if format_version < FORMAT_VERSION:
        connection.create_function("migrate_id", 1, partial(_migrate_id, make_id_reader()))
        script = UPGRADE_SCRIPTS[format_version]
        connection.executescript(f"BEGIN; {script} PRAGMA user_version = {FORMAT_VERSION}; COMMIT")


def _migrate_id(id_reader: FieldReader, stored_id: str | None) -> IdHash | None:
    """Normalize and hash `stored_id`, so that `7.0` gets the hash of `7`."""
    if stored_id is None:
        return None
    normalized_id = id_reader.read(stored_id)
    return hash_id(normalized_id if isinstance(normalized_id, str) else stored_id)
