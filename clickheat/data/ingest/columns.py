"""Detect the format of a table source, and map its fields to the columns of the event table."""

import re
from collections.abc import Iterable
from dataclasses import replace
from difflib import get_close_matches

import polars as pl

from clickheat.core.errors import ClickheatError
from clickheat.data.ingest.amount_fields import classify_amount_field
from clickheat.data.ingest.column_names import (
    TIME_OF_DAY_PATTERN,
    find_date_column,
    find_timestamp_column,
    infer_column,
)
from clickheat.data.ingest.containers.headers import find_time_indices
from clickheat.data.ingest.containers.table_sources import JsonSource, TableSource
from clickheat.data.ingest.events import TIME_DTYPE, ExportSchema, ReadPlan
from clickheat.data.ingest.formats.vendors import (
    AMOUNT_DETAIL_FIELDS,
    APP_ID_COLUMNS,
    CURRENCY_FIELD,
    DEFAULT_ATTRIBUTES,
    DEFAULT_EVENT_NAME,
    GENERIC_TABLE,
    QUANTITY_FIELD,
    USER_ID_COLUMNS,
    VENDOR_ATTRIBUTES,
    VENDORS,
    FieldPaths,
    Vendor,
)
from clickheat.data.ingest.parsing.fields import expand_field, find_name, list_referenced_paths, normalize_column_name
from clickheat.data.ingest.parsing.series import cast_to_text
from clickheat.data.ingest.parsing.times import format_time_of_day
from clickheat.data.ingest.plan import adapt_vendor, get_learned_schema
from clickheat.data.ingest.privacy import quote_value

type FieldMapping = dict[str, FieldPaths]  # a column of the event table -> the fields that it is read from

REQUIRED_COLUMNS = ("user", "time", "event")
CONFIGURABLE_COLUMNS = (*REQUIRED_COLUMNS, "item", "value")  # each has an option of the same name
# The columns that identify the user of a row that has no user id.
USER_FALLBACK_COLUMNS = ("account", "stand_in")
# Columns that only the cleaning steps read, in addition to those that start with `key_` or `part_`.
INTERNAL_COLUMNS = (
    "key",
    "stand_in",
    "order",
    "agent",
    "sender",
    "from_server",
    "from_client",
    "made_up",
    "previous_id",
    "alias_group",
    "alias_link_time",
)
INTERNAL_AMOUNT_COLUMNS = (*AMOUNT_DETAIL_FIELDS, "value_is_total", "value_of_line", "order_time_us")
# Normalized names of the vendor fields that are updated after a purchase, and would therefore leak the target.
LEAKING_FIELD_PREFIXES = ("userltv", "userproperties", "personproperties")

# The options that add columns to the `attributes` of a read plan, for messages.
ATTRIBUTE_OPTIONS = "--attributes, --measures, --target or --target-where"

ACCESS_LOG_FORMAT = "access-log"
FORMAT_NAMES = ("table", *VENDORS, ACCESS_LOG_FORMAT)
DAY_COLUMNS = ("date", "event_date", "day", "dt")
DATE_PATTERN = r"^\s*(\d+[-/.]\w+[-/.]\d+|20\d{6}$)"
MAX_TIME_OF_DAY_NUMBER = 240_000  # 24:00:00 without separators
# Columns that mark a page view whose event name is empty, and their values. Umami's value is a numeric code.
HIT_TYPE_COLUMNS = ("event_type", "hit_type", "type")
PAGE_VIEW_TYPES = ("pageview", "page_view", "page")
UMAMI_COLUMNS = ("website_id", "session_id", "url_path", "event_type", "event_name")


