"""The fastai Learner that trains every network, and its callbacks."""

import copy
import time
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from threading import Event

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits

from clickheat.core.objectives import Objective, TweedieDeviance
from clickheat.models.networks.classifier import Classifier
from clickheat.models.networks.device import get_default_device, has_bfloat16
from clickheat.training.dataloaders import HeatmapBatch, HeatmapDataLoaders

with warnings.catch_warnings(action="ignore"):  # importing fastai triggers deprecation warnings in torch and pandas
    import fastai.callback.schedule  # noqa: F401  (adds fit_one_cycle to Learner)
    from fastai.callback.core import Callback, CancelFitException
    from fastai.callback.core import TrainEvalCallback as TrainEvalCallback
    from fastai.learner import Learner

TIMED_STEP_COUNT = 3  # a time estimate uses the fastest of these steps
VALIDATION_STEP_COST = 0.5  # relative to a training step
MAX_LOG_RATIO = 40  # of a predicted amount to the mean label; keeps the loss and its gradient finite in float32
BACKBONE_PREFIX = "body.backbone."  # of the parameter names of an ImageNetwork's backbone


class CrossEntropy(nn.CrossEntropyLoss):
    """Cross entropy with the two hooks that fastai's `get_preds` and interpretation classes call."""

    def activation(self, logits: Tensor) -> Tensor:
        """Return the class probabilities."""
        return logits.softmax(1)

    def decodes(self, logits: Tensor) -> Tensor:
        """Return the predicted class indices."""
        return logits.argmax(1)


class AmountLoss(nn.Module):
    """The loss of an amount's `objective`, for predictions and labels of shape (batch,) in the labels' unit."""

    def __init__(self, objective: Objective) -> None:
        super().__init__()
        self.objective = objective
        self.reduction = "mean"  # fastai sets it to "none" for the loss of each moment

    def forward(self, predictions: Tensor, labels: Tensor) -> Tensor:
        scale = self.objective.scale
        if isinstance(self.objective, TweedieDeviance):
            roots = (predictions / scale).sqrt()
            losses = ((labels / scale).sqrt() - roots) ** 2 / roots
        else:
            losses = ((predictions - labels) / scale) ** 2 / 2
        return losses.mean() if self.reduction == "mean" else losses

    def activation(self, predictions: Tensor) -> Tensor:
        """Return `predictions` as a vector, because `get_preds` reduces a single prediction to a scalar."""
        return torch.atleast_1d(predictions)


class BatchAdapterCallback(Callback):
    """Route the fields of a HeatmapBatch to the model, the loss and the metrics, and weight the training loss.

    A user's module receives only the heatmap. A Classifier also receives the context and the summary, and is trained
    on the side targets. The weights correct for the sampling, with any loss function. An amount's logit is converted to
    its prediction, so that any loss or metric compares it with the label in the same unit.
    """

    order = 5  # after `get_preds` has gathered its inputs

    def __init__(self, objective: Objective, side_weight: float) -> None:
        self.objective = objective
        self.side_weight = side_weight
        self.exit_stack = ExitStack()  # holds a context manager from one hook to the next

    def before_batch(self) -> None:
        """Select the model's inputs, and enable mixed precision for a Classifier's training step."""
        learn = self.learn
        self.batch = HeatmapBatch(*learn.xb, *learn.yb)
        self.is_classifier = isinstance(learn.model, Classifier)
        learn.yb = (self.batch.label,)
        if self.is_classifier:
            learn.xb = (self.batch.heatmap, self.batch.context, self.batch.summary, learn.training)
            if learn.training:
                self.exit_stack.enter_context(_autocast_bfloat16())  # fastai's `to_bf16` supports only CUDA

    def after_pred(self) -> None:
        """Reduce the output to the class logits or the predicted amount. In training, disable the loss reduction."""
        self.exit_stack.close()
        learn = self.learn
        if learn.training:
            self.exit_stack.enter_context(learn.loss_not_reduced())
        if learn.training and self.is_classifier:
            label_logit_count = learn.pred.shape[1] - self.batch.side_targets.shape[1]
            learn.pred, self.side_logits = learn.pred.float().tensor_split([label_logit_count], 1)
        if not self.objective.is_classification:
            learn.pred = _to_amounts(learn.pred[:, 0].float(), self.objective)

    def after_loss(self) -> None:
        """In training, add the side targets' loss and reduce the per-moment losses with the sample weights."""
        self.exit_stack.close()
        learn = self.learn
        if not learn.training:
            return
        losses = learn.loss_grad.reshape(len(self.batch.weight), -1).mean(1)
        if self.is_classifier:
            side_losses = binary_cross_entropy_with_logits(self.side_logits, self.batch.side_targets, reduction="none")
            losses = losses + self.side_weight * side_losses.mean(1)
        learn.loss_grad = (losses * self.batch.weight).mean()
        learn.loss = learn.loss_grad.detach()

    def after_batch(self) -> None:
        """Exit any context manager that an interrupted batch left open."""
        self.exit_stack.close()

    before_fit = after_batch
    before_validate = after_batch


