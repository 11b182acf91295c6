"""Steps of DPO and GRPO beside TRL's, from one adapter. The prompts are customers' messages from Banking77."""

import csv
import importlib.metadata
import json
import sys
from statistics import median

import numpy as np
from contest import REUSE_PAGES, interleave, measure, prepare
from targets import HERE

STEPS, ARITHMETICS = 6, {"float32": [], "int8": ["training.mixed_precision.dtype=int8"]}


def spread(completions, **columns):
    """A reward that differs within every group, so that none is skipped."""
    return [len(turns[0]["content"]) + i / 100 for i, turns in enumerate(completions)]


def _messages(count):
    with (HERE.parent / "examples/banking/test.csv").open() as file:
        texts = [row["text"] for row in csv.DictReader(file)]
    return np.random.default_rng(0).permutation(texts)[:count].tolist()


def _race(folder, rows, size, section):
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    manifest = {
        "model": {"source": prepare(folder), "device": "cpu"}, "lora": {"init_from": str(folder / "start")},
        "data": {"train": str(folder / "rows.jsonl"), "loader": {"batch_size": size, "shuffle": False}},
        "optimizer": {"lr": 2e-5, "weight_decay": 0},
    }  # fmt: skip
    (file := folder / "train.yaml").write_text(json.dumps(manifest | section))
    entries = {
        name: (
            [sys.executable, HERE / "turns.py", file, f"output.dir={folder / name}", *more],
            folder / name,
            {},
        )
        for name, more in ARITHMETICS.items()
    }
    for command, out, env in entries.values():  # or compiling would count in their memory
        measure([*command, "training.max_steps=1"], out, env)
    peer = [sys.executable, HERE / "trl_peer.py", file, folder / "TRL"], folder / "TRL"
    runs = interleave(
        entries
        | {
            "TRL": (*peer, {}),
            "TRL, keeping its pages": ([*peer[0][:-1], folder / "kept"], folder / "kept", REUSE_PAGES),
        },
        1,
    )
    peers, found = [run for name, run in runs.items() if name.startswith("TRL")], {}
    for name in ARITHMETICS:
        prefix = "" if name == "float32" else f"{name}_"
        ratios = min((np.divide(each["seconds"], runs[name]["seconds"]) for each in peers), key=median)
        found |= {f"{prefix}speed": median(ratios), f"{prefix}speed_range": [min(ratios), max(ratios)]}
        found[f"{prefix}memory"] = runs[name]["memory"] / min(each["memory"] for each in peers)
    contenders = {
        name: {"seconds": median(run["seconds"]), "memory": run["memory"]} for name, run in runs.items()
    }
    return found | {"contenders": contenders, "version": importlib.metadata.version("trl")}, runs


def dpo(folder):
    """8 pairs in a step. An answer is two other messages, so a pair's answers have no beginning in common."""
    texts = iter(_messages(8 * STEPS * 5))

    def turn(role, count):
        return [{"role": role, "content": " ".join(next(texts) for _ in range(count))}]

    rows = [
        {"prompt": turn("user", 1), "chosen": turn("assistant", 2), "rejected": turn("assistant", 2)}
        for _ in range(8 * STEPS)
    ]
    found, runs = _race(folder, rows, 8, {"preference": {"method": "dpo"}})
    return found | {"loss_gap": np.abs(np.subtract(runs["float32"]["losses"], runs["TRL"]["losses"])).max()}


def grpo(folder):
    """2 prompts in a step, with 8 answers each of up to 48 tokens. Each program draws its own."""
    rows = [{"prompt": [{"role": "user", "content": text}]} for text in _messages(2 * STEPS)]
    found, _ = _race(
        folder, rows, 2, {"grpo": {"rewards": f"{__file__}:spread", "num_generations": 8, "max_tokens": 48}}
    )
    for name in "float32", "TRL":
        steps = map(json.loads, (folder / name / "metrics.jsonl").read_text().splitlines())
        found["contenders"][name]["completion_length"] = np.mean(
            [step["completion_length"] for step in steps]
        )
    return found
