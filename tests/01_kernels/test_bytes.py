"""Products in 8 bits, against their equation in NumPy's exact integers, and `dtype: int8`. `make test-arm` runs these on Arm."""

import numpy as np
import pytest

import entrenar as en
from encoders import save_encoder
from entrenar import kernels
from entrenar.kernels import hadamard, products, short_sums
from resuming import outcome, stopped, unbroken
from support import tiny_model, write_rows

pytestmark = pytest.mark.usefixtures("several_threads")
HADAMARD = np.array([[(-1) ** (i & j).bit_count() for j in range(64)] for i in range(64)]) * hadamard.SIGNS
BYTES = [row for row in products.MICRO_KERNELS if row.operands == "int8"]
VNNI = next(row for row in BYTES if row.instruction.feature == "avx512vnni")
VNNI = VNNI._replace(
    instruction=VNNI.instruction._replace(feature="")
)  # spelled out, so that any CPU runs it
ROWS = [VNNI, *filter(products.can_run, BYTES)]
each_row = pytest.mark.parametrize("row", ROWS, ids=lambda row: row.instruction.name)


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def rounded(x, row):
    """The integers and scales of some rows."""
    x = (np.pad(x, [(0, 0), (0, -x.shape[1] % 64)]).reshape(len(x), -1, 64) @ HADAMARD.T).reshape(len(x), -1)
    scale = abs(x).max(1) / 127
    if row.pieces is short_sums.pieces:
        lengths = np.sqrt((x.reshape(len(x), 2, 2, -1, 8) ** 2).sum((2, 4)))
        scale = np.maximum(abs(x).max(1) / 90, lengths.max((1, 2)) / 179)
    return np.rint(x / scale[:, None]), scale / 8


def by_the_equation(a, b, row):
    (x, left), (y, right) = rounded(a, row), rounded(b.T, row)
    return (x @ y.T) * np.outer(left, right)


def multiplied(a, b, transposed):
    return kernels.matmul(a, kernels.Stored.of(b.T if transposed else b), transposed, operands="int8")


@each_row
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("m, k, n", [(33, 32, 32), (47, 65, 41), (40, 576, 99), (35, 768, 70)])
def test_the_kernel_is_its_equation(row, transposed, m, k, n, micro_kernel):
    micro_kernel(row)
    a, b = normal(m, k), normal(k, n)
    differences = abs(multiplied(a, b, transposed) - by_the_equation(a, b, row))
    # In float32 a value can fall on the other side of a half, which moves one row or column by one level.
    assert np.quantile(differences, 0.85) < 2e-5 and differences.max() < 0.2


@each_row
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("scale", [2.0**-20, 2.0**20])
def test_the_equation_holds_at_any_scale(row, transposed, scale, micro_kernel):
    micro_kernel(row)
    a, b = normal(47, 65), normal(65, 41)
    assert np.array_equal(multiplied(scale * a, b / scale, transposed), multiplied(a, b, transposed))


