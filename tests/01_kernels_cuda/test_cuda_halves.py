"""The kernels that take and give 16 bits, against the CPU's on the same rounded inputs."""

import collections
import threading

import numpy as np
import pytest

import entrenar as en
import gpus
import stand_in
from entrenar import kernels, nn
from entrenar.autograd import Tensor, fused, halves
from entrenar.kernels.cuda import compiler, flash, pieces
from entrenar.kernels.packed_attention import ALL, MaskOptions
from support import assert_close

SHARES = {"float16": 2e-3, "bfloat16": 1.5e-2}
formats = pytest.mark.parametrize("format", SHARES)


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def agree(function, *inputs, format="bfloat16"):
    """Returns the formats of the GPU's results."""
    rounded = [kernels.encode(x, format).decoded() for x in inputs]
    ours = function(*(kernels.halved(kernels.to_device(x, "cuda"), format) for x in rounded))
    for found, expected in zip(ours, function(*rounded), strict=True):
        assert_close(kernels.decoded(found).get(), expected, SHARES[format])
    return [getattr(x, "format", "float32") for x in ours]


@pytest.fixture(params=[(3, 6), (67, 1230)], ids=["simulated", "large"])
def shape(request):
    execute = gpus.in_simulator if request.param[0] == 3 else gpus.as_one_thread
    with gpus.opened(request.config.getoption("gpu"), execute):
        yield request.param


@formats
def test_a_result_has_its_inputs_format(shape, format):
    (cos, sin), keys, row = normal(2, shape[0], 3), np.arange(shape[0]), normal(shape[1])

    def each(x, y):
        w, wide = kernels.to_device_of(row, x), kernels.decoded(y)
        return (
            kernels.rotate(x, cos, sin), kernels.dropout(x, keys, 0.5), kernels.activate("silu", x, y),
            *kernels.activate_backward(y, "gelu", x, y), kernels.norm_backward(x, wide, w, 0.1, True),
            kernels.add(x, y), kernels.add(x, w), kernels.matmul(x, wide, True, 0.5, kernels.matmul(x, y, True)),
            kernels.add(x, wide), kernels.add(wide, x), kernels.outer(x, y), kernels.add(x, wide[:, :1]),
        )  # fmt: skip

    assert agree(each, *normal(2, *shape), format=format) == [format] * 9 + ["float32"] * 4


@formats
def test_many_weights_are_rounded_in_one_launch(shape, format):
    weights = [normal(*shape), normal(0, 3), normal(5, 1), normal(*shape, seed=1).T]
    found = kernels.all_halved(format, *(kernels.to_device(x, "cuda") for x in weights))
    for ours, x in zip(found, weights, strict=True):
        assert ours.get().data.tobytes() == kernels.encode(x, format).data.tobytes()


MASKS = {
    "causal": {},
    "sliding": {"window": 3},
    "two-way": {"ahead": ALL},
    "two-way sliding": {"window": 41, "ahead": 40},
    "dropout": {"window": 50, "dropout": 0.3},
}


def attention_agrees(offsets, heads, size, format, key_offsets=None, **mask):
    offsets, keys = np.array(offsets), (key_offsets or offsets)[-1]
    seeds = np.random.default_rng(0).integers(-(2**63), 2**63, size=offsets[-1])
    mask = MaskOptions(**mask, keys=seeds, key_offsets=key_offsets and np.array(key_offsets))

    def both_ways(q, d_out, k, v):
        out, log_sums = kernels.attention(q, k, v, offsets, size, mask)
        return out, *kernels.attention_backward(d_out, q, k, v, out, log_sums, offsets, size, mask), log_sums

    inputs = *normal(2, offsets[-1], heads[0] * size), *normal(2, keys, heads[1] * size, seed=1)
    expected = format if size <= flash.LARGEST_HEAD else "float32"
    assert agree(both_ways, *inputs, format=format) == [expected] * 4 + ["float32"]


@formats
@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("size", [10, 64, 72, 128, 130])
def test_attention(gpu, size, mask, format):
    attention_agrees([0, 1, 1, 98, 130, 147], (6, 2), size, format, **MASKS[mask])


@pytest.mark.parametrize("offsets, window", [([0, 0, 1], ALL), ([0, 2, 7], 9), ([0, 3, 133], ALL)])
def test_attention_with_more_keys_than_queries(gpu, offsets, window):
    attention_agrees(offsets, (3, 1), 4, "float16", [0, 11, 200], window=window)


@pytest.mark.parametrize("cut", [pieces.by_queries, pieces.by_keys])
def test_the_pieces_hold_each_pair_that_is_seen_once_and_no_idle_row(cut):
    rng = np.random.default_rng(0)
    for count, past, window, ahead, most in rng.integers([0, 0, 1, 0, 1], 12, (300, 5)).tolist():
        distance = np.arange(count + past) - np.arange(count)[:, None] - past
        seen, held = (-window < distance) & (distance <= ahead), np.zeros(distance.shape, int)
        for piece in cut((0, count), (0, count + past), window, ahead, most):
            at = slice(piece.query, piece.query + piece.queries), slice(piece.key, piece.key + piece.keys)
            held[at] += 1
            assert seen[at].any(1).all() and (not piece.queries or distance[at][0, 0] == -piece.own)
        assert (held[seen] == 1).all()


