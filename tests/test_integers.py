"""Products in 16 bits, and `dtype: auto`."""

import llvmlite.binding
import numpy as np
import pytest
from hypothesis import given, settings, strategies
from llvmlite import ir

import entrenar as en
from entrenar import kernels
from entrenar.kernels import integers, products, winograd
from entrenar.kernels.compiler import FEATURES
from support import tiny_model

pytestmark = pytest.mark.usefixtures("several_threads")
sizes = strategies.integers(30, 70) | strategies.sampled_from([193, 769, 1601])
ERRORS = {32: 1e-6, 16: 1e-3}


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def row_errors(ours, exact):
    return np.linalg.norm(ours - exact, axis=1) / np.linalg.norm(exact, axis=1)


@settings(max_examples=80)
@given(
    sizes,
    sizes,
    sizes,
    strategies.sampled_from([32, 16]),
    strategies.sampled_from([0, 3, 16, 40, 800]),
    *[strategies.booleans()] * 3,
)
def test_any_shape_with_rows_of_any_size(m, k, n, bits, rank, transposed, strided, add):
    size = np.float32(10) ** np.linspace(-12, 12, m, dtype=np.float32)[:, None]
    a, b = (
        (normal(k, m).T if strided else normal(m, k)) * size,
        kernels.encode(normal(n, k) if transposed else normal(k, n), "bfloat16"),
    )
    thin, up, start = (
        normal(m, rank) * size,
        normal(n, rank) if transposed else normal(rank, n),
        normal(m, n) * size,
    )
    exact = (
        sum(x.astype(np.float64) @ (y.T if transposed else y) for x, y in [(a / 2, b.decoded()), (thin, up)])
        + add * start
    )
    ours = kernels.matmul(a, b, transposed, 0.5, start if add else None, bits, (thin, up) if rank else None)
    assert row_errors(ours, exact).max() < 2 * ERRORS[products.cheapest(bits)]


@pytest.mark.parametrize("transposed", [False, True])
def test_no_sum_overflows_on_long_rows_of_the_largest_values(transposed):
    a, b = (
        np.full((32, 70_000), 3e4, np.float32),
        np.ones((32, 70_000) if transposed else (70_000, 32), np.float32),
    )
    a[1], a[2], a[3, 1:] = -3e4, 0, 0
    expected = np.repeat(a.sum(1, np.float64)[:, None], 32, 1)
    np.testing.assert_allclose(kernels.matmul(a, b, transposed, bits=16), expected, rtol=2e-3)


def test_an_outlier_does_not_drown_its_row_in_16_bits():
    a, b = normal(40, 576), normal(64, 576)
    a[:, 7], b[:, 7] = 1000, 0  # so the answer rests on the small values alone
    assert row_errors(kernels.matmul(a, b, True, bits=16), a @ b.T).max() < 0.015


@pytest.mark.parametrize(
    "instruction",
    [each for each in integers.INSTRUCTIONS if each.feature in FEATURES],
    ids=lambda each: each.feature,
)
def test_every_instruction_that_this_cpu_has(instruction, monkeypatch):
    monkeypatch.setattr(integers, "BEST", instruction)
    monkeypatch.setattr(winograd, "PAYS", False)
    a, b = normal(33, 1001), normal(1001, 70)
    for ours in kernels.matmul(a, b, bits=16), kernels.matmul(a, b.T.copy(), True, bits=16):
        assert ERRORS[32] < row_errors(ours, a @ b).max() < ERRORS[16]


@pytest.mark.skipif(not integers.BEST, reason="This CPU has no integer products.")
@pytest.mark.parametrize("k", [32, 33, 37, 61, 767, 1601])
@pytest.mark.parametrize("transposed", [False, True])
def test_winograds_identity_changes_no_bit_even_where_sums_wrap(k, transposed, monkeypatch):
    a, b = normal(45, k), normal(k, 70)
    a[0], b[:, 0], a[1], b[:, 1] = 3, 5, -3, 0  # the largest sums
    for place in range(k)[:20]:  # the largest values, in both orders and with both signs
        a[2 + place, place], a[22 + place, place], b[place, 2 + place], b[place, 22 + place] = (
            1e6,
            -1e6,
            1e6,
            -1e6,
        )
    results = []
    for crossed in False, True:
        monkeypatch.setattr(winograd, "PAYS", crossed)
        results.append(kernels.matmul(a, b.T.copy() if transposed else b, transposed, bits=16))
    np.testing.assert_array_equal(*results)
    assert (
        abs(results[0] - a @ b)
        <= 1e-3 * np.outer(np.linalg.norm(a, axis=1), np.linalg.norm(b, axis=0)) + 1e-9
    ).all()


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_what_is_not_finite_spoils_its_own_row(value):
    a = normal(90, 100)
    a[5, 77] = value
    assert np.flatnonzero(~np.isfinite(kernels.matmul(a, normal(100, 50), bits=16)).all(1)).tolist() == [5]


@pytest.mark.parametrize("instruction", integers.INSTRUCTIONS, ids=lambda each: each.feature)
def test_every_instruction_compiles_for_its_own_cpu(instruction):
    module, vector = ir.Module(), ir.VectorType(ir.FloatType(), 32)
    function = ir.Function(module, ir.FunctionType(vector, [vector] * 3), "step")
    builder = ir.IRBuilder(function.append_basic_block())
    builder.ret(integers.emit_step(builder, instruction, *function.args))
    llvmlite.binding.initialize_all_targets()
    llvmlite.binding.initialize_all_asmprinters()
    target = llvmlite.binding.Target.from_triple("x86_64-unknown-linux-gnu")
    code = target.create_target_machine(features=f"+{instruction.feature}").emit_assembly(
        llvmlite.binding.parse_assembly(str(module))
    )
    assert sum(map(code.count, ["pmaddwd", "vpdpwssd"])) == 32 // instruction.lanes


@pytest.mark.parametrize("lora", [["lora.rank=3"], ["lora.quantize_base=true"], ["lora.enabled=false"]])
def test_auto_follows_float32(job, lora, capsys):
    en.export.save_model(tiny_model(hidden_size=64, intermediate_size=128), "base")
    common = ["model.source=base", "training.epochs=2", "optimizer.lr=1e-3", *lora]
    exact, quick = (
        en.train(job, [*common, f"output.dir={name}", *more]).history
        for name, more in [("exact", []), ("quick", ["training.mixed_precision.dtype=auto"])]
    )
    assert kernels.automatic_arithmetic("cpu") in capsys.readouterr().err
    assert not np.array_equal(quick.grad_norm.dropna(), exact.grad_norm.dropna())
    np.testing.assert_allclose(quick.loss.dropna(), exact.loss.dropna(), rtol=0.005)
    np.testing.assert_allclose(quick.grad_norm.dropna(), exact.grad_norm.dropna(), rtol=0.05)


def test_auto_says_what_it_uses(monkeypatch):
    for best, words in (integers.INSTRUCTIONS[0], "16-bit integers"), (None, "stay in float32"):
        monkeypatch.setattr(integers, "BEST", best)
        assert words in kernels.automatic_arithmetic("cpu")
    assert np.array_equal(
        kernels.matmul(normal(90, 80), normal(80, 60), bits=16),
        kernels.matmul(normal(90, 80), normal(80, 60)),
    )
