"""The indicators of an outcome task, which assume no event names, no sessions and no time scale.

Each quantity is compared with every threshold of a geometric series, and the selection keeps the most distinctive one.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from clickheat.applications.segments.indicators import Indicator, iter_attribute_indicators
from clickheat.applications.segments.window_events import WindowEvents
from clickheat.core.durations import DAY, HOUR
from clickheat.data.timeline.days import to_local_day
from clickheat.data.timeline.timeline import MAX_VALUE
from clickheat.dataset.examples import Examples

THRESHOLDS = [factor * 10**exponent for exponent in range(8) for factor in (1, 2, 5)]
AGE_THRESHOLDS_US = {
    "hour": HOUR,
    "day": DAY,
    **{f"{day_count} days": day_count * DAY for day_count in (3, 7, 14, 30, 60, 90, 180, 365)},
}


def iter_activity_indicators(examples: Examples) -> Iterator[Indicator]:
    """Yield the indicators of `examples`, which has one moment per user and an event before each."""
    history_us = examples.encoder.fine_renderer.layout.history_us
    windows = examples.timeline.locate_windows(examples.windows.user_index, examples.windows.cutoff_time, history_us)
    examples = replace(examples, windows=windows)  # unlike a model's windows, these have no limit on the event count
    events = WindowEvents.from_examples(examples, is_daily=True)
    yield from _iter_volume_indicators(examples, events)
    yield from _iter_age_indicators(examples)
    yield from _iter_row_indicators(examples, events)
    yield from iter_attribute_indicators(examples)


def _iter_volume_indicators(examples: Examples, events: WindowEvents) -> Iterator[Indicator]:
    """Yield indicators of each user's number of active days, number of events and total value."""
    timeline = examples.timeline
    days = to_local_day(timeline.time[events.event_index], timeline.timezone)
    day_start_mask = (np.diff(days, prepend=0) != 0) | (np.diff(events.example_index, prepend=-1) != 0)
    yield from _iter_count_indicators(events.count_events(day_start_mask), "active day")
    yield from _iter_count_indicators(events.sum_values(timeline.multiplicity[events.event_index]), "event")

    values = timeline.value[events.event_index]
    total_values = events.sum_values(np.where(np.abs(values) < MAX_VALUE, values, 0))
    for threshold in reversed(THRESHOLDS):  # of equally distinctive indicators, the first is selected
        yield Indicator(f"a total value of over {threshold:,}", total_values > threshold, "value")


def _iter_count_indicators(counts: np.ndarray, noun: str) -> Iterator[Indicator]:
    yield Indicator(f"one {noun}", counts == 1, "volume")
    yield Indicator(f"several {noun}s", counts > 1, "volume")
    for threshold in THRESHOLDS[1:]:
        yield Indicator(f"at most {threshold:,} {noun}s", counts <= threshold, "volume")
        yield Indicator(f"over {threshold:,} {noun}s", counts > threshold, "volume")


def _iter_age_indicators(examples: Examples) -> Iterator[Indicator]:
    """Yield indicators of the ages of each user's last event and of their first one in the timeline.

    An indicator of the first age has the dimension of the one of the last age that implies it or is implied by it.
    """
    timeline = examples.timeline
    windows = examples.windows
    last_age_us = windows.cutoff_time - timeline.time[windows.end - 1]
    first_age_us = windows.cutoff_time - timeline.time[timeline.user_offsets[windows.user_index]]
    for period, age_us in AGE_THRESHOLDS_US.items():
        if age_us >= examples.encoder.fine_renderer.layout.bin_edges[1]:
            yield Indicator(f"an event in the last {period}", last_age_us < age_us, "recent")
            yield Indicator(f"no event in the last {period}", last_age_us >= age_us, "old")
            yield Indicator(f"a first event in the last {period}", first_age_us < age_us, "recent")
            yield Indicator(f"a first event before the last {period}", first_age_us >= age_us, "old")


def _iter_row_indicators(examples: Examples, events: WindowEvents) -> Iterator[Indicator]:
    """Yield, for each event row and item row of the heatmap, whether it occurs, and whether it is the last event."""
    heatmap_rows = examples.encoder.renderer.rows
    row_labels = [f"“{name}”" for name in heatmap_rows.event_names]
    row_labels += [f"item “{name}”" for name in heatmap_rows.page_names]
    event_rows = examples.history.event_row[events.event_index]
    page_rows = examples.history.page_row[events.event_index]
    for row_index, label in enumerate(row_labels):
        row_mask = (event_rows == row_index) | (page_rows == row_index)
        user_mask = events.has_event(row_mask)
        yield Indicator(label, user_mask, label)
        yield Indicator(f"no {label}", ~user_mask, label)
        if examples.encoder.task.is_asked_at_events:
            yield Indicator(f"{label} as the last event", events.has_event(row_mask & (events.age_us == 0)), label)
