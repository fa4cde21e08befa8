"""The events of a timeline as the arrays that the compiled kernels read."""

from typing import NamedTuple

import numpy as np

from clickheat.core.kernels import compile_kernel
from clickheat.data.timeline.timeline import STATISTICS_KEYS, Timeline

# The columns of `EventHistory.previous_index`.
ITEM_KEY = STATISTICS_KEYS.index("item")
CATEGORY_KEY = STATISTICS_KEYS.index("category")
# Its sentinel values.
FIRST_OCCURRENCE = -1  # no earlier event has the same id
NO_ID = -2  # the event has no item, or no category


class EventHistory(NamedTuple):
    """Events sorted by user and time. Every array except `user_offsets` has one entry per event."""

    user_offsets: np.ndarray
    time: np.ndarray
    event_row: np.ndarray  # the heatmap row that counts the event's name, or -1
    page_row: np.ndarray  # the heatmap row that counts the event's page, or -1
    role_code: np.ndarray
    value: np.ndarray
    multiplicity: np.ndarray
    previous_index: np.ndarray  # (events, STATISTICS_KEYS); see `find_previous_occurrences`
    signals: np.ndarray  # (events, signals)
    measures: np.ndarray  # (events, measures)


def find_previous_occurrences(timeline: Timeline) -> np.ndarray:
    """Return, for each event, the indices of the previous event with the same item and with the same category.

    The previous event may belong to another user, so callers compare its index with the start of their window.
    """
    previous_index = np.full((len(timeline.time), len(STATISTICS_KEYS)), NO_ID, np.int32)
    for key_index, key in enumerate(STATISTICS_KEYS):
        ids, id_codes = timeline.get_ids_and_codes(key)
        _link_occurrences(id_codes, len(ids), previous_index, key_index)
    return previous_index


@compile_kernel()
def _link_occurrences(id_codes: np.ndarray, id_count: int, previous_index: np.ndarray, key_index: int) -> None:
    latest_index = np.full(id_count, FIRST_OCCURRENCE, np.int32)
    for event_index, id_code in enumerate(id_codes):
        if id_code >= 0:
            previous_index[event_index, key_index] = latest_index[id_code]
            latest_index[id_code] = event_index
