import csv
import io
from types import SimpleNamespace

import numpy as np
import pytest

from curvrl.common.tables import write_csv
from curvrl.errors import UserError
from curvrl.tasks.completion import sheet
from curvrl.tasks.completion.long import LongTable
from curvrl.tasks.completion.roles import is_long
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
    "units": lambda text: text.replace("\n", "\n-,[mm],(h)\n", 1).encode(),
    "bars": lambda text: text.replace(",", "|").replace(".", ",").encode(),
    "spaces": lambda text: text.replace(",", ", ").upper().encode(),
}


@pytest.fixture
def table(tmp_path):
    def write_and_read(name, content, *options):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return sheet.read_sheet(tmp_path / name, *options)

    def table(content, asked=None, encoding=None, missing=(), columns=None):
        cells = write_and_read("in.csv", content, encoding, missing)
        if columns or is_long(cells):
            return LongTable(cells, None, None, asked and write_and_read("ask.csv", asked), columns)
        return WideTable(cells, None, None, None)

    return table


@pytest.fixture
def read(table):
    def read(content, **options):
        matrix = table(content, **options).matrix
        return matrix if isinstance(matrix, np.ndarray) else matrix.toarray()

    return read


class FakeCompletion:
    """Stands in for a fit: the prediction is 100 times the row plus the column, and a wide table's gaps are -7."""

    def __init__(self, table):
        self.table = table

    def predict(self, rows, columns):
        return 100.0 * rows + columns

    def filled(self):
        return np.nan_to_num(self.table.matrix, nan=-7)


def output_rows(table):
    return [list(row) for row in table.completed_rows(FakeCompletion(table))]


@pytest.mark.parametrize("form", FORMS)
def test_common_file_formats_give_the_same_matrix(read, form):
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
def test_headers_labels_and_totals_are_not_read_as_values(read, text):
    np.testing.assert_array_equal(read(text), MATRIX)


def test_a_named_value_may_stand_in_any_column(read):
    backwards = "\n".join(",".join(line.split(",")[::-1]) for line in LONG.split())
    np.testing.assert_array_equal(read(backwards), read(LONG).T)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (WIDE.replace(",7,", ",seven,"), "line 3, column 3: 'seven' is not a number"),
        (WIDE.replace("Zürich", "Zürich, CH"), "line 2 has 5 cells"),
        (LONG + "2,10,1\n", "line 8 repeats the cell '2, 10' of line 4"),
        ("x;a;b\nr;1,234;2\ns;3;4\n", "Give --decimal"),
        ("", "is empty"),
        (WIDE.replace("Zürich", "東京　").encode("shift-jis"), "give --encoding"),
        (LONG.encode("utf-16-le"), "give --encoding"),
        (LONG.replace("user,film,rating", "0,1,2"), "Give --header"),
        (LONG.replace("user,film,rating", "3,30,five"), "Give --header"),
        ("Oslo,317,101,422\n" + "".join(f"{name},1.3,,{len(name)}.7\n" for name in ("a", "bb", "c")), "Give --header"),
        ("area,a,b\n10115,1,\n80331,2,4\n20095,,5\n50667,3,1\n", "Give --labels"),
        ("area,a,b\n10115,1,\n80331,2,4\n10115,,5\n50667,3,1\n", "Give --labels"),
        ("who,a,b\n" + "".join(f"{n * 5 % 9},{n},{n % 3 or ''}\n" for n in range(9)), "Give --labels"),
        ("who,a,b\n17,1.5,\n4,20.2,4.1\n9,,5.5\n12,3.3,1.2\n", "Give --labels"),
        ("shop," + LONG.replace("user", "buyer").replace("\n", "\nx,", 6).replace("x,1", "y,1"), "Give --columns"),
    ],
)
def test_a_malformed_or_ambiguous_file_is_refused_with_its_position_or_a_flag(read, text, message):
    with pytest.raises(UserError, match=message):
        read(text)


@pytest.mark.parametrize(("limit", "most"), [("MAX_BYTES", len(WIDE.encode())), ("MAX_CELLS", 16), ("MAX_FILLED", 14)])
def test_a_file_past_a_limit_is_refused(read, monkeypatch, limit, most):
    monkeypatch.setattr(sheet, limit, most)
    np.testing.assert_array_equal(read(WIDE), MATRIX)
    monkeypatch.setattr(sheet, limit, most - 1)
    with pytest.raises(UserError, match="limit"):
        read(WIDE)


