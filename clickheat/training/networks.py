"""Fit networks with fastai: an ensemble of compact networks in parallel, or one pretrained ResNet.

The default is one epoch: the clicks of a session have the same label, so further epochs overfit.
"""

import copy
import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from threading import Event, Lock

import numpy as np
import torch
from torch import nn

from clickheat.core.progress import log, show_progress
from clickheat.core.threads import THREAD_COUNT
from clickheat.dataset.examples import Examples
from clickheat.dataset.sampling import count_independent_labels, count_rare_outcomes
from clickheat.models.base import Model
from clickheat.models.networks.export import export_network
from clickheat.training.dataloaders import HeatmapDataLoaders, MomentDataset, ResampledMomentDataset
from clickheat.training.factory import count_flops, make_network
from clickheat.training.learner import (
    Learner,
    ProgressUpdateCallback,
    TimeEstimateCallback,
    TrainEvalCallback,
    make_learner,
)
from clickheat.training.trainer import TrainerResult, TrainingInput

MAX_THREADS_PER_MEMBER = 4  # a compact network's matrix products are too small to use more
MIN_BATCH_SIZE = 32
WARMUP_FRACTION = 0.15  # of the one-cycle schedule
SEED_STRIDE = 100  # separates the member seeds that consecutive values of --seed produce
PRETRAINED_INITIALIZATION_SAMPLE_SIZE = 20_000

# PyTorch's seed, thread count and ONNX exporter are process-global, so only one ensemble is fitted at a time.
_torch_lock = Lock()


