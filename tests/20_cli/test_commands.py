import json
import math
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import entrenar as en
from support import ROOT, chat, chats, write_rows


def test_from_rows_to_an_exported_model(job, tiny, cli):
    write_rows("train.jsonl", [chat("cat", "red dog"), chat("bird", "blue")] * 2)
    settings = ["training.max_steps=60", "data.val=train.jsonl", "lora.modules_to_save=lm_head"]
    trained = cli("train", job, *[f"--set={setting}" for setting in settings])
    assert "completed" in trained.out and "tokens/s" in trained.err and "left" in trained.err
    assert {file.name for file in Path("run").glob("[!.]*")} == {
        "manifest.yaml", "metrics.jsonl", "summary.json", "adapter", "report.html", "trace.json", "README.md",
    }  # fmt: skip
    run = en.Run("run")
    assert list(run.steps[0]) == [
        "step",
        "epoch",
        "loss",
        "lr",
        "grad_norm",
        "tokens",
        "target_tokens",
        "seconds",
    ]

    cli("export", tiny, "--adapter", "run/adapter", "-o", "merged")
    for model in ["run"], ["merged"], [tiny, "--adapter", "run"]:
        assert cli("generate", *model, "cat").out == "red dog\n"
        scores = json.loads(cli("eval", *model, "--data", "train.jsonl", "--json").out)
        assert scores["loss"] == pytest.approx(run.summary["final"]["val_loss"], abs=1e-4)
        assert scores["perplexity"] == pytest.approx(math.exp(scores["loss"]))
        assert scores["target_tokens"] == run.steps[0]["target_tokens"]
    assert cli("generate", "run", "cat", "--max-tokens", 1).out == "red\n"
    for path, fact in (
        ("run", "completed"),
        ("run/adapter", "rank"),
        ("merged", "llama"),
        ("train.jsonl", "messages"),
    ):
        assert fact in cli("inspect", path).out


def test_dry_run_shows_the_job_and_writes_nothing(job, cli):
    write_rows("train.jsonl", [chat("cat", "dog"), chat("cat " * 50, "dog"), chat("cat", "dog " * 50)])
    shown = cli("train", job, "--dry-run", "--set", "data.max_length=30").out
    for part in "⟦dog<|im_end|>⟧", "1 dropped", "cut at 30", "Trainable parameters: 3,408", "memory", "time":
        assert part in shown
    assert not Path("run").exists()


@pytest.mark.parametrize(
    "arguments, message",
    [
        ("train none.yaml", "none.yaml: No such file"),
        ("train train.yaml --set lora.rnak=2", "Did you mean 'rank'?"),
        ("train train.yaml --set data.train=broken.jsonl", "broken.jsonl, line 11: "),
        ("train train.yaml --set data.val=none.jsonl", "data.val: there is no file"),
        ("train train.yaml --set model.source=./none", "is not a folder"),
        ("train train.yaml --set lora.target_modules=qproj", "Did you mean 'q_proj'?"),
        ("train train.yaml --set model.freeze=none", "no parameter matches"),
        ("train train.yaml --set data.max_length=401", "at most 400"),
        ("train train.yaml --set training.validation.metrics=r2", "does not suit causal_lm"),
        ("train train.yaml --set training.mixed_precision.dtype=int4", "mixed_precision.dtype"),
        ("train train.yaml --set output.dir=val.jsonl", "Cannot write"),
        ("eval . --data val.jsonl", "has no config.json"),
        ("monitor .", "is not a run"),
        ("init -o train.yaml", "--force"),
        ("inspect none.csv", "no such file"),
    ],
)
def test_bad_input_exits_with_2_before_training(arguments, message, job, cli):
    write_rows("broken.jsonl", [*chats(10), {"messages": 1}])
    done = cli(*arguments.split(), status=2)
    assert message in done.err.splitlines()[-1] and not done.out and not Path("run").exists()


def test_nothing_is_overwritten_without_force(job, cli):
    for arguments in ["train", job], ["export", "run", "-o", "merged"]:
        cli(*arguments)
        assert "--force" in cli(*arguments, status=2).err
        cli(*arguments, "--force")
    assert "not earlier output" in cli("export", "run", "-o", ".", "--force", status=2).err
    assert "which it reads" in cli("train", job, "--force", "--set", "lora.init_from=run", status=2).err


def test_a_diverged_run_exits_with_1(job, cli):
    assert (
        "not finite" in cli("train", job, "--set=optimizer.lr=1e30", "--set=training.epochs=4", status=1).err
    )
    assert en.Run("run").status == "failed" and math.isnan(en.Run("run").steps[-1]["loss"])


def test_a_files_text_cannot_steer_the_terminal(job, cli):
    write_rows("train.jsonl", [chat("\x1b[2J", "\x1b]0;title\x07")])
    for shown in cli("train", job, "--dry-run").out, cli("inspect", "train.jsonl").out:
        assert "[2J" in shown and "\x1b" not in shown


def test_an_install_from_a_git_url_trains_outside_the_checkout(job, tmp_path):
    """pip builds the wheel from what git holds, so this tests the wheel too."""
    tracked = subprocess.check_output(["git", "ls-files", "-co", "--exclude-standard"], cwd=ROOT, text=True)
    for name in filter(lambda name: (ROOT / name).is_file(), tracked.splitlines()):
        (tmp_path / "source" / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, tmp_path / "source" / name)
    for step in "init -q", "add -A", "-c user.name=test -c user.email=test@example.invalid commit -qm test":
        subprocess.run(["git", *step.split()], cwd="source", check=True)
    install = "-m pip install -q --no-deps --no-index --no-build-isolation --target site"
    subprocess.run([sys.executable, *install.split(), "git+" + (tmp_path / "source").as_uri()], check=True)
    assert {f.relative_to("site") for f in Path("site/entrenar").rglob("*.py")} == {
        f.relative_to(ROOT) for f in (ROOT / "entrenar").rglob("*.py")
    }
    subprocess.run(["site/bin/entrenar", "train", job], env=os.environ | {"PYTHONPATH": "site"}, check=True)
    assert en.Run("run").status == "completed"
