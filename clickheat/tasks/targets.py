"""Parse `--target` and `--target-where`, and find what each event contributes to a target.

>>> target = Target.parse("any(subscribe, upgrade)")
>>> target.event_names, target.describe_outcome("30d")
(('subscribe', 'upgrade'), 'subscribe or upgrade within 30d')
"""

import re
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Self

import numpy as np
import polars as pl

from clickheat.core.errors import ClickheatError
from clickheat.data.ingest.columns import format_names
from clickheat.data.ingest.events import MAX_VALUE, Events
from clickheat.data.ingest.privacy import quote_value
from clickheat.data.ingest.roles import normalize_event_name
from clickheat.data.timeline.timeline import Timeline

CLASS_FUNCTIONS = ("any", "none", "first")
AMOUNT_FUNCTIONS = ("count", "sum")
TARGET_PATTERN = re.compile(rf"\s*({'|'.join(CLASS_FUNCTIONS + AMOUNT_FUNCTIONS)})\s*\((.*)\)\s*", re.IGNORECASE)
ARGUMENT_PATTERN = re.compile(r"""\s*(?:"([^"]*)"|'([^']*)'|([^,]*?))\s*(?:,|$)""")  # quotes protect a comma
# Matches a serialized expression. `is_row_separable` fails on IN, and rejects DATE().
AGGREGATE_PATTERN = re.compile(r'\{"(Agg|Quantile|Over)":')
MAX_SUGGESTIONS = 3
MATCH_COLUMN = "__matches_condition"


