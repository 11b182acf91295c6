"""Cost, energy, the frontier, and comparing runs."""

import json
import math
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import entrenar as en
from entrenar.efficiency import (
    BenchmarkEntry,
    ComputeDevice,
    CostMetrics,
    CostPerformanceBenchmark,
    CpuInfo,
    EnergyMetrics,
    GpuInfo,
    ModelParadigm,
    SimdCapability,
    meters,
)
from support import chats, touch_fresh_pages, write_rows

CPU, LORA = CpuInfo(8, 16, SimdCapability.AVX2, "A desktop"), ModelParadigm.lora(8, 16)


def entry(name, quality, dollars, joules, paradigm=ModelParadigm.DEEP_LEARNING, device=CPU):
    return BenchmarkEntry(
        name, paradigm, device, quality, CostMetrics(dollars, 1.0, 100, 2), EnergyMetrics(50, joules, 100)
    )


@pytest.fixture
def four():
    return CostPerformanceBenchmark([
        entry("cheap", 0.8, 1, 300, LORA), entry("beaten", 0.85, 6, 900), entry("best", 0.95, 9, 800, device=GpuInfo("A card", 2**33)),
        entry("green", 0.9, 4, 100, ModelParadigm.qlora(8, 4)),
    ])  # fmt: skip


def names(entries):
    return [each.run_id for each in entries]


@pytest.mark.parametrize(
    "bad",
    [-1, -1e-300, math.nan, math.inf, np.float32("inf"), 10**400, "1", None, True],
    ids=lambda x: repr(x)[:9],
)
def test_negative_and_non_finite_inputs_are_refused(bad, four):
    makers = [
        *(lambda i=i: CostMetrics(*[bad if j == i else 1 for j in range(4)]) for i in range(4)),
        *(lambda i=i: EnergyMetrics(*[bad if j == i else 1 for j in range(3)]) for i in range(3)),
        lambda: EnergyMetrics(1, 1, 1, carbon_kg_per_kwh=bad), lambda: EnergyMetrics.from_power_readings([(0, 1), (1, bad)]),
        lambda: entry("a", bad, 1, 1), lambda: ModelParadigm.lora(bad, 1), lambda: CpuInfo(bad, 1, SimdCapability.NEON, "a"),
        lambda: four.best_for_budget(bad), lambda: four.cheapest_for_quality(bad),
    ]  # fmt: skip
    for make in makers:
        with pytest.raises(en.InputError):
            make()


def test_other_faults_are_refused():
    for make in [
        lambda: CostMetrics(1e200, 1e200), lambda: EnergyMetrics.from_power_readings([(2, 1), (1, 1)]), lambda: ModelParadigm("lorra"),
        lambda: CpuInfo(1, 1, "sse9", "a"), lambda: entry("a", 1, 1, 1, paradigm="lora"), lambda: CostPerformanceBenchmark([1]),
        lambda: EnergyMetrics(1, 1, source=""),
    ]:  # fmt: skip
        with pytest.raises(en.InputError):
            make()


def test_energy_from_readings_is_numpys_trapezoid():
    rng = np.random.default_rng(0)
    times, watts = np.cumsum(rng.uniform(0, 3, 50)), rng.uniform(20, 300, 50)
    energy = EnergyMetrics.from_power_readings(zip(times, watts), 10, carbon_kg_per_kwh=0.2)
    assert energy.joules_total == pytest.approx(np.trapezoid(watts, times))
    assert energy.watts_avg == pytest.approx(energy.joules_total / np.ptp(times))
    assert energy.carbon_kg == pytest.approx(energy.joules_total / 3.6e6 * 0.2)
    assert (
        EnergyMetrics.from_power_readings([]).samples_per_joule
        == CostMetrics(1, 1, 0, 0).cost_per_epoch_usd
        == 0
    )


@settings(max_examples=200)
@given(st.lists(st.tuples(*[st.integers(0, 6)] * 3), max_size=40))
def test_the_frontier_is_the_definition_even_with_ties(points):
    benchmark = CostPerformanceBenchmark([entry(str(i), *point) for i, point in enumerate(points)])
    beaten = [any(a != b and a[0] >= b[0] and a[1] <= b[1] and a[2] <= b[2] for a in points) for b in points]
    assert [any(a.dominates(b) for a in benchmark) for b in benchmark] == beaten
    found = benchmark.pareto_frontier()
    assert sorted(map(int, names(found))) == [i for i, lost in enumerate(beaten) if not lost]
    assert [e.quality_score for e in found] == sorted((e.quality_score for e in found), reverse=True)


