"""Read the tables that accompany the events: moments to score, and attributes of users or items.

>>> plan = ReadPlan(timezone="Europe/Berlin")
>>> read_moments(pl.DataFrame({"user": [7], "time": ["2024-10-26 10:00"]}), plan)["time"].dt.hour().item()
8
"""

import re
from collections.abc import Collection, Iterable, Mapping
from typing import Literal

import polars as pl

from clickheat.core.configuration import SideTableConfig
from clickheat.core.errors import ClickheatError
from clickheat.core.progress import log
from clickheat.data.ingest import privacy
from clickheat.data.ingest.column_names import infer_column
from clickheat.data.ingest.columns import find_first_column, format_names
from clickheat.data.ingest.containers.opening import open_table_sources
from clickheat.data.ingest.containers.partitions import add_snapshot_partition_columns
from clickheat.data.ingest.containers.table_sources import TableSource
from clickheat.data.ingest.drop_reasons import BLANK_ROW, drop_blank_rows
from clickheat.data.ingest.events import ReadPlan, Source
from clickheat.data.ingest.formats.vendors import GENERIC_TABLE
from clickheat.data.ingest.parsing.currencies import DEFAULT_BY_SHARED_SIGN, split_currencies
from clickheat.data.ingest.parsing.decisions import ParsingDecisions
from clickheat.data.ingest.parsing.fields import find_name
from clickheat.data.ingest.parsing.ids import parse_ids
from clickheat.data.ingest.parsing.numbers import find_decimal_marks, is_numeric_column, parse_numeric_column
from clickheat.data.ingest.parsing.series import make_null_series, parse_labels, scrub_private_values
from clickheat.data.ingest.parsing.times import (
    check_parsed_times,
    make_relative_time_error,
    parse_time_columns,
    validate_timezone,
)
from clickheat.data.ingest.plan import allows_relative_times, get_learned_schema, has_latest_rules

# Columns that hold the time from which a row is valid. Other dates, such as `signup_date`, are ordinary attributes.
VALID_FROM_COLUMNS = (
    "time",
    "timestamp",
    "ts",
    "datetime",
    "date",
    "dt",
    "day",
    "as_of",
    "valid_from",
    "snapshot_date",
)
_TIME_OF_DAY_OR_EPOCH_PATTERN = r":|^\d{9}"
_FORMATTED_AMOUNT_PATTERN = r"\p{Sc}|\d[\s.,]|[\s.]\d|\d[^\x00-\x7f]"  # unlike a code such as `R15`
_WORD_BOUNDARY_PATTERN = re.compile(r"(?<=[a-z])(?=[A-Z])|\W+")
# Snake-case names of columns that are categorical even if their values are integers. A suffix `id` must be a word of
# its own, or follow a noun as in `categoryid`.
_IDENTIFIER_NAME_PATTERN = re.compile(
    r"(code|zip)$|(^|_)(u|g|uu|gu)?id$|(account|agent|area|article|author|brand|campaign|cat|category|channel|city"
    r"|class|client|colou?r|company|country|customer|department|dept|device|genre|group|item|location|manufacturer"
    r"|member|model|order|org|parent|partner|plan|product|region|segment|seller|shop|site|size|sku|source|state|status"
    r"|store|supplier|team|tier|type|user|variant|vendor|visitor|warehouse|zone)id$"
)
# A column is numeric in spite of text such as "unknown" if it has this many distinct numbers per distinct text.
MIN_NUMBERS_PER_TEXT = 10
# The apostrophe that `write_table` prepends to text that a spreadsheet would evaluate as a formula.
_ESCAPED_FORMULA_PATTERN = r"^'([=+@\t\r]|-\d*[^\d])"


def read_moments(source: Source, plan: ReadPlan | None = None) -> pl.DataFrame:
    """Return `user` and `time` for each row of `source`, in order. Raise an error if a row lacks either."""
    return pl.concat(read_source_moments(table_source, plan or {}) for table_source in open_table_sources(source))


def read_source_moments(source: TableSource, plan: ReadPlan) -> pl.DataFrame:
    """Return `user` and `time` for each row of the opened `source`. Raise an error if a row lacks either."""
    return parse_moments(source, read_rows(source, list(find_moment_columns(source, plan))), plan)


