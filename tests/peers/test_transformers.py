import json

import numpy as np
import peft
import pytest
import torch
import transformers
from transformers import AutoModelForCausalLM, AutoTokenizer

import entrenar as en
from entrenar.data import TokenDataset
from support import ROOT, SMOL, TINY, assert_close, chat, disturb, tiny_model, write_rows

IDS = np.random.default_rng(0).integers(300, size=(2, 330))
EXAMPLES = [json.loads(line) for line in (ROOT / "examples/commands/train.jsonl").read_text().splitlines()]


def theirs(source, adapter=None, **options):
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    return peft.PeftModel.from_pretrained(model, adapter, **options) if adapter else model


def assert_same_logits(ours, reference, ids=IDS, share=1e-4):
    with torch.no_grad(), en.no_grad():
        assert_close(ours(ids).numpy(), reference(torch.tensor(ids)).logits, share)


def randomize(model):
    torch.manual_seed(0)
    for parameter in filter(lambda p: p.requires_grad, model.parameters()):
        parameter.data.normal_(parameter.ndim == 1, 0.2)
    return model.eval()


SHORT = {"factor": 4.0, "original_max_position_embeddings": 100}


@pytest.mark.parametrize(
    "config",
    [
        {},
        {"tie_word_embeddings": False, "attention_bias": True, "mlp_bias": True, "rms_norm_eps": 0.01},
        {"rope_parameters": {"rope_type": "linear", "factor": 3.0}},
        {"rope_parameters": {"rope_type": "dynamic", "factor": 3.0}, "max_position_embeddings": 100},
        {"rope_parameters": {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0} | SHORT},
        {"rope_parameters": {"rope_type": "yarn"} | SHORT},
    ],
    ids=["tied", "biases", "linear", "dynamic", "llama3", "yarn"],
)
def test_sharded_models_logits_and_gradients(config, tmp_path):
    rope = {"rope_parameters": {"rope_theta": 777.0} | config.get("rope_parameters", {})}
    reference = randomize(transformers.LlamaForCausalLM(transformers.LlamaConfig(**TINY | config | rope)))
    reference.save_pretrained(tmp_path, max_shard_size="50KB")
    assert (tmp_path / "model.safetensors.index.json").exists()
    assert_same_logits(model := en.load_model(tmp_path).requires_grad_(), reference)

    total, count = model.loss(
        TokenDataset([{"input_ids": row} for row in IDS[:, :90].tolist()], None).batch([0, 1])
    )
    (total / count).backward()
    reference(torch.tensor(IDS[:, :90]), labels=torch.tensor(IDS[:, :90])).loss.backward()
    for name, parameter in model.named_parameters():
        assert_close(parameter.grad, reference.get_parameter(name).grad, 1e-3)


@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": "all-linear"},
        {"target_modules": ["q_proj", "down_proj"], "use_rslora": True, "layers_to_transform": [1, 11]},
        {
            "target_modules": r".*\.(k|up)_proj",
            "rank_pattern": {"1.mlp.up_proj": 5},
            "alpha_pattern": {"k_proj": 3},
        },
        {
            "target_modules": "all-linear",
            "exclude_modules": ["o_proj"],
            "modules_to_save": ["lm_head", "norm"],
        },
    ],
    ids=["all", "rslora", "patterns", "saved"],
)
def test_adapters_travel_both_ways_and_merge(options, tmp_path):
    en.export.save_model(tiny_model(num_hidden_layers=12), base := tmp_path / "base")
    reference = peft.get_peft_model(
        theirs(base), peft.LoraConfig(r=3, lora_alpha=2, task_type="CAUSAL_LM", **options)
    )
    randomize(reference).save_pretrained(tmp_path / "theirs")
    assert_same_logits(model := en.load_model(base, tmp_path / "theirs"), reference, IDS[:, :40], 1e-3)

    en.lora.save(disturb(model), tmp_path / "ours")
    assert_same_logits(model, theirs(base, tmp_path / "ours"), IDS[:, :40], 1e-3)
    en.export.save_model(model, tmp_path / "merged")
    assert_same_logits(model, theirs(tmp_path / "merged"), IDS[:, :40], 1e-3)


