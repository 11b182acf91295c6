"""What the chapters on stored weights and runs say in NumPy, against what is compiled."""

import sys

import numpy as np
import psutil
import pytest

from entrenar import kernels
from entrenar.formats.safetensors import Safetensors, save_safetensors
from entrenar.kernels import hadamard, integers, runs, short_sums, stored, winograd
from entrenar.kernels.compiler import WIDTH, Floats, OutFloats, OutRows, kernel
from entrenar.kernels.runs import OutByteRow, OutBytes, get_half, put_half, read, write
from entrenar.kernels.updates import places
from entrenar.kernels.vectors import load, store

BYTES = np.random.default_rng(0).integers(256, size=300, dtype=np.uint8)
VALUES = np.float32(np.random.default_rng(0).integers(-9, 9, 40) / 2)


def both_ways(function, *arguments):
    """The arguments after a call of `function` as Python, and after a call as machine code."""
    copies = [[x.copy() for x in arguments] for _ in range(2)]
    function(*copies[0])
    kernel(function)(*copies[1])
    for plain, compiled in zip(*copies):
        np.testing.assert_array_equal(plain, compiled)
    return copies[0]


@pytest.mark.parametrize(
    "bits, across, signed, shift",
    [(1, None, False, 0), (4, 16, False, 0), (2, 32, False, 4), (8, None, True, 0)],
)
def test_fields(bits, across, signed, shift):
    get, put = runs.field(bits, across, signed)

    def copy(source: OutByteRow, target: OutByteRow, out: OutFloats) -> None:
        write(out, 0, get(source, 3, shift))
        put(target, 5, shift, get(source, 3, shift))

    _, target, out = both_ways(copy, BYTES, 0 * BYTES, np.zeros(32, np.float32))
    assert (
        np.array_equal(get(target, 5, shift), out) and (out.min() < 0) == signed and 0 < out.max() < 2**bits
    )


def test_operations_on_runs():
    pairs = np.arange(512, dtype=np.float32).reshape(256, 2)

    def each(x: Floats, row: OutByteRow, out: OutRows) -> None:
        run = read(x, 1, 0)
        write(out[0], 2, runs.less(run, read(x, 12, 0), runs.nearest(run), runs.magnitude(run)))
        write(out[1], 20, read(x, 30, 7))
        write(out[2], 0, runs.look_up(row, 3, pairs))
        out[3, 0], out[3, 1], out[3, 2] = runs.summed(run), runs.lowest(run), runs.highest(run)

    assert both_ways(each, VALUES, BYTES, np.zeros((4, 40), np.float32))[2][1, 35] == 7


def test_shuffles_of_runs():
    def each(x: Floats, out: OutRows) -> None:
        write(out[0], 0, runs.first_half_twice(read(x, 0, 0)))
        write(out[1], 0, runs.evens_then_odds(read(x, 0, 0)))

    twice, parted = both_ways(each, np.arange(32, dtype=np.float32), np.zeros((2, 32), np.float32))[1]
    assert twice.tolist() == [*range(16)] * 2 and parted.tolist() == [*range(0, 32, 2), *range(1, 32, 2)]


def test_operations_on_the_bits_of_vectors():
    def each(x: Floats, y: Floats, numbers: Floats, out: OutRows) -> None:
        for at in places(0, x):
            a, b, small = load(x, at), load(y, at), load(numbers, at)
            store(out[0], at, winograd._add_shorts(a, b))
            store(out[1], at, winograd.subtract_sums(a, b))
            store(out[2], at, short_sums._subtract_shorts(a, b))
            store(out[3], at, short_sums._sums_of_eight(small))
            store(out[4], at, integers._pair(a, b))
            store(out[5], at, integers._as_floats(a))
            store(out[6], at, hadamard._append(a, small + integers.ROUNDER))
            store(out[7], at, hadamard._signed(a))

    x, y = np.random.default_rng(0).integers(1 << 32, size=(2, WIDTH), dtype=np.uint32).view(np.float32)
    out = both_ways(each, x, y, np.arange(WIDTH, dtype=np.float32), np.zeros((8, WIDTH), np.float32))[-1]
    assert out[3, :8].tolist() == [28] * 8


