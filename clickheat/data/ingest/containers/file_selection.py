"""Select the event files of an export, skipping sidecar files, entity tables and superseded tables.

A file is never skipped as a sidecar file or an entity table because of its name alone: its content is checked too.
"""

import re
from collections.abc import Iterable, Mapping
from itertools import takewhile
from pathlib import Path, PurePath

from clickheat.core.errors import ClickheatError
from clickheat.data.ingest.containers.table_sources import AccessLogSource, JsonSource, TableSource
from clickheat.data.ingest.formats.vendors import GENERIC_TABLE, VENDORS
from clickheat.data.ingest.listing import MARKER_PATH_PATTERN, SKIPPED_PATH_PATTERN
from clickheat.data.ingest.parsing.fields import find_name
from clickheat.data.ingest.roles import infer_role
from clickheat.data.ingest.sources import InputFile, translate_read_errors

type OpenResult = TableSource | ClickheatError  # an opened file, or the error from opening it

# Names of manifests, checksums, schemas and error logs.
SIDECAR_NAME_PATTERN = re.compile(
    r"(?<![a-z])(manifests?|schemas?|checksums?|(md5|sha\d*)(sums?)?|meta(data)?|summary|status|info|config|job"
    r"|committed|started|errors?|readme|licen[cs]e)(?![a-z])"
    r"|\.(avsc|sql|ddl|ya?ml|xml|html?|pdf|ini|db|done|fin|asc|sig)$|\$folder\$",
    re.IGNORECASE,
)
MANIFEST_SEARCH_LENGTH = 20_000
ID_COLUMNS = (*GENERIC_TABLE.fields["user"], *GENERIC_TABLE.fields["item"], "id", "session", "event")

# These two patterns match the result of `_normalize_path_component`. An entity table describes users or items.
ENTITY_TABLE_PATTERN = re.compile(
    r"\b(users?|visitors|identif(y|ies)|identit(y|ies)|alias(es)?|groups|accounts|persons?|people|profiles|engage"
    r"|customers|contacts|cohorts|merges?|migrations|sessions|products|items|catalog)"
    r"( (data|table|export|view|properties|profiles|traits|mappings?|distinct|ids?|part))*$"
)
EVENT_TABLE_PATTERN = re.compile(r"\b(events?|clicks|clickstream|actions|behaviou?rs?|activity|tracks|pages)\b")

WAREHOUSE_EVENT_COLUMNS = VENDORS["segment-warehouse"].signature
WAREHOUSE_ALIAS_COLUMNS = ("previous_id", "user_id", "timestamp", "received_at")

GA4_TABLE_PATTERN = re.compile(r"events_(?:(intraday|fresh)_)?(\d{8})")
GA4_RANK_BY_TABLE_TYPE = {"intraday": 0, "fresh": 1, "": 2}  # a table with a higher rank is more complete


def find_sidecar_files(open_results: Mapping[InputFile, OpenResult]) -> list[InputFile]:
    """Return the manifests, checksums, schemas and error logs among the files of `open_results`."""
    if len(open_results) <= 1:
        return []
    file_names = {file.name for file in open_results}
    candidates = {file: result for file, result in open_results.items() if _resembles_sidecar(file, result, file_names)}
    data_results = [result for file, result in open_results.items() if file not in candidates]
    if not data_results:
        return []
    data_headers = {frozenset(result.columns) for result in data_results if isinstance(result, TableSource)}

    def has_data_header(result: OpenResult) -> bool:
        if not isinstance(result, TableSource) or _is_single_record(result):
            return False
        return frozenset(result.columns) in data_headers

    return [file for file, result in candidates.items() if not has_data_header(result)]


def _resembles_sidecar(file: InputFile, result: OpenResult, file_names: set[str]) -> bool:
    """Return whether `file` has no id column, and either has a sidecar name or mentions another of `file_names`."""
    name_patterns = (SIDECAR_NAME_PATTERN, MARKER_PATH_PATTERN, SKIPPED_PATH_PATTERN)
    has_sidecar_name = any(pattern.search(file.name) for pattern in name_patterns)
    if isinstance(result, TableSource):
        # The keys of a JSON schema can equal the names of id columns.
        if has_sidecar_name and _is_single_record(result) and not _contains_events(result):
            return True
        if isinstance(result, AccessLogSource) or find_name(result.columns, *ID_COLUMNS):
            return False
    if file.is_binary or (isinstance(file.path, Path) and not file.path.exists()):
        return False
    with translate_read_errors(file):
        tokens = set(re.split(r"[\s\"'/\\,;*=<>()]+", file.read_head()[:MANIFEST_SEARCH_LENGTH]))
    return has_sidecar_name or not file_names.isdisjoint(tokens - {file.name})


def _is_single_record(source: TableSource) -> bool:
    return isinstance(source, JsonSource) and len(source.records) == 1


