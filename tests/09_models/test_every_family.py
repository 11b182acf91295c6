import copy

import pytest

import entrenar as en
from entrenar.data.vocabulary import to_gguf
from entrenar.models.loading import ARCHITECTURES
from families import DECODERS
from support import assert_close, chats, tiny_tokenizer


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
    trained, exported = en.load_model("run"), en.load_model("run/model.gguf")
    assert_close(exported([[5, 6, 7]]).numpy(), trained([[5, 6, 7]]).numpy())
    trained.tokenizer.stop_ids = exported.tokenizer.stop_ids = []  # or both may end at once
    ids = list(trained.generate_ids([5, 6, 7], 3))
    assert len(ids) == 3 and list(exported.generate_ids([5, 6, 7], 3)) == ids
    assert cli("generate", "run/model.gguf", "cat", "--max-tokens", 3).out.endswith("\n")
    cli("merge", "base", "run/../base", "-o", "both", "--data", "val.jsonl")


@pytest.mark.parametrize("adapted", [True, False])
@pytest.mark.parametrize("kind", DECODERS)
def test_a_deep_copy_shares_frozen_bytes_and_trains_alone(kind, adapted, tmp_path):
    new = ARCHITECTURES[kind](DECODERS[kind])
    new.tokenizer = tiny_tokenizer()
    en.export.save_model(new, tmp_path / "base", "bf16")
    model = en.load_model(tmp_path / "base")
    if adapted:
        en.lora.apply(model, rank=2, use_dora=True)
    ids = [[5, 6, 7]]
    logits, answer = model(ids).tolist(), model.generate("cat", 3)

    twin = copy.deepcopy(model)
    for a, b in zip(model.parameters(), twin.parameters(), strict=True):
        assert a is not b and (a.storage is b.storage) == (a.ndim == 2 and not a.requires_grad)
    assert twin(ids).tolist() == logits and twin.generate("cat", 3) == answer

    def trained(model):
        if not adapted:
            model.requires_grad_()
        optimizer = en.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.1)
        loader = en.data.Loader(en.data.TokenDataset(chats(4), model.tokenizer))
        en.training.Trainer(model, optimizer, loader).fit(2)
        return model(ids).tolist()

    after = trained(twin)
    assert after != logits and model(ids).tolist() == logits
    assert trained(model) == after


def test_gemmas_image_token_may_lack_a_row():
    tokenizer = tiny_tokenizer()
    rows = len(tokenizer)
    tokenizer.backend.add_special_tokens(["<image_soft_token>"])
    assert len(to_gguf(tokenizer, rows)["tokenizer.ggml.tokens"]) == rows
