"""Reading and writing GGUF, the Modelfile, and the check that ends every export."""

import json
import struct
from pathlib import Path

import gguf
import numpy as np
import pytest

import entrenar as en
from entrenar import kernels
from entrenar.data.tokenizer import Tokenizer
from entrenar.export import checking, gguf_writing
from entrenar.export.modelfile import modelfile
from entrenar.formats.gguf_file import Gguf, save_gguf
from entrenar.formats.safetensors import lazy_tensor
from entrenar.models import gguf_family, llama
from support import assert_close, tiny_model, tiny_tokenizer
from wide import HARD_TEXT, TOKENIZERS, adapted, wide_model

IDS = [list(range(3, 290, 3))]


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    en.export.export_model(wide_model(), path := tmp_path_factory.mktemp("gguf") / "small.gguf", "Q4_K_M")
    return path


@pytest.mark.parametrize(
    "config",
    [
        {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": False, "rope_theta": 300},
        {"rope_scaling": {"rope_type": "linear", "factor": 4.0}},
        {"rope_scaling": {"rope_type": "dynamic", "factor": 4.0}},
        {"rope_scaling": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 100}},
        {"rope_scaling": {"rope_type": "yarn", "factor": 4.0, "attention_factor": 1.5}},
        {"rope_scaling": {"rope_type": "llama3", "factor": 8.0, "original_max_position_embeddings": 64}},
        {"rope_scaling": {"rope_type": "llama3", "factor": 8.0, "original_max_position_embeddings": 32}},
    ],
)
def test_a_model_goes_to_gguf_and_back_to_a_folder(tmp_path, cli, config):
    en.export.export_model(model := adapted(tiny_model(**config)), tmp_path / "m.gguf", "f32")
    cli("export", tmp_path / "m.gguf", "-o", tmp_path / "folder")
    for loaded in map(en.load_model, (tmp_path / "m.gguf", tmp_path / "folder")):
        assert_close(loaded(IDS).numpy(), model(IDS).numpy())
        assert loaded.tokenizer.encode_prompt("red cat") == model.tokenizer.encode_prompt("red cat")
        assert loaded.tokenizer.stop_ids == model.tokenizer.stop_ids


def test_the_report_is_true_by_the_gguf_package(tmp_path, cli):
    en.export.save_model(model := wide_model(), tmp_path / "m")
    report = json.loads(
        cli("quantize", tmp_path / "m", "-o", tmp_path / "m.gguf", "--type", "q4_k_m", "--json").out
    )
    tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(tmp_path / "m.gguf").tensors}
    assert report["bytes"] == (tmp_path / "m.gguf").stat().st_size
    sizes = np.sum([(t.n_bytes, t.n_elements) for t in tensors.values()], 0)
    assert report["bits_per_weight"] == pytest.approx(8 * sizes[0] / sizes[1])
    assert [tensors[f"blk.0.{name}.weight"].tensor_type.name for name in ("attn_q", "attn_output")] == [
        "Q4_K",
        "Q5_0",
    ]
    exact, up = model.model.layers[1].mlp.up_proj.weight.data, tensors["blk.1.ffn_up.weight"]
    (claimed,) = (t["error"] for t in report["tensors"] if t["name"] == "model.layers.1.mlp.up_proj.weight")
    assert claimed == pytest.approx(
        np.linalg.norm(gguf.dequantize(up.data, up.tensor_type) - exact) / np.linalg.norm(exact), 1e-4
    )


def test_a_run_ends_with_a_file_that_is_checked_on_its_own_rows(job, cli):
    run = en.train(job, ["output.gguf=F32"])
    for stage in run.summary["exports"]["model.gguf"]["stages"].values():
        assert (
            stage["loss"] == pytest.approx(run.summary["final"]["val_loss"], 1e-4) and stage["agreement"] == 1
        )
    assert Path("run/model.Modelfile").read_text().startswith("FROM ./model.gguf\n")
    answer = cli("generate", "run", "red cat").out
    assert answer.strip() and cli("generate", "run/model.gguf", "red cat").out == answer
    assert f"{run.summary['final']['val_loss']:.4f}" in cli("export", "run", "-o", "again.gguf").out
    cli("train", job, "--resume", "--set", "output.gguf=bf16")
    assert "in bfloat16" in cli("inspect", "run/model.gguf").out


