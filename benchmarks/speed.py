"""Measure speed beside PyTorch + PEFT and llama.cpp, hold it to settings.ini, and update results/speed.json.

Name some parts to run only those. `accuracy` needs GSM8K=FILE in the environment. Exits with 1 if a target is missed.
"""

import os

from targets import HERE, run_parts

PARTS = {
    "speed_training": ["compile", "dense", "chat", "full", "larger", "threads", "more_data", "long_row"],
    "speed_small": ["mlp", "adamw", "softmax", "matmul"],
    "speed_generation": ["generation"],
    "speed_accuracy": ["accuracy"],
}

if __name__ == "__main__":
    run_parts(__doc__, PARTS, HERE / "results/speed.json", () if os.environ.get("GSM8K") else ["accuracy"])
