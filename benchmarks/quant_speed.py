"""The timed parts of quant.py. Contenders take turns, and each is given its best time."""

import importlib.metadata
import json
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from contest import MODEL, REUSE_PAGES, contenders, measure
from targets import HERE

import entrenar as en
from entrenar.data.tokenizer import train_tokenizer
from entrenar.formats.hub import locate
from entrenar.formats.safetensors import lazy_tensor
from entrenar.formats.weights import write_weights
from entrenar.kernels import SIMD, Stored, matmul
from entrenar.kernels import encode as encode_array
from entrenar.lora.adapt import lora_layers

sys.path.append(str(HERE.parent / "tests"))
import llama_cpp

ENTRENAR = Path(sys.executable).with_name("entrenar")
LLAMA_7B = {
    "model_type": "llama", "vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32,
    "num_attention_heads": 32,
}  # fmt: skip


def best_times(rounds, *jobs):
    def timed(job):
        started = time.perf_counter()
        job()
        return time.perf_counter() - started

    return np.min([[timed(job) for job in jobs] for _ in range(rounds)], 0).tolist()


def generate_model(folder, config):
    """A model's folder, in bfloat16. Every matrix is a window on one pool of random numbers."""
    rng, tensors = np.random.default_rng(0), {}
    pool = encode_array(0.02 * rng.standard_normal((9000, 16384), np.float32), "bfloat16").data.ravel()

    class Generated:
        def take(self, name, *shape):
            start, size = 2 * rng.integers(10**6), 2 * np.prod(shape)
            matrix = Stored.from_bytes(pool[start : start + size], "bfloat16", shape)
            tensors[name] = lazy_tensor(
                matrix if len(shape) == 2 else encode_array(np.ones(shape), "bfloat16")
            )
            return en.nn.Parameter(matrix, requires_grad=False)

    en.models.Llama(config, Generated())
    write_weights(folder, tensors)
    train_tokenizer(["text"]).save(folder)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def encode(_):
    """Seconds for 1 GiB of float32, output allocation included. The K types are timed on a sixteenth of it."""
    x = np.tile(np.random.default_rng(0).standard_normal((4096, 4096), np.float32), (16, 1))
    found = {}
    for type in "q4_0", "q8_0", "q4_k", "q6_k":
        part = x[: len(x) // (16 if type.endswith("k") else 1)]
        en.quant.quantize(part[:1], type)
        jobs = (
            lambda f=f, part=part, type=type: f(part, type)
            for f in (en.quant.quantize, llama_cpp.ggml_quantize)
        )
        ours, theirs = (
            seconds * len(x) / len(part) for seconds in best_times(7 if type == "q4_0" else 2, *jobs)
        )
        found[type] = {"entrenar": ours, "ggml": theirs}
    about = {"simd": SIMD, "threads": en.get_num_threads(), "seconds": found["q4_0"]["entrenar"]}
    return about | {"speed": found["q4_0"]["ggml"] / about["seconds"], "types": found}


def _export(source, folder, rounds):
    """The whole command from a folder, check included. llama-quantize starts from a GGUF file that is made for it."""
    plain, out = folder / "plain.gguf", folder / "out.gguf"
    en.export.export_model(en.load_model(source), plain, "bf16", force=True)
    command = [ENTRENAR, "quantize", source, "-o", out, "--type", "q4_k_m", "--force"]
    ours, theirs = best_times(
        rounds,
        lambda: subprocess.run(command, check=True, capture_output=True),
        lambda: llama_cpp.run("quantize", plain, out, "q4_k_m", en.get_num_threads()),
    )
    return {"entrenar": ours, "llama-quantize": theirs, "speed": theirs / ours}


def export_small(folder):
    return _export(locate(MODEL), folder, 5)


def export_wide(folder):
    """Two layers of Llama 2 7B's shape."""
    return _export(generate_model(folder / "wide", LLAMA_7B | {"num_hidden_layers": 2}), folder, 2)


def _training(folder):
    """Commands for four steps on 2 rows of 256 generated ids."""
    en.manual_seed(0)
    en.lora.save(en.lora.apply(en.load_model(MODEL)), folder / "start")
    entries = contenders(folder, str(locate(MODEL)), 2, [(0, 256)] * 8)
    command, out, _ = entries.pop("entrenar")
    settings = {"lora": [], "qlora": ["--set", "lora.quantize_base=true"], "full": ["--set", "lora=null"]}
    return {name: ([*command, *extra], out, {}) for name, extra in settings.items()}, entries


def _figures(trials):
    best = np.min([trial["seconds"] for trial in trials], 0).mean()
    return {"step_seconds": best, "gigabytes": min(trial["memory"] for trial in trials) / 1e9}


def qlora(folder):
    ours, _ = _training(folder)
    trials = [{name: measure(*ours[name]) for name in ("lora", "qlora")} for _ in range(3)]
    found = {name: _figures([trial[name] for trial in trials]) for name in trials[0]}
    found["full"] = _figures([measure(*ours["full"])])
    return found | {"slowdown": found["qlora"]["step_seconds"] / found["lora"]["step_seconds"]}


def peers(folder):
    """QLoRA beside transformers + PEFT + bitsandbytes, which must reach the same losses."""
    ours, others = _training(folder)
    trials = {"entrenar": measure(*ours["qlora"])}
    trials |= {way: measure([*command, "nf4"], out, REUSE_PAGES) for way, (command, out, _) in others.items()}
    if (
        gap := max(
            np.abs(np.divide(t["losses"], trials["entrenar"]["losses"]) - 1).max() for t in trials.values()
        )
    ) > 1e-3:
        sys.exit(f"The losses differ from bitsandbytes' by {gap:.2%}, so the timings mean nothing.")
    found = {name: _figures([trial]) for name, trial in trials.items()}
    speed = min(found[way]["step_seconds"] for way in others) / found["entrenar"]["step_seconds"]
    return found | {
        "speed": speed,
        "loss_gap": gap,
        "bitsandbytes": importlib.metadata.version("bitsandbytes"),
    }


def _fold(source, targets):
    layers = lora_layers(en.lora.apply(en.load_model(source), rank=64, target_modules=targets)).values()
    for layer in layers:
        layer.lora_B.weight.data += 0.01
    (seconds,) = best_times(2, lambda: [layer.folded().shape for layer in layers])
    return seconds, sum(2 * 64 * layer.base_layer.weight.numel() for layer in layers)


def large(folder):
    """One QLoRA step on a model of Llama 2 7B's shape, and folding an adapter in a tensor at a time, as an export does."""
    source, ids = (
        generate_model(folder / "model", LLAMA_7B),
        np.random.default_rng(0).integers(32000, size=256),
    )
    (folder / "row.jsonl").write_text(json.dumps({"input_ids": ids.tolist()}))
    manifest = {
        "model": {"source": "./model"},
        "data": {"train": "row.jsonl"},
        "lora": {"rank": 8, "quantize_base": True},
    }
    (folder / "step.yaml").write_text(json.dumps(manifest))
    (wall,) = best_times(
        1, lambda: subprocess.run([ENTRENAR, "train", folder / "step.yaml"], check=True, capture_output=True)
    )
    run = en.Run(folder / "runs/step")
    if not np.isfinite(run.steps[0]["loss"]) or not run.steps[0]["grad_norm"] > 0:
        sys.exit(f"The step went wrong: {run.steps[0]}")
    a = np.ones((2048, 2048), np.float32)
    rate = 2 * 2048**3 / best_times(5, lambda: matmul(a, a))[0]
    (some, some_work), (every, all_work) = _fold(source, ["q_proj", "v_proj"]), _fold(source, "all-linear")
    return {
        "gigabytes": run.summary["peak_memory_bytes"] / 1e9, "step_seconds": run.steps[0]["seconds"], "command_seconds": wall,
        "fold_seconds": some, "fold_limit": some_work / rate, "fold_all_seconds": every, "fold_all_limit": all_work / rate,
        "gflops": rate / 1e9,
    }  # fmt: skip
