"""Mutation testing: plant one fault at a time in a copy of the package, and see whether a test notices.

The faults are cosmic-ray's. This script draws the sample, and chooses which tests meet each mutant.
"""

import argparse
import ast
import hashlib
import importlib
import os
import random
import re
import resource
import shutil
import signal
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from fnmatch import fnmatch
from pathlib import Path
from typing import Any, NamedTuple

import coverage
import pytest
from cosmic_ray import plugins
from cosmic_ray.ast import ast_nodes, get_ast
from cosmic_ray.mutating import mutate_code
from gates import LIMITS

ROOT = Path(__file__).parents[1]
# The modules to mutate. Beside its own chapter, each meets these files in tests/, or those of their tests that match a pattern.
TESTS = {
    "autograd/parts": ("modern_models", "no_gradient"),
    "autograd/*": ("values autograd savings", ""),
    "optim/*": ("values optim", ""),
    "lora/naming": ("lora modern_models", "test_lora|experts"),
    "lora/*": ("lora models", ""),
    "quant/feedback": ("calibration", "feedback|poor_inputs|drift"),
    "quant/*": ("quant_values quant", ""),
    "merge/*": ("merge merge_adapters merge_methods merge_parents merge_parts merge_plan merge_recipes", ""),
    "kernels/updates": (
        "values optim kernels",
        "recorded.*(SGD|Ada|RMS)|compiled|clipping|lamb|saved_state|a_bias",
    ),
    "kernels/products": ("kernels integers", "matmul|tuning|bounds|any_shape|micro_kernel|run_says"),
    "kernels/dots": ("batched_generation kernels", "row_of_a_product|matmul"),
    "kernels/pages": ("batched_generation", "neighbours|block_of_keys"),
    "kernels/convolution": ("modern_models", "no_gradient.*lfm2"),
    "kernels/delta_rule": ("modern_models", "delta_rule|no_gradient.*qwen3_5"),
    "kernels/low_rank": ("bytes", "loras"),
    "kernels/hadamard": ("bytes runs", "equation|saturates|outliers|bits_of_vectors"),
    "kernels/byte_products": ("bytes", "equation|saturates|outliers"),
    "kernels/short_sums": ("bytes runs", "equation|saturates|outliers|bits_of_vectors"),
    "kernels/precisions": ("precision integers", "new_entry|auto_|run_says"),
    "kernels/tiles": ("kernels", "matmul|tuning|bounds"),
    "kernels/integers": ("integers runs", "any_shape|overflows|outlier|finite|winograd|bits_of_vectors"),
    "kernels/winograd": ("integers runs", "winograd|bits_of_vectors"),
    "kernels/head": ("autograd savings", "head_and_loss|frozen_head"),
    "kernels/stored": ("runs kernels", "float16|stored|letting|bounds|matmul"),
    "kernels/scatter": ("values autograd kernels", "embedding|edges|stored|large_zeros"),
    "kernels/rowwise": ("values autograd kernels", "norms|rope|head|dropout_|erf|nan|bounds|softmax"),
    "kernels/packed_attention": ("autograd kernels many_threads", "fused_attention|bounds|in_parts"),
    "kernels/blocks": ("quant_values calibration quant", r"q[458]_[01]"),
    "kernels/runs": ("runs quant_values", r"fields|operations|shuffles|halves|(ties|bytes).*(q5_1|q8_0|nf4)"),
    "kernels/k_quants": ("quant_values quant", r"q[456]_k"),
    "kernels/low_bits": ("quant_values calibration quant", r"q[23]_k|iq4"),
    "kernels/sweeping": ("calibration", r"feedback|poor_inputs"),
    "kernels/nf4": ("quant_values quant", r"nf4.*\]"),
    "kernels/affine": ("quant_values quant", r"affine|[\[-]u?int"),
}
# These nearly always raise TypeError or change nothing, so they say little about the tests.
DULL = [f"*Binary*_{a}_{b}" for a in ("Add", "Sub", "Mul", "*Div", "Mod", "Pow") for b in ("Bit*", "?Shift")]
DULL += [
    "*Comparison*Eq_Is*",
    "*Comparison*t_Is*",
    "*Comparison*tE_Is*",
    "*Comparison*_Is*_[ELG]*",
    "*_Is*_NotEq",
]
TEST_SECONDS = 20  # a mutant meets the quickest of its tests, up to about this much CPU time in all
CPU_SECONDS = {
    "kernels": 120,
    "others": 60,
}  # after which it counts as hanging. A kernel's tests must compile anew.
MEMORY = 8 << 30


