"""A run that has nothing to show has failed, and one whose terminal closes is saved."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import entrenar as en
from entrenar.training import Callback
from resuming import Stop, flags
from support import command

posix = pytest.mark.skipif(sys.platform == "win32", reason="Windows has no SIGHUP")


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        (["optimizer.lr=1e18", "training.max_steps=1"], "loss is not finite"),
        (["optimizer.lr=1e30", "training.max_steps=1", "data.val=null", "lora=null"], "diverged"),
        (["optimizer.lr=1e30", "training.max_steps=3"], "Lower the learning rate"),
        (["optimizer.lr=1e300", "training.max_steps=1"], "a weight is"),
        (["training.mixed_precision={dtype: float16, loss_scale: 1e30}"], "each of the 3 steps was skipped"),
    ],
)
def test_a_run_with_no_usable_result_fails(settings, words, job, cli):
    assert words in cli("train", job, *flags(settings), status=1).err
    assert en.Run("run").status == "failed" and not list(Path("run").glob("*/*model.safetensors"))
    cli("train", job, *flags(settings), "--resume", status=1)


def test_a_last_step_that_was_skipped_fails_no_sound_run(job):
    class Spoil(Callback):
        def on_step(self, trainer, record):
            if trainer.step == 2:
                trainer.find_gradients = lambda batches: {"loss": (np.nan, 1)}

    run = en.train(job, callbacks=[Spoil()])
    assert "skipped" in run.steps[-1] and run.status == "completed"


@posix
def test_a_closed_terminal_leaves_a_checkpoint(job):
    ours, theirs = os.openpty()
    arguments = command("train", job, "--set", "training.max_steps=100000")
    owning = "import os, sys; os.login_tty(0); os.execv(sys.argv[1], sys.argv[1:])"
    before = signal.signal(signal.SIGHUP, signal.SIG_DFL)  # the tests may be under nohup
    with subprocess.Popen(
        [sys.executable, "-c", owning, *arguments], stdin=theirs, env=os.environ | {"TERM": "xterm"}
    ) as process:
        signal.signal(signal.SIGHUP, before)
        os.close(theirs)
        shown = b""
        while b"loss " not in shown:
            shown += os.read(ours, 4096)
        os.close(ours)
    run = en.Run("run")
    assert (process.returncode, run.status) == (129, "interrupted")
    assert os.listdir("run/checkpoints") == [f"step-{len(run.steps)}"]


@posix
def test_under_nohup_a_run_goes_on(job):
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        assert len(en.train(job, callbacks=[Stop(1, signal.SIGHUP)]).steps) == 3
    finally:
        signal.signal(signal.SIGHUP, before)
