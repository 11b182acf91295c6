"""Whole training steps beside PyTorch + PEFT. The losses must agree, or the timings mean nothing."""

import importlib.metadata
import json
import sys
import time
from statistics import median

import numpy as np
from contest import MODEL, contenders, interleave, measure, prepare
from targets import HERE

import entrenar as en
from entrenar.kernels import compiler
from entrenar.kernels import threads as pool

# Prompt and answer lengths, in this model's chat template, of the first rows of GSM8K (Cobbe et al., 2021).
GSM8K = [
    (69, 62), (64, 67), (91, 104), (86, 131), (57, 78), (95, 169), (92, 91), (137, 118),
    (142, 141), (98, 369), (106, 149), (125, 154), (71, 93), (101, 91), (61, 80), (100, 219),
    (86, 131), (110, 236), (94, 145), (94, 121), (103, 90), (80, 130), (93, 91), (87, 155),
    (111, 67), (124, 152), (83, 96), (117, 227), (80, 71), (85, 210), (89, 143), (94, 146),
]  # fmt: skip
DENSE, AUTO = (0, 256), "training.mixed_precision.dtype=auto"
ARITHMETICS = {"float32": [], "auto": [AUTO], "int8": ["training.mixed_precision.dtype=int8"]}
LOSS_GAPS = {
    "float32": 0.001,
    "auto": 0.005,
    "int8": 0.03,
}  # int8 promises no step's loss, but a broken kernel would show


def has_bfloat16():
    """Whether PyTorch has instructions for it here. Without them its autocast is many times slower than float32."""
    from llvmlite.binding import get_host_cpu_features

    return any(on for name, on in get_host_cpu_features().items() if "bf16" in name)


def abilities():
    """What this CPU has, of the instructions that settings.ini has floors for."""
    vnni = compiler.FEATURES & {"avx512vnni", "avxvnni"}
    return ["vnni", *["bfloat16"] * has_bfloat16()] if vnni else ["avx2"] * ("avx2" in compiler.FEATURES)


def entries(folder, model, batch_size, lengths, ways, settings=(), arithmetics=ARITHMETICS):
    """Our arithmetics, and the peer's `ways`: `padded` or `rows`, and either with ` bfloat16`."""
    peers, found = contenders(folder, prepare(folder, model), batch_size, lengths), {}
    for name, more in arithmetics.items():
        ours = [sys.executable, HERE / "turns.py", folder / "train.yaml", f"output.dir={folder / name}"]
        found[name] = [*ours, *more, *settings], folder / name, {}
    for name in ways:
        (command, _, env), (_, *autocast) = peers[name.split()[0]], name.split()
        if not autocast or has_bfloat16():
            flags = ["--autocast"] * bool(autocast) + ["--full"] * ("lora=null" in settings)
            found[name] = [*command[:-1], folder / name, *flags], folder / name, env
    return found


def compared(runs, batch_size, lengths):
    """Each run's speed, and ours over that of the peer's best way in float32: the faster way's time, the leaner way's memory."""
    tokens = np.sum(lengths, 1).reshape(-1, batch_size).sum(1)[-len(runs["auto"]["seconds"]) :]
    speeds = {name: tokens / run["seconds"] for name, run in runs.items()}
    peers = [name for name in runs if name in ("padded", "rows")]
    found = {
        name: {
            "tokens_per_second": median(speeds[name]),
            "slowest": min(speeds[name]),
            "fastest": max(speeds[name]),
        }
        | {"memory": run["memory"], "outside": run["outside"]}
        | {"loss_gap": abs(np.divide(run["losses"], runs[peers[0]]["losses"]) - 1).max()}
        for name, run in runs.items()
    }
    result = {"contenders": found, "steps": len(tokens), "with": abilities()}
    for name in filter(runs.__contains__, ARITHMETICS):
        prefix = "" if name == "float32" else f"{name}_"
        if found[name]["loss_gap"] > LOSS_GAPS[name]:
            sys.exit(f"In {name}, the losses differ from the peer's by {found[name]['loss_gap']:.2%}.")
        ratios = min((speeds[name] / speeds[peer] for peer in peers), key=median)
        result |= {f"{prefix}speed": median(ratios), f"{prefix}speed_range": [min(ratios), max(ratios)]}
        for key, figure in ("memory", "memory"), ("overhead", "outside"):
            result[prefix + key] = found[name][figure] / min(found[peer][figure] for peer in peers)
        if autocast := [speeds[name] / speeds[peer] for peer in runs if "bfloat16" in peer]:
            result[f"{prefix}over_bfloat16"] = min(map(median, autocast))
    return result


