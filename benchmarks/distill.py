"""Tune SmolLM2-135M-Instruct alone, and with SmolLM2-360M-Instruct as its teacher in two ways. It writes results/distill.json.

Give a JSONL file of GSM8K's rows (Cobbe et al., 2021), and a folder with Banking77's train.csv and test.csv (Casanueva et al., 2020).
"""

import json
import sys
import tempfile
from pathlib import Path

import pandas

import entrenar as en
from entrenar.data.reading import read_rows
from entrenar.evaluation.comparing import difference
from entrenar.evaluation.scoring import Scorer

STUDENT, TEACHER = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"


def tuned(folder, source, rows, epochs, **more):
    manifest = {
        "model": {"source": source}, "data": {"train": rows}, "lora": {}, "optimizer": {"lr": 1e-3},
        "scheduler": {"name": "cosine", "warmup": {"ratio": 0.1}}, "output": {"dir": folder},
        "training": {"epochs": epochs, "gradient": {"clip_norm": 1.0}, "mixed_precision": {"dtype": "int8"}},
    }  # fmt: skip
    return en.train(manifest | more)


def compared(folder, teacher, rows, epochs, test, metrics, max_tokens):
    """Each model's scores, and its difference from the student that trained alone."""
    taught = {"teacher": teacher, "temperature": 1.0}
    ways = {
        "alone": None,
        "taught": taught,
        "on_policy": taught | {"on_policy": 0.5, "max_tokens": min(128, max_tokens)},
    }
    runs = {name: tuned(folder / name, STUDENT, rows, epochs, distillation=way) for name, way in ways.items()}
    scorer = Scorer(list(read_rows(test)), dict.fromkeys(metrics), max_tokens=max_tokens)
    scored = {
        name: scorer.score(en.load_model(source))
        for name, source in ({"teacher": teacher, "untuned": STUDENT} | runs).items()
    }
    return {
        name: each.figures()
        | {
            "difference": difference(scored["alone"], each),
            "seconds": name in runs and runs[name].summary["seconds"],
        }
        for name, each in scored.items()
    }


def main(gsm8k, banking):
    sums = pandas.read_json(gsm8k, lines=True).set_axis(["prompt", "completion"], axis=1).to_dict("records")
    train, test = (
        pandas.read_csv(Path(banking, name))
        .set_axis(["prompt", "completion"], axis=1)
        .sample(frac=1, random_state=0)
        .to_dict("records")
        for name in ("train.csv", "test.csv")
    )
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        teacher = str(tuned(folder / "teacher", TEACHER, train[:3000], 1).path)
        results = {
            "Banking77": compared(
                folder / "banking", teacher, train[:400], 2, test[:800], ["exact_match"], 16
            ),
            "GSM8K": compared(
                folder / "sums", TEACHER, sums[:192], 1, sums[-200:], ["number", "rouge_l"], 192
            ),
        }
    (Path(__file__).parent / "results/distill.json").write_text(text := json.dumps(results, indent=1) + "\n")
    print(text)


if __name__ == "__main__":
    main(*sys.argv[1:])
