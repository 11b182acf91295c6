"""LoRA's layers against their equations, and adapter folders there and back. tests/peers compares with PEFT itself."""

import json

import numpy as np
import pytest

import entrenar as en
from entrenar import InputError, Tensor, lora, nn
from entrenar.autograd.random import keyed
from entrenar.formats import load_safetensors, save_safetensors
from entrenar.formats.multimodal import multimodal_name
from entrenar.lora.adapt import lora_layers, saved_modules, wrap
from entrenar.lora.files import AdapterConfig
from entrenar.lora.layer import LoraEmbedding, LoraLinear
from support import assert_close, disturb, tiny_model

IDS = [[5, 260, 7, 281, 99]]
Q, UP = "model.layers.0.self_attn.q_proj", "model.layers.1.mlp.up_proj"
Q1 = "model.layers.1.self_attn.q_proj"


def trained(layer):
    rng = np.random.default_rng(0)
    for parameter in (p for p in layer.parameters() if p.requires_grad):
        parameter.data[...] = rng.normal(size=parameter.shape)
    return layer


def merged_weight(layer, weight, scale):
    """[outputs, inputs]"""
    up, down = layer.factors()
    weight = weight + scale * up @ down
    if layer.lora_magnitude_vector is None:
        return weight
    return weight * (layer.lora_magnitude_vector.data / np.linalg.norm(weight, axis=1))[:, None]


@pytest.mark.parametrize("dora", [False, True])
@pytest.mark.parametrize("rslora, scale", [(False, 7 / 3), (True, 7 / 3**0.5)])
def test_layers_follow_their_equations(rslora, scale, dora):
    x, ids = np.random.default_rng(1).normal(size=(4, 5)).astype(np.float32), np.array([4, 0, 4])
    linear = trained(LoraLinear(nn.Linear(5, 8), 3, 7, 0.0, use_rslora=rslora, use_dora=dora))
    table = trained(LoraEmbedding(nn.Embedding(5, 8), 3, 7, 0.0, use_rslora=rslora, use_dora=dora))
    product = x @ merged_weight(linear, linear.weight.data, scale).T + linear.base_layer.bias.data
    rows = merged_weight(table, table.weight.data.T, scale).T[ids]
    for layer, given, expected in (linear, Tensor(x), product), (table, ids, rows):
        for change in layer.unmerge, layer.merge, layer.merge, layer.unmerge:
            change()
            assert_close(layer(given), expected)
            assert layer.merged == (change == layer.merge) and not layer.weight.requires_grad


@pytest.mark.parametrize("dora", [False, True])
def test_dropout_touches_the_update_alone(dora):
    x = Tensor(np.random.default_rng(1).normal(size=(4, 5)), dtype=np.float32)
    layer, keys = (
        disturb(LoraLinear(nn.Linear(5, 8), 3, 700, 0.4, use_dora=dora)),
        np.arange(4, dtype=np.uint64),
    )
    with keyed(keys):
        dropped = nn.functional.dropout(x, 0.4).data
    change = merged_weight(layer, layer.weight.data, 700 / 3) - layer.weight.data
    with keyed(keys):
        assert_close(layer(x), layer.base_layer(x).data + dropped @ change.T)
    assert_close(layer.eval()(x), layer.base_layer(x).data + x.data @ change.T)


def test_defaults_and_a_new_adapter_changes_nothing():
    model = lora.apply(tiny_model())
    for layer in lora_layers(model)[Q], LoraLinear(nn.Linear(2, 3)):
        settings = layer.rank, layer.alpha, layer.dropout, layer.use_rslora, layer.lora_magnitude_vector
        assert settings == (16, 32, 0, False, None)
    everywhere = lora.apply(
        tiny_model(), 1, target_modules=["all-linear", "embed_tokens", "lm_head"], use_dora=True
    )
    assert_close(everywhere(IDS), tiny_model()(IDS))
    assert AdapterConfig(target_modules=[]).model_dump(exclude_none=True) == {
        "r": 8, "lora_alpha": 8, "lora_dropout": 0, "use_rslora": False, "use_dora": False, "target_modules": [],
    }  # fmt: skip


@pytest.mark.parametrize(
    "options, written",
    [
        (
            {"rank": 2, "alpha": 2.5, "dropout": 0.1},
            {"r": 2, "lora_alpha": 2.5, "lora_dropout": 0.1, "use_dora": False},
        ),
        (
            {"target_modules": "q_proj", "use_dora": True},
            {"target_modules": ["q_proj"], "fan_in_fan_out": False},
        ),
        (
            {"target_modules": "q_proj", "layers": [0], "use_rslora": True},
            {"target_modules": [Q], "use_rslora": True},
        ),
        ({"target_modules": ["embed_tokens", "lm_head"]}, {"target_modules": ["embed_tokens", "lm_head"]}),
        (
            {"modules_to_save": ["layers.1.mlp"]},
            {"modules_to_save": ["model.layers.1.mlp"], "task_type": "CAUSAL_LM"},
        ),
    ],
)
def test_a_saved_adapter_loads_as_it_was(options, written, tmp_path):
    model = disturb(lora.apply(tiny_model(), **options))
    lora.save(model, tmp_path / "adapter")
    assert json.loads((tmp_path / "adapter/adapter_config.json").read_text()).items() >= written.items()
    loaded = lora.load(tiny_model(), tmp_path / "adapter")
    assert np.array_equal(loaded(IDS), model(IDS))
    assert_close(lora.merge(loaded)(IDS), model(IDS))
    assert [p.requires_grad for p in lora.unmerge(loaded).parameters()] == [
        p.requires_grad for p in model.parameters()
    ]
    with pytest.raises(InputError, match="force"):
        lora.save(model, tmp_path / "adapter")
    with pytest.raises(InputError, match="an adapter already"):
        lora.load(model, tmp_path / "adapter")


