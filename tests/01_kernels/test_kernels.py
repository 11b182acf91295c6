import multiprocessing
import os
import platform
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings, strategies

import entrenar as en
from entrenar import kernels
from entrenar.kernels.compiler import instruction_set
from entrenar.training.tuner import candidates, tuned
from support import ROOT, assert_close, python

pytestmark = pytest.mark.usefixtures("several_threads")
FORMATS = ["float32", "bfloat16", "float16"]
sizes = strategies.integers(0, 40) | strategies.sampled_from([97, 193, 769, 1100])


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


@settings(max_examples=150)
@given(sizes, sizes, sizes, strategies.sampled_from(FORMATS), *[strategies.booleans()] * 3)
def test_matmul_on_any_shape(m, k, n, format, transposed, strided, add):
    a = normal(k, m).T if strided else normal(m, k)
    b = kernels.encode(normal(n, k) if transposed else normal(k, n), format)
    start, values = normal(m, n), b.decoded().astype(np.float64)
    expected = 0.5 * a @ (values.T if transposed else values) + add * start
    assert_close(kernels.matmul(a, b, transposed, 0.5, start if add else None), expected, 1e-5)


@pytest.mark.parametrize("choice", candidates(same_bits=False), ids=str)
def test_every_tuning_gives_the_product(choice):
    a, b = normal(31, 900), kernels.encode(normal(210, 900), "bfloat16")
    with tuned(choice):
        assert_close(kernels.matmul(a, b, transposed=True), a @ b.decoded().T, 1e-5)
        assert_close(kernels.matmul(a[:, :210], b), a[:, :210] @ b.decoded(), 1e-5)


def product():
    return kernels.matmul(normal(150, 1000), normal(1000, 333))


def test_neither_threads_nor_deterministic_tunings_change_a_bit():
    expected, before = product(), en.get_num_threads()
    try:
        for threads, choice in enumerate(candidates(same_bits=True), 1):
            en.set_num_threads(threads)
            with tuned(choice):
                assert np.array_equal(product(), expected)
    finally:
        en.set_num_threads(before)


@pytest.mark.parametrize("threads", [1, 2, 3, 5, 8])
def test_no_count_of_threads_cuts_through_a_packed_run(threads):
    en.set_num_threads(threads)
    for n in 32, 96, 160, 576:
        a, b = normal(50, 64), kernels.encode(normal(64, n), "q8_0")
        assert_close(kernels.matmul(a, b), a @ b.decoded(), 1e-5)


def test_kernels_can_be_launched_from_several_threads():
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda _: product(), range(16)))
    assert all(np.array_equal(result, results[0]) for result in results)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_kernels_work_in_a_forked_child():
    expected = product()
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert np.array_equal(pool.apply_async(product).get(300), expected)


def test_float16_is_numpys_for_every_value_and_midpoint():
    every = np.arange(2**16, dtype=np.uint16)
    decoded = kernels.Stored.from_bytes(every.view(np.uint8), "float16", (2**16,)).decoded()
    np.testing.assert_array_equal(decoded, every.view(np.float16).astype(np.float32))
    finite = np.sort(decoded[np.isfinite(decoded)])
    values = np.concatenate(
        [decoded, (finite[1:] + finite[:-1]) / 2, np.float32([65519, 65520, 1e30, 1e-30])]
    )
    with np.errstate(over="ignore", invalid="ignore"):
        expected = values.astype(np.float16).astype(np.float32)
    np.testing.assert_array_equal(kernels.encode(values, "float16").decoded(), expected)


def test_a_nan_reaches_the_loss():
    logits = normal(3, 50)
    logits[1, 40] = np.nan
    assert np.isnan(kernels.cross_entropy(logits, np.array([0, 0, 0]))).tolist() == [False, True, False]


@pytest.mark.parametrize(
    "call",
    [
        lambda: kernels.matmul(normal(2, 3), normal(4, 2)),
        lambda: kernels.cross_entropy(normal(2, 3), np.array([0, 3])),
        lambda: kernels.Stored.of(normal(2, 3)).take(np.array([-1])),
        lambda: kernels.attention(normal(4, 6), normal(4, 6), normal(4, 6), np.array([0, 5]), 6),
    ],
)
def test_what_would_read_out_of_bounds_is_refused(call):
    with pytest.raises((ValueError, IndexError)):
        call()


def test_vectors_follow_the_cpu():
    assert instruction_set("x86_64-linux", "+avx,+avx2,-avx512f") == ("AVX2", 16)
    assert instruction_set("x86_64-linux", "+avx,+avx2,+avx512f") == ("AVX-512", 32)
    assert instruction_set("arm64-apple-darwin", "+neon") == ("NEON", 16)


OTHER_WIDTH = """
import sys, pytest
from entrenar.kernels import compiler
assert compiler.WIDTH == int(sys.argv[1])
sys.exit(pytest.main(["-q", "-p", "no:cacheprovider", "-k", "fused or float16 or packed_run or is_its_equation", *sys.argv[2:]]))
"""
PRETEND = """
import llvmlite.binding
from numba.core import codegen
codegen.JITCPUCodegen.magic_tuple = lambda self: (llvmlite.binding.get_process_triple(), "", "+avx512f")
"""


@pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="chooses among x86 vectors")
@pytest.mark.parametrize(
    "width, setup, env",
    [(8, "", {"NUMBA_CPU_NAME": "generic"}), (32, PRETEND, {})],
    ids=["generic", "AVX-512"],
)
def test_kernels_are_right_at_other_vector_widths(width, setup, env, tmp_path):
    """LLVM splits a vector that is wider than the CPU's, so AVX-512's tiles can run on any machine."""
    files = [ROOT / "tests/02_gradients/test_autograd.py", ROOT / "tests/01_kernels/test_kernels.py"]
    files += [ROOT / "tests/01_kernels/test_bytes.py"] * (width == 32)
    assert " passed" in python(setup + OTHER_WIDTH, width, *files, NUMBA_CACHE_DIR=tmp_path, **env).stdout


@pytest.mark.parametrize("shape", [(3, 37), (900, 37)])
@pytest.mark.parametrize("shift", [-1000, 1000])
def test_softmax_far_from_zero(shape, shift):
    x = np.random.default_rng(0).integers(-5, 5, shape).astype(np.float32)
    assert_close(en.Tensor(x + shift).softmax(-1), np.exp(x) / np.exp(x).sum(1, keepdims=True))


@pytest.mark.parametrize("shape", [(3, 5), (3000, 1), (70000, 1), (1900, 37), (9, 8200), (0, 4), (4, 0)])
@pytest.mark.parametrize("step", [1, 2])
def test_a_bias_is_added_to_every_row_and_stays_in_bounds(shape, step):
    random = np.random.default_rng(0)
    whole = random.normal(size=(shape[0] + 2, shape[1])).astype(np.float32)
    bias = random.normal(size=shape[1] * step).astype(np.float32)[::step]
    expected = whole.copy()
    expected[1:-1] += bias
    kernels.add_bias(whole[1:-1], bias)
    np.testing.assert_array_equal(whole, expected)


def test_large_zeros_reuse_only_memory_that_fits():
    for count in 9, 9, 10, 8:
        array = kernels.zeros((count, 1 << 20))
        assert array.shape == (count, 1 << 20) and len(array.base) == array.nbytes and not array.any()
        array += 1
        del array
