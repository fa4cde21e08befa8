"""Compare an attribute with statistics of the events of its user or item, to find one that was computed afterwards.

The attribute is read at each entity's first moment. A valid one may resemble a statistic up to that moment, or the
propensity behind it. One that was exported afterwards reproduces the final statistic, including its sampling noise.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import polars as pl

from clickheat.core.durations import DAY
from clickheat.data.ingest.privacy import quote_value
from clickheat.data.timeline.timeline import NEVER
from clickheat.data.validation.thresholds import MAX_RESIDUAL_RATIO, MIN_DOMINANT_FRACTION
from clickheat.dataset.attributes import get_id_codes
from clickheat.dataset.examples import Examples
from clickheat.dataset.leakage import MAX_LAST_VISIT_CORRELATION, MIN_CLASS_COUNT, MIN_RETURNING_USER_COUNT

MAX_TOTAL_CORRELATION = 0.9  # with a final total; a column below it is not examined further
MAX_UNEXPLAINED_RATIO = 0.5  # of 1 - correlation for the final total to that which a valid explanation leaves
MAX_COUNTED_NAMES = 16  # the most frequent event names have totals of their own
MIN_GROUP_FRACTION = 0.1  # of the users, for a category whose users have all left
MIN_ENTITY_COUNT = 30  # with a nonzero total
CELLS_PER_ENTITY = 4  # its events up to its first moment or after it, on even or odd days


class Totals(NamedTuple):
    """The sums of one quantity for each entity."""

    final: np.ndarray
    past: np.ndarray  # up to the first moment
    even_days: np.ndarray
    odd_days: np.ndarray


@dataclass(frozen=True)
class EntityHistories:
    """Statistics of the events of each user or item that has a moment: up to its first moment, and up to their end."""

    examples: Examples
    key: str  # "user" or "item"

    def has_departed_group(self, group_indices: np.ndarray) -> bool:
        """Return whether a large group has no events near the end, although some were as recent as others at first."""
        groups = group_indices[self._first_moments]
        past_times, final_times = self._last_times
        has_event = past_times > 0
        min_group_size = max(MIN_GROUP_FRACTION * has_event.sum(), MIN_RETURNING_USER_COUNT)
        for group_index in np.flatnonzero(np.bincount(groups[has_event]) >= min_group_size):
            member_mask = has_event & (groups == group_index)
            other_mask = has_event & ~member_mask
            if other_mask.sum() < min_group_size:
                continue
            past_count = np.count_nonzero(past_times[member_mask] >= np.median(past_times[other_mask]))
            final_count = np.count_nonzero(final_times[member_mask] >= np.median(final_times[other_mask]))
            max_count = min((1 - MIN_DOMINANT_FRACTION) * member_mask.sum(), MAX_RESIDUAL_RATIO * past_count)
            if past_count >= MIN_CLASS_COUNT and final_count <= max_count:
                return True
        return False

    def find_reproduced_statistic(self, codes: np.ndarray) -> str | None:
        """Return the name of a final statistic that the numeric `codes`, one per moment, reproduce, or else None."""
        if self.key == "user" and np.array_equal(*self._last_times):  # the events end at the moments
            return None
        codes = codes[self._first_moments]
        has_code = ~np.isnan(codes)
        if has_code.sum() < MIN_RETURNING_USER_COUNT:
            return None
        for name, totals in self._totals.items():
            # Zeros are omitted, since any attribute of paying users would correlate with the payments through them.
            entity_mask = has_code & (totals.final != 0)
            if entity_mask.sum() >= MIN_ENTITY_COUNT and self._reproduces_totals(codes, totals, entity_mask):
                return name
        if self.key == "user" and self._correlate_with_last_time(codes, has_code) > MAX_LAST_VISIT_CORRELATION:
            return "last event time"
        return None

    def _reproduces_totals(self, codes: np.ndarray, totals: Totals, entity_mask: np.ndarray) -> bool:
        """Return whether `codes` match the final `totals` much better than a valid attribute could."""
        code_ranks = _compute_ranks(codes[entity_mask])
        sorted_ranks = np.sort(code_ranks)

        def encode_values(values: np.ndarray) -> np.ndarray:  # returns the code at the same quantile
            return sorted_ranks[_compute_ranks(values[entity_mask])]

        final_correlation = _correlate(code_ranks, encode_values(totals.final))
        if final_correlation < MAX_TOTAL_CORRELATION:
            return False
        half_correlation = _correlate(encode_values(totals.even_days), encode_values(totals.odd_days))
        reliability = 2 * half_correlation / (1 + half_correlation) if half_correlation > 0 else 0  # Spearman-Brown
        valid_correlation = max(
            _correlate(code_ranks, encode_values(totals.past)),
            _correlate(code_ranks, encode_values(self._mean_values)),  # as for the price of a plan
            np.sqrt(reliability),  # the limit for a propensity
        )
        return bool(1 - final_correlation < MAX_UNEXPLAINED_RATIO * (1 - valid_correlation))

    def _correlate_with_last_time(self, codes: np.ndarray, has_code: np.ndarray) -> float:
        """Return the partial correlation with the final event time, given the times known at the first moment."""
        past_times, final_times = (times[has_code] for times in self._last_times)
        if np.count_nonzero(final_times > past_times) < MIN_RETURNING_USER_COUNT:
            return 0.0
        moment_times = self.examples.windows.cutoff_time[self._first_moments][has_code]
        controls = np.column_stack([_standardize_ranks(past_times), _standardize_ranks(moment_times)])
        variables = np.column_stack([_standardize_ranks(codes[has_code]), _standardize_ranks(final_times)])
        residuals = variables - controls @ np.linalg.lstsq(controls, variables)[0]
        if residuals.var(axis=0).min() < 1 - MIN_DOMINANT_FRACTION:  # only rounding and ties remain
            return 0.0
        return abs(_correlate(*residuals.T))

    @cached_property
    def _moment_entities(self) -> np.ndarray:
        """The user index or item code of each moment, or -1."""
        id_codes = get_id_codes(self.key, self.examples.timeline, self.examples.windows)
        return id_codes.cast(pl.Int64).fill_null(-1).to_numpy()

    @cached_property
    def _first_moments(self) -> np.ndarray:
        """The index of each entity's first moment."""
        time_order = np.argsort(self.examples.windows.cutoff_time, kind="stable")
        entity_codes, first_indices = np.unique(self._moment_entities[time_order], return_index=True)
        return time_order[first_indices[entity_codes >= 0]]

    @cached_property
    def _event_cells(self) -> np.ndarray:
        """For each event, its cell in an array of (entities + 1, 2, 2): by entity, period and parity of its day.

        The entities are in the order of `_first_moments`, and are followed by one entry for all others.
        """
        timeline = self.examples.timeline
        ids = timeline.user_ids if self.key == "user" else timeline.item_ids
        index_by_code = np.full(len(ids) + 1, len(self._first_moments))  # the last entry is for the code -1
        index_by_code[self._moment_entities[self._first_moments]] = np.arange(len(self._first_moments))
        entity_indices = index_by_code[timeline.user_index if self.key == "user" else timeline.item_code]
        first_times = np.append(self.examples.windows.cutoff_time[self._first_moments], NEVER)
        is_later = timeline.time > first_times[entity_indices]
        return CELLS_PER_ENTITY * entity_indices + 2 * is_later + timeline.time // DAY % 2

    @cached_property
    def _last_times(self) -> tuple[np.ndarray, np.ndarray]:
        """The time of each user's last event up to their first moment, and of their last one. It is 0 without one."""
        timeline = self.examples.timeline
        windows = self.examples.windows.take_rows(self._first_moments)
        user_begin = timeline.user_offsets[windows.user_index]
        user_end = timeline.user_offsets[windows.user_index + 1]
        past_times = timeline.time[windows.end - 1] * (windows.end > user_begin)
        return past_times, timeline.time[user_end - 1] * (user_end > user_begin)

    @cached_property
    def _mean_values(self) -> np.ndarray:
        """The mean value of each entity's events that have one, or 0."""
        values = self.examples.timeline.value
        has_value = np.isfinite(values)
        entity_indices = self._event_cells[has_value] // CELLS_PER_ENTITY
        size = len(self._first_moments) + 1
        sums = np.bincount(entity_indices, values[has_value], size)
        return (sums / np.maximum(np.bincount(entity_indices, minlength=size), 1))[:-1].astype(np.float32)

    @cached_property
    def _totals(self) -> dict[str, Totals]:
        """The totals that change after the first moments, by their name in messages."""
        timeline = self.examples.timeline
        cell_count = CELLS_PER_ENTITY * (len(self._first_moments) + 1)
        starts_day = np.diff(timeline.time // DAY, prepend=0) != 0
        starts_day |= np.diff(timeline.user_index, prepend=-1) != 0
        weights = {
            "total event count": timeline.multiplicity,
            "total number of active days": starts_day,
            "total value": np.nan_to_num(timeline.value),
        }
        sums = {name: np.bincount(self._event_cells, weight, cell_count) for name, weight in weights.items()}
        first_events = timeline.sessions.first_event
        sums["total session count"] = np.bincount(self._event_cells[first_events], minlength=cell_count)

        frequent_codes = np.argsort(-np.bincount(timeline.event_code), kind="stable")[:MAX_COUNTED_NAMES]
        row_by_code = np.full(len(timeline.event_names), len(frequent_codes))
        row_by_code[frequent_codes] = np.arange(len(frequent_codes))
        name_cells = row_by_code[timeline.event_code] * cell_count + self._event_cells
        name_sums = np.bincount(name_cells, timeline.multiplicity, (len(frequent_codes) + 1) * cell_count)
        for code, name_sum in zip(frequent_codes, name_sums.reshape(-1, cell_count), strict=False):
            sums[f"total count of {quote_value(timeline.event_names[code])}"] = name_sum

        totals = {}
        for name, cell_sums in sums.items():
            cells = cell_sums.reshape(-1, 2, 2)[:-1]
            if cells[:, 1].any():
                totals[name] = Totals(cells.sum(axis=(1, 2)), cells[:, 0].sum(axis=1), *cells.sum(axis=1).T)
        return totals


def _compute_ranks(values: np.ndarray) -> np.ndarray:
    """Return the index of each of `values` in sorted order. Equal values share the middle one of their indices."""
    return (pl.Series(values).rank().to_numpy() - 1).astype(np.int64)


def _standardize_ranks(values: np.ndarray) -> np.ndarray:
    """Return the ranks of `values` with a mean of 0 and a variance of 1, or zeros if all are equal."""
    ranks = _compute_ranks(values)
    return (ranks - ranks.mean()) / (ranks.std() or 1)


def _correlate(left: np.ndarray, right: np.ndarray) -> float:
    """Return the correlation, or 0 if either array is constant."""
    scale = left.std() * right.std()
    return float((np.mean(left * right) - left.mean() * right.mean()) / scale) if scale else 0.0
