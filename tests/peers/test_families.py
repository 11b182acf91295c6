"""Every family, classifiers, adapters and distillation, against transformers, PEFT and llama.cpp."""

import json
from types import SimpleNamespace

import numpy as np
import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from test_transformers import IDS, assert_same_logits, randomize, theirs
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

import entrenar as en
import llama_cpp
from entrenar.data import TokenDataset
from entrenar.data.batches import TokenBatch
from entrenar.lora.peft import adapter_parameters
from families import DECODERS, ENCODERS
from support import TINY, assert_close, disturb, tiny_tokenizer, write_rows

TEXTS = [row[:length].tolist() for row, length in zip(IDS + 2, [310, 7])]


def saved(kind, config, folder, maker=AutoModelForCausalLM):
    """A random model that transformers made and wrote."""
    model = randomize(maker.from_config(AutoConfig.for_model(kind, **json.loads(json.dumps(config)))))
    for name, buffer in model.named_buffers():
        if name.endswith("layer_scalar"):
            buffer.uniform_(0.6, 1.2)
    for name, parameter in model.named_parameters():
        if "gemma4" in kind and name.endswith("k_norm.weight"):
            parameter.data *= 0.25  # its scores have no other scale
    model.save_pretrained(folder)
    return model


def assert_same_gradients(ours, reference, turned=()):
    """`ours` and `reference` map names to parameters. Some gradients, such as a key bias's, are zero but for rounding."""
    floor = 1e-3 * max(p.grad.abs().max().item() for p in reference.values() if p.grad is not None)
    for name, parameter in ours.items():
        expected = reference[name].grad.T if name.endswith(turned) else reference[name].grad
        np.testing.assert_allclose(
            parameter.grad, expected, 0, 2e-3 * max(floor, expected.abs().max()), err_msg=name
        )


def backward_both(model, reference, ids=IDS[:, :60]):
    total, count = model.loss(TokenDataset([{"input_ids": row} for row in ids.tolist()], None).batch([0, 1]))
    (total / count).backward()
    reference(torch.tensor(ids), labels=torch.tensor(ids)).loss.backward()


def by_expert(reference):
    """transformers' parameters, with a view of the gradient for each expert in a stack."""
    for name, p in reference.named_parameters():
        stem, _, stack = name.rpartition(".")
        if not stem.endswith("experts"):
            yield name, p
            continue
        parts = ["gate_proj", "up_proj"] if stack == "gate_up_proj" else [stack]
        for number, grad in enumerate(p.grad):
            for part, rows in zip(parts, grad.chunk(len(parts))):
                yield f"{stem}.{number}.{part}.weight", SimpleNamespace(grad=rows)


@pytest.mark.parametrize("kind", DECODERS)
def test_logits_gradients_generation_and_export(kind, tmp_path, monkeypatch):
    reference = saved(kind, DECODERS[kind], tmp_path / "base")
    assert_same_logits(model := en.load_model(tmp_path / "base").requires_grad_(), reference)
    backward_both(model, reference)
    turned = ("c_attn.weight", "c_proj.weight", "c_fc.weight")
    ours = {name: p for name, p in model.named_parameters() if not name.endswith("layer_scalar")}
    assert_same_gradients(ours, dict(by_expert(reference)), turned)

    prompt = IDS[0, :300].tolist()
    answer = list(model.generate_ids(prompt, 25))
    assert reference(torch.tensor([prompt + answer])).logits[0, 299:-1].argmax(-1).tolist() == answer
    en.export.export_model(disturb(model), tmp_path / "out")
    reloaded = theirs(tmp_path / "out")
    if kind == "qwen3_5_text":  # in float32, transformers' own delta rule is off by our whole tolerance
        monkeypatch.setattr(torch, "float32", torch.float64)
        monkeypatch.setattr(torch.Tensor, "float", torch.Tensor.double)
        reloaded.double()
    assert_same_logits(model, reloaded)

    (tmp_path / "base/config.json").write_text(
        json.dumps(DECODERS[kind] | {"model_type": kind})
    )  # as version 4 wrote it
    assert_same_logits(en.load_model(tmp_path / "base"), reference)


WIDE = {"hidden_size": 96, "head_dim": 16}
FOR_LLAMA_CPP = {"gpt2": {"n_embd": 96}, "phi3": {"original_max_position_embeddings": 600}} | dict.fromkeys(
    ["mistral", "qwen2", "qwen3"], WIDE | {"sliding_window": 200}
)


@pytest.mark.parametrize("kind", DECODERS)
def test_llama_cpp_runs_every_family(kind, tmp_path):
    saved(kind, DECODERS[kind] | FOR_LLAMA_CPP.get(kind, WIDE), tmp_path / "base")
    model = disturb(en.lora.apply(en.load_model(tmp_path / "base"), rank=3))
    model.tokenizer = tiny_tokenizer()
    en.export.export_model(model, tmp_path / "model.gguf", "f32")
    ids, logits = llama_cpp.last_logits(
        tmp_path / "model.gguf", text := "the red cat sleeps here, and 12 dogs sing. " * 3
    )
    assert ids == model.tokenizer.encode(text) and len(ids) > 50
    assert_close(logits, model([ids]).numpy()[0, -1], 5e-3)  # ggml looks GELU up in a 16-bit table


