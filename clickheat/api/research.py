"""The research loop: fastai's DataLoaders and Learner for heatmaps, and the conversion of a Learner to a Run."""

import warnings
from functools import partial
from typing import Any

from fastcore.basics import listify
from torch import nn

from clickheat.api.common import parse_options
from clickheat.applications.report import notebook_amounts  # noqa: F401  (registers the plots of amounts with fastai)
from clickheat.applications.report.notebook import show_heatmap
from clickheat.core.configuration import DatasetConfig
from clickheat.core.errors import ClickheatError
from clickheat.data.ingest.events import Source
from clickheat.dataset.loader import load_dataset
from clickheat.inference.build import build_run
from clickheat.inference.run import Run
from clickheat.models.networks import NATIVE_NETWORK_NAMES, PRETRAINED_NETWORK_NAMES
from clickheat.models.networks.export import export_network
from clickheat.training.dataloaders import HeatmapDataLoaders
from clickheat.training.factory import count_flops, make_network
from clickheat.training.hyperparameters import Hyperparameters
from clickheat.training.learner import Learner, TimeEstimateCallback, make_learner

with warnings.catch_warnings(action="ignore"):  # importing fastai triggers deprecation warnings in torch and pandas
    import fastai.callback.progress
    import fastai.vision.learner  # noqa: F401  (registers the image layouts of show_batch and plot_top_losses)

CUSTOM_NETWORK_NAME = "network"


@parse_options
def dataloaders(
    events: Source, *, bs: int = 128, hyperparameters: Hyperparameters | None = None, config: DatasetConfig
) -> HeatmapDataLoaders:
    """Return fastai DataLoaders of heatmaps, split by time. `events` is an export or a rendered directory.

    Each training epoch is a new sample that oversamples rare labels, with weights that remove the bias. The test
    period is in neither loader: `compare` and `from_learner` evaluate on it.
    """
    if bs < 2:
        raise ClickheatError(f"bs cannot be {bs}. Give a batch size of 2 or more.")
    dataset = load_dataset(events, config)
    plot_heatmap = partial(show_heatmap, dataset.examples.encoder.renderer)
    return HeatmapDataLoaders.from_dataset(dataset, hyperparameters or Hyperparameters(), bs, plot_heatmap)


def learner(
    dls: HeatmapDataLoaders,
    network: str | nn.Module = "cnn",
    *,
    pretrained: bool | None = None,
    weights: str | None = None,
    **keywords: Any,
) -> Learner:
    """Return a fastai Learner for `cnn`, a ResNet, any timm name, or your own module. Other keywords go to `Learner`.

    Your module maps (batch, 1, rows, columns) to two logits, or for an amount to one. By default only `resnet18`,
    `resnet34` and `resnet50` are pretrained. A slow network gets a copy of `dls` with shorter epochs.
    """
    _check_dataloaders_type(dls)
    sample = dls.train_ds.examples
    name = CUSTOM_NETWORK_NAME
    if isinstance(network, str):
        name = network
        weights = weights or dls.data.settings.weights
        if pretrained is None:
            pretrained = name in PRETRAINED_NETWORK_NAMES or bool(weights)
        network = make_network(name, sample, dls.hyperparameters, dls.data.settings.seed, pretrained, weights)

    flops = count_flops(network, sample)
    if name not in (*NATIVE_NETWORK_NAMES, *PRETRAINED_NETWORK_NAMES):
        export_network(name, [network], sample)  # refuses a network that ONNX cannot represent, before any training
    dls = _limit_to_flops_budget(dls, flops)

    callbacks = listify(keywords.pop("cbs", None))
    if name not in NATIVE_NETWORK_NAMES:
        callbacks = [*callbacks, TimeEstimateCallback(print)]
    learn = make_learner(dls, network, dls.hyperparameters.side_weight, callbacks, **keywords)
    learn.network_name = name
    return learn


def from_learner(learn: Learner) -> Run:
    """Return the network of `learn` as a Run, calibrated on the validation period and evaluated on the test period."""
    _check_dataloaders_type(learn.dls)
    name = getattr(learn, "network_name", CUSTOM_NETWORK_NAME).replace("/", "-")
    result = build_run(
        learn.dls.data,
        [],
        selected_model=name,
        refit=False,
        estimators={name: learn},
        hyperparameters=learn.dls.hyperparameters,
    )
    return result.final_run


def _limit_to_flops_budget(dls: HeatmapDataLoaders, flops_per_heatmap: float) -> HeatmapDataLoaders:
    """Return `dls`, or a smaller copy if an epoch or a validation pass would exceed its budget of operations."""
    max_epoch_size = round(dls.hyperparameters.epoch_flops / flops_per_heatmap)
    max_valid_size = round(dls.hyperparameters.held_out_flops / flops_per_heatmap)
    if len(dls.train_ds) <= max_epoch_size and len(dls.valid_ds) <= max_valid_size:
        return dls
    epoch_size = min(max_epoch_size, len(dls.train_ds))
    limited_dls = HeatmapDataLoaders.from_dataset(
        dls.data, dls.hyperparameters, dls.bs, dls.valid_ds.show, epoch_size, max_valid_size
    )
    limited_dls.train.after_batch = dls.train.after_batch
    limited_dls.valid.after_batch = dls.valid.after_batch
    return limited_dls


def _check_dataloaders_type(dls: object) -> None:
    if not isinstance(dls, HeatmapDataLoaders):
        raise ClickheatError(
            f"This needs the DataLoaders that clickheat.dataloaders makes, not a {type(dls).__name__}."
        )
