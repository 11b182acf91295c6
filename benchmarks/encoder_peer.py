"""The peer for speed_encoders.py: sentence-transformers' losses on padded batches, and its `encode`."""

import json
import sys
import time
from pathlib import Path

import numpy as np
import torch
import turns
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.cross_encoder.losses import BinaryCrossEntropyLoss
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss
from transformers import AutoModelForSequenceClassification, AutoTokenizer


def embedding(source, rows):
    model = SentenceTransformer(source, device="cpu", model_kwargs={"dtype": torch.float32})
    loss = MultipleNegativesRankingLoss(model)
    return model, lambda some: loss(
        [model.preprocess([row[name] for row in some]) for name in ("anchor", "positive")], None
    )


def reranking(source, rows):
    loss = BinaryCrossEntropyLoss(model := CrossEncoder(source, device="cpu"))
    return model, lambda some: loss(
        [[row[name] for row in some] for name in ("query", "passage")],
        torch.tensor([row["label"] for row in some]),
    )


def multi_label(source, rows):
    names, tokenizer = (
        sorted({label for row in rows for label in row["labels"]}),
        AutoTokenizer.from_pretrained(source),
    )
    model = AutoModelForSequenceClassification.from_pretrained(
        source, num_labels=len(names), problem_type="multi_label_classification"
    )

    def loss(some):
        flags = torch.tensor([[float(name in row["labels"]) for name in names] for row in some])
        return model(
            **tokenizer([row["text"] for row in some], padding=True, return_tensors="pt"), labels=flags
        ).loss

    return model, loss


def train(task, source, data, size, out):
    rows, size, records = [json.loads(line) for line in Path(data).read_text().splitlines()], int(size), []
    model, loss_of = globals()[task](source, rows)
    optimizer = torch.optim.AdamW(model.train().parameters(), lr=2e-5, fused=True)
    for first in range(0, len(rows), size):
        turns.wait()
        started = time.perf_counter()
        (loss := loss_of(rows[first : first + size])).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        records.append({"loss": loss.item(), "seconds": time.perf_counter() - started})
    Path(out).mkdir(exist_ok=True)
    Path(out, "metrics.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))


def embed(source, data, out):
    texts = [json.loads(line)["text"] for line in Path(data).read_text().splitlines()]
    model = SentenceTransformer(source, device="cpu", model_kwargs={"dtype": torch.float32})
    model.encode(texts[:64])
    started = time.perf_counter()
    np.save(out, model.encode(texts))
    print(time.perf_counter() - started)


if __name__ == "__main__":
    embed(*sys.argv[2:]) if sys.argv[1] == "embed" else train(*sys.argv[1:])
