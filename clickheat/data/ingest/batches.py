"""Parse the sources of an export into a `RowBatch`: rows with standard column names and types, before cleaning."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Self

import polars as pl

from clickheat.core.errors import ClickheatError
from clickheat.data.ingest.amounts import ParsedAmounts, compute_values
from clickheat.data.ingest.columns import REQUIRED_COLUMNS, expand_field_paths, parse_extra_attributes
from clickheat.data.ingest.containers.table_sources import AccessLogSource, TableSource
from clickheat.data.ingest.counts import convert_counts
from clickheat.data.ingest.export import Export
from clickheat.data.ingest.formats import access_log
from clickheat.data.ingest.formats.vendors import (
    AMOUNT_DETAIL_FIELDS,
    CLEANING_FIELDS,
    CURRENCY_FIELD,
    QUANTITY_FIELD,
    RECEIVED_TIME_FIELD,
    SAFE_ATTRIBUTES,
    FieldPaths,
    Vendor,
)
from clickheat.data.ingest.parsing.currencies import split_currencies
from clickheat.data.ingest.parsing.decisions import ParsingDecisions
from clickheat.data.ingest.parsing.ids import NULL_ACCOUNT_TOKENS, NULL_ID_TOKENS, NULL_USER_TOKENS, parse_ids
from clickheat.data.ingest.parsing.numbers import find_decimal_marks, is_numeric_column, parse_numeric_column
from clickheat.data.ingest.parsing.series import (
    cast_to_text,
    coalesce_series,
    is_boolean_column,
    make_null_series,
    parse_booleans,
    parse_labels,
)
from clickheat.data.ingest.parsing.times import check_parsed_times, join_date_and_time, parse_time_columns
from clickheat.data.ingest.plan import get_learned_schema, has_order_rules
from clickheat.data.ingest.raw_tables import (
    MIN_CONCATENATED_TABLE_COUNT,
    RawTable,
    concatenate_small_tables,
    get_non_empty_fields,
    iter_raw_tables,
)
from clickheat.data.ingest.roles import normalize_event_name
from clickheat.data.ingest.sources import add_origin_columns

NULL_TOKENS_BY_COLUMN = {
    "user": NULL_USER_TOKENS,
    "account": NULL_ACCOUNT_TOKENS,
    "stand_in": NULL_USER_TOKENS,
    "previous_id": NULL_USER_TOKENS,
    "item": NULL_ID_TOKENS,
}
NON_NUMERIC_VALUE_REASON = "value that is no number left empty"

# A source is rejected if its unparsable times exceed both limits. A large export is checked chunk by chunk.
MAX_INVALID_TIME_COUNT = 2
MAX_INVALID_TIME_PERCENT = 1

type FieldParser = Callable[[pl.Series, TableSource], pl.Series]


@dataclass
class RowBatch:
    """The rows of an export or of one chunk, with the statistics of reading them. Cleaning modifies it in place."""

    table: pl.DataFrame = field(default_factory=pl.DataFrame)
    decisions: ParsingDecisions = field(default_factory=ParsingDecisions)
    non_empty_fields: set[str] = field(default_factory=set)  # field paths with at least one value
    dropped_row_counts: Counter[str] = field(default_factory=Counter)  # by reason
    changed_row_counts: Counter[str] = field(default_factory=Counter)  # by kind of correction
    invalid_row_counts: Counter[str] = field(default_factory=Counter)  # rows without a user id or time, by raw name
    warnings: tuple[str, ...] = ()
    export_row_count: int = 0  # of all chunks, for thresholds that are a fraction of the export

    @classmethod
    def merge_statistics(cls, batches: list[Self]) -> Self:
        """Return a batch without rows that has the combined statistics of `batches` and the last non-empty warnings."""
        return cls(
            decisions=ParsingDecisions.from_chunk_decisions(batch.decisions for batch in batches),
            non_empty_fields=set().union(*(batch.non_empty_fields for batch in batches)),
            dropped_row_counts=sum((batch.dropped_row_counts for batch in batches), Counter()),
            changed_row_counts=sum((batch.changed_row_counts for batch in batches), Counter()),
            invalid_row_counts=sum((batch.invalid_row_counts for batch in batches), Counter()),
            warnings=next((batch.warnings for batch in reversed(batches) if batch.warnings), ()),
        )


def read_batch(export: Export, decisions: ParsingDecisions | None = None) -> RowBatch:
    """Read and parse `export`. If it is one chunk of a larger export, `decisions` overrides what the chunk infers."""
    try:
        return _read_sources(export, decisions, combine_files=True)
    except ClickheatError:
        if export.log_rules or len(export.table_sources) < MIN_CONCATENATED_TABLE_COUNT:
            raise
    # Each file is read separately, so that the error names the invalid one.
    sources = [replace(source, dropped_row_counts=Counter()) for source in export.table_sources]
    return _read_sources(replace(export, table_sources=sources), decisions, combine_files=False)


def _read_sources(export: Export, decisions: ParsingDecisions | None, combine_files: bool) -> RowBatch:
    outcomes = dict(decisions.outcomes) if decisions else {}
    batch = RowBatch(decisions=ParsingDecisions(outcomes))
    if export.log_rules:
        log_sources = [source for source in export.table_sources if isinstance(source, AccessLogSource)]
        files = [(source.file, source.origin_codes) for source in log_sources]
        batch.table = access_log.read_page_requests(files, export.log_rules, batch.dropped_row_counts, batch.decisions)
    else:
        raw_tables = _read_raw_tables(export, batch, combine_files)
        batch.table = _parse_raw_tables(raw_tables, export, batch)
    for source in export.table_sources:
        batch.dropped_row_counts += source.dropped_row_counts
    return batch


def _read_raw_tables(export: Export, batch: RowBatch, combine_files: bool) -> list[RawTable]:
    """Read the vendor's fields from each source, and decide whether its `item_fallback` applies."""
    raw_tables = list(iter_raw_tables(export.table_sources, export.vendors, _read_vendor_fields, combine_files))
    if combine_files:
        raw_tables = concatenate_small_tables(raw_tables)
    for raw_table in raw_tables:
        batch.non_empty_fields.update(values.name for values in raw_table.table if values.count())
    if export.vendor.item_fallback:
        item_counts = sum(map(_count_items_per_view, raw_tables), Counter[str]())
        batch.decisions.resolve_decision("items", item_counts)
    return [raw_table._replace(vendor=raw_table.vendor.apply_decisions(batch.decisions)) for raw_table in raw_tables]


