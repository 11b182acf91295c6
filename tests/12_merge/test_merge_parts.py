"""The parts of a merge, one at a time."""

import json
import re
from pathlib import Path

import numpy as np
import pytest

from entrenar import InputError
from entrenar.merge import merge_arrays, merge_models
from entrenar.merge.adapters import truncated_svd
from entrenar.merge.merging import recipe_for
from entrenar.merge.parents import HEAD, Parent, layer_of
from entrenar.merge.recipes import read_recipe
from entrenar.merge.search import compass_search, search_values, with_values
from entrenar.merge.sparsifying import bernoulli, magnitude, magnitude_outliers
from entrenar.merge.streams import Stream, product
from entrenar.merge.vocabulary import Vocabulary, aligned, choose_template, difference
from entrenar.merge.writing import card, loss_table
from merging import EMBEDDING, config_of, weights
from support import assert_close


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def test_a_large_matrix_is_factored_as_well_as_by_a_full_svd():
    u, _, v = np.linalg.svd(normal(200, 150), full_matrices=False)
    sizes = np.float32(1 / np.sqrt(np.arange(1, 151)))
    b, a, (kept, whole) = truncated_svd(Stream.of(u * sizes @ v), 4)
    assert_close(b @ a, u[:, :4] * sizes[:4] @ v[:4], 1e-3)
    assert (kept, whole) == pytest.approx((np.sum(sizes[:4] ** 2), np.sum(sizes**2)), rel=1e-4)
    assert_close(np.linalg.norm(b, axis=0), np.linalg.norm(a, axis=1))


@pytest.mark.parametrize("rank", [3, 4])
def test_factors_that_are_thin_enough_stay(rank):
    b, a, (kept, whole) = truncated_svd(product(left := normal(9, 3), right := normal(3, 7)), rank)
    assert np.array_equal(b, left) and np.array_equal(a, right) and kept == whole


@pytest.mark.parametrize(
    "sparsify, kept",
    [
        (lambda d: magnitude(d, 0.39), [8, 9, 10]),
        (lambda d: magnitude(d, 0.01), [10]),
        (lambda d: magnitude_outliers(d, 0.3, 0.2), [6, 7, 8]),
        (lambda d: magnitude_outliers(d, 0.8, 0.5), range(1, 9)),
        (lambda d: magnitude_outliers(d, 0.8, 0.1), range(2, 10)),
        (lambda d: bernoulli(d, 0.0, [0], 0.1), []),
    ],
)
def test_what_sparsifying_keeps(sparsify, kept):
    found = sparsify(Stream.of(np.float32([[3, -10, 1, 8, -5], [-2, 9, 4, -7, 6]]))).whole()
    assert sorted(abs(found[found != 0])) == list(kept)


def test_dellas_chances_rise_with_size():
    delta = np.tile(np.float32([0.3, -2, 1, -0.1, 5]), (20_000, 1))
    kept = merge_arrays("della", [delta], 0 * delta, density=0.4) != 0
    assert kept.mean(0) == pytest.approx([0.325, 0.475, 0.4, 0.25, 0.55], abs=0.012)
    for density in 0.15, 0.9:
        with pytest.raises(InputError, match="Lower epsilon"):
            merge_arrays("della", [delta], delta, density=density)


@pytest.mark.parametrize("method", ["dare_linear", "dare_ties", "della"])
def test_what_is_left_to_chance_keeps_its_l1_norm(method):
    merged = merge_arrays(method, [delta := normal(30, 40)], 0 * delta, density=0.3)
    assert np.abs(merged).sum() == pytest.approx(np.abs(delta).sum(), rel=1e-4)


def test_the_compass_finds_the_least_point_within_its_bounds_and_trials():
    tried, axes = [], np.eye(3)

    def loss(point):
        tried.append(tuple(point))
        return np.abs(point - [1.1875, -1, 9]).sum()

    assert compass_search(loss, np.full(3, 0.5), [*axes, *-axes], 2).tolist() == [1.1875, 0, 2]
    assert len(tried) == len(set(tried)) < 40 and tried[:3] == [
        (0.5, 0.5, 0.5),
        (0.75, 0.5, 0.5),
        (1, 0.5, 0.5),
    ]
    assert compass_search(lambda point: -point[0], np.zeros(1), [np.ones(1)], 99).item() == 59 / 4


@pytest.mark.parametrize(
    "method, base, found",
    [
        ("slerp", None, {"t": 1}),
        ("linear", None, {"a": 0, "b": 1}),
        ("task_arithmetic", "c", {"a": 2, "b": 2}),
    ],
)
def test_a_search_keeps_to_the_methods_freedom(method, base, found):
    def loss(recipe, values):
        assert recipe == with_values(recipe, values)
        return -sum(place * value for place, value in enumerate(values.values(), 1))

    assert search_values(recipe_for(["a", "b"], method, base, None, None, {}), {}, loss) == found


@pytest.mark.parametrize(
    "method, base, given, expected",
    [
        ("linear", None, None, [0.5, 0.5]),
        ("linear", "c", [2, 3], [2, 3, 0]),
        ("ties", "c", None, [1, 1]),
        ("ties", "a", None, [None, 1]),
        ("multislerp", "c", None, [0.5, 0.5]),
        ("slerp", None, None, [None, None]),
    ],
)
def test_the_weights_that_flags_stand_for(method, base, given, expected):
    found = [
        source.parameters.get("weight")
        for source in recipe_for(["a", "b"], method, base, given, None, {}).models
    ]
    assert found == expected


def parent(config=(), **shapes):
    return Parent(
        "p", dict(config), {n.replace("__", "."): Stream.of(np.zeros(s)) for n, s in shapes.items()}
    )


