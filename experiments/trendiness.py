"""Test whether product trendiness predicts purchases on other shops as in the paper, and compare it with `cnn`."""

import polars as pl
from common import DATASET_NAMES, format_table, get_dataset_directory, select_by_mode, write_page

import clickheat
from clickheat.data.simulator.shop import simulate_events, simulate_reviews

REAL_DATASET_NAMES = select_by_mode(DATASET_NAMES, trial=())  # in trial mode, they would repeat the simulated shop
DATASET_OPTIONS = {"ga4": {"country": "US"}, "taobao": {"country": "CN", "timezone": "Asia/Shanghai"}}
SIMULATED_USER_COUNT = select_by_mode(60_000, trial=1500)
# The F1, precision and accuracy of the paper's random forest with a window of 2 days, from its tables 6 to 8.
PUBLISHED_METRICS = {
    "control": (0.8344, 0.7701, 0.7660),
    "CT": (0.8680, 0.8093, 0.8157),
    "MBT": (0.8881, 0.8449, 0.8473),
    "POP": (0.8424, 0.7723, 0.7756),
    "CT-POP": (0.8767, 0.8185, 0.8282),
    "MBT-POP": (0.9031, 0.8700, 0.8696),
}
PUBLISHED_POSITIVE_RATE = 0.6477  # the precision of the paper's logistic control, which equals its accuracy
# Each column title in the last table, and its column in the result of `clickheat.trendiness`.
TIME_SPLIT_COLUMNS = {
    "F1": "later_f1",
    "Precision": "later_precision",
    "ROC-AUC": "later_roc_auc",
    "PR-AUC": "later_pr_auc",
    "ROC-AUC, every click": "live_roc_auc",
    "PR-AUC, every click": "live_pr_auc",
}
ALL_POSITIVE_F1_TITLE = 'F1 of "everyone buys"'
HAS_TREND_FEATURES = pl.col("features") != "control"

METHOD_TEXT = (
    "The method is in [docs/studies.md](../docs/studies.md#product-trendiness). **The data differs from the "
    "paper's**, whose JD.com clickstream is not available. The real datasets are the `train` splits of Retailrocket's "
    "recommender data, Google's GA4 sample and Alibaba's Taobao UserBehavior. None has reviews, so **POP was "
    f"evaluated only on simulated reviews**, in a simulated shop of {SIMULATED_USER_COUNT:,} users whose ratings "
    "follow each item's appeal by construction. In the GA4 sample the items are page titles, including the "
    "checkout's, so a high CT or MBT there also indicates that the user has reached the checkout. Each figure is from "
    "one seed."
)
RANDOM_FOREST_TEXT = (
    "This is the paper's best setting. Gain is F1 minus the control's F1, with a 95% interval from resampling test "
    "sessions. Half of the test sessions have a purchase here. In the paper the fraction appears to be about 65%: its "
    'logistic control has precision = accuracy = 0.648, which is the result of predicting that "everyone buys".'
)
OVERVIEW_TEXT = "A model is significantly above or below its control when the interval of its gain excludes zero."
TIME_SPLIT_TEXT = (
    "The control and the model with trend features are each selected by F1 on the validation days. The first columns "
    "evaluate a session at its last click before any purchase, which requires future information; the last two "
    "evaluate every click."
)


def make_random_forest_table(results_by_dataset: dict[str, pl.DataFrame]) -> pl.DataFrame:
    """Return the published metrics of the 2-day random forest, followed by those in `results_by_dataset`."""
    all_positive_f1 = 2 * PUBLISHED_POSITIVE_RATE / (1 + PUBLISHED_POSITIVE_RATE)
    control_f1, _, _ = PUBLISHED_METRICS["control"]
    rows = []
    for feature_set, (f1, precision, accuracy) in PUBLISHED_METRICS.items():
        gain_text = f"{f1 - control_f1:+.3f}"
        rows.append(("JD, published", feature_set, f1, all_positive_f1, precision, accuracy, gain_text))
    for dataset_name, results in results_by_dataset.items():
        for result in results.filter(classifier="random forest", window=2).to_dicts():
            metrics = [result[column] for column in ("f1", "everyone_buys_f1", "precision", "accuracy")]
            gain_text = f"{result['gain']:+.3f} ({result['gain_low']:+.3f} to {result['gain_high']:+.3f})"
            rows.append((dataset_name, result["features"], *metrics, gain_text))
    titles = ["Data", "Features", "F1", ALL_POSITIVE_F1_TITLE, "Precision", "Accuracy", "Gain"]
    table = pl.DataFrame(rows, titles, orient="row")
    return table.with_columns(Gain=pl.when(pl.col("Features") != "control").then("Gain"))


