import csv
import gzip
import io
import re
from operator import attrgetter

import numpy as np
import pandas as pd
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from squnitary.tables.columns.inference import infer_columns
from squnitary.tables.columns.parsing import parse
from squnitary.tables.files import reading
from squnitary.tables.files.reading import Options, read_sheet
from squnitary.tables.files.writing import Result, write_results, write_table
from squnitary.tables.notes import TableWarning

pytestmark = pytest.mark.filterwarnings("ignore::squnitary.tables.notes.TableWarning")

CLEAN = "town,pay,day\nZürich,1234.5,2024-01-31\nNone,-0.25,2024-02-01\nOslo,,2024-12-24\n"
VARIANTS = {
    "byte-order mark": "\ufeff" + CLEAN,
    "windows": CLEAN.replace("\n", "\r\n"),
    "old mac": CLEAN.replace("\n", "\r"),
    "tabs": CLEAN.replace(",", "\t"),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "thousands points": CLEAN.replace(",", ";").replace(".", ",").replace("1234", "1.234"),
    "thousands commas": CLEAN.replace("1234.5", '"1,234.5"'),
    "spaces": CLEAN.replace(",", " , "),
    "empty rows": "\n" + CLEAN.replace("\nOslo", "\n\n,,\n  \nOslo") + "\n\n",
    "title": "Payroll\n\n" + CLEAN,
    "padded title": "Payroll,,\n,,\n" + CLEAN,
    "trailing separator": CLEAN.replace("\n", ",\n"),
    "total": CLEAN + "Total,1234.25,\n",
    "dollars": CLEAN.replace("1234.5", '"$1,234.50"').replace("-0.25", "-$0.25"),
    "euros": CLEAN.replace(",", ";").replace("1234.5", "1.234,50 €").replace("-0.25", "-0,25 €"),
    "per cent": CLEAN.replace("1234.5", "1234.5%").replace("-0.25", "-0.25 %"),
    "spaces around quotes": CLEAN.replace("Zürich,1234.5", '"Zürich" , "1,234.5" '),
    "single quotes": re.sub(r"[^,\n]+", r"'\g<0>'", CLEAN).replace("1234", "1,234"),
    "backslashes": CLEAN.replace("1234", r"1\,234").replace(",,", r",\N,"),
    "unpadded dates": CLEAN.replace("-0", "-").replace("-.25", "-0.25"),
    "minus sign": CLEAN.replace("-0.25", "−0.25"),
    "decomposed accent": CLEAN.replace("ü", "u\u0308"),
    "day first": CLEAN.replace("2024-01-31", "31/01/2024")
    .replace("2024-02-01", "01/02/2024")
    .replace("2024-12-24", "24/12/2024"),
    **{
        form: re.sub(
            r"2024-\d+-\d+", lambda day, form=form: f"{pd.Timestamp(day[0]):{form}}", CLEAN
        )
        for form in ("%d %b %Y", "%d-%b-%Y", "%d-%b-%y", "%b %d %Y", '"%A, %B %d, %Y"', "%d %B %Y")
    },
    **{hole: CLEAN.replace(",,", f",{hole},") for hole in ("NA", "#N/A", "null", "?", "None", "-")},
}


@pytest.fixture
def read(tmp_path):
    def read(content, name="table.csv", **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return read_sheet(tmp_path / name, Options(**options))

    return read


def meaning(values):
    columns = infer_columns(values, {}, ())
    return columns, [str(column.parse(values[column.name])) for column in columns]


@pytest.mark.parametrize("name", VARIANTS)
def test_files_as_people_save_them_mean_what_the_clean_one_does(read, name):
    assert meaning(read(VARIANTS[name]).values) == meaning(read(CLEAN).values)


def test_the_clean_file_and_its_parquet_twin(read):
    frame = pd.read_csv(
        io.StringIO(CLEAN), parse_dates=["day"], keep_default_na=False, na_values=""
    )
    for sheet in (read(CLEAN), read(frame.to_parquet(), "table.parquet")):
        town, pay, day = infer_columns(sheet.values, {}, ())
        assert set(town.labels) == {"Zürich", "None", "Oslo"}
        np.testing.assert_array_equal(pay.parse(sheet.values["pay"]), [1234.5, -0.25, np.nan])
        np.testing.assert_array_equal(day.parse(sheet.values["day"]), [19753, 19754, 20081])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "empty"),
        (CLEAN.encode("cp1252"), "--encoding"),
        (CLEAN.encode("utf-16"), "--encoding"),
        (CLEAN + "Rome,1", "Row 5 ends after 2 of the 3"),
        (CLEAN + "Rome,1,2024-01-01,x", "Row 5 has more cells"),
        ("Title\n" + CLEAN + "a,1,2024-01-01\n" * 200 + "a,b,c,d", "Row 206 has more cells"),
        (CLEAN + 'Rome,1,"2024', "unmatched quote"),
        ("a,b,a\n1,2,3\n", "Two columns are named 'a'"),
        ("1,2.5\n3,4\n", "--header-row 0"),
        ("a;b\n1,234;x\n5;y\n", "row 2: '1,234' may hold decimals or thousands"),
        ("a,b\n01/02/2024,x\n03/04/2024,y\n", "--date-format '%d/%m/%Y'"),
        (b"PAR1 cut short PAR1", "not a whole Parquet file"),
    ],
)
def test_a_file_that_cannot_be_read_safely_names_the_cause(read, content, message):
    with pytest.raises(ValueError, match=message):
        read(content)


