"""Files as people save them."""

import json
import tracemalloc

import pandas
import pytest

from entrenar import InputError
from entrenar.data import TokenDataset
from entrenar.data.cells import to_date, to_number
from entrenar.data.delimited import LARGEST_ROW
from entrenar.data.reading import read_rows
from entrenar.data.tables import Table
from support import write_rows

ROWS = [
    {"name": "Zoë, “Z”", "size": 1234.5},
    {"name": 'two\n"lines"', "size": -0.25},
    {"name": "€", "size": 7.0},
]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
CSV = pandas.DataFrame(ROWS).to_csv(index=False, lineterminator="\n")
TEXTS = {
    "plain.jsonl": JSONL,
    "blank lines.JSONL": "\n" + JSONL.replace("}\n", "}\n\n  \n").rstrip(),
    "list.json": json.dumps(ROWS, indent=2, ensure_ascii=False),
    "list.jsonl": json.dumps(ROWS),
    "plain.csv": CSV,
    "capitals.csv": CSV.replace("name,size", " Name , SIZE") + "\n,\n",
    "title.csv": "Sizes in 2024\n\n" + CSV,
    "padded title.csv": "Sizes in 2024,\n,\n" + CSV,
    "hint.csv": "sep=;\n" + pandas.DataFrame(ROWS).to_csv(index=False, sep=";", lineterminator="\n"),
    "german.csv": pandas.DataFrame(ROWS).to_csv(index=False, sep=";", decimal=",", lineterminator="\n"),
    "plain.tsv": pandas.DataFrame(ROWS).to_csv(index=False, sep="\t", lineterminator="\n"),
}


def assert_reads_as_rows(path):
    table = Table(read_rows(path), path)
    assert table.values("name", "text").tolist() == [row["name"] for row in ROWS]
    assert table.values("size", "numeric").tolist() == [row["size"] for row in ROWS]


@pytest.mark.parametrize(
    "encoding, newline",
    [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("cp1252", "\r\n"), ("utf-8", "\r")],
)
@pytest.mark.parametrize("name", TEXTS)
def test_reads_like_the_clean_file(name, encoding, newline, tmp_path):
    (tmp_path / name).write_text(TEXTS[name], encoding, newline=newline)
    assert_reads_as_rows(tmp_path / name)


def test_parquet(tmp_path):
    pandas.DataFrame(ROWS).to_parquet(tmp_path / "rows.parquet")
    assert_reads_as_rows(tmp_path / "rows.parquet")


BROKEN = {
    "cut.jsonl": (b'{"a": 1}\n\n{"a": \n', "line 3: this is not valid JSON"),
    "list.jsonl": (b'{"a": 1}\n"a"\n', "line 2: a row must be a JSON object"),
    "open.json": (b'[{"a": 1},\n', "not closed"),
    "deep.jsonl": (b'{"a": ' * 100_000, "line 1: .*nested too deeply"),
    "long.jsonl": (b'{"a": "' + b"x" * 2 * LARGEST_ROW + b'"}', "line 1: .*over the limit"),
    "long.csv": (b"a,b\n" + b"x" * 2 * LARGEST_ROW, "line 2: .*over the limit"),
    "bytes.jsonl": ('{"a": "é"}\n'.encode() + b'{"a": "\xc3', "line 2: this is not text"),
    "ragged.csv": (b"a,b\n1,2\n3,4\n1,2,3\n", "line 4: 3 cells under 2 columns"),
    "quote.csv": (b'a,b\n1,2\n3,4\n1,"2\n', "Close the quotes"),
    "twice.csv": (b"a,A\n1,2\n", "two columns are named"),
    "fake.parquet": (b"a,b\n", "cannot be read as Parquet"),
    "rows.xlsx": (b"PK", "cannot be read as a workbook"),
    "rows.xls": (b"PK", "cannot tell the format"),
}


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_file_is_named_with_its_line(name, tmp_path):
    contents, message = BROKEN[name]
    (tmp_path / name).write_bytes(contents)
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        list(read_rows(tmp_path / name))


def test_rows_are_not_held_as_python_objects(tmp_path):
    peaks = []
    for count in 3000, 9000:
        write_rows(path := tmp_path / "rows.jsonl", [{"input_ids": [1000] * 20, "note": "x" * 8000}] * count)
        tracemalloc.start()
        assert len(TokenDataset(path, None)) == count
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] - peaks[0] < 6000 * 8000 / 10


def test_numbers_and_dates_as_spreadsheets_write_them():
    assert [to_number(text) for text in ["1,234.5", "$ 12", "(3)", "−1e3", "5%", "1,5", "inf"]] == [
        1234.5, 12, -3, -1000, 5, None, None,
    ]  # fmt: skip
    assert to_number("1.234,5", ",") == 1234.5
    assert {to_date(text) for text in ["1970-02-03", "2/3/1970", "3 Feb 1970", "February 3rd, 1970"]} == {33}
