"""`evaluate` for targets and label tables."""

import json
from dataclasses import replace
from datetime import UTC, date, datetime, timedelta

import polars as pl
import pytest
from polars.testing import assert_frame_equal
from typer.testing import CliRunner

import clickheat
from clickheat import ClickheatError
from clickheat.applications.campaigns.identity import total_by_person
from clickheat.applications.campaigns.monitoring import get_period_day_count
from clickheat.cli import app
from clickheat.core.durations import DAY
from clickheat.inference.trained_moments import TrainedMoments

OFFSET = timedelta(weeks=10)  # moves the course events past the end of training
DRAW_TIME = datetime(2024, 4, 20, tzinfo=UTC)
IS_IN_CAMPAIGN = pl.col("time").is_between(DRAW_TIME, DRAW_TIME + timedelta(days=7), closed="right")


def shift_times(table):
    return table.with_columns(pl.selectors.temporal() + OFFSET)


def evaluate_later_data(case, **options):
    labels = shift_times(case.labels) if "labels" in case.task_options else None
    return clickheat.evaluate(case.run_directory, shift_times(case.events), labels=labels, **options)


def draw_audience(case, directory):
    """Write the list of all users at DRAW_TIME with a control group of 40%, and return its path and both groups."""
    path = directory / "list.csv"
    clickheat.audience(case.run_directory, case.events_path, day=DRAW_TIME.date(), top="100%", control=0.4, out=path)
    return path, pl.read_csv(path)["user"], pl.read_csv(directory / "list.control.csv")["user"]


def test_same_behavior_is_steady(outcome_case):
    metrics = evaluate_later_data(outcome_case)
    is_classification = clickheat.load(outcome_case.run_directory).task.objective.is_classification
    assert {"positive_users", "roc_auc"} <= set(metrics) if is_classification else "mean_absolute_error" in metrics
    assert metrics["verdict"].iloc[-1] == "steady"
    assert metrics["skill"].iloc[-1] > 0


def test_target_is_evaluated_on_the_moments_with_a_full_lookback_and_horizon(amount_case):
    total = evaluate_later_data(amount_case).iloc[-1]
    labels = pl.from_pandas(clickheat.make_labels(shift_times(amount_case.events), **amount_case.options))
    labels = labels.filter(pl.col("time").dt.date() >= date(2024, 3, 11) + OFFSET)
    assert total["moments"] == len(labels)
    assert total["actual"] == pytest.approx(labels["label"].mean())


def test_changed_amounts_require_retraining(amount_case, signed_label_case):
    events = shift_times(amount_case.events)
    events = events.filter((pl.col("event") != "complete_lesson") | (pl.col("time").dt.second() < 20))
    assert "predicts too high" in clickheat.evaluate(amount_case.run_directory, events).attrs["summary"]

    labels = shift_times(signed_label_case.labels).with_columns(pl.col("label") + 10)
    metrics = clickheat.evaluate(signed_label_case.run_directory, shift_times(signed_label_case.events), labels=labels)
    assert "predicts too low" in metrics.attrs["summary"]


def test_labels_split_by_user_are_evaluated_on_the_held_out_users(date_label_case):
    metrics = clickheat.evaluate(date_label_case.run_directory, date_label_case.events, labels=date_label_case.labels)
    assert metrics["moments"].iloc[-1] == metrics["moments"].iloc[0]
    assert metrics["roc_auc"].iloc[-1] == pytest.approx(metrics["roc_auc"].iloc[0], abs=0.01)


def test_refitted_run_refuses_its_training_labels(date_label_case):
    run = clickheat.train(date_label_case.events, "base-rate", **date_label_case.options)
    with pytest.raises(ClickheatError, match="was trained on all 800 rows"):
        clickheat.evaluate(run, date_label_case.events, labels=date_label_case.labels)


def test_moment_within_the_horizon_of_a_trained_label_overlaps():
    trained = pl.DataFrame({"user": ["a", "b"], "time": [10, 10], "label_time": [20, 10]})
    moments = pl.DataFrame({"user": ["a", "a", "a", "a", "b", "b", "c"], "time": [20, 19, 10, 9, 10, 11, 10]})
    overlap_mask = TrainedMoments.from_moments(trained).compute_overlap_mask(moments)
    assert overlap_mask.to_list() == [False, True, True, False, True, False, False]


def test_unusable_labels_are_refused(date_label_case):
    labels = date_label_case.labels
    for invalid_labels, message in [
        (None, "Pass --labels"),
        (labels.with_columns(label=2.5), "has amounts"),
        (labels.with_columns(user="other " + pl.col("user")), "match no events"),
        (shift_times(labels), "before all new labels"),
    ]:
        with pytest.raises(ClickheatError, match=message):
            clickheat.evaluate(date_label_case.run_directory, date_label_case.events, labels=invalid_labels)


def test_period_spans_the_horizon(churn_case):
    task = clickheat.load(churn_case.run_directory).task
    assert [get_period_day_count(replace(task, horizon=days * DAY)) for days in (0, 1, 7, 30)] == [7, 7, 7, 35]