def test_what_a_parent_knows_of_its_tensors():
    model = parent(
        h__0__wte__weight=(5, 2), wte__weight=(7, 2), head__bias=7, head__dense=7, head__scale=2, other=7
    )
    assert model.embedding == "wte.weight" and layer_of("a.h.12.b.0.c") == ("a.h", 12, "b.0.c")
    assert [name for name in model.tensors if model.has_token_rows(name)] == ["wte.weight", "head.bias"]
    assert model.untied().tensors[HEAD].shape == (7, 2) and model.untied().config == {
        "tie_word_embeddings": False
    }
    assert HEAD not in parent({"tie_word_embeddings": False}, wte__weight=(7, 2)).untied().tensors
    old = parent({"model_type": "gpt2"}, wte__weight=1, lm_head__weight=1)
    assert list(old.prefixed_like(["x.y", "net.wte.weight"]).tensors) == ["net.wte.weight", HEAD]
    assert old.prefixed_like(["lm_head.wte.weight"]) is old
    assert (old.is_transposed("h.0.c"), old.is_transposed(HEAD), model.is_transposed("h.0.c")) == (
        True,
        False,
        False,
    )


@pytest.mark.parametrize("base, lent", [(None, 15), (0, 10)])
@pytest.mark.parametrize("shape", [(-1,), (-1, 1)])
def test_a_missing_tokens_row_comes_from_the_base_or_the_others(base, lent, shape):
    tensors = [Stream.of(np.float32(rows).reshape(shape)) for rows in ([10, 11], [21, 20], [30])]
    places = [np.array(rows) for rows in ([0, 1, -1, -1], [1, -1, 0, -1], [-1, 0, -1, -1])]
    first, _, third = (tensor.whole().ravel().tolist() for tensor in aligned(tensors, places, base))
    assert (first, third) == ([10, 11, 21, 0], [lent, 30, 21, 0])


def test_vocabularies_differ_by_their_first_token(family):
    assert difference(Path("a"), Path("b")) is None
    assert re.fullmatch(r"'<x>' is \d+ in one and missing in the other", difference(Path("xy"), Path("zy")))
    for name in "one", "two":
        Path(name).mkdir()
        Path(name, "vocab.txt").write_text(name)
    assert "vocab.txt files differ" in difference(Path("one"), Path("two"))
    assert "different kinds" in difference(Path("one"), Path("a"))


def test_a_chosen_template_replaces_every_older_copy(family):
    assert (
        "[INST]" in choose_template(" Mistral", Path("a"), [])
        and choose_template("auto", Path("a"), [Path("b")]) is None
    )
    for wanted, folder, message in (
        ("vicuna", Path("a"), "not supported"),
        ("chatml", None, "needs a tokenizer"),
    ):
        with pytest.raises(InputError, match=message):
            choose_template(wanted, folder, [])
    (out := Path("out")).mkdir()
    (out / "chat_template.json").write_text("{}")
    Vocabulary(Path("a"), "{{ messages }}").write(out)
    assert (
        not (out / "chat_template.json").exists()
        and (out / "chat_template.jinja").read_text() == "{{ messages }}"
    )
    assert config_of(out, "generation_config.json") == config_of("a", "generation_config.json")


def test_the_card_and_the_table():
    losses = {"a": {"one.jsonl": 1.5, "2": 10}, "a much longer name": {"one.jsonl": 2, "2": 3}}
    assert loss_table(losses).splitlines() == [
        "held-out loss       one.jsonl        2",
        "a                      1.5000  10.0000",
        "a much longer name     2.0000   3.0000",
    ]
    recipe = recipe_for(["````", "b"], None, None, None, None, {})
    text = card(recipe, ["org/one@main", "org/one+lora", "plain"], "", losses, "peft")
    assert text.startswith("---\nbase_model:\n- org/one\nlibrary_name: peft\n") and "\n`````yaml\n" in text
    assert text.endswith(f"## Loss\n\n```\n{loss_table(losses)}\n```\n")


def test_slices_cut_the_configs_lists_and_the_default_seed_is_0(family):
    Path("own").mkdir()
    Path("own/model.safetensors").symlink_to(Path("a/model.safetensors").resolve())
    Path("own/config.json").write_text(
        json.dumps(config_of("a") | {"layer_kinds": [*"wxyz"], "layer_sizes": [1], "ids": [*"wxyz"]})
    )
    slices = [{"sources": [{"model": "own", "layer_range": span}]} for span in ([2, 4], [0, 1])]
    merged = merge_models({"merge_method": "passthrough", "slices": slices}, "out")
    config, up = config_of("out"), "model.layers.{}.mlp.up_proj.weight".format
    assert [config[key] for key in ("num_hidden_layers", "layer_kinds", "layer_sizes", "ids")] == [
        3,
        [*"yzw"],
        [1],
        [*"wxyz"],
    ]
    assert all(
        np.array_equal(weights("out")[a], weights("a")[b])
        for a, b in [(up(2), up(0)), (EMBEDDING, EMBEDDING)]
    )
    assert "--seed 0`" in Path("out/README.md").read_text() and repr(merged).startswith("Merged into out")
    assert read_recipe("out/mergekit_config.yml").to_yaml() == merged.recipe


@pytest.mark.parametrize("options", [{"seed": -1}, {"rank": 0}])
def test_a_seed_or_rank_that_is_too_low(family, options):
    with pytest.raises(InputError, match="at least"):
        merge_models(["lora1"], "out", **options)
    assert merge_models(["lora1"], "out", rank=1).kept < 1