def test_a_cell_may_be_long(read):
    assert read(f'a,b\n"{"x, " * 70_000}",1\ny,2\n').cells["a"].str.len().tolist() == [210_000, 1]


@pytest.mark.parametrize("name", ["t.csv.gz", "t.csv.bz2", "t.tsv.xz"])
def test_compressed_files_are_read_and_written(read, tmp_path, name):
    cells = read(CLEAN).cells
    write_table(cells, tmp_path / name)
    assert pd.read_csv(tmp_path / name, sep="\t" if "tsv" in name else ",").pay[0] == 1234.5
    content = (tmp_path / name).read_bytes()
    pd.testing.assert_frame_equal(read(content, name).cells, cells)
    with pytest.raises(ValueError, match="Cannot read"):
        read(content[:-9], name)


def test_the_limit_of_size_counts_what_a_file_expands_to(read, monkeypatch):
    monkeypatch.setattr(reading, "MAX_BYTES", 1000)
    with pytest.raises(ValueError, match="larger than the limit"):
        read(gzip.compress(b"a\n" * 1000), "t.csv.gz")


def test_options_settle_what_is_ambiguous(read):
    text = "01/02/2024;1,234;NA\n03/04/2024;-999;ZA\n"
    options = {"decimal": ",", "date_format": "%m/%d/%Y", "missing": ("-999",), "header_row": 0}
    values = read(text.encode("utf-16"), encoding="utf-16", **options).values
    assert values.fillna("").to_numpy().tolist() == [
        ["2024-01-02", "1.234", "NA"],
        ["2024-03-04", "", "ZA"],
    ]


@pytest.mark.parametrize("name", ["title", "total", "empty rows"])
def test_rows_that_are_left_out_are_reported(read, name):
    with pytest.warns(TableWarning, match="left out"):
        read(VARIANTS[name])


def test_formulas_stay_text_and_negative_numbers_stay_numbers(tmp_path):
    risky = ["=1+1", "+A1", "-1+2", "@SUM(A1)", "\t=1", "-cmd|x"]
    plain = ["-3", "-2.5e-3", "-1,5", "+4", "a=b", "-5%"]
    write_table(pd.DataFrame({"=a": risky, "b": plain, "c": -1.5}), tmp_path / "out.csv")
    rows = list(csv.reader(io.StringIO((tmp_path / "out.csv").read_text())))
    assert rows == [
        ["'=a", "b", "c"],
        *(["'" + a.replace("\t", "\t'"), b, "-1.5"] for a, b in zip(risky, plain, strict=True)),
    ]
    back = read_sheet(tmp_path / "out.csv", Options(), columns=())
    assert back.values["=a"].tolist() == [text.strip() for text in risky]


@given(st.lists(st.text("ab,;\"'\n\r\t é", max_size=6), min_size=1, max_size=5))
def test_cells_survive_writing_and_reading(tmp_path_factory, texts):
    path = tmp_path_factory.mktemp("cells") / "out.csv"
    write_table(pd.DataFrame({"n": "x", "text": texts, "m": "y"}), path)
    assert read_sheet(path, Options()).cells["text"].tolist() == texts


def test_a_quoted_cell_after_a_space_is_one_cell_without_its_quotes(read):
    sheet = read('a, "b, c", d\n1, "x, z", 2\n3, y ,"say, ""hi"" "\n')
    assert list(sheet.cells) == ["a", "b, c", "d"]
    assert sheet.cells.to_numpy().tolist() == [["1", "x, z", " 2"], ["3", " y ", 'say, "hi" ']]


@pytest.mark.parametrize(
    "cells",
    [["$5", "€5"], ["12%", "0.12"], ["$5", "$10", "$15", "$20", "$25+"], ["1,5"] * 4 + ["more"]],
)
def test_two_units_and_labels_that_look_like_amounts_stay_as_written(read, cells):
    assert read("".join(f"{cell};x\n" for cell in ["a", *cells])).values["a"].tolist() == cells


@pytest.mark.parametrize("cells", [["1", "2", "3"], ["0", "1"], ["0,5", "1,5"], ["5%", "6%"]])
@pytest.mark.parametrize("error", ["#DIV/0!", "#NAME?", "#¡VALOR!", "Err:502"])
def test_a_spreadsheets_error_among_few_values_is_named(read, cells, error):
    text = "".join(f"{cell};x\n" for cell in ["a", error, *cells])
    with pytest.raises(ValueError, match=f"row 2: '{re.escape(error)}' is not .* as missing"):
        infer_columns(read(text).values, {}, ())
    assert infer_columns(read(text, missing=(error,)).values, {}, ())[0].kind != "categorical"


