"""Cleaning rules that apply to every format. Each rule counts the rows that it drops or changes."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping

import polars as pl

from clickheat.core.durations import DAY
from clickheat.core.errors import ClickheatError
from clickheat.data.ingest import privacy
from clickheat.data.ingest.batches import RowBatch
from clickheat.data.ingest.columns import REQUIRED_COLUMNS, is_internal_column
from clickheat.data.ingest.drop_reasons import NO_EVENT, NO_TIME, NO_USER, OUTLIER_TIME, ZERO_COUNT, drop_rows
from clickheat.data.ingest.events import list_event_names
from clickheat.data.ingest.export import Export
from clickheat.data.ingest.formats.vendors import RECEIVED_TIME_FIELD, Vendor
from clickheat.data.ingest.parsing.local_epochs import convert_local_epochs
from clickheat.data.ingest.parsing.series import NULL_TOKENS, cast_to_enum, make_null_series, scrub_private_values
from clickheat.data.ingest.plan import get_learned_schema, has_latest_rules
from clickheat.data.ingest.raw_event_names import MAX_EVENT_NAME_LENGTH, sanitize_event_name
from clickheat.data.ingest.robots import is_robot
from clickheat.data.ingest.roles import normalize_event_name

MAX_DAYS_FROM_MEDIAN = 3653  # ten years; a time further from the median time is an outlier
MAX_GAP_DAYS = 180  # such a time is no outlier if events connect it to the median time, without a longer gap
MIN_LONG_LOG_DAY = 3652  # 1980; times that continue from an earlier day are offsets from 0
# An export is rejected if its outlier times exceed both limits.
MAX_OUTLIER_COUNT = 2
MAX_OUTLIER_PERCENT = 20

# Keys of `dropped_row_counts` and `changed_row_counts`.
ROBOT_REASON = "robot"
REDELIVERED_REASON = "delivered more than once"
FLATTENED_ROW_REASON = "further parameter or item of the same event"
SCRUBBED_REASON = "query string or e-mail address removed"
RENAMED_EVENT_REASON = "event name respelled"

type DayRange = tuple[int, int]  # the first and the last day, in days since 1970


def convert_times_to_utc(batch: RowBatch, export: Export) -> None:
    """Apply `convert_local_epochs` to `time`, and drop the column `RECEIVED_TIME_FIELD`."""
    table = batch.table
    received_times_ms = table.get_column(RECEIVED_TIME_FIELD, default=make_null_series(len(table), pl.Float64))
    default_shift_us = get_learned_schema(export.plan).get("epoch_shift_us", 0)
    times = convert_local_epochs(table["time"], received_times_ms, batch.decisions, default_shift_us)
    batch.table = table.with_columns(time=times).drop(RECEIVED_TIME_FIELD, strict=False)


def drop_zero_counts(batch: RowBatch) -> None:
    """Drop the rows that stand for no events."""
    batch.table = drop_rows(batch.table, batch.table["count"] == 0, ZERO_COUNT, batch.dropped_row_counts)


def drop_robots(batch: RowBatch, export: Export) -> None:
    """Drop the rows whose user agent is a robot, and the `agent` column."""
    if "agent" in batch.table:
        robot_mask = is_robot(batch.table["agent"], allow_libraries=True, allow_in_app=has_latest_rules(export.plan))
        batch.table = drop_rows(batch.table.drop("agent"), robot_mask, ROBOT_REASON, batch.dropped_row_counts)


def drop_redelivered_rows(batch: RowBatch, export: Export) -> None:
    """Keep one row per vendor key: the one with the fewest nulls, then the earliest, regardless of file order."""
    table = batch.table
    key_columns = [name for name in table.columns if name == "key" or name.startswith("key_")]
    if "key" in key_columns:
        duplicate_mask = table["key"].is_not_null() & table["key"].is_duplicated()
        if duplicate_mask.any():
            null_count = pl.sum_horizontal(pl.all().is_null())
            duplicates = table.filter(duplicate_mask).sort([null_count, *table.columns], nulls_last=True)
            unique_rows = duplicates.unique(key_columns, keep="first", maintain_order=True)
            batch.dropped_row_counts[REDELIVERED_REASON] += len(duplicates) - len(unique_rows)
            table = pl.concat([table.filter(~duplicate_mask), unique_rows])
    batch.table = table.drop(key_columns)


def drop_flattened_rows(batch: RowBatch, export: Export) -> None:
    """Collapse events that were flattened to one row per parameter or item, keeping the smallest parameter or item."""
    for column in [name for name in batch.table.columns if name.startswith("part_")]:
        is_extra_row = pl.col(column) != pl.col(column).min().over("user", "time", "event")
        drop_mask = batch.table.select(is_extra_row).to_series()
        batch.table = drop_rows(batch.table, drop_mask, FLATTENED_ROW_REASON, batch.dropped_row_counts)


def drop_incomplete_rows(batch: RowBatch) -> None:
    """Drop the rows without a user id, time or event name, and count them in `batch.invalid_row_counts`."""
    for column, reason in (("user", NO_USER), ("time", NO_TIME), ("event", NO_EVENT)):
        if batch.table[column].has_nulls():
            null_mask = batch.table[column].is_null()
            batch.invalid_row_counts.update(count_event_names(batch.table["event"].filter(null_mask)))
            batch.table = drop_rows(batch.table, null_mask, reason, batch.dropped_row_counts)


def drop_unused_columns(batch: RowBatch, export: Export) -> None:
    """Drop the internal columns, and the optional columns that are entirely null."""
    attributes = get_learned_schema(export.plan)["attributes"]
    internal_columns = [name for name in batch.table.columns if is_internal_column(name) and name not in attributes]
    table = batch.table.drop(internal_columns)
    batch.table = table.select(values for values in table if values.count() or values.name in REQUIRED_COLUMNS)


def scrub_text_columns(batch: RowBatch) -> None:
    """Remove query strings and e-mail addresses from every String column except `user` and `account`."""
    text_columns = batch.table.select(pl.col(pl.String)).drop("user", "account", strict=False).columns
    for name in text_columns:
        scrub_value = privacy.scrub_id if name == "item" else privacy.scrub_text
        scrubbed_values, scrubbed_count = scrub_private_values(batch.table[name], scrub_value)
        batch.table = batch.table.with_columns(scrubbed_values)
        batch.changed_row_counts[SCRUBBED_REASON] += scrubbed_count


# Event names. A raw name is the text in the export. Raw names with the same normalized form are merged into one
# canonical name.


def clean_event_names(
    table: pl.DataFrame, vendor: Vendor, dropped_row_counts: Counter[str], changed_row_counts: Counter[str]
) -> pl.DataFrame:
    """Return `table` without ignored events and with canonical event names, for rows that are not part of an export."""
    table = drop_ignored_events(table, vendor, dropped_row_counts)
    canonical_names = resolve_canonical_names(
        list_event_names(table), lambda: count_event_names(table["event"]), vendor, changed_row_counts
    )
    return rename_events(table, canonical_names)


def drop_ignored_events(table: pl.DataFrame, vendor: Vendor, dropped_row_counts: Counter[str]) -> pl.DataFrame:
    """Drop the rows whose event `vendor` ignores, and cast `event` to an Enum of the remaining raw names."""
    table = table.with_columns(cast_to_enum(table["event"]))
    drop_reasons = get_ignored_event_reasons(vendor)
    remaining_names = []
    for raw_name in list_event_names(table):
        normalized_name = normalize_event_name(sanitize_event_name(raw_name, vendor))
        if reason := drop_reasons.get(normalized_name):
            table = drop_rows(table, table["event"] == raw_name, reason, dropped_row_counts)
        else:
            remaining_names.append(raw_name)
    return rename_events(table, {name: name for name in remaining_names})


def resolve_canonical_names(
    raw_names: Iterable[str],
    count_rows: Callable[[], Mapping[str, int]],
    vendor: Vendor,
    changed_row_counts: Counter[str],
) -> dict[str, str]:
    """Map each of `raw_names` to its canonical name, and count the affected rows in `changed_row_counts`.

    `count_rows` returns the row count of each raw name. It can cost a pass over the data, so it is only called if a
    name changes.
    """
    canonical_names = _select_dominant_variants(dict.fromkeys(raw_names, 0), vendor)
    if all(raw_name == name for raw_name, name in canonical_names.items()):
        return canonical_names

    row_counts = count_rows()
    canonical_names = _select_dominant_variants(row_counts, vendor)
    for raw_name, name in canonical_names.items():
        if name != raw_name and raw_name.strip() not in vendor.event_by_code:
            is_scrubbed = sanitize_event_name(raw_name, vendor) != raw_name.strip()[:MAX_EVENT_NAME_LENGTH]
            reason = SCRUBBED_REASON if is_scrubbed else RENAMED_EVENT_REASON
            changed_row_counts[reason] += row_counts[raw_name]
    return canonical_names


def _select_dominant_variants(row_counts: Mapping[str, int], vendor: Vendor) -> dict[str, str]:
    """Map each raw name in `row_counts` to the most frequent sanitized name with the same normalized form."""
    canonical_by_normalized: dict[str, str] = {}
    canonical_names = {}
    for raw_name in sorted(row_counts, key=lambda name: (-row_counts[name], name)):
        sanitized_name = sanitize_event_name(raw_name, vendor)
        normalized_name = normalize_event_name(sanitized_name)
        canonical_names[raw_name] = canonical_by_normalized.setdefault(normalized_name, sanitized_name)
    return canonical_names


def rename_events(table: pl.DataFrame, new_names: dict[str, str]) -> pl.DataFrame:
    """Return `table` with `event` mapped through `new_names`, as an Enum of the sorted new names."""
    new_dtype = pl.Enum(sorted(set(new_names.values())))
    if not isinstance(table.schema["event"], pl.Enum):
        table = table.with_columns(table["event"].cast(pl.Enum(list(new_names))))
    old_categories = list_event_names(table)
    new_categories = [new_names.get(name) for name in old_categories]
    if new_categories == old_categories and table.schema["event"] == new_dtype:
        return table
    lookup_table = pl.Series("event", new_categories, new_dtype)
    return table.with_columns(lookup_table.gather(table["event"].to_physical()))


def count_event_names(events: pl.Series) -> Counter[str]:
    """Return the row count of each non-null name in `events`."""
    return Counter(dict(events.drop_nulls().value_counts().rows()))


def group_by_canonical_name(row_counts: Counter[str], event_names: Iterable[str], vendor: Vendor) -> dict[str, int]:
    """Sum `row_counts` by canonical name, preferring the variants in `event_names`. Ignored events are omitted."""
    canonical_by_normalized = {normalize_event_name(name): name for name in event_names}
    ignored_names = get_ignored_event_reasons(vendor)
    totals: Counter[str] = Counter()
    for raw_name, name in _select_dominant_variants(row_counts, vendor).items():
        normalized_name = normalize_event_name(name)
        if normalized_name not in ignored_names:
            totals[canonical_by_normalized.get(normalized_name, name)] += row_counts[raw_name]
    return dict(sorted(totals.items()))


def get_ignored_event_reasons(vendor: Vendor) -> dict[str, str]:
    """Return the drop reason of each normalized event name that is a null token or is not user behaviour."""
    reasons = {normalize_event_name(token): NO_EVENT for token in NULL_TOKENS}
    for name in (*vendor.ignored_events, *vendor.backdated_events, *vendor.telemetry_events):
        reasons[name] = f"not behaviour: {name}"
    return reasons


# Outlier times, such as those of a placeholder date.


def find_valid_day_range(
    daily_counts: pl.DataFrame, dropped_row_counts: Counter[str], origin: str, allow_long_logs: bool
) -> DayRange | None:
    """Return the days within `MAX_DAYS_FROM_MEDIAN` of the median event, or None if they contain every event.

    `daily_counts` has the number of `events` on each `day`. Outliers are counted in `dropped_row_counts`. If there
    are too many, `ClickheatError` is raised with `origin` as the name of the export. If `allow_long_logs` is true,
    the range extends as far as the events continue.
    """
    event_count = int(daily_counts["events"].sum())
    upper_half = daily_counts.sort("day").filter(pl.col("events").cum_sum() > event_count // 2)
    median_day = upper_half["day"][0]
    day_range = (median_day - MAX_DAYS_FROM_MEDIAN, median_day + MAX_DAYS_FROM_MEDIAN)
    if allow_long_logs:
        first_day, last_day = _find_continuous_period(daily_counts["day"], median_day)
        if first_day >= MIN_LONG_LOG_DAY:
            day_range = (min(day_range[0], first_day), max(day_range[1], last_day))

    outlier_count = int(daily_counts.filter(~pl.col("day").is_between(*day_range))["events"].sum())
    if outlier_count > max(MAX_OUTLIER_COUNT, event_count * MAX_OUTLIER_PERCENT // 100):
        raise ClickheatError(
            f"{origin}: {outlier_count:,} of {event_count:,} times are more than 10 years from the median time. "
            "If the time column contains a placeholder date, correct or remove those rows. If it holds relative times, "
            "such as milliseconds from 0, add their start date."
        )
    dropped_row_counts[OUTLIER_TIME] += outlier_count
    return day_range if outlier_count else None


def _find_continuous_period(days: pl.Series, day: int) -> DayRange:
    """Return the period around `day` in which consecutive `days` are at most `MAX_GAP_DAYS` apart."""
    days = days.sort()
    period_indices = (days.diff().fill_null(0) > MAX_GAP_DAYS).cum_sum()
    period_days = days.filter(period_indices == period_indices.filter(days == day)[0])
    return period_days[0], period_days[-1]


def filter_day_range(table: pl.DataFrame, day_range: DayRange) -> pl.DataFrame:
    """Return the rows of `table` whose UTC day is in `day_range`."""
    return table.filter((pl.col("time").to_physical() // DAY).is_between(*day_range))
