"""The peer for gpu_counts.py: gpu_peer.py's step, as PyTorch's dispatcher sees it on the CPU.

An operation that is no view counts as one launch, attention and the fused optimizer included. It reads its inputs and writes
its outputs once. The full depth would not fit in memory, so the counts are extended from two depths along a straight line.
"""

import json
import sys
import time
import weakref
from collections import Counter

import torch
from gpu_step import LENGTH, NARROW, ROWS, SHAPE
from peft import LoraConfig, get_peft_model
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoModelForCausalLM, LlamaConfig


def size(x):
    return x.element_size() * int(torch.Size([n for n, step in zip(x.shape, x.stride()) if step]).numel())


def tensors(*things):
    return [x for x in tree_leaves(things) if isinstance(x, torch.Tensor)]


class Counting(TorchDispatchMode):
    def __init__(self, held):
        super().__init__()
        self.counts, self.live = Counter(), {}
        self.follow(held)

    def follow(self, made):
        for storage in (x.untyped_storage() for x in made):
            if (key := storage.data_ptr()) not in self.live:
                self.live[key] = storage.nbytes()
                weakref.finalize(storage, self.live.pop, key, None)
        self.counts["peak_bytes"] = max(self.counts["peak_bytes"], sum(self.live.values()))

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        name, given = operation.__name__.partition(".")[0], tensors(arguments, options)
        if name == "mm":  # only its shape matters
            result = torch.zeros(len(given[0]), given[1].shape[1], dtype=given[0].dtype)
        else:
            result = operation(*arguments, **options or {})
        self.follow(made := tensors(result))
        self.counts["syncs"] += name == "_local_scalar_dense"
        if not (
            operation.is_view
            or name.startswith(("empty", "_unsafe_view", "_local_scalar", "_record_function"))
        ):
            read = (
                made
                if name == "embedding"
                else given[1:]
                if name in ("copy_", "zeros_like", "ones_like")
                else given
            )
            written = tensors(arguments[0], arguments[2:4]) if name == "_fused_adamw_" else made
            self.counts.update(launches=1, bytes=sum(map(size, [*read, *written])))
        return result


def stepper(shape, length, wide):
    base = AutoModelForCausalLM.from_config(LlamaConfig(**shape), dtype=torch.bfloat16)
    model = get_peft_model(
        base, LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"), autocast_adapter_dtype=wide
    ).train()
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=2e-4, fused=True)
    ids = torch.randint(256, (ROWS, length))

    def step():
        started = time.perf_counter()
        with torch.autocast("cpu", torch.bfloat16, enabled=wide):
            loss = model(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        loss.item()
        return time.perf_counter() - started

    return step, lambda: tensors(list(model.parameters()), list(optimizer.state.values()))


def counts(layers, wide):
    step, held = stepper(SHAPE | {"num_hidden_layers": layers}, LENGTH, wide)
    with Counting([]):
        step()
    with Counting(held()) as counting:
        step()
    return counting.counts


def main(dtype):
    low, high = (counts(layers, dtype == "float32") for layers in (2, 3))
    found = {name: low[name] + (SHAPE["num_hidden_layers"] - 2) * (high[name] - low[name]) for name in low}
    torch.set_num_threads(1)
    step, _ = stepper(SHAPE | NARROW, 2, dtype == "float32")
    print(json.dumps(found | {"host_seconds": min(step() for _ in range(12))}))


if __name__ == "__main__":
    main(*sys.argv[1:])
