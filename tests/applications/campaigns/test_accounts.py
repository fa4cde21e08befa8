"""Placeholder accounts, shared devices, and the persistence of the control group across logins."""

import polars as pl
import pytest

import clickheat
from tests.applications.campaigns.helpers import append_events, make_campaign_week, make_events


def write_and_read_groups(run, events, audience_path):
    """Write an audience of all eligible people to `audience_path`, and return its mailed and control groups."""
    clickheat.audience(run, events, out=audience_path, top="100%", control=0.3)
    mailed = pl.read_csv(audience_path, infer_schema=False)
    control = pl.read_csv(audience_path.with_suffix(".control.csv"), infer_schema=False)
    return mailed, control


def make_page_views(user_prefixes, count, age_days, logged_in=False):
    """Return one page view by each of `count` users per prefix. With `logged_in`, user `<prefix>N` has account `aN`."""
    rows = [
        (f"{prefix}{index}", f"a{index}" if logged_in else None, age_days, "pageload")
        for prefix in user_prefixes
        for index in range(count)
    ]
    return make_events(*rows)


@pytest.mark.parametrize("placeholder", ["0", "-1", "guest", "anonymous", "web-shop-default"])
def test_placeholder_account_id_does_not_merge_users(daily_run, past_events, placeholder):
    actual = clickheat.audience(daily_run, past_events.with_columns(customer_id=pl.lit(placeholder)))
    expected = clickheat.audience(daily_run, past_events)
    assert list(actual["user"]) == list(expected["user"])


def test_low_volume_account_with_too_many_devices_is_cleared(daily_run, past_events):
    kiosk_views = [(f"g{index}", "kiosk", 0.5, "pageload") for index in range(40)]
    events = append_events(past_events, *kiosk_views, ("g0", "kiosk", 0.4, "purchase"))
    audience = clickheat.audience(daily_run, events, top="100%", control=0)
    assert audience["user"].str.startswith("g").sum() == 39
    assert audience["account"].count() == 0


@pytest.mark.parametrize("purchase_account_id", ["ann", None])
def test_purchase_on_shared_device_is_attributed_to_logged_in_account(daily_run, purchase_account_id):
    events = make_events(
        ("anns phone", "ann", 0.7, "add_to_cart"),
        ("bobs phone", "bob", 0.7, "add_to_cart"),
        ("laptop", "ann", 0.61, "pageload"),
        ("laptop", purchase_account_id, 0.6, "purchase"),
        ("laptop", "bob", 0.1, "pageload"),
    )
    assert list(clickheat.audience(daily_run, events, top="100%", control=0)["user"]) == ["bobs phone"]


def test_uplift_excludes_purchase_by_other_account_on_same_device(daily_run, tmp_path):
    audience_path = tmp_path / "list.csv"
    page_views = make_page_views(["u"], 50, age_days=0.5, logged_in=True)
    mailed, _ = write_and_read_groups(daily_run, page_views, audience_path)
    buyer, non_buyer, new_device_buyer = mailed.head(3).rows(named=True)
    campaign_events = append_events(
        make_campaign_week([]),
        (buyer["user"], buyer["account"], -1, "purchase"),
        (buyer["user"], "bob", -2, "pageload"),
        (non_buyer["user"], "bob", -1, "purchase"),
        ("new", new_device_buyer["account"], -1, "pageload"),
        ("new", None, -1.01, "purchase"),
        ("new", "bob", -2, "pageload"),
    )
    assert clickheat.evaluate(daily_run, campaign_events, audience=audience_path)["buyers"][0] == 2


@pytest.mark.parametrize("file_stems", [("list", "list", "list"), ("monday", "tuesday", "wednesday")])
def test_control_assignment_persists_after_login(daily_run, tmp_path, file_stems):
    first_path, second_path, third_path = (tmp_path / f"{stem}.csv" for stem in file_stems)
    anonymous_views = make_page_views(["u"], 200, age_days=2.5)
    _, anonymous_control = write_and_read_groups(daily_run, anonymous_views, first_path)
    assert 40 < len(anonymous_control) < 80

    unrelated_views = make_events(("other", None, 1.5, "pageload"))
    write_and_read_groups(daily_run, unrelated_views, second_path)

    logged_in_views = make_page_views(["u"], 200, age_days=0.5, logged_in=True)
    _, logged_in_control = write_and_read_groups(daily_run, logged_in_views, third_path)
    assert set(logged_in_control["user"]) == set(anonymous_control["user"])

    new_device_views = make_page_views(["v"], 200, age_days=0.4, logged_in=True)
    _, new_device_control = write_and_read_groups(daily_run, new_device_views, third_path)
    assert set(new_device_control["account"]) == set(logged_in_control["account"])


def test_account_with_any_control_device_is_control_without_biasing_uplift(daily_run, tmp_path):
    """Only people with two devices buy, whether mailed or not. They are overrepresented in the control group."""
    audience_path = tmp_path / "list.csv"
    anonymous_views = make_page_views(["p", "l"], 3000, age_days=1.5)
    _, anonymous_control = write_and_read_groups(daily_run, anonymous_views, audience_path)

    single_device_views = make_page_views(["s"], 3000, age_days=0.5)
    two_device_views = make_page_views(["p", "l"], 3000, age_days=0.5, logged_in=True)
    _, control = write_and_read_groups(daily_run, pl.concat([single_device_views, two_device_views]), audience_path)
    assert set(control["account"].drop_nulls()) == {f"a{user_id[1:]}" for user_id in anonymous_control["user"]}

    uplift = clickheat.evaluate(daily_run, make_campaign_week(two_device_views["user"]), audience=audience_path)
    unweighted_rates = uplift["buyers"] / uplift["people"]
    assert unweighted_rates[1] - unweighted_rates[0] > 0.15
    assert uplift["low"][2] < 0 < uplift["high"][2]
