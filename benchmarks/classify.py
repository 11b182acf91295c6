"""Tune all-MiniLM-L6-v2 on Banking77, between two stretches of PyTorch on the same recipe, and write results/classify.json.

Give the folder that holds train.csv and test.csv of Banking77 (Casanueva et al., 2020, PolyAI). Exits with 1 if a target is missed.
"""

import json
import sys
import tempfile
from pathlib import Path
from statistics import fmean

from contest import REUSE_PAGES, measure
from targets import HERE, missed

MODEL, PEER_STEPS = "sentence-transformers/all-MiniLM-L6-v2", 101


def main(data):
    with tempfile.TemporaryDirectory() as name:
        folder, data = Path(name), Path(data).resolve()
        manifest = {
            "model": {"source": MODEL},
            "data": {
                "train": str(data / "train.csv"),
                "test": str(data / "test.csv"),
                "loader": {"batch_size": 32},
            },
            "optimizer": {"lr": 3e-4},
            "scheduler": {"name": "linear", "warmup": {"ratio": 0.1}},
            "training": {"epochs": 4, "gradient": {"clip_norm": 1.0}},
            "output": {"dir": "run"},
        }
        (folder / "train.yaml").write_text(json.dumps(manifest))
        peer = [
            sys.executable,
            HERE / "classify_peer.py",
            MODEL,
            data / "train.csv",
            PEER_STEPS,
            folder / "peer",
        ]
        before = measure(peer, folder / "peer", REUSE_PAGES)
        ours = measure(
            [Path(sys.executable).with_name("entrenar"), "train", folder / "train.yaml"], folder / "run", {}
        )
        after = measure(peer, folder / "peer", REUSE_PAGES)
        summary = json.loads((folder / "run/summary.json").read_text())
    steps, peers = fmean(ours["seconds"]), [fmean(each["seconds"]) for each in (before, after)]
    results = {
        "accuracy": summary["final"]["test_accuracy"], "speed": min(peers) / steps, "step_seconds": steps, "peer_step_seconds": peers,
        "wall_seconds": ours["wall"], "memory": ours["memory"], "peer_memory": min(before["memory"], after["memory"]),
    }  # fmt: skip
    (HERE / "results/classify.json").write_text(text := json.dumps(results, indent=1) + "\n")
    print(text)
    sys.exit(missed("classify", results))


if __name__ == "__main__":
    main(*sys.argv[1:])
