"""Encode string ids as integer codes, and sort events by code and time.

The ids are hashed by Polars and matched in a hash table, because the library calls slow down whole commands. On
Retailrocket (2.3 million events, 1.2 million users, two cores), the fastest ones, casts to Categorical and Enum, take
`inspect` from 1.3 s to 1.9 s and `render --layout classic --raw` from 0.14 s to 0.25 s. Polars' `join`,
`replace_strict`, `rank` and `search_sorted` were no faster, and pyarrow would add its import to every command.
"""

from functools import partial
from itertools import count

import numpy as np
import polars as pl

from clickheat.core.kernels import compile_kernel
from clickheat.core.threads import map_slices

ROWS_PER_CHUNK = 1 << 17
EMPTY_SLOT = -1
INITIAL_SLOT_COUNT = 1 << 15  # a table this small stays in the CPU cache
GROWTH_FACTOR = 16  # each growth reinserts all keys, so a large factor keeps that rare
MAX_MOVES_PER_EVENT = 24  # of the insertion sort; a group that needs more is merge-sorted


def factorize(ids: pl.Series, sort: bool = True) -> tuple[pl.Series, np.ndarray]:
    """Return the distinct `ids`, and the index of each id among them, which is -1 for a null.

    The distinct ids are sorted if `sort` is true, and otherwise in order of first occurrence.

    >>> distinct_ids, codes = factorize(pl.Series(["b", None, "a", "b"]))
    >>> distinct_ids.to_list(), codes.tolist()
    (['a', 'b'], [1, -1, 0, 1])
    """
    distinct_ids, codes = _factorize_non_null(ids.drop_nulls())
    if sort:
        sort_order = distinct_ids.arg_sort().to_numpy()
        ranks = np.empty(len(distinct_ids), np.int32)
        ranks[sort_order] = np.arange(len(sort_order))
        distinct_ids = distinct_ids.gather(sort_order)
        codes = ranks[codes]
    if not ids.has_nulls():
        return distinct_ids, codes
    nullable_codes = np.full(len(ids), -1, np.int32)
    nullable_codes[ids.is_not_null().to_numpy()] = codes
    return distinct_ids, nullable_codes


def find_indices(ids: pl.Series, distinct_ids: pl.Series) -> np.ndarray:
    """Return the index of each of `ids` in `distinct_ids`, or -1 for one that is absent.

    >>> find_indices(pl.Series(["b", None, "z"]), pl.Series(["a", "b"])).tolist()
    [1, -1, -1]
    """
    indices = np.full(len(ids), -1, np.int32)

    def match_chunk(seed: int, keys: np.ndarray, table: np.ndarray, chunk: slice) -> bool:
        """Fill `indices[chunk]`, and return whether all ids with a matching hash are equal."""
        matched_rows, key_indices = _match_hashes(_hash_ids(ids[chunk], seed), keys, table, indices[chunk])
        return not len(matched_rows) or ids[chunk].gather(matched_rows).equals(distinct_ids.gather(key_indices))

    for seed in count():  # retry with the next seed after a hash collision
        keys = _hash_ids(distinct_ids, seed)
        table = _build_table(keys, _compute_slot_count(len(keys)))
        if all(map_slices(partial(match_chunk, seed, keys, table), len(ids), ROWS_PER_CHUNK)):
            break
    return indices


def _factorize_non_null(ids: pl.Series) -> tuple[pl.Series, np.ndarray]:
    for seed in count():  # retry with the next seed after a hash collision
        first_rows, codes = _factorize_hashes(_hash_ids(ids, seed))
        distinct_ids = ids.gather(first_rows)
        if len(distinct_ids) == len(ids) or distinct_ids.gather(codes).equals(ids):
            break
    return distinct_ids, codes


def _hash_ids(ids: pl.Series, seed: int) -> np.ndarray:
    return ids.hash(seed).to_numpy().view(np.int64)


@compile_kernel()
def _compute_slot_count(key_count: int) -> int:
    """Return a power of two that is more than twice `key_count`, which keeps the probe sequences short."""
    return 4 << int(np.log2(key_count + 1))


