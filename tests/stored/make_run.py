"""Write a folder of this release's own files, for every later release to open: `python tests/stored/make_run.py NAME`.

Add a folder when a format changes. Never write an old one again.
"""

import contextlib
import json
import re
import shutil
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

import entrenar as en
from encoders import SEARCH, TAGGED, save_encoder
from entrenar.models.loading import ARCHITECTURES
from families import DECODERS
from support import WORDS, chats, tiny_model, tiny_tokenizer, write_rows

CHAT = """model: {source: base}
data: {train: train.jsonl, val: val.jsonl, loader: {batch_size: 2}}
lora: {rank: 3, dropout: 0.1, target_modules: [q_proj, down_proj]}
quantize: {bits: 4}
optimizer: {lr: 0.01}
scheduler: {name: exponential, gamma: 0.9}
training: {max_steps: 3, checkpoint: {save_every: 3}}
output: {dir: chat}
"""
TABLE = """model: {architecture: {type: sequential, layers: [5]}}
data: {source: table.csv, output_column: price}
training: {max_steps: 3}
output: {dir: table}
"""
FAMILIES = "qwen3_moe", "qwen3_5_text", "gemma4_text", "lfm2"
IDS = [[5, 40, 299, 7, 120]]
# Runs that must resume: each one's source, its rows and what is special to it.
RUNS = {
    "dpo": ("base", "pairs", "preference: {}"),
    "kto": ("base", "pairs", "preference: {method: kto}"),
    "grpo": ("base", "pairs", "grpo: {rewards: [rouge_l], num_generations: 2, max_tokens: 3}"),
    "search": ("bert", "search", "embedding: {query_prompt: 'red '}"),
    "rerank": ("bert", "search", ""),
    "tags": ("bert", "tagged", ""),
    **{f"tuned_{kind}": (kind, "chats", "") for kind in FAMILIES},
}
TASKS = {"search": "embedding", "rerank": "reranking", "tags": "multi_label"}


def other_objectives():
    """Make those runs, and give the losses with which each would have gone on."""
    save_encoder("bert", "bert")
    for kind in FAMILIES:
        model = ARCHITECTURES[kind](DECODERS[kind])
        model.tokenizer = tiny_tokenizer()
        en.export.save_model(model, kind, "bf16")
    pairs = [
        {"prompt": a, "chosen": b, "rejected": c}
        for a, b, c in zip(WORDS, WORDS[1:], WORDS[2:], strict=False)
    ]
    for name, rows in {"pairs": pairs, "search": SEARCH, "tagged": TAGGED, "chats": chats(10)}.items():
        write_rows(f"{name}.jsonl", rows)
        write_rows(f"{name}_val.jsonl", rows[::2])
    losses = {}
    for name, (source, rows, special) in RUNS.items():
        Path(f"{name}.yaml").write_text(
            f"model: {{source: {source}, task: {TASKS.get(name, 'causal_lm')}}}\n"
            f"data: {{train: {rows}.jsonl, val: {rows}_val.jsonl, loader: {{batch_size: 4}}}}\n"
            "lora: {rank: 1, layers: [0]}\noptimizer: {lr: 0.01, eps: 0.0001}\nscheduler: {name: exponential, gamma: 0.9}\n"
            f"training: {{max_steps: 3, checkpoint: {{save_every: 3}}}}\noutput: {{dir: {name}}}\n{special}\n"
        )
        (en.train(f"{name}.yaml").path / "report.html").unlink()
        unbroken = en.train(f"{name}.yaml", ["training.max_steps=6", "output.dir=unbroken"], force=True)
        losses[name] = [step["loss"] for step in unbroken.steps]
    en.export.export_model(en.load_model("search"), "search.gguf", "f16")
    return losses


def calibrated():
    """Write a model with error feedback, as a folder and as GGUF, and give their names."""
    model = tiny_model(hidden_size=32, intermediate_size=32, num_hidden_layers=1)
    rows, types = (
        en.data.TokenDataset("train.jsonl", model.tokenizer),
        {"calibrated": "uint4", "calibrated.gguf": "iq4_nl"},
    )
    for name, type in types.items():
        en.export.export_model(model, name, type, calibrate=rows)
    return list(types)


def main(folder):
    folder.mkdir()
    with contextlib.chdir(folder):
        en.export.save_model(tiny_model(), "base", "bf16")
        write_rows("train.jsonl", chats(10))
        write_rows("val.jsonl", chats(4, seed=1))
        rows = (f"{i * 7 % 31 / 4},{'rgb'[i % 3]},2020-{1 + i % 12:02}-15,{i * 1.5}\n" for i in range(30))
        Path("table.csv").write_text("size,colour,sold,price\n" + "".join(rows))
        for name, text in {"chat.yaml": CHAT, "table.yaml": TABLE}.items():
            Path(name).write_text(text)
            (en.train(name).path / "report.html").unlink()
        unbroken = en.train("chat.yaml", ["training.max_steps=8", "output.dir=unbroken"])
        losses, resumed = [step["loss"] for step in unbroken.steps], other_objectives()
        models = ["chat/adapter", "chat/quantized", *calibrated(), *(f"tuned_{kind}" for kind in FAMILIES)]
        expected = {
            "losses": losses,
            "ids": IDS,
            "logits": {name: en.load_model(name)(IDS).numpy()[0, -1, :8].tolist() for name in models},
            "predictions": en.load_model("table").predict("table.csv")[:5],
            "resumed": resumed,
        }
        expected["vectors"] = {
            name: en.load_model(name).encode(["a red cat"], prompt_name="query")[0, :8].tolist()
            for name in ("search/model", "search/adapter", "search.gguf")
        }
        expected["answers"] = {
            name: en.load_model(name).predict(
                TAGGED[:9] if name == "tags" else [{"anchor": "red", "positive": "cat"}]
            )
            for name in ("tags", "rerank")
        }
        Path("expected.json").write_text(json.dumps(expected, indent=1) + "\n")
        shutil.rmtree("unbroken")
    for path in folder.rglob(".lock"):
        path.unlink()
    for path in [*folder.rglob("*.json"), *folder.rglob("*.yaml")]:
        text = path.read_text("utf-8").replace(str(folder), "/FOLDER")
        path.write_text(re.sub(r'"host": ?"[^"]*"', '"host": "somewhere"', text), "utf-8")


if __name__ == "__main__":
    main(Path(__file__).resolve().with_name(sys.argv[1]))
