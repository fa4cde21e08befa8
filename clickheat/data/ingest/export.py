"""`Export`: input files that are opened and validated, with their format detected, before any rows are read."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

from clickheat.core.errors import ClickheatError
from clickheat.data.ingest.columns import ACCESS_LOG_FORMAT, CONFIGURABLE_COLUMNS, FORMAT_NAMES, resolve_vendor
from clickheat.data.ingest.containers.file_selection import describe_skipped_files, select_event_sources
from clickheat.data.ingest.containers.opening import open_input
from clickheat.data.ingest.containers.partitions import add_partition_columns
from clickheat.data.ingest.containers.table_sources import AccessLogSource, TableSource
from clickheat.data.ingest.containers.unsupported_logs import detect_structured_log_format, make_log_format_error
from clickheat.data.ingest.events import ReadPlan, Source
from clickheat.data.ingest.formats.access_log import AccessLogConfig
from clickheat.data.ingest.formats.forwarded_address import find_forwarded_field
from clickheat.data.ingest.formats.site import SiteDescription, load_site_description
from clickheat.data.ingest.formats.vendors import GENERIC_TABLE, Vendor
from clickheat.data.ingest.parsing.times import validate_timezone
from clickheat.data.ingest.plan import get_learned_schema, has_current_rules, has_latest_rules
from clickheat.data.ingest.sources import DIRECTORY_CODE_COLUMN, FILE_CODE_COLUMN
from clickheat.data.ingest.unnamed_events import check_unnamed_sources, describe_unnamed_events
from clickheat.data.ingest.user_column import check_user_column

TABLE_FORMAT_ALIASES = ("csv", "tsv", "parquet", "xlsx")


@dataclass(frozen=True)
class Export:
    """The event files of one export, and the configuration needed to read them."""

    table_sources: list[TableSource]
    vendors: list[Vendor]  # one for each table source
    vendor: Vendor  # the first of `vendors`, with the fields of all of them
    plan: ReadPlan
    site: SiteDescription
    origin: str  # the name used in messages
    warnings: tuple[str, ...]  # about skipped files, and a missing event column
    log_rules: AccessLogConfig | None  # set only for access logs

    @classmethod
    def open(cls, source: Source, options: ReadPlan) -> Self:
        """Validate `options`, open the event files of `source`, and detect their format and columns."""
        options = _validate_options(options)
        table_sources, warnings = _open_event_sources(source, options)
        _assign_origin_codes(table_sources)

        log_sources = [table_source for table_source in table_sources if isinstance(table_source, AccessLogSource)]
        conversion = None if options.get("conversion") is None else str(options["conversion"])
        site = load_site_description(options.get("site"), conversion if log_sources else None)
        log_config = None
        if log_sources:
            _check_access_log_input(table_sources, options)
            log_config = _build_log_config(log_sources, site, options)
            vendors = [Vendor(name=ACCESS_LOG_FORMAT, signature=(), fields=log_config.fields)] * len(log_sources)
        else:
            vendors = [_resolve_table_vendor(table_source, options) for table_source in table_sources]
            _check_compatible_sources(table_sources, vendors)
            check_unnamed_sources(table_sources, vendors)
            if vendors[0].has_unnamed_events and not options.get("learned"):
                warnings += describe_unnamed_events(table_sources[0], vendors[0])
            if vendors[0].name == GENERIC_TABLE.name and not (options.get("user") or options.get("learned")):
                check_user_column(table_sources, _get_user_path(vendors[0]))

        conversion = site.conversion or vendors[0].event_by_code.get(conversion or "", conversion)
        return cls(
            table_sources,
            vendors,
            _merge_vendor_fields(vendors),
            options | ReadPlan(conversion=conversion),
            site,
            _format_origin(table_sources),
            warnings,
            log_config,
        )

    @property
    def is_access_log(self) -> bool:
        """Whether the files are web server access logs."""
        return self.vendor.name == ACCESS_LOG_FORMAT

    @cached_property
    def estimated_row_count(self) -> int:
        """The approximate number of rows in all files."""
        return sum(source.estimated_row_count for source in self.table_sources)

    def iter_chunks(self, rows_per_chunk: int) -> Iterator[Self]:
        """Yield exports of about `rows_per_chunk` rows, splitting large files and grouping small ones."""
        chunk_sources: list[TableSource] = []
        chunk_vendors: list[Vendor] = []
        row_count = 0
        for source, vendor in zip(self.table_sources, self.vendors, strict=True):
            for source_chunk in source.iter_chunks(rows_per_chunk):
                if chunk_sources and row_count + source_chunk.estimated_row_count > rows_per_chunk:
                    yield replace(self, table_sources=chunk_sources, vendors=chunk_vendors)
                    chunk_sources = []
                    chunk_vendors = []
                    row_count = 0
                chunk_sources.append(source_chunk)
                chunk_vendors.append(vendor)
                row_count += source_chunk.estimated_row_count
        if chunk_sources:
            yield replace(self, table_sources=chunk_sources, vendors=chunk_vendors)


def _validate_options(options: ReadPlan) -> ReadPlan:
    """Check the option names, the time zone and the format, and return `options` with a canonical format name."""
    option_names = ReadPlan.__annotations__.keys()
    if unknown_names := options.keys() - option_names:
        raise ClickheatError(f"{min(unknown_names)!r} is not an option. Choose from {', '.join(option_names)}.")
    validate_timezone(options.get("timezone"))
    format_name = options.get("format")
    if format_name:
        format_name = "table" if format_name.lower() in TABLE_FORMAT_ALIASES else format_name.lower()
        if format_name not in FORMAT_NAMES:
            raise ClickheatError(f"{format_name!r} is not a format. Set --format to one of {', '.join(FORMAT_NAMES)}.")
    return options | ReadPlan(format=format_name)


def _open_event_sources(source: Source, options: ReadPlan) -> tuple[list[TableSource], tuple[str, ...]]:
    """Return the table sources of `source` that contain events, and a warning for each kind of skipped file."""
    all_sources, origins_by_reason = open_input(source, force_access_log=options.get("format") == ACCESS_LOG_FORMAT)
    all_sources = [add_partition_columns(source) for source in all_sources]
    event_sources, skipped_origins = select_event_sources(all_sources, include_aliases=has_latest_rules(options))
    if not event_sources:
        raise ClickheatError(f"{_format_origin(all_sources)} is empty: it has no rows. Export the events again.")
    source_warnings = [warning for event_source in event_sources for warning in event_source.warnings]
    return event_sources, (*describe_skipped_files(origins_by_reason | skipped_origins), *source_warnings)


def _format_origin(sources: list[TableSource]) -> str:
    if len(sources) == 1:
        return sources[0].origin
    return f"{sources[0].origin} (and {len(sources) - 1:,} more)"


def _assign_origin_codes(sources: list[TableSource]) -> None:
    """Assign file and directory codes to `sources`, which are needed to detect overlapping files."""
    if len(sources) == 1:
        return
    directory_codes: dict[str, int] = {}
    for file_code, source in enumerate(sources):
        directory_code = directory_codes.setdefault(os.path.dirname(source.origin), len(directory_codes))
        source.origin_codes = {FILE_CODE_COLUMN: file_code, DIRECTORY_CODE_COLUMN: directory_code}


def _check_access_log_input(sources: list[TableSource], options: ReadPlan) -> None:
    """Raise an error if `sources` mixes access logs with tables, or if `options` names a column."""
    first_log = next(source for source in sources if isinstance(source, AccessLogSource))
    for source in sources:
        if not isinstance(source, AccessLogSource):
            raise _make_mismatch_error(first_log, "an access log", source, "not")
    for option in (*CONFIGURABLE_COLUMNS, "count", "attributes"):
        if options.get(option):
            raise ClickheatError(
                f"--{option} names a column, and an access log has none. Describe its pages with --site."
            )


def _build_log_config(sources: list[AccessLogSource], site: SiteDescription, plan: ReadPlan) -> AccessLogConfig:
    uses_current_rules = has_current_rules(plan)
    forwarded_field = None
    if uses_current_rules:
        is_expected = get_learned_schema(plan)["fields"].get("user") == ["forwarded"]
        forwarded_field = find_forwarded_field([source.file for source in sources], is_expected)
    return AccessLogConfig(
        site, plan.get("timezone") or "UTC", forwarded_field, uses_current_rules, has_latest_rules(plan)
    )


def _resolve_table_vendor(source: TableSource, options: ReadPlan) -> Vendor:
    """Call `resolve_vendor`. If it fails on a server log in JSON or CSV without --user, name the log's format."""
    try:
        vendor = resolve_vendor(source, options)
    except ClickheatError:
        _reject_structured_log(source, options)
        raise
    if vendor.has_unnamed_events and not options.get("learned"):
        _reject_structured_log(source, options)
    return vendor


