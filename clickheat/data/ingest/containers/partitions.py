"""Read the directory names of Hive partitioning as columns.

>>> parse_partition_values("export/event=add%20to%20cart/country=__HIVE_DEFAULT_PARTITION__/part-0.parquet")
{'event': 'add to cart', 'country': None}
"""

import re
from dataclasses import replace
from urllib.parse import unquote

from clickheat.data.ingest.containers.table_sources import TableSource
from clickheat.data.ingest.formats.vendors import GENERIC_TABLE
from clickheat.data.ingest.parsing.fields import find_name

PARTITION_PATTERN = re.compile(r"(?:^|(?<=[/\\]))([^/\\=?]+)=([^/\\]*)(?=[/\\])")
NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"
DATE_KEYS = ("date", "event_date")
DATE_PART_KEYS = ("year", "month", "day")


def parse_partition_values(path: str) -> dict[str, str | None]:
    """Return the key and value of each directory in `path` that is named `key=value`."""
    return {
        unquote(key): None if value == NULL_PARTITION else unquote(value)
        for key, value in PARTITION_PATTERN.findall(path)
    }


def add_partition_columns(source: TableSource) -> TableSource:
    """Return `source` with a constant column for each partition key in its path that it has no column for.

    A key never replaces the user or time column of the file, because partitions are coarser than those.
    """
    partition_values = parse_partition_values(source.origin)
    if not (partition_values and source.columns):
        return source
    excluded_names = list(source.columns)
    for column in ("user", "time"):
        candidate_names = [name for name in GENERIC_TABLE.fields[column] if name not in DATE_KEYS]
        if find_name(source.columns, *candidate_names):
            excluded_names += candidate_names
    new_values = {key: value for key, value in partition_values.items() if not find_name(excluded_names, key)}
    return replace(source, partition_values=new_values)


def add_snapshot_partition_columns(source: TableSource, time_names: tuple[str, ...]) -> TableSource:
    """Apply `add_partition_columns` to a side table, whose time column has one of `time_names`.

    The keys `year`, `month` and `day` are joined into `date`. A key never replaces the time column of the file.
    """
    values = dict(add_partition_columns(source).partition_values)
    date_keys = [find_name(values, name) for name in DATE_PART_KEYS]
    if all(date_keys):
        values["date"] = "-".join((values.pop(str(key)) or "").zfill(2) for key in date_keys)
    if find_name(source.columns, *time_names):
        values = {key: value for key, value in values.items() if not find_name([key], *time_names)}
    return replace(source, partition_values=values) if values else source
