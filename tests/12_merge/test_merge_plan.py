"""Which tensors and parameters a merge takes, on parents small enough to work out by hand, and what it writes."""

import json

import numpy as np
import pytest

from entrenar import InputError
from entrenar.merge import merge_models
from entrenar.merge.parents import HEAD, Parent
from entrenar.merge.plan import check_counts, made_alike, planned_model
from entrenar.merge.recipes import read_recipe
from entrenar.merge.streams import Stream
from entrenar.merge.vocabulary import Vocabulary
from entrenar.merge.writing import check_output, write
from merging import weights

NAMES = ["embed_tokens.weight", "layers.0.w", "layers.1.w", "layers.2.w", "norm.weight"]


def parent(name, values, dtype=np.float32, **config):
    """Three layers, and one number for each tensor."""
    tensors = {n: Stream.of(np.array([v], dtype)) for n, v in zip(NAMES, np.broadcast_to(values, 5))}
    return Parent(name, {"num_hidden_layers": 3} | config, tensors)


def planned(recipe, *parents, seed=0, places=()):
    recipe = read_recipe({"merge_method": "linear"} | recipe)
    check_counts(recipe)
    return planned_model(recipe, made_alike(parents), Vocabulary(None, places=dict(places)), seed)


def values(model):
    return {name: tensor.whole().item() for name, tensor in model.tensors.items()}


def source(model, span=None, **parameters):
    return {"model": model, "layer_range": span, "parameters": parameters}


def test_a_gradient_runs_over_the_layers_and_the_rest_take_its_first_value():
    recipe = {"merge_method": "passthrough", "models": [source("a", scale=[2, 4, 10, 12, 20])]}
    assert values(planned(recipe, parent("a", 1))) == dict(zip(NAMES, [2, 2, 10, 20, 2]))


def test_each_slice_has_its_own_gradient_and_the_ends_come_from_the_end_slices():
    slices = [
        {"sources": [source("a", [1, 3], scale=[1, 2])]},
        {"sources": [source("b", [0, 1], scale=[1, 3])]},
    ]
    parents = parent("a", [1, 2, 3, 4, 5]), parent("b", [10, 20, 30, 40, 50])
    result = planned({"merge_method": "passthrough", "slices": slices}, *parents)
    assert values(result) == dict(zip(NAMES, [1, 3, 2 * 4, 3 * 20, 50]))


def test_a_models_parameter_beats_its_slices_which_beats_the_recipes():
    own = source("a", [0, 3], scale=[{"filter": "layers.0", "value": 2}])
    part = {"sources": [own], "parameters": {"scale": [{"filter": "layers", "value": 3}]}}
    recipe = {"merge_method": "passthrough", "slices": [part], "parameters": {"scale": 5}}
    assert values(planned(recipe, parent("a", 1))) == dict(zip(NAMES, [5, 2, 3, 3, 5]))


def test_a_list_with_an_entry_for_each_layer_follows_the_first_source():
    lists = {"layer_types": [*"xyz"], "layer_few": [1], "layer_many": [1, 2, 3, 4], "ids": [*"xyz"]}
    slices = [
        {"sources": [source("a", [2, 3]), source("b", [0, 1])]},
        {"sources": [source("b", [0, 2]), source("a", [1, 3])]},
    ]
    parents = parent("a", 1, **lists), parent("b", 1, layer_types=[*"uvw"])
    config = planned({"slices": slices, "parameters": {"weight": 1}}, *parents).config
    assert {key: config[key] for key in lists} == lists | {"layer_types": [*"zuv"]}


def test_only_rows_that_belong_to_tokens_are_lined_up():
    both = Parent("a", {}, dict.fromkeys(NAMES, Stream.of(np.float32([[1], [2]]))))
    result = planned({"models": [source("a", weight=1)]}, both, places={"a": np.array([1, 0])})
    assert [tensor.whole().ravel().tolist() for tensor in result.tensors.values()] == [[2, 1]] + [[1, 2]] * 4


def test_layers_of_different_numbers_are_merged():
    part = {"sources": [source("a", [0, 2], weight=1), source("b", [1, 3], weight=1)]}
    result = planned({"slices": [part]}, parent("a", [0, 2, 4, 6, 0]), parent("b", [0, 20, 40, 60, 0]))
    assert values(result) == {"embed_tokens.weight": 0, "layers.0.w": 21, "layers.1.w": 32, "norm.weight": 0}
    assert result.config["num_hidden_layers"] == 2


@pytest.mark.parametrize(
    "types, value, written",
    [
        ({}, 2**-9, "float32"),
        ({"dtype": "bf16"}, 0, "bfloat16"),
        ({"dtype": "bf16", "out_dtype": "f32"}, 0, "float32"),
        ({"out_dtype": "bf16"}, 2**-9, "bfloat16"),
    ],
)
def test_dtype_rounds_the_parents_and_out_dtype_only_the_result(types, value, written):
    recipe = {"models": [source("a", weight=1), source("b", weight=-1)], "parameters": {"normalize": False}}
    result = planned(recipe | types, parent("a", 1 + 2**-9), parent("b", 1))
    assert set(values(result).values()) == {value}
    assert {result.config["dtype"], *(tensor.format for tensor in result.tensors.values())} == {written}