RATINGS = np.array([[1, 5, np.nan, 2], [4, np.nan, 3, 2], [np.nan, 1, 5, 5], [3, 3, 4, np.nan], [2, 4, 1, 1]])


@pytest.mark.parametrize(
    ("header", "labels"),
    [
        ("user,101,205,317,422", "ann bob cy di ed"),
        ("user,4,2,5,3", "5 1 4 2 3"),
        ("critic,317,101,422,205", "ann bob cy di ed"),
        (",101,205,317,422", "17 4 9 12 30"),
        ("postcode,a,b,c,d", "10115 80331 20095 10115 60311"),
        ("area,a,b,c,d", "01067 80331 20095 50667 60311"),
        ("city,zip,a,b,c,d", "a,10115 b,80331 c, d,50667 e,60311"),
        ("101,205,317,422", ""),
    ],
)
def test_numbers_that_are_ids_are_not_values(read, header, labels):
    starts = [f"{label}," for label in labels.split()] or [""] * 5
    lines = [start + ",".join(f"{value:g}" for value in row) for start, row in zip(starts, RATINGS, strict=True)]
    np.testing.assert_array_equal(read("\n".join([header, *lines])), RATINGS)


def test_a_code_is_a_gap_only_among_the_values(read, table):
    text = "id,98,99,100\n98,1,99.0,2\n99,X,3,4\n100,5,6,99\n"
    assert output_rows(table(text, missing=["99", "x"]))[1:3] == [["98", "1", "-7", "2"], ["99", "-7", "3", "4"]]
    coded = table(LONG.replace("1,10,1.5", "1,10,1"), missing=["1"])
    assert list(coded.labels[0]) == ["1", "2", "3"] and coded.matrix.nnz == 4
    bare = "\n".join(",".join(f"{value:g}" for value in row) for row in np.nan_to_num(RATINGS, nan=99))
    np.testing.assert_array_equal(read(bare, missing=["99"]), RATINGS)


def test_a_footnote_is_not_an_unseen_row(table):
    wide = table(WIDE + "Rome,,,\nSource: the weather office,,,\nProvisional\n")
    assert output_rows(wide)[4:] == [["Rome", "-7", "-7", "-7"]]


@pytest.mark.parametrize(
    ("header", "line", "columns"),
    [
        ("id,user,film,rating", "{n},{0},{1},{2}", None),
        (",user,film,stars", "{n},{0},{1},{2}", None),
        ("user,film,timestamp,stars", "{0},{1},97830{n},{2}", None),
        ("film,price,stars,user", "{1},9,{2},{0}", ["User", "1", "stars"]),
    ],
)
def test_extra_columns_of_a_long_table_are_ignored(read, header, line, columns):
    lines = [line.format(*record.split(","), n=n) for n, record in enumerate(LONG.split()[1:])]
    np.testing.assert_array_equal(read("\n".join([header, *lines]), columns=columns), read(LONG))


def test_column_names_identify_a_long_table_whose_ids_seldom_repeat(read):
    np.testing.assert_array_equal(read("userId,movieId,rating\n1,10,4\n1,20,\n2,30,5"), [[4, 0, 0], [0, 0, 5]])


SQUARE = "user,item,rating\n" + "".join(f"{user},{item},3\n" for user in (1, 2, 3) for item in (1, 2, 3, 4))


@pytest.mark.parametrize(
    "asked",
    [
        "1,2\n3,1",
        "item,user\n2,1\n1,3",
        "Item ID;user_id\n2;1\n1;3",
        ",when,item,user\n0,4,2,1\n1,4,1,3",
        "film,user\n2,1\n1,3",
        "row,column\n1.0,2.0\n03,1",
    ],
)
def test_the_columns_of_a_cells_file_are_matched_by_name(table, asked):
    assert [row[-1] for row in output_rows(table(SQUARE, asked))][-2:] == ["1", "200"]


@pytest.mark.parametrize("asked", ["4,1\n4,2", "a,b,c\n1,2,3"])
def test_a_cells_file_with_an_ambiguous_column_order_is_refused(table, asked):
    with pytest.raises(UserError, match="Give it the header 'user,item'"):
        table(SQUARE, asked)


def test_labels_that_look_alike_are_kept_apart_with_a_note(table):
    long = table(SQUARE + "03,1,3\n", "03,4\n3,4\n3.0,4")
    assert "'03' and '3' are taken for different labels." in long.notes
    assert [row[-1] for row in output_rows(long)] == ["3", "303", "403"]


