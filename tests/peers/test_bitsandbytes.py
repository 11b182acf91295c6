"""NF4 and QLoRA beside bitsandbytes, and affine rounding beside PyTorch's."""

import bitsandbytes.functional as bnb
import numpy as np
import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

import entrenar as en
from entrenar.kernels.affine import Affine, grid
from support import assert_close
from wide import adapted, wide_model


def theirs(x, double):
    packed, state = bnb.quantize_4bit(
        torch.tensor(x), blocksize=64, quant_type="nf4", compress_statistics=double
    )
    return packed.numpy().ravel(), bnb.dequantize_4bit(packed, state).numpy().reshape(x.shape)


@pytest.mark.parametrize("shape", [(300, 576), (64, 64), (128, 100)])
def test_nf4_is_bitsandbytes(shape):
    x = np.float32(np.random.default_rng(0).standard_t(5, shape) * 0.02)
    x[3] = 0
    codes, values = theirs(x, double=False)
    ours = en.quant.quantize(x, "nf4_single")
    np.testing.assert_array_equal(ours.data[: len(codes)], codes >> 4 | codes << 4)
    np.testing.assert_array_equal(ours.dequantize(), values)
    np.testing.assert_allclose(
        en.quant.quantize(x, "nf4").dequantize(), theirs(x, double=True)[1], rtol=1e-6, atol=1e-8
    )


def test_qlora_has_the_loss_and_gradients_of_peft(tmp_path):
    en.export.save_model(wide_model(num_attention_heads=8), tmp_path / "base")
    ours = adapted(en.quant.quantize_model(en.load_model(tmp_path / "base")))
    en.lora.save(ours, tmp_path / "adapter")
    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
    base = AutoModelForCausalLM.from_pretrained(
        tmp_path / "base", dtype=torch.float32, quantization_config=config
    )
    peer = PeftModel.from_pretrained(base, tmp_path / "adapter", is_trainable=True).train()
    ids = np.random.default_rng(0).integers(300, size=(2, 21))
    loss = en.nn.functional.cross_entropy(ours(ids)[:, :-1].reshape(40, -1), ids[:, 1:].ravel())
    expected = peer(torch.tensor(ids), labels=torch.tensor(ids)).loss
    loss.backward()
    expected.backward()
    assert loss.item() == pytest.approx(expected.item(), rel=1e-5)
    mine = dict(ours.named_parameters())
    trained = {name: p for name, p in peer.named_parameters() if p.requires_grad}
    assert len(trained) == 42
    for name, parameter in trained.items():
        assert_close(
            mine[name.removeprefix("base_model.model.").replace(".default", "")].grad, parameter.grad, 1e-3
        )


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize("kind", ["int", "uint"])
def test_affine_rounding_is_pytorchs(bits, kind):
    x, name = np.float32(np.random.default_rng(0).normal(0.3, 1, (7, 45))), f"{kind}{bits}_channel"
    found = grid((affine := Affine(name)).extremes(x), affine.bits, affine.symmetric)
    scales, zeros = (torch.tensor(part[:, 0]) for part in found)
    expected = torch.fake_quantize_per_channel_affine(torch.tensor(x), scales, zeros.int(), 0, 0, 2**bits - 1)
    np.testing.assert_array_equal(en.quant.quantize(x, name).dequantize(), expected)
    if kind == "uint":
        observer = torch.ao.quantization.PerChannelMinMaxObserver(quant_min=0, quant_max=2**bits - 1)
        observer(torch.tensor(x))
        np.testing.assert_allclose(scales, observer.calculate_qparams()[0], rtol=2**-7)
