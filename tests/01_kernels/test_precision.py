"""The table of precisions, the two back ends, and the compile cache's key."""

import inspect

import numpy as np
import pytest

import gpus
from entrenar import kernels
from entrenar.autograd import Tensor, fused, mixed_precision
from entrenar.kernels import backends, compiler, head, low_rank, precisions


@pytest.mark.parametrize("trains", [False, True])
def test_a_new_entry_alone_sets_the_products_of_each_pass(trains, monkeypatch):
    entry = precisions.Precision(cpu=precisions.Arithmetic(backward="int16"))
    monkeypatch.setitem(kernels.PRECISIONS, "new", entry)
    asked = []

    def matmul(a, b, transposed=False, operands=None, **more):
        asked.append(operands)
        return kernels.matmul(a, b, transposed, operands=operands, **more)

    for module in fused, head, low_rank:
        monkeypatch.setattr(module, "matmul", matmul)
    x, w = Tensor(np.ones((4, 8), np.float32), True), Tensor(np.eye(8, dtype=np.float32), trains)
    with mixed_precision("new"):
        loss = fused.linear_loss(fused.linear(x, w), w, fused.CrossEntropyScore(np.arange(4)))
    loss.backward()
    assert asked == ["float32"] * 2 + ["int16"] * (4 if trains else 2)


def test_the_dispatched_kernels_are_the_cpus_back_end():
    dispatched = {
        name: x.__wrapped__
        for name, x in vars(kernels).items()
        if inspect.isfunction(x) and hasattr(x, "__wrapped__")
    }
    wanted = backends.CPU._asdict()
    del wanted["upload"], wanted["tokens_that_fit"]
    assert dispatched == wanted


def test_cuda_fills_the_back_end_with_its_own_functions_of_the_same_arguments():
    with gpus.opened(real=False):
        for name, ours, theirs in zip(backends.Backend._fields, kernels.gpu.kernels, backends.CPU):
            assert ours.__module__.startswith("entrenar.kernels.cuda."), name
            if name not in ("sgd", "adam", "rmsprop", "shrink", "rows"):  # these take theirs by position
                found, wanted = (inspect.signature(each).parameters for each in (ours, theirs))
                assert list(found)[: len(wanted)] == list(wanted)
                for name in found.keys() - wanted.keys():  # what a 16-bit layer may ask for besides
                    assert name in ("format", "plus") and found[name].default is not inspect.Parameter.empty


def test_only_code_counts_in_the_caches_key(tmp_path):
    def key(text):
        (tmp_path / "module.py").write_text(text)
        return compiler.source_hash(tmp_path)

    code = 'def f():\n    return g(\n        "a"\n    )\n'
    assert key(code) == key('"""Words."""\n\n# %% a cell\n' + code.replace(":\n", ':\n    "More."\n'))
    assert key(code) != key(code.replace('"a"', '"b"'))
