"""Segments from a daily network: assignment at the end of the events, names, and outcomes in the following week."""

import json
from dataclasses import replace
from datetime import timedelta

import numpy as np
import polars as pl
import pytest

import clickheat
from clickheat.applications.segments.assignment import assign_users, fit_segments
from clickheat.applications.segments.naming import LAPSED_SEGMENT_NAME, name_segments
from clickheat.applications.segments.outcomes import WEEK
from clickheat.applications.segments.profiles import build_segment_profiles
from clickheat.applications.segments.segmentation import write_segments
from clickheat.core.durations import DAY, HOUR, MINUTE
from clickheat.data.shards.shards import InMemoryShards

FAST_HYPERPARAMETERS = clickheat.Hyperparameters(members=1, min_steps=60, max_moments=3000)
IS_IN_LAST_WEEK = pl.col("time") > pl.col("time").max() - timedelta(days=7)


@pytest.fixture(scope="module")
def run(shop_events):
    return clickheat.train(shop_events, "cnn", moments="daily", hyperparameters=FAST_HYPERPARAMETERS)


@pytest.fixture(scope="module")
def shards(run, shop_events):
    return InMemoryShards(run.read_events(shop_events))


@pytest.fixture(scope="module")
def profiles(run, shards):
    return build_segment_profiles(run, shards, None)


def test_all_users_are_assigned_and_inactive_users_are_lapsed(profiles, shop_events):
    assert 5 <= profiles.segmentation.segment_count <= 8
    assert len(set(profiles.segmentation.names)) == profiles.segmentation.segment_count
    assert sorted(profiles.members["user"]) == sorted(set(shop_events["user"]))
    active_members = profiles.members.filter(pl.col("name") != LAPSED_SEGMENT_NAME)
    assert set(active_members["user"]) == set(shop_events.filter(IS_IN_LAST_WEEK)["user"])
    assert profiles.table["name"][-1] == LAPSED_SEGMENT_NAME


def test_segments_are_numbered_by_descending_probability(run, profiles, shop_events):
    members = profiles.members.filter(pl.col("name") != LAPSED_SEGMENT_NAME).with_columns(
        time=shop_events["time"].max()
    )
    scores = run.score_table(shop_events, members.select("user", "time"))
    members = members.with_columns(scores["probability"])
    segment_means = members.group_by("segment").agg(pl.col("probability").mean()).sort("segment")
    assert segment_means["probability"].is_sorted(descending=True)


def test_outcomes_are_counted_for_members_as_of_one_week_earlier(run, profiles, shop_events):
    previous_examples = run.load_examples(shop_events.filter(~IS_IN_LAST_WEEK))
    assignment = assign_users(run, previous_examples, profiles.segmentation, profiles.outcome_start_us)
    members = assignment.examples.keys.select("user", segment=assignment.segment_numbers)
    is_purchase = pl.col("event") == "purchase"
    outcomes = (
        shop_events.filter(IS_IN_LAST_WEEK)
        .group_by("user")
        .agg(bought=is_purchase.any(), spent=pl.col("value").filter(is_purchase).sum())
    )
    expected = (
        members.join(outcomes, "user", "left")
        .group_by("segment")
        .agg(
            followed=pl.len(),
            returned_later=pl.col("bought").count(),
            converted_later=pl.col("bought").sum(),
            spent_later=pl.col("spent").sum(),
        )
        .sort("segment")
    )
    actual = profiles.table.filter(pl.col("followed") > 0).select(expected.columns)
    np.testing.assert_allclose(actual.to_numpy(), expected.to_numpy(), atol=0.02)
    assert actual["spent_later"].sum() > 0


def test_events_after_cutoff_do_not_change_fitted_segments(run, shop_events):
    examples = run.load_examples(shop_events)
    modified_events = shop_events.with_columns(
        event=pl.when(IS_IN_LAST_WEEK).then(pl.lit("purchase")).otherwise("event")
    )
    modified_examples = run.load_examples(modified_events)
    cutoff_time_us = examples.timeline.end_time - WEEK
    assert fit_segments(run, modified_examples, 5, cutoff_time_us) == fit_segments(run, examples, 5, cutoff_time_us)


def test_sampling_preserves_lapsed_fraction(run, shards, profiles):
    sample_table = build_segment_profiles(run, shards, profiles.segmentation, max_user_count=100).table
    assert sample_table["visitors"][:-1].sum() == 100
    assert sample_table["share"][-1] == pytest.approx(profiles.table["share"][-1], abs=0.06)


def test_saved_names_are_used_and_escaped_in_csv_and_html(run, profiles, shop_events, tmp_path):
    names = ["=<script>$^^$", *profiles.segmentation.names[1:]]
    write_segments([replace(profiles.segmentation, names=names)], tmp_path / "saved.json")
    members = clickheat.cluster(run, shop_events.drop("value"), tmp_path / "out", segments=tmp_path / "saved.json")
    assert members["name"].tolist() == [names[number - 1] for number in members["segment"]]
    assert "In the following week" in members.attrs["summary"]
    profile_table = pl.read_csv(tmp_path / "out" / "profiles.csv")
    assert profile_table["name"][0] == f"'{names[0]}"
    assert profile_table["later_spend"].is_null().all()
    html = (tmp_path / "out" / "segments.html").read_text(encoding="utf-8")
    assert "returned in the following week" in html
    assert not any(text in html for text in ("<script>", "spent", "last visit converted"))


def test_format_1_segments_get_names_and_have_no_lapsed_segment(run, profiles, shop_events, tmp_path):
    entry = profiles.segmentation.to_json()
    del entry["names"]
    del entry["lapsed_after"]
    (tmp_path / "old.json").write_text(json.dumps({"format_version": 1, "segments": [entry]}))
    members = clickheat.cluster(run, shop_events, segments=tmp_path / "old.json")
    assert members["segment"].max() < profiles.segmentation.segment_count
    assert members["name"].nunique() == members["segment"].nunique()
    assert LAPSED_SEGMENT_NAME not in set(members["name"])


def test_segment_names_match_member_behavior(run):
    histories_by_name = {  # each history lists event names and their ages
        "Bought lately": [("add_to_cart", DAY + MINUTE), ("purchase", DAY)],
        "Left a cart this week": [("purchase", 3 * DAY), ("add_to_cart", 2 * DAY)],
        "Left a checkout this week": [("add_to_cart", DAY + MINUTE), ("checkout", DAY)],
        "Past buyer came back": [("purchase", 20 * DAY), ("product_view", DAY)],
        "Came back": [("product_view", 2 * DAY), ("product_view", DAY)],
        "Came back, less likely to buy": [("product_view", 2 * DAY), ("product_view", DAY)],
        "Came back, less likely to buy (2)": [("product_view", 2 * DAY), ("product_view", DAY)],
        "One quick look, seen in the last day": [("product_view", HOUR)],
        "One quick look, quiet for days": [("product_view", 5 * DAY)],
    }
    cutoff_time_us = run.period[1]
    rows = [
        (str(segment_number), event_name, cutoff_time_us - age_us)
        for segment_number, history in enumerate(histories_by_name.values())
        for event_name, age_us in history
    ]
    events = pl.DataFrame(rows, ["user", "event", "time"], orient="row").cast({"time": pl.Datetime("us", "UTC")})
    examples = run.encode_default_moments(run.read_events(events), cutoff_time_us)
    samples = {
        int(user_id): examples.take_rows(slice(row, row + 1)) for row, user_id in enumerate(examples.keys["user"])
    }
    actual_names = name_segments(dict(sorted(samples.items())), is_daily=True)
    assert actual_names == dict(enumerate(histories_by_name))
