"""Legacy code, used only to score the ResNet runs of format 1: a frozen ImageNet body with fastai's standard head.

No trainer creates this model; current ResNets are in `image.py`. It is the only model that imports torch to score.
Its body runs in bfloat16 where the hardware supports it, so a score can differ by 0.1 between machines.
"""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np
import safetensors.torch
import torch
import torchvision
from fastai.vision.core import imagenet_stats
from fastai.vision.learner import create_head
from torch import nn
from torch.fx.experimental.optimization import fuse

from clickheat.dataset.examples import Examples
from clickheat.heatmap.images import IMAGE_SIZE, PALETTE, compute_crop_pad_indices, upscale_heatmap
from clickheat.heatmap.renderer import Renderer
from clickheat.models.base import Model, ModelConfig
from clickheat.models.networks.device import get_default_device, has_bfloat16

BATCH_SIZE = 4  # every batch is padded to this size, so that rounding does not depend on the number of heatmaps
# Format 1 runs were trained with these values.
EMBEDDING_SIZE = 128
BATCH_NORM_EPSILON = 1e-2


@dataclass(frozen=True, eq=False, repr=False)
class FrozenResNet(Model):
    """The ResNet of a format 1 run. The weights are the contents of its two safetensors files."""

    has_embeddings = True

    renderer: Renderer  # has the classic layout, regardless of the run's layout
    body_weights: bytes
    head_weights: bytes

    @torch.inference_mode()
    def predict_logits(self, examples: Examples) -> np.ndarray:
        embeddings = torch.from_numpy(self.compute_embeddings(examples))
        return self._head[-1](embeddings)[:, 0].numpy()

    @torch.inference_mode()
    def compute_embeddings(self, examples: Examples) -> np.ndarray:
        heatmaps = self.renderer.render_heatmaps(examples.history, examples.windows)
        unique_heatmaps, inverse_indices = np.unique(heatmaps, axis=0, return_inverse=True)
        batch_count = len(unique_heatmaps) // BATCH_SIZE + 1
        padded_heatmaps = np.resize(unique_heatmaps, (batch_count * BATCH_SIZE, *self.renderer.shape))
        features = torch.cat([self._extract_features(batch) for batch in np.split(padded_heatmaps, batch_count)])
        return self._head[:-1](features).numpy()[inverse_indices]

    def save(self, directory: Path) -> ModelConfig:
        (directory / f"{self.name}.safetensors").write_bytes(self.body_weights)
        (directory / f"{self.name}-head.safetensors").write_bytes(self.head_weights)
        return {"kind": "frozen-resnet", "name": self.name, "heatmap": self.renderer.to_json()}

    @classmethod
    def load(cls, config: ModelConfig, directory: Path) -> Self:
        """Restore the model from its files in `directory`."""
        name = config["name"]
        return cls(
            name=name,
            renderer=Renderer.from_json(config["heatmap"]),
            body_weights=(directory / f"{name}.safetensors").read_bytes(),
            head_weights=(directory / f"{name}-head.safetensors").read_bytes(),
        )

    def _extract_features(self, heatmaps: np.ndarray) -> torch.Tensor:
        """Convert `heatmaps` to RGB images, and return the max-pooled and mean-pooled feature maps of the body."""
        images = np.stack([upscale_heatmap(heatmap) for heatmap in heatmaps])
        row_indices = compute_crop_pad_indices(images.shape[1], IMAGE_SIZE, 0.5)
        column_indices = compute_crop_pad_indices(images.shape[2], IMAGE_SIZE, 0)
        intensities = images[:, row_indices][:, :, column_indices].astype(np.int64, order="C")

        body_parameter = next(self._body.parameters())  # supplies the device and the dtype
        channel_mean, channel_std = imagenet_stats
        palette = torch.from_numpy((PALETTE / 255 - channel_mean) / channel_std).to(body_parameter)
        rgb_images = palette[torch.from_numpy(intensities).to(body_parameter.device)].permute(0, 3, 1, 2)
        feature_maps = self._body(rgb_images).float()
        features = torch.cat([feature_maps.amax((2, 3)), feature_maps.mean((2, 3))], 1)
        return features.half().float().cpu()  # format 1 rounded the features to float16

    @cached_property
    def _body(self) -> nn.Module:
        resnet = torchvision.models.get_model(self.name)
        resnet.fc = nn.Identity()
        resnet.load_state_dict(safetensors.torch.load(self.body_weights))
        convolution_layers = list(resnet.children())[:-2]  # without the pooling layer and the classifier
        body = fuse(nn.Sequential(*convolution_layers).eval())
        device = get_default_device()
        dtype = torch.bfloat16 if has_bfloat16(device) else torch.float32
        return body.to(device, dtype, memory_format=torch.channels_last)  # type: ignore[call-overload]

    @cached_property
    def _head(self) -> nn.Sequential:
        state_dict = safetensors.torch.load(self.head_weights)
        head = create_head(len(state_dict["0.weight"]), 1, [EMBEDDING_SIZE], pool=False)
        head[0].eps = BATCH_NORM_EPSILON
        head[-1] = nn.Linear(EMBEDDING_SIZE, 1)
        head.load_state_dict(state_dict)
        return head.eval()
