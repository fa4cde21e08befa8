from datetime import UTC, date, datetime, timedelta
from functools import partial
from itertools import product

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

import clickheat
from clickheat import ClickheatError
from clickheat.applications.studies.trendiness import study as trend_study
from clickheat.applications.studies.trendiness.classifiers import CLASSIFIERS
from clickheat.applications.studies.trendiness.features import (
    add_features,
    compute_no_prior_purchase_mask,
    load_holiday_calendar,
)
from clickheat.applications.studies.trendiness.items import WINDOW_LENGTHS, ItemTrends
from clickheat.applications.studies.trendiness.reviews import read_reviews
from clickheat.applications.studies.trendiness.splits import build_random_split, compute_classification_metrics
from clickheat.cli import app
from clickheat.data.ingest.reader import read
from clickheat.data.simulator.shop import simulate_reviews
from clickheat.data.timeline.item_counts import compute_daily_counts
from clickheat.data.timeline.timeline import Timeline
from clickheat.tasks.session_conversion import label_clicks

FIRST_EPOCH_DAY = (date(2024, 5, 1) - date(1970, 1, 1)).days


def make_time(day, time_of_day="12:00"):
    """Return a UTC timestamp on `day` of May 2024."""
    return datetime.fromisoformat(f"2024-05-{day:02}T{time_of_day}+00:00")


def make_events(*rows):
    return pl.DataFrame(list(rows), ["user", "time", "event", "item"], orient="row")


EXAMPLE_EVENTS = make_events(
    ("ada", make_time(1, "10:00"), "view", "a"),
    ("ada", make_time(1, "10:01"), "cart", "a"),
    ("ada", make_time(1, "10:02"), "wishlist", "a"),
    ("ada", make_time(1, "10:03"), "purchase", "a"),
    ("bob", make_time(1, "11:00"), "view", "a"),
    ("bob", make_time(1, "11:01"), "view", "a"),
    ("bob", make_time(1, "11:02"), "view", "b"),
    ("cyd", make_time(2, "09:00"), "review", "a"),
    ("cyd", make_time(2, "09:01"), "cart", "c"),
    ("dee", make_time(2, "23:40"), "view", "b"),  # this session times out on 3 May in UTC, and on 2 May in New York
    ("dee", make_time(2, "23:45"), "purchase", "b"),
    ("eve", make_time(3, "10:00"), "view", "b"),
    ("eve", make_time(3, "10:02"), "view", "a"),
    ("eve", make_time(3, "10:05"), "view", "b"),
    ("ada", make_time(9, "10:00"), "view", "b"),
)
EXAMPLE_RATINGS = pl.DataFrame(
    [
        ("a", make_time(1), 5),
        ("a", make_time(1), 4),
        ("a", make_time(2), 3),
        ("a", make_time(3), 1),
        ("b", make_time(2), 2),
        ("z", make_time(2), 5),
    ],
    ["item", "time", "rating"],
    orient="row",
)
NON_CUMULATIVE_REVIEW_COUNTS = pl.DataFrame(
    {"item": "a", "time": [make_time(day) for day in range(1, 9)], "good": [5, 1] * 4, "bad": 0}
)


@pytest.fixture
def single_classifier(monkeypatch):
    monkeypatch.setattr(trend_study, "CLASSIFIERS", ["logistic regression"])


@pytest.fixture
def small_ensembles(monkeypatch):
    """Limit each tree ensemble to three trees."""

    def build_small_ensemble(build_classifier, size_parameter, seed):
        return build_classifier(seed).set_params(**{size_parameter: 3})

    size_parameters = {"random forest": "n_estimators", "histogram boosting": "max_iter", "XGBoost": "n_estimators"}
    for name, size_parameter in size_parameters.items():
        monkeypatch.setitem(CLASSIFIERS, name, partial(build_small_ensemble, CLASSIFIERS[name], size_parameter))


def build_timeline(events):
    return Timeline.from_events(read(events))


def compute_example_measures(output_directory, **options):
    """Run the study on `EXAMPLE_EVENTS`, and return (ct, mbt, pop) by (item, day of the month, window length)."""
    clickheat.trendiness(EXAMPLE_EVENTS, output_directory, **options)
    table = pl.read_parquet(output_directory / "items.parquet")
    assert table.columns == ["day", "item", "window", "ct", "mbt", "pop"]
    assert table["day"].dtype == pl.Date
    assert table["item"].dtype == pl.String
    return {(item, day.day, window_length): tuple(measures) for day, item, window_length, *measures in table.rows()}


