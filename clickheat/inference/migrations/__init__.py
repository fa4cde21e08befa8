"""Convert what earlier releases stored to the current format, in memory. The stored files are never modified.

The code that loads a run or its segments calls this package once, and then handles only the current format.

Packages below `inference` cannot import this one, so they read these stored values themselves:

- `rules` in a read plan is absent from the runs and rendered directories of version 0.1.0 (`ingest`).
- `orders`, `telemetry_events` and `epoch_shift_us` are absent from the read plans of formats 1 and 2 (`ingest`).
- `lost` and `measures` are absent from the rendered directories of version 0.1.0 (`ingest`, `heatmap`).

The server migrates its own database, because that migration modifies the file.
"""

from pathlib import Path
from typing import Any

from clickheat.inference.migrations import format_1, format_2


def upgrade_run(description: dict[str, Any], directory: Path) -> tuple[dict[str, Any], dict[str, bytes]]:
    """Convert the run in `directory`, whose model.json contains `description`, to the current format.

    Return the converted description, and the contents of every file that had to be converted, by file name.
    """
    converted_files = {}
    if description["format_version"] == 1:
        converted_files = format_1.convert_files(description, directory)
        description = format_1.convert_description(description, directory)
    if description["format_version"] == 2:
        description = format_2.convert_description(description, directory)
    return description, converted_files


def upgrade_segments(json_data: dict[str, Any]) -> dict[str, Any]:
    """Convert the contents of a segments.json file to the current format."""
    if json_data["format_version"] == 1:
        return format_1.convert_segments(json_data)
    return json_data
