"""Tune all-MiniLM-L6-v2 on GoEmotions, score its test rows once, and write results/emotions.json.

Give the folder that holds train.tsv, dev.tsv and test.tsv of GoEmotions (Demszky et al., 2020, Google).
Exits with 1 if the target is missed.
"""

import json
import sys
import tempfile
from pathlib import Path

from targets import HERE, missed

import entrenar as en


def main(data):
    files = {
        key: str(Path(data, f"{name}.tsv").resolve())
        for key, name in [("train", "train"), ("val", "dev"), ("test", "test")]
    }
    reading = {
        "columns": ["text", "labels", "id"],
        "ignore_columns": ["id"],
        "max_length": 64,
        "loader": {"batch_size": 64},
    }
    with tempfile.TemporaryDirectory() as folder:
        manifest = {
            "model": {"source": "sentence-transformers/all-MiniLM-L6-v2", "task": "multi_label"},
            "data": files | reading,
            "optimizer": {"lr": 2e-4},
            "scheduler": {"name": "linear", "warmup": {"ratio": 0.1}},
            "training": {"epochs": 4, "gradient": {"clip_norm": 1.0}, "mixed_precision": {"dtype": "int8"}},
            "output": {"dir": folder},
        }
        summary = (run := en.train(manifest)).summary
        (model := en.load_model(run)).set_thresholds(None)
        table = en.data.tables.read_table(en.data.reading.Rows(files["test"], columns=reading["columns"]))
        at_half = en.evaluation.evaluate(model, model.features.dataset([table]), ["macro_f1", "micro_f1"])
    results = {name: summary["final"][f"test_{name}"] for name in ("macro_f1", "micro_f1")}
    results |= {f"{name}_at_half": at_half[name] for name in results} | {
        "seconds": summary["seconds"],
        "memory": summary["peak_memory_bytes"],
    }
    (HERE / "results/emotions.json").write_text(text := json.dumps(results, indent=1) + "\n")
    print(text)
    sys.exit(missed("emotions", results))


if __name__ == "__main__":
    main(*sys.argv[1:])
