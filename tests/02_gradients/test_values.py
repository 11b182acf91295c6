"""Values, defaults and refusals of operations and optimizers. A check of gradients alone passes a wrong function."""

import copy
import json
import math

import numpy as np
import pytest

import entrenar as en
from entrenar import InputError, Tensor, kernels, nn, optim
from entrenar.autograd import fused, mixed_precision
from entrenar.autograd.random import keyed, mix, narrowed
from entrenar.kernels import encode
from support import assert_close
from trials import OPTIMIZERS, RECORD, TRIALS, digest, trajectory

F = nn.functional
RECORDED = json.loads(RECORD.read_text())


def leaf(*shape):
    return Tensor(np.random.default_rng(0).normal(size=shape), requires_grad=True, dtype=np.float32)


@pytest.mark.parametrize("name", RECORDED)
def test_pytorchs_recorded_answers(name):
    assert digest(TRIALS[name](en)) == pytest.approx(RECORDED[name], rel=1e-8, abs=1e-9)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_compiled_updates_follow_the_float64_ones(name):
    single, double = (trajectory(en, *OPTIMIZERS[name], dtype) for dtype in (np.float32, np.float64))
    np.testing.assert_allclose(single, double, rtol=0, atol=2e-5)


@pytest.mark.parametrize("size", [1, 17, 8192, 8193, 50_001])
@pytest.mark.parametrize("limit", [0.01, 0.7, 1000])
def test_clipping_by_norm_in_float32(size, limit):
    x, gradient = leaf(size), np.random.default_rng(1).uniform(0.8, 1, size).astype(np.float32)
    x.grad, length = Tensor(gradient.copy()), np.linalg.norm(gradient.astype(float))
    assert optim.clip_grad_norm_([x, leaf(2)], limit).item() == pytest.approx(length, rel=1e-5)
    assert_close(x.grad, gradient * min(1, limit / length), 1e-5)


def test_clipping_leaves_an_overflow_to_be_seen():
    (x := leaf(2)).grad = Tensor([math.inf, 1.0])
    assert optim.clip_grad_norm_(x, 1).item() == math.inf and x.grad.tolist() == [math.inf, 1]


def rates(scheduler, steps):
    return [(scheduler.get_last_lr()[0], scheduler.step())[0] for _ in range(steps)]


def test_a_warm_up_comes_before_the_schedule():
    schedule = optim.ExponentialLR(optim.SGD([leaf(1)], 2.0), 0.5, warmup_steps=4, warmup_start_lr=0.4)
    assert rates(schedule, 7) == pytest.approx([0.4, 0.8, 1.2, 1.6, 2, 1, 0.5])
    assert rates(optim.StepLR(optim.SGD([leaf(1)], 3.0), 9, warmup_steps=3), 4) == pytest.approx([0, 1, 2, 3])


def test_one_cycle_turns_momentum_after_the_warm_up_and_stays_at_its_end():
    sgd = optim.SGD([leaf(1)], 1.0)
    schedule, seen = (
        optim.OneCycleLR(sgd, None, 5, pct_start=0.6, anneal_strategy="linear", warmup_steps=2),
        [],
    )
    for step in range(9):
        schedule.seek(step)
        seen.append(sgd.param_groups[0]["momentum"])
    assert seen == pytest.approx([0.95, 0.95, 0.95, 0.9, 0.85, 0.9, 0.95, 0.95, 0.95])
    assert schedule.get_last_lr() == pytest.approx([1 / 25 / 1e4])


@pytest.mark.parametrize("mode", ["min", "max"])
def test_a_level_metric_is_a_plateau_and_the_state_carries_over(mode):
    first, second = (optim.ReduceLROnPlateau(optim.SGD([leaf(1)], 1.0), mode, threshold=0) for _ in range(2))
    for _ in range(11):
        first.step(2.0)
    second.load_state_dict(first.state_dict())
    assert second.get_last_lr() == [1] and second.optimizer is not first.optimizer
    second.step(2.0)
    assert second.get_last_lr() == [0.1]


