"""The numbers that the formats give, beside some recorded from ggml and bitsandbytes, and how ranges are chosen."""

import zlib

import gguf
import numpy as np
import pytest

import entrenar as en
from entrenar import kernels
from entrenar.kernels.affine import Affine, grid
from entrenar.kernels.blocks import distance
from entrenar.quant.arrays import convert, fitting, format_named
from entrenar.quant.ranges import Inputs, Rounding, find_ranges
from support import assert_close
from trials import digest

quantize = en.quant.quantize
# The length of each row's error under ggml_quantize_chunk. tests/peers compares with ggml itself.
GGML = {
    "q4_k": [0.137859, 0.089794, 0.040612],
    "q5_k": [0.070298, 0.045888, 0.020318],
    "q6_k": [0.036079, 0.025091, 0.010155],
}


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


@pytest.mark.parametrize("type", GGML)
def test_k_types_lose_no_more_than_ggmls(type):
    rng, sizes = np.random.default_rng(0), np.tile(np.repeat(np.geomspace(0.05, 1, 8), 32), 16)
    x = np.float32(
        [rng.standard_t(5, 4096), rng.normal(0.5, 1, 4096), rng.normal(size=4096) * sizes]
    ) * np.float32(0.02)
    assert np.all(np.linalg.norm(quantize(x, type).dequantize() - x, axis=1) < GGML[type])


@pytest.mark.parametrize("type", GGML)
@pytest.mark.parametrize("size, shift", [(1e-3, 0), (1e3, 0), (1, 5), (1, -5), (0, 1), (0, -1)])
def test_k_types_at_other_sizes_and_offsets(type, size, shift):
    x = size * normal(4, 256) + shift
    assert np.abs(quantize(x, type).dequantize() - x).max() < 1.3 * np.abs(x).max() / 2 ** int(type[1])


@pytest.mark.parametrize("type", ["q4_0", "q4_1", "q5_0", "q5_1", "q8_0"])
def test_ties_round_as_in_the_gguf_package(type):
    x = np.random.default_rng(0).integers(-4, 5, (60, 32)).astype(np.float32)
    x = np.concatenate([x, abs(x), abs(x) + 1, -abs(x) - 1, np.clip(x * 31.5, -127, 127), x * 1e4])
    kind = gguf.GGMLQuantizationType[type.upper()]
    np.testing.assert_array_equal(
        quantize(x, type).dequantize(), gguf.dequantize(gguf.quantize(x, kind), kind)
    )


@pytest.mark.parametrize(
    "type, answer, size", [("nf4_single", -103.358445508, 16200), ("nf4", -103.350778, 14862)]
)
def test_nf4_gives_bitsandbytes_recorded_values(type, answer, size):
    q = quantize(np.float32(np.random.default_rng(0).standard_t(5, (288, 100)) * 0.02), type)
    assert digest([q.dequantize()]) == pytest.approx(answer, abs=3e-7) and q.data.shape == (size,)


@pytest.mark.parametrize("type", ["nf4", "nf4_single"])
@pytest.mark.parametrize("shape", [(1, 1), (3, 65), (5, 96), (2, 64 * 300)])
def test_nf4_reads_rows_as_one_run(type, shape):
    x = normal(*shape)
    q = quantize(x, type).dequantize()
    assert np.array_equal(q.ravel(), quantize(x.ravel(), type).dequantize()) and np.abs(q - x).max() < 0.7


@pytest.mark.parametrize("type", ["q8_0", "bfloat16"])
def test_the_error_is_the_relative_distance(type):
    x = normal(3, 4096 + 64)
    stored, error = convert("x", kernels.Stored.of(x), type)
    assert error == pytest.approx(np.linalg.norm(stored.decoded() - x) / np.linalg.norm(x), rel=1e-4)
    assert distance(*[kernels.Stored.of(0 * x)] * 2) == 0


def test_int4_becomes_q4_0_without_loss():
    source = kernels.encode(normal(3, 96), "int4_g32")
    stored, error = convert("x", source, "q4_0")
    assert (stored.format, error) == ("q4_0", 0) and np.array_equal(stored.decoded(), source.decoded())