def test_a_real_gpt2_from_the_hub_to_llama_cpp(tmp_path):
    model, text = en.load_model("distilbert/distilgpt2"), "It's 1234 miles to  the café, isn't it?"
    assert_same_logits(model, theirs("distilbert/distilgpt2"), np.array([model.tokenizer.encode(text)]))
    assert model.tokenizer.eos_id == 50256
    en.export.export_model(model, tmp_path / "model.gguf", "f16")
    ids, logits = llama_cpp.last_logits(tmp_path / "model.gguf", text)
    assert_close(logits, model([ids]).numpy()[0, -1], 2e-3)


def peft_parameters(reference):
    return {
        name.replace(".default", "").replace(".modules_to_save", "").replace("vector.weight", "vector"): p
        for name, p in reference.named_parameters()
        if p.requires_grad
    }


OUTER = ["embed_tokens", "lm_head", "v_proj"]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "kind, options",
    [
        (
            "qwen2",
            {
                "target_modules": "all-linear",
                "use_dora": True,
                "use_rslora": True,
                "rank_pattern": {"q_proj": 5},
            },
        ),
        ("qwen3", {"target_modules": OUTER}),
        ("qwen3", {"target_modules": ["embed_tokens"]}),
        ("mistral", {"target_modules": OUTER, "use_dora": True}),
        ("gemma3_text", {"target_modules": OUTER}),
        ("gpt2", {"target_modules": "all-linear", "modules_to_save": ["ln_f"]}),
        ("gpt2", {"target_modules": ["c_attn", "c_proj", "wpe"], "use_dora": True}),
    ],
)
def test_adapters_of_every_kind(kind, options, tmp_path):
    saved(kind, DECODERS[kind], base := tmp_path / "base")
    reference = peft.get_peft_model(
        theirs(base), peft.LoraConfig(r=3, lora_alpha=2, task_type="CAUSAL_LM", **options)
    )
    randomize(reference).save_pretrained(tmp_path / "theirs")
    assert_same_logits(model := en.load_model(base, tmp_path / "theirs"), reference, IDS[:, :40])
    backward_both(model, reference)
    assert_same_gradients(adapter_parameters(model), peft_parameters(reference))

    en.lora.save(disturb(model), tmp_path / "ours")
    assert_same_logits(model, theirs(base, tmp_path / "ours"), IDS[:, :40])
    en.export.export_model(model, tmp_path / "merged")
    assert_same_logits(model, theirs(tmp_path / "merged"), IDS[:, :40])
    before = model(IDS[:, :40]).numpy()
    assert_close(en.lora.merge(model)(IDS[:, :40]), before)
    assert np.array_equal(en.lora.unmerge(model)(IDS[:, :40]).numpy(), before)


def padded(rows):
    ids = torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, rows)), batch_first=True, padding_value=1)
    return {
        "input_ids": ids,
        "attention_mask": (torch.arange(ids.shape[1]) < torch.tensor([[len(r)] for r in rows])).long(),
    }


def assert_same_classes(model, reference, rows=TEXTS):
    assert_close(model(rows).numpy(), reference(**padded(rows)).logits.detach(), 2e-4)


@pytest.mark.parametrize("labels", [[4, 1], [0.5, -2.0]], ids=["classes", "numbers"])
@pytest.mark.parametrize("kind", ENCODERS)
def test_encoders_logits_and_gradients(kind, labels, tmp_path):
    config = ENCODERS[kind] | {"num_labels": 5 if isinstance(labels[0], int) else 1}
    reference = saved(kind, config, tmp_path, AutoModelForSequenceClassification)
    assert_same_classes(model := en.load_model(tmp_path).requires_grad_(), reference)
    total, count = model.loss(TokenBatch.whole(TEXTS, np.array(labels), np.arange(2)))
    (total / count).backward()
    reference(**padded(TEXTS), labels=torch.tensor(labels)).loss.backward()
    assert_same_gradients(dict(model.named_parameters()), dict(reference.named_parameters()))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("kind", ENCODERS)
def test_a_classifiers_adapter_travels_both_ways(kind, tmp_path):
    # ModernBERT is published with its dense layer, which PEFT adapts and does not save.
    published = transformers.AutoModelForMaskedLM if kind == "modernbert" else transformers.AutoModel
    saved(kind, ENCODERS[kind], base := tmp_path / "base", published)
    start = AutoModelForSequenceClassification.from_pretrained(base, num_labels=5)
    reference = peft.get_peft_model(
        start, peft.LoraConfig(r=3, task_type="SEQ_CLS", target_modules="all-linear")
    )
    randomize(reference).save_pretrained(tmp_path / "theirs")
    assert_same_classes(en.load_model(base, tmp_path / "theirs"), reference)

    for maker in transformers.AutoModel, transformers.AutoModelForMaskedLM:
        saved(kind, ENCODERS[kind], base := tmp_path / maker.__name__, maker)
        model = disturb(en.lora.apply(en.load_model(base).with_head(list("abcde")))).eval()
        en.lora.save(model, ours := tmp_path / f"on {maker.__name__}")
        start = AutoModelForSequenceClassification.from_pretrained(base, num_labels=5)
        assert_same_classes(model, peft.PeftModel.from_pretrained(start, ours))
        assert_close(en.load_model(ours)(TEXTS), model(TEXTS))


