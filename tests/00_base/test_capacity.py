"""A job that cannot fit is refused before the work, with the mend. One that can is not."""

import os
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

import entrenar as en
from entrenar.base import capacity
from entrenar.training import Callback
from resuming import flags

GB = 10**9


def written(folder):
    return sum(file.stat().st_size for file in Path(folder).rglob("*") if file.is_file())


@pytest.fixture
def disk(monkeypatch):
    return lambda free: monkeypatch.setattr(
        shutil, "disk_usage", lambda _: SimpleNamespace(total=GB, free=free)
    )


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has a limit")
@pytest.mark.parametrize(
    ("line", "files", "limit"),
    [
        ("0::/jobs/7", {"jobs/7/memory.max": "max"}, 72),
        ("0::/jobs/7", {"jobs/7/memory.max": "max", "jobs/memory.max": 2 * GB}, 10),
        ("0::/", {"memory.max": 2 * GB, "memory.swap.max": 0}, 2),
        ("4:memory:/7", {"memory/7/memory.limit_in_bytes": 2**63 - 4096}, 72),
        ("4:memory:/docker/7", {"memory/memory.limit_in_bytes": 2 * GB}, 10),
        (
            "4:memory:/7",
            {"memory/7/memory.limit_in_bytes": 2 * GB, "memory/7/memory.memsw.limit_in_bytes": 3 * GB},
            3,
        ),
    ],
)
def test_the_limit_follows_both_versions_of_cgroups(line, files, limit, tmp_path, monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=64 * GB))
    monkeypatch.setattr(psutil, "swap_memory", lambda: SimpleNamespace(total=8 * GB))
    for name, text in (
        {f"sys/fs/cgroup/{k}": v for k, v in files.items()} | {"proc/self/cgroup": line}
    ).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert capacity.memory_limit(tmp_path) == limit * GB


@pytest.mark.parametrize(
    "settings",
    [
        [],
        ["optimizer.name=sgd"],
        ["optimizer={name: sgd, momentum: 0.9}"],
        ["optimizer.name=adagrad"],
        ["model.freeze=[mlp]"],
    ],
)
def test_a_run_is_refused_just_when_its_arrays_cannot_fit(settings, job, cli, monkeypatch):
    class Count(Callback):
        def on_step(self, trainer, record):
            state = [
                x for each in trainer.optimizer.state.values() for x in each.values() if hasattr(x, "nbytes")
            ]
            self.bytes = sum(x.nbytes for x in state) + sum(
                8 * p.numel() for p in trainer.optimizer.parameters()
            )

    settings = ["lora=null", "training.max_steps=1", "model.device=cpu", *settings]
    en.train(job, [*settings, "output.dir=measured"], callbacks=[count := Count()])
    monkeypatch.setattr(capacity, "memory_limit", lambda: count.bytes - 1)
    assert (
        "Add a `lora` section" in cli("train", job, *flags(settings), status=2).err
        and not Path("run").exists()
    )
    monkeypatch.setattr(capacity, "memory_limit", lambda: count.bytes)
    cli("train", job, *flags(settings))


def test_a_new_model_is_refused_before_it_is_made(job, cli, monkeypatch):
    monkeypatch.setattr(capacity, "memory_limit", lambda: 64 * GB)
    Path("train.txt").write_text("some text")
    model = "model={architecture: {type: transformer, hidden_size: 16384, num_hidden_layers: 200}}"
    assert (
        "Make model.architecture smaller"
        in cli("train", job, *flags([model, "lora=null", "data={train: train.txt}"]), status=2).err
    )


def test_an_export_needs_memory_for_one_tensor(job, tiny, cli, monkeypatch):
    monkeypatch.setattr(capacity, "memory_limit", lambda: 40_000)
    assert (
        "model.embed_tokens.weight needs" in cli("export", tiny, "-o", "out", "--type", "f32", status=2).err
    )
    cli("export", tiny, "-o", "out")


@pytest.mark.parametrize(
    "settings", [["lora=null", "training.checkpoint.save_every=1"], ["output.gguf=f16", "quantize.bits=8"]]
)
def test_a_run_is_refused_if_its_files_cannot_fit(settings, job, cli, disk):
    size = written(en.train(job, [*settings, "output.dir=measured"]).path)
    disk(size // 4)
    assert "ree some space" in cli("train", job, *flags(settings), status=2).err and not Path("run").exists()
    disk(size)
    cli("train", job, *flags(settings))


@pytest.mark.parametrize(
    "command", ["export -o out/a", "export -o out/a.gguf", "quantize --type int8 -o out/a", "merge -o out/a"]
)
def test_a_model_is_not_begun_on_a_disk_that_cannot_hold_it(command, job, tiny, cli, disk):
    cli(*command.split(), tiny)
    size = written("out")
    shutil.rmtree("out")
    disk(size // 2)
    assert "Free some space" in cli(*command.split(), tiny, status=1).err and not os.listdir("out")
    disk(size)
    cli(*command.split(), tiny)