def test_real_logits_and_greedy_answer():
    model, reference, tokenizer = en.load_model(SMOL), theirs(SMOL), AutoTokenizer.from_pretrained(SMOL)
    ids = tokenizer((ROOT / "LICENSE").read_text() * 2).input_ids[:400]
    assert_same_logits(model, reference, np.array([ids]), 1e-3)

    question = chat("What is the capital of France? 🇫🇷 1,234")["messages"]
    prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True, return_tensors="pt")
    answer = reference.generate(**prompt, max_new_tokens=20, do_sample=False)[0, prompt.input_ids.shape[1] :]
    assert model.tokenizer.encode_prompt(question) == prompt.input_ids[0].tolist()
    assert model.generate(question, 20) == tokenizer.decode(answer, skip_special_tokens=True)


def labelled(tokenizer, row):
    """A row as transformers renders it, trained from the answer up to its end-of-turn token."""
    ids = tokenizer.apply_chat_template(row["messages"]).input_ids
    start = len(tokenizer.apply_chat_template(row["messages"][:-1], add_generation_prompt=True).input_ids)
    return {"input_ids": ids, "labels": [-100] * start + ids[start:-1] + [-100]}


def test_five_real_steps_give_pefts_losses(tmp_path, cli):
    en.manual_seed(0)
    en.lora.save(disturb(en.lora.apply(en.load_model(SMOL))), tmp_path / "start")
    data = {
        "train": write_rows(tmp_path / "rows.jsonl", EXAMPLES[:15]),
        "loader": {"batch_size": 3, "shuffle": False},
    }
    manifest = {"model": {"source": SMOL}, "data": data, "lora": {"init_from": tmp_path / "start"}}
    run = en.train(manifest | {"output": {"dir": tmp_path / "run"}})

    reference, tokenizer = (
        theirs(SMOL, tmp_path / "start", is_trainable=True),
        AutoTokenizer.from_pretrained(SMOL),
    )
    trained, collate = (
        [p for p in reference.parameters() if p.requires_grad],
        transformers.DataCollatorForSeq2Seq,
    )
    optimizer = torch.optim.AdamW(trained, 2e-4)
    assert len(run.steps) == 5
    for first, step in zip(range(0, 15, 3), run.steps):
        loss = reference(
            **collate(tokenizer)([labelled(tokenizer, row) for row in EXAMPLES[first : first + 3]])
        ).loss
        loss.backward()
        assert step["loss"] == pytest.approx(loss.item(), rel=1e-3)
        assert step["grad_norm"] == pytest.approx(
            torch.nn.utils.clip_grad_norm_(trained, np.inf).item(), rel=1e-2
        )
        optimizer.step()
        optimizer.zero_grad()

    ids, model = np.array([labelled(tokenizer, EXAMPLES[20])["input_ids"]]), en.load_model(run)
    assert_same_logits(model, theirs(SMOL, run.path / "adapter"), ids, 1e-3)
    cli("export", run.path, "-o", tmp_path / "merged")
    assert_same_logits(model, theirs(tmp_path / "merged"), ids, 1e-3)
    assert (
        labelled(AutoTokenizer.from_pretrained(tmp_path / "merged"), EXAMPLES[20])["input_ids"]
        == ids[0].tolist()
    )


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_mixed_precision_keeps_a_real_models_losses(dtype, tmp_path):
    """This model's residual stream reaches 30,000, close to the end of float16."""
    manifest = {
        "model": {"source": SMOL}, "lora": {}, "output": {"dir": tmp_path / "run"},
        "data": {"train": write_rows(tmp_path / "rows.jsonl", EXAMPLES[:6]), "loader": {"batch_size": 2}},
    }  # fmt: skip
    exact = en.train(manifest).history
    mixed = en.train(
        manifest | {"training": {"mixed_precision": {"dtype": dtype, "loss_scale": 128}}}, force=True
    )
    np.testing.assert_allclose(mixed.history.loss, exact.loss, rtol=5e-3)
    np.testing.assert_allclose(mixed.history.grad_norm, exact.grad_norm, rtol=5e-2)


def test_transformers_runs_a_model_trained_from_scratch(tmp_path):
    (text := tmp_path / "text.txt").write_text((ROOT / "LICENSE").read_text())
    architecture = {
        "type": "transformer",
        "hidden_size": 32,
        "num_hidden_layers": 1,
        "vocab_size": 300,
        "rope_theta": 50,
    }
    run = en.train(
        {
            "model": {"architecture": architecture},
            "data": {"train": text},
            "output": {"dir": tmp_path / "run"},
        }
    )
    assert_same_logits(model := en.load_model(run), theirs(run.path / "model"), IDS[:, :50])
    assert AutoTokenizer.from_pretrained(run.path / "model")("the é").input_ids == model.tokenizer.encode(
        "the é"
    )