def find_moment_columns(source: TableSource, plan: ReadPlan) -> tuple[str, str]:
    """Return the names of the user column and the time column of `source`."""
    user_column = _find_key_column(source, "user", plan, GENERIC_TABLE.fields["user"])
    time_names = ("time", *GENERIC_TABLE.fields["time"], *_list_plan_names(plan, "time"))
    time_column = _require_standard_column(source, "time", time_names)
    return user_column, time_column


def parse_moments(source: TableSource, raw_table: pl.DataFrame, plan: ReadPlan) -> pl.DataFrame:
    """Return `user` and `time`, given the columns of `find_moment_columns` in `raw_table`."""
    raw_ids, raw_times = raw_table
    user_ids = _parse_key_column(source, raw_ids)
    times = parse_required_times(source, raw_times, plan)
    if user_ids.has_nulls():
        raise _make_missing_values_error(source, user_ids)
    return pl.DataFrame({"user": user_ids, "time": times})


def parse_time_option(value: object, plan: ReadPlan, option: str) -> int | None:
    """Parse `value`, the date or time passed to `option`, to microseconds since the epoch. Return None for None.

    The time zone, the date order and the epoch unit are taken from `plan`.
    """
    if value is None:
        return None
    try:
        moments = read_moments(pl.DataFrame({"user": ["-"], "time": [str(value)]}), plan)
    except ClickheatError:
        raise ClickheatError(f"{option} cannot read {str(value)!r}. Write a date like 2024-10-26.") from None
    return moments["time"].to_physical().item()


def read_side_tables(
    config: SideTableConfig, plan: ReadPlan, text_columns: Mapping[str, Collection[str]] | None = None
) -> dict[str, pl.DataFrame]:
    """Return the attribute tables that `config` names, under the keys "user" and "item".

    `text_columns` has, under the same keys, the columns that a run reads as text even if they hold only numbers.
    """
    text_columns = text_columns or {}
    tables = {}
    if config.users is not None:
        tables["user"] = read_side_table(
            config.users, "user", plan, is_snapshot=True, text_columns=text_columns.get("user", ())
        )
    if config.items is not None:
        tables["item"] = read_side_table(
            config.items, "item", plan, is_snapshot=True, text_columns=text_columns.get("item", ())
        )
    return tables


def read_side_table(
    source: Source,
    key: Literal["user", "item"],
    plan: ReadPlan | None = None,
    is_snapshot: bool = False,
    text_columns: Collection[str] = (),
) -> pl.DataFrame:
    """Return the `key` column as text, `time` if the rows are dated, and the other columns as Float64 or text.

    Rows without a key are dropped. If `is_snapshot` is true, a row whose time is a date describes the end of that
    day, and is valid only from then.
    """
    table_sources = open_table_sources(source)
    if has_latest_rules(plan or {}):
        table_sources = [add_snapshot_partition_columns(source, VALID_FROM_COLUMNS) for source in table_sources]
    tables = [
        _read_attributes(table_source, key, plan or {}, is_snapshot, text_columns) for table_source in table_sources
    ]
    undated_sources = [
        table_source for table_source, table in zip(table_sources, tables, strict=True) if "time" not in table
    ]
    if 0 < len(undated_sources) < len(table_sources):
        raise ClickheatError(
            f"{undated_sources[0].origin} has no time column, but other files read with it do. "
            "Add a time column to all of the files, or to none."
        )
    return pl.concat(tables, how="diagonal_relaxed")


def to_snake_case(name: str) -> str:
    """Return the column `name` in lower case, with underscores between its words."""
    return _WORD_BOUNDARY_PATTERN.sub("_", name).lower()