def test_a_first_line_of_new_ids_is_not_a_header(table):
    assert output_rows(table(SQUARE, "u9,i9\n1,2")) == [["u9", "i9", "304"], ["1", "2", "1"]]


WESTERN = [
    "Tromsø",
    "São Paulo",
    "Müller\u2019s",
    "a €5",
    "Œuvre",
    "Lima, Peru",
    "a;b",
    'say "hi"',
    "x|y",
    "two\nlines",
]
ALPHABETS = {
    **dict.fromkeys(["utf-8", "utf-8-sig", "utf-16"], (*WESTERN, "🙂", "🎬🍿", "Москва", "東京", "Łódź")),
    "cp1252": WESTERN,
    "cp1250": ["Łódź", "Plzeň", "Győr"],
    "shift-jis": ["東京", "大阪"],
}


@pytest.mark.parametrize("layout", ["wide", "long"])
def test_random_file_formats_read_back_as_the_same_matrix_and_labels(table, layout):
    for seed in range(200):
        random = np.random.default_rng(seed)

        def pick(*options, random=random):
            return options[random.integers(len(options))]

        encoding = pick(*ALPHABETS)
        separator = pick(",", ";", "\t", "|")
        ending = pick("\n", "\r\n", "\r")
        gap = pick("", "NA", "#N/A", "null", "?", "-999", "unknown")
        decimal_mark = pick(".", ",")
        thousands_mark = pick("", " ", "'")
        shape = random.integers(4, 9, 2)
        matrix = (random.normal(size=shape) * pick(1, 50, 1e6)).round(2)
        matrix[np.arange(shape[0]), random.integers(shape[1], size=shape[0])] = np.nan
        rows, columns = (
            pick(
                [f"{pick(*ALPHABETS[encoding])} n{n}" for n in range(size)],
                [f"{n}" for n in 7 * random.permutation(size)],
            )
            for size in shape
        )
        marks = str.maketrans({",": thousands_mark, ".": decimal_mark})
        texts = [[gap if np.isnan(value) else f"{value:,.2f}".translate(marks) for value in row] for row in matrix]
        if layout == "wide":
            lines = [["id", *columns], *([row, *row_texts] for row, row_texts in zip(rows, texts, strict=True))]
        else:
            cells = [[rows[i], columns[j], texts[i][j]] for i, j in random.permutation([*np.ndindex(*shape)])]
            lines = [["user", "item", "value"], *cells]
        file = io.StringIO(newline="")
        file.write(pick("", f"A title{ending}{ending}"))
        quoting = csv.QUOTE_ALL if ending == "\r" else pick(csv.QUOTE_MINIMAL, csv.QUOTE_ALL)
        csv.writer(file, delimiter=separator, lineterminator=ending, quoting=quoting).writerows(lines)

        given_encoding = encoding if encoding in ("cp1250", "shift-jis") else pick(None, None, encoding)
        parsed = table(file.getvalue().encode(encoding), encoding=given_encoding, missing=["-999", "unknown"])
        if layout == "wide":
            output = output_rows(parsed)
            values = parsed.matrix
            assert output[0][1:] == columns and [row[0] for row in output[1:]] == rows, seed
        else:
            values = np.full(shape, np.nan)
            for i, j, value in zip(*parsed.matrix.coords, parsed.matrix.data, strict=True):
                values[rows.index(parsed.labels[0][i]), columns.index(parsed.labels[1][j])] = value
        np.testing.assert_array_equal(values, matrix, f"seed {seed}")


NO_QUANTITIES = {
    "day": ["2024-01-31", "2024-02-29", "", "2024-04-30", "2024-05-31", "2024-06-30"],
    "on": ["31.01.2024", "29.02.2024", "", "30.04.2024", "31.05.2024", "30.06.2024"],
    "at": ["08:15", "09:00", "NA", "12:30", "17:45", "23:59"],
    "flat": ["12A", "7B", "3", "41C", "", "9A"],
    "firm": ["3M", "Acme", "7-Eleven", "(none)", "-", "@shop"],
    "reach": ["+49 30 1234", "+1 (555) 010", "", "+44 20 79", "+33 1 42", "-"],
    "branch": ["00123", "04500", "", "12000", "00007", "31000"],
    "seen": ["20240131", "20240229", "20230101", "", "20240531", "20220630"],
    "year": ["1999", "2004", "", "2004", "2011", "1987"],
    "product code": ["4711", "815", "", "4711", "99", "1234"],
    "line": ["1", "2", "3", "4", "5", "6"],
    "notes": [""] * 6,
}
QUANTITIES = [[1.5, 20.25, -3], [2.5, np.nan, 4], [np.nan, 8.5, 12], [0.5, 7, 1], [4.5, 9.5, np.nan], [3, 11.5, 2.5]]


