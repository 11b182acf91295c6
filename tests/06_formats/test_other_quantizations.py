"""Types and checkpoints of other tools get the reason, and the way round."""

import json
import shutil

import pytest


@pytest.mark.parametrize(
    "type, output", [("q2_k_s", "m.gguf"), ("Q3_K_L", "m.gguf"), ("iq3_xs", "m.gguf"), ("iq2_m", "m")]
)
@pytest.mark.parametrize("command", ["export", "quantize"])
def test_a_type_that_only_llama_cpp_writes(command, type, output, tiny, tmp_path, cli):
    said = cli(command, tiny, "-o", tmp_path / output, "--type", type, status=2).err
    assert f"llama-quantize IN.gguf OUT.gguf {type.lower()}" in said and "Did you mean" not in said


@pytest.mark.parametrize("method", ["awq", "gptq", "fp8", "compressed-tensors"])
def test_a_checkpoint_that_another_tool_packed(method, tiny, tmp_path, cli):
    config = shutil.copytree(tiny, tmp_path / "m") / "config.json"
    packed = {
        "quantization_config": {
            "bits": 4,
            "group_size": 128,
            "modules_to_not_convert": None,
            "quant_method": method,
        }
    }
    config.write_text(json.dumps(json.loads(config.read_text()) | packed))
    said = cli("generate", tmp_path / "m", "cat", status=2).err
    assert method in said and "16-bit model" in said and "lora.quantize_base" in said


@pytest.mark.parametrize("key", ["output.gguf", "lora.quant_type"])
def test_the_same_type_in_a_manifest(key, job, cli):
    assert "llama-quantize" in cli("train", job, "--set", f"{key}=IQ2_XS", status=2).err