def test_training_on_a_gguf_file_uses_its_blocks(job, small, cli):
    run = en.train(job, [f"model.source={small}", "lora.quantize_base=true"])
    weight = (tuned := en.load_model(run)).model.layers[0].mlp.up_proj.base_layer.weight.storage
    assert (
        weight.data.tobytes() == Gguf(small).tensors["blk.0.ffn_up.weight"].data.tobytes()
        and not weight.data.flags.writeable
    )
    cli("export", "run", "-o", "adapter.gguf", "--adapter-only")
    assert_close(en.load_model(small, adapter="adapter.gguf")(IDS).numpy(), tuned(IDS).numpy())
    assert "is an adapter" in cli("generate", "adapter.gguf", "cat", status=2).err
    assert "not a plain LoRA adapter" in cli("generate", small, "cat", "--adapter", small, status=2).err
    with pytest.raises(en.InputError, match="quantized already"):
        en.train(job, [f"model.source={small}", "lora.quantize_base=true", "lora.quant_type=nf4"], force=True)


def test_a_model_trained_for_four_bits_reaches_q4_0_unchanged(job):
    en.export.save_model(wide_model(), "wide")
    en.train(job, ["model.source=wide", "quantize.qat={}", "output.gguf=q4_0"])
    ours, theirs = (
        en.load_model(source).model.layers[2].self_attn.k_proj.weight for source in ("run", "run/model.gguf")
    )
    assert theirs.storage.format == "q4_0" and np.array_equal(ours.data, theirs.data)


@pytest.mark.parametrize("name", TOKENIZERS)
def test_tokenizers_come_back(tmp_path, name):
    model = tiny_model(vocab_size=620)
    model.tokenizer = ours = TOKENIZERS[name]()
    en.export.export_model(model, tmp_path / "m.gguf")
    theirs, text = en.load_model(tmp_path / "m.gguf").tokenizer, f"{HARD_TEXT}<|im_end|> <tool>x"
    assert theirs.encode(text) == ours.encode(text) and len(theirs) == len(ours)
    assert theirs.decode(theirs.encode(HARD_TEXT), skip_special_tokens=True) == HARD_TEXT


def spoiled(change):
    change(model := tiny_model())
    return model


@pytest.mark.parametrize(
    ("make", "type", "message"),
    [
        (lambda: tiny_model(vocab_size=290), "f16", "Token 290 .* is beyond"),
        (
            lambda: spoiled(lambda m: setattr(m.tokenizer.backend.pre_tokenizer, "add_prefix_space", True)),
            "f16",
            "match none",
        ),
        (lambda: spoiled(lambda m: setattr(m, "tokenizer", None)), "f16", "has none"),
        (
            lambda: spoiled(lambda m: m.model.norm.weight.data.put(3, np.nan)),
            "q8_0",
            "model.norm.weight has values",
        ),
        (
            lambda: spoiled(lambda m: m.lm_head.weight.data.put(3, 1e5)),
            "f16",
            "embed_tokens.weight has values",
        ),
        (
            lambda: tiny_model(rope_scaling={"rope_type": "yarn", "factor": 2, "beta_fast": 8}),
            "f16",
            "beta_fast",
        ),
        (tiny_model, "nf4", "cannot have the type"),
    ],
)
def test_what_gguf_cannot_hold_is_refused(tmp_path, make, type, message):
    with pytest.raises(en.InputError, match=message):
        en.export.export_model(make(), tmp_path / "m.gguf", type)
    assert not list(tmp_path.iterdir())


def test_commands_refuse_and_keep_what_is_there(tiny, tmp_path, cli):
    (mine := tmp_path / "m.Modelfile").write_text("mine")
    assert (
        "--force" in cli("export", tiny, "-o", tmp_path / "m.gguf", status=2).err
        and mine.read_text() == "mine"
    )
    assert "in .gguf" in cli("quantize", tiny, "-o", tmp_path / "m", "--type", "q4_k_m", status=2).err
    assert "no adapter" in cli("export", tiny, "-o", tmp_path / "a.gguf", "--adapter-only", status=2).err
    with pytest.raises(en.InputError, match="trains lm_head whole"):
        en.export.export_adapter(adapted(tiny_model(), modules_to_save=["lm_head"]), tmp_path / "a.gguf")
    assert list(tmp_path.iterdir()) == [mine]


