"""Events as arrays that are sorted by user and time, and divided into sessions.

Events with the same user and time form one *click*. No result depends on the order of the events within a click.
"""

import unicodedata
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
import polars as pl

from clickheat.core.kernels import compile_kernel
from clickheat.data.ingest.events import MAX_VALUE as MAX_VALUE
from clickheat.data.ingest.events import SESSION_TIMEOUT, Events
from clickheat.data.ingest.plan import has_latest_rules
from clickheat.data.ingest.roles import ROLES
from clickheat.data.timeline.days import DataPeriod, count_daily_volume
from clickheat.data.timeline.factorization import factorize, find_indices, sort_by_group

NEVER = np.iinfo(np.int64).max  # the time of an event that does not occur
STATISTICS_KEYS = ("item", "category")  # the columns for which item statistics are computed

# Role codes
VIEW = ROLES.index("view")
CART = ROLES.index("cart")
WISHLIST = ROLES.index("wishlist")
CHECKOUT = ROLES.index("checkout")
PURCHASE = ROLES.index("purchase")
LOGIN = ROLES.index("login")
REVIEW = ROLES.index("review")
NO_ROLE = -1


class Sessions(NamedTuple):
    """Sequences of one user's events with no pause longer than SESSION_TIMEOUT."""

    index_by_event: np.ndarray  # the session of each event; the other arrays have one entry per session
    first_event: np.ndarray  # index of the first event
    last_event: np.ndarray  # index of the last event
    purchase_time: np.ndarray  # time of the first purchase, or NEVER


class MomentWindows(NamedTuple):
    """For each moment, the range `begin:end` of the events in a Timeline that a model may read."""

    user_index: np.ndarray
    cutoff_time: np.ndarray
    begin: np.ndarray
    end: np.ndarray

    def take_rows(self, rows: np.ndarray | slice) -> MomentWindows:
        """Return the windows that `rows` selects, as contiguous arrays."""
        return MomentWindows(*(np.ascontiguousarray(array[rows]) for array in self))