def test_layers_that_differ_get_patterns(tmp_path):
    sizes = {Q: (1, 9), UP: (5, 2), UP.replace("up", "gate"): (3, 4), UP.replace("up", "down"): (3, 4)}
    wrap(model := tiny_model(), sizes, 0.0, False, [])
    lora.save(model, tmp_path / "adapter")
    config = json.loads((tmp_path / "adapter/adapter_config.json").read_text())
    assert (config["r"], [*config["rank_pattern"].values()], [*config["alpha_pattern"].values()]) == (
        3,
        [1, 5],
        [9, 2],
    )
    layers = lora_layers(lora.load(tiny_model(), tmp_path / "adapter"))
    assert {path: (layer.rank, layer.alpha) for path, layer in layers.items()} == sizes


@pytest.mark.parametrize(
    "options, picked",
    [
        ({"target_modules": "all-linear"}, [Q, UP]),
        ({"target_modules": ".*_(proj|head)", "exclude_modules": ["up_proj"]}, [Q, "lm_head"]),
        ({"target_modules": "(lm_|.*up).*"}, [UP, "lm_head"]),
        ({"target_modules": ["q_proj", "up_proj"], "layers_to_transform": 0}, [Q]),
        ({"target_modules": [Q, "up_proj"], "layers_to_transform": [1]}, [Q, UP]),
        ({"target_modules": ["proj"]}, []),
    ],
)
def test_pefts_ways_to_pick_layers(options, picked):
    config = AdapterConfig(**options)
    assert [path for path in (Q, UP) if config.targets(path)] + ["lm_head"] * config.targets(
        "lm_head", True
    ) == picked


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda m: lora.apply(m, 0), "rank of 1"),
        (lambda m: lora.apply(m, dropout=1.0), "dropout from 0"),
        (lambda m: lora.apply(m, dropout=-0.1), "dropout from 0"),
        (lambda m: lora.apply(m, dropout=10), "dropout from 0"),
        (lambda m: lora.apply(m, target_modules="up_proj", modules_to_save=["mlp"]), "at least one target"),
        (lambda m: lora.apply(m, target_modules_pattern="*"), "not a regular expression"),
        (lambda m: lora.apply(m, target_modules_pattern="x"), f"look like '{Q}'"),
        (lambda m: lora.apply(m, target_modules="q_prj"), "Did you mean 'q_proj'"),
        (lambda m: lora.apply(lora.apply(m)), "an adapter already"),
        (lambda m: lora.save(m, "adapter"), "no adapter to save"),
        (lambda m: lora.load(m, "."), "not an adapter"),
    ],
)
def test_refusals(call, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=message):
        call(tiny_model())


def test_an_adapter_remembers_how_its_base_was_quantized(tmp_path):
    lora.save(lora.apply(en.quant.quantize_model(tiny_model(), "int8", ["mlp"])), tmp_path / "adapter")
    noted = json.loads((tmp_path / "adapter/base_quantization.json").read_text())
    assert noted == {"format_version": 1, "type": "int8_g32", "exclude": ["mlp"]}


def test_one_module_may_be_named_without_a_list():
    model = lora.apply(en.quant.quantize_model(tiny_model(), "int8", "mlp"), modules_to_save="lm_head")
    assert saved_modules(model) == ["lm_head"] and model.quantized_as["exclude"] == ["mlp"]


@pytest.mark.parametrize(
    "options, picked",
    [
        (
            {"target_modules": "q_proj", "target_modules_pattern": r".*1\.mlp\.up_proj", "layers": [1]},
            [Q1, UP],
        ),
        ({"target_modules_pattern": r".*0\.self_attn\.q_proj"}, [Q]),
        ({"target_modules": ["q_proj", "lm_head"], "layers": [1]}, [Q1, "lm_head"]),
        ({"target_modules": "q_proj", "modules_to_save": ["layers.0"]}, [Q1]),
    ],
)
def test_what_is_picked(options, picked):
    assert list(lora_layers(lora.apply(tiny_model(), **options))) == picked


def test_all_linear_spares_the_head_and_a_layer_must_exist():
    assert len(lora_layers(lora.apply(tiny_model()))) == 2 * 7
    with pytest.raises(InputError, match="Layer 2 has none"):
        lora.apply(tiny_model(), layers=[1, 2])
    with pytest.raises(InputError, match="No module is named 'head'"):
        lora.apply(tiny_model(), modules_to_save=["head"])


