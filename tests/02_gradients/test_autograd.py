import gc
import weakref
from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings, strategies

import entrenar as en
from entrenar import Tensor, nn
from entrenar.autograd import fused
from entrenar.autograd.random import keyed
from entrenar.kernels import encode
from operations import CASES, draw_inputs
from support import assert_close

F = nn.functional
seeds = strategies.integers(0, 2**32)


@pytest.mark.parametrize("name", CASES)
@settings(max_examples=6)
@given(seeds)
def test_gradient_equals_finite_differences(name, seed):
    shapes, function = CASES[name]
    inputs = [Tensor(x, requires_grad=True) for x in draw_inputs(shapes, seed)]
    assert en.gradcheck(lambda *x: function(en, F, *x), inputs)


def value_and_gradients(function, arrays, dtype, device="cpu"):
    inputs = [Tensor(x, requires_grad=True, dtype=dtype) for x in arrays]
    out = function(*(x.to(device) for x in inputs))
    assert out.device.startswith(device)
    out.backward(np.random.default_rng(0).normal(size=out.shape))
    assert out.dtype == dtype and all(x.grad.dtype == dtype for x in inputs)
    return [out.numpy(), *(x.grad.data for x in inputs)]


def assert_same_op(function, reference, arrays, device="cpu"):
    pairs = zip(
        value_and_gradients(function, arrays, np.float32, device),
        value_and_gradients(reference, arrays, np.float64),
    )
    for ours, expected in pairs:
        np.testing.assert_allclose(ours, expected, rtol=0, atol=1e-4 * np.abs(expected).max(initial=0.1))


@pytest.mark.parametrize("name", CASES)
def test_float32_stays_float32_and_agrees_with_float64(name, device):
    shapes, function = CASES[name]
    assert_same_op(*[lambda *x: function(en, F, *x)] * 2, draw_inputs(shapes, 5), device)


@given(seeds)
def test_dropout_gradient(seed):
    def dropped(x):
        with keyed(np.arange(len(x), dtype=np.uint64) + seed):
            return F.dropout(x, 0.4)

    assert en.gradcheck(dropped, Tensor(draw_inputs("abc", seed)[0], requires_grad=True))


def test_dropout_keeps_the_mean_and_differs_by_row_and_use():
    en.manual_seed(0)
    x = Tensor(np.ones((200, 500), np.float32))
    first, second = F.dropout(x, 0.3).data, F.dropout(x, 0.3).data
    assert abs(first.mean() - 1) < 0.01 and abs((first == 0).mean() - 0.3) < 0.01
    for other in second, np.roll(first, 1, 0), np.roll(first, 1, 1):
        assert abs(np.corrcoef(first.ravel(), other.ravel())[0, 1]) < 0.02
    assert F.dropout(x, 0.3, training=False) is x


def normal(seed, *shapes):
    rng = np.random.default_rng(seed)
    return [rng.normal(size=shape) for shape in shapes]


sizes = strategies.integers(1, 70)


@given(sizes, sizes, sizes, strategies.integers(1, 9), strategies.booleans())
def test_fused_linear_with_lora(tokens, inputs, outputs, rank, shared):
    def ours(x, w, bias, a, b):
        return fused.linear(x, w, bias, fused.LowRank(x if shared else 2 * x, a, b, 0.7))

    def plain(x, w, bias, a, b):
        return x @ w.T + bias + 0.7 * (x if shared else 2 * x) @ a.T @ b.T

    assert_same_op(
        ours, plain, normal(0, (tokens, inputs), (outputs, inputs), outputs, (rank, inputs), (outputs, rank))
    )


