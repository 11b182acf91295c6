"""Do `auto` and `int8` keep their promises? Each beside float32, from the same seed.

The data are GSM8K (Cobbe et al., 2021) and Banking77 (Casanueva et al., 2020).
"""

import os
import sys
from pathlib import Path
from statistics import fmean

import entrenar as en

HELD_OUT, SEEDS = 40, (0, 1, 2)
DATA = {
    "GSM8K": "a JSONL file of rows with `question` and `answer`",
    "BANKING77": "a folder with train.csv and test.csv",
}


def _data(name):
    return Path(os.environ.get(name) or sys.exit(f"This part needs real data. Set {name} to {DATA[name]}."))


def _gsm8k(folder, steps):
    """LoRA on SmolLM2-135M-Instruct, 2 rows a step."""
    lines = _data("GSM8K").read_text("utf-8").splitlines(True)
    (folder / "train.jsonl").write_text("".join(lines[: 2 * steps]), "utf-8")
    (folder / "val.jsonl").write_text("".join(lines[2 * steps :][:HELD_OUT]), "utf-8")
    data = {"train": folder / "train.jsonl", "val": folder / "val.jsonl", "loader": {"batch_size": 2}}
    columns = {"input_column": "question", "output_column": "answer"}
    return {"model": {"source": "HuggingFaceTB/SmolLM2-135M-Instruct"}, "data": data | columns, "lora": {}}


def _banking77():
    """One epoch on every weight of MiniLM."""
    folder = _data("BANKING77")
    return {
        "model": {"source": "sentence-transformers/all-MiniLM-L6-v2"},
        "data": {"train": folder / "train.csv", "val": folder / "test.csv", "loader": {"batch_size": 32}},
        "optimizer": {"lr": 3e-4},
        "scheduler": {"name": "linear", "warmup": {"ratio": 0.1}},
    }


def _train(folder, manifest, dtype, *settings):
    precision = [f"training.mixed_precision.dtype={dtype}"] * (dtype != "float32")
    return en.train(manifest | {"output": {"dir": folder / "run"}}, [*precision, *settings], force=True)


def accuracy(folder):
    """`auto` promises each step's loss."""
    manifest, losses, held_out = _gsm8k(folder, 100), {}, {}
    for dtype in "auto", "float32":
        run = _train(folder, manifest, dtype)
        losses[dtype], held_out[dtype] = run.history.loss.dropna().to_numpy(), run.validations[-1]["val_loss"]
    gaps = losses["auto"] / losses["float32"] - 1
    return {
        "step_gap": abs(gaps).max(), "mean_step_gap": abs(gaps).mean(), "held_out": held_out,
        "held_out_gap": abs(held_out["auto"] / held_out["float32"] - 1), "gaps": gaps.round(5).tolist(),
    }  # fmt: skip


def quality(folder):
    """`int8` promises the held-out loss, which is always computed in float32."""
    losses = {
        name: {
            dtype: [
                _train(folder, manifest, dtype, f"seed={seed}").validations[-1]["val_loss"] for seed in SEEDS
            ]
            for dtype in ("int8", "float32")
        }
        for name, manifest in {"Banking77": _banking77(), "GSM8K": _gsm8k(folder, 40)}.items()
    }
    gaps = [fmean(each["int8"]) / fmean(each["float32"]) - 1 for each in losses.values()]
    return {"held_out": losses, "held_out_gap": max(map(abs, gaps))}