@pytest.mark.parametrize("other, written", [(np.float16, "float16"), (np.float32, "float32")])
def test_parents_of_one_type_keep_it(other, written):
    recipe = {"base_model": "a", "models": [source("b")], "parameters": {"weight": 1}}
    result = planned(recipe, parent("a", 1, np.float16), parent("b", 3, other))
    assert result.config["dtype"] == written and set(values(result).values()) == {2}


def test_parents_must_agree_in_shapes_and_in_whole_numbers():
    recipe = {"models": [source("a"), source("b")], "parameters": {"weight": 1}}
    assert set(values(planned(recipe, parent("a", 7, np.int64), parent("b", 7, np.int64))).values()) == {7}
    with pytest.raises(InputError, match="whole numbers that differ"):
        planned(recipe, parent("a", 7, np.int64), parent("b", 8, np.int64))
    for wider in 0, 1:
        parents = parent("a", 1), parent("b", 1)
        parents[wider].tensors["norm.weight"] = Stream.of(np.ones(2, np.float32))
        with pytest.raises(InputError, match="models of one size"):
            planned(recipe, *parents)


def test_a_base_counts_as_a_model_where_it_has_no_part_of_its_own():
    result = planned(
        {"merge_method": "passthrough", "base_model": "a", "models": [source("a")]}, parent("a", 3)
    )
    assert set(values(result).values()) == {3}


def test_each_tensor_and_each_seed_gets_a_mask_of_its_own():
    ones, zeros = (
        Parent(name, {}, dict.fromkeys("xy", Stream.of(np.full(64, value, np.float32))))
        for name, value in (("a", 1), ("base", 0))
    )
    recipe = {
        "merge_method": "dare_linear",
        "base_model": "base",
        "models": [source("a", weight=1, density=0.5)],
    }
    results = [planned(recipe, zeros, ones, seed=seed) for seed in (0, 0, 1)]
    assert len({tensor.whole().tobytes() for result in results for tensor in result.tensors.values()}) == 4


def test_one_head_unties_all_and_another_rope_earns_a_warning(capsys):
    tied, untied = parent("a", 2, rope_theta=1e4), parent("b", 4, rope_parameters={"rope_theta": 5e5})
    untied.tensors[HEAD] = Stream.of(np.float32([10]))
    result = planned({"models": [source("a", weight=1), source("b", weight=1)]}, tied, untied)
    assert values(result)[HEAD] == 6 and result.config["tie_word_embeddings"] is False
    assert "rope_theta is 500000.0 in b. The result keeps 10000.0" in capsys.readouterr().err
    made_alike([tied, parent("c", 0, rope_parameters={"rope_theta": 1e4}), parent("d", 0)])
    assert not capsys.readouterr().err


@pytest.mark.parametrize(
    "recipe, words",
    [
        ({"slices": [{"sources": [source("a", [1, 4], weight=1)]}]}, "goes past the 3 layers"),
        ({"models": [source("a", weight=[{"filter": "layers", "value": 1}])]}, "needs a 'weight' of a"),
        ({"models": [source("a", weight=[1, 0])]}, "layers.2.w.*add up to 0"),
        ({"merge_method": "slerp", "base_model": "a", "models": [source("b")]}, "needs a 't'"),
        (
            {"merge_method": "ties", "base_model": "b", "slices": [{"sources": [source("a", [0, 1])]}]},
            "not among a slice's sources",
        ),
    ],
)
def test_faults_are_found_before_anything_is_read(recipe, words):
    with pytest.raises(InputError, match=words):
        planned(recipe, parent("a", 1), parent("b", 1))


@pytest.mark.parametrize(
    "value, type, words",
    [
        (65519, "f16", None),
        (65520, "f16", "too large"),
        (-65520, "f16", "too large"),
        (1e30, "bf16", None),
        (np.inf, "f32", "NaN or infinity"),
        (-np.inf, "f32", "NaN or infinity"),
    ],
)
def test_only_what_its_type_can_hold_is_written(value, type, words, tmp_path):
    recipe = {"merge_method": "passthrough", "models": [source("a")], "out_dtype": type}
    result = planned(recipe, parent("a", value, limit=np.inf))
    arguments = result, Vocabulary(None), read_recipe(recipe), "A card", tmp_path / "out"
    if words:
        with pytest.raises(InputError, match=words):
            write(*arguments)
        assert not list(tmp_path.iterdir())
    else:
        write(*arguments)
        assert weights(tmp_path / "out")["norm.weight"] == pytest.approx(value, rel=2**-8)
        assert json.loads((tmp_path / "out/config.json").read_text())["limit"] == np.inf


def test_where_a_merge_may_be_written(tmp_path):
    (tmp_path / "adapter").mkdir()
    (tmp_path / "adapter/adapter_config.json").touch()
    check_output(tmp_path / "adapter", [tmp_path, tmp_path / "adapter2"], force=True)
    for output, inputs, force, words in [
        ("adapter", [], False, "--force"),
        ("adapter", [tmp_path / "adapter/rows.jsonl"], True, "replace the input"),
        ("out.GGUF", [], True, "writes a folder"),
        (".", [], True, "not earlier output"),
    ]:
        with pytest.raises(InputError, match=words):
            check_output(tmp_path / output, inputs, force)


@pytest.mark.parametrize("options", [{"weight": [3, 1]}, {"weight": 1, "weights": [3, 1]}])
def test_weights_are_never_taken_for_something_else(family, options):
    with pytest.raises(InputError, match="use only 'weights'"):
        merge_models(["a", "b"], "out", **options)
