"""Evaluate the network's embeddings as extra features for `xgb-rfm`, and their segments against RFM segments."""

from dataclasses import dataclass, replace

import numpy as np
import polars as pl
from common import (
    DATASET_NAMES,
    HYPERPARAMETERS,
    LARGE_DATASET_NAMES,
    SIMULATED_USER_COUNT,
    format_skill_lead,
    format_table,
    get_dataset_directory,
    list_split_directories,
    predict_held_out,
    write_page,
)
from sklearn.cluster import KMeans
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import clickheat
from clickheat.applications.segments.assignment import CLUSTER_SAMPLE_SIZE, assign_users, fit_segments
from clickheat.applications.segments.outcomes import WEEK, compute_next_week_outcomes
from clickheat.applications.segments.segmentation import Segmentation
from clickheat.core.configuration import DatasetConfig, Settings
from clickheat.core.durations import SECOND
from clickheat.core.scorecard import compute_probability_metrics, compute_skill_leads
from clickheat.data.simulator.shop import simulate_events
from clickheat.data.timeline.days import to_datetime
from clickheat.data.timeline.timeline import PURCHASE
from clickheat.dataset.dataset import Dataset
from clickheat.dataset.examples import Examples
from clickheat.dataset.loader import load_dataset
from clickheat.inference.run import Run
from clickheat.models.features import compute_features, list_rfm_features
from clickheat.training.fit import fit_models

FIXED_SEGMENT_COUNT = 8
PRIOR_USER_COUNT = 20  # a segment's purchase rate is smoothed with this many users at the overall rate
GRID_SHAPE = (3, 3, 2)  # recency tertiles, frequency tertiles, and whether the user has bought
GRID_CELL_COUNT = int(np.prod(GRID_SHAPE))

CLICKHEAT_METHOD = "clickheat"
KMEANS_METHOD = "RFM k-means"
WEIGHTED_KMEANS_METHOD = "weighted RFM k-means"
GRID_METHOD = "RFM grid"

FEATURES_TEXT = """\
All figures are from one seed. Parentheses hold 95% intervals from resampling users.

## Do embeddings improve `xgb-rfm`?

The comparison uses `click` moments, with the same tuning for both feature sets. The `cnn` is trained on the training
period, all models are tuned and calibrated on the validation period, and the figures are from the later test period: a
public dataset's `test/` directory, or the latest 15% of the simulated shop's moments."""
SEGMENTS_TEXT = f"""\
## Do segments separate next week's buyers better than RFM segments?

A `cnn` is trained on the `daily` moments of a public dataset's `train/` directory. Segments are fitted to the users'
histories one week before the training data ends, and a segment's prediction is the fraction of its users who buy in
that last week. The predictions are evaluated on the users of that last week, who are assigned to segments at its end
and labelled by the first week of `test/`. Taobao's nine days are too few for this.

- *{CLICKHEAT_METHOD}*: the segments of `clickheat cluster`, with `--k {FIXED_SEGMENT_COUNT}` and with the number
  that it selects. One segment is reserved for lapsed users and is empty here, so the baselines have one more.
- *{KMEANS_METHOD}*: the same number of clusters, on the standardised logarithms of the features of `xgb-rfm`.
- *{WEIGHTED_KMEANS_METHOD}*: the same, with users weighted by the network's probabilities, as in `cluster`.
- *{GRID_METHOD}*: the standard grid, with {GRID_CELL_COUNT} cells for any k: recency tertiles, by frequency
  tertiles, by whether the user has bought."""


@dataclass(frozen=True)
class UserSnapshot:
    """The users who are not lapsed at one cutoff time."""

    examples: Examples
    segment_numbers: np.ndarray  # each user's clickheat segment
    labels: np.ndarray  # whether each user buys in the following week


def evaluate_predictions(
    user_ids: pl.Series, labels: np.ndarray, probabilities_by_method: dict[str, np.ndarray], baselines: list[str]
) -> list[dict[str, object]]:
    """Return a table row for each method in `probabilities_by_method`, with its skill lead over all `baselines`."""
    predictions = pl.DataFrame({"user": user_ids, "label": labels, **probabilities_by_method})
    skill_leads = compute_skill_leads(predictions, list(probabilities_by_method))
    rows = []
    for method, probabilities in probabilities_by_method.items():
        metrics = compute_probability_metrics(labels, probabilities)
        row = {"method": method, "ROC-AUC": metrics["roc_auc"], "skill": metrics["skill"]}
        for baseline in baselines:
            skill_lead = skill_leads[method].get(baseline)
            row[f"lead in skill over {baseline}"] = format_skill_lead(skill_lead) if skill_lead else None
        rows.append(row)
    return rows


