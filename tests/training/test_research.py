"""The fastai interface: `dataloaders`, `learner` and `from_learner`."""

import subprocess
import sys

import matplotlib
import matplotlib.pyplot as plt
import numpy as np
import polars as pl
import pytest
import torch
from fastai.interpret import ClassificationInterpretation
from fastai.learner import Learner
from fastai.losses import FocalLossFlat
from fastai.metrics import accuracy
from torch import nn

import clickheat
from clickheat import ClickheatError
from clickheat.data.simulator.shop import simulate_events
from tests.applications.server.clients import make_event, open_test_client

matplotlib.use("agg")


class CustomNetwork(nn.Module):
    def __init__(self, row_count, column_count):
        super().__init__()
        self.head = nn.Linear(12, 2)  # declared first but called last, so its input is the embedding
        self.body = nn.Sequential(
            nn.Conv2d(1, 8, (row_count, 1)),
            nn.ReLU(),
            nn.Flatten(),
            nn.Linear(8 * column_count, 12),
        )

    def forward(self, heatmaps):
        return self.head(self.body(heatmaps).relu())


class NumpyNetwork(nn.Linear):
    """A network that cannot be exported to ONNX, because it calls NumPy."""

    def forward(self, heatmaps):
        largest_values = np.sort(heatmaps.flatten(1).numpy())[:, -3:].copy()
        return super().forward(torch.from_numpy(largest_values))


def make_custom_network(dls):
    torch.manual_seed(0)
    row_count, column_count = dls.one_batch()[0].shape[2:]
    return CustomNetwork(row_count, column_count)


@pytest.fixture(scope="module")
def events():
    return simulate_events(users=3000)


@pytest.fixture(scope="module")
def dls(events, tmp_path_factory):
    dls = clickheat.dataloaders(events, layout="classic", bs=128)
    dls.path = tmp_path_factory.mktemp("learner")
    return dls


@pytest.fixture(scope="module")
def learn(dls):
    learn = clickheat.learner(dls, make_custom_network(dls), metrics=accuracy)
    assert type(learn) is Learner
    assert learn.dls is dls
    assert 0 < learn.lr_find(num_it=30, show_plot=False).valley < 10
    learn.fit_one_cycle(2, 5e-3)
    return learn


def test_batches_match_rendered_heatmaps_and_are_split_by_time(dls, events):
    heatmaps, labels = dls.valid.one_batch()[:2]
    moments = dls.valid.items.head(128)
    intensities = clickheat.render(events, moments, layout="classic").values
    np.testing.assert_allclose(heatmaps[:, 0], np.where(intensities > 0, 0.5 + intensities / 25, 0), atol=1e-6)
    assert labels.tolist() == moments["label"].tolist()
    assert dls.train.items["time"].max() < dls.valid.items["time"].min()


def test_fastai_plots_have_row_and_age_labels(dls, learn):
    interpretation = ClassificationInterpretation.from_learner(learn)
    plot_functions = (lambda: dls.show_batch(max_n=2), lambda: interpretation.plot_top_losses(2), learn.show_results)
    for plot_function in plot_functions:
        plot_function()
        axes = plt.gcf().axes[0]
        assert "add_to_cart" in [label.get_text() for label in axes.get_yticklabels()]
        assert "1h" in [label.get_text() for label in axes.get_xticklabels()]
        plt.close()
    probabilities, labels = learn.get_preds()
    assert interpretation.confusion_matrix().sum() == len(labels) == len(dls.valid_ds)
    top_loss_index = interpretation.top_losses(1)[1].item()
    torch.testing.assert_close(interpretation[top_loss_index][1][0], probabilities[top_loss_index])


def test_sample_weights_correct_for_oversampling(events):
    dls = clickheat.dataloaders(events, layout="classic", hyperparameters=clickheat.Hyperparameters(max_moments=4000))
    learn = clickheat.learner(dls, make_custom_network(dls))
    learn.fit_one_cycle(6, 1e-2)
    probabilities, labels = learn.get_preds()
    validation_rate = labels.float().mean().item()
    assert dls.train.items["label"].mean() > 2 * validation_rate
    assert probabilities[:, 1].mean().item() == pytest.approx(validation_rate, rel=0.3)


