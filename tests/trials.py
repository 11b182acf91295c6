"""Trials that run alike under entrenar and PyTorch.

tests/peers compares every number. For the tests that have no torch, trials.json holds a digest of PyTorch's results:
`.venv-peers/bin/python tests/trials.py` writes it.
"""

import json
from functools import partial
from pathlib import Path

import numpy as np

import entrenar as en
from operations import CASES, draw_inputs

RECORD = Path(__file__).with_suffix(".json")


def operation(library, name, seed):
    """The value, and each input's gradient."""
    (shapes, function), make = CASES[name], en.Tensor if library is en else library.tensor
    inputs = [make(x, requires_grad=True) for x in draw_inputs(shapes, seed)]
    out = function(library, library.nn.functional, *inputs)
    out.backward(make(np.random.default_rng(0).normal(size=out.shape)))
    return [out.detach().numpy(), *(x.grad.numpy() for x in inputs)]


def trajectory(library, name, options, dtype=np.float64, schedule=None, clip=None):
    """Two groups of weights under the same random gradients."""
    rng, make = np.random.default_rng(0), en.Tensor if library is en else library.tensor
    weights = [make(rng.normal(size=shape).astype(dtype), requires_grad=True) for shape in [(3, 3001), (5,)]]
    groups = [{"params": weights[:1]}, {"params": weights[1:], "lr": 0.03}]
    optimizer, seen = getattr(library.optim, name)(groups, **options), []
    scheduler = schedule and schedule(en.optim if library is en else library.optim.lr_scheduler, optimizer)
    for _ in range(20):
        for weight in weights:
            weight.grad = make(rng.normal(size=weight.shape).astype(dtype))
        if clip:
            clip(en.optim if library is en else library.nn.utils, weights)
        optimizer.step()
        seen.append(np.concatenate([weight.detach().numpy().ravel() for weight in weights]))
        if scheduler:
            scheduler.step(*[rng.random()] * ("Plateau" in type(scheduler).__name__))
    return np.array(seen)


OPTIMIZERS = {
    **{name: (name, {}) for name in ("SGD", "Adam", "AdamW", "RMSprop", "Adagrad")},
    "SGD damped": ("SGD", {"momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1}),
    "SGD nesterov": ("SGD", {"momentum": 0.9, "nesterov": True}),
    "Adam options": ("Adam", {"betas": (0.8, 0.7), "eps": 0.01, "weight_decay": 0.1, "amsgrad": True}),
    "AdamW options": ("AdamW", {"betas": (0.8, 0.7), "weight_decay": 0.3, "amsgrad": True}),
    "RMSprop options": (
        "RMSprop",
        {"alpha": 0.9, "eps": 0.01, "momentum": 0.5, "centered": True, "weight_decay": 0.1},
    ),
    "Adagrad options": ("Adagrad", {"eps": 0.01, "weight_decay": 0.1}),
}
SCHEDULES = {
    "constant": lambda s, o: s.ConstantLR(o),
    "linear": lambda s, o: s.LinearLR(o),
    "linear down": lambda s, o: s.LinearLR(o, 1.0, 0.1, 15),
    "cosine": lambda s, o: s.CosineAnnealingLR(o, 20, 1e-4),
    "cosine to 0": lambda s, o: s.CosineAnnealingLR(o, 20),
    "step": lambda s, o: s.StepLR(o, 3, 0.5),
    "step by tenths": lambda s, o: s.StepLR(o, 7),
    "exponential": lambda s, o: s.ExponentialLR(o, 0.9),
    "one cycle": lambda s, o: s.OneCycleLR(o, 0.1, 21),
    "one cycle linear": lambda s, o: s.OneCycleLR(
        o, 0.1, 21, pct_start=0.5, anneal_strategy="linear", div_factor=3
    ),
    "plateau": lambda s, o: s.ReduceLROnPlateau(o),
    "plateau cooling": lambda s, o: s.ReduceLROnPlateau(o, factor=0.5, patience=1, cooldown=2, min_lr=4e-4),
    "plateau relative": lambda s, o: s.ReduceLROnPlateau(o, patience=2, threshold=0.6),
    "plateau rising": lambda s, o: s.ReduceLROnPlateau(o, "max", 0.5, 2, 0.1, "abs"),
}
STEERING = {name: {"schedule": schedule} for name, schedule in SCHEDULES.items()} | {
    "clip by norm": {"clip": lambda u, weights: u.clip_grad_norm_(weights, 95.0)},
    "clip by value": {"clip": lambda u, weights: u.clip_grad_value_(weights, 0.5)},
}
TRIALS = {
    **{
        name: lambda L, name=name: [x for seed in range(3) for x in operation(L, name, seed)]
        for name in CASES
    },
    **{key: partial(trajectory, name=name, options=options) for key, (name, options) in OPTIMIZERS.items()},
    **{key: partial(trajectory, name="AdamW", options={}, **extra) for key, extra in STEERING.items()},
}


def digest(arrays):
    """One number that depends on every value and every shape."""
    values = np.concatenate([np.append(x, x.shape) for x in arrays])
    return float(values @ np.cos(np.arange(len(values))))


if __name__ == "__main__":
    import torch

    RECORD.write_text(
        json.dumps({name: digest(trial(torch)) for name, trial in TRIALS.items()}, indent=0) + "\n"
    )
