"""Every op, written so that it runs on our tensors and on PyTorch's: `L` is the library, and `F` its functions.

Each case has the shapes of its inputs, as letters that stand for sizes, and a function of those inputs.
"""

import numpy as np


def whole(L, values):
    return getattr(L, "tensor", np.array)(np.array(values))


def classes(L, x):
    return whole(L, np.arange(len(x)) * 3 % x.shape[1])


def attend(F, q, k, v, **options):
    return F.scaled_dot_product_attention(q, k, v, **options)


CASES = {
    "add": ("a1c bc", lambda L, F, x, y: 2 + x + y),
    "subtract": ("ab a1", lambda L, F, x, y: 1 - x - (-y)),
    "multiply": ("abc c", lambda L, F, x, y: 3 * x * y * x),
    "divide": ("ab b", lambda L, F, x, y: x / (y * y + 1) + 2 / (x.abs() + 1)),
    "power": ("ab b", lambda L, F, x, y: (x.abs() + 0.5) ** y + x**3 + 2**y),
    "matmul": ("ab bc", lambda L, F, x, y: x @ y),
    "matmul batched": ("a1bc dca", lambda L, F, x, y: x @ y),
    "matmul stack": ("abc cd", lambda L, F, x, y: x @ y),
    "matmul vectors": ("a ab b", lambda L, F, x, y, z: (x @ y) * (x @ (y @ z))),
    "slice": ("abc", lambda L, F, x: x[::2, None, ..., -1]),
    "repeated index": ("ab", lambda L, F, x: x[[0, -1, 0, 0]]),
    "mask": ("ab", lambda L, F, x: x[x > 0]),
    "gather": ("ab", lambda L, F, x: x.gather(1, classes(L, x)[:, None])),
    "where": ("ab b", lambda L, F, x, y: L.where(x > 0, x, y) + x.masked_fill(x < 0, 2.0)),
    "sum": ("abc", lambda L, F, x: x.sum((0, 2)) + x.sum() + x.sum(-1, keepdim=True)),
    "mean": ("abc", lambda L, F, x: x.mean(1) + x.mean()),
    "var and std": ("a3", lambda L, F, x: x.var(1) + x.std(1, correction=0) + x.std()),
    "max and min": ("ab", lambda L, F, x: x.max(1).values + x.min(1).values * x.max() + x.min()),
    "amax and amin": ("abc", lambda L, F, x: x.amax((0, 1)) + x.amin(0)),
    "reshape": ("abc", lambda L, F, x: x.reshape(-1, x.shape[0]).flatten().unsqueeze(0).squeeze(0)),
    "permute": ("abc", lambda L, F, x: x.permute(2, 0, 1).transpose(0, 1)[0].T),
    "expand": ("a1", lambda L, F, x: x.expand(2, -1, 3).clone()),
    "cat and stack": ("ab ac", lambda L, F, x, y: L.stack([L.cat([x, y], 1), L.cat([y, x], -1)], 1)),
    "clamp": ("ab", lambda L, F, x: x.clamp(-0.3, 0.6)),
    "log and sqrt": ("ab", lambda L, F, x: (x * x + 0.1).log() + (x.abs() + 0.1).sqrt()),
    **{
        name: ("ab", lambda L, F, x, name=name: getattr(x, name)())
        for name in ["exp", "sin", "cos", "tanh", "sigmoid", "erf", "abs", "relu"]
    },
    "gelu": ("ab", lambda L, F, x: F.gelu(x)),
    "gelu by tanh": ("ab", lambda L, F, x: F.gelu(x, approximate="tanh")),
    "silu": ("ab", lambda L, F, x: F.silu(x)),
    "softmax": ("abc", lambda L, F, x: F.softmax(x, 1)),
    "log_softmax": ("abc", lambda L, F, x: F.log_softmax(x, 0)),
    "layer_norm": ("ab3 3 3", lambda L, F, x, w, b: F.layer_norm(x, (3,), w, b)),
    "rms_norm": ("abc bc", lambda L, F, x, w: F.rms_norm(x, tuple(w.shape), w, 1e-3)),
    "linear": ("abc dc d", lambda L, F, x, w, b: F.linear(x, w, b)),
    "embedding": ("3a", lambda L, F, w: F.embedding(whole(L, [[2, 0], [2, 2]]), w)),
    "attention": ("2abc 2adc 2ad3", lambda L, F, *x: attend(F, *x)),
    "attention causal": ("6ab 2ab 2ab", lambda L, F, *x: attend(F, *x, is_causal=True, enable_gqa=True)),
    "attention biased": (
        "2ab 2cb 2cb ac",
        lambda L, F, q, k, v, m: attend(F, q, k, v, attn_mask=m, scale=0.7),
    ),
    "cross_entropy": ("ab", lambda L, F, x: F.cross_entropy(x, classes(L, x))),
    "cross_entropy options": (
        "43",
        lambda L, F, x: F.cross_entropy(
            x, whole(L, [2, -100, 0, 2]), whole(L, [1.0, 2.0, 0.5]), label_smoothing=0.1
        ),
    ),
    "cross_entropy soft": ("ab ab", lambda L, F, x, y: F.cross_entropy(x, y.softmax(1), reduction="sum")),
    "mse": ("ab ab", lambda L, F, x, y: F.mse_loss(x, y)),
    "l1": ("ab ab", lambda L, F, x, y: F.l1_loss(x, y, reduction="sum")),
    "huber": ("ab ab", lambda L, F, x, y: F.huber_loss(x, y, reduction="none", delta=0.7)),
    "bce": ("ab ab", lambda L, F, x, y: F.binary_cross_entropy(x.sigmoid(), y.sigmoid())),
    "bce with logits": ("ab ab", lambda L, F, x, y: F.binary_cross_entropy_with_logits(x, y.sigmoid())),
}


def draw_inputs(shapes, seed):
    rng = np.random.default_rng(seed)
    sizes = dict(zip("abcd", rng.integers(1, 5, 4)))
    return [rng.normal(size=[sizes.get(c) or int(c) for c in shape]) for shape in shapes.split()]
