import numpy as np
import pytest
import torch
from sklearn import metrics as sk

import entrenar as en
from entrenar import evaluation, kernels, optim
from operations import CASES, draw_inputs


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients(name, seed):
    shapes, function = CASES[name]
    results = []
    for library, make in (en, en.Tensor), (torch, torch.tensor):
        inputs = [make(x, requires_grad=True) for x in draw_inputs(shapes, seed)]
        out = function(library, library.nn.functional, *inputs)
        out.backward(make(np.random.default_rng(0).normal(size=out.shape)))
        results.append([out.detach().numpy(), *(x.grad.numpy() for x in inputs)])
    for ours, theirs in zip(*results):
        np.testing.assert_allclose(ours, theirs, rtol=1e-7, atol=1e-9, strict=True)


def test_bfloat16_rounds_as_torch_does():
    values = np.random.default_rng(0).integers(2**32, size=10**6, dtype=np.uint32)
    values[::2] &= 0xFFFF8000  # ties
    expected = torch.tensor(values.view(np.float32)).bfloat16().float()
    np.testing.assert_array_equal(kernels.encode(values.view(np.float32), "bfloat16").decoded(), expected)


def trajectory(library, name, options, dtype=np.float32, schedule=None, clip=None):
    """Two groups of weights under the same random gradients."""
    rng, make = np.random.default_rng(0), en.Tensor if library is en else torch.tensor
    weights = [make(rng.normal(size=shape).astype(dtype), requires_grad=True) for shape in [(3, 3001), (5,)]]
    groups = [{"params": weights[:1]}, {"params": weights[1:], "lr": 0.03}]
    optimizer, seen = getattr(library.optim, name)(groups, **options), []
    scheduler = schedule and schedule(optim if library is en else torch.optim.lr_scheduler, optimizer)
    for _ in range(20):
        for weight in weights:
            weight.grad = make(rng.normal(size=weight.shape).astype(dtype))
        if clip:
            clip(optim if library is en else torch.nn.utils, weights)
        optimizer.step()
        seen.append(np.concatenate([weight.detach().numpy().ravel() for weight in weights]))
        if scheduler:
            scheduler.step(*[rng.random()] * ("Plateau" in type(scheduler).__name__))
    return np.array(seen)


@pytest.mark.parametrize("dtype, tolerance", [(np.float32, 5e-6), (np.float64, 1e-12)])
@pytest.mark.parametrize(
    "name, options",
    [
        *[(name, {}) for name in ("SGD", "Adam", "AdamW", "RMSprop", "Adagrad")],
        ("SGD", {"momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1}),
        ("SGD", {"momentum": 0.9, "nesterov": True}),
        ("Adam", {"betas": (0.8, 0.7), "eps": 0.01, "weight_decay": 0.1, "amsgrad": True}),
        ("AdamW", {"betas": (0.8, 0.7), "weight_decay": 0.3, "amsgrad": True}),
        ("RMSprop", {"alpha": 0.9, "eps": 0.01, "momentum": 0.5, "centered": True, "weight_decay": 0.1}),
        ("Adagrad", {"eps": 0.01, "weight_decay": 0.1}),
    ],
)
def test_optimizers_step_for_step(name, options, dtype, tolerance):
    ours, theirs = (trajectory(library, name, options, dtype) for library in (en, torch))
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance)


@pytest.mark.parametrize(
    "extra",
    [
        {"schedule": lambda s, o: s.ConstantLR(o)},
        {"schedule": lambda s, o: s.LinearLR(o)},
        {"schedule": lambda s, o: s.LinearLR(o, 1.0, 0.1, 15)},
        {"schedule": lambda s, o: s.CosineAnnealingLR(o, 20, 1e-4)},
        {"schedule": lambda s, o: s.StepLR(o, 3, 0.5)},
        {"schedule": lambda s, o: s.ExponentialLR(o, 0.9)},
        {"schedule": lambda s, o: s.OneCycleLR(o, 0.1, 21)},
        {
            "schedule": lambda s, o: s.OneCycleLR(
                o, 0.1, 21, pct_start=0.5, anneal_strategy="linear", div_factor=3
            )
        },
        {"schedule": lambda s, o: s.ReduceLROnPlateau(o, factor=0.5, patience=1, cooldown=2, min_lr=4e-4)},
        {"schedule": lambda s, o: s.ReduceLROnPlateau(o, "max", 0.5, 2, 0.1, "abs")},
        {"clip": lambda u, weights: u.clip_grad_norm_(weights, 95.0)},
        {"clip": lambda u, weights: u.clip_grad_value_(weights, 0.5)},
    ],
)
def test_schedules_and_clipping(extra):
    ours, theirs = (trajectory(library, "AdamW", {}, np.float64, **extra) for library in (en, torch))
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-12)


@pytest.mark.parametrize("classes", [2, 5])
def test_classification_metrics_are_scikit_learns(classes):
    rng = np.random.default_rng(classes)
    labels = rng.integers(classes, size=300)
    logits = (rng.normal(size=(300, classes)) + np.eye(classes)[labels]).round(0 if classes == 2 else 6)
    logits[:, 4:] -= 9  # a class that is never chosen
    chosen, p = logits.argmax(1), torch.tensor(logits - logits.max(1, keepdims=True)).softmax(1).numpy()
    options = {"average": "binary" if classes == 2 else "macro", "zero_division": 0}
    for name in "precision", "recall", "f1":
        expected = getattr(sk, f"{name}_score")(labels, chosen, **options)
        assert getattr(evaluation, name)(labels, logits) == pytest.approx(expected)
    assert evaluation.accuracy(labels, logits) == pytest.approx(sk.accuracy_score(labels, chosen))
    area = sk.roc_auc_score(labels, p[:, 1] if classes == 2 else p, multi_class="ovr")
    assert evaluation.auc(labels, logits) == pytest.approx(area)


@pytest.mark.parametrize("spread", [3.0, 0.0])
def test_regression_metrics_are_scikit_learns(spread):
    rng = np.random.default_rng(0)
    labels = rng.normal(10, spread, 100)
    outputs = labels + rng.normal(size=100)
    assert evaluation.mae(labels, outputs) == pytest.approx(sk.mean_absolute_error(labels, outputs))
    assert evaluation.rmse(labels, outputs) == pytest.approx(sk.root_mean_squared_error(labels, outputs))
    assert evaluation.r2(labels, outputs) == pytest.approx(sk.r2_score(labels, outputs))
