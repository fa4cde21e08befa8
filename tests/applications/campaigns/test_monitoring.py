"""The weekly metrics and retraining advice of `evaluate`."""

from dataclasses import replace
from datetime import date, timedelta

import polars as pl
import pytest

import clickheat
from clickheat.applications.campaigns.monitoring import get_retraining_advice
from clickheat.core.configuration import DatasetConfig
from clickheat.dataset.loader import load_dataset
from clickheat.inference.build import build_run
from clickheat.tasks.daily_conversion import DailyConversion
from clickheat.training.calibration import Calibration
from tests.applications.campaigns.helpers import CUTOFF


def test_evaluate_returns_held_out_weekly_and_total_rows(daily_run, shop_events):
    metrics = clickheat.evaluate(daily_run, shop_events).set_index("period")
    held_out_metrics = daily_run.held_out.metrics[daily_run.model.name]
    assert list(metrics.index) == ["held-out", "week 1", "week 2", "week 3", "all later"]
    assert metrics.loc["held-out", "roc_auc"] == pytest.approx(held_out_metrics["roc_auc"])
    assert metrics.loc["week 1", "first_day"].date() == CUTOFF.date()
    assert metrics.loc["week 3", "last_day"].date() == shop_events["time"].max().date() - timedelta(days=6)
    assert metrics["moments"].iloc[1:-1].sum() == metrics.loc["all later", "moments"]


def test_evaluate_rejects_events_that_end_with_training_data(daily_run, past_events):
    with pytest.raises(clickheat.ClickheatError, match="no later events"):
        clickheat.evaluate(daily_run, past_events)


def test_retraining_is_advised_only_for_miscalibrated_model(run_directory, shop_events):
    run = clickheat.load(run_directory)
    shifted_events = shop_events.with_columns(pl.col("time") + timedelta(days=63))
    assert "no need to retrain" in clickheat.evaluate(run, shifted_events).attrs["summary"]
    biased_run = replace(run, calibration=Calibration(run.calibration.slope, run.calibration.intercept + 2))
    assert "predicts too high" in clickheat.evaluate(biased_run, shifted_events).attrs["summary"]
    with pytest.raises(clickheat.ClickheatError, match="'purchase' has vanished"):
        clickheat.evaluate(biased_run, shifted_events.filter(pl.col("event") != "purchase"))


def test_training_period_ends_at_test_from_unless_refitted(shop_events, tmp_path, caplog):
    run = clickheat.train(shop_events, "xgb-rfm", moments="daily", test_from="2024-04-12", out=tmp_path / "run")
    metrics = clickheat.evaluate(tmp_path / "run", shop_events).set_index("period")
    assert metrics.loc["week 1", "first_day"].date() == date(2024, 4, 12)
    assert metrics.loc["all later", "roc_auc"] == pytest.approx(metrics.loc["held-out", "roc_auc"])

    clickheat.audience(run, shop_events, day="2024-04-12")
    assert "look-ahead bias" not in caplog.text
    clickheat.audience(run, shop_events, day="2024-04-11")
    assert "look-ahead bias" in caplog.text

    dataset = load_dataset(shop_events, DatasetConfig.from_options({"test_from": "2024-04-12"}))
    refitted_run = build_run(dataset, ["base-rate"], refit=True).final_run  # as `run` builds it
    assert refitted_run.trained_until == refitted_run.period[1]


def test_incomplete_steady_week_does_not_override_degraded_week():
    rows = [
        ("week 1", date(2024, 5, 1), date(2024, 5, 7), 90, "has lost skill"),
        ("week 2", date(2024, 5, 8), date(2024, 5, 8), 11, "steady"),
        ("all later", date(2024, 5, 1), date(2024, 5, 8), 101, "has lost skill"),
    ]
    metrics = pl.DataFrame(rows, ["period", "first_day", "last_day", "converting_visitors", "verdict"], orient="row")
    advice = get_retraining_advice(metrics, DailyConversion())
    assert advice.startswith("From 2024-05-01 to 2024-05-07 the model has lost skill")
