"""The same recipe through mergekit and through us; and transformers and PEFT load what we write."""

from pathlib import Path

import numpy as np
import peft
import pytest
import torch
import transformers
import yaml
from mergekit.config import MergeConfiguration
from mergekit.io.tasks import LoaderCache
from mergekit.merge import MergeOptions, run_merge
from mergekit.sparsify import della_magprune
from safetensors.torch import load_file, save_file

import entrenar as en
from entrenar.merge import extract_adapter, merge_arrays, merge_models, streams, writing
from merging import EMBEDDING, assert_same, config_of, weights
from recipes import MERGEKIT, RECIPES, THREE, digest_of
from support import assert_close, chat

IDS = np.random.default_rng(0).integers(0, 290, (2, 9))


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(streams, "BLOCK", 500)


def both(text):
    """Merge into `ours` and `theirs`, and return the weights of each."""
    Path("recipe.yml").write_text(text)
    merge_models("recipe.yml", "ours")
    LoaderCache().loaders.clear()
    options = MergeOptions(quiet=True, lora_merge_cache="folded", write_model_card=False, random_seed=0)
    run_merge(MergeConfiguration.model_validate(yaml.safe_load(text)), "theirs", options)
    return weights("ours"), weights("theirs")


def loaded(folder):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not any(report.values()), report
    return model


@torch.no_grad()
def logits(model):
    return model.eval()(torch.tensor(IDS)).logits.numpy()


@pytest.mark.parametrize("name", RECIPES)
def test_the_weights_are_mergekits_and_transformers_loads_them(family, name):
    ours, theirs = both(RECIPES[name])
    assert_same(ours, theirs, atol=3e-6)
    assert name not in MERGEKIT or digest_of(theirs) == pytest.approx(MERGEKIT[name], abs=2e-4)
    assert config_of("ours")["num_hidden_layers"] == config_of("theirs")["num_hidden_layers"]
    assert_close(logits(loaded("ours")), en.load_model("ours")(IDS).numpy())


def test_arcee_fusion_takes_the_same_entries_but_for_rounding_at_the_threshold(family):
    results = *both("merge_method: arcee_fusion\nbase_model: base\nmodels: [{model: a}]"), weights("base")
    ours, theirs, base = (np.concatenate([found[n].ravel() for n in sorted(found)]) for found in results)
    assert np.mean(np.abs(ours - theirs) > 1e-6) < 1e-4 and np.mean(ours != base) > 0.05


