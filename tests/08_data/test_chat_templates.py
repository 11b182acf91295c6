"""Which chat template a run uses, and that it goes wherever the model goes."""

import json
import shutil
from pathlib import Path

import pytest

import entrenar as en
from entrenar.data import TokenDataset, load_tokenizer
from support import CHATML, chat, tiny_tokenizer, write_rows

GREETING = "{{ greeting }}" + CHATML
TOOLS = [{"type": "function", "function": {"name": "tide"}}]


def prompt_of(source, **options):
    tokenizer = en.load_model(source).tokenizer
    return tokenizer.decode(tokenizer.encode_prompt("cat", **options))


def test_a_chosen_template_and_its_variables_travel(job, cli):
    Path("mine.jinja").write_text(GREETING)
    en.train(
        job,
        ["data.chat_template=mine.jinja", 'data.chat_template_kwargs={greeting: "it\'s"}', "output.gguf=f32"],
    )
    Path("mine.jinja").unlink()
    cli("export", "run", "-o", "folder")
    for source in "run", "run/model.gguf", "folder":
        assert prompt_of(source).startswith("it's<|im_start|>user"), source
    row = chat("a", "b") | {"chat_template_kwargs": {"greeting": "own"}}
    assert TokenDataset([row], load_tokenizer("folder")).show(0).startswith("own<|im_start|>")
    for number, source in enumerate(["run", "run/model.gguf"]):
        en.train(job, [f"data.chat_template={source}", f"output.dir=again{number}", "training.max_steps=1"])
        assert prompt_of(f"again{number}") == prompt_of("run")


def test_no_copy_of_the_old_template_is_saved_beside_the_new(job, tiny):
    shutil.copytree(tiny, "old")
    Path("old/chat_template.jinja").unlink()
    config = json.loads(Path("old/tokenizer_config.json").read_text())
    Path("old/tokenizer_config.json").write_text(json.dumps(config | {"chat_template": "old" + CHATML}))
    Path("mine.jinja").write_text(GREETING)
    en.train(job, ["model.source=old", "data.chat_template=mine.jinja", "training.max_steps=1"])
    assert "chat_template" not in Path("run/adapter/tokenizer_config.json").read_text()
    assert Path("run/adapter/chat_template.jinja").read_text() == GREETING


def test_a_changed_template_cannot_resume(job):
    Path("mine.jinja").write_text(GREETING)
    en.train(job, settings := ["data.chat_template=mine.jinja"])
    Path("mine.jinja").write_text("hello" + CHATML)
    with pytest.raises(en.InputError, match="Cannot resume"):
        en.train(job, settings, resume=True)


@pytest.mark.parametrize(
    "setting, cause",
    [
        ("data.chat_template=gone.jinja", "gone.jinja.*Check the path"),
        ("data.chat_template=broken.jinja", "data.chat_template: .*not valid Jinja"),
        ("data.chat_template=val.jsonl", "data.chat_template: "),
        ("data.chat_template=plain", "has no chat template"),
        ("data.chat_template_kwargs={enable_thinking: false}", "no variable 'enable_thinking'"),
    ],
)
def test_a_template_that_cannot_serve_is_refused(job, setting, cause):
    Path("broken.jinja").write_text("{% if %}")
    tiny_tokenizer(None).save(Path("plain"))
    with pytest.raises(en.InputError, match=cause):
        en.train(job, [setting])


def test_an_end_of_turn_that_the_model_lacks_is_named(job, capsys):
    Path("other.jinja").write_text(CHATML.replace("<|im_end|>", "<|eot_id|>"))
    en.train(job, ["data.chat_template=other.jinja", "training.max_steps=1"])
    assert "'<|eot_id|>', which is not a token of this model" in capsys.readouterr().err


def test_the_template_named_tool_use_serves_rows_with_tools(tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "model")
    (folder / "chat_template.jinja").unlink()
    named = [
        {"name": "default", "template": CHATML},
        {"name": "tool_use", "template": "{{ tools | tojson }}" + CHATML},
    ]
    config = json.loads((folder / "tokenizer_config.json").read_text())
    (folder / "tokenizer_config.json").write_text(json.dumps(config | {"chat_template": named}))
    en.export.save_model(en.load_model(folder), tmp_path / "saved")
    for source in folder, tmp_path / "saved":
        dataset = TokenDataset([chat("a", "b"), chat("a", "b") | {"tools": TOOLS}], load_tokenizer(source))
        assert dataset.show(1) == json.dumps(TOOLS) + dataset.show(0)
        assert prompt_of(source, tools=TOOLS) == json.dumps(TOOLS) + prompt_of(source)


def test_a_run_and_its_commands_leave_ignored_fields_without_a_word(job, cli, tiny):
    for name in "train.jsonl", "val.jsonl":
        write_rows(name, [chat("a", "b") | {"id": 1, "label": False}] * 4)
    said = cli("train", job, "--set", "data.ignore_columns=[id, label]").err
    said += cli("eval", "run", "--data", "val.jsonl").err + cli("export", "run", "-o", "folder").err
    said += cli("eval", tiny, "--data", "val.jsonl", "--ignore-columns", "id, label").err
    assert "unused" not in said
