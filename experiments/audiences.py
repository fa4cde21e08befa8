"""Backtest nightly audiences: compare each model's recall of the next week's buyers with that of rule-based lists."""

from dataclasses import replace
from datetime import datetime

import numpy as np
import polars as pl
from common import (
    HYPERPARAMETERS,
    LARGE_DATASET_NAMES,
    format_table,
    get_dataset_directory,
    list_split_directories,
    write_page,
)

import clickheat
from clickheat.applications.campaigns.audience import filter_eligible_users
from clickheat.applications.campaigns.campaign import Campaign
from clickheat.applications.campaigns.identity import summarize_users
from clickheat.core.configuration import CampaignConfig
from clickheat.core.scorecard import TOP_PERCENTAGES
from clickheat.data.ingest.events import Events
from clickheat.data.timeline.days import to_datetime, to_microseconds
from clickheat.data.timeline.timeline import Timeline
from clickheat.tasks.daily_conversion import DailyConversion

DEFAULT_MODEL_NAME = "blend"  # the daily model of `run`
MODEL_NAMES = ("xgb-rfm", "xgb", DEFAULT_MODEL_NAME)
# Each ranking's name, and the columns by which it sorts users in descending order.
SORT_COLUMNS = {
    "most recent first": ["last_seen"],
    "abandoned cart": ["abandoned", "last_seen"],
    **{model_name: [model_name, "last_seen"] for model_name in MODEL_NAMES},
}
BASELINE_RANKINGS = [ranking for ranking in SORT_COLUMNS if ranking != DEFAULT_MODEL_NAME]
BOOTSTRAP_SAMPLE_COUNT = 2000
INTERVAL_QUANTILES = (0.025, 0.975)

METHOD_TEXT = (
    "Each model is trained once on `train/`, with daily moments and a horizon of 7 days. At each midnight of `test/` "
    "that is followed by 7 days of data, the users who were active in the last 7 days and did not buy in them are "
    "ranked. The tables give the recall: of the ranked users who buy in the next 7 days, the fraction who are in the "
    "top of that night's list. *Abandoned cart* lists the users with a cart event and no later purchase before all "
    f"others, and sorts both groups by most recent activity. `run` ranks by `{DEFAULT_MODEL_NAME}`; its differences "
    "from the other rankings are in percentage points, with 95% intervals from resampling buyers."
)
DATA_SOURCE_TEXT = "Data: Retailrocket's recommender system dataset, and Google's GA4 sample of its merchandise store."


def find_eligible_users(events: Events, cutoff_time: datetime, lookback_us: int) -> pl.DataFrame:
    """Return the users whom `audience` would rank at `cutoff_time`, given the `events` up to that time."""
    cutoff_time_us = to_microseconds(cutoff_time)
    past_events = replace(events, table=events.table.filter(pl.col("time") <= cutoff_time))
    users = summarize_users(past_events, cutoff_time_us, lookback_us)
    eligible_users = filter_eligible_users(
        users, cutoff_time_us, Campaign.from_config(CampaignConfig(), DailyConversion())
    )
    return eligible_users.sort("user").with_columns(time=cutoff_time)


def score_candidates(dataset_name: str) -> pl.DataFrame:
    """Return a row for each test night of `dataset_name` and each eligible user, with the label and every score."""
    training_events = clickheat.read(get_dataset_directory(dataset_name) / "train")
    runs = {
        model_name: clickheat.train(training_events, model_name, moments="daily", hyperparameters=HYPERPARAMETERS)
        for model_name in MODEL_NAMES
    }
    default_run = runs[DEFAULT_MODEL_NAME]
    events = default_run.read_events(list_split_directories(dataset_name))
    training_end_time = to_datetime(default_run.period[1])
    moments = default_run.task.make_labels(Timeline.from_events(events))
    test_labels = moments.filter(pl.col("time") > training_end_time).select("user", "time", "label")

    lookback_us = default_run.encoder.renderer.layout.lookback
    cutoff_times = test_labels["time"].unique().sort()
    candidates = pl.concat(find_eligible_users(events, cutoff_time, lookback_us) for cutoff_time in cutoff_times)
    candidates = candidates.join(test_labels, ["user", "time"], maintain_order="left")
    moment_keys = candidates.select("user", "time")
    scores = {model_name: run.score_table(events, moment_keys)["probability"] for model_name, run in runs.items()}
    return candidates.with_columns(**scores)


def rank_buyers(candidates: pl.DataFrame) -> pl.DataFrame:
    """Return the `candidates` who buy. Each ranking's column holds their rank as a fraction of that night's list."""
    rank_fractions = {}
    for ranking, columns in SORT_COLUMNS.items():
        rank = pl.struct(columns).rank("ordinal", descending=True).over("time")
        rank_fractions[ranking] = rank / pl.len().over("time")
    return candidates.with_columns(**rank_fractions).filter("label").sort("user", "time")


def make_recall_table(buyers: pl.DataFrame) -> pl.DataFrame:
    """Return each ranking's recall of `buyers`, followed by the default model's difference from each baseline."""
    # A Bayesian bootstrap over users: all rows of a user have the same weight.
    user_index = buyers["user"].rle_id().to_numpy()
    user_weights = np.random.default_rng(0).standard_exponential((BOOTSTRAP_SAMPLE_COUNT, user_index.max() + 1))
    row_weights = user_weights[:, user_index]

    def compute_hits(ranking: str, percentage: int) -> np.ndarray:
        return (buyers[ranking].to_numpy() <= percentage / 100).astype(float)

    def format_difference(baseline: str, percentage: int) -> str:
        differences = 100 * (compute_hits(DEFAULT_MODEL_NAME, percentage) - compute_hits(baseline, percentage))
        bootstrap_means = row_weights @ differences / row_weights.sum(axis=1)
        lower_bound, upper_bound = np.quantile(bootstrap_means, INTERVAL_QUANTILES)
        return f"{differences.mean():+.1f} ({lower_bound:+.1f} to {upper_bound:+.1f})"

    difference_labels = [f"{DEFAULT_MODEL_NAME} minus {baseline}" for baseline in BASELINE_RANKINGS]
    columns = {"ranking": [*SORT_COLUMNS, *difference_labels]}
    for percentage in TOP_PERCENTAGES:
        recall_texts = [f"{compute_hits(ranking, percentage).mean():.1%}" for ranking in SORT_COLUMNS]
        difference_texts = [format_difference(baseline, percentage) for baseline in BASELINE_RANKINGS]
        columns[f"top {percentage}%"] = recall_texts + difference_texts
    return pl.DataFrame(columns)


def run_backtest(dataset_name: str) -> list[str]:
    """Backtest the rankings on `dataset_name`, and return the heading, summary and table of its section."""
    candidates = score_candidates(dataset_name)
    buyers = rank_buyers(candidates)
    night_count = candidates["time"].n_unique()
    summary = (
        f"Nights: {night_count}, from {candidates['time'].min():%Y-%m-%d}. "
        f"On average {len(candidates) // night_count:,} users are ranked and {len(buyers) / night_count:.0f} of them "
        f"buy; {buyers['user'].n_unique()} distinct users buy in total."
    )
    return [f"## {dataset_name}", summary, format_table(make_recall_table(buyers))]


def main() -> None:
    sections = []
    for dataset_name in LARGE_DATASET_NAMES:
        sections += run_backtest(dataset_name)
    write_page(__file__, "# Buyers reached by an audience", METHOD_TEXT, *sections, DATA_SOURCE_TEXT)


if __name__ == "__main__":
    main()
