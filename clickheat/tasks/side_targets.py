"""Summarize the events between each moment and its `label_time`, from which a task selects its side targets.

Side targets are auxiliary labels for networks. They give a training signal at every moment, although few convert.
"""

from typing import NamedTuple

import numpy as np

from clickheat.core.kernels import compile_kernel
from clickheat.data.timeline.timeline import CART, PURCHASE, MomentWindows

EVENT_COUNT_THRESHOLDS = (1, 3, 8, 20)
MAX_FUTURE_EVENTS = 200
MAX_COUNTED_FUTURE_EVENTS = 2000


class SideTargetInput(NamedTuple):
    """Labeled moments, and the arrays of their timeline."""

    windows: MomentWindows
    label_time: np.ndarray  # one entry per moment
    user_offsets: np.ndarray
    time: np.ndarray  # this and the following arrays have one entry per event
    role_code: np.ndarray
    value: np.ndarray
    multiplicity: np.ndarray
    event_row: np.ndarray  # the heatmap row that counts the event, or -1
    page_row: np.ndarray  # the heatmap row that counts its page, or -1
    row_count: int  # the number of heatmap rows that count events or pages


class FutureEvents(NamedTuple):
    """What happens after each moment, up to its `label_time`."""

    has_row: np.ndarray  # (moments, rows): whether an event of this heatmap row occurs
    has_event_count: np.ndarray  # (moments, EVENT_COUNT_THRESHOLDS): whether at least this many events occur
    has_purchase: np.ndarray  # (moments, deadlines): whether a purchase occurs by this deadline
    has_event: np.ndarray  # (moments, deadlines): whether any event occurs by this deadline
    has_cart: np.ndarray  # (moments,)
    spend: np.ndarray  # (moments,)


@compile_kernel()
def summarize_future_events(inputs: SideTargetInput, deadlines: tuple[int, ...], max_gap: int) -> FutureEvents:
    """Summarize each moment's future events, up to the first pause longer than `max_gap`.

    `deadlines` are durations from the moment.
    """
    moment_count = len(inputs.label_time)
    has_row = np.zeros((moment_count, inputs.row_count), np.bool_)
    has_event_count = np.zeros((moment_count, len(EVENT_COUNT_THRESHOLDS)), np.bool_)
    has_purchase = np.zeros((moment_count, len(deadlines)), np.bool_)
    has_event = np.zeros((moment_count, len(deadlines)), np.bool_)
    has_cart = np.zeros(moment_count, np.bool_)
    spend = np.zeros(moment_count, np.float32)

    for moment_index in range(moment_count):
        first_event = inputs.windows.end[moment_index]
        user_end = inputs.user_offsets[inputs.windows.user_index[moment_index] + 1]
        event_count = 0
        for event_index in range(first_event, min(user_end, first_event + MAX_FUTURE_EVENTS)):
            event_time = inputs.time[event_index]
            if event_time > inputs.label_time[moment_index] or event_time - inputs.time[event_index - 1] > max_gap:
                break
            event_count += 1
            is_purchase = inputs.role_code[event_index] == PURCHASE
            for row in (inputs.event_row[event_index], inputs.page_row[event_index]):
                if row >= 0:
                    has_row[moment_index, row] = True
            for deadline_index, deadline in enumerate(deadlines):
                if event_time - inputs.windows.cutoff_time[moment_index] <= deadline:
                    has_event[moment_index, deadline_index] = True
                    has_purchase[moment_index, deadline_index] |= is_purchase
            has_cart[moment_index] |= inputs.role_code[event_index] == CART
            if is_purchase and inputs.value[event_index] > 0:
                spend[moment_index] += inputs.value[event_index]
        for threshold_index, threshold in enumerate(EVENT_COUNT_THRESHOLDS):
            has_event_count[moment_index, threshold_index] = event_count >= threshold
    return FutureEvents(has_row, has_event_count, has_purchase, has_event, has_cart, spend)


@compile_kernel()
def count_future_events(inputs: SideTargetInput) -> np.ndarray:
    """Return each moment's number of future events in each heatmap row, and then in total, as float32."""
    counts = np.zeros((len(inputs.label_time), inputs.row_count + 1), np.float32)
    for moment_index in range(len(counts)):
        first_event = inputs.windows.end[moment_index]
        user_end = inputs.user_offsets[inputs.windows.user_index[moment_index] + 1]
        for event_index in range(first_event, min(user_end, first_event + MAX_COUNTED_FUTURE_EVENTS)):
            if inputs.time[event_index] > inputs.label_time[moment_index]:
                break
            counts[moment_index, -1] += inputs.multiplicity[event_index]
            for row in (inputs.event_row[event_index], inputs.page_row[event_index]):
                if row >= 0:
                    counts[moment_index, row] += inputs.multiplicity[event_index]
    return counts