class Watched:
    """Shared memory that fails on a race, and on reading what was never written."""

    thread = threading.local()

    def __init__(self):
        self.values, self.readers, self.writers = (
            {},
            collections.defaultdict(set),
            collections.defaultdict(set),
        )

    def _note(self, at, own, *others):
        key, me = (at, self.thread.barriers), threading.get_ident()
        own[key].add(me)
        assert all(each[key] <= {me} for each in others), f"A race for place {at}"

    def __getitem__(self, at):
        self._note(at, self.readers, self.writers)
        return self.values[at]

    def __setitem__(self, at, value):
        self._note(at, self.writers, self.writers, self.readers)
        self.values[at] = value


def test_attention_in_the_simulator_has_no_race():
    """Two tiles of queries and of keys, and two heads in a group. A race is seen whichever thread comes first."""
    memory = []

    def execute(kernel, blocks, threads, arguments):
        memory[:] = Watched(), Watched()
        gpus.in_simulator(kernel, blocks, threads, arguments, (1, 3 if "flash" in kernel.name else 2))

    def start():
        Watched.thread.barriers = 0
        return memory

    def barrier():
        compiler.barrier()
        Watched.thread.barriers += 1

    with gpus.opened(False, execute) as patch:
        for name, value in {"tile_memory": start, "barrier": barrier, "SIDE": 16}.items():
            patch.setattr(flash, name, value)
        attention_agrees([0, 18], (2, 1), 2, "bfloat16", dropout=0.1)


def test_attentions_memory_grows_with_the_length_and_not_with_its_square():
    with gpus.opened(False, lambda *_: None) as patch:
        made, empty = [], stand_in.empty
        patch.setattr(stand_in, "empty", lambda *shape: made.append(empty(*shape)) or made[-1])
        x = kernels.halved(kernels.to_device(np.zeros((32768, 64), np.float32), "cuda"), "bfloat16")
        made.clear(), stand_in.log.launches.clear()
        offsets = np.array([0, len(x)])
        kernels.attention_backward(x, x, x, x, *kernels.attention(x, x, x, offsets, 64), offsets, 64)
    assert (
        sum(each.nbytes for each in made) == len(x) * (4 * 64 * 2 + 2 * 4)
        and stand_in.log.launches.total() == 3
    )


def shared_twice(x, a, b):
    """The sum hands one gradient to both terms, and a product must not add to that."""
    first, second = fused.linear(x, a), fused.linear(x, b)
    return fused.linear(first, b) + (first + second) + fused.linear(second, a)


def changed_in_place(x, a, b):
    y = fused.linear(x, a, b[0])
    y[:, 0] = 2
    return fused.linear(y, b) * x


GRAPHS = {
    "shared twice": shared_twice,
    "changed in place": changed_in_place,
    "with a plain op": lambda x, a, b: fused.linear(x, a).tanh() + fused.linear(x, b) + x.T.T + x[:1],
    "an update of its own": lambda x, a, b: fused.linear(x, a, None, fused.LowRank(x * 2, b, a, 0.5)),
    "normed again": lambda x, a, b: fused.norm(fused.linear(x, a), b[0], 0.1, True, b[1]) + x,
}


@formats
@pytest.mark.parametrize("name", GRAPHS)
def test_sixteen_bit_tensors_have_the_gradients_of_plain_ones(gpu, name, format):
    found = []
    for device, dtype in ("cuda", format), ("cpu", "float32"):
        x, a, b = inputs = [Tensor(each).to(device).requires_grad_() for each in normal(3, 8, 8)]
        with en.mixed_precision(dtype), halves.rounded_weights(inputs):
            out = GRAPHS[name](fused.norm(x, a[0], 0.1), a, b)
            for again in True, False:
                out.backward(normal(8, 8), retain_graph=again)
        found.append([out, *(each.grad for each in inputs)])
    for ours, theirs in zip(*found):
        assert ours.dtype == np.float32
        assert_close(ours, theirs, 2 * SHARES[format])


def test_a_weight_that_changes_is_rounded_again(gpu):
    layer, x = nn.Sequential(nn.RMSNorm(4), nn.Linear(4, 3, bias=False)).to("cuda"), en.ones(2, 4).to("cuda")
    with en.mixed_precision("auto"), halves.rounded_weights(layer.parameters()), en.no_grad():
        assert layer(x).numpy().any()
        layer[1].weight.zero_()
        assert not layer(x).numpy().any()


def test_an_update_below_the_last_bit_still_moves_the_mean(gpu):
    x, w = (Tensor(each).to("cuda") for each in (abs(normal(4000, 8)), abs(normal(8, 8))))
    with en.mixed_precision("auto"):
        x = fused.norm(x, w[0], 0.1)
        moved = fused.linear(x, w, None, fused.LowRank(x, w, w, 1e-4)) - fused.linear(x, w)
    assert moved.mean().item() == pytest.approx(1e-4 * (x @ w.T @ w.T).mean().item(), 0.1)