def make_overview_row(dataset_name: str, results: pl.DataFrame) -> dict[str, object]:
    """Return a table row that summarizes the gains of all models in `results` over their controls."""
    trend_results = results.filter(HAS_TREND_FEATURES)
    return {
        "Data": dataset_name,
        "Best F1": results["f1"].max(),
        "Best control's F1": results.filter(features="control")["f1"].max(),
        ALL_POSITIVE_F1_TITLE: results["everyone_buys_f1"][0],
        "Mean gain": f"{trend_results['gain'].mean():+.3f}",
        "Significantly above its control": f"{(trend_results['gain_low'] > 0).sum()} of {len(trend_results)}",
        "Significantly below": f"{(trend_results['gain_high'] < 0).sum()} of {len(trend_results)}",
    }


def make_time_split_rows(dataset_name: str, results: pl.DataFrame) -> list[dict[str, object]]:
    """Return table rows of the metrics on later days, for the best control and trend model in `results` and `cnn`."""
    ranked_results = results.sort("validation_f1", descending=True, maintain_order=True)
    best_control = ranked_results.filter(features="control").row(0, named=True)
    best_trend = ranked_results.filter(HAS_TREND_FEATURES).row(0, named=True)
    models = [
        (f"control, {best_control['classifier']}", best_control, ""),
        (f"{best_trend['features']}, {best_trend['window']} days, {best_trend['classifier']}", best_trend, ""),
        ("cnn", best_control, "cnn_"),  # the network's metrics are extra columns of each result
    ]
    rows = []
    for model_name, result, column_prefix in models:
        row = {"Data": dataset_name, "Model": model_name, ALL_POSITIVE_F1_TITLE: result["later_everyone_buys_f1"]}
        for title, column in TIME_SPLIT_COLUMNS.items():
            row[title] = result[column_prefix + column]
        rows.append(row)
    return rows


def run_studies() -> dict[str, pl.DataFrame]:
    """Return the result of `clickheat.trendiness` for each real dataset and for a simulated shop with reviews."""
    results_by_dataset = {}
    for dataset_name in REAL_DATASET_NAMES:
        options = DATASET_OPTIONS.get(dataset_name, {})
        results = clickheat.trendiness(get_dataset_directory(dataset_name) / "train", **options)
        results_by_dataset[dataset_name] = pl.from_pandas(results)
    reviews = simulate_reviews(SIMULATED_USER_COUNT)
    results = clickheat.trendiness(simulate_events(SIMULATED_USER_COUNT), reviews=reviews, country="DE")
    results_by_dataset["simulated"] = pl.from_pandas(results)
    return results_by_dataset


def main() -> None:
    results_by_dataset = run_studies()
    overview_rows = []
    time_split_rows = []
    for dataset_name, results in results_by_dataset.items():
        overview_rows.append(make_overview_row(dataset_name, results))
        time_split_rows += make_time_split_rows(dataset_name, results)
    write_page(
        __file__,
        "# Product trendiness",
        METHOD_TEXT,
        "## As published: random forest, 2 days",
        RANDOM_FOREST_TEXT,
        format_table(make_random_forest_table(results_by_dataset), digits=3),
        "## As published: all models",
        OVERVIEW_TEXT,
        format_table(pl.DataFrame(overview_rows), digits=3),
        "## On later days, at the real fraction of buyers",
        TIME_SPLIT_TEXT,
        format_table(pl.DataFrame(time_split_rows), digits=3),
    )


if __name__ == "__main__":
    main()