def _read_vendor_fields(source: TableSource, vendor: Vendor) -> pl.DataFrame:
    """Return one column per field path of `vendor` in `source`. Columns that match the same path are coalesced."""
    names_by_path = expand_field_paths(source, vendor, vendor.field_paths)
    unique_names = dict.fromkeys(name for names in names_by_path.values() for name in names)
    table = source.read_fields(unique_names, vendor.event_list_field)
    values_by_path = {}
    for path, names in names_by_path.items():
        if matching_columns := [table[name] for name in names if name in table]:
            values_by_path[path] = coalesce_series(matching_columns)
    return pl.DataFrame(values_by_path)


def _count_items_per_view(raw_table: RawTable) -> Counter[str]:
    """Count all product views (`views`), those with an item (`any`), and those with multiple items (`several`)."""
    event_fields = [cast_to_text(values, "") for values in raw_table.get_fields("event")]
    events = _coalesce_or_null(event_fields, len(raw_table.table))
    view_names = [name for name in events.unique().drop_nulls() if normalize_event_name(name) == "view_item"]
    item_paths = (*raw_table.vendor.fields["item"], *raw_table.vendor.fields["second_item"])
    item_columns = [raw_table.table[path] for path in dict.fromkeys(item_paths) if path in raw_table.table]
    views = pl.DataFrame([events.alias(""), *item_columns]).filter(events.is_in(view_names))
    first_items = _coalesce_labels(views, raw_table.vendor.fields["item"], "")
    second_items = _coalesce_labels(views, raw_table.vendor.fields["second_item"], "")
    return Counter(views=len(views), any=first_items.count(), several=second_items.count())