def load_click_dataset(dataset_name: str) -> Dataset:
    """Load the `click` moments of `dataset_name`. A public dataset's test split is its `test/` directory."""
    if dataset_name == "simulated":
        return load_dataset(simulate_events(SIMULATED_USER_COUNT))
    training_times = clickheat.read(get_dataset_directory(dataset_name) / "train").table["time"]
    training_end_us = training_times.to_physical().max()
    settings = Settings(test_from=to_datetime(training_end_us + 1).isoformat())
    return load_dataset(list_split_directories(dataset_name), DatasetConfig(settings=settings))


def evaluate_features(dataset_name: str) -> list[dict[str, object]]:
    """Return table rows that compare `xgb-rfm` on `dataset_name` with and without embeddings, and the `cnn`."""
    dataset = load_click_dataset(dataset_name)
    fit_results = fit_models(dataset, ["cnn", "xgb-rfm"], HYPERPARAMETERS)
    column_names = [f"e{index}" for index in range(HYPERPARAMETERS.hidden)]
    embedding_features = (fit_results["cnn"].model.compute_embeddings, column_names)
    hyperparameters = replace(HYPERPARAMETERS, extra_features=(embedding_features,))
    combined_fit_result = fit_models(dataset, ["xgb-rfm"], hyperparameters)["xgb-rfm"]

    probabilities_by_method = {
        "xgb-rfm": predict_held_out(fit_results["xgb-rfm"]),
        "xgb-rfm + embeddings": predict_held_out(combined_fit_result),
        "cnn": predict_held_out(fit_results["cnn"]),
    }
    held_out = dataset.held_out
    rows = evaluate_predictions(held_out.moments["user"], held_out.label, probabilities_by_method, ["xgb-rfm"])
    return [{"data": dataset_name} | row for row in rows]


def compute_log_rfm_features(examples: Examples) -> np.ndarray:
    """Return log(1 + x) of the RFM features of `examples`. An event that did not occur has the lookback as its age."""
    features = compute_features(list_rfm_features(examples.encoder), examples)
    renderer = examples.encoder.renderer
    event_name_count = len(renderer.rows.event_names)
    ages = features[:, event_name_count : 2 * event_name_count]
    ages[ages == 0] = renderer.layout.lookback / SECOND
    return np.log1p(features)


def compute_grid_features(examples: Examples) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the age of the last event, the event count, and whether there was a purchase, for each of `examples`."""
    timeline = examples.timeline
    windows = examples.windows
    recency = windows.cutoff_time - timeline.time[windows.end - 1]
    frequency = windows.end - windows.begin
    cumulative_purchase_count = np.append(0, np.cumsum(timeline.role_code == PURCHASE))
    has_bought = cumulative_purchase_count[windows.end] > cumulative_purchase_count[windows.begin]
    return recency, frequency, has_bought


def assign_grid_cells(training_examples: Examples, test_examples: Examples) -> list[np.ndarray]:
    """Return the RFM grid cells of `training_examples` and of `test_examples`, by the tertiles of the former."""
    training_recency, training_frequency, _ = compute_grid_features(training_examples)
    recency_tertiles = np.quantile(training_recency, [1 / 3, 2 / 3])
    frequency_tertiles = np.quantile(training_frequency, [1 / 3, 2 / 3])
    cell_indices = []
    for examples in (training_examples, test_examples):
        recency, frequency, has_bought = compute_grid_features(examples)
        recency_bin = np.digitize(recency, recency_tertiles)
        frequency_bin = np.digitize(frequency, frequency_tertiles, right=True)
        cell_indices.append(np.ravel_multi_index((recency_bin, frequency_bin, has_bought), GRID_SHAPE))
    return cell_indices


def assign_kmeans_clusters(
    run: Run, training_examples: Examples, test_examples: Examples, cluster_count: int
) -> dict[str, list[np.ndarray]]:
    """Return the clusters of `training_examples` and of `test_examples`, for each of the two k-means methods.

    Both are fitted to a sample of `training_examples`. The weighted method takes its weights from `run`.
    """
    sample = training_examples.take_rows(slice(CLUSTER_SAMPLE_SIZE))  # the users are already in random order
    probabilities = run.predict(sample)
    sample_weights = {KMEANS_METHOD: None, WEIGHTED_KMEANS_METHOD: probabilities + probabilities.mean()}
    training_features = compute_log_rfm_features(training_examples)
    test_features = compute_log_rfm_features(test_examples)
    clusters_by_method = {}
    for method, sample_weight in sample_weights.items():
        pipeline = make_pipeline(StandardScaler(), KMeans(cluster_count, n_init=4, random_state=0))
        pipeline.fit(training_features[: len(sample)], kmeans__sample_weight=sample_weight)
        clusters_by_method[method] = [pipeline.predict(training_features), pipeline.predict(test_features)]
    return clusters_by_method


def take_user_snapshot(run: Run, examples: Examples, segmentation: Segmentation, cutoff_time_us: int) -> UserSnapshot:
    """Assign the users of `examples` to `segmentation` at `cutoff_time_us`, and label those who are not lapsed."""
    assignment = assign_users(run, examples, segmentation, cutoff_time_us)
    active_rows = np.flatnonzero(assignment.segment_numbers < segmentation.segment_count)
    active_examples = assignment.examples.take_rows(active_rows)
    outcomes = compute_next_week_outcomes(examples.timeline, cutoff_time_us)
    labels = outcomes["bought"].to_numpy()[active_examples.windows.user_index]
    return UserSnapshot(active_examples, assignment.segment_numbers[active_rows], labels)


def estimate_purchase_rates(segment_numbers: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return the mean of `labels` for each of `segment_numbers`, smoothed towards the overall mean."""
    buyer_counts = np.bincount(segment_numbers, weights=labels, minlength=GRID_CELL_COUNT)
    user_counts = np.bincount(segment_numbers, minlength=GRID_CELL_COUNT)
    return (buyer_counts + PRIOR_USER_COUNT * labels.mean()) / (user_counts + PRIOR_USER_COUNT)