@dataclass(frozen=True)
class Target:
    """A question about the events within the horizon of a moment."""

    function: str  # one of CLASS_FUNCTIONS and AMOUNT_FUNCTIONS
    event_names: tuple[str, ...] = ()  # empty for all events
    column: str | None = None  # the argument of `sum`
    condition: str | None = None  # the SQL of --target-where

    @classmethod
    def parse(cls, text: str, condition: str | None = None) -> Self:
        """Parse the values of `--target` and `--target-where`."""
        match = TARGET_PATTERN.fullmatch(text)
        arguments = ["".join(groups) for groups in ARGUMENT_PATTERN.findall(match[2])] if match else []
        arguments = [argument for argument in arguments if argument]
        if not match or not arguments:
            raise ClickheatError(
                f"Cannot parse --target {text!r}. Write any(NAMES), none(NAMES), first(NAMES), count(NAMES) or "
                "sum(COLUMN), where NAMES is * or event names separated by commas."
            )
        if condition and AGGREGATE_PATTERN.search(_parse_condition(condition).meta.serialize(format="json")):
            raise ClickheatError(
                f"--target-where {condition!r} has an aggregate or a window function, so it would depend on other "
                "events. Compare with a constant, or add the result to the events as a column."
            )
        function = match[1].lower()
        if function != "sum":
            return cls(function, () if "*" in arguments else tuple(arguments), None, condition)
        if len(arguments) > 1 or arguments == ["*"]:
            raise ClickheatError(f"--target {text!r} must name one numeric column, like sum(value).")
        return cls(function, (), arguments[0], condition)

    @property
    def is_classification(self) -> bool:
        return self.function in CLASS_FUNCTIONS

    @property
    def is_churn(self) -> bool:
        return self == Target("none")

    @property
    def is_selective(self) -> bool:
        """Whether an event needs a name, a value or a condition to count."""
        return bool(self.event_names or self.column or self.condition)

    @property
    def columns(self) -> list[str]:
        """The names of the event columns that the target reads."""
        condition_columns = _parse_condition(self.condition).meta.root_names() if self.condition else []
        return list(dict.fromkeys(filter(None, [self.column, *condition_columns])))

    @property
    def subject(self) -> str:
        """A noun phrase for what is counted or summed, without the condition."""
        return self.column or " or ".join(self.event_names) or "event"

    def describe_outcome(self, horizon: str) -> str:
        """Return a noun phrase for the label, given the formatted `horizon`."""
        templates = {
            "any": "{}" if self.event_names else "any {}",
            "none": "no {}",
            "first": "a first {}",
            "count": "the {} count",
            "sum": "the sum of {}",
        }
        condition = f" where {self.condition}" if self.condition else ""
        return f"{templates[self.function].format(self.subject)}{condition} within {horizon}"

    def check_events(self, metadata: Events) -> None:
        """Raise ClickheatError if the target names an event or a column that is not in `metadata`."""
        name_by_key = {normalize_event_name(name): name for name in metadata.event_names}
        for name in self.event_names:
            if normalize_event_name(name) not in name_by_key:
                close_keys = get_close_matches(normalize_event_name(name), name_by_key, MAX_SUGGESTIONS, cutoff=0)
                raise ClickheatError(
                    f"--target names the event {quote_value(name)}, which does not occur. The nearest names are "
                    f"{format_names([name_by_key[key] for key in close_keys])}."
                )
        self._compute_row_amounts(metadata.table.head(1), metadata.timezone)

    def compute_amounts(self, timeline: Timeline) -> np.ndarray:
        """Return what each event of `timeline` adds to the target: its count or value, or 0 if it does not match."""
        amounts = self._compute_row_amounts(timeline.source_table, timeline.timezone)[timeline.source_row]
        if self.function != "sum":
            amounts = amounts * timeline.multiplicity
        if not self.event_names:
            return amounts
        return amounts * np.isin(timeline.event_names, self.select_names(timeline.event_names))[timeline.event_code]

    def select_names(self, event_names: list[str]) -> list[str]:
        """Return those of `event_names` that the target names, in any spelling."""
        target_keys = {normalize_event_name(name) for name in self.event_names}
        return [name for name in event_names if normalize_event_name(name) in target_keys]

    def match_rows(self, events: Events) -> np.ndarray:
        """Return a mask of the rows of `events` that count towards the target."""
        match_mask = self._compute_row_amounts(events.table, events.timezone) != 0
        if not self.event_names:
            return match_mask
        return match_mask & events.table["event"].is_in(self.select_names(events.event_names)).to_numpy()

    def _compute_row_amounts(self, table: pl.DataFrame, timezone: str) -> np.ndarray:
        """Return the value of `column`, or else 1, for each row of `table`, or 0 where `condition` is not met.

        The condition reads `time` as the local time in `timezone`.
        """
        for name in self.columns:
            if name not in table.columns:
                raise ClickheatError(
                    f"The target reads the column {name!r}, which the events lack. They have "
                    f"{format_names(table.columns)}."
                )
        amount = pl.repeat(1.0, pl.len())
        if self.column:
            if not (table[self.column].dtype.is_numeric() or table[self.column].dtype == pl.Boolean):
                raise ClickheatError(f"--target sum({self.column}) needs numbers, but that column contains text.")
            amount = pl.col(self.column).cast(pl.Float64)
            amount = pl.when(amount.abs() < MAX_VALUE).then(amount)
        local_time = pl.col("time").dt.convert_time_zone(timezone).dt.replace_time_zone(None)
        rows = table.lazy().with_columns(pl.col("event").cast(pl.String), local_time)
        try:
            if self.condition:  # unlike `sql_expr`, a query knows the column types, so it parses a quoted date
                rows = rows.sql(f"SELECT *, ({self.condition}\n) AS {MATCH_COLUMN} FROM self")
                amount = pl.when(pl.col(MATCH_COLUMN)).then(amount)
            return rows.select(amount.fill_null(0)).collect().to_series().to_numpy()
        except pl.exceptions.PolarsError as error:
            raise _make_condition_error(str(self.condition), error) from error


def _parse_condition(condition: str) -> pl.Expr:
    try:
        return pl.sql_expr(condition)
    except pl.exceptions.PolarsError as error:
        raise _make_condition_error(condition, error) from error


def _make_condition_error(condition: str, error: Exception) -> ClickheatError:
    cause = str(error).strip().partition("\n")[0]
    return ClickheatError(
        f"--target-where {condition!r} is not a valid condition ({cause}). Write Polars SQL, like "
        "\"category = 'shoes'\" or \"time > '2024-04-01'\"."
    )
