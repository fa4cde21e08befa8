"""Read every file and worksheet of `--contacts` as text. Nothing is skipped, because any of it may record a refusal."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import takewhile
from pathlib import PurePath
from typing import Any

import polars as pl

from clickheat.applications.campaigns.addresses import normalize_email, normalize_phone_text
from clickheat.core.errors import ClickheatError
from clickheat.data.ingest.columns import format_names
from clickheat.data.ingest.containers.opening import open_all_tables
from clickheat.data.ingest.containers.table_sources import JsonSource, TableSource
from clickheat.data.ingest.drop_reasons import BLANK_ROW
from clickheat.data.ingest.events import Source
from clickheat.data.ingest.formats.vendors import GENERIC_TABLE
from clickheat.data.ingest.limits import check_column_count
from clickheat.data.ingest.parsing.fields import find_name
from clickheat.data.ingest.parsing.ids import NULL_ACCOUNT_TOKENS, NULL_USER_TOKENS, parse_ids
from clickheat.data.ingest.parsing.series import make_null_series, parse_labels
from clickheat.data.ingest.sources import translate_read_errors

COLUMN_ALIASES = {  # a column of `ContactTable.keys` -> its accepted names in the input
    "user": tuple(name for name in GENERIC_TABLE.fields["user"] if name not in GENERIC_TABLE.fields["account"]),
    "account": GENERIC_TABLE.fields["account"],
    "email": ("email", "email_address", "person_email"),
    "phone": ("sms_phone_number", "phone", "phone_number", "mobile", "mobile_phone", "mobile_phone_number"),
    "country": ("country_code", "country", "default_address_country_code", "mailing_country_code"),
    "stream_id": ("stream_id",),
}
ID_NULL_TOKENS = {"user": NULL_USER_TOKENS, "account": NULL_ACCOUNT_TOKENS}
FILE_SUFFIX_PATTERN = re.compile(r"(\.(\w{1,4}|parquet|jsonl|ndjson|arrows?|feather))+$")
ADDRESS_COLUMNS = frozenset({"email", "phone"})


@dataclass(frozen=True, kw_only=True)
class ContactTable:
    """One file, worksheet or data frame of the contacts."""

    origin: str  # the name used in messages
    name_parts: tuple[str, ...]  # the path components that the other tables lack, without suffixes, and any worksheet
    keys: pl.DataFrame  # the columns of `COLUMN_ALIASES`; those that the input lacks are null
    key_names: frozenset[str]  # the columns of `keys` that the input has
    other_columns: pl.DataFrame  # the remaining columns of the input, as text

    @property
    def name(self) -> str:
        """The name that distinguishes the table from the others."""
        return "/".join(self.name_parts)

    @property
    def has_keys(self) -> bool:
        """Whether the table has an id or an address, by which its rows can be matched to people."""
        return not self.key_names.isdisjoint({*ID_NULL_TOKENS, *ADDRESS_COLUMNS})


def read_contact_tables(source: Source) -> list[ContactTable]:
    """Read the tables in `source`, the value of `--contacts`. At least one must have an id and an address."""
    table_sources = open_all_tables(source)
    paths = [PurePath(table_source.origin).parts for table_source in table_sources]
    directories_by_depth = zip(*(path[:-1] for path in paths), strict=False)
    common_depth = len(list(takewhile(lambda names: len(set(names)) == 1, directories_by_depth)))
    tables = [
        _read_table(table_source, tuple(FILE_SUFFIX_PATTERN.sub("", part) for part in path[common_depth:]))
        for table_source, path in zip(table_sources, paths, strict=True)
        if table_source.columns
    ]
    if not any(table.key_names & ID_NULL_TOKENS.keys() and table.key_names & ADDRESS_COLUMNS for table in tables):
        column_description = "".join(
            f"{first.origin} has {format_names(first.columns)}. " for first in table_sources[:1]
        )
        raise ClickheatError(
            f"{column_description}--contacts needs a column user or account, and a column email or phone."
        )
    return tables


def _read_table(source: TableSource, name_parts: tuple[str, ...]) -> ContactTable:
    raw_table = _read_json_records(source) if isinstance(source, JsonSource) else _read_all_columns(source)
    matches = {column: find_name(raw_table.columns, *aliases) for column, aliases in COLUMN_ALIASES.items()}
    raw_names = {column: raw_name for column, raw_name in matches.items() if raw_name}
    keys = dict.fromkeys(COLUMN_ALIASES, make_null_series(len(raw_table)))
    for column, raw_name in raw_names.items():
        keys[column] = _parse_key(raw_table[raw_name], column, source.origin)
    other_names = [name for name in raw_table.columns if name not in raw_names.values()]
    return ContactTable(
        origin=source.origin,
        name_parts=name_parts,
        keys=pl.DataFrame(keys).with_columns(
            email=normalize_email(pl.col("email")), phone=normalize_phone_text(pl.col("phone"))
        ),
        key_names=frozenset(raw_names),
        other_columns=pl.DataFrame([parse_labels(raw_table[name], source.origin) for name in other_names]),
    )


def _parse_key(raw_values: pl.Series, column: str, origin: str) -> pl.Series:
    """Return `raw_values` as text, without the leading apostrophe by which Shopify marks a number as text."""
    if raw_values.dtype == pl.String:
        raw_values = raw_values.str.strip_chars().str.strip_prefix("'")
    if column in ID_NULL_TOKENS:
        return parse_ids(raw_values, origin, null_tokens=ID_NULL_TOKENS[column])
    if column == "stream_id" or raw_values.dtype == pl.Float32:  # `parse_ids` rejects rounded numbers
        return parse_ids(raw_values, origin)
    return parse_labels(raw_values, origin)


def _read_all_columns(source: TableSource) -> pl.DataFrame:
    table = source.read_fields(source.columns)
    for reason, row_count in source.dropped_row_counts.items():
        if row_count and reason != BLANK_ROW:
            raise ClickheatError(
                f"{source.origin}: {row_count:,} rows are unreadable ({reason}), and may record a refusal. "
                "Correct them."
            )
    nested_names = [name for name, dtype in table.schema.items() if dtype.is_nested()]
    if not nested_names:
        return table
    nested_records = table.select(pl.selectors.by_name(nested_names)).to_dicts()
    return table.drop(pl.selectors.by_name(nested_names)).hstack(_flatten_records(nested_records, source.origin))


def _read_json_records(source: JsonSource) -> pl.DataFrame:
    """Read all keys of all records, whereas `source.columns` has only the keys of the first records."""
    if source.is_array:
        return _flatten_records(source.records, source.origin)
    with translate_read_errors(source.origin), source.file.open() as stream:
        lines = stream.read().splitlines()
    try:
        return _flatten_records([dict(json.loads(line)) for line in lines if line.strip()], source.origin)
    except ValueError, TypeError, RecursionError:
        raise ClickheatError(
            f"{source.origin} has a line that is not a JSON object, and may record a refusal. Correct it."
        ) from None


def _flatten_records(records: list[dict[str, Any]], origin: str) -> pl.DataFrame:
    """Return a text column for each leaf of `records`, named after its dotted path."""
    rows = [dict(_iter_leaves(record, "")) for record in records]
    names = dict.fromkeys(name for row in rows for name in row)
    check_column_count(origin, len(names))
    return pl.DataFrame([pl.Series(name, [row.get(name) for row in rows], pl.String) for name in names])


def _iter_leaves(record: dict[str, Any], prefix: str) -> Iterator[tuple[str, str | None]]:
    for key, value in record.items():
        if isinstance(value, dict):
            yield from _iter_leaves(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", None if value is None else str(value)