def compute_click_features(events, country=None):
    timeline = build_timeline(events)
    reviews = read_reviews(EXAMPLE_RATINGS, {})
    trends = ItemTrends.from_daily_counts(compute_daily_counts(timeline), timeline.item_ids, reviews)
    return add_features(timeline, label_clicks(timeline), trends, load_holiday_calendar(country))


def make_events_with_trend(shuffle_labels):
    """Return single-view sessions. Items 0 to 3 have a high conversion rate for two weeks, and then items 4 to 7."""
    rng = np.random.default_rng(0)
    session_count = 9000
    days = rng.integers(28, size=session_count)
    item_ids = rng.integers(30, size=session_count)
    trending_mask = item_ids // 4 == days // 14
    labels = rng.random(session_count) < np.where(trending_mask, 0.7, 0.02)
    seconds = rng.integers(80_000, size=session_count)
    if shuffle_labels:
        labels = rng.permutation(labels)
    sessions = pl.DataFrame({"user": np.arange(session_count), "item": item_ids, "day": days, "second": seconds})
    view_time = make_time(1, "00:00") + pl.duration(days="day", seconds="second")
    views = sessions.select("user", "item", time=view_time, event=pl.lit("view"))
    purchases = views.filter(labels).with_columns(pl.col("time") + timedelta(minutes=1), event=pl.lit("purchase"))
    return pl.concat([views, purchases])


def read_daily_pop(reviews, **plan):
    """Return the sorted (item, day of May 2024, pop) rows of `read_reviews`."""
    rows = sorted(read_reviews(reviews, plan).rows())
    return [(item, epoch_day - FIRST_EPOCH_DAY + 1, pop) for item, epoch_day, pop in rows]


def test_item_measures_equal_reference_values(tmp_path):
    measures = compute_example_measures(tmp_path, reviews=EXAMPLE_RATINGS)
    assert ("a", 1, 2) not in measures  # the window excludes the current day
    assert measures["a", 2, 2] == (1 / 3, 3 / 5, 2)
    assert measures["a", 3, 2] == (1 / 3, 3 / 6, 2)
    assert measures["a", 4, 2] == (0, 0, -1)
    assert measures["a", 4, 3] == (1 / 4, 3 / 7, 1)
    assert measures["a", 9, 6] == (0, 0, -1)
    assert ("a", 9, 5) not in measures
    assert measures["b", 3, 2] == (0, 0, -1)
    assert measures["b", 4, 2] == (1 / 3, 1 / 3, -1)
    assert measures["c", 3, 2] == (None, 0, 0)
    assert measures["z", 3, 2] == (None, None, 1)


def test_days_use_timezone_and_pop_is_null_without_reviews(tmp_path):
    assert compute_example_measures(tmp_path, timezone="America/New_York")["b", 3, 2] == (1 / 2, 1 / 2, None)
    html = (tmp_path / "report.html").read_text()
    assert "No reviews were given" in html
    assert "No models were fitted" in html


@given(st.lists(st.tuples(st.integers(1, 20), st.sampled_from("abc"), st.booleans()), min_size=1, max_size=25))
def test_item_table_equals_reference_implementation(sessions):
    rows = []
    for user_index, (day, item, label) in enumerate(sessions):
        rows.append((f"u{user_index}", make_time(day), "view", item))
        if label:
            rows.append((f"u{user_index}", make_time(day, "12:01"), "purchase", item))
    timeline = build_timeline(make_events(*rows))
    trends = ItemTrends.from_daily_counts(compute_daily_counts(timeline), timeline.item_ids, None)
    table = pl.concat(trends.iter_table_chunks(FIRST_EPOCH_DAY, FIRST_EPOCH_DAY + 20))

    expected_rows = []
    for day, item, window_length in product(range(1, 22), "abc", WINDOW_LENGTHS):
        labels = [
            label
            for session_day, session_item, label in sessions
            if session_item == item and day - window_length <= session_day < day
        ]
        if labels:
            expected_rows.append((day, item, window_length, sum(labels) / len(labels)))
    assert sorted(table.select(pl.col("day").dt.day(), "item", "window", "ct").rows()) == expected_rows


def test_session_measure_is_running_maximum_over_items():
    features = compute_click_features(EXAMPLE_EVENTS, country="it")
    columns = ["clicks", "dwell", "mbt_2", "pop_2", "month", "weekday", "holiday"]
    assert features.filter(user="eve").select(columns).rows() == [
        (1, 0, 0, -1, 5, 5, False),
        (2, 120, 0.5, 2, 5, 5, False),
        (3, 300, 0.5, 2, 5, 5, False),
    ]
    # 1 May is a public holiday in Italy. The purchase event has no row.
    assert features.filter(user="ada")["holiday"].to_list() == [True, True, True, False]


