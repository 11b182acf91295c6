import copy

import numpy as np
import pytest

from entrenar import InputError, Tensor, optim

OPTIMIZERS = {
    "momentum": lambda p: optim.SGD(p, 5e-4, momentum=0.95),
    "nesterov": lambda p: optim.SGD(p, 5e-4, momentum=0.95, nesterov=True),
    "adam": lambda p: optim.Adam(p, 0.1),
    "adamw": lambda p: optim.AdamW(p, 0.1, weight_decay=1e-4),
    "rmsprop": lambda p: optim.RMSprop(p, 0.01, momentum=0.9),
    "adagrad": lambda p: optim.Adagrad(p, 2.0),
    "lamb": lambda p: optim.LAMB(p, 0.02, weight_decay=0),
}


def rosenbrock(x):
    return (1 - x[0]) ** 2 + 100 * (x[1] - x[0] ** 2) ** 2


def narrow_valley(x):
    return ((x - 1) ** 2 * np.array([1.0, 1000.0])).sum()


def descend(optimizer, x, function, steps, scheduler=None):
    for _ in range(steps):
        optimizer.zero_grad()
        function(x).backward()
        optimizer.step()
        if scheduler:
            scheduler.step()


@pytest.mark.parametrize("function", [rosenbrock, narrow_valley])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_converges(name, function):
    x, steps = Tensor([-1.2, 0.5], requires_grad=True), 12000 if name == "adagrad" else 4000
    optimizer = OPTIMIZERS[name]([x])
    descend(optimizer, x, function, steps, optim.CosineAnnealingLR(optimizer, steps))
    np.testing.assert_allclose(x, 1, atol=0.02)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_saved_state_continues_exactly(name):
    x = Tensor([-1.2, 0.5], requires_grad=True)
    descend(first := OPTIMIZERS[name]([x]), x, rosenbrock, 3)
    second = OPTIMIZERS[name]([y := copy.deepcopy(x)])
    second.load_state_dict(first.state_dict())
    descend(first, x, rosenbrock, 3)
    descend(second, y, rosenbrock, 3)
    assert x.tolist() == y.tolist()


def test_lamb_follows_the_paper():
    rng = np.random.default_rng(0)
    w, m, v = rng.normal(size=50), 0, 0
    optimizer = optim.LAMB([x := Tensor(w, requires_grad=True, dtype=np.float32)], 0.1, weight_decay=0.3)
    for t, g in enumerate(rng.normal(size=(5, 50)), 1):
        m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g * g
        direction = m / (1 - 0.9**t) / (np.sqrt(v / (1 - 0.999**t)) + 1e-6) + 0.3 * w
        w = w - 0.1 * np.linalg.norm(w) / np.linalg.norm(direction) * direction
        x.grad = Tensor(g)
        optimizer.step()
    np.testing.assert_allclose(x, w, atol=1e-5)


@pytest.mark.parametrize(
    "make, message",
    [
        (lambda x: optim.SGD([]), "list of parameters"),
        (lambda x: optim.SGD([x, x]), "twice"),
        (lambda x: optim.SGD([x], lr=-1), "lr must be"),
        (lambda x: optim.SGD([x], nesterov=True), "momentum"),
        (lambda x: optim.Adam([{"params": [x], "beta": 1}]), "Did you mean 'betas'"),
        (lambda x: optim.SGD([("name", x)]), "list of parameters"),
        (lambda x: optim.Adam([x]).load_state_dict(optim.SGD([x]).state_dict()), "same kind"),
        (lambda x: optim.StepLR(optim.SGD([x]), 0), "step_size must be a number above 0"),
        (lambda x: optim.ExponentialLR(optim.SGD([x]), -0.9), "gamma must be"),
        (lambda x: optim.OneCycleLR(optim.SGD([x]), [0.1], 9), "max_lr must be a number"),
        (lambda x: optim.ReduceLROnPlateau(optim.SGD([x]), "minimum"), "'min' or 'max'"),
    ],
)
def test_bad_settings(make, message):
    with pytest.raises(InputError, match=message):
        make(Tensor([1.0], requires_grad=True))


def test_a_group_that_is_added_later_follows_the_schedule():
    optimizer = optim.SGD([Tensor(0.0, requires_grad=True)], lr=1.0)
    schedule = optim.ExponentialLR(optimizer, 0.5)
    optimizer.add_param_group({"params": Tensor(0.0, requires_grad=True), "lr": 4.0})
    schedule.step()
    assert schedule.get_last_lr() == [0.5, 2]
