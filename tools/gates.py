"""Hold the package to the gates in settings.ini: those named as arguments, or all that need no test run."""

import configparser
import json
import subprocess
import sys
from pathlib import Path

SETTINGS = configparser.ConfigParser()
SETTINGS.read(Path(__file__).parents[1] / "settings.ini")
LIMITS = SETTINGS["gates"]
PACKAGE = "entrenar"


def run(tool: str, *arguments: str) -> subprocess.CompletedProcess[str]:
    if not (program := Path(sys.executable).with_name(tool)).exists():
        sys.exit(f"{tool} is missing. Run: {sys.executable} -m pip install -e '.[dev]'")
    return subprocess.run([program, *arguments], capture_output=True, text=True)


def complaints(tool: str, *arguments: str) -> str:
    done = run(tool, *arguments)
    return done.stdout + done.stderr or f"{tool} failed." if done.returncode else ""


def cyclomatic() -> str:
    limit = f"lint.mccabe.max-complexity={LIMITS['cyclomatic_complexity_at_most']}"
    options = "--select=C901", "--ignore-noqa", "--output-format=concise", f"--config={limit}"
    return complaints("ruff", "check", PACKAGE, *options)


def cognitive() -> str:
    limit = f"--max-complexity-allowed={LIMITS['cognitive_complexity_at_most']}"
    return complaints("complexipy", PACKAGE, limit, "--failed=true", "--plain=true", "--no-ignore=true")


def maintainability() -> str:
    wanted = LIMITS["maintainability_grade"]
    modules = json.loads(run("radon", "mi", "--json", "--exclude=*/_modidx.py", PACKAGE).stdout)
    return "".join(
        f"{path} is below grade {wanted}: {found}. Split it.\n"
        for path, found in modules.items()
        if found.get("rank", "Z") > wanted
    )


def layers() -> str:
    return complaints("lint-imports")


def coverage() -> str:
    "Needs the data that `make test` has just collected."
    totals = json.loads(run("coverage", "json", "-q", "-o", "-").stdout)["totals"]
    found, wanted = totals["percent_covered"], LIMITS.getfloat("line_coverage_above")
    print(f"{found:.1f}% of {totals['num_statements']:,} statements ran.")
    return (
        "" if found > wanted else f"That is not above {wanted:g}%.\n{run('coverage', 'report', '-m').stdout}"
    )


STATIC = [cyclomatic, cognitive, maintainability, layers]

if __name__ == "__main__":
    named = {gate.__name__: gate for gate in [*STATIC, coverage]}
    failed = False
    for gate in [named[name] for name in sys.argv[1:]] or STATIC:
        found = gate()
        failed |= bool(found)
        print(f"{gate.__name__}: FAILED\n{found}" if found else f"{gate.__name__}: ok")
    sys.exit(failed)
