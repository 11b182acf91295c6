"""Tune SmolLM2-135M-Instruct with and without SmolLM2-360M-Instruct as its teacher, and write results/distill.json.

Give a JSONL file of GSM8K's rows (Cobbe et al., 2021), with `question` and `answer`.
"""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np

import entrenar as en
from entrenar.data import Loader, TokenDataset

STUDENT, TEACHER = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"
TRAIN, HELD_OUT, COLUMNS = 96, 24, {"input_column": "question", "output_column": "answer"}


def main(data):
    lines, teacher, results = Path(data).read_text("utf-8").splitlines(True), en.load_model(TEACHER), {}
    held_out = TokenDataset(map(json.loads, lines[TRAIN : TRAIN + HELD_OUT]), teacher.tokenizer, **COLUMNS)

    def score(model):
        """Held-out loss, and the KL divergence from the teacher over its 64 likeliest tokens and the rest."""
        divergence = en.distill.Distiller(model, opinions, temperature=1.0, alpha=1.0)
        with en.no_grad():
            totals = np.sum(
                [
                    (divergence.loss(b)[0].item(), model.loss(b)[0].item(), len(b.labels))
                    for b in Loader(held_out)
                ],
                0,
            )
        return {"kl": totals[0] / totals[2], "loss": totals[1] / totals[2]}

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        opinions = en.distill.cached(en.distill.Teacher(teacher), teacher, held_out, 64, 1.0, folder=folder)
        results["teacher"] = {"kl": 0.0, "loss": en.evaluation.evaluate(teacher, held_out)["loss"]}
        results["untrained"] = score(en.load_model(STUDENT))
        (folder / "train.jsonl").write_text("".join(lines[:TRAIN]), "utf-8")
        manifest = {
            "model": {"source": STUDENT}, "data": {"train": folder / "train.jsonl", "loader": {"batch_size": 4}} | COLUMNS,
            "lora": {}, "optimizer": {"lr": 1e-3}, "scheduler": {"name": "cosine", "warmup": {"steps": 2}},
        }  # fmt: skip
        taught = {"distillation": {"teacher": TEACHER, "top_k": 64, "temperature": 1.0, "alpha": 0.5}}
        for name, extra in {"alone": {}, "taught": taught}.items():
            results[name] = score(
                en.load_model(en.train(manifest | extra | {"output": {"dir": folder / name}}))
            )
    (Path(__file__).parent / "results/distill.json").write_text(text := json.dumps(results, indent=1) + "\n")
    print(text)


if __name__ == "__main__":
    main(*sys.argv[1:])