def resolve_vendor(source: TableSource, options: ReadPlan) -> Vendor:
    """Return the vendor of `source`, with its field mapping resolved.

    A column named in `options` overrides the learned schema, which overrides the detected columns.
    """
    vendor = _detect_vendor(source, options)
    fields = _infer_fields(source) if vendor is GENERIC_TABLE else _add_generic_fields(source, vendor)
    vendor = adapt_vendor(replace(vendor, fields=fields), options)

    fields = dict(vendor.fields)
    item_fallback = vendor.item_fallback
    if schema := options.get("learned"):
        fields = _apply_learned_schema(source, vendor, schema)
        if schema["format"] == vendor.name:  # the learned fields already include that decision
            item_fallback = {}

    explicit_names = {column: str(name) for column in CONFIGURABLE_COLUMNS if (name := options.get(column))}
    fields = _apply_explicit_names(source, vendor, fields, explicit_names)
    if vendor.name == GENERIC_TABLE.name:
        fields |= _infer_missing_fields(source, fields, options)
    fields = _drop_unused_identity_fields(vendor, fields)
    fields |= _find_flattening_fields(source, vendor)
    if count_name := options.get("count"):
        fields["count"] = (_find_count_field(source, count_name, options),)
    for name in parse_extra_attributes(options):
        if name not in fields or (name in VENDOR_ATTRIBUTES and _find_field(source, name)):
            fields[name] = (_require_field(source, name, ATTRIBUTE_OPTIONS),)

    constant_event = None if "event" in explicit_names else _find_constant_event(source, vendor)
    if vendor.name == GENERIC_TABLE.name and "event" not in fields and not (schema and "event" in schema["fields"]):
        constant_event = DEFAULT_EVENT_NAME
    if vendor.event_by_table_name and constant_event != "alias":  # in other tables, it is a custom property
        fields.pop("previous_id", None)
    if "item" in explicit_names:
        item_fallback = {}
    item_fallback = {column: paths for column, paths in item_fallback.items() if column not in explicit_names}
    vendor = replace(vendor, fields=fields, item_fallback=item_fallback, constant_event=constant_event)
    _check_required_columns(source, vendor)
    return vendor


def expand_field_paths(source: TableSource, vendor: Vendor, field_paths: Iterable[str]) -> dict[str, list[str]]:
    """Map each of `field_paths` to the matching paths in `source`.

    A path with `*` can match several columns, such as two versions of a Snowplow entity.
    """
    column_names = source.columns
    if isinstance(source, JsonSource):  # JSON keys are matched exactly, whereas other sources ignore case
        column_names = list(dict.fromkeys((*column_names, *vendor.rare_columns)))
        return {path: expand_field(path, column_names) for path in field_paths}
    return {path: expand_field(path, column_names) if "*" in path else [path] for path in field_paths}


def is_internal_column(name: str) -> bool:
    """Return whether the column `name` is used only during cleaning."""
    return (
        name in INTERNAL_COLUMNS + INTERNAL_AMOUNT_COLUMNS
        or name.startswith("key_")
        or bool(re.fullmatch(r"part_\d", name))
    )


def parse_extra_attributes(options: ReadPlan) -> list[str]:
    """Return the column names in the `attributes` option. Raise an error for a reserved or leaking name."""
    option_value = options.get("attributes") or ""
    raw_names = option_value.split(",") if isinstance(option_value, str) else option_value
    names = [name.strip() for name in raw_names if name.strip()]
    if options.get("count") and "count" in names:  # it then refers to the counts
        names = [name for name in names if name != "count"]
    for name in names:
        if name in (*CONFIGURABLE_COLUMNS, "account", "day", "second_item") or is_internal_column(name):
            raise ClickheatError(f"--attributes cannot take {name!r}: clickheat uses that name. Rename the column.")
        if normalize_column_name(name).startswith(LEAKING_FIELD_PREFIXES):
            raise ClickheatError(
                f"--attributes cannot take {name!r}: it is updated after the event, so it gives purchases away "
                "(target leakage). Remove it from the option."
            )
    return names


def format_names(names: Iterable[str], max_count: int = 30) -> str:
    """Return the first `max_count` of `names` as a quoted list for a message, followed by the number omitted."""
    names = list(names)
    text = ", ".join(map(quote_value, names[:max_count]))
    omitted_count = len(names) - max_count
    return f"{text} and {omitted_count:,} more" if omitted_count > 0 else text