@dataclass(frozen=True, kw_only=True)
class Timeline:
    """Events as sorted arrays. Users, items, categories and event names are encoded as integers from 0."""

    user_ids: pl.Series  # indexed by user index
    user_offsets: np.ndarray  # the events of user u are user_offsets[u]:user_offsets[u + 1]
    item_ids: pl.Series  # indexed by item code
    category_ids: pl.Series  # indexed by category code
    event_names: list[str]  # indexed by event code
    timezone: str
    global_daily_volume: pl.DataFrame | None = None  # of all users, if the timeline has only a subset
    source_table: pl.DataFrame  # the table of the Events
    # One entry per event:
    source_row: np.ndarray  # the row in `source_table`
    time: np.ndarray  # microseconds since 1970
    event_code: np.ndarray
    role_code: np.ndarray  # index into ROLES, or NO_ROLE
    item_code: np.ndarray  # -1 if missing
    category_code: np.ndarray  # -1 if missing
    value: np.ndarray  # NaN if missing
    multiplicity: np.ndarray  # the number of events that the row stands for, which is 1 without --count

    category_labels: dict[str, str] = field(default_factory=dict)  # category id -> its spelling in the export
    unfiltered: Timeline | None = None  # the same users before `exclude_names`, from whose events labels are computed

    @classmethod
    def from_events(cls, events: Events, user_ids: pl.Series | None = None) -> Self:
        """Sort `events`. Given distinct `user_ids`, keep only their events, and index the users in that order."""
        table = events.table
        if user_ids is None:
            user_ids, user_index = factorize(table["user"])
        else:
            user_index = find_indices(table["user"], user_ids)
        time = table["time"].to_physical().to_numpy()
        user_offsets, source_row = sort_by_group(user_index, time, len(user_ids))

        event_code = table["event"].to_physical().to_numpy()[source_row].astype(np.int32)
        role_codes = encode_roles([events.roles.get(name) for name in events.event_names])
        item_ids, item_code = _factorize_column(table, "item", source_row)
        category_ids, category_code = _factorize_column(table, "category", source_row)
        category_labels: dict[str, str] = {}
        if has_latest_rules(events.plan):
            category_ids, category_code, category_labels = _merge_category_variants(category_ids, category_code)
        if "value" in table.columns:
            value = table["value"].cast(pl.Float32).to_numpy()[source_row]
        else:
            value = np.full(len(source_row), np.nan, np.float32)
        if events.plan.get("count") and "count" in table.columns:
            count = table["count"].to_numpy()[source_row]
        else:
            count = np.ones(len(source_row), np.int32)
        return cls(
            source_table=table,
            multiplicity=count,
            user_ids=user_ids,
            user_offsets=user_offsets,
            item_ids=item_ids,
            category_ids=category_ids,
            category_labels=category_labels,
            event_names=events.event_names,
            timezone=events.timezone,
            source_row=source_row,
            time=time[source_row],
            event_code=event_code,
            role_code=role_codes[event_code],
            item_code=item_code,
            category_code=category_code,
            value=value,
        )

    def get_ids_and_codes(self, key: str) -> tuple[pl.Series, np.ndarray]:
        """Return the distinct ids and each event's code for `key`, which is one of STATISTICS_KEYS."""
        if key == "item":
            return self.item_ids, self.item_code
        return self.category_ids, self.category_code

    def take_events(self, event_indices: np.ndarray, user_ids: pl.Series, user_offsets: np.ndarray) -> Self:
        """Return a timeline of the events at `event_indices`, assigned to `user_ids` by `user_offsets`."""
        return replace(
            self,
            user_ids=user_ids,
            user_offsets=user_offsets,
            unfiltered=None,
            source_row=self.source_row[event_indices],
            time=self.time[event_indices],
            event_code=self.event_code[event_indices],
            role_code=self.role_code[event_indices],
            item_code=self.item_code[event_indices],
            category_code=self.category_code[event_indices],
            value=self.value[event_indices],
            multiplicity=self.multiplicity[event_indices],
        )

    def add_users(self, user_ids: pl.Series) -> Self:
        """Return a timeline that also has those of the distinct `user_ids` that have no events, after the others."""
        new_ids = user_ids.filter(find_indices(user_ids, self.user_ids) < 0)
        user_offsets = np.pad(self.user_offsets, (0, len(new_ids)), "edge")
        return replace(self, user_ids=pl.concat([self.user_ids, new_ids]), user_offsets=user_offsets)

    def filter_events(self, event_mask: np.ndarray) -> Self:
        """Return a timeline with the same users and only the events in `event_mask`."""
        event_indices = np.flatnonzero(event_mask)
        return self.take_events(event_indices, self.user_ids, np.searchsorted(event_indices, self.user_offsets))

    def exclude_names(self, event_names: list[str]) -> Self:
        """Return a timeline without the events called `event_names`, which models must not read but labels may."""
        is_excluded = np.isin(self.event_names, event_names)
        if not is_excluded.any():
            return self
        timeline = self.filter_events(~is_excluded[self.event_code])
        return replace(timeline, unfiltered=self.unfiltered or self)

    @cached_property
    def daily_volume(self) -> pl.DataFrame:
        """The `count_daily_volume` table of all users."""
        if self.global_daily_volume is not None:
            return self.global_daily_volume
        return count_daily_volume(pl.Series(self.time))

    @cached_property
    def period(self) -> DataPeriod:
        return DataPeriod.from_daily_volume(self.daily_volume)

    @property
    def end_time(self) -> int:
        """The time of the last event, ignoring outliers from wrong clocks."""
        return self.period.end

    @property
    def duration(self) -> int:
        """The length of the data period in microseconds."""
        return self.period.end - self.period.start

    @cached_property
    def user_index(self) -> np.ndarray:
        """The user index of each event."""
        user_count = len(self.user_offsets) - 1
        return np.repeat(np.arange(user_count, dtype=np.int32), np.diff(self.user_offsets))

    @cached_property
    def sessions(self) -> Sessions:
        start_mask = np.ones(len(self.time), bool)
        start_mask[1:] = (np.diff(self.time) > SESSION_TIMEOUT) | (np.diff(self.user_index) != 0)
        first_event = np.flatnonzero(start_mask)
        last_event = np.append(first_event, len(start_mask))[1:] - 1
        index_by_event = np.cumsum(start_mask, dtype=np.int32) - 1
        purchase_time = self._compute_min_times(self.role_code == PURCHASE, index_by_event, len(first_event))
        return Sessions(index_by_event, first_event, last_event, purchase_time)

    def find_first_times(self, event_mask: np.ndarray) -> np.ndarray:
        """Return for each session the time of its first event in `event_mask`, or NEVER."""
        return self._compute_min_times(event_mask, self.sessions.index_by_event, len(self.sessions.first_event))

    def _compute_min_times(self, event_mask: np.ndarray, session_index: np.ndarray, session_count: int) -> np.ndarray:
        min_times = np.full(session_count, NEVER)
        np.minimum.at(min_times, session_index[event_mask], self.time[event_mask])
        return min_times

    @cached_property
    def click_start_mask(self) -> np.ndarray:
        """Whether each event is the first of its click."""
        return (np.diff(self.time, prepend=0) != 0) | (np.diff(self.user_index, prepend=-1) != 0)

    @cached_property
    def has_purchase(self) -> np.ndarray:
        """Whether each user has a purchase."""
        return np.bincount(self.user_index[self.role_code == PURCHASE], minlength=len(self.user_ids)) > 0

    def locate_windows(
        self, user_index: np.ndarray, cutoff_time: np.ndarray, history_us: int, max_events: int = NEVER
    ) -> MomentWindows:
        """Find the events of each moment's user in the interval `(cutoff_time - history_us, cutoff_time]`.

        A window keeps its latest `max_events` events, extended so that no click is split. A `user_index` of -1 denotes
        a user who is not in the timeline, and gives an empty window.
        """
        user_index = np.array(user_index, np.int32)
        cutoff_time = np.array(cutoff_time, np.int64)
        begin, end = _find_window_bounds(self.user_offsets, self.time, user_index, cutoff_time, history_us, max_events)
        return MomentWindows(user_index, cutoff_time, begin, end)