def test_future_events_do_not_change_features(shop_events):
    is_past = pl.col("time") <= shop_events["time"].quantile(0.6, "lower")
    full_features = compute_click_features(shop_events).filter(is_past)
    truncated_features = compute_click_features(shop_events.filter(is_past)).filter(is_past)
    compared_columns = pl.exclude("user_index", "session", "label", "label_time")
    assert full_features["mbt_6"].max() > 0
    assert full_features.select(compared_columns).equals(truncated_features.select(compared_columns))


def test_sessions_after_first_purchase_are_excluded():
    session_mask = compute_no_prior_purchase_mask(build_timeline(EXAMPLE_EVENTS))
    assert session_mask.tolist() == [True, False, True, True, True, True]


def test_constant_prediction_reproduces_published_logistic_control_metrics():
    metrics = compute_classification_metrics(np.arange(1000) < 648, np.ones(1000, bool))
    assert metrics["precision"] == metrics["accuracy"] == 0.648
    assert metrics["f1"] == metrics["everyone_buys_f1"] == pytest.approx(0.786, abs=0.0005)


@pytest.mark.usefixtures("single_classifier")
def test_injected_trend_is_recovered(tmp_path):
    results = clickheat.trendiness(make_events_with_trend(shuffle_labels=False), tmp_path, cnn=False)
    control_results = results[results.features == "control"]
    trend_results = results[results.features != "control"]
    assert set(results.features) == {"control", "CT", "MBT"}
    assert (trend_results.gain_low > 0.1).all()
    assert trend_results.later_roc_auc.min() > 0.85
    assert control_results.later_roc_auc.max() < 0.6
    assert set(pl.read_csv(tmp_path / "trending.csv").filter("beyond_chance")["item"]) == {4, 5, 6, 7}
    assert (tmp_path / "report.html").read_text().count("<td>yes</td>") == 4


@pytest.mark.usefixtures("single_classifier")
def test_shuffled_labels_yield_no_significant_trend(tmp_path):
    results = clickheat.trendiness(make_events_with_trend(shuffle_labels=True), tmp_path, cnn=False)
    assert (results.gain_low <= 0).all()
    assert results.later_roc_auc.between(0.42, 0.58).all()
    assert not pl.read_csv(tmp_path / "trending.csv")["beyond_chance"].any()


def test_random_split_is_balanced_and_disjoint_from_lookup_sessions():
    # Each item has one session on day 1 and one on day 2. The day 1 sessions of odd items convert.
    rows = []
    for item_index in range(600):
        item_id = f"i{item_index}"
        rows.append((f"first{item_index}", make_time(1), "view", item_id))
        rows.append((f"second{item_index}", make_time(2), "view", item_id))
        if item_index % 2:
            rows.append((f"first{item_index}", make_time(1, "12:01"), "purchase", item_id))
    timeline = build_timeline(make_events(*rows))
    calendar = load_holiday_calendar(None)
    split = build_random_split(timeline, label_clicks(timeline), None, calendar, seed=0, min_class_size=10)
    assert split.train_table["label"].mean() == split.test_table["label"].mean() == 0.5
    assert len(split.train_table) == pytest.approx(4 * len(split.test_table), abs=8)

    sessions = pl.concat([split.train_table, split.test_table])
    sessions = sessions.with_columns(item_index=pl.col("user").str.extract(r"(\d+)").cast(int))
    assert sessions["label"].sum() == pytest.approx(0.4 * 300, abs=25)

    # A conversion on day 1 contributes to CT on day 2 if and only if its session is not in the split.
    second_sessions = sessions.filter(pl.col("user").str.starts_with("second"), pl.col("item_index") % 2 == 1)
    conversion_in_split_mask = second_sessions["item_index"].is_in(sessions.filter("label")["item_index"].implode())
    assert 0 < conversion_in_split_mask.sum() < len(second_sessions)
    assert (second_sessions["ct_2"] == 0).to_list() == conversion_in_split_mask.to_list()


