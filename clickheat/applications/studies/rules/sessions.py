"""The features and the customer group of each session, as of each of its clicks.

| Column              | Meaning                                                                                    |
| pages               | Requests in an access log. Otherwise clicks, because one page view can send several events |
| seconds             | The time from the session's first click to this click                                      |
| seconds_per_page    | seconds / (pages - 1)                                                                      |
| source, login, cart | Present only if the events contain this information                                        |
"""

from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np
import polars as pl

from clickheat.applications.studies.rules.categories import look_up_categories
from clickheat.core.durations import SECOND
from clickheat.core.errors import ClickheatError
from clickheat.data.ingest.columns import ACCESS_LOG_FORMAT, format_names
from clickheat.data.ingest.events import TIME_DTYPE, Events
from clickheat.data.ingest.formats.access_log import CAMPAIGN_TAG_PATTERNS, TRAFFIC_SOURCE_DTYPE
from clickheat.data.shards.shards import Shards
from clickheat.data.timeline.timeline import CART, LOGIN, NEVER, PURCHASE, Timeline

# Shorter sessions are excluded from the study.
MIN_PAGE_COUNT = 2
MIN_DURATION_SECONDS = 2

DEFAULT_GROUP_NAME = "all"
CATEGORY_WILDCARD = "*"

# Maps a group name to categories. A session belongs to the first group that has a category which it viewed.
type CustomerGroups = Mapping[str, Sequence[str]]


def parse_groups(definitions: CustomerGroups | Sequence[str] | str | None) -> CustomerGroups:
    """Parse `definitions`: a mapping, or one or more strings of the form `name=category,category`.

    >>> parse_groups(["innovative = audio, films", "traditional=books"])
    {'innovative': ['audio', 'films'], 'traditional': ['books']}
    """
    groups = {}
    for raw_name, raw_categories in _split_group_definitions(definitions or []):
        name = raw_name.strip()
        stripped_categories = (str(category).strip() for category in raw_categories)
        categories = [category for category in stripped_categories if category]
        if not name or not categories or name in groups:
            raise ClickheatError(
                f"Invalid --group {name!r}: each group needs a unique name and at least one category, such as "
                "--group innovative=audio,films."
            )
        groups[name] = categories
    return groups


def validate_group_categories(shards: Shards, groups: CustomerGroups, items: pl.DataFrame | None) -> None:
    """Raise `ClickheatError` if one of the `groups` has a category that no event has."""
    shard_counts = shards.map_events(partial(_count_categories, items), "Counting categories")
    category_counts = pl.concat(shard_counts).group_by("category").sum()
    observed_categories = category_counts.sort("count", "category", descending=True)["category"]
    for name, categories in groups.items():
        unknown_categories = set(categories) - {CATEGORY_WILDCARD, *observed_categories}
        if unknown_categories:
            raise ClickheatError(
                f"No event has the category {min(unknown_categories)!r} of --group {name}. "
                f"Choose from the categories in the events: {format_names(observed_categories) or 'none'}."
            )


def compute_click_states(groups: CustomerGroups, items: pl.DataFrame | None, events: Events) -> pl.DataFrame:
    """Return the session's features as of each click, sorted by user and time.

    `buy` is the session's label, and `live` is true for clicks before its first purchase. A click has no row if the
    session is still too short, or is not yet in any of the `groups`.
    """
    timeline = Timeline.from_events(events)
    sessions = timeline.sessions
    last_event_indices = np.flatnonzero(np.roll(timeline.click_start_mask, -1))  # one per click
    session_indices = sessions.index_by_event[last_event_indices]
    first_event_indices = sessions.first_event[session_indices]
    click_times = timeline.time[last_event_indices]
    start_times = timeline.time[first_event_indices]
    purchase_times = sessions.purchase_time[session_indices]

    def has_occurred(event_mask: np.ndarray) -> pl.Series:
        """Return for each click whether its session has an event in `event_mask` at or before the click."""
        return pl.Series(timeline.find_first_times(event_mask)[session_indices] <= click_times)

    if groups:
        group_dtype = pl.Enum(list(groups))
        view_masks = _compute_view_masks(events, timeline, groups, items)
        group = pl.coalesce(
            pl.when(has_occurred(view_mask)).then(pl.lit(name, group_dtype)) for name, view_mask in view_masks.items()
        )
    else:
        group = pl.lit(DEFAULT_GROUP_NAME, pl.Enum([DEFAULT_GROUP_NAME]))

    optional_features = {}
    if "source" in events.table.columns:
        optional_features["source"] = _classify_session_sources(events.table["source"], timeline).gather(
            session_indices
        )
    for flag_name, event_mask in _compute_flag_masks(events, timeline).items():
        optional_features[flag_name] = has_occurred(event_mask)

    is_access_log = events.format == ACCESS_LOG_FORMAT
    page_indices = np.arange(len(timeline.time)) if is_access_log else np.cumsum(timeline.click_start_mask)
    page_counts = pl.Series(page_indices[last_event_indices] - page_indices[first_event_indices] + 1, dtype=pl.Int32)
    elapsed_seconds = pl.Series((click_times - start_times) / SECOND)

    click_keys = {
        "user": timeline.user_ids.gather(timeline.user_index[last_event_indices]),
        "start": pl.Series(start_times).cast(TIME_DTYPE),
        "session": session_indices,
    }
    click_states = pl.DataFrame(click_keys).with_columns(
        group=group,
        pages=page_counts,
        seconds=elapsed_seconds,
        seconds_per_page=elapsed_seconds / (page_counts - 1),
        **optional_features,
        buy=purchase_times != NEVER,
        live=click_times < purchase_times,
    )
    return click_states.filter(
        pl.col("pages") >= MIN_PAGE_COUNT, pl.col("seconds") >= MIN_DURATION_SECONDS, pl.col("group").is_not_null()
    )


