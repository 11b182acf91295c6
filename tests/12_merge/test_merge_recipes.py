"""Recipes as people write them, and as they get them wrong."""

from pathlib import Path

import pytest

from entrenar.merge import merge_models
from entrenar.merge.recipes import read_recipe
from merging import assert_same, weights
from recipes import MERGEKIT, RECIPES, digest_of

CLEAN = """\
merge_method: ties
base_model: base
models:
  - model: a
    parameters:
      weight: 0.5
      density: [0.001, 0.9]
  - model: b
    parameters: {weight: 0.5}
parameters:
  normalize: true
dtype: bfloat16
"""
SLICED = "merge_method: passthrough\nslices:\n  - sources:\n      - {model: a, layer_range: [0, 4]}\n"


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.replace("  ", "\xa0\xa0").encode(),
        f"---\n# mélange\n{CLEAN}tokenizer_source:\n".encode("cp1252"),
        CLEAN.replace("0.001", "1e-3").replace("true", "Yes").replace("ties", "TIES").encode(),
        CLEAN.replace("bfloat16", "torch.bfloat16").replace("0.5", "'0.5'").encode(),
        CLEAN.replace("model: a", "model: {model: {path: a}, lora: null}").encode(),
    ],
)
def test_other_spellings_read_the_same(tmp_path, saved):
    (tmp_path / "clean.yml").write_text(CLEAN)
    (tmp_path / "saved.yml").write_bytes(saved)
    assert read_recipe(tmp_path / "saved.yml") == read_recipe(tmp_path / "clean.yml")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (CLEAN.replace("density", "densty"), "line 7, models.0.parameters.densty: 'densty' is not supported. Did you mean 'density'?"),
        (CLEAN.replace("0.9", "1.9"), "line 7, models.0.parameters.density: '1.9' is not a number from 0 to 1"),
        (CLEAN.replace("weight: 0.5\n", "weight: 0,5\n"), "line 6, models.0.parameters.weight: '0,5' is not a number"),
        (CLEAN.replace("weight: 0.5}", "weight: 0,5}"), "line 9"),
        (CLEAN.replace("[0.001, 0.9]", "[]"), "line 7"),
        (CLEAN.replace("[0.001, 0.9]", "[{filter: mlp}]"), "is not a rule"),
        (CLEAN.replace("[0.001, 0.9]", "[{value: 1}, 0.5]"), "is not a rule"),
        (CLEAN.replace("true", "maybe"), "line 11, parameters.normalize: 'maybe' is not true or false"),
        (CLEAN.replace("ties", "karcher"), "line 1, merge_method: The merge method 'karcher' is not supported"),
        (CLEAN.replace("bfloat16", "float64"), "line 12, dtype: 'float64' is not supported"),
        (CLEAN.replace("merge_method: ties\n", ""), "merge_method: is missing"),
        (CLEAN.replace("base_model: base\n", ""), "ties needs a base"),
        (CLEAN.replace("{weight: 0.5}", "{weight: [{filter: mlp, value: 1}]}"), "needs a 'weight' of b"),
        (CLEAN.replace("model: a", "model: {model: a, override_architecture: X}"), "override_architecture"),
        (CLEAN.replace("model: a", "model: a\n    layer_range: [0, 2]"), "line 5, models.0.layer_range"),
        (CLEAN + "dtype: float16\n", "line 13: 'dtype' is given twice"),
        (CLEAN + "modules: {text: {}}\n", "line 13, modules: 'modules' is not supported"),
        (CLEAN + "tokenizer:\n  tokens: {x: {force: true}}\n", "line 14, tokenizer.tokens.x: 'force' needs a 'source'"),
        (CLEAN + "tokenizer:\n  tokens: {x: {source: {kind: model_token, model: a}}}\n", "either 'token' or 'token_id'"),
        (CLEAN + "tokenizer:\n  tokens: {x: {source: c}}\n", "c is not among the merged models"),
        (CLEAN + "tokenizer:\n  tokens: {<new>: {source: a}}\n", "a has no token '<new>'"),
        (f"name: first\n{CLEAN}---\n{CLEAN}", "line 15: the file holds 2 YAML documents"),
        (f"{CLEAN}---\n{CLEAN}", "Give each recipe a file of its own, and merge them in order"),
        (CLEAN + "tokenizer: {source: base}\ntokenizer_source: base\n", "Keep one"),
        (CLEAN + "chat_template: vicuna\n", "'vicuna' is not supported"),
        (CLEAN + "chat_template: '{% if %}'\n", "not valid Jinja"),
        (CLEAN + "name: !!python/object/apply:os.getcwd []\n", "is not allowed"),
        (SLICED + "models: [{model: a}]", "either 'models' or 'slices'"),
        (SLICED.replace("0, 4", "0, 5"), "goes past the 4 layers of a"),
        (SLICED.replace("0, 4", "0, 9999999999999999999999"), "goes past the 4 layers of a"),
        (SLICED.replace("0, 4", "3, 1"), "line 3, slices.0: each source needs a layer_range"),
        (SLICED + "      - {model: b, layer_range: [0, 3]}", "all as long"),
        (SLICED + "      - {model: b, layer_range: [0, 4]}", "exactly 1 model"),
        (SLICED.replace("passthrough", "slerp") + "base_model: b", "not among a slice's sources"),
        ("merge_method: linear\nmodels: [a, b]", "line 2, models.0: 'a' should be keys and values"),
        ("", "holds no recipe"),
        ("a: " + "[" * 5000, "nested more than"),
        ("#" * 200_000, "over the limit"),
    ],
    ids=lambda value: value[-30:],
)  # fmt: skip
def test_faults_are_named(family, cli, text, words):
    Path("recipe.yml").write_text(text)
    err = cli("merge", "recipe.yml", "-o", "out", status=2).err
    assert words in err and len(err) < 300 and not Path("out").exists()


def test_parameters_without_effect_are_pointed_out(family, cli):
    idle = CLEAN.replace("normalize: true", "t: 0.5\n  lambda: [{filter: mpl, value: 2}]\n  int8_mask: true")
    Path("idle.yml").write_text(idle.replace("{weight: 0.5}", "{weight: 0.5, rescale: true}"))
    Path("clean.yml").write_text(CLEAN)
    warnings = cli("merge", "idle.yml", "-o", "idle").err.splitlines()[:-1]
    assert [line.split("'")[1] for line in warnings] == ["mpl", "t", "rescale"]
    assert cli("merge", "clean.yml", "-o", "clean").err == "Wrote clean.\n"
    assert_same(weights("idle"), weights("clean"), atol=0)


def test_paths_may_start_at_the_recipe_and_hold_any_character(family, monkeypatch):
    Path("a+b@2").symlink_to("a")
    Path("recipe.yml").write_text(SLICED.replace("model: a", "model: a+b@2"))
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    assert_same(weights(merge_models("../recipe.yml", "out").path), weights("../a"), atol=0)


@pytest.mark.parametrize("name", MERGEKIT)
def test_mergekits_recorded_answers(family, name):
    Path("recipe.yml").write_text(RECIPES[name])
    merge_models("recipe.yml", "out")
    assert digest_of(weights("out")) == pytest.approx(MERGEKIT[name], abs=2e-4)
