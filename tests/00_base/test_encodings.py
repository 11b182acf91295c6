"""Bytes become the text that was saved, or an error."""

import pytest

from entrenar import InputError
from entrenar.base.encodings import open_text

SAYINGS = {
    "cp1252": "Le cœur a ses raisons que la raison ne connaît point, dit-on à Besançon.",
    "cp1250": "Gdzie kucharek sześć, tam nie ma co jeść, mówią w Łodzi.",
    "cp1251": "Тише едешь, дальше будешь, говорила бабушка.",
    "koi8-r": "Тише едешь, дальше будешь, говорила бабушка.",
    "gb18030": "千里之行，始于足下。学而时习之，不亦说乎。",
    "cp932": "猿も木から落ちるという言葉があります。",
    "cp949": "천 리 길도 한 걸음부터라는 말이 있습니다.",
}


def read(folder, contents, encoding=None):
    (path := folder / "a.txt").write_bytes(contents)
    with open_text(path, encoding) as file:
        return file.read()


@pytest.mark.parametrize("encoding", SAYINGS)
def test_a_code_page_is_found_and_named(encoding, tmp_path, capsys):
    assert read(tmp_path, SAYINGS[encoding].encode(encoding)) == SAYINGS[encoding]
    assert f"read as {encoding}" in capsys.readouterr().err


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_a_late_first_accent(encoding, tmp_path):
    text = "Nothing but plain words on this line.\n" * 50_000 + "The café was closed.\n"
    assert read(tmp_path, text.encode(encoding)) == text


@pytest.mark.parametrize(
    "text",
    ["\ufffd é", '<meta charset="windows-1251"> é', "# coding: latin-1\né", "a+AGE- ~{<:Ky~} \x1b$B", "GIF89a é", "x" * 2047 + "é", ""],
)  # fmt: skip
def test_valid_utf8_is_utf8_whatever_it_says(text, tmp_path, capsys):
    assert read(tmp_path, text.encode()) == text and not capsys.readouterr().err


@pytest.mark.parametrize("line", [1, 3, 9000])
def test_a_damaged_byte_never_passes_in_silence(line, tmp_path, capsys):
    lines = [SAYINGS["cp1252"].encode()] * 9000
    lines[line - 1] = b"caf\xe9 noir"
    read(tmp_path, b"\n".join(lines))
    assert "read as cp1252, as in" in capsys.readouterr().err
    with pytest.raises(InputError, match=f"line {line}: this is not text in utf-8"):
        read(tmp_path, b"\n".join(lines), "utf-8")


def test_a_code_page_that_shows_only_after_many_megabytes(tmp_path):
    text = "nothing\n" * 3_000_000 + "The café was closed."
    assert read(tmp_path, text.encode("cp1252")) == text


def test_a_named_encoding_is_obeyed(tmp_path):
    assert read(tmp_path, "é".encode(), "Latin-1") == "Ã©"
    assert read(tmp_path, "é".encode("utf-8-sig"), "UTF8") == "é"
    for name, message in (
        ("klingon", "not an encoding"),
        ("hex", "not an encoding"),
        ("utf-16", "not text in utf-16"),
    ):
        with pytest.raises(InputError, match=message):
            read(tmp_path, b"abc", name)
