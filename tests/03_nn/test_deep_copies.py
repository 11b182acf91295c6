"""`copy.deepcopy` of each kind of model. tests/09_models/test_every_family.py has the language families."""

import copy

import numpy as np
import pytest

import entrenar as en
from entrenar.models.loading import ARCHITECTURES
from families import ENCODERS
from support import disturb, tiny_model, tiny_tokenizer

FEATURES = {"inputs": [{"name": "a", "kind": "numeric"}], "target": {"name": "y", "kind": "numeric"}}


def mapped(model, folder):
    en.export.save_model(model, folder / "model", "bf16")
    return en.load_model(folder / "model")


def encoder(kind):
    model = ARCHITECTURES[kind](ENCODERS[kind])
    model.tokenizer = tiny_tokenizer()
    return model


def adapted(model, **options):
    return disturb(en.lora.apply(model, rank=2, **options))


def merged(model):
    model.get_submodule("model.layers.0.mlp.up_proj").merge()
    return model


KINDS = {
    "new": lambda folder: tiny_model(),
    "mapped": lambda folder: mapped(tiny_model(), folder),
    "LoRA": lambda folder: adapted(mapped(tiny_model(), folder), modules_to_save=["lm_head"]),
    "merged DoRA": lambda folder: merged(adapted(tiny_model(), use_dora=True)),
    "QLoRA": lambda folder: adapted(
        en.quant.quantize_model(tiny_model(hidden_size=64, intermediate_size=64))
    ),
    "table": lambda folder: mapped(
        ARCHITECTURES["entrenar_table"]({"layers": [4], "features": FEATURES}), folder
    ),
    **{
        kind: lambda folder, kind=kind: adapted(mapped(encoder(kind), folder).with_head(["no", "yes"]))
        for kind in ENCODERS
    },
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_deep_copy_is_equal_and_then_goes_its_own_way(kind, tmp_path, device):
    if kind == "mpnet" and device != "cpu":
        with pytest.raises(en.InputError, match="MPNet's relative position bias"):
            KINDS[kind](tmp_path).to(device)
        return
    model = KINDS[kind](tmp_path).to(device).eval()
    given = en.ones(2, 2) if kind == "table" else [[5, 6, 7]]
    before = model(given)
    twin = copy.deepcopy(model)
    assert twin(given).tolist() == before.tolist()
    (twin.requires_grad_()(given) ** 2).sum().backward()
    assert all(p.grad is None for p in model.parameters())
    with en.no_grad():
        for p in twin.parameters():
            p *= 0.5
    assert model(given).tolist() == before.tolist() and not np.allclose(twin(given), before)
    if before.requires_grad:
        before.sum().backward()  # the copy's changes do not count against the original's graph