@given(sizes, sizes)
def test_fused_norms_and_activations(tokens, width):
    x, y, w = normal(1, (tokens, width), (tokens, width), width)
    assert_same_op(lambda x, w: fused.norm(x, w, 0.01), lambda x, w: F.rms_norm(x, width, w, 0.01), [x, w])
    assert_same_op(
        lambda x, w, b: fused.norm(x, w, 0.01, True, b),
        lambda x, w, b: F.layer_norm(x, width, w, b, 0.01),
        [x + 3, w, y[0]],
    )
    for name, plain in {"silu": F.silu, "gelu": F.gelu, "gelu_tanh": lambda x: F.gelu(x, "tanh")}.items():
        assert_same_op(partial(fused.activate, name), plain, [2 * x])
        assert_same_op(partial(fused.activate, name), lambda a, b, plain=plain: plain(a) * b, [30 * x, y])


@given(sizes, strategies.integers(1, 3), strategies.integers(1, 40))
def test_fused_rope(tokens, heads, half):
    x, angles = normal(2, (tokens, heads * 2 * half), (tokens, half))
    cos, sin = np.cos(angles), np.sin(angles)

    def plain(x):
        a, b = x.reshape(tokens, heads, 2, half).permute(2, 1, 0, 3)
        return en.stack([a * cos - b * sin, b * cos + a * sin]).permute(2, 1, 0, 3).flatten(1)

    assert_same_op(lambda x: fused.rope(x, cos, sin), plain, [x])


@pytest.mark.parametrize(
    "lengths, size",
    [([1], 2), ([5, 0, 17, 1], 10), ([73, 6], 64), ([289], 34), ([300], 33), ([600, 288], 8), ([9], 1024)],
)
@pytest.mark.parametrize("window, causal", [(None, True), (5, True), (290, True), (None, False)])
def test_fused_attention(lengths, size, window, causal):
    offsets = np.cumsum([0, *lengths])

    def plain(*packed):
        parts = []
        for start, length in zip(offsets, lengths):
            if length:
                heads = [x[start : start + length].reshape(length, -1, size).transpose(0, 1) for x in packed]
                near = ~np.tri(length, k=-(window or length), dtype=bool)
                out = F.scaled_dot_product_attention(*heads, near, is_causal=causal, enable_gqa=True)
                parts.append(out.transpose(0, 1).flatten(1))
        return en.cat(parts)

    arrays = normal(3, *[(offsets[-1], heads * size) for heads in (6, 2, 2)])
    assert_same_op(lambda q, k, v: fused.attention(q, k, v, offsets, size, window, causal), plain, arrays)


@pytest.mark.parametrize("lengths", [[1, 7], [601, 0, 49]])
@pytest.mark.parametrize("window", [None, 3, 290])
def test_fused_attention_both_ways_with_a_bias(lengths, window):
    offsets = np.cumsum([0, *lengths])

    def plain(q, k, v, bias):
        parts = []
        for start, n in [pair for pair in zip(offsets, lengths) if pair[1]]:
            heads = [x[start : start + n].reshape(n, -1, 8).transpose(0, 1) for x in (q, k, v)]
            ahead = np.arange(n) - np.arange(n)[:, None]
            added = bias[:, 2 * start + n + ahead].masked_fill(abs(ahead) >= (window or n), -np.inf)
            parts.append(F.scaled_dot_product_attention(*heads, added).transpose(0, 1).flatten(1))
        return en.cat(parts)

    arrays = normal(3, *[(offsets[-1], 24)] * 3, (3, 2 * offsets[-1]))
    assert_same_op(
        lambda q, k, v, b: fused.attention(q, k, v, offsets, 8, window, False, bias=b), plain, arrays
    )


@pytest.mark.parametrize("causal", [True, False])
def test_fused_attention_with_dropout(causal):
    length, keys = 300, np.arange(300, dtype=np.uint64)

    def ours(q, k, v):
        with keyed(keys):
            return fused.attention(q, k, v, np.array([0, length]), 8, causal=causal, dropout=0.3)

    def plain(*packed):
        q, k, v = (x.reshape(length, 2, 8).transpose(0, 1) for x in packed)
        weights = en.where(np.tri(length) + (not causal), q @ k.transpose(1, 2) / 8**0.5, -np.inf).softmax(-1)
        with keyed(keys):
            return (F.dropout(weights.transpose(0, 1), 0.3).transpose(0, 1) @ v).transpose(0, 1).flatten(1)

    assert_same_op(ours, plain, normal(6, *[(length, 16)] * 3))


