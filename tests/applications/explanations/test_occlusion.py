from datetime import UTC, datetime, timedelta

import numpy as np
import polars as pl
import pytest
from PIL import Image

import clickheat

START_TIME = datetime(2024, 1, 1, tzinfo=UTC)
# Event name and age in hours at the session start. Only the first one affects the conversion probability.
OPTIONAL_EVENTS = [("coupon", 72), ("coupon", 3), ("video", 72)]


@pytest.fixture(scope="module")
def coupon_events():
    """Return events in which only a three-day-old coupon predicts a purchase.

    The id of a user who has all `OPTIONAL_EVENTS` starts with "all".
    """
    rng = np.random.default_rng(0)
    rows = []
    for user_index in range(3000):
        session_start = START_TIME + timedelta(days=4 + 40 * rng.random())
        view_count = rng.integers(1, 5)
        events = [(session_start + timedelta(seconds=20 * view_index), "view") for view_index in range(view_count)]
        presence_mask = rng.random(len(OPTIONAL_EVENTS)) < 0.3
        for is_present, (event_name, age_hours) in zip(presence_mask, OPTIONAL_EVENTS, strict=True):
            event_time = session_start - timedelta(hours=age_hours + rng.random())
            if is_present:
                events.append((event_time, event_name))
        conversion_probability = 0.8 if presence_mask[0] else 0.03
        if rng.random() < conversion_probability:
            events.append((session_start + timedelta(minutes=2), "purchase"))
        id_prefix = "all" if presence_mask.all() else "some"
        rows += [(f"{id_prefix}-{user_index}", event_time, event_name) for event_time, event_name in events]
    return pl.DataFrame(rows, ["user", "time", "event"], orient="row")


@pytest.fixture(scope="module")
def coupon_run(coupon_events):
    hyperparameters = clickheat.Hyperparameters(members=1)
    return clickheat.train(
        coupon_events, "cnn", moments="last", test_from="2024-02-10", epochs=3, hyperparameters=hyperparameters
    )


def test_key_signals_rank_predictive_event_first(coupon_events, coupon_run, tmp_path):
    signals = clickheat.explain(coupon_run, coupon_events, out=tmp_path / "shop.png").set_index(["event", "when"])
    assert signals.index[0] == ("coupon", "1 to 7 days ago")
    assert signals["change"].iloc[0] > 0.5
    assert signals["share"].iloc[0] == pytest.approx(0.3, abs=0.05)  # the weights correct for the oversampling
    assert signals["change"].iloc[1:].abs().max() < 0.25
    assert Image.open(tmp_path / "shop.png").width > 1000


def test_user_explanation_ranks_predictive_event_first(coupon_events, coupon_run):
    user_ids = coupon_events.filter(pl.col("user").str.starts_with("all"))["user"].unique().sort()
    for user_id in user_ids.head(5):
        top_effect = clickheat.explain(coupon_run, coupon_events, user_id).iloc[0]
        assert top_effect["sentence"].startswith("“coupon” 1 to 7 days ago (1 event) raised the score from")


def test_occluded_probability_equals_score_after_removing_events(run_directory, shop_events):
    run = clickheat.load(run_directory)
    user_id, cutoff_time = shop_events.filter(event="checkout").select("user", "time").row(-1)
    effects = clickheat.explain(run, shop_events, user_id, at=cutoff_time)
    assert effects["sentence"].count() == 3

    age_ranges_seconds = {
        "at the latest click": (0, 1),
        "up to 5 minutes ago": (1, 300),
        "5 to 30 minutes ago": (300, 1800),
    }
    recent_effects = effects[effects["when"].isin(age_ranges_seconds)]
    assert len(recent_effects) >= 3
    is_user_event = pl.col("user") == user_id
    age_seconds = (cutoff_time - pl.col("time")).dt.total_seconds(fractional=True)
    for effect in recent_effects.itertuples():
        is_in_span = age_seconds.is_between(*age_ranges_seconds[effect.when], closed="left")
        is_in_group = is_user_event & (pl.col("event") == effect.event) & is_in_span
        remaining_events = shop_events.filter(~is_in_group)
        assert len(shop_events) - len(remaining_events) == effect.events
        user_history = remaining_events.filter(is_user_event, pl.col("time") <= cutoff_time)
        latest_moment = user_history.select("user", "time").max()
        expected_probability = run.score(remaining_events, latest_moment)["probability"][0]
        assert effect.without == pytest.approx(expected_probability, abs=1e-5)

    moment = pl.DataFrame({"user": [user_id], "time": [cutoff_time]})
    assert effects["probability"][0] == pytest.approx(run.score(shop_events, moment)["probability"][0], abs=1e-6)


def test_default_moment_of_converter_is_last_click_before_purchase(
    invoke_command, run_directory, shop_events, shop_file, tmp_path
):
    last_events = shop_events.group_by("user").agg(pl.col("event", "time").last()).sort("user")
    user_id, _, purchase_time = last_events.filter(event="purchase").row(0)
    expected_time = shop_events.filter(pl.col("user") == user_id, pl.col("time") < purchase_time)["time"].max()
    image_path = tmp_path / "explanation.png"
    stdout = invoke_command("explain", run_directory, shop_file, "--visitor", user_id, "--out", image_path)
    assert f"{expected_time:%Y-%m-%d %H:%M:%S}" in stdout
    assert "\n3. “" in stdout
    assert Image.open(image_path).width > 1000


def test_moment_before_first_event_writes_image_and_returns_no_effects(run_directory, shop_events, tmp_path):
    image_path = tmp_path / "explanation.png"
    assert clickheat.explain(run_directory, shop_events, shop_events["user"][0], image_path, at="2020-01-01").empty
    assert image_path.exists()


def test_default_moment_of_daily_tree_model_is_next_midnight(shop_events):
    run = clickheat.train(shop_events, "xgb-rfm", moments="daily", layout="classic")
    user_id, last_event_time = shop_events.select("user", "time").row(-1)
    next_midnight = datetime.combine(last_event_time + timedelta(days=1), datetime.min.time(), UTC)
    moment = pl.DataFrame({"user": [user_id], "time": [next_midnight]})
    assert (
        clickheat.explain(run, shop_events, user_id)["probability"][0]
        == run.score(shop_events, moment)["probability"][0]
    )


def test_invalid_arguments_raise_descriptive_errors(run_directory, shop_events):
    with pytest.raises(clickheat.ClickheatError, match=r"no visitor 'nobody'.*like 'u0"):
        clickheat.explain(run_directory, shop_events, "nobody")
    with pytest.raises(clickheat.ClickheatError, match="--visitor"):
        clickheat.explain(run_directory, shop_events, at="2024-04-01")
    with pytest.raises(clickheat.ClickheatError, match="too few"):
        clickheat.explain(run_directory, shop_events.head(5))
