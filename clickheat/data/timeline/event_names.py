"""The event names that a run knows, and the mapping of other names to them.

A name is resolved from its spelling and role alone, so the result is the same for any file and on the server.

>>> names = EventNames({"pageload": "view", "product_view": "view", "purchase": "purchase"})
>>> [names.resolve_name(name, "view") for name in ("Page Viewed", "view_item")]
['pageload', 'product_view']
>>> names.resolve_name("scroll", None)
'scroll'
"""

import re
from dataclasses import dataclass, field, replace
from difflib import SequenceMatcher
from functools import cached_property
from itertools import compress
from typing import Any, Self

import numpy as np
import polars as pl

from clickheat.data.ingest.cleaning import rename_events
from clickheat.data.ingest.events import Events
from clickheat.data.ingest.roles import ROLES, infer_role, normalize_event_name
from clickheat.data.timeline.timeline import NO_ROLE, Timeline, encode_roles

# Patterns that distinguish event names with the same role. The first match is the topic of a name.
TOPIC_PATTERNS = {
    "view": ("list|collection|categor", "product|item", "page|screen|^pv$"),
    "checkout": ("shipping", "payment"),
}


@dataclass(frozen=True)
class EventNames:
    """The vocabulary of event names of a model."""

    role_by_name: dict[str, str | None] = field(default_factory=dict)  # the names that the model reads
    aliases: dict[str, str] = field(default_factory=dict)  # name of a renamed training event -> name that is read
    excluded_names: list[str] = field(default_factory=list)  # events that are dropped before the model reads them

    def to_json(self) -> dict[str, Any]:
        """Return the JSON object that is stored in model.json."""
        return {
            "known": self.role_by_name,
            "renamed": self.aliases,
            "left_out": self.excluded_names,
        }

    @classmethod
    def from_json(cls, json_data: dict[str, Any]) -> Self:
        """Restore an instance from the result of `to_json`."""
        return cls(
            role_by_name=json_data["known"],
            aliases=json_data["renamed"],
            excluded_names=json_data["left_out"],
        )

    @property
    def modifies_events(self) -> bool:
        """Whether `translate_events` renames or drops any training event."""
        return bool(self.aliases or self.excluded_names)

    def restrict_to_observed(self, observed_names: list[str]) -> Self:
        """Drop the names outside `observed_names` whose role an observed name has, so that they resolve to it."""
        retained_names = {*observed_names, *self.aliases.values()}
        retained_roles = {self._get_role(name) for name in retained_names} - {None}
        role_by_name = {
            name: role
            for name, role in self.role_by_name.items()
            if name in retained_names or self._get_role(name) not in retained_roles
        }
        return replace(self, role_by_name=role_by_name)

    def exclude_names(self, names: list[str]) -> Self:
        """Return the vocabulary in which `names` are excluded too."""
        role_by_name = {name: role for name, role in self.role_by_name.items() if name not in names}
        aliases = {alias: name for alias, name in self.aliases.items() if name not in names}
        excluded_aliases = [alias for alias in self.aliases if alias not in aliases]
        return type(self)(role_by_name, aliases, [*self.excluded_names, *names, *excluded_aliases])

    def is_unknown(self, name: str) -> bool:
        """Return whether `name` occurred in no spelling in the training events."""
        return normalize_event_name(name) not in self._name_by_normalized_name

    def resolve_name(self, name: str, role: str | None) -> str | None:
        """Return the name that the model reads for `name`, or None if it is excluded. `role` comes from the reader."""
        if not self.is_unknown(name):
            return self._name_by_normalized_name[normalize_event_name(name)]
        candidates = self._find_candidates(name, role)
        return find_closest_name(name, candidates) if candidates else name

    def translate_events(self, events: Events, keep_excluded: bool = False) -> Events:
        """Return `events` with the names and roles that the model knows, and without the excluded events.

        With `keep_excluded` they remain for the labels of a target, and only `translate_timeline` drops them.
        """
        resolved_names = {name: self.resolve_name(name, events.roles.get(name)) for name in events.event_names}
        if keep_excluded:
            resolved_names = {name: resolved_name or name for name, resolved_name in resolved_names.items()}
        name_mapping = {name: resolved_name for name, resolved_name in resolved_names.items() if resolved_name}
        roles = {resolved_name: events.roles.get(name) for name, resolved_name in name_mapping.items()}
        if not self._is_different_conversion(events.plan.get("conversion")):
            roles = {name: self.role_by_name.get(name, role) for name, role in roles.items()}
        table = events.table
        if len(name_mapping) < len(resolved_names):
            table = table.filter(pl.col("event").is_in(list(name_mapping)))
        if any(name != resolved_name for name, resolved_name in resolved_names.items()):
            table = rename_events(table, name_mapping)
        return replace(events, table=table, roles={name: role for name, role in roles.items() if role})

    def translate_timeline(self, timeline: Timeline) -> Timeline:
        """Return `timeline` with the names and roles that the model knows, and without the excluded events."""
        role_codes = np.full(len(timeline.event_names), NO_ROLE, np.int8)
        role_codes[timeline.event_code] = timeline.role_code
        roles = [None if role_code == NO_ROLE else ROLES[role_code] for role_code in role_codes]
        names = [self.resolve_name(name, role) or "" for name, role in zip(timeline.event_names, roles, strict=True)]
        if names == timeline.event_names:
            return timeline
        roles = [self.role_by_name.get(name, role) for name, role in zip(names, roles, strict=True)]
        timeline = timeline.exclude_names(list(compress(timeline.event_names, [not name for name in names])))
        return replace(timeline, event_names=names, role_code=encode_roles(roles)[timeline.event_code])

    @cached_property
    def _name_by_normalized_name(self) -> dict[str, str | None]:
        mapping = {name: name for name in self.role_by_name} | self.aliases | dict.fromkeys(self.excluded_names)
        return {normalize_event_name(name): resolved_name for name, resolved_name in mapping.items()}

    def _get_role(self, name: str) -> str | None:
        return self.role_by_name.get(name) or infer_role(name)

    def _find_candidates(self, unknown_name: str, reader_role: str | None) -> list[str]:
        """Return the known names that have the same role as `unknown_name`."""
        # Inferred roles are compared first, since --conversion overrides the role of the old name but not the new one.
        inferred_role = infer_role(unknown_name)
        candidates = []
        if inferred_role and reader_role in (None, inferred_role):
            candidates = [name for name in self.role_by_name if infer_role(name) == inferred_role]
        if inferred_role != "purchase":  # only a synonym may resolve to the conversion event
            candidates = [
                name for name in candidates if self.role_by_name[name] != "purchase" or _is_synonym(unknown_name, name)
            ]
        role = reader_role or inferred_role
        if candidates or not role:
            return candidates
        return [name for name, known_role in self.role_by_name.items() if known_role == role]

    def _is_different_conversion(self, conversion: str | None) -> bool:
        """Return whether `conversion` is a known event other than the run's conversion event."""
        name = self._name_by_normalized_name.get(normalize_event_name(conversion or ""))
        return name in self.role_by_name and self.role_by_name[name] != "purchase"


def find_closest_name(name: str, candidates: list[str]) -> str:
    """Return the best match for `name` among `candidates` of its role: first by topic, and then by spelling."""
    return max(candidates, key=lambda candidate: (_is_synonym(name, candidate), _compute_similarity(name, candidate)))


def _is_synonym(name: str, candidate: str) -> bool:
    """Return whether `name` and `candidate` have the same topic. A URL path is a page of its own, and no synonym."""
    return not name.startswith("/") and _find_topic(name) == _find_topic(candidate)


def _find_topic(name: str) -> str | None:
    patterns = TOPIC_PATTERNS.get(infer_role(name) or "", ())
    return next((pattern for pattern in patterns if re.search(pattern, normalize_event_name(name))), None)


def _compute_similarity(name: str, candidate: str) -> float:
    return SequenceMatcher(None, normalize_event_name(name), normalize_event_name(candidate)).ratio()
