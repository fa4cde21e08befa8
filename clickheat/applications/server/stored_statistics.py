"""Store the item statistics that --history updated, so that a restart without it gives the same scores."""

import io
import json
import sqlite3

import polars as pl

from clickheat.data.timeline.item_stats import DailyCounts, ItemStats

SESSION_COUNTS_NAME = "sessions"


def save_item_stats(connection: sqlite3.Connection, run_stats: ItemStats, updated_stats: ItemStats) -> None:
    """Replace the stored statistics with `updated_stats`, which extend `run_stats`, in the caller's transaction."""
    connection.execute("DELETE FROM item_statistics")
    if updated_stats is run_stats:
        return
    description = json.dumps(updated_stats.to_json())
    tables = updated_stats.counts.by_key | {SESSION_COUNTS_NAME: updated_stats.counts.session_counts}
    for name, table in tables.items():
        buffer = io.BytesIO()
        table.write_parquet(buffer, compression="lz4")
        parameters = (_make_fingerprint(run_stats), description, name, buffer.getvalue())
        connection.execute("INSERT INTO item_statistics VALUES (?, ?, ?, ?)", parameters)


def load_item_stats(connection: sqlite3.Connection, run_stats: ItemStats) -> ItemStats:
    """Return the stored statistics if they extend `run_stats`, and otherwise `run_stats`."""
    query = "SELECT description, name, counts FROM item_statistics WHERE run_fingerprint = ?"
    rows = connection.execute(query, (_make_fingerprint(run_stats),)).fetchall()
    if not rows:
        return run_stats
    tables = {name: pl.read_parquet(content) for _, name, content in rows}
    session_counts = tables.pop(SESSION_COUNTS_NAME)
    return ItemStats.from_json(json.loads(rows[0][0]), DailyCounts(tables, session_counts))


def _make_fingerprint(run_stats: ItemStats) -> str:
    row_counts = {key: len(table) for key, table in run_stats.counts.by_key.items()}
    return json.dumps([run_stats.to_json(), row_counts], sort_keys=True)
