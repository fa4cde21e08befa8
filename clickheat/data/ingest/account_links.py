"""Preserve the links between users and accounts that only ignored events, such as `identify`, record.

The server needs them to assign a live event that has only an account. They are stored in a list column of another row
of the same user, so that no statistic of the export counts them as events.
"""

import polars as pl

from clickheat.data.ingest.batches import RowBatch
from clickheat.data.ingest.export import Export
from clickheat.data.ingest.identity import classify_event_names

LINKS_COLUMN = "raw:account_links"  # a list of the `time` and the binary `account` of each link


def attach_account_links(batch: RowBatch, export: Export) -> None:
    """Add `LINKS_COLUMN` to one remaining row of each user who has links. It requires `stages.copy_raw_ids`."""
    table = batch.table
    if "raw:account" not in table or "account" not in table:
        return
    is_complete = pl.all_horizontal(pl.col("user", "time", "event").is_not_null())
    is_ignored = pl.col("event").is_in(classify_event_names(table["event"], export).ignored_names)
    has_explicit_user = pl.col("user").cast(pl.Binary) == pl.col("raw:user") if "raw:user" in table else pl.lit(False)
    if "previous_id" in table:
        has_explicit_user |= pl.col("previous_id").is_not_null()
    links = table.filter(is_complete, is_ignored, has_explicit_user, pl.col("account").is_not_null())
    if links.is_empty():
        return
    link = pl.struct(pl.col("time").to_physical(), account="raw:account")
    links_by_user = links.group_by("user").agg(link.alias(LINKS_COLUMN))
    remaining_user = pl.when(is_complete & ~is_ignored).then("user")
    join_keys = table.select(pl.when(remaining_user.is_first_distinct()).then(remaining_user))
    batch.table = table.with_columns(join_keys.join(links_by_user, "user", "left", maintain_order="left")[LINKS_COLUMN])
