"""Locate the header row of a delimited file or a worksheet, and derive unique column names from it.

>>> find_header_row([["Shop report"], [], ["User ID", "Date", "Action"], ["7", "2024-10-26", "view"]])
2
"""

import re
from collections.abc import Sequence

from clickheat.data.ingest.formats.vendors import GENERIC_TABLE, VENDORS
from clickheat.data.ingest.parsing.fields import normalize_column_name

HEADER_SEARCH_ROWS = 60
# The number of recognized column names that makes a row a certain header, and a probable one.
SUFFICIENT_HEADER_NAME_COUNT = 3
PROBABLE_HEADER_NAME_COUNT = 2
MIN_TABLE_WIDTH_FRACTION = 0.75  # of the widest row; narrower leading rows are titles
# A numeric date, a date with the name of its month, a time of day, or an epoch.
TIME_VALUE_PATTERN = re.compile(r"\d{1,4}[-/.]\w{1,3}[-/.]\d{2}|.{0,30}\b\d{1,2}:\d\d|[12]\d{9,18}(\.\d+)?$|20\d{6}$")

_RECOGNIZED_NAMES = {
    normalize_column_name(field_path)
    for vendor in (GENERIC_TABLE, *VENDORS.values())
    for field_paths in vendor.fields.values()
    for field_path in field_paths
}


def count_recognized_names(names: Sequence[str | None]) -> int:
    """Return how many distinct `names` are column names of a supported format."""
    return len({normalize_column_name(name) for name in names if name} & _RECOGNIZED_NAMES)


def find_time_indices(row: Sequence[str | None]) -> list[int]:
    """Return the indices of the dates and times in `row`. A header has none."""
    return [index for index, value in enumerate(row) if value and TIME_VALUE_PATTERN.match(value)]


def find_header_row(rows: Sequence[Sequence[str | None]]) -> int:
    """Return the index of the header in `rows`.

    This is the row with the most recognized column names, if it is a certain header. Otherwise it is the last probable
    header up to the first full-width row, or else that row.
    """
    name_counts = [count_recognized_names(row) for row in rows]
    if max(name_counts) >= SUFFICIENT_HEADER_NAME_COUNT:
        return name_counts.index(max(name_counts))
    widths = [sum(bool(value and value.strip()) for value in row) for row in rows]
    min_table_width = max(widths) * MIN_TABLE_WIDTH_FRACTION
    first_wide_index = next(index for index, width in enumerate(widths) if width >= min_table_width)
    probable_indices = [
        index for index in range(first_wide_index + 1) if name_counts[index] >= PROBABLE_HEADER_NAME_COUNT
    ]
    return max(probable_indices, default=first_wide_index)


def make_column_names(header: Sequence[str | None]) -> list[str]:
    """Return the names in `header`, adding the column number to empty and duplicate names."""
    names: dict[str, None] = {}
    for column_number, raw_name in enumerate(header, 1):
        name = (raw_name or "").strip() or f"column_{column_number}"
        names[f"{name} (column {column_number})" if name in names else name] = None
    return list(names)
