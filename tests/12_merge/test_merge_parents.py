"""What a merge takes from its parents besides their sums: stop tokens, single rows, and any number of shards."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

import entrenar as en
from entrenar.data.tokenizer import find_template, write_templates
from entrenar.formats.safetensors import lazy_tensor
from entrenar.formats.weights import read_weights, write_weights
from entrenar.merge import merge_arrays, merge_models, methods, parents
from entrenar.merge.recipes import read_recipe
from merging import EMBEDDING, assert_same, config_of, model_of, weights, with_tokens
from recipes import RECIPES
from support import ROOT, python


def stopping_at(source, token, file="generation_config.json"):
    """A copy of a model that also stops at a token."""
    shutil.copytree(source, name := f"{source}-stops")
    stops = [
        *en.data.load_tokenizer(source).stop_ids,
        en.data.load_tokenizer(source).backend.token_to_id(token),
    ]
    Path(name, file).write_text(json.dumps(config_of(name, file) | {"eos_token_id": stops}))
    return name


def stops(folder):
    backend = en.data.load_tokenizer(folder).backend
    return {backend.id_to_token(i) for i in config_of(folder, "generation_config.json")["eos_token_id"]}


def test_the_result_stops_where_any_parent_does(family):
    merge_models(
        [stopping_at("a", "x"), stopping_at("b", "y", "config.json")], "out", method="ties", base="base"
    )
    assert stops("out") == stops("base") | {"x", "y"}


@pytest.mark.parametrize("source", ["union", "base"])
def test_a_stop_token_follows_its_text_into_another_vocabulary(family, source, capsys):
    models = [{"model": "xy"}, {"model": stopping_at("zy", "<z>")}]
    merge_models(
        {"merge_method": "linear", "models": models, "parameters": {"weight": 1}, "tokenizer_source": source},
        "out",
    )
    assert stops("out") - stops("xy") == ({"<z>"} if source == "union" else set())
    assert ("stops at '<z>'" in capsys.readouterr().err) == (source == "base")


def test_a_token_beyond_the_embedding_has_no_row(family, capsys):
    rows = config_of("a")["vocab_size"]
    model = model_of(1)
    extra = [f"<{i}>" for i in range(rows + 3 - model.tokenizer.backend.get_vocab_size())]
    with_tokens(model, extra).tokenizer.backend.save(
        str(Path(shutil.copytree("a", "more"), "tokenizer.json"))
    )
    recipe = {"merge_method": "linear", "models": [{"model": "more"}] * 2, "parameters": {"weight": 1}}
    merge_models(recipe | {"tokenizer_source": "more"}, "out")
    assert f"no parent has 3 of the tokens, such as '{extra[-3]}'" in capsys.readouterr().err
    merged = weights("out")[EMBEDDING]
    assert len(merged) == rows + 3 and merged[:rows].any(1).all() and not merged[rows:].any()


@pytest.mark.parametrize("template, kept", [(None, "{{ tools }}"), ("chatml", None)])
def test_the_template_for_tools_stays_unless_the_recipe_gives_another(family, template, kept):
    tools = shutil.copytree("a", "tools")
    write_templates(Path(tools), "{{ messages }}", "{{ tools }}")
    recipe = {"merge_method": "passthrough", "models": [{"model": tools}], "chat_template": template}
    for _ in range(2):
        merge_models(recipe, "out", force=True)
    assert find_template(Path("out"), {}, "tool_use") == kept


def test_a_recipe_with_tokens_is_written_so_that_it_reads_back(family):
    Path("recipe.yml").write_text(RECIPES["tokens"] + "\n---\n")
    merge_models("recipe.yml", "out")
    assert read_recipe("out/mergekit_config.yml") == read_recipe("recipe.yml")
    model = en.load_model("out")
    assert len(model.tokenizer.encode("<newer>")) == 1 and model([[1]]).shape[-1] == 320


@pytest.mark.parametrize(
    "text, revision", [("org/model@v2", "v2"), ("org/model", None), ("org/model@", None)]
)
def test_a_hub_id_may_name_a_revision(text, revision, tmp_path):
    assert parents._place(text, tmp_path) == ("org/model", revision)


def test_arcee_fusion_weighs_a_change_by_its_rows_divergence():
    base, tuned = np.float32(np.log([[[0.5, 0.5]], [[0.9, 0.1]]]))
    divergence = 0.9 * np.log(1.8) + 0.1 * np.log(0.2)
    np.testing.assert_allclose(methods._importance(base, tuned), abs(tuned - base) * divergence, 1e-5)


def test_arcee_fusion_takes_much_the_same_entries_from_a_sample(monkeypatch):
    base, tuned = np.random.default_rng(0).standard_normal((2, 300, 200), np.float32)
    exact = merge_arrays("arcee_fusion", [tuned], base)
    monkeypatch.setattr(methods, "SAMPLE", 5000)
    assert 0 < np.mean(merge_arrays("arcee_fusion", [tuned], base) != exact) < 0.01 < np.mean(exact != base)


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no such limit")
def test_shards_do_not_count_as_open_files(family):
    for name in "ab":
        shutil.copytree(name, f"{name}-shards", ignore=shutil.ignore_patterns("*.safetensors"))
        write_weights(
            Path(f"{name}-shards"), {n: lazy_tensor(t) for n, t in read_weights(Path(name)).items()}, 1
        )
    assert len(list(Path("a-shards").glob("*.safetensors"))) > 30
    python(
        "import resource, entrenar as en; resource.setrlimit(resource.RLIMIT_NOFILE, (24, 24));"
        "en.merge.merge_models(['a-shards', 'b-shards'], 'out'); en.export.save_model(en.load_model('a-shards'), 'copy')",
        PYTHONPATH=ROOT,
    )
    merge_models(["a", "b"], "whole")
    assert_same(weights("out"), weights("whole"), 0)
    assert_same(weights("copy"), weights("a"), 0)
