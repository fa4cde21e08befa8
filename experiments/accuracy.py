"""Measure accuracy on later weeks: train each model with default options, and score each dataset's test moments."""

from functools import partial

import polars as pl
from common import (
    DATASET_NAMES,
    HYPERPARAMETERS,
    format_skill_lead,
    format_table,
    get_dataset_directory,
    list_split_directories,
    load_or_measure,
    write_page,
)

import clickheat
from clickheat.core.scorecard import compute_probability_metrics, compute_skill_leads

MODEL_NAMES = ("xgb-rfm", "xgb", "cnn", "blend")

METHOD_TEXT = (
    "Each model is trained on a dataset's training directory with default options and seed 0, and evaluated on the "
    "first 50 `click` moments of every session in the test period. Skill is the fraction of a constant prediction's "
    "log loss that a model removes. A lead is a difference in skill, with a 95% interval from resampling users. The "
    "`peer_` rows are independent models whose probabilities are stored with the test moments: XGBoost on RFM "
    "features, on engineered features and on getML's features, and a GRU. Their inputs are the user, time, event and "
    "item; clickheat also reads GA4's prices and attributes, and Taobao's categories."
)


def train_and_score(dataset_name: str, model_name: str, **options: object) -> pl.Series:
    """Train `model_name` with `options` on `dataset_name`, and return the probability of each test moment."""
    dataset_directory = get_dataset_directory(dataset_name)
    run = clickheat.train(dataset_directory / "train", model_name, hyperparameters=HYPERPARAMETERS, **options)
    scores = run.score_table(list_split_directories(dataset_name), at=dataset_directory / "moments.parquet")
    return scores["probability"]


def evaluate_models(dataset_name: str) -> list[dict[str, object]]:
    """Return a table row of test metrics on `dataset_name` for each peer and each clickheat model."""
    dataset_directory = get_dataset_directory(dataset_name)
    moments = pl.read_parquet(dataset_directory / "moments.parquet")
    peer_names = [column for column in moments.columns if column.startswith("peer_")]
    clickheat_probabilities = {model_name: train_and_score(dataset_name, model_name) for model_name in MODEL_NAMES}
    items_path = dataset_directory / "items.parquet"
    if items_path.exists():
        clickheat_probabilities["blend --items"] = train_and_score(dataset_name, "blend", items=items_path)
    moments = moments.with_columns(**clickheat_probabilities)

    metrics_by_model = {
        model_name: compute_probability_metrics(moments["label"].to_numpy(), moments[model_name].to_numpy())
        for model_name in (*peer_names, *clickheat_probabilities)
    }
    best_peer = max(peer_names, key=lambda peer_name: metrics_by_model[peer_name]["skill"])
    skill_leads = compute_skill_leads(moments, list(metrics_by_model))

    rows = []
    for model_name, metrics in metrics_by_model.items():
        is_peer = model_name in peer_names
        has_network = model_name in ("cnn", "blend")
        rows.append(
            {
                "model": f"`{model_name}`",
                "ROC-AUC": metrics["roc_auc"],
                "PR-AUC": metrics["pr_auc"],
                "skill": metrics["skill"],
                "predicted / actual": f"{metrics['predicted_over_actual']:.2f}",
                f"lead over `{best_peer}`": None if is_peer else format_skill_lead(skill_leads[model_name][best_peer]),
                "lead over `xgb`": format_skill_lead(skill_leads[model_name]["xgb"]) if has_network else None,
            }
        )
    return rows


def main() -> None:
    tables = {}
    for dataset_name in reversed(DATASET_NAMES):
        rows = load_or_measure(f"accuracy {dataset_name}", partial(evaluate_models, dataset_name))
        tables[dataset_name] = pl.DataFrame(rows)
    sections = [f"## {dataset_name}\n\n{format_table(tables[dataset_name])}" for dataset_name in DATASET_NAMES]
    write_page(__file__, "# Accuracy on later weeks", METHOD_TEXT, *sections)


if __name__ == "__main__":
    main()
