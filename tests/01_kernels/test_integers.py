"""The table of micro-kernels, products in 16 bits, and `dtype: auto`."""

import llvmlite.binding
import numpy as np
import pytest
from hypothesis import given, settings, strategies
from llvmlite import ir

import entrenar as en
from entrenar import kernels
from entrenar.kernels import amx, compiler, integers, products, winograd
from support import tiny_model

pytestmark = pytest.mark.usefixtures("several_threads")
sizes = strategies.integers(30, 70) | strategies.sampled_from([193, 769, 1601])
ERRORS = {"float32": 1e-6, "int16": 1e-3, "int8": 0.025}
TRIPLES = {"x86": "x86_64-unknown-linux-gnu", "aarch64": "aarch64-unknown-linux-gnu"}
MNEMONICS = ["pmaddwd", "vpdpwssd", "pmaddubsw", "vpdpbusd", "sdot", "smmla"]
ROWS = products.MICRO_KERNELS
AMX = [row for row in ROWS if row.instruction.feature == "amx-int8"]
BEST = next(row for row in ROWS if row.operands != "int8" and products.can_run(row) and row not in AMX)


def name_of(row):
    return f"{row.operands}-{row.instruction.feature}-{row.cpus}"


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def row_errors(ours, exact):
    return np.linalg.norm(ours - exact, axis=1) / np.linalg.norm(exact, axis=1)


@settings(max_examples=80)
@given(
    sizes,
    sizes,
    sizes,
    strategies.sampled_from(list(ERRORS)),
    strategies.sampled_from([0, 3, 16, 40, 800]),
    *[strategies.booleans()] * 3,
)
def test_any_shape_with_rows_of_any_size(m, k, n, operands, rank, transposed, strided, add):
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
    ours = kernels.matmul(
        a, b, transposed, 0.5, start if add else None, operands, (thin, up) if rank else None
    )
    assert row_errors(ours, exact).max() < 2 * ERRORS[products.micro_kernel_for(operands).operands]


@pytest.mark.parametrize("transposed", [False, True])
def test_no_sum_overflows_on_long_rows_of_the_largest_values(transposed):
    a, b = (
        np.full((32, 70_000), 3e4, np.float32),
        np.ones((32, 70_000) if transposed else (70_000, 32), np.float32),
    )
    a[1], a[2], a[3, 1:] = -3e4, 0, 0
    expected = np.repeat(a.sum(1, np.float64)[:, None], 32, 1)
    np.testing.assert_allclose(kernels.matmul(a, b, transposed, operands="int16"), expected, rtol=2e-3)


def test_an_outlier_does_not_drown_its_row_in_16_bits():
    a, b = normal(40, 576), normal(64, 576)
    a[:, 7], b[:, 7] = 1000, 0  # so the answer rests on the small values alone
    assert row_errors(kernels.matmul(a, b, True, operands="int16"), a @ b.T).max() < 0.015


@pytest.mark.parametrize("row", list(filter(products.can_run, ROWS)), ids=name_of)
def test_every_micro_kernel_that_this_cpu_can_run_equals_the_reference(row, micro_kernel):
    micro_kernel(row)
    a, b = normal(33, 1001), normal(1001, 70)
    finer = max([0, *(error for error in ERRORS.values() if error < ERRORS[row.operands])])
    for ours in kernels.matmul(a, b), kernels.matmul(a, b.T.copy(), True):
        assert finer < row_errors(ours, a.astype(np.float64) @ b).max() < ERRORS[row.operands]


def extremes(k):
    a, b = normal(45, k), normal(k, 70)
    a[0], b[:, 0], a[1], b[:, 1] = 3, 5, -3, 0  # the largest sums
    for place in range(k)[:20]:  # the largest values, in both orders and with both signs
        a[2 + place, place], a[22 + place, place], b[place, 2 + place], b[place, 22 + place] = (
            1e6,
            -1e6,
            1e6,
            -1e6,
        )
    return a, b


@pytest.mark.skipif(BEST.operands != "int16", reason="This CPU has no integer products.")
@pytest.mark.parametrize("k", [32, 33, 37, 61, 767, 1601])
@pytest.mark.parametrize("transposed", [False, True])
def test_winograds_identity_changes_no_bit_even_where_sums_wrap(k, transposed, micro_kernel):
    (a, b), results = extremes(k), []
    for row in BEST._replace(pieces=integers.pieces), BEST._replace(pieces=winograd.pieces):
        micro_kernel(row)
        results.append(kernels.matmul(a, b.T.copy() if transposed else b, transposed, operands="int16"))
    np.testing.assert_array_equal(*results)
    assert (
        abs(results[0] - a @ b)
        <= 1e-3 * np.outer(np.linalg.norm(a, axis=1), np.linalg.norm(b, axis=0)) + 1e-9
    ).all()


