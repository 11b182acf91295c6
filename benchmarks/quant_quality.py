"""The parts of quant.py that measure loss, on a real model.

The text is the Python language reference, by the Python Software Foundation, as the standard library ships it in pydoc_data.
"""

import functools
import math
import platform
from pydoc_data.topics import topics

from quant_speed import MODEL, llama_cpp

import entrenar as en
from entrenar.evaluation import evaluate

WINDOW, HELD_OUT, STEPS = 256, 12, 24


def reference_text():
    """Pages repeat one another's paragraphs, so each is used once."""
    paragraphs = dict.fromkeys(
        " ".join(part.split()) for name in sorted(topics) for part in topics[name].split("\n\n")
    )
    return "\n\n".join(part for part in paragraphs if len(part) > 200)


def _data(folder):
    """A manifest's data section."""
    ids = en.data.load_tokenizer(MODEL).encode(reference_text())
    rows = [f'{{"input_ids": {ids[at : at + WINDOW]}}}\n' for at in range(0, len(ids) - WINDOW, WINDOW)]
    held = rows[:: len(rows) // HELD_OUT][:HELD_OUT]
    (folder / "val.jsonl").write_text("".join(held))
    (folder / "train.jsonl").write_text("".join(row for row in rows if row not in held))
    return {"train": folder / "train.jsonl", "val": folder / "val.jsonl", "loader": {"batch_size": 2}}


def _perplexity(source, folder):
    return math.exp(evaluate(en.load_model(source), en.data.TokenDataset(folder / "val.jsonl", None))["loss"])


def _exported(folder, model, name, type):
    report = en.export.export_model(model, folder / name, type, force=True)
    return {"bits_per_weight": report.bits_per_weight, "perplexity": _perplexity(folder / name, folder)}


def gguf_types(folder):
    _data(folder)
    model = en.load_model(MODEL)
    types = ["q2_k", "q3_k_m", "iq4_xs", "iq4_nl", "q4_0", "q4_1", "q5_0", "q5_1"]
    types += ["q4_k_m", "q5_k_m", "q6_k", "q8_0", "f16", "bf16"]  # the last is llama-quantize's input
    found = {type: _exported(folder, model, "model.gguf", type) for type in types}
    llama_cpp.run("quantize", folder / "model.gguf", folder / "theirs.gguf", "q4_k_m")
    return {
        "types": found,
        "llama_quantize_q4_k_m": _perplexity(folder / "theirs.gguf", folder),
        "python": platform.python_version(),
    }


def own_types(folder):
    _data(folder)
    types = ["nf4", "int2", "uint2", "int4", "uint4", "int4_channel", "int8", "int8_channel", "int8_tensor"]
    return {"types": {type: _exported(folder, en.load_model(MODEL), "model", type) for type in types}}


def calibration(folder):
    """4 bits in groups of 32, on the model as it is: the one step has a rate of 0."""
    data, found = _data(folder), {}
    del data["val"]
    for method, samples in ("mse", 0), ("min_max", 8), ("percentile", 8), ("moving_average", 8), ("mse", 8):
        manifest = {
            "model": {"source": MODEL},
            "data": data,
            "lora": {"rank": 1, "layers": 29},
            "output": {"dir": folder / "run"},
        }
        settings = [
            "optimizer.lr=0",
            "training.max_steps=1",
            f"quantize.calibration={{method: {method}, samples: {samples}}}",
        ]
        found[f"{method}, {samples} rows"] = _perplexity(en.train(manifest, settings, force=True), folder)
    return found


def _tuned(folder, quantize):
    """The same full tuning each time."""
    manifest = {
        "model": {"source": MODEL},
        "data": _data(folder),
        "quantize": quantize,
        "output": {"dir": folder / "run"},
    }
    del manifest["data"]["val"]
    return en.train(manifest, [f"training.max_steps={STEPS}", "optimizer.lr=1e-4", "scheduler.name=linear"])


def rounding(folder):
    """Tune in float32, and round afterwards."""
    run = _tuned(folder, None)
    types = {"per_group": "int4", "per_channel": "int4_channel"}
    found = {
        name: _exported(folder, en.load_model(run), "model", type)["perplexity"]
        for name, type in types.items()
    }
    return found | {"float32": _perplexity(run, folder)}


def _aware(granularity, folder):
    return {
        "perplexity": _perplexity(_tuned(folder, {"bits": 4, "granularity": granularity, "qat": {}}), folder)
    }


qat_per_group, qat_per_channel = (functools.partial(_aware, name) for name in ("per_group", "per_channel"))
