"""Hold a real run to its milliseconds, and time tracing and the Pareto frontier, against the targets in settings.ini."""

import argparse
import json
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import median, quantiles
from unittest import mock

import numpy as np
from targets import missed

import entrenar as en
from entrenar import efficiency
from entrenar.autograd import tensor
from entrenar.base import spans
from entrenar.base.traces import Trace, write_trace
from entrenar.run.job import build_trainer, open_job
from entrenar.run.resolving import resolve
from entrenar.training.folder import RunLog

HERE = Path(__file__).parent
EXAMPLE = HERE.parent / "examples/commands"
SHORT = ["data.val=null", "training.validation=null", "output.gguf=null", "data.loader.batch_size=2"]


def reference(folder, rounds):
    """Eight steps of the example, held to its budgets file."""
    settings = [*SHORT, "training={max_steps: 8}", f"output.dir={folder}/reference"]
    report = efficiency.check(en.train(EXAMPLE / "train.yaml", settings), EXAMPLE / "budgets.toml")
    print(report)
    found = {
        outcome.name.replace(" ", "_"): outcome.value
        for outcome in report.checks
        if outcome.value is not None
    }
    return found | {"broken": sum(outcome.status == "failed" for outcome in report.checks)}


def timed(function):
    began = time.perf_counter()
    function()
    return time.perf_counter() - began


@contextmanager
def time_inside_tracer():
    """Yield a list that gains the length of each of the tracer's calls, with some of the cost of timing it."""
    lengths = []

    def watched(function):
        def call(*arguments):
            began = time.perf_counter()
            function(*arguments)
            lengths.append(time.perf_counter() - began)

        return call

    ends = [(kind, end) for kind in (spans.span, spans.step) for end in ("__enter__", "__exit__")]
    with ExitStack() as stack:
        for owner, name in [(tensor, "lap_forward"), (spans, "lap_backward"), *ends]:
            stack.enter_context(mock.patch.object(owner, name, watched(getattr(owner, name))))
        yield lengths


def overhead(folder, manifest, settings, rounds, every_step):
    """Steps with and without a tracer take turns, each going first as often as the other. Both log and show progress."""
    job = open_job(resolve(manifest, settings))
    trainer = build_trainer(job, job.rows)
    trainer.callbacks = [RunLog(folder, {}), *trainer.callbacks, en.training.Progress()]
    trainer.fit(max_steps=2)
    trainer.total_steps += 2 * rounds + 3
    trainer.model.train()
    with efficiency.tracing(folder) as tracer:
        tracer.saving = False

        def step(who):
            tracer.stride = 1 if every_step else tracer.stride
            with spans.using(who):
                return timed(lambda: trainer._advance(0))

        orders = np.random.default_rng(0).permutation([1, -1] * (rounds // 2))
        turns = [{who: step(who) for who in [None, tracer][::order]} for order in orders]
        percents = [100 * (turn[tracer] / turn[None] - 1) for turn in turns]
        plain, percent = median(turn[None] for turn in turns), median(percents)
        writing = timed(lambda: write_trace(folder, Trace.of(tracer)))
        if every_step:  # such steps vary by far more than tracing adds
            with time_inside_tracer() as lengths:
                for _ in range(3):
                    step(tracer)
            percent = 100 * sum(lengths) / 3 / plain
    return {
        "step_ms": 1000 * plain, "percent": percent, "paired_percent": median(percents), "quartiles": quantiles(percents)[::2],
        "pairs": rounds, "writing_ms": 1000 * writing, "trace_bytes": (folder / "trace.json").stat().st_size,
    }  # fmt: skip


def tracing_lora(folder, rounds):
    """The worst case for a real model: every operation of every step is timed. Each step has the same two rows."""
    (rows := folder / "two.jsonl").write_text(
        "\n".join((EXAMPLE / "train.jsonl").read_text().splitlines()[:2])
    )
    return overhead(
        folder, EXAMPLE / "train.yaml", [*SHORT, f"data.train={rows}", "scheduler=null"], 8 * rounds, True
    )


def tracing_table(folder, rounds):
    """The shortest steps that a manifest makes by default: a small network on a generated table."""
    points = np.random.default_rng(0).normal(size=(800, 4))
    (rows := folder / "rows.csv").write_text(
        "a,b,c,d,label\n" + "".join(f"{a},{b},{c},{d},{a > b}\n" for a, b, c, d in points)
    )
    manifest = {"model": {"architecture": {"type": "sequential"}}, "data": {"train": str(rows)}}
    return overhead(folder, manifest, [], 1000 * rounds, False)


def frontier(folder, rounds):
    """100,000 generated entries: scattered at random, and then on a surface where none dominates another."""
    scattered = np.random.default_rng(0).uniform(size=(100_000, 3))
    surface = np.c_[scattered[:, 1:].sum(1), scattered[:, 1:]]
    device, found = efficiency.GpuInfo("A card"), {}
    for name, points in {"scattered": scattered, "surface": surface}.items():
        benchmark = efficiency.CostPerformanceBenchmark()
        for quality, hours, joules in points.tolist():
            cost, energy = efficiency.CostMetrics(hours, 1), efficiency.EnergyMetrics(1, joules)
            benchmark.add(
                efficiency.BenchmarkEntry(
                    "run", efficiency.ModelParadigm.ENSEMBLE, device, quality, cost, energy
                )
            )
        found[name] = {
            "seconds": median(timed(benchmark.pareto_frontier) for _ in range(3)),
            "size": len(benchmark.pareto_frontier()),
        }
    return found | {"seconds": max(each["seconds"] for each in found.values())}


def main():
    works = {work.__name__: work for work in (reference, tracing_lora, tracing_table, frontier)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", choices=works, help="measure this, and keep the other results")
    options = parser.parse_args()
    path = HERE / "results/budgets.json"
    results = json.loads(path.read_text()) if options.only and path.exists() else {}
    misses = []
    for work in [options.only] if options.only else works:
        with tempfile.TemporaryDirectory() as folder:
            results[work] = found = works[work](Path(folder), options.rounds)
        misses.append(missed(f"budgets_{work}", found))
    results |= {"threads": en.get_num_threads(), "cpu": str(efficiency.CpuInfo.here())}
    path.write_text(json.dumps(results, indent=1) + "\n")
    sys.exit(any(misses))


if __name__ == "__main__":
    main()
