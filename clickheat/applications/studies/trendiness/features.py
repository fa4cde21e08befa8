"""The features of a session as of a click: the control features, and the trendiness measures of its items."""

from datetime import date

import holidays
import numpy as np
import polars as pl

from clickheat.applications.studies.trendiness.items import MEASURE_COLUMNS, WINDOW_LENGTHS, ItemTrends
from clickheat.core.durations import SECOND
from clickheat.core.errors import ClickheatError
from clickheat.core.kernels import compile_kernel
from clickheat.data.timeline.days import to_local_day
from clickheat.data.timeline.timeline import NEVER, Timeline

CONTROL_FEATURES = ("month", "weekday", "holiday", "dwell", "clicks")

# The measures that each feature set adds to CONTROL_FEATURES.
FEATURE_SETS = {
    "control": (),
    "CT": ("ct",),
    "MBT": ("mbt",),
    "POP": ("pop",),
    "CT-POP": ("ct", "pop"),
    "MBT-POP": ("mbt", "pop"),
}


def get_feature_columns(feature_set: str, window_length: int) -> tuple[str, ...]:
    """Return the column names of `feature_set` for a window of `window_length` days.

    >>> get_feature_columns("MBT-POP", 2)[-3:]
    ('clicks', 'mbt_2', 'pop_2')
    """
    measure_columns = [f"{measure}_{window_length}" for measure in FEATURE_SETS[feature_set]]
    return (*CONTROL_FEATURES, *measure_columns)


def load_holiday_calendar(country: str | None) -> holidays.HolidayBase:
    """Return the public holidays of `country`, such as "DE" or "DE-BY". The calendar is empty if it is None."""
    if country is None:
        return holidays.HolidayBase()
    country_code, _, subdivision = country.strip().upper().partition("-")
    try:
        return holidays.country_holidays(country_code, subdiv=subdivision or None)
    except NotImplementedError:
        raise ClickheatError(
            f"No holiday calendar exists for --country {country!r}. Pass an ISO 3166 code such as US, DE or DE-BY."
        ) from None


def compute_no_prior_purchase_mask(timeline: Timeline) -> np.ndarray:
    """Return the mask of the sessions whose user has no purchase in an earlier session of `timeline`."""
    sessions = timeline.sessions
    conversion_mask = sessions.purchase_time != NEVER
    prior_conversion_counts = np.cumsum(conversion_mask) - conversion_mask  # cumulative across users
    user_indices = timeline.user_index[sessions.first_event]
    first_session_indices = sessions.index_by_event[timeline.user_offsets[user_indices]]
    return prior_conversion_counts == prior_conversion_counts[first_session_indices]


def add_features(
    timeline: Timeline, moments: pl.DataFrame, trends: ItemTrends, calendar: holidays.HolidayBase
) -> pl.DataFrame:
    """Add the columns of all feature sets and windows to the click `moments`.

    A measure is the maximum over the session's items up to the moment, or 0 if none of them has a value. Its window
    ends before the day on which the session starts.
    """
    sessions = timeline.sessions
    moment_times = moments["time"].to_physical().to_numpy()
    session_indices = moments["session"].to_numpy()
    session_start_times = timeline.time[sessions.first_event]
    session_days = to_local_day(session_start_times, timeline.timezone)

    dates = pl.Series(session_days[session_indices]).cast(pl.Date)
    holiday_dates: list[date] = [session_date for session_date in dates.unique() if session_date in calendar]
    features = {
        "month": dates.dt.month(),
        "weekday": dates.dt.weekday(),
        "holiday": dates.is_in(holiday_dates),
        "dwell": pl.Series((moment_times - session_start_times[session_indices]) / SECOND),
        "clicks": moments["step"] + 1,
    }

    event_indices = np.flatnonzero(np.isin(sessions.index_by_event, session_indices, kind="table"))
    item_codes = timeline.item_code[event_indices]
    event_session_indices = sessions.index_by_event[event_indices]
    event_days = session_days[event_session_indices]
    moment_windows = timeline.locate_windows(moments["user_index"].to_numpy(), moment_times, 1)
    last_event_indices = np.searchsorted(event_indices, moment_windows.end - 1)  # relative to `event_indices`
    for window_length in WINDOW_LENGTHS:
        measures = trends.compute_measures(item_codes, event_days, window_length)
        for measure in measures.select(MEASURE_COLUMNS).cast(pl.Float32):
            event_values = np.where(item_codes < 0, np.nan, measure.to_numpy())
            running_maxima = _accumulate_session_maxima(event_values, event_session_indices)
            features[f"{measure.name}_{window_length}"] = pl.Series(np.nan_to_num(running_maxima[last_event_indices]))
    return moments.with_columns(**features)


@compile_kernel()
def _accumulate_session_maxima(values: np.ndarray, session_indices: np.ndarray) -> np.ndarray:
    """Overwrite `values` with their running maximum within each session, ignoring NaN, and return them."""
    for event_index in range(1, len(values)):
        if session_indices[event_index] == session_indices[event_index - 1]:
            values[event_index] = np.fmax(values[event_index], values[event_index - 1])
    return values
