"""Parse each call of Segment's HTTP API like the row that Segment would export for it."""

import json
import time
from typing import Any

from clickheat.applications.server.parsing import EventParser, LiveEvent, MalformedRequestError
from clickheat.core.durations import SECOND
from clickheat.data.ingest.formats.vendors import VENDORS
from clickheat.data.ingest.parsing.fields import get_field_value
from clickheat.data.ingest.parsing.time_text import MAX_TIME_US, MIN_TIME_US
from clickheat.data.ingest.plan import get_learned_schema
from clickheat.inference.run import Run

SEGMENT_VENDOR = VENDORS["segment"]
CALL_TYPES = ("track", "page", "screen", "identify", "group", "alias", "batch")
# The keys are the paths under /v1/. Some of Segment's client libraries send only the first letter.
CALL_TYPE_BY_PATH: dict[str, str | None] = {
    path: call_type for call_type in CALL_TYPES for path in (call_type, call_type[0])
}
CALL_TYPE_BY_PATH["import"] = "batch"
CALL_TYPE_BY_PATH["webhook"] = None  # each call states its type
MIN_CLOCK_SKEW_US = 2 * SECOND  # a smaller difference between `sentAt` and the server's clock is network latency
CORRECTED_TIME_TOLERANCE_US = 5 * SECOND  # Segment corrects times by its own clock, so an export may differ by this
EXPORT_TIME_RESOLUTION_US = 1000  # exported times are in milliseconds


class SegmentCallParser:
    """Parses Segment calls into events for `run`."""

    def __init__(self, run: Run) -> None:
        learned_schema = get_learned_schema(run.plan)
        learned_fields = learned_schema["fields"] if learned_schema["format"] == SEGMENT_VENDOR.name else {}
        self._field_paths = {name: tuple(paths) for name, paths in (SEGMENT_VENDOR.fields | learned_fields).items()}
        self._field_paths["id"] = self._field_paths["key"]
        self._field_paths["time"] = ("timestamp", "originalTimestamp")
        self._event_parser = EventParser(run, SEGMENT_VENDOR, self._field_paths)

    def parse_calls(
        self, calls: list[Any], batch: dict[str, Any], path_template: str
    ) -> tuple[list[LiveEvent], list[MalformedRequestError]]:
        """Return an event for each valid call in `calls`, and an error for each invalid one.

        `batch` is the enclosing request body, whose `context` supplies defaults and whose `sentAt` applies to all
        calls. `path_template` is a call's path in the request body, with `{}` for its index.
        """
        received_time_us = time.time_ns() // 1000
        calls = [call if isinstance(call, dict) else {} for call in calls]
        defaults = self._flatten_call({"context": batch.get("context")})
        rows = self._event_parser.read_rows([defaults | self._flatten_call(call) for call in calls])
        sent_times_us = self._parse_sent_times(calls, batch)

        events = []
        errors = []
        for index, (call, row, sent_time_us) in enumerate(zip(calls, rows, sent_times_us, strict=True)):
            try:
                events.append(self._make_event(call, row, sent_time_us, received_time_us))
            except MalformedRequestError as error:
                errors.append(MalformedRequestError(f"{path_template.format(index)}.{error.field}", error.reason))
        return events, errors

    def _flatten_call(self, call: dict[str, Any]) -> dict[str, Any]:
        """Return the non-null values of `call` by field path.

        As in a file, a nested value or a float item id becomes its JSON text.
        """
        record = {}
        for name, paths in self._field_paths.items():
            for path in paths:
                value = get_field_value(call, path)
                if value is None:
                    continue
                needs_encoding = isinstance(value, dict | list) or (name == "item" and isinstance(value, float))
                record[path] = json.dumps(value, ensure_ascii=False) if needs_encoding else value
        return record

    def _parse_sent_times(self, calls: list[dict[str, Any]], batch: dict[str, Any]) -> list[int | None]:
        """Return the `sentAt` of each of `calls` in microseconds, or None if it is missing or invalid."""
        raw_values = [batch.get("sentAt") or call.get("sentAt") for call in calls]
        time_reader = self._event_parser.readers["time"]
        time_reader.prefetch_values(raw_values)
        return [value if isinstance(value, int) else None for value in map(time_reader.read, raw_values)]

    def _make_event(
        self, call: dict[str, Any], row: dict[str, Any], sent_time_us: int | None, received_time_us: int
    ) -> LiveEvent:
        if call.get("type") == "track" and not call.get("event"):
            raise MalformedRequestError("event", "is missing")
        if call.get("type") == "delete":
            raise MalformedRequestError("type", "is delete, which is not an event. Send DELETE /visitors/{id} instead")
        time_tolerance_us = _correct_time(call, row, sent_time_us, received_time_us)
        event = self._event_parser.make_event(row, "")._replace(time_tolerance_us=time_tolerance_us)
        if call.get("type") == "alias" and event.user is None:
            previous_id = self._event_parser.readers["user"].read(call.get("previousId"))
            if not isinstance(previous_id, str):
                raise MalformedRequestError("previousId", "must be an id")
            return event._replace(previous_id=previous_id)
        return event


def _correct_time(call: dict[str, Any], row: dict[str, Any], sent_time_us: int | None, received_time_us: int) -> int:
    """Fill in `row["time"]` or correct it for clock skew, and return by how much an exported time may differ."""
    if row["time"] is None:
        row["time"] = received_time_us
        return CORRECTED_TIME_TOLERANCE_US
    is_corrected_by_segment = call.get("timestamp") and (call.get("receivedAt") or call.get("originalTimestamp"))
    if sent_time_us is None or is_corrected_by_segment or not isinstance(row["time"], int):
        return EXPORT_TIME_RESOLUTION_US
    clock_skew_us = received_time_us - sent_time_us
    if abs(clock_skew_us) >= MIN_CLOCK_SKEW_US:
        row["time"] = min(max(row["time"] + clock_skew_us, MIN_TIME_US), MAX_TIME_US)
    return CORRECTED_TIME_TOLERANCE_US
