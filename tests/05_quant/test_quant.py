"""Number formats, QLoRA and the manifest's quantize section."""

import json
import re
import shutil
from pathlib import Path

import gguf
import numpy as np
import pytest

import entrenar as en
from entrenar import kernels
from entrenar.base.types import BLOCK_TYPES, OWN_TYPES
from entrenar.quant.arrays import fitting
from entrenar.quant.layers import inner_layers
from support import assert_close
from wide import adapted, wide_model

pytestmark = pytest.mark.usefixtures("several_threads")
IDS = [[5, 260, 7, 281, 99, 270]]
AFFINE = ["int2_g8", "uint4_g48", "int8_channel", "uint8_tensor"]
FORMATS = [*BLOCK_TYPES, *(t for t in OWN_TYPES if not re.fullmatch(r"u?int\d", t)), "nf4_single", *AFFINE]


@pytest.fixture(autouse=True)
def no_plots(monkeypatch):
    monkeypatch.setattr("entrenar.run.saving.write_report", lambda run: None)


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def formats(model):
    return {kernels.Stored.of(layer.weight.storage).format for layer in inner_layers(model).values()}


@pytest.mark.parametrize("type", BLOCK_TYPES)
def test_blocks_agree_with_the_gguf_package(type):
    x, kind = (
        kernels.encode(normal(2, 5, 4352), "bfloat16").decoded(),
        gguf.GGMLQuantizationType[type.upper()],
    )
    x[0, 0], x[0, 1] = 0, 1.5
    q = en.quant.quantize(x, type)
    np.testing.assert_array_equal(q.dequantize(), gguf.dequantize(q.data, kind))
    assert np.std(q.dequantize() - x) < 1.5 / 2 ** int(re.search(r"\d", type)[0])
    if not re.search("_k|iq", type):  # the package reads these, and does not write them
        np.testing.assert_array_equal(q.data, gguf.quantize(x, kind))


@pytest.mark.parametrize(
    ("type", "width"), [(t, width) for t in FORMATS for width in (1024, 803) if fitting(t, width) == t]
)
def test_products_read_every_format(type, width):
    weight = kernels.encode(exact := normal(101, width), type)
    bits = 8 * weight.data.size / exact.size
    assert np.std(weight.decoded() - exact) < 2 ** (3 - bits)
    for x in normal(1, width), normal(13, width):
        assert_close(kernels.matmul(x, weight, transposed=True), x @ weight.decoded().T)
    assert_close(kernels.matmul(normal(13, 101), weight), normal(13, 101) @ weight.decoded())
    np.testing.assert_array_equal(weight.take([100, 3]), weight.decoded()[[100, 3]])


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize("kind", ["int", "uint"])
@pytest.mark.parametrize(("span", "group"), [("tensor", 960), ("channel", 96), ("g16", 16)])
def test_affine_types_are_packed_and_within_half_a_step(bits, kind, span, group):
    x = normal(10, 96) * np.geomspace(0.01, 10, 10, dtype=np.float32)[:, None]
    q, groups = en.quant.quantize(x, f"{kind}{bits}_{span}"), x.reshape(-1, group)
    assert q.bits_per_weight == pytest.approx(bits + (16 if kind == "int" else 24) / group)
    spanned = groups.max(1).clip(0) - groups.min(1).clip(None, 0)
    step = abs(groups).max(1) / (2 ** (bits - 1) - 1) if kind == "int" else spanned / (2**bits - 1)
    assert np.all(abs(q.dequantize().reshape(-1, group) - groups).max(1) <= 0.505 * step)


@pytest.mark.parametrize("type", ["q4_0", "q5_1", "q4_k", "q6_k", "nf4", "int4", "uint8_tensor", "f16"])
def test_zeros_stay_and_what_cannot_be_held_is_refused(type):
    x = np.zeros((3, 256), np.float32)
    assert not en.quant.quantize(x, type).dequantize().any()
    for value in np.nan, -np.inf, 3e38:
        x[1, 77] = value
        with pytest.raises(en.InputError, match="cannot hold"):
            en.quant.quantize(x, type)


@pytest.mark.parametrize(
    ("shape", "type", "options", "message"),
    [
        ((4, 33), "q4_0", {}, "multiple of 32, not 33"),
        ((0, 32), "q4_0", {}, "nothing to quantize"),
        ((4, 32), "q4_9", {}, "Did you mean"),
        ((4, 32), "q4_0", {"method": "mse"}, "its own ranges"),
        ((4, 32), "int4", {"percentile": 99}, "goes with"),
        ((4, 32), "int4", {"method": "best"}, "no method"),
    ],
)
def test_bad_arguments(shape, type, options, message):
    with pytest.raises(en.InputError, match=message):
        en.quant.quantize(np.ones(shape), type, **options)


def test_a_percentile_clips_an_outlier():
    x = np.append(normal(9999), 1000)
    plain, clipped = (
        en.quant.quantize(x, "int8_tensor", **o).dequantize()
        for o in ({}, {"method": "percentile", "percentile": 99.95})
    )
    assert clipped[-1] < 5 and np.std((clipped - x)[:-1]) < 0.02 and np.std((plain - x)[:-1]) > 0.9


def test_the_gradient_goes_straight_through():
    x = en.Tensor(normal(3, 32), requires_grad=True)
    (en.quant.fake_quantize(x, "int2") ** 2).sum().backward()
    np.testing.assert_array_equal(x.grad, 2 * en.quant.quantize(x.data, "int2").dequantize())