def select_final_states(click_states: pl.DataFrame) -> pl.DataFrame:
    """Return the session table: the last row of each session in `click_states`."""
    return click_states.filter(pl.col("session").is_last_distinct()).drop("session", "live")


def _split_group_definitions(definitions: CustomerGroups | Sequence[str] | str) -> list[tuple[str, Sequence[str]]]:
    """Return the unvalidated name and categories of each group in `definitions`."""
    if isinstance(definitions, Mapping):
        return [(name, _ensure_sequence(categories)) for name, categories in definitions.items()]
    partitions = (definition.partition("=") for definition in _ensure_sequence(definitions))
    return [(name, categories.split(",")) for name, _, categories in partitions]


def _ensure_sequence(value: Sequence[str] | str) -> Sequence[str]:
    return [value] if isinstance(value, str) else value


def _count_categories(items: pl.DataFrame | None, events: Events) -> pl.DataFrame:
    return look_up_categories(events.table, items).alias("category").drop_nulls().value_counts()


def _compute_view_masks(
    events: Events, timeline: Timeline, groups: CustomerGroups, items: pl.DataFrame | None
) -> dict[str, np.ndarray]:
    """Return for each group the mask of the non-purchase events in one of its categories, in timeline order."""
    event_categories = look_up_categories(events.table, items).gather(timeline.source_row)
    non_purchase_mask = timeline.role_code != PURCHASE
    view_masks = {}
    for name, categories in groups.items():
        if CATEGORY_WILDCARD in categories:
            category_mask = event_categories.is_not_null()
        else:
            category_mask = event_categories.is_in(list(categories)).fill_null(False)
        view_masks[name] = category_mask.to_numpy() & non_purchase_mask
    return view_masks


def _compute_flag_masks(events: Events, timeline: Timeline) -> dict[str, np.ndarray]:
    """Return the event masks of the `login` and `cart` flags, omitting a flag that `events` cannot provide."""
    roles = set(events.roles.values())
    flag_masks = {}
    if "account" in events.table.columns:
        account_mask = events.table["account"].is_not_null().to_numpy()[timeline.source_row]
        flag_masks["login"] = (timeline.role_code == LOGIN) | account_mask
    elif "login" in roles:
        flag_masks["login"] = timeline.role_code == LOGIN
    if "cart" in roles:
        flag_masks["cart"] = timeline.role_code == CART
    return flag_masks


def _classify_session_sources(raw_sources: pl.Series, timeline: Timeline) -> pl.Series:
    """Return the traffic source of each session's first click.

    Non-standard values of `raw_sources`, such as "cpc" or "email", are classified like campaign tags.
    """
    sessions = timeline.sessions
    session_start_times = timeline.time[sessions.first_event][sessions.index_by_event]
    event_indices = np.flatnonzero(timeline.time == session_start_times)
    first_click_events = pl.DataFrame(
        {
            "session": sessions.index_by_event[event_indices],
            "source": raw_sources.gather(timeline.source_row[event_indices]),
        }
    )

    raw_source = pl.col("source").cast(pl.String).str.to_lowercase()
    query_string = pl.format("utm_medium={}&utm_source={}", raw_source, raw_source)
    pattern_matches = [
        pl.when(query_string.str.contains(pattern)).then(pl.lit(source_name, TRAFFIC_SOURCE_DTYPE))
        for source_name, pattern in CAMPAIGN_TAG_PATTERNS.items()
    ]
    source = pl.coalesce(raw_source.cast(TRAFFIC_SOURCE_DTYPE, strict=False), *pattern_matches)
    session_sources = first_click_events.with_columns(source=source).group_by("session").agg(pl.col("source").min())
    return session_sources.sort("session")["source"].fill_null("other")
