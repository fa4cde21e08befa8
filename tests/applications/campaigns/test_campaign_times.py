"""The cutoff time of an audience, and the period in which purchases count for its campaign."""

from dataclasses import replace
from datetime import timedelta

import polars as pl
import pytest

import clickheat
from tests.applications.campaigns.helpers import CUTOFF, append_events, truncate_events

FUTURE_DATED_EVENTS = {  # from devices whose clocks are ahead
    "one event": [("x", None, -1.96, "pageload")],
    "several devices": [
        (f"x{index}", None, -skew_days, "pageload") for index, skew_days in enumerate([0.1, 0.4, 0.7, 1.3, 2.9, 4.5, 6])
    ],
    "high-volume device": [("x", None, -index / 200, "pageload") for index in range(1, 400)],
    "high-volume device one year ahead": [("x", None, -365 - index / 1000, "pageload") for index in range(100)],
}


@pytest.mark.parametrize("case_name", FUTURE_DATED_EVENTS)
def test_future_dated_events_do_not_change_audience(daily_run, past_events, case_name):
    audience = clickheat.audience(daily_run, append_events(past_events, *FUTURE_DATED_EVENTS[case_name]), top="100%")
    expected = clickheat.audience(daily_run, past_events, top="100%")
    assert set(audience["time"]) == {CUTOFF}
    assert list(audience["user"]) == list(expected["user"])


def test_future_dated_event_is_ignored_despite_gaps_and_backdated_event(daily_run, past_events):
    is_before_gap = pl.col("time").is_between(CUTOFF - timedelta(days=9), CUTOFF - timedelta(days=6))
    is_after_gap = pl.col("time") > CUTOFF - timedelta(days=3)
    events = past_events.filter(is_before_gap | is_after_gap)
    events = append_events(events, ("backdated", None, 300, "pageload"), *FUTURE_DATED_EVENTS["one event"])
    assert set(clickheat.audience(daily_run, events, ignore_check="event_gaps")["time"]) == {CUTOFF}


@pytest.mark.parametrize("end_offset_hours", [-9, -2, 0.05, 3, 8])
def test_purchases_after_end_of_export_count_for_campaign(daily_run, shop_events, end_offset_hours, tmp_path):
    audience_path = tmp_path / "list.csv"
    audience = clickheat.audience(
        daily_run, truncate_events(shop_events, end_offset_hours), top="100%", out=audience_path
    )
    assert set(audience["time"]) == {CUTOFF}

    purchase_age_days = -(end_offset_hours + 1) / 24
    purchases = [(user_id, None, purchase_age_days, "purchase") for user_id in audience["user"][:20]]
    campaign_events = truncate_events(shop_events, end_offset_hours + 7 * 24).filter(pl.col("event") != "purchase")
    campaign_events = append_events(campaign_events, *purchases)
    assert clickheat.evaluate(daily_run, campaign_events, audience=audience_path)["buyers"][0] == 20


def test_user_who_bought_after_cutoff_is_excluded(daily_run, past_events):
    top_user_id = clickheat.audience(daily_run, past_events, control=0)["user"][0]
    events = append_events(past_events, (top_user_id, None, -0.05, "purchase"))
    assert top_user_id not in set(clickheat.audience(daily_run, events, control=0)["user"])


@pytest.mark.parametrize(("gap_start_days", "gap_end_days"), [(0, 6), (0, 1), (3, 4), (6, 99), (-99, 2), (-1, 99)])
def test_gap_in_campaign_is_rejected_despite_isolated_events(
    daily_run, shop_events, audience_run_directory, gap_start_days, gap_end_days
):
    gap_start = CUTOFF + timedelta(days=gap_start_days)
    gap_end = CUTOFF + timedelta(days=gap_end_days)
    isolated_events = [(f"x{day}", None, -day - 0.5, "pageload") for day in range(9)]
    events = append_events(shop_events.filter(~pl.col("time").is_between(gap_start, gap_end)), *isolated_events)
    with pytest.raises(clickheat.ClickheatError, match="do not cover"):
        clickheat.evaluate(daily_run, events, audience=audience_run_directory / "audience.csv")


def test_campaign_period_without_conversions_is_rejected(daily_run, shop_events, audience_run_directory):
    events = shop_events.filter((pl.col("event") != "purchase") | (pl.col("time") < CUTOFF))
    with pytest.raises(clickheat.ClickheatError, match="conversion"):
        clickheat.evaluate(daily_run, events, audience=audience_run_directory / "audience.csv")


def test_day_option_uses_date_order_and_timezone_of_run(daily_run, shop_events):
    german_run = replace(daily_run, plan=daily_run.plan | {"dates": "dmy", "timezone": "Europe/Berlin"})
    assert set(clickheat.audience(german_run, shop_events, day="12.04.2024")["time"]) == {CUTOFF - timedelta(hours=2)}
