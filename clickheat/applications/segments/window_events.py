"""The events in the history windows of some users, as flat arrays that can be aggregated per user."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from clickheat.dataset.examples import Examples


@dataclass(frozen=True)
class WindowEvents:
    """The events that a network reads for a set of users. Each array has one element per event."""

    user_count: int
    example_index: np.ndarray  # the row of the event's user in the examples
    event_index: np.ndarray  # the event's index in the timeline
    age_us: np.ndarray  # from the event to the user's cutoff time
    time_to_last_event_us: np.ndarray  # from the event to the last event in the window
    last_session_mask: np.ndarray

    @classmethod
    def from_examples(cls, examples: Examples, is_daily: bool) -> Self:
        """Flatten the windows of `examples`, which has one moment per user.

        `is_daily` means that the moments are at the end of the events, and not within each user's last session.
        """
        windows = examples.windows
        window_lengths = windows.end - windows.begin
        example_index = np.repeat(np.arange(len(examples)), window_lengths)
        index_shifts = windows.end - np.cumsum(window_lengths)
        event_index = np.arange(len(example_index)) + index_shifts[example_index]
        last_event_index = windows.end[example_index] - 1

        event_time = examples.timeline.time[event_index]
        last_event_time = examples.timeline.time[last_event_index]
        cutoff_time = windows.cutoff_time[example_index]
        session_index = examples.timeline.sessions.index_by_event
        last_session_mask = session_index[event_index] == session_index[last_event_index]
        if not is_daily:
            # If the last session starts with its purchase, the window contains none of that session's events.
            last_session_mask &= last_event_time == cutoff_time
        return cls(
            user_count=len(examples),
            example_index=example_index,
            event_index=event_index,
            age_us=cutoff_time - event_time,
            time_to_last_event_us=last_event_time - event_time,
            last_session_mask=last_session_mask,
        )

    def count_events(self, event_mask: np.ndarray) -> np.ndarray:
        """Return each user's number of events in `event_mask`."""
        return np.bincount(self.example_index[event_mask], minlength=self.user_count)

    def sum_values(self, values: np.ndarray) -> np.ndarray:
        """Return each user's sum of `values`, which has one element per event."""
        return np.bincount(self.example_index, values, self.user_count)

    def has_event(self, event_mask: np.ndarray) -> np.ndarray:
        """Return whether each user has an event in `event_mask`."""
        return self.count_events(event_mask) > 0
