"""Ranking, eligibility, selection options and control group assignment of `audience`."""

import math
from datetime import timedelta

import numpy as np
import polars as pl
import pytest

import clickheat
from tests.applications.campaigns.helpers import CUTOFF, make_events, train_and_write_audience


def get_audience_ids(run, events, **options):
    """Return the audience's user ids. Unless `options` overrides it, everyone is selected and nobody is held out."""
    options = {"control": 0, "top": "100%"} | options
    return set(clickheat.audience(run, events, **options)["user"])


def test_audience_is_sorted_by_model_probability(daily_run, past_events, audience_run_directory):
    default_audience = clickheat.audience(audience_run_directory, past_events)
    assert list(default_audience["user"]) == pl.read_csv(audience_run_directory / "audience.csv")["user"].to_list()

    audience = pl.from_pandas(clickheat.audience(audience_run_directory, past_events, top="100%"))
    assert audience.columns == ["user", "probability", "tier", "expected_buyers", "last_seen", "reason", "time"]
    assert audience["probability"].is_sorted(descending=True)
    assert set(audience["time"]) == {CUTOFF}
    np.testing.assert_allclose(audience["probability"], daily_run.score(past_events, audience)["probability"])
    assert audience["expected_buyers"][-1] == pytest.approx(audience["probability"].sum(), abs=0.01)
    assert audience["tier"].unique(maintain_order=True).to_list() == ["high", "medium", "low"]


def test_cart_count_in_reason_matches_user_events(daily_run, past_events):
    audience = clickheat.audience(daily_run, past_events, control=0, top="100%")
    history_start = CUTOFF - timedelta(microseconds=daily_run.encoder.renderer.layout.history_us)
    visible_events = past_events.filter(pl.col("time") > history_start)
    cart_rows = audience[audience["reason"].str.contains("to the cart")]
    assert len(cart_rows) > 0
    assert audience["reason"].str.split().str[0].nunique() >= 3
    for user_id, reason in zip(cart_rows["user"], cart_rows["reason"], strict=True):
        cart_count = len(visible_events.filter(user=user_id, event="add_to_cart"))
        if cart_count > 1:
            assert f" {cart_count} times" in reason
        else:
            assert cart_count == 1
            assert "times" not in reason


def test_top_and_min_probability_select_leading_rows(daily_run, past_events):
    ranking = clickheat.audience(daily_run, past_events, control=0, top="100%")
    assert get_audience_ids(daily_run, past_events, top=10) == set(ranking["user"][:10])
    assert len(get_audience_ids(daily_run, past_events, top="10%")) == math.ceil(len(ranking) / 10)
    expected_ids = set(ranking.query("probability >= 0.02")["user"])
    assert get_audience_ids(daily_run, past_events, min_probability=0.02) == expected_ids
    empty_audience = clickheat.audience(daily_run, past_events, min_probability=1)
    assert list(empty_audience.columns) == list(ranking.columns)


def test_eligibility_depends_on_recency_purchases_carts_and_accounts(daily_run):
    events = make_events(
        ("abandoner", None, 2, "add_to_cart"),
        ("viewer", None, 0.1, "pageload"),
        ("inactive", None, 8, "add_to_cart"),
        ("recent_buyer", None, 3, "add_to_cart"),
        ("recent_buyer", None, 2, "purchase"),
        ("past_buyer", None, 20, "purchase"),
        ("past_buyer", None, 1, "add_to_cart"),
        ("phone", "A", 3, "add_to_cart"),
        ("laptop", "A", 2, "purchase"),
        ("home", "B", 3, "pageload"),
        ("work", "B", 2, "pageload"),
        ("work", None, 1, "pageload"),
    )
    audience = clickheat.audience(daily_run, events, control=0, top="100%")
    assert set(audience["user"]) - {"home", "work"} == {"abandoner", "viewer", "past_buyer"}
    assert audience["account"].dropna().tolist() == ["B"]
    assert get_audience_ids(daily_run, events, abandoned_cart=True) == {"abandoner", "past_buyer"}
    assert get_audience_ids(daily_run, events, abandoned_cart=True, exclude_bought="0") == {"abandoner", "past_buyer"}
    assert "recent_buyer" in get_audience_ids(daily_run, events, exclude_bought="1d")
    assert not get_audience_ids(daily_run, events.filter(user="recent_buyer"))


def test_future_events_and_outlier_timestamps_do_not_change_audience(daily_run, shop_events, past_events):
    expected = clickheat.audience(daily_run, past_events)
    assert clickheat.audience(daily_run, shop_events, day=CUTOFF.date()).equals(expected)
    outlier = past_events.head(1).with_columns(pl.col("time") + timedelta(days=400), user=pl.lit("outlier"))
    assert clickheat.audience(daily_run, pl.concat([past_events, outlier])).equals(expected)


def test_control_group_is_disjoint_and_determined_by_seed_and_account(daily_run, tmp_path):
    def get_control_accounts(device_prefix, person_count, **options):
        rows = [(f"{device_prefix}{index}", f"c{index}", 0.5, "pageload") for index in range(person_count)]
        mailed = clickheat.audience(daily_run, make_events(*rows), out=tmp_path / "list.csv", **options)
        account_ids = set(pl.read_csv(tmp_path / "list.control.csv")["account"])
        assert len(account_ids | set(mailed["account"])) == len(account_ids) + len(mailed) == person_count
        return account_ids

    control_accounts = get_control_accounts("phone", 2000)
    assert 160 < len(control_accounts) < 240
    expected_accounts = {account_id for account_id in control_accounts if int(account_id[1:]) < 1000}
    assert get_control_accounts("laptop", 1000) == expected_accounts
    assert len(get_control_accounts("phone", 2000, seed=1) & control_accounts) < 50
    assert not get_control_accounts("phone", 2000, control=0)


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [({"top": 0}, "--top"), ({"control": 10}, "--control"), ({"day": "2031-01-01"}, "cover"), ({"day": "x"}, "--day")],
)
def test_invalid_option_is_rejected(daily_run, past_events, options, expected_message):
    with pytest.raises(clickheat.ClickheatError, match=expected_message):
        clickheat.audience(daily_run, past_events, **options)


def test_run_without_daily_model_is_rejected(run_directory, shop_file):
    with pytest.raises(clickheat.ClickheatError, match="--moments daily"):
        clickheat.audience(run_directory, shop_file)


def test_output_path_equal_to_input_is_rejected(daily_run, shop_file):
    with pytest.raises(clickheat.ClickheatError, match="is an input"):
        clickheat.audience(daily_run, shop_file, out=shop_file)


def test_short_period_reports_required_days_and_writes_no_files(shop_events, tmp_path):
    events = shop_events.filter(pl.col("time") > CUTOFF + timedelta(days=8))
    reason = train_and_write_audience(events, tmp_path).reason
    assert "18 days" in reason
    assert "--horizon 4d" in reason
    assert not list(tmp_path.iterdir())
