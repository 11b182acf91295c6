"""TRL's trainer on one of our manifests, in float32 and taking turns: trl_peer.py MANIFEST FOLDER."""

import json
import runpy
import sys
import time
from pathlib import Path

import datasets
import peft
import torch
import transformers
import trl
from turns import wait


class Turns(transformers.TrainerCallback):
    def __init__(self, folder):
        self.log = folder / "metrics.jsonl"

    def on_step_begin(self, *arguments, **more):
        wait()
        self.started = time.perf_counter()

    def on_log(self, *arguments, logs, **more):
        if "loss" in logs:
            record = {"loss": logs["loss"], "completion_length": logs.get("completions/mean_length")}
            with self.log.open("a") as file:
                print(json.dumps(record | {"seconds": time.perf_counter() - self.started}), file=file)


def main(manifest, folder):
    m, size = (given := json.loads(manifest.read_text())), given["data"]["loader"]["batch_size"]
    base = transformers.AutoModelForCausalLM.from_pretrained(m["model"]["source"], dtype=torch.float32)
    settings = {
        "output_dir": str(folder), "use_cpu": True, "bf16": False, "gradient_checkpointing": False, "optim": "adamw_torch_fused",
        "learning_rate": m["optimizer"]["lr"], "lr_scheduler_type": "constant", "max_grad_norm": 0.0, "num_train_epochs": 1,
        "logging_steps": 1, "report_to": [], "save_strategy": "no", "disable_tqdm": True,
    }  # fmt: skip
    parts = {
        "model": peft.PeftModel.from_pretrained(base, m["lora"]["init_from"], is_trainable=True),
        "train_dataset": datasets.Dataset.from_list(
            list(map(json.loads, Path(m["data"]["train"]).read_text().splitlines()))
        ),
        "callbacks": [Turns(folder)],
    }
    if grpo := m.get("grpo"):
        file, _, name = grpo["rewards"].rpartition(":")
        sizes = {
            "num_generations": grpo["num_generations"],
            "max_completion_length": grpo["max_tokens"],
            "shuffle_dataset": False,
        }
        config = trl.GRPOConfig(
            **settings, **sizes, per_device_train_batch_size=size * grpo["num_generations"]
        )
        trl.GRPOTrainer(args=config, reward_funcs=runpy.run_path(file)[name], **parts).train()
    else:
        config = trl.DPOConfig(
            **settings, per_device_train_batch_size=size, train_sampling_strategy="sequential"
        )
        trl.DPOTrainer(args=config, **parts).train()


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