def test_campaign_that_retains_users_lowers_churn(churn_case, tmp_path):
    path, mailed_ids, control_ids = draw_audience(churn_case, tmp_path)
    returns = mailed_ids.to_frame().with_columns(time=DRAW_TIME + timedelta(days=2), event=pl.lit("start_lesson"))
    events = pl.concat([churn_case.events, returns], how="diagonal_relaxed")
    result = clickheat.evaluate(churn_case.run_directory, events, audience=path)

    churned_control_ids = set(control_ids) - set(events.filter(IS_IN_CAMPAIGN)["user"])
    assert result["positives"][:2].tolist() == [0, len(churned_control_ids)]
    assert "lowered the churn rate" in result.attrs["summary"]
    assert result.attrs["summary"].endswith("Lower is better.")
    with pytest.raises(ClickheatError, match="outcomes would be incomplete"):
        early_events = events.filter(pl.col("time") < DRAW_TIME + timedelta(days=4))
        clickheat.evaluate(churn_case.run_directory, early_events, audience=path)


def test_campaign_with_missing_dates_is_refused(churn_case, tmp_path):
    path, _, _ = draw_audience(churn_case, tmp_path)
    events = churn_case.events.with_columns(pl.col("time").dt.truncate("1d"))
    day_index = (pl.col("time") - DRAW_TIME).dt.total_days()
    assert len(clickheat.evaluate(churn_case.run_directory, events.filter(day_index <= 7), audience=path))
    for is_exported in (day_index <= 6, ~day_index.is_between(2, 4)):
        with pytest.raises(ClickheatError, match="outcomes would be incomplete"):
            clickheat.evaluate(churn_case.run_directory, events.filter(is_exported), audience=path)


def test_amount_campaign_is_printed_and_shown_as_a_mean_difference(amount_case, tmp_path):
    path, mailed_ids, _ = draw_audience(amount_case, tmp_path)
    completions = amount_case.events.filter(IS_IN_CAMPAIGN, event="complete_lesson")
    arguments = ["evaluate", str(amount_case.run_directory), str(amount_case.events_path), "--audience", str(path)]
    output = json.loads(CliRunner().invoke(app, [*arguments, "--json"]).stdout)
    mailed, control, difference = output["groups"]

    assert output["outcome"] == "the complete_lesson count within 7d"
    assert mailed["total"] == completions["user"].is_in(mailed_ids.implode()).sum()
    assert difference["mean"] == pytest.approx(mailed["mean"] - control["mean"])
    assert difference["low"] < 0 < difference["high"]
    assert "no clear difference to the mean complete_lesson count" in CliRunner().invoke(app, arguments).stdout


def test_campaign_of_a_label_run_needs_a_label_for_everyone(signed_label_case, tmp_path):
    path, mailed_ids, control_ids = draw_audience(signed_label_case, tmp_path)
    user_ids = pl.concat([mailed_ids, control_ids])
    labels = user_ids.to_frame().with_columns(
        time=DRAW_TIME, label=5 * user_ids.is_in(mailed_ids.implode()).cast(int) - 2
    )
    arguments = (signed_label_case.run_directory, signed_label_case.events)
    assert clickheat.evaluate(*arguments, audience=path, labels=labels)["mean"].tolist() == pytest.approx([3, -2, 5])
    with pytest.raises(ClickheatError, match=r"^1 of the .* have no label"):
        clickheat.evaluate(*arguments, audience=path, labels=labels[1:])


def test_amount_of_a_person_includes_each_of_their_events_once():
    people = pl.DataFrame({"user": ["phone", "tablet"], "account": ["ann", None]})
    rows = [
        ("phone", None, "ann", 1.0),
        ("laptop", "ann", "ann", 2.0),
        ("phone", "bob", "bob", 4.0),
        ("tablet", "bob", "bob", 8.0),
    ]
    totals = pl.DataFrame(rows, ["user", "account", "attributed_account", "amount"], orient="row")
    assert total_by_person(people, totals).tolist() == [3, 8]


@pytest.mark.parametrize("case_name", ["churn_case", "amount_case"])
def test_page_uses_the_terms_of_the_task(case_name, request, tmp_path):
    case = request.getfixturevalue(case_name)
    path, _, _ = draw_audience(case, tmp_path)
    events = pl.concat([case.events, shift_times(case.events)])
    result = clickheat.evaluate(case.run_directory, events, audience=path, out=tmp_path / "page")
    page = (tmp_path / "page" / "report.html").read_text()
    assert result.attrs["outcome"] in page
    assert "all later" in page
    assert not any(f" {word}" in page.partition("<body")[2] for word in ("buyers", "orders", "bought", "conver"))


def test_sharded_results_equal_in_memory_results(date_label_case, amount_case, tmp_path, monkeypatch):
    def compute_results():
        path, _, _ = draw_audience(amount_case, tmp_path)
        uplift = clickheat.evaluate(amount_case.run_directory, amount_case.events_path, audience=path)
        metrics = clickheat.evaluate(
            date_label_case.run_directory, date_label_case.events_path, labels=date_label_case.labels
        )
        return pl.read_csv(path), pl.from_pandas(uplift), pl.from_pandas(metrics)

    expected_results = compute_results()
    monkeypatch.setattr("clickheat.data.shards.shards.MAX_IN_MEMORY_ROWS", 1000)
    monkeypatch.setattr("clickheat.data.shards.shards.ROWS_PER_SHARD", 8000)
    for actual, expected in zip(compute_results(), expected_results, strict=True):
        assert_frame_equal(actual, expected)


def test_server_refuses_an_outcome_task(churn_case, tmp_path):
    with pytest.raises(ClickheatError, match=r"predicts no event within 7d.*`clickheat score`"):
        clickheat.serve(churn_case.run_directory, port=0, state=tmp_path / "state")