def _read_attributes(
    source: TableSource, key: Literal["user", "item"], plan: ReadPlan, is_snapshot: bool, text_columns: Collection[str]
) -> pl.DataFrame:
    key_column = _find_key_column(source, key, plan, (*GENERIC_TABLE.fields[key], "id"))
    time_column = find_first_column(source, VALID_FROM_COLUMNS)
    if not time_column and is_snapshot and has_latest_rules(plan):
        # In this table, `created_at` is an attribute of the user or the item.
        plan_names = [name for name in _list_plan_names(plan, "time") if not find_name([name], "created_at")]
        time_column = find_first_column(source, plan_names)
    raw_table = read_rows(source, source.columns)

    ids = _parse_key_column(source, raw_table[key_column])
    raw_table = raw_table.filter(ids.is_not_null())  # before types are inferred: such a row may hold units or totals
    ids = ids.drop_nulls()
    if key == "item":
        ids, _ = scrub_private_values(ids, privacy.scrub_id)
    columns: dict[str, pl.Series] = {key: ids}
    if time_column:
        parse_times = _parse_snapshot_times if is_snapshot else parse_required_times
        columns["time"] = parse_times(source, raw_table[time_column], plan)
    for raw_column in raw_table.drop(key_column, time_column or []):
        name = raw_column.name
        if name in columns or raw_column.dtype.is_nested():
            log.info(f"{source.origin}: ignoring the column {name!r}, which is nested or has a reserved name.")
        elif name in text_columns:
            columns[name] = _parse_text(source, raw_column)
        elif has_latest_rules(plan):
            columns[name] = _parse_attribute(source, _remove_currency_signs(source, raw_column))
        else:
            columns[name] = _parse_attribute(source, raw_column)
    return pl.DataFrame(columns)


def _list_plan_names(plan: ReadPlan, column: Literal["user", "item", "time"]) -> list[str]:
    """Return the names that `column` has in the events that were read with `plan`."""
    learned_names = get_learned_schema(plan)["fields"].get(column, [])
    return [name for name in (plan.get(column), *learned_names) if name]


def _find_key_column(
    source: TableSource, key: Literal["user", "item"], plan: ReadPlan, other_names: Iterable[str]
) -> str:
    return _require_standard_column(source, key, (key, *_list_plan_names(plan, key), *other_names))


def _require_standard_column(source: TableSource, column: str, candidate_names: Iterable[str]) -> str:
    """Return the first of `candidate_names` in `source`, or else the column that `infer_column` selects."""
    match = find_first_column(source, candidate_names) or infer_column(source, column)
    return require_column(source, column, [match] if match else [])


def _remove_currency_signs(source: TableSource, values: pl.Series) -> pl.Series:
    """Return `values` without signs such as `zł` if they are amounts, or nulls if they are in several currencies."""
    if values.dtype != pl.String or not values.str.contains(_FORMATTED_AMOUNT_PATTERN).any():
        return values
    numbers, signs = split_currencies(values)
    if signs is None:
        return values
    if not (is_numeric_column(numbers, source.origin) or _is_numeric_with_exceptions(numbers, source.origin)):
        return values
    currencies = signs.drop_nulls().unique().replace(DEFAULT_BY_SHARED_SIGN).unique().sort()
    if len(currencies) == 1:
        return numbers
    log.warning(
        f"{source.origin}: the column {values.name!r} is read as missing, because it mixes the currencies or units "
        f"{format_names(currencies)}. Convert its values to one of them."
    )
    return make_null_series(len(values), pl.Float64).alias(values.name)


def _parse_attribute(source: TableSource, values: pl.Series) -> pl.Series:
    """Return `values` as Float64 if they are quantities, and otherwise as text."""
    is_numeric = values.dtype == pl.Boolean or is_numeric_column(values, source.origin)
    if not (is_numeric or _is_numeric_with_exceptions(values, source.origin)):
        return _parse_text(source, values)
    decimal_mark = ParsingDecisions().resolve_decision("decimal_mark", find_decimal_marks(values))
    numbers = parse_numeric_column(values, decimal_mark or source.default_decimal_mark)
    if _IDENTIFIER_NAME_PATTERN.search(to_snake_case(values.name)) and (numbers == numbers.floor()).all():
        return _parse_text(source, values)
    if not is_numeric:
        invalid_values = parse_labels(values.filter(numbers.is_null()), source.origin).drop_nulls()
        log.warning(
            f"{source.origin}: the numeric column {values.name!r} has text in {len(invalid_values):,} rows, such as "
            f"{privacy.quote_value(invalid_values[0])}. These values are read as missing."
        )
    return numbers


