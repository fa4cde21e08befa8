"""Parsing decisions that no single value determines, such as the decimal mark of `1,234`.

Each chunk of an export records counts as evidence. The counts are merged, so that all chunks are parsed alike.

>>> first, second = ParsingDecisions(), ParsingDecisions()
>>> first.resolve_decision("decimal_mark", Counter(), "value") is None
True
>>> second.resolve_decision("decimal_mark", Counter(","), "value")
','
>>> ParsingDecisions.from_chunk_decisions([first, second]).outcomes
{('decimal_mark', 'value'): ','}
"""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from datetime import date
from typing import Self

type DecisionKey = tuple[str, str]  # a key of RULE_BY_TOPIC, and a column name or ""

MAX_MULTI_ITEM_VIEW_FRACTION = 0.2
CONVERTED_PREFIX = "converted to "  # marks the currency of an amount that the vendor converted
MIXED_CURRENCIES = "mixed"


def _select_mode(evidence: Counter[str]) -> str | None:
    """Return the key with the highest positive count in `evidence`. Ties are broken alphabetically."""
    return max(sorted(+evidence), key=evidence.__getitem__, default=None)


def _select_if_unanimous(evidence: Counter[str]) -> str | None:
    return _select_mode(evidence) if len(+evidence) == 1 else None


def _select_column_kind(evidence: Counter[str]) -> str:
    return _select_if_unanimous(evidence) or ("text" if evidence.total() else "number")


def _classify_item_field(evidence: Counter[str]) -> str:
    """Return "trusted" if nearly all product views that list any item list exactly one, else "untrusted"."""
    has_single_items = evidence["several"] < MAX_MULTI_ITEM_VIEW_FRACTION * evidence["any"]
    return "trusted" if not evidence["views"] or has_single_items else "untrusted"


def _classify_year_position(evidence: Counter[str]) -> str:
    """Return "ambiguous" if the dates such as 25/03/08 in `evidence` may start with the year, else "last".

    They may if that reading covers a shorter period than the day-first reading, or an equally long and later one.
    """
    triples = [tuple(map(int, text.split("/"))) for text in evidence]
    try:
        year_first = [date(2000 + year, month, day) for year, month, day in triples]
    except ValueError:
        return "last"
    try:
        year_last = [date(2000 + year, month, day) for day, month, year in triples]
    except ValueError:
        return "ambiguous"
    span_difference = (max(year_first) - min(year_first)) - (max(year_last) - min(year_last))
    prefers_year_first = span_difference.days < 0 if span_difference else max(year_first) > max(year_last)
    return "ambiguous" if prefers_year_first else "last"


def _select_epoch_shift(evidence: Counter[str]) -> str | None:
    """Return the most frequent nonzero shift if most rows have a nonzero shift, else "0", or None without rows."""
    if 2 * evidence["0"] < evidence.total():
        return _select_mode(evidence - Counter({"0": evidence["0"]}))
    return "0" if evidence.total() else None


def _classify_time_origin(evidence: Counter[str]) -> str:
    """Return "relative" if some numbers are no epochs, and they and the `early` times outnumber the other times.

    Offsets from 0 that grow large enough resemble early epochs.
    """
    is_relative = evidence["no_epoch"] and 2 * (evidence["no_epoch"] + evidence["early"]) > evidence.total()
    return "relative" if is_relative else "absolute"


def _select_currency(evidence: Counter[str]) -> str:
    """Return the only currency of the converted amounts, or else of all amounts, or else `MIXED_CURRENCIES`."""
    currencies = [name for name in evidence if name.startswith(CONVERTED_PREFIX)] or list(evidence)
    return currencies[0].removeprefix(CONVERTED_PREFIX) if len(currencies) == 1 else MIXED_CURRENCIES


RULE_BY_TOPIC: dict[str, Callable[[Counter[str]], str | None]] = {
    "dates": _select_mode,  # "dmy", "mdy" or "ymd"
    "year_position": _classify_year_position,
    "epoch_unit": _select_mode,
    "clock": _select_mode,  # whether small epochs are spreadsheet serial dates or relative times
    "time_origin": _classify_time_origin,
    "host": _select_mode,  # the site's host name in an access log
    "decimal_mark": _select_if_unanimous,
    "kind": _select_column_kind,
    "epoch_shift": _select_epoch_shift,
    "currency": _select_currency,
    "items": _classify_item_field,
}


@dataclass
class ParsingDecisions:
    """The decisions used to parse an export or a chunk, and their evidence. An outcome of None means undecided."""

    outcomes: dict[DecisionKey, str | None] = field(default_factory=dict)
    evidence: dict[DecisionKey, Counter[str]] = field(default_factory=dict)

    def resolve_decision(self, topic: str, evidence: Counter[str], column: str = "") -> str | None:
        """Record `evidence` for `topic` and `column`. Return the preset outcome, or else the one that it supports."""
        self.evidence[topic, column] = evidence
        return self.outcomes.setdefault((topic, column), RULE_BY_TOPIC[topic](evidence))

    def get_decision(self, topic: str, column: str = "") -> str | None:
        """Return the outcome for `topic` and `column`, or None if it is undecided."""
        return self.outcomes.get((topic, column))

    def is_consistent_with(self, merged: Self) -> bool:
        """Return whether every decision for which evidence was recorded has the same outcome in `merged`."""
        return all(self.outcomes[key] == merged.outcomes[key] for key in self.evidence)

    @classmethod
    def from_chunk_decisions(cls, chunk_decisions: Iterable[Self]) -> Self:
        """Return the decisions that the summed evidence of `chunk_decisions` supports."""
        evidence: dict[DecisionKey, Counter[str]] = {}
        for decisions in chunk_decisions:
            for key, counts in decisions.evidence.items():
                evidence.setdefault(key, Counter()).update(counts)
        outcomes = {(topic, column): RULE_BY_TOPIC[topic](counts) for (topic, column), counts in evidence.items()}
        return cls(outcomes, evidence)
