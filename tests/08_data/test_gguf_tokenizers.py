"""Real tokenizers' rules and named templates, into GGUF and back. The peers' tests ask llama.cpp itself."""

import _pyio
import io
import os

import pytest
from tokenizers import AddedToken, normalizers

import entrenar as en
from real_rules import CHAT, REAL_RULES, TEXT, tinyllama
from support import CHATML, tiny_model, tiny_tokenizer


@pytest.mark.parametrize("name", REAL_RULES)
def test_real_rules_come_back(name, tmp_path, capsys):
    (make, start), model = REAL_RULES[name], tiny_model(vocab_size=640)
    model.tokenizer = ours = make()
    en.export.export_model(model, tmp_path / "m.gguf")
    said = capsys.readouterr().err
    assert "Warning" not in said and (f"Begin a plain prompt with {start!r}" in said) == bool(start)
    en.export.export_model(en.load_model(tmp_path / "m.gguf"), tmp_path / "again.gguf")
    en.export.export_model(en.load_model(tmp_path / "again.gguf"), tmp_path / "folder")
    for theirs in (en.load_model(tmp_path / each).tokenizer for each in ("m.gguf", "folder")):
        assert theirs.encode(TEXT) == ours.encode(TEXT) and theirs.decode(theirs.encode(TEXT), True) == TEXT
        assert not ours.template or theirs.encode_prompt(CHAT) == ours.encode_prompt(CHAT)


def test_the_template_for_tools_comes_back(tmp_path):
    model = tiny_model()
    model.tokenizer = tiny_tokenizer().with_template(CHATML, "{{ tools | tojson }}" + CHATML)
    en.export.export_model(model, tmp_path / "m.gguf")
    theirs = en.load_model(tmp_path / "m.gguf").tokenizer
    assert (theirs.template.source, theirs.tool_template.source) == (CHATML, "{{ tools | tojson }}" + CHATML)


@pytest.mark.parametrize("change, where", [("rstrip", "next to special tokens"), ("fold", "normalizes")])
def test_a_rule_that_llama_cpp_lacks_gets_a_warning(change, where, tmp_path, capsys):
    (model := tiny_model(vocab_size=640)).tokenizer = tinyllama()
    backend = model.tokenizer.backend
    if change == "rstrip":
        backend.add_special_tokens([AddedToken("</s>", rstrip=True, normalized=False)])
    else:
        backend.normalizer = normalizers.Sequence([normalizers.Replace("²", "2"), *backend.normalizer])
    en.export.export_model(model, tmp_path / "m.gguf")
    assert where in capsys.readouterr().err


def test_text_keeps_its_line_ends_on_windows(tmp_path, monkeypatch):
    """Python's own `open`, unlike the compiled one, goes by `os.linesep`."""
    monkeypatch.setattr(os, "linesep", "\r\n")
    monkeypatch.setattr(io, "open", _pyio.open)
    (tmp_path / "control").write_text("\n")
    en.export.export_model(tiny_model(), tmp_path / "m.gguf")
    en.export.save_model(tiny_model(), tmp_path / "m")
    ends = [
        b"\r" in (tmp_path / name).read_bytes()
        for name in ("control", "m.Modelfile", "m/chat_template.jinja")
    ]
    assert ends == [True, False, False]
