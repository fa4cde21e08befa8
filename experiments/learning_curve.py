"""Measure each model's skill against the amount of training data, by training on nested samples of users."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import polars as pl
from common import LARGE_DATASET_NAMES, format_table, load_or_measure, select_by_mode, write_page
from rolling_validation import compute_held_out_skill, fit_model, iter_period_datasets

from clickheat.dataset.dataset import Dataset

SAMPLE_SIZES = select_by_mode((15_000, 50_000, 150_000, 500_000), trial=(3000,))  # in training moments
MODEL_NAMES = ("xgb-rfm", "xgb", "cnn")

METHOD_TEXT = (
    "The table shows skill on the last eighth of each training directory, with one seed. Only the labelled training "
    "moments are subsampled, by user. Item statistics, validation moments and calibration use all of the traffic, so "
    "a shop that is really this small should expect lower skill."
)


def subsample_training_users(dataset: Dataset, fraction: float) -> Dataset:
    """Return `dataset` with the training moments of only `fraction` of its users. Samples are nested by `fraction`."""
    examples = dataset.examples
    user_mask = np.random.default_rng(0).random(len(examples.timeline.user_ids)) < fraction
    training_mask = (examples.moments["split"] == "train").to_numpy()
    keep_mask = user_mask[examples.windows.user_index] | ~training_mask
    return replace(dataset, examples=examples.take_rows(np.flatnonzero(keep_mask)))


def measure_skill(dataset: Dataset, model_name: str) -> float:
    """Fit `model_name` on `dataset`, and return its skill on the held-out moments."""
    return compute_held_out_skill(dataset, fit_model(dataset, model_name))


def measure_learning_curve(dataset_name: str) -> Iterator[dict[str, object]]:
    """Yield a table row for each sample size that `dataset_name` exceeds, and one for all of its training moments."""
    dataset = next(iter_period_datasets(dataset_name))
    total_moment_count = len(dataset.examples.select_splits("train"))
    smaller_sizes = [sample_size for sample_size in SAMPLE_SIZES if sample_size < total_moment_count]
    for sample_size in [*smaller_sizes, total_moment_count]:
        sample = subsample_training_users(dataset, sample_size / total_moment_count)
        training_moments = sample.examples.select_splits("train").moments
        row = {
            "dataset": dataset_name,
            "moments": len(training_moments),
            "converting sessions": training_moments.filter("label")["session"].n_unique(),
        }
        for model_name in MODEL_NAMES:
            cache_key = f"curve {dataset_name} {sample_size} {model_name}"
            row[f"`{model_name}`"] = load_or_measure(cache_key, partial(measure_skill, sample, model_name))
        yield row


def main() -> None:
    rows = [row for dataset_name in LARGE_DATASET_NAMES for row in measure_learning_curve(dataset_name)]
    write_page(__file__, "# Skill against the amount of training data", METHOD_TEXT, format_table(pl.DataFrame(rows)))


if __name__ == "__main__":
    main()
