"""The `cnn` network. Heatmap rows are unordered, so its convolution spans all rows and slides along the columns.

A second convolution, along time, nearly doubles the cost and adds no skill.
"""

import torch
from torch import Tensor, nn
from torch.nn.functional import gelu, one_hot, relu

from clickheat.models.networks.classifier import NetworkConfig

COLUMNS_PER_POOL = 4
MIN_POOL_COUNT = 3
MAX_SUMMARY_MAGNITUDE = 1.5  # the standardized summary is clamped to this


class Tower(nn.Module):
    """The encoder of one panel: a convolution over the rows of each column, then learned pooling over the columns.

    The first pool is initialized to select the latest column, and each other pool to average adjacent columns.
    """

    def __init__(self, config: NetworkConfig, column_count: int) -> None:
        super().__init__()
        pool_count = min(max(column_count // COLUMNS_PER_POOL, MIN_POOL_COUNT), column_count)
        membership = one_hot(torch.arange(column_count) * pool_count // column_count).T.float()  # (pools, columns)
        latest_column_pool = torch.eye(1, column_count)
        mean_pools = membership / membership.sum(1, keepdim=True)
        self.output_size = config.channel_count * (1 + pool_count)
        self.stem = nn.Linear(config.row_count, config.channel_count)
        self.pool = nn.Parameter(torch.cat([latest_column_pool, mean_pools]))

    def forward(self, panel: Tensor) -> Tensor:
        """Map `panel` (batch, columns, rows) to features (batch, output_size)."""
        # With a 2-D input, ONNX Runtime fuses the matrix product, the bias and the ReLU.
        features = relu(self.stem(panel.flatten(0, 1)))  # (batch * columns, channels)
        pool_weights = self.pool.expand(panel.shape[0], -1, -1)  # (batch, 1 + pools, columns)
        features = features.unflatten(0, (-1, panel.shape[1]))  # (batch, columns, channels)
        return pool_weights.bmm(features).flatten(1)


class HeatmapNet(nn.Module):
    """One tower per panel, a hidden layer that adds the context and the summary, and a residual block."""

    summary_mean: Tensor
    summary_scale: Tensor

    def __init__(self, config: NetworkConfig) -> None:
        super().__init__()
        towers = [Tower(config, column_count) for column_count in config.panel_widths]
        self.panel_widths = list(config.panel_widths)
        self.towers = nn.ModuleList(towers)
        self.register_buffer("summary_mean", config.summary_mean)
        self.register_buffer("summary_scale", config.summary_scale)
        self.from_towers = nn.Linear(sum(tower.output_size for tower in towers), config.embedding_size)
        self.from_context = nn.Linear(config.context_size + len(config.summary_mean), config.embedding_size, bias=False)
        nn.init.zeros_(self.from_context.weight)
        self.hidden = nn.Linear(config.embedding_size, config.embedding_size)

    def forward(self, heatmaps: Tensor, context: Tensor, summary: Tensor) -> Tensor:
        """Map `heatmaps` (batch, 1, rows, columns), `context` and `summary` to embeddings (batch, embedding_size)."""
        panels = heatmaps[:, 0].mT.split(self.panel_widths, 1)
        return self.forward_panels(context, summary, *panels)

    def forward_panels(self, context: Tensor, summary: Tensor, *panels: Tensor) -> Tensor:
        """Compute the embeddings from `panels` of shape (batch, columns, rows).

        The ONNX graph is exported from this method, which avoids a copy of each heatmap when scoring.
        """
        tower_features = torch.cat([tower(panel) for tower, panel in zip(self.towers, panels, strict=True)], 1)
        summary = (summary - self.summary_mean) * self.summary_scale
        summary = summary.clamp(-MAX_SUMMARY_MAGNITUDE, MAX_SUMMARY_MAGNITUDE)
        hidden = gelu(self.from_towers(tower_features) + self.from_context(torch.cat([context, summary], 1)))
        return hidden + gelu(self.hidden(hidden))