def test_choices(four):
    assert names(four.pareto_frontier()) == ["best", "green", "cheap"]
    assert names(map(four.best_for_budget, [4, 3.99, 9])) == ["green", "cheap", "best"]
    assert names(map(four.cheapest_for_quality, [0.9, 0.91, 0.8])) == ["green", "best", "cheap"]
    assert four.best_for_budget(0.5) is four.cheapest_for_quality(0.96) is None
    assert names([four.most_efficient(), four.greenest(), four.best_quality(), four.cheapest()]) == [
        "cheap",
        "green",
        "best",
        "cheap",
    ]
    assert names(four.filter_by_paradigm(ModelParadigm.lora(8, 16.0))) == ["cheap"]
    assert names(four.filter_by_device_type(lambda device: device.is_gpu)) == ["best"]
    four.add(entry("free", 0.1, 0, 100))
    assert (
        four.most_efficient().efficiency_score() == math.inf
        and four.greenest().run_id == "green"
        and len(four) == 5
    )


def test_statistics_report_frame_and_plot(four):
    found = four.statistics()
    assert (found.count, found.quality_min, found["cost_avg"], found.energy_max) == (4, 0.8, 5, 900) and len(
        found
    ) == 10
    four.add(entry("\x1b[2J$x^$\nsecond", 1, 20, 2000))
    report = four.comparison_report()
    assert all(
        part in report for part in ("Benchmark Report", "5 entries", "Quality Scores", "Pareto Frontier")
    )
    assert "beaten" not in report and "\x1b" not in report and "\nsecond" not in report
    assert four.to_frame().pareto.tolist() == [True, False, True, True, True]
    left, right = CostPerformanceBenchmark([*four.entries[:4], entry("$x^$", 1, 20, 2000)]).plot().axes
    left.figure.canvas.draw()
    assert left.collections[0].get_offsets().tolist() == [[6, 0.85]] and right.collections[
        0
    ].get_offsets().tolist() == [[900, 0.85]]


def test_an_empty_benchmark():
    empty = CostPerformanceBenchmark()
    assert {
        empty.most_efficient(),
        empty.greenest(),
        empty.best_quality(),
        empty.cheapest(),
        empty.best_for_budget(1),
    } == {None}
    assert (
        empty.pareto_frontier() == []
        and empty.statistics().count == 0
        and "0 entries" in empty.comparison_report()
    )
    assert (
        empty.to_frame().empty
        and empty.plot().axes
        and CostPerformanceBenchmark.from_json(empty.to_json()) == empty
    )


def test_json_round_trip(four):
    four.add(entry("numpy", np.float32(0.5), np.int64(0), 0.1 + 0.2))
    text = four.to_json()
    assert CostPerformanceBenchmark.from_json(text) == four
    changes = [
        ('"format_version": 1', '"format_version": 2'),
        ("0.85", "NaN"),
        ("0.85", "-1"),
        ('"cost"', '"price"'),
        ("{", "["),
    ]
    for bad in [*(text.replace(*change) for change in changes), "[" * 10**5, "null"]:
        with pytest.raises(en.InputError):
            CostPerformanceBenchmark.from_json(bad)


@pytest.fixture
def driver(monkeypatch):
    """A stand-in for NVML, with two cards. Only the second one's counter moves, by 7 J at each reading."""
    counts = [0, 0]

    def millijoules(card):
        counts[card] += 7000 * card
        return counts[card]

    fake = SimpleNamespace(
        nvmlInit=list, nvmlShutdown=list, NVMLError=LookupError, nvmlDeviceGetCount=lambda: 2, nvmlDeviceGetHandleByIndex=int,
        nvmlDeviceGetName="Card {}".format, nvmlDeviceGetMemoryInfo=lambda card: SimpleNamespace(total=2**34),
        nvmlDeviceGetTotalEnergyConsumption=millijoules,
    )  # fmt: skip
    monkeypatch.setitem(sys.modules, "pynvml", fake)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


