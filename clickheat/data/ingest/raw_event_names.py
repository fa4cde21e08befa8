"""Interpret raw event names, which are the text in an export, before they are merged into canonical names."""

import polars as pl

from clickheat.data.ingest import privacy
from clickheat.data.ingest.export import Export
from clickheat.data.ingest.formats.vendors import Vendor
from clickheat.data.ingest.roles import assign_roles

MAX_EVENT_NAME_LENGTH = 200


def sanitize_event_name(raw_name: str, vendor: Vendor) -> str:
    """Return the name for `raw_name` if it is an event code of `vendor`. Otherwise trim, scrub and truncate it."""
    name = raw_name.strip()
    if decoded_name := vendor.event_by_code.get(name.removesuffix(".0")):
        return decoded_name
    scrubbed_name = privacy.scrub_text(name[: 2 * MAX_EVENT_NAME_LENGTH])  # the slice bounds the regex time
    return scrubbed_name[:MAX_EVENT_NAME_LENGTH]


def is_purchase(events: pl.Series, export: Export) -> pl.Series:
    """Return whether each raw name in `events` has the purchase role, regardless of the other names in the chunk."""
    names = {raw_name: sanitize_event_name(raw_name, export.vendor) for raw_name in events.unique().drop_nulls()}
    roles: dict[str, str] = {}
    for name in names.values():
        roles |= assign_roles([name], export.plan.get("conversion"), export.site.roles)
    return events.is_in([raw_name for raw_name, name in names.items() if roles.get(name) == "purchase"])
