"""Measure speed beside PyTorch + PEFT and llama.cpp, hold it to settings.ini, and update results/speed.json.

That file keeps one set of figures for each kind of vector instructions. Name some parts to run only those.
`accuracy` needs GSM8K=FILE in the environment, and `quality` BANKING77=FOLDER too. Exits with 1 if a target is missed.
"""

import os

from targets import HERE, run_parts

from entrenar.kernels.compiler import FEATURES, SIMD

PARTS = {
    "speed_training": [
        "headline",
        "compile",
        "dense",
        "chat",
        "quick_qlora",
        "serial",
        "full",
        "larger",
        "threads",
        "more_data",
        "long_row",
    ],
    "speed_small": ["mlp", "adamw", "softmax", "matmul"],
    "speed_tokens": ["tokenize"],
    "speed_generation": ["generation", "batched"],
    "speed_aligning": ["dpo", "grpo"],
    "speed_families": ["qwen3_5", "lfm2"],
    "speed_encoders": ["embedding", "reranking", "multi_label", "embed"],
    "speed_accuracy": ["accuracy", "quality"],
}

if __name__ == "__main__":
    needs = {"accuracy": ["GSM8K"], "quality": ["GSM8K", "BANKING77"]}
    lacking_data = [part for part, names in needs.items() if not all(map(os.environ.get, names))]
    kind = "AMX" if "amx-int8" in FEATURES else SIMD
    run_parts(__doc__, PARTS, HERE / "results/speed.json", lacking_data, under=kind)
