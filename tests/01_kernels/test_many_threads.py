"""With 16 to 64 threads, each has work, and no bit changes."""

import numpy as np
import pytest

import entrenar as en
from entrenar import kernels
from entrenar.kernels import threads
from entrenar.kernels.packed_attention import ALL, MaskOptions
from entrenar.models.layout import Layout


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


@pytest.fixture
def seeming(monkeypatch, several_threads):
    """Cut work as for so many threads, though three do it."""
    return lambda count: (
        monkeypatch.setattr(threads._pool, "threads", count) if kernels.softmax(normal(2, 2)).any() else None
    )


@pytest.mark.parametrize(
    "options",
    [
        MaskOptions(),
        MaskOptions(window=70),
        MaskOptions(ahead=ALL),
        MaskOptions(dropout=0.2, keys=np.arange(520)),
        MaskOptions(window=300, key_offsets=np.array([0, 3, 3, 200, 1000])),
    ],
    ids=["causal", "window", "both ways", "dropout", "past"],
)
def test_attention_in_parts_has_the_same_bits(options, seeming):
    offsets, keys = np.array([0, 3, 3, 100, 520]), 520 if options.key_offsets is None else 1000
    q, d_out, k, v = normal(520, 80), normal(521, 80)[1:], normal(keys, 40), normal(keys + 1, 40)[1:]
    results = []
    for count in 1, 13, 64:
        seeming(count)
        out, log_sums = kernels.attention(q, k, v, offsets, 20, options)
        results.append(
            [out, *kernels.attention_backward(d_out, q, k, v, out, log_sums, offsets, 20, options)]
        )
    for whole, *others in zip(*results):
        assert np.isfinite(whole).all() and whole.any() and all(np.array_equal(whole, x) for x in others)


@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_every_kernel_of_a_step_has_work_for_most_threads(dtype, seeming, monkeypatch):
    """One layer of SmolLM2-135M's shape, the smallest that people tune, on a micro-batch of the usual size."""
    sizes = {
        "hidden_size": 576,
        "intermediate_size": 1536,
        "num_attention_heads": 9,
        "num_key_value_heads": 3,
    }
    model = en.lora.apply(en.models.Llama(sizes | {"vocab_size": 1536, "num_hidden_layers": 1}), 16)
    ids, run, gradients, pieces = np.arange(512), threads._Pool.run, [], []

    def counted(pool, launch, items, grain, arguments):
        pieces.append((-(-items // grain), launch.py_func.__qualname__))
        run(pool, launch, items, grain, arguments)

    for count in 2, 16, 64:
        seeming(count), pieces.clear(), model.zero_grad()
        with en.mixed_precision(dtype), monkeypatch.context() as patch:
            patch.setattr(threads._Pool, "run", counted)
            hidden = model.backbone(ids, Layout.of([256, 256]))
            en.autograd.fused.linear_loss(
                hidden, model.lm_head.weight, en.autograd.fused.CrossEntropyScore(ids)
            ).backward()
        assert len(pieces) > 40 and not [each for each in pieces if each[0] < min(count * 3 / 4, 24)]
        gradients.append(np.concatenate([p.grad.data.ravel() for p in model.parameters() if p.requires_grad]))
    assert gradients[0].any() and all(np.array_equal(gradients[0], x) for x in gradients)