def backwards(tokenizer, rows, to_gguf=gguf_writing.to_gguf):
    return (metadata := to_gguf(tokenizer, rows)) | {
        "tokenizer.ggml.tokens": metadata["tokenizer.ggml.tokens"][::-1]
    }


@pytest.mark.parametrize(
    ("owner", "name", "fault", "stage"),
    [
        (en.lora.LoraLinear, "folded", lambda layer: layer.base_layer.weight.data, "merged"),
        (gguf_family, "_rope_to_gguf", lambda *_: ({"freq_base": 50.0}, {}), "merged"),
        (
            llama.LlamaGguf,
            "reordered",
            lambda _, name, t, size, back=False: t if back else kernels.encode(-t.decoded(), t.format),
            "quantized",
        ),
        (gguf_writing, "to_gguf", backwards, "tokenizer"),
    ],
)
def test_the_check_names_the_stage_that_broke(job, cli, monkeypatch, owner, name, fault, stage):
    en.train(job, ["optimizer.lr=0.05"])
    Path("m.gguf").write_text("earlier")
    monkeypatch.setattr(owner, name, fault)
    assert f"broke at the {stage} stage" in cli("export", "run", "-o", "m.gguf", "--force", status=1).err
    assert Path("m.gguf").read_text() == "earlier" and not list(Path().glob(".*"))


@pytest.mark.parametrize("tuned", [False, True])
def test_the_merged_stage_runs_unless_it_is_the_trained_model_again(tmp_path, monkeypatch, tuned):
    ran, run = [], checking.log_probabilities
    monkeypatch.setattr(checking, "log_probabilities", lambda *given: ran.append(1) or run(*given))
    report = en.export.export_model(adapted(tiny_model()) if tuned else tiny_model(), tmp_path / "m.gguf")
    assert len(ran) == 2 + tuned and report.stages["merged"]["kl"] < checking.EXACT_KL


@pytest.mark.parametrize(("name", "value"), [("eps", 9.0), ("forward", lambda x: -x)])
def test_a_change_to_a_layer_that_the_file_cannot_hold_is_caught(tmp_path, name, value):
    setattr((model := tiny_model()).model.norm, name, value)
    with pytest.raises(en.RunError, match="broke at the merged stage"):
        en.export.export_model(model, tmp_path / "m.gguf", "q8_0")


def test_the_writer_gives_the_bytes_that_the_gguf_package_does(tmp_path):
    settings = {"size": 3, "rate": 0.5, "on": True, "name": "ñ", "words": ["", "é"], "ids": [-1], "x": [0.25]}
    tensors = {"a": np.ones((3, 5), np.float32), "b": np.arange(3, dtype=np.float32)}
    lazy = {name: lazy_tensor(tensor) for name, tensor in tensors.items()}
    save_gguf(tmp_path / "ours", settings | {"general.architecture": "toy"}, lazy)
    writer, kinds = gguf.GGUFWriter(tmp_path / "theirs", "toy"), gguf.GGUFValueType
    for key, value in settings.items():
        writer.add_key_value(key, value, kinds.UINT32 if key == "size" else kinds.get_type(value))
    for name, tensor in tensors.items():
        writer.add_tensor(name, tensor)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    assert (tmp_path / "ours").read_bytes() == (tmp_path / "theirs").read_bytes()


def test_heavy_rounding_gets_a_warning(tiny, tmp_path, cli):
    done = cli("quantize", tiny, "-o", tmp_path / "m", "--type", "int2_tensor", "--json")
    assert json.loads(done.out)["stages"]["quantized"]["kl"] > checking.HEAVY_KL
    assert "the quantized stage changed the model badly" in done.err


