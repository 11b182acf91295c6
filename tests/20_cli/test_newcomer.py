"""What a first-time user sees: help, progress, and objects in a notebook."""

import re
import shlex

import numpy as np
import pytest
import typer

import entrenar as en
from entrenar.base import waiting
from entrenar.cli.commands import app
from support import chats

COMMANDS = typer.main.get_command(app).commands


def test_the_list_of_commands_cuts_no_summary_short(cli):
    listed = cli("--help").out.partition("Commands:")[2]
    assert set(COMMANDS) <= set(listed.split()) and "..." not in listed


@pytest.mark.parametrize("name", COMMANDS)
def test_help_explains_every_flag_and_has_an_example_that_parses(name, cli):
    command = COMMANDS[name]
    assert "Example" in cli(name, "--help").out and all(parameter.help for parameter in command.params)
    examples = re.findall(rf"^.*entrenar {name}\b([^>\n]*)", command.help, re.MULTILINE)
    assert examples
    for example in examples:
        command.make_context(name, shlex.split(example))


@pytest.mark.parametrize(
    ("arguments", "waits"),
    [
        ("eval run --data val.jsonl", ["Tokenizing rows: 4", "Scoring rows: 4 of 4"]),
        ("export run -o m.gguf", ["Writing tensors: 20 of 20", "Checking the export, in layers: 45 of 45"]),
        ("merge run run/adapter -o both", ["Merging updates: 14 of 14", "Merging tensors: 28 of 28"]),
        (
            "train train.yaml --force --set lora.quantize_base=true",
            ["Quantizing layers: 14 of 14", "step 3/3"],
        ),
    ],
)
def test_long_waits_show_progress_on_stderr(arguments, waits, job, cli, monkeypatch):
    en.train(job)
    monkeypatch.setattr(waiting, "FIRST", 0)
    monkeypatch.setattr(waiting, "PERIOD", 0)
    done = cli(*arguments.split())
    assert [wait for wait in waits if wait not in done.err or wait in done.out] == []


def test_objects_say_what_they_hold(job):
    run = en.train(job, ["output.dir=<b>run"])
    model = en.load_model(run)
    optimizer, rows = en.optim.AdamW(model.parameters()), en.data.TokenDataset(chats(3), model.tokenizer)
    shown = {
        "0-1: 2 x ": model,
        "of them trainable": model,
        "stops at ['<|im_end|>']": model.tokenizer,
        "3 rows": rows,
        "⟦": en.data.Loader(rows),
        "lr=0.001": optimizer,
        "at step 0": en.training.Trainer(model, optimizer, en.data.Loader(rows)),
        "inputs=[4, 2]": en.data.ArrayDataset(np.ones((4, 2)), np.ones(4)),
        "merge_method: linear": en.merge.merge_models([run.path, run.path / "adapter"], "both"),
    }
    assert [text for text, thing in shown.items() if text not in repr(thing) or " at 0x" in repr(thing)] == []
    assert "val_loss" in (card := run._repr_html_()) and "&lt;b&gt;run" in card and "<b>" not in card
