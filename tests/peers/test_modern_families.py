"""Hybrids, experts and multimodal checkpoints: training, generation, adapters and GGUF, against their peers."""

import json

import peft
import pytest
import torch
from test_families import WIDE, padded, saved
from test_transformers import IDS, assert_same_logits, randomize, theirs
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

import entrenar as en
import llama_cpp
from entrenar.data import TokenDataset
from entrenar.models.answering import answers
from families import DECODERS, MODERN
from support import assert_close, disturb, tiny_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
ROWS = [
    IDS[0, :75].tolist(),
    IDS[0, :30].tolist() + IDS[1, :9].tolist(),
    IDS[1, :2].tolist(),
    IDS[1, 50:83].tolist(),
]
TEXT = "the red cat sleeps here, and 12 dogs sing. " * 3


def lora_config(**options):
    return peft.LoraConfig(
        r=3, lora_alpha=5, task_type="CAUSAL_LM", **{"target_modules": "all-linear"} | options
    )


@pytest.mark.parametrize("kind", MODERN)
def test_packed_rows_give_pefts_losses_step_for_step(kind, tmp_path):
    """The first two rows share a prefix. PEFT joins each expert's gate to its up_proj, and would train more."""
    saved(kind, DECODERS[kind], base := tmp_path / "base")
    targets = ["q_proj", "v_proj", "down_proj"] if kind == "qwen3_moe" else "all-linear"
    model = disturb(en.lora.apply(en.load_model(base), 3, 5, target_modules=targets)).train()
    en.lora.save(model, tmp_path / "start")
    reference = peft.PeftModel.from_pretrained(theirs(base), tmp_path / "start", is_trainable=True)
    ours, torchs = (
        kind([p for p in each.parameters() if p.requires_grad], lr=3e-3, eps=1e-4)
        for kind, each in ((en.optim.AdamW, model), (torch.optim.AdamW, reference))
    )
    batch, inputs, losses = (
        TokenDataset([{"input_ids": row} for row in ROWS], None).batch(range(4)),
        padded(ROWS),
        [],
    )
    for _ in range(5):
        total, count = model.loss(batch)
        expected = reference(
            **inputs, labels=inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100)
        ).loss
        for loss, optimizer in (total / count, ours), (expected, torchs):
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        losses.append(expected.item())
        assert total.item() / count == pytest.approx(losses[-1], abs=2e-4)
    assert losses[-1] < losses[0] - 0.02


@pytest.mark.parametrize("kind", MODERN)
def test_batched_generation_gives_transformers_tokens(kind, tmp_path):
    reference, model = saved(kind, DECODERS[kind], tmp_path), en.load_model(tmp_path)
    model.tokenizer = tiny_tokenizer()
    model.tokenizer.stop_ids, reference.generation_config.eos_token_id = [], None
    prompts = [*ROWS, ROWS[0][:70], ROWS[0]]
    for number, answer in answers(model, prompts, 12, batch_size=4):
        ids = torch.tensor([prompts[number]])
        expected = reference.generate(
            ids, attention_mask=torch.ones_like(ids), max_new_tokens=12, do_sample=False
        )
        assert list(answer.tokens) == expected[0, -12:].tolist()


@pytest.mark.parametrize(
    "kind, options",
    [
        *((kind, {}) for kind in MODERN),
        ("qwen3_moe", {"target_modules": ["q_proj"], "target_parameters": ["mlp.experts.gate_up_proj"]}),
        (
            "qwen3_moe",
            {"target_modules": [], "target_parameters": ["mlp.experts.down_proj"], "use_rslora": True},
        ),
        ("gemma4_text", {"target_modules": ["embed_tokens_per_layer", "lm_head", "k_proj"]}),
    ],
)
def test_adapters_go_both_ways(kind, options, tmp_path):
    saved(kind, DECODERS[kind], base := tmp_path / "base")
    reference = randomize(peft.get_peft_model(theirs(base), lora_config(**options)))
    reference.save_pretrained(tmp_path / "theirs")
    assert_same_logits(model := en.load_model(base, tmp_path / "theirs"), reference, IDS[:, :40])
    en.lora.save(disturb(model), tmp_path / "again")
    assert_same_logits(model, theirs(base, tmp_path / "again"), IDS[:, :40])
    en.lora.save(model := disturb(en.lora.apply(en.load_model(base), rank=2)), tmp_path / "ours")
    assert_same_logits(model, theirs(base, tmp_path / "ours"), IDS[:, :40])
    en.export.export_model(model, tmp_path / "merged")
    assert_same_logits(model, theirs(tmp_path / "merged"), IDS[:, :40])


@pytest.mark.parametrize(
    "options", [{}, {"target_modules": ["up_proj", "gate"], "layers": [1], "use_rslora": True}]
)
def test_experts_adapters_keep_their_shape(options, tmp_path, cli):
    saved("qwen3_moe", DECODERS["qwen3_moe"] | {"mlp_only_layers": [0]}, base := tmp_path / "base")
    en.lora.save(
        model := disturb(en.lora.apply(en.load_model(base), 2, 3, **options)), ours := tmp_path / "ours"
    )
    assert_same_logits(model, theirs(base, ours), IDS[:, :40])
    again = en.load_model(ours)
    assert {n: p.tolist() for n, p in again.named_parameters()} == {
        n: p.tolist() for n, p in model.named_parameters()
    }
    cli("merge", ours, base / "../ours", "--weights", "0.5,0.5", "-o", tmp_path / "both")
    assert_same_logits(model, theirs(base, tmp_path / "both"), IDS[:, :40])