@pytest.fixture
def zones(tmp_path, monkeypatch):
    """A stand-in for Linux's RAPL folder. Calling it adds joules to each of a socket, its cores and its memory."""
    monkeypatch.setattr(meters, "POWERCAP", tmp_path / "powercap")
    for zone, name in {"0": "package-0", "0:0": "core", "0:1": "dram"}.items():
        (folder := meters.POWERCAP / f"intel-rapl:{zone}").mkdir(parents=True)
        for file, text in {"name": name, "energy_uj": 95_000_000, "max_energy_range_uj": 99_999_999}.items():
            (folder / file).write_text(f"{text}\n")

    def use(joules):
        for file in meters.POWERCAP.glob("*/energy_uj"):
            file.write_text(str((int(file.read_text()) + joules * 10**6) % 10**8))

    return use


@pytest.mark.usefixtures("driver")
def test_gpus_are_found_and_metered(zones, monkeypatch):
    cpu, *cards = ComputeDevice.detect()
    assert (
        cpu.is_cpu
        and cpu.simd == en.kernels.SIMD
        and cards == [GpuInfo("Card 0", 2**34, 0), GpuInfo("Card 1", 2**34, 1)]
    )
    assert meters.EnergyMeter(1).read()[1] == "estimate+nvml"  # the CPU's counter stands still
    assert meters.EnergyMeter(0).read()[1] == meters.EnergyMeter(5).read()[1] == "estimate"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    meter = meters.EnergyMeter(0)
    zones(10)
    assert meter.read()[:2] == (27, "rapl+nvml") and GpuInfo.used_as(0).name == "Card 1"


class Calling(en.training.Callback):
    def __init__(self, function):
        self.function = function

    def on_step(self, trainer, record):
        self.function(trainer)


def test_a_run_records_its_cost_and_an_estimate_of_its_energy(job, tmp_path, monkeypatch):
    monkeypatch.setattr(meters, "POWERCAP", tmp_path)
    summary = en.train(
        job, ["monitoring.cost={rate_per_hour_usd: 7200, carbon_kg_per_kwh: 0.1}", "training.max_steps=4"]
    ).summary
    cost, energy = summary["cost"], summary["energy"]
    assert (
        cost["total_cost_usd"] == pytest.approx(2 * summary["seconds"]) and cost["rate_source"] == "manifest"
    )
    assert (cost["samples"], cost["epochs"]) == (14, 4 / 3)
    assert (energy["source"], energy["measured"]) == ("estimate", False) and "10 W" in energy["method"]
    assert energy["carbon_kg"] == pytest.approx(energy["joules_total"] / 3.6e7) and energy["joules_total"] > 0
    assert "estimate: 10 W" in Path("run/report.html").read_text("utf-8")
    assert en.train(job, force=True).summary["cost"]["rate_source"] == "assumed"


def test_measured_energy_adds_up_over_a_resume(job, zones):
    keep, burn = ["training.checkpoint.save_every=1"], [Calling(lambda _: zones(10))]
    en.train(job, [*keep, "training.max_steps=2"], callbacks=burn)
    summary = en.train(job, [*keep, "training.max_steps=5"], resume=True, callbacks=burn).summary
    state = json.loads(Path("run/checkpoints/step-5/state.json").read_text())
    assert state["trainer"]["callbacks"]["Meter 0"]["joules"] == 5 * 20
    assert (
        summary["energy"]["measured"]
        and summary["energy"]["source"] == "rapl"
        and 0 < summary["energy"]["joules_total"] < 130
    )


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can start the peak again")
def test_a_run_does_not_inherit_an_earlier_peak(job):
    big = en.train(job, callbacks=[Calling(lambda _: touch_fresh_pages())]).summary["peak_memory_bytes"]
    assert en.train(job, force=True).summary["peak_memory_bytes"] < big - 1e8


def rewrite(run, **figures):
    summary = en.Run(run).summary
    summary["final"]["val_loss"], summary["cost"]["device_hours"], summary["energy"]["joules_total"] = (
        figures.values()
    )
    Path(run, "summary.json").write_text(json.dumps(summary))


