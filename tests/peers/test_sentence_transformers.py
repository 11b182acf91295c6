"""Embedding models and rerankers, on real weights, against sentence-transformers, transformers and llama-embedding."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from huggingface_hub import snapshot_download
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.cross_encoder.evaluation import CrossEncoderRerankingEvaluator
from sentence_transformers.cross_encoder.losses import BinaryCrossEntropyLoss
from sentence_transformers.sentence_transformer import evaluation, losses, modules
from sklearn import metrics
from test_families import saved

import entrenar as en
import llama_cpp
from entrenar.data.texts import tokenized
from families import DECODERS, ENCODERS
from support import assert_close, write_rows

MINI, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
MODERN, MPNET = "ibm-granite/granite-embedding-small-english-r2", "sentence-transformers/all-mpnet-base-v2"
SMOL, XLMR = "HuggingFaceTB/SmolLM2-135M-Instruct", "FacebookAI/xlm-roberta-base"
# ALL_MODELS=1 adds 3 GB of downloads.
LARGE = [
    XLMR,
    "answerdotai/ModernBERT-base",
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
    "intfloat/e5-small-v2",
]
LARGE = LARGE if os.environ.get("ALL_MODELS") else []
THINGS = ["card", "loan", "transfer", "PIN", "refund", "app", "mortgage", "statement"]
ROWS = [
    {
        "anchor": f"What became of my {thing}?",
        "positive": f"Your {thing} was held for a day{'!' * i}",
        "negative": f"A {thing} costs {i} €.",
    }
    for i, thing in enumerate(THINGS)
]
TEXTS = [
    "Where is my Card?",
    "  We'll meet at the café.\n你好，世界 🙂",
    "a",
    " ".join(row["positive"] for row in ROWS * 5),
]


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def theirs(source, **options):
    return SentenceTransformer(str(source), device="cpu", model_kwargs={"dtype": torch.float32}, **options)


def without_dropout(source):
    """A real model's folder, with no dropout, so that two libraries' steps can agree."""
    folder, copy = en.load_model(source).tokenizer.folder, Path("base")
    shutil.copytree(folder, copy, copy_function=lambda a, b: Path(b).symlink_to(Path(a).resolve()))
    config = json.loads((folder / "config.json").read_text())
    (copy / "config.json").unlink()
    (copy / "config.json").write_text(json.dumps(config | {key: 0.0 for key in config if "dropout" in key}))
    return "base"


def train(source, task, rows, *settings):
    manifest = {
        "model": {"source": str(source), "task": task}, "optimizer": {"name": "adamw", "lr": 5e-5, "weight_decay": 0},
        "data": {"train": str(write_rows("rows.jsonl", rows)), "loader": {"batch_size": 4, "shuffle": False}},
        "training": {"max_steps": 3}, "output": {"dir": "run"},
    }  # fmt: skip
    return en.train(manifest, settings, force=True)


def assert_same_steps(run, model, loss_of, rows):
    optimizer = torch.optim.AdamW(model.train().parameters(), 5e-5, weight_decay=0)
    for step, some in zip(run.steps, [rows[:4], rows[4:], rows[:4]], strict=True):
        (loss := loss_of(some)).backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1e9)
        np.testing.assert_allclose([step["loss"], step["grad_norm"]], [loss.item(), norm.item()], 5e-3, 1e-5)
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.parametrize("source", [MINI, MODERN, MPNET, *LARGE])
def test_a_real_models_vectors(source):
    assert_close(en.load_model(source).encode(TEXTS), theirs(source).encode(TEXTS), 1e-4)


@pytest.mark.parametrize(
    "source, kind, budget",
    [
        (MINI, "in_batch", 4096),
        (MINI, "cosent", 30),
        (MINI, "mse", 4096),
        (MODERN, "in_batch", 30),
        (MPNET, "in_batch", 60),
    ],
)
def test_an_embedding_models_steps(source, kind, budget):
    rows = ROWS
    if kind != "in_batch":
        rows = [
            {"sentence1": row["anchor"], "sentence2": ROWS[i // 2]["positive"], "score": i % 3 / 2}
            for i, row in enumerate(ROWS)
        ]
    run = train(
        base := without_dropout(source),
        "embedding",
        rows,
        f"embedding.loss={kind}",
        f"data.loader.token_budget={budget}",
    )
    model = theirs(base)
    loss = {
        "in_batch": losses.MultipleNegativesRankingLoss,
        "cosent": losses.CoSENTLoss,
        "mse": losses.CosineSimilarityLoss,
    }[kind](model)

    def loss_of(some):
        columns = [model.preprocess([row[name] for row in some]) for name in some[0] if name != "score"]
        return loss(columns, torch.tensor([row.get("score", 0.0) for row in some]))

    assert_same_steps(run, model, loss_of, rows)
    assert_close(en.load_model(run).encode(TEXTS), theirs("run/model").encode(TEXTS), 1e-4)


def tiny(kind, tokenizer=MINI, maker=transformers.AutoModel, **config):
    """Random weights that transformers wrote, under a real tokenizer."""
    tokens = transformers.AutoTokenizer.from_pretrained(tokenizer)
    sizes = (ENCODERS | DECODERS)[kind] | {"vocab_size": len(tokens)} | config
    saved(
        kind,
        sizes | ({"pad_token_id": tokens.pad_token_id} if kind in ENCODERS and kind != "mpnet" else {}),
        "tiny",
        maker,
    )
    tokens.save_pretrained("tiny")
    return "tiny"


@pytest.mark.parametrize(
    "modes",
    ["cls", "max", "mean_sqrt_len_tokens", "weightedmean", "lasttoken", ("max", "cls", "mean")],
    ids=str,
)
def test_a_models_own_files_are_followed(modes):
    first = modules.Transformer(tiny("bert"), max_seq_length=40)
    pooling = modules.Pooling(first.get_embedding_dimension(), modes, include_prompt=False)
    dense = [
        modules.Dense(pooling.get_embedding_dimension(), 20),
        modules.Dense(20, 12, False, torch.nn.Identity()),
    ]
    prompts = {"query": "Find this: ", "document": "It says: "}
    SentenceTransformer(
        modules=[first, pooling, *dense, modules.Normalize()], prompts=prompts, default_prompt_name="query"
    ).save("own")
    run = train("own", "embedding", ROWS, "optimizer.lr=1e-2", *["lora={rank: 2}"] * (modes == "max"))
    for source, folder in ("own", "own"), (run, "run/model"), *[(run, "run/adapter")] * (modes == "max"):
        ours, reference = en.load_model(source), theirs(folder)
        assert_close(ours.encode(TEXTS), reference.encode(TEXTS), 1e-4)
        assert_close(ours.encode(TEXTS, "document"), reference.encode_document(TEXTS), 1e-4)
    assert not torch.equal(reference[2].linear.weight, dense[0].linear.weight)


@pytest.mark.parametrize("kind", ["mistral", "qwen3", "gpt2", "granite"])
def test_a_decoder_embeds_and_classifies(kind, cli):
    base = tiny(kind, "distilbert/distilgpt2" if kind == "gpt2" else SMOL, transformers.AutoModelForCausalLM)
    run = train(
        base,
        "embedding",
        ROWS,
        "lora={rank: 2}",
        "optimizer.lr=1e-2",
        "embedding.query_prompt='Q: '",
        "data.max_length=64",
    )
    for folder in "run/model", "run/adapter":
        assert_close(en.load_model(run).encode(TEXTS, "query"), theirs(folder).encode_query(TEXTS), 2e-4)
    assert_close(en.load_model("run/model").encode(TEXTS), en.load_model(run).encode(TEXTS), 2e-4)
    if kind == "granite":  # transformers has no classifier for it
        return

    rows = [{"text": row["anchor"], "label": 10.0 * i} for i, row in enumerate(ROWS)]
    model = en.load_model(train(base, "regression", rows, "lora={rank: 2}", "optimizer.lr=1e-2"))
    cli("export", "run", "-o", "merged")
    reference = transformers.AutoModelForSequenceClassification.from_pretrained("merged")
    batch = transformers.AutoTokenizer.from_pretrained("merged")(
        [row["text"] for row in rows], padding=True, return_tensors="pt"
    )
    for ours in model, en.load_model("merged"):
        assert_close(np.array(ours.predict(rows)), reference(**batch).logits.detach()[:, 0], 2e-4)


@pytest.mark.parametrize(
    "source, task",
    [
        (MINI, "multi_label"),
        (MINI, "classification"),
        (MODERN, "regression"),
        (SMOL, "classification"),
        *((x, "classification") for x in LARGE[:2]),
    ],
)
def test_a_classifiers_steps_on_pairs(source, task):
    labels = {
        "multi_label": [["a"], ["a", "c"], [], ["b"]],
        "classification": list("abac"),
        "regression": [1.0, -1.0, -1.0, 1.0],
    }[task]
    rows = [
        {"premise": row["anchor"], "hypothesis": row["positive"], "label": label}
        for row, label in zip(ROWS, labels * 2)
    ]
    start = en.models.loading.as_text_model(en.load_model(without_dropout(source)))
    en.export.save_model(
        start.with_head(None if task == "regression" else list("abc"), task == "multi_label"), "start", "f32"
    )
    weighted = source == MINI and task == "classification"
    run = train(
        "start",
        task,
        rows,
        "data.max_length=16",
        "data.loader.token_budget=20",
        *["training.class_weights={a: 5}"] * weighted,
    )
    model, tokenizer = (
        transformers.AutoModelForSequenceClassification.from_pretrained("start"),
        transformers.AutoTokenizer.from_pretrained("start"),
    )

    def loss_of(some):
        texts = [[row[name] for row in some] for name in ("premise", "hypothesis")]
        batch = tokenizer(*texts, truncation=True, max_length=16, padding=True, return_tensors="pt")
        given = [row["label"] for row in some]
        if task != "regression":
            given = [
                [float(name in own) for name in "abc"] if task == "multi_label" else "abc".index(own)
                for own in given
            ]
        out = model(**batch, labels=torch.tensor(given))
        return (
            torch.nn.functional.cross_entropy(out.logits, torch.tensor(given), torch.tensor([5.0, 1, 1]))
            if weighted
            else out.loss
        )

    assert_same_steps(run, model, loss_of, rows)


def test_a_rerankers_steps_and_scores(cli):
    rows = [
        {"query": row["anchor"], "passage": row[side], "label": i % 2}
        for row in ROWS[:4]
        for i, side in enumerate(["positive", "negative"])
    ]
    pairs = [(row["query"], row["passage"]) for row in rows]
    model = CrossEncoder(base := without_dropout(RERANKER), device="cpu")
    assert_close(np.array(en.load_model(RERANKER).predict(rows)), model.predict(pairs), 1e-4)

    samples = [
        {
            "query": row["anchor"],
            "positive": [row["negative"], ROWS[i - 1]["positive"]],
            "negative": [row["positive"], "Hi"],
        }
        for i, row in enumerate(ROWS)
    ]
    ours = json.loads(cli("eval", RERANKER, "--data", write_rows("lists.jsonl", samples), "--json").out)
    reference = CrossEncoderRerankingEvaluator(samples)(model)
    np.testing.assert_allclose([ours["mrr"], ours["ndcg"]], [reference["mrr@10"], reference["ndcg@10"]])

    run, loss = train(base, "reranking", rows), BinaryCrossEntropyLoss(model)
    assert_same_steps(
        run,
        model,
        lambda some: loss(
            [[r["query"] for r in some], [r["passage"] for r in some]],
            torch.tensor([r["label"] for r in some]),
        ),
        rows,
    )
    assert_close(
        np.array(en.load_model(run).predict(rows)),
        CrossEncoder("run/model", device="cpu").predict(pairs),
        1e-4,
    )


def test_search_scores_and_correlations(cli):
    rows = [
        {"anchor": f"{a} or {b}", "positive": f"About the {c}"}
        for i, a in enumerate(THINGS)
        for b in THINGS[:3]
        for c in (a + "s", THINGS[i - 2])
    ]
    ours = json.loads(cli("eval", MINI, "--data", write_rows("rows.jsonl", rows), "--json").out)
    relevant = {
        row["anchor"]: {other["positive"] for other in rows if other["anchor"] == row["anchor"]}
        for row in rows
    }
    corpus, model = {row["positive"]: row["positive"] for row in rows}, theirs(MINI)
    reference = evaluation.InformationRetrievalEvaluator({q: q for q in relevant}, corpus, relevant)(model)
    for name, other in {
        "recall_at_1": "recall@1",
        "recall_at_5": "recall@5",
        "recall_at_10": "recall@10",
        "mrr": "mrr@10",
        "ndcg": "ndcg@10",
    }.items():
        assert ours[name] == pytest.approx(reference[f"cosine_{other}"])

    rows = [{"a": row["anchor"], "b": row["positive"], "score": i % 5} for i, row in enumerate(rows)]
    ours = json.loads(cli("eval", MINI, "--data", write_rows("scored.jsonl", rows), "--json").out)
    reference = evaluation.EmbeddingSimilarityEvaluator(*zip(*(row.values() for row in rows)))(model)
    np.testing.assert_allclose(
        [ours["spearman"], ours["pearson"]],
        [reference["spearman_cosine"], reference["pearson_cosine"]],
        atol=1e-5,
    )


def test_scores_of_several_labels():
    rng = np.random.default_rng(0)
    labels, outputs = (
        rng.random((200, 6)) < [0.5, 0.2, 0.1, 0.02, 0, 0],
        rng.normal([0, -1, -1, -9, -9, -1], size=(200, 6)),
    )
    for average in "micro", "macro":
        expected = metrics.f1_score(labels, outputs > 0, average=average, zero_division=0)
        assert getattr(en.evaluation, f"{average}_f1")(labels, outputs) == pytest.approx(expected)


@pytest.mark.parametrize("source", [MINI, MPNET, "google-bert/bert-base-cased"])
def test_a_folder_with_only_its_list_of_tokens(source):
    folder = snapshot_download(source, allow_patterns=["vocab.txt", "config.json", "tokenizer_config.json"])
    for name in "vocab.txt", "config.json", "tokenizer_config.json":
        shutil.copyfile(Path(folder, name), name)
    texts, reference = (
        [*TEXTS, "[MASK] <mask> Ünïcode\x00"],
        transformers.AutoTokenizer.from_pretrained(source),
    )
    for columns in [texts], [texts, texts[::-1]]:
        ids, _ = tokenized(en.data.load_tokenizer("."), columns, 25, 2**20)
        assert [row.tolist() for row in ids] == reference(*columns, truncation=True, max_length=25).input_ids


@pytest.mark.parametrize("source", [MINI, XLMR, MODERN])
def test_pairs_are_cut_and_typed_as_in_transformers(source):
    ours, reference = en.data.load_tokenizer(source), transformers.AutoTokenizer.from_pretrained(source)
    firsts, seconds = zip(*(("big " * a, "café " * b + "x") for a in range(1, 14, 3) for b in range(12)))
    for length in 14, 15:
        ids, starts = tokenized(ours, [firsts, seconds], length, 2**20)
        expected = reference(firsts, seconds, truncation=True, max_length=length, return_token_type_ids=True)
        assert [row.tolist() for row in ids] == expected.input_ids
        assert [
            [int(i >= start) for i in range(len(row))] for row, start in zip(ids, starts)
        ] == expected.token_type_ids


def llama_vectors(path, texts):
    options = [
        "--embd-output-format",
        "array",
        "--embd-separator",
        "<#>",
        "-c",
        512,
        "-b",
        512,
        "-t",
        1,
        "--no-escape",
        "--no-warmup",
    ]
    return np.array(json.loads(llama_cpp.run("embedding", "-m", path, "-p", "<#>".join(texts), *options)))


@pytest.mark.parametrize(
    "source, type",
    [
        (MINI, "f32"),
        (MINI, "q8_0"),
        (MODERN, "f16"),
        (SMOL, "f16"),
        ("xlm-roberta", "f32"),
        ("roberta", "f32"),
        ("distilbert", "f32"),
        *((x, "f16") for x in LARGE),
    ],
)
def test_a_gguf_file_agrees_with_llama_embedding(source, type):
    if source in ENCODERS:
        source = tiny(source, {"xlm-roberta": XLMR, "roberta": "FacebookAI/roberta-base"}.get(source, MINI))
    run = train(source, "embedding", ROWS, "training.max_steps=1", f"output.gguf={type}", "lora={rank: 2}")
    texts = [*TEXTS[:3], TEXTS[3][:420]]
    trained, exported = (
        en.load_model(each).encode(texts, normalize_embeddings=True) for each in (run, "run/model.gguf")
    )
    found = llama_vectors("run/model.gguf", texts)
    assert min((found * trained).sum(1).min(), (found * exported).sum(1).min()) > (
        0.995 if type == "q8_0" else 0.9999
    )
