"""fastai DataLoaders that render their heatmaps on demand. Each batch is a tuple with the fields of HeatmapBatch."""

import warnings
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property, partial
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
import polars as pl
from torch import Tensor

from clickheat.core.errors import ClickheatError
from clickheat.dataset.dataset import Dataset
from clickheat.dataset.examples import Examples
from clickheat.models.networks.device import get_default_device, to_device
from clickheat.models.networks.inputs import (
    CONTEXT_INPUT,
    HEATMAP_INPUT,
    SUMMARY_INPUT,
    build_network_inputs,
    to_intensities,
)
from clickheat.training.hyperparameters import Hyperparameters
from clickheat.training.trainer import sample_training_moments

with warnings.catch_warnings(action="ignore"):  # importing fastai triggers deprecation warnings in torch and pandas
    from fastai.data.core import DataLoaders, TfmdDL
    from fastai.data.transforms import Category, CategoryMap
    from fastai.torch_core import TensorBase, TensorCategory, TensorImage, TitledStr
    from fastcore.foundation import L

if TYPE_CHECKING:
    import pandas as pd

BATCHES_PER_CHUNK = {"cpu": 8, "cuda": 64}  # by device type; one call of the kernel renders a chunk
PREFETCH_DEVICE_TYPES = ("cuda",)  # these leave the CPU free to render the next chunk during training
MIN_EPOCH_SIZE = 2

type ShowFunction = Callable[..., Any]  # `show(heatmaps, index, ctx=axes)` plots `heatmaps[index]` with matplotlib


class TensorAmount(TensorBase):
    """Labels or predictions that are amounts. fastai selects a plot's layout by this type."""


class HeatmapBatch(NamedTuple):
    """The inputs, targets and weights of some moments, on the default device."""

    heatmap: Tensor  # (batch, 1, rows, columns): 0 for an empty cell, and 0.5 to 2.5 for any other
    label: Tensor
    context: Tensor
    summary: Tensor
    side_targets: Tensor
    weight: Tensor  # corrects for the sampling; its mean over an epoch is 1

    @classmethod
    def from_examples(cls, examples: Examples) -> HeatmapBatch:
        """Render `examples` as one batch."""
        inputs = build_network_inputs(examples, [HEATMAP_INPUT, CONTEXT_INPUT, SUMMARY_INPUT])
        device = get_default_device()
        return cls(
            heatmap=to_device(inputs[HEATMAP_INPUT], device),
            label=to_device(
                examples.label.astype(np.int64 if examples.objective.is_classification else np.float32), device
            ),
            context=to_device(inputs[CONTEXT_INPUT], device),
            summary=to_device(inputs[SUMMARY_INPUT], device),
            side_targets=to_device(examples.make_side_targets(), device),
            weight=to_device(examples.weight.copy(), device),
        )


@dataclass(repr=False)
class MomentDataset:
    """A fastai dataset of labeled moments."""

    examples: Examples
    show: ShowFunction | None = None

    # Attributes that fastai reads.
    n_inp = 1  # only the heatmap; BatchAdapterCallback passes the other inputs to built-in networks
    split_idx = 1  # a validation set

    @cached_property
    def vocab(self) -> CategoryMap:
        """The class names. fastai expects an AttributeError if the labels are amounts."""
        if not self.examples.objective.is_classification:
            raise AttributeError("vocab: the labels are amounts, which have no class names")
        return CategoryMap(self.examples.encoder.task.class_names, sort=False)

    def __len__(self) -> int:
        return len(self.examples)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        batch = HeatmapBatch.from_examples(self.examples.take_rows(np.array([index])))
        return batch.heatmap[0], batch.label[0]

    @cached_property
    def items(self) -> "pd.DataFrame":
        """A frame with one row per moment."""
        session_columns = ["step", "carted", "returning"] if self.examples.encoder.task.is_conversion else []
        return self.examples.moments.select("user", "time", "label", *session_columns).to_pandas()

    def sample_epoch(self) -> Examples:
        """Return the moments of the next shuffled epoch."""
        return self.examples.take_rows(np.random.default_rng(0).permutation(len(self)))


@dataclass(repr=False, kw_only=True)
class ResampledMomentDataset(MomentDataset):
    """A training set whose epochs are independent weighted samples of equal size, which oversample rare labels."""

    sampler: Callable[[np.random.Generator], Examples]
    rng: np.random.Generator
    is_first_epoch: bool = True  # `examples` is the sample of the first epoch

    split_idx = 0  # a training set

    @classmethod
    def from_population(
        cls,
        population: Examples,
        hyperparameters: Hyperparameters,
        seed: int,
        sample_size: int | None = None,
        epoch_fraction: float = 1.0,
    ) -> Self:
        """Create a dataset whose epochs each contain `epoch_fraction` of a sample of `population`.

        A sample has about `sample_size` moments, by default as many as `hyperparameters` specifies.
        """

        def sample_moments(rng: np.random.Generator) -> Examples:
            sample = sample_training_moments(population, hyperparameters, rng, sample_size)
            epoch_size = max(round(epoch_fraction * len(sample)), MIN_EPOCH_SIZE)
            indices = rng.permutation(len(sample))[:epoch_size]
            return sample.take_rows(indices, sample.weight[indices] / sample.weight.mean())

        rng = np.random.default_rng(seed)
        return cls(sample_moments(rng), sampler=sample_moments, rng=rng)

    def sample_epoch(self) -> Examples:
        """Return the moments of the next epoch: a new sample, truncated or repeated to the size of the first."""
        if self.is_first_epoch:
            self.is_first_epoch = False
            return self.examples
        sample = self.sampler(self.rng)
        return sample.take_rows(np.arange(len(self)) % len(sample))


