import numpy as np
import pytest

from curvrl.errors import UserError
from curvrl.tasks.completion import sheet
from curvrl.tasks.completion.long import LongTable, is_long
from curvrl.tasks.completion.wide import WideTable

WIDE = "city,rain,sun,wind\nZürich,1.5,,-3\nOslo,2.25,7,4\nLima,,8.5,1200\n"
MATRIX = [[1.5, np.nan, -3], [2.25, 7, 4], [np.nan, 8.5, 1200]]
LONG = "user,film,rating\n1,10,1.5\n1,20,2\n2,10,3\n2,20,4.5\n3,10,5\n3,20,1\n"
FORMS = {
    "clean": lambda text: text.encode(),
    "decimal commas": lambda text: text.replace(",", ";").replace(".", ",").encode("cp1252"),
    "tabs": lambda text: text.replace(",", "\t").encode("utf-16"),
    "windows": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "blank rows": lambda text: text.replace("\n", "\n\n,,\n").encode(),
    "NA": lambda text: text.replace(",,", ",NA,").encode(),
    "title": lambda text: f"My table, 2024\n\n{text}".encode(),
    "spaces": lambda text: text.replace(",", ", ").upper().encode(),
}


@pytest.fixture
def read(tmp_path):
    def read(content):
        (tmp_path / "in.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
        cells = sheet.read_sheet(tmp_path / "in.csv")
        if is_long(cells):
            return LongTable(cells, None, None, None).matrix.toarray()
        return WideTable(cells, None, None, None).matrix

    return read


@pytest.mark.parametrize("form", FORMS)
def test_files_as_people_save_them(read, form):
    np.testing.assert_array_equal(read(FORMS[form](WIDE)), MATRIX)
    np.testing.assert_array_equal(read(FORMS[form](LONG)), [[1.5, 2], [3, 4.5], [5, 1]])


@pytest.mark.parametrize(
    "text",
    [
        "1.5,,-3\n2.25,7,4\n,8.5,1200\n",
        ",0,1,2\n0,1.5,,-3\n1,2.25,7,4\n2,,8.5,1200\n",
        'city,2021,2022,2023\na,1.5,,-3\nb,2.25,7,4\nc,,8.5,"1,200"\nTotal,3.75,15.5,1201\n',
        "rain,sun,wind,city\n1.5,,-3,a\n2.25,7,4,b\n,8.5,1200,c\n",
    ],
)
def test_headers_labels_and_totals_are_told_from_values(read, text):
    np.testing.assert_array_equal(read(text), MATRIX)


def test_a_named_value_may_stand_in_any_column(read):
    backwards = "\n".join(",".join(line.split(",")[::-1]) for line in LONG.split())
    np.testing.assert_array_equal(read(backwards), read(LONG).T)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (WIDE.replace(",7,", ",seven,"), "line 3, column 3: 'seven' is not a number"),
        (WIDE + "Rome,,,\n", r"line 5 \('Rome'\) has no observed value"),
        (WIDE.replace(",7,", ",,").replace("8.5", ""), r"column 3 \('sun'\) has no observed value"),
        (WIDE.replace("Zürich", "Zürich, CH"), "line 2 has 5 cells"),
        (LONG + "2,10,1\n", "line 8 repeats the cell '2, 10' of line 4"),
        ("x;a;b\nr;1,234;2\ns;3;4\n", "Give --decimal"),
        ("", "is empty"),
    ],
)
def test_a_fault_is_named_with_its_place(read, text, message):
    with pytest.raises(UserError, match=message):
        read(text)


def test_a_file_past_the_limit_is_refused(read, monkeypatch):
    monkeypatch.setattr(sheet, "MAX_BYTES", 10)
    with pytest.raises(UserError, match="limit"):
        read(WIDE)
