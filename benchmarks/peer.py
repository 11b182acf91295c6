"""The peer: a plain transformers + PEFT loop with fused AdamW, on one padded batch or a row at a time."""

import json
import sys
import time
from pathlib import Path

import torch
import turns
from peft import PeftModel
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig


def main(source, adapter, data, batch_size, way, out, *options):
    """The options are `nf4`, `--autocast` for bfloat16, and `--full` to train every weight."""
    quant_type, full = "nf4" if "nf4" in options else None, "--full" in options
    tokenizer = AutoTokenizer.from_pretrained(source)
    four_bits = quant_type and BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type=quant_type, bnb_4bit_use_double_quant=True
    )
    base = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32, quantization_config=four_bits)
    model = (base if full else PeftModel.from_pretrained(base, adapter, is_trainable=True)).train()
    optimizer = torch.optim.AdamW(
        [p for p in model.parameters() if p.requires_grad], lr=2e-5 if full else 2e-4, fused=True
    )
    rows, records = [json.loads(line) for line in Path(data).read_text().splitlines()], []
    for first in range(0, len(rows), int(batch_size)):
        turns.wait()
        started, batch, loss = time.perf_counter(), rows[first : first + int(batch_size)], 0.0
        targets = sum(label != -100 for row in batch for label in row["labels"][1:])
        for part in [batch] if way == "padded" else [[row] for row in batch]:
            ids, labels = (
                pad_sequence([torch.tensor(row[name]) for row in part], batch_first=True, padding_value=fill)
                for name, fill in [("input_ids", tokenizer.pad_token_id), ("labels", -100)]
            )
            # Padding is on the right, so causal attention needs no mask, and PyTorch takes its fastest path.
            with torch.autocast("cpu", torch.bfloat16, enabled="--autocast" in options):
                share = model(input_ids=ids, labels=labels, num_items_in_batch=targets, use_cache=False).loss
            share.backward()
            loss += share.item()
        optimizer.step()
        optimizer.zero_grad()
        records.append({"loss": loss, "seconds": time.perf_counter() - started})
    turns.wait()
    model.save_pretrained(out)
    Path(out, "metrics.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))


if __name__ == "__main__":
    main(*sys.argv[1:])