def suggest_columns(source: TableSource, name: str) -> str:
    """Return a sentence with the columns of `source` that are nearest to `name`, after a space, or "" if none is."""
    column_by_name = {normalize_column_name(column): column for column in source.columns}
    matches = get_close_matches(normalize_column_name(name), column_by_name)
    return f" Nearest names: {format_names(column_by_name[match] for match in matches)}." if matches else ""


def find_first_column(source: TableSource, names: Iterable[str]) -> str | None:
    """Return the column of `source` that matches the earliest of `names`, ignoring case and punctuation."""
    return find_name(source.columns, *names)


def _detect_vendor(source: TableSource, options: ReadPlan) -> Vendor:
    if format_name := options.get("format"):
        return VENDORS.get(format_name, GENERIC_TABLE)
    schema = options.get("learned")
    if schema and schema["format"] != ACCESS_LOG_FORMAT and _matches_learned_schema(source, schema):
        return VENDORS.get(schema["format"], GENERIC_TABLE)
    return next((vendor for vendor in VENDORS.values() if _matches_vendor(source, vendor)), GENERIC_TABLE)


def _matches_learned_schema(source: TableSource, schema: ExportSchema) -> bool:
    fields = schema["fields"]
    columns = REQUIRED_COLUMNS if "event" in fields else ("user", "time")
    return all(any(map(source.has_field, fields.get(column, ()))) for column in columns)


def _matches_vendor(source: TableSource, vendor: Vendor) -> bool:
    if find_first_column(source, vendor.forbidden_columns):
        return False
    if vendor.allowed_columns and not set(source.columns) <= set(vendor.allowed_columns):
        return False
    user_path = vendor.fields["user"][0]
    signature = [entry.split("|") for entry in vendor.signature if entry != user_path]
    if not all(_has_any_field(source, vendor, alternatives) for alternatives in signature):
        return False
    # A table of server events has no user id, and JSON omits it for users without consent. Hints then decide.
    lacks_user_id = user_path in vendor.signature and not _has_any_field(source, vendor, [user_path])
    if lacks_user_id and find_first_column(source, USER_ID_COLUMNS):
        return False
    if lacks_user_id and not _has_any_field(source, vendor, vendor.hint_fields):
        return False
    event_paths = list_referenced_paths(vendor.fields["event"])
    return _has_any_field(source, vendor, event_paths) or bool(_find_constant_event(source, vendor))


def _has_any_field(source: TableSource, vendor: Vendor, field_paths: Iterable[str]) -> bool:
    expansions = expand_field_paths(source, vendor, field_paths)
    return any(source.has_field(path) for paths in expansions.values() for path in paths)


def _infer_fields(source: TableSource) -> FieldMapping:
    """Map the flat columns of a generic table by their names."""
    flat_columns = [column for column in source.columns if not source.is_nested(column)]
    fields: FieldMapping = {}
    if isinstance(source, JsonSource):  # these fields may be absent from the sampled records
        fields = {
            "item": GENERIC_TABLE.fields["item"],
            "value": GENERIC_TABLE.fields["value"],
            QUANTITY_FIELD: ("quantity",),
            CURRENCY_FIELD: ("currency",),
            "account": ("user_id",),
            "order": ("order_id",),
        }
    for column, candidate_names in GENERIC_TABLE.fields.items():
        if match := find_name(flat_columns, *candidate_names):
            fields[column] = (match,)
    if amount_paths := _find_amount_paths(source, flat_columns):
        fields["value"] = amount_paths

    # Umami's session_id identifies the visitor, whereas its distinct_id is set only after login.
    has_other_user_id = "user" in fields and not find_name(fields["user"], "distinct_id")
    if _is_umami_table(flat_columns) and not has_other_user_id:
        fields["user"] = (str(find_name(flat_columns, "session_id")),)

    # A row without an anonymous user id takes the id of the app installation.
    app_id_column = find_name(flat_columns, *APP_ID_COLUMNS)
    if app_id_column and "user" in fields and find_name(fields["user"], *USER_ID_COLUMNS):
        fields["user"] = tuple(dict.fromkeys((*fields["user"], app_id_column)))
    if "time" in fields:
        time_of_day_column = find_name(flat_columns, "time_of_day")
        if time_of_day_column and find_name(fields["time"], *DAY_COLUMNS):
            fields["time"] = (time_of_day_column,)
        fields |= _find_day_field(source, fields["time"][0])
    if "event" in fields:
        fields["event"] += _list_page_view_paths(flat_columns, fields["event"][0])
    return fields


