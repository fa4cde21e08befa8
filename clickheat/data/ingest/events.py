"""The `Events` table that every reader produces, and the plan that records how it was read.

Code downstream of `Events` does not depend on the vendor or the file format.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from os import PathLike
from typing import TYPE_CHECKING, Any, NotRequired, Self, TypedDict

import polars as pl

from clickheat.core.configuration import ValidationConfig
from clickheat.core.durations import MINUTE

if TYPE_CHECKING:
    import pandas as pd

TIME_DTYPE = pl.Datetime("us", "UTC")
SESSION_TIMEOUT = 30 * MINUTE  # a longer pause between a user's events ends their session
MAX_VALUE = 1e15  # a value of this magnitude or more is a data error, and is ignored

type Source = str | PathLike[str] | Sequence[str | PathLike[str]] | pl.DataFrame | pd.DataFrame | Events


class OrderRules(TypedDict):
    """The decisions about the amounts of an export."""

    currency: str | None  # of all values; None if the export names no currency


class ExportSchema(TypedDict):
    """The schema inferred from an export. Unlike an option, it is overridden by unambiguous data in a later export."""

    format: str
    fields: dict[str, list[str]]  # output column -> the field paths that it is read from
    attributes: dict[str, str]  # attribute name -> "text", "boolean" or "number"
    epoch_unit: NotRequired[str | None]  # "s", "ms", "us" or "ns", for epochs whose magnitude is ambiguous
    rules: NotRequired[int]  # version of the cleaning rules; absent from runs stored by clickheat 0.1
    orders: NotRequired[OrderRules]  # absent from runs stored before the rules of `amounts`
    telemetry_events: NotRequired[list[str]]  # the SDK events that are dropped; absent from earlier runs
    epoch_shift_us: NotRequired[int]  # from local epochs to UTC; absent from earlier runs, which do not convert them
    roles: NotRequired[dict[str, str]]  # event name -> its role, where that depends on the export's other names
    decimal_marks: NotRequired[dict[str, str]]  # output column -> "." or ",", for ambiguous numbers such as 1,234
    has_relative_times: NotRequired[bool]  # only in earlier runs that were trained on such times, read as 1970
    keeps_raw_ids: NotRequired[bool]  # set by the server, and never stored: see `stages.copy_raw_ids`


class ReadPlan(TypedDict, total=False):
    """The read options and the inferred schema of an export, with which later exports are read consistently.

    A run stores its plan as JSON, so the keys must not be renamed. They are also the keywords of `read`.
    """

    # The source field of each of these columns. A field that is not specified is inferred.
    user: str | None
    time: str | None
    event: str | None
    item: str | None
    value: str | None
    count: str | None  # the number of events that a row stands for; never inferred

    conversion: str | None  # the event name, or the URL path in an access log, that counts as a purchase
    timezone: str | None  # of calendar days, and of times without an offset
    dates: str | None  # "dmy", "mdy" or "ymd"
    format: str | None  # "table", "access-log" or a vendor name
    attributes: str | None  # comma-separated names of additional columns for the models
    site: str | dict[str, Any] | None  # for access logs: the path of a site file, or its content
    learned: ExportSchema | None


@dataclass(frozen=True, kw_only=True)
class Events:
    """An unsorted table of events, with metadata on how it was read.

    `table` always has the non-null columns `user` (String), `time` (UTC) and `event` (an Enum of the sorted event
    names). If the export provides them, it also has `item`, `account`, `category` and `source` (String), `value`
    (Float64), and the columns listed in `attributes` (String, Boolean or Float64). If `has_counts` is true, it has
    `count` (Int32, at least 1).
    """

    table: pl.DataFrame
    roles: dict[str, str]  # event name -> view, cart, wishlist, checkout, purchase, login or review
    attributes: tuple[str, ...] = ()  # columns that models may use as features
    plan: ReadPlan = field(default_factory=lambda: ReadPlan())
    format: str = "table"
    column_sources: dict[str, str] = field(default_factory=dict)  # column -> description of its source fields
    dropped_row_counts: dict[str, int] = field(default_factory=dict)  # by reason
    changed_row_counts: dict[str, int] = field(default_factory=dict)  # by kind of correction
    invalid_row_counts: dict[str, int] = field(default_factory=dict)  # unusable rows, by event name
    warnings: tuple[str, ...] = ()
    validation: ValidationConfig = field(default_factory=ValidationConfig)  # of the current command; never stored

    def to_json(self) -> dict[str, Any]:
        """Return the metadata, as the JSON object that is stored in layout.json."""
        return {
            "roles": self.roles,
            "attributes": self.attributes,
            "options": self.plan,
            "format": self.format,
            "columns": self.column_sources,
            "set_aside": self.dropped_row_counts,
            "changed": self.changed_row_counts,
            "lost": self.invalid_row_counts,
            "notes": self.warnings,
        }

    @classmethod
    def from_json(cls, json_data: dict[str, Any], table: pl.DataFrame) -> Self:
        """Restore an instance from the result of `to_json` and the event `table`."""
        return cls(
            table=table,
            roles=json_data["roles"],
            attributes=tuple(json_data["attributes"]),
            plan=json_data["options"],
            format=json_data["format"],
            column_sources=json_data["columns"],
            dropped_row_counts=json_data["set_aside"],
            changed_row_counts=json_data["changed"],
            invalid_row_counts=json_data.get("lost", {}),  # version 0.1.0 did not store this key
            warnings=tuple(json_data["notes"]),
        )

    @property
    def event_names(self) -> list[str]:
        """The sorted categories of the `event` column."""
        return list_event_names(self.table)

    @property
    def has_counts(self) -> bool:
        """Whether `table` has the column `count` of --count. Otherwise that name is free for an attribute."""
        return bool(self.plan.get("count"))

    @property
    def timezone(self) -> str:
        """The time zone of calendar days."""
        return self.plan.get("timezone") or "UTC"

    def filter_by_role(self, role: str, rows: pl.DataFrame | None = None) -> pl.DataFrame:
        """Return the `rows` whose event has `role`. `rows` defaults to `self.table`."""
        table = self.table if rows is None else rows
        event_names = [name for name, event_role in self.roles.items() if event_role == role]
        return table.filter(pl.col("event").is_in(event_names))


def list_event_names(table: pl.DataFrame) -> list[str]:
    """Return the categories of the Enum column `event` in `table`."""
    return table["event"].dtype.categories.to_list()  # type: ignore[attr-defined]