def test_qlora_equals_lora_on_the_dequantized_weights():
    packed, plain = (en.quant.quantize_model(wide_model(), exclude=["layers.1"]) for _ in range(2))
    for parameter in plain.parameters():
        parameter.data = parameter.data.copy()
    for model in packed, plain:
        (adapted(model)(IDS) ** 2).mean().backward()
    assert formats(packed) == {"nf4", "float32"}
    for ours, theirs in zip(packed.parameters(), plain.parameters()):
        if ours.requires_grad:
            assert_close(ours.grad, theirs.grad)


@pytest.mark.parametrize(
    ("settings", "held"),
    [
        (["training.benchmark=true"], "nf4"),
        (["lora.double_quantize=false"], "nf4_single"),
        (["lora.quant_type=INT8"], "int8_g32"),
    ],
)
def test_a_qlora_run_loads_on_the_base_it_trained_on_or_the_original(job, tiny, cli, settings, held):
    run = en.train(job, ["lora.quantize_base=true", "lora.modules_to_save=[o_proj]", *settings])
    trained, original = en.load_model(run), en.load_model(tiny, adapter=run)
    assert formats(trained) == {held, "float32"} and formats(original) == {"bfloat16", "float32"}
    loss = json.loads(cli("eval", "run", "--data", "val.jsonl", "--json").out)["loss"]
    assert loss == pytest.approx(run.summary["final"]["val_loss"], rel=1e-5)
    for model, arguments in (trained, ["run"]), (original, [tiny, "--adapter", "run"]):
        cli("export", *arguments, "-o", "merged", "--force")
        merged = en.load_model("merged")
        assert formats(merged) == {"float32"}
        assert_close(merged(IDS).numpy(), model(IDS).numpy())


@pytest.mark.parametrize(
    ("section", "held"),
    [
        ("{}", "int4_g32"),
        ("{bits: 2, scheme: asymmetric, group_size: 8, calibration: {method: mse, samples: 0}}", "uint2_g8"),
        (
            "{bits: 8, granularity: per_tensor, calibration: {method: percentile, percentile: 99}}",
            "int8_tensor_scaled",
        ),
        (
            "{granularity: per_channel, qat: {observer: moving_average}, calibration: {samples: 4}}",
            "int4_channel_scaled",
        ),
    ],
)
@pytest.mark.parametrize("lora", ["{rank: 3}", "null"])
def test_the_quantize_section_is_saved_and_loads(job, cli, section, held, lora):
    run = en.train(job, [f"quantize={section}", "quantize.exclude=[layers.0.mlp]", f"lora={lora}"])
    assert formats(en.load_model(run)) == {held, "float32"} and held in cli("inspect", "run/quantized").out
    final, loss = (
        run.summary["final"],
        json.loads(cli("eval", "run", "--data", "val.jsonl", "--json").out)["loss"],
    )
    assert loss == pytest.approx(final["quantized_val_loss"], rel=1e-5)
    assert (loss == pytest.approx(final["val_loss"], rel=1e-5)) == ("qat" in section)


def test_aware_training_beats_rounding_afterwards(job):
    settings = [
        "lora=null",
        "training.max_steps=40",
        "optimizer.lr=3e-3",
        "data.val=train.jsonl",
        "quantize.bits=2",
    ]
    plain, aware = (
        en.train(job, [*settings, f"quantize.qat.enabled={on}"], force=True).summary["final"][
            "quantized_val_loss"
        ]
        for on in (False, True)
    )
    assert aware < 0.8 * plain


def test_aware_training_resumes_to_the_same_bytes(job):
    settings = [
        "quantize.qat.observer=moving_average",
        "quantize.calibration.samples=3",
        "training.checkpoint.save_every=2",
    ]
    en.train(job, [*settings, "training.max_steps=5", "output.dir=whole"])
    en.train(job, [*settings, "training.max_steps=2"])
    en.train(job, [*settings, "training.max_steps=5"], resume=True)
    assert (
        Path("run/quantized/model.safetensors").read_bytes()
        == Path("whole/quantized/model.safetensors").read_bytes()
    )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["quantize.bits=3"], "quantize.bits: 3 "),
        (["quantize={granularity: per_tensor, group_size: 8}"], "group_size: is for per_group"),
        (["quantize.calibration.percentile=99"], "needs method: percentile"),
        (["quantize.calibration={method: moving_average, samples: 0}"], "needs samples"),
        (["quantize.qat={}", "lora.dropout=0.1"], "lora.dropout: cannot go"),
        (["quantize.exclude=[nothing]"], "no parameter matches"),
        (["quantize.exclude=[layers]"], "no linear layer is left"),
        (["lora.quant_type=nf4"], "needs lora.quantize_base"),
        (["lora={quantize_base: true, quant_type: q8_0, double_quantize: true}"], "is for nf4"),
        (["output.gguf=nf4"], "output.gguf: 'nf4' is not supported"),
    ],
)
def test_bad_settings_stop_before_training(job, cli, settings, message):
    assert message in cli("train", job, *(f"--set={setting}" for setting in settings), status=2).err
    assert not Path("run").exists()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("int4_g32", "int8_g32", "is not the 'int8_g32' tensor"),
        ("int4_g32", "q4_k", "is not the"),
        ('"format_version": 1', '"format_version": 2', "format_version"),
    ],
)
def test_a_quantized_folder_must_match_its_listing(tiny, tmp_path, cli, old, new, message):
    cli("quantize", tiny, "-o", tmp_path / "q", "--type", "int4")
    config = shutil.copytree(tmp_path / "q", tmp_path / "bad") / "config.json"
    config.write_text(config.read_text().replace(old, new))
    assert message in cli("generate", tmp_path / "bad", "cat", status=2).err