def _infer_missing_fields(source: TableSource, fields: FieldMapping, options: ReadPlan) -> FieldMapping:
    """Map the columns of a generic table that neither `options` nor the standard names in `fields` provide."""
    schema = options.get("learned")
    inferred_fields: FieldMapping = {}
    for column in (*REQUIRED_COLUMNS, "item"):
        paths = fields.get(column, ()) + (fields.get("account", ()) if column == "user" else ())
        is_unused = schema and column not in schema["fields"]
        if options.get(column) or is_unused or any(map(source.has_field, paths)):
            continue
        if match := infer_column(source, column):
            inferred_fields[column] = (match,)
    if "time" in inferred_fields:
        inferred_fields |= _find_day_field(source, inferred_fields["time"][0])
    date_column = None if schema or options.get("time") else find_name(fields.get("time", ()), *DAY_COLUMNS)
    if date_column and (timestamp_column := find_timestamp_column(source, date_column)):
        inferred_fields["time"] = (timestamp_column,)
    return inferred_fields


def _is_umami_table(columns: list[str]) -> bool:
    return all(find_name(columns, name) for name in UMAMI_COLUMNS)


def _list_page_view_paths(columns: list[str], event_column: str) -> FieldPaths:
    """Return the paths that name a page view whose `event_column` is empty, from another of `columns`."""
    type_column = find_name((column for column in columns if column != event_column), *HIT_TYPE_COLUMNS)
    if not type_column:
        return ()
    page_view_types = ("1", *PAGE_VIEW_TYPES) if _is_umami_table(columns) else PAGE_VIEW_TYPES
    return tuple(f"'page_view' if {type_column}={page_view_type}" for page_view_type in page_view_types)


def _find_amount_paths(source: TableSource, flat_columns: list[str]) -> FieldPaths:
    """Return the `flat_columns` of a generic table that hold amounts, starting with those of `GENERIC_TABLE`."""
    default_names = GENERIC_TABLE.fields["value"]
    matches = [match for name in default_names if (match := find_name(flat_columns, name))]
    other_matches = [column for column in flat_columns if classify_amount_field(column).is_recognized]
    paths = list(dict.fromkeys(matches + sorted(other_matches)))
    if isinstance(source, JsonSource):  # an amount may be absent from the sampled records
        paths += [name for name in (*default_names, "order_total") if not find_name(source.columns, name)]
    return tuple(paths)


def _add_generic_fields(source: TableSource, vendor: Vendor) -> FieldMapping:
    """Return the fields of `vendor`, plus any order id or user agent that `source` has under a generic name."""
    fields = dict(vendor.fields)
    for column in ("order", "agent"):
        match = find_first_column(source, GENERIC_TABLE.fields[column])
        vendor_paths = fields.get(column, ())
        if match and not source.is_nested(match) and not find_name([match], *vendor_paths):
            fields[column] = (*vendor_paths, match)
    return fields


