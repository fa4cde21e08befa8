"""Read the tables in an Excel or OpenDocument workbook as text."""

import io
import zipfile
from dataclasses import dataclass
from decimal import Decimal
from typing import NamedTuple, Self
from xml.etree import ElementTree

import polars as pl

from clickheat.core.errors import ClickheatError
from clickheat.data.ingest.containers.cell_ranges import (
    MergedRange,
    fill_merged_cells,
    find_merged_ranges,
    find_ods_merged_ranges,
)
from clickheat.data.ingest.containers.headers import (
    HEADER_SEARCH_ROWS,
    SUFFICIENT_HEADER_NAME_COUNT,
    count_recognized_names,
    find_header_row,
    find_time_indices,
    make_column_names,
)
from clickheat.data.ingest.containers.table_sources import TableSource
from clickheat.data.ingest.limits import check_column_count
from clickheat.data.ingest.parsing.date_order import restore_swapped_dates
from clickheat.data.ingest.sources import InputFile, check_zip_archive, translate_read_errors

LONG_INTEGER_PATTERN = r"^[1-9]\d{16,}$"  # Excel stores about 16 significant digits


class Worksheet(NamedTuple):
    """The cells of a worksheet as text, in columns that are named by their index."""

    cells: pl.DataFrame
    header_index: int

    @property
    def header(self) -> list[str]:
        """The column names. If the worksheet has no header, these are the values of a data row."""
        return make_column_names(self.cells.row(self.header_index))

    def extract_table(self) -> pl.DataFrame:
        """Return the rows below the header, with the header as column names."""
        return self.name_columns(self.cells.slice(self.header_index + 1))

    def name_columns(self, cells: pl.DataFrame) -> pl.DataFrame:
        """Return `cells`, which may lack empty columns, with the header of this worksheet as column names."""
        all_columns = pl.concat([self.cells.clear(), cells], how="diagonal")
        return all_columns.rename(dict(zip(self.cells.columns, self.header, strict=True)))

    def is_continued_by(self, other: Self) -> bool:
        """Return whether `other` has no header, and has its times in the same columns as this worksheet."""
        if self.header_index + 1 == len(self.cells) or not set(other.cells.columns) <= set(self.cells.columns):
            return False
        time_columns = other._find_time_columns(other.header_index)
        own_time_columns = self._find_time_columns(self.header_index + 1)
        has_enough_columns = other.cells.width >= SUFFICIENT_HEADER_NAME_COUNT
        return has_enough_columns and not time_columns.isdisjoint(own_time_columns)

    def _find_time_columns(self, row_index: int) -> set[str]:
        return {self.cells.columns[index] for index in find_time_indices(self.cells.row(row_index))}


@dataclass(kw_only=True)
class WorkbookSource(TableSource):
    """A workbook. Its worksheets are read like separate files, so that rows that they share count once."""

    worksheets: list[TableSource]

    @classmethod
    def from_file(cls, file: InputFile) -> Self:
        """Load the worksheets of `file` that contain its table."""
        worksheets = _load_worksheets(file)
        tables = _select_tables(file, worksheets)
        warnings = []
        if skipped_names := [name for name in worksheets if name not in tables]:
            warnings.append(f"Worksheets of {file} passed over as other tables: {', '.join(skipped_names)}.")

        all_rows = pl.concat(tables.values()) if tables else pl.DataFrame()
        for column in all_rows.get_columns():
            restored_column = restore_swapped_dates(column)
            if restored_column is not column:
                all_rows = all_rows.with_columns(restored_column)
                warnings.append(
                    f"{file}: a spreadsheet swapped day and month in the dates of column {column.name!r} that it "
                    "converted, and left the others as text. They were swapped back."
                )

        sources = []
        offset = 0
        for name, table in tables.items():
            origin = f"{file} (worksheet {name!r})" if len(tables) > 1 else str(file)
            sources.append(TableSource(origin=origin, table=all_rows.slice(offset, len(table)).lazy()))
            offset += len(table)
        sources = sources or [TableSource(origin=str(file))]
        sources[0].warnings = tuple(warnings)
        return cls(origin=str(file), table=all_rows.lazy(), worksheets=sources)