def _parse_raw_tables(raw_tables: list[RawTable], export: Export, batch: RowBatch) -> pl.DataFrame:
    """Parse each output column consistently across `raw_tables`, and concatenate the results."""
    columns_by_source = [{"time": times} for times in _parse_times(raw_tables, export, batch.decisions)]
    for column in export.vendor.apply_decisions(batch.decisions).fields:
        if column in ("time", "day"):
            continue
        if column == "count" and export.plan.get("count"):
            for columns, counts in zip(columns_by_source, _parse_counts(raw_tables, export, batch), strict=True):
                columns[column] = counts
            continue
        is_required = column in REQUIRED_COLUMNS
        fields_by_source = [raw_table.get_fields(column) for raw_table in raw_tables]
        all_fields = [values for fields in fields_by_source for values in fields]
        if not (all_fields or is_required):
            continue
        if column == "value" and has_order_rules(export.plan):  # reserves the position for `compute_values`
            for columns in columns_by_source:
                columns[column] = make_null_series(len(columns["time"]), pl.Float64)
            continue
        parse_field = _select_field_parser(column, all_fields, export, batch)
        for columns, raw_table, fields in zip(columns_by_source, raw_tables, fields_by_source, strict=True):
            if fields or is_required:
                parsed_fields = [parse_field(values, raw_table.source) for values in fields]
                columns[column] = _coalesce_or_null(parsed_fields, len(columns["time"]))

    tables = []
    amounts_by_source = _parse_amounts(raw_tables, export, batch)
    for columns, amounts, raw_table in zip(columns_by_source, amounts_by_source, raw_tables, strict=True):
        if constant_event := raw_table.vendor.constant_event:
            columns["event"] = pl.repeat(constant_event, len(columns["time"]), eager=True)
        table = pl.DataFrame(columns)
        if amounts:
            table = compute_values(table, amounts, raw_table.vendor, export, batch.changed_row_counts)
        else:
            table = table.drop(AMOUNT_DETAIL_FIELDS, strict=False)
        tables.append(add_origin_columns(table, raw_table.source.origin_codes))
    return pl.concat(tables, how="diagonal_relaxed", rechunk=False)


def _parse_amounts(raw_tables: list[RawTable], export: Export, batch: RowBatch) -> list[dict[str, ParsedAmounts]]:
    """Return the amount fields of each of `raw_tables` by path, parsed with one decimal mark."""
    amounts_by_source: list[dict[str, ParsedAmounts]] = [{} for _ in raw_tables]
    if not has_order_rules(export.plan):
        return amounts_by_source
    fields = [
        (index, *split_currencies(values))
        for index, raw_table in enumerate(raw_tables)
        for values in raw_table.get_fields("value")
    ]
    if fields:
        parse_field = _select_field_parser("value", [values for _, values, _ in fields], export, batch)
        for index, values, currencies in fields:
            numbers = parse_field(values, raw_tables[index].source)
            amounts_by_source[index][values.name] = ParsedAmounts(numbers, currencies)
    return amounts_by_source


def _parse_counts(raw_tables: list[RawTable], export: Export, batch: RowBatch) -> list[pl.Series]:
    """Return the event counts of each of `raw_tables`. Raise `ClickheatError` if one is invalid."""
    raw_columns = []
    for _, vendor, table in raw_tables:
        path = vendor.fields["count"][0]
        raw_columns.append(table.get_column(path, default=make_null_series(len(table)).alias(path)))
    parse_field = _make_number_parser("count", raw_columns, export, batch)
    return [
        convert_counts(raw_counts, parse_field(raw_counts, raw_table.source), raw_table.source.origin)
        for raw_counts, raw_table in zip(raw_columns, raw_tables, strict=True)
    ]


