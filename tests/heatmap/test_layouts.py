"""The cell values, rows, columns and intensities of the classic and fine layouts."""

from datetime import UTC, datetime, timedelta

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

import clickheat
from clickheat.heatmap.classic import ClassicLayout
from clickheat.heatmap.intensity import quantize_log_scale

CUTOFF_TIME = datetime(2024, 3, 20, 12, tzinfo=UTC)
MOMENT = pl.DataFrame({"user": ["ada"], "time": [CUTOFF_TIME]})
SECONDS_PER_DAY = 86_400
EVENT_SCHEMA = {
    "user": pl.String,
    "time": pl.Datetime("us", "UTC"),
    "event": pl.String,
    "item": pl.String,
    "value": pl.Float64,
}
# Ages in seconds that lie on a multiple of five minutes, or one microsecond below it.
BOUNDARY_AGES = st.builds(lambda step, offset: 300 * step - offset, st.integers(-2, 2100), st.sampled_from([0, 1e-6]))


def make_event(age_seconds, name, item=None, value=None, user="ada"):
    """Return the row of an event that occurred `age_seconds` before CUTOFF_TIME."""
    return (user, CUTOFF_TIME - timedelta(seconds=age_seconds), name, item, value)


def make_event_table(rows):
    return pl.DataFrame(rows, EVENT_SCHEMA, orient="row")


@given(st.lists(st.tuples(BOUNDARY_AGES, st.sampled_from(["a", "b"])), min_size=1))
def test_classic_counts_equal_a_histogram_of_event_ages(ages_and_names):
    events = make_event_table([make_event(age, name) for age, name in ages_and_names])
    heatmaps = clickheat.render(events, at=MOMENT, layout="classic", raw=True)
    bin_edges = [
        *range(0, 3600, 300),
        *range(3600, SECONDS_PER_DAY, 3600),
        *range(SECONDS_PER_DAY, 7 * SECONDS_PER_DAY + 1, SECONDS_PER_DAY),
    ]
    for row_index, row_name in enumerate(heatmaps.rows):
        ages = [age for age, name in ages_and_names if name == row_name and age < bin_edges[-1]]
        expected_counts, _ = np.histogram(ages, bin_edges)
        np.testing.assert_array_equal(heatmaps.values[0, row_index], expected_counts)


def test_classic_counts_are_exact_for_a_user_with_30_000_events():
    rng = np.random.default_rng(0)
    ages = rng.integers(0, 9 * SECONDS_PER_DAY, 30_000)
    names = rng.choice(["a", "b"], 30_000)
    moment_ages = rng.integers(0, 5 * SECONDS_PER_DAY, 20).tolist()
    moments = pl.DataFrame({"user": "ada", "time": [CUTOFF_TIME - timedelta(seconds=age) for age in moment_ages]})
    events = make_event_table([make_event(int(age), str(name)) for age, name in zip(ages, names, strict=True)])
    heatmaps = clickheat.render(events, at=moments, layout="classic", raw=True)
    bin_edges = np.array(ClassicLayout.from_options().bin_edges) / 1e6 - 0.5
    expected_counts = [
        [np.histogram(ages[names == name] - moment_age, bin_edges)[0] for name in "ab"] for moment_age in moment_ages
    ]
    np.testing.assert_array_equal(heatmaps.values, expected_counts)


def test_lookback_and_bins_determine_the_classic_columns():
    assert ClassicLayout.from_options(bins="5m:1h,1h:1d,1d:7d") == ClassicLayout.from_options()
    assert ClassicLayout.from_options(lookback=14 * SECONDS_PER_DAY * 10**6).column_count == 48
    with pytest.raises(clickheat.ClickheatError, match="columns"):
        ClassicLayout.from_options(bins="1s:7d")