def read_worksheets(file: InputFile) -> dict[str, pl.DataFrame]:
    """Return the table in each non-empty worksheet of `file`, by the worksheet's name."""
    return {name: worksheet.extract_table() for name, worksheet in _load_worksheets(file).items()}


def _select_tables(file: InputFile, worksheets: dict[str, Worksheet]) -> dict[str, pl.DataFrame]:
    """Return the table in each of `worksheets` that has or continues the header. There must be only one header.

    If any worksheet has recognized column names, worksheets with other headers are omitted.
    """
    if not worksheets:
        return {}
    recognized_names = [
        name
        for name, worksheet in worksheets.items()
        if count_recognized_names(worksheet.header) >= SUFFICIENT_HEADER_NAME_COUNT
    ]
    main_name = next(iter(recognized_names or worksheets))
    main_worksheet = worksheets[main_name]
    tables = {}
    for name, worksheet in worksheets.items():
        if name != main_name and name not in recognized_names and main_worksheet.is_continued_by(worksheet):
            non_blank_cells = worksheet.cells.filter(pl.any_horizontal(pl.all().is_not_null()))
            tables[name] = main_worksheet.name_columns(non_blank_cells)
        elif name in recognized_names or not recognized_names:
            tables[name] = worksheet.extract_table()
    if len({tuple(table.columns) for table in tables.values()}) > 1:
        raise ClickheatError(
            f"{file} has several different tables (worksheets {', '.join(tables)}). "
            "Save the required one as a separate file."
        )
    return tables


def _load_worksheets(file: InputFile) -> dict[str, Worksheet]:
    """Return the non-empty worksheets of `file` by name."""
    import fastexcel

    content = b"".join(file.iter_bytes())
    worksheets = {}
    try:
        merged_ranges = _read_merged_ranges(file, content)
        workbook = fastexcel.read_excel(content)
        for name in workbook.sheet_names:
            loaded_worksheet = workbook.load_sheet(name, header_row=None, skip_rows=0, dtypes="string")
            check_column_count(file, loaded_worksheet.width)
            if loaded_worksheet.height and loaded_worksheet.width:
                cells = loaded_worksheet.to_polars()
                cells.columns = [str(column.absolute_index) for column in loaded_worksheet.selected_columns]
                worksheets[name] = _build_worksheet(cells, merged_ranges.get(name, []))
    except fastexcel.FastExcelError, KeyError, ElementTree.ParseError, zipfile.BadZipFile:
        with translate_read_errors(file):
            raise OSError("it is not a complete Excel workbook") from None
    return worksheets


def _read_merged_ranges(file: InputFile, content: bytes) -> dict[str, list[MergedRange]]:
    """Return the merged ranges in `content` by worksheet name. Those of an .xls file are not read."""
    if not content.startswith(b"PK"):  # an .xls file is not a zip archive
        return {}
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        check_zip_archive(file, archive)
        if "content.xml" in archive.namelist():
            return find_ods_merged_ranges(archive)
        return find_merged_ranges(file, archive) if "xl/workbook.xml" in archive.namelist() else {}


def _build_worksheet(cells: pl.DataFrame, merged_ranges: list[MergedRange]) -> Worksheet:
    """Fill the `merged_ranges` of `cells`, remove the leading blank rows, and locate the header."""
    first_row_index = cells.select(pl.any_horizontal(pl.all().is_not_null()).arg_max()).item()
    header_index = find_header_row(cells.slice(first_row_index, HEADER_SEARCH_ROWS).rows())
    cells = fill_merged_cells(cells, merged_ranges).slice(first_row_index)
    return Worksheet(pl.DataFrame([_mark_rounded_integers(column) for column in cells]), header_index)


def _mark_rounded_integers(column: pl.Series) -> pl.Series:
    """Rewrite the long integers of `column` in scientific notation if all of them are exact floats.

    Such integers were probably rounded by Excel, and `parse_ids` rejects scientific notation.
    """
    long_integers = column.filter(column.str.contains(LONG_INTEGER_PATTERN)).unique().to_list()
    if long_integers and all(float(digits) == int(digits) for digits in long_integers):
        return column.replace(long_integers, [f"{Decimal(digits):.16E}" for digits in long_integers])
    return column
