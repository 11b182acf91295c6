"""Adapters into one adapter, and models into an adapter. Results are folded by the training code."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from entrenar import InputError
from entrenar.formats.safetensors import Safetensors, save_safetensors
from entrenar.merge import extract_adapter, merge_arrays, merge_models
from merging import EMBEDDING, UP, assert_same, config_of, folded, weights


def change(source):
    base = weights("base")
    return {name: weight - base.get(name, base[EMBEDDING]) for name, weight in folded(source).items()}


def reconfigured(source, name, **options):
    shutil.copytree(source, name)
    Path(name, "adapter_config.json").write_text(
        json.dumps(config_of(source, "adapter_config.json") | options)
    )
    return name


@pytest.mark.parametrize("method", ["linear", "task_arithmetic"])
@pytest.mark.parametrize(
    "given",
    [{"lora1": 1}, {"lora3": 1}, {"lora1": 0.7, "lora2": -1.5}, {"lora1": 1, "lora2": 1, "lora3": 0.5}],
)
def test_the_result_is_the_weighted_sum_of_the_updates(family, method, given):
    made = merge_models(list(given), "out", method=method, weights=list(given.values()))
    ours, parts = change("out"), {source: change(source) for source in given}
    assert_same(ours, {name: sum(w * parts[s].get(name, 0) for s, w in given.items()) for name in ours})
    assert made.kept == 1 and ("lm_head.weight" in ours) == ("lora3" in given)


def test_the_ranks_add_up(family):
    merge_models(["lora1", "lora2"], "out", weights=[1, 1])
    stored = Safetensors("out/adapter_model.safetensors")
    assert {t.shape[0] for name, t in stored.items() if "lora_A" in name} == {3, 8}


def test_an_adapter_less_itself_is_nothing(family, cli):
    cli("merge", "lora1", "lora1", "--weights", "1,-1", "-o", "out")
    assert_same(folded("out"), weights("base"))


@pytest.mark.parametrize("rank", [1, 4, 8, 100])
def test_a_lower_rank_is_the_best_there_is(family, rank):
    made = merge_models(["lora1", "lora2"], "out", weights=[1, 1], rank=rank)
    u, sizes, v = np.linalg.svd(change("lora1")[UP] + change("lora2")[UP], full_matrices=False)
    np.testing.assert_allclose(change("out")[UP], u[:, :rank] * sizes[:rank] @ v[:rank], atol=1e-5)
    stored = Safetensors("out/adapter_model.safetensors")
    assert max(t.shape[0] for name, t in stored.items() if "lora_A" in name) == min(rank, 8)
    ours, one, two = change("out"), change("lora1"), change("lora2")
    kept = sum(np.sum(ours[n] ** 2) for n in ours) / sum(np.sum((one[n] + two[n]) ** 2) for n in ours)
    assert made.kept == pytest.approx(kept, abs=1e-4)


@pytest.mark.parametrize(
    ("method", "options"), [("ties", {"density": 0.5}), ("slerp", {"t": 0.3}), ("model_stock", {})]
)
def test_any_method_applies_to_the_updates(family, method, options):
    merge_models(["lora1", "lora2"], "out", method=method, rank=48, **options)
    updates = [change(source)[UP] for source in ("lora1", "lora2")]
    expected = merge_arrays(method, updates, None if method == "slerp" else 0 * updates[0], **options)
    np.testing.assert_allclose(change("out")[UP], expected, atol=1e-5)


def test_adapters_merge_without_their_base(family):
    names = [reconfigured(name, f"lone-{name}", base_model_name_or_path=None) for name in ("lora1", "lora2")]
    merge_models(names, "lone")
    merge_models(["base+lone"], "whole")
    merge_models(["lora1", "lora2"], "usual", base="base")
    assert_same(weights("whole"), weights("usual"))


@pytest.mark.parametrize("tuned", ["lora1", "lora2", "lora3"])
def test_extraction_finds_a_folded_adapter_again(family, tuned):
    merge_models([f"base+{tuned}"], "whole")
    assert extract_adapter("whole", "base", "out", rank=5).kept > 0.9999
    assert_same(folded("out"), folded(tuned), atol=1e-5)
    saved = config_of("out", "adapter_config.json").get("modules_to_save")
    assert saved == (["lm_head", "model.norm"] if tuned == "lora3" else None)


def test_extraction_from_a_full_tune_is_near_the_best_and_keeps_the_rest_whole(family, cli):
    assert "The adapter keeps" in cli("merge", "a", "--base", "base", "--rank", 4, "-o", "out").out
    ours, wanted = change("out"), change("a")
    best = np.linalg.norm(np.linalg.svd(wanted[UP])[1][4:])
    assert best <= np.linalg.norm(ours[UP] - wanted[UP]) * 1.00001 <= 1.001 * best
    exact = [name for name in wanted if "proj" not in name]
    assert_same({name: ours[name] for name in exact}, {name: wanted[name] for name in exact})
    assert np.array_equal(ours["lm_head.weight"], ours[EMBEDDING])


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"base_model_name_or_path": "org/another"}, "trained on"),
        ({"use_dora": True}, "use_dora"),
        ({"r": 4}, "rank 4"),
    ],
)
def test_adapters_that_do_not_fit(family, options, words):
    with pytest.raises(InputError, match=words):
        merge_models(["lora1", reconfigured("lora2", "odd", **options)], "out")


def test_an_adapter_of_another_size_is_refused(family):
    tensors = dict(Safetensors(Path(reconfigured("lora2", "odd"), "adapter_model.safetensors")))
    tensors[f"base_model.model.{UP.replace('weight', 'lora_A.weight')}"] = np.ones((5, 47), np.float32)
    save_safetensors("odd/adapter_model.safetensors", tensors)
    for models in ["lora1", "odd"], ["base+odd"]:
        with pytest.raises(InputError, match=r"\(52, 47\)"):
            merge_models(models, "out")


def test_there_is_nothing_to_extract_from_the_base(family):
    with pytest.raises(InputError, match="no adapter to extract"):
        extract_adapter("base", "base", "out")