def _parse_times(raw_tables: list[RawTable], export: Export, decisions: ParsingDecisions) -> list[pl.Series]:
    """Return the UTC times of each of `raw_tables`. Raise `ClickheatError` if too many are unparsable."""
    raw_columns = [(raw_table.source.origin, _extract_raw_times(raw_table)) for raw_table in raw_tables]
    timezone = export.vendor.resolve_timezone(export.plan.get("timezone"))
    epoch_unit = get_learned_schema(export.plan).get("epoch_unit")
    time_columns, _ = parse_time_columns(raw_columns, timezone, export.plan.get("dates"), epoch_unit, decisions)
    for raw_table, (_, raw_times), times in zip(raw_tables, raw_columns, time_columns, strict=True):
        for origin, rows in raw_table.iter_file_slices() if times.has_nulls() else ():
            max_invalid_count = max(MAX_INVALID_TIME_COUNT, len(times[rows]) * MAX_INVALID_TIME_PERCENT // 100)
            check_parsed_times(origin, raw_times[rows], times[rows], max_invalid_count=max_invalid_count)
    return time_columns


def _extract_raw_times(raw_table: RawTable) -> pl.Series:
    """Return the unparsed times. Separate date and time-of-day columns are concatenated."""
    source, vendor, table = raw_table
    if "day" in vendor.fields:
        dates = _coalesce_or_null(raw_table.get_fields("day"), len(table))
        times_of_day = _coalesce_or_null(raw_table.get_fields("time"), len(table))
        return join_date_and_time(dates, times_of_day, source.origin)
    fields = raw_table.get_fields("time")
    if len(fields) > 1 and any(values.dtype == pl.String for values in fields):
        return _coalesce_labels(table, vendor.fields["time"], source.origin)
    return _coalesce_or_null(fields, len(table))


def _select_field_parser(column: str, fields: list[pl.Series], export: Export, batch: RowBatch) -> FieldParser:
    """Return the parser for the output `column`. Its type and decimal mark are inferred from all of its `fields`."""
    schema = get_learned_schema(export.plan)
    if column in NULL_TOKENS_BY_COLUMN:
        null_tokens = NULL_TOKENS_BY_COLUMN[column]
        return lambda values, source: parse_ids(values, source.origin, batch.changed_row_counts, null_tokens)
    if column == "event" and len({values.name for values in fields}) == 1:
        return lambda values, source: cast_to_text(values, source.origin)  # trimmed later, once per distinct name
    if column == QUANTITY_FIELD and any(values.dtype.is_nested() for values in fields):
        return lambda values, source: make_null_series(len(values), pl.Float64)
    if column in (*CLEANING_FIELDS, CURRENCY_FIELD) and column not in schema["attributes"]:
        return _parse_text_unless_nested
    column_type = _infer_column_type(column, fields, export, batch.decisions)
    if column_type == "boolean":
        return lambda values, source: parse_booleans(values, source.origin)
    if column_type != "number":
        return lambda values, source: parse_labels(values, source.origin)
    return _make_number_parser(column, fields, export, batch)


def _make_number_parser(column: str, fields: list[pl.Series], export: Export, batch: RowBatch) -> FieldParser:
    """Return a parser with the decimal mark that the `fields` of the output `column` show, or else that of the plan."""
    mark_counts = sum(map(find_decimal_marks, fields), Counter[str]())
    inferred_mark = batch.decisions.resolve_decision("decimal_mark", mark_counts, column)
    decimal_mark = inferred_mark or get_learned_schema(export.plan).get("decimal_marks", {}).get(column)
    return partial(_parse_numbers, decimal_mark, batch.changed_row_counts)


def _infer_column_type(column: str, fields: list[pl.Series], export: Export, decisions: ParsingDecisions) -> str | None:
    """Return "number", "boolean" or "text" for the output `column`."""
    fixed_types = {"value": "number", QUANTITY_FIELD: "number", RECEIVED_TIME_FIELD: "number", "category": "text"}
    if column_type := fixed_types.get(column) or get_learned_schema(export.plan)["attributes"].get(column):
        return column_type
    if column in parse_extra_attributes(export.plan) and column not in SAFE_ATTRIBUTES:
        type_counts = Counter(_classify_values(values, export.origin) for values in fields)
        return decisions.resolve_decision("kind", type_counts, column)
    return "number" if column == "engagement" else "text"  # GA4's engagement time is the only numeric default attribute


def _classify_values(values: pl.Series, origin: str) -> str:
    if is_numeric_column(values, origin):
        return "number"
    return "boolean" if is_boolean_column(values, origin) else "text"


def _parse_text_unless_nested(values: pl.Series, source: TableSource) -> pl.Series:
    return make_null_series(len(values)) if values.dtype.is_nested() else cast_to_text(values, source.origin)


def _parse_numbers(
    decimal_mark: str | None, changed_row_counts: Counter[str], values: pl.Series, source: TableSource
) -> pl.Series:
    """Parse `values` as Float64. Non-numeric values become null and are counted in `changed_row_counts`."""
    if not values.dtype.is_numeric():
        values = cast_to_text(values, source.origin)
    numbers = parse_numeric_column(values, decimal_mark or source.default_decimal_mark)
    if numbers.count() < values.count():
        invalid_values = parse_labels(values.filter(numbers.is_null()), source.origin)
        changed_row_counts[NON_NUMERIC_VALUE_REASON] += invalid_values.count()
    return numbers


def _coalesce_labels(table: pl.DataFrame, paths: FieldPaths, origin: str) -> pl.Series:
    """Return the first non-null label among the columns `paths` in each row of `table`."""
    labels = [parse_labels(values, origin) for values in get_non_empty_fields(table, paths)]
    return _coalesce_or_null(labels, len(table))


def _coalesce_or_null(columns: list[pl.Series], row_count: int) -> pl.Series:
    return coalesce_series(columns) if columns else make_null_series(row_count)
