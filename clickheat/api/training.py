"""`train` and `compare`: fit models, and return their held-out metrics."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from clickheat.api.audiences import archive_default_audience
from clickheat.api.common import open_optional_directory, parse_options
from clickheat.api.configuration import DEFAULT_MODEL, FitConfig, ModelListOption, ModelOption
from clickheat.core.configuration import TrainingConfig
from clickheat.core.errors import ClickheatError
from clickheat.core.files import resolve_local_path
from clickheat.data.ingest.events import Source
from clickheat.dataset.dataset import Dataset
from clickheat.dataset.loader import load_dataset
from clickheat.dataset.rendered import find_rendered_directory
from clickheat.inference.build import build_run
from clickheat.inference.run import Run, resolve_run
from clickheat.models.networks import PRETRAINED_NETWORK_NAMES
from clickheat.training.fit import BLEND_COMPONENT_NAMES, BLEND_NAME, DEFAULT_MODEL_NAMES, validate_model_names
from clickheat.training.hyperparameters import Hyperparameters

if TYPE_CHECKING:
    import pandas as pd

    from clickheat.training.dataloaders import HeatmapDataLoaders
    from clickheat.training.fit import UserModel

RFM_BASELINE_NAME = "xgb-rfm"


@parse_options
def train(
    events: Source,
    model: ModelOption = DEFAULT_MODEL,
    *,
    hyperparameters: Hyperparameters | None = None,
    out: str | Path | None = None,
    config: FitConfig,
) -> Run:
    """Fit one model: tune and calibrate it on the latest moments, and then refit it on all moments.

    With `test_from`, the moments from that date on are held out, and there is no refit.
    """
    validate_model_names([model])
    with open_optional_directory(out, "run", config, events) as run_directory:
        dataset = _load_dataset(events, [model], config, with_test_split=False)
        refit = not dataset.settings.test_from
        run = build_run(dataset, [model], selected_model=model, refit=refit, hyperparameters=hyperparameters).final_run
        if run_directory and out is not None:
            run.write(run_directory)
            archive_default_audience(out, run_directory)
    return run if out is None else replace(run, directory=resolve_local_path(out))


@parse_options
def compare(
    events: "Source | HeatmapDataLoaders",
    models: ModelListOption = None,
    *,
    estimators: Mapping[str, "UserModel"] | None = None,
    hyperparameters: Hyperparameters | None = None,
    out: str | Path | None = None,
    config: FitConfig,
) -> "pd.DataFrame":
    """Evaluate `models` on one split, and return a row of metrics for each.

    With `target` or `labels`, the RFM baseline `xgb-rfm` is always evaluated too.

    `estimators` adds your own scikit-learn classifiers and Learners. For Learners, pass their DataLoaders as `events`.
    """
    if isinstance(models, str):
        models = [name.strip() for name in models.split(",")]
    model_names = models or DEFAULT_MODEL_NAMES
    validate_model_names(model_names, list(estimators or {}))
    with open_optional_directory(out, "run", config, events) as run_directory:
        dataset = getattr(events, "data", None)  # an isinstance check of `events` would import fastai
        if isinstance(dataset, Dataset):
            dataset = _override_training_options(dataset, config)
        else:
            dataset = _load_dataset(events, model_names, config, with_test_split=True)
        needs_baseline = not dataset.examples.encoder.task.is_conversion and RFM_BASELINE_NAME not in model_names
        result = build_run(
            dataset,
            model_names,
            refit=False,
            estimators=estimators,
            hyperparameters=hyperparameters,
            baseline_names=[RFM_BASELINE_NAME] if needs_baseline else [],
        )
        if run_directory and out is not None:
            result.final_run.write(run_directory)
            archive_default_audience(out, run_directory)
    return results(result.final_run)


def results(run: Run | str | Path) -> "pd.DataFrame":
    """Return the held-out metrics of `run`, with a row for each model."""
    import pandas as pd

    metrics = resolve_run(run).held_out.metrics
    return pd.json_normalize(list(metrics.values())).set_axis(pd.Index(list(metrics), name="model"))


def _load_dataset(events: Source, model_names: Sequence[str], config: FitConfig, with_test_split: bool) -> Dataset:
    """Load the dataset for `model_names`.

    The layout defaults to classic for pretrained ResNets, unless another of the models is designed for the fine one.
    """
    has_pretrained_model = any(name in PRETRAINED_NETWORK_NAMES for name in model_names)
    has_fine_layout_model = any(name in (BLEND_NAME, *BLEND_COMPONENT_NAMES) for name in model_names)
    if has_pretrained_model and not has_fine_layout_model and not find_rendered_directory(events):
        config = replace(config, settings=replace(config.settings, layout=config.settings.layout or "classic"))
    return load_dataset(events, config, with_test_split)


def _override_training_options(dataset: Dataset, config: FitConfig) -> Dataset:
    """Return the `dataset` of existing DataLoaders with the explicit training options of `config` applied."""
    training_options = {parameter.name for parameter in TrainingConfig.list_parameters()}
    dataset_options = config.explicit_options - training_options - {"force", "scratch"}
    if dataset_options:
        raise ClickheatError(
            f"The option {min(dataset_options)!r} is fixed by the DataLoaders. Pass it to clickheat.dataloaders."
        )
    overrides = {name: getattr(config.settings, name) for name in config.explicit_options & training_options}
    return replace(dataset, settings=replace(dataset.settings, **overrides))
