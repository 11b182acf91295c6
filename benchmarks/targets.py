"""Hold figures to their targets in settings.ini, and run a benchmark that comes in parts."""

import argparse
import configparser
import json
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).parent
# Each part has a process to itself, so that one's memory is not counted in another's.
CHILD = "import json, pathlib, sys, {0}; print(json.dumps({0}.{1}(pathlib.Path(sys.argv[1]))))"


def missed(section, found):
    """Print how `found` stands against a section's targets, and say whether it misses any.

    It is also held to the floors for each instruction set that it names under `with`.
    Or it holds the results of other `sections`.
    """
    if "sections" in found:
        return any([missed(*each) for each in found["sections"].items()])  # noqa: C419  (all are printed)
    (settings := configparser.ConfigParser()).read(HERE.parent / "settings.ini")
    verdicts = []
    names = [section, *(f"{section.removeprefix('quick_')}.{ability}" for ability in found.get("with", []))]
    for key, limit in (
        item for name in names for item in dict(settings).get(f"benchmark.{name}", {}).items()
    ):
        name, _, side = key.partition("_at_")
        verdicts.append(found[name] >= float(limit) if side == "least" else found[name] <= float(limit))
        print(
            f"{section:11} {name} {found[name]:.4g}, at {side} {limit}: {'met' if verdicts[-1] else 'MISSED'}",
            flush=True,
        )
    return not all(verdicts)


def run_parts(about, parts, results, unless_named=(), under=None):
    """Run the parts that the command line names, or all. `parts` lists each module's functions, and `under` is a key in the results."""
    homes, misses = {part: module for module in parts for part in parts[module]}, []
    parser = argparse.ArgumentParser(description=about)
    parser.add_argument("parts", nargs="*", help=", ".join(homes))
    chosen = parser.parse_args().parts or [part for part in homes if part not in unless_named]
    if unknown := set(chosen) - homes.keys():
        parser.error(f"there is no part {unknown.pop()}")
    for part in chosen:
        with tempfile.TemporaryDirectory() as folder:
            command = [sys.executable, "-c", CHILD.format(homes[part], part), folder]
            found = json.loads(subprocess.check_output(command, cwd=HERE))
        saved = json.loads(results.read_text()) if results.exists() else {}
        (saved.setdefault(under, {}) if under else saved)[part] = found
        results.write_text(json.dumps(saved, indent=1) + "\n")
        print(part, json.dumps(found))
        misses.append(missed(part, found))
    sys.exit(any(misses))