def encode_roles(roles: list[str | None]) -> np.ndarray:
    """Return the role code of each of `roles`, which is NO_ROLE for None."""
    return np.array([ROLES.index(role) if role else NO_ROLE for role in roles], np.int8)


def normalize_category(category: str) -> str:
    """Return the id that `category` shares with its variants in case, outer whitespace and Unicode composition."""
    return unicodedata.normalize("NFC", category.strip()).lower()


def _merge_category_variants(categories: pl.Series, codes: np.ndarray) -> tuple[pl.Series, np.ndarray, dict[str, str]]:
    """Return the distinct normalized `categories`, the `codes` that index them, and a spelling of each for display."""
    if categories.is_empty():
        return categories, codes, {}
    spellings = categories.to_list()
    normalized_ids = [normalize_category(spelling) for spelling in spellings]
    category_ids, code_by_old_code = factorize(pl.Series(categories.name, normalized_ids))
    merged_codes = np.append(code_by_old_code, np.int32(-1))[codes]  # the last entry maps -1 to itself
    return category_ids, merged_codes, dict(zip(normalized_ids, spellings, strict=True))


def _factorize_column(table: pl.DataFrame, column: str, rows: np.ndarray) -> tuple[pl.Series, np.ndarray]:
    """Return the distinct values of `column` in `rows`, and the code of each row. An absent column gives -1."""
    if column not in table.columns:
        return pl.Series(dtype=pl.String), np.full(len(rows), -1, np.int32)
    if len(rows) < len(table):
        return factorize(table[column].gather(rows))
    distinct_ids, codes = factorize(table[column])
    return distinct_ids, codes[rows]  # reordering integers is faster than reordering strings


@compile_kernel()
def find_upper_bound(values: np.ndarray, low: int, high: int, limit: int) -> int:
    """Return the first index in `low:high` at which the sorted `values` exceed `limit`, or `high` if none does."""
    while low < high:
        middle = (low + high) // 2
        if values[middle] <= limit:
            low = middle + 1
        else:
            high = middle
    return low


@compile_kernel()
def _find_window_bounds(
    user_offsets: np.ndarray,
    times: np.ndarray,
    user_indices: np.ndarray,
    cutoff_times: np.ndarray,
    history_us: int,
    max_events: int,
) -> tuple[np.ndarray, np.ndarray]:
    begins = np.empty(len(cutoff_times), np.int64)
    ends = np.empty(len(cutoff_times), np.int64)
    for moment_index, user_index in enumerate(user_indices):
        cutoff_time = cutoff_times[moment_index]
        # For user -1, the search range runs from the last offset to the first, so it is empty.
        end = find_upper_bound(times, user_offsets[user_index], user_offsets[user_index + 1], cutoff_time)
        begin = find_upper_bound(times, user_offsets[user_index], end, cutoff_time - history_us)
        if end - begin > max_events:
            begin = find_upper_bound(times, begin, end, times[end - max_events] - 1)
        begins[moment_index] = begin
        ends[moment_index] = end
    return begins, ends
