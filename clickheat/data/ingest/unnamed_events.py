"""Validate and describe an export without an event column, in which every row is named `DEFAULT_EVENT_NAME`."""

from collections.abc import Sequence

import polars as pl

from clickheat.core.errors import ClickheatError
from clickheat.core.progress import log
from clickheat.data.ingest.columns import format_names
from clickheat.data.ingest.containers.table_sources import JsonSource, TableSource
from clickheat.data.ingest.formats.vendors import DEFAULT_EVENT_NAME, Vendor
from clickheat.data.ingest.parsing.fields import find_name, normalize_column_name
from clickheat.data.ingest.parsing.numbers import is_numeric_column


def check_unnamed_sources(sources: Sequence[TableSource], vendors: Sequence[Vendor]) -> None:
    """Raise an error if one of `sources` has no event column, and is a different kind of table from the others."""
    unnamed_sources = [source for source, vendor in zip(sources, vendors, strict=True) if vendor.has_unnamed_events]
    if not unnamed_sources:
        return
    if len(unnamed_sources) < len(sources):
        raise ClickheatError(
            f"{unnamed_sources[0].origin} has no event column, but other files read with it do. Its header has "
            f"{format_names(unnamed_sources[0].columns)}. Add the column, or exclude this file."
        )
    widest_source = max(sources, key=lambda source: len(source.columns))
    for source in sources:
        if not _is_same_table(source, widest_source):
            raise ClickheatError(
                f"{source.origin} and {widest_source.origin} have different columns and no event column, so they may "
                "not be the same kind of events. Pass only the files of one log, or add an event column to each file."
            )


def describe_unnamed_events(source: TableSource, vendor: Vendor) -> tuple[str, ...]:
    """Return a warning that `source` has no event column if --event could name another one, and else only log it."""
    used_paths = {path for column, paths in vendor.fields.items() if column != "category" for path in paths}
    text_columns = [name for name in source.columns if name not in used_paths and _is_text_column(source, name)]
    message = f"No event column was found, so every row is named {DEFAULT_EVENT_NAME!r}."
    if not text_columns:
        log.info(message)
        return ()
    return (
        f"{message} If a column holds event names, name it with --event. Text columns: {format_names(text_columns)}.",
    )


def _is_same_table(source: TableSource, widest_source: TableSource) -> bool:
    """Return whether `widest_source` has every column of `source`, and does not add a `label` to them."""
    if bool(find_name(source.columns, "label")) != bool(find_name(widest_source.columns, "label")):
        return False
    if isinstance(source, JsonSource):  # its columns are those of the sampled records
        return True
    return set(map(normalize_column_name, source.columns)) <= set(map(normalize_column_name, widest_source.columns))


def _is_text_column(source: TableSource, column: str) -> bool:
    if source.is_nested(column):
        return False
    sample = source.sample_field(column)
    return sample.dtype in (pl.String, pl.Categorical, pl.Enum) and not is_numeric_column(sample, source.origin)
