"""`evaluate --audience` on an audience file that was filtered, sorted or saved in another format."""

import shutil
from pathlib import Path
from typing import NamedTuple

import polars as pl
import pytest

import clickheat
from tests.applications.campaigns.helpers import make_campaign_week, make_events

USER_COUNT = 2000
PROBABILITY = pl.col("probability")
HAS_ACCOUNT = pl.col("account").is_not_null()
# Each factory takes the quantile function of the mailed group's probabilities, and returns a predicate for both groups.
PREDICATE_FACTORIES = {
    "top": lambda get_quantile: get_quantile(0.9) <= PROBABILITY,
    "bottom": lambda get_quantile: get_quantile(0.7) >= PROBABILITY,
    "middle": lambda get_quantile: PROBABILITY.is_between(get_quantile(0.5), get_quantile(0.9)),
    "tier": lambda _: pl.col("tier") != "low",
    "account": lambda _: HAS_ACCOUNT,
    "carts": lambda _: pl.col("reason").str.contains("cart"),
    "top with an account": lambda get_quantile: (get_quantile(0.7) <= PROBABILITY) & HAS_ACCOUNT,
}


class NullCampaign(NamedTuple):
    """An audience's files, and the events of a following week in which the campaign had no effect."""

    directory: Path
    mailed: pl.DataFrame
    control: pl.DataFrame
    events: pl.DataFrame


def make_graded_activity():
    """Return events whose frequency and recency increase with the user id. Every third user has an account."""
    rows = []
    for user_index in range(USER_COUNT):
        user_id = f"{user_index:05}"
        account_id = f"a{user_index}" if user_index % 3 == 0 else None
        age_days = 6.5 * (1 - user_index / USER_COUNT) + 0.001
        click_count = 1 + 6 * user_index // USER_COUNT
        rows += [(user_id, account_id, age_days + click_index / 1e4, "pageload") for click_index in range(click_count)]
        if user_index % 5 == 0:
            rows.append((user_id, account_id, age_days, "add_to_cart"))
    return make_events(*rows)


def read_group(path):
    return pl.read_csv(path, schema_overrides={"user": pl.String})


@pytest.fixture(scope="module")
def campaign(daily_run, tmp_path_factory):
    """In both groups, the top 20% by probability and all people with an account buy."""
    directory = tmp_path_factory.mktemp("campaign")
    clickheat.audience(daily_run, make_graded_activity(), top="100%", control=0.4, out=directory / "list.csv")
    mailed = read_group(directory / "list.csv")
    control = read_group(directory / "list.control.csv")
    buyers = pl.concat([mailed, control]).filter((PROBABILITY.quantile(0.8) <= PROBABILITY) | HAS_ACCOUNT)
    return NullCampaign(directory, mailed, control, make_campaign_week(buyers["user"]))


@pytest.fixture(params=["with draw record", "without draw record"])
def evaluate_edited_files(request, daily_run, campaign, tmp_path):
    """A function that overwrites a copy of the campaign's files, and returns the uplift table."""
    shutil.copytree(campaign.directory, tmp_path, dirs_exist_ok=True)
    if request.param == "without draw record":
        (tmp_path / "list.draw.parquet").unlink()

    def write_and_evaluate(mailed, control=None, **csv_options):
        mailed.write_csv(tmp_path / "list.csv", **csv_options)
        if control is not None:
            control.write_csv(tmp_path / "list.control.csv", **csv_options)
        return clickheat.evaluate(daily_run, campaign.events, audience=tmp_path / "list.csv")

    return write_and_evaluate


@pytest.mark.parametrize("filter_name", PREDICATE_FACTORIES)
def test_audience_filter_is_applied_to_control_group(campaign, evaluate_edited_files, filter_name):
    predicate = PREDICATE_FACTORIES[filter_name](campaign.mailed["probability"].quantile)
    filtered_mailed = campaign.mailed.filter(predicate)
    uplift = evaluate_edited_files(filtered_mailed.sample(fraction=1, shuffle=True, seed=0))
    assert uplift["people"][0] == len(filtered_mailed)
    filtered_control = campaign.control.filter(predicate)
    is_buyer = filtered_control["user"].is_in(campaign.events.filter(event="purchase")["user"].implode())
    assert uplift["people"][1] == pytest.approx(len(filtered_control), abs=6)
    assert uplift["rate"][1] == pytest.approx(is_buyer.mean(), abs=0.01)


def test_unrecognized_filter_must_be_applied_to_both_files(campaign, evaluate_edited_files):
    has_even_id = pl.col("user").cast(int) % 2 == 0
    mailed = campaign.mailed.filter(has_even_id)
    control = campaign.control.filter(has_even_id)
    with pytest.raises(clickheat.ClickheatError, match="by the same rule"):
        evaluate_edited_files(mailed)
    uplift = evaluate_edited_files(mailed, control)
    assert list(uplift["people"][:2]) == [len(mailed), len(control)]


def test_truncated_control_file_does_not_bias_uplift(campaign, evaluate_edited_files):
    uplift = evaluate_edited_files(campaign.mailed, campaign.control.tail(400))
    assert "no clear difference" in uplift.attrs["summary"]


def test_csv_dialect_and_row_order_do_not_change_uplift(campaign, evaluate_edited_files):
    expected = evaluate_edited_files(campaign.mailed)
    actual = evaluate_edited_files(
        campaign.mailed.sort("user"), campaign.control, separator=";", decimal_comma=True, include_bom=True
    )
    assert actual.equals(expected)


def test_draw_record_restores_ids_converted_to_numbers(daily_run, campaign, tmp_path):
    shutil.copytree(campaign.directory, tmp_path, dirs_exist_ok=True)
    audience_path = tmp_path / "list.csv"
    expected = clickheat.evaluate(daily_run, campaign.events, audience=audience_path)
    campaign.mailed.select(pl.col("user").cast(int), time=pl.lit("4/12/2024 0:00")).write_csv(audience_path)
    assert clickheat.evaluate(daily_run, campaign.events, audience=audience_path).equals(expected)


def test_excel_audience_gives_same_uplift_as_csv(daily_run, campaign):
    campaign.mailed.write_excel(campaign.directory / "list.xlsx")
    actual = clickheat.evaluate(daily_run, campaign.events, audience=campaign.directory / "list.xlsx")
    expected = clickheat.evaluate(daily_run, campaign.events, audience=campaign.directory / "list.csv")
    assert actual.equals(expected)


def test_files_from_different_draws_are_rejected(campaign, evaluate_edited_files):
    with_control_member = pl.concat([campaign.mailed, campaign.control.head(1)])
    with_different_time = campaign.mailed.with_columns(time=pl.lit("2024-04-11"))
    for mailed in (with_control_member, with_different_time):
        with pytest.raises(clickheat.ClickheatError, match="not from the same draw"):
            evaluate_edited_files(mailed)
