"""A table that could be read in two ways is read rightly, or both ways are named."""

import json
from pathlib import Path

import pytest

import entrenar as en
from entrenar import InputError
from entrenar.data.reading import Rows, read_rows
from entrenar.data.tables import read_table, task_of


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def saved(text, name="rows.csv"):
    Path(name).write_text(text, "utf-8")
    return name


def cells(text, name="rows.csv", **settings):
    return [list(row.fields.values()) for row in read_rows(saved(text, name), **settings)]


def train(text, **data):
    manifest = {"model": {"architecture": {"type": "sequential", "layers": [4]}}, "output": {"dir": "run"}}
    return en.load_model(en.train(manifest | {"data": {"train": saved(text), **data}}, force=True).path)


def test_text_keeps_its_spaces():
    assert cells("q,a\n  if x:,\tpass \nf, yes\n") == [["  if x:", "\tpass "], ["f", " yes"]]
    assert cells('q, a\nhi, there\nho, "  you"\n') == [["hi", "there"], ["ho", "  you"]]
    assert cells('q,a\nhi, "one, two"\n') == [["hi", "one, two"]]
    assert read_table(Rows(saved("q,a\nf, yes\n"))).cells("a") == ["yes"]


def test_stray_quotes(capsys):
    with pytest.raises(InputError, match="3 rows with stray quotes"):
        cells('q\tb\ta\n"Hi\t\tx\nHo\t\ty\nHm\t\t9"\n', "rows.tsv")
    with pytest.raises(InputError, match="line 3: this is one row with a quote around 2 lines, or 2 rows"):
        cells('q\ta\nWho?\tMe\nSay\t"Well\nSize?\t9"\n', "rows.tsv")
    assert cells('q\ta\nCode\t"if x:\n\tpass"\n', "rows.tsv") == [["Code", "if x:\n\tpass"]]
    assert cells('q,a\nSay,"Well\nthen, no"\n') == [["Say", "Well\nthen, no"]] and not capsys.readouterr().err
    assert (
        len(cells('q,a\nSay,"Well\nSize?,9"\n')) == 1
        and "or 2 rows with stray quotes" in capsys.readouterr().err
    )


@pytest.mark.parametrize(
    "text", ["I liked it a lot,yes\nNot for me,no\nIt was all right,yes\n", "5.1,3,a\n4.9,2,b\n4.7,8,a\n"]
)
def test_no_header(text):
    with pytest.raises(InputError, match=r"header or the first row.*data\.columns"):
        cells(text)
    names = ["x", "y", "z"][: text.split("\n")[0].count(",") + 1]
    assert len(cells(text, columns=names)) == len(cells(",".join(names) + "\n" + text, columns=names)) == 3
    with pytest.raises(InputError, match=r"line 1: .* under 4 columns.*data\.columns"):
        cells(text, columns=list("abcd"))


def test_no_header_and_no_sign_of_it():
    with pytest.raises(InputError, match=r"data\.columns"):
        train("red,a\ngreen,b\nblue,c\n")
    assert cells("Yes, it is\nNo, not that\n", columns=["text"]) == [["Yes, it is"], ["No, not that"]]


@pytest.mark.parametrize("header", ["0,1,2", "2019,2020,2021", "a,b,c", ",b,c", ",,c"])
def test_headers_that_are_headers(header, capsys):
    assert len(cells(f"{header}\n5,1,2\n1,0,7\n")) == 2 and not capsys.readouterr().err


def test_what_is_left_out_is_named(capsys):
    assert cells("Sales in May\n,a,,b,c\n0,1,x,2,3\n1,4,y,5,6\n") == [["1", "2", "3"], ["4", "5", "6"]]
    assert "'Sales in May'" in (said := capsys.readouterr().err) and "column 3 has no name" in said
    table = read_table(Rows([saved("a,b\n1,2\n"), saved("A\n3\n", "more.csv")]))
    assert table.cells("a") == ["1", "3"] and "more.csv lacks ['b']" in capsys.readouterr().err


