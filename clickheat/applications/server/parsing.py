"""Parse request bodies into events, using the read plan of the run."""

from collections.abc import Container
from typing import Any, NamedTuple

import polars as pl
from pydantic_core import to_json

from clickheat.applications.server import field_readers
from clickheat.applications.server.field_readers import FieldReader
from clickheat.applications.server.row_rules import RowRules
from clickheat.data.ingest.batches import NULL_TOKENS_BY_COLUMN
from clickheat.data.ingest.events import ReadPlan
from clickheat.data.ingest.formats.vendors import GENERIC_TABLE, VENDORS, FieldPaths, Vendor
from clickheat.data.ingest.parsing.fields import split_condition
from clickheat.data.ingest.parsing.ids import NULL_ID_TOKENS
from clickheat.data.ingest.plan import adapt_vendor, get_learned_schema, has_order_rules
from clickheat.data.ingest.record_amounts import AmountReader, RecordAmount
from clickheat.inference.run import Run

MESSAGE_ID_PATHS = ("id", "event_id", "message_id", "messageId")
# Only the row rules read these fields, and an invalid value in them is ignored.
RULE_FIELD_PATHS = {name: GENERIC_TABLE.fields[name] for name in ("order", "agent", "sender")}

type EventRow = tuple[int, str, str | None, float | None, str | None]  # time, event, item, value, attributes


class LiveEvent(NamedTuple):
    """One parsed event from a request."""

    user: str | None  # None if the event has only an account
    time: int  # Unix time in microseconds
    event: str  # the normalized name
    item: str | None = None
    value: float | None = None
    attributes: str | None = None  # a JSON object
    account: str | None = None
    message_id: str | None = None  # a user's events with the same message id are stored once
    is_order: bool = False  # a purchase, or another event that a shop's server usually sends, unless a browser sent it
    from_server: bool = False  # the user agent or the tracking library belongs to a server
    order_id: str | None = None  # purchases only
    is_purchase: bool = False
    is_total: bool = False  # this and `line_value` are those of `RecordAmount`
    line_value: float | None = None
    vendor_name: str = GENERIC_TABLE.name
    time_tolerance_us: int = 0  # by how much the same event's time in an export may differ
    previous_id: str | None = None  # alias calls only: the user or account id for which `account` is a new alias

    def to_row(self) -> EventRow:
        """Return the fields that the model reads."""
        return self.time, self.event, self.item, self.value, self.attributes


class MalformedRequestError(Exception):
    """An invalid request body. `field` is the path of the invalid value, and `reason` describes the problem."""

    def __init__(self, field: str, reason: str) -> None:
        self.field = field.strip(".") or "body"
        self.reason = reason
        super().__init__(f"{self.field}: {reason}")


def get_attribute_dtypes(run: Run) -> dict[str, type[pl.DataType]]:
    """Return the dtypes of the columns in `LiveEvent.attributes`: the event attributes and category that `run` uses."""
    dtypes: dict[str, type[pl.DataType]] = {}
    for column in run.encoder.attributes.columns:
        if column.source == "event":
            dtypes[column.name] = pl.Float64 if column.levels is None else pl.String
    if "category" in run.encoder.renderer.rows.signal_keys:
        dtypes["category"] = pl.String
    return dtypes


