"""Our blocks beside ggml's, and our files in llama.cpp itself."""

import gguf
import numpy as np
import pytest

import entrenar as en
import llama_cpp
from entrenar.base.types import FILE_TYPES
from entrenar.formats.gguf_file import Gguf
from support import SMOL, assert_close, tiny_model
from wide import HARD_TEXT, TOKENIZERS, adapted, wide_model

PROMPT = "red cat runs here today, blue dog sings there. " * 6


@pytest.fixture(scope="module")
def smol():
    return en.load_model(SMOL)


@pytest.fixture(scope="module")
def matrices(smol):
    rng, shape = np.random.default_rng(0), (40, 4352)
    ties = rng.integers(-3, 4, shape) * rng.choice([-1.0, 0.0, 1.0], (40, 1))
    others = [
        rng.normal(size=shape),
        rng.standard_t(3, shape),
        rng.uniform(1, 2, shape),
        rng.normal(0, 1e-3, shape),
    ]
    return [
        np.float32(x)
        for x in (smol.model.layers[5].mlp.down_proj.weight.data, *others, ties, abs(ties) * 1e3)
    ]


@pytest.mark.parametrize("type", ["q4_0", "q4_1", "q5_0", "q5_1", "q8_0", "f16", "bf16"])
def test_bytes_are_ggmls(matrices, type):
    for x in matrices:
        assert en.quant.quantize(x, type).data.tobytes() == llama_cpp.ggml_quantize(x, type).tobytes()


@pytest.mark.parametrize("type", ["q2_k", "q3_k", "q4_k", "q5_k", "q6_k", "iq4_nl", "iq4_xs"])
def test_k_types_lose_at_most_one_percent_more_than_ggmls(matrices, type):
    kind = gguf.GGMLQuantizationType[type.upper()]
    for x in matrices[:5]:
        blocks = en.quant.quantize(x, type).data, llama_cpp.ggml_quantize(x, type)
        ours, theirs = (np.linalg.norm(gguf.dequantize(data, kind) - x) for data in blocks)
        assert ours < 1.01 * theirs


def agree(path, model, share, *options, text=PROMPT):
    """llama.cpp rounds activations to 8 bits beside quantized weights, so `share` is wider for those."""
    ids, theirs = llama_cpp.last_logits(path, text, *options)
    assert ids == model.tokenizer.encode(text)
    assert_close(model([ids]).numpy()[0, -1], theirs, share)


@pytest.mark.parametrize("type", FILE_TYPES)
def test_llama_cpp_runs_each_type(tmp_path, type):
    en.export.export_model(model := adapted(wide_model()), path := tmp_path / "m.gguf", type)
    agree(path, model if type == "f32" else en.load_model(path), {"f32": 1e-4, "f16": 5e-3}.get(type, 0.06))


@pytest.mark.parametrize(
    "config",
    [
        {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": False},
        {"rope_scaling": {"rope_type": "linear", "factor": 4.0}},
        {"rope_scaling": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 100}},
        {"rope_scaling": {"rope_type": "yarn", "factor": 4.0, "attention_factor": 1.0}},
        {"rope_scaling": {"rope_type": "yarn", "factor": 3.0, "attention_factor": 1.5}},
        {"rope_scaling": {"rope_type": "llama3", "factor": 8.0, "original_max_position_embeddings": 64}},
    ],
)
def test_settings_reach_llama_cpp(tmp_path, config):
    en.export.export_model(model := tiny_model(**config), tmp_path / "m.gguf", "f32")
    agree(tmp_path / "m.gguf", model, 1e-3)


@pytest.mark.parametrize("options", [{}, {"use_rslora": True, "target_modules": ["k_proj", "up_proj"]}])
def test_llama_cpp_applies_the_adapter(tmp_path, options):
    en.export.export_model(wide_model(), base := tmp_path / "base.gguf", "f32")
    en.export.export_adapter(model := adapted(en.load_model(base), **options), tmp_path / "adapter.gguf")
    agree(base, model, 1e-4, "--lora", tmp_path / "adapter.gguf")
    with pytest.raises(AssertionError, match="Not equal"):
        agree(base, model, 0.1)


