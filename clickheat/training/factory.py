"""Create a network by name, sized for a dataset, and measure its computational cost."""

import copy

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from clickheat.core.errors import ClickheatError
from clickheat.dataset.examples import Examples
from clickheat.models.networks.classifier import Classifier, NetworkConfig
from clickheat.models.networks.compact import HeatmapNet
from clickheat.training.dataloaders import HeatmapBatch
from clickheat.training.hyperparameters import Hyperparameters

INITIALIZATION_SAMPLE_SIZE = 4000  # moments from which the head's bias and the summary's scale are estimated
SUMMARY_STD = 0.6  # the standard deviation to which each summary input is scaled
PROBE_BATCH_SIZE = 2


def make_network(
    name: str,
    sample: Examples,
    hyperparameters: Hyperparameters,
    seed: int,
    pretrained: bool = False,
    weights_path: str | None = None,
) -> Classifier:
    """Create the network `name`, which is `cnn` or a timm model. `sample` is a shuffled training sample."""
    device_batch = HeatmapBatch.from_examples(sample.take_rows(slice(INITIALIZATION_SAMPLE_SIZE)))
    batch = HeatmapBatch(*(tensor.cpu() for tensor in device_batch))
    panels = sample.encoder.renderer.layout.panels.values()
    config = NetworkConfig(
        row_count=batch.heatmap.shape[2],
        panel_widths=tuple(panel.stop - panel.start for panel in panels),
        context_size=batch.context.shape[1],
        summary_mean=batch.summary.mean(0),
        summary_scale=SUMMARY_STD * hyperparameters.use_summary / (batch.summary.std(0, correction=0) + 1e-3),
        channel_count=hyperparameters.width,
        embedding_size=hyperparameters.hidden,
        is_classification=sample.objective.is_classification,
    )
    target_means = _compute_target_means(batch)
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(seed)
        if name == "cnn":
            return Classifier(HeatmapNet(config), config, target_means)
        from clickheat.models.networks.image import Crop, ImageNetwork, make_backbone  # timm is slow to import

        backbone = make_backbone(name, pretrained, weights_path)
        crop = Crop(hyperparameters.crop_share, hyperparameters.crop_anchor)
        return Classifier(ImageNetwork(backbone, config, crop), config, target_means)


def count_flops(network: nn.Module, examples: Examples) -> float:
    """Return the floating-point operations of `network`'s forward pass for one heatmap of `examples`.

    Raise ClickheatError if `network` does not map each heatmap to two logits, or for an amount to one.
    """
    heatmaps = HeatmapBatch.from_examples(examples.take_rows(slice(PROBE_BATCH_SIZE))).heatmap.cpu()
    output_count = 2 if examples.objective.is_classification else 1
    expected_shape = (PROBE_BATCH_SIZE, output_count)
    requirement = f"The network must map heatmaps of shape {tuple(heatmaps.shape)} to logits of shape {expected_shape}"
    try:
        with torch.no_grad(), FlopCounterMode(display=False) as flop_counter:
            actual_shape = copy.deepcopy(network).cpu().eval()(heatmaps).shape
    except Exception as error:  # a user's module can raise anything
        raise ClickheatError(f"{requirement}, but it raised {type(error).__name__}: {error}") from error
    if actual_shape != expected_shape:
        raise ClickheatError(
            f"{requirement}, but it returned {tuple(actual_shape)}. "
            f"Use nn.Linear(..., {output_count}) as its last layer."
        )
    return max(flop_counter.get_total_flops() / PROBE_BATCH_SIZE, 1)


def _compute_target_means(batch: HeatmapBatch) -> Tensor:
    """Return the weighted mean of the label, followed by that of each side target."""
    targets = torch.column_stack([batch.label, batch.side_targets])
    return batch.weight @ targets / batch.weight.sum()
