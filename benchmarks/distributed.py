"""Measure each strategy's memory and communication on local ranks, and write results/distributed.json.

Every rank has one thread, and one micro-batch of 512 generated tokens in each step. The first step warms up, and is
left out of the times. Each run's losses must match the others' at its size.
"""

import json
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import fmean

import numpy as np

import entrenar as en
from entrenar.base.spans import covered
from entrenar.base.traces import read_traces
from entrenar.distributed.sharding import layer_numbers
from entrenar.kernels.threads import usable_cores

MODEL, ROWS, LENGTH = "HuggingFaceTB/SmolLM2-135M-Instruct", 2, 256
STRATEGIES, RESULTS = ["ddp", "deepspeed", "fsdp"], Path(__file__).parent / "results/distributed.json"
WORLDS = {work: [n for n in (1, 2, 4) if n <= max(2, usable_cores())] for work in ("full", "lora")}


def communication(run):
    """Means over ranks and steps. Time in a collective includes the wait for the slowest rank."""
    steps = [spans for trace in read_traces(run) for number, spans in trace.steps().items() if number > 1]
    ranks = run.summary["distributed"]["ranks"]
    return {
        "collective_seconds": fmean(covered(spans, "communication") for spans in steps) / 1e9,
        "transfer_seconds": fmean(rank["transfer_seconds"] for rank in ranks) / len(run.steps),
        "bytes_sent": fmean(rank["bytes_sent"] for rank in ranks) / len(run.steps),
        "collectives": fmean(sum(span.kind == "communication" for span in spans) for spans in steps),
    }


def measure(folder, work, strategy, size):
    manifest = {
        "model": {"source": MODEL}, "data": {"train": "rows.jsonl", "loader": {"batch_size": ROWS, "shuffle": False}},
        "training": {"max_steps": 3, "distributed": {"strategy": strategy, "world_size": size}},
        "output": {"dir": "run"},
    } | ({"lora": {}} if work == "lora" else {})  # fmt: skip
    (folder / "train.yaml").write_text(json.dumps(manifest))
    command = [Path(sys.executable).with_name("entrenar"), "train", folder / "train.yaml", "--force"]
    subprocess.run(
        command, env=os.environ | {"NUMBA_NUM_THREADS": "1"}, check=True, stdout=subprocess.DEVNULL
    )
    run = en.Run(folder / "run")
    ranks = run.summary.get("distributed", {}).get("ranks", [])
    found = {
        "work": work, "strategy": strategy if size > 1 else "alone", "ranks": size,
        "memory": max(each["peak_memory_bytes"] for each in [run.summary, *ranks]),
        "losses": [step["loss"] for step in run.steps],
    } | {key: run.summary[key] for key in ("parameters", "trainable_parameters", "simd")}  # fmt: skip
    found["step_seconds"] = fmean(step["seconds"] for step in run.steps[1:])
    return found | (communication(run) if ranks else {})


def main(*only):
    """Arguments such as `full-2` choose what to measure again."""
    runs, ids = json.loads(RESULTS.read_text())["runs"] if only and RESULTS.exists() else [], random.Random(0)
    with tempfile.TemporaryDirectory() as name:
        rows = [{"input_ids": [ids.randrange(100, 49000) for _ in range(LENGTH)]} for _ in range(16)]
        (Path(name) / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        for work, size in [(work, size) for work, sizes in WORLDS.items() for size in sizes]:
            if not only or f"{work}-{size}" in only:
                found = [measure(Path(name), work, each, size) for each in STRATEGIES[: 3 if size > 1 else 1]]
                for each in found:
                    np.testing.assert_allclose(each["losses"], found[0]["losses"], rtol=1e-4)
                    print(json.dumps(each))
                runs = [run for run in runs if (run["work"], run["ranks"]) != (work, size)] + found
    outside = sum(p.numel() for p, layer in layer_numbers(en.load_model(MODEL)).items() if not layer)
    about = {"tokens_per_rank": ROWS * LENGTH, "cores": usable_cores(), "parameters_outside_layers": outside}
    runs.sort(key=lambda run: (run["work"], run["ranks"]))
    RESULTS.write_text(json.dumps(about | {"runs": runs}, indent=1) + "\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