def _apply_learned_schema(source: TableSource, vendor: Vendor, schema: ExportSchema) -> FieldMapping:
    """Return the fields of `vendor`, overridden by those in `schema` and without the optional columns that it lacks."""
    fields = dict(vendor.fields)
    optional_columns = {"item", "value", *DEFAULT_ATTRIBUTES}
    if schema["format"] == vendor.name:
        optional_columns.update(USER_FALLBACK_COLUMNS)
        learned_fields = {column: tuple(paths) for column, paths in schema["fields"].items()}
        if vendor.name == GENERIC_TABLE.name:
            learned_fields = _match_learned_fields(source, learned_fields)
            if (
                _is_cleaned_table(source, schema) and "value" in learned_fields
            ):  # its source field may be an attribute there
                learned_fields["value"] = ("value",)
            if "value" in learned_fields:
                optional_columns.add(QUANTITY_FIELD)
            optional_columns.add("event")
            if "day" in fields:
                learned_fields["day"] = fields["day"]
        fields |= learned_fields
    if "value" not in schema["fields"]:
        optional_columns.update(AMOUNT_DETAIL_FIELDS)

    fields = {
        column: paths
        for column, paths in fields.items()
        if column in schema["fields"] or column not in optional_columns
    }
    for attribute in schema["attributes"]:
        if attribute not in fields and (match := _find_field(source, attribute)):
            fields[attribute] = (match,)
    return fields


def _is_cleaned_table(source: TableSource, schema: ExportSchema) -> bool:
    """Return whether `source` is a stored `Events.table` with values, such as that of a rendered directory."""
    has_standard_types = source.schema.get("time") == TIME_DTYPE and source.schema.get("value") == pl.Float64
    standard_columns = {*CONFIGURABLE_COLUMNS, "count", "account", "category", *schema["attributes"]}
    return has_standard_types and source.schema.get("event") == pl.Enum and set(source.columns) <= standard_columns


def _match_learned_fields(source: TableSource, learned_fields: FieldMapping) -> FieldMapping:
    """Return the fields of `source` that match `learned_fields`. Only `user`, `event` and `value` have fallbacks."""
    fields: FieldMapping = {}
    for column, (first_path, *_) in learned_fields.items():
        if match := _find_field(source, first_path):
            fields[column] = (match,)
    for column in fields.keys() & {"user", "event"}:
        fallback_matches = [_find_field(source, path) for path in learned_fields[column][1:]]
        fields[column] += tuple(match for match in fallback_matches if match)
    amount_paths = learned_fields.get("value", ())
    amount_matches = [_find_field(source, path) for path in amount_paths]
    if any(amount_matches):  # the others are kept, because they may follow the sampled records of JSON
        fields["value"] = tuple(match or path for match, path in zip(amount_matches, amount_paths, strict=True))
    return fields


def _apply_explicit_names(
    source: TableSource, vendor: Vendor, fields: FieldMapping, explicit_names: dict[str, str]
) -> FieldMapping:
    """Return `fields`, overridden by `explicit_names`, the values of options such as --user and --time."""
    fields = dict(fields)
    for column, name in explicit_names.items():
        fields[column] = (_require_field(source, name, f"--{column}"),)
    # Accounts resolve to anonymous user ids, so they do not apply if --user names another kind of id.
    if "user" in explicit_names and not _is_anonymous_id_column(fields["user"][0], vendor):
        for column in USER_FALLBACK_COLUMNS:
            fields.pop(column, None)
    if "time" in explicit_names:
        fields.pop("day", None)
        fields |= _find_day_field(source, fields["time"][0])
    return fields


def _find_count_field(source: TableSource, name: str, options: ReadPlan) -> str:
    """Return the field `name`. If that name is from a stored plan, `source` may have the standard `count` instead."""
    is_stored_name = name in get_learned_schema(options)["fields"].get("count", ())
    if is_stored_name and not _find_field(source, name) and "count" in source.columns:
        return "count"
    return _require_field(source, name, "--count")


def _is_anonymous_id_column(column: str, vendor: Vendor) -> bool:
    """Return whether `column` holds the user id that exists before login in the format of `vendor`."""
    if vendor.name == GENERIC_TABLE.name:
        return not find_name([column], *GENERIC_TABLE.fields["account"])
    return normalize_column_name(column) == normalize_column_name(vendor.fields["user"][0])