def select_event_sources(
    sources: list[TableSource], include_aliases: bool
) -> tuple[list[TableSource], dict[str, list[str]]]:
    """Return the `sources` that contain events, and the origins of the skipped sources by reason.

    If `include_aliases` is true, the `aliases` table of a Segment warehouse counts as events.
    """
    empty_origins = [
        source.origin for source in sources if not isinstance(source, AccessLogSource) and not source.columns
    ]
    sources = _exclude_origins(sources, empty_origins)
    entity_origins = _find_entity_tables(sources, include_aliases)
    sources = _exclude_origins(sources, entity_origins)
    superseded_origins = _find_superseded_tables([source.origin for source in sources])
    sources = _exclude_origins(sources, superseded_origins)
    return sources, {
        "empty": empty_origins,
        "tables of users or other things": entity_origins,
        "replaced by the day's full table": superseded_origins,
    }


def describe_skipped_files(origins_by_reason: Mapping[str, list[str]]) -> list[str]:
    """Return a warning for each reason in `origins_by_reason` that applies to a file."""
    return [
        f"Files passed over as {reason}: {len(origins):,}, first {origins[0]}."
        for reason, origins in origins_by_reason.items()
        if origins
    ]


def _exclude_origins(sources: list[TableSource], origins: Iterable[str]) -> list[TableSource]:
    excluded_origins = set(origins)
    return [source for source in sources if source.origin not in excluded_origins]


def _find_entity_tables(sources: list[TableSource], include_aliases: bool) -> list[str]:
    """Return the origins of tables such as `users` and `identifies`, unless `sources` contains nothing else.

    A table that has the same normalized path or the same columns as an event table is not an entity table.
    """
    path_by_origin = _normalize_relative_paths([source.origin for source in sources])
    candidates = [
        source for source in sources if _has_entity_name(path_by_origin[source.origin]) and not _contains_events(source)
    ]
    event_sources = _exclude_origins(sources, (source.origin for source in candidates))
    if not event_sources:
        return []
    if include_aliases and any(_has_columns(source, WAREHOUSE_EVENT_COLUMNS) for source in event_sources):
        candidates = [source for source in candidates if not _is_alias_table(source)]
    event_paths = {path_by_origin[source.origin] for source in event_sources}
    event_headers = {frozenset(source.columns) for source in event_sources}
    return [
        source.origin
        for source in candidates
        if path_by_origin[source.origin] not in event_paths and frozenset(source.columns) not in event_headers
    ]


def _has_columns(source: TableSource, names: Iterable[str]) -> bool:
    return all(find_name(source.columns, name) for name in names)


def _is_alias_table(source: TableSource) -> bool:
    has_alias_name = "aliases" in "/".join(PurePath(source.origin).parts[-2:]).lower()
    return has_alias_name and _has_columns(source, WAREHOUSE_ALIAS_COLUMNS)


def _has_entity_name(path_components: tuple[str, ...]) -> bool:
    has_entity_component = any(map(ENTITY_TABLE_PATTERN.search, path_components))
    return has_entity_component and not EVENT_TABLE_PATTERN.search(path_components[-1])


def _normalize_relative_paths(origins: list[str]) -> dict[str, tuple[str, ...]]:
    """Map each of `origins` to its normalized path components after the prefix that all of them have in common."""
    components_by_origin = {origin: PurePath(origin).parts for origin in origins}
    components_by_depth = zip(*components_by_origin.values(), strict=False)
    common_prefix = list(takewhile(lambda components: len(set(components)) == 1, components_by_depth))
    return {
        origin: tuple(map(_normalize_path_component, components[len(common_prefix) :] or components[-1:]))
        for origin, components in components_by_origin.items()
    }


def _normalize_path_component(name: str) -> str:
    """Return the words of the file or directory `name` in lower case, without suffixes and numbers."""
    stem = name.lower().partition(".")[0]
    return " ".join(word for word in re.split(r"[\W_]+|\d+$", stem) if word.isalpha())


def _contains_events(source: TableSource) -> bool:
    """Return whether `source` has a column of event names.

    A column named `type`, or a field of a single JSON record, must contain a recognized event name.
    """
    if isinstance(source, AccessLogSource):
        return True
    event_column = find_name(source.columns, *GENERIC_TABLE.fields["event"])
    if not event_column:
        return False
    if event_column.lower() != "type" and not _is_single_record(source):
        return True
    event_names = {str(name) for name in source.sample_field(event_column)}
    return any(infer_role(name) or name == "track" for name in event_names)


def _find_superseded_tables(origins: list[str]) -> list[str]:
    """Return the `origins` of GA4 intraday and fresh tables whose property and day have a more complete table."""
    ga4_tables = {}  # origin -> ((property, day), rank)
    for origin in origins:
        if matches := GA4_TABLE_PATTERN.findall(origin):
            table_type, day = matches[-1]
            day_key = (*re.findall(r"analytics_\d+", origin), day)
            ga4_tables[origin] = (day_key, GA4_RANK_BY_TABLE_TYPE[table_type])
    max_rank_by_day = dict(sorted(ga4_tables.values()))  # the last entry of each key has the highest rank
    return [origin for origin, (day_key, rank) in ga4_tables.items() if rank < max_rank_by_day[day_key]]
