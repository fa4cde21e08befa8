"""Rolling validation within a dataset's training directory, for ablation.py and learning_curve.py."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import polars as pl
from common import HYPERPARAMETERS, get_dataset_directory, predict_held_out, select_by_mode

import clickheat
from clickheat.core.configuration import DatasetConfig
from clickheat.core.metrics import compute_skill
from clickheat.dataset.dataset import Dataset
from clickheat.dataset.loader import load_dataset
from clickheat.training.fit import FitResult, fit_models
from clickheat.training.hyperparameters import Hyperparameters

PERIOD_COUNTS = {"retailrocket": 1, "ga4": 2, "taobao": 3}
PERIOD_FRACTION = 1 / 8  # the fraction of the events in each period; periods are counted back from the end
MAX_EVALUATED_STEPS = 50  # only this many moments at the start of a session are evaluated


def iter_period_datasets(dataset_name: str, **options: object) -> Iterator[Dataset]:
    """Yield a dataset for each validation period of `dataset_name`, latest first, loaded with `options`.

    Each dataset ends with its period, and its test split is that period's moments.
    """
    events = clickheat.read(get_dataset_directory(dataset_name) / "train")
    event_times = events.table["time"]
    period_count = select_by_mode(PERIOD_COUNTS[dataset_name], trial=1)
    for period_index in range(period_count):
        start_time = event_times.quantile(1 - (period_index + 1) * PERIOD_FRACTION, "lower")
        end_time = event_times.quantile(1 - period_index * PERIOD_FRACTION, "lower")
        truncated_events = replace(events, table=events.table.filter(pl.col("time") <= end_time))
        config = DatasetConfig.from_options(options | {"test_from": start_time.isoformat()})
        dataset = load_dataset(truncated_events, config)
        moments = dataset.examples.moments
        keep_mask = (moments["split"] != "test") | (moments["step"] < MAX_EVALUATED_STEPS)
        yield replace(dataset, examples=dataset.examples.take_rows(np.flatnonzero(keep_mask.to_numpy())))


def fit_model(
    dataset: Dataset, model_name: str, seed: int = 0, hyperparameters: Hyperparameters = HYPERPARAMETERS
) -> FitResult:
    """Fit the model `model_name` on `dataset`, with `seed` and `hyperparameters`."""
    seeded_dataset = replace(dataset, settings=replace(dataset.settings, seed=seed))
    return fit_models(seeded_dataset, [model_name], hyperparameters)[model_name]


def compute_held_out_skill(dataset: Dataset, fit_result: FitResult) -> float:
    """Return the skill of `fit_result` on the held-out moments of `dataset`."""
    return compute_skill(dataset.held_out.label, predict_held_out(fit_result))
