"""Tiny models and adapters to merge, and ways to read a result."""

import json
from pathlib import Path

import numpy as np
import tokenizers

import entrenar as en
from entrenar.data.tokenizer import Tokenizer
from entrenar.formats.safetensors import values_of
from entrenar.formats.weights import read_weights
from support import disturb, tiny_model

LAYERS = 4
UP = "model.layers.1.mlp.up_proj.weight"
EMBEDDING = "model.embed_tokens.weight"
SIZES = {"num_hidden_layers": LAYERS, "hidden_size": 48}


def model_of(seed=None, **config):
    """The base, or a generated tune of it. The tunes share a part of their change."""
    model = tiny_model(**SIZES | config)
    return model if seed is None else disturb(disturb(model, 99), seed)


def with_tokens(model, tokens):
    backend = tokenizers.Tokenizer.from_str(model.tokenizer.backend.to_str())
    backend.add_special_tokens(tokens)
    model.tokenizer = Tokenizer(backend, model.tokenizer.special, model.tokenizer.template.source)
    return model


def make_family(folder):
    """`base`, its tunes, and adapters for it, in one folder."""
    save = en.export.save_model
    save(model_of(), folder / "base")
    for seed, name in enumerate("abc", 1):
        save(model_of(seed), folder / name)
    for seed, name in (None, "base16"), (1, "a16"), (2, "b16"):
        save(model_of(seed), folder / name, "bf16")
    save(model_of(4, tie_word_embeddings=False), folder / "untied")
    save(with_tokens(model_of(5), ["<x>", "<y>"]), folder / "xy")
    save(with_tokens(model_of(6, vocab_size=311), ["<z>", "<y>"]), folder / "zy")
    options = {
        "lora1": {"rank": 3, "alpha": 7},
        "lora2": {"rank": 5, "use_rslora": True, "target_modules": ["q_proj", "up_proj"]},
        "lora3": {"rank": 2, "modules_to_save": ["lm_head", "model.norm"]},
    }
    for seed, (name, settings) in enumerate(options.items()):
        en.manual_seed(seed)
        en.lora.save(disturb(en.lora.apply(en.load_model(folder / "base"), **settings), seed), folder / name)
    return folder


def weights(folder):
    return {name: values_of(tensor) for name, tensor in read_weights(Path(folder)).items()}


def folded(source):
    """The weights of a model or an adapter, as the training code folds them."""
    tensors = en.export.conversion.plain_tensors(en.load_model(source))
    return {name: t.folded() if hasattr(t, "folded") else t.data for name, t in tensors.items()}


def config_of(folder, name="config.json"):
    return json.loads(Path(folder, name).read_text())


def assert_same(ours, theirs, atol=1e-6):
    assert ours.keys() == theirs.keys()
    for name in ours:
        np.testing.assert_allclose(ours[name], theirs[name], rtol=0, atol=atol, err_msg=name, equal_nan=False)
