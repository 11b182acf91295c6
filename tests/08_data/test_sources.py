"""The same rows, wherever they come from."""

import bz2
import datetime
import gzip
import json
import lzma
import shutil
import zipfile
from pathlib import Path

import openpyxl
import pandas
import pyarrow
import pytest

import entrenar as en
from entrenar import InputError
from entrenar.data import TokenDataset, compressed
from entrenar.data.delimited import LARGEST_ROW
from entrenar.data.reading import read_rows
from hub_stand_in import serving
from support import WORDS, tiny_tokenizer, write_rows

ROWS = [{"prompt": f"the {a}", "completion": f"{b} runs"} for a, b in zip(WORDS[:8], WORDS[3:])]
FRAME = pandas.DataFrame(ROWS)
JSONL = "".join(json.dumps(row) + "\n" for row in ROWS).encode()
PACKERS = {
    "gz": gzip.compress, "bz2": bz2.compress, "xz": lzma.compress, "zst": lambda data: pyarrow.compress(data, "zstd", asbytes=True),
}  # fmt: skip


@pytest.fixture(autouse=True)
def parts(tmp_path, monkeypatch):
    """The rows in three files of a folder, among the things that lie about in one."""
    monkeypatch.chdir(tmp_path)
    Path("parts/more").mkdir(parents=True)
    write_rows("parts/a.jsonl", ROWS[:3])
    FRAME[3:6].to_csv("parts/b.csv.gz", index=False)
    FRAME[6:].to_excel("parts/more/c.xlsx", index=False)
    for name in "README.md", "notes.txt", "._a.jsonl", "dataset_info.json", "more/~$c.xlsx":
        Path("parts", name).write_text("not rows")


def fields(source, **settings):
    return [row.fields for row in read_rows(source, **settings)]


@pytest.mark.parametrize("ending", PACKERS)
def test_compressed_files(ending):
    path, pack = Path(f"rows.jsonl.{ending}"), PACKERS[ending]
    path.write_bytes(pack(JSONL[:50]) + pack(JSONL[50:]))
    assert fields(path) == ROWS
    for damaged in pack(JSONL)[:-9], JSONL:
        path.write_bytes(damaged)
        with pytest.raises(InputError, match=f"{path} cannot be unpacked"):
            fields(path)


def test_limits_hold_for_what_is_unpacked(monkeypatch):
    Path("long.csv.zst").write_bytes(PACKERS["zst"](b"a,b\n" + b"x" * 2 * LARGEST_ROW))
    with pytest.raises(InputError, match="line 2: this row is over the limit"):
        fields("long.csv.zst")
    monkeypatch.setattr(compressed, "FREE_SIZE", 1000)
    Path("blank.jsonl.zst").write_bytes(PACKERS["zst"](b"\n" * 10**6))
    shutil.copy("parts/more/c.xlsx", "swollen.xlsx")
    with zipfile.ZipFile("swollen.xlsx", "a", zipfile.ZIP_DEFLATED) as book:
        book.writestr("xl/more.xml", " " * 10**7)
    for name in "blank.jsonl.zst", "swollen.xlsx":
        with pytest.raises(InputError, match="unpacks to over the limit"):
            fields(name)


def test_folders_patterns_and_lists(capsys):
    assert fields("parts") == ROWS
    assert "reading 3 files" in (said := capsys.readouterr().err) and "notes.txt" in said
    assert fields(["parts/[ab].*", Path("parts/more")]) == fields("parts/**/*") == ROWS
    assert fields(["parts/more", "parts/a.jsonl"], limit=3) == [*ROWS[6:], ROWS[0]]
    Path("parts").rename("parts [2]")
    assert fields(Path("parts [2]/*.jsonl").resolve()) == ROWS[:3]
    for name in "parts", "parts [2]/*.tsv":
        with pytest.raises(InputError, match=r"there (is no such file|are no data files)"):
            fields(name)


