"""`top_losses`, `loss_table` and `explain` for targets and label tables."""

import re
from datetime import timedelta

import numpy as np
import polars as pl
import pytest

import clickheat
from clickheat.api import explanations
from clickheat.applications.explanations import losses
from clickheat.applications.explanations.age_spans import get_age_spans
from clickheat.applications.report import heatmaps
from clickheat.applications.report.loss_table import format_loss_table
from clickheat.core.formatting import format_amount
from clickheat.data.shards import shards
from tests.outcome_fixtures import LABEL_DATE

SHOP_WORDS = re.compile("visit|buyer|conver|shop|order", re.IGNORECASE)


def test_top_losses_and_loss_table_follow_the_objective(outcome_case):
    run = clickheat.load(outcome_case.run_directory)
    score_column = run.task.objective.score_column
    top_losses = clickheat.top_losses(run, count=3)
    assert (top_losses["label"] > top_losses[score_column]).tolist() == [True] * 3 + [False] * 3
    assert top_losses["loss"][:3].is_monotonic_decreasing and top_losses["loss"][3:].is_monotonic_decreasing

    loss_table = losses.compute_loss_table(run.held_out, run.task)
    predictions = run.held_out.predictions
    assert loss_table["share_of_loss"].sum() == pytest.approx(1)
    assert loss_table["actual"].dot(loss_table["moments"]) == pytest.approx(predictions["label"].sum())
    assert loss_table["predicted"].dot(loss_table["moments"]) == pytest.approx(predictions[score_column].sum())
    rows = format_loss_table(loss_table, run.task)
    assert rows[1][rows[0].index("predicted")].endswith("%") == run.task.objective.is_classification
    assert not SHOP_WORDS.search(f"{rows} {list(top_losses)} {top_losses.attrs['summary']}")


def test_top_losses_figure_shows_amounts(amount_case):
    run = clickheat.load(amount_case.run_directory)
    top_losses = losses.select_top_losses(run.held_out, run.task, 1)
    figure = heatmaps.plot_top_losses(top_losses, run.held_out.heatmaps, run.encoder.renderer, run.task, [], "")
    caption = figure.axes[0].get_title("left")
    assert f"actual {format_amount(top_losses['label'][0])}, prediction " in caption and "%" not in caption


def test_clicks_filter_requires_moments_at_events(churn_case, event_label_case):
    assert set(clickheat.top_losses(event_label_case.run_directory, clicks=1)["click"]) == {1}
    with pytest.raises(clickheat.ClickheatError, match="moments are not at events"):
        clickheat.top_losses(churn_case.run_directory, clicks=1)


def test_loss_table_separates_users_without_events(date_label_case):
    run = clickheat.load(date_label_case.run_directory)
    expected_count = len(run.held_out.predictions.join(date_label_case.events, "user", "anti"))
    loss_table = clickheat.loss_table(run).set_index("last_event")
    assert loss_table.loc["no events", "moments"] == expected_count


def test_explained_scores_equal_default_scores(outcome_case, monkeypatch):
    monkeypatch.setattr(explanations, "SIGNAL_SAMPLE_SIZE", 60)
    run = clickheat.load(outcome_case.run_directory)
    score_column = run.task.objective.score_column
    expected = run.score_table(outcome_case.events).row(0, named=True)
    effects = clickheat.explain(run, outcome_case.events, expected["user"])
    assert effects[score_column][0] == pytest.approx(expected[score_column], abs=1e-5)
    assert ("%" in effects.attrs["summary"]) == run.task.objective.is_classification

    signals = clickheat.explain(run, outcome_case.events)
    np.testing.assert_allclose(signals["change"], signals[score_column] - signals["without"])
    assert not SHOP_WORDS.search(effects.attrs["summary"] + signals.attrs["summary"])


def test_occlusion_sums_counts_and_keeps_a_midnight_fixed(date_label_case):
    run = clickheat.load(date_label_case.run_directory)
    moment_date = LABEL_DATE - timedelta(days=1)
    rows = [(moment_date, "start_lesson", 7), (moment_date - timedelta(days=10), "start_lesson", 4)]
    user_events = pl.DataFrame(rows, ["date", "event", "clicks"], orient="row").with_columns(user=pl.lit("ada"))
    events = pl.concat([date_label_case.events, user_events], how="diagonal_relaxed")
    effects = clickheat.explain(run, events, "ada", at=str(moment_date)).set_index("when")
    assert effects["events"].to_dict() == {"in the last 3 days": 7, "7 to 30 days ago": 4}

    remaining_events = events.filter((pl.col("user") != "ada") | (pl.col("date") != moment_date))
    scores = run.score(remaining_events, pl.DataFrame({"user": ["ada"], "time": moment_date}))
    assert effects.loc["in the last 3 days", "without"] == pytest.approx(scores["probability"][0], abs=1e-5)


def test_user_without_events_is_explained_only_at_a_given_time(date_label_case):
    run = clickheat.load(date_label_case.run_directory)
    with pytest.raises(clickheat.ClickheatError, match=r"no user 'ada'.*pass --at"):
        clickheat.explain(run, date_label_case.events, "ada")
    effects = clickheat.explain(run, date_label_case.events, "ada", at=str(LABEL_DATE))
    scores = run.score(date_label_case.events, pl.DataFrame({"user": ["ada"], "time": LABEL_DATE}))
    assert effects.empty and effects.attrs["summary"].startswith(f"{scores['probability'][0]:.1%} chance")


def test_user_who_had_the_first_event_is_not_covered(course_events):
    run = clickheat.train(course_events, "base-rate", target="first(subscribe)")
    user_id = course_events.filter(event="subscribe")["user"][-1]
    with pytest.raises(clickheat.ClickheatError, match="who has an earlier subscribe"):
        clickheat.explain(run, course_events, user_id)


def test_sharded_explanations_equal_in_memory_explanations(date_label_case, monkeypatch):
    monkeypatch.setattr(explanations, "SIGNAL_SAMPLE_SIZE", 60)
    run = clickheat.load(date_label_case.run_directory)
    user_ids = [None, date_label_case.events["user"][0], "ada"]

    def explain_users():
        tables = [clickheat.explain(run, date_label_case.events, user_id, at=str(LABEL_DATE)) for user_id in user_ids]
        return [table.attrs["summary"] for table in tables]

    expected = explain_users()
    monkeypatch.setattr(shards, "MAX_IN_MEMORY_ROWS", 0)
    monkeypatch.setattr(shards, "ROWS_PER_SHARD", len(date_label_case.events) // 2)
    assert explain_users() == expected


def test_last_age_span_has_no_upper_bound(churn_case):
    run = clickheat.load(churn_case.run_directory)
    assert get_age_spans(run.encoder.renderer.layout, run.task)[-1].description == "over 30 days ago"
