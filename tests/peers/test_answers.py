"""Batched generation beside transformers, and scores beside rouge-score, SciPy and TRL."""

import json

import numpy as np
import pytest
import torch
import transformers
from rouge_score.rouge_scorer import RougeScorer
from scipy import stats
from trl.rewards import think_format_reward

import entrenar as en
from entrenar.evaluation import intervals
from entrenar.evaluation.matching import rouge_l
from entrenar.models.sampling import Sampling, sample
from support import ROOT, SMOL, WORDS

REQUESTS = [
    json.loads(line)["messages"][:1]
    for line in (ROOT / "examples/commands/val.jsonl").read_text().splitlines()[:6]
]


@pytest.fixture(scope="module")
def smol():
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL, padding_side="left")
    return (
        en.load_model(SMOL),
        transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32),
        tokenizer,
    )


@pytest.mark.parametrize("penalty", [1.0, 1.3])
def test_a_batch_gets_transformers_greedy_answers(smol, penalty):
    """Under a penalty transformers would count the padding as seen, so there it gets one row."""
    ours, theirs, tokenizer = smol
    chats = REQUESTS if penalty == 1 else REQUESTS[:1]
    given = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_tensors="pt"
    )
    ids = theirs.generate(**given, max_new_tokens=16, do_sample=False, repetition_penalty=penalty)
    wanted = tokenizer.batch_decode(ids[:, given.input_ids.shape[1] :], skip_special_tokens=True)
    assert ours.generate(REQUESTS, 16, batch_size=4, repetition_penalty=penalty)[: len(chats)] == wanted


@pytest.mark.parametrize(
    ("top_k", "top_p", "min_p"), [(6, 1.0, 0.0), (12, 0.8, 0.0), (40, 0.95, 0.1), (40, 0.5, 0.01)]
)
def test_sampling_has_the_distribution_of_transformers_processors(top_k, top_p, min_p):
    logits, seen, rng = (
        np.random.default_rng(1).normal(0, 2, 40).astype(np.float32),
        list(range(0, 40, 3)),
        np.random.default_rng(0),
    )
    steps = transformers.LogitsProcessorList([
        transformers.RepetitionPenaltyLogitsProcessor(1.4), transformers.TemperatureLogitsWarper(1.5),
        transformers.TopKLogitsWarper(top_k), transformers.TopPLogitsWarper(top_p), transformers.MinPLogitsWarper(min_p),
    ])  # fmt: skip
    wanted = steps(torch.tensor([seen]), torch.tensor(logits[None])).softmax(-1)[0].numpy()
    draws = np.bincount(
        [sample(logits, Sampling(1.5, top_p, top_k, min_p, 1.4), rng, seen) for _ in range(6000)],
        minlength=40,
    )
    assert ((draws > 0) == (wanted > 0)).all() and np.abs(draws / 6000 - wanted).max() < 0.02


def test_rouge_l_is_googles():
    rng, theirs = np.random.default_rng(0), RougeScorer(["rougeL"])
    for _ in range(200):
        a, b = (" ".join(rng.choice([*WORDS, "It's", "3.5,", "a_b"], rng.integers(1, 90))) for _ in "ab")
        assert rouge_l(a, b) == pytest.approx(theirs.score(b, a)["rougeL"].fmeasure)


@pytest.mark.parametrize("n", [2, 3, 4, 7, 50, 3001])
def test_intervals_and_tests_are_scipys(n):
    a, b = np.random.default_rng(n).random((2, n))
    assert intervals.mean_and_interval(a)[1] == pytest.approx(
        stats.ttest_1samp(a, 0).confidence_interval(), abs=1e-5
    )
    found, theirs = intervals.paired(a, b), stats.ttest_rel(b, a)
    assert [found["_p_value"], *found["_interval"]] == pytest.approx(
        [theirs.pvalue, *theirs.confidence_interval()], abs=1e-5
    )
    a, b = a.round(), b.round()
    assert intervals.mean_and_interval(a)[1] == pytest.approx(
        stats.binomtest(int(a.sum()), n).proportion_ci(method="wilson")
    )
    if changed := int((a != b).sum()):
        assert intervals.paired(a, b)["_p_value"] == pytest.approx(
            stats.binomtest(int((b > a).sum()), changed).pvalue
        )


def test_a_reward_of_trls_is_a_metric(smol):
    found = en.evaluation.evaluate(
        smol[0], [{"prompt": turns} for turns in REQUESTS], [think_format_reward], max_tokens=2
    )
    assert found["think_format_reward"] == 0 and found["think_format_reward_interval"][1] > 0.3
