"""The rows of a heatmap: which event names and pages get a row, and the lookup of a row by its name.

>>> RowIndex(RowSchema(["view", "cart"], [], []).counted_row_names)["event cart"]
1
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

import numpy as np

from clickheat.core.errors import ClickheatError
from clickheat.data.ingest.roles import ROLES, normalize_event_name
from clickheat.data.timeline.timeline import NO_ROLE, STATISTICS_KEYS, Timeline

MAX_EVENT_ROWS = 40
MAX_PAGE_ROWS = 16
# An item needs both this fraction and this number of the training events to count as a page.
MIN_PAGE_EVENT_FRACTION = 0.004
MIN_PAGE_EVENT_COUNT = 200
OTHER_EVENTS_ROW = "(other events)"
CUMULATIVE_PREFIX = "so far: "


class RowIndex(dict[str, int]):
    """A mapping from each row name to its index."""

    def __init__(self, names: Iterable[str]) -> None:
        super().__init__((name, index) for index, name in enumerate(names))

    def get_indices(self, names: Iterable[str]) -> list[int]:
        """Return the index of each of the `names`."""
        return [self[name] for name in names]

    def get_indexer(self, names: Iterable[str]) -> list[int] | slice:
        """Return a NumPy indexer for `names`. Consecutive rows give a slice, which avoids a copy."""
        indices = self.get_indices(names)
        start = min(indices, default=0)
        stop = max(indices, default=-1) + 1
        return slice(start, stop) if indices == list(range(start, stop)) else indices


@dataclass(frozen=True)
class RowSchema:
    """The rows that depend on the training data.

    Event names and pages have *counted* rows, which come first in every layout. A page is a very frequent item, such as
    the cart page in an export whose items are page titles.
    """

    event_names: list[str]
    page_names: list[str]
    signal_keys: list[str]  # those of "item" and "category" that the events have; each gets signal rows
    measures: list[str] = field(default_factory=list)  # see `heatmap.measures`
    label_signal_keys: list[str] = field(default_factory=list)  # replaces `signal_keys` in the adaptive layout

    @classmethod
    def fit(
        cls,
        timeline: Timeline,
        training_events: np.ndarray | slice,
        requested_names: str | None,
        include_pages: bool,
        include_unseen: bool = False,
        is_conversion: bool = True,
    ) -> Self:
        """Select the rows from the events of `timeline` that `training_events` indexes.

        `requested_names` is the value of `--rows`. If it is given, only those event names get a row, and no page does.
        If `include_unseen` is true, event names that occur only outside `training_events` also get a row.
        Without `is_conversion`, the pages are the most frequent items, and the signals follow the task's labels.
        """
        if requested_names:
            event_names = _resolve_requested_names(requested_names, timeline.event_names)
            page_names = []
        else:
            event_names = _select_event_names(timeline, training_events, include_unseen)
            page_names = _select_pages(timeline, training_events, is_conversion) if include_pages else []
        signal_keys = [key for key in STATISTICS_KEYS if _has_ids(timeline, key, training_events)]
        if is_conversion:
            return cls(event_names, page_names, signal_keys)
        return cls(event_names, page_names, [], label_signal_keys=signal_keys)

    def to_json(self) -> dict[str, Any]:
        """Return the JSON object that is stored in model.json and layout.json."""
        return {
            "events": self.event_names,
            "pages": self.page_names,
            "keys": self.signal_keys,
            "measures": self.measures,
            "label_keys": self.label_signal_keys,
        }

    @classmethod
    def from_json(cls, json_data: dict[str, Any]) -> Self:
        """Restore an instance from the result of `to_json`."""
        return cls(
            event_names=json_data["events"],
            page_names=json_data["pages"],
            signal_keys=json_data["keys"],
            measures=json_data.get("measures", []),  # version 0.1.0 did not store this key
            label_signal_keys=json_data.get("label_keys", []),  # nor did 0.2.0 store this one
        )

    @cached_property
    def counted_row_names(self) -> list[str]:
        """The names of the counted rows. The prefixes prevent collisions, as between the event and the row `value`."""
        event_rows = [f"event {name}" for name in self.event_names]
        page_rows = [f"page {name}" for name in self.page_names]
        return event_rows + page_rows

    @cached_property
    def cumulative_row_names(self) -> list[str]:
        """The names of the rows that hold the cumulative sums of the counted rows."""
        return [CUMULATIVE_PREFIX + name for name in self.counted_row_names]

    def format_label(self, row_name: str) -> str:
        """Return the display label for `row_name`."""
        if row_name.startswith(CUMULATIVE_PREFIX):
            counted_row_name = row_name.removeprefix(CUMULATIVE_PREFIX)
            return f"{self.format_label(counted_row_name)} so far"
        return row_name.removeprefix("event ")

    def map_events_to_rows(self, timeline: Timeline) -> np.ndarray:
        """Return the row index of each event in `timeline`, or -1 if it has none.

        An event whose name has no row falls back to the overflow row of its role, and then to OTHER_EVENTS_ROW.
        """
        fallback_row = self._find_event_row(OTHER_EVENTS_ROW, default=-1)
        role_codes = (*range(len(ROLES)), NO_ROLE)  # NO_ROLE is -1, so it indexes the last entry
        row_by_role = [self._find_event_row(_format_overflow_row(code), fallback_row) for code in role_codes]
        row_by_name = [self._find_event_row(name, default=-1) for name in timeline.event_names]
        name_rows = np.array(row_by_name, np.int16)[timeline.event_code]
        role_rows = np.array(row_by_role, np.int16)[timeline.role_code]
        return np.where(name_rows >= 0, name_rows, role_rows)

    def map_pages_to_rows(self, timeline: Timeline) -> np.ndarray:
        """Return the row index of the page of each event in `timeline`, or -1 if its item is not a page."""
        row_by_item = np.full(len(timeline.item_ids) + 1, -1, np.int16)  # the last entry is for item code -1
        if self.page_names:
            row_by_page = {name: row for row, name in enumerate(self.page_names, start=len(self.event_names))}
            row_by_item[:-1] = [row_by_page.get(item_id, -1) for item_id in timeline.item_ids.to_list()]
        return row_by_item[timeline.item_code]

    @cached_property
    def _row_by_normalized_name(self) -> dict[str, int]:
        return {normalize_event_name(name): row for row, name in enumerate(self.event_names)}

    def _find_event_row(self, event_name: str, default: int) -> int:
        return self._row_by_normalized_name.get(normalize_event_name(event_name), default)


def _format_overflow_row(role_code: int) -> str:
    """Return the name of the row that counts the events with `role_code` whose names have no row."""
    return OTHER_EVENTS_ROW if role_code == NO_ROLE else f"(other {ROLES[role_code]} events)"


def _has_ids(timeline: Timeline, key: str, training_events: np.ndarray | slice) -> bool:
    _, id_codes = timeline.get_ids_and_codes(key)
    return id_codes[training_events].max(initial=-1) >= 0


def _resolve_requested_names(requested_names: str, event_names: list[str]) -> list[str]:
    """Return the distinct `event_names` that the comma-separated `requested_names` refer to."""
    name_by_key = {normalize_event_name(name): name for name in event_names}
    resolved_names = []
    for requested_name in map(str.strip, requested_names.split(",")):
        key = normalize_event_name(requested_name)
        if key not in name_by_key:
            choices = ", ".join(event_names[:MAX_EVENT_ROWS])
            raise ClickheatError(f"--rows contains the unknown event {requested_name!r}. Choose from: {choices}.")
        resolved_names.append(name_by_key[key])
    return list(dict.fromkeys(resolved_names))


def _select_event_names(timeline: Timeline, training_events: np.ndarray | slice, include_unseen: bool) -> list[str]:
    """Return the event names that get a row, followed by any overflow rows.

    If there are more than MAX_EVENT_ROWS names, those with a role take priority, and then the most frequent. The
    remaining names are counted in one overflow row per role.
    """
    names = timeline.event_names
    event_counts = np.bincount(timeline.event_code[training_events], minlength=len(names))
    candidate_codes = np.arange(len(names)) if include_unseen else np.flatnonzero(event_counts)
    if len(candidate_codes) <= MAX_EVENT_ROWS:
        return [names[code] for code in candidate_codes]

    role_by_code = np.full(len(names), NO_ROLE)
    role_by_code[timeline.event_code] = timeline.role_code
    priority_order = np.lexsort((-event_counts[candidate_codes], role_by_code[candidate_codes] == NO_ROLE))
    ranked_codes = candidate_codes[priority_order]
    selected_names = [names[code] for code in sorted(ranked_codes[:MAX_EVENT_ROWS])]
    overflow_roles = np.unique(role_by_code[ranked_codes[MAX_EVENT_ROWS:]])[::-1]
    return selected_names + [_format_overflow_row(role_code) for role_code in overflow_roles]


def _select_pages(timeline: Timeline, training_events: np.ndarray | slice, is_conversion: bool) -> list[str]:
    """Return the most frequent items or, with `is_conversion`, those frequent items that best indicate a purchase.

    Such an item's number of events before a purchase deviates most from its expected value.
    """
    sessions = timeline.sessions
    purchase_time = sessions.purchase_time[sessions.index_by_event]
    training_end = timeline.time[training_events].max(initial=0)
    precedes_purchase = (timeline.time < purchase_time) & (purchase_time <= training_end)
    precedes_purchase = precedes_purchase[training_events]

    shifted_codes = timeline.item_code[training_events] + 1  # bin 0 collects the events without an item
    bin_count = len(timeline.item_ids) + 1
    event_counts = np.bincount(shifted_codes, minlength=bin_count)[1:]
    observed_counts = np.bincount(shifted_codes, precedes_purchase, minlength=bin_count)[1:]

    total_count = len(shifted_codes)
    min_event_count = max(MIN_PAGE_EVENT_FRACTION * total_count, MIN_PAGE_EVENT_COUNT)
    candidate_codes = np.flatnonzero(event_counts >= min_event_count)
    expected_counts = event_counts[candidate_codes] * precedes_purchase.sum() / max(total_count, 1)
    z_scores = np.abs(observed_counts[candidate_codes] - expected_counts) / np.sqrt(expected_counts + 1)
    priority = z_scores if is_conversion else event_counts[candidate_codes]
    page_codes = candidate_codes[np.argsort(-priority, kind="stable")[:MAX_PAGE_ROWS]]
    return timeline.item_ids.gather(np.sort(page_codes)).to_list()
