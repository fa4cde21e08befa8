"""Signals: statistics of an event's item and category over the days before the event.

A signal is positive, or 0 if it is unknown. Each key ("item" or "category") has a visit count, then its frequencies,
then its lifts. Category signals matter when most items are too rare to have reliable statistics.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from clickheat.core.kernels import compile_kernel
from clickheat.data.timeline import item_labels
from clickheat.data.timeline.days import to_local_day
from clickheat.data.timeline.item_counts import COUNT_COLUMNS, IndexedCounts, accumulate_counts
from clickheat.data.timeline.item_stats import ItemStats
from clickheat.data.timeline.timeline import STATISTICS_KEYS, Timeline

# Window lengths, in the day slots of `ItemStats.get_slots`.
LAST_DAY = 1
SHORT_WINDOW = 6
LONG_WINDOW = 60
WINDOWS = (LAST_DAY, SHORT_WINDOW, LONG_WINDOW)

MAX_VISIT_COUNT = 200  # the visit count tells a model how reliable the rates are; above this value they all are
CACHE_SIZE = 65_521  # a prime number of (id, day slot) pairs whose signals can be reused


class WindowedCount(NamedTuple):
    """The sum of one of the COUNT_COLUMNS over one of the WINDOWS."""

    column: str
    window: int = LONG_WINDOW

    @property
    def sum_index(self) -> int:
        """The index of this sum in the output of `_compute_window_sums`."""
        return WINDOWS.index(self.window) * len(COUNT_COLUMNS) + COUNT_COLUMNS.index(self.column)


class LiftDefinition(NamedTuple):
    """An id's rate, `numerator` per `denominator`, divided by the global rate.

    Unlike the rate, this ratio does not drift with the season. `prior_count` is added to the observed and to the
    expected numerator, which shrinks the lift of a rare id towards 1.
    """

    numerator: WindowedCount
    denominator: WindowedCount
    prior_count: int


VISITS = WindowedCount("visits")
# A frequency is an id's count divided by the global number of visits in the same window.
FREQUENCIES = {
    "item": {
        "popularity, last day": WindowedCount("visits", LAST_DAY),
        "popularity": WindowedCount("visits", SHORT_WINDOW),
        "carts": WindowedCount("carts", SHORT_WINDOW),
        "purchases": WindowedCount("purchases"),
    },
    "category": {"popularity": VISITS},
}
LIFTS = {
    "item": {
        "surge": LiftDefinition(WindowedCount("visits", SHORT_WINDOW), VISITS, prior_count=1),
        "trendiness": LiftDefinition(
            WindowedCount("actions_bought", SHORT_WINDOW), WindowedCount("actions", SHORT_WINDOW), prior_count=1
        ),
        "conversion": LiftDefinition(WindowedCount("visits_bought"), VISITS, prior_count=1),
        "leads to carts": LiftDefinition(WindowedCount("visits_carted"), VISITS, prior_count=1),
        "cart rate": LiftDefinition(WindowedCount("carts"), VISITS, prior_count=1),
        "purchase rate": LiftDefinition(WindowedCount("purchases"), VISITS, prior_count=1),
        "carts that buy": LiftDefinition(WindowedCount("carts_bought"), WindowedCount("carts"), prior_count=1),
        "bounce rate": LiftDefinition(WindowedCount("bounces"), VISITS, prior_count=3),
        "exit rate": LiftDefinition(WindowedCount("exits"), VISITS, prior_count=3),
        "repeat views": LiftDefinition(WindowedCount("events"), VISITS, prior_count=5),
    },
    "category": {
        "conversion": LiftDefinition(WindowedCount("visits_bought"), VISITS, prior_count=3),
        "cart rate": LiftDefinition(WindowedCount("carts"), VISITS, prior_count=2),
        "purchase rate": LiftDefinition(WindowedCount("purchases"), VISITS, prior_count=2),
    },
}
SIGNAL_NAMES = {
    key: [f"{key} {name}" for name in ("visits", *FREQUENCIES[key], *LIFTS[key])] for key in STATISTICS_KEYS
}


def _build_frequency_table(key: str) -> np.ndarray:
    """Return the FREQUENCIES of `key` for the kernel, as rows of (numerator index, denominator index)."""
    counts = FREQUENCIES[key].values()
    return np.array([(count.sum_index, WindowedCount("visits", count.window).sum_index) for count in counts])


def _build_lift_table(key: str) -> np.ndarray:
    """Return the LIFTS of `key` for the kernel, as rows of (numerator index, denominator index, prior count)."""
    lifts = LIFTS[key].values()
    return np.array([(lift.numerator.sum_index, lift.denominator.sum_index, lift.prior_count) for lift in lifts])


_VISITS_INDEX = VISITS.sum_index
_FREQUENCY_TABLES = {key: _build_frequency_table(key) for key in STATISTICS_KEYS}
_LIFT_TABLES = {key: _build_lift_table(key) for key in STATISTICS_KEYS}


def list_signal_names(keys: Sequence[str]) -> list[str]:
    """Return the row names of the signals for `keys`, each of which is "item" or "category"."""
    return [name for key in keys for name in SIGNAL_NAMES[key]]


def list_label_signal_names(keys: Sequence[str]) -> list[str]:
    """Return the row names of the label signals for `keys`. See `ItemLabelCounts`."""
    return [f"{key} {name}" for key in keys for name in item_labels.SIGNAL_NAMES]


def compute_label_signals(timeline: Timeline, stats: ItemStats | None, keys: Sequence[str]) -> np.ndarray:
    """Return a float32 array of (events, label signals). All signals are 0 if `stats` has no label counts."""
    if stats is None or stats.label_counts is None:
        return np.zeros((len(timeline.time), len(list_label_signal_names(keys))), np.float32)
    return np.hstack([stats.label_counts.compute_signals(timeline, key) for key in keys])


def compute_signals(timeline: Timeline, stats: ItemStats | None, keys: Sequence[str]) -> np.ndarray:
    """Return a float32 array of (events, signals), computed from the days before each event of `timeline`.

    All signals are 0 if `stats` is None.
    """
    signals = np.zeros((len(timeline.time), len(list_signal_names(keys))), np.float32)
    if stats is None or not signals.size:
        return signals
    day_slots = stats.get_slots(to_local_day(timeline.time, timeline.timezone))
    first_column = 0
    for key in keys:
        ids, id_codes = timeline.get_ids_and_codes(key)
        _fill_signals(
            stats.counts_by_id[key],
            stats.global_counts[key],
            stats.encode_ids(key, ids),
            id_codes,
            day_slots,
            _FREQUENCY_TABLES[key],
            _LIFT_TABLES[key],
            signals,
            first_column,
        )
        first_column += len(SIGNAL_NAMES[key])
    return signals


@compile_kernel(_nrt=False)
def _compute_window_sums(counts: IndexedCounts, id_code: int, day_slot: int, out: np.ndarray) -> None:
    """Write the sums of the COUNT_COLUMNS over each of the WINDOWS before `day_slot` into `out`.

    All sums are 0 if `id_code` is -1.
    """
    column_count = len(COUNT_COLUMNS)
    end_slot = day_slot
    for window_index, window in enumerate(WINDOWS):
        # The windows are nested, so each one starts from the sums of the previous one.
        start = window_index * column_count
        stop = start + column_count
        for sum_index in range(start, stop):
            out[sum_index] = out[sum_index - column_count] if window_index else 0
        accumulate_counts(counts, id_code, day_slot - window, end_slot, out[start:stop])
        end_slot = day_slot - window


@compile_kernel(error_model="numpy")
def _fill_signals(
    counts_by_id: IndexedCounts,
    global_counts: IndexedCounts,
    stats_codes: np.ndarray,
    id_codes: np.ndarray,
    day_slots: np.ndarray,
    frequency_table: np.ndarray,
    lift_table: np.ndarray,
    out: np.ndarray,
    first_column: int,
) -> None:
    """Write the signals of one key into the columns of `out` from `first_column` on.

    `id_codes` and `day_slots` have one entry per event. `stats_codes` maps an id code to its code in `counts_by_id`.
    """
    first_frequency_column = first_column + 1
    first_lift_column = first_frequency_column + len(frequency_table)
    end_column = first_lift_column + len(lift_table)
    sum_count = len(WINDOWS) * len(COUNT_COLUMNS)

    first_slot = day_slots.min()
    slot_count = day_slots.max() + 1 - first_slot
    integer_global_sums = np.empty((slot_count, sum_count), np.uint32)
    for slot_offset in range(slot_count):
        _compute_window_sums(global_counts, 0, first_slot + slot_offset, integer_global_sums[slot_offset])
    global_sums = integer_global_sums.astype(np.float32)

    integer_id_sums = np.empty(sum_count, np.uint32)
    id_sums = np.empty(sum_count, np.float32)
    # A direct-mapped cache from (id, day slot) to an earlier event that has the same signals.
    cache = np.full(min(len(day_slots), CACHE_SIZE), -1, np.int32)
    for event_index, id_code in enumerate(id_codes):
        if id_code < 0:
            continue
        day_slot = day_slots[event_index]
        cache_index = (np.int64(id_code) * slot_count + day_slot) % len(cache)
        cached_event = cache[cache_index]
        if cached_event >= 0 and id_codes[cached_event] == id_code and day_slots[cached_event] == day_slot:
            for column in range(first_column, end_column):
                out[event_index, column] = out[cached_event, column]
            continue
        cache[cache_index] = event_index

        _compute_window_sums(counts_by_id, stats_codes[id_code], day_slot, integer_id_sums)
        for sum_index, window_sum in enumerate(integer_id_sums):
            id_sums[sum_index] = window_sum
        slot_offset = day_slot - first_slot
        out[event_index, first_column] = min(id_sums[_VISITS_INDEX], MAX_VISIT_COUNT)
        for frequency_index in range(len(frequency_table)):
            id_count = id_sums[frequency_table[frequency_index, 0]]
            global_visit_count = global_sums[slot_offset, frequency_table[frequency_index, 1]]
            out[event_index, first_frequency_column + frequency_index] = id_count / (global_visit_count + 1)
        for lift_index in range(len(lift_table)):
            numerator_index = lift_table[lift_index, 0]
            denominator_index = lift_table[lift_index, 1]
            prior_count = lift_table[lift_index, 2]
            global_numerator = global_sums[slot_offset, numerator_index]
            global_denominator = global_sums[slot_offset, denominator_index]
            expected_count = id_sums[denominator_index] * global_numerator / (global_denominator + 1)
            lift = (id_sums[numerator_index] + prior_count) / (expected_count + prior_count)
            out[event_index, first_lift_column + lift_index] = lift