@pytest.mark.parametrize(
    ("form", "scale"),
    [
        ("${}M", 1e6),
        ("{}k", 1e3),
        ("£{}bn", 1e9),
        ("€{}m", 1e6),
        ("{} kg", 1),
        ("{}m", 1),
        ("{} km/h", 1),
    ],
)
def test_a_unit_is_read_and_written_alike_in_a_file_and_a_frame(read, form, scale):
    numbers = np.arange(15) + 0.5
    frame = pd.DataFrame({"a": [form.format(number) for number in numbers], "b": "x"})
    for values, styles in (
        parse(frame)[:2],
        attrgetter("values", "styles")(read(frame.to_csv(index=False))),
    ):
        np.testing.assert_array_equal(values.a.astype(float), scale * numbers)
        assert styles["a"].write(values.a) == frame.a.tolist()


def test_multiples_may_differ_from_cell_to_cell():
    cells = [*(f"${n}K" for n in range(900, 912)), "$1.2M", "$75"]
    assert parse(pd.DataFrame({"a": cells})).values.a.astype(float).tolist()[-3:] == [
        911e3,
        1.2e6,
        75,
    ]


@pytest.mark.parametrize("form", ["%Y-%m", "%m/%Y", "%b %Y", "%B %Y"])
def test_months_are_dates(form):
    months = pd.date_range("2020", periods=30, freq="MS")
    assert parse(pd.DataFrame({"a": months.strftime(form)})).values.a.tolist() == list(
        months.astype(str)
    )


def test_a_model_reads_one_ambiguous_cell_as_it_read_its_table():
    table = parse(pd.DataFrame({"day": ["13/02/2024", "01/03/2024"], "n": ["1.234,5", "2,5"]}))
    row = pd.DataFrame({"day": ["01/02/2024"], "n": ["1.234"]})
    found = parse(row, columns=infer_columns(table.values, {}, ()), styles=table.styles)
    assert found.values.iloc[0].tolist() == ["2024-02-01", "1234"]


def test_an_escaped_quote_stays_in_its_cell(read):
    assert read('a,b\n"say \\"hi\\", x",1\nC:\\x,2\n').cells.a.tolist() == ['say "hi", x', "C:\\x"]


def test_a_two_digit_year_gets_a_note(read):
    with pytest.warns(TableWarning, match="'day' has two-digit years"):
        sheet = read("day,n\n31/01/24,1\n01/02/70,2\n")
    assert sheet.values["day"].tolist() == ["2024-01-31", "1970-02-01"]


@pytest.mark.parametrize(
    ("cells", "value", "expected"),
    [
        (["$1,200.50", "$3.00"], -12345.6, "-$12,345.60"),
        (["1.200,5 €", "3 €"], 12345.0, "12.345 €"),
        (["12%", "7.5%"], 3.25, "3.25%"),
        (["01", "02", "03"], 2, "02"),
        (["31 Jan 2024", "01 Feb 2024"], "2024-03-05", "05 Mar 2024"),
    ],
)
def test_a_new_cell_is_written_as_its_column_is(read, tmp_path, cells, value, expected):
    text = "\ufeff" + "".join(f"{cell};x\n" for cell in ["a", *cells])
    sheet = read(text + ";x\n")
    result = Result(sheet.values.fillna(value), pd.DataFrame(index=sheet.values.index))
    write_results(sheet, [result], infer_columns(sheet.values, {}, ()), {}, tmp_path / "out.csv")
    assert (tmp_path / "out.csv").read_text(encoding="utf-8") == f"{text}{expected};x\n"


@given(st.lists(st.text('a=＝@,;|"\t\n ', min_size=1, max_size=6), min_size=1, max_size=5))
@example(["x;=1+1", "＝1+1", 'x;"=1+1"', "x\n@A1", "x|-2+3"])
def test_no_separator_uncovers_a_formula_and_reading_undoes_the_guards(tmp_path_factory, texts):
    path = tmp_path_factory.mktemp("formulas") / "out.csv"
    write_table(pd.DataFrame({"n": "x", "text": texts, "m": "y"}), path)
    for separator in ",;|\t":
        pieces = re.split(f"[{separator}\n]", path.read_text(encoding="utf-8"))
        assert not any(piece.lstrip('" ').startswith(tuple("=＝@-")) for piece in pieces)
    values = read_sheet(path, Options(), columns=()).values["text"]
    assert values.fillna("").tolist() == [text.strip() for text in texts]


def test_numbers_inside_text_need_no_guard(tmp_path):
    write_table(pd.DataFrame({"a": ["1;-2;+3", "x - y", "-€5"]}), tmp_path / "out.csv")
    assert "'" not in (tmp_path / "out.csv").read_text(encoding="utf-8")
