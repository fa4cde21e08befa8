"""Segments and embeddings of outcome tasks: their moments, names, predictions and observed outcomes."""

import re
from dataclasses import replace
from datetime import timedelta

import numpy as np
import polars as pl
import pytest

import clickheat
from clickheat.applications.segments.activity_indicators import iter_activity_indicators
from clickheat.applications.segments.assignment import assign_users
from clickheat.applications.segments.naming import LAPSED_SEGMENT_NAME, name_segments_by_indicators
from clickheat.applications.segments.profiles import build_segment_profiles
from clickheat.data.shards.shards import InMemoryShards
from clickheat.data.timeline.days import to_datetime
from clickheat.tasks.targets import Target

SHOP_WORDS = re.compile(r"visitor|buy|bought|\bcart|revenue|conver|spent|shop|\border", re.IGNORECASE)


def build_profiles(run, events, segments=4):
    return build_segment_profiles(run, InMemoryShards(run.read_events(events)), segments)


def load_with_target(case, target):
    """Return the run of `case` with another `target`, which changes its labels but not its model."""
    run = clickheat.load(case.run_directory)
    return replace(run, encoder=replace(run.encoder, task=replace(run.task, target=Target.parse(target))))


@pytest.mark.usefixtures("disabled_png_encoding")
def test_cluster_and_embed_use_the_moments_of_score(outcome_case, tmp_path):
    run = clickheat.load(outcome_case.run_directory)
    members = clickheat.cluster(run, outcome_case.events, tmp_path / "out", k=4, segments=tmp_path / "saved.json")
    scores = run.score_table(outcome_case.events)
    score_column = run.task.objective.score_column

    active_members = pl.from_pandas(members).filter(pl.col("name") != LAPSED_SEGMENT_NAME)
    assert active_members["user"].to_list() == scores["user"].to_list()
    expected = active_members.join(scores, "user").group_by("segment").agg(pl.mean(score_column)).sort("segment")
    profile_table = pl.read_csv(tmp_path / "out" / "profiles.csv")
    mean_scores = profile_table[f"mean_{score_column}"].drop_nulls()
    np.testing.assert_allclose(mean_scores, expected[score_column], rtol=1e-4, atol=1e-6)
    assert mean_scores.is_sorted(descending=True)
    assert profile_table["users"].sum() == len(members)
    assert profile_table["name"].n_unique() == 4

    html = (tmp_path / "out" / "segments.html").read_text(encoding="utf-8")
    for text in (re.sub(r"<style>.*</style>", "", html, flags=re.DOTALL), members.attrs["summary"]):
        assert not SHOP_WORDS.search(text)
        assert ("came from a table" in text) == ("labels" in outcome_case.options)

    embeddings = clickheat.embed(run, outcome_case.events)
    assert pl.from_pandas(embeddings[["user", "time"]]).equals(scores.select("user", "time"))
    embedder = clickheat.HeatmapEmbedder(run, outcome_case.events)
    actual = embedder.fit_transform(scores.select("user", "time").head(20))
    np.testing.assert_allclose(actual, embeddings.iloc[:20, 2:], atol=1e-4)


@pytest.mark.parametrize(
    ("case_name", "target", "label"),
    [("churn_case", "none(*)", pl.col("event").count() == 0), ("amount_case", "sum(value)", pl.sum("value"))],
)
def test_observed_outcomes_equal_labels_of_members_one_horizon_earlier(request, case_name, target, label):
    case = request.getfixturevalue(case_name)
    run = load_with_target(case, target)
    profiles = build_profiles(run, case.events)
    start = to_datetime(profiles.outcome_start_us)
    past_examples = run.load_examples(case.events.filter(pl.col("time") <= start))
    assignment = assign_users(run, past_examples, profiles.segmentation, profiles.outcome_start_us)
    members = assignment.examples.keys.select("user", segment=assignment.segment_numbers)
    future_events = case.events.filter(pl.col("time").is_between(start, start + timedelta(days=7), closed="right"))
    labels = members.join(future_events, "user", "left").group_by("user", "segment").agg(label=label)
    expected = labels.group_by("segment").agg(followed=pl.len(), later_total=pl.sum("label")).sort("segment")
    np.testing.assert_allclose(profiles.table.select(expected.columns), expected, atol=0.01)
    assert expected["later_total"].sum() > 0


def test_first_event_target_omits_users_who_had_the_event(churn_case):
    run = load_with_target(churn_case, "first(subscribe)")
    profiles = build_profiles(run, churn_case.events)
    subscriber_ids = set(churn_case.events.filter(event="subscribe")["user"])
    assert set(profiles.members["user"]) == set(churn_case.events["user"]) - subscriber_ids
    assert profiles.table["later_total"].sum() > 0


def test_missing_outcomes_have_a_reason(amount_case):
    run = load_with_target(amount_case, "sum(value)")
    recent_events = amount_case.events.filter(pl.col("time") > pl.col("time").max() - timedelta(days=5))
    for events, reason in [(recent_events, "more than 7d"), (amount_case.events.drop("value"), "'value'")]:
        profiles = build_profiles(run, events)
        assert reason in profiles.missing_outcome_reason
        assert profiles.table["later_mean"].is_null().all()


def test_indicators_respect_counts_and_dates(date_label_case):
    run = clickheat.load(date_label_case.run_directory)
    examples = run.load_examples(date_label_case.events)
    masks = {indicator.description: indicator.user_mask for indicator in iter_activity_indicators(examples)}
    totals = date_label_case.events.group_by("user").agg(pl.sum("clicks"), pl.n_unique("date"))
    expected = examples.keys.join(totals, "user", maintain_order="left")
    np.testing.assert_array_equal(masks["over 20 events"], expected["clicks"] > 20)
    np.testing.assert_array_equal(masks["at most 5 active days"], expected["date"] <= 5)
    assert not any("hour" in description for description in masks)


def test_names_list_common_indicators_and_are_unique():
    rows = [(1, "“quiz”", 0.9), (1, "a high age", 0.2), (1, "one event", 0.8), (1, "no “post”", 0.7)]
    rows += [(2, "one event", 0.8), (2, "“quiz”", 0.9), (2, "“post”", 0.6), (3, "over 5 events", 0.5)]
    indicators = pl.DataFrame(rows, ["segment", "trait", "share"], orient="row")
    assert list(name_segments_by_indicators([1, 2, 3, 4, 5], indicators).values()) == [
        "“quiz”, one event",
        "One event, “quiz”, “post”",
        "Over 5 events",
        "Typical activity",
        "Typical activity (5)",
    ]
