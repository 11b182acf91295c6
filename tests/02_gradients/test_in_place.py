"""Changing a tensor in place, and sums and corners that float32 makes hard."""

import operator

import numpy as np
import pytest

import entrenar as en
from entrenar import Tensor, nn
from entrenar.kernels import encode
from operations import EDGES, edge
from support import tiny_model

F = nn.functional
OPERATORS = [operator.iadd, operator.isub, operator.imul, operator.itruediv, operator.ipow]
STALE = pytest.raises(RuntimeError, match="modified by an inplace operation")


def leaf(device="cpu"):
    return en.arange(1.0, 4, device=device, requires_grad=True)


@pytest.mark.parametrize("change", OPERATORS)
def test_a_leaf_changes_under_no_grad_and_only_there(change, device):
    p = leaf(device)
    with en.no_grad():
        view = p[1:]
        assert change(p, en.ones(3, device=device) * 2) is p and p.requires_grad
    expected = change(np.float32([1, 2, 3]), 2).tolist()
    assert p.tolist() == expected and view.tolist() == expected[1:]
    for target in p, p[:2].reshape(-1, 1):
        with pytest.raises(RuntimeError, match="leaf tensor"):
            change(target, 2)
    with pytest.raises(RuntimeError, match="leaf tensor"):
        p[0] = 1


def test_items_and_data_can_be_assigned(device):
    p = leaf(device)
    (p * p).sum().backward()
    p.data -= 0.5 * p.grad
    with en.no_grad():
        p[0], p[Tensor([2])] = 5, np.array([7.0])
        p[p > 6] += 1
        p.grad.zero_()
    p.sum().backward()
    assert p.tolist() == [5, 0, 8] and p.grad.tolist() == [1, 1, 1] and not isinstance(p.data, Tensor)


def test_a_stored_weight_changes_too():
    weight = nn.Parameter(encode(np.ones((2, 2)), "bfloat16"), requires_grad=False)
    weight[0] += 1
    weight *= 2
    assert F.linear([[1.0, 0.0]], weight).tolist() == [[4, 2]]


def test_what_is_recorded_keeps_its_old_value():
    p, total, states = leaf(), en.zeros(()), []
    h = p * 1
    for _ in range(2):
        states.append(h)
        h += h * h
        total += h.sum()
    total.backward()
    assert states[0].tolist() == [1, 2, 3] and p.grad.tolist() == [18, 70, 182]


def test_a_result_that_does_not_fit_is_a_new_tensor():
    count, row, spread = en.arange(2), en.ones(2), en.ones(1).expand(2)
    count /= 2
    row += en.ones(2, 1)
    spread += en.arange(2)
    assert (count.tolist(), row.shape, spread.tolist()) == ([0, 0.5], (2, 2), [1, 2])
    with en.no_grad(), pytest.raises(ValueError):
        operator.iadd(leaf(), row[:, :1])


def test_an_assignment_that_would_lose_its_gradient_is_refused():
    out = en.zeros(2, 3)
    with pytest.raises(RuntimeError, match=r"write x\[i, j\]"):
        out[0][:] = leaf()
    out = (leaf() * 2).reshape(1, 3)  # a view of a tensor that nobody else holds
    out[0, 0] = 0
    assert out.tolist() == [[0, 4, 6]]


CHANGES = {
    "operator": lambda p: operator.isub(p, 1),
    "item": lambda p: operator.setitem(p, 0, 0),
    "view": lambda p: p.T[0].zero_(),
    "detached": lambda p: p.detach().zero_(),
    "data": lambda p: setattr(p, "data", p.data * 2),
    "step": lambda p: (setattr(p, "grad", en.ones(3)), en.optim.SGD([p]).step()),
}
READERS = {
    "product": lambda p: p * p,
    "function": lambda p: p.log(),
    "view": lambda p: p[None] @ p[:, None],
    "norm": lambda p: en.autograd.fused.norm(en.ones(2, 3), p, 1e-5),
    "a user's": lambda p: en.record(p.data**2, [p], lambda g: (2 * p.data * g,)),
}


@pytest.mark.parametrize("read", READERS.values(), ids=READERS)
@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_change_before_backward_is_an_error_where_a_rule_needs_the_value(change, read):
    p = leaf()
    needing, heedless = read(p).sum(), (2 * p + p.clone().reshape(3) - p / 4).sum()
    with en.no_grad():
        change(p)
    heedless.backward()
    with STALE:
        needing.backward()


def test_constants_indices_and_outputs_count_too():
    p, scale, index = leaf(), en.ones(3), en.arange(2)
    scaled, picked, shares = p * scale, p[index], p.softmax(0)
    scale += 1
    index += 1
    shares.detach().zero_()
    picked.sum().backward()
    assert p.grad.tolist() == [1, 1, 0]
    for out in scaled, shares:
        with STALE:
            out.sum().backward()


@pytest.mark.parametrize("adapted", [False, True])
def test_a_step_between_a_models_passes_is_an_error(adapted, device):
    model = (en.lora.apply(tiny_model()) if adapted else tiny_model()).to(device)
    first, second = (model([[1, 2, 3]]).sum() for _ in range(2))
    first.backward()
    en.optim.SGD(model.parameters()).step()
    with STALE:
        second.backward()


@pytest.mark.parametrize("name", EDGES)
def test_edge_cases_give_pytorchs_totals(name):
    assert [abs(x).sum(dtype=np.float64) for x in edge(en, name)] == pytest.approx(
        PYTORCH[name], rel=3e-6, abs=1e-5
    )


PYTORCH = {  # the sizes of the values and of the gradient, each summed
    "descent": [26.157052, 2.280484],
    "running total": [0.7736001, 11.597024],
    "std of equal values": [11282.388, 202.37557],
    "clamp on its bounds": [55.0, 14.0],
    "whole numbers": [1.1, 6.0],
    "long mean": [4000.7989, 8.0],
    "long var": [8.1648898, 6.9999387],
    "long cumsum": [300059980.0, 600000.0],
    "long broadcast": [1000.1495, 500.09984],
    "saturated sigmoid": [22.728096, 0.34165971],
    "softplus far out": [249.8, 9.0],
    "logsumexp of masked scores": [1003.0064, 1.9999709],
    "a vector of zeros": [1.9025774, 8.0455836],
    "kl_div from a certain target": [17.6, 3.0],
    "new tensors": [8.8, 4.4000001],
}
