"""Properties of each merge method, on plain arrays."""

import hypothesis
import numpy as np
import pytest
from hypothesis import strategies as st

from entrenar import InputError
from entrenar.merge import merge_arrays, streams
from entrenar.merge.methods import METHODS

RANDOM = ["dare_linear", "dare_ties", "della"]
SPARSE = [name for name, method in METHODS.items() if "density" in method.each]
SHAPES = st.sampled_from([(), (1,), (13,), (7, 11), (9, 1), (3, 5, 7)])
SEEDS = st.integers(0, 2**32)


@pytest.fixture(autouse=True, scope="module")
def small_blocks():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(streams, "BLOCK", 30)
        yield


def arrays(count, shape=(7, 11), seed=0):
    return list(np.random.default_rng(seed).standard_normal((count, *shape), np.float32))


def merged(method, models, base, **parameters):
    """Any method on as many of the models as it takes, with 0.3 for a parameter that it needs."""
    chosen = METHODS[method]
    models = models[: int(min(chosen.most, len(models)))]
    needed = {key: 0.3 for key, default in chosen.shared.items() if default is None}
    return merge_arrays(method, models, None if chosen.base == "another" else base, **needed | parameters)


def close(ours, theirs):
    assert ours.shape == np.shape(theirs) and ours.dtype == np.float32
    np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=1e-5, equal_nan=False)


@pytest.mark.parametrize("method", METHODS)
@hypothesis.given(shape=SHAPES, seed=SEEDS)
def test_a_model_merged_with_itself_is_itself(method, shape, seed):
    [x] = arrays(1, shape, seed)
    close(merged(method, [x, x, x], x, **({"density": 0.4} if method in SPARSE else {})), x)


@pytest.mark.parametrize("method", ["task_arithmetic", "multislerp", *SPARSE])
def test_one_tune_at_full_weight_and_density_is_that_tune(method):
    base, tuned = arrays(2)
    close(merge_arrays(method, [tuned], base), tuned)


@pytest.mark.parametrize("method", [name for name, method in METHODS.items() if method.most >= 3])
@hypothesis.given(order=st.permutations(range(3)), seed=SEEDS)
def test_the_order_of_models_does_not_matter(method, order, seed):
    base, *changes = arrays(4, seed=seed)
    models = np.array([base + change + 1 for change in changes])
    own = {"weight": [0.2, 1.1, 0.6], "density": [1, 1, 1] if method in RANDOM else [0.3, 0.9, 0.5]}
    own = {key: np.array(values) for key, values in own.items() if key in METHODS[method].each}
    shuffled = {key: values[order] for key, values in own.items()}
    close(merged(method, models[order], base, **shuffled), merged(method, models, base, **own))


@hypothesis.given(t=st.floats(0, 1), shape=SHAPES, seed=SEEDS)
def test_slerp_has_its_end_points_and_is_the_same_backwards(t, shape, seed):
    a, b = arrays(2, shape, seed)
    assert np.array_equal(merge_arrays("slerp", [a, b], t=0), a)
    assert np.array_equal(merge_arrays("slerp", [a, b], t=1), b)
    close(merge_arrays("slerp", [a, b], t=t), merge_arrays("slerp", [b, a], t=1 - t))


@hypothesis.given(t=st.floats(0, 1))
def test_slerp_stays_on_the_sphere_and_turns_evenly(t):
    a, b = (x / np.linalg.norm(x) for x in arrays(2))
    between = merge_arrays("slerp", [a, b], t=t)
    assert np.linalg.norm(between) == pytest.approx(1, abs=1e-5)
    assert np.vdot(a, between) == pytest.approx(np.cos(t * np.arccos(np.vdot(a, b))), abs=1e-5)


@pytest.mark.parametrize("method", ["linear", "multislerp", "task_arithmetic", *SPARSE])
def test_all_the_weight_on_one_model_gives_that_model(method):
    base, a, b = arrays(3)
    close(merged(method, [a, b], base, weight=[0, 1]), b)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("factors", [(1, 1, 1), (1, -1, 1), (0, 1, -1), (0, 0, 0), (1, 0, 0), (0, 1, 0)])
def test_equal_opposite_and_zero_tensors_give_finite_results(method, factors):
    base, *models = (factor * arrays(1)[0] for factor in factors)
    assert np.abs(merged(method, models, base)).max() <= 3.01 * np.abs(arrays(1)[0]).max()


@pytest.mark.parametrize("method", SPARSE)
def test_density_0_is_the_base(method):
    base, *models = arrays(3)
    assert np.array_equal(merge_arrays(method, models, base, density=0), base)


@pytest.mark.parametrize("method", ["ties", "breadcrumbs"])
@hypothesis.given(density=st.floats(0.02, 1), seed=SEEDS)
def test_trimming_keeps_exactly_its_share_among_many_equal_values(method, density, seed):
    tuned = np.random.default_rng(seed).choice([-2, -1, 1, 2], (7, 11))
    kept = merge_arrays(method, [tuned], np.zeros((7, 11)), density=density)
    assert np.count_nonzero(kept) == int(density * 77) and np.all((kept == 0) | (kept == tuned))


@pytest.mark.parametrize("method", ["dare_linear", "dare_ties"])
def test_dare_is_the_tune_on_average(method):
    base, change = arrays(2, (1000,))
    draws = np.array([merge_arrays(method, [base + change], base, density=0.25, seed=s) for s in range(1000)])
    assert np.mean(draws != base) == pytest.approx(0.25, abs=0.005)
    spread = np.abs(change) * np.sqrt(0.75 / 0.25 / len(draws))
    assert np.all(np.abs(draws.mean(0) - base - change) < 4.5 * spread + 1e-5)
    assert np.vdot(draws.mean(0) - base, change) / np.vdot(change, change) == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize("method", RANDOM)
def test_a_seed_gives_the_same_bytes_and_each_model_its_own_mask(method):
    base, a = arrays(2, (40, 50))
    first, again, other = (merge_arrays(method, [a, a], base, density=0.5, seed=s) for s in (3, 3, 4))
    assert first.tobytes() == again.tobytes() != other.tobytes()
    assert np.mean(first == base) == pytest.approx(0.25, abs=0.04)


def test_the_inputs_are_left_alone():
    given = arrays(3)
    for method in METHODS:
        merged(method, given[1:], given[0], **({"density": 0.5} if method in SPARSE else {}))
    assert np.array_equal(given, arrays(3))


@pytest.mark.parametrize(
    ("method", "options", "words"),
    [
        ("sce", {}, "'sce' is not supported"),
        ("ties", {}, "needs a base"),
        ("slerp", {}, "needs the parameter t"),
        ("slerp", {"base": [0], "t": 0.5}, "exactly 1 model besides the base"),
        ("linear", {"density": 0.5}, "no parameter 'density'"),
        ("linear", {"base": [0]}, "no use for a base"),
        ("linear", {"weight": [1, -1]}, "add up to 0"),
        ("linear", {"weight": [1, 2, 3]}, "one number for each"),
        ("ties", {"base": [0], "density": 2}, "from 0 to 1"),
        ("ties", {"base": [0, 0]}, "one shape"),
        ("della", {"base": [0], "density": 0.9}, "Lower epsilon"),
    ],
)
def test_refusals(method, options, words):
    with pytest.raises(InputError, match=words):
        merge_arrays(method, [[1], [2]], **options)
