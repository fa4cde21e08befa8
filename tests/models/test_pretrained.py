"""Fine-tuned ResNets, with their real pretrained weights, on small heatmaps."""

from functools import partial

import huggingface_hub
import numpy as np
import polars as pl
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

import clickheat
from clickheat import ClickheatError, Hyperparameters
from clickheat.api import demo
from clickheat.models.networks.classifier import NetworkConfig
from clickheat.models.networks.image import Crop, ImageNetwork, make_backbone, resolve_weights_path

SMALL_HEATMAP_OPTIONS = {"rows": "add_to_cart,checkout", "lookback": "30m"}


@pytest.fixture(scope="module")
def resnet_run_and_directory(shop_events, tmp_path_factory):
    base_directory = tmp_path_factory.mktemp("pretrained")
    rendered_directory = base_directory / "rendered"
    run_directory = base_directory / "run"
    clickheat.render(shop_events, out=rendered_directory, layout="classic", moments="last", **SMALL_HEATMAP_OPTIONS)
    return clickheat.train(rendered_directory, "resnet18", epochs=3, out=run_directory), run_directory


@pytest.fixture
def disabled_downloads(monkeypatch):
    def raise_connection_error(*_, **__):
        raise ConnectionError

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", raise_connection_error)


def test_saved_resnet_is_accurate_and_scores_and_embeds_offline(
    resnet_run_and_directory, shop_events, disabled_downloads
):
    run, run_directory = resnet_run_and_directory
    assert run.held_out.metrics["resnet18"]["roc_auc"] > 0.9
    events = shop_events.filter(pl.col("user") <= "u000200")
    loaded_run = clickheat.load(run_directory)
    np.testing.assert_allclose(loaded_run.score(events)["probability"], run.score(events)["probability"], atol=1e-6)
    assert loaded_run.embed(events).shape == (200, 2 + 96)
    assert loaded_run.embed(events, at=events.head(0)).shape == (0, 2 + 96)


def test_flop_budget_subsamples_evaluation_and_training_time_is_logged(shop_events, caplog):
    caplog.set_level("INFO", "clickheat")
    hyperparameters = Hyperparameters(epoch_flops=5e9, held_out_flops=8e9)
    sampled_metrics = clickheat.compare(
        shop_events, "resnet18,logistic", hyperparameters=hyperparameters, **SMALL_HEATMAP_OPTIONS
    )
    unsampled_metrics = clickheat.compare(shop_events, "logistic", layout="classic", **SMALL_HEATMAP_OPTIONS)
    assert sampled_metrics["moments"].nunique() == 1
    assert sampled_metrics["moments"].iloc[0] < unsampled_metrics["moments"].iloc[0]
    calibration_ratios = sampled_metrics["predicted_over_actual"]
    assert 0.6 < calibration_ratios["resnet18"] / calibration_ratios["logistic"] < 1.6
    assert "heatmaps will take about" in caplog.text


@pytest.mark.parametrize(("anchor", "keeps_latest_columns"), [(0.0, True), (0.5, False)])
def test_only_left_anchored_crop_keeps_latest_columns(anchor, keeps_latest_columns):
    unused_summary = torch.zeros(1)
    config = NetworkConfig(
        row_count=8,
        panel_widths=(41,),
        context_size=1,
        summary_mean=unused_summary,
        summary_scale=unused_summary,
        channel_count=1,
        embedding_size=4,
    )
    network = ImageNetwork(make_backbone("resnet18", False), config, Crop(0.75, anchor)).eval()
    heatmaps = torch.zeros(2, 1, 8, 41)
    heatmaps[1, :, :, :3] = 1
    empty_embedding, recent_activity_embedding = network(heatmaps, torch.zeros(2, 1), unused_summary)
    assert torch.allclose(empty_embedding, recent_activity_embedding) != keeps_latest_columns


def test_weights_load_from_directory_and_errors_name_the_cause(tmp_path, request):
    weights_path = resolve_weights_path("resnet18")
    request.getfixturevalue("disabled_downloads")
    with pytest.raises(ClickheatError, match=r"could not be downloaded.*--weights"):
        make_backbone("resnet18", True)
    with pytest.raises(ClickheatError, match="does not exist"):
        make_backbone("resnet18", True, str(tmp_path))

    state_dict = make_backbone("resnet18", True, str(weights_path.parent)).state_dict()
    assert torch.equal(state_dict["layer2.1.conv2.weight"], load_file(weights_path)["layer2.1.conv2.weight"])

    with pytest.raises(ClickheatError, match="does not contain resnet34's weights"):
        make_backbone("resnet34", True, str(weights_path))
    (tmp_path / "model.safetensors").write_text("{}")
    with pytest.raises(ClickheatError, match="does not contain resnet18's weights"):
        make_backbone("resnet18", True, str(tmp_path))


def test_classic_demo_writes_run_images_top_losses_and_segments(tmp_path, monkeypatch):
    monkeypatch.setattr(demo, "CLASSIC_USER_COUNT", 1500)
    hyperparameters = Hyperparameters(epoch_flops=2e10, held_out_flops=3e10)
    monkeypatch.setattr(demo, "build_run", partial(demo.build_run, hyperparameters=hyperparameters))
    output_directory = tmp_path / "demo"
    clickheat.demo(output_directory, classic=True)
    assert list(clickheat.results(output_directory).index) == ["base-rate", "xgb-rfm", "resnet18"]
    assert len(list((output_directory / "pictures" / "images").iterdir())) > 1400
    report_html = (output_directory / "report.html").read_text()
    assert "simulated shop" in report_html
    assert "the resnet18 model" in report_html
    assert Image.open(output_directory / "top_losses.png").width > 500
    assert pl.read_csv(output_directory / "segments" / "segments.csv")["user"].n_unique() == 1500
