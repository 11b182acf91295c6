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
from support import chats, tiny_model, write_rows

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
IDS = [[5, 40, 299, 7, 120]]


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
        expected = {
            "losses": [step["loss"] for step in unbroken.steps],
            "ids": IDS,
            "logits": {
                name: en.load_model(name)(IDS).numpy()[0, -1, :8].tolist()
                for name in ("chat/adapter", "chat/quantized")
            },
            "predictions": en.load_model("table").predict("table.csv")[:5],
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
