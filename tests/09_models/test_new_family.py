"""A family from outside the package, by CONTRIBUTING.md's recipes: short convolutions and attention, in turn."""

import numpy as np
import pytest

import entrenar as en
from entrenar import nn, optim
from entrenar.autograd import fused
from entrenar.data import Loader, TokenDataset
from entrenar.data.batches import TokenBatch
from entrenar.models import blocks, generation
from entrenar.models.blocks import Block, Mixer
from entrenar.models.decoder import MLP, Attention, Decoder, DecoderBackbone, DecoderSettings
from entrenar.models.layout import Layout
from entrenar.models.network import ARCHITECTURES
from entrenar.models.weights import NewWeights, linear
from entrenar.training import Trainer
from families import DECODERS
from support import TINY, assert_close, disturb, forced_logits, tiny_tokenizer


class ShortConv(Mixer):
    """Each channel is a weighted sum of its last three values. The cache holds each sequence's last two."""

    def __init__(self, c, weights, name):
        self.in_proj = linear(weights, f"{name}.in_proj", c.hidden_size, c.hidden_size)
        self.taps = weights.take(f"{name}.taps", 3, c.hidden_size)

    def forward(self, x, layout, cache=None):
        x, outputs = self.in_proj(x), []
        for slot, tokens, start in layout.sequences():
            padded = en.cat([cache[slot] if start else en.zeros(2, x.shape[1]), x[tokens]])
            outputs.append(sum(padded[i : len(padded) - 2 + i] * self.taps[i] for i in range(3)))
            if cache is not None:
                cache[slot] = padded[-2:]
        return en.cat(outputs)


class HybridBlock(Block):
    def __init__(self, c, weights, name, number):
        self.norm, self.ffn_norm = (
            c.norm(weights, f"{name}.{n}", c.hidden_size) for n in ("norm", "ffn_norm")
        )
        path = f"{name}.mixer"
        self.mixer = Attention(c, weights, path, None) if number % 2 else ShortConv(c, weights, path)
        self.feed_forward = MLP(c, weights, f"{name}.feed_forward")

    def mix(self, x, layout, cache):
        return x + self.mixer(self.norm(x), layout, cache)

    def feed(self, x):
        return x + self.feed_forward(self.ffn_norm(x))


class HybridBackbone(DecoderBackbone):
    layer_type = HybridBlock


class Hybrid(Decoder):
    model_type, settings_type, backbone_type = "hybrid", DecoderSettings, HybridBackbone


RNG = np.random.default_rng(0)
PREFIX = RNG.integers(300, size=30)
ROWS = [np.r_[PREFIX, RNG.integers(300, size=size)] for size in (9, 2, 20)]


def model_of(kind):
    en.manual_seed(0)
    model = (
        Hybrid(TINY | {"num_hidden_layers": 3}) if kind == "hybrid" else ARCHITECTURES[kind](DECODERS[kind])
    )
    return disturb(model).eval()


def gradients(model, loss):
    model.zero_grad()
    loss.backward()
    return np.concatenate([p.grad.numpy().ravel() for p in model.parameters()])


@pytest.mark.parametrize("checkpoint_tokens", [1000, 10])
@pytest.mark.parametrize("rows", [ROWS, [ids[::-1] for ids in ROWS]], ids=["one prefix", "unlike"])
def test_packed_rows_are_single_rows(rows, checkpoint_tokens, monkeypatch):
    model = model_of("hybrid")
    single = sum(nn.functional.cross_entropy(model([ids])[0, :-1], ids[1:], reduction="sum") for ids in rows)
    monkeypatch.setattr(blocks, "CHECKPOINT_TOKENS", checkpoint_tokens)
    packed, _ = model.loss(TokenBatch.pack([(ids, np.ones(len(ids))) for ids in rows]))
    assert packed.item() == pytest.approx(single.item(), 1e-5) and not model.shares_prefixes
    assert_close(gradients(model, packed), gradients(model, single))