def compare_segment_methods(
    run: Run, training: UserSnapshot, test: UserSnapshot, segment_count: int
) -> list[dict[str, object]]:
    """Return a table row for each method, whose segment purchase rates in `training` predict the labels of `test`."""
    segments_by_method = assign_kmeans_clusters(run, training.examples, test.examples, segment_count)
    segments_by_method[GRID_METHOD] = assign_grid_cells(training.examples, test.examples)
    segments_by_method[CLICKHEAT_METHOD] = [training.segment_numbers, test.segment_numbers]
    probabilities_by_method = {}
    for method, (training_segments, test_segments) in segments_by_method.items():
        purchase_rates = estimate_purchase_rates(training_segments, training.labels)
        probabilities_by_method[method] = purchase_rates[test_segments]
    user_ids = pl.Series(test.examples.windows.user_index)
    return evaluate_predictions(user_ids, test.labels, probabilities_by_method, [KMEANS_METHOD, WEIGHTED_KMEANS_METHOD])


def evaluate_segments(dataset_name: str) -> list[dict[str, object]]:
    """Return table rows that compare the segment methods on `dataset_name`, with a fixed and a selected k."""
    training_directory = get_dataset_directory(dataset_name) / "train"
    run = clickheat.train(training_directory, "cnn", moments="daily", hyperparameters=HYPERPARAMETERS)
    examples = run.load_examples(list_split_directories(dataset_name))
    test_cutoff_us = run.period[1]
    training_cutoff_us = test_cutoff_us - WEEK
    rows = []
    for requested_count in (FIXED_SEGMENT_COUNT, None):
        segmentation = fit_segments(run, examples, requested_count, training_cutoff_us)
        if requested_count is None and segmentation.segment_count == FIXED_SEGMENT_COUNT:
            break  # this k is already in the table
        training = take_user_snapshot(run, examples, segmentation, training_cutoff_us)
        test = take_user_snapshot(run, examples, segmentation, test_cutoff_us)
        for row in compare_segment_methods(run, training, test, segmentation.segment_count):
            rows.append({"data": dataset_name, "k": segmentation.segment_count} | row)
    return rows


def main() -> None:
    feature_rows = []
    segment_rows = []
    for dataset_name in ("simulated", *DATASET_NAMES):
        feature_rows += evaluate_features(dataset_name)
        if dataset_name in LARGE_DATASET_NAMES:
            segment_rows += evaluate_segments(dataset_name)
        print(f"Finished {dataset_name}", flush=True)
    write_page(
        __file__,
        "# Embeddings as features and as segments",
        FEATURES_TEXT,
        format_table(pl.DataFrame(feature_rows)),
        SEGMENTS_TEXT,
        format_table(pl.DataFrame(segment_rows)),
    )


if __name__ == "__main__":
    main()
