"""Run training jobs as processes of their own, ours and the peer's, from one adapter and on the same generated ids."""

import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from targets import HERE

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SYSTEM = 24  # the tokens of this model's default system prompt, with which every chat begins
REUSE_PAGES = {"MALLOC_MMAP_THRESHOLD_": str(2**32), "MALLOC_TRIM_THRESHOLD_": str(2**34)}
PREPARE = """
import sys, entrenar as en
from entrenar.formats.hub import locate
en.manual_seed(0)
en.lora.save(en.lora.apply(en.load_model(sys.argv[1]), rank=16, alpha=32), sys.argv[2])
print(locate(sys.argv[1]))
"""


def prepare(folder, model=MODEL):
    """Write the adapter that all start from, and return the model's folder."""
    return subprocess.check_output(
        [sys.executable, "-c", PREPARE, model, folder / "start"], text=True
    ).strip()


def contenders(folder, source, batch_size, lengths):
    """For each: its command, its output folder and its environment. A row's length is that of a prompt and an answer."""
    rng, data, out = random.Random(0), folder / "rows.jsonl", folder / "out"
    system = [rng.randrange(20, 49000) for _ in range(SYSTEM)]
    with data.open("w") as file:
        for prompt, answer in lengths:
            ids = system[:prompt] + [
                rng.randrange(20, 49000) for _ in range(max(0, prompt - SYSTEM) + answer)
            ]
            print(json.dumps({"input_ids": ids, "labels": [-100] * prompt + ids[prompt:]}), file=file)
    manifest = {
        "model": {"source": source, "device": "cpu"},
        "data": {
            "train": str(data),
            "max_length": 8192,
            "loader": {"batch_size": batch_size, "shuffle": False},
        },
        "lora": {"init_from": str(folder / "start")},
        "output": {"dir": str(out / "entrenar")},
    }
    (folder / "train.yaml").write_text(json.dumps(manifest))
    ours = [Path(sys.executable).with_name("entrenar"), "train", folder / "train.yaml", "--force"]
    peer = [sys.executable, HERE / "peer.py", source, folder / "start", data, batch_size]
    peers = {way: ([*peer, way, out / way], out / way, REUSE_PAGES) for way in ("padded", "rows")}
    return {"entrenar": (ours, out / "entrenar", {})} | peers


class Contender:
    """A running job. One that calls `turns.wait` stands still between its turns, and that time is not counted."""

    def __init__(self, command, out, env):
        self.out, self.wall, self.log = out, 0.0, tempfile.TemporaryFile("w+")  # noqa: SIM115
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": self.log, "text": True}
        started, self.process = (
            time.perf_counter(),
            subprocess.Popen(list(map(str, command)), env=os.environ | env, **pipes),
        )
        self._follow(started)

    def _follow(self, started):
        self.waiting = "waiting\n" in self.process.stdout
        if not self.waiting:
            _, self.process.returncode, self.usage = os.wait4(self.process.pid, 0)
            if self.process.returncode:
                sys.exit(self.log.seek(0) or self.log.read() or f"{self.process.args} was killed")
        self.wall += time.perf_counter() - started

    def take_turn(self):
        started = time.perf_counter()
        print(file=self.process.stdin, flush=True)
        self._follow(started)

    def figures(self, warm_up=1):
        steps = [json.loads(line) for line in (self.out / "metrics.jsonl").read_text().splitlines()]
        return {
            "seconds": [step["seconds"] for step in steps[warm_up:]],
            "outside": self.wall - sum(step["seconds"] for step in steps),
            "memory": self.usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024),
            "losses": [step["loss"] for step in steps],
            "wall": self.wall,
        }


def measure(command, out, env):
    """Run one job to its end. The first step warms up, and is not timed."""
    return Contender(command, out, env).figures()


def interleave(entries, warm_up, between=lambda: None):
    """Run several jobs, which take a step each in turn, so that all meet the same machine."""
    running = {
        name: Contender(command, out, env | {"TAKE_TURNS": "1"})
        for name, (command, out, env) in entries.items()
    }
    while waiting := [each for each in running.values() if each.waiting]:
        for each in waiting:
            time.sleep(0.2)  # so that the last one's threads stop spinning
            each.take_turn()
        between()
    return {name: each.figures(warm_up) for name, each in running.items()}