NUMBERS = {
    "n;x\n1;1.500\n2;2.125\n": None,
    "n,x\n1,1.500\n2,800\n": None,
    "n;x\n1;1,500\n2;800\n": None,
    "n\tx\n-0,5\t1,500\n2\t2,125\n": None,
    "n,x\n1,1.500\n2,2.125\n": [1.5, 2.125],
    "n;x\n0.5;1.500\n2;2.125\n": [1.5, 2.125],
    "n;x\n1;1.500\n2;2.125.000\n": [1500, 2125000],
    'n,x\n1,"1,500"\n2,800\n': [1500, 800],
}


@pytest.mark.parametrize("text", NUMBERS)
def test_thousands_or_decimals(text):
    table = read_table(Rows(saved(text)))
    if NUMBERS[text]:
        assert table.values("x", "numeric").tolist() == NUMBERS[text]
    else:
        with pytest.raises(InputError, match=r"could be (1\.5 or 1500|1500 or 1\.5)\. Set data\.decimal"):
            table.values("x", "numeric")
        assert {read_table(Rows("rows.csv"), mark).values("x", "numeric")[0] for mark in ".,"} == {1.5, 1500}


def test_labels_or_a_number():
    with pytest.raises(InputError, match=r"number 2\.11, or the labels 2 and 11"):
        task_of(read_table(Rows(saved("x\ty\na\t2,11\nb\t5\nc\t1,7\n"))), "y")
    for text in "x;y\na;2,11\nb;5\n", "x\ty\na\t2,05\nb\t5\n", "x\ty\n-0,5\t2,11\n1\t5\n":
        assert task_of(read_table(Rows(saved(text))), "y") == "regression"


@pytest.mark.parametrize("size, settings", [("2.500,5", {}), ("2.500", {"decimal": "comma"})])
def test_predict_reads_as_training_did(size, settings, cli):
    model = train(
        f"size;day;label\n{size};25/03/2021;1,5\n700;01/02/2021;2,25\n900;03/02/2021;7\n", **settings
    )
    [right] = model.predict([{"size": 1200, "day": "2021-04-03"}])
    assert model.predict([{"size": "1.200", "day": "03/04/2021"}]) == [right]
    cli("predict", "run/model", "--data", saved("size,day\n1.200,03/04/2021\n", "new.csv"), "-o", "out.jsonl")
    assert json.loads(Path("out.jsonl").read_text())["prediction"] == right


def test_a_resume_notices_another_decimal_mark():
    train("x,label\n1.500,a\n2.250,b\n")
    en.train("run/manifest.yaml", ["data.decimal=point"], resume=True)
    with pytest.raises(InputError, match="Cannot resume"):
        en.train("run/manifest.yaml", ["data.decimal=comma"], resume=True)


def test_labels_as_written(cli, capsys):
    text = "x,label\n1,No\n2,NO\n3,NA\n4,Yes\n5,Yes.\n6,\n"
    assert train(text).features.target.vocabulary == ["No", "Yes", "Yes."]
    said = capsys.readouterr().err
    assert all(
        part in said for part in ("'No' and 'NO'", "'NA' (1 row)", "'Yes' and 'Yes.'", "data.exact_labels")
    )
    features = train(text, exact_labels=True).features
    assert (
        features.target.vocabulary == ["NA", "NO", "No", "Yes", "Yes."]
        and "Warning" not in capsys.readouterr().err
    )
    assert features.labels([read_table(Rows("rows.csv", limit=3))]).tolist() == [2, 1, 0]
    assert json.loads(cli("eval", "run/model", "--data", "rows.csv", "--json").out)["rows"] == 5


def test_predict_names_what_it_cannot_use(capsys):
    model = train("town,label\nRome,a\nOslo,b\n")
    capsys.readouterr()
    model.predict([{"town": "ROME"}, {"town": "Oslo."}, {"town": ""}])
    said = capsys.readouterr().err
    assert "does not know ['Oslo.'] in 'town'" in said and "Row 3: every input is missing" in said
