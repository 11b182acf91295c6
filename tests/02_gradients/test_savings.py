"""Work that is skipped, shared or done twice must change no loss and no gradient."""

import tracemalloc

import numpy as np
import pytest

import entrenar as en
from entrenar import kernels, nn, optim
from entrenar.autograd import fused
from entrenar.autograd.random import keyed
from entrenar.data import Loader, TokenDataset
from entrenar.data.batches import TokenBatch
from entrenar.kernels import head
from entrenar.kernels.replay import Replay
from entrenar.models import blocks, generation
from entrenar.models.network import ARCHITECTURES
from entrenar.training import Trainer
from families import DECODERS
from support import assert_close, disturb, forced_logits, tiny_model

RNG = np.random.default_rng(0)
PREFIX = RNG.integers(300, size=300)  # longer than the families' windows, and than a block of keys
ROWS = [np.r_[PREFIX, RNG.integers(300, size=size)] for size in (9, 1, 40)]


def batch_of(rows, first_target):
    return TokenBatch.pack([(ids, np.arange(len(ids)) >= first_target) for ids in rows])


def gradients(model, loss):
    model.zero_grad()
    loss.backward()
    return np.concatenate(
        [[loss.item()], *(p.grad.data.ravel() for p in model.parameters() if p.requires_grad)]
    )


@pytest.fixture
def products(monkeypatch):
    """The rows, the weight and the direction of each product in a layer."""
    seen = []

    def noting(a, b, transposed=False, *rest, **options):
        seen.append((len(a), b, transposed))
        return kernels.matmul(a, b, transposed, *rest, **options)

    for module in fused, kernels.low_rank:
        monkeypatch.setattr(module, "matmul", noting)
    return lambda layer, forward=True: [
        n for n, b, way in seen if b is layer.weight.storage and way == forward
    ]


@pytest.mark.parametrize("first_target", [1, 300])
@pytest.mark.parametrize("kind", DECODERS)
def test_savings_change_nothing_in_any_family(kind, first_target, monkeypatch):
    monkeypatch.setattr(blocks, "CHECKPOINT_TOKENS", 200)
    model = disturb(ARCHITECTURES[kind](DECODERS[kind])).eval()
    ours = gradients(model, model.loss(batch_of(ROWS, first_target))[0])
    monkeypatch.undo()
    plain = sum(
        nn.functional.cross_entropy(
            model([ids])[0, first_target - 1 : -1], ids[first_target:], reduction="sum"
        )
        for ids in ROWS
    )
    theirs = gradients(model, plain)
    assert ours[0] == pytest.approx(theirs[0], 1e-5)
    assert_close(ours[1:], theirs[1:])


@pytest.mark.parametrize("dropout, computed", [(0.0, 308 + 1 + 39), (0.1, 3 * 299 + 50)])
def test_a_prefix_is_computed_once_unless_dropout_differs(dropout, computed, products):
    model = en.lora.apply(tiny_model(), rank=2, dropout=dropout)
    loader = Loader(
        TokenDataset([{"input_ids": ids.tolist()} for ids in ROWS], model.tokenizer), token_budget=600
    )
    Trainer(model, optim.SGD(model.parameters(), 0.1), loader).fit()
    assert sum(products(model.model.layers[0].mlp.up_proj)) == computed


def test_the_last_mlp_sees_only_targets_and_backward_stops_at_the_lowest_adapter(products):
    model = en.lora.apply(tiny_model(num_hidden_layers=3), rank=2, layers=[1, 2])
    model.loss(batch_of(ROWS[:1], 305))[0].backward()
    ups = [layer.mlp.up_proj for layer in model.model.layers]
    assert [products(up) for up in ups] == [[308], [308], [4]]
    assert [products(up, forward=False) for up in ups] == [[], [308], [4]]


def test_recomputing_draws_the_same_dropout_and_saves_memory(monkeypatch):
    model = disturb(
        en.lora.apply(tiny_model(num_hidden_layers=12, attention_dropout=0.2), rank=2, dropout=0.2)
    ).train()
    batch, found, peaks = batch_of(ROWS, 280), [], []
    for held in 1000, 1000, 30:  # the first round compiles
        monkeypatch.setattr(blocks, "CHECKPOINT_TOKENS", held)
        tracemalloc.start()
        with keyed(batch.keys):
            loss = model.loss(batch)[0]
        found.append(gradients(model, loss))
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert np.array_equal(found[1], found[2]) and peaks[2] < 0.4 * peaks[1]


@pytest.mark.parametrize("format", ["float32", "bfloat16", "q8_0", "nf4"])
def test_a_frozen_head_in_slabs_is_the_plain_one(format, monkeypatch):
    monkeypatch.setattr(head, "WORDS", 96)
    monkeypatch.setattr(head, "TOKENS", 40)
    weight = en.nn.Parameter(kernels.encode(RNG.normal(size=(301, 64)), format), requires_grad=False)
    x, labels = RNG.standard_normal((99, 64), np.float32), np.r_[0, 95, 96, 300, RNG.integers(301, size=95)]
    ours, theirs = (en.Tensor(x, requires_grad=True) for _ in range(2))
    losses = (
        fused.linear_loss(ours, weight, fused.CrossEntropyScore(labels)),
        nn.functional.cross_entropy(theirs @ weight.T, labels, reduction="sum"),
    )
    sum(losses).backward()
    assert losses[0].item() == pytest.approx(losses[1].item(), 1e-5)
    assert_close(ours.grad, theirs.grad)
    with pytest.raises(IndexError):
        fused.linear_loss(ours, weight, fused.CrossEntropyScore(labels + 1))


@pytest.mark.parametrize("adapter", [None, {}, {"use_dora": True}], ids=["base", "lora", "dora"])
@pytest.mark.parametrize("kind", DECODERS)
def test_replayed_generation_gives_the_whole_passs_logits(kind, adapter, monkeypatch):
    model, made = disturb(ARCHITECTURES[kind](DECODERS[kind])).eval(), []
    if adapter is not None:
        disturb(en.lora.apply(model, rank=2, **adapter))
    monkeypatch.setattr(generation, "Replay", lambda *given: made.append(Replay(*given)) or made[0])
    ids = [5, 6, 7, 7, 7, *PREFIX[:40].tolist()]  # a repeated token proves nothing about a recording
    [seen] = forced_logits(model, [ids], [2])
    assert_close(seen, model([ids]).numpy()[0, 1:-1])
    assert not made if kind in ("qwen3_5_text", "lfm2", "qwen3_moe") else made[0].trusted