def test_a_tied_head_that_trains_leaves_the_embedding_alone():
    model = lora.apply(tiny_model(), modules_to_save=["lm_head"])
    model.lm_head.weight.data += 1
    table = model.model.embed_tokens.weight
    assert not table.requires_grad and np.array_equal(table.data, tiny_model().model.embed_tokens.weight.data)


def edited_adapter(folder, config=(), tensors=(), **options):
    """A saved adapter with some options and tensors replaced. A tensor of None is removed."""
    lora.save(disturb(lora.apply(tiny_model(), 2, **{"target_modules": "q_proj"} | options)), folder)
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | dict(config)))
    saved = load_safetensors(folder / "adapter_model.safetensors")
    saved |= {f"base_model.model.{name}": value for name, value in dict(tensors).items()}
    save_safetensors(folder / "adapter_model.safetensors", {n: t for n, t in saved.items() if t is not None})
    return folder


@pytest.mark.parametrize(
    "config, tensors, message",
    [
        ({"bias": "all"}, {}, "bias = 'all' is not supported"),
        ({"init_lora_weights": "pissa"}, {}, "init_lora_weights"),
        ({"option_of_next_year": True}, {}, "option_of_next_year"),
        ({"r": 3}, {}, r"has shape \(2, \d+\), not \(3, "),
        ({"use_dora": True}, {}, "lacks .*lora_magnitude_vector"),
        ({"layers_to_transform": [1]}, {}, "fits no layer"),
        ({}, {f"{Q}.lora_B.weight": None}, "lacks .*lora_B"),
        ({}, {"extra.weight": np.ones(1, np.float32)}, "extra.weight.*fits no layer"),
    ],
)
def test_an_adapter_that_does_not_fit_leaves_the_model_as_it_was(config, tensors, message, tmp_path):
    model = tiny_model()
    with pytest.raises(InputError, match=message):
        lora.load(model, edited_adapter(tmp_path / "adapter", config, tensors))
    assert not lora_layers(model) and all(p.requires_grad for p in model.parameters())


def test_options_that_change_nothing_pass(tmp_path):
    idle = {"option_of_next_year": None, "inference_mode": True, "init_lora_weights": "gaussian"}
    plain, other = edited_adapter(tmp_path / "plain"), edited_adapter(tmp_path / "other", idle)
    assert list(lora_layers(lora.load(tiny_model(), other))) == list(
        lora_layers(lora.load(tiny_model(), plain))
    )


@pytest.mark.parametrize("merged", [False, True])
def test_a_head_that_came_with_an_adapter_is_used_and_saved_again(merged, tmp_path):
    head = 2 * tiny_model().lm_head.weight.data
    folder = edited_adapter(
        tmp_path / "theirs", {}, {"lm_head.base_layer.weight": head}, target_modules="lm_head"
    )
    model = lora.load(tiny_model(), folder)
    assert np.array_equal(model.lm_head.weight.data, head)
    lora.save(lora.merge(model) if merged else model, tmp_path / "ours")
    assert_close(lora.load(tiny_model(), tmp_path / "ours")(IDS), model(IDS))


def test_a_base_that_was_quantized_in_two_ways_is_not_recorded_as_one(tmp_path, capsys):
    model = en.quant.quantize_model(tiny_model(), "int8", exclude=["mlp"])
    en.quant.quantize_model(model, "int8", exclude=["mlp"])
    assert not capsys.readouterr().err
    lora.save(lora.apply(en.quant.quantize_model(model, "int2")), tmp_path / "adapter")
    assert not (tmp_path / "adapter/base_quantization.json").exists() and "Warning" in capsys.readouterr().err


def test_an_adapter_that_is_folded_in_cannot_be_exported_alone(tmp_path):
    with pytest.raises(InputError, match="unmerge"):
        en.export.export_adapter(lora.merge(disturb(lora.apply(tiny_model()))), tmp_path / "adapter.gguf")


def test_an_adapter_beside_a_model_is_put_on_that_model(tmp_path):
    en.export.save_model(disturb(tiny_model(), 1), tmp_path / "both")
    model = disturb(lora.apply(en.load_model(tmp_path / "both"), rank=2))
    lora.save(model, tmp_path / "adapter")
    for file in (tmp_path / "adapter").glob("adapter_*"):
        file.rename(tmp_path / "both" / file.name)
    assert_close(en.load_model((tmp_path / "both").rename(tmp_path / "moved"))(IDS), model.eval()(IDS))


def test_an_adapter_of_a_multimodal_model_fits_its_text_model(tmp_path):
    model = disturb(lora.apply(tiny_model(), rank=2, alpha=6))
    lora.save(model, tmp_path / "adapter")
    path = tmp_path / "adapter/adapter_model.safetensors"
    save_safetensors(path, {multimodal_name(name): x for name, x in load_safetensors(path).items()})
    assert_close(lora.load(tiny_model(), tmp_path / "adapter").eval()(IDS), model.eval()(IDS))