class Mutant(NamedTuple):
    name: str
    module: str
    line: int
    operator: str
    occurrence: int

    def source(self, original: str) -> str:
        return mutate_code(original, plugins.get_operator(self.operator)(), self.occurrence)


def annotations_in(source: str) -> list[tuple[tuple[int, int], tuple[int, int]]]:
    hints = [
        getattr(node, part, None)
        for node in ast.walk(ast.parse(source))
        for part in ("annotation", "returns")
    ]
    return [((h.lineno, h.col_offset), (h.end_lineno, h.end_col_offset)) for h in hints if h]


def mutants_of(module: str, source: str, seed: int) -> Iterator[Mutant]:
    "One mutant for each place. Its name is a hash of the seed and its line's text, so edits elsewhere keep it."
    nodes, hints, lines = list(ast_nodes(get_ast(source))), annotations_in(source), source.splitlines()
    places: dict[tuple[int, int], list[tuple[str, int]]] = {}
    for name in sorted(plugins.operator_names()):
        if (kind := plugins.get_operator(name)).arguments() or any(fnmatch(name, dull) for dull in DULL):
            continue
        find = kind().mutation_positions
        for occurrence, (start, _) in enumerate(place for node in nodes for place in find(node)):
            places.setdefault(start, []).append((name, occurrence))
    for (line, column), choices in places.items():
        if not any(start <= (line, column) < end for start, end in hints):
            repeat = lines[:line].count(lines[line - 1])
            name = hashlib.sha256(repr((seed, module, lines[line - 1], repeat, column)).encode()).hexdigest()[
                :8
            ]
            yield Mutant(name, module, line, *random.Random(name).choice(choices))


def path_of(name: str) -> str:
    return next(ROOT.glob(f"tests/**/test_{name}.py")).relative_to(ROOT).as_posix()


def tests_of(module: str) -> tuple[tuple[str, ...], str]:
    files, pattern = next(value for key, value in TESTS.items() if fnmatch(module, key))
    chapter = f"tests/test_chapters.py::test_examples[{module.replace('/', '.')}]"
    return (chapter, *(path_of(name) for name in files.split())), f"test_chapters|{pattern}"


def is_for(module: str, test: str) -> bool:
    files, pattern = tests_of(module)
    return test.startswith(files) and "cuda" not in test and bool(re.search(pattern, test))


def in_child(work: Callable[[], int], seconds: int, quiet: bool = True) -> int:
    "The exit status of `work` in a forked process, which imports the copy of the package afresh."
    sys.stdout.flush()
    if pid := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    try:
        resource.setrlimit(resource.RLIMIT_CPU, (seconds, seconds + 5))
        resource.setrlimit(resource.RLIMIT_AS, (MEMORY, MEMORY))
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        signal.alarm(20 * seconds)  # for a deadlock, which uses no CPU
        for stream in (1, 2) if quiet else ():
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
        status = work()
        sys.stdout.flush()
        os._exit(int(status))
    finally:
        os._exit(99)


class Survey:
    "A pytest plugin that notes which lines each test runs, and how long it takes."

    def __init__(self, modules: set[str]) -> None:
        self.modules, self.times = modules, Path(".seconds").resolve()  # tests change the working folder
        self.tracer = coverage.Coverage(".survey", source=["entrenar"], config_file=False)

    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        items[:] = [item for item in items if any(is_for(module, item.nodeid) for module in self.modules)]

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Any:
        self.tracer.switch_context(item.nodeid)
        return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Any:
        before = sum(os.times()[:4])
        yield
        with self.times.open("a") as file:
            print(sum(os.times()[:4]) - before, item.nodeid, file=file)

    def run(self) -> int:
        tests = sorted({path for module in self.modules for path in tests_of(module)[0]})
        self.tracer.start()
        status = pytest.main(
            ["-q", "-x", "--disable-warnings", "--basetemp=.scratch", *tests], plugins=[self]
        )
        self.tracer.stop()
        self.tracer.save()
        return status


def tests_for(mutant: Mutant) -> list[str]:
    "The tests that reach the mutant's line, quickest first. Where that cannot be traced, all of its module's."
    timed = [line.split(" ", 1) for line in Path(".seconds").read_text().splitlines()]
    seconds = {test: float(time) for time, test in timed if is_for(mutant.module, test)}
    (data := coverage.CoverageData(".survey")).read()
    reached = data.contexts_by_lineno(os.path.abspath(f"entrenar/{mutant.module}.py")).get(mutant.line, [])
    traced = not mutant.module.startswith("kernels") and "" not in reached
    chosen, total = [], 0.0
    for test in sorted((set(reached) & set(seconds) if traced else ()) or seconds, key=seconds.__getitem__):
        if total < TEST_SECONDS or "test_chapters" in test:
            chosen, total = [*chosen, test], total + seconds[test]
    return sorted(chosen, key=lambda test: "test_chapters" not in test)


