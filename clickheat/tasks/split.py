"""Split a label table into train, validation and test, by default so that no label depends on a later period."""

import hashlib
from collections.abc import Sequence

import numpy as np
import polars as pl

from clickheat.core.durations import DAY
from clickheat.core.errors import ClickheatError
from clickheat.core.objectives import find_positives
from clickheat.core.progress import log
from clickheat.data.timeline.factorization import factorize
from clickheat.data.timeline.timeline import NEVER
from clickheat.tasks.label_task import LabelTask
from clickheat.tasks.task import Task

HELD_OUT_FRACTION = 0.15  # of all moments, in each held-out period
MIN_CONVERSIONS = {"train": 10, "validation": 3, "test": 3}  # counted by the task's `outcome_key`
PERIODS = ("train", "validation", "test", "unused")  # an unused moment's `label_time` is in the next period


def assign_splits(moments: pl.DataFrame, task: Task, with_test_split: bool, test_from: int | None) -> pl.DataFrame:
    """Return `moments` with a `split` column: the user's own, or else one by time.

    A user's labels are split by user if they have too few distinct times to give each period some.
    """
    if task.has_given_split:
        if test_from:
            raise ClickheatError("The --labels table has a split column, so --test-from cannot apply. Remove one.")
        return _complete_given_split(moments.cast({"split": pl.Enum(PERIODS)}))
    moments = split_by_time(moments, with_test_split, test_from)
    held_out_periods = PERIODS[1:3] if with_test_split and not test_from else PERIODS[1:2]
    periods = ("train", *held_out_periods)
    if task.is_conversion or set(periods) <= set(moments["split"].unique()):
        return moments
    delayed_moments = split_by_time(moments, with_test_split, test_from, delay_boundaries=True)
    if task.labeled_user_ids is None or all(
        _count_rarer_outcomes(delayed_moments, "user", period) >= MIN_CONVERSIONS[period] for period in periods
    ):
        return delayed_moments
    log.info("The labels have too few distinct times for a split by time, so they are split by user.")
    is_test = pl.col("time").to_physical() >= (test_from or NEVER)
    reaches_test = pl.col("label_time").to_physical() >= (test_from or NEVER)
    split = pl.when(is_test).then(pl.lit("test")).when(reaches_test).then(pl.lit("unused")).otherwise(pl.lit("train"))
    return _hold_out_users(moments.with_columns(split=split.cast(pl.Enum(PERIODS))), held_out_periods)


def find_split_method(moments: pl.DataFrame, task: Task, period: str) -> str:
    """Return how `assign_splits` separated the `moments` of `period` from the training ones: given, time or user."""
    labels = task.labels if isinstance(task, LabelTask) and task.has_given_split else None
    if task.has_edited_split or (labels is not None and (labels["split"] == period).any()):
        return "given"
    training_end = pl.col("time").filter(pl.col("split") == "train").max()
    period_start = pl.col("time").filter(pl.col("split") == period).min()
    return "time" if moments.select(training_end < period_start).item() else "user"


def _complete_given_split(moments: pl.DataFrame) -> pl.DataFrame:
    """Add a validation split if there is none, and drop the labels that reach into a period that follows their own."""
    split = pl.col("split")
    for earlier_period, later_period in (("train", "validation"), ("train", "test"), ("validation", "test")):
        is_earlier = split == earlier_period
        start_time = pl.col("time").filter(split == later_period).min()
        is_chronological = pl.col("time").filter(is_earlier).max() < start_time
        reaches_later_period = is_earlier & is_chronological & (pl.col("label_time") >= start_time)
        unused = pl.lit("unused", pl.Enum(PERIODS))
        moments = moments.with_columns(split=pl.when(reaches_later_period).then(unused).otherwise(split))
    return moments if (moments["split"] == "validation").any() else _hold_out_users(moments, ["validation"])


