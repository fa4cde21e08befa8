"""Only complete days update a run's statistics, renamed events are resolved, and missing events are rejected."""

from datetime import UTC, datetime, timedelta

import numpy as np
import polars as pl
import pytest
from polars import col

import clickheat
from clickheat.applications.server.history_cache import LiveMoment, RecordCodec
from clickheat.applications.server.scorer import LiveScorer
from clickheat.core.configuration import InputConfig
from clickheat.data.shards import shards as shards_module
from clickheat.data.simulator.shop import simulate_events
from clickheat.data.timeline.event_names import EventNames
from clickheat.data.timeline.item_stats import DailyCounts
from clickheat.data.timeline.timeline import Timeline

TRAINING_END = datetime(2024, 4, 1, tzinfo=UTC)
SHOP = simulate_events(users=3500, days=42)
AFTER_TRAINING = col("time") >= TRAINING_END
IS_PURCHASE = col("event") == "purchase"
IS_CART = col("event") == "add_to_cart"
USER_BUCKET = col("user").str.slice(-2).cast(int)  # uniform from 0 to 99
TRAINING_EVENTS = SHOP.filter(~AFTER_TRAINING)
MOMENTS = SHOP.filter(col("time") >= TRAINING_END + timedelta(days=7)).select("user", "time").gather_every(10)


def match_users(condition):
    """Return an expression that is true for all events of the users who have an event with `condition`."""
    return condition.any().over("user")


def rename_event(old_name, new_name, events=SHOP):
    is_renamed = AFTER_TRAINING & (col("event") == old_name)
    return events.with_columns(event=pl.when(is_renamed).then(pl.lit(new_name)).otherwise("event"))


def duplicate_users(condition):
    return pl.concat([SHOP, SHOP.filter(AFTER_TRAINING, condition).with_columns(user=col("user") + "b")])


def compute_updated_stats(run, events, **options):
    with run.open_events(events, InputConfig.from_options(options)) as shards:
        return run.prepare_for_events(shards).item_stats


def compute_scores(run, events, moments=MOMENTS):
    return run.score_table(events, moments)["probability"].to_numpy()


@pytest.fixture(scope="module")
def click_run():
    return clickheat.train(TRAINING_EVENTS, "xgb")


@pytest.fixture(scope="module")
def daily_run():
    return clickheat.train(TRAINING_EVENTS, "xgb-rfm", moments="daily", horizon="3d")


USER_SUBSETS = {
    "with a cart": match_users(IS_CART),
    "without a cart": ~match_users(IS_CART),
    "without a purchase": ~match_users(IS_PURCHASE),
    "without a recent purchase": ~match_users(IS_PURCHASE & AFTER_TRAINING),
    "without most recent buyers": ~(match_users(IS_PURCHASE & AFTER_TRAINING) & (USER_BUCKET < 70)),
    "with a purchase": match_users(IS_PURCHASE),
    "one device": col("device") == "mobile",
    "one country": col("country") == "DE",
    "active on several days": col("time").dt.date().n_unique().over("user") > 1,
    "random 50%": USER_BUCKET < 50,
    "at least 15 events": pl.len().over("user") >= 15,
    "random 1%": USER_BUCKET == 7,
}


@pytest.mark.parametrize("time_filter", [pl.lit(True), AFTER_TRAINING], ids=["all days", "new days"])
@pytest.mark.parametrize("user_filter", USER_SUBSETS.values(), ids=USER_SUBSETS)
def test_user_subset_does_not_update_the_statistics(click_run, user_filter, time_filter):
    assert compute_updated_stats(click_run, SHOP.filter(user_filter, time_filter)) is click_run.item_stats


def test_scores_of_a_subset_equal_single_user_scores(click_run):
    events = SHOP.filter(match_users(IS_CART))
    moments = events.select("user", "time").unique("user", keep="last", maintain_order=True).tail(3)
    expected = [
        compute_scores(click_run, events.filter(user=moment["user"][0]), moment)[0] for moment in moments.iter_slices(1)
    ]
    np.testing.assert_allclose(compute_scores(click_run, events, moments), expected, rtol=1e-6)


def test_overlap_days_detect_a_subset_of_90_percent(click_run):
    assert compute_updated_stats(click_run, SHOP.filter(USER_BUCKET < 90)) is click_run.item_stats


