"""Measure speed beside PyTorch + PEFT and llama.cpp, hold it to settings.ini, and update results/speed.json.

That file keeps one set of figures for each kind of vector instructions. Name some parts to run only those.
`accuracy` needs GSM8K=FILE in the environment. Exits with 1 if a target is missed.
"""

import os

from targets import HERE, run_parts

from entrenar.kernels.compiler import SIMD

PARTS = {
    "speed_training": ["compile", "dense", "chat", "full", "larger", "threads", "more_data", "long_row"],
    "speed_small": ["mlp", "adamw", "softmax", "matmul"],
    "speed_generation": ["generation"],
    "speed_accuracy": ["accuracy"],
}

if __name__ == "__main__":
    lacking_data = () if os.environ.get("GSM8K") else ["accuracy"]
    run_parts(__doc__, PARTS, HERE / "results/speed.json", lacking_data, under=SIMD)