def _is_numeric_with_exceptions(values: pl.Series, origin: str) -> bool:
    """Return whether `values` are numbers, except for a unit in the first row or a few words such as "unknown"."""
    labels = parse_labels(values, origin)
    distinct_labels = labels.unique().drop_nulls()
    numbers = distinct_labels.filter(parse_numeric_column(distinct_labels).is_not_null())
    if numbers.is_empty() or not is_numeric_column(numbers, origin):
        return False
    text_count = len(distinct_labels) - len(numbers)
    return len(numbers) >= MIN_NUMBERS_PER_TEXT * text_count or is_numeric_column(labels[1:], origin)


def _parse_text(source: TableSource, values: pl.Series) -> pl.Series:
    labels, _ = scrub_private_values(parse_labels(values, source.origin))
    return labels


def require_column(source: TableSource, target_name: str, candidate_names: Iterable[str]) -> str:
    """Return the first of `candidate_names` that `source` has, or raise an error that asks for `target_name`."""
    if column := find_first_column(source, candidate_names):
        return column
    detail = f"It has {format_names(source.columns)}" if source.columns else "It is empty"
    raise ClickheatError(f"{source.origin} has no {target_name} column. {detail}. Add a column named {target_name!r}.")


def read_rows(source: TableSource, columns: list[str]) -> pl.DataFrame:
    """Read `columns` from `source`. Blank rows are dropped, and any other unreadable row is an error."""
    raw_table = source.read_fields(columns)
    for reason, row_count in source.dropped_row_counts.items():
        if row_count > 0 and reason != BLANK_ROW:
            raise ClickheatError(f"{source.origin} has rows that cannot be read ({reason}). Correct or remove them.")
    return drop_blank_rows(raw_table, source.dropped_row_counts) if source.separator else raw_table


def _parse_key_column(source: TableSource, raw_ids: pl.Series) -> pl.Series:
    if source.separator:
        raw_ids = raw_ids.str.replace(_ESCAPED_FORMULA_PATTERN, "$1")
    return parse_ids(raw_ids, source.origin)


def parse_required_times(
    source: TableSource, raw_times: pl.Series, plan: ReadPlan, allow_placeholders: bool = False
) -> pl.Series:
    """Parse the column `raw_times` of `source`. An empty or unreadable time is an error."""
    timezone = validate_timezone(plan.get("timezone"))
    epoch_unit = get_learned_schema(plan).get("epoch_unit")
    decisions = ParsingDecisions()
    (times,), _ = parse_time_columns([(source.origin, raw_times)], timezone, plan.get("dates"), epoch_unit, decisions)
    has_offsets = not allow_placeholders and decisions.evidence["time_origin", ""]["no_epoch"] > 0
    if (has_offsets or decisions.get_decision("time_origin") == "relative") and not allows_relative_times(plan):
        raise make_relative_time_error(source.origin, raw_times.name)
    check_parsed_times(source.origin, raw_times, times)
    if times.has_nulls():
        raise _make_missing_values_error(source, times.alias(raw_times.name))
    return times


def _parse_snapshot_times(source: TableSource, raw_times: pl.Series, plan: ReadPlan) -> pl.Series:
    """Parse `raw_times`, moving each date without a time of day to the end of that day.

    Programs often write dates as midnights, so a column that contains only midnights is treated as dates.
    """
    times = parse_required_times(source, raw_times, plan, allow_placeholders=True)  # 0 may mean "since the start"
    if times.is_empty():
        return times
    local_dates = times.dt.convert_time_zone(validate_timezone(plan.get("timezone"))).dt.date()
    date_mask = times == parse_required_times(source, local_dates, plan)
    if not date_mask.all():
        if (times == times.dt.truncate("1d")).all():  # all are midnights in UTC instead of the local time zone
            return times.dt.offset_by("1d")
        if date_mask.any():  # in a mixed column, an explicit midnight is a time
            date_mask &= ~raw_times.cast(pl.String).str.contains(_TIME_OF_DAY_OR_EPOCH_PATTERN)
    day_end_times = parse_required_times(source, local_dates.dt.offset_by("1d"), plan)
    return times.zip_with(~date_mask, day_end_times)


def _make_missing_values_error(source: TableSource, column: pl.Series) -> ClickheatError:
    first_row_number = column.is_null().arg_true()[0] + 1
    return ClickheatError(
        f"{source.origin}: column {column.name!r} is empty in {column.null_count():,} rows, the first being data row "
        f"{first_row_number:,}. Fill in or remove these rows."
    )
