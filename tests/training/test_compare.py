"""The comparison of models on held-out moments, and its metrics."""

import json
from datetime import timedelta

import numpy as np
import polars as pl
import pytest
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.metrics import roc_auc_score

import clickheat
from clickheat.core.scorecard import compute_scorecard, compute_skill_leads
from clickheat.training.fit import DEFAULT_MODEL_NAMES


def test_compare_evaluates_all_models_on_same_test_moments(run_directory):
    metrics = json.loads((run_directory / "metrics.json").read_text())
    predictions = pl.read_parquet(run_directory / "predictions.parquet")
    assert list(metrics) == list(DEFAULT_MODEL_NAMES)
    assert set(predictions["split"]) == {"test"}
    for model_name, scorecard in metrics.items():
        assert scorecard["roc_auc"] == pytest.approx(roc_auc_score(predictions["label"], predictions[model_name]))
        assert 0.5 < scorecard["predicted_over_actual"] < 2
        assert scorecard["roc_auc"] > 0.6 or model_name == "base-rate"
    assert metrics["base-rate"]["roc_auc"] == 0.5
    assert metrics["base-rate"]["lift_top_10"] == pytest.approx(1)


def test_test_split_labels_do_not_leak_into_model(shop_events):
    """Removing half of the users' events after the first test day does not change that day's probabilities."""
    test_start = shop_events["time"].quantile(0.8, "lower").replace(hour=0, minute=0, second=0, microsecond=0)
    is_removed = (pl.col("time") > test_start + timedelta(days=1)) & (pl.col("user").rank("dense") % 2 == 0)

    def predict_first_test_day(events):
        run = clickheat.train(events, "xgb", test_from=str(test_start.date()))
        is_first_day = pl.col("time").dt.date() == test_start.date()
        return run.held_out.predictions.filter(is_first_day)["probability"].to_numpy()

    np.testing.assert_array_equal(
        predict_first_test_day(shop_events), predict_first_test_day(shop_events.filter(~is_removed))
    )


def test_compare_includes_user_estimator(shop_events):
    metrics = clickheat.compare(
        shop_events, ["logistic"], estimators={"mine": HistGradientBoostingClassifier(max_iter=20)}
    )
    assert list(metrics.index) == ["base-rate", "logistic", "mine"]
    assert metrics.loc["mine", "roc_auc"] > 0.65


def test_lift_is_computed_per_session():
    moments = pl.DataFrame(
        {
            "session": [0] * 50 + list(range(1, 100)),
            "label": [True] * 50 + [False] * 98 + [True],
            "probability": [0.9] * 50 + [0.2] * 98 + [0.1],
            "carted": False,
        }
    )
    scorecard = compute_scorecard(moments, "probability", threshold=0.5)
    assert (scorecard["recall_top_1"], scorecard["lift_top_1"]) == (0.5, 50)
    assert (scorecard["precision"], scorecard["recall"]) == (1, 50 / 51)


def test_skill_lead_interval_resamples_users_instead_of_moments():
    rng = np.random.default_rng(0)
    labels = rng.random(300) < 0.3
    moments = pl.DataFrame(
        {"user": np.arange(300), "label": labels, "a": 0.2 + 0.2 * labels, "b": rng.uniform(0.2, 0.4, 300)}
    )
    lead = compute_skill_leads(moments, ["a", "b"])["a"]["b"]
    lead_with_duplicates = compute_skill_leads(pl.concat([moments] * 20), ["a", "b"])["a"]["b"]
    assert 0 < lead["low"] < lead["lead"] < lead["high"]
    assert lead_with_duplicates == pytest.approx(lead)