def test_held_out_files_in_a_folder_are_pointed_out(capsys):
    for name in "train", "test":
        write_rows(f"parts/{name}.jsonl", ROWS)
    fields("parts")
    assert "both training and held-out files" in capsys.readouterr().err


def test_every_source_gives_the_same_tokens():
    sources = ["parts", ["parts/a.jsonl", "parts/b.csv.gz", "parts/more"], FRAME, ROWS, iter(ROWS)]
    assert len({TokenDataset(source, tiny_tokenizer()).fingerprint() for source in sources}) == 1
    assert len(TokenDataset(FRAME, tiny_tokenizer(), limit=2)) == 2


def test_text_files_do_not_run_into_each_other():
    for name, text in ("a.txt", "the red cat"), ("b.txt", "the dog runs"):
        Path(name).write_text(text)
    data = TokenDataset(["a.txt", "parts/a.jsonl", "b.txt", "a.txt"], tiny_tokenizer())
    assert len(data) == 6 and "cat" not in data.show(4)


def test_a_setting_that_does_not_apply_is_refused():
    for source, settings in (
        ("parts/a.jsonl", {"columns": ["a"]}),
        ("parts/more", {"encoding": "gbk"}),
        (ROWS, {"columns": ["a"]}),
    ):
        with pytest.raises(InputError, match="Remove"):
            fields(source, **settings)


def workbook(*sheets):
    book = openpyxl.Workbook()
    for rows in sheets:
        sheet = book.create_sheet()
        for row in rows:
            sheet.append(row)
    book.save("book.xlsx")
    return book


def test_a_workbook():
    day = datetime.datetime(2021, 4, 3)
    workbook([["Sales"], [], [None, "what", "when", "size"], [None, "  a_x000D_\nb", day, 1.25], [None, "c"]])
    assert fields("book.xlsx") == [
        {"what": "  a\nb", "when": "2021-04-03", "size": 1.25},
        {"what": "c", "when": "", "size": ""},
    ]
    workbook([["up", 1], ["down"]])
    assert fields("book.xlsx", columns=["a", "b"]) == [{"a": "up", "b": 1}, {"a": "down", "b": ""}]


def test_several_sheets_are_ambiguous():
    book = workbook([["a"], [1]], [["b"], [2]])
    with pytest.raises(InputError, match=r"several sheets: \['Sheet1', 'Sheet2'\]"):
        fields("book.xlsx")
    book["Sheet1"].sheet_state = "hidden"
    book.save("book.xlsx")
    assert fields("book.xlsx") == [{"b": 2}]


def test_a_formula_is_its_saved_result():
    workbook([["a", "b"], [1, 5], [2, "=A3*2"]])
    with pytest.raises(InputError, match="row 3: a formula has no saved result"):
        fields("book.xlsx")
    with zipfile.ZipFile("book.xlsx") as old, zipfile.ZipFile("saved.xlsx", "w") as new:
        for name in old.namelist():
            new.writestr(name, old.read(name).replace(b"<v />", b"<v>4</v>").replace(b"<v></v>", b"<v>4</v>"))
    assert fields("saved.xlsx") == [{"a": 1, "b": 5}, {"a": 2, "b": 4}]


def test_data_on_the_hub(tmp_path, monkeypatch):
    with serving(tmp_path / "cache") as hub:
        hub.push("org/set", Path("parts"))
        hub.push("org/set", Path("parts/more"), "v2")
        assert fields("hf://datasets/org/set/more") == fields("hf://datasets/org/set@v2/c.xlsx") == ROWS[6:]
        assert not [path for path in hub.requests if path.endswith("a.jsonl")]
        wanted = {"/a.jsonl": ROWS[:3], "/[ab].*": ROWS[:6], "": ROWS}
        assert {path: fields(f"hf://datasets/org/set{path}") for path in wanted} == wanted
        wrong = {
            "datasets/org/set/b.jsonl": "no such data",
            "datasets/org/other/data": "no such data",
            "org/set/a.jsonl": "Write hf://datasets",
            "datasets/org/set/*.tsv": "no data files",
        }
        for name, message in wrong.items():
            with pytest.raises(InputError, match=message):
                fields(f"hf://{name}")
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
        assert {path: fields(f"hf://datasets/org/set{path}") for path in wanted} == wanted


