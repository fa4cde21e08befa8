"""Erase one person from the server's state.

User ids and account ids are separate namespaces, so one id can name two people. An erased id is recorded with its
kind, which keeps that person, and nobody else, out of a later --history.
"""

import re
import sqlite3
from typing import Literal

import polars as pl

from clickheat.applications.server.schema import IdHash, hash_id

type IdKind = Literal["visitor", "account"]

ALL_ID_KINDS: tuple[IdKind, ...] = ("visitor", "account")
# The values of `vacuum_due.due`.
VACUUM_AT_START = 1
VACUUM_IMMEDIATELY = 2

# `:fallback` is the user id that a generic table gives to the rows that have only the account `:id`.
HAS_ACCOUNT_ONLY = "(account IS :id AND inferred = 1)"
CONDITION_BY_KIND = {
    "visitor": f"(made_up = :id OR (user = :id AND NOT {HAS_ACCOUNT_ONLY}))",
    "account": "((account = :id AND inferred = 1) OR user = :fallback)",
}
SELECT_ID_USAGE = f"""
SELECT
    EXISTS (SELECT 1 FROM events WHERE {CONDITION_BY_KIND["visitor"]}),
    EXISTS (SELECT 1 FROM events WHERE account = :id OR user = :fallback),
    EXISTS (SELECT 1 FROM events WHERE {CONDITION_BY_KIND["visitor"]} AND +account = :id)
"""


class AmbiguousIdError(Exception):
    """The id names both a visitor and an unrelated account."""


class IncompleteErasureError(Exception):
    """The rows are deleted, but their data is still on disk. Repeating the erasure removes it."""


def resolve_id_kinds(connection: sqlite3.Connection, plain_id: str) -> tuple[IdKind, ...]:
    """Return the kinds of `plain_id` that identify one person, or raise AmbiguousIdError."""
    parameters = _make_parameters(plain_id)
    is_visitor, is_account, is_same_person = connection.execute(SELECT_ID_USAGE, parameters).fetchone()
    if is_same_person:
        return ALL_ID_KINDS
    if is_visitor and is_account:
        raise AmbiguousIdError(
            "This id names both a visitor and an unrelated account, so nothing was erased. "
            "Add ?kind=visitor or ?kind=account."
        )
    if is_visitor or is_account:
        return ("visitor",) if is_visitor else ("account",)
    # A repeated erasure has the kinds of the first one. An id that was never seen may be of either kind.
    rows = connection.execute("SELECT kind FROM erased_ids WHERE digest = :id", parameters)
    return tuple(kind for (kind,) in rows) or ALL_ID_KINDS


def delete_id(connection: sqlite3.Connection, plain_id: str, kinds: tuple[IdKind, ...]) -> list[IdHash]:
    """Delete the events and account links of `plain_id` in the caller's transaction. Return each event's user hash."""
    parameters = _make_parameters(plain_id)
    deleted_rows = []
    for kind in kinds:
        statement = f"DELETE FROM events WHERE {CONDITION_BY_KIND[kind]} RETURNING user, event, item, attributes"
        deleted_rows += connection.execute(statement, parameters).fetchall()
        connection.execute("INSERT OR IGNORE INTO erased_ids VALUES (?, ?)", (parameters["id"], kind))
    if "account" in kinds:
        connection.execute("UPDATE events SET account = NULL WHERE account = :id", parameters)
        connection.execute("UPDATE events SET previous_id = NULL WHERE previous_id = :id", parameters)

    # The id can appear as a word in a text column, for example in a page path, and then in the item statistics too.
    id_pattern = re.compile(rf"(?<![^\W_]){re.escape(plain_id)}(?![^\W_])", re.IGNORECASE)
    is_id_in_text = any(id_pattern.search(text) for _, *texts in deleted_rows for text in texts if text)
    if is_id_in_text:
        connection.execute("DELETE FROM item_statistics")
    vacuum_urgency = VACUUM_IMMEDIATELY if is_id_in_text else VACUUM_AT_START
    connection.execute("INSERT OR IGNORE INTO vacuum_due VALUES (?)", (vacuum_urgency,))
    return [user_hash for user_hash, *_ in deleted_rows]


def vacuum_if_due(connection: sqlite3.Connection, min_urgency: int) -> None:
    """Rewrite the database file if a vacuum of `min_urgency` is due, which removes the remnants of erased rows."""
    if connection.execute("SELECT 1 FROM vacuum_due WHERE due >= ?", (min_urgency,)).fetchall():
        connection.executescript("VACUUM; DELETE FROM vacuum_due; PRAGMA wal_checkpoint(TRUNCATE)")


def purge_deleted_rows(connection: sqlite3.Connection) -> None:
    """Remove the rows that `delete_id` deleted from the files, or raise IncompleteErasureError."""
    try:
        vacuum_if_due(connection, VACUUM_IMMEDIATELY)
        is_busy, *_ = connection.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()
    except sqlite3.Error as error:
        raise IncompleteErasureError(f"The erased data is still on disk: {error}. Repeat the request.") from error
    if is_busy:
        raise IncompleteErasureError(
            "The erased data is still in the write-ahead log, because another process is reading events.sqlite. "
            "Repeat the request when that process has finished."
        )


def filter_erased_rows(connection: sqlite3.Connection, table: pl.DataFrame) -> pl.DataFrame:
    """Return the history `table` without the rows and account links that `delete_id` would have deleted."""
    visitor_hashes = _load_erased_hashes(connection, "visitor")
    has_erased_user = pl.col("user").is_in(visitor_hashes)
    if "account" not in table:
        return table.filter(~has_erased_user)
    is_account_fallback = pl.col("inferred") & pl.col("user").eq_missing(pl.col("account"))
    has_erased_synthetic_id = pl.col("made_up").is_in(visitor_hashes).fill_null(False)
    has_erased_visitor = (has_erased_user & ~is_account_fallback) | has_erased_synthetic_id
    has_erased_account = pl.col("account").is_in(_load_erased_hashes(connection, "account")).fill_null(False)
    table = table.filter(~has_erased_visitor, ~(has_erased_account & pl.col("inferred")))
    return table.with_columns(pl.when(~has_erased_account).then("account"))


def _load_erased_hashes(connection: sqlite3.Connection, kind: IdKind) -> pl.Series:
    rows = connection.execute("SELECT digest FROM erased_ids WHERE kind = ?", (kind,))
    return pl.Series([digest for (digest,) in rows], dtype=pl.Binary).implode()


def _make_parameters(plain_id: str) -> dict[str, IdHash]:
    return {"id": hash_id(plain_id), "fallback": hash_id(f"account:{plain_id}")}
