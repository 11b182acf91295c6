"""An export says how much of a tuning is left after rounding."""

import json

import numpy as np
import pytest

import entrenar as en
from support import tiny_model


def tuned(size, base_type=None):
    model = tiny_model(hidden_size=64, intermediate_size=96, head_dim=16, num_attention_heads=4)
    if base_type:
        en.quant.quantize_model(model, base_type)
    for name, parameter in en.lora.apply(model, rank=4).named_parameters():
        if "lora_B" in name:
            parameter.data += np.random.default_rng(0).normal(0, size, parameter.shape).astype(np.float32)
    return model


@pytest.mark.parametrize(
    ("size", "base_type", "type", "kept"),
    [(1e-3, "q4_0", "q4_0", 0), (1e-3, "q4_0", "f16", 1), (1e-2, None, "q4_0", 1), (0.1, "q4_0", "q4_0", 1)],
)
def test_an_update_that_is_rounded_away_is_reported(size, base_type, type, kept, tmp_path, capsys):
    report = en.export.export_model(tuned(size, base_type), tmp_path / "out.gguf", type)
    assert report.tuning_kept == pytest.approx(kept, abs=0.1) and "of the adapter's update" in report.text()
    assert ("of the tuning" in capsys.readouterr().err) == (not kept)


def test_an_update_that_decides_ties_is_reported_as_magnified(tmp_path, capsys):
    assert en.export.export_model(tuned(1e-3, "q5_0"), tmp_path / "out.gguf", "q4_0").tuning_kept > 2
    assert "rounding added" in capsys.readouterr().err


def test_a_model_with_no_adapter_has_no_such_figure(tiny, tmp_path, cli):
    assert json.loads(cli("export", tiny, "-o", tmp_path / "out", "--json").out)["tuning_kept"] is None