def test_validate_finds_what_is_missing_without_the_hub(job, cli):
    said = cli("validate", job, "--set", "data.train=[parts, hf://datasets/org/set/a.csv, parts/*.tsv]").err
    assert said.count("Warning") == 1 and "parts/*.tsv" in said
    for setting in "data.train=[]", "data.train=[[a]]", "data.encoding=klingon":
        assert setting.split("=")[0] + ":" in cli("validate", job, "--set", setting, status=2).err


def test_a_run_keeps_rows_from_python(job, cli):
    manifest = json.loads(job.read_text())

    def train(rows, **flags):
        return en.train(manifest | {"data": {"train": rows, "val": ROWS[:2]}}, **flags)

    losses = [step["loss"] for step in train(["parts/a.jsonl", "parts/b.csv.gz", "parts/more"]).steps]
    cli("export", "run", "-o", "first")
    assert [step["loss"] for step in train(FRAME, force=True).steps] == losses
    assert fields("run/train.from-python.jsonl") == ROWS
    assert "finished already" in cli("train", "run/manifest.yaml", "--resume").err
    assert "val.from-python.jsonl" in cli("export", "run", "-o", "second").out
    train(ROWS, resume=True)
    with pytest.raises(InputError, match=r"Cannot resume .* data\.train"):
        train(FRAME[1:], resume=True)
    train("parts", force=True)
    assert not Path("run/train.from-python.jsonl").exists()


def test_commands_take_every_source(tiny, cli):
    def tokens(*arguments):
        return json.loads(cli(*arguments, "--json").out)["target_tokens"]

    FRAME.assign(prompt="кошка спит на столе").to_csv(
        "bare.tsv", sep="\t", header=False, index=False, encoding="cp866"
    )
    whole = tokens("eval", tiny, "--data", "parts")
    assert tokens("eval", tiny, "--data", "parts/[ab].*", "--data", "parts/more") == whole
    flags = ["--data", "bare.tsv", "--columns", "prompt,completion", "--encoding", "cp866", "--limit", 3]
    few = tokens("eval", tiny, "--data", "parts/a.jsonl")
    assert tokens("eval", tiny, *flags) == tokens("export", tiny, "-o", "a", *flags) == few < whole
    assert tokens("quantize", tiny, "-o", "b", "--type", "int8", *flags) == few
    assert "bare.tsv: 3 rows" in cli("merge", tiny, "a", "-o", "c", *flags).err
    assert "кошка" in cli("inspect", *flags[1:]).out
    assert "needs --data" in cli("export", tiny, "-o", "d", "--encoding", "gbk", status=2).err


def test_a_runs_settings_serve_for_files_like_its_own(job, cli):
    frame = FRAME.assign(prompt="кошка спит на столе")
    frame.to_csv("bare.txt", sep="\t", header=False, index=False, encoding="cp866")
    frame.to_csv("named.csv")
    write_rows("rows.jsonl", frame.to_dict("records"))
    cli(
        "train",
        job,
        "--set",
        "data={train: bare.txt, format: tsv, encoding: cp866, columns: [prompt, completion], limit: 2}",
    )
    scores = {cli("eval", "run", "--data", name).out for name in ("bare.txt", "named.csv", "rows.jsonl")}
    assert len(scores) == 1 and cli("eval", "run", "--data", "rows.jsonl", "--limit", 2).out not in scores
    assert "bare.txt" in cli("export", "run", "-o", "out").out


def test_rows_from_python_are_called_by_their_key(job, capsys):
    en.train(json.loads(job.read_text()) | {"data": {"train": ROWS}})
    said = capsys.readouterr().err
    assert f"data.train: {len(ROWS)} rows" in said and "entrenar-rows" not in said
