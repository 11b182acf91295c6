"""Hybrids, shared keys and experts: every way of training them, and what they refuse."""

import json

import numpy as np
import pytest

import entrenar as en
from entrenar.data import TokenDataset
from entrenar.data.vocabulary import from_gguf, to_gguf
from entrenar.formats.gguf_file import Gguf, save_gguf
from entrenar.formats.safetensors import lazy_tensor
from entrenar.kernels.delta_rule import delta_rule, delta_rule_backward, delta_steps
from entrenar.models import blocks
from entrenar.models.loading import ARCHITECTURES, architecture_of
from families import DECODERS, MODERN
from real_rules import TEXT, gemma
from support import WORDS, assert_close, disturb, tiny_tokenizer, write_rows

UNUSUAL = ["qwen3_5_text", "gemma4_text", "lfm2", "qwen3_moe"]


def random_model(kind, **config):
    model, rng = ARCHITECTURES[kind](DECODERS[kind] | config), np.random.default_rng(0)
    for parameter in model.parameters():
        parameter.data[...] = rng.normal(0.5 * (parameter.ndim == 1), 0.1, parameter.shape)
    model.tokenizer = tiny_tokenizer()
    return model


def gradients(model, *batches):
    model.zero_grad()
    for rows in batches:
        model.loss(TokenDataset([{"input_ids": row} for row in rows], None).batch(range(len(rows))))[
            0
        ].backward()
    return np.concatenate([p.grad.numpy().ravel() for p in model.parameters() if p.grad is not None])


@pytest.mark.parametrize("kind", MODERN)
def test_packing_sharing_and_checkpointing_change_no_gradient(kind, monkeypatch):
    model, ids = random_model(kind), np.random.default_rng(0).integers(4, 300, 120).tolist()
    rows = [ids[:70], ids[:40] + ids[100:], ids[80:82], ids[82:115]]
    alone = gradients(model, *([row] for row in rows))
    assert model.shares_prefixes
    assert_close(gradients(model, rows), alone)
    monkeypatch.setattr(blocks, "CHECKPOINT_TOKENS", 1)
    assert_close(gradients(model, rows), alone)


@pytest.mark.parametrize("size, width, decay", [(1, 1, 1.0), (256, 256, 0.01), (33, 70, 300.0)])
def test_the_delta_rule_at_its_limits(size, width, decay):
    rng, offsets = np.random.default_rng(0), np.array([0, 0, 32, 97, 97])
    q, k, v = (rng.standard_normal((97, n), np.float32) for n in (size, size, 2 * width))
    k = np.tile(k[:1] / np.linalg.norm(k[0]), (97, 1))  # one key, corrected again and again
    inputs = q, k, v, -decay * rng.random((97, 2), np.float32), np.ones((97, 2), np.float32)
    expected = delta_steps(*(x[32:] for x in inputs), np.zeros((2, size, width), np.float32))
    assert_close(delta_rule(*inputs, offsets, size)[32:], expected)
    d_out = np.ones_like(v) * (np.arange(97) >= 32)[:, None]
    assert all(
        np.isfinite(d).all() and not d[:32].any() for d in delta_rule_backward(d_out, *inputs, offsets, size)
    )


OBJECTIVES = {
    "dpo": "preference={method: dpo}",
    "orpo": "preference={method: orpo}",
    "simpo": "preference={method: simpo}",
    "kto": "preference={method: kto}",
    "grpo": "grpo={rewards: [rewards.py:odd], num_generations: 3, max_tokens: 4}",
    "on_policy": "distillation={teacher: base, on_policy: 1.0, max_tokens: 4}",
}


