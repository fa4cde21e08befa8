"""The `extra_features` hyperparameter of the tree models."""

from dataclasses import replace

import pytest

import clickheat
from clickheat.dataset.loader import load_dataset
from clickheat.training.fit import fit_models
from clickheat.training.hyperparameters import Hyperparameters

FAST_HYPERPARAMETERS = Hyperparameters(max_rounds=30, tree_depth=2, tree_child_weight=0.1, tree_l2=0.1)


def test_extra_features_are_appended_and_used(shop_events):
    dataset = load_dataset(shop_events)
    label_feature = (lambda examples: 1.0 + examples.label[:, None], ["label"])
    hyperparameters = replace(FAST_HYPERPARAMETERS, extra_features=(label_feature,))
    baseline_fit = fit_models(dataset, ["xgb-rfm"], FAST_HYPERPARAMETERS)["xgb-rfm"]
    extended_fit = fit_models(dataset, ["xgb-rfm"], hyperparameters)["xgb-rfm"]
    assert extended_fit.model.features == [*baseline_fit.model.features, label_feature]
    logits = extended_fit.logits.held_out
    labels = dataset.held_out.label
    assert logits[labels].min() > logits[~labels].max()


def test_saving_run_with_extra_features_raises(shop_events, tmp_path):
    hour_feature = (lambda examples: examples.encode_context()[:, :1], ["hour"])
    hyperparameters = replace(FAST_HYPERPARAMETERS, extra_features=(hour_feature,))
    with pytest.raises(clickheat.ClickheatError, match="extra_features"):
        clickheat.train(shop_events, "xgb-rfm", hyperparameters=hyperparameters, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()
