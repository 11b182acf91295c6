"""Calibrated files beside those of llama-imatrix and llama-quantize from the same text, as llama-perplexity measures them.

The text is that of quant_quality.py, cut into windows of 512 tokens. Every ninth is held out.
"""

import functools
import json
import re
import resource
import subprocess
import time

import numpy as np
from quant_quality import reference_text
from quant_speed import ENTRENAR, LLAMA_7B, generate_model, llama_cpp

import entrenar as en

WINDOW, CALIBRATED, HELD_OUT = 512, 12, 6
THREADS = ["-t", en.get_num_threads()]


def _seconds(work, *arguments):
    started = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - started


def _quantize(source, output, type, text):
    subprocess.run(
        [ENTRENAR, "quantize", source, "-o", output, "--type", type, "--calibrate", text],
        check=True,
        capture_output=True,
    )


def _divergence(path, *options):
    command = [
        llama_cpp.HOME / "bin/llama-perplexity",
        "-m",
        path,
        "-c",
        WINDOW,
        "-b",
        WINDOW,
        *THREADS,
        *options,
    ]
    said = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=True)
    found = re.search(r"Mean +KLD: +([\d.]+)", said.stdout + said.stderr)
    return found and float(found[1])


def _compared(source, types, folder):
    model = en.load_model(source)
    ids = model.tokenizer.encode(reference_text())
    windows = [model.tokenizer.decode(ids[at : at + WINDOW]) for at in range(0, len(ids) - WINDOW, WINDOW)]
    held, text, exact = folder / "held.txt", folder / "text.txt", folder / "exact.gguf"
    held.write_text("".join(windows[::9][:HELD_OUT]) + " the" * 8)
    text.write_text("".join([each for i, each in enumerate(windows) if i % 9][::6][:CALIBRATED]) + " the" * 8)
    en.export.export_model(model, exact, "f16")
    _divergence(exact, "-f", held, "--kl-divergence-base", logits := folder / "logits")
    matrix = folder / "matrix.gguf"
    gathering = _seconds(
        llama_cpp.run, "imatrix", "-m", exact, "-f", text, "-o", matrix, "-c", WINDOW, "--no-ppl", *THREADS
    )
    found, small = {}, LLAMA_7B | {"hidden_size": 256, "intermediate_size": 288, "num_hidden_layers": 2}
    warm_up = generate_model(folder / "small", small)
    for type in types:
        _quantize(warm_up, folder / f"small-{type}.gguf", type, text)  # which compiles the kernels
        ours, theirs = folder / f"{type}.gguf", folder / f"theirs-{type}.gguf"
        seconds = {
            ours: _seconds(_quantize, source, ours, type, text),
            theirs: gathering
            + _seconds(llama_cpp.run, "quantize", "--imatrix", matrix, exact, theirs, type, THREADS[1]),
        }
        a, b = (
            {
                "kl": _divergence(path, "--kl-divergence-base", logits, "--kl-divergence"),
                "bytes": path.stat().st_size,
                "seconds": taken,
            }
            for path, taken in seconds.items()
        )
        found[type] = {"ours": a, "theirs": b} | {key: a[key] / b[key] for key in a}
    worst = {key: max(each[key] for each in found.values()) for key in ("kl", "bytes", "seconds")}
    return worst | {"types": found}


calibrated_135m, calibrated_360m = (
    functools.partial(_compared, f"HuggingFaceTB/SmolLM2-{size}-Instruct", ["q4_0", "q4_k_m"])
    for size in ("135M", "360M")
)


def calibrated_large(folder):
    """The peak memory for a layer and the head of Llama 2 7B's shape. What is rounded goes to disk, so more layers take no more."""
    source, rng = (
        generate_model(folder / "model", LLAMA_7B | {"num_hidden_layers": 1}),
        np.random.default_rng(0),
    )
    (rows := folder / "rows.jsonl").write_text(
        "".join(json.dumps({"input_ids": ids}) + "\n" for ids in rng.integers(32000, size=(32, 512)).tolist())
    )
    seconds = _seconds(_quantize, source, folder / "model.gguf", "q4_k_m", rows)
    return {
        "gigabytes": resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024 / 1e9,
        "seconds": seconds,
    }
