"""Training and embedding with MiniLM, beside sentence-transformers and transformers, on the texts in examples/."""

import csv
import json
import os
import random
import subprocess
import sys
import time
from pathlib import Path
from statistics import fmean

import numpy as np
from contest import REUSE_PAGES, interleave, measure
from speed_training import ARITHMETICS, abilities
from targets import HERE

MINI, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
STEPS, EXAMPLES = 13, HERE.parent / "examples"
OURS = """
import json, sys, time, entrenar as en
model, texts = en.load_model(sys.argv[1]), [json.loads(line)["text"] for line in open(sys.argv[2])]
with en.autograd.mixed_precision(sys.argv[3]):
    model.encode(texts[:64])
    started = time.perf_counter()
    model.encode(texts)
print(time.perf_counter() - started)
"""


def _messages():
    with (EXAMPLES / "helpdesk/train.csv").open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def _answers():
    rows = [json.loads(line) for line in (EXAMPLES / "polite/pairs.jsonl").read_text("utf-8").splitlines()]
    rows = [row | {"prompt": f"{row['instruction']} {row['input']}".strip()} for row in rows]
    return random.Random(0).sample(rows, len(rows))


def _write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def _race(folder, task, source, size, rows):
    """Full tuning with AdamW, clipping and dropout. The peer's time counts its tokenizing, which is about 1% of it."""
    data = _write(folder / "rows.jsonl", rows[: STEPS * size])
    manifest = {
        "model": {"source": source, "task": task, "device": "cpu"}, "training": {"gradient": {"clip_norm": 1.0}},
        "data": {"train": str(data), "loader": {"batch_size": size, "shuffle": False}},
    }  # fmt: skip
    (folder / "train.yaml").write_text(json.dumps(manifest))
    ours = [sys.executable, HERE / "turns.py", folder / "train.yaml"]
    entries = {
        name: ([*ours, f"output.dir={folder / name}", *more], folder / name, {})
        for name, more in ARITHMETICS.items()
    }
    for entry in entries.values():  # or compiling would count: a later batch may need another kernel
        measure(*entry)
    peer = [sys.executable, HERE / "encoder_peer.py", task, source, data, size, folder / "peer"]
    found = interleave(entries | {"peer": (peer, folder / "peer", REUSE_PAGES)}, 1)
    seconds, results = {name: fmean(each["seconds"]) for name, each in found.items()}, {"with": abilities()}
    for name, prefix in zip(ARITHMETICS, ["", "auto_", "int8_"]):
        results |= {
            f"{prefix}speed": seconds["peer"] / seconds[name],
            f"{prefix}memory": found[name]["memory"] / found["peer"]["memory"],
        }
    return results | {"step_seconds": seconds}


def embedding(folder):
    return _race(
        folder,
        "embedding",
        MINI,
        32,
        [{"anchor": row["prompt"], "positive": row["chosen"]} for row in _answers()],
    )


def reranking(folder):
    rows = _answers()
    pairs = [
        {"query": row["prompt"], "passage": rows[i - i % 2]["chosen"], "label": 1.0 - i % 2}
        for i, row in enumerate(rows)
    ]
    return _race(folder, "reranking", RERANKER, 32, pairs)


def multi_label(folder):
    rows = [{"text": row["anchor"], "labels": row["positive"].split()} for row in _messages()]
    return _race(folder, "multi_label", MINI, 32, rows)


def _timed(*command, env=None):
    started = time.perf_counter()
    printed = subprocess.run(
        list(map(str, command)), check=True, capture_output=True, text=True, env=os.environ | (env or {})
    ).stdout
    return time.perf_counter() - started, float(printed or 0)


def embed(folder):
    """The whole command against the peer's whole script, and `encode` alone against its own. The best of three, taken in turn."""
    texts = [row["anchor"] for row in _messages()] + [
        row["prompt"] + " " + row["chosen"] + " " + row["rejected"] for row in _answers()
    ]
    data, rounds = _write(folder / "texts.jsonl", [{"text": text} for text in texts]), []
    command = [
        Path(sys.executable).with_name("entrenar"),
        "embed",
        MINI,
        "--data",
        data,
        "--force",
        "--device",
        "cpu",
    ]
    for _ in range(3):
        found = dict(
            zip(
                ["peer_whole", "peer"],
                _timed(
                    sys.executable,
                    HERE / "encoder_peer.py",
                    "embed",
                    MINI,
                    data,
                    folder / "peer.npy",
                    env=REUSE_PAGES,
                ),
            )
        )
        for name in ARITHMETICS:
            found[name] = _timed(sys.executable, "-c", OURS, MINI, data, name)[1]
            found[f"{name}_whole"] = _timed(*command, "--dtype", name, "-o", folder / f"{name}.npy")[0]
        rounds.append(found)
    best, theirs = (
        {name: min(each[name] for each in rounds) for name in rounds[0]},
        np.load(folder / "peer.npy"),
    )
    results = {
        "with": abilities(),
        "texts": len(texts),
        "seconds": best,
        "whole_speed": best["peer_whole"] / best["float32_whole"],
    }
    for name, prefix in zip(ARITHMETICS, ["", "auto_", "int8_"]):
        cosines = (np.load(folder / f"{name}.npy").astype(float) * theirs).sum(1)
        results |= {
            f"{prefix}speed": best["peer"] / best[name],
            f"{prefix}least_cosine": float(cosines.min()),
        }
    return results
