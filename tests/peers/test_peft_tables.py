"""Adapters that PEFT saved with their embedding and head."""

import numpy as np
import peft
import pytest
import torch
from transformers import AutoModelForCausalLM

import entrenar as en
from support import TINY, assert_close, disturb, tiny_model

IDS = np.random.default_rng(0).integers(300, size=(2, 9))
TIE = {"ensure_weight_tying": True}
CASES = {
    "frozen": {},
    "embedding": {"target_modules": ["q_proj", "embed_tokens"]},
    "head": {"target_modules": ["q_proj", "lm_head"]},
    "both": {"target_modules": ["q_proj", "embed_tokens", "lm_head"]},
    "whole head": {"modules_to_save": ["lm_head"]},
    "whole embedding": {"modules_to_save": ["embed_tokens"]},
    "both whole": {"modules_to_save": ["embed_tokens", "lm_head"]},
    "tied whole": {"modules_to_save": ["lm_head"]} | TIE,
    "tied": {"target_modules": ["q_proj", "lm_head"]} | TIE,
    "tied dora": {"target_modules": r".*(q_proj|embed_tokens)", "use_dora": True} | TIE,
    "nothing to tie": TIE,
}


def theirs(source, rows=None):
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    if rows:
        model.resize_token_embeddings(rows, mean_resizing=False)
    return model.eval()


def assert_same_logits(ours, reference):
    with torch.no_grad():
        assert_close(ours(IDS).numpy(), reference(torch.tensor(IDS)).logits, 1e-3)


def saved(tmp_path, case, tied, rows, save_embedding_layers=True):
    """PEFT's model. With `rows`, its vocabulary has that size, and its tables are not the base's."""
    torch.manual_seed(0)
    en.export.save_model(tiny_model(tie_word_embeddings=tied), tmp_path / "base")
    base = theirs(tmp_path / "base", rows)
    if rows:
        base.get_input_embeddings().weight.data.mul_(1.5)
    options = {"r": 3, "target_modules": ["q_proj"], "task_type": "CAUSAL_LM"} | CASES[case]
    model = peft.get_peft_model(base, peft.LoraConfig(**options))
    for parameter in filter(lambda p: p.requires_grad, model.parameters()):
        parameter.data.normal_(parameter.ndim == 1, 0.2)
    model.save_pretrained(tmp_path / "theirs", save_embedding_layers=save_embedding_layers)
    return model.eval()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("tied, rows", [(True, None), (True, 311), (False, 311)])
@pytest.mark.parametrize("case", CASES)
def test_logits_are_pefts_there_and_back_and_folded(case, tied, rows, tmp_path):
    reference = saved(tmp_path, case, tied, rows)
    if not tied and case in ("embedding", "head", "tied", "tied dora"):  # PEFT leaves one table out
        with pytest.raises(en.InputError, match="another size of vocabulary"):
            en.load_model(tmp_path / "theirs")
        return
    assert_same_logits(model := en.load_model(tmp_path / "theirs"), reference)

    en.lora.save(disturb(model), tmp_path / "ours")
    assert_same_logits(
        model, peft.PeftModel.from_pretrained(theirs(tmp_path / "base", rows), tmp_path / "ours")
    )
    assert_close(en.load_model(tmp_path / "ours")(IDS), model(IDS))
    en.export.export_model(model, tmp_path / "merged")
    assert_same_logits(model, folded := theirs(tmp_path / "merged"))
    assert folded.config.vocab_size == (rows or TINY["vocab_size"])
    assert folded.config.tie_word_embeddings == (tied and case in ("frozen", "tied whole", "nothing to tie"))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("case", ["frozen", "head", "whole head", "whole embedding", "tied whole"])
def test_merging_and_gguf_fold_them_too(case, tmp_path, cli):
    reference, adapter = saved(tmp_path, case, True, 307), tmp_path / "theirs"
    pair = [f"{tmp_path / 'base'}+{adapter}"] * 2
    cli("merge", *pair, "--method", "linear", "--dtype", "float32", "-o", tmp_path / "merged")
    cli("export", adapter, "-o", tmp_path / "m.gguf", "--type", "f32")
    for result in "merged", "m.gguf":
        assert_same_logits(en.load_model(tmp_path / result), reference)
    assert "merged model" in cli("export", adapter, "-o", tmp_path / "a.gguf", "--adapter-only", status=2).err