def test_larger_counts_on_the_overlap_days_do_not_update_the_statistics(click_run):
    events = pl.concat([SHOP, SHOP.with_columns(user=col("user") + "b")])
    assert compute_updated_stats(click_run, events) is click_run.item_stats


def test_non_buyers_appended_to_the_training_events_add_no_active_days(click_run):
    stats = compute_updated_stats(click_run, SHOP.filter(~AFTER_TRAINING | ~match_users(IS_PURCHASE)))
    np.testing.assert_array_equal(stats.active_days, click_run.item_stats.active_days)


COMPLETE_EXPORTS = {
    "all days": SHOP,
    "three overlap days": SHOP.filter(col("time") >= TRAINING_END - timedelta(days=3)),
    "overlap from noon": SHOP.filter(col("time") >= TRAINING_END - timedelta(days=4, hours=12)),
    "halved volume": SHOP.filter(~AFTER_TRAINING | (USER_BUCKET < 50)),
    "doubled buyers": duplicate_users(match_users(IS_PURCHASE & AFTER_TRAINING)),
    "doubled volume": duplicate_users(pl.lit(True)),
}


@pytest.mark.parametrize("events", COMPLETE_EXPORTS.values(), ids=COMPLETE_EXPORTS)
def test_complete_days_update_the_statistics(click_run, events):
    new_counts = DailyCounts.from_timeline(Timeline.from_events(clickheat.read(events.filter(AFTER_TRAINING))))
    initial_count = click_run.item_stats.counts.session_counts["bought"].sum()
    updated_count = compute_updated_stats(click_run, events).counts.session_counts["bought"].sum()
    assert updated_count - initial_count == new_counts.session_counts["bought"].sum()


def test_events_without_an_overlap_update_the_statistics_only_on_request(click_run):
    events = SHOP.filter(AFTER_TRAINING)
    assert compute_updated_stats(click_run, events) is click_run.item_stats
    actual = compute_updated_stats(click_run, events, update_statistics=True)
    np.testing.assert_array_equal(actual.active_days, compute_updated_stats(click_run, SHOP).active_days)


def test_subset_on_subsequent_days_does_not_change_earlier_scores(click_run):
    before_subset = col("time") < TRAINING_END + timedelta(days=9)
    moments = MOMENTS.filter(before_subset)
    actual = compute_scores(click_run, SHOP.filter(before_subset | match_users(IS_CART)), moments)
    np.testing.assert_array_equal(actual, compute_scores(click_run, SHOP, moments))


def test_sharded_scores_equal_in_memory_scores(click_run, monkeypatch):
    exports = [rename_event("add_to_cart", "Product Added"), SHOP.filter(match_users(IS_CART))]
    expected = [compute_scores(click_run, events) for events in exports]
    monkeypatch.setattr(shards_module, "MAX_IN_MEMORY_ROWS", 1000)
    monkeypatch.setattr(shards_module, "ROWS_PER_SHARD", 10_000)
    np.testing.assert_allclose([compute_scores(click_run, events) for events in exports], expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("old_name", "new_name"),
    [
        ("add_to_cart", "Product Added"),
        ("purchase", "Order Completed"),
        ("product_view", "view_item"),
        ("pageload", "page_view"),
        ("checkout", "begin_checkout"),
    ],
)
def test_new_name_with_a_role_resolves_to_the_old_name(click_run, old_name, new_name):
    actual = compute_scores(click_run, rename_event(old_name, new_name))
    np.testing.assert_array_equal(actual, compute_scores(click_run, SHOP))


@pytest.mark.parametrize(
    ("conversion", "new_name"), [("purchase", "Order Completed"), ("add_to_cart", "Product Added")]
)
def test_renamed_explicit_conversion_is_resolved_in_batch_and_live_scoring(conversion, new_name, tmp_path):
    training_events = TRAINING_EVENTS.select("user", "time", "event")
    clickheat.train(training_events, "xgb-rfm", conversion=conversion).save(tmp_path / "run")
    run = clickheat.load(tmp_path / "run")
    events = rename_event(conversion, new_name)
    np.testing.assert_array_equal(compute_scores(run, events), compute_scores(run, SHOP))

    user_id = events.filter(event=new_name)["user"][0]
    user_events = events.filter(user=user_id).select("user", "time", "event")
    rows = [(time, name, None, None, None) for _, time, name in user_events.cast({"time": pl.Int64}).rows()]
    codec = RecordCodec()
    moment = LiveMoment(b"key", rows[-1][0], "id")
    [live_score] = LiveScorer(run, run.item_stats).score_moments([moment], {b"key": codec.pack_rows(rows)}, codec)
    assert live_score["probability"] == pytest.approx(compute_scores(run, user_events, user_events.tail(1))[0])


