"""Image backbones from timm, optionally pretrained, with a head that preserves the position of each heatmap cell."""

import math
from pathlib import Path
from typing import Any, NamedTuple

import timm
import torch
from safetensors import SafetensorError
from torch import Tensor, nn
from torch.nn.functional import gelu

from clickheat.core.errors import ClickheatError
from clickheat.heatmap.images import compute_crop_pad_indices
from clickheat.models.networks import PRETRAINED_NETWORK_NAMES
from clickheat.models.networks.classifier import NetworkConfig

WEIGHTS_FILE_NAME = "model.safetensors"
HUB_REVISIONS = {  # the pinned commit of timm/NAME.a1_in1k on huggingface.co
    "resnet18": "491b427b45c94c7fb0e78b5474cc919aff584bbf",
    "resnet34": "0e8757122c4c09b15fb9300c0fd09b3fe89e28bf",
    "resnet50": "767268603ca0cb0bfe326fa87277f19c419566ef",
}
RESNET_OUTPUT_INDEX = 2  # the stem and two stages; later stages would reduce a heatmap to a single position
HEAD_CHANNEL_COUNT = 16
# A cell is 2 pixels wide, because a backbone's first layer halves the resolution. It is 4 pixels wide in a heatmap
# of at most MAX_SMALL_HEATMAP_CELLS, or if the backbone's total stride exceeds MAX_SMALL_STRIDE.
MAX_SMALL_HEATMAP_CELLS = 300
MAX_SMALL_STRIDE = 8


class Crop(NamedTuple):
    """The part of a heatmap's width that the network receives."""

    width_fraction: float = 1.0
    anchor: float = 0.0  # 0 keeps the latest columns, and 0.5 the center