class TimeEstimateCallback(Callback):
    """Time a training step on a copy of the model, and pass the estimated duration of the fit to `log_message`."""

    def __init__(self, log_message: Callable[[str], object]) -> None:
        self.log_message = log_message

    def before_train(self) -> None:
        """Report the estimate before the first epoch, except during `lr_find`."""
        learn = self.learn
        if learn.epoch or hasattr(learn, "lr_finder"):
            return
        steps_per_epoch = len(learn.dls.train) + VALIDATION_STEP_COST * len(learn.dls.valid)
        seconds = self._measure_step_seconds() * learn.n_epoch * steps_per_epoch
        duration = f"{max(seconds, 2):.0f} seconds" if seconds < 100 else f"{seconds / 60:.0f} minutes"
        heatmap_count = learn.n_epoch * len(learn.dls.train.dataset)
        self.log_message(f"Training on {heatmap_count:,} heatmaps will take about {duration}.")

    def _measure_step_seconds(self) -> float:
        train_loader = self.learn.dls.train
        model = copy.deepcopy(self.learn.model).train()
        batch = HeatmapBatch.from_examples(train_loader.dataset.examples.take_rows(slice(train_loader.bs)))
        step_seconds = []
        for _ in range(TIMED_STEP_COUNT):
            start_time = time.perf_counter()
            with _autocast_bfloat16(enabled=isinstance(model, Classifier)):
                model(batch.heatmap).float().sum().backward()
            step_seconds.append(time.perf_counter() - start_time)
        return min(step_seconds)


class ProgressUpdateCallback(Callback):
    """Call `advance_progress` after each batch, and cancel the fit once `stop_event` is set."""

    def __init__(self, advance_progress: Callable[[int], None], stop_event: Event) -> None:
        self.advance_progress = advance_progress
        self.stop_event = stop_event

    def after_batch(self) -> None:
        self.advance_progress(1)
        if self.stop_event.is_set():
            raise CancelFitException


def make_learner(
    dls: HeatmapDataLoaders, model: nn.Module, side_weight: float, cbs: list[Callback], **learner_options: object
) -> Learner:
    """Create a Learner with AdamW and the task's loss. `learner_options` go to fastai and override those defaults."""
    examples = dls.train_ds.examples
    objective = examples.objective
    if objective.is_classification and not examples.encoder.task.is_conversion:
        # A rare class has a small loss, which the side targets would outweigh. The factor is 1 for balanced classes.
        losses = objective.compute_losses(examples.label, examples.mean_label)
        side_weight *= float(np.average(losses, weights=examples.weight)) / np.log(2)
    default_options = {
        "loss_func": CrossEntropy() if objective.is_classification else AmountLoss(objective),
        "opt_func": partial(torch.optim.AdamW, fused=True),
        "splitter": _split_parameters,
    }
    callbacks = [BatchAdapterCallback(objective, side_weight), *cbs]
    return Learner(dls, model.to(get_default_device()), cbs=callbacks, **(default_options | learner_options))


def _to_amounts(logits: Tensor, objective: Objective) -> Tensor:
    """Return the equivalent of `objective.to_predictions` that has a gradient."""
    if isinstance(objective, TweedieDeviance):
        return objective.scale * logits.clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO).exp()
    return objective.offset + objective.scale * logits


def _split_parameters(model: nn.Module) -> list[list[nn.Parameter]]:
    """Return the parameter groups of `model`: an image backbone, which `fine_tune` freezes first, then the rest."""
    backbone_parameters = []
    other_parameters = []
    for name, parameter in model.named_parameters():
        if name.startswith(BACKBONE_PREFIX):
            backbone_parameters.append(parameter)
        else:
            other_parameters.append(parameter)
    return [backbone_parameters, other_parameters] if backbone_parameters else [other_parameters]


def _autocast_bfloat16(enabled: bool = True) -> torch.autocast:
    device = get_default_device()
    return torch.autocast(device.type, torch.bfloat16, enabled=enabled and has_bfloat16(device))
