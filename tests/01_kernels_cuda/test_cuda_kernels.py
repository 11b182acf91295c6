"""Every CUDA kernel against the CPU's: in numba's simulator, and then on rows that are longer than a block of threads."""

import itertools
from types import SimpleNamespace

import numpy as np
import pytest

import gpus
from entrenar import kernels
from entrenar.autograd.tape import mixed_precision
from entrenar.kernels import Stored
from entrenar.kernels.cuda import arrays, packed_attention
from entrenar.kernels.packed_attention import ALL, MaskOptions
from support import assert_close

SHARES = {"float32": 1e-5, "tf32": 3e-3, "float16": 3e-3, "bfloat16": 3e-2, "auto": 3e-2}
QUANTIZED = "q4_0 q4_1 q5_0 q5_1 q8_0 q4_k q5_k q6_k nf4 nf4_single int2_tensor uint4_g5 int8_channel uint2_g32_scaled"


@pytest.fixture(params=["small", "large"])
def size(request):
    """An open GPU, and the size of the matrices to try on it."""
    small = request.param == "small"
    with gpus.opened(request.config.getoption("gpu"), gpus.in_simulator if small else gpus.as_one_thread):
        yield SimpleNamespace(small=small, shape=(3, 12) if small else (67, 4620))


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def agree(function, *inputs, share=1e-5, format="float32"):
    """`function` gives the same arrays on both devices, and leaves its inputs the same."""
    results = []
    for device, chosen in ("cpu", "float32"), ("cuda", format):
        own = [kernels.to_device(x if isinstance(x, Stored) else x.copy(), device) for x in inputs]
        with mixed_precision(chosen):
            made = function(*own)
        made = [x for x in (made if isinstance(made, tuple) else (made,)) if x is not None]
        assert all(kernels.device_of(x).startswith(device) for x in made)
        results.append([kernels.to_host(x) for x in (*made, *own) if not isinstance(x, Stored)])
    for theirs, ours in zip(*results, strict=True):
        assert_close(ours, theirs, share)


@pytest.mark.parametrize("centre", [False, True])
def test_norms(size, centre):
    x, dy, (w, b) = normal(*size.shape) + 1, normal(*size.shape, seed=1), normal(2, size.shape[1])
    agree(lambda x, w, b: kernels.norm(x[None], w, 0.1, centre, b if centre else None), x, w, b)
    agree(lambda dy, x, w: kernels.norm_backward(dy, x, w, 0.1, centre), dy, x, w)


def test_rope(size):
    cos, sin = normal(2, size.shape[0], 3)
    agree(lambda x: kernels.rotate(x, cos, sin, -1.0), normal(*size.shape))


@pytest.mark.parametrize("name, gated", [("silu", True), ("gelu_tanh", True), ("gelu", False)])
def test_activations(size, name, gated):
    x, up, dy = normal(3, *size.shape)
    x[0, :4] = 200, -200, 0, 9
    agree(lambda x, up: kernels.activate(name, x, up if gated else None) / (1 + abs(x)), x, up)
    agree(lambda dy, x, up: kernels.activate_backward(dy, name, x, up if gated else None)[0], dy, x, up)
    agree(lambda dy, x, up: kernels.activate_backward(dy, name, x.clip(-9, 9), up), dy, x, up)


def test_softmax_and_cross_entropy(size):
    logits, labels = 5 * normal(*size.shape) + 100, np.arange(size.shape[0]) * 11 % size.shape[1]
    logits[0, 1] = -np.inf
    agree(kernels.softmax, logits)
    agree(lambda x: kernels.cross_entropy(x, labels), logits)
    logits[1, 7] = np.nan
    losses = kernels.cross_entropy(kernels.to_device(logits, "cuda"), labels).get()
    assert np.flatnonzero(np.isnan(losses)).tolist() == [1]


@pytest.mark.parametrize("p", [0.3, 1.0])
def test_dropout_drops_what_the_cpu_does(size, p):
    keys = np.random.default_rng(0).integers(2**64, size=size.shape[0], dtype=np.uint64)
    agree(lambda x: kernels.dropout(x, keys, p), normal(*size.shape), share=1e-6)


