"""Measure the accuracy and the speed of a fine-tuned ResNet-18 on each layout."""

import time
from functools import partial

import polars as pl
from common import (
    HYPERPARAMETERS,
    LARGE_DATASET_NAMES,
    format_table,
    get_dataset_directory,
    list_split_directories,
    load_or_measure,
    select_by_mode,
    write_page,
)
from timing import time_call

import clickheat
from clickheat.core.metrics import compute_skill

LAYOUTS = select_by_mode(("fine", "classic"), trial=("classic",))
MAX_TEST_MOMENTS = select_by_mode(10**9, trial=300)

METHOD_TEXT = (
    "`train --model resnet18` is run on each dataset's training directory with default options and seed 0, and "
    "evaluated on the same test moments as in [accuracy.md](accuracy.md). `peer_rfm` is an independent XGBoost model "
    "on RFM features. Times are CPU seconds, summed over the cores, and include reading the files."
)


def evaluate_resnet(dataset_name: str, layout: str) -> dict[str, object]:
    """Train a ResNet-18 on `dataset_name` with `layout`, and return a table row of its test skill and CPU time."""
    dataset_directory = get_dataset_directory(dataset_name)
    moments = pl.read_parquet(dataset_directory / "moments.parquet").head(MAX_TEST_MOMENTS)
    train_resnet = partial(
        clickheat.train, dataset_directory / "train", "resnet18", layout=layout, hyperparameters=HYPERPARAMETERS
    )
    run, training_seconds = time_call(train_resnet, clock=time.process_time)
    score_moments = partial(run.score_table, list_split_directories(dataset_name), moments)
    scores, scoring_seconds = time_call(score_moments, clock=time.process_time)

    labels = moments["label"].to_numpy()
    probabilities = scores["probability"].to_numpy()
    return {
        "dataset": dataset_name,
        "layout": layout,
        "skill": compute_skill(labels, probabilities),
        "`peer_rfm`": compute_skill(labels, moments["peer_rfm"].to_numpy()) if "peer_rfm" in moments else None,
        "predicted / actual": f"{probabilities.mean() / labels.mean():.2f}",
        "training, core-s": round(training_seconds),
        "moments scored per core-s": round(len(moments) / scoring_seconds),
    }


def main() -> None:
    rows = []
    for dataset_name in reversed(LARGE_DATASET_NAMES):
        for layout in LAYOUTS:
            cache_key = f"resnets {dataset_name} {layout}"
            rows.append(load_or_measure(cache_key, partial(evaluate_resnet, dataset_name, layout)))
    write_page(__file__, "# A fine-tuned ResNet-18", METHOD_TEXT, format_table(pl.DataFrame(rows)))


if __name__ == "__main__":
    main()
