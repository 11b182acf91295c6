"""Measure quantization beside ggml, llama.cpp and bitsandbytes, hold it to settings.ini, and update results/quant.json.

Name some parts to run only those. `large` writes 14 GB to the temporary folder. Exits with 1 if a target is missed.
"""

import argparse
import configparser
import json
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).parent
RESULTS = HERE / "results/quant.json"
PARTS = {
    "quant_speed": ["encode", "job", "qlora", "peers", "large"],
    "quant_quality": [
        "gguf_types",
        "own_types",
        "calibration",
        "rounding",
        "qat_per_group",
        "qat_per_channel",
    ],
}
# Each part has a process to itself, so that one's memory is not counted in another's.
CHILD = "import json, pathlib, sys, {0}; print(json.dumps({0}.{1}(pathlib.Path(sys.argv[1]))))"


def main():
    homes, targets = {part: module for module in PARTS for part in PARTS[module]}, configparser.ConfigParser()
    parser, missed = argparse.ArgumentParser(description=__doc__), False
    parser.add_argument("parts", nargs="*", help=", ".join(homes))
    if unknown := set(parts := parser.parse_args().parts or homes) - homes.keys():
        parser.error(f"there is no part {unknown.pop()}")
    targets.read(HERE.parent / "settings.ini")
    for part in parts:
        with tempfile.TemporaryDirectory() as folder:
            command = [sys.executable, "-c", CHILD.format(homes[part], part), folder]
            found = json.loads(subprocess.check_output(command, cwd=HERE))
        results = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
        RESULTS.write_text(json.dumps(results | {part: found}, indent=1) + "\n")
        print(part, json.dumps(found))
        for key, limit in dict(targets).get(f"benchmark.{part}", {}).items():
            name, _, side = key.partition("_at_")
            met = found[name] >= float(limit) if side == "least" else found[name] <= float(limit)
            missed |= not met
            print(f"{part:8}{name} {found[name]:.2f}, at {side} {limit}: {'met' if met else 'MISSED'}")
    sys.exit(missed)


if __name__ == "__main__":
    main()