@pytest.mark.parametrize("name", TOKENIZERS)
def test_token_ids_are_the_tokenizers(tmp_path, name):
    model, path = tiny_model(vocab_size=620), tmp_path / "m.gguf"
    model.tokenizer = TOKENIZERS[name]()
    en.export.export_model(model, path)
    assert Gguf(path).metadata["tokenizer.ggml.pre"] == name
    text = f"{HARD_TEXT}<|im_end|>\nthen <tool>{HARD_TEXT[::-1]}"
    assert llama_cpp.tokenize(path, text) == model.tokenizer.encode(text)


@pytest.mark.parametrize("type", ["q2_k", "q3_k_m", "q4_k_m", "q5_k_m", "iq4_nl", "iq4_xs", "q4_1", "q8_0"])
@pytest.mark.parametrize("tied", [True, False])
def test_each_tensor_gets_the_type_that_llama_quantize_gives_it(tmp_path, type, tied):
    en.export.export_model(
        model := wide_model(num_hidden_layers=9, tie_word_embeddings=tied), tmp_path / "f32.gguf", "f32"
    )
    llama_cpp.run("quantize", tmp_path / "f32.gguf", tmp_path / "theirs.gguf", type)
    en.export.export_model(model, tmp_path / "ours.gguf", type)
    ours, theirs = (Gguf(tmp_path / f"{name}.gguf") for name in ("ours", "theirs"))
    assert ours.metadata["general.file_type"] == theirs.metadata["general.file_type"]
    assert {n: t.format for n, t in ours.tensors.items()} == {n: t.format for n, t in theirs.tensors.items()}


def test_a_real_model_there_and_back(smol, tmp_path):
    plain, small, question = tmp_path / "f32.gguf", tmp_path / "small.gguf", "What is the capital of France?"
    chat = smol.tokenizer.template.render([{"role": "user", "content": question}], True)
    en.export.export_model(smol, plain, "f32")
    assert llama_cpp.tokenize(plain, HARD_TEXT + chat) == smol.tokenizer.encode(HARD_TEXT + chat)
    agree(plain, smol, 1e-3, text=HARD_TEXT)

    llama_cpp.run("quantize", plain, small, "q4_k_m")
    loaded = en.load_model(small)
    agree(small, loaded, 0.06, text=question)
    said = llama_cpp.run(
        "completion", "-m", small, "-p", question, "--jinja", "-st", "--temp", 0, "-n", 40, "-c", 256, "-t", 1
    )
    assert "Paris" in (answer := loaded.generate(question, 40)) and f"{answer} [end of text]" in said


def test_a_type_that_we_do_not_read_is_named(tmp_path):
    en.export.export_model(wide_model(), tmp_path / "f32.gguf", "f32")
    llama_cpp.run("quantize", tmp_path / "f32.gguf", tmp_path / "tiny.gguf", "iq3_s")
    with pytest.raises(en.InputError, match=r"has type I?Q[234]_.*not supported"):
        en.load_model(tmp_path / "tiny.gguf")
    llama_cpp.run("quantize", "--allow-requantize", tmp_path / "tiny.gguf", tmp_path / "wide.gguf", "q8_0")
    agree(tmp_path / "wide.gguf", en.load_model(tmp_path / "wide.gguf"), 0.06)


@pytest.mark.parametrize("type", ["q2_k", "q3_k_m", "iq4_xs", "q4_0", "q4_k_m"])
def test_llama_cpp_runs_a_calibrated_file(tmp_path, type):
    model = wide_model()
    rows = en.data.TokenDataset([{"text": PROMPT[at:]} for at in range(20)], model.tokenizer)
    en.export.export_model(model, path := tmp_path / "m.gguf", type, calibrate=rows)
    agree(path, en.load_model(path), 0.06)


@pytest.mark.parametrize("type", ["q2_k", "q3_k_m", "iq4_xs"])
def test_we_read_llama_cpps_small_types_in_split_files(tmp_path, type):
    en.export.export_model(wide_model(), tmp_path / "f32.gguf", "f32")
    llama_cpp.run("quantize", tmp_path / "f32.gguf", whole := tmp_path / "whole.gguf", type)
    llama_cpp.run("gguf-split", "--split-max-tensors", 12, "--no-tensor-first-split", whole, tmp_path / "m")
    first, *_, last = sorted(tmp_path.glob("m-*.gguf"))
    agree(whole, model := en.load_model(last), 0.06)
    assert model.source == str(first)
    last.unlink()
    with pytest.raises(en.InputError, match=f"{last.name}: No such file"):
        en.load_model(first)
