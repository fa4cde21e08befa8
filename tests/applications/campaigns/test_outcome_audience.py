"""Audiences of targets and label tables."""

from dataclasses import replace
from datetime import UTC, datetime, timedelta

import numpy as np
import polars as pl
import pytest

import clickheat
from clickheat import ClickheatError
from clickheat.api.audiences import write_default_audience
from clickheat.data.shards.shards import InMemoryShards

END_TIME = datetime(2024, 5, 3, tzinfo=UTC)  # the midnight after the course events


@pytest.fixture(scope="module")
def first_run(course_events):
    return clickheat.train(course_events, "base-rate", target="first(subscribe)")


def list_everyone(run, events, **options):
    return pl.from_pandas(clickheat.audience(run, events, top="100%", control=0, **options))


def make_rows(*rows):
    """Return events from rows of (user id, account id, days before END_TIME, event name)."""
    timed_rows = [(user, account, END_TIME - timedelta(days=age_days), name) for user, account, age_days, name in rows]
    return pl.DataFrame(timed_rows, ["user", "account", "time", "event"], orient="row")


def test_audience_has_the_users_and_scores_of_score(outcome_case):
    run = clickheat.load(outcome_case.run_directory)
    score_column = run.task.objective.score_column
    audience = list_everyone(run, outcome_case.events)
    scores = run.score_table(outcome_case.events).sort("user")

    cumulative_column = "expected_users" if score_column == "probability" else "expected_total"
    assert audience.columns == ["user", score_column, "tier", cumulative_column, "last_seen", "reason", "time"]
    assert audience[score_column].is_sorted(descending=True)
    assert audience["user"].sort().equals(scores["user"])
    np.testing.assert_allclose(audience.sort("user")[score_column], scores[score_column], atol=1e-4)
    assert not audience["reason"].str.contains("(?i)visit|cart|convert").any()


def test_default_audience_is_written_in_the_terms_of_the_task(outcome_case, tmp_path, caplog):
    caplog.set_level("INFO", "clickheat")
    for _ in range(2):  # the second call replaces identical files
        clickheat.audience(outcome_case.run_directory, outcome_case.events, out=tmp_path / "list.csv")
    assert {path.name for path in tmp_path.iterdir()} == {"list.csv", "list.control.csv", "list.draw.parquet"}
    assert "The audience in" in caplog.text
    assert not any(word in caplog.text for word in ("buy", "visitor", "conversion", "shop"))


def test_reasons_name_inactivity_and_events(churn_case, amount_case):
    churn_reasons = list_everyone(churn_case.run_directory, churn_case.events)["reason"]
    assert churn_reasons.head(20).str.contains(r"(?i)no event for \d days").any()

    members = list_everyone(amount_case.run_directory, amount_case.events)
    named_events = members.select("user", event=pl.col("reason").str.extract(r"\d+ (\w+) events?\b")).drop_nulls()
    assert len(named_events) > 20
    assert set(named_events.rows()) <= set(amount_case.events.select("user", "event").rows())


def test_first_target_omits_users_who_had_the_event(first_run, course_events):
    subscriber_ids = set(course_events.filter(event="subscribe")["user"])
    active_ids = set(course_events.filter(pl.col("time") > END_TIME - timedelta(days=7))["user"])
    scores = first_run.score(course_events)
    inactive_count = len(set(course_events["user"]) - subscriber_ids - active_ids)

    assert set(scores["user"]) == set(list_everyone(first_run, course_events)["user"]) == active_ids - subscriber_ids
    assert f"{len(subscriber_ids)} users with an earlier subscribe" in scores.attrs["summary"]
    assert f"{inactive_count} users with no event in the preceding 7d" in scores.attrs["summary"]


