"""The default selection, and the summary statistics of an audience."""

from datetime import timedelta

import numpy as np
import polars as pl
import pytest
from scipy.stats import norm

import clickheat
from clickheat.applications.campaigns.summary import find_detectable_lift
from tests.applications.campaigns.helpers import CUTOFF


def test_default_audience_is_smallest_with_80_percent_of_expected_buyers(
    daily_run, past_events, audience_run_directory, audience_summary
):
    eligible_probabilities = clickheat.audience(daily_run, past_events, control=0, top="100%")["probability"]
    selected_probabilities = clickheat.audience(daily_run, past_events, control=0)["probability"]
    min_probability = selected_probabilities.min()
    sum_above_minimum = selected_probabilities[selected_probabilities > min_probability].sum()
    assert sum_above_minimum < 0.8 * eligible_probabilities.sum() <= selected_probabilities.sum()
    assert len(selected_probabilities) < len(eligible_probabilities)

    mailed = pl.read_csv(audience_run_directory / "audience.csv")
    assert audience_summary.mailed_count == len(mailed)
    assert audience_summary.control_count == len(selected_probabilities) - len(mailed)
    assert audience_summary.eligible_count == len(eligible_probabilities)
    assert audience_summary.score_sum == pytest.approx(mailed["probability"].sum())
    assert audience_summary.min_score == min_probability
    assert f"{min_probability:.2%}" in audience_summary.format_summary()
    expected_fraction = selected_probabilities.sum() / eligible_probabilities.sum()
    assert audience_summary.score_fraction == pytest.approx(expected_fraction)


def test_reachable_fraction_counts_buyers_active_in_previous_week(past_events, audience_summary):
    week_start = CUTOFF - timedelta(days=7)
    buyer_ids = set(past_events.filter(pl.col("time") > week_start, event="purchase")["user"])
    active_ids = set(past_events.filter(pl.col("time").is_between(week_start - timedelta(days=7), week_start))["user"])
    assert 0 < audience_summary.reachable_buyer_fraction == len(buyer_ids & active_ids) / len(buyer_ids)


def test_detectable_lift_has_80_percent_power():
    base_rate = 0.02
    mailed_count = 18_000
    control_count = 2000
    trial_count = 4000
    lift = find_detectable_lift(base_rate, mailed_count, control_count)

    rng = np.random.default_rng(0)
    mailed_buyer_counts = rng.binomial(mailed_count, base_rate + lift, trial_count)
    control_buyer_counts = rng.binomial(control_count, base_rate, trial_count)
    pooled_rates = (mailed_buyer_counts + control_buyer_counts) / (mailed_count + control_count)
    standard_errors = np.sqrt(pooled_rates * (1 - pooled_rates) * (1 / mailed_count + 1 / control_count))
    z_scores = (mailed_buyer_counts / mailed_count - control_buyer_counts / control_count) / standard_errors
    assert np.mean(z_scores > norm.ppf(0.975)) == pytest.approx(0.8, abs=0.025)


def test_detectable_lift_is_none_for_empty_or_tiny_groups():
    assert find_detectable_lift(0.02, mailed_count=100, control_count=0) is None
    assert find_detectable_lift(0.5, mailed_count=3, control_count=1) is None
