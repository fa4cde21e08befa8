"""A cache of each user's recent events as packed records, so that a new event costs one append and no query.

>>> codec = RecordCodec()
>>> records = codec.pack_rows([(5, "view", "sku-1", 9.5, None), (6, "view", None, None, None)])
>>> codec.factorize_codes(np.frombuffer(records, RECORD_DTYPE)["item"])
([None, 'sku-1'], array([1, 0], dtype=int32))
"""

import math
import struct
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from clickheat.applications.server.field_readers import IGNORED_EVENT
from clickheat.applications.server.parsing import EventRow
from clickheat.applications.server.schema import IdHash
from clickheat.applications.server.store import NO_LIMIT, EventStore, StoreChanges

RECORD_DTYPE = np.dtype([("time", "i8"), ("event", "i4"), ("item", "i4"), ("value", "f4"), ("attributes", "i4")])
RECORD_STRUCT = struct.Struct("=qiifi")  # the same layout as RECORD_DTYPE
MAX_CACHE_BYTES = 32 << 20
ENTRY_OVERHEAD_BYTES = 250  # the approximate Python overhead of one cached user or string


class LiveMoment(NamedTuple):
    """A user and the time at which to score them."""

    user_hash: IdHash
    time_us: int
    user_id: str | None  # None if the request gave only an account


class RecordCodec(dict[str | None, int]):
    """Maps each string in the records to an integer code, which is assigned on first lookup. None has the code 0."""

    def __init__(self) -> None:
        self[None] = 0
        self.byte_count = 0
        self._strings: list[Any] = [None]

    def __missing__(self, string: str) -> int:
        code = len(self._strings)
        self[string] = code
        self._strings.append(string)
        self.byte_count += ENTRY_OVERHEAD_BYTES + len(string)
        return code

    def pack_rows(self, rows: Iterable[EventRow]) -> bytearray:
        """Encode `rows` as consecutive records of RECORD_DTYPE."""
        records = [
            RECORD_STRUCT.pack(time_us, self[event], self[item], math.nan if value is None else value, self[attributes])
            for time_us, event, item, value, attributes in rows
        ]
        return bytearray().join(records)

    def factorize_codes(self, codes: np.ndarray) -> tuple[list[Any], np.ndarray]:
        """Return the distinct strings of `codes` (None first, if present), and each code's index in that list."""
        distinct_codes = sorted(set(codes.tolist()))
        index_by_code = np.empty(len(self._strings), np.int32)
        index_by_code[distinct_codes] = np.arange(len(distinct_codes))
        return [self._strings[code] for code in distinct_codes], index_by_code[codes]


@dataclass(slots=True)
class _CachedHistory:
    records: bytearray  # oldest first
    valid_from_us: int  # the records are complete for moments at or after this time
    latest_time_us: int


class HistoryCache:
    """A bounded cache in front of `store`.

    After each write to the store, call `apply_changes`, `evict_users` or `evict_all`.
    """

    def __init__(self, store: EventStore, lookback_us: int, max_event_count: int) -> None:
        self._store = store
        self._lookback_us = lookback_us
        self._max_event_count = max_event_count
        # A history that grows to twice the length that the model reads is evicted, and then reloaded in part.
        is_unlimited = max_event_count == NO_LIMIT
        self._max_history_bytes = math.inf if is_unlimited else 2 * max_event_count * RECORD_DTYPE.itemsize
        self.evict_all()

    def evict_all(self) -> None:
        """Evict all users, and start a new `codec`."""
        self.codec = RecordCodec()
        self._histories: dict[IdHash, _CachedHistory] = {}
        self._byte_count = 0

    def evict_users(self, user_hashes: Iterable[IdHash]) -> None:
        """Remove any cached history of `user_hashes`."""
        for user_hash in user_hashes:
            self._histories.pop(user_hash, None)

    def apply_changes(self, changes: StoreChanges) -> None:
        """Append the inserted rows in `changes` to the cached histories. An out-of-order row evicts its user."""
        self.evict_users(changes.modified_users)
        for user_hash, row in changes.inserted_rows.values():
            time_us, event_name = row[:2]
            history = self._histories.get(user_hash)
            if history is None or event_name == IGNORED_EVENT:
                continue
            if time_us < history.latest_time_us or len(history.records) > self._max_history_bytes or self._is_full():
                del self._histories[user_hash]
            else:
                history.records += self.codec.pack_rows([row])
                history.latest_time_us = time_us
                self._byte_count += RECORD_DTYPE.itemsize

    def load_records(self, moments: list[LiveMoment]) -> dict[IdHash, bytearray]:
        """Return the records of each user in `moments`. `codec` can decode them until the next call."""
        if self._is_full():
            self.evict_all()  # costs one query per active user, and also frees the codec's strings
        for user_hash, time_us, _ in sorted(moments, key=lambda moment: moment.time_us):
            history = self._histories.get(user_hash)
            if history is None or time_us < history.valid_from_us:
                self._load_history(user_hash, time_us)
        return {moment.user_hash: self._histories[moment.user_hash].records for moment in moments}

    def _load_history(self, user_hash: IdHash, time_us: int) -> None:
        rows = self._store.read_rows(user_hash, time_us, self._lookback_us, self._max_event_count)
        latest_time_us = rows[-1][0] if rows else time_us
        self._histories[user_hash] = _CachedHistory(self.codec.pack_rows(rows), time_us, latest_time_us)
        self._byte_count += ENTRY_OVERHEAD_BYTES + len(user_hash) + len(rows) * RECORD_DTYPE.itemsize

    def _is_full(self) -> bool:
        return self._byte_count + self.codec.byte_count > MAX_CACHE_BYTES
