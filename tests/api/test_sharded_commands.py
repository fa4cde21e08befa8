"""Commands give the same results on spilled shards as in memory."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import clickheat
from clickheat.applications.server.service import ScoringService
from clickheat.applications.server.store import EventStore
from clickheat.core.configuration import DatasetConfig, InputConfig
from clickheat.data.shards import shards
from clickheat.data.simulator.shop import simulate_events
from clickheat.dataset import user_sampling
from clickheat.dataset.loader import load_dataset
from clickheat.tasks.outcome_task import OutcomeTask
from clickheat.tasks.session_conversion import SessionConversion

SHOP = simulate_events(3000, days=30, seed=5)
TRAINING_END = SHOP["time"].quantile(0.7, "lower")


@pytest.fixture(scope="module")
def run():
    return clickheat.train(SHOP.filter(pl.col("time") < TRAINING_END), "cnn", epochs=0.1)


@pytest.fixture
def call_in_both_modes(monkeypatch):
    """A function that returns the result of `function` in memory, and its result on spilled shards.

    With `max_sample_events`, the second call also has to work from a sample of the users.
    """

    def call_twice(function, max_sample_events=None):
        in_memory_result = function()
        monkeypatch.setattr(shards, "MAX_IN_MEMORY_ROWS", 0)
        monkeypatch.setattr(shards, "ROWS_PER_SHARD", 6000)
        if max_sample_events:
            monkeypatch.setattr(user_sampling, "MAX_SAMPLE_EVENTS", max_sample_events)
        return in_memory_result, function()

    return call_twice


@pytest.fixture
def output_directories(tmp_path):
    return iter([tmp_path / "in_memory", tmp_path / "sharded"])


@pytest.mark.parametrize("user_id", [None, SHOP["user"][-1]])
def test_explain_results_are_equal(run, call_in_both_modes, user_id):
    pd.testing.assert_frame_equal(*call_in_both_modes(lambda: clickheat.explain(run, SHOP, user_id)))


def test_cluster_assigns_and_counts_all_users_when_profiling_a_sample(run, call_in_both_modes, tmp_path):
    def cluster_users():
        members = clickheat.cluster(run, SHOP, tmp_path / "out", k=4, segments=tmp_path / "saved.parquet", force=True)
        return members, pl.read_csv(tmp_path / "out" / "profiles.csv").drop("traits")

    (members, profiles), (sharded_members, sharded_profiles) = call_in_both_modes(cluster_users, 10_000)
    pd.testing.assert_frame_equal(members, sharded_members)
    assert_frame_equal(profiles, sharded_profiles)
    assert profiles["visitors"].sum() == 3000


def test_evaluate_results_are_equal(run, call_in_both_modes):
    pd.testing.assert_frame_equal(*call_in_both_modes(lambda: clickheat.evaluate(run, SHOP)))


def test_evaluate_uses_uniform_user_sample_of_large_input(run, call_in_both_modes, tmp_path):
    def evaluate_run():
        return clickheat.evaluate(run, SHOP, out=tmp_path / "page", force=True).iloc[-1]

    complete_result, sampled_result = call_in_both_modes(evaluate_run, len(SHOP) // 2)
    assert sampled_result["moments"] / complete_result["moments"] == pytest.approx(0.5, abs=0.1)
    assert sampled_result["actual"] == pytest.approx(complete_result["actual"], rel=0.3)


@pytest.mark.parametrize("groups", [None, ["loud=audio", "rest=*"]])
def test_rules_results_are_equal(call_in_both_modes, tmp_path, groups):
    def mine_rules():
        rules = clickheat.rules(SHOP, tmp_path / "out", groups=groups, thresholds="quantiles", force=True)
        return rules, pl.read_parquet(tmp_path / "out" / "sessions.parquet").sort("user", "start")

    (rules, sessions), (sharded_rules, sharded_sessions) = call_in_both_modes(mine_rules, 5000)
    assert rules["live_matches"].min() > 0
    pd.testing.assert_frame_equal(rules, sharded_rules)
    assert_frame_equal(sessions, sharded_sessions)


def test_trendiness_counts_all_users_when_modeling_a_sample(call_in_both_modes, monkeypatch, tmp_path):
    # An unreachable minimum skips the slow classifiers.
    monkeypatch.setattr("clickheat.applications.studies.trendiness.study.MIN_CONVERSION_COUNT", 10**6)

    def run_study():
        clickheat.trendiness(SHOP, tmp_path / "out", cnn=False, force=True)
        return pl.read_parquet(tmp_path / "out" / "items.parquet"), pl.read_csv(tmp_path / "out" / "trending.csv")

    (items, trending), (sharded_items, sharded_trending) = call_in_both_modes(run_study, 10_000)
    assert_frame_equal(items, sharded_items, check_row_order=False)
    assert_frame_equal(trending, sharded_trending)
    assert "of the visitors" in (tmp_path / "out" / "report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize("write_files", [False, True])
def test_render_preserves_order_of_requested_moments(call_in_both_modes, output_directories, write_files):
    moments = SHOP.select("user", "time").sample(300, seed=0, shuffle=True)

    def render_moments():
        return clickheat.render(SHOP, moments, out=next(output_directories) if write_files else None, png=write_files)

    in_memory, sharded = call_in_both_modes(render_moments)
    np.testing.assert_array_equal(in_memory.values, sharded.values)
    assert_frame_equal(in_memory.table, sharded.table)


@pytest.mark.parametrize("write_files", [False, True])
@pytest.mark.parametrize("moment_count", [None, 300])
def test_render_outputs_all_moments_when_fitted_on_a_sample(
    call_in_both_modes, output_directories, monkeypatch, write_files, moment_count
):
    moments = moment_count and SHOP.select("user", "time").unique().sort("time", "user").tail(moment_count)
    expected = clickheat.render(SHOP, moments, moments="start").table.drop("split")
    monkeypatch.setattr(SessionConversion, "max_training_events", len(SHOP) // 2)

    def render_sorted():
        heatmaps = clickheat.render(
            SHOP, moments, out=next(output_directories) if write_files else None, moments="start"
        )
        if moment_count:
            return heatmaps.values, heatmaps.table
        order = heatmaps.table.select(pl.arg_sort_by("user", "time")).to_series().to_numpy()
        return heatmaps.values[order], heatmaps.table[order]

    (values, table), (sharded_values, sharded_table) = call_in_both_modes(render_sorted)
    np.testing.assert_array_equal(values, sharded_values)
    assert_frame_equal(table, sharded_table)
    assert_frame_equal(table.drop("split"), expected)


def test_directory_rendered_from_shards_trains_same_model(call_in_both_modes, output_directories, tmp_path):
    in_memory, sharded = call_in_both_modes(
        lambda: clickheat.render(SHOP, out=next(output_directories), moments="start")
    )
    np.testing.assert_array_equal(in_memory.values, sharded.values)
    assert_frame_equal(in_memory.table, sharded.table)
    scores = [clickheat.train(tmp_path / name, "logistic").score(SHOP) for name in ("in_memory", "sharded")]
    pd.testing.assert_frame_equal(*scores)


def test_server_scores_from_imported_history_are_equal(run, call_in_both_modes, output_directories):
    def score_users():
        with run.open_events(SHOP, InputConfig()) as history:
            service = ScoringService(run, EventStore(next(output_directories)), history)
        scores = [service.score_user(user_id, None) for user_id in SHOP["user"].tail(50)]
        service.store.close()
        return scores

    in_memory_scores, sharded_scores = call_in_both_modes(score_users)
    assert in_memory_scores == sharded_scores
    assert in_memory_scores[0]["events"] > 0


@pytest.mark.parametrize("case_name", ["amount_case", "event_label_case", "date_label_case"])
def test_outcome_training_and_scores_are_equal(request, call_in_both_modes, case_name):
    case = request.getfixturevalue(case_name)
    moments = case.labels.select("user", "time") if "labels" in case.options else None

    def train_and_score():
        run = clickheat.train(case.events, "logistic", **case.options)
        return run.held_out.predictions, run.score_table(case.events, moments)

    (predictions, scores), (sharded_predictions, sharded_scores) = call_in_both_modes(train_and_score)
    assert_frame_equal(predictions, sharded_predictions)
    assert_frame_equal(scores, sharded_scores)
    assert moments is None or len(scores) == len(moments)


@pytest.mark.parametrize("fits_in_budget", [True, False])
def test_large_log_is_sampled_only_if_labeled_users_exceed_the_budget(
    date_label_case, call_in_both_modes, monkeypatch, fits_in_budget
):
    labels = date_label_case.labels.gather_every(3)
    labeled_events = date_label_case.events.join(labels, "user", "semi")
    assert labeled_events["user"].n_unique() < len(labels)
    monkeypatch.setattr(OutcomeTask, "max_training_events", len(labeled_events) // (1 if fits_in_budget else 2))

    def load_examples():
        config = DatasetConfig.from_options({"labels": labels, **date_label_case.read_options})
        return load_dataset(date_label_case.events, config).examples

    examples, sharded_examples = call_in_both_modes(load_examples)
    assert_frame_equal(examples.moments, sharded_examples.moments)
    np.testing.assert_array_equal(examples.render_heatmaps(), sharded_examples.render_heatmaps())
    assert len(examples) == pytest.approx(
        len(labels) // (1 if fits_in_budget else 2), rel=0 if fits_in_budget else 0.25
    )
    assert (examples.windows.end == examples.windows.begin).any()


@pytest.mark.parametrize("case_name", ["churn_case", "event_label_case"])
def test_outcome_segments_are_equal(request, call_in_both_modes, tmp_path, case_name):
    case = request.getfixturevalue(case_name)
    run = clickheat.load(case.run_directory)

    def cluster_users():
        members = clickheat.cluster(run, case.events, k=3, segments=tmp_path / "saved.json")
        return members, members.attrs["summary"]

    (members, summary), (sharded_members, sharded_summary) = call_in_both_modes(cluster_users, 4000)
    pd.testing.assert_frame_equal(members, sharded_members)
    assert summary == sharded_summary
