"""Convert the export given as --history into rows for the event store."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import polars as pl

from clickheat.applications.server.field_readers import IGNORED_EVENT
from clickheat.applications.server.parsing import get_attribute_dtypes
from clickheat.applications.server.row_rules import RowRules
from clickheat.applications.server.schema import hash_id
from clickheat.data.ingest.account_links import LINKS_COLUMN
from clickheat.data.ingest.amounts import IS_TOTAL_COLUMN, LINE_VALUE_COLUMN
from clickheat.data.ingest.events import Events
from clickheat.data.ingest.parsing.series import make_null_series, nullify_unless
from clickheat.data.ingest.plan import get_learned_schema
from clickheat.data.ingest.roles import infer_role, normalize_event_name
from clickheat.data.shards.shards import Shards
from clickheat.inference.run import Run

# The store's name for each copy that `stages.copy_raw_ids` makes of the amounts of an order line.
ORDER_AMOUNT_COLUMNS = {
    "raw:value": "order_value",
    f"raw:{IS_TOTAL_COLUMN}": "is_total",
    f"raw:{LINE_VALUE_COLUMN}": "line_value",
}


def enable_raw_ids(run: Run) -> Run:
    """Return `run` with a read plan that keeps the ids that `convert_history` needs."""
    return replace(run, plan=run.plan | {"learned": get_learned_schema(run.plan) | {"keeps_raw_ids": True}})


def convert_history(history: Shards, run: Run) -> Iterator[pl.DataFrame]:
    """Return the events of `history` as tables for `EventStore.replace_history`.

    The rows are in the order of the store's primary key, in which inserts are fastest.
    """
    hashed_history = history.transform_events(_hash_user_ids)  # the hash is the sort key across shards
    return hashed_history.map_events_sorted(partial(_convert_shard, run), "Reading the history", "user")


def _hash_user_ids(events: Events) -> Events:
    table = events.table
    has_raw_user = pl.col("user").cast(pl.Binary).eq_missing(pl.col("raw:user")) if "raw:user" in table else False
    return replace(events, table=table.with_columns(_hash_ids(table["user"]), has_raw_user=has_raw_user))


def _hash_ids(ids: pl.Series) -> pl.Series:
    distinct_ids = ids.drop_nulls().unique()
    hashes = pl.Series(map(hash_id, distinct_ids.cast(pl.String).to_list()), dtype=pl.Binary)
    return ids.replace_strict(distinct_ids, hashes, default=None, return_dtype=pl.Binary)


def _convert_accounts(table: pl.DataFrame) -> list[pl.Expr | pl.Series]:
    """Return the columns that record the account of each row of `table`, and whether its user is inferred from it."""
    if "raw:account" not in table:
        return [pl.lit(False).alias("inferred")]
    accounts = _hash_ids(table["raw:account"])
    has_account = table["account"].is_not_null() if "account" in table else pl.repeat(False, len(table), eager=True)
    is_inferred = has_account & ~table["has_raw_user"]
    raw_users = table["raw:user"] if "raw:user" in table else make_null_series(len(table))
    return [
        nullify_unless(accounts, has_account).alias("account"),
        nullify_unless(accounts, ~has_account).alias("shared_account"),
        is_inferred.alias("inferred"),
        _hash_ids(nullify_unless(raw_users, is_inferred)).alias("made_up"),
    ]


def _get_raw_flag(table: pl.DataFrame, name: str) -> pl.Expr:
    """Return the copy of the Boolean column `name`, which is false where it is null or absent from `table`."""
    return pl.col(f"raw:{name}").fill_null(False) if f"raw:{name}" in table else pl.lit(False)


def _convert_shard(run: Run, events: Events) -> pl.DataFrame:
    """Return the store's columns for `events`, sorted by user and time. Attributes that `run` ignores are dropped."""
    table = events.table
    rules = RowRules(run.plan)
    normalized_names = {name: normalize_event_name(name) for name in events.event_names}
    order_event_names = [name for name in events.event_names if rules.is_order(normalized_names[name])]
    view_names = [name for name in events.event_names if infer_role(name) == "view"]
    is_order = pl.col("event").is_in(order_event_names) & ~_get_raw_flag(table, "from_client")
    has_account = pl.col("raw:account").is_not_null() if "raw:account" in table else pl.lit(False)
    is_from_server = _get_raw_flag(table, "from_server") & has_account & ~pl.col("event").is_in(view_names)
    columns: list[pl.Expr | pl.Series] = [
        pl.col("user"),
        pl.col("time").to_physical(),
        pl.col("event").cast(pl.String).replace(normalized_names),
        is_order.alias("is_order"),
        (is_order | is_from_server).alias("is_server_side"),
    ]
    columns += [pl.col(name) for name in ("item", "value") if name in table]
    if "raw:order" in table:
        columns.append(_hash_ids(table["raw:order"]).alias("order_id"))
    columns += [pl.col(name).alias(alias) for name, alias in ORDER_AMOUNT_COLUMNS.items() if name in table]
    columns += _convert_accounts(table)
    attribute_names = [name for name in get_attribute_dtypes(run) if name in table]
    if attribute_names:
        columns.append(pl.struct(attribute_names).struct.json_encode().alias("attributes"))
    rows = table.select(columns)
    if LINKS_COLUMN in table:
        rows = pl.concat([rows, _convert_links(table)], how="diagonal")
    return rows.sort("user", "time", "is_server_side")


def _convert_links(table: pl.DataFrame) -> pl.DataFrame:
    """Return an ignored event for each link in `table`, like the one that a live `identify` call stores."""
    links = table.select("user", LINKS_COLUMN).drop_nulls().explode(LINKS_COLUMN).unnest(LINKS_COLUMN)
    return links.with_columns(
        _hash_ids(links["account"]),
        event=pl.lit(IGNORED_EVENT),
        is_order=False,
        is_server_side=False,
        inferred=False,
        made_up=pl.lit(None, pl.Binary),
    )
