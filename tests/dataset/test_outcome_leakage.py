"""Events and attributes that reveal the label of an outcome task are caught, and valid ones are accepted."""

from datetime import UTC, datetime, timedelta

import numpy as np
import polars as pl
import pytest
from polars import col

import clickheat
from clickheat import ClickheatError
from clickheat.core.configuration import DatasetConfig
from clickheat.data.ingest.reader import read
from clickheat.data.timeline.timeline import Timeline
from clickheat.dataset.loader import load_dataset

LABEL_TIME = datetime(2024, 4, 10, tzinfo=UTC)
USER_BUCKET = col("user").rank("dense") * 37 % 100  # uniform from 0 to 99
CHURN = {"target": "none(*)"}
DAYS_SINCE_EVENT = (col("end_time").first() - col("time").max()).dt.total_days()


@pytest.fixture(scope="module")
def events(course_events):
    return course_events.select("user", "time", col("event").cast(pl.String), "item", "value")


@pytest.fixture(scope="module")
def labels(events):
    """Whether each user who started before LABEL_TIME has no later event."""
    users = events.filter(col("time").min().over("user") < LABEL_TIME).group_by("user")
    return users.agg(label=col("time").max() < LABEL_TIME).with_columns(time=pl.lit(LABEL_TIME)).sort("user")


def load_examples(events, **options):
    return load_dataset(events, DatasetConfig.from_options(options)).examples


def add_events(events, moments, name, lead_time):
    new_events = moments.select("user", col("time") - lead_time, event=pl.lit(name))
    return pl.concat([events, new_events], how="diagonal")


@pytest.mark.parametrize(
    ("condition", "lead_time"),
    [
        (col("label"), timedelta(0)),
        (col("label") & (USER_BUCKET < 40), timedelta(days=12)),
        (~col("label"), timedelta(hours=5)),
    ],
)
def test_event_that_reveals_a_class_is_excluded(events, labels, condition, lead_time, caplog):
    examples = load_examples(add_events(events, labels.filter(condition), "form", lead_time), labels=labels)
    assert examples.encoder.event_names.excluded_names == ["form"]
    assert "--ignore-check target_leakage" in caplog.text
    np.testing.assert_array_equal(examples.render_heatmaps(), load_examples(events, labels=labels).render_heatmaps())


def test_ignored_check_keeps_the_event(events, labels):
    events = add_events(events, labels.filter("label"), "form", timedelta(0))
    assert (
        "form" in load_examples(events, labels=labels, ignore_check="target_leakage").encoder.renderer.rows.event_names
    )


def test_recurring_event_that_marks_large_amounts_is_excluded(events, signed_label_case):
    labels = signed_label_case.labels
    events = add_events(events, labels.filter(col("label") > col("label").median()), "flag", timedelta(minutes=1))
    assert load_examples(events, labels=labels).encoder.event_names.excluded_names == ["flag"]


def test_exclusion_keeps_the_labels_of_a_target_and_drops_moments_with_an_empty_lookback(events):
    last_events = events.group_by("user").agg(col("time").max()).filter(col("time") < LABEL_TIME)
    events = add_events(events, last_events, "account_closed", -timedelta(days=1))
    examples = load_examples(events, **CHURN)
    expected = load_examples(events, ignore_check="target_leakage", **CHURN).moments.select("user", "time", "label")
    event_names = examples.encoder.event_names
    assert event_names.excluded_names == ["account_closed"]
    moments = examples.moments.select(expected.columns)
    assert moments.equals(expected.join(moments, ["user", "time"], "semi", maintain_order="left"))
    assert len(moments) < len(expected)
    assert (examples.compute_last_event_ages().fill_null(timedelta(days=7)) < timedelta(days=7)).all()

    timeline = event_names.translate_timeline(Timeline.from_events(event_names.translate_events(read(events), True)))
    assert len(timeline.time) == len(examples.timeline.time) == len(read(events).table) - len(last_events)
    assert examples.encoder.task.make_labels(timeline).select(expected.columns).equals(moments)


def test_commands_omit_users_whose_lookback_has_only_excluded_events(events):
    end_time = datetime(2024, 5, 3, tzinfo=UTC)
    last_events = events.group_by("user").agg(col("time").max()).filter(col("time") < end_time - timedelta(days=9))
    closures = pl.concat([last_events, pl.DataFrame({"user": ["zz"], "time": [end_time - timedelta(days=3)]})])
    all_events = add_events(events, closures, "account_closed", -timedelta(days=1))
    run = clickheat.train(all_events.filter(col("time") < end_time - timedelta(days=10)), "logistic", **CHURN)
    assert run.encoder.event_names.excluded_names == ["account_closed"]

    expected_users = set(events.filter(col("time") > end_time - timedelta(days=7))["user"])
    assert set(run.score(all_events)["user"]) == expected_users
    assert set(clickheat.audience(run, all_events, top="100%")["user"]) <= expected_users
    with pytest.raises(ClickheatError, match="only events that it excludes"):
        clickheat.explain(run, all_events, "zz")

    keys = ["user", "time"]
    labels = run.task.make_labels(Timeline.from_events(read(all_events)))
    labels = labels.join(run.task.make_labels(Timeline.from_events(read(events))), keys, "semi")
    labels = labels.filter(col("time").to_physical() > run.trained_until)
    total_row = clickheat.evaluate(run, all_events).iloc[-1]
    assert total_row["moments"] == len(labels)


@pytest.mark.parametrize(
    "target", ["none(*)", "any(payment)", "none(payment)", "first(subscribe)", "sum(value)", "count(*)"]
)
def test_course_site_has_no_leaking_event(events, target):
    assert load_examples(events, target=target).encoder.event_names.excluded_names == []