def test_halves_are_numpys():
    @kernel
    def there_and_back(x: OutFloats, out: OutBytes) -> None:
        for i in range(len(x)):
            put_half(out[i], 0, x[i])
            x[i] = get_half(out[i], 0)

    every = np.arange(0x7C00, dtype=np.uint16).view(np.float16).astype(np.float32)
    middles = (every[1:] + every[:-1]) / 2
    x = np.concatenate([every, -every, middles, np.nextafter(middles, 0), np.nextafter(middles, 1e9)])
    expected, out = x.astype(np.float16), np.zeros((len(x), 2), np.uint8)
    there_and_back(x, out)
    assert out.tobytes() == expected.tobytes() and np.array_equal(x, expected)


def test_bfloat16_is_the_nearest_top_half_of_a_float32():
    top = np.arange(0x7F80, dtype=np.uint32)
    for low, expected in (0, top), (0x7FFF, top), (0x8000, top + top % 2), (0x8001, top + 1):
        for sign in 0, 0x8000:
            encoded = kernels.encode(((top | sign) << 16 | low).view(np.float32), "bfloat16")
            assert np.array_equal(encoded.decoded().view(np.uint32), (expected | sign) << 16)
    special = np.uint32([0x7F800000, 0x7F800001, 0xFFFFFFFF]).view(np.float32)
    for format in "bfloat16", "float16":
        np.testing.assert_array_equal(kernels.encode(special, format).decoded(), [np.inf, np.nan, np.nan])


@pytest.mark.parametrize("format", kernels.BYTES_PER_VALUE)
def test_stored_arrays(format):
    weight = kernels.encode(VALUES.reshape(2, 4, 5), format)
    assert (
        weight.data.shape == (8, 5 * kernels.BYTES_PER_VALUE[format])
        and kernels.encode(weight, format) is weight
    )
    assert np.array_equal(weight.take([7, 0]), VALUES.reshape(8, 5)[[7, 0]]) and weight.take([]).shape == (
        0,
        5,
    )
    assert np.array_equal(kernels.decoded(weight).ravel(), VALUES) and kernels.decoded(VALUES) is VALUES
    assert np.array_equal(getattr(stored, f"_{format}")(weight.data.ravel(), 3), VALUES[3 : 3 + WIDTH])
    assert kernels.encode(kernels.encode(np.array(2.5), format), "float32").decoded().tolist() == 2.5
    for rows in [8], [0, 9], [-1, 0]:
        with pytest.raises(IndexError, match="8 rows"):
            weight.take(rows)


@pytest.mark.skipif(sys.platform != "linux", reason="counts mapped pages")
def test_letting_go_frees_mapped_pages_and_keeps_the_values(tmp_path):
    save_safetensors(tmp_path / "file", {"a": np.ones(7, np.float32), "b": np.ones(1 << 22, np.float32)})
    weight, held = Safetensors(tmp_path / "file")["b"], []
    for _ in range(2):
        assert weight.decoded().min() == 1
        before = psutil.Process().memory_info().rss
        weight.release_pages()
        held.append(before - psutil.Process().memory_info().rss)
    assert min(held) > 12 << 20
    (plain := kernels.Stored.of(VALUES.copy())).release_pages()
    assert np.array_equal(plain.decoded(), VALUES)


@pytest.mark.skipif(sys.platform != "linux", reason="counts mapped pages")
def test_letting_go_frees_the_neighbours_that_a_read_brought_in(tmp_path):
    path = tmp_path / "file"
    save_safetensors(path, {str(i): np.full(75_000, i, np.float32) for i in range(40)})
    file = Safetensors(path)
    for i in np.random.default_rng(0).permutation(40):
        assert (file[str(i)].decoded() == i).all()
        file[str(i)].release_pages()
    assert [each.rss for each in psutil.Process().memory_maps() if each.path == str(path)] == [0]


@pytest.mark.skipif(sys.platform != "linux", reason="counts mapped pages")
def test_letting_go_keeps_the_pages_of_other_tensors(tmp_path):
    save_safetensors(path := tmp_path / "file", dict.fromkeys("abc", np.ones(1 << 22, np.float32)))
    file = Safetensors(path)
    assert all(file[name].decoded().min() == 1 for name in "abc")
    file["b"].release_pages()
    (held,) = (each.rss for each in psutil.Process().memory_maps() if each.path == str(path))
    assert 28 << 20 <= held <= 33 << 20
