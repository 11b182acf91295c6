import json
import shutil
from types import SimpleNamespace

import huggingface_hub
import numpy as np
import pytest
import safetensors.numpy

import entrenar as en
from entrenar import InputError, lora
from entrenar.formats.safetensors import Safetensors, save_safetensors, values_of
from entrenar.lora.adapt import lora_layers
from support import assert_close, disturb, tiny_model

IDS = np.random.default_rng(0).integers(300, size=(2, 40))


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "copy")


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_safetensors_agree_with_the_reference_package(tmp_path):
    tensors = {"turned": np.arange(6, dtype=np.float32).reshape(2, 3).T, "odd": np.arange(3, dtype=np.int8)}
    tensors |= {"half": np.float16([1.5]), "one": np.array(2.0), "none": np.zeros((0, 4), np.float32)}
    save_safetensors(tmp_path / "ours", tensors)
    safetensors.numpy.save_file({name: x.copy() for name, x in tensors.items()}, tmp_path / "theirs")
    for name, x in tensors.items():
        assert np.array_equal(safetensors.numpy.load_file(tmp_path / "ours")[name], x)
        assert np.array_equal(values_of(Safetensors(tmp_path / "theirs")[name]), x)


def test_both_rope_spellings_give_the_same_logits():
    old = tiny_model(rope_theta=50.0, rope_scaling={"type": "linear", "factor": 2.0})(IDS).numpy()
    new = tiny_model(rope_parameters={"rope_type": "linear", "factor": 2.0, "rope_theta": 50.0})(IDS).numpy()
    assert np.array_equal(old, new) and np.abs(new - tiny_model()(IDS).numpy()).max() > 0.1


def test_the_cache_gives_the_full_passs_tokens():
    model, prompt = tiny_model(tie_word_embeddings=False), list(range(280))
    model.tokenizer = None
    answer = list(model.generate_ids(prompt, 20))
    assert model([prompt + answer]).numpy()[0, 279:-1].argmax(-1).tolist() == answer and len(set(answer)) > 3


def test_template_and_stop_ids_travel_with_every_export(folder, tmp_path):
    first = next(en.load_model(folder).generate_ids([5, 6]))
    edit(folder / "generation_config.json", eos_token_id=[first])
    model = lora.apply(en.load_model(folder))
    lora.save(model, tmp_path / "adapter")
    en.export.save_model(model, tmp_path / "merged")
    for name in "adapter", "merged":
        tokenizer = en.data.load_tokenizer(tmp_path / name)
        assert tokenizer.template.source == (folder / "chat_template.jinja").read_text()
        assert first in tokenizer.stop_ids and not list(en.load_model(tmp_path / name).generate_ids([5, 6]))


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"model_type": "mamba"}, "'mamba' is not supported"),
        ({"rope_scaling": {"rope_type": "spiral"}}, "'spiral' is not supported"),
        ({"sliding_window": 9}, "sliding_window"),
        ({"hidden_act": "relu"}, "hidden_act"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"num_hidden_layers": 1}, "does not call for"),
        ({"num_hidden_layers": 3}, "lacks the tensor"),
        ({"intermediate_size": 53}, "has shape"),
        ({"tie_word_embeddings": False}, "lacks the tensor lm_head"),
    ],
)
def test_what_would_be_wrong_is_refused(changes, message, folder):
    edit(folder / "config.json", **changes)
    with pytest.raises(InputError, match=message):
        en.load_model(folder)


@pytest.mark.parametrize("keep", [0, 5, 100, -1])
def test_a_file_cut_short_is_refused(keep, folder):
    (folder / "model.safetensors").write_bytes((folder / "model.safetensors").read_bytes()[:keep])
    with pytest.raises(InputError, match=r"model\.safetensors.*Fetch it again"):
        en.load_model(folder)


@pytest.mark.parametrize(
    "error, status, message",
    [("GatedRepoError", 403, "is gated"), ("RepositoryNotFoundError", 404, "no such model")],
)
def test_a_gated_or_missing_model_gets_one_line(error, status, message, job, cli, monkeypatch):
    def refuse(*_, **__):
        response = SimpleNamespace(status_code=status, headers={}, request=None)
        raise getattr(huggingface_hub.errors, error)("No.\nReally.", response=response)

    monkeypatch.setattr(huggingface_hub, "model_info", refuse)
    [line] = cli("train", job, "--set", "model.source=some/model", status=2).err.splitlines()
    assert message in line and not (job.parent / "run").exists()


@pytest.mark.parametrize(
    "options, count",
    [
        ({}, 84),
        ({"target_modules": ["q_proj", "mlp.up_proj"]}, 24),
        ({"target_modules_pattern": r".*\.1\.self_attn\..*"}, 4),
        ({"target_modules": "v_proj", "layers": [1, 3]}, 2),
    ],
)
def test_lora_targets(options, count):
    model = lora.apply(tiny_model(num_hidden_layers=12), **options)
    assert len(lora_layers(model)) == count
    assert sum(parameter.requires_grad for parameter in model.parameters()) == 2 * count


@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": "proj"},
        {"target_modules_pattern": "q_proj"},
        {"layers": [2]},
        {"modules_to_save": ["x"]},
    ],
)
def test_a_choice_of_nothing_is_refused(options):
    with pytest.raises(InputError):
        lora.apply(tiny_model(), **options)


def test_merging_keeps_the_logits_and_unmerging_every_bit(tiny):
    model = disturb(lora.apply(en.load_model(tiny), rank=3))
    before = model(IDS).numpy()
    assert np.abs(before - en.load_model(tiny)(IDS).numpy()).max() > 0.1
    assert_close(lora.merge(model)(IDS), before)
    assert np.array_equal(lora.unmerge(model)(IDS).numpy(), before)


def test_a_trained_head_survives_a_tied_config(tiny, tmp_path):
    model = disturb(lora.apply(en.load_model(tiny), modules_to_save=["lm_head"]))
    en.export.save_model(model, tmp_path / "merged")
    assert json.loads((tmp_path / "merged/config.json").read_text())["tie_word_embeddings"] is False
    assert_close(en.load_model(tmp_path / "merged")(IDS), model(IDS))


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"r": 5}, "has shape"),
        ({"target_modules": ["q_proj"]}, "fits no"),
        ({"modules_to_save": ["lm_head"]}, "lacks"),
        ({"bias": "all"}, "bias = 'all' is not supported"),
        ({"a_later_option": True}, "a_later_option"),
    ],
)
def test_an_adapter_that_does_not_fit_is_refused(changes, message, tiny, tmp_path):
    lora.save(lora.apply(en.load_model(tiny)), tmp_path / "adapter")
    edit(tmp_path / "adapter/adapter_config.json", **changes)
    with pytest.raises(InputError, match=message):
        en.load_model(tiny, tmp_path / "adapter")