def test_monthly_payment_before_a_label_of_the_next_payment_is_kept(events, labels):
    payers = labels.filter(USER_BUCKET < 40)
    for day_count in (20, 50):
        events = add_events(events, payers, "renewal", timedelta(days=day_count))
    labels = labels.with_columns(label=USER_BUCKET < 45)
    assert load_examples(events, labels=labels).encoder.event_names.excluded_names == []


def test_common_event_under_a_high_base_rate_is_kept(events, labels):
    events = add_events(events, labels.filter(USER_BUCKET.is_between(7, 70)), "tutorial", timedelta(days=1))
    assert (
        load_examples(events, labels=labels.with_columns(label=USER_BUCKET >= 8)).encoder.event_names.excluded_names
        == []
    )


def test_only_event_of_a_log_is_kept(events, labels):
    events = events.join(labels.filter("label"), "user", "semi").select("user", "time")
    assert load_examples(events, labels=labels).encoder.event_names.excluded_names == []


def aggregate_events(events, aggregation, key="user"):
    return events.with_columns(end_time=col("time").max()).drop_nulls(key).group_by(key).agg(suspect=aggregation)


LATER_AGGREGATIONS = {
    "event count": pl.len(),
    "lesson count": (col("event") == "complete_lesson").sum(),
    "active days": col("time").dt.date().n_unique(),
    "lifetime value": col("value").sum(),
    "days since the last event": DAYS_SINCE_EVENT,
    "churned": DAYS_SINCE_EVENT > 14,
}


@pytest.mark.parametrize("aggregation", LATER_AGGREGATIONS.values(), ids=LATER_AGGREGATIONS)
@pytest.mark.parametrize("task_name", ["target", "labels"])
def test_user_column_from_later_events_is_rejected(events, labels, aggregation, task_name):
    options = CHURN if task_name == "target" else {"labels": labels}
    with pytest.raises(ClickheatError, match=r"'suspect' of the --users table.*attribute_leakage"):
        load_examples(events, users=aggregate_events(events, aggregation), **options)


@pytest.mark.parametrize("aggregation", LATER_AGGREGATIONS.values(), ids=LATER_AGGREGATIONS)
def test_user_column_as_of_the_label_time_is_accepted(events, labels, aggregation):
    users = aggregate_events(events.filter(col("time") <= LABEL_TIME), aggregation)
    load_examples(events, labels=labels.with_columns(label=col("label") ^ (USER_BUCKET < 15)), users=users)


def test_status_after_a_first_subscription_is_rejected(events):
    users = aggregate_events(events, (col("event") == "subscribe").any())
    with pytest.raises(ClickheatError, match="attribute_leakage"):
        load_examples(events, target="first(subscribe)", users=users)


def test_item_total_is_rejected(events):
    with pytest.raises(ClickheatError, match="of the --items table"):
        load_examples(events, items=aggregate_events(events, pl.len(), "item"), **CHURN)


def test_final_result_is_rejected_in_a_table_and_in_the_events(events, labels):
    results = labels.select("user", result=pl.format("{} {}", "label", USER_BUCKET % 2))
    with pytest.raises(ClickheatError, match="nearly determine the label"):
        load_examples(events, labels=labels, users=results)
    with pytest.raises(ClickheatError, match="event column 'result'"):
        load_examples(events.join(results, "user"), labels=labels, attributes="result")
    assert load_examples(
        events, labels=labels, users=results, ignore_check="attribute_leakage"
    ).encoder.attributes.columns


def test_weekly_snapshots_and_signup_attributes_are_accepted(events):
    week_end = col("time").dt.truncate("1w").dt.offset_by("1w")
    snapshots = events.group_by("user", time=week_end).agg(total=pl.len()).sort("time")
    load_examples(events, users=snapshots.with_columns(col("total").cum_sum().over("user")), **CHURN)
    first_day = col("time").min().dt.ordinal_day()
    users = events.group_by("user").agg(signup_day=first_day, cohort=(first_day // 20).cast(pl.String) + "th")
    load_examples(events, users=users, **CHURN)


def test_plan_that_explains_past_and_future_payments_is_accepted(events):
    users = events.select(col("user").unique()).with_columns(is_paid=USER_BUCKET < 40)
    for week_index in range(-3, 6):
        payments = users.filter("is_paid").with_columns(time=pl.lit(LABEL_TIME))
        events = add_events(events, payments, "renewal", timedelta(weeks=week_index))
    assert load_examples(events, target="any(renewal)", users=users).encoder.attributes.columns


def test_propensity_and_plan_price_are_accepted_however_well_they_match_totals():
    rng = np.random.default_rng(0)
    users = pl.DataFrame({"user": np.arange(300).astype(str), "rate": rng.uniform(10, 150, 300)})
    users = users.with_columns(price=5.0 * (USER_BUCKET % 8))
    user_ids = np.repeat(users["user"], rng.poisson(users["rate"]))
    offsets = pl.duration(seconds=pl.Series(rng.integers(60 * 86_400, size=len(user_ids))))
    tables = [pl.DataFrame({"user": user_ids}).with_columns(time=LABEL_TIME + offsets, event=pl.lit("play"))]
    for day_count in (10, 40):
        time = pl.lit(LABEL_TIME + timedelta(days=day_count))
        tables.append(users.select("user", time=time, event=pl.lit("invoice"), value="price"))
    examples = load_examples(pl.concat(tables, how="diagonal"), target="count(play)", users=users)
    assert len(examples.encoder.attributes.columns) == 2
