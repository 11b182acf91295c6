import pytest

import entrenar as en
from entrenar.data.vocabulary import to_gguf
from entrenar.models.loading import ARCHITECTURES
from families import DECODERS
from support import tiny_tokenizer


@pytest.mark.parametrize("kind", DECODERS)
def test_every_family_trains_teaches_generates_and_exports(kind, job, cli):
    model = ARCHITECTURES[kind](DECODERS[kind])
    model.tokenizer = tiny_tokenizer()
    en.export.save_model(model, "base")
    lora = "lora={rank: 2, dropout: 0.1, use_dora: true, target_modules: [all-linear, lm_head]}"
    run = en.train(
        job,
        [
            "model.source=base",
            lora,
            "training.epochs=2",
            "output.gguf=f32",
            "distillation={teacher: base, alpha: 0.1}",
        ],
    )
    assert run.validations[-1]["val_loss"] < run.validations[0]["val_loss"]
    assert (
        cli("generate", "run", "cat", "--max-tokens", 3).out
        == cli("generate", "run/model.gguf", "cat", "--max-tokens", 3).out
    )
    cli("merge", "base", "run/../base", "-o", "both", "--data", "val.jsonl")


def test_gemmas_image_token_may_lack_a_row():
    tokenizer = tiny_tokenizer()
    rows = len(tokenizer)
    tokenizer.backend.add_special_tokens(["<image_soft_token>"])
    assert len(to_gguf(tokenizer, rows)["tokenizer.ggml.tokens"]) == rows
