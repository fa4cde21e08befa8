"""The configuration and the output head that all built-in networks have in common."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.functional import pad


@dataclass(frozen=True, kw_only=True)
class NetworkConfig:
    """The sizes of a network's inputs and layers, and the standardization of its summary input."""

    row_count: int
    panel_widths: tuple[int, ...]  # the column count of each heatmap panel
    context_size: int
    summary_mean: Tensor
    summary_scale: Tensor
    channel_count: int  # of a tower's convolution
    embedding_size: int
    is_classification: bool = True


class Classifier(nn.Module):
    """A `body` that computes an embedding, and a linear `head` for the label and the side targets."""

    def __init__(self, body: nn.Module, config: NetworkConfig, target_means: Tensor) -> None:
        """Initialize the head's bias to the logits of `target_means`, which begins with the mean label.

        An amount is standardized, so its logit starts at 0.
        """
        super().__init__()
        self.body = body
        self.context_size = config.context_size
        self.summary_size = len(config.summary_mean)
        self.head = nn.Linear(config.embedding_size, len(target_means))
        self.head.bias.data = torch.logit(target_means, eps=1e-4)
        self.is_classification = config.is_classification
        if not config.is_classification:
            self.head.bias.data[0] = 0

    def forward(
        self,
        heatmaps: Tensor,
        context: Tensor | None = None,
        summary: Tensor | None = None,
        with_side_targets: bool = False,
    ) -> Tensor:
        """Map `heatmaps` (batch, 1, rows, columns) to the two class logits, and optionally the side targets' logits.

        The negative class has the constant logit 0, and an amount has a single logit. `context` and `summary` default
        to zeros.
        """
        if context is None:
            context = heatmaps.new_zeros(len(heatmaps), self.context_size)
        if summary is None:
            summary = heatmaps.new_zeros(len(heatmaps), self.summary_size)
        logits = self.head(self.body(heatmaps, context, summary))
        logits = logits if with_side_targets else logits[:, :1]
        return pad(logits, (1, 0)) if self.is_classification else logits