class HeatmapDL(TfmdDL):
    """A DataLoader that renders a chunk of several batches at once, instead of collating single items."""

    _n_inp = 1
    _types = None

    def __iter__(self) -> Iterator[tuple[Tensor, ...]]:
        self.before_iter()
        if self.shuffle:
            examples = self.dataset.sample_epoch()
        else:
            examples = self.dataset.examples.take_rows(np.array(self.get_idxs(), int))
        examples = examples.take_rows(slice(len(self) * self.bs))  # applies `drop_last`

        device_type = get_default_device().type
        chunk_size = self.bs * BATCHES_PER_CHUNK[device_type]
        chunks = (chunk for chunk in examples.iter_batches(chunk_size) if len(chunk))
        for rendered_chunk in _render_chunks(chunks, prefetch=device_type in PREFETCH_DEVICE_TYPES):
            for batch in zip(*(tensor.split(self.bs) for tensor in rendered_chunk), strict=True):
                yield self.after_batch(batch) if self.after_batch.fs else batch

    def _pre_show_batch(self, batch: tuple[Tensor, ...], max_n: int = 9) -> tuple[TensorImage, TensorBase, L]:
        """Decode `batch` for fastai's `show_batch`, `show_results` and `plot_top_losses`.

        Return the heatmaps, the labels, and an (image, title) pair per moment whose members have a `show` method.
        """
        heatmaps = batch[0][:max_n].cpu()
        labels = batch[1].reshape(-1)[:max_n].cpu()  # fastai reduces a single predicted amount to a scalar
        intensities = to_intensities(heatmaps[:, 0].numpy())
        images = [SimpleNamespace(show=partial(self.dataset.show, intensities, index)) for index in range(len(labels))]
        if not self.dataset.examples.objective.is_classification:
            amounts = [
                TitledStr(f"{amount:,.0f}" if abs(amount) >= 1000 else f"{amount:.4g}") for amount in labels.tolist()
            ]
            return TensorImage(heatmaps), TensorAmount(labels), L(zip(images, amounts, strict=True))
        # matplotlib would parse the text between two dollar signs of an event name as a formula.
        categories = [Category(self.dataset.vocab[int(label)].replace("$", r"\$")) for label in labels]
        return TensorImage(heatmaps), TensorCategory(labels), L(zip(images, categories, strict=True))


def _render_chunks(chunks: Iterable[Examples], prefetch: bool) -> Iterator[HeatmapBatch]:
    """Render `chunks` in order. With `prefetch`, a background thread renders one chunk ahead of the consumer."""
    if not prefetch:
        yield from map(HeatmapBatch.from_examples, chunks)
        return
    with ThreadPoolExecutor(max_workers=1) as executor:
        yield from executor.map(HeatmapBatch.from_examples, chunks, buffersize=1)


class HeatmapDataLoaders(DataLoaders):
    """The training and validation splits of a dataset. Its test split is reserved for `compare` and `from_learner`."""

    # Set by `from_dataset`.
    data: Dataset
    hyperparameters: Hyperparameters

    @classmethod
    def from_splits(cls, train_set: MomentDataset, valid_set: MomentDataset, batch_size: int) -> Self:
        """Create a shuffling loader for `train_set` and a sequential loader for `valid_set`."""
        train_batch_size = min(batch_size, len(train_set))
        train_loader = HeatmapDL(train_set, train_batch_size, shuffle=True, drop_last=True, num_workers=0)
        valid_loader = HeatmapDL(valid_set, batch_size, num_workers=0)
        return cls(train_loader, valid_loader, device=get_default_device())

    @classmethod
    def from_dataset(
        cls,
        dataset: Dataset,
        hyperparameters: Hyperparameters,
        batch_size: int,
        show: ShowFunction,
        epoch_size: int | None = None,
        valid_size: int | None = None,
    ) -> Self:
        """Create the loaders of `dataset`. `epoch_size` and `valid_size` set their approximate moment counts."""
        train_examples = dataset.examples.select_splits("train")
        seed = dataset.settings.seed
        train_set = ResampledMomentDataset.from_population(train_examples, hyperparameters, seed, epoch_size)
        valid_set = MomentDataset(dataset.validation.select_uniform_sample().subsample_users(valid_size), show)
        dls = cls.from_splits(replace(train_set, show=show), valid_set, batch_size)
        dls.data = dataset
        dls.hyperparameters = hyperparameters
        return dls

    def test_dl(self, items: "pd.DataFrame", **_: object) -> HeatmapDL:
        """Return a DataLoader for the dataset's labeled moments that match the `user` and `time` of `items`."""
        key_columns = ["user", "time"]
        labeled_moments = self.data.examples.moments.select(key_columns).with_row_index()
        matches = pl.from_pandas(items[key_columns]).join(labeled_moments, key_columns, "left", maintain_order="left")
        if matches["index"].has_nulls():
            raise ClickheatError(
                "These moments are not all in the DataLoaders. Use clickheat.from_learner(learn).score."
            )
        examples = self.data.examples.take_rows(matches["index"].to_numpy())
        return self.valid.new(MomentDataset(examples, self.valid_ds.show))
