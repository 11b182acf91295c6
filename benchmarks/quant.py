"""Measure quantization beside ggml, llama.cpp and bitsandbytes, hold it to settings.ini, and update results/quant.json.

Name some parts to run only those. `large` writes 14 GB to the temporary folder. Exits with 1 if a target is missed.
"""

from targets import HERE, run_parts

PARTS = {
    "quant_speed": ["encode", "export_small", "export_wide", "qlora", "peers", "large"],
    "quant_calibrated": ["calibrated_135m", "calibrated_360m", "calibrated_large"],
    "quant_quality": [
        "gguf_types",
        "own_types",
        "calibration",
        "rounding",
        "qat_per_group",
        "qat_per_channel",
    ],
}

if __name__ == "__main__":
    run_parts(__doc__, PARTS, HERE / "results/quant.json")
