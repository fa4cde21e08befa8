"""Simulate the events of a course site with subscriptions. Each iteration simulates one day of all users.

A user's engagement decays from sign-up on, drifts randomly, and falls after a failed quiz. It determines how often the
user studies, whether a trial becomes a subscription, and when the user leaves for good.

>>> simulate_course_events(users=50, seed=1).columns
['user', 'time', 'event', 'item', 'value', 'category', 'device']
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import polars as pl

from clickheat.core.durations import DAY, MINUTE, SECOND
from clickheat.data.ingest.events import TIME_DTYPE
from clickheat.data.simulator.cohorts import START_TIME_US, sample_user_ids, split_cohorts
from clickheat.data.simulator.distributions import sample_bernoulli, sample_time_of_day

SUBJECTS = ("python", "statistics", "design", "spanish", "music", "finance")
DEVICES = ("desktop", "mobile", "tablet")
MONTHLY_PRICES = (9.0, 19.0, 39.0)
WEEKDAY_EFFECTS = (0.2, 0.2, 0.1, 0.0, -0.3, -0.5, 0.1)  # on the log odds of a session, from Monday
LESSON_COUNT = 40  # of each subject's course
LESSONS_PER_QUIZ = 3
LESSON_INTERVAL_US = 12 * MINUTE
TRIAL_DAY_COUNT = 7
BILLING_DAY_COUNT = 30
NO_DAY = 10**6  # the day of something that has not been scheduled


@dataclass
class Students:
    """The state of a cohort, with an element per user. The simulation updates it in place."""

    signup_day: np.ndarray
    engagement: np.ndarray  # the log odds of a session on a day
    decay_rate: np.ndarray  # of the engagement, per day
    ability: np.ndarray  # the log odds of passing a quiz
    sociability: np.ndarray  # the log odds of a forum post in a session
    monthly_price: np.ndarray
    completed_count: np.ndarray  # of lessons
    billing_day: np.ndarray  # on which the trial or the paid month ends
    is_subscribed: np.ndarray
    has_left: np.ndarray


def simulate_course_events(users: int = 15_000, days: int = 60, seed: int = 0) -> pl.DataFrame:
    """Return the events of `users` users over `days` days. The result is deterministic for a given `seed`."""
    return pl.concat(simulate_course_cohorts(users, days, seed))


def simulate_course_cohorts(user_count: int, day_count: int, seed: int) -> Iterator[pl.DataFrame]:
    """Return an iterator over the events of one cohort of users at a time. Each table is sorted by time."""
    return (_simulate_cohort(cohort, day_count, seed) for cohort in split_cohorts(user_count, day_count, seed))


def _simulate_cohort(cohort: range, day_count: int, seed: int) -> pl.DataFrame:
    rng = np.random.default_rng([seed, 3, cohort.start])
    students = _sample_students(len(cohort), day_count, rng)
    tables = []
    for day in range(day_count):
        start_times_us = day * DAY + sample_time_of_day(len(cohort), rng)
        tables += _simulate_billing(students, day, start_times_us, rng)
        tables += _simulate_sessions(students, day, start_times_us + MINUTE, rng)
        _update_engagement(students, day, rng)

    events = pl.concat(tables, how="diagonal").filter(pl.col("time") < day_count * DAY).sort("time", "user", "event")
    user_indices = events["user"]
    subjects = pl.Series(rng.choice(SUBJECTS, len(cohort))).gather(user_indices)
    return pl.DataFrame(
        {
            "user": sample_user_ids(cohort, rng).gather(user_indices),
            "time": (events["time"] // SECOND * SECOND + START_TIME_US).cast(TIME_DTYPE),
            "event": events["event"],
            "item": subjects + "-" + (events["lesson_index"] % LESSON_COUNT + 1).cast(pl.String).str.zfill(2),
            "value": events["value"],
            "category": subjects,
            "device": pl.Series(rng.choice(DEVICES, len(cohort), p=(0.5, 0.4, 0.1))).gather(user_indices),
        }
    )


def _sample_students(user_count: int, day_count: int, rng: np.random.Generator) -> Students:
    return Students(
        signup_day=rng.integers(day_count, size=user_count),
        engagement=rng.normal(-0.5, 1.1, user_count),
        decay_rate=rng.exponential(0.04, user_count),
        ability=rng.normal(1.0, 1.2, user_count),
        sociability=rng.normal(-2.5, 1.3, user_count),
        monthly_price=rng.choice(MONTHLY_PRICES, user_count, p=(0.5, 0.35, 0.15)),
        completed_count=np.zeros(user_count, int),
        billing_day=np.full(user_count, NO_DAY),
        is_subscribed=np.zeros(user_count, bool),
        has_left=np.zeros(user_count, bool),
    )


def _simulate_billing(
    students: Students, day: int, times_us: np.ndarray, rng: np.random.Generator
) -> list[pl.DataFrame]:
    """Return the subscriptions, payments and cancellations of the `students` whose trial or month ends on `day`."""
    due_mask = students.billing_day == day
    payment_log_odds = students.engagement + np.where(students.is_subscribed, 2.5, 0.5)
    payment_mask = due_mask & ~students.has_left & sample_bernoulli(payment_log_odds, rng)
    subscription_mask = payment_mask & ~students.is_subscribed
    cancellation_mask = due_mask & ~payment_mask & students.is_subscribed
    students.is_subscribed[due_mask] = payment_mask[due_mask]
    students.billing_day[payment_mask] += BILLING_DAY_COUNT
    students.engagement += 0.5 * subscription_mask
    students.engagement -= 0.2 * cancellation_mask  # the free lessons remain available
    return [
        _make_events("subscribe", subscription_mask, times_us),
        _make_events("payment", payment_mask, times_us + 20 * SECOND, value=students.monthly_price),
        _make_events("cancel", cancellation_mask, times_us),
    ]


def _simulate_sessions(
    students: Students, day: int, times_us: np.ndarray, rng: np.random.Generator
) -> list[pl.DataFrame]:
    """Return the events of the `students` who have a session on `day`, which starts at `times_us`."""
    signup_mask = students.signup_day == day
    session_mask = sample_bernoulli(students.engagement + WEEKDAY_EFFECTS[day % 7], rng)
    session_mask = signup_mask | (session_mask & (students.signup_day < day) & ~students.has_left)
    trial_mask = session_mask & (students.billing_day == NO_DAY) & sample_bernoulli(students.engagement - 0.5, rng)
    students.billing_day[trial_mask] = day + TRIAL_DAY_COUNT
    tables = [
        _make_events("sign_up", signup_mask, times_us),
        _make_events("start_trial", trial_mask, times_us + 30 * SECOND),
    ]

    times_us = times_us + MINUTE
    post_mask = session_mask & sample_bernoulli(students.sociability, rng)
    students.engagement += 0.1 * post_mask
    tables.append(_make_events("forum_post", post_mask, times_us))
    while session_mask.any():
        lesson_index = students.completed_count.copy()
        completion_mask = session_mask & sample_bernoulli(1.5 + 0.5 * students.engagement, rng)
        students.completed_count += completion_mask
        quiz_mask = completion_mask & (students.completed_count % LESSONS_PER_QUIZ == 0)
        failure_mask = quiz_mask & ~sample_bernoulli(students.ability, rng)
        students.engagement -= 0.3 * failure_mask
        completion_times_us = times_us + rng.integers(4 * MINUTE, 9 * MINUTE, len(times_us))
        quiz_times_us = completion_times_us + 2 * MINUTE
        tables += [
            _make_events("start_lesson", session_mask, times_us + MINUTE, lesson_index=lesson_index),
            _make_events("complete_lesson", completion_mask, completion_times_us, lesson_index=lesson_index),
            _make_events("pass_quiz", quiz_mask & ~failure_mask, quiz_times_us, lesson_index=lesson_index),
            _make_events("fail_quiz", failure_mask, quiz_times_us, lesson_index=lesson_index),
        ]
        session_mask = completion_mask & (rng.random(len(times_us)) < 0.3)
        times_us = times_us + LESSON_INTERVAL_US
    return tables


def _update_engagement(students: Students, day: int, rng: np.random.Generator) -> None:
    """Apply the decay and the drift of `day`. Some users leave, especially those with a low engagement."""
    enrolled_mask = students.signup_day <= day
    students.engagement += enrolled_mask * rng.normal(-students.decay_rate, 0.1)
    departure_log_odds = -4.2 - 0.6 * students.engagement - students.is_subscribed
    students.has_left |= enrolled_mask & sample_bernoulli(departure_log_odds, rng)


def _make_events(event_name: str, user_mask: np.ndarray, times_us: np.ndarray, **columns: np.ndarray) -> pl.DataFrame:
    """Return an event for each user in `user_mask`. `times_us` and `columns` have an element for every user."""
    user_indices = np.flatnonzero(user_mask)
    selected_columns = {name: values[user_indices] for name, values in columns.items()}
    events = pl.DataFrame({"user": user_indices, "time": times_us[user_indices], **selected_columns})
    return events.insert_column(2, pl.repeat(event_name, len(events), eager=True).alias("event"))
