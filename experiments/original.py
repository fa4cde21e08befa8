"""Repeat the original experiment, a pretrained ResNet-34 on heatmaps of last sessions, and add baselines.

The same comparison is also made on `click` moments, which is what a live shop scores.
"""

from dataclasses import replace
from functools import partial

import numpy as np
import polars as pl
from common import (
    HYPERPARAMETERS,
    SIMULATED_USER_COUNT,
    format_skill_lead,
    format_table,
    list_split_directories,
    load_or_measure,
    predict_held_out,
    select_by_mode,
    write_page,
)

from clickheat.core.configuration import DatasetConfig
from clickheat.core.scorecard import compute_gains, compute_probability_metrics, compute_skill_leads
from clickheat.data.simulator.shop import simulate_events
from clickheat.dataset.dataset import Dataset
from clickheat.dataset.loader import load_dataset
from clickheat.training.fit import fit_models
from clickheat.training.hyperparameters import Hyperparameters

RESNET_NAME = select_by_mode("resnet34", trial="resnet18")
RESNET_SAMPLE_SIZE = select_by_mode(15_000, trial=64)
RESNET_HYPERPARAMETERS = replace(
    HYPERPARAMETERS, max_moments=RESNET_SAMPLE_SIZE, min_steps=min(HYPERPARAMETERS.min_steps, 200)
)
CROP_FRACTION = 0.75
MAX_VALIDATION_MOMENTS = 5_000
MAX_TEST_MOMENTS = {"last": 15_000, "click": 10_000}  # by the value of `--moments`

ANCHORED_CROP_VARIANT = f"{RESNET_NAME}, anchored crop"
CENTER_CROP_VARIANT = f"{RESNET_NAME}, centre crop"
UNCROPPED_VARIANT = f"{RESNET_NAME}, uncropped"
SAME_SAMPLE_VARIANT = "xgb-rfm, same sample"
# Each variant's name, with its model name and hyperparameters.
VARIANTS = {
    "base-rate": ("base-rate", HYPERPARAMETERS),
    "xgb-rfm": ("xgb-rfm", HYPERPARAMETERS),
    "cnn": ("cnn", HYPERPARAMETERS),
    SAME_SAMPLE_VARIANT: ("xgb-rfm", RESNET_HYPERPARAMETERS),
    ANCHORED_CROP_VARIANT: (RESNET_NAME, replace(RESNET_HYPERPARAMETERS, crop_share=CROP_FRACTION, crop_anchor=0.0)),
    CENTER_CROP_VARIANT: (RESNET_NAME, replace(RESNET_HYPERPARAMETERS, crop_share=CROP_FRACTION, crop_anchor=0.5)),
    UNCROPPED_VARIANT: (RESNET_NAME, RESNET_HYPERPARAMETERS),
}
# Each column of the summary table, and the variant that it compares with the anchored crop.
SUMMARY_BASELINES = {
    "finds buyers": "base-rate",
    "crop matters": CENTER_CROP_VARIANT,
    "beats XGBoost": "xgb-rfm",
    "on the same sample": SAME_SAMPLE_VARIANT,
    "beats cnn": "cnn",
}
# Pairs of a dataset name and a value of `--moments`.
CASES = select_by_mode(
    [("simulated", "last"), ("ga4", "last"), ("simulated", "click"), ("ga4", "click")],
    trial=[("simulated", "last")],
)

SUMMARY_TEXT = (
    "Does the ResNet find buyers, does the crop matter, and does it beat XGBoost? Each cell is the lead in skill of "
    "the ResNet with the anchored crop, with a 95% interval. The baselines are, in column order: `base-rate`, the "
    "centre crop, `xgb-rfm`, `xgb-rfm` on the ResNet's training sample, and `cnn`."
)
METHOD_TEXT = f"""\
The split is by time, into 70% training, 15% validation and 15% test. Every model is tuned and calibrated on the same
validation moments (a uniform sample of at most {MAX_VALIDATION_MOMENTS:,}) and evaluated on the same test moments
(at most {MAX_TEST_MOMENTS["last"]:,} `last` or {MAX_TEST_MOMENTS["click"]:,} `click` moments).
Each figure is from one fit with one seed; the intervals cover only the sampling of test users.

- **The ResNet is fine-tuned** as with `--model resnet34`: it has the ImageNet-pretrained stem and first two stages,
  all trainable, and a head that preserves each cell's position. It reads classic heatmaps, and `cnn` reads fine ones.
- **The ResNet trains on about {RESNET_SAMPLE_SIZE:,} heatmaps**, or on all if there are fewer. Buyers are oversampled,
  and weights correct for that. `xgb-rfm` and `cnn` use their default sample sizes;
  `{SAME_SAMPLE_VARIANT}` uses the ResNet's.
- **Crops.** Both keep about three quarters of the width, like a 244 px crop of a 328 px image. The anchored crop
  keeps the latest 21 hours; the centre crop drops the latest 20 minutes and the oldest 4 days. `uncropped` is the
  behaviour of `--model resnet34`: it keeps all 41 columns.
- **`last` moments use future information.** A live shop cannot know which click is the last, and the last click
  before a purchase tends to reveal the label. `click` moments are what a live shop would score.
- The simulated shop has 15,000 users; its results say nothing about real shops. GA4 is Google's obfuscated sample of
  its merchandise store."""