@pytest.mark.parametrize("settings", [[], ["lora={rank: 4}"]], ids=["full", "lora"])
def test_transformers_loads_a_real_trained_classifier(settings, tmp_path, cli):
    rows = [
        {"text": f"My {thing} is {how}!", "label": thing}
        for thing in ("card", "loan", "PIN")
        for how in ("lost", "é" * 9)
    ]
    manifest = {
        "model": {"source": "sentence-transformers/all-MiniLM-L6-v2"}, "output": {"dir": tmp_path / "run"},
        "data": {"train": write_rows(tmp_path / "rows.jsonl", rows)}, "optimizer": {"lr": 1e-3}, "training": {"epochs": 3},
    }  # fmt: skip
    model = en.load_model(en.train(manifest, settings))
    cli("export", tmp_path / "run", "-o", tmp_path / "out")
    classify = transformers.pipeline("text-classification", str(tmp_path / "out"))
    assert [answer["label"] for answer in classify([row["text"] for row in rows])] == model.predict(rows)
    assert_same_classes(
        model,
        classify.model,
        AutoTokenizer.from_pretrained(tmp_path / "out")(["Where is my card?"]).input_ids,
    )


@pytest.mark.parametrize("top_k, matching", [(None, None), (9, None), (None, "mse"), (None, "cosine")])
def test_distillation_loss_and_gradients(top_k, matching, tmp_path):
    """The models pad their logits to 307, 320 and 311, past the tokenizer's end."""
    shapes = [{}, {"vocab_size": 320, "hidden_size": 48, "num_hidden_layers": 5}, {"vocab_size": 311}][
        : 2 if matching else 3
    ]
    references = [saved("llama", TINY | shape, tmp_path / str(i)) for i, shape in enumerate(shapes)]
    student, *models = (en.load_model(tmp_path / str(i)) for i in range(len(shapes)))
    for model in student.requires_grad_(), *models:
        model.tokenizer = tiny_tokenizer()
    width, weights, temperature, alpha = len(student.tokenizer), [3, 1][: len(models)], 1.7, 0.6
    ids = IDS[:, :30] % width
    dataset = TokenDataset(
        [{"input_ids": row, "labels": [-100] * 11 + row[11:]} for row in ids.tolist()], None
    )
    teachers = [en.distill.Teacher(model, weight) for model, weight in zip(models, weights)]
    if top_k:
        teachers = [
            en.distill.cached(t, student, dataset, top_k, temperature, folder=tmp_path) for t in teachers
        ]
    layers = matching and en.distill.LayerMatch(
        [(0, 1), (1, 3)], loss=matching, weight=0.3, progressive=False
    )
    total, count = en.distill.Distiller(student, teachers, temperature, alpha, layers=layers).loss(
        dataset.batch(np.array([1, 0]))
    )
    (total / count).backward()

    states = [[], []]
    for kept, reference in zip(states, references):
        for layer in reference.model.layers:
            layer.register_forward_hook(lambda _, __, out, kept=kept: kept.append(out[:, 10:-1]))
    logits, *taught = (
        reference(torch.tensor(ids)).logits[:, 10:-1].flatten(0, 1) for reference in references
    )
    loss = (1 - alpha) * F.cross_entropy(logits, torch.tensor(ids[:, 11:]).flatten())
    for weight, other in zip(weights, taught):
        p, q = (F.softmax(x[:, :width] / temperature, 1) for x in (logits, other.detach()))
        if top_k:
            p, q = (
                torch.cat([x, 1 - x.sum(1, True)], 1)
                for x in (x.gather(1, q.topk(top_k).indices) for x in (p, q))
            )
        loss = loss + alpha * temperature**2 * weight / sum(weights) * F.kl_div(
            p.log(), q, reduction="batchmean"
        )
    projections = [torch.tensor(p.data, requires_grad=True) for p in (layers.parameters() if layers else [])]
    for (s, t), projection in zip([(0, 1), (1, 3)], projections):
        ours, target = states[0][s] @ projection.T, states[1][t].detach()
        loss = loss + 0.3 / 2 * (
            F.mse_loss(ours, target) if matching == "mse" else 1 - F.cosine_similarity(ours, target, 2).mean()
        )
    loss.backward()
    assert total.item() / count == pytest.approx(loss.item(), rel=1e-4)
    assert_same_gradients(dict(student.named_parameters()), dict(references[0].named_parameters()))
    for ours, expected in zip(layers.parameters() if layers else [], projections):
        assert_close(ours.grad, expected.grad, 1e-3)