@pytest.mark.usefixtures("small_ensembles")
def test_cli_fits_120_classifiers_and_cnn(shop_events, tmp_path):
    events_path = tmp_path / "shop.parquet"
    reviews_path = tmp_path / "reviews.csv"
    output_directory = tmp_path / "out"
    markup_item_id = "<b>$$_{" + pl.col("item")
    shop_events.with_columns(item=markup_item_id).write_parquet(events_path)
    simulate_reviews(users=1500).with_columns(item=markup_item_id).write_csv(reviews_path)
    arguments = ["trendiness", events_path, "--reviews", reviews_path, "--out", output_directory, "--country", "DE"]
    cli_result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert "everyone buys" in cli_result.stdout

    results = pd.read_csv(output_directory / "results.csv")
    assert len(results) == len(results.groupby(["features", "window", "classifier"])) == 120
    assert results.notna().all().all()
    assert results.everyone_buys_f1.to_numpy() == pytest.approx(2 / 3)
    assert results.later_everyone_buys_f1.max() < 0.2
    assert results.cnn_later_roc_auc.min() > 0.7

    html = (output_directory / "report.html").read_text()
    assert html.count("<img") == 3
    assert "&lt;b&gt;$$_{" in html
    assert "<b>$$" not in html


@pytest.mark.usefixtures("single_classifier")
def test_seed_determines_results(shop_events):
    results = clickheat.trendiness(shop_events.to_pandas(), cnn=False, seed=1)
    assert results.equals(clickheat.trendiness(shop_events.to_pandas(), cnn=False, seed=1))
    assert not results.equals(clickheat.trendiness(shop_events.to_pandas(), cnn=False, seed=2))


def test_item_that_precedes_all_purchases_triggers_warning(shop_events):
    assert trend_study._check_checkout_pages(build_timeline(shop_events)) == []
    events = shop_events.with_columns(item=pl.when(event="checkout").then(pl.lit("Payment")).otherwise("item"))
    (warning,) = trend_study._check_checkout_pages(build_timeline(events))
    assert "'Payment'" in warning


def test_running_totals_are_converted_to_daily_increments():
    running_totals = pl.DataFrame(
        {
            "sku_id": [7] * 4,
            "dt": ["2024-05-03", "2024-05-01", "2024-05-02", "2024-05-06"],
            "good_comments": [104, 100, 100, 105],
            "bad_comments": [11, 10, 10, 14],
        }
    )
    assert read_daily_pop(running_totals) == [("7", 3, 3), ("7", 6, -2)]


def test_jdata_bins_are_read_as_lower_bounds():
    binned_totals = pd.DataFrame(
        {"sku_id": [7, 7], "dt": ["2024-05-01", "2024-05-08"], "comment_num": [2, 3], "bad_comment_rate": [0, 0.09]}
    )
    assert read_daily_pop(binned_totals) == [("7", 8, (10 - 1) - 2)]


@pytest.mark.parametrize("timestamp", ["2024-05-01T23:30:00Z", 1714606200, datetime(2024, 5, 1, 23, 30, tzinfo=UTC)])
def test_review_column_aliases_and_timestamp_formats_are_recognized(timestamp):
    reviews = pl.DataFrame({"Product ID": ["a"], "Created At": [timestamp], "Stars": [5]})
    assert read_daily_pop(reviews, timezone="Asia/Tokyo") == [("a", 2, 1)]


def test_ambiguous_review_timestamps_use_epoch_unit_of_events():
    reviews = pl.DataFrame({"item": ["a"], "created_at": [86_400_000], "rating": [5]})
    plan = {"learned": {"format": "table", "fields": {}, "attributes": {}, "epoch_unit": "ms"}}
    assert read_reviews(reviews, plan).rows() == [("a", 1, 1)]


@pytest.mark.parametrize(
    ("events", "options", "expected_message"),
    [
        (EXAMPLE_EVENTS.drop("item"), {}, "--item"),
        (EXAMPLE_EVENTS.filter(pl.col("event") != "purchase"), {}, "--conversion"),
        (EXAMPLE_EVENTS, {"country": "Narnia"}, "--country"),
        (EXAMPLE_EVENTS, {"reviews": EXAMPLE_RATINGS.drop("time")}, "no date"),
        (EXAMPLE_EVENTS, {"reviews": EXAMPLE_RATINGS.drop("rating")}, "'rating'"),
        (EXAMPLE_EVENTS, {"reviews": EXAMPLE_RATINGS.with_columns(pl.col("rating") * 2)}, "1 to 5"),
        (EXAMPLE_EVENTS, {"reviews": EXAMPLE_RATINGS.with_columns(rating=pl.lit("nice"))}, "not numeric"),
        (EXAMPLE_EVENTS, {"reviews": EXAMPLE_RATINGS.with_columns(item=pl.lit("q"))}, "same ids"),
        (EXAMPLE_EVENTS, {"reviews": NON_CUMULATIVE_REVIEW_COUNTS}, "not running totals"),
    ],
)
def test_invalid_input_raises_and_writes_no_output(events, options, expected_message, tmp_path):
    with pytest.raises(ClickheatError, match=expected_message):
        clickheat.trendiness(events, tmp_path / "out", **options)
    assert not any(tmp_path.iterdir())