def test_fine_layout_computes_count_gap_dwell_time_and_item_rows():
    events = make_event_table(
        [
            make_event(7200, "view", "x", 10.0),
            make_event(100, "view", "y", 20.0),
            make_event(40, "cart", "x", 10.0),
            make_event(0, "view", "x", 10.0),
            make_event(0, "scroll", "x"),
            make_event(5, "view", "x", 10.0, user="bob"),
        ]
    )
    heatmaps = clickheat.render(events, at=MOMENT, raw=True)
    values_by_row = dict(zip(heatmaps.rows, heatmaps.values[0], strict=True))
    click_columns = slice(heatmaps.columns.index("last click"), heatmaps.columns.index("4 back") + 1)
    assert values_by_row["view"][heatmaps.columns.index("1h to 3h")] == 1
    assert values_by_row["view so far"][heatmaps.columns.index("30m to 1h")] == 2
    assert values_by_row["value"][: click_columns.start].sum() == 50
    expected_click_values = {
        "view": [1, 0, 1, 1, 0],
        "view so far": [2, 1, 1, 0, 0],
        "pause": [41, 61, 7101, 0, 0],
        "dwell time": [100, 60, 0, 0, 0],
        "distinct items": [2, 2, 1, 0, 0],
        "item seen before": [2, 1, 0, 0, 0],
        "item in cart": [1, 1, 0, 0, 0],
    }
    actual_click_values = {name: values_by_row[name][click_columns].tolist() for name in expected_click_values}
    assert actual_click_values == expected_click_values


def test_fine_layout_counts_earlier_events_in_the_same_category():
    events = make_event_table(
        [
            make_event(300, "view", "x"),
            make_event(200, "purchase", "x"),
            make_event(100, "cart", "y"),
            make_event(50, "view", "z"),
            make_event(0, "view", "w"),
        ]
    )
    categories = pl.Series(["shoes", "shoes", "shoes", "hats", "shoes"])
    heatmaps = clickheat.render(events.with_columns(category=categories), at=MOMENT, raw=True)
    last_click = dict(zip(heatmaps.rows, heatmaps.values[0, :, heatmaps.columns.index("last click")], strict=True))
    assert last_click["category seen before"] == 3
    assert last_click["category in cart"] == 1
    assert last_click["category bought before"] == 1
    assert last_click["item seen before"] == 0
    rows_without_categories = clickheat.render(events, at=MOMENT).rows
    assert not any(name.startswith("category") for name in rows_without_categories)


def test_rare_event_names_are_merged_and_names_with_a_role_keep_their_row():
    rows = [make_event(age, f"name {age % 3000}") for age in range(6000)]
    rows.append(make_event(1, "purchase"))
    heatmaps = clickheat.render(make_event_table(rows), at=MOMENT, layout="classic", raw=True)
    assert len(heatmaps.rows) == 41
    assert heatmaps.values[0, heatmaps.rows.index("purchase")].sum() == 1
    assert heatmaps.values.sum() == len(rows)


def test_rows_option_selects_event_names_and_rejects_unknown_names(shop_events):
    assert clickheat.render(shop_events, layout="classic", rows="Purchase, add to cart").rows == [
        "purchase",
        "add_to_cart",
    ]
    with pytest.raises(clickheat.ClickheatError, match="product_view"):
        clickheat.render(shop_events, rows="nonsense")


def test_intensities_are_scaled_per_row_from_1_to_50_and_empty_cells_are_0(shop_events):
    counts = clickheat.render(shop_events, layout="classic", raw=True).values
    intensities = clickheat.render(shop_events, layout="classic").values
    assert ((intensities == 0) == (counts == 0)).all()
    assert intensities.max() == 50
    assert (intensities[counts == 1] == 1).all()
    intensities_of_count_2 = {
        intensities[:, row_index][counts[:, row_index] == 2].max(initial=0) for row_index in range(counts.shape[1])
    }
    assert len(intensities_of_count_2 - {0}) > 1


def test_quantization_matches_the_exact_logarithm():
    raw_values = np.geomspace(1e-4, 1e6, 20_000, dtype=np.float32).reshape(1, 1, -1)
    log_min = np.full(raw_values.size, -10, np.float32)
    slope = np.full(raw_values.size, 2, np.float32)
    intensities = np.empty(raw_values.shape, np.uint8)
    quantize_log_scale(raw_values, log_min, slope, intensities)
    expected_intensities = 1 + (slope * (np.log2(raw_values) - log_min)).clip(0, 49)
    assert np.abs(intensities - expected_intensities).max() < 0.501