class Only:
    "A pytest plugin that keeps these tests, in this order. If they were arguments, a file that fails to load would be a usage error."

    def __init__(self, tests: list[str]) -> None:
        self.tests = tests

    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        found = {item.nodeid: item for item in items}
        items[:] = [found[test] for test in self.tests if test in found]


def verdict(mutant: Mutant) -> str:
    path, tests = Path(f"entrenar/{mutant.module}.py"), tests_for(mutant)
    original, is_kernel = path.read_text("utf-8"), mutant.module.startswith("kernels")
    path.write_text(changed := mutant.source(original), "utf-8")

    def work() -> int:
        if is_kernel:  # it gets a cache of its own in any case; this keeps that out of the user's
            os.environ["NUMBA_CACHE_DIR"] = os.path.abspath(".compiled")
        try:
            for name in f"entrenar.{mutant.module.replace('/', '.')}", "entrenar.cli", "merging":
                importlib.import_module(name)
        except Exception:
            return 1
        files = sorted({test.partition("::")[0] for test in tests})
        return pytest.main(["-x", "--tb=no", "--assert=plain", "--basetemp=.scratch", *files], [Only(tests)])

    status = in_child(work, CPU_SECONDS["kernels" if is_kernel else "others"])
    path.write_text(original, "utf-8")
    shutil.rmtree(".compiled", ignore_errors=True)
    outcome = {
        0: "SURVIVED",
        -signal.SIGXCPU: "hung",
        -signal.SIGALRM: "hung",
        3: "ERROR",
        4: "ERROR",
        5: "ERROR",
        99: "ERROR",
    }.get(status, "killed")
    print(
        f"{outcome:8} {mutant.name} entrenar/{mutant.module}.py:{mutant.line} {mutant.operator.removeprefix('core/')}"
    )
    if outcome != "killed":
        for sign, text in ("-", original), ("+", changed):
            print(f"    {sign} {text.splitlines()[mutant.line - 1].strip()}")
    return outcome


def enter_copy(folder: Path) -> None:
    "From here on, `entrenar` is the copy, in this process and in those that tests start."
    for name in "entrenar", "tests", "nbs", "examples":
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__", ".*"))
    shutil.copy(ROOT / "pyproject.toml", folder)
    os.chdir(folder)
    sys.path[:0] = str(folder), str(folder / "tests")
    sys.dont_write_bytecode = True  # a mutant may have its original's size and time
    os.environ.update(
        MUTANTS="1",
        PYTHONPATH=str(folder),
        PYTHONDONTWRITEBYTECODE="1",
        OMP_NUM_THREADS="1",
        HF_HUB_OFFLINE="1",
        MPLBACKEND="agg",
    )
    for name in (
        "gguf",
        "hypothesis.strategies",
        "matplotlib.pyplot",
        "pandas",
        "pydantic",
        "tokenizers",
        "typer",
        "jinja2",
    ):
        importlib.import_module(name)  # once, and not in every child
    importlib.import_module("numba").njit(lambda x: x + 1)(1)


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "only", nargs="*", help="of the sample, only these mutants or modules, such as 'optim/*'"
    )
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=150)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="mutants-") as folder:
        enter_copy(Path(folder).resolve())
        sources = {
            f"{path.parent.name}/{path.stem}": path.read_text("utf-8")
            for path in Path("entrenar").glob("*/[!_]*.py")
        }
        del sources["autograd/halves"]  # it runs only on a GPU
        chosen = [module for module in sources if any(fnmatch(module, pattern) for pattern in TESTS)]
        every = sorted(m for module in chosen for m in mutants_of(module, sources[module], options.seed))
        sample = [
            m
            for m in every[: options.count]
            if any(p == m.name or fnmatch(m.module, p) for p in options.only or "*")
        ]
        if not sample or in_child(Survey({mutant.module for mutant in sample}).run, 1800, quiet=False):
            sys.exit("There must be some mutants, and the tests must pass without them.")
        outcomes = Counter(map(verdict, sample))
    share = 100 * (outcomes["killed"] + outcomes["hung"]) / len(sample)
    wanted = LIMITS.getfloat("mutants_killed_above")
    print(f"Seed {options.seed}, {len(sample)} of {len(every):,} places: {dict(outcomes)}.")
    print(f"{share:.1f}% were caught. The gate is above {wanted:g}%.")
    return share > wanted


if __name__ == "__main__":
    sys.exit(not main())
