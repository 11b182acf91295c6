"""The peer for classify.py: transformers' classifier on shuffled batches, each padded to its longest row."""

import csv
import json
import sys
import time
from pathlib import Path

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer, get_linear_schedule_with_warmup


def main(source, data, steps, out):
    torch.manual_seed(0)
    with open(data, encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    classes, steps, records = sorted({row["category"] for row in rows}), int(steps), []
    tokenizer = AutoTokenizer.from_pretrained(source)
    model = AutoModelForSequenceClassification.from_pretrained(source, num_labels=len(classes)).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4, fused=True)
    schedule = get_linear_schedule_with_warmup(optimizer, steps // 10, steps)
    for chosen in torch.randperm(len(rows)).split(32)[:steps]:
        batch = tokenizer([rows[i]["text"] for i in chosen], padding=True, return_tensors="pt")
        labels = torch.tensor([classes.index(rows[i]["category"]) for i in chosen])
        started = time.perf_counter()
        (loss := model(**batch, labels=labels).loss).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        records.append({"loss": loss.item(), "seconds": time.perf_counter() - started})
    model.save_pretrained(out)
    Path(out, "metrics.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))


if __name__ == "__main__":
    main(*sys.argv[1:])