def test_only_values_tied_at_the_threshold_fall_the_other_way(family):
    ours, theirs = both(
        "merge_method: ties\nbase_model: base16\nmodels: [{model: a16}, {model: b16}]\n"
        "parameters: {weight: 0.5, density: 0.5}\ndtype: float32"
    )
    tunes = weights("a16"), weights("b16")
    for name, base in weights("base16").items():
        sizes = [np.abs(tune[name] - base) for tune in tunes]
        tied = np.any([size == np.sort(size, None)[-(size.size // 2)] for size in sizes], 0)
        np.testing.assert_allclose(ours[name][~tied], theirs[name][~tied], rtol=0, atol=1e-6)
        assert base.ndim == 1 or tied.mean() < 0.1


@pytest.mark.parametrize(
    "types", ["", "dtype: float16", "dtype: float32\nout_dtype: bfloat16", "dtype: bfloat16"]
)
@pytest.mark.parametrize("names", [("a", "b"), ("a16", "b16"), ("a16", "b")])
def test_types(family, types, names):
    models = [{"model": name, "parameters": {"weight": w}} for name, w in zip(names, (0.25, 0.75))]
    ours, theirs = both(f"merge_method: linear\nmodels: {models}\n{types}")
    stored = [load_file(f"{folder}/model.safetensors")[EMBEDDING].dtype for folder in ("ours", "theirs")]
    assert stored[0] == stored[1] == getattr(torch, config_of("ours")["dtype"])
    assert np.mean(np.concatenate([np.abs(ours[n] - theirs[n]).ravel() > 1e-6 for n in theirs])) < 1e-3


@pytest.mark.parametrize("source", ["union", "base", "zy"])
@pytest.mark.parametrize("method", ["linear", "task_arithmetic"])
def test_vocabularies_line_up_by_token(family, source, method):
    ours, theirs = both(
        f"merge_method: {method}\nbase_model: base\ntokenizer_source: {source}\n"
        "models: [{model: xy}, {model: zy, parameters: {weight: 0.2}}]\nparameters: {weight: 0.7}"
    )
    mine, peers = (transformers.AutoTokenizer.from_pretrained(name) for name in ("ours", "theirs"))
    assert mine.get_vocab().keys() == peers.get_vocab().keys()
    assert ("<z>" in mine.get_vocab()) == (len(mine.encode("<z>")) == 1) == (source != "base")
    for tensors, tokenizer in (ours, mine), (theirs, peers):
        tensors[EMBEDDING] = tensors[EMBEDDING][[i for _, i in sorted(tokenizer.get_vocab().items())]]
    assert_same(ours, theirs)
    assert loaded("ours").config.vocab_size == len(mine)


@pytest.mark.parametrize(
    "name", ["auto", "chatml", "mistral", "llama3", "alpaca", "'{{ messages[1].content }}, literally'"]
)
def test_chat_templates(family, name):
    both(f"{RECIPES['linear']}\nchat_template: {name}")
    messages = [{"role": "system", "content": "Be brief."}, *chat("red cat", "cat red", "dog")["messages"]]
    ours, theirs = (
        transformers.AutoTokenizer.from_pretrained(folder, bos_token="<s>").apply_chat_template(
            messages, tokenize=False, add_generation_prompt=True
        )
        for folder in ("ours", "theirs")
    )
    if name in ("llama3", "alpaca"):  # mergekit's have line breaks of their own between the turns
        ours, theirs = ours.replace("\n", ""), theirs.replace("\n", "")
    assert ours.strip() == theirs.strip() and "red cat" in ours


@pytest.mark.parametrize("method", ["dare_linear", "dare_ties", "della"])
def test_random_methods_drop_and_rescale_as_much(family, method):
    results = both(f"merge_method: {method}\nparameters: {{weight: 0.6, density: 0.3}}" + THREE)
    base = weights("base")
    ours, theirs = (
        np.concatenate([(found[name] - base[name]).ravel() for name in base]) for found in results
    )
    assert np.mean(ours == 0) == pytest.approx(np.mean(theirs == 0), abs=0.01)
    assert np.abs(ours).mean() == pytest.approx(np.abs(theirs).mean(), rel=0.02)


def test_della_keeps_each_rank_as_often():
    delta = np.tile(np.float32([0.3, -2, 1, -0.1, 5]), (20_000, 1))
    ours = merge_arrays("della", [delta], np.zeros_like(delta), density=0.4, epsilon=0.3)
    torch.manual_seed(0)
    theirs = della_magprune(torch.tensor(delta), 0.4, 0.3).numpy()
    np.testing.assert_allclose((ours != 0).mean(0), (theirs != 0).mean(0), atol=0.02)


def foreign(kind, seed, folder):
    """A model of an architecture that we cannot run."""
    sizes = {"vocab_size": 307, "hidden_size": 24, "num_hidden_layers": 3, "num_attention_heads": 4}
    more = {"gpt2": {}, "gpt_neox": {"intermediate_size": 40}}.get(
        kind, {"intermediate_size": 40, "num_key_value_heads": 2}
    )
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(kind, **sizes, **more)
    )
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained("base").save_pretrained(folder)
    return model


@pytest.mark.parametrize("kind", ["gpt2", "qwen2"])
def test_other_architectures_merge_by_name(family, kind):
    foreign(kind, 0, "p"), foreign(kind, 1, "q"), foreign(kind, 2, "r")
    if kind == "gpt2":  # as on the Hub: no prefix, and a mask among the weights
        old = {n.removeprefix("transformer."): t for n, t in load_file("p/model.safetensors").items()}
        save_file(old | {"h.0.attn.bias": torch.ones(1, 1, 4, 4)}, "p/model.safetensors")
    text = """
merge_method: slerp
base_model: p
parameters: {t: [0.2, 0.7]}
slices:
  - sources: [{model: p, layer_range: [0, 2]}, {model: q, layer_range: [1, 3]}]
  - sources: [{model: p, layer_range: [0, 1]}, {model: r, layer_range: [2, 3]}]"""
    assert_same(*both(text), atol=3e-6)
    assert_close(logits(loaded("ours")), logits(loaded("theirs")))


@pytest.mark.parametrize("kind", ["gpt2", "qwen2", "gpt_neox"])
def test_other_architectures_can_be_made_deeper(family, kind):
    foreign(kind, 0, "p")
    slices = [{"sources": [{"model": "p", "layer_range": span}]} for span in ([0, 2], [1, 3], [2, 3])]
    merge_models({"merge_method": "passthrough", "slices": slices}, "ours")
    model = loaded("ours")
    assert model.config.num_hidden_layers == 5 and np.isfinite(logits(model)).all()


def test_transformers_loads_shards(family, monkeypatch):
    merge_models(["a", "b"], "single")
    monkeypatch.setattr(writing, "SHARD_BYTES", 70_000)
    merge_models(["a", "b"], "shards")
    assert len(list(Path("shards").glob("model-*.safetensors"))) > 3
    assert np.array_equal(logits(loaded("shards")), logits(loaded("single")))


@pytest.mark.parametrize("rank", [None, 3])
def test_merged_adapters_are_pefts(family, rank):
    merge_models(["lora1", "lora2"], "ours", weights=[0.7, -0.4], rank=rank)
    model = peft.PeftModel.from_pretrained(loaded("base"), "lora1", "one")
    model.load_adapter("lora2", "two")
    how = {"combination_type": "svd", "svd_rank": rank} if rank else {"combination_type": "cat"}
    model.add_weighted_adapter(["one", "two"], [0.7, -0.4], "both", **how)
    model.set_adapter("both")
    assert_close(logits(peft.PeftModel.from_pretrained(loaded("base"), "ours")), logits(model))


@pytest.mark.parametrize("tuned", ["a", "untied"])
def test_peft_loads_an_extracted_adapter(family, tuned):
    assert extract_adapter(tuned, "base", "ours", rank=48).kept > 0.9999
    assert_close(logits(peft.PeftModel.from_pretrained(loaded("base"), "ours")), logits(loaded(tuned)))


def test_gpt2_adapters_fold_and_extract_the_right_way_round(family):
    config = peft.LoraConfig(
        r=3, target_modules=["c_attn", "c_proj"], init_lora_weights=False, fan_in_fan_out=True
    )
    tuned = peft.get_peft_model(foreign("gpt2", 0, "p"), config)
    tuned.save_pretrained("tuned")
    merge_models(["p+tuned"], "whole")
    assert_close(logits(loaded("whole")), logits(tuned))
    extract_adapter("whole", "p", "again", rank=3)
    assert_close(logits(peft.PeftModel.from_pretrained(loaded("p"), "again")), logits(tuned))
