"""XGBoost's penalties, sample size and round count."""

import pytest
import xgboost

from clickheat.core.configuration import DatasetConfig
from clickheat.data.simulator.shop import simulate_events
from clickheat.dataset.loader import load_dataset
from clickheat.training.fit import fit_models
from clickheat.training.hyperparameters import Hyperparameters


@pytest.mark.parametrize(("task_name", "min_penalty", "max_penalty"), [("start", 200, 200), ("click", 300, 1000)])
def test_l2_penalty_scales_with_positive_moments_per_user(monkeypatch, task_name, min_penalty, max_penalty):
    penalties = []
    original_train = xgboost.train

    def train_and_record_penalty(parameters, *arguments, **options):
        penalties.append(parameters["reg_lambda"])
        return original_train(parameters, *arguments, **options)

    monkeypatch.setattr(xgboost, "train", train_and_record_penalty)
    dataset = load_dataset(simulate_events(1500), DatasetConfig.from_options({"moments": task_name}))
    fit_models(dataset, ["xgb-rfm"], Hyperparameters(max_rounds=2))
    assert len(penalties) == 1
    assert min_penalty <= penalties[0] <= max_penalty


def test_tabular_sample_size_is_clamped():
    sample_sizes = [Hyperparameters().compute_tabular_sample_size(user_count) for user_count in (100, 1000, 50_000)]
    assert sample_sizes == [25_000, 60_000, 300_000]


def test_booster_has_min_rounds_when_first_round_has_lowest_validation_loss(monkeypatch):
    original_train = xgboost.train

    def train_with_increasing_loss(*arguments, evals_result, **options):
        booster = original_train(*arguments, evals_result=evals_result, **options)
        evals_result["validation"]["loss"].sort()
        return booster

    monkeypatch.setattr(xgboost, "train", train_with_increasing_loss)
    dataset = load_dataset(simulate_events(1500))
    model = fit_models(dataset, ["xgb-rfm"])["xgb-rfm"].model
    assert model.booster.num_boosted_rounds() == 20