@compile_kernel(inline="always")
def _find_slot(table: np.ndarray, keys: np.ndarray, key: int) -> int:
    """Return the slot of `table` that refers to `key`, or the empty slot for it. A slot holds an index into `keys`."""
    slot_mask = len(table) - 1
    slot = key & slot_mask
    while table[slot] >= 0 and keys[table[slot]] != key:
        slot = (slot + 1) & slot_mask
    return slot


@compile_kernel()
def _build_table(keys: np.ndarray, slot_count: int) -> np.ndarray:
    table = np.full(slot_count, EMPTY_SLOT, np.int32)
    for key_index, key in enumerate(keys):
        table[_find_slot(table, keys, key)] = key_index
    return table


@compile_kernel()
def _factorize_hashes(hashes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the first row of each distinct hash, and each row's index among the distinct hashes."""
    keys = np.empty_like(hashes)
    first_rows = np.empty(len(hashes), np.uint32)
    codes = np.empty(len(hashes), np.int32)
    row = 0
    key_count = 0
    slot_count = INITIAL_SLOT_COUNT
    while row < len(hashes):
        table = _build_table(keys[:key_count], slot_count)
        while row < len(hashes) and key_count < slot_count // 2:
            slot = _find_slot(table, keys, hashes[row])
            if table[slot] == EMPTY_SLOT:
                table[slot] = key_count
                keys[key_count] = hashes[row]
                first_rows[key_count] = row
                key_count += 1
            codes[row] = table[slot]
            row += 1
        slot_count = min(GROWTH_FACTOR * slot_count, _compute_slot_count(len(hashes)))
    return first_rows[:key_count], codes


@compile_kernel()
def _match_hashes(
    hashes: np.ndarray, keys: np.ndarray, table: np.ndarray, out: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Write the index in `keys` of each of `hashes` to `out`. Return the rows that match, and their key indices."""
    matched_rows = np.empty(len(hashes), np.uint32)
    key_indices = np.empty(len(hashes), np.uint32)
    match_count = 0
    for row, key in enumerate(hashes):  # branch-free: the next row overwrites the entries of one that does not match
        out[row] = table[_find_slot(table, keys, key)]
        matched_rows[match_count] = row
        key_indices[match_count] = out[row]
        match_count += out[row] != EMPTY_SLOT
    return matched_rows[:match_count], key_indices[:match_count]


@compile_kernel()
def sort_by_group(groups: np.ndarray, times: np.ndarray, group_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the offset of each group, and the row indices in a stable order by `groups` and `times`.

    Rows of group -1 are omitted. A counting sort by group is followed by an insertion sort by time, because most
    exports are nearly in time order already.
    """
    valid_rows = np.empty(len(groups) + 1, np.uint32)
    row_count = 0
    for row, group in enumerate(groups):  # branch-free, to avoid mispredictions
        valid_rows[row_count] = row
        row_count += group >= 0

    group_sizes = np.zeros(group_count + 1, np.int64)
    for row in valid_rows[:row_count]:
        group_sizes[groups[row] + 1] += 1
    offsets = np.cumsum(group_sizes)

    write_indices = offsets[:-1].copy()
    sorted_rows = np.empty(row_count, np.int64)
    sorted_times = np.empty(row_count, times.dtype)
    for row in valid_rows[:row_count]:
        write_index = write_indices[groups[row]]
        sorted_rows[write_index] = row
        sorted_times[write_index] = times[row]
        write_indices[groups[row]] += 1

    for group in range(group_count):
        begin = offsets[group]
        end = offsets[group + 1]
        move_count = 0
        for source in range(begin + 1, end):
            row_to_insert = sorted_rows[source]
            time_to_insert = sorted_times[source]
            target = source
            while target > begin and sorted_times[target - 1] > time_to_insert:
                sorted_rows[target] = sorted_rows[target - 1]
                sorted_times[target] = sorted_times[target - 1]
                target -= 1
            sorted_rows[target] = row_to_insert
            sorted_times[target] = time_to_insert
            move_count += source - target
            if move_count > MAX_MOVES_PER_EVENT * (end - begin):
                sorted_rows[begin:end] = sorted_rows[begin:end][np.argsort(sorted_times[begin:end], kind="mergesort")]
                break
    return offsets, sorted_rows
