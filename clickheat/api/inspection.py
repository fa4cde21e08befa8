"""`inspect`: summarize and validate an export."""

from typing import Any

from clickheat.api.common import parse_options
from clickheat.api.configuration import ExportConfig
from clickheat.data.ingest.events import Events, Source
from clickheat.data.ingest.export import Export


@parse_options
def inspect(events: Source, *, config: ExportConfig) -> dict[str, Any]:
    """Return what was read, which rows were dropped and why, and `warnings` about the quality of the data."""
    export = events if isinstance(events, Events) else Export.open(events, config.reading.to_plan())

    # These import Numba, so they come after the export is opened: an unreadable file is then refused quickly.
    from clickheat.data.shards.shards import open_shards
    from clickheat.data.validation.input_summary import build_input_summary
    from clickheat.data.validation.validator import DataValidator

    with open_shards(export, {}, config.sharding, validation=config.validation) as shards:
        return build_input_summary(DataValidator.from_shards(shards))
