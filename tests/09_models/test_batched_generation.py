"""Rows that are written together get what each would get alone, to the last bit."""

import numpy as np
import pytest

import entrenar as en
from entrenar.kernels.dots import dots
from entrenar.kernels.stored import encode
from entrenar.models import generation
from entrenar.models.network import ARCHITECTURES
from entrenar.models.sampling import Sampling, sample
from families import DECODERS
from support import WORDS, assert_close, chat, disturb, forced_logits, tiny_model

RNG = np.random.default_rng(0)
SYSTEM, DOCUMENT = RNG.integers(300, size=(2, 37))
TEXTS = [
    np.r_[start, RNG.integers(300, size=size)].astype(int)
    for start, size in [
        (SYSTEM, 9), ([], 2), (np.r_[SYSTEM, DOCUMENT], 30), ([], 80), (SYSTEM, 50), (np.r_[SYSTEM, DOCUMENT], 4), (SYSTEM, 1),
    ]
]  # fmt: skip
STARTS = [40, 1, 80, 60, 38, 75, 37]
PROMPTS = [" ".join(RNG.choice(WORDS, size)) for size in (1, 9, 3, 30, 2, 5, 14)]


@pytest.mark.parametrize("format", ["float32", "bfloat16", "q8_0", "q4_0", "q4_k", "q6_k", "nf4"])
def test_a_row_of_a_product_is_the_same_in_any_batch(format, several_threads):
    depth = 1001 if "float" in format else 1792
    x, w = RNG.standard_normal((135, depth), np.float32), encode(RNG.normal(size=(53, depth)), format)
    assert_close(whole := dots(x, w), x @ w.decoded().T, 1e-5)
    for rows in slice(7, 8), slice(3, 5), slice(1, 20):
        assert (dots(x[rows], w) == whole[rows]).all()
    assert_close(dots(x, w, 0.5, whole.copy()), 1.5 * whole, 1e-6)


@pytest.mark.parametrize("adapter", [False, True], ids=["base", "lora"])
@pytest.mark.parametrize("kind", DECODERS)
def test_logits_do_not_depend_on_neighbours(kind, adapter, monkeypatch):
    model = disturb(ARCHITECTURES[kind](DECODERS[kind])).eval()
    if adapter:
        disturb(en.lora.apply(model, rank=2))
    alone = [forced_logits(model, [ids], [start])[0] for ids, start in zip(TEXTS, STARTS)]
    for ids, start, logits in zip(TEXTS, STARTS, alone):
        assert_close(logits, model([ids]).numpy()[0, start - 1 : -1])
    monkeypatch.setattr(generation, "PASS", 23)
    for limits in {}, {"batch_size": 3}, {"token_budget": 150}, {"token_budget": 1}:
        assert all(map(np.array_equal, forced_logits(model, TEXTS, STARTS, **limits), alone))


@pytest.mark.parametrize("window", [None, 40, 300])
def test_a_text_longer_than_a_block_of_keys(window):
    config = DECODERS["mistral"] | {"sliding_window": window, "max_position_embeddings": 700}
    model, ids = disturb(ARCHITECTURES["mistral"](config)).eval(), RNG.integers(300, size=620)
    early, late = forced_logits(model, [ids[:280], ids], [250, 600])
    whole = model([ids]).numpy()[0]
    assert_close(early, whole[249:279])
    assert_close(late, whole[599:-1])
    assert (late == forced_logits(model, [ids], [600])[0]).all()


def watched(model):
    """Each pass's tokens, and the tokens that its cache then has room for."""
    passes, forward = [], model.backbone.forward

    def spy(ids, layout, outputs, caches):
        out = forward(ids, layout, outputs, caches)
        pages = {address for held in caches[0].values() for address in held.addresses}
        passes.append((len(ids), 32 * len(pages)))
        return out

    model.backbone.forward, model.model.layers[0].self_attn.replayable = spy, False
    return passes


def test_a_shared_prefix_is_computed_once_and_held_once():
    passes, prefix = watched(model := tiny_model()), RNG.integers(300, size=200)
    forced_logits(model, [np.r_[prefix, i, 1, 2, 3] for i in range(20)], [202] * 20, batch_size=4)
    assert sum(tokens for tokens, _ in passes) == 200 + 20 * 3
    assert max(room for _, room in passes) <= 224 + 20 * 32


def test_a_finished_row_makes_room_for_the_next():
    passes = watched(model := tiny_model())
    forced_logits(model, [np.arange(size) for size in (41, *[5] * 10)], [1] * 11, batch_size=2)
    assert [tokens for tokens, _ in passes] == [2] * 40


def test_the_budget_bounds_the_cache():
    passes = watched(model := tiny_model())
    forced_logits(model, RNG.integers(300, size=(12, 65)), [50] * 12, token_budget=200)
    assert max(room for _, room in passes) == 3 * 64


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"stop": ["e", "th"]},
        {"temperature": 1.3, "top_k": 20, "min_p": 0.01, "repetition_penalty": 1.2, "seed": 3},
    ],
)
def test_a_list_gives_a_list_of_what_each_gives_alone(settings):
    model = tiny_model()
    prompts = [*PROMPTS, chat("cat", "dog", "red")["messages"]]
    alone = ["".join(model.stream(prompt, 25, **settings)) for prompt in prompts]
    assert len(set(alone)) > 2 and model.generate(prompts, 25, batch_size=3, **settings) == alone
    assert model.generate(prompts[::-1], 25, **settings) == alone[::-1]
    assert model.generate(prompts[-1], 25, **settings) == alone[-1] and model.generate([]) == []


def test_each_prompt_may_have_a_seed():
    model = tiny_model()
    found = model.generate(["cat"] * 3, 10, temperature=1, seed=[1, 2, 1])
    assert found[0] == found[2] == model.generate("cat", 10, temperature=1, seed=1) != found[1]
    assert model.generate(["cat"], 0) == [""] and not list(model.generate_ids([5], 0))


@pytest.mark.parametrize(
    ("prompts", "settings", "message"),
    [
        (["cat", "dog " * 500], {}, "Prompt 2: The prompt has"),
        (["cat", 7], {}, "Prompt 2: A prompt is a text"),
        (["cat"], {"seed": [1, 2]}, "1 prompts and 2 seeds"),
        (["cat"], {"top_k": 1.5}, "top_k must be a whole number"),
        (["cat"], {"min_p": 2}, "min_p must be from 0 to 1"),
        (["cat"], {"repetition_penalty": 0}, "repetition_penalty must be above 0"),
        (["cat"], {"batch_size": 0}, "batch_size must be"),
        (["cat"], {"token_budget": 0}, "token_budget must be"),
    ],
)
def test_bad_settings_are_named(prompts, settings, message):
    with pytest.raises(en.InputError, match=message):
        tiny_model().generate(prompts, **settings)


@pytest.mark.parametrize("temperature", [0.3, 1, 5])
@pytest.mark.parametrize("top_p", [0.5, 0.99, 1])
def test_a_draw_is_that_of_sorting_the_whole_vocabulary(temperature, top_p):
    for seed in range(30):
        logits = np.random.default_rng(seed).normal(0, 4, 500).astype(np.float32)
        order = np.argsort(-logits, kind="stable")
        mass = np.cumsum(np.exp((logits[order] - logits.max()).astype(np.float64) / temperature))
        share = np.random.default_rng(seed).random() * mass[np.searchsorted(mass, top_p * mass[-1])]
        drawn = sample(logits, Sampling(temperature, top_p), np.random.default_rng(seed))
        assert drawn == order[np.searchsorted(mass, share)]
