"""Session-scoped logs, label tables and runs for the five kinds of outcome task. Tests must not modify their values.

Each `*_case` fixture is an `OutcomeCase`, whose `run_directory` is trained on first access. `outcome_case` is
parametrized over all five.
"""

from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta
from functools import cached_property
from pathlib import Path

import polars as pl
import pytest

import clickheat
from clickheat.data.simulator.course_site import simulate_course_events

CASE_NAMES = ("churn", "amount", "event_label", "date_label", "signed_label")
LABEL_DATE = date(2024, 4, 21)
WEEK = timedelta(days=7)


@dataclass(frozen=True)
class OutcomeCase:
    """An event log and the task that is asked of it."""

    events_path: Path
    task_options: dict  # `target` or `labels` (a Parquet file), and any `horizon`
    read_options: dict

    @property
    def options(self):
        """The keywords of `clickheat.train` and the other functions that fit a model."""
        return self.task_options | self.read_options

    @property
    def arguments(self):
        """`options` as command line arguments."""
        return [f"--{name.replace('_', '-')}={value}" for name, value in self.options.items()]

    @cached_property
    def events(self):
        return pl.read_parquet(self.events_path)

    @cached_property
    def labels(self):
        """The label table of a case that has one."""
        return pl.read_parquet(self.task_options["labels"])

    @cached_property
    def run_directory(self):
        """The output of `compare`: the blend, with held-out results for it, its components and the RFM baseline."""
        directory = self.events_path.with_name("run")
        clickheat.compare(self.events_path, ["xgb-rfm", "blend"], out=directory, **self.options)
        return directory


def write_case(directory, events, labels=None, read_options=None, **task_options):
    """Write `events` and any `labels` to `directory`, and return their case."""
    events.write_parquet(directory / "events.parquet")
    if labels is not None:
        task_options["labels"] = directory / "labels.parquet"
        labels.write_parquet(task_options["labels"])
    return OutcomeCase(directory / "events.parquet", task_options, read_options or {})


@pytest.fixture(scope="session")
def course_events():
    """The events of a simulated course site with 800 users, from 2024-03-04 to 2024-05-02, as a Polars frame."""
    return simulate_course_events(users=800, days=60, seed=0)


@pytest.fixture(scope="session")
def churn_case(course_events, tmp_path_factory):
    """A class target: no event within 7 days."""
    return write_case(tmp_path_factory.mktemp("churn"), course_events, target="none(*)", horizon="7d")


@pytest.fixture(scope="session")
def amount_case(course_events, tmp_path_factory):
    """An amount target: the number of lessons completed within 7 days."""
    return write_case(tmp_path_factory.mktemp("amount"), course_events, target="count(complete_lesson)", horizon="7d")


@pytest.fixture(scope="session")
def event_label_case(course_events, tmp_path_factory):
    """Class labels at events, on a log of lesson starts with no event column: is there no other within 3 days?"""
    events = course_events.filter(event="start_lesson").select("user", "time", "item")
    label_time = pl.col("time") + timedelta(days=3)
    is_last = (pl.col("time").shift(-1).over("user") > label_time).fill_null(True)
    labels = events.select("user", "time", label=is_last, label_time=label_time)
    labels = labels.filter(pl.col("label_time") < events["time"].max())
    return write_case(tmp_path_factory.mktemp("event_label"), events, labels)


@pytest.fixture(scope="session")
def date_label_case(course_events, tmp_path_factory):
    """Class labels at LABEL_DATE, on daily counts up to it: is the user active later? Some users have no events."""
    events = course_events.with_columns(date=pl.col("time").dt.date())
    labels = events.group_by("user").agg(time=pl.lit(LABEL_DATE), label=pl.col("date").max() > LABEL_DATE).sort("user")
    counts = events.filter(pl.col("date") < LABEL_DATE).group_by("user", "date", "event").agg(clicks=pl.len())
    counts = counts.sort("date", "user", "event")
    return write_case(tmp_path_factory.mktemp("date_label"), counts, labels, {"count": "clicks"})


@pytest.fixture(scope="session")
def signed_label_case(course_events, tmp_path_factory):
    """Signed amount labels on seven Mondays: the event count of the next week minus that of the last."""
    tables = []
    for week_index in range(7):
        time = datetime(2024, 3, 11, tzinfo=UTC) + week_index * WEEK
        is_past = pl.col("time") <= time
        events = course_events.filter(pl.col("time").is_between(time - WEEK, time + WEEK, closed="right"))
        changes = events.group_by("user").agg(label=(1.0 - 2 * is_past).sum(), is_active=is_past.any())
        tables.append(changes.filter("is_active").select("user", pl.lit(time).alias("time"), "label"))
    labels = pl.concat(tables).with_columns(label_time=pl.col("time") + WEEK).sort("user", "time")
    return write_case(tmp_path_factory.mktemp("signed_label"), course_events, labels)


@pytest.fixture(scope="session", params=CASE_NAMES)
def outcome_case(request):
    """Each of the five cases in turn."""
    return request.getfixturevalue(f"{request.param}_case")