@each_row
@pytest.mark.parametrize("transposed", [False, True])
def test_no_sum_saturates_or_overflows(row, transposed, micro_kernel):
    """Rows that rotate into the largest integers, in runs of every length, meet themselves and their opposites."""
    micro_kernel(row)
    places = np.arange(768)
    worst = [
        np.ones(768),
        *(places % 192 < run for run in range(1, 18)),
        *(places // 192 == q for q in range(4)),
    ]
    a = (np.array(worst, np.float64).reshape(-1, 64) @ HADAMARD).reshape(-1, 768).astype(np.float32)
    a = np.concatenate([a, -a])
    expected = by_the_equation(a, a.T, row)
    np.testing.assert_allclose(
        multiplied(a, a.T.copy(), transposed), expected, rtol=1e-5, atol=1e-5 * expected.max()
    )


SIGNED = VNNI._replace(instruction=VNNI.instruction._replace(unsigned=False, intrinsic="sdot"))


@pytest.mark.parametrize("row", [SIGNED, *(row for row in ROWS[1:] if row.pieces is not short_sums.pieces)])
def test_every_instruction_with_32_bit_sums_gives_the_same_bits(row, micro_kernel):
    results = []
    for each in VNNI, row:
        micro_kernel(each)
        results.append([multiplied(normal(45, 1601), normal(1601, 70), way) for way in (False, True)])
    np.testing.assert_array_equal(*results)
    assert np.any(results[0])


@each_row
def test_outliers_and_a_common_mean_cost_little(row, micro_kernel):
    micro_kernel(row)
    a, b = normal(60, 1500), normal(1500, 64)
    a[:20, 7], a[20:40], a[59] = 300, a[20:40] + 10, 0
    ours, exact = multiplied(a, b, True), a @ b
    assert (np.linalg.norm(ours - exact, axis=1)[:59] < 0.03 * np.linalg.norm(exact, axis=1)[:59]).all()
    assert not ours[59].any()


@pytest.mark.parametrize("operands, error", [("float32", 1e-5), ("int16", 1e-3), ("int8", 0.025)])
@pytest.mark.parametrize("m, k, n, rank", [(130, 800, 97, 40), (700, 67, 300, 7), (5, 40, 40, 3)])
@pytest.mark.parametrize("transposed", [False, True])
def test_loras_products_are_their_equations(operands, error, m, k, n, rank, transposed):
    a, dy, sides = normal(m, k), normal(m, n), [normal(k, n), normal(k, rank), normal(rank, n)]
    out, narrow = kernels.matmul_through(
        a, *(x.T.copy() if transposed else x for x in sides), 0.5, transposed, operands
    )
    exact = 0.5 * a @ sides[1]
    pairs = [(narrow, exact), (out, a @ sides[0] + exact @ sides[2])]
    assert all(np.linalg.norm(ours - theirs) < error * np.linalg.norm(theirs) for ours, theirs in pairs)
    for ours, theirs in zip(
        kernels.factor_gradients(a, 2 * exact, dy, exact), [2 * exact.T @ a, dy.T @ exact]
    ):
        assert ours.shape == theirs.shape and np.linalg.norm(ours - theirs) < 1e-5 * np.linalg.norm(theirs)


@pytest.fixture
def train(job):
    en.export.save_model(tiny_model(hidden_size=64, intermediate_size=128), "base")
    common = [
        "model.source=base",
        "training.epochs=3",
        "optimizer.lr=1e-3",
        "data.loader.batch_size=5",
        "lora.rank=32",
        "data.val=train.jsonl",
    ]
    return lambda name, *settings, **options: en.train(
        job, [*common, f"output.dir={name}", *settings], **options
    )


ON_X86 = [6.768021, 7.141979, 6.316598, 6.777928, 6.40634, 6.115378]  # in float32


def test_a_short_training_gives_the_losses_that_it_gave_on_x86(train, micro_kernel):
    np.testing.assert_allclose(train("exact").history.loss.dropna(), ON_X86, rtol=1e-4)
    if products.micro_kernel_for("int8").pieces is short_sums.pieces or len(ROWS) == 1:
        micro_kernel(VNNI, only="int8")
    np.testing.assert_allclose(
        train("quick", "training.mixed_precision.dtype=int8").history.loss.dropna(), ON_X86, rtol=5e-3
    )


@pytest.mark.parametrize("lora", [[], ["lora.quantize_base=true"], ["lora.dropout=0.1"], ["lora=null"]])
def test_int8_ends_where_float32_does(train, lora, capsys):
    exact, quick = train("exact", *lora), train("quick", *lora, "training.mixed_precision.dtype=int8")
    assert kernels.products_in_words("int8", "cpu") in capsys.readouterr().err
    assert not np.array_equal(quick.history.loss.dropna(), exact.history.loss.dropna())
    ours, theirs = (run.validations[-1]["val_loss"] for run in (quick, exact))
    assert ours == pytest.approx(theirs, rel=0.01) and theirs < 0.97 * exact.history.loss.dropna().iloc[0]


@pytest.mark.parametrize("dtype", ["auto", "int8"])
def test_an_encoder_ends_where_it_does_in_float32(job, dtype):
    save_encoder("bert", "bert", hidden_size=96, intermediate_size=128)
    animals = ["a red cat sleeps", "the dog barks", "one blue bird sings"]
    rows = [{"text": f"{animals[i % 3]} {i}", "label": "abc"[i % 3]} for i in range(24)]
    write_rows("rows.jsonl", rows)
    manifest = {
        "model": {"source": "bert"},
        "data": {"train": "rows.jsonl", "val": "rows.jsonl", "loader": {"batch_size": 8}},
        "optimizer": {"lr": 1e-3},
        "training": {"epochs": 6},
    }
    exact, quick = (
        en.train(manifest, [f"output.dir={name}", *settings])
        for name, settings in [("exact", []), ("quick", [f"training.mixed_precision.dtype={dtype}"])]
    )
    assert not np.array_equal(quick.history.loss.dropna(), exact.history.loss.dropna())
    ours, theirs = (run.validations[-1]["val_loss"] for run in (quick, exact))
    assert ours == pytest.approx(theirs, rel=0.01) and theirs < 0.97 * np.log(3)


@pytest.mark.parametrize("dtype", ["auto", "int8"])
def test_a_resumed_run_has_the_same_bits_on_other_threads(train, job, dtype):
    settings = [
        "model.source=base",
        "lora.rank=32",
        "training.epochs=2",
        f"training.mixed_precision.dtype={dtype}",
    ]
    expected = unbroken(job, settings)
    stopped(job, settings, 2)
    en.set_num_threads(2)
    en.train(job, settings, resume=True)
    assert outcome() == expected
