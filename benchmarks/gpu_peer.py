"""The peer on a GPU: transformers + PEFT in bfloat16 with fused AdamW. It prints each step's loss and seconds.

The adapter is float32 under autocast, which is PEFT's usual way, or bfloat16 like the base, which may be faster.
"""

import json
import sys
import time
from pathlib import Path

import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM


def main(folder, batch_size, adapter_dtype, device):
    wide, size = adapter_dtype == "float32", int(batch_size)
    base = AutoModelForCausalLM.from_pretrained(Path(folder, "base"), dtype=torch.bfloat16)
    model = PeftModel.from_pretrained(
        base, Path(folder, "start"), is_trainable=True, autocast_adapter_dtype=wide
    )
    trained = [p for p in model.to(device).train().parameters() if p.requires_grad]
    optimizer, records = torch.optim.AdamW(trained, lr=2e-4, fused=True), []
    rows = [json.loads(line)["input_ids"] for line in Path(folder, "rows.jsonl").read_text().splitlines()]
    for batch in torch.tensor(rows).split(size):
        started, ids = time.perf_counter(), batch.to(device)
        with torch.autocast(ids.device.type, torch.bfloat16, enabled=wide):
            loss = model(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        records.append({"loss": loss.item(), "seconds": time.perf_counter() - started})
    print(json.dumps(records))


if __name__ == "__main__":
    main(*sys.argv[1:])
