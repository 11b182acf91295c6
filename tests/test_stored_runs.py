"""Files that an earlier release wrote must open, give the same numbers, and resume. See stored/make_run.py."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

import entrenar as en
from support import ROOT, assert_close

RELEASES = sorted(path.parent for path in (ROOT / "tests/stored").glob("*/expected.json"))


@pytest.fixture(params=RELEASES, ids=lambda path: path.name)
def expected(request, tmp_path, monkeypatch):
    """What that release computed. A copy of its files is the working folder."""
    monkeypatch.chdir(folder := shutil.copytree(request.param, tmp_path / "copy"))
    for path in [*folder.rglob("*.json"), *folder.rglob("*.yaml")]:
        path.write_text(path.read_text("utf-8").replace("/FOLDER", folder.as_posix()), "utf-8")
    return json.loads(Path("expected.json").read_text())


def test_the_first_release_is_still_here():
    assert ROOT / "tests/stored/0.1" in RELEASES


def test_its_models_give_the_same_numbers(expected):
    for name, logits in expected["logits"].items():
        assert_close(en.load_model(name)(expected["ids"]).numpy()[0, -1, :8], logits)
    assert_close(en.load_model("table").predict("table.csv")[:5], expected["predictions"])


def test_its_run_can_be_read(expected, cli):
    assert en.Run("chat").history.loss.tolist() == expected["losses"][:3]
    assert "completed" in cli("inspect", "chat").out and "completed" in cli("monitor", "table", "--once").out
    assert "chat" in cli("compare", "chat").out
    Path("budgets.toml").write_text('[[assertion]]\nname = "few"\ntype = "span_count"\nmax_spans = 1\n')
    assert "few" in cli("check", "chat", "--budgets", "budgets.toml", status=1).out


@pytest.mark.parametrize("manifest", ["chat.yaml", "chat/manifest.yaml"])
def test_its_checkpoint_resumes_as_an_unbroken_run_went_on(manifest, expected, cli):
    done = cli("train", manifest, "--resume", "--set", "training.max_steps=8")
    assert "Resuming from chat/checkpoints/step-3" in done.err
    np.testing.assert_allclose(en.Run("chat").history.loss, expected["losses"], rtol=1e-4)


@pytest.mark.parametrize(
    "expected, run",
    [
        (path, run)
        for path in RELEASES
        for run in json.loads((path / "expected.json").read_text()).get("resumed", ())
    ],
    indirect=["expected"],
)
def test_its_other_objectives_resume(expected, run, cli):
    assert "Resuming from" in cli("train", f"{run}.yaml", "--resume", "--set", "training.max_steps=6").err
    np.testing.assert_allclose(en.Run(run).history.loss, expected["resumed"][run], rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("expected", RELEASES[1:], indirect=True)
def test_its_text_models_give_the_same_answers(expected):
    for name, vector in expected["vectors"].items():
        assert_close(en.load_model(name).encode(["a red cat"], prompt_name="query")[0, :8], vector)
    assert en.load_model("tags").predict("tagged.jsonl")[:9] == expected["answers"]["tags"]
    assert_close(
        en.load_model("rerank").predict([{"anchor": "red", "positive": "cat"}]), expected["answers"]["rerank"]
    )


@pytest.mark.parametrize(
    ("file", "command"),
    [
        ("chat/summary.json", "inspect chat"),
        ("chat/trace.json", "check chat"),
        ("chat/manifest.yaml", "validate chat/manifest.yaml"),
        ("chat/checkpoints/step-3/state.json", "train chat.yaml --resume --set training.max_steps=8"),
        ("chat/quantized/config.json", "generate chat/quantized cat"),
        ("table/model/config.json", "eval table --data table.csv"),
    ],
)
def test_a_newer_format_asks_for_an_upgrade(file, command, expected, cli):
    text, found = re.subn(r"""("format_version": ?|entrenar: ')\d+""", r"\g<1>99", Path(file).read_text())
    Path(file).write_text(text)
    assert found and "Upgrade entrenar" in cli(*command.split(), status=2).err