def test_compare_accepts_learner_only_with_its_dataloaders(dls, learn, events):
    metrics = clickheat.compare(dls, models="logistic", estimators={"mine": learn})
    assert list(metrics.index) == ["base-rate", "logistic", "mine"]
    assert metrics.loc["mine", "skill"] > 0.03
    assert set(metrics["period"]) == {"test"}
    with pytest.raises(ClickheatError, match="other DataLoaders"):
        clickheat.compare(events, "logistic", estimators={"mine": learn}, test_from="2024-04-01")
    with pytest.raises(ClickheatError, match="'lookback' is fixed by the DataLoaders"):
        clickheat.compare(dls, "logistic", lookback="3d")


def test_run_from_learner_scores_without_torch_and_supports_all_applications(learn, events, tmp_path):
    run = clickheat.from_learner(learn)
    scorecard = clickheat.results(run).loc["network"]
    assert scorecard["skill"] > 0.03
    assert 0.8 < scorecard["predicted_over_actual"] < 1.25

    run.save(tmp_path / "run")
    events.write_parquet(tmp_path / "events.parquet")
    code = "import sys, clickheat; clickheat.score('run', 'events.parquet', out='scores.parquet')\n"
    code += "assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
    subprocess_probabilities = pl.read_parquet(tmp_path / "scores.parquet")["probability"]
    np.testing.assert_allclose(subprocess_probabilities, run.score(events)["probability"], atol=1e-6)

    loaded_run = clickheat.load(tmp_path / "run")
    moments = learn.dls.valid.items.head(128)
    expected_embeddings = learn.model.body(learn.dls.valid.one_batch()[0]).relu().detach()
    np.testing.assert_allclose(loaded_run.embed(events, moments).iloc[:, 2:], expected_embeddings, atol=1e-4)
    assert clickheat.cluster(loaded_run, events, k=3)["segment"].nunique() == 3
    assert len(clickheat.explain(loaded_run, events, moments["user"][0])) > 0

    with open_test_client(loaded_run, tmp_path / "state") as client:
        live_probability = client.post("/events", json=make_event()).json()["probability"]
    batch_probability = loaded_run.score(pl.DataFrame([make_event()]))["probability"][0]
    assert live_probability == pytest.approx(batch_probability, abs=1e-4)


@pytest.mark.parametrize(
    ("network", "message_pattern"),
    [
        (NumpyNetwork(3, 2), "cannot be exported to ONNX.*numpy"),
        (nn.Sequential(nn.Flatten(), nn.Linear(8 * 41, 1)), r"returned \(2, 1\)"),
        (nn.Linear(5, 2), r"shape \(2, 1, 8, 41\)"),
        ("resnet0", "no network called"),
    ],
)
def test_invalid_network_is_rejected_before_training(dls, network, message_pattern):
    with pytest.raises(ClickheatError, match=message_pattern):
        clickheat.learner(dls, network)


def test_resnet_backbone_is_frozen_until_fine_tune_with_custom_loss(shop_events):
    hyperparameters = clickheat.Hyperparameters(max_moments=256, held_out_flops=1e9)
    dls = clickheat.dataloaders(
        shop_events, layout="classic", rows="checkout", lookback="30m", bs=64, hyperparameters=hyperparameters
    )
    learn = clickheat.learner(dls, "resnet18", loss_func=FocalLossFlat())
    assert learn.model(dls.one_batch()[0]).shape == (64, 2)
    stem_weight = learn.model.body.backbone.conv1.weight
    initial_stem_weight = stem_weight.clone()
    learn.freeze()
    learn.fit(1)
    assert torch.equal(stem_weight, initial_stem_weight)
    learn.fine_tune(1)
    assert not torch.equal(stem_weight, initial_stem_weight)


def test_learner_accepts_any_timm_model_name(dls):
    learn = clickheat.learner(dls, "test_resnet", pretrained=False)
    assert learn.model(dls.one_batch()[0]).shape == (128, 2)