def test_first_target_omits_accounts_that_had_the_event_on_another_device(first_run, course_events):
    rows = make_rows(
        ("laptop", "ann", 40, "subscribe"), ("phone", "ann", 1, "start_lesson"), ("tablet", "bob", 1, "start_lesson")
    )
    events = pl.concat([course_events, rows.rename({"account": "customer_id"})], how="diagonal_relaxed")
    assert list_everyone(first_run, events)["account"].drop_nulls().to_list() == ["bob"]


def test_account_is_represented_by_its_latest_device(churn_case):
    phone_rows = [("phone", "ann", age_days, "start_lesson") for age_days in range(1, 20)]
    rows = make_rows(("laptop", "ann", 6.5, "start_lesson"), *phone_rows).rename({"account": "customer_id"})
    events = pl.concat([churn_case.events, rows], how="diagonal_relaxed")
    assert list_everyone(churn_case.run_directory, events).filter(account="ann")["user"].to_list() == ["phone"]


def test_first_target_refuses_an_export_that_can_lack_the_event(first_run, course_events):
    recent_events = course_events.filter(pl.col("time") > END_TIME - timedelta(days=20))
    with pytest.raises(ClickheatError, match=r"an earlier subscribe in between.*short_history"):
        clickheat.audience(first_run, recent_events)
    with pytest.raises(ClickheatError, match=r"an earlier subscribe in between.*short_history"):
        clickheat.score(first_run, recent_events)
    assert len(clickheat.score(first_run, recent_events, ignore_check="short_history"))
    assert len(clickheat.audience(first_run, recent_events, ignore_check="short_history"))
    with pytest.raises(ClickheatError, match="'subscribe', which does not occur"):
        clickheat.audience(first_run, course_events.filter(pl.col("event") != "subscribe"))


def test_export_must_cover_the_lookback(churn_case):
    age = END_TIME - pl.col("time")
    assert len(clickheat.audience(churn_case.run_directory, churn_case.events.filter(age < timedelta(days=7))))
    with pytest.raises(ClickheatError, match="inactive longest"):
        clickheat.audience(churn_case.run_directory, churn_case.events.filter(age < timedelta(days=4)))


def test_gap_within_the_lookback_is_refused(churn_case):
    events = churn_case.events.filter(~(END_TIME - pl.col("time")).is_between(timedelta(days=1), timedelta(days=5)))
    with pytest.raises(ClickheatError, match=r"would look inactive.*event_gaps"):
        clickheat.audience(churn_case.run_directory, events)
    assert len(clickheat.audience(churn_case.run_directory, events, ignore_check="event_gaps"))


def test_rank_churn_is_the_probability_of_a_churn_target(churn_case):
    expected = list_everyone(churn_case.run_directory, churn_case.events)
    assert list_everyone(churn_case.run_directory, churn_case.events, rank="churn").equals(expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rank": "churn"}, r"--rank churn does not apply.*none\(\*\)"),
        ({"rank": "probability"}, "--rank probability does not apply"),
        ({"min_probability": 0.5}, "Limit the audience with --top"),
        ({"abandoned_cart": True}, "needs cart events"),
    ],
)
def test_inapplicable_options_are_refused(amount_case, options, message):
    with pytest.raises(ClickheatError, match=message):
        clickheat.audience(amount_case.run_directory, amount_case.events, **options)


def test_exclude_bought_needs_purchase_events(event_label_case):
    with pytest.raises(ClickheatError, match="--exclude-bought needs purchase events"):
        clickheat.audience(event_label_case.run_directory, event_label_case.events, exclude_bought="7d")


def test_default_audience_does_not_repeat_reader_warnings(churn_case, tmp_path, caplog):
    run = clickheat.load(churn_case.run_directory)
    shards = InMemoryShards(replace(run.read_events(churn_case.events), warnings=("A reader warning.",)))
    write_default_audience(run, shards, tmp_path, tmp_path)
    assert "A reader warning." not in caplog.text
    run.prepare_for_events(shards)
    assert "A reader warning." in caplog.text
