"""Tune the model with train.yaml, and show the share of right answers before tuning, after it, and from the GGUF file."""

import sys
from pathlib import Path

import entrenar as en

HERE = Path(__file__).parent


def main() -> None:
    run = en.train(HERE / "train.yaml", force=True)
    scores, file = run.summary["task_scores"], run.path / "model.gguf"
    for row in scores["examples"]["better"][:3]:
        print(f"\nRequest: {row['prompt']}\n Before: {row['before']}\n  After: {row['after']}")
    print(
        f"\nThe report is {run.path / 'report.html'}. The tuned model is one GGUF file. Try it in any of these:"
    )
    print(f"  {Path(sys.executable).with_name('entrenar')} chat {file}")
    print(f"  llama-cli -m {file}")
    print(f"  ollama create commands -f {run.path / 'model.Modelfile'} && ollama run commands")
    print(f"\nRight answers to {scores['tuned']['rows']} held-out requests, with a 95% interval:")
    stages = {
        "before tuning": scores["baseline"],
        "after tuning": scores["tuned"],
        "in the exported file": run.summary["exports"][file.name]["scores"]["exported"],
    }
    for name, figures in stages.items():
        low, high = figures["json_interval"]
        print(f"  {name:20}  {figures['json']:4.0%}  ({low:.0%} to {high:.0%})")


if __name__ == "__main__":
    try:
        main()
    except (en.InputError, en.RunError) as error:
        sys.exit(str(error))
