"""Does `dtype: auto` keep the loss? 100 steps on GSM8K's rows (Cobbe et al., 2021), beside the same steps in float32."""

import os
import sys
from pathlib import Path

import entrenar as en

MODEL, STEPS, BATCH, HELD_OUT = "HuggingFaceTB/SmolLM2-135M-Instruct", 100, 2, 40


def accuracy(folder):
    if not os.environ.get("GSM8K"):
        sys.exit("This part needs real data. Set GSM8K to a JSONL file of rows with `question` and `answer`.")
    lines = Path(os.environ["GSM8K"]).read_text("utf-8").splitlines(True)
    (folder / "train.jsonl").write_text("".join(lines[: STEPS * BATCH]), "utf-8")
    (folder / "val.jsonl").write_text("".join(lines[STEPS * BATCH :][:HELD_OUT]), "utf-8")
    data = {"train": folder / "train.jsonl", "val": folder / "val.jsonl", "loader": {"batch_size": BATCH}}
    manifest = {
        "model": {"source": MODEL},
        "data": data | {"input_column": "question", "output_column": "answer"},
        "lora": {},
    }
    runs = {
        name: en.train(manifest | {"training": training, "output": {"dir": folder / name}})
        for name, training in {"auto": {"mixed_precision": {"dtype": "auto"}}, "float32": {}}.items()
    }
    losses = {name: run.history.loss.dropna().to_numpy() for name, run in runs.items()}
    held_out, gaps = (
        {name: run.validations[-1]["val_loss"] for name, run in runs.items()},
        losses["auto"] / losses["float32"] - 1,
    )
    return {
        "step_gap": abs(gaps).max(), "mean_step_gap": abs(gaps).mean(), "held_out": held_out,
        "held_out_gap": abs(held_out["auto"] / held_out["float32"] - 1), "gaps": gaps.round(5).tolist(),
    }  # fmt: skip
