"""The checks and repairs of the events for targets and label tables."""

from datetime import UTC, datetime, timedelta

import numpy as np
import polars as pl
import pytest
from polars import col

import clickheat
from clickheat import ClickheatError
from clickheat.core.configuration import DatasetConfig
from clickheat.data.shards.shards import InMemoryShards
from clickheat.data.timeline.days import count_daily_volume, format_intervals, to_microseconds
from clickheat.data.validation.coverage import TimeCoverage
from clickheat.data.validation.gaps import find_event_gaps
from clickheat.dataset.loader import load_dataset
from clickheat.inference.run import Run

START = datetime(2024, 1, 1, tzinfo=UTC)  # a Monday
DAY_INDEX = (col("time") - START).dt.total_days()
IS_QUIZ = col("event") == "quiz"


def simulate_log(event_count=20_000, day_count=100):
    rng = np.random.default_rng(0)
    return pl.DataFrame(
        {
            "user": rng.integers(0, 600, event_count).astype(str),
            "time": pl.Series(to_microseconds(START) + rng.integers(0, day_count * 86_400, event_count) * 10**6),
            "event": rng.choice(["lesson", "quiz", "forum"], event_count, p=[0.6, 0.25, 0.15]),
        }
    ).cast({"time": pl.Datetime("us", "UTC")})


LOG = simulate_log()
DATES = LOG.with_columns(col("time").dt.truncate("1d"))


def load_moments(events, **options):
    return load_dataset(events, DatasetConfig.from_options(options)).examples.moments.select("user", "time", "label")


def rename_quiz(old_name, new_name):
    name = pl.when(DAY_INDEX < 50).then(pl.lit(old_name)).otherwise(pl.lit(new_name))
    return LOG.with_columns(event=pl.when(IS_QUIZ).then(name).otherwise("event"))


def get_warnings(caplog):
    return [record.message for record in caplog.records if record.levelname == "WARNING"]


VALID_CASES = {
    "no purchase": (LOG, {"target": "any(quiz)"}),
    "dates without weekends": (DATES.filter(col("time").dt.weekday() < 6), {"target": "none(*)"}),
    "weekly dates": (LOG.with_columns(col("time").dt.truncate("1w")), {"target": "count(quiz)"}),
    "holiday within a long horizon": (
        LOG.filter(~DAY_INDEX.is_between(40, 42)),
        {"target": "count(*)", "horizon": "21d"},
    ),
    "target on weekdays only": (LOG.filter(~IS_QUIZ | (col("time").dt.weekday() < 6)), {"target": "any(quiz)"}),
    "target in one of three weeks": (
        LOG.filter(~IS_QUIZ | (DAY_INDEX % 21 < 7)),
        {"target": "any(quiz)", "horizon": "21d"},
    ),
    "monthly target": (LOG.filter(~IS_QUIZ | (col("time").dt.day() == 1)), {"target": "any(quiz)", "horizon": "21d"}),
    "weekly target": (LOG.filter(~IS_QUIZ | (col("time").dt.weekday() == 1)), {"target": "any(quiz)"}),
    "target every third day": (LOG.filter(~IS_QUIZ | (DAY_INDEX % 3 == 0)), {"target": "any(quiz)"}),
    "both names of a renamed target": (rename_quiz("quiz", "exam"), {"target": "any(quiz, exam)"}),
    "another event stops": (LOG.filter(~IS_QUIZ | (DAY_INDEX < 50)), {"target": "any(forum)"}),
    "every user buys": (rename_quiz("purchase", "purchase"), {"target": "count(lesson)"}),
}


@pytest.mark.parametrize(("events", "options"), VALID_CASES.values(), ids=VALID_CASES)
def test_valid_log_has_no_warning(events, options, caplog):
    assert len(load_moments(events, **options))
    assert get_warnings(caplog) == []


@pytest.mark.parametrize(
    "options",
    [{"target": "any(quiz)"}, {"target": "count(quiz, forum)"}, {"target": "any(*)", "target_where": "event = 'quiz'"}],
)
def test_target_that_stops_is_rejected(options):
    events = LOG.filter(~IS_QUIZ | (DAY_INDEX < 91))
    with pytest.raises(ClickheatError, match=r"stops on 2024-04-01.*--ignore-check target_gaps"):
        load_moments(events, **options)


def test_trial_period_at_the_start_of_the_log_is_no_gap(caplog):
    events = LOG.filter(DAY_INDEX.ge(col("user").cast(int) % 40))
    is_in_trial = DAY_INDEX.lt(DAY_INDEX.min().over("user") + 14)
    load_moments(events.filter(~(IS_QUIZ & is_in_trial)), target="any(quiz)")
    assert get_warnings(caplog) == []