IN_BLOCKS = {
    "intermediate_size": 64,
    "block_multiple_of": 32,
    "moe_intermediate_size": 32,
    "hidden_size_per_layer_input": 32,
    "global_head_dim": 32,
}
PHI = {"hidden_size": 96, "partial_rotary_factor": 0.375, "original_max_position_embeddings": 600}


@pytest.mark.parametrize("kind", MODERN)
def test_llama_cpp_takes_our_blocks_and_adapters_and_we_take_its(kind, tmp_path):
    saved(kind, DECODERS[kind] | IN_BLOCKS | (PHI if kind == "phi3" else WIDE), tmp_path / "base")
    model = en.load_model(tmp_path / "base")
    model.tokenizer = tiny_tokenizer()
    en.export.export_model(model, exact := tmp_path / "f32.gguf", "f32")
    en.export.export_model(model, tmp_path / "ours.gguf", "q8_0")
    llama_cpp.run("quantize", exact, tmp_path / "theirs.gguf", "q8_0")
    for name in "ours.gguf", "theirs.gguf":
        ids, logits = llama_cpp.last_logits(tmp_path / name, TEXT)
        assert_close(
            logits, en.load_model(tmp_path / name)([ids]).numpy()[0, -1], 0.15
        )  # llama.cpp rounds activations

    pattern = r".*\.layers\.\d+\.\w+\.\w+"
    disturb(en.lora.apply(model, rank=3, target_modules_pattern=pattern))
    en.export.export_adapter(model, tmp_path / "lora.gguf", "f32")
    ids, logits = llama_cpp.last_logits(exact, TEXT, "--lora", tmp_path / "lora.gguf")
    for each in model, en.load_model(exact, tmp_path / "lora.gguf"):
        assert_close(logits, each([ids]).numpy()[0, -1], 5e-3)


_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
WRAPPED = {
    "qwen3_5": (
        "qwen3_5_text",
        {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 36},
    ),
    "gemma4": ("gemma4_text", _TOWER | {"num_key_value_heads": 2, "head_dim": 8}),
    "gemma3": ("gemma3_text", _TOWER | {"image_size": 28, "patch_size": 14}),
    "mistral3": ("ministral3", _TOWER | {"model_type": "pixtral", "image_size": 28, "patch_size": 14}),
}


@pytest.fixture(params=WRAPPED)
def multimodal(request, tmp_path):
    kind, tower = WRAPPED[request.param]
    config = {
        "text_config": DECODERS[kind] | {"model_type": kind},
        "vision_config": tower,
        "tie_word_embeddings": True,
    }
    config |= {"mm_tokens_per_image": 4} if kind == "gemma3_text" else {}
    return saved(request.param, config, tmp_path / "base", AutoModelForImageTextToText)


def test_the_text_model_of_a_multimodal_checkpoint(multimodal, tmp_path, capsys, cli):
    assert_same_logits(model := en.load_model(base := tmp_path / "base"), multimodal, IDS[:, :40])
    assert "vis" in capsys.readouterr().err.partition("Left out:")[2]
    assert "vis" in json.loads(cli("inspect", base, "--json").out)["left out"]

    en.lora.save(disturb(en.lora.apply(model, rank=2)), tmp_path / "ours")
    whole = AutoModelForImageTextToText.from_pretrained(base)
    assert_same_logits(model, peft.PeftModel.from_pretrained(whole, tmp_path / "ours"), IDS[:, :40])
    if multimodal.config.model_type == "qwen3_5":  # this class leaves the towers out, and has other names
        with pytest.raises(ValueError, match="not found"):
            peft.PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), tmp_path / "ours")
    en.export.export_model(model, tmp_path / "text")
    assert_same_logits(model, theirs(tmp_path / "text"), IDS[:, :40])

    cli(
        "merge",
        f"{base}+{tmp_path / 'ours'}",
        f"{base}/../base+{tmp_path / 'ours'}",
        "-o",
        tmp_path / "whole",
    )
    assert_same_logits(model, AutoModelForImageTextToText.from_pretrained(tmp_path / "whole"), IDS[:, :40])
    assert_close(en.load_model(tmp_path / "ours")(IDS[:, :40]), model(IDS[:, :40]).numpy())


def test_pefts_adapter_for_a_multimodal_checkpoint(multimodal, tmp_path, capsys):
    reference = randomize(
        peft.get_peft_model(multimodal, lora_config(rank_pattern={"language_model.layers.1.mlp.up_proj": 5}))
    )
    reference.save_pretrained(tmp_path / "theirs")
    assert_same_logits(en.load_model(tmp_path / "base", tmp_path / "theirs"), reference, IDS[:, :40])
    assert "its updates outside the text model are left out" in capsys.readouterr().err