def test_optimizers(size):
    w, g, *state = normal(5, size.shape[1] * 3)
    a, b, c = abs(state[0]) + 3, state[1] / 9, abs(state[2])
    none = np.empty(0, np.float32)
    agree(lambda w, g, v: kernels.sgd(w, g, v, 0.1, 0.2, 0.9, 0.8, True), w, g, a)
    agree(lambda w, g: kernels.sgd(w, g, none, 0.1, 0.2, 0.0, 1.0, False), w, g)
    agree(lambda *x: kernels.adam(*x, 0.1, 0.2, 0.9, 0.1, 0.3, 2.0, 0.01), w, g, b, a, 4 * c)
    agree(lambda *x: kernels.adam(*x, none, 0.1, 0.2, 0.9, 0.1, 0.3, 2.0, 0.01), w, g, b, a)
    agree(lambda *x: kernels.rmsprop(*x, 0.1, 0.2, 0.9, 0.1, 0.5, 0.01), w, g, a, b, c)
    agree(lambda *x: kernels.rmsprop(*x, none, none, 0.1, 0.2, 1.0, 1.0, 0.0, 0.01), w, g, a)
    agree(lambda x: kernels.shrink(x, 0.3), w)
    agree(lambda w, g, a: kernels.as_array(kernels.sum_of_squares(w, g[:0], a[::2])), w, g, a)


def test_an_embeddings_gradient(size):
    ids = (np.arange(size.shape[0]) % 2 * 3 + 1)[None]
    agree(lambda x: kernels.add_rows(x, ids, 6), normal(1, *size.shape))


@pytest.mark.parametrize("format", ["bfloat16", "float16"])
def test_sixteen_bits_round_as_on_the_cpu(size, format):
    every = np.arange(0, 2**16, 1 + 1012 * size.small, dtype=np.uint16)
    values = (stored := Stored.from_bytes(every.view(np.uint8), format, every.shape)).decoded()
    np.testing.assert_array_equal(kernels.to_device(stored, "cuda").decoded().get(), values)
    finite = np.sort(values[np.isfinite(values)])
    x = np.concatenate(
        [values, finite[1:] / 2 + finite[:-1] / 2, np.float32([65519, 65520, 3.4e38, 1e-30, -np.inf])]
    )
    ours = kernels.encode(kernels.to_device(x, "cuda"), format).get()
    assert ours.data.tobytes() == kernels.encode(x, format).data.tobytes()


@pytest.mark.parametrize("format", [*QUANTIZED.split(), *kernels.BYTES_PER_VALUE])
def test_decoding(size, format):
    width = {"q": 256 if "k" in format else 64}.get(format[0], 37) * (1 if size.small else 19)
    stored = kernels.encode(normal(size.shape[0], width), format)
    if format.endswith("scaled"):
        stored.data[0, -4 * width :] = normal(width).view(np.uint8)
    agree(lambda w: w.take(np.array([2] if size.small and width > 64 else [2, 0, 2])), stored, share=2e-7)
    if not size.small:
        agree(lambda w: w.decoded(), stored, share=2e-7)
        agree(
            lambda x, w: kernels.matmul(x, w, True, operands=kernels.arithmetic_for(x).forward),
            normal(9, width),
            stored,
            share=3e-2,
            format="auto",
        )


@pytest.mark.parametrize("format", SHARES)
def test_products(gpu, format):
    gpu.setattr(arrays, "use_tf32", format != "float32")
    sizes, flags = [(1, 7, 5), (5, 1, 1), (70, 131, 67), (3, 0, 2), (0, 3, 2)], [[False, True]] * 3
    for (m, k, n), held, transposed, strided, add in itertools.product(
        sizes, [None, "bfloat16", "float16"], *flags
    ):
        b = normal(n, k) if transposed else normal(k, n)

        def product(a, b, start, transposed=transposed, strided=strided, add=add):
            operands = kernels.arithmetic_for(a).forward if format == "auto" else None
            return kernels.matmul(
                a.T if strided else a[:, ::-1], b, transposed, 0.5, start if add else None, operands
            )

        inputs = (
            normal(k, m) if strided else normal(m, k),
            kernels.encode(b, held) if held else b,
            normal(m, n, seed=1),
        )
        agree(product, *inputs, share=SHARES[format], format=format.replace("tf32", "float32"))


def both_ways(offsets, width, mask_options):
    def attend(q, k, v, d_out):
        out, log_sums = kernels.attention(q, k, v, offsets, width, mask_options)
        return (
            out,
            log_sums,
            *kernels.attention_backward(d_out, q, k, v, out, log_sums, offsets, width, mask_options),
        )

    return attend