WAYS = ["padded", "rows", "rows bfloat16"]  # a second padded peer would not fit in memory on chat rows


def compile_first(folder, arithmetics=ARITHMETICS):
    """Fill the compile cache with a tiny run of each, or compiling would count in a contender's memory."""
    (place := folder / "tiny").mkdir()
    command, out, env = contenders(place, prepare(place), 2, [(30, 60)] * 2)["entrenar"]
    for settings in arithmetics.values():
        measure([*command, *(f"--set={each}" for each in settings)], out, env)


def dense(folder):
    """4 rows of 256 tokens. Between rounds of steps, NumPy's BLAS shows what the machine can do."""
    compile_first(folder)
    lengths, rates, x, w = (
        [DENSE] * 4 * 7,
        [],
        np.ones((1024, 576), np.float32),
        np.ones((576, 1536), np.float32),
    )

    def time_blas(out=np.empty((1024, 1536), np.float32)):  # noqa: B008
        marks = [(np.matmul(x, w, out=out), time.perf_counter())[1] for _ in range(60)]
        rates.append(2 * x.size * w.shape[1] / np.median(np.diff(marks)))

    result = compared(
        interleave(entries(folder, MODEL, 4, lengths, [*WAYS, "padded bfloat16"]), 2, time_blas), 4, lengths
    )
    summary = json.loads((folder / "float32/summary.json").read_text())
    trained = summary["trainable_parameters"]
    attention = 30 * 576 * 128 * (4 + 8)  # layers × width × keys seen, in two products forward and four back
    rate = (4 * (summary["parameters"] - trained) + 6 * trained + attention) * result["contenders"][
        "float32"
    ]["tokens_per_second"]
    versions = {name: importlib.metadata.version(name) for name in ("torch", "transformers", "peft", "numba")}
    about = {"simd": summary["simd"], "threads": summary["threads"], "versions": versions}
    return (
        result
        | about
        | {
            "gigaflops": rate / 1e9,
            "blas_gigaflops": median(rates) / 1e9,
            "share_of_blas": rate / median(rates),
        }
    )


def chat(folder):
    """8 rows with GSM8K's lengths. The warm-up has the longest row, so that no later step needs fresh pages."""
    lengths = GSM8K[8:16] + GSM8K
    return compared(interleave(entries(folder, MODEL, 8, lengths, WAYS), 1), 8, lengths)


def headline(folder):
    """The floors of `auto` and `int8` alone, in fewer steps. The padded peer is left out of chat, where it is the slower and the larger."""
    quick, results = {name: ARITHMETICS[name] for name in ("auto", "int8")}, {}
    works = {
        "dense": (4, [DENSE] * 16, ["padded", "rows", "padded bfloat16"]),
        "chat": (8, GSM8K[8:16] + GSM8K[:16], WAYS[1:]),
    }
    compile_first(folder, quick)
    for work, (rows, lengths, ways) in works.items():
        (place := folder / work).mkdir()
        runs = interleave(entries(place, MODEL, rows, lengths, ways, arithmetics=quick), 1)
        results[f"quick_{work}"] = compared(runs, rows, lengths)
    return {"sections": results}


