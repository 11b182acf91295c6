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


def assigned(L, F, x, y):
    out = x + 1
    out[0], out[2, 0] = y, 4.0
    out[1:] += y * y
    out[x > 1] = x[0, 0]
    out *= 3
    return out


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
    "clamp by tensors": ("abc c b1", lambda L, F, x, y, z: x.clamp(y, z) + x.clamp(min=z) * x.clamp(None, y)),
    "cumsum": ("abc", lambda L, F, x: x.cumsum(1) * L.cumsum(x, -1)),
    "logsumexp": ("abc", lambda L, F, x: x.logsumexp((0, 2), True) + L.logsumexp(100 * x, -1)[..., None]),
    "assignment": ("3a 1a", assigned),
    "logsigmoid": ("ab", lambda L, F, x: F.logsigmoid(5 * x)),
    "softplus": ("ab", lambda L, F, x: F.softplus(x) + F.softplus(x, beta=3, threshold=2)),
    "normalize": ("a3", lambda L, F, x: F.normalize(x) + F.normalize(x, 1.5, 0) * F.normalize(x, np.inf, -1)),
    "cosine_similarity": ("a3b 3b", lambda L, F, x, y: F.cosine_similarity(x, y)),
    "kl_div": ("a3 a3", lambda L, F, x, y: F.kl_div(x, y.softmax(1), reduction="batchmean")),
    "kl_div of logs": ("ab b", lambda L, F, x, y: F.kl_div(x, y, reduction="none", log_target=True)),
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


def tensor(L, values, requires_grad=False):
    return getattr(L, "tensor", L.Tensor)(np.array(values, np.float32), requires_grad=requires_grad)


def descent(L, F, x):
    """Steps written by hand, through each way to reach a leaf's memory."""
    weights, speeds = [tensor(L, [[1, 2], [3, 4]], True)], [L.zeros(2, 2)]
    for _ in range(2):
        (weights[0] ** 2).sum().backward()
        with L.no_grad():
            for p, v in zip(weights, speeds):
                v *= 0.5
                v += p.grad
                p -= 0.1 * v
                p /= 2
                p **= 2
                p[0] -= 1
                p[1, p[1] > 1] = 3
                for row in p.T:
                    row *= 1.5
                p.grad[0, 0].zero_()
        p.data -= 0.01 * p.grad
        p.data += 0.01 * p.grad.data
        p.detach()[1].copy_(p[0].detach() + 1)
    return x * weights[0].detach() + speeds[0]


def running_total(L, F, x):
    total, count = L.zeros(()), L.arange(1, 3)
    for row in x:
        hidden = 2 * row
        hidden += 1
        total += (hidden.sin() * count.float()).sum()
        count += 1
    return total


ROWS = np.array([[0.0, 1.0, -1.0], [0.1, 0.1, 0.1], [30.0, -200.0, 17.5]])
LONG = np.full((300_000, 2), [0.1, 1000.1])
EDGES = {  # float32 values for `x`, and a function of it
    "descent": ([[1, 2], [3, 4]], descent),
    "running total": ([[1, 2], [3, 4]], running_total),
    "std of equal values": (ROWS, lambda L, F, x: x.std(1) + x[1].std() + x.var(1, correction=0)),
    "clamp on its bounds": (ROWS, lambda L, F, x: x.clamp(0, 1) + x.clamp(1, 0) + x.clamp(min=x[0])),
    "whole numbers": (ROWS, lambda L, F, x: L.cat([x[(L.arange(-3, 3).clamp(min=-1).abs() - 1).relu(), 0], L.arange(2)])),
    "long mean": (LONG, lambda L, F, x: x.mean(0) + x.T.sum(1) / 1e5),
    "long var": (LONG * np.arange(300_000)[:, None] % 7, lambda L, F, x: x.var(0)),
    "long cumsum": (LONG, lambda L, F, x: x.cumsum(0)[-1]),
    "long broadcast": ([1, 2], lambda L, F, x: (x * tensor(L, LONG)).mean()),
    "saturated sigmoid": (ROWS, lambda L, F, x: F.binary_cross_entropy(x.sigmoid(), L.zeros(3, 3))),
    "softplus far out": (ROWS, lambda L, F, x: F.softplus(x) + F.logsigmoid(x)),
    "logsumexp of masked scores": ([[-np.inf, 1, 2], [1e3, 1e3, -1e3]], lambda L, F, x: x.logsumexp(1)),
    "a vector of zeros": ([[0, 0], [3, 4]], lambda L, F, x: F.normalize(x, eps=0.5) + F.normalize(x, 0.5, eps=0.5)),
    "kl_div from a certain target": (ROWS, lambda L, F, x: F.kl_div(x, tensor(L, np.eye(3)), reduction="sum")),
    "new tensors": (2.0, lambda L, F, x: x.sum(0) * L.ones((2, 1)) * L.arange(1, 0, -0.3) + L.randn(2, 4) * 0),
}  # fmt: skip


def edge(L, name):
    """The value, and the gradient."""
    values, function = EDGES[name]
    out = function(L, L.nn.functional, x := tensor(L, values, True))
    out.sum().backward()
    return out.detach().numpy(), x.grad.numpy()


def draw_inputs(shapes, seed):
    rng = np.random.default_rng(seed)
    sizes = dict(zip("abcd", rng.integers(1, 5, 4)))
    return [rng.normal(size=[sizes.get(c) or int(c) for c in shape]) for shape in shapes.split()]