def test_a_mixer_that_asks_gets_a_shared_prefix(monkeypatch):
    def forward(self, x, layout, cache=None, plain=ShortConv.forward):
        seen.append(len(x))
        tokens, offsets = layout.with_prefix
        whole = plain(self, x[tokens], Layout.of(np.diff(offsets)))
        return whole[np.unique(tokens, return_index=True)[1]]

    model, batch, seen = model_of("hybrid"), TokenBatch.pack([(ids, np.ones(len(ids))) for ids in ROWS]), []
    apart = gradients(model, model.loss(batch)[0])
    monkeypatch.setattr(ShortConv, "forward", forward)
    monkeypatch.setattr(ShortConv, "shares_prefixes", True)
    assert_close(gradients(model, model.loss(batch)[0]), apart)
    assert seen == [len(batch.inputs) - 2 * 30] * 2


def test_cached_generation_is_uncached_and_is_not_replayed(monkeypatch):
    monkeypatch.delattr(generation, "Replay")
    model = model_of("hybrid")
    for ids, seen in zip(ROWS, forced_logits(model, ROWS, [31] * 3)):  # they go on from copies of one prefix
        assert_close(seen, model([ids]).numpy()[0, 30:-1])


def test_a_feed_forward_part_must_ask_for_a_replay_too():
    model = model_of("qwen3")
    assert model.backbone.replayable
    model.model.layers[1].mlp = nn.Sequential(model.model.layers[1].mlp)
    assert not model.backbone.replayable


@pytest.mark.parametrize("kind", ["hybrid", *DECODERS])
def test_caches_hold_several_sequences(kind):
    """They grow unevenly, come in any order, sit a step out, and leave a slot to another."""
    model, texts = model_of(kind), RNG.integers(300, size=(4, 40))
    whole, caches, done = model(texts).numpy(), model.backbone.make_caches(), [0] * 4
    for step in {0: 3, 1: 25}, {1: 1, 0: 1}, {2: 2, 0: 22}, {3: 4, 2: 1, 0: 1}, {0: 1, 2: 9, 3: 1}:
        starts, slots = [done[i] for i in step], [(7, 0, 3, 0)[i] for i in step]
        ids = np.concatenate([texts[i, done[i] : done[i] + n] for i, n in step.items()])
        logits = generation.next_logits(model, ids, Layout.of(list(step.values()), starts, slots), caches)
        done = [n + step.get(i, 0) for i, n in enumerate(done)]
        assert_close(logits, [whole[i, done[i] - 1] for i in step])


def test_it_trains_an_adapter_that_is_saved_and_loaded(tmp_path, monkeypatch):
    monkeypatch.setitem(ARCHITECTURES, "hybrid", Hybrid)
    (base := model_of("hybrid")).tokenizer = tiny_tokenizer()
    en.export.save_model(base, tmp_path / "base", "f32")
    model = en.lora.apply(
        en.load_model(tmp_path / "base"), rank=4, target_modules=["in_proj", "v_proj", "lm_head"]
    )
    rows = TokenDataset([{"input_ids": ids.tolist()} for ids in ROWS], model.tokenizer)
    before = model.loss(batch := rows.batch(np.arange(3)))[0].item()
    Trainer(model, optim.AdamW(model.parameters(), 0.01), Loader(rows, 3)).fit(20)
    assert model.loss(batch)[0].item() < 0.7 * before
    assert model.model.layers[0].mixer.in_proj.factors()[0].any()
    en.lora.save(model, tmp_path / "adapter")
    assert_close(en.load_model(tmp_path / "adapter")(ROWS[:1]), model(ROWS[:1]))
    with pytest.raises(en.InputError, match="cannot be held in GGUF"):
        en.export.export_model(model, tmp_path / "model.gguf")


def test_a_backbone_serves_another_head():
    """A classifier reads each row's last token, and has no head over the vocabulary."""
    settings = DecoderSettings.read(TINY, "TINY")
    model = nn.module.holding(
        backbone=DecoderBackbone(settings, NewWeights()), score=nn.Linear(settings.hidden_size, 2)
    )
    batch = TokenBatch.whole(ROWS, np.array([0, 1, 0]), np.arange(3))
    batch.targets = batch.offsets[1:] - 1
    states = blocks.target_states(disturb(model), batch)
    assert_close(states, [model.backbone(ids, Layout.of([len(ids)])).numpy()[-1] for ids in ROWS])
    fused.linear_loss(states, model.score.weight, fused.CrossEntropyScore(batch.labels)).backward()
    assert all(p.grad.numpy().any() for p in model.backbone.parameters())
