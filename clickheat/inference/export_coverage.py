"""Refuse an export that lacks the events which determine the users whom an outcome task covers."""

import numpy as np

from clickheat.core.check_names import append_check_name
from clickheat.core.durations import DAY, format_duration
from clickheat.core.errors import ClickheatError
from clickheat.data.shards.shards import Shards
from clickheat.data.timeline.days import DAYS_PER_WEEK, TimeInterval, format_intervals, get_day_start, to_datetime
from clickheat.data.validation.gaps import trim_sparse_days
from clickheat.inference.storage import StoredRun

MAX_MISSING_FRACTION = 0.1  # of the lookback
CHECK_NAME = "short_history"


def check_lookback_is_covered(
    run: StoredRun, shards: Shards, event_gaps: list[TimeInterval], cutoff_time_us: int
) -> None:
    """Raise ClickheatError if `shards` starts or has a long gap within the lookback of `cutoff_time_us`."""
    _check_gaps(run, event_gaps, cutoff_time_us)
    if cutoff_time_us >= find_earliest_moment_time(run, shards):
        return
    lookback = format_duration(run.task.max_event_age)
    message = (
        f"The events start at {to_datetime(_get_export_start(shards)):%Y-%m-%d %H:%M} UTC, but the run covers the "
        f"users with an event in the {lookback} before {to_datetime(cutoff_time_us):%Y-%m-%d %H:%M} UTC, so the "
        "audience would omit those who have been inactive longest. Pass the earlier events too."
    )
    raise ClickheatError(append_check_name(message, CHECK_NAME))


def find_earliest_moment_time(run: StoredRun, shards: Shards) -> int:
    """Return the time from which `shards` covers a moment's lookback, or 0 if it has all that training had."""
    if run.task.is_asked_at_events or _is_start_accepted(run, shards):
        return 0
    training_duration_us = run.period[1] - _get_training_start(run)
    lookback_us = min(run.task.max_event_age, training_duration_us)  # an inferred lookback can exceed the data
    return _get_export_start(shards) + lookback_us - _get_max_missing_duration(lookback_us)


def check_eligibility_is_known(run: StoredRun, shards: Shards) -> None:
    """Raise ClickheatError if the task excludes users by an earlier event, which `shards` may not contain."""
    earlier_event = run.task.ineligibility_description
    if earlier_event is None:
        return
    run.task.check_events(shards.metadata)
    if _is_start_accepted(run, shards):
        return
    message = (
        f"The events start on {to_datetime(_get_export_start(shards)):%Y-%m-%d}, and the training events on "
        f"{to_datetime(_get_training_start(run) + DAY // 2):%Y-%m-%d}, so users with {earlier_event} in between would "
        "be treated as if they had none. Pass the events since the start of training. If the export has every such "
        "earlier event, override this check."
    )
    raise ClickheatError(append_check_name(message, CHECK_NAME))


def _check_gaps(run: StoredRun, event_gaps: list[TimeInterval], cutoff_time_us: int) -> None:
    if run.task.is_asked_at_events:
        return
    lookback_us = run.task.max_event_age
    for gap in event_gaps:
        overlap_us = min(gap.end, cutoff_time_us) - max(gap.start, cutoff_time_us - lookback_us)
        if overlap_us > _get_max_missing_duration(lookback_us):
            message = (
                f"The export lacks the events of {format_intervals([gap])}, within the lookback of "
                f"{format_duration(lookback_us)}, so active users would look inactive. Add the missing events. If "
                "there was no activity then, as on a public holiday, override this check."
            )
            raise ClickheatError(append_check_name(message, "event_gaps"))


def _get_max_missing_duration(lookback_us: int) -> int:
    return max(DAY, round(MAX_MISSING_FRACTION * lookback_us))


def _is_start_accepted(run: StoredRun, shards: Shards) -> bool:
    """Return whether `shards` starts no later than the training events, or the user overrides the check."""
    if CHECK_NAME in shards.metadata.validation.ignored_checks:
        return True
    training_start_us = _get_training_start(run)
    # The first days of a growing log become sparse relative to its later ones, so any event on them is sufficient.
    has_first_days = (shards.daily_volume["first"] - training_start_us).is_between(-DAY, 2 * DAY).any()
    return has_first_days or _get_export_start(shards) <= training_start_us


def _get_export_start(shards: Shards) -> int:
    return int(trim_sparse_days(shards.daily_volume)["first"][0])


def _get_training_start(run: StoredRun) -> int:
    """Return the start of the first day of the training events, without the isolated days of wrong clocks."""
    days = np.sort(run.item_stats.counts.session_counts["day"].to_numpy()).astype(np.int64)
    segment_start_days = days[np.append(True, np.diff(days) > DAYS_PER_WEEK)]
    first_day = segment_start_days[segment_start_days <= run.item_stats.active_days[0]][-1:]
    return int(get_day_start(first_day, run.timezone)[0])