def fit_network_ensemble(training_input: TrainingInput) -> TrainerResult:
    """Fit an ensemble of compact networks. Each member has a thread, because a batch is too small to parallelize."""
    name = training_input.model_name
    hyperparameters = training_input.hyperparameters
    member_count = hyperparameters.members
    base_seed = SEED_STRIDE * training_input.seed

    def train_members(
        examples: Examples, description: str, sampling_seed: int, members: list[nn.Module] | None = None
    ) -> list[nn.Module]:
        """Train `members` in place, or new networks if it is None, and return them."""
        sample_size, epochs = _plan_epochs(training_input, examples)
        member_dls = [
            _make_dataloaders(
                training_input, examples, sampling_seed + member_index, hyperparameters.batch_size, epochs, sample_size
            )
            for member_index in range(member_count)
        ]
        if members is None:
            sample = member_dls[0].train_ds.examples
            members = [
                make_network(name, sample, hyperparameters, base_seed + member_index)
                for member_index in range(member_count)
            ]
        thread_count = int(np.clip(THREAD_COUNT // member_count, 1, MAX_THREADS_PER_MEMBER))
        learning_rate = hyperparameters.learning_rate
        _train_in_parallel(training_input, members, member_dls, epochs, learning_rate, thread_count, description)
        return members

    def refit_ensemble(examples: Examples) -> Model:
        is_warm_start = (
            examples.encoder.task.is_conversion
            and count_rare_outcomes(examples.moments) >= hyperparameters.min_conversions_for_warm_start
        )
        initial_members = copy.deepcopy(trained_members) if is_warm_start else None
        description = f"Refitting {name} on all moments"
        with _torch_lock:
            members = train_members(examples, description, base_seed + member_count, initial_members)
            return export_network(name, members, examples)

    with _torch_lock:
        trained_members = train_members(training_input.train, f"Training {name}", base_seed)
        return TrainerResult(export_network(name, trained_members, training_input.train), refit_ensemble)


def fit_pretrained_network(training_input: TrainingInput) -> TrainerResult:
    """Fine-tune all layers of a ResNet for one cycle, within the `epoch_flops` budget. A refit continues from it."""
    name = training_input.model_name
    seed = training_input.seed
    hyperparameters = training_input.hyperparameters
    sample = ResampledMomentDataset.from_population(
        training_input.train, hyperparameters, seed, PRETRAINED_INITIALIZATION_SAMPLE_SIZE
    ).examples
    epochs = training_input.settings.epochs or 1
    weights_path = training_input.settings.weights
    resnet = make_network(name, sample, hyperparameters, seed, pretrained=True, weights_path=weights_path)
    flops_per_moment = count_flops(resnet, sample)
    default_sample_size = hyperparameters.compute_sample_size(count_rare_outcomes(training_input.train.moments))
    sample_size = min(default_sample_size, round(hyperparameters.epoch_flops / flops_per_moment))

    def fine_tune(network: nn.Module, examples: Examples, fraction: float, description: str) -> Model:
        """Train `network` in place with `fraction` of the sample size and of the learning rate, and export it."""
        batch_size = hyperparameters.pretrained_batch_size
        dls = _make_dataloaders(training_input, examples, seed, batch_size, epochs, sample_size, fraction)
        learning_rate = fraction * hyperparameters.pretrained_learning_rate
        thread_count = torch.get_num_threads()
        callbacks = [TimeEstimateCallback(log.info)]
        _train_in_parallel(
            training_input, [network], [dls], epochs, learning_rate, thread_count, description, callbacks
        )
        return export_network(name, [network], examples)

    def refit_network(examples: Examples) -> Model:
        description = f"Refitting {name} on all moments"
        return fine_tune(copy.deepcopy(resnet), examples, hyperparameters.pretrained_refit_share, description)

    model = fine_tune(resnet, training_input.train, 1, f"Fine-tuning {name}")
    max_moment_count = round(hyperparameters.held_out_flops / flops_per_moment)
    return TrainerResult(model, refit_network, max_moment_count)


def export_learner(learn: Learner, training_input: TrainingInput) -> TrainerResult:
    """Export the network of a user's Learner. A refit returns the same model, as the training procedure is unknown."""
    model = export_network(training_input.model_name, [learn.model], training_input.train)
    flops_per_moment = count_flops(learn.model, training_input.train)
    max_moment_count = round(training_input.hyperparameters.held_out_flops / flops_per_moment)
    return TrainerResult(model, refit=lambda _: model, max_moment_count=max_moment_count)


def _plan_epochs(training_input: TrainingInput, examples: Examples) -> tuple[int | None, float]:
    """Return the size of an epoch's sample, or None for the default, and the number of epochs of a compact network."""
    task = examples.encoder.task
    if task.is_conversion:
        return None, training_input.settings.epochs or 1
    hyperparameters = training_input.hyperparameters
    label_count = count_independent_labels(examples.moments, task.horizon_us)
    moment_count = min(round(hyperparameters.passes_per_label * label_count), hyperparameters.max_outcome_moments)
    return moment_count, training_input.settings.epochs or max(moment_count / len(examples), 1)


def _make_dataloaders(
    training_input: TrainingInput,
    examples: Examples,
    seed: int,
    max_batch_size: int,
    epochs: float,
    sample_size: int | None = None,
    sample_fraction: float = 1.0,
) -> HeatmapDataLoaders:
    """Return DataLoaders with an empty validation set. A fractional --epochs is rounded up, with shorter epochs."""
    hyperparameters = training_input.hyperparameters
    epoch_count = math.ceil(epochs)
    epoch_fraction = sample_fraction * epochs / epoch_count
    train_set = ResampledMomentDataset.from_population(examples, hyperparameters, seed, sample_size, epoch_fraction)
    valid_set = MomentDataset(examples.take_rows(slice(0)))
    batch_size = int(np.clip(epoch_count * len(train_set) // hyperparameters.min_steps, MIN_BATCH_SIZE, max_batch_size))
    return HeatmapDataLoaders.from_splits(train_set, valid_set, batch_size)


def _train_in_parallel(
    training_input: TrainingInput,
    networks: list[nn.Module],
    network_dls: list[HeatmapDataLoaders],
    epochs: float,
    learning_rate: float,
    threads_per_network: int,
    description: str,
    extra_callbacks: Sequence[TimeEstimateCallback] = (),
) -> None:
    """Train each of `networks` in place for one cycle, on its entry of `network_dls` and in a separate thread."""
    hyperparameters = training_input.hyperparameters
    epoch_count = math.ceil(epochs)
    stop_event = Event()

    def train_network(advance_progress: Callable[[int], None], network: nn.Module, dls: HeatmapDataLoaders) -> None:
        torch.set_num_threads(threads_per_network)
        callbacks = [TrainEvalCallback(), ProgressUpdateCallback(advance_progress, stop_event), *extra_callbacks]
        learn = make_learner(dls, network, hyperparameters.side_weight, callbacks, default_cbs=False)
        learn.fit_one_cycle(epoch_count, learning_rate, pct_start=WARMUP_FRACTION, wd=hyperparameters.weight_decay)

    original_thread_count = torch.get_num_threads()
    step_count = epoch_count * sum(len(dls.train) for dls in network_dls)
    with show_progress(description, step_count) as advance_progress, ThreadPoolExecutor(len(networks)) as executor:
        try:
            list(executor.map(partial(train_network, advance_progress), networks, network_dls))
        finally:
            stop_event.set()  # after an error or Ctrl+C, this cancels the other threads
            torch.set_num_threads(original_thread_count)
