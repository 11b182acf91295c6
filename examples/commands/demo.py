"""Tune the model with train.yaml, and show its answers to held-out requests before, and after from the GGUF file."""

import json
import sys
from pathlib import Path

import entrenar as en

HERE = Path(__file__).parent


def main() -> None:
    chats = [json.loads(line)["messages"] for line in (HERE / "val.jsonl").read_text().splitlines()]
    run = en.train(HERE / "train.yaml", force=True)
    base, tuned = en.load_model(run.summary["model"]), en.load_model(run.path / "model.gguf")
    right = 0
    for number, (request, command) in enumerate(chats):
        answer = tuned.generate([request], max_tokens=40)
        right += answer == command["content"]
        if number < 5:
            before = " ".join(base.generate([request], max_tokens=20).split())
            print(f"\nRequest: {request['content']}\n Before: {before}\n  After: {answer}", flush=True)
    print(f"\n{right} of {len(chats)} held-out requests got exactly the right command.")
    print(
        f"The curves are in {run.path / 'report.html'}. The tuned model is one GGUF file. Try it in any of these:"
    )
    print(
        f'  {Path(sys.executable).with_name("entrenar")} generate {tuned.source} "Play some blues in the attic"'
    )
    print(f"  llama-cli -m {tuned.source}")
    print(f"  ollama create commands -f {run.path / 'model.Modelfile'} && ollama run commands")


if __name__ == "__main__":
    try:
        main()
    except (en.InputError, en.RunError) as error:
        sys.exit(str(error))
