"""Read the cell ranges of an .xlsx or .ods workbook that fastexcel does not expose: merged cells and the used range."""

import io
import re
import zipfile
from collections.abc import Iterator
from typing import NamedTuple
from xml.etree import ElementTree

import numpy as np
import polars as pl

from clickheat.core.errors import ClickheatError

MERGED_RANGE_PATTERN = re.compile(rb"""mergeCell\s+ref=["']([A-Z]+)(\d+):[A-Z]+(\d+)["']""")
DIMENSION_PATTERN = re.compile(rb'dimension ref="[A-Z]+\d+:([A-Z]+)(\d+)"')
NON_EMPTY_CELL_PATTERN = re.compile(rb'c r="([A-Z]+)(\d+)"[^>/]*>')
ODS_ROW_SPAN_PATTERN = re.compile(rb"""number-rows-spanned=["'](?!1["'])""")
ODS_TABLE_NAMESPACE = "{urn:oasis:names:tc:opendocument:xmlns:table:1.0}"
# fastexcel allocates every cell of the used range. A larger range must have this fraction of non-empty cells.
MAX_SPARSE_CELL_COUNT = 20_000_000
MIN_NON_EMPTY_FRACTION = 0.01


class MergedRange(NamedTuple):
    """The first column of a merged range. The indices start at 0 and are inclusive."""

    column_index: int
    first_row_index: int
    last_row_index: int


def find_merged_ranges(origin: object, archive: zipfile.ZipFile) -> dict[str, list[MergedRange]]:
    """Return the merged ranges of each worksheet of the workbook `archive`, by worksheet name.

    Raise an error that names `origin` if a worksheet is too sparse to load.
    """
    relationships = ElementTree.fromstring(archive.read("xl/_rels/workbook.xml.rels"))
    target_by_id = {element.attrib["Id"]: element.attrib["Target"] for element in relationships}
    ranges_by_name = {}
    for worksheet_element in ElementTree.fromstring(archive.read("xl/workbook.xml")).iterfind(".//{*}sheet"):
        relationship_id = next(value for key, value in worksheet_element.items() if key.endswith("}id"))
        member = "xl/" + target_by_id[relationship_id].removeprefix("/").removeprefix("xl/")
        worksheet_xml = archive.read(member)
        _check_used_range(origin, worksheet_xml)
        ranges_by_name[worksheet_element.attrib["name"]] = [
            MergedRange(_parse_column_index(letters), int(first_row) - 1, int(last_row) - 1)
            for letters, first_row, last_row in MERGED_RANGE_PATTERN.findall(worksheet_xml)
        ]
    return ranges_by_name


def find_ods_merged_ranges(archive: zipfile.ZipFile) -> dict[str, list[MergedRange]]:
    """Return the merged ranges of each worksheet of the OpenDocument `archive`, by worksheet name."""
    content = archive.read("content.xml")
    ranges_by_name: dict[str, list[MergedRange]] = {}
    if not ODS_ROW_SPAN_PATTERN.search(content):
        return ranges_by_name
    merged_ranges: list[MergedRange] = []
    row_index = 0
    for _, element in ElementTree.iterparse(io.BytesIO(content)):
        if element.tag == f"{ODS_TABLE_NAMESPACE}table-row":
            merged_ranges += _iter_ods_row_ranges(element, row_index)
            row_index += _get_ods_count(element, "number-rows-repeated")
            element.clear()
        elif element.tag == f"{ODS_TABLE_NAMESPACE}table":
            ranges_by_name[element.get(f"{ODS_TABLE_NAMESPACE}name", "")] = merged_ranges
            merged_ranges = []
            row_index = 0
    return ranges_by_name


def _iter_ods_row_ranges(row: ElementTree.Element, row_index: int) -> Iterator[MergedRange]:
    column_index = 0
    for cell in row:
        if (row_count := _get_ods_count(cell, "number-rows-spanned")) > 1:
            yield MergedRange(column_index, row_index, row_index + row_count - 1)
        column_index += _get_ods_count(cell, "number-columns-repeated")


def _get_ods_count(element: ElementTree.Element, attribute: str) -> int:
    text = element.get(ODS_TABLE_NAMESPACE + attribute, "")
    return int(text) if text.isdecimal() else 1


def fill_merged_cells(worksheet: pl.DataFrame, merged_ranges: list[MergedRange]) -> pl.DataFrame:
    """Copy the value of each of `merged_ranges` to all of its rows. The columns of `worksheet` are named by index."""
    source_rows_by_column: dict[str, np.ndarray] = {}
    column_names = set(worksheet.columns)
    for column_index, first_row_index, last_row_index in merged_ranges:
        name = str(column_index)
        if name not in source_rows_by_column and name in column_names:
            source_rows_by_column[name] = np.arange(len(worksheet))
        if name in source_rows_by_column:
            source_rows_by_column[name][first_row_index : last_row_index + 1] = first_row_index
    return worksheet.with_columns(worksheet[name].gather(rows) for name, rows in source_rows_by_column.items())


def _check_used_range(origin: object, worksheet_xml: bytes) -> None:
    """Raise an error if the used range of `worksheet_xml` exceeds `MAX_SPARSE_CELL_COUNT` and is almost empty."""
    dimension = DIMENSION_PATTERN.search(worksheet_xml)
    if dimension and (_parse_column_index(dimension[1]) + 1) * int(dimension[2]) <= MAX_SPARSE_CELL_COUNT:
        return
    # The declared dimension may be missing, or include cells that are only formatted.
    column_letters = set()
    row_count = 0
    non_empty_count = 0
    for cell in NON_EMPTY_CELL_PATTERN.finditer(worksheet_xml):
        column_letters.add(cell[1])
        row_count = max(row_count, int(cell[2]))
        non_empty_count += 1
    cell_count = row_count * (max(map(_parse_column_index, column_letters), default=0) + 1)
    if cell_count > max(MAX_SPARSE_CELL_COUNT, non_empty_count / MIN_NON_EMPTY_FRACTION):
        raise ClickheatError(
            f"{origin} has a worksheet that spans {cell_count:,} cells, almost all empty, and the limit is "
            f"{MAX_SPARSE_CELL_COUNT:,}. Delete the cells outside the table."
        )


def _parse_column_index(letters: bytes) -> int:
    column_number = 0
    for letter in letters:
        column_number = column_number * 26 + letter - ord("A") + 1
    return column_number - 1