MASKS = {
    "causal": {},
    "sliding": {"window": 3},
    "two-way": {"ahead": ALL},
    "dropout": {"window": 4, "dropout": 0.3},
}


@pytest.mark.parametrize("mask_options", MASKS)
def test_attention(size, mask_options, monkeypatch):
    monkeypatch.setattr(packed_attention, "QUERIES", 4 if size.small else 512)
    monkeypatch.setattr(gpus.in_simulator, "__defaults__", ((2, 2),))
    offsets, heads, width = (
        ([0, 5], (2, 1, 1), 2) if size.small else ([0, 1, 1, 531, 568, 800, 1100], (6, 2, 2), 10)
    )
    offsets, tokens = np.array(offsets), offsets[-1]
    mask_options = MaskOptions(
        **MASKS[mask_options], keys=np.random.default_rng(0).integers(-(2**63), 2**63, size=tokens)
    )

    inputs = [normal(tokens, count * width, seed=i) for i, count in enumerate([*heads, heads[0]])]
    for format in (
        ["float32"] if size.small or not mask_options.dropout else ["float32", "float16", "bfloat16"]
    ):
        agree(both_ways(offsets, width, mask_options), *inputs, share=2 * SHARES[format], format=format)


@pytest.mark.parametrize("offsets, window", [([0, 0, 1], ALL), ([0, 2, 7], 9), ([0, 3, 533], ALL)])
def test_attention_with_more_keys_than_queries(gpu, offsets, window):
    inputs = normal(offsets[-1], 24), normal(600, 8), normal(600, 8, seed=1), normal(offsets[-1], 24, seed=1)
    agree(
        both_ways(np.array(offsets), 4, MaskOptions(window, key_offsets=np.array([0, 11, 600]))),
        *inputs,
        share=2e-5,
    )


def test_a_long_batch_holds_few_scores_at_once(gpu):
    offsets = 0, 8192, 8200, 12288, *range(12800, 32769, 512)
    stacks = packed_attention.plan((offsets, offsets), 15, ALL, 0)
    sizes = [len(stack.table) * 15 * stack.queries * stack.keys for stack in stacks]
    assert max(sizes) <= packed_attention.SCORES_AT_ONCE and len(stacks) < 25


@pytest.mark.parametrize(
    "call",
    [
        lambda x: kernels.matmul(x, x),
        lambda x: kernels.matmul(x, x, True, add_to=x[:, :2]),
        lambda x: kernels.norm(x, x[0, :3], 0.1),
        lambda x: kernels.activate("silu", x, x[:1]),
        lambda x: kernels.rotate(x, x[:1, :2], x[:1, :2]),
        lambda x: kernels.rotate(x, x[:, :3], x[:, :3]),
        lambda x: kernels.cross_entropy(x, np.array([0, 4])),
        lambda x: kernels.add_rows(x, np.array([0, 4]), 4),
        lambda x: kernels.encode(x, "bfloat16").take(np.array([2])),
        lambda x: kernels.attention(x, x, x, np.array([0, 3]), 2),
        lambda x: kernels.sgd(x, x, x[:1], 0.1, 0.0, 0.9, 1.0, False),
    ],
)
def test_what_would_read_out_of_bounds_is_refused(gpu, call):
    with pytest.raises((ValueError, IndexError)):
        call(kernels.to_device(normal(2, 4), "cuda"))


@pytest.mark.parametrize(
    "call",
    [
        lambda here, there: there + here,
        lambda here, there: here * there,
        lambda here, there: np.asarray(there),
        lambda here, there: np.concatenate([there, here]),
        lambda here, there: np.where(here > 0, there, 0),
        lambda here, there: there.__setitem__(..., here),
        lambda here, there: here.__setitem__(..., there),
        lambda here, there: np.multiply(there, 2, order="C"),
        lambda here, there: kernels.matmul(here, there),
        lambda here, there: kernels.matmul(there, kernels.encode(here, "bfloat16")),
        lambda here, there: kernels.norm(there, here[0], 0.1),
        lambda here, there: kernels.sgd(here, there, here, 0.1, 0.0, 0.9, 1.0, False),
    ],
)
def test_host_and_gpu_arrays_do_not_mix(gpu, call):
    with pytest.raises((TypeError, ValueError)):
        call(normal(3, 3), kernels.to_device(normal(3, 3), "cuda"))
