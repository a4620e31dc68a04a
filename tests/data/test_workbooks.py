import datetime

import openpyxl
import pytest
import xlwt
from odf import opendocument, table, text

from asc_jax.data.corpus import DataOptions
from asc_jax.data.sources.layouts import read_source
from asc_jax.errors import UserError

ROWS = [
    ["Spring survey"],
    [],
    ["file", "label", "fold", "start", "end"],
    ["a.wav", 7, 1.0, 0.1 + 0.2, 2],
    ["b.wav", "007", 2, 1.234, 1e4],
]


def write_xlsx(path, sheets, modify_sheet=lambda sheet: None):
    workbook = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = workbook.create_sheet(name)
        for row in rows:
            sheet.append(row)
        modify_sheet(sheet)
    workbook.save(path)
    return path


def write_xls(path, sheets):
    workbook = xlwt.Workbook()
    for name, rows in sheets.items():
        sheet = workbook.add_sheet(name)
        for row_index, row in enumerate(rows):
            for column_index, value in enumerate(row):
                sheet.write(row_index, column_index, value)
    workbook.save(path)
    return path


def write_ods(path, sheets):
    workbook = opendocument.OpenDocumentSpreadsheet()
    for name, rows in sheets.items():
        workbook.spreadsheet.addElement(sheet := table.Table(name=name))
        for row in rows:
            sheet.addElement(table_row := table.TableRow())
            for value in row or [""]:
                attributes = (
                    {} if isinstance(value, str) else {"valuetype": "float", "value": value}
                )
                table_row.addElement(
                    cell := table.TableCell(**attributes or {"valuetype": "string"})
                )
                cell.addElement(text.P(text=str(value)))
    workbook.save(str(path))
    return path


def read_listing(path, **options):
    return read_source(str(path), DataOptions(**options))


@pytest.mark.parametrize("write_workbook", [write_xlsx, write_xls, write_ods])
def test_workbook_cells_are_read_as_displayed(tmp_path, write_workbook):
    path = write_workbook(
        tmp_path / f"clips.{write_workbook.__name__.removeprefix('write_')}",
        {"Notes": [["by Ann"]], "Clips": ROWS},
    )
    (tmp_path / f"~${path.name}").touch()
    for listing in (read_listing(path), read_listing(tmp_path)):
        clips = [(clip.name, clip.label, clip.start_s, clip.end_s) for clip in listing.clips]
        assert clips == [("a.wav", "7", 0.3, 2), ("b.wav", "007", 1.234, 10_000)]
        assert len(listing.folds) == 2 and not listing.problems
        assert listing.clips[0].origin == f"{path.name}, sheet 'Clips', row 4"


def test_time_typed_cells_are_parsed(tmp_path):
    def read_time_cells(start, end):
        path = write_xlsx(tmp_path / "a.xlsx", {"A": [ROWS[2], ["a.wav", "x", None, start, end]]})
        return read_listing(path)

    (clip,) = read_time_cells(datetime.time(0, 1, 2, 500_000), datetime.timedelta(hours=25)).clips
    assert (clip.start_s, clip.end_s) == (62.5, 90_000)
    for time_of_day in (datetime.time(6, 30), datetime.datetime(2024, 5, 1, 6, 30)):
        assert [problem.kind for problem in read_time_cells(time_of_day, time_of_day).problems] == [
            "unclear_times"
        ]
    assert [problem.kind for problem in read_time_cells("#REF!", 1).problems] == ["bad_times"]


def test_several_clip_sheets_require_the_sheet_option(tmp_path):
    path = write_xlsx(tmp_path / "a.xlsx", {"May": ROWS[:4], "June": ROWS})
    with pytest.raises(UserError, match=r"'May', 'June'.*data.sheet"):
        read_listing(path)
    assert len(read_listing(path, sheet="june").clips) == 2
    (problem,) = read_listing(write_xlsx(path, {"May": ROWS, "June": ROWS[3:]})).problems
    assert "also named in 'June'" in problem.message


def test_merged_cell_applies_to_each_of_its_rows(tmp_path):
    rows = [["file", "label", "site"], ["a.wav", "x", "pond"], ["b.wav", "y"]]
    path = write_xlsx(tmp_path / "a.xlsx", {"A": rows}, lambda sheet: sheet.merge_cells("C2:C3"))
    assert read_listing(path).site_columns == {"site": ["pond", "pond"]}


def test_oversized_sheet_is_rejected_before_loading(tmp_path):
    path = write_xlsx(tmp_path / "a.xlsx", {"A": ROWS}, lambda sheet: sheet.cell(10**6, 10**4, "x"))
    with pytest.raises(UserError, match="over the limit"):
        read_listing(path)
