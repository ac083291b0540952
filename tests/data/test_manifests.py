import openpyxl
import pytest

from fedcrc.data.names import spelling_key
from fedcrc.errors import FedcrcError
from tests.data.files import find

HEADER = ["site", "case", "mask", "prediction"]


def rows(**columns):
    """Four cases of one hospital, with further columns."""
    cells = zip(*columns.values(), strict=True) if columns else [()] * 4
    body = [["Hôpital Général", f"00{i}", "m.png", "p.png", *more] for i, more in enumerate(cells)]
    return [[*HEADER, *(title.replace("_", " ") for title in columns)], *body]


def found(folder, table, name="cases.csv", encoding="utf-8", separator=",", **settings):
    for file in ("m.png", "p.png"):
        (folder / file).touch()
    if name.endswith(".xlsx"):
        book = openpyxl.Workbook()
        book.active.append(["Notes"])
        sheet = book.create_sheet()
        for row in table:
            sheet.append(row)
        sheet["B3"], sheet["B3"].number_format = 1, "000"
        book.save(folder / name)
    else:
        (folder / name).write_text("\r\n".join(map(separator.join, table)), encoding)
    settings |= {} if encoding.startswith("utf-8") else {"encoding": encoding}
    return find(kind="manifest", manifest=folder / name, **settings)


@pytest.mark.parametrize(
    "form",
    [
        {"encoding": "cp1252", "separator": ";"},
        {"encoding": "utf-16", "separator": "\t"},
        {"encoding": "utf-8-sig"},
        {"name": "cases.xlsx"},
    ],
)
def test_every_form_that_a_spreadsheet_saves_reads_alike(tmp_path, form):
    (site,), problems = found(tmp_path, rows(), **form)
    assert not problems and site.name == "Hôpital Général"
    assert [case.name for case in site.cases.values()] == ["000", "001", "002", "003"]


@pytest.mark.parametrize(
    "column",
    [{"Patient_Code": "aabb"}, {"video": "aaaa"}, {"Akte": "abca"}, {"MRN": ["7", "7", "", ""]}],
)
def test_a_column_that_could_be_the_patient_must_be_settled(tmp_path, column):
    (title,) = rows(**column)[0][4:]
    with pytest.raises(FedcrcError, match=f"under {title}.*data.columns.patient="):
        found(tmp_path, rows(**column))
    (site,), _ = found(tmp_path, rows(**column), columns={"patient": "none"})
    assert {case.patient for case in site.cases.values()} == {None} and title in site.notes[0]
    (site,), _ = found(tmp_path, rows(**column), columns={"patient": title})
    assert [case.patient or "" for case in site.cases.values()] == list(*column.values())


@pytest.mark.parametrize(
    "column", [{"accession": "abcd"}, {"modality": "cccc"}, {"remark": ["ok", "", "ok", ""]}]
)
def test_a_column_that_groups_no_cases_is_passed_over_by_name(tmp_path, column):
    (site,), problems = found(tmp_path, rows(**column))
    assert not problems and next(iter(column)) in site.notes[0]


def test_a_column_that_could_be_the_site_must_be_settled(tmp_path):
    table = [row[1:] for row in rows(patient="abcd", Study_Site="nnss")]
    with pytest.raises(FedcrcError, match=r"data.columns.site=Study Site"):
        found(tmp_path, table)
    sites, _ = found(tmp_path, table, columns={"site": "study site"})
    assert [(site.name, len(site.cases)) for site in sites] == [("n", 2), ("s", 2)]
    with pytest.raises(FedcrcError, match="Did you mean Study Site"):
        found(tmp_path, table, columns={"site": "Study Sit"})


@pytest.mark.parametrize(
    ("one", "other", "alike"),
    [
        ("St. Mary's", "st marys", True),
        ("Site-1", "Ｓｉｔｅ １", True),
        ("Köln", "Koln", True),
        ("007", "7.0", True),
        ("1-11", "11-1", False),
        ("A+", "A", False),
    ],
)
def test_names_that_differ_only_in_case_width_or_punctuation_are_alike(one, other, alike):
    assert (spelling_key(one) == spelling_key(other)) == alike


def test_one_slip_on_many_lines_is_one_message(tmp_path):
    table = [row[:2] + [cell.replace(".png", ".gone") for cell in row[2:]] for row in rows()]
    _, problems = found(tmp_path, [*table, ["Hôpital Général", "ok", "m.png", "p.png"]])
    assert len([problem for problem in problems if "do not exist" in problem]) == 1