def test_error_suggests_the_new_name_of_a_target():
    with pytest.raises(ClickheatError, match=r"both names in --target \(new names: 'exam'\)"):
        load_moments(rename_quiz("quiz", "exam"), target="any(quiz)")


@pytest.mark.parametrize(
    ("is_missing", "check_name"),
    [
        (IS_QUIZ & DAY_INDEX.is_between(30, 33), "target_gaps"),
        (IS_QUIZ & (DAY_INDEX < 20), "target_gaps"),
        (DAY_INDEX.is_between(30, 44), "event_gaps"),
    ],
)
def test_labels_that_overlap_a_gap_are_dropped(is_missing, check_name, caplog):
    moments = load_moments(LOG.filter(~is_missing), target="count(quiz)")
    assert f"--ignore-check {check_name}" in caplog.text
    joined = moments.join(load_moments(LOG, target="count(quiz)"), ["user", "time"])
    assert joined["label"].equals(joined["label_right"])
    assert len(load_moments(LOG.filter(~is_missing), target="count(quiz)", ignore_check=check_name)) > len(moments)


@pytest.mark.parametrize("target", ["any(add_to_cart)", "any(Product Added)", "any(add_to_cart, Product Added)"])
def test_target_may_name_either_name_of_a_renamed_event(target):
    actual = load_moments(rename_quiz("add_to_cart", "Product Added"), target=target)
    assert actual.equals(load_moments(LOG, target="any(quiz)"))


def test_label_table_keeps_a_very_active_user_and_users_with_one_event(caplog):
    labels = LOG.select(col("user").unique().sort(), time=pl.lit(START + timedelta(days=90)))
    labels = labels.with_columns(label=col("user").cast(int) % 2 == 0)
    assert len(load_moments(pl.concat([LOG, LOG.with_columns(user=pl.lit("7"))]), labels=labels)) == 600
    assert len(load_moments(LOG.unique("user", keep="first"), labels=labels)) == 600
    assert get_warnings(caplog) == []


def test_missing_month_is_the_only_gap_in_monthly_data():
    months = [datetime(2023, month, 1, tzinfo=UTC) for month in range(1, 13) if month != 6]
    gaps = find_event_gaps(count_daily_volume(pl.Series(months * 200)))
    assert format_intervals(gaps) == "2023-05-02 to 2023-06-30"


@pytest.mark.parametrize("interval", ["1d", "1w", "1mo"])
@pytest.mark.parametrize("row_count", [400, len(LOG)])
def test_default_midnight_of_dates_is_the_last_date(interval, row_count):
    events = LOG.head(row_count).with_columns(col("time").dt.truncate(interval))
    coverage = TimeCoverage.from_shards(InMemoryShards(clickheat.read(events)))
    assert coverage.find_nearest_midnight("UTC") == to_microseconds(events["time"].max())
    assert coverage.find_complete_until("UTC") == to_microseconds(events["time"].max())


def test_inspect_offers_other_outcomes_for_a_log_without_purchases():
    (warning,) = clickheat.inspect(DATES)["warnings"]
    assert "purchases cannot be predicted" in warning
    assert "--target or --labels" in warning


@pytest.mark.parametrize("events", [LOG, DATES.with_columns(col("event").replace("forum", "purchase"))])
def test_errors_of_the_conversion_task_mention_targets_and_labels(events):
    with pytest.raises(ClickheatError, match=r"--target \w+ --labels"):
        load_moments(events)


def validate_events(case, events):
    run = Run.load(case.run_directory)
    return run.validate_events(InMemoryShards(run.read_events(events)))


def test_run_accepts_its_training_events_and_a_few_users(amount_case):
    events = amount_case.events
    assert validate_events(amount_case, events).issues == []
    assert validate_events(amount_case, events.filter(user=events["user"][0])).issues == []


def test_run_reports_its_absent_events(amount_case):
    validation = validate_events(amount_case, amount_case.events.filter(col("event") != "complete_lesson"))
    assert [issue.is_error for issue in validation.issues] == [False]
    assert "'complete_lesson', which the latest events lack" in validation.issues[0].message
    assert len(validation.purchase_gaps) == 1


def test_run_rejects_a_log_with_only_unknown_events(amount_case):
    with pytest.raises(ClickheatError, match="knows none of these events"):
        validate_events(amount_case, LOG.filter(~IS_QUIZ)).report_issues()


def test_run_rejects_a_new_name_of_its_target(amount_case):
    later_events = amount_case.events.with_columns(
        col("time") + timedelta(days=60), col("event").cast(pl.String).replace("complete_lesson", "lesson_done")
    )
    events = pl.concat([amount_case.events.cast({"event": pl.String}), later_events])
    with pytest.raises(ClickheatError, match=r"'complete_lesson' has vanished.*new names: 'lesson_done'"):
        validate_events(amount_case, events).report_issues()
