"""An adapter finds the base that it was made for, wherever the project goes, and notices if that has changed."""

import json
import os
import shutil
from pathlib import Path

import pytest

import entrenar as en
from entrenar.base import InputError, RunError
from entrenar.training import Callback
from resuming import outcome
from support import ROOT, chats, write_rows

IDS = [[5, 40, 299]]


@pytest.fixture
def project(job, tiny):
    """A folder with a base, rows, a manifest, and a run that can go on."""
    shutil.copytree(tiny, "project/base")
    write_rows("project/train.jsonl", chats(10))
    write_rows("project/val.jsonl", chats(4, seed=1))
    changes = {
        "model": {"source": "base"},
        "output": {"dir": "runs/a"},
        "training": {"checkpoint": {"save_every": 1}},
    }
    Path("project/train.yaml").write_text(json.dumps(json.loads(job.read_text()) | changes))
    en.train("project/train.yaml")
    return Path("project")


def flip_a_bit(file):
    """In the middle of a matrix, and in place."""
    with open(file, "rb+") as weights:
        weights.seek(20_000)
        value = weights.read(1)[0]
        weights.seek(20_000)
        weights.write(bytes([value ^ 1]))


def test_a_changed_base_is_named(project, cli, monkeypatch):
    monkeypatch.chdir(project)
    cli("merge", "runs/a", "-o", "merged")
    flip_a_bit("base/model.safetensors")
    for command in [
        "export runs/a -o out", "eval runs/a --data val.jsonl", "generate runs/a/adapter cat", "merge runs/a -o out",
        "generate merged cat", "train train.yaml --resume --set training.max_steps=5",
    ]:  # fmt: skip
        assert "and is now a model with hash" in cli(*command.split(), status=2).err
    assert "is not the base" in cli("eval", "base", "--adapter", "runs/a", "--data", "val.jsonl").err
    flip_a_bit("base/model.safetensors")
    assert "Warning" not in cli("eval", "runs/a", "--data", "val.jsonl").err
    shutil.rmtree("base")
    assert "which is gone" in cli("generate", "runs/a", "cat", status=2).err


def test_a_base_that_changes_during_a_run_ends_it_before_it_saves(project):
    class Meddle(Callback):
        def on_step(self, trainer, record):
            (os.utime if trainer.step == 1 else flip_a_bit)(project / "base/model.safetensors")

    with pytest.raises(RunError, match="base has changed during the run"):
        en.train(project / "train.yaml", ["output.dir=runs/b"], callbacks=[Meddle()])
    assert os.listdir(project / "runs/b/checkpoints") == ["step-1"]
    flip_a_bit(project / "base/model.safetensors")
    resumed = en.train(project / "train.yaml", ["output.dir=runs/b"], resume=True)
    assert outcome(resumed.path) == outcome(project / "runs/a")


@pytest.mark.parametrize("manifest", ["train.yaml", "runs/a/manifest.yaml"])
def test_a_project_can_be_moved(manifest, project, cli):
    en.lora.save(model := en.load_model(project / "runs/a"), project / "saved")
    expected = outcome(en.train(project / "train.yaml", ["training.max_steps=5", "output.dir=unbroken"]).path)
    os.renames(project, "far/away")
    for name in "runs/a", "saved":
        assert en.load_model(f"far/away/{name}")(IDS).tolist() == model(IDS).tolist()
    cli("merge", "far/away/runs/a", "--base", "far/away/base", "-o", "merged")
    assert "far/away/val.jsonl" in cli("export", "far/away/runs/a", "-o", "out").out
    cli("train", f"far/away/{manifest}", "--resume", "--set", "training.max_steps=5")
    assert outcome("far/away/runs/a") == expected and not project.exists()


def test_a_copy_of_a_project_stands_alone(project, cli):
    shutil.copytree(project, "copy")
    flip_a_bit(project / "base/model.safetensors")
    assert en.load_model("copy/runs/a").source == str(Path("copy/base").resolve())
    cli("train", "copy/runs/a/manifest.yaml", "--resume", "--set", "training.max_steps=4")
    assert [len(en.Run(f"{name}/runs/a").steps) for name in (project, "copy")] == [3, 4]


def test_a_run_that_moves_alone_keeps_its_base(project):
    os.renames(project / "runs/a", "other/runs/a")
    shutil.copytree(project / "base", "other/base")
    flip_a_bit("other/base/model.safetensors")
    assert en.load_model("other/runs/a").source == str(Path("project/base").resolve())


def test_the_first_releases_runs_can_be_moved(tmp_path, monkeypatch, cli):
    monkeypatch.chdir(
        shutil.copytree(ROOT / "tests/stored/0.1", tmp_path / "moved")
    )  # its paths are under /FOLDER
    assert "val.jsonl" in cli("export", "chat/adapter", "-o", "out").out
    assert "Resuming" in cli("train", "chat/manifest.yaml", "--resume", "--set", "training.max_steps=4").err


def test_export_says_which_rows_it_checked_on(project, cli):
    arguments = "export", project / "runs/a", "-o", "out", "--force", "--json"
    for name in "val.jsonl", "train.jsonl":
        assert json.loads(cli(*arguments).out)["checked_on"].endswith(name)
        (project / name).unlink()
        assert f"{name}, which is gone" in cli(*arguments).err
    assert json.loads(cli(*arguments).out)["checked_on"] == "a built-in text"


def test_a_run_does_not_replace_the_base_of_its_teacher(job):
    en.train(job, ["lora=null"])
    en.train(job, ["model.source=run", "output.dir=teacher"])
    with pytest.raises(InputError, match="which it reads"):
        en.train(job, ["lora=null", "distillation.teacher.source=teacher"], force=True)
