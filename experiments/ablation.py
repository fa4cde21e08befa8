"""Remove each component of the training recipe in turn, and measure skill on rolling validation periods."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import polars as pl
from common import (
    DATASET_NAMES,
    HYPERPARAMETERS,
    format_table,
    get_dataset_directory,
    load_or_measure,
    predict_held_out,
    select_by_mode,
    write_page,
)
from rolling_validation import compute_held_out_skill, fit_model, iter_period_datasets

from clickheat.core.metrics import compute_skill, logit, sigmoid
from clickheat.data.timeline.timeline import MomentWindows
from clickheat.dataset.dataset import Dataset
from clickheat.dataset.examples import Examples
from clickheat.heatmap.history import EventHistory
from clickheat.heatmap.measures import ENGAGEMENT_MEASURE
from clickheat.heatmap.renderer import Renderer
from clickheat.heatmap.signals import SIGNAL_NAMES
from clickheat.training.hyperparameters import Hyperparameters

type SkillMatrix = list[list[float]]  # (periods, seeds)

SEEDS = select_by_mode((0, 1), trial=(0,))
LOOKBACKS = select_by_mode(("14d", "30d"), trial=("14d",))
SINGLE_NETWORK = replace(HYPERPARAMETERS, members=1)
BASELINE_VARIANT = "one network, full recipe"

METHOD_TEXT = (
    "The table shows skill on rolling validation periods within each dataset's training directory: the last eighth "
    "of the events for Retailrocket, the last two eighths for GA4 and the last three for Taobao. Each period is "
    "predicted from the events before it, and evaluated on the first 50 moments of each session. A cell holds the "
    "mean over the periods and two seeds, ± the standard deviation between seeds, and in parentheses the difference "
    "from the first row. The recipe was selected on overlapping periods, so these figures compare components; they "
    "do not estimate accuracy on later data. A cell is empty where the variant does not apply: only GA4 has pages "
    "and engagement time, only Taobao has categories, only Retailrocket has an item table, and Taobao's training "
    "directory covers only a week."
)


@dataclass(frozen=True)
class MaskedRenderer(Renderer):
    """A renderer that zeroes the heatmap cells where `cell_mask` is 0."""

    cell_mask: np.ndarray | None = None

    def render_heatmaps(self, history: EventHistory, windows: MomentWindows) -> np.ndarray:
        return super().render_heatmaps(history, windows) * self.cell_mask


class ZeroContextExamples(Examples):
    """Examples whose context inputs (the hour, the weekday and the attributes) are all zero."""

    def encode_context(self) -> np.ndarray:
        return np.zeros_like(super().encode_context())


def replace_renderer(examples: Examples, renderer: Renderer) -> Examples:
    """Return a copy of `examples` that renders its heatmaps with `renderer`."""
    return replace(examples, encoder=replace(examples.encoder, renderer=renderer))


def apply_cell_mask(examples: Examples, cell_mask: np.ndarray) -> Examples:
    """Return a copy of `examples` whose heatmaps are multiplied by `cell_mask`."""
    renderer = examples.encoder.renderer
    masked_renderer = MaskedRenderer(
        renderer.layout, renderer.rows, renderer.row_index, renderer.scale_min, renderer.scale_max, cell_mask
    )
    return replace_renderer(examples, masked_renderer)


def mask_rows(examples: Examples, is_masked: Callable[[str], bool]) -> Examples:
    """Return a copy of `examples` with zeros in the heatmap rows whose label satisfies `is_masked`."""
    renderer = examples.encoder.renderer
    row_mask = [is_masked(label) for label in renderer.row_labels]
    cell_mask = np.ones(renderer.shape, np.uint8)
    cell_mask[row_mask] = 0
    return apply_cell_mask(examples, cell_mask)


def mask_click_panel(examples: Examples) -> Examples:
    """Return a copy of `examples` with zeros in the click panel, which follows the age bins."""
    renderer = examples.encoder.renderer
    cell_mask = np.ones(renderer.shape, np.uint8)
    cell_mask[:, renderer.layout.bin_count :] = 0
    return apply_cell_mask(examples, cell_mask)


def mask_context(examples: Examples) -> Examples:
    """Return a copy of `examples` whose context inputs are zero."""
    return ZeroContextExamples(**vars(examples))


def use_equal_width_bins(examples: Examples) -> Examples:
    """Return a copy of `examples` whose age bins divide the lookback equally, with refitted intensity scales."""
    renderer = examples.encoder.renderer
    layout = renderer.layout
    lookback_edges = np.linspace(0, layout.lookback, layout.bin_count, dtype=int).tolist()
    equal_width_layout = replace(layout, bin_edges=(*lookback_edges, layout.history_us))
    training_windows = examples.select_splits("train").windows
    refitted_renderer = replace(renderer, layout=equal_width_layout).fit_scales(examples.history, training_windows)
    return replace_renderer(examples, refitted_renderer)


def use_shared_scale(examples: Examples) -> Examples:
    """Return a copy of `examples` in which all rows that count events use the largest of their scales."""
    renderer = examples.encoder.renderer
    row_names = [*renderer.rows.counted_row_names, *renderer.rows.cumulative_row_names]
    row_indices = renderer.row_index.get_indices(row_names)
    scale_max = np.array(renderer.scale_max)
    scale_max[row_indices] = scale_max[row_indices].max()
    return replace_renderer(examples, replace(renderer, scale_max=scale_max.tolist()))


# Each variant's name, and the function that removes its component from the examples.
INPUT_VARIANTS = {
    "without variable-width bins": use_equal_width_bins,
    "without per-event normalisation": use_shared_scale,
    "without the click panel": mask_click_panel,
    "without running counts": partial(
        mask_rows, is_masked=lambda label: label.endswith("so far") or label.startswith("share")
    ),
    "without item signals": partial(mask_rows, is_masked=lambda label: label in SIGNAL_NAMES["item"]),
    "without category rows": partial(mask_rows, is_masked=lambda label: label.startswith("category ")),
    "without the user's history with the item": partial(
        mask_rows, is_masked=lambda label: label.startswith("item ") and label not in SIGNAL_NAMES["item"]
    ),
    "without page rows": partial(mask_rows, is_masked=lambda label: label.startswith("page ")),
    "without value, dwell time and distinct items": partial(
        mask_rows, is_masked=lambda label: label in ("value", "dwell time", "distinct items")
    ),
    "without engagement time": partial(mask_rows, is_masked=lambda label: label == ENGAGEMENT_MEASURE),
    "without the hour, the weekday and attributes": mask_context,
}
HYPERPARAMETER_VARIANTS = {
    "without side targets": replace(SINGLE_NETWORK, side_weight=0.0),
    "without the higher weight of early clicks": replace(SINGLE_NETWORK, early_clicks=10**9),
    "without the summary inputs": replace(SINGLE_NETWORK, use_summary=False),
}


def measure_network_skills(dataset: Dataset, hyperparameters: Hyperparameters = SINGLE_NETWORK) -> list[float]:
    """Return the skill of a `cnn` that is trained on `dataset` with `hyperparameters`, for each seed."""
    return [compute_held_out_skill(dataset, fit_model(dataset, "cnn", seed, hyperparameters)) for seed in SEEDS]


def measure_skills_with_options(dataset_name: str, options: dict[str, object]) -> SkillMatrix:
    """Return the skills of a single network on `dataset_name`, when its periods are loaded with `options`."""
    return [measure_network_skills(dataset) for dataset in iter_period_datasets(dataset_name, **options)]


def measure_baseline_skills(dataset: Dataset) -> dict[str, list[float]]:
    """Return the skills on `dataset` of the full recipe, the tree models, and the variants that reuse their fits."""
    fit_results = {}
    calibrated_logits = {}  # for each model, an array of (seeds, moments)
    for model_name in ("cnn", "xgb", "xgb-rfm"):
        fit_results[model_name] = [fit_model(dataset, model_name, seed, SINGLE_NETWORK) for seed in SEEDS]
        calibrated_logits[model_name] = np.array(
            [logit(predict_held_out(fit_result)) for fit_result in fit_results[model_name]]
        )

    uncalibrated_logits = [fit_result.logits.held_out for fit_result in fit_results["cnn"]]
    ensemble_logits = calibrated_logits["cnn"].mean(axis=0, keepdims=True)
    network_weight = HYPERPARAMETERS.get_network_share(is_conversion=True)
    blend_logits = network_weight * ensemble_logits + (1 - network_weight) * calibrated_logits["xgb"]
    logits_by_variant = {
        BASELINE_VARIANT: calibrated_logits["cnn"],
        "without calibration and the conversion trend": uncalibrated_logits,
        "`xgb`": calibrated_logits["xgb"],
        "`xgb-rfm`": calibrated_logits["xgb-rfm"],
        "two networks averaged, as in `cnn`": ensemble_logits,
        "two networks and `xgb`, as in `blend`": blend_logits,
    }
    return {
        variant: [compute_skill(dataset.held_out.label, sigmoid(logits)) for logits in logits_by_seed]
        for variant, logits_by_seed in logits_by_variant.items()
    }


def make_ablation_measurements(dataset: Dataset) -> dict[str, Callable[[], list[float]]]:
    """Return a function that measures the skills of each input or hyperparameter variant that applies to `dataset`."""
    measurements = {}
    for variant, remove_component in INPUT_VARIANTS.items():
        ablated_dataset = replace(dataset, examples=remove_component(dataset.examples))
        measurements[variant] = partial(measure_network_skills, ablated_dataset)
    for variant, hyperparameters in HYPERPARAMETER_VARIANTS.items():
        measurements[variant] = partial(measure_network_skills, dataset, hyperparameters)

    row_schema = dataset.examples.encoder.renderer.rows
    if not row_schema.page_names:
        del measurements["without page rows"]
    if not row_schema.measures:
        del measurements["without engagement time"]
    if "category" not in row_schema.signal_keys:
        del measurements["without category rows"]
    return measurements


def make_option_variants(dataset_name: str) -> dict[str, dict[str, object]]:
    """Return the options of each variant that adds a non-default option and applies to `dataset_name`."""
    options_by_variant = {}
    if dataset_name != "taobao":
        for lookback in LOOKBACKS:
            options_by_variant[f"with `--lookback {lookback}`"] = {"lookback": lookback}
    items_path = get_dataset_directory(dataset_name) / "items.parquet"
    if items_path.exists():
        options_by_variant["with `--items` (stock and category)"] = {"items": items_path}
    return options_by_variant


def measure_variants(dataset_name: str) -> dict[str, SkillMatrix]:
    """Return the skills of every variant that applies to `dataset_name`."""
    skills_by_variant = defaultdict(list)
    for period_index, dataset in enumerate(iter_period_datasets(dataset_name)):
        key_prefix = f"{dataset_name} {period_index}"
        baseline_skills = load_or_measure(f"{key_prefix} baseline", partial(measure_baseline_skills, dataset))
        for variant, skills in baseline_skills.items():
            skills_by_variant[variant].append(skills)
        for variant, measure in make_ablation_measurements(dataset).items():
            skills_by_variant[variant].append(load_or_measure(f"{key_prefix} {variant}", measure))
    for variant, options in make_option_variants(dataset_name).items():
        measure = partial(measure_skills_with_options, dataset_name, options)
        skills_by_variant[variant] = load_or_measure(f"{dataset_name} {variant}", measure)
    return skills_by_variant


def format_skill_cell(skills_by_variant: dict[str, SkillMatrix], variant: str) -> str | None:
    """Format the mean skill of `variant`, its standard deviation between seeds and its difference from the baseline."""
    if variant not in skills_by_variant:
        return None
    skill_by_seed = np.mean(skills_by_variant[variant], axis=0)
    text = f"{skill_by_seed.mean():.4f}"
    if len(skill_by_seed) > 1:
        text += f" ± {skill_by_seed.std(ddof=1):.4f}"
    if variant != BASELINE_VARIANT:
        difference = skill_by_seed.mean() - np.mean(skills_by_variant[BASELINE_VARIANT])
        text += f" ({difference:+.4f})"
    return text


def list_variants(skills_by_dataset: dict[str, dict[str, SkillMatrix]]) -> list[str]:
    """Return the variants in `skills_by_dataset` in table order: the baseline, removals, additions and other models."""
    variants = {}  # used as an ordered set
    for skills_by_variant in sorted(skills_by_dataset.values(), key=len, reverse=True):
        variants |= dict.fromkeys(skills_by_variant)

    def get_sort_key(variant: str) -> tuple[bool, bool, bool]:
        return variant != BASELINE_VARIANT, not variant.startswith("without"), not variant.startswith("with ")

    return sorted(variants, key=get_sort_key)


def main() -> None:
    skills_by_dataset = {dataset_name: measure_variants(dataset_name) for dataset_name in reversed(DATASET_NAMES)}
    variants = list_variants(skills_by_dataset)
    columns = {"": variants}
    for dataset_name in DATASET_NAMES:
        columns[dataset_name] = [format_skill_cell(skills_by_dataset[dataset_name], variant) for variant in variants]
    write_page(__file__, "# Ablation of the training recipe", METHOD_TEXT, format_table(pl.DataFrame(columns)))


if __name__ == "__main__":
    main()