class ImageNetwork(nn.Module):
    """Upscale and crop or pad the heatmap, apply `backbone`, and flatten its feature map into an embedding.

    Global pooling, as in an ImageNet head, would discard the row and the age of each event.
    """

    pixel_rows: Tensor  # the heatmap row of each image row
    pixel_columns: Tensor  # the heatmap column of each image column

    def __init__(self, backbone: nn.Module, config: NetworkConfig, crop: Crop) -> None:
        super().__init__()
        row_count = config.row_count
        column_count = sum(config.panel_widths)
        cell_size, height, width = _compute_image_size(backbone, row_count, column_count, crop.width_fraction)
        row_indices = compute_crop_pad_indices(cell_size * row_count, height, 0.5)
        column_indices = compute_crop_pad_indices(cell_size * column_count, width, crop.anchor)
        self.register_buffer("pixel_rows", torch.tensor(row_indices) // cell_size)
        self.register_buffer("pixel_columns", torch.tensor(column_indices) // cell_size)

        self.backbone = backbone.eval()  # so that the shape probe does not update batch normalization statistics
        with torch.no_grad():
            feature_map = self._compute_feature_map(torch.zeros(1, 1, row_count, column_count))
        _, channel_count, map_height, map_width = feature_map.shape
        self.reduce = nn.Sequential(
            nn.Conv2d(channel_count, HEAD_CHANNEL_COUNT, 1, bias=False),
            nn.BatchNorm2d(HEAD_CHANNEL_COUNT),
        )
        self.from_map = nn.Linear(HEAD_CHANNEL_COUNT * map_height * map_width, config.embedding_size)
        self.from_context = nn.Linear(config.context_size, config.embedding_size, bias=False)
        nn.init.zeros_(self.from_context.weight)
        self.train().to(memory_format=torch.channels_last)

    def forward(self, heatmaps: Tensor, context: Tensor, summary: Tensor) -> Tensor:
        """Map `heatmaps` (batch, 1, rows, columns) and `context` to embeddings. `summary` is ignored."""
        feature_map = torch.relu(self.reduce(self._compute_feature_map(heatmaps)))  # (batch, channels, height, width)
        return gelu(self.from_map(feature_map.flatten(1)) + self.from_context(context))

    def _compute_feature_map(self, heatmaps: Tensor) -> Tensor:
        images = heatmaps.index_select(2, self.pixel_rows).index_select(3, self.pixel_columns)
        feature_map = self.backbone(images)[-1]
        if getattr(self.backbone, "output_fmt", None) == "NHWC":
            return feature_map.permute(0, 3, 1, 2)
        return feature_map


def _compute_image_size(
    backbone: Any, row_count: int, column_count: int, width_fraction: float
) -> tuple[int, int, int]:
    """Return the cell size, and the height and width of the image for the timm `backbone`, all in pixels."""
    if backbone.pretrained_cfg.get("fixed_input_size"):
        height, width = backbone.pretrained_cfg["input_size"][1:]
        cell_size = max(min(height // row_count, width // column_count), 1)
        return cell_size, height, width
    stride = backbone.feature_info.reduction()[-1]
    is_small_heatmap = row_count * column_count <= MAX_SMALL_HEATMAP_CELLS
    cell_size = 4 if is_small_heatmap or stride > MAX_SMALL_STRIDE else 2
    cropped_column_count = width_fraction * column_count
    height = math.ceil(cell_size * row_count / stride) * stride
    width = math.ceil(round(cell_size * cropped_column_count) / stride) * stride
    return cell_size, height, width


def make_backbone(name: str, pretrained: bool, weights_path: str | None = None) -> nn.Module:
    """Create the timm network `name` as a feature extractor with one input channel.

    If `pretrained` is true, the weights come from `weights_path` or are downloaded.
    """
    if not timm.is_model(name):
        raise ClickheatError(
            f"There is no network called {name!r}. Pass cnn, a name from timm.list_models(), or an nn.Module."
        )
    weights_file = None
    timm_options: dict[str, Any] = {}
    if pretrained and (weights_path or name in HUB_REVISIONS):
        weights_file = resolve_weights_path(name, weights_path)
        timm_options["pretrained_cfg_overlay"] = {"file": str(weights_file)}
    output_index = RESNET_OUTPUT_INDEX if name in PRETRAINED_NETWORK_NAMES else -1
    try:
        if pretrained and weights_path:
            timm.create_model(name, pretrained=True, **timm_options)  # only a complete network validates every weight
        return timm.create_model(
            name, pretrained, features_only=True, out_indices=(output_index,), in_chans=1, **timm_options
        )
    except (OSError, SafetensorError, RuntimeError, KeyError) as error:
        if weights_file:
            raise ClickheatError(f"{weights_file} does not contain {name}'s weights. {_format_remedy(name)}") from error
        raise ClickheatError(
            f"timm could not create {name}: {error}. Try pretrained=False, or another network."
        ) from error


def resolve_weights_path(name: str, weights_path: str | Path | None = None) -> Path:
    """Return the file with the ImageNet weights of `name`.

    `weights_path` is that file or its directory. Without it, the file comes from huggingface.co or its local cache.
    """
    from huggingface_hub import hf_hub_download

    if weights_path:
        path = Path(weights_path).expanduser()
        if not path.is_file():
            path = path / WEIGHTS_FILE_NAME
        if not path.exists():
            raise ClickheatError(f"{path} does not exist. {_format_remedy(name)}")
        return path
    try:
        return Path(hf_hub_download(f"timm/{name}.a1_in1k", WEIGHTS_FILE_NAME, revision=HUB_REVISIONS[name]))
    except Exception as error:  # the client raises huggingface_hub, httpx and operating system errors
        cause = f"{name}'s weights could not be downloaded ({type(error).__name__}), and --weights was not set"
        raise ClickheatError(f"{cause}. {_format_remedy(name)}") from error


def _format_remedy(name: str) -> str:
    repository = f"timm/{name}.a1_in1k" if name in HUB_REVISIONS else "timm"
    return (
        f"Download {WEIGHTS_FILE_NAME} from https://huggingface.co/{repository} to a directory, "
        "and pass that directory as --weights."
    )