@pytest.mark.parametrize("place", range(4))
@pytest.mark.parametrize("name", NO_QUANTITIES)
def test_a_non_quantity_column_is_copied_unchanged_from_any_position(table, tmp_path, name, place):
    rows = [["rain", "sun", "wind"], *([f"{value}".replace("nan", "") for value in row] for row in QUANTITIES)]
    for row, cell in zip(rows, [name, *NO_QUANTITIES[name]], strict=True):
        row.insert(place, cell)
    write_csv(tmp_path / "given.csv", rows)
    wide = table((tmp_path / "given.csv").read_bytes())
    np.testing.assert_array_equal(wide.matrix, QUANTITIES)
    write_csv(tmp_path / "out.csv", wide.completed_rows(SimpleNamespace(filled=lambda: np.ones((6, 3)))))
    assert [row[place] for row in csv.reader((tmp_path / "out.csv").open())] == [name, *NO_QUANTITIES[name]]


def test_text_columns_are_read_as_neither_header_nor_values(table):
    wide = table("1.5,red,,Oslo\n2.5,blue,7.5,Lima\n,red,8.5,Rome\n0.5,green,9.25,Bern\n")
    np.testing.assert_array_equal(wide.matrix, [[1.5, np.nan], [2.5, 7.5], [np.nan, 8.5], [0.5, 9.25]])
    long = table(LONG.replace("rating", "day,stars").replace("0,", "0,2024-01-31,"))
    assert sorted(long.matrix.data) == [1, 1.5, 2, 3, 4.5, 5]
    long = table("".join(f"{day},{line}\n" for day, line in zip(["when", *"abcdef"], LONG.split(), strict=True)))
    assert long.matrix.shape == (3, 2)


def test_numbers_with_a_unit_are_refused_unless_they_are_kept(table, tmp_path):
    with pytest.raises(UserError, match="--keep"):
        table("rain,mass,sun\n1.5,2 kg,\n2.5,3 kg,7\n,4 kg,8.5\n")
    assert WideTable(sheet.read_sheet(tmp_path / "in.csv"), None, None, None, ["Mass"]).matrix.shape == (3, 2)


@pytest.mark.parametrize(
    ("label", "saved_as", "given"),
    [
        ("Tromsø São Paulo", "cp1252", None),
        ("🙂", "utf-8", None),
        ("🙂", "utf-32", None),
        ("Łódź", "cp1250", "windows-1250"),
        ("Łódź", "utf-16-be", "utf-16-be"),
        ("Łódź", "utf-8-sig", "cp1250"),
    ],
)
def test_the_encoding_is_a_byte_order_marks_else_the_given_one_else_utf8_else_cp1252(tmp_path, label, saved_as, given):
    (tmp_path / "in.csv").write_bytes(WIDE.replace("Zürich", label).encode(saved_as))
    assert sheet.read_sheet(tmp_path / "in.csv", given).cells[:2, 0].tolist() == ["city", label]


@pytest.mark.parametrize(
    ("given", "message"), [("utf-8", "not text in utf-8"), ("utf-9", "not an encoding"), ("hex", "not an encoding")]
)
def test_a_wrong_encoding_is_refused(table, given, message):
    with pytest.raises(UserError, match=message):
        table(WIDE.encode("cp1252"), encoding=given)


@pytest.mark.parametrize("line", ["Total,90,17", "Grand total:,,17"])
def test_a_long_tables_total_is_not_an_observation(table, line):
    long = table(f"{LONG}{line}\n")
    assert long.matrix.toarray().tolist() == [[1.5, 2], [3, 4.5], [5, 1]]
    assert "line 8 is a total" in long.notes[0]


def test_a_label_that_recurs_is_no_total(read):
    assert read(LONG.replace("\n3,", "\nTotal,")).tolist() == [[1.5, 2], [3, 4.5], [5, 1]]