def _hold_out_users(moments: pl.DataFrame, periods: Sequence[str]) -> pl.DataFrame:
    """Move the training moments of HELD_OUT_FRACTION of the users to each of `periods`, by a hash of their ids."""
    user_ids, user_codes = factorize(moments["user"], sort=False)
    digests = b"".join(hashlib.blake2b(user_id.encode(), digest_size=4).digest() for user_id in user_ids.to_list())
    bucket = (np.frombuffer(digests, "<u4") / 2**32 // HELD_OUT_FRACTION).astype(int)
    period = pl.Series([*periods, "train"], dtype=pl.Enum(PERIODS)).gather(np.minimum(bucket, len(periods))[user_codes])
    return moments.with_columns(split=pl.when(pl.col("split") == "train").then(period).otherwise("split"))


def split_by_time(
    moments: pl.DataFrame,
    with_test_split: bool = True,
    test_from: int | None = None,
    validation_from: int | None = None,
    delay_boundaries: bool = False,
) -> pl.DataFrame:
    """Return `moments` with a `split` column.

    With neither `with_test_split` nor `test_from`, the validation period extends to the end of the data. With
    `delay_boundaries`, a period starts later than its quantile if an earlier period would otherwise be empty.
    """
    time = moments["time"].to_physical().to_numpy()
    label_time = moments["label_time"].to_physical().to_numpy()
    period_index = np.zeros(len(time), np.uint8)
    is_unassigned = np.ones(len(time), bool)
    min_start_times = _find_min_start_times(time, label_time) if delay_boundaries else {}

    def assign_period(period: str, fraction: float, start_time: int | None = None) -> None:
        """Assign the latest `fraction` of the unassigned moments, or those from `start_time` on, to `period`."""
        if not is_unassigned.any():
            return
        if not start_time:
            quantile_time = int(np.quantile(time[is_unassigned], 1 - fraction, method="lower"))
            start_time = max(quantile_time, min_start_times.get(period, quantile_time))
        period_index[is_unassigned & (time >= start_time)] = PERIODS.index(period)
        period_index[is_unassigned & (time < start_time) & (label_time >= start_time)] = PERIODS.index("unused")
        is_unassigned[label_time >= start_time] = False

    if with_test_split or test_from:
        assign_period("test", HELD_OUT_FRACTION, test_from)
        assign_period("validation", HELD_OUT_FRACTION / (1 - HELD_OUT_FRACTION), validation_from)
    else:
        assign_period("validation", HELD_OUT_FRACTION)
    return moments.with_columns(split=pl.Series(PERIODS, dtype=pl.Enum(PERIODS)).gather(period_index))


def _find_min_start_times(time: np.ndarray, label_time: np.ndarray) -> dict[str, int]:
    """Return the earliest start of each held-out period that leaves a moment in every earlier one, if there is any."""
    start_times = {}
    remaining_mask = np.ones(len(time), bool)
    for period in ("validation", "test"):
        remaining_mask &= time > label_time[remaining_mask].min(initial=NEVER)
        if remaining_mask.any():
            start_times[period] = int(time[remaining_mask].min())
    return start_times


def find_period_start_times(moments: pl.DataFrame) -> dict[str, int]:
    """Return the time of the first of `moments` in each period that has any."""
    return dict(moments.group_by("split").agg(pl.col("time").to_physical().min()).rows())


def check_split(moments: pl.DataFrame, task: Task, duration: int, with_test_split: bool = True) -> None:
    """Refuse a split in which a period is too small to fit or evaluate a model. `duration` is that of the data."""
    periods = ("train", "validation", "test") if with_test_split else ("train", "validation")
    task.check_duration(duration, len(periods))
    if not task.is_conversion:
        if len(moments) and not set(periods) <= set(moments["split"].unique()):
            task.check_duration(_measure_labeled_duration(moments), len(periods))
        _check_outcomes(moments, task, [period for period in periods if period != "test" or not task.has_given_split])
        return
    for period in periods:
        period_moments = moments.filter(pl.col("split") == period)
        conversion_count = period_moments.filter("label")[task.outcome_key].n_unique()
        if conversion_count < MIN_CONVERSIONS[period]:
            raise ClickheatError(
                f"Too few conversions or days to split by time: the events cover {duration / DAY:.1f} days, and the "
                f"{period} period has {conversion_count} conversions where {MIN_CONVERSIONS[period]} are needed. "
                "Export a longer period or more users, move --test-from, or name a more frequent event with "
                "--conversion."
            )
        if period_moments["label"].all():
            raise ClickheatError(
                f"Every moment of the {period} period converts, so the labels have only one class. Export the "
                "users who did not convert too, or name a rarer event with --conversion."
            )


def _measure_labeled_duration(moments: pl.DataFrame) -> int:
    """Return the duration from the day before the first of `moments` to the last `label_time`, without partial days."""
    span = pl.col("label_time").to_physical().max() - pl.col("time").to_physical().min()
    return int(moments.select(span).item()) + DAY


def check_label_count(label_count: int, task: Task) -> None:
    """Refuse a `task` that has no labeled moment."""
    if not label_count:
        raise ClickheatError(
            f"No moment has a label for {task.outcome_description}. Change the --target, or lengthen the --lookback."
        )


def _check_outcomes(moments: pl.DataFrame, task: Task, periods: Sequence[str]) -> None:
    """Refuse labels that are all equal, or that vary among too few users in one of `periods`."""
    check_label_count(len(moments), task)
    if moments["label"].n_unique() == 1:
        kind = "only one class" if moments["label"].dtype == pl.Boolean else "only one value"
        raise ClickheatError(
            f"The labels have {kind}: all {len(moments):,} are {moments['label'][0]}. A model needs users with "
            "different outcomes. Check the labels, or the target and its --horizon."
        )
    for period in periods:
        user_count = _count_rarer_outcomes(moments, task.outcome_key, period)
        if user_count < MIN_CONVERSIONS[period]:
            moment_count = (moments["split"] == period).sum()
            raise ClickheatError(
                f"Too few labels to train on: the {period} split has {moment_count:,}, and only {user_count} "
                f"users there have the rarer outcome, where {MIN_CONVERSIONS[period]} are needed. Give a longer period "
                "or more users, or change the split or the --horizon."
            )


def _count_rarer_outcomes(moments: pl.DataFrame, user_column: str, period: str) -> int:
    """Return the number of users who have the rarer outcome in `period`."""
    period_moments = moments.select("label", user_column).filter(moments["split"] == period)
    positive_mask = find_positives(period_moments["label"].to_numpy())
    return min(period_moments[user_column].filter(mask).n_unique() for mask in (positive_mask, ~positive_mask))
