import io
import math
import re
from pathlib import Path

import pytest
from rich.console import Console
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import entrenar as en
from entrenar.monitor import EpochSummary, TrainingSnapshot, compute_epoch_summaries, terminal
from entrenar.training import Callback
from support import python


def test_epoch_summaries():
    losses = [4, 2, math.nan, math.inf, 3, math.nan, 1]
    snapshot = TrainingSnapshot(
        2, losses, [0.1, 0.3], learning_rate=0.5, gradient_norm=-1, tokens_per_second=7
    )
    assert compute_epoch_summaries(snapshot) == [
        EpochSummary(1, 3, 2, 4, 2, 0, 0.2, 7),
        EpochSummary(3, 3, 3, 3, 3, 0, 0.5, 7),
        EpochSummary(4, 1, 1, 1, 1, 0, 0.5, 7),
    ]
    assert (
        compute_epoch_summaries(TrainingSnapshot(loss_history=[1]))
        == compute_epoch_summaries(TrainingSnapshot(2))
        == []
    )


def test_the_view_of_a_running_run(job, cli):
    class Look(Callback):
        def on_step(self, trainer, record):
            if trainer.step == 4:
                self.seen = cli("monitor", "run").out

    en.train(job, ["training.epochs=2"], callbacks=[look := Look()])
    for part in (
        "running",
        "4 of 6",
        "tokens/s",
        "time left",
        r"memory +\d",
        "[▁-█]{4}",
        "val_loss",
        r"mean loss[\s\S]+\n2 ",
    ):
        assert re.search(part, look.seen), part


def test_the_live_view_follows_a_run_until_it_dies(job, cli, monkeypatch):
    run = en.train(job)
    alive = (run.path / "summary.json").read_text().replace("completed", "running")
    dead = re.sub(r'"pid": \d+', f'"pid": {python("import os; print(os.getpid())").stdout}', alive)
    (run.path / "summary.json").write_text(alive)
    monkeypatch.setattr(terminal.time, "sleep", lambda _: (run.path / "summary.json").write_text(dead))
    monkeypatch.setattr(
        terminal, "Console", lambda: Console(file=screen, force_terminal=True, force_interactive=True)
    )
    screen = io.StringIO()
    cli("monitor", "run", status=1)
    assert re.search("(?s)running.*its process is gone", screen.getvalue())


def test_the_report_is_self_contained_and_keeps_text_as_text(job, cli):
    run = en.train(job, ["name=<script>alert(1)</script>", "description=a & b"])
    page = Path("run/report.html").read_text("utf-8")
    assert "<script" not in page and "&lt;script&gt;" in page and "a &amp; b" in page
    assert re.findall(r'(?:src|href)="(\w+)', page) == ["data"] and f"{run.history.loss.mean():.4f}" in page
    assert run.plot().axes[0].lines[0].get_ydata().tolist() == run.history.loss.tolist()


def test_tensorboard_reads_our_log(job):
    run = en.train(job, ["monitoring.tracking.backend=tensorboard"])
    events = EventAccumulator("run/tensorboard").Reload()
    assert [event.value for event in events.Scalars("loss")] == pytest.approx(run.history.loss.tolist())
    assert [event.step for event in events.Scalars("val_loss")] == [3]


def test_a_notebook_gets_one_plot_that_updates(job):
    import nbclient
    import nbformat.v4

    notebook = nbformat.v4.new_notebook(
        cells=[nbformat.v4.new_code_cell("import entrenar; run = entrenar.train('train.yaml')")]
    )
    outputs = nbclient.execute(notebook).cells[0].outputs
    assert sum("image/png" in output.get("data", {}) for output in outputs) == 1