class EventParser:
    """Parses flat JSON objects into events.

    `field_paths` lists, for each field, the keys that may hold it. By default the key is the field's name.
    """

    def __init__(
        self, run: Run, vendor: Vendor | None = None, field_paths: dict[str, FieldPaths] | None = None
    ) -> None:
        learned_schema = get_learned_schema(run.plan)
        amount_vendor = vendor or GENERIC_TABLE
        vendor = vendor or VENDORS.get(learned_schema["format"], GENERIC_TABLE)
        plan = run.plan | ReadPlan(learned=learned_schema | {"format": vendor.name})
        self._vendor_name = vendor.name
        self._rules = RowRules(plan)
        self._attribute_dtypes = get_attribute_dtypes(run)
        self.readers = self._make_readers(plan, vendor, learned_schema["fields"] or GENERIC_TABLE.fields)
        if not field_paths:
            field_paths = {name: (name,) for name in self.readers}
            field_paths |= {"id": MESSAGE_ID_PATHS} | RULE_FIELD_PATHS
        self._field_paths = {name: field_paths.get(name, ()) for name in self.readers}
        # This flat list keeps the per-event loop in `read_rows` short.
        self._lookups = [
            (name, path, reader.read) for name, reader in self.readers.items() for path in self._field_paths[name]
        ]
        self._empty_row = dict.fromkeys(
            ("item", "value", "order", "from_server", "from_client", "is_purchase", *self.readers)
        )
        self._amount_reader = None
        if has_order_rules(run.plan) and "value" in self.readers:
            self._amount_reader = AmountReader(run.plan, amount_vendor)

    @property
    def json_schema(self) -> dict[str, Any]:
        """The JSON schema of one event, for the OpenAPI page."""
        return {
            "type": "object",
            "properties": {path: {"type": ["string", "number"]} for _, path, _ in self._lookups},
            "required": ["time", "event"],
            "example": {"user": "ada", "time": 1729930445, "event": "view"},
        }

    def parse_field(self, name: str, raw_value: object, request_field: str) -> Any:
        """Parse `raw_value` as the event field `name`. An error refers to it as `request_field`."""
        value = self.readers[name].read(raw_value)
        if isinstance(value, ValueError):
            raise MalformedRequestError(request_field, str(value))
        return value

    def parse_events(self, records: list[Any], path_template: str) -> list[LiveEvent]:
        """Parse `records`, or raise MalformedRequestError at the first invalid one.

        `path_template` is a record's path in the request body, with `{}` for its index.
        """
        for index, record in enumerate(records):
            if not isinstance(record, dict):
                reason = 'must be an object with "user", "time" and "event"'
                raise MalformedRequestError(path_template.format(index), reason)
        rows = self.read_rows(records)
        return [self.make_event(row, path_template.format(index)) for index, row in enumerate(rows)]

    def read_rows(self, records: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """Return the parsed fields of each of `records`. A field has its first non-missing value, or else None."""
        if len(records) > 1:
            for name, reader in self.readers.items():
                reader.prefetch_values([record.get(path) for path in self._field_paths[name] for record in records])
        rows = []
        for record in records:
            row = self._empty_row.copy()
            for name, path, read_value in self._lookups:
                if path in record and row[name] is None:
                    row[name] = read_value(record[path])
            row["record"] = record
            rows.append(row)
        return rows

    def make_event(self, row: dict[str, Any], record_path: str) -> LiveEvent:
        """Validate a `row` from `read_rows` and apply the row rules to it. Errors refer to it as `record_path`."""
        self._validate_row(row, record_path)
        amount = RecordAmount(row["value"])
        if self._amount_reader:
            amount = self._amount_reader.read_amount(row["record"], self._rules.find_role(row["event"]) == "purchase")
            row["value"] = amount.value
        self._rules.update_row(row)
        attributes = {name: row[name] for name in self._attribute_dtypes if row[name] is not None}
        return LiveEvent(
            user=row["user"],
            time=row["time"],
            event=row["event"],
            item=row["item"],
            value=row["value"],
            attributes=to_json(attributes).decode() if attributes else None,
            account=row["account"],
            message_id=row["id"],
            is_order=self._rules.is_order(row["event"]) and not row["from_client"],
            from_server=bool(row["from_server"]),
            order_id=row["order"],
            is_purchase=bool(row["is_purchase"]),
            is_total=amount.is_total,
            line_value=amount.line_value,
            vendor_name=self._vendor_name,
        )

    def _validate_row(self, row: dict[str, Any], record_path: str) -> None:
        required_fields = ("time", "event") if row["account"] else ("user", "time", "event")
        for name, value in row.items():
            if value is None and name in required_fields:
                reason = "is missing, empty or a placeholder"
            elif isinstance(value, ValueError) and name not in RULE_FIELD_PATHS:
                reason = str(value)
            else:
                continue
            field_path = split_condition(self._field_paths[name][0])[0]
            raise MalformedRequestError(f"{record_path}.{field_path}", reason)

    def _make_readers(self, plan: ReadPlan, vendor: Vendor, training_fields: Container[str]) -> dict[str, FieldReader]:
        """Return a reader for each field. `item` and `value` get one only if they are in `training_fields`."""
        readers = {}
        for name in ("user", "account", "id"):
            readers[name] = field_readers.make_id_reader(NULL_TOKENS_BY_COLUMN.get(name, NULL_ID_TOKENS))
        readers["time"] = field_readers.make_time_reader(plan, vendor.resolve_timezone(plan.get("timezone")))
        readers["event"] = field_readers.make_event_name_reader(adapt_vendor(vendor, plan))
        readers |= self._rules.readers
        if "item" in training_fields:
            readers["item"] = field_readers.make_item_reader()
        if "value" in training_fields:
            readers["value"] = field_readers.make_number_reader(plan, "value")
        for name, dtype in self._attribute_dtypes.items():
            if dtype == pl.String:
                readers[name] = field_readers.make_label_reader()
            else:
                readers[name] = field_readers.make_number_reader(plan, name)
        return readers