def load_sampled_dataset(dataset_name: str, moment_kind: str, layout: str) -> Dataset:
    """Load all training moments of `dataset_name`, and uniform samples of its validation and test moments."""
    if dataset_name == "simulated":
        source = simulate_events(SIMULATED_USER_COUNT)
    else:
        source = list_split_directories(dataset_name)
    dataset = load_dataset(source, DatasetConfig.from_options({"moments": moment_kind, "layout": layout}))

    splits = dataset.examples.moments["split"].to_numpy()
    max_counts = {"train": len(splits), "validation": MAX_VALIDATION_MOMENTS, "test": MAX_TEST_MOMENTS[moment_kind]}
    rng = np.random.default_rng(0)
    sampled_rows = []
    for split, max_count in max_counts.items():
        shuffled_rows = rng.permutation(np.flatnonzero(splits == split))
        sampled_rows.append(shuffled_rows[: select_by_mode(max_count, trial=40)])
    return replace(dataset, examples=dataset.examples.take_rows(np.sort(np.concatenate(sampled_rows))))


def fit_and_predict(dataset: Dataset, model_name: str, hyperparameters: Hyperparameters) -> list[float]:
    """Fit `model_name` on `dataset`, and return the calibrated probability of each test moment."""
    fit_result = fit_models(dataset, [model_name], hyperparameters)[model_name]
    return predict_held_out(fit_result).tolist()


def predict_variants(dataset_name: str, moment_kind: str) -> pl.DataFrame:
    """Return the `user` and `label` of the test moments of `dataset_name`, and a probability column per variant."""
    classic_dataset = load_sampled_dataset(dataset_name, moment_kind, "classic")
    fine_dataset = load_sampled_dataset(dataset_name, moment_kind, "fine")
    probabilities_by_variant = {}
    for variant, (model_name, hyperparameters) in VARIANTS.items():
        if variant == UNCROPPED_VARIANT and (dataset_name, moment_kind) != ("simulated", "last"):
            continue
        dataset = fine_dataset if model_name == "cnn" else classic_dataset
        cache_key = f"original {dataset_name} {moment_kind} {variant}"
        measure = partial(fit_and_predict, dataset, model_name, hyperparameters)
        probabilities_by_variant[variant] = load_or_measure(cache_key, measure)
    return classic_dataset.held_out.moments.select("user", "label").hstack(pl.DataFrame(probabilities_by_variant))


def list_variants(predictions: pl.DataFrame) -> list[str]:
    """Return the variants that have a column in `predictions`."""
    return [column for column in predictions.columns if column in VARIANTS]


def evaluate_variant(predictions: pl.DataFrame, variant: str) -> dict[str, object]:
    """Return a table row of the metrics of the column `variant` in `predictions`."""
    labels = predictions["label"].to_numpy()
    probabilities = predictions[variant].to_numpy()
    predicted_labels = probabilities >= 0.5
    metrics = compute_probability_metrics(labels, probabilities)
    return {
        "model": variant,
        "ROC-AUC": metrics["roc_auc"],
        "PR-AUC": metrics["pr_auc"],
        "skill": metrics["skill"],
        "recall in top 10%": float(compute_gains(labels, probabilities, np.array([0.1]))[0]),
        "recall at 0.5": float(predicted_labels[labels].mean()),
        "precision at 0.5": float(labels[predicted_labels].mean()) if predicted_labels.any() else None,
        "accuracy at 0.5": float((predicted_labels == labels).mean()),
    }


def format_conclusion(skill_lead: dict[str, float]) -> str:
    """Return "yes" if the interval of `skill_lead` is above zero, "no" if it is below, and otherwise "unclear"."""
    if skill_lead["low"] > 0:
        return "**yes**"
    if skill_lead["high"] < 0:
        return "**no**"
    return "unclear"


def make_summary_row(case_name: str, predictions: pl.DataFrame) -> dict[str, str]:
    """Return the summary row of `case_name`: the anchored crop's skill lead over each baseline in `predictions`."""
    skill_leads = compute_skill_leads(predictions, list_variants(predictions))[ANCHORED_CROP_VARIANT]
    row = {"case": case_name}
    for column, baseline in SUMMARY_BASELINES.items():
        skill_lead = skill_leads[baseline]
        row[column] = f"{format_conclusion(skill_lead)} {format_skill_lead(skill_lead, digits=3)}"
    return row


def format_case_section(case_name: str, predictions: pl.DataFrame) -> list[str]:
    """Return the heading, the sample description and the metrics table for the `predictions` of `case_name`."""
    positives = predictions.filter("label")
    description = (
        f"{len(predictions):,} test moments, of which {len(positives):,} convert, "
        f"from {positives['user'].n_unique():,} users."
    )
    rows = [evaluate_variant(predictions, variant) for variant in list_variants(predictions)]
    return [f"## {case_name}", description, format_table(pl.DataFrame(rows), digits=3)]


def main() -> None:
    summary_rows = []
    case_sections = []
    for dataset_name, moment_kind in CASES:
        case_name = f"{dataset_name}, {moment_kind}"
        predictions = predict_variants(dataset_name, moment_kind)
        summary_rows.append(make_summary_row(case_name, predictions))
        case_sections += format_case_section(case_name, predictions)
    write_page(
        __file__,
        "# A pretrained ResNet-34 on heatmaps",
        SUMMARY_TEXT,
        format_table(pl.DataFrame(summary_rows)),
        "## Method and limitations",
        METHOD_TEXT,
        *case_sections,
    )


if __name__ == "__main__":
    main()
