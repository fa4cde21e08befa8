"""The indicators of a conversion task, which describe a user's last session in a shop."""

from collections.abc import Iterator

import numpy as np

from clickheat.applications.segments.indicators import Indicator, iter_attribute_indicators
from clickheat.applications.segments.window_events import WindowEvents
from clickheat.core.durations import DAY, HOUR, MINUTE
from clickheat.data.timeline.days import to_local_time
from clickheat.dataset.examples import Examples
from clickheat.heatmap.signals import list_signal_names

SIGNAL_SAMPLE_SIZE = 30_000  # events from which the terciles of an item signal are estimated
HOURS_PER_BIN = 6


def iter_conversion_indicators(examples: Examples, is_daily: bool) -> Iterator[Indicator]:
    """Yield the indicators of `examples`, which has one moment per user. See `WindowEvents` for `is_daily`."""
    events = WindowEvents.from_examples(examples, is_daily)
    yield from _iter_event_indicators(examples, events)
    yield from _iter_session_indicators(examples, events)
    yield from _iter_recency_indicators(events, is_daily)
    yield from _iter_hour_indicators(examples, is_daily)
    yield from _iter_item_indicators(examples)
    yield from iter_attribute_indicators(examples)


def _iter_event_indicators(examples: Examples, events: WindowEvents) -> Iterator[Indicator]:
    """Yield, for each event row and page row of the heatmap, whether it occurs in the last or an earlier session."""
    heatmap_rows = examples.encoder.renderer.rows
    row_labels = [f"“{name}”" for name in heatmap_rows.event_names]
    row_labels += [f"the page “{name}”" for name in heatmap_rows.page_names]
    event_rows = examples.history.event_row[events.event_index]
    page_rows = examples.history.page_row[events.event_index]
    for row_index, label in enumerate(row_labels):
        row_mask = (event_rows == row_index) | (page_rows == row_index)
        yield Indicator(f"{label} in the last visit", events.has_event(row_mask & events.last_session_mask))
        yield Indicator(f"{label} in an earlier visit", events.has_event(row_mask & ~events.last_session_mask))


def _iter_session_indicators(examples: Examples, events: WindowEvents) -> Iterator[Indicator]:
    """Yield indicators of the last session's click count and duration, and of whether there is an earlier session."""
    last_session_mask = events.last_session_mask
    click_counts = events.count_events(last_session_mask & examples.timeline.click_start_mask[events.event_index])
    yield Indicator("a single click in the last visit", click_counts == 1)
    yield Indicator("2 to 5 clicks in the last visit", (click_counts >= 2) & (click_counts <= 5))
    yield Indicator("over 5 clicks in the last visit", click_counts > 5)
    yield Indicator("over 20 clicks in the last visit", click_counts > 20)

    elapsed_us = events.time_to_last_event_us
    yield Indicator("a last visit of over 5 minutes", events.has_event(last_session_mask & (elapsed_us > 5 * MINUTE)))
    yield Indicator("a last visit of under a minute", ~events.has_event(last_session_mask & (elapsed_us >= MINUTE)))

    returning_mask = events.has_event(~last_session_mask)
    history_days = examples.encoder.fine_renderer.layout.history_us // DAY
    yield Indicator("an earlier visit", returning_mask)
    yield Indicator(f"no earlier visit in {history_days} days", ~returning_mask)


def _iter_recency_indicators(events: WindowEvents, is_daily: bool) -> Iterator[Indicator]:
    if is_daily:
        yield Indicator("a visit in the last day", events.has_event(events.age_us < DAY))
        yield Indicator("a visit in the last 3 days", events.has_event(events.age_us < 3 * DAY))
        yield Indicator("no visit in the last 3 days", ~events.has_event(events.age_us < 3 * DAY))
    else:
        yield Indicator(
            "another visit within a day", events.has_event(~events.last_session_mask & (events.age_us < DAY))
        )


def _iter_hour_indicators(examples: Examples, is_daily: bool) -> Iterator[Indicator]:
    """Yield indicators of the local time of day of each user's last click."""
    timezone = examples.timeline.timezone
    windows = examples.windows
    last_click_times = examples.timeline.time[windows.end - 1] if is_daily else windows.cutoff_time
    hours = to_local_time(last_click_times, timezone) % DAY // HOUR
    for start_hour in range(0, 24, HOURS_PER_BIN):
        end_hour = start_hour + HOURS_PER_BIN
        bin_mask = (hours >= start_hour) & (hours < end_hour)
        yield Indicator(f"a last click between {start_hour}:00 and {end_hour}:00 {timezone}", bin_mask)


def _iter_item_indicators(examples: Examples) -> Iterator[Indicator]:
    """Yield, for each item signal, whether its value at a user's last event is in the top or the bottom tercile."""
    signals = examples.history.signals  # (events, signals)
    stride = len(signals) // SIGNAL_SAMPLE_SIZE + 1
    last_event_indices = examples.windows.end - 1
    nonempty_mask = examples.windows.end > examples.windows.begin
    for signal_index, name in enumerate(list_signal_names(examples.encoder.renderer.rows.signal_keys)):
        sampled_values = signals[::stride, signal_index]
        positive_values = sampled_values[sampled_values > 0]
        lower_tercile, upper_tercile = np.quantile(positive_values, [1 / 3, 2 / 3]) if len(positive_values) else (0, 0)

        signal_key = name.split()[0]  # "item" or "category"
        _, id_codes = examples.timeline.get_ids_and_codes(signal_key)
        has_id = nonempty_mask & (id_codes[last_event_indices] >= 0)
        last_values = signals[last_event_indices, signal_index]
        top_mask = has_id & (last_values > upper_tercile)
        bottom_mask = has_id & (last_values < lower_tercile)
        yield Indicator(f"a last item in the top third for “{name}”", top_mask, dimension="item")
        yield Indicator(f"a last item in the bottom third for “{name}”", bottom_mask, dimension="item")