@pytest.mark.skipif(not products.can_run(AMX[1]), reason="This CPU has no AMX.")
@pytest.mark.parametrize("k", [192, 576, 1536])
@pytest.mark.parametrize("transposed", [False, True])
def test_four_products_of_bytes_give_the_bits_of_one_in_16(k, transposed, micro_kernel):
    (a, b), results = extremes(k), []
    for row in BEST, AMX[1]:
        micro_kernel(row)
        results.append(kernels.matmul(a, b.T.copy() if transposed else b, transposed, operands="int16"))
    np.testing.assert_array_equal(*results)
    assert np.any(results[0])


@pytest.mark.skipif(compiler.SIMD == "NEON", reason="The assembly is x86's.")
@pytest.mark.parametrize("multiply", [amx._multiply_bytes, amx._multiply_shorts])
def test_amx_compiles_on_any_x86(multiply):
    code = multiply.compiled().library.get_asm_str()
    assert all(name in code for name in ("ldtilecfg", "tdpbssd", "tilerelease"))


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("operands", ["int16", "int8"])
def test_what_is_not_finite_spoils_its_own_row(value, operands):
    a = normal(90, 100)
    a[5, 77] = value
    assert np.flatnonzero(
        ~np.isfinite(kernels.matmul(a, normal(100, 50), operands=operands)).all(1)
    ).tolist() == [5]


@pytest.mark.parametrize(
    "row", [row for row in ROWS if row.instruction.intrinsic and row not in AMX], ids=name_of
)
def test_every_instruction_compiles_for_its_own_cpu(row):
    instruction = row.instruction
    module, vector = ir.Module(), ir.VectorType(ir.FloatType(), 32)
    function = ir.Function(module, ir.FunctionType(vector, [vector] * 3), "step")
    builder = ir.IRBuilder(function.append_basic_block())
    builder.ret(integers.emit_step(builder, instruction, *function.args))
    llvmlite.binding.initialize_all_targets()
    llvmlite.binding.initialize_all_asmprinters()
    target = llvmlite.binding.Target.from_triple(TRIPLES[instruction.intrinsic.partition(".")[0]])
    code = target.create_target_machine(features=f"+{instruction.feature}").emit_assembly(
        llvmlite.binding.parse_assembly(str(module))
    )
    assert sum(map(code.count, MNEMONICS)) == 32 // instruction.lanes


@pytest.mark.parametrize("lora", [["lora.rank=3"], ["lora.quantize_base=true"], ["lora.enabled=false"]])
def test_auto_follows_float32(job, lora, capsys):
    en.export.save_model(tiny_model(hidden_size=64, intermediate_size=128), "base")
    common = ["model.source=base", "training.epochs=2", "optimizer.lr=1e-3", *lora]
    exact, quick = (
        en.train(job, [*common, f"output.dir={name}", *more]).history
        for name, more in [("exact", []), ("quick", ["training.mixed_precision.dtype=auto"])]
    )
    assert kernels.products_in_words("auto", "cpu") in capsys.readouterr().err
    assert not np.array_equal(quick.grad_norm.dropna(), exact.grad_norm.dropna())
    np.testing.assert_allclose(quick.loss.dropna(), exact.loss.dropna(), rtol=0.005)
    np.testing.assert_allclose(quick.grad_norm.dropna(), exact.grad_norm.dropna(), rtol=0.05)


@pytest.mark.parametrize(
    "features, auto, int8",
    [
        (
            {"avx2", "sse2"},
            "products in 16-bit integers",
            "products in 8-bit integers",
        ),
        ({"dotprod"}, "stay in float32", "products in 8-bit integers"),
        ({"sse2"}, "products in 16-bit integers", "8 bits gain nothing here, so products in 16-bit integers"),
        (set(), "stay in float32", "stay in float32"),
    ],
)
def test_a_run_says_what_it_uses(features, auto, int8, monkeypatch, fresh_plans):
    monkeypatch.setattr(products, "FEATURES", features)
    assert auto in kernels.products_in_words("auto", "cpu") and int8 in kernels.products_in_words(
        "int8", "cpu"
    )
    if not features:
        a, b = normal(90, 80), normal(80, 60)
        assert np.array_equal(kernels.matmul(a, b, operands="int8"), kernels.matmul(a, b))
