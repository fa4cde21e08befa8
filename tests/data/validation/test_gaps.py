from itertools import pairwise

import numpy as np
import polars as pl
from hypothesis import given
from hypothesis import strategies as st

from clickheat.core.durations import DAY, HOUR, MINUTE
from clickheat.data.timeline.days import TimeInterval, count_daily_volume
from clickheat.data.validation.gaps import find_event_gaps, find_gap_ranges


def find_gaps_in_times(*time_arrays):
    return find_event_gaps(count_daily_volume(pl.Series(np.concatenate(time_arrays))))


def make_times(start, end):
    """Return one time per minute from `start` to `end`, inclusive."""
    return np.arange(start, end + 1, MINUTE)


@given(st.lists(st.sampled_from([0, 1, 100]), max_size=40))
def test_gap_ranges_are_disjoint_and_have_the_minimum_shortfall(counts):
    observed = np.array(counts)
    gaps = find_gap_ranges(np.full(len(counts), 100), observed, max_ratio=0.1, min_shortfall=150)
    assert all(previous.stop <= following.start for previous, following in pairwise(gaps))
    assert all(100 * len(gap) - 10 * observed[gap].sum() >= 150 for gap in gaps)


def test_outliers_do_not_split_a_gap():
    outliers = np.array([4 * DAY + HOUR, 5 * DAY + HOUR])
    gaps = find_gaps_in_times(make_times(0, 3 * DAY), outliers, make_times(7 * DAY, 10 * DAY))
    assert gaps == [TimeInterval(3 * DAY, 7 * DAY)]


def test_one_day_of_data_separates_two_long_gaps():
    days = [make_times(day * DAY, (day + 1) * DAY - MINUTE) for day in (0, 30, 60)]
    expected = [TimeInterval(DAY - MINUTE, 30 * DAY), TimeInterval(31 * DAY - MINUTE, 60 * DAY)]
    assert find_gaps_in_times(*days) == expected


def test_gap_between_two_partial_days_is_detected_if_it_exceeds_a_day():
    first_times = make_times(0, 3 * DAY + 6 * HOUR)
    assert find_gaps_in_times(first_times, make_times(4 * DAY + 5 * HOUR, 8 * DAY)) == []
    gaps = find_gaps_in_times(first_times, make_times(4 * DAY + 12 * HOUR, 8 * DAY))
    assert gaps == [TimeInterval(3 * DAY + 6 * HOUR, 4 * DAY + 12 * HOUR)]


def test_outlier_before_the_data_does_not_open_a_gap():
    assert find_gaps_in_times(np.array([0]), make_times(50 * DAY, 50 * DAY + 10 * HOUR)) == []


def test_gap_across_midnight_is_a_closure_only_if_it_recurs_weekly():
    times = make_times(0, 28 * DAY)
    is_closed = (times - 12 * HOUR) // DAY % 7 == 3
    assert find_gaps_in_times(times[~is_closed]) == []
    assert len(find_gaps_in_times(times[~is_closed | (times > 14 * DAY)])) == 2