def quick_qlora(folder):
    """QLoRA's speed over LoRA's where products are quickest, and decoding shows most. 2 rows of 256 tokens."""
    ways = {
        (name, base): [*ARITHMETICS[name], f"lora.quantize_base={base}"]
        for name in ("auto", "int8")
        for base in ("false", "true")
    }
    runs = interleave(
        entries(
            folder, MODEL, 2, [DENSE] * 2 * 8, [], arithmetics={" ".join(way): ways[way] for way in ways}
        ),
        1,
    )
    return {
        f"{name}_speed": median(np.divide(runs[f"{name} false"]["seconds"], runs[f"{name} true"]["seconds"]))
        for name in ("auto", "int8")
    }


def serial(folder):
    """The share of a dense step that one thread does alone: all but the launches that have several pieces."""
    shared, shares, run = [], [], pool._Pool.run

    def timed(self, launch, items, grain, arguments):
        started = time.perf_counter()
        run(self, launch, items, grain, arguments)
        if items > grain:
            shared.append(time.perf_counter() - started)

    class Share(en.training.Callback):
        def on_step(self, trainer, record):
            shares.append(1 - sum(shared) / record["seconds"])
            shared.clear()

    pool._Pool.run = timed
    contenders(folder, prepare(folder), 4, [DENSE] * 4 * 4)
    ways = ARITHMETICS | {
        "int8, 1,024 tokens at once": [*ARITHMETICS["int8"], "data.loader.token_budget=1024"]
    }
    for settings in ways.values():
        en.train(folder / "train.yaml", settings, callbacks=[Share()], force=True)
    return {f"{name}_share": median(steps[1:]) for name, steps in zip(ways, np.reshape(shares, (-1, 4)))}


def full(folder):
    """Every weight trains, on 4 rows of 256 tokens."""
    lengths = [DENSE] * 4 * 6
    return compared(
        interleave(entries(folder, MODEL, 4, lengths, ["padded"], ["lora=null", "optimizer.lr=2e-5"]), 2),
        4,
        lengths,
    )


def larger(folder):
    lengths = [DENSE] * 2 * 5
    return compared(
        interleave(entries(folder, "HuggingFaceTB/SmolLM2-360M-Instruct", 2, lengths, ["padded"]), 2),
        2,
        lengths,
    )


def threads(folder):
    """2 rows of 256 tokens, on one thread and on two."""
    lengths, counts, jobs = [DENSE] * 2 * 5, ("1", "2"), {}
    for count in counts:
        (folder / count).mkdir()
        for name, (command, out, env) in entries(folder / count, MODEL, 2, lengths, ["padded"]).items():
            jobs[count, name] = command, out, env | {"OMP_NUM_THREADS": count, "NUMBA_NUM_THREADS": count}
    runs = interleave(jobs, 2)
    return {
        count: compared({name: run for (its, name), run in runs.items() if its == count}, 2, lengths)
        for count in counts
    }


def _alone(folder, batch_size, lengths, *settings):
    command, out, _ = contenders(folder, prepare(folder), batch_size, lengths)["entrenar"]
    run = measure([*command, *(f"--set={each}" for each in settings)], out, {})
    speed = np.sum(lengths) / (run["wall"] - run["outside"])
    return {"tokens_per_second": speed, "gigabytes": run["memory"] / 1e9, "outside": run["outside"]}


def more_data(folder):
    """A pass over 16 chat rows and over 160, with `auto`."""
    runs = {}
    for times in 1, 10:
        (place := folder / str(times)).mkdir()
        runs[16 * times] = _alone(place, 8, GSM8K[:16] * times, AUTO)
    return {"rows": runs, "growth": runs[160]["gigabytes"] / runs[16]["gigabytes"]}


def long_row(folder):
    """The memory of a step on one row of 8,192 tokens, in float32."""
    return {"gigabytes": _alone(folder, 1, [(0, 8192)])["gigabytes"]}


def compile(folder):
    """How much longer a tiny run takes with an empty compile cache than with a full one. `auto` has the most kernels."""
    command, out, _ = contenders(folder, prepare(folder), 2, [(30, 30)] * 4)["entrenar"]
    command = [*command, f"--set={AUTO}"]
    cold, warm = (measure(command, out, {"NUMBA_CACHE_DIR": str(folder / "cache")})["wall"] for _ in range(2))
    return {"seconds": cold - warm}