@pytest.mark.parametrize("tokens, vocabulary", [(1, 2), (7, 33), (250, 1001)])
def test_fused_head_and_loss(tokens, vocabulary, monkeypatch):
    monkeypatch.setattr(fused, "LOGITS_AT_ONCE", 1)
    labels = np.random.default_rng(0).integers(vocabulary, size=tokens)
    assert_same_op(
        lambda x, w: fused.linear_loss(x, w, fused.CrossEntropyScore(labels)),
        lambda x, w: F.cross_entropy(x @ w.T, labels, reduction="sum"),
        normal(4, (tokens, 21), (vocabulary, 21)),
    )


@pytest.mark.parametrize("trained", [True, False])
def test_the_head_can_go_backward_twice(trained):
    (x, w), labels, results = normal(4, (7, 21), (33, 21)), np.arange(7), []
    for loss in (
        lambda x, w: fused.linear_loss(x, w, fused.CrossEntropyScore(labels)),
        lambda x, w: F.cross_entropy(x @ w.T, labels, reduction="sum"),
    ):
        inputs = Tensor(x, requires_grad=True), Tensor(w, requires_grad=trained)
        out = loss(*inputs)
        for factor in 0.5, 0.0, 3.0:
            out.backward(np.float32(factor), retain_graph=True)
        results.append([t.grad for t in inputs if t.requires_grad])
    for ours, plain in zip(*results, strict=True):
        assert_close(ours, plain)


def test_a_frozen_weight_stays_as_stored():
    weight = nn.Parameter(encode(normal(5, (9, 20))[0], "bfloat16"), requires_grad=False)
    x = Tensor(np.ones((3, 20), np.float32), requires_grad=True)
    F.linear(x, weight).sum().backward()
    assert weight.storage.format == "bfloat16" and weight.grad is None
    assert_close(x.grad[0], weight.data.sum(0))


def test_a_graph_100000_deep_runs_and_is_freed():
    x = y = unused = Tensor(1.0, requires_grad=True, dtype=np.float64)
    for _ in range(100_000):
        y, unused = y + x, -unused
    y.backward()
    del unused
    assert x.grad.item() == 100_001


def test_backward_frees_what_it_used_without_the_collector():
    gc.disable()
    try:
        middle = Tensor([1.0, 2.0], requires_grad=True).exp()
        array, loss = weakref.ref(middle.data), (middle * middle).sum()
        del middle
        assert array() is not None
        loss.backward()
        assert array() is None
    finally:
        gc.enable()
    with pytest.raises(RuntimeError, match="retain_graph"):
        loss.backward()


def test_gradients_add_up_and_share_no_memory():
    x, y = Tensor([1.0], requires_grad=True), Tensor([1.0], requires_grad=True)
    (x + y).sum().backward()
    (3 * x).sum().backward()
    assert (x.grad.item(), y.grad.item()) == (4, 1)


def test_no_grad_records_nothing():
    x = Tensor([1.0], requires_grad=True)
    with en.no_grad():
        assert not (x * x).requires_grad
    assert (x * x).requires_grad


@pytest.mark.parametrize("slope, right", [(3, True), (2, False)])
def test_gradcheck_judges_a_users_op(slope, right):
    def cube(x):
        return en.record(x.data**3, [x], lambda g: (g * slope * x.data**2,))

    assert en.gradcheck(cube, Tensor([0.5, -2.0], requires_grad=True), raise_exception=False) is right


def test_extreme_logits_stay_finite():
    x = Tensor([[1e4, -1e4, 0.0]], requires_grad=True)
    loss = F.cross_entropy(x, [1]) + F.binary_cross_entropy_with_logits(x, [[0.0, 1, 1]]) + F.silu(x).sum()
    loss.backward()
    assert np.isfinite(loss.item()) and np.isfinite(x.grad.data).all()
