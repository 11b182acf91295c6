"""Single operations and a small network, beside eager PyTorch. Both sides' results must agree."""

import time
from statistics import median

import numpy as np
import torch

import entrenar as en

RNG = np.random.default_rng(0)


def normal(*shape):
    return RNG.standard_normal(shape, np.float32)


def in_turns(calls, rounds=7, seconds=0.1):
    """The time of a call to each: its median within a turn, and then the median, least and most over the turns."""
    turns = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            time.sleep(0.05)  # so that the other's threads stop spinning
            call()
            marks = [time.perf_counter()]
            while marks[-1] < marks[0] + seconds:
                call()
                marks.append(time.perf_counter())
            turns[name].append(np.median(np.diff(marks)))
    return {
        name: {"seconds": median(times), "least": min(times), "most": max(times)}
        for name, times in turns.items()
    }


def side_by_side(make):
    """`make(library, tensor)` returns a step, whose results are compared before it is timed."""
    steps = {"entrenar": make(en, en.Tensor), "torch": make(torch, torch.tensor)}
    for _ in range(3):
        np.testing.assert_allclose(
            *(step().detach().numpy() for step in steps.values()), rtol=1e-3, atol=1e-5
        )
    found = in_turns(steps)
    return {
        "contenders": found,
        "seconds": found["entrenar"]["seconds"],
        "speed": found["torch"]["seconds"] / found["entrenar"]["seconds"],
    }


def fused(library):
    return {"fused": True} if library is torch else {}


def mlp(_):
    """A step of 20 → 64 → 64 → 3 on 32 rows, with ReLU, cross-entropy and AdamW."""
    x, y, start = normal(32, 20), RNG.integers(3, size=32), {}

    def make(library, tensor):
        nn = library.nn
        model = nn.Sequential(nn.Linear(20, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 3))
        model.load_state_dict(
            {name: tensor(start.setdefault(name, p.numpy().copy())) for name, p in model.state_dict().items()}
        )
        optimizer, inputs, labels = (
            library.optim.AdamW(model.parameters(), **fused(library)),
            tensor(x),
            tensor(y),
        )

        def step():
            optimizer.zero_grad()
            (loss := nn.functional.cross_entropy(model(inputs), labels)).backward()
            optimizer.step()
            return loss

        return step

    return side_by_side(make)


def adamw(_):
    values, gradient = normal(1000, 1000), normal(1000, 1000)

    def make(library, tensor):
        weight = tensor(values, requires_grad=True)
        weight.grad, optimizer = tensor(gradient), library.optim.AdamW([weight], **fused(library))
        return lambda: optimizer.step() or weight

    return side_by_side(make)


def both_ways(function, *shapes):
    """Time a function and its backward pass, in both libraries."""
    arrays, calls, gradients = [normal(*shape) for shape in shapes], {}, []
    for name, tensor in {"entrenar": en.Tensor, "torch": torch.tensor}.items():
        inputs = [tensor(array, requires_grad=True) for array in arrays]
        out, seed = function(*inputs), tensor(arrays[0])

        def backward(inputs=inputs, out=out, seed=seed):
            for x in inputs:
                x.grad = None
            out.backward(seed, retain_graph=True)

        backward()
        gradients.append(inputs[0].grad.numpy())
        calls |= {f"{name} forward": lambda inputs=inputs: function(*inputs), f"{name} backward": backward}
    np.testing.assert_allclose(*gradients, atol=1e-4 * abs(gradients[1]).max())
    found = in_turns(calls)
    return {
        "contenders": found,
        "speed": found["torch forward"]["seconds"] / found["entrenar forward"]["seconds"],
        "backward": found["entrenar backward"]["seconds"] / found["entrenar forward"]["seconds"],
    }


def softmax(_):
    return both_ways(lambda x: x.softmax(-1), (10_000,))


def matmul(_):
    return both_ways(lambda a, b: a @ b, (512, 512), (512, 512))
