"""The churn and revenue forecasts of a daily network, and audiences that are ranked by them."""

from datetime import timedelta

import numpy as np
import polars as pl
import pytest
from sklearn.metrics import roc_auc_score

import clickheat
from clickheat.dataset.outcomes import find_returns, measure_spend
from tests.applications.campaigns.helpers import CUTOFF, make_events

WEEK = timedelta(days=7)


@pytest.fixture(scope="module")
def active_moments(past_events):
    """A moment at `CUTOFF` for each user who was active in the week before it."""
    user_ids = past_events.filter(pl.col("time") > CUTOFF - WEEK)["user"].unique().sort()
    return user_ids.to_frame().with_columns(time=pl.lit(CUTOFF))


def test_return_and_spend_targets_count_only_events_within_horizon(daily_run):
    events = make_events(
        *((user_id, None, 1, "pageload") for user_id in "abcd"),
        ("a", None, 0.5, "purchase"),
        ("a", None, -7.1, "purchase"),
        ("b", None, -7, "pageload"),
        ("c", None, -1, "purchase"),
        ("c", None, -2, "purchase"),
    )
    events = events.with_columns(value=pl.when(event="purchase").then(10.0).otherwise(99.0))
    examples = daily_run.load_examples(events, pl.DataFrame({"user": list("abcd"), "time": CUTOFF}))
    assert find_returns(examples).tolist() == [False, True, True, False]
    assert measure_spend(examples).tolist() == [0, 0, 20, 0]


def test_forecasts_ignore_future_events(daily_run, shop_events, past_events, active_moments):
    expected = daily_run.score_table(past_events, active_moments)
    assert expected.columns == ["user", "time", "probability", "churn", "revenue"]
    actual = daily_run.score_table(shop_events, active_moments)
    np.testing.assert_allclose(actual.drop("user", "time"), expected.drop("user", "time"), rtol=1e-5)


def test_churn_and_revenue_forecasts_are_calibrated(daily_run, shop_events, past_events, active_moments):
    scores = daily_run.score_table(past_events, active_moments)
    returning_user_ids = shop_events.filter(pl.col("time").is_between(CUTOFF, CUTOFF + WEEK))["user"]
    churned_mask = ~active_moments["user"].is_in(returning_user_ids.implode()).to_numpy()
    assert roc_auc_score(churned_mask, scores["churn"]) > 0.6
    assert scores["churn"].mean() == pytest.approx(churned_mask.mean(), abs=0.08)
    assert (scores["churn"] <= 1 - scores["probability"] + 1e-9).all()
    orders = past_events.filter(event="purchase").group_by("user", "time").agg(pl.col("value").sum())
    assert scores["revenue"].sum() / scores["probability"].sum() == pytest.approx(orders["value"].mean(), rel=0.4)


def test_daily_model_uses_90_days_of_history(daily_run):
    events = make_events(
        *((user_id, None, 1, "pageload") for user_id in "abc"),
        ("b", None, 89, "add_to_cart"),
        ("c", None, 91, "add_to_cart"),
    )
    moments = pl.DataFrame({"user": list("abc"), "time": CUTOFF})
    churn_without_cart, churn_with_visible_cart, churn_with_expired_cart = daily_run.score(events, moments)["churn"]
    assert churn_without_cart == pytest.approx(churn_with_expired_cart)
    assert churn_without_cart != pytest.approx(churn_with_visible_cart)


def test_evaluate_reports_forecast_metrics_and_rfm_baselines(daily_run, shop_events):
    held_out_metrics = daily_run.held_out.metrics["blend"]
    weekly_metrics = clickheat.evaluate(daily_run, shop_events)
    for metric_name in ("churn_roc_auc", "churn_rfm_roc_auc", "revenue_top_10", "revenue_rfm_top_10"):
        held_out_value, *_, total_value = weekly_metrics[metric_name]
        assert held_out_value == held_out_metrics[metric_name]
        assert total_value != held_out_value
        assert total_value > 0.1
    assert f"Churn: ROC-AUC {weekly_metrics['churn_roc_auc'].iloc[-1]:.3f}" in weekly_metrics.attrs["summary"]


@pytest.mark.parametrize("rank", ["revenue", "churn"])
def test_audience_is_sorted_by_rank_column(daily_run, past_events, rank, tmp_path):
    for _ in range(2):  # the second call overwrites the files of the first
        audience = clickheat.audience(
            daily_run, past_events, rank=rank, top="100%", control=0, out=tmp_path / "list.csv"
        )
    assert audience[rank].is_monotonic_decreasing
    assert not audience["probability"].is_monotonic_decreasing
    activity = past_events.group_by("user").agg(day_count=pl.col("time").dt.date().n_unique())
    min_day_count = activity.filter(pl.col("user").is_in(list(audience["user"])))["day_count"].min()
    if rank == "churn":
        assert min_day_count >= 2
    else:
        assert min_day_count == 1


def test_churn_rank_is_rejected_without_network(past_events):
    run = clickheat.train(past_events, "logistic", moments="daily")
    with pytest.raises(clickheat.ClickheatError, match="needs a daily network"):
        clickheat.audience(run, past_events, rank="churn")


def test_revenue_rank_is_rejected_without_purchase_values(past_events):
    hyperparameters = clickheat.Hyperparameters(members=1, min_steps=20, max_rounds=5)
    events = past_events.drop("value")
    run = clickheat.train(events, "cnn", moments="daily", hyperparameters=hyperparameters)
    assert list(run.score(events).columns) == ["user", "time", "probability", "churn"]
    with pytest.raises(clickheat.ClickheatError, match="needs purchases with values"):
        clickheat.audience(run, events, rank="revenue")