def test_lambs_defaults_and_its_step_from_zero():
    (x := Tensor([0.0, 0.0], requires_grad=True)).grad = Tensor([3.0, -5.0])
    (lamb := optim.LAMB([x])).step()
    assert lamb.defaults == {"lr": 1e-3, "betas": (0.9, 0.999), "eps": 1e-6, "weight_decay": 1e-2}
    assert_close(x, [-1e-3, 1e-3])
    (still := Tensor([0.0], requires_grad=True)).grad = Tensor([0.0])
    optim.LAMB([still]).step()
    assert still.tolist() == [0]


def saved_state(*shapes):
    optimizer = optim.Adam([leaf(shape) for shape in shapes])
    for parameter in optimizer.parameters():
        parameter.grad = parameter.detach()
    optimizer.step()
    return optimizer.state_dict()


@pytest.mark.parametrize(
    "call, error, message",
    [
        (lambda: optim.Adam([leaf(1)], betas=(0.9, 1)), InputError, "betas must be"),
        (lambda: optim.SGD([leaf(1)], 1, 0.9, 0.1, nesterov=True), InputError, "no dampening"),
        (lambda: optim.Adam([leaf(2)]).load_state_dict(saved_state(3)), InputError, "other shapes"),
        (
            lambda: optim.Adam([leaf(2)]).load_state_dict(saved_state(2, 2)),
            InputError,
            "other parameter groups",
        ),
        (
            lambda: optim.Adam([leaf(2), leaf(2)]).load_state_dict(saved_state(2)),
            InputError,
            "other parameter groups",
        ),
        (lambda: Tensor(["a"]), TypeError, "holds numbers"),
        (lambda: Tensor(np.arange(2), requires_grad=True), TypeError, "Only floats"),
        (lambda: len(Tensor(1.0)), TypeError, "no length"),
        (lambda: Tensor(1.0).backward(), RuntimeError, "depends on nothing"),
        (lambda: leaf(2).backward(), RuntimeError, "single number"),
        (lambda: leaf(0).backward(), RuntimeError, "single number"),
        (lambda: leaf(2).backward([1.0]), RuntimeError, "shape"),
        (lambda: leaf(2).backward([1.0] * 3), RuntimeError, "shape"),
        (
            lambda: en.record(1.0, [leaf(2)], lambda g: (np.ones(3),)).backward(),
            ValueError,
            "gradient of shape",
        ),
        (
            lambda: en.record(1.0, [leaf(1, 2)], lambda g: (np.ones(2),)).backward(),
            ValueError,
            "gradient of shape",
        ),
        (lambda: en.record(1.0, [leaf(2)], lambda g: np.ones((1, 2))).backward(), ValueError, "a tuple"),
        (lambda: en.record(1.0, [leaf()], lambda g: (g, g)).backward(), ValueError, "a tuple"),
        (lambda: en.record(1.0, [leaf()], lambda g: ()).backward(), ValueError, "a tuple"),
        (lambda: leaf(2, 3) @ leaf(2, 3), ValueError, "Cannot multiply"),
        (lambda: leaf(3, 2) @ leaf(3, 2), ValueError, "Cannot multiply"),
        (lambda: leaf(1) @ leaf(), ValueError, "Cannot multiply"),
        (lambda: F.linear(leaf(2, 3), leaf(3, 4)), ValueError, "4 inputs"),
        (lambda: F.linear(leaf(2, 5), leaf(3, 4)), ValueError, "4 inputs"),
        (lambda: F.gelu(leaf(1), "fast"), ValueError, "approximate"),
        (lambda: F.gelu(leaf(1), "zippy"), ValueError, "approximate"),
        (lambda: F.layer_norm(leaf(2, 3), 2), ValueError, "ends in shape"),
        (lambda: F.layer_norm(leaf(2, 3), 4), ValueError, "ends in shape"),
        *[(lambda i=i: F.embedding([i], leaf(3, 2)), IndexError, "0 to 2") for i in (-1, 3, 4, 1.0)],
        *[(lambda p=p: F.dropout(leaf(1), p), ValueError, "between 0 and 1") for p in (-0.1, 1.1)],
        *[
            (lambda y=y: F.cross_entropy(leaf(1, 3), y), ValueError, "0 to 2")
            for y in ([-1], [3], [4], [0, 0], 0)
        ],
        *[(lambda n=n: F.mse_loss(leaf(2), leaf(n)), ValueError, "Reshape one") for n in (1, 3)],
        *[
            (lambda p=p: F.binary_cross_entropy(Tensor(p), 1.0), ValueError, "For logits")
            for p in (-0.1, 1.1)
        ],
        (lambda: F.mse_loss(leaf(2), leaf(2), reduction="average"), ValueError, "reduction"),
        (lambda: mixed_precision("int4"), ValueError, "Choose from"),
        (lambda: en.gradcheck(Tensor.exp, Tensor([1.0])), ValueError, "at least one"),
        (lambda: en.gradcheck(lambda x: x.detach() * x, leaf(1)), RuntimeError, "finite differences"),
    ],
)
def test_refusals(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_types_follow_pytorch():
    given = [[1.5], np.float16([1]), np.float64([1]), [1], [True]]
    assert [Tensor(x).dtype.name for x in given] == ["float32", "float32", "float64", "int64", "bool"]
    assert Tensor([1], requires_grad=True).dtype == (Tensor([1]) / Tensor([2])).dtype == np.float32
    assert (Tensor([1]) + leaf(1)).dtype == (leaf(1) * np.float64([2])).dtype == np.float32
    assert (Tensor([1]) + 1).dtype == np.int64 and isinstance(np.ones(1) + leaf(1), Tensor)
    assert leaf(1).double().dtype == np.float64 and leaf(1).double().float().dtype == np.float32


def test_new_tensors_are_float32_unless_asked():
    for make in en.zeros, en.ones, en.randn:
        assert [make(2, dtype=dtype).dtype for dtype in (None, np.float64)] == [np.float32, np.float64]
    with pytest.raises(TypeError, match="randn makes floats"):
        en.randn(2, dtype=np.int64)


def test_the_cosine_with_a_zero_vector_is_zero():
    assert nn.functional.cosine_similarity(en.zeros(1, 3), en.ones(1, 3)).tolist() == [0]


def test_shapes_follow_pytorch():
    x = leaf(2, 1, 3)
    found = [x.sum(0), x.mean(0), x.amax(0), x.amin(0), x.var(0), x.std(0), x.max(0).values, x.min(0).indices]
    assert {y.shape for y in found} == {(1, 3)}
    assert {x.max(2, True).values.shape, x.min(2, True).indices.shape, x.amax(2, True).shape} == {(2, 1, 1)}
    assert (x.squeeze().shape, x.squeeze(0).shape, x.flatten(1).shape) == ((2, 3), (2, 1, 3), (2, 3))
    assert (x.flatten().shape, leaf().flatten().shape, x.flatten(0, 1).shape) == ((6,), (1,), (2, 3))
    assert (en.cat([x, x]).shape, en.stack([x] * 3).shape) == ((4, 1, 3), (3, 2, 1, 3))
    assert (len(x), x.size(), x.size(2), x.numel(), len(list(x))) == (2, (2, 1, 3), 3, 6, 2)


@pytest.mark.parametrize(
    "function, at, value, slope",
    [
        (Tensor.relu, [0.0], [0], [0]),
        (lambda x: x.clamp(0, 1), [0.0, 1.0], [0, 1], [1, 1]),
        (Tensor.amax, [2.0, 2.0, 1.0], 2, [0.5, 0.5, 0]),
        (lambda x: x**0, [0.0], [1], [0]),
        (lambda x: 0.0**x, [2.0], [0], [0]),
        (lambda x: F.huber_loss(x, [0, 0], "none"), [0.5, 3.0], [0.125, 2.5], [0.5, 1]),
        (
            lambda x: F.binary_cross_entropy(x, [1, 0], reduction="none"),
            [0.0, 1.0],
            [100, 100],
            [-1e12, 1e12],
        ),
        (lambda x: F.dropout(x, 1.0), [3.0], [0], [0]),
        (lambda x: F.embedding([0, 1], x, 0), [[1.0], [2.0]], [[1], [2]], [[0], [1]]),
        (lambda x: F.embedding([0, 1], x, -2), [[1.0], [2.0]], [[1], [2]], [[0], [1]]),
        (lambda x: F.scaled_dot_product_attention(x, x, x, np.zeros((1, 1), bool)), [[1.0]], [[0]], [[0]]),
    ],
)
def test_edges(function, at, value, slope):
    out = function(x := Tensor(at, requires_grad=True))
    out.sum().backward()
    assert_close(out, value)
    assert_close(x.grad, slope)


def test_a_copy_is_a_leaf_of_its_own():
    x = Tensor([1.0], requires_grad=True)
    (2 * (y := copy.deepcopy(x))).backward()
    assert (x.grad, y.grad.item(), repr(y)) == (None, 2, "Tensor([1.], requires_grad=True)")
    assert repr(y.detach() / 3) == "Tensor([0.3333])" and y.detach().requires_grad_().requires_grad


def test_mixed_precision_rounds_what_is_held_but_not_inputs():
    x = Tensor([[1.001]], requires_grad=True)
    with mixed_precision("bfloat16"):
        (x * x).backward()
        exact, x.grad, y = x.grad.item(), None, x + 0
        (y * y).backward()
    assert (exact, x.grad.item()) == (np.float32(2.002), 2)


def test_a_stored_weight_is_read_only_until_it_trains():
    weight = nn.Parameter(encode(np.ones((2, 3), np.float32), "bfloat16"), requires_grad=False)
    assert not weight.data.flags.writeable and F.embedding([[1]], weight).shape == (1, 1, 3)
    weight.requires_grad = True
    weight.data = np.ones((4, 3))
    F.linear(leaf(1, 3).double(), weight).sum().backward()
    assert (weight.grad.shape, weight.grad.dtype) == ((4, 3), np.float64)


def test_keys_are_splitmix64s():
    assert mix(0).item() == 0xE220A8397B1DCDAF  # that generator's first number from a seed of 0
    assert len({mix(a, b).item() for a in range(9) for b in range(9)}) == 81


def test_a_rows_dropout_depends_on_its_key_alone():
    def dropped(keys, rows):
        with keyed(np.uint64(keys)), narrowed(np.array(rows)):
            return [F.dropout(Tensor(np.ones((len(rows), 99), np.float32))).data for _ in range(2)]

    (first, second), (alone, _) = dropped([5, 6, 7], [0, 2]), dropped([7], [0])
    assert np.array_equal(first[1], alone[0]) and not np.array_equal(first, second)
    assert set(first.ravel()) == {0, 2}


def test_fused_operations_give_no_gradient_to_what_is_frozen():
    x, weight = leaf(3, 5), leaf(4, 5).detach()
    fused.linear(x, weight).sum().backward()
    fused.linear(x.detach(), trained := leaf(4, 5)).sum().backward()
    assert weight.grad is None
    assert_close(x.grad[0], weight.data.sum(0))
    assert_close(trained.grad[0], x.data.sum(0))


def test_a_tensor_copies_its_array_only_if_it_trains():
    array = np.ones(2, np.float32)
    assert Tensor(array).numpy() is array and not np.shares_memory(
        Tensor(array, requires_grad=True).numpy(), array
    )


def test_dropout_draws_the_masks_that_a_checkpoint_was_made_with():
    """Each column is hashed with the row's key, by MurmurHash3's finalizer."""
    keys = mix(np.arange(3))
    h = keys.astype(np.uint32)[:, None] + np.arange(500, dtype=np.uint32) * np.uint32(0x9E3779B9)
    h = (h ^ h >> 16) * np.uint32(0x85EBCA6B)
    h = (h ^ h >> 13 ^ (keys >> 32).astype(np.uint32)[:, None]) * np.uint32(0xC2B2AE35)
    for dtype in np.float32, np.float64:
        assert_close(
            kernels.dropout(np.ones((3, 50, 10), dtype), keys, 0.25).reshape(3, -1), (h >= 2**30) / 0.75
        )
