"""Numeric event columns as heatmap rows."""

from datetime import timedelta

import numpy as np
import polars as pl
import pytest

import clickheat
from clickheat.data.shards import shards
from tests.applications.server.clients import get_probabilities, open_test_client, to_json_records
from tests.heatmap.test_layouts import CUTOFF_TIME, MOMENT

FAST_HYPERPARAMETERS = clickheat.Hyperparameters(members=1, min_steps=20, max_rounds=30)


@pytest.fixture(scope="module")
def scroll_events():
    ages_seconds = [7200, 100, 40, 0, 0, -5]
    times = [CUTOFF_TIME - timedelta(seconds=age) for age in ages_seconds]
    return pl.DataFrame({"user": "ada", "time": times, "event": "view", "depth": [10, 30, None, -4, -2, 99]})


@pytest.mark.parametrize(
    ("layout", "expected_cells"),
    [
        ("classic", {"0s to 5m": (24, 30), "2h to 3h": (10, 10)}),
        (
            "fine",
            {
                "0s to 1s": (-6, -2),
                "90s to 3m": (30, 30),
                "1h to 3h": (10, 10),
                "last click": (-6, -2),
                "2 back": (30, 30),
                "3 back": (10, 10),
            },
        ),
    ],
)
def test_measure_cells_hold_the_sum_or_maximum_of_their_events(scroll_events, layout, expected_cells):
    options = {"layout": layout, "measures": "depth:sum,depth:max"}
    raw_heatmaps = clickheat.render(scroll_events, MOMENT, raw=True, **options)
    scaled_heatmaps = clickheat.render(scroll_events, MOMENT, **options)
    assert raw_heatmaps.rows[-2:] == ["sum of depth", "max of depth"]
    measure_columns = zip(raw_heatmaps.columns, raw_heatmaps.values[0, -2:].T, strict=True)
    actual_cells = {label: tuple(values) for label, values in measure_columns if values.any()}
    assert actual_cells == expected_cells
    np.testing.assert_array_equal(scaled_heatmaps.values > 0, raw_heatmaps.values != 0)


@pytest.mark.parametrize(
    ("measures", "message"),
    [("depth", "COLUMN:sum"), ("width:max", "no column 'width'"), ("note:sum", "needs numbers")],
)
def test_invalid_measure_is_rejected(scroll_events, measures, message):
    with pytest.raises(clickheat.ClickheatError, match=message):
        clickheat.render(scroll_events.with_columns(note=pl.lit("x")), measures=measures)


def test_measure_improves_skill_and_gives_equal_batch_sharded_and_live_scores(shop_events, tmp_path, monkeypatch):
    # Only product views have a scroll depth, and it is greater on days when the user converts.
    has_purchase = (pl.col("event") == "purchase").any().over("user", pl.col("time").dt.date())
    noise = pl.Series(np.random.default_rng(0).normal(size=len(shop_events)))
    events = shop_events.with_columns(
        depth=pl.when(pl.col("event") == "product_view").then((5 + has_purchase + noise).round(2))
    )
    clickheat.train(
        events, "blend", measures="depth:sum,value:max", hyperparameters=FAST_HYPERPARAMETERS, out=tmp_path / "run"
    )
    run = clickheat.load(tmp_path / "run")
    baseline_run = clickheat.train(shop_events, "xgb", hyperparameters=FAST_HYPERPARAMETERS)
    assert "sum of depth" in dict(run.model.trees.features)["session mean"]
    assert clickheat.results(run).loc["xgb", "skill"] > clickheat.results(baseline_run).loc["xgb", "skill"] + 0.02

    event_subset = events.filter(pl.col("user") <= "u000020").sort("time")
    batch_scores = run.score(event_subset, at=event_subset)["probability"]
    with open_test_client(run, tmp_path / "state") as client:
        response = client.post("/events", json=to_json_records(event_subset))
    np.testing.assert_allclose(get_probabilities(response.json()), batch_scores, atol=1e-4)

    monkeypatch.setattr(shards, "MAX_IN_MEMORY_ROWS", 0)
    monkeypatch.setattr(shards, "ROWS_PER_SHARD", 60)
    sharded_scores = run.score(event_subset, at=event_subset)["probability"]
    np.testing.assert_allclose(sharded_scores, batch_scores, atol=1e-6)
