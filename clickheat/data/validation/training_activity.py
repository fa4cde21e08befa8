"""The input of the training checks: a dataset's profile, and the defects that are detected in it."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from clickheat.data.ingest.roles import infer_role
from clickheat.data.shards.shards import Shards
from clickheat.data.timeline.event_names import find_closest_name
from clickheat.data.validation import thresholds
from clickheat.data.validation.activity import FUNNEL_STEPS, DailyActivity
from clickheat.data.validation.daily_visits import DailyVisits
from clickheat.data.validation.interface import InputActivity, TaskRequirements
from clickheat.data.validation.profile import DatasetProfile
from clickheat.data.validation.purchase_gaps import PurchaseGap, find_purchase_gaps
from clickheat.data.validation.shared_ids import UserVolume


@dataclass(frozen=True, kw_only=True)
class TrainingActivity(InputActivity):
    """The profile of all training events. Each defect is detected once, for both its check and its repair."""

    profile: DatasetProfile
    visits: DailyVisits | None = None  # under the names that training reads; only for a target that selects events

    @classmethod
    def from_profile(cls, profile: DatasetProfile, shards: Shards, task: TaskRequirements) -> Self:
        """Combine the metadata of `shards` with their `profile`."""
        metadata = shards.metadata
        purchase_mask = [metadata.roles.get(name) == "purchase" for name in metadata.event_names]
        purchase_count = int(profile.event_counts[purchase_mask].sum())
        return cls(
            task=task,
            metadata=metadata,
            daily_volume=shards.daily_volume,
            purchase_count=purchase_count,
            profile=profile,
        )

    @property
    def daily(self) -> DailyActivity:
        return self.profile.daily_activity

    @cached_property
    def regular(self) -> DailyActivity:
        """The activity on the regular days, in which gaps and stopped events are searched."""
        return self.daily.select_regular_days()

    @property
    def has_only_purchases(self) -> bool:
        """Whether the export is an order history, without any other event."""
        return self.purchase_count == self.event_count

    @cached_property
    def event_count_by_name(self) -> dict[str, int]:
        """The number of events with each name, in descending order."""
        counts = zip(self.metadata.event_names, self.profile.event_counts.tolist(), strict=True)
        return dict(sorted(counts, key=lambda entry: entry[1], reverse=True))

    @cached_property
    def shared_ids(self) -> list[UserVolume]:
        """The user ids with far more events than one person could produce."""
        return [] if self.ignores_check("shared_ids") else self.profile.user_volumes.find_shared_ids(self.task)

    @property
    def target_gaps(self) -> list[PurchaseGap]:
        """The periods that have visits but lack the events that the target counts."""
        return self.visits.target_gaps if self.visits else []

    @cached_property
    def conversion_counts(self) -> np.ndarray:
        """The converting sessions of each regular day, including those with an alias of the purchase event."""
        roles = self.metadata.roles
        counts = self.regular.conversion_counts.copy()
        for alias, name in self.aliases.items():
            if roles.get(name) == "purchase" and roles.get(alias) != "purchase":
                counts += self.regular.get_event_counts(alias)
        return counts

    @cached_property
    def purchase_gaps(self) -> list[PurchaseGap]:
        """The periods that have sessions but lack the purchases expected of them."""
        if self.ignores_check("purchase_gaps"):
            return []
        return find_purchase_gaps(self.regular, self.conversion_counts, self.metadata.timezone)

    @cached_property
    def stop_index_by_name(self) -> dict[str, int]:
        """For each event with a role that stops before the data ends, the index of its first missing regular day."""
        stop_indices = {}
        for name in filter(self._get_roles, self.metadata.event_names):
            stop_index = self.regular.find_stop_index(self.regular.get_event_counts(name))
            if stop_index is not None:
                stop_indices[name] = stop_index
        return stop_indices

    def find_successors(self, stopped_name: str, max_factor: float) -> list[str]:
        """Return the names that start when `stopped_name` stops, with a frequency within `max_factor` of its own."""
        stop_index = self.stop_index_by_name[stopped_name]
        preceding_count = self.regular.get_event_counts(stopped_name)[:stop_index].sum()
        expected_fraction = preceding_count / self.regular.session_counts[:stop_index].sum()
        candidates = [name for name in self.regular.event_names if name not in self.stop_index_by_name]
        return self.regular.find_successors(
            candidates, int(self.regular.days[stop_index]), expected_fraction, max_factor
        )

    @cached_property
    def aliases(self) -> dict[str, str]:
        """For each event with a role that was renamed, a mapping from one of its names to the one that models read."""
        if self.ignores_check("renamed_events"):
            return {}
        roles = self.metadata.roles
        # The name from which labels are computed must remain.
        label_names = [name for name, role in roles.items() if role == "purchase"]
        if self.task.stated_target:
            label_names = self.task.stated_target.select_names(self.metadata.event_names)
        aliases: dict[str, str] = {}
        for old_name in self.stop_index_by_name:
            new_name = self._find_new_name(old_name)
            if new_name is None or new_name in aliases:
                continue
            if new_name in label_names and old_name not in label_names:
                aliases[old_name] = new_name
            else:
                aliases[new_name] = old_name
        return aliases

    def _find_new_name(self, old_name: str) -> str | None:
        old_roles = self._get_roles(old_name)
        successors = self.find_successors(old_name, thresholds.MAX_CONFIRMED_SUCCESSOR_FACTOR)
        same_role_names = [name for name in successors if old_roles & self._get_roles(name)]
        if same_role_names:
            return find_closest_name(old_name, same_role_names)
        # Labels must not depend on a match by frequency alone. Outside shops, names often come and go with the content.
        if "purchase" in old_roles or not self.task.is_conversion:
            return None
        successors = self.find_successors(old_name, thresholds.MAX_SUCCESSOR_FACTOR)
        names_without_role = [name for name in successors if not self._get_roles(name)]
        return names_without_role[0] if len(names_without_role) == 1 else None

    def _get_roles(self, name: str) -> set[str]:
        """Return the role that the reader assigned to `name`, and the role that it has without --conversion."""
        return {role for role in (self.metadata.roles.get(name), infer_role(name)) if role}

    @cached_property
    def discontinued_names(self) -> list[str]:
        """The cart or checkout events, if all events of that role have stopped and were not renamed."""
        if self.ignores_check("discontinued_events"):
            return []
        roles = self.metadata.roles
        renamed_roles = {roles.get(name) for name in self.aliases.values()}
        stopped_steps = [
            step for step in FUNNEL_STEPS if self.regular.find_stop_index(self.regular.get_counts(step)) is not None
        ]
        return [name for name, role in roles.items() if f"role {role}" in stopped_steps and role not in renamed_roles]

    @cached_property
    def leakage_candidates(self) -> dict[str, int]:
        """The session count of each other event that occurs almost only with a purchase, beyond chance."""
        if not self.task.is_conversion:  # `dataset.leakage_events` reads the label table instead
            return {}
        names = self.metadata.event_names
        conversion_rate = self.daily.conversion_rate
        session_counts = {}
        for dimension, session_count, conversion_count in self.daily.sum_over_days().rows():
            p_value = conversion_rate**conversion_count * len(names)  # with a Bonferroni correction
            min_count = max(thresholds.MIN_DOMINANT_FRACTION * session_count, thresholds.MIN_CASES_FOR_WARNING)
            if conversion_count >= min_count and p_value < thresholds.MAX_LEAKAGE_P_VALUE:
                session_counts[dimension] = session_count
        return {
            name: session_counts[f"event {name}"]
            for name in names
            if f"event {name}" in session_counts and self.metadata.roles.get(name) != "purchase"
        }

    @cached_property
    def leaking_names(self) -> list[str]:
        """The `leakage_candidates` that precede the purchase, and would therefore reveal the label."""
        if self.ignores_check("target_leakage"):
            return []
        leaking_names = []
        for name, session_count in self.leakage_candidates.items():
            event_code = self.metadata.event_names.index(name)
            precedes_purchase = self.profile.pre_purchase_counts[event_code] > 0
            is_frequent_leak = precedes_purchase and session_count >= thresholds.MIN_LEAKAGE_SESSIONS
            is_immediate_leak = self.profile.immediate_pre_purchase_counts[event_code] >= max(
                thresholds.MAJORITY_FRACTION * session_count, thresholds.MIN_IMMEDIATE_LEAKAGE_SESSIONS
            )
            if is_frequent_leak or is_immediate_leak:
                leaking_names.append(name)
        return leaking_names