def test_a_file_cut_anywhere_is_refused(small, tmp_path):
    data = small.read_bytes()
    for size in {*np.geomspace(1, len(data) - 40, 60).astype(int), 0}:
        (tmp_path / "cut.gguf").write_bytes(data[:size])
        with pytest.raises(en.InputError, match="cut short" if size > 3 else "not a GGUF file"):
            en.load_model(tmp_path / "cut.gguf")


@pytest.mark.parametrize(
    ("after", "skip", "patch", "message"),
    [
        (b"", 0, b"PK\3\4", "not a GGUF file"),
        (b"GGUF", 0, struct.pack(">I", 3), "little-endian"),
        (b"GGUF", 4, struct.pack("<Q", 2**60), "claims more"),
        (b"GGUF", 12, struct.pack("<Q", 10**6), "claims more"),
        (b"tokenizer.ggml.tokens", 8, struct.pack("<Q", 2**40), "claims more"),
        (b"tokenizer.ggml.tokens", 4, struct.pack("<I", 9), "damaged"),
        (b"token_embd.weight", 12, struct.pack("<Q", 2**62), "claims more"),
        (b"token_embd.weight", 4, struct.pack("<Q", 255), "damaged"),
        (b"token_embd.weight", 20, struct.pack("<I", 21), "type IQ3_S"),
        (b"llama.block_count", 4, struct.pack("<I", 2**31), "Give a smaller number"),
        (b"llama.block_count", 4, struct.pack("<I", 99), "lacks the tensor blk.3"),
        (b"llama.block_count", 4, struct.pack("<I", 2), "does not call for"),
        (b"llama.rope.dimension_count", 4, struct.pack("<I", 8), "dimension_count = 8"),
        (b"general.architecture", 12, b"mamba", "'mamba' is not supported"),
        (b"tokenizer.ggml.pre", 12, b"other", "pre-tokenizer 'other'"),
        (b"tokenizer.ggml.eos_token_id", 4, struct.pack("<I", 9999), "tokenizer is missing or damaged"),
    ],
)
def test_a_false_header_is_refused(small, tmp_path, cli, after, skip, patch, message):
    at = (data := small.read_bytes()).index(after) + len(after) + skip
    (tmp_path / "bad.gguf").write_bytes(data[:at] + patch + data[at + len(patch) :])
    assert (
        message in (err := cli("generate", tmp_path / "bad.gguf", "cat", status=2).err) and "bad.gguf" in err
    )


def test_an_infinite_scale_is_refused_on_load(small, tmp_path):
    file, name = Gguf(small), "blk.1.ffn_gate.weight"
    broken = kernels.Stored((good := file.tensors[name]).data.copy(), good.format, good.shape)
    broken.data[7, :2] = 0, 0x7C
    save_gguf(
        tmp_path / "bad.gguf",
        file.metadata,
        {n: lazy_tensor(t) for n, t in (file.tensors | {name: broken}).items()},
    )
    with pytest.raises(en.InputError, match=f"{name}.* not finite"):
        en.load_model(tmp_path / "bad.gguf")


def test_the_modelfile_has_every_stop_and_keeps_text_as_text():
    plain = tiny_tokenizer(
        '{{ \'"""\nSYSTEM {{ .X\' }}{% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}'
    )
    text = modelfile(Tokenizer(plain.backend, plain.special, plain.template.source, [0]), "my model.gguf")
    assert text.count('"""') == 2 and "\nSYSTEM" not in text and "{{ .X" not in text
    assert text.startswith('FROM "./my model.gguf"\n')
    assert text.endswith('PARAMETER stop "<|endoftext|>"\nPARAMETER stop "<|im_end|>"\n')
    assert "\nPARAMETER repeat_penalty 1\n" in text
    with pytest.raises(en.InputError, match="cannot name"):
        modelfile(plain, "a\nSYSTEM b.gguf")


def test_a_template_that_numbers_its_turns_is_not_guessed_at(capsys):
    numbered = tiny_tokenizer(
        "{% for m in messages %}{{ loop.index }}. {{ m.content }}<|im_end|>{% endfor %}"
    )
    assert "TEMPLATE" not in modelfile(numbered, "m.gguf") and "Warning" in capsys.readouterr().err
