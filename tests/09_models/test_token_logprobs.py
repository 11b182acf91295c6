"""`token_logprobs` against a plain log_softmax over whole logits."""

import tracemalloc

import numpy as np
import pytest

import entrenar as en
from entrenar.autograd import fused, mixed_precision
from entrenar.autograd.random import keyed
from entrenar.data.batches import TokenBatch
from entrenar.nn import functional as F
from support import TINY

SMALL = TINY | {"num_hidden_layers": 1}


def model_with(head, dropout=0.0, **sizes):
    en.manual_seed(0)
    model = en.models.Llama(SMALL | {"tie_word_embeddings": head == "tied"} | sizes)
    if head in ("frozen", "adapted"):
        en.lora.apply(
            model, 2, target_modules=["up_proj", *["lm_head"] * (head == "adapted")], dropout=dropout
        )
        for name, parameter in model.named_parameters():
            if "lora_B" in name:
                parameter.data = np.cos(np.arange(parameter.numel(), dtype="f4")).reshape(parameter.shape) / 9
    return model


def rows_of(*lengths):
    rng = np.random.default_rng(0)
    return [(rng.integers(TINY["vocab_size"], size=n), np.arange(n) > 1) for n in lengths]


def plain(model, rows):
    parts = [F.log_softmax(model([ids[:-1]])[0], -1)[np.arange(1, len(ids) - 1), ids[2:]] for ids, _ in rows]
    return en.cat(parts)


def results(model, logprobs):
    """The values, and each gradient when every token has a weight of its own."""
    (logprobs * np.sin(np.arange(1, len(logprobs) + 1, dtype="f4"))).sum().backward()
    found = [logprobs.numpy(), *(p.grad.numpy() for p in model.parameters() if p.requires_grad)]
    model.zero_grad()
    return found


def assert_close(ours, theirs, tolerance):
    for one, other in zip(ours, theirs, strict=True):
        assert np.linalg.norm(one - other) < tolerance * np.linalg.norm(other)


@pytest.mark.parametrize("head", ["frozen", "adapted", "trained", "tied"])
@pytest.mark.parametrize("precision", ["float32", "auto", "bfloat16", "float16"])
def test_values_and_gradients_over_several_chunks(head, precision, monkeypatch):
    monkeypatch.setattr(fused, "LOGITS_AT_ONCE", 1)
    model, rows = model_with(head), rows_of(130, 3, 90)
    with mixed_precision(precision):
        ours = results(model, model.token_logprobs(TokenBatch.pack(rows)))
    assert_close(ours, results(model, plain(model, rows)), 2e-5 if precision == "float32" else 3e-2)


@pytest.mark.parametrize("head", ["frozen", "adapted", "tied"])
def test_on_a_gpu(head, gpu):
    model, rows = model_with(head), rows_of(5, 3)
    expected = results(model, plain(model, rows))
    assert_close(results(model.to("cuda"), model.token_logprobs(TokenBatch.pack(rows))), expected, 1e-4)


def test_dropout_in_the_head_is_drawn_as_the_loss_draws_it():
    model, batch, found = model_with("adapted", dropout=0.5), TokenBatch.pack(rows_of(9, 7)), []
    for total in lambda: model.loss(batch)[0], lambda: -model.token_logprobs(batch).sum():
        with keyed(batch.keys):
            loss = total()
        found.append(results(model, loss[None]))
    assert_close(*found, 1e-5)


def test_nothing_is_recorded_without_gradients():
    model, rows = model_with("trained"), rows_of(6)
    with en.no_grad():
        logprobs = model.token_logprobs(TokenBatch.pack(rows))
    assert not logprobs.requires_grad and all(p.grad is None for p in model.parameters())
    np.testing.assert_allclose(logprobs, plain(model, rows), rtol=1e-5)


@pytest.mark.parametrize("head", ["frozen", "adapted", "trained"])
def test_whole_logits_are_never_held(head, monkeypatch):
    monkeypatch.setattr(fused, "LOGITS_AT_ONCE", 1)
    model, batch = model_with(head, vocab_size=20_000), TokenBatch.pack(rows_of(*[100] * 20))
    tracemalloc.start()
    model.token_logprobs(batch).sum().backward()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4 * len(batch.labels) * 20_000 / 2