def test_only_a_synonym_resolves_to_the_conversion_event():
    names = EventNames({"begin_checkout": "checkout", "add_payment_info": "purchase"})
    assert names.resolve_name("add_shipping_info", "checkout") == "begin_checkout"
    assert names.resolve_name("Payment Info Entered", "checkout") == "add_payment_info"


def test_events_omitted_by_the_rows_option_are_not_renamed():
    run = clickheat.train(TRAINING_EVENTS, "xgb-rfm", rows="product_view,purchase")
    assert run.read_events(SHOP).table.equals(clickheat.read(SHOP).table)


EXPORTS_WITHOUT_PURCHASES = {
    "renamed": rename_event("purchase", "sale_done"),
    "renamed, new days": rename_event("purchase", "sale_done").filter(AFTER_TRAINING),
    "renamed, users with a cart": rename_event("purchase", "sale_done", SHOP.filter(match_users(IS_CART))),
    "removed": SHOP.filter(~(IS_PURCHASE & AFTER_TRAINING)),
    "removed, new days": SHOP.filter(AFTER_TRAINING, ~IS_PURCHASE),
    "removed after 10 days": SHOP.filter(
        AFTER_TRAINING, ~IS_PURCHASE | (col("time") < TRAINING_END + timedelta(days=10))
    ),
    "removed for 97% of users": SHOP.filter(~(IS_PURCHASE & AFTER_TRAINING) | (USER_BUCKET < 3)),
}


@pytest.mark.parametrize("events", EXPORTS_WITHOUT_PURCHASES.values(), ids=EXPORTS_WITHOUT_PURCHASES)
def test_missing_purchases_are_rejected(daily_run, events):
    for command in (clickheat.score, clickheat.audience, clickheat.explain):
        with pytest.raises(clickheat.ClickheatError, match=r"'purchase' has vanished.*--conversion"):
            command(daily_run, events)


def test_campaign_evaluation_rejects_missing_purchases(daily_run, tmp_path):
    clickheat.audience(daily_run, TRAINING_EVENTS, out=tmp_path / "list.csv")
    with pytest.raises(clickheat.ClickheatError, match="'purchase' has vanished"):
        clickheat.evaluate(daily_run, EXPORTS_WITHOUT_PURCHASES["renamed"], audience=tmp_path / "list.csv")


def test_conversion_option_restores_the_audience_after_a_rename(daily_run):
    actual = clickheat.audience(daily_run, rename_event("purchase", "sale_done"), conversion="sale_done")
    assert actual.equals(clickheat.audience(daily_run, SHOP))


@pytest.mark.parametrize(
    "events",
    [rename_event("add_to_cart", "basket_in"), SHOP.filter(~(IS_CART & AFTER_TRAINING))],
    ids=["renamed", "removed"],
)
def test_missing_carts_are_rejected_until_the_run_is_retrained(click_run, events):
    with pytest.raises(clickheat.ClickheatError, match="'add_to_cart' has vanished"):
        click_run.score(events)
    retrained_run = clickheat.train(events.filter(col("time") < TRAINING_END + timedelta(days=7)), "xgb-rfm")
    assert len(compute_scores(retrained_run, events)) == len(MOMENTS)


def test_missing_event_without_a_role_logs_a_warning(click_run, caplog):
    click_run.score(SHOP.filter(~(AFTER_TRAINING & (col("event") == "email_open"))), MOMENTS)
    assert "'email_open', which the latest events lack" in caplog.text


def test_click_run_rejects_dates_without_a_time_of_day(click_run):
    with pytest.raises(clickheat.ClickheatError, match="Every time is midnight"):
        click_run.score(SHOP.with_columns(col("time").dt.date()))