def test_compare(job, cli):
    for name, change in {
        "full": "lora=null",
        "lora": "lora.alpha=6",
        "qlora": "lora.quantize_base=true",
    }.items():
        en.train(job, [change, f"output.dir={name}", "monitoring.cost.rate_per_hour_usd=2"])
    rewrite("full", loss=0.1, hours=4, joules=900)
    rewrite("lora", loss=0.3, hours=1, joules=200)
    rewrite("qlora", loss=0.4, hours=2, joules=300)
    found = json.loads(
        cli("compare", "qlora", "lora", "full", "./full", "--json", "--budget", 2, "--min-quality", 0.99).out
    )
    assert (found["pareto_frontier"], found["best_for_budget"], found["cheapest_for_quality"]) == (
        ["full", "lora"],
        "lora",
        None,
    )
    assert [run["paradigm"] for run in found["runs"]] == [
        "QLoRA (rank 3, bits 4)",
        "LoRA (rank 3, alpha 6)",
        "full fine-tuning",
    ]
    assert found["runs"][1]["quality_score"] == math.exp(-0.3) and found["warnings"] == []
    lines = cli(
        "compare", "qlora", "lora", "full", "--min-quality", 0.8, "--plot", "frontier.png"
    ).out.splitlines()
    assert (
        [line[:7] for line in lines[1:4]] == ["*  full", "*  lora", "   qlor"]
        and "$8.00" in lines[1]
        and lines[-1].endswith(": full")
    )
    assert Path("frontier.png").read_bytes().startswith(b"\x89PNG")
    assert en.efficiency.compare(["full", "qlora"]).to_frame().val_loss.tolist() == [0.1, 0.4]
    for flags, message in [
        ("--plot frontier.png", "--force"),
        ("--plot a.txt", ".svg"),
        ("--metric f1", "f1"),
        ("--budget -1", "negative"),
    ]:
        assert message in cli("compare", "full", *flags.split(), status=2).err
    summary = en.Run("lora").summary
    summary["cost"]["compile_seconds"] = 400
    Path("lora/summary.json").write_text(json.dumps(summary))
    assert "time of lora went to compiling" in cli("compare", "full", "lora").out
    rewrite("full", loss=0.1, hours=-4, joules=900)
    assert (
        "damaged" in cli("compare", "full", status=2).err
        and "not a run" in cli("compare", "nowhere", status=2).err
    )


def test_compare_says_when_runs_were_scored_on_different_data(job, cli):
    write_rows("moved.jsonl", chats(4, seed=1)[::-1])
    write_rows("other.jsonl", chats(4, seed=2))
    changes = {
        "a": "seed=1",
        "same": "data.val=moved.jsonl",
        "other": "data.val=other.jsonl",
        "none": "data.val=null",
    }
    for name, change in changes.items():
        en.train(job, [change, f"output.dir={name}", "training.max_steps=1"])
    with pytest.raises(en.RunError):
        en.train(job, ["output.dir=failed"], callbacks=[Calling(lambda trainer: trainer.fail("No."))])
    assert (
        "same" in (table := cli("compare", "a", "same").out)
        and "Warning" not in table
        and en.Run("failed").summary["cost"]["total_cost_usd"] > 0
    )
    assert (
        "different data, so their qualities cannot be compared: a, same | other."
        in cli("compare", "a", "same", "other").out
    )
    assert "training loss" in cli("compare", "a", "none", "--json").err
    assert "failed has not completed" in cli("compare", "a", "failed").out and cli(
        "compare", "failed", status=2
    )


def test_tables_are_judged_by_accuracy_and_pay_for_their_folds(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("rows.csv").write_text("x,label\n" + "".join(f"{i / 7},{'ab'[i > 20]}\n" for i in range(40)))
    manifest = {
        "model": {"architecture": {"type": "sequential"}},
        "data": {"source": "rows.csv", "split": {"val": 0.25}},
    }
    changes = {
        "a": "optimizer.lr=0.1",
        "folds": "training.validation.cross_validation.folds=3",
        "split": "data.split.seed=7",
    }
    a, folds, split = (en.train(manifest, [change, f"output.dir={name}"]) for name, change in changes.items())
    found = en.efficiency.compare([a, folds])
    assert (found.quality, found.warnings) == ("val_accuracy", []) and [e.cost.samples for e in found] == [
        30,
        90,
    ]
    assert found.entries[0].quality_score == a.summary["final"]["val_accuracy"]
    assert "different data" in en.efficiency.compare([a, split], "loss").warnings[0]