def test_names_fallbacks_and_sizes():
    assert [format_named(n) for n in ("F16", "uint2", "int8_channel")] == [
        "float16",
        "uint2_g32",
        "int8_channel",
    ]
    assert [fitting(f, 96) for f in ("q4_k", "q5_k", "q6_k", "q4_0", "nf4")] == [
        "q5_0",
        "q5_1",
        "q8_0",
        "q4_0",
        "nf4",
    ]
    assert (fitting("q4_k", 512), fitting("q4_k", 33)) == ("q4_k", "float16")
    assert (
        repr(q := quantize(normal(2, 3, 64), "q4_0"))
        == "Quantized(q4_0, shape=(2, 3, 64), 4.5 bits per weight)"
    )
    assert (q.data.shape, quantize(normal(2, 3), "f16").data.shape) == ((2, 3, 36), (2, 6))


@pytest.mark.parametrize(
    "type, options, message",
    [
        ("int4_g32_scaled", {}, "no type"),
        ("int4", {"method": "moving_average"}, "no method"),
        *[("int4", {"method": "percentile", "percentile": p}, "above 50") for p in (49, 50, 100.5)],
        *[("int4", {"method": m, "percentile": 99}, "goes with") for m in ("mse", "min_max")],
    ],
)
def test_refusals(type, options, message):
    with pytest.raises(en.InputError, match=message):
        quantize(normal(2, 32), type, **options)


@pytest.mark.parametrize("span, group", [("g16", 16), ("g48", 48), ("channel", 40), ("tensor", 120)])
@pytest.mark.parametrize("percentile", [50.5, 90, 100])
def test_affine_percentiles_are_numpys_and_include_zero(span, group, percentile):
    x = normal(3, 40) + np.float32([[0], [9], [-9]])
    rows = x.reshape(1, -1) if span == "tensor" else x
    parts = [
        np.percentile(rows[:, at : at + group], [100 - percentile, percentile], 1)
        for at in range(0, rows.shape[1], group)
    ]
    low, high = np.stack(parts, 2)
    assert_close(
        find_ranges(Affine(f"uint4_{span}"), x, "percentile", percentile), [low.clip(None, 0), high.clip(0)]
    )


@pytest.mark.parametrize("type", ["int2", "uint4_g8", "int8_channel"])
def test_affine_mse_takes_the_best_of_twenty_ranges(type):
    x, affine = normal(5, 32) ** 3, Affine(format_named(type))
    grids = [
        kernels.Stored.from_bytes(affine.pack(x, 0.93**n * affine.extremes(x))[0], affine.name, x.shape)
        for n in range(20)
    ]
    found = [quantize(x, type, method="mse").dequantize(), *(grid.decoded() for grid in grids)]
    ours, *tried = (np.square(y - x).reshape(-1, affine.group(32)).sum(1) for y in found)
    np.testing.assert_allclose(ours, np.min(tried, 0), rtol=1e-5)


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize("kind", ["int", "uint"])
@pytest.mark.parametrize("span", ["g8", "g48", "channel", "tensor"])
def test_affine_rounding_follows_its_equation(bits, kind, span):
    x, columns, middle = normal(3, 1100) + 0.3, np.linspace(0.5, 2, 1100, dtype=np.float32), 2 ** (bits - 1)
    affine = Affine(name := f"{kind}{bits}_{span}_scaled")
    low, high = ranges = 0.8 * affine.extremes(x / columns)
    scales, zeros = grid(ranges, affine.bits, affine.symmetric)
    exact = (
        np.maximum(-low / middle, high / (middle - 1)) if kind == "int" else (high - low) / (2 * middle - 1)
    )
    assert np.all((exact <= scales) & (scales <= exact * (1 + 2**-7)))
    assert np.all(zeros == (middle if kind == "int" else np.rint(-low / scales)))
    scales, zeros = (np.repeat(part, affine.group(1100), 1)[:, :1100] for part in (scales, zeros))
    codes = np.clip(np.rint(x / columns * (1 / scales)) + zeros, 0, 2 * middle - 1)
    stored = Rounding(name, columns=columns, ranges=ranges)(x)
    assert_close(stored.decoded(), (codes - zeros) * scales * columns, 1e-6)
    assert_close(kernels.matmul(x, stored, transposed=True), x @ stored.decoded().T)