@pytest.mark.parametrize(
    "kind, objective",
    [*((k, o) for k in UNUSUAL for o in OBJECTIVES), *((k, "dpo") for k in MODERN if k not in UNUSUAL)],
)
def test_every_objective_under_qlora(kind, objective, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    en.export.save_model(random_model(kind), "base")
    (tmp_path / "rewards.py").write_text(
        "def odd(completion_ids, **_):\n    return [sum(ids) % 7 for ids in completion_ids]\n"
    )
    answers = {"kto": {"completion": "cat", "label": True}, "grpo": {}, "on_policy": {"completion": "cat"}}
    rows = [
        {"prompt": word} | answers.get(objective, {"chosen": "cat", "rejected": "dog runs"})
        for word in WORDS[:4]
    ]
    rows[0] |= {"label": False} if objective == "kto" else {}
    manifest = {
        "model": {"source": "base"}, "data": {"train": write_rows(tmp_path / "rows.jsonl", rows), "loader": {"batch_size": 2}},
        "lora": {"rank": 2, "quantize_base": True}, "optimizer": {"lr": 0.01}, "output": {"dir": "run"},
        "training": {"mixed_precision": {"dtype": "int8"}},
    }  # fmt: skip
    model = en.load_model(en.train(manifest, [OBJECTIVES[objective]]))
    tuned = model([[5, 6, 7]]).numpy()
    with en.lora.disabled(model):
        assert 0 < np.abs(model([[5, 6, 7]]).numpy() - tuned).max() < np.inf


def test_an_adapter_on_experts_is_saved_in_stacks_and_comes_back(tmp_path):
    en.export.save_model(random_model("qwen3_moe"), tmp_path / "base")
    targets = ["gate_proj", "up_proj", "down_proj"]
    model = disturb(en.lora.apply(en.load_model(tmp_path / "base"), rank=3, target_modules=targets))
    en.lora.save(model, tmp_path / "adapter")
    assert_close(en.load_model(tmp_path / "adapter")([range(9)]), model([range(9)]))


def test_experts_stay_in_their_file_and_the_router_exact(tmp_path):
    en.export.export_model(
        random_model("qwen3_moe", hidden_size=64, moe_intermediate_size=32), tmp_path / "m.gguf", "q4_0"
    )
    mixture = en.load_model(tmp_path / "m.gguf").model.layers[1].mlp
    held = mixture.experts[3].up_proj.weight.storage
    assert (held.format, held.data.flags.writeable, mixture.gate.weight.storage.format) == (
        "q4_0",
        False,
        "float32",
    )
    quantized = en.quant.quantize_model(random_model("qwen3_moe")).model.layers[0].mlp
    assert quantized.gate.weight.requires_grad and quantized.experts[0].up_proj.weight.storage.format == "nf4"


@pytest.mark.parametrize(
    "kind, setting",
    [
        ("qwen3_5_text", {"linear_num_value_heads": 5}),
        ("qwen3_5_text", {"linear_key_head_dim": 512}),
        ("gemma4_text", {"enable_moe_block": True}),
        ("gemma4_text", {"use_bidirectional_attention": "all"}),
        ("gemma4_text", {"num_kv_shared_layers": 3}),
        ("gemma4_text", {"per_layer_config": {"2": {"sliding_window": 3}}}),
        ("gemma4_text", {"vocab_size_per_layer_input": 5}),
        ("lfm2", {"conv_bias": True}),
        ("smollm3", {"use_sliding_window": True}),
        ("smollm3", {"no_rope_layers": [1]}),
        ("phi3", {"resid_pdrop": 0.1}),
        ("phi3", {"partial_rotary_factor": 0.4}),
        ("qwen3_moe", {"output_router_logits": True}),
        ("qwen3_moe", {"num_experts_per_tok": 6}),
    ],
)
def test_a_setting_that_we_would_not_follow_is_named(kind, setting):
    with pytest.raises(en.InputError, match=next(iter(setting))):
        ARCHITECTURES[kind](DECODERS[kind] | setting)


@pytest.mark.parametrize(
    "kind, setting",
    [
        ("qwen3_5_text", {"linear_value_head_dim": 16}),
        ("qwen3_5_text", {"layer_types": ["linear_attention", *["full_attention"] * 3]}),
        ("gemma4_text", {"num_kv_shared_layers": 1}),
        ("lfm2", {"head_dim": 4}),
        ("smollm3", {"no_rope_layers": [1, 0, 1, 1, 1]}),
        ("qwen3_moe", {"norm_topk_prob": False}),
    ],
)
def test_a_setting_that_llama_cpp_would_not_follow_is_named(kind, setting, tmp_path):
    with pytest.raises(en.InputError, match=f"would not follow this model's {next(iter(setting))}"):
        en.export.export_model(random_model(kind, **setting), tmp_path / "m.gguf")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "kind, part", [("qwen3_5_text", "the gated delta rule"), ("lfm2", "short convolutions")]
)
def test_a_gpu_is_refused_by_the_mixers_name(kind, part):
    with pytest.raises(en.InputError, match=f"{part}, for which entrenar has no GPU kernels"):
        random_model(kind).to("cuda")
    assert random_model(kind).to("auto").device == "cpu"


@pytest.mark.parametrize(
    "name, like",
    [
        ("qwen3_next", "qwen3_5_text"),
        ("lfm2_moe", "lfm2"),
        ("gemma3n_text", "gemma4_text"),
        ("mixtral", "qwen3_moe"),
    ],
)
def test_an_unknown_config_is_told_its_nearest_families(name, like):
    with pytest.raises(en.InputError, match=f"The nearest are [^.]*{like}"):
        architecture_of(DECODERS[like] | {"model_type": name}, "here")


def test_gemma_4s_tokenizer_is_read_by_its_merges():
    ours = gemma()
    merges = [" ".join(pair) for pair in json.loads(ours.backend.to_str())["model"]["merges"]]
    metadata = to_gguf(ours, len(ours)) | {"tokenizer.ggml.model": "gemma4", "tokenizer.ggml.merges": merges}
    del metadata["tokenizer.ggml.scores"], metadata["tokenizer.ggml.add_space_prefix"]
    assert from_gguf(metadata, "here").encode(TEXT) == ours.encode(TEXT)


def test_qwen3_5_as_newer_converters_write_it(tmp_path):
    """They join two pairs of projections, list the recurrent layers, and keep a layer that predicts a further token."""
    en.export.export_model(model := random_model("qwen3_5_text"), tmp_path / "ours.gguf", "f32")
    file = Gguf(tmp_path / "ours.gguf")
    tensors = {name: tensor.decoded() for name, tensor in file.tensors.items()} | {
        "blk.4.nextn.enorm.weight": np.ones(36, np.float32)
    }
    for number in 0, 2:
        for joined, *parts in (
            ("attn_qkv_gate", "attn_qkv", "attn_gate"),
            ("ssm_beta_alpha", "ssm_beta", "ssm_alpha"),
        ):
            tensors[f"blk.{number}.{joined}.weight"] = np.vstack(
                [tensors.pop(f"blk.{number}.{part}.weight") for part in parts]
            )
    keys = {
        "block_count": 5,
        "nextn_predict_layers": 1,
        "full_attention_interval": 4,
        "attention.recurrent_layers": [True, False, True, False, False],
    }
    metadata = file.metadata | {f"qwen35.{key}": value for key, value in keys.items()}
    save_gguf(
        tmp_path / "theirs.gguf", metadata, {name: lazy_tensor(tensor) for name, tensor in tensors.items()}
    )
    assert_close(en.load_model(tmp_path / "theirs.gguf")([[5, 6, 7]]), model([[5, 6, 7]]).numpy())
