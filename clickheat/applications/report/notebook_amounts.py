"""Register `show_results` and `plot_top_losses` for amounts with fastai, which has only their layouts for classes."""

import warnings
from typing import Any

from torch import Tensor

from clickheat.training.dataloaders import TensorAmount

with warnings.catch_warnings(action="ignore"):  # importing fastai triggers deprecation warnings in torch and pandas
    from fastai.interpret import plot_top_losses
    from fastai.torch_core import TensorImage
    from fastai.vision.data import get_grid
    from fastai.vision.learner import show_results  # its generic method must be registered before the one below

GRID_OPTION_NAMES = ("nrows", "ncols", "figsize")


@show_results.dispatch
def show_amount_results(x: TensorImage, y: TensorAmount, samples: Any, outs: Any, **options: Any) -> None:
    """Plot each (image, label) of `samples` under its label and its prediction in `outs`."""
    _plot_grid(samples, outs, [""] * len(samples), options)


@plot_top_losses.dispatch
def plot_top_amount_losses(
    x: TensorImage, y: TensorAmount, samples: Any, outs: Any, predictions: Tensor, losses: Tensor, **options: Any
) -> None:
    """Plot as `show_amount_results` does, with `losses` in the titles."""
    _plot_grid(samples, outs, [f", loss {loss:.2f}" for loss in losses.tolist()], options)


def _plot_grid(samples: Any, outs: Any, title_suffixes: list[str], options: dict[str, Any]) -> None:
    grid = options.get("ctxs")
    if grid is None:
        grid = get_grid(len(samples), **{name: options.get(name) for name in GRID_OPTION_NAMES})
    for axes, (image, label), (prediction,), suffix in zip(grid, samples, outs, title_suffixes, strict=False):
        image.show(ctx=axes)
        axes.set_title(f"predicted {prediction}, actual {label}{suffix}")
