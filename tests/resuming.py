"""Ways to stop a run, and to compare what it ends with."""

import signal
from pathlib import Path

import pytest

import entrenar as en
from entrenar.training import Callback

BUSY = [
    "lora.dropout=0.2", "scheduler={name: plateau, patience: 0, factor: 0.7, warmup: {steps: 2}}",
    "optimizer.lr=0.05", "training.max_steps=11", "training.validation.every=2", "training.early_stopping.patience=9",
    "training.mixed_precision.dtype=float16", "training.checkpoint={save_every: 3, keep_last: 1, save_best: true}",
    "monitoring.alerts=[{condition: stall, patience: 2}]", "training.deterministic=true",
]  # fmt: skip


def outcome(folder="run"):
    run = en.Run(folder)
    log = [{key: str(value) for key, value in record.items() if key != "seconds"} for record in run.records]
    [weights] = Path(folder).glob("*/*model.safetensors")
    return log, weights.read_bytes(), run.summary["final"], run.summary["stop_reason"]


def unbroken(job, settings=BUSY):
    return outcome(en.train(job, [*settings, "output.dir=unbroken"]).path)


class Stop(Callback):
    def __init__(self, step, number=signal.SIGINT):
        self.step, self.number = step, number

    def on_step(self, trainer, record):
        if trainer.step == self.step:
            signal.raise_signal(self.number)
            signal.raise_signal(self.number)  # as `timeout` does


def stopped(job, settings, step):
    with pytest.raises(KeyboardInterrupt):
        en.train(job, settings, callbacks=[Stop(step)])


def flags(settings):
    return [part for setting in settings for part in ("--set", setting)]
