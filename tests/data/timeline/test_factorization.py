import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from clickheat.data.timeline import factorization
from clickheat.data.timeline.factorization import factorize, find_indices, sort_by_group


@given(st.integers(0, 400), st.integers(1, 5), st.integers(0, 99))
def test_sort_by_group_equals_a_stable_sort_by_group_and_time(row_count, group_count, seed):
    rng = np.random.default_rng(seed)
    groups = rng.integers(-1, group_count, row_count, np.int32)
    times = rng.integers(0, 50, row_count)
    offsets, sorted_rows = sort_by_group(groups, times, group_count)
    assert sorted_rows.tolist() == [row for row in np.lexsort((times, groups)) if groups[row] >= 0]
    assert np.diff(offsets).tolist() == np.bincount(groups[groups >= 0], minlength=group_count).tolist()


def test_ids_with_colliding_hashes_get_distinct_codes(monkeypatch):
    hash_ids = factorization._hash_ids
    monkeypatch.setattr(factorization, "_hash_ids", lambda ids, seed: hash_ids(ids, seed) * bool(seed))
    ids = pl.Series(["b", None, "a", "b", "c"])
    _, codes = factorize(ids)
    assert codes.tolist() == [1, -1, 0, 1, 2]
    assert find_indices(ids, pl.Series(["c", "b"])).tolist() == [1, -1, -1, 1, 0]


@pytest.mark.parametrize("distinct_count", [3, 16_384, 16_385, 300_000])
def test_factorize_preserves_codes_when_the_hash_table_grows(distinct_count):
    expected_codes = np.tile(np.arange(distinct_count), 2)
    ids = pl.Series(expected_codes).cast(pl.String)
    distinct_ids, codes = factorize(ids, sort=False)
    assert distinct_ids.equals(ids.head(distinct_count))
    np.testing.assert_array_equal(codes, expected_codes)