def _reject_structured_log(source: TableSource, options: ReadPlan) -> None:
    format_name = detect_structured_log_format(source.columns)
    if format_name and not options.get("user"):
        raise make_log_format_error(source.origin, format_name) from None


def _merge_vendor_fields(vendors: list[Vendor]) -> Vendor:
    """Return the first of `vendors`, extended with the columns and amount fields that only the others have."""
    all_fields = {column: paths for vendor in vendors for column, paths in vendor.fields.items()}
    fields = all_fields | vendors[0].fields
    if "value" in fields:
        fields["value"] = tuple(dict.fromkeys(path for vendor in vendors for path in vendor.fields.get("value", ())))
    return replace(vendors[0], fields=fields)


def _check_compatible_sources(sources: list[TableSource], vendors: list[Vendor]) -> None:
    """Raise an error unless all `sources` have the same format and the same user id column."""
    first_source = sources[0]
    first_format = vendors[0].name
    first_user_path = _get_user_path(vendors[0])
    for source, vendor in zip(sources, vendors, strict=True):
        if vendor.name != first_format:
            raise _make_mismatch_error(
                first_source, f"in the {first_format} format", source, f"in the {vendor.name} format"
            )
        user_path = _get_user_path(vendor)
        lacks_first_user_id = not source.has_field(first_user_path) and user_path != first_user_path
        adds_user_id = vendor.name == GENERIC_TABLE.name and not first_source.has_field(user_path)
        if lacks_first_user_id or adds_user_id:
            raise _make_mismatch_error(first_source, f"keyed by {first_user_path!r}", source, f"keyed by {user_path!r}")


def _get_user_path(vendor: Vendor) -> str:
    return vendor.fields.get("user", ("",))[0]


def _make_mismatch_error(
    first_source: TableSource, first_description: str, second_source: TableSource, second_description: str
) -> ClickheatError:
    return ClickheatError(
        f"{first_source.origin} is {first_description}, but {second_source.origin} is {second_description}. "
        "Their user ids would not match: read them separately."
    )