def _drop_unused_identity_fields(vendor: Vendor, fields: FieldMapping) -> FieldMapping:
    """Return `fields` without an `account` that duplicates `user`, and without `sender` if no user fallback remains."""
    fields = dict(fields)
    if fields.get("account") == fields.get("user", ())[:1]:
        del fields["account"]
    if "sender" in vendor.fields and fields.keys().isdisjoint(USER_FALLBACK_COLUMNS):
        del fields["sender"]
    return fields


def _find_flattening_fields(source: TableSource, vendor: Vendor) -> FieldMapping:
    """Map `part_0`, `part_1`, ... to the columns that indicate that `source` has several rows per event."""
    fields: FieldMapping = {}
    for index, candidate_names in enumerate(vendor.flattening_columns):
        if match := find_first_column(source, candidate_names):
            fields[f"part_{index}"] = (match,)
    return fields


def _find_day_field(source: TableSource, time_path: str) -> FieldMapping:
    """Map `day` to the date column of `source` if the field `time_path` contains only the time of day."""
    day_column = find_first_column(source, DAY_COLUMNS) or find_date_column(source, time_path)
    if not day_column or day_column == time_path:
        return {}
    sample = source.sample_field(time_path)
    if sample.dtype.is_nested():
        return {}
    times = format_time_of_day(sample, source.origin).drop_nulls()
    if times.str.contains(TIME_OF_DAY_PATTERN).any():
        return {"day": (day_column,)}
    is_small_number = (times.cast(pl.Float64, strict=False) < MAX_TIME_OF_DAY_NUMBER).fill_null(False)
    if len(times) and is_small_number.all():
        dates = cast_to_text(source.sample_field(day_column), source.origin)
        if dates.str.contains(DATE_PATTERN).any():
            raise ClickheatError(
                f"{source.origin}: column {time_path!r} holds {quote_value(times[0])} beside the dates in "
                f"{day_column!r}, which is ambiguous as a time of day. Write times of day like 08:14:05."
            )
    return {}


def _find_constant_event(source: TableSource, vendor: Vendor) -> str | None:
    """Return the event name that the file or directory name implies, if `source` has no event column."""
    if not vendor.event_by_table_name or find_first_column(source, vendor.fields["event"]):
        return None
    directory_and_file = " ".join(source.origin.lower().split("/")[-2:])
    for word in reversed(re.findall("[a-z]+", directory_and_file)):
        if word in vendor.event_by_table_name:
            return vendor.event_by_table_name[word]
    return None


def _check_required_columns(source: TableSource, vendor: Vendor) -> None:
    for column in REQUIRED_COLUMNS:
        field_paths = list(vendor.fields.get(column, ()))
        if column == "user":
            for fallback_column in USER_FALLBACK_COLUMNS:
                field_paths += vendor.fields.get(fallback_column, ())
            field_paths += vendor.hint_fields
        is_constant = column == "event" and vendor.constant_event
        if not (_has_any_field(source, vendor, field_paths) or is_constant):
            _reject_missing_header(source)
            raise ClickheatError(
                f"{source.origin} has no {column} column. Its header has {format_names(source.columns)}. "
                f"Name the column with --{column}, or exclude this file."
            )


def _reject_missing_header(source: TableSource) -> None:
    if not isinstance(source, JsonSource) and find_time_indices(source.columns):
        raise ClickheatError(
            f"{source.origin} has no header row: its first row contains a time. "
            "Add a first row with the column names, such as user, time and event."
        )


def _find_field(source: TableSource, name: str) -> str | None:
    """Return the column of `source` that matches `name`, or else `name` if it is an existing field path, or None."""
    if column := find_first_column(source, [name]):
        return column
    return name if source.has_field(name) else None


def _require_field(source: TableSource, name: str, option: str) -> str:
    if field_path := _find_field(source, name):
        return field_path
    if isinstance(source, JsonSource) and option in ("--item", "--value", ATTRIBUTE_OPTIONS):
        return name  # it may first occur after the sampled records, which the reader verifies
    _reject_missing_header(source)
    raise ClickheatError(
        f"{source.origin} has no column {name!r}, which {option} names.{suggest_columns(source, name)} "
        f"Choose from {format_names(source.columns)}."
    )
