"""Write the rows of --history into the `events` table."""

import sqlite3
from collections.abc import Iterable

import polars as pl

from clickheat.applications.server import schema
from clickheat.applications.server.erasure import filter_erased_rows
from clickheat.applications.server.user_resolver import UserResolver

FIRST_HISTORY_ARRIVAL = -(2**40)  # rows from --history are numbered upward from here, and stay negative
SPARSE_COLUMNS = ("made_up", "order_id", "order_value", "is_total", "line_value")
MARK_SYNTHETIC_ID = """
UPDATE events SET inferred = ?1, made_up = iif(?1, user, NULL) WHERE user = ?2 AND time = ?3 AND arrived = ?4
"""


def replace_history_rows(connection: sqlite3.Connection, tables: Iterable[pl.DataFrame], users: UserResolver) -> None:
    """Replace the rows from --history with `tables` from `convert_history`, within the caller's transaction."""
    connection.execute("DROP INDEX accounts")  # rows are not sorted by account, so rebuilding it is faster
    connection.execute("DELETE FROM events WHERE arrived < 0")
    connection.execute("DELETE FROM shared_accounts")
    connection.execute("DELETE FROM history_end")
    next_arrival = FIRST_HISTORY_ARRIVAL
    for table in tables:
        rows = filter_erased_rows(connection, table)
        if rows.is_empty():
            continue
        if "shared_account" in rows:
            shared_accounts = rows.select(pl.col("shared_account").drop_nulls().unique())
            connection.executemany("INSERT OR IGNORE INTO shared_accounts VALUES (?)", shared_accounts.iter_rows())
        rows = rows.drop("shared_account", strict=False).with_columns(arrived=next_arrival + pl.int_range(pl.len()))
        _insert_rows(connection, rows)
        _mark_synthetic_ids(connection, rows.filter("is_server_side", ~pl.col("inferred")), users)
        connection.execute("INSERT INTO history_end VALUES (?)", (rows["time"].max(),))
        next_arrival += len(rows)
    connection.execute(schema.CREATE_ACCOUNT_INDEX)


def _insert_rows(connection: sqlite3.Connection, rows: pl.DataFrame) -> None:
    """Insert `rows`. Server-side rows start as inferred, so that they do not count as browsing events."""
    rows = rows.with_columns(inferred=pl.col("inferred") | pl.col("is_server_side")).drop("is_server_side")
    rows = rows.drop(column.name for column in rows if not column.count())  # sqlite3 is slow to bind None
    rows = rows.cast({pl.Boolean: pl.Int8})  # and to bind booleans
    sparse_columns = [name for name in SPARSE_COLUMNS if name in rows]
    has_sparse_value = pl.any_horizontal(pl.col(sparse_columns).is_not_null()) if sparse_columns else pl.lit(False)
    for subset in (rows.filter(~has_sparse_value).drop(sparse_columns), rows.filter(has_sparse_value)):
        statement = f"INSERT INTO events ({', '.join(subset.columns)}, tolerance) VALUES ({'?, ' * subset.width}0)"
        connection.executemany(statement, subset.iter_rows())


def _mark_synthetic_ids(connection: sqlite3.Connection, server_rows: pl.DataFrame, users: UserResolver) -> None:
    """Record for each of the inserted `server_rows` whether its user id is synthetic."""
    for user_hash, time_us, arrival in server_rows.select("user", "time", "arrived").iter_rows():
        is_synthetic = not users.has_browsed(user_hash, time_us)
        connection.execute(MARK_SYNTHETIC_ID, (is_synthetic, user_hash, time_us, arrival))
