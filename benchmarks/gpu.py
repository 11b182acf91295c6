"""Time a LoRA step and a product on a GPU, hold them to settings.ini, and write results/gpu.json.

The model has SmolLM2-360M's shape and random weights, so nothing is downloaded. We and PyTorch + PEFT take turns,
from one adapter and on the same generated ids, and the losses must agree. Exits with 1 if a target is missed.
"""

import argparse
import gc
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import cupy
import numpy as np
from gpu_step import LENGTH, ROWS, SHAPE
from targets import missed

import entrenar as en

HERE = Path(__file__).parent
WARM_UP, TIMED = 5, 20


def prepare(folder):
    en.manual_seed(0)
    en.export.save_model(en.models.Llama(SHAPE), folder / "base", "bf16")
    en.lora.save(en.lora.apply(en.load_model(folder / "base"), rank=16, alpha=32), folder / "start")
    # A few hundred different tokens, so that the loss falls, and only right gradients can follow the peer's.
    ids = np.random.default_rng(0).integers(256, size=(ROWS * (WARM_UP + TIMED), LENGTH))
    (folder / "rows.jsonl").write_text("".join(json.dumps({"input_ids": row}) + "\n" for row in ids.tolist()))


def ours(folder):
    manifest = {
        "model": {"source": str(folder / "base"), "device": "cuda"},
        "data": {"train": str(folder / "rows.jsonl"), "loader": {"batch_size": ROWS, "shuffle": False}},
        "lora": {"init_from": str(folder / "start")},
        "training": {"mixed_precision": {"dtype": "auto"}},
        "output": {"dir": str(folder / "run")},
    }
    steps = en.train(manifest, force=True).steps
    gc.collect()
    cupy.get_default_memory_pool().free_all_blocks()
    return steps


def peer(python, folder, adapter_dtype, device="cuda"):
    command = [python, HERE / "gpu_peer.py", folder, str(ROWS), adapter_dtype, device]
    return json.loads(subprocess.check_output(command, text=True).splitlines()[-1])


def lora_step(python, rounds):
    with tempfile.TemporaryDirectory() as name:
        prepare(folder := Path(name))
        trials = [
            {"entrenar": ours(folder)}
            | {f"peft {dtype}": peer(python, folder, dtype) for dtype in ("float32", "bfloat16")}
            for _ in range(rounds)
        ]
    pairs = [pair for trial in trials for pair in zip(trial["entrenar"], trial["peft float32"], strict=True)]
    if not (gap := float(np.max([abs(a["loss"] / b["loss"] - 1) for a, b in pairs]))) <= 0.02:
        sys.exit(f"The losses differ from the peer's by {gap:.2%}, so the timings mean nothing.")
    found = {}
    for name in trials[0]:
        speeds = [
            ROWS * LENGTH / median(step["seconds"] for step in trial[name][WARM_UP:]) for trial in trials
        ]
        found[name] = {"tokens_per_second": median(speeds), "slowest": min(speeds), "fastest": max(speeds)}
        print(
            "{:14}{tokens_per_second:,.0f} tokens/s ({slowest:,.0f} to {fastest:,.0f})".format(
                name, **found[name]
            )
        )
    own, *others = (each["tokens_per_second"] for each in found.values())
    return {"contenders": found, "loss_gap": gap, "speed": own / max(others)}


def matmul(repeats=300):
    """Each pass is timed until the GPU has finished it."""
    a, b, given = (
        en.Tensor(x).to("cuda") for x in np.random.default_rng(0).random((3, 512, 512), np.float32)
    )
    a.requires_grad = b.requires_grad = True
    wait, times = cupy.cuda.Device().synchronize, []
    for _ in range(repeats):
        a.grad = b.grad = None
        started = time.perf_counter()
        product = a @ b
        wait()
        middle = time.perf_counter()
        product.backward(given)
        wait()
        times.append((middle - started, time.perf_counter() - middle))
    forward, backward = map(median, zip(*times))
    return {"forward_seconds": forward, "backward_seconds": backward, "ratio": backward / forward}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", help="A Python that has torch, transformers and peft.")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    try:
        en.Tensor(0).to("cuda")
    except en.InputError as error:
        sys.exit(str(error))
    results = {"gpu_matmul": matmul(), "gpu_lora": lora_step(options.python, options.rounds)}
    misses = [missed(work, result) for work, result in results.items()]
    about = {"gpu": cupy.cuda.runtime.getDeviceProperties(0)["name"].decode(), "rounds": options.rounds}
    (HERE / "results/gpu.json").write_text(json.dumps(about | results, indent=1) + "\n")
    sys.exit(any(misses))


if __name__ == "__main__":
    main()
