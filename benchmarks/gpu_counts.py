"""Count what a LoRA step asks of a GPU, beside PyTorch + PEFT, with no GPU. It writes results/gpu_counts.json.

The step is gpu.py's. Ours runs on the tests' stand-in for CuPy, with kernels that do nothing but are counted.
Exits with 1 if a target in settings.ini is missed.
"""

import gc
import json
import subprocess
import sys
import weakref
from collections import Counter
from types import SimpleNamespace

import numpy as np
from gpu_step import LENGTH, NARROW, ROWS, SHAPE
from targets import HERE, missed

import entrenar as en
from entrenar.autograd import Parameter
from entrenar.kernels import Stored

sys.path.insert(0, str(HERE.parent / "tests"))
import gpus
import stand_in

moved, memory = Counter(), SimpleNamespace(now=0, peak=0)
# For a kernel of many tensors, the bytes that it moves for each element.
PER_ELEMENT = {"updates._adam": 28, "chunks._squares": 4, "chunks._round": 6}


def size(x):
    """The bytes that an array touches. A broadcast one has fewer than its shape says."""
    return x.itemsize * int(np.prod([n for n, step in zip(x.shape, x.strides) if step]))


def count_kernel(kernel, blocks, threads, arguments):
    """Each array counts once, as it does for the peer, but for the logits, which are overwritten."""
    arrays = [x for x in arguments if isinstance(x, np.ndarray)]
    if kernel.name in PER_ELEMENT:
        moved[kernel.name] += PER_ELEMENT[kernel.name] * int(arrays[0].reshape(arguments[0], -1)[:, 0].sum())
    moved[kernel.name] += sum(x.nbytes for x in arrays) + arrays[0].nbytes * (
        kernel.name == "rowwise._softmax"
    )


def count_product(_, ta, tb, m, n, k, alpha, a, kind, lda, sa, b, b_kind, ldb, sb, beta, c, c_kind, ldc, sc, count, *how):  # fmt: skip
    adds = stand_in.ctypes.c_float.from_address(beta).value != 0
    operand, result = (4 if each == stand_in.R_32F else 2 for each in (kind, c_kind))
    moved["cuBLAS"] += count * (operand * (m * k + k * n) + result * m * n * (1 + adds))
    stand_in.log.launches["cuBLAS"] += 1


def count_cupy(call):
    def counted(ours, theirs, arguments, options):
        before, result = stand_in.log.launches["CuPy"], call(ours, theirs, arguments, options)
        if stand_in.log.launches["CuPy"] > before:
            given = [
                x
                for each in (*arguments, result)
                for x in (each if isinstance(each, list | tuple) else [each])
            ]
            moved["CuPy"] += sum(size(x._values) for x in given if isinstance(x, stand_in.ndarray))
        return result

    return counted


def follow_memory(patch):
    known = set()

    def freed(key, count):
        known.discard(key)
        memory.now -= count

    def made(self, values):
        self._values, owner = values, values if values.base is None else values.base
        if id(owner) not in known:
            known.add(id(owner))
            memory.now += owner.nbytes
            memory.peak = max(memory.peak, memory.now)
            weakref.finalize(owner, freed, id(owner), owner.nbytes)

    patch.setattr(stand_in.ndarray, "__init__", made)


class Blank(en.models.weights.NewWeights):
    def take(self, name, *shape):
        if len(shape) == 1:
            return super().take(name, *shape)
        return Parameter(
            Stored.from_bytes(np.zeros(2 * shape[0] * shape[1], np.uint8), "bfloat16", shape), False
        )


def trainer_for(shape, length):
    model = en.lora.apply(en.models.Llama(shape, Blank()), rank=16, alpha=32).to("cuda")
    rows = [
        {"input_ids": row}
        for row in np.random.default_rng(0).integers(256, size=(ROWS * 12, length)).tolist()
    ]
    loader = en.data.Loader(en.data.TokenDataset(rows, None), ROWS, token_budget=8192)
    optimizer = en.optim.AdamW([p for p in model.parameters() if p.requires_grad])
    return en.training.Trainer(model, optimizer, loader, mixed_precision="auto")


def idle(patch, product):
    patch.setattr(stand_in, "gemmStridedBatchedEx", product)
    patch.setattr(stand_in.cuda.cublas, "gemmStridedBatchedEx", product)
    patch.setattr(stand_in, "empty", lambda shape, dtype: stand_in.ndarray(np.zeros(shape, dtype)))


def counts():
    with gpus.opened(False, count_kernel) as patch:
        idle(patch, count_product)
        follow_memory(patch)
        patch.setattr(stand_in, "_call", count_cupy(stand_in._call))
        (trainer := trainer_for(SHAPE, LENGTH)).fit(max_steps=1)
        gc.collect()
        for each in moved, *vars(stand_in.log).values():
            each.clear()
        memory.peak = memory.now
        trainer.fit(max_steps=2)
    log = stand_in.log
    found = {
        "launches": log.launches.total() + len(log.uploads),
        "bytes": int(moved.total()) + sum(log.uploads),
    }
    found |= {"syncs": len(log.copies), "peak_bytes": memory.peak}
    return found, {name: [count, int(moved[name])] for name, count in log.launches.most_common()}


class Lean(stand_in.ndarray):
    """An array that answers at once, as CuPy's does, and checks nothing."""

    def __init__(self, values):
        self._values, self.shape, self.dtype = values, values.shape, values.dtype
        self.size, self.ndim = values.size, values.ndim

    flags = SimpleNamespace(c_contiguous=True, f_contiguous=False, owndata=True)
    data, base = SimpleNamespace(ptr=0), None

    def __getitem__(self, index):
        return Lean(self._values[stand_in._index(index)])

    def reshape(self, *shape):
        return Lean(self._values.reshape(*shape))


def host_seconds():
    """The least time of a step at full depth and almost no width. It is ours alone, without CuPy's and the driver's."""
    with gpus.opened(False, lambda *_: None) as patch:
        patch.setattr(stand_in.cuda.cublas, "gemmEx", lambda *_: None)
        patch.setattr(stand_in, "_check_call", lambda *_: None)
        patch.setattr(stand_in.Module, "get_function", lambda self, name: lambda *_: None)
        patch.setattr(stand_in, "empty", lambda shape, dtype: Lean(np.zeros(shape, dtype)))
        patch.setattr(
            stand_in, "_wrap", lambda x: Lean(np.asarray(x)) if isinstance(x, np.ndarray | np.generic) else x
        )
        patch.setattr(
            stand_in, "asarray", lambda x, dtype=None: x if isinstance(x, Lean) else Lean(np.array(x, dtype))
        )
        return min(record["seconds"] for record in trainer_for(SHAPE | NARROW, 8).fit(max_steps=12))


def main(python):
    ours, kernels = counts()
    found = {"entrenar": ours | {"host_seconds": host_seconds()}}
    for dtype in "float32", "bfloat16":
        found[f"peft {dtype}"] = json.loads(
            subprocess.check_output([python, HERE / "gpu_counts_peer.py", dtype]).splitlines()[-1]
        )
    own, *peers = found.values()
    results = {f"{name}_share": own[name] / min(peer[name] for peer in peers) for name in own} | own
    (HERE / "results/gpu_counts.json").write_text(
        json.dumps({"contenders": found, "kernels": kernels}, indent=1) + "\n"
    )
    print(json.dumps(found, indent=1))
    sys.exit(missed("gpu_counts", results))


if __name__ == "__main__":
    main(*sys.argv[1:])