@pytest.mark.parametrize("method, expected", [("min_max", 3), ("moving_average", 1.2)])
def test_affine_ranges_follow_the_weights(method, expected):
    rounding = Rounding("int8_tensor", method)
    for size in 1, 3:
        rounding.observe(np.float32([[[-2 * size, size]]]))
    assert rounding.ranges.ravel() == pytest.approx([-2 * expected, expected])


@pytest.mark.parametrize("method, expected", [("min_max", 7), ("moving_average", 1.54), ("percentile", 3)])
def test_affine_inputs_are_summed_up_over_batches(method, expected):
    inputs, channels = Inputs(method, 100), np.float32([1e-3, -0.5, 1, 4, 1e3])
    for size in 1, 7, 1:
        inputs.observe(size * np.array([[channels, channels / 2]]))
    assert inputs.sizes == pytest.approx(expected * abs(channels))
    assert inputs.columns() == pytest.approx([2, 2**0.5, 1, 0.5, 0.125])


def awkward():
    """Rows on which each choice of an encoder shows: heavy tails, offsets, zeros, ties, and very large and small sizes."""
    rng, sizes = np.random.default_rng(0), [[1], [1e-2], [1e-4], [1e-6], [30], [1e3]]
    rows = [
        *rng.standard_t(3, (6, 4352)) * sizes,
        *rng.normal([[2], [-2], [30]], 1, (3, 4352)),
        *rng.integers(-4, 5, (2, 4352)),
    ]
    sparse = rng.normal(size=4352) * (rng.random(4352) < 0.03)
    uneven = rng.normal(size=4352) * np.repeat(10 ** rng.uniform(-3, 0, 272), 16)
    return np.float32(
        [*rows, sparse, uneven, abs(uneven), np.zeros(4352), np.repeat(rng.normal(size=136), 32)]
    )


# These are our own bytes, and say nothing of quality. Renew one only for a change that the tests beside ggml accept.
CHECKSUMS = {
    "q4_0": 134135076,
    "q4_1": 3133265660,
    "q5_0": 3103043908,
    "q5_1": 1060726742,
    "q8_0": 2333612977,
    "q4_k": 1606720885,
    "q5_k": 2075972273,
    "q6_k": 376494187,
    "q2_k": 676236597,
    "q3_k": 3403588526,
    "iq4_nl": 530628795,
    "iq4_xs": 2973867563,
    "nf4": 4130343687,
    "nf4_single": 1109013811,
    "int2": 3328499293,
    "uint4": 3694985115,
    "int8_channel": 1299884238,
}


@pytest.mark.parametrize("type", CHECKSUMS)
def test_a_model_quantizes_to_the_same_bytes_on_every_machine(type):
    assert zlib.crc32(quantize(awkward(), type).data) == CHECKSUMS[type]


@pytest.mark.parametrize("type", ["q4_0", "q5_1", "q8_0", "q4_k", "q6_k", "nf4", "int4"])
@pytest.mark.parametrize("at", [0, 255, 4095, 4096, -1])
def test_a_nan_is_found_wherever_it_is(type, at):
    (x := normal(2, 4352))[1, at] = np.nan
    with pytest.raises(en.InputError, match="cannot hold"):
        quantize(x, type)


@pytest.mark.parametrize(
    "type, largest", [("q4_0", 8), ("q5_0", 16), ("q4_1", 1), ("q8_0", 127), ("q4_k", 16), ("q6_k", 3000)]
)
def test_the_largest_value_that_a_type_holds(type, largest):
    x = np.linspace(-1, 1, 256) * largest * 65504
    assert_close(quantize(0.999 * x, type).dequantize(), x, 0.15)
    with pytest.raises(en.InputError, match="cannot hold"):
        quantize(x, type)
