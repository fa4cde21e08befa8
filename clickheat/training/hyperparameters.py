"""The tunable constants of training. The defaults apply to every dataset.

>>> Hyperparameters(members=1).compute_sample_size(conversion_count=100)
50000
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from clickheat.models.features import FeatureGroup


@dataclass(frozen=True, kw_only=True)
class Hyperparameters:
    """The value of the `hyperparameters=` keyword of `train`, `compare`, `run` and `dataloaders`."""

    # The training sample. Conversions carry most of the information, so their count determines its size.
    moments_per_root_conversion: float = 5000  # the sample size is this times sqrt(conversion count)
    max_moments: int = 600_000
    tabular_moments_per_buyer: int = 60  # trees and linear models make many passes, so they need a smaller sample
    min_tabular_moments: int = 25_000
    max_tabular_moments: int = 300_000  # XGBoost uses about 3 kB per moment
    early_clicks: int = 3  # a session's nth click has the weight min(sqrt(early_clicks / n), 1)

    # Networks
    members: int = 2  # the ensemble size; each further member adds little skill and about a third to the scoring time
    width: int = 32  # the convolution's channel count
    hidden: int = 96  # the embedding size
    use_summary: bool = True  # whether `cnn` uses the item rows' last-click values and session means as extra inputs
    batch_size: int = 256
    min_steps: int = 400  # on a small dataset, the batch size is reduced to reach about this many optimizer steps
    learning_rate: float = 5e-3
    weight_decay: float = 0.01
    side_weight: float = 30.0  # the weight of the side targets' mean loss; the conversion loss has weight 1
    min_conversions_for_warm_start: int = 4000  # with fewer, a refit starts from scratch: a second pass would overfit

    # A task that the user states. The number of its independent labels determines how many moments a network sees.
    passes_per_label: float = 4
    max_outcome_moments: int = 150_000
    max_tabular_outcome_moments: int = 100_000

    # Image networks and other slow networks. Costs are floating-point operations (FLOPs) of the forward pass.
    epoch_flops: float = 2.5e13  # the budget that limits the moments in an epoch: a few minutes on two cores
    held_out_flops: float = 6e12  # the budget for each of the validation and the test split
    pretrained_batch_size: int = 128
    pretrained_learning_rate: float = 2e-3
    pretrained_refit_share: float = 0.3  # a refit uses this fraction of the first fit's moments and learning rate
    crop_share: float = 1.0  # the fraction of a heatmap's width that the crop keeps
    crop_anchor: float = 0.0  # 0 keeps the latest columns, and 0.5 the center

    # Trees. A validation split has too few converting users to tune the depth and the penalties reliably.
    tree_learning_rate: float = 0.1
    min_rounds: int = 20  # a noisy validation loss can have its minimum after one or two rounds
    max_rounds: int = 1200
    tree_depth: int | None = None  # by default 5 for purchases, and 4 for other outcomes
    tree_child_weight: float = 2  # XGBoost's min_child_weight, in units of one user's total positive weight
    tree_l2: float = 40  # XGBoost's reg_lambda, in the same units
    extra_features: tuple["FeatureGroup", ...] = ()  # pairs of a function of the examples and its column names

    # The blend and calibration
    network_share: float | None = None  # the network's weight; by default 0.6 for purchases, and 0.4 for others
    slope_l2: float = 60  # shrinks the calibration slope towards 1, in units of converting users
    loose_slope_l2: float = 8  # the same for pretrained networks and a user's models, which may be poorly calibrated
    trend_weight: float = 0.6  # the coefficient of the conversion trend; a dataset is too short to estimate it

    def get_tree_depth(self, is_conversion: bool) -> int:
        """Return `tree_depth`, or its default for the kind of task."""
        return self.tree_depth or (5 if is_conversion else 4)

    def get_network_share(self, is_conversion: bool) -> float:
        """Return `network_share`, or its default for the kind of task. Tuning it on validation data performs worse."""
        if self.network_share is not None:
            return self.network_share
        return 0.6 if is_conversion else 0.4

    def compute_sample_size(self, conversion_count: int) -> int:
        """Return the size of a network's training sample, for a dataset with `conversion_count` conversions."""
        return min(round(self.moments_per_root_conversion * conversion_count**0.5), self.max_moments)

    def compute_tabular_sample_size(self, converting_user_count: int) -> int:
        """Return the size of the training sample of trees and linear models."""
        sample_size = max(self.tabular_moments_per_buyer * converting_user_count, self.min_tabular_moments)
        return min(sample_size, self.max_tabular_moments, self.compute_sample_size(converting_user_count))
