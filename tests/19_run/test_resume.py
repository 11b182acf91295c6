"""However a run is stopped, a resumed one ends on the same bits and the same log."""

import errno
import itertools
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

import entrenar as en
from entrenar import InputError, RunError
from entrenar.training import Callback
from resuming import BUSY, flags, outcome, stopped, unbroken
from support import ROOT, chats, command, write_rows


@pytest.mark.parametrize("name, status", [("SIGINT", 130), ("SIGTERM", 143), ("SIGKILL", -9)])
def test_a_signal_and_then_a_new_process(name, status, job):
    code = (
        "import sys, signal, entrenar.run.fitting as fitting, entrenar.cli, resuming;"
        f"fitting.watchers = lambda *_: [resuming.Stop(5, signal.{name})]; entrenar.cli.main()"
    )
    arguments = ["train", job, *flags(BUSY)]
    env = os.environ | {"PYTHONPATH": str(ROOT / "tests")}
    assert subprocess.run([sys.executable, "-c", code, *arguments], env=env).returncode == status
    assert en.Run("run").status == ("dead" if name == "SIGKILL" else "interrupted")
    assert (
        "Resuming from"
        in subprocess.run(command(*arguments, "--resume"), capture_output=True, text=True).stderr
    )
    assert outcome() == unbroken(job)


def test_killed_again_and_again_while_it_saves(job):
    settings = [
        *BUSY,
        "training.max_steps=60",
        "training.checkpoint.save_every=1",
        "training.early_stopping=null",
    ]
    log = Path("run/metrics.jsonl")
    for lines, delay in [(4, 0.0), (20, 0.003), (45, 0.011)]:
        process = subprocess.Popen(command("train", job, "--resume", *flags(settings)))
        while process.poll() is None and (not log.exists() or log.read_bytes().count(b"\n") < lines):
            time.sleep(0.001)
        time.sleep(delay)
        process.kill()
        process.wait()
    en.train(job, settings, resume=True)
    assert outcome() == unbroken(job, settings) and not list(Path("run").rglob(".*.partial"))


@pytest.mark.parametrize("step", [1, 3, 4, 11])
def test_stopped_mid_epoch_at_its_end_and_at_the_last_step(step, job):
    stopped(job, BUSY, step)
    en.train(job, BUSY, resume=True)
    assert outcome() == unbroken(job)


@pytest.mark.parametrize(
    "settings",
    [
        ["training.epochs=9", "optimizer.lr=0.2", "training.early_stopping.patience=2"],
        [
            "lora=null",
            "training.epochs=2",
            "scheduler.name=one_cycle",
            "optimizer={name: sgd, momentum: 0.9}",
        ],
        [
            "training.curriculum=[{data: val.jsonl, until_step: 2}, {data: {val.jsonl: 1, train.jsonl: 2}, until_step: 7}]"
        ],
        ["training.epochs=2", "training.validation.cross_validation.folds=2"],
    ],
    ids=["patience", "full", "curriculum", "folds"],
)
def test_other_kinds_of_run(settings, job):
    stopped(job, settings, 4)
    en.train(job, settings, resume=True)
    assert outcome() == unbroken(job, settings)


def test_a_disk_that_fills_at_any_write(job, monkeypatch):
    settings = [*BUSY, "training.max_steps=4", "training.mixed_precision=null"]
    monkeypatch.setattr("entrenar.run.saving.write_report", lambda run: None)
    expected = unbroken(job, settings)
    for room in itertools.count():
        writes = iter(range(room))

        def sync(_, writes=writes):
            if next(writes, None) is None:
                raise OSError(errno.ENOSPC, "No space left on device")

        monkeypatch.setattr(os, "fsync", sync)
        try:
            en.train(job, [*settings, f"output.dir=full{room}"])
            break
        except (RunError, OSError) as error:
            assert "No space left" in str(error)
        monkeypatch.setattr(os, "fsync", lambda _: None)
        assert outcome(en.train(job, [*settings, f"output.dir=full{room}"], resume=True).path) == expected
    assert room > 20


def test_a_damaged_checkpoint_is_passed_over(job, capsys):
    settings = ["training.max_steps=7", "training.checkpoint.save_every=2"]
    stopped(job, settings, 4)
    damaged = Path("run/checkpoints/step-4/optimizer.safetensors")
    damaged.write_bytes(damaged.read_bytes()[:-4] + b"oops")
    en.train(job, settings, resume=True)
    said = capsys.readouterr().err
    assert "step-4, which is damaged" in said and "step-2." in said and outcome() == unbroken(job, settings)
    assert {file.suffix for file in Path("run/checkpoints").glob("*/*")} == {".json", ".safetensors"}


def test_a_lost_best_checkpoint_is_not_passed_off(job):
    settings = ["training.epochs=2", "training.checkpoint.save_best=true"]
    stopped(job, settings, 4)
    Path("run/checkpoints/step-3/weights.safetensors").write_bytes(b"")
    with pytest.raises(InputError, match="step-3 held the best weights"):
        en.train(job, settings, resume=True)


def test_a_finished_run_can_be_extended(job):
    en.train(job, ["training.checkpoint={}"])
    en.train(job, ["training.checkpoint={}", "training.epochs=2"], resume=True)
    assert outcome() == unbroken(job, ["training.epochs=2"])


@pytest.mark.parametrize(
    "change, message",
    [
        ("optimizer.lr=0.5", r"optimizer\.lr was 0\.01 and is now 0\.5"),
        ("lora.rank=4", r"lora\.rank was 3 and is now 4"),
        ("training.epochs=2", "the schedule depends on the run's length"),
        ("data.train=other.jsonl", r"data\.train was '10 rows with hash \w+' and is now '10 rows"),
    ],
)
def test_a_change_is_refused_with_the_difference(change, message, job):
    write_rows("other.jsonl", chats(10, seed=7))
    stopped(job, ["scheduler.name=cosine"], 2)
    before = {file: file.read_bytes() for file in Path("run").rglob("*.*")}
    with pytest.raises(InputError, match=message):
        en.train(job, ["scheduler.name=cosine", change], resume=True)
    assert before == {file: file.read_bytes() for file in Path("run").rglob("*.*")}


def test_a_later_format_is_refused(job):
    stopped(job, [], 2)
    state = Path("run/checkpoints/step-2/state.json")
    state.write_text(state.read_text().replace('"format_version": 1', '"format_version": 99'))
    with pytest.raises(InputError, match="Upgrade entrenar"):
        en.train(job, resume=True)


def test_two_runs_cannot_write_one_folder(job):
    class Rival(Callback):
        def on_start(self, trainer):
            self.done = subprocess.run(command("train", job, "--force"), capture_output=True, text=True)

    assert en.train(job, callbacks=[rival := Rival()]).status == "completed"
    assert rival.done.returncode == 2 and "Another run is writing" in rival.done.stderr
