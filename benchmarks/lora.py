"""Time whole LoRA steps beside PyTorch + PEFT, hold them to settings.ini, and write results/lora.json.

Every contender is a process of its own, and they take turns. All start from one adapter and train on the same
generated ids, and their losses must agree. Exits with 1 if a target is missed.
"""

import argparse
import configparser
import importlib.metadata
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

HERE, MODEL = Path(__file__).parent, "HuggingFaceTB/SmolLM2-135M-Instruct"
# Prompt and answer lengths, in this model's chat template, of the first rows of GSM8K (Cobbe et al., 2021).
GSM8K = [
    (69, 62), (64, 67), (91, 104), (86, 131), (57, 78), (95, 169), (92, 91), (137, 118),
    (142, 141), (98, 369), (106, 149), (125, 154), (71, 93), (101, 91), (61, 80), (100, 219),
    (86, 131), (110, 236), (94, 145), (94, 121), (103, 90), (80, 130), (93, 91), (87, 155),
    (111, 67), (124, 152), (83, 96), (117, 227), (80, 71), (85, 210), (89, 143), (94, 146),
]  # fmt: skip
WORK = {"dense": (4, [(0, 256)] * 16), "chat": (8, GSM8K)}
REUSE_PAGES = {"MALLOC_MMAP_THRESHOLD_": str(2**32), "MALLOC_TRIM_THRESHOLD_": str(2**34)}
PREPARE = """
import sys, entrenar as en
from entrenar.formats.hub import locate
en.manual_seed(0)
en.lora.save(en.lora.apply(en.load_model(sys.argv[1]), rank=16, alpha=32), sys.argv[2])
print(locate(sys.argv[1]))
"""


def measure(command, out, env):
    """Run one contender. The first step warms up, and is not timed."""
    started = time.perf_counter()
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(list(map(str, command)), env=os.environ | env, stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        wall, process.returncode = time.perf_counter() - started, status
        if status:
            sys.exit(log.seek(0) or log.read() or f"{command} was killed")
    steps = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    return {
        "seconds": [step["seconds"] for step in steps[1:]],
        "outside": wall - sum(step["seconds"] for step in steps),
        "memory": usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024),
        "losses": [step["loss"] for step in steps],
        "wall": wall,
    }


def contenders(folder, source, batch_size, lengths):
    rng, data, out = random.Random(0), folder / "rows.jsonl", folder / "out"
    with data.open("w") as file:
        for prompt, answer in lengths:
            ids = [rng.randrange(20, 49000) for _ in range(prompt + answer)]
            print(json.dumps({"input_ids": ids, "labels": [-100] * prompt + ids[prompt:]}), file=file)
    manifest = {
        "model": {"source": source},
        "data": {"train": str(data), "loader": {"batch_size": batch_size, "shuffle": False}},
        "lora": {"init_from": str(folder / "start")},
        "output": {"dir": str(out / "entrenar")},
    }
    (folder / "train.yaml").write_text(json.dumps(manifest))
    ours = [Path(sys.executable).with_name("entrenar"), "train", folder / "train.yaml", "--force"]
    peer = [sys.executable, HERE / "peer.py", source, folder / "start", data, batch_size]
    peers = {way: ([*peer, way, out / way], out / way, REUSE_PAGES) for way in ("padded", "rows")}
    return {"entrenar": (ours, out / "entrenar", {})} | peers


def compare(folder, source, batch_size, lengths, rounds):
    entries, tokens = contenders(folder, source, batch_size, lengths), sum(map(sum, lengths[batch_size:]))
    trials = [{name: measure(*entry) for name, entry in entries.items()} for _ in range(rounds)]
    losses = [
        zip(trial["entrenar"]["losses"], trial[way]["losses"])
        for trial in trials
        for way in ("padded", "rows")
    ]
    if (gap := max(abs(a / b - 1) for pairs in losses for a, b in pairs)) > 1e-3:
        sys.exit(f"The losses differ from the peer's by {gap:.2%}, so the timings mean nothing.")
    found = {}
    for name in entries:
        times = [trial[name]["seconds"] for trial in trials]
        # Each step's best time over the rounds, so that nobody pays for a busy machine or for fresh pages.
        best, speeds = tokens / sum(map(min, zip(*times))), [tokens / sum(each) for each in times]
        found[name] = {"tokens_per_second": best, "slowest": min(speeds), "fastest": max(speeds)}
        found[name] |= {key: median(trial[name][key] for trial in trials) for key in ("memory", "outside")}
    ours, *peers = found.values()
    return {
        "contenders": found,
        "loss_gap": gap,
        "speed": ours["tokens_per_second"] / max(peer["tokens_per_second"] for peer in peers),
        "memory": ours["memory"] / min(peer["memory"] for peer in peers),
        "overhead": ours["outside"] / min(peer["outside"] for peer in peers),
    }


def compile_seconds(folder, source):
    """How much longer a tiny run takes with an empty compile cache than with a full one."""
    command, out, _ = contenders(folder, source, 1, [(4, 4)] * 2)["entrenar"]
    cold, warm = (measure(command, out, {"NUMBA_CACHE_DIR": str(folder / "cache")})["wall"] for _ in range(2))
    measure(command, out, {})  # fill the usual cache too
    return cold - warm


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds, targets, missed = parser.parse_args().rounds, configparser.ConfigParser(), False
    targets.read(HERE.parent / "settings.ini")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        source = subprocess.check_output(
            [sys.executable, "-c", PREPARE, MODEL, folder / "start"], text=True
        ).strip()
        results = {"compile": {"seconds": compile_seconds(folder, source)}}
        results |= {work: compare(folder, source, *WORK[work], rounds) for work in WORK}
        summary = json.loads((folder / "out/entrenar/summary.json").read_text())
    for work, result in results.items():
        for name, found in result.get("contenders", {}).items():
            speed = "{tokens_per_second:.0f} tokens/s ({slowest:.0f} to {fastest:.0f})".format(**found)
            print(
                f"{work:8}{name:10}{speed}  {found['memory'] / 1e9:.2f} GB  {found['outside']:.1f} s outside steps"
            )
        for key, limit in targets[f"benchmark.{work}"].items():
            name, _, side = key.partition("_at_")
            met = result[name] >= float(limit) if side == "least" else result[name] <= float(limit)
            missed |= not met
            print(f"{work:8}{name} {result[name]:.2f}, at {side} {limit}: {'met' if met else 'MISSED'}")
    versions = {name: importlib.metadata.version(name) for name in ("torch", "transformers", "peft", "numba")}
    about = {"simd": summary["simd"], "threads": summary["threads"], "rounds": rounds, "versions": versions}
    (HERE / "results/lora.json").write_text(json.dumps(about | results, indent=1) + "\n")
    sys.exit(missed)


if __name__ == "__main__":
    main()
