"""Merged cells, multiple worksheets and swapped dates in workbooks."""

import zipfile
from datetime import datetime

import polars as pl
import pytest
from xlsxwriter import Workbook

from clickheat import ClickheatError
from clickheat.data.ingest.reader import read

HEADER = ("user", "time", "event", "item")
ROWS = [
    ("ann", "2024-06-05 10:00:00", "view", "k1"),
    ("ann", "2024-06-06 10:00:00", "purchase", "k1"),
    ("bob", "2024-06-13 10:00:00", "view", "k2"),
    ("bob", "2024-06-14 10:00:00", "purchase", "k2"),
    ("cy", "2024-06-15 10:00:00", "view", None),
]


def write_workbook(path, **rows_by_worksheet):
    with Workbook(path, {"default_date_format": "yyyy-mm-dd hh:mm"}) as workbook:
        for name, rows in rows_by_worksheet.items():
            worksheet = workbook.add_worksheet(name)
            for row_index, row in enumerate(rows):
                worksheet.write_row(row_index, 0, row)
    return path


def list_rows(events):
    text_table = events.table.with_columns(pl.col("time").dt.to_string("%Y-%m-%d %H:%M:%S"))
    return text_table.select(HEADER).sort("time").rows()


@pytest.mark.parametrize(("row_offset", "column_offset"), [(0, 0), (3, 27)])
def test_merged_cell_fills_its_rows_and_empty_cell_stays_null(tmp_path, row_offset, column_offset):
    with Workbook(tmp_path / "shop.xlsx") as workbook:
        worksheet = workbook.add_worksheet()
        for first_row_index in (row_offset + 1, row_offset + 3):
            for column_index in (column_offset, column_offset + 3):
                worksheet.merge_range(first_row_index, column_index, first_row_index + 1, column_index, "")
        worksheet.write_row(row_offset, column_offset, HEADER)
        for row_index, row in enumerate(ROWS):
            cells = (None, *row[1:3], None) if row_index % 2 else row
            worksheet.write_row(row_offset + 1 + row_index, column_offset, cells)
    assert list_rows(read(tmp_path / "shop.xlsx")) == ROWS


def test_worksheets_without_header_continue_the_table(tmp_path):
    path = write_workbook(tmp_path / "shop.xlsx", first=[HEADER, *ROWS[:2]], second=ROWS[2:4], third=ROWS[4:])
    assert list_rows(read(path)) == ROWS


def test_rows_repeated_on_another_worksheet_count_once(tmp_path):
    events = read(write_workbook(tmp_path / "shop.xlsx", orders=[HEADER, *ROWS[1::2]], events=[HEADER, *ROWS]))
    assert list_rows(events) == ROWS
    assert events.dropped_row_counts == {"also in an overlapping file": 2}


def test_large_and_almost_empty_worksheet_raises_error(tmp_path):
    with Workbook(tmp_path / "shop.xlsx") as workbook:
        worksheet = workbook.add_worksheet()
        worksheet.write_row(0, 0, HEADER)
        worksheet.write(29_999, 999, "note")
    with pytest.raises(ClickheatError, match="spans 30,000,000 cells"):
        read(tmp_path / "shop.xlsx")


def test_skipped_worksheet_is_reported(tmp_path):
    events = read(write_workbook(tmp_path / "shop.xlsx", notes=[("Exported", "2024-06-16")], events=[HEADER, *ROWS]))
    assert list_rows(events) == ROWS
    assert "other tables: notes" in events.warnings[0]


@pytest.mark.parametrize("text_format", ["06/{}/2024 10:00", "{}.06.2024 10:00"])
@pytest.mark.parametrize("is_swapped", [True, False])
def test_dates_are_swapped_back_only_if_the_spreadsheet_swapped_them(tmp_path, text_format, is_swapped):
    times = [datetime(2024, day, 6, 10) if is_swapped else datetime(2024, 6, day, 10) for day in (5, 6)]
    times += [text_format.format(day) for day in (13, 14, 15)]
    rows = [(row[0], time, *row[2:]) for row, time in zip(ROWS, times, strict=True)]
    events = read(write_workbook(tmp_path / "shop.xlsx", events=[HEADER, *rows]))
    assert list_rows(events) == ROWS
    assert any("swapped" in warning for warning in events.warnings) == is_swapped


def format_ods_cell(value, row_span=1):
    attributes = f'office:value-type="string" table:number-rows-spanned="{row_span}"'
    return f"<table:table-cell {attributes}><text:p>{value}</text:p></table:table-cell>"


@pytest.mark.parametrize("offset", [0, 3])
def test_merged_ods_cell_fills_its_rows(tmp_path, offset):
    covered_cell = "<table:covered-table-cell/>"
    rows = [
        list(map(format_ods_cell, HEADER)),
        [format_ods_cell("ann", 2), *map(format_ods_cell, ROWS[0][1:3]), format_ods_cell("k1", 2)],
        [covered_cell, *map(format_ods_cell, ROWS[1][1:3]), covered_cell],
        list(map(format_ods_cell, ROWS[4][:3])),
    ]
    empty_cells = f'<table:table-cell table:number-columns-repeated="{offset}"/>' if offset else ""
    empty_rows = f'<table:table-row table:number-rows-repeated="{offset}">{empty_cells}</table:table-row>'
    content = "".join(f"<table:table-row>{empty_cells}{''.join(cells)}</table:table-row>" for cells in rows)
    namespaces = " ".join(
        f'xmlns:{name}="urn:oasis:names:tc:opendocument:xmlns:{name}:1.0"' for name in ("office", "table", "text")
    )
    with zipfile.ZipFile(tmp_path / "shop.ods", "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", "<manifest/>")
        archive.writestr(
            "content.xml",
            f'<office:document-content {namespaces}><office:body><office:spreadsheet><table:table table:name="a">'
            f"{empty_rows if offset else ''}{content}"
            "</table:table></office:spreadsheet></office:body></office:document-content>",
        )
    assert list_rows(read(tmp_path / "shop.ods")) == [*ROWS[:2], ROWS[4]]
