"""Find the user ids that stand for a robot or for many people. Training and `evaluate` exclude their moments."""

from collections.abc import Sequence
from dataclasses import dataclass
from heapq import nlargest
from typing import NamedTuple, Self

import numpy as np
import polars as pl

from clickheat.data.ingest.events import Events
from clickheat.data.ingest.privacy import quote_value
from clickheat.data.validation import thresholds
from clickheat.data.validation.interface import TaskRequirements


class UserVolume(NamedTuple):
    """The number of events of one user."""

    event_count: int
    user_id: str


@dataclass(frozen=True)
class UserVolumes:
    """The distribution of the events over the users of one shard, or of several."""

    top_users: list[UserVolume]  # those with the most events, in descending order
    user_count: int
    event_count: int

    @classmethod
    def from_event_counts(cls, user_ids: pl.Series, event_counts: np.ndarray) -> Self:
        """Summarize `event_counts`, which has an entry for each of `user_ids`."""
        user_indices = np.flatnonzero(event_counts >= thresholds.MIN_SHARED_ID_EVENT_COUNT)
        volumes = map(UserVolume, event_counts[user_indices].tolist(), user_ids.gather(user_indices), strict=True)
        return cls(nlargest(thresholds.MAX_SHARED_ID_CANDIDATES, volumes), len(user_ids), int(event_counts.sum()))

    @classmethod
    def from_events(cls, events: Events) -> Self:
        """Count the `events` of each user."""
        counts = events.table["user"].value_counts()
        return cls.from_event_counts(counts["user"], counts["count"].to_numpy())

    @classmethod
    def from_shard_volumes(cls, shard_volumes: Sequence[Self]) -> Self:
        """Add up the `shard_volumes` of disjoint sets of users."""
        top_users = (user for volumes in shard_volumes for user in volumes.top_users)
        return cls(
            top_users=nlargest(thresholds.MAX_SHARED_ID_CANDIDATES, top_users),
            user_count=sum(volumes.user_count for volumes in shard_volumes),
            event_count=sum(volumes.event_count for volumes in shard_volumes),
        )

    def find_shared_ids(self, task: TaskRequirements) -> list[UserVolume]:
        """Return the users with far more events than one person could produce."""
        if "shared_ids" in task.skipped_checks:
            return []
        candidates = [user for user in self.top_users if self._has_large_fraction(user.event_count, task)]
        other_user_count = self.user_count - len(candidates)
        if other_user_count < thresholds.MIN_CASES_FOR_ERROR:
            return []
        other_event_count = self.event_count - sum(user.event_count for user in candidates)
        min_event_count = thresholds.MIN_SHARED_ID_FACTOR * other_event_count / other_user_count
        return [user for user in candidates if user.event_count >= min_event_count]

    def describe_shared_id(self, user: UserVolume) -> str:
        """Return the warning about `user`, an entry of `find_shared_ids`."""
        return (
            f"One id, {quote_value(user.user_id)}, has {user.event_count / self.event_count:.0%} of the events "
            f"({user.event_count:,}), which suggests a robot or a placeholder id. Its moments are excluded from "
            "training and evaluation."
        )

    def _has_large_fraction(self, event_count: int, task: TaskRequirements) -> bool:
        # An outcome task has at most a moment per user and day, so a very active customer does not dominate it.
        if task.is_conversion and event_count >= thresholds.LARGE_SHARED_ID_EVENT_COUNT:
            return event_count >= thresholds.MIN_LARGE_SHARED_ID_FRACTION * self.event_count
        return event_count >= thresholds.MIN_SHARED_ID_FRACTION * self.event_count
