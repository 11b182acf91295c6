"""Embedding, reranking, pairs and several labels, on tiny models. tests/peers holds them to other libraries."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas
import pytest

import entrenar as en
from encoders import SEARCH, TAGGED, save_encoder
from entrenar.autograd import Tensor
from entrenar.data.labels import labels_in
from entrenar.data.match_dataset import MatchDataset, Text
from entrenar.data.matches import Match, match_columns
from entrenar.data.reading import Row
from entrenar.data.tables import Table
from entrenar.formats.sentence import Dense, DenseSettings, SentenceSettings, write_sentence_files
from entrenar.training.objectives.contrastive import in_batch
from resuming import outcome, stopped
from support import WORDS, assert_close, write_rows


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("entrenar.run.saving.write_report", lambda run: None)
    save_encoder("bert", "base")
    write_rows("search.jsonl", SEARCH)
    write_rows("tagged.jsonl", TAGGED)


def manifest(task, data):
    return {
        "model": {"source": "base", "task": task}, "optimizer": {"lr": 5e-3, "eps": 1e-4}, "output": {"dir": "run"},
        "data": {"train": data, "val": data, "loader": {"batch_size": 12}}, "training": {"max_steps": 3},
    }  # fmt: skip


def train(task, data, *settings):
    return en.train(manifest(task, data), settings, force=True)


def refusal(*arguments):
    with pytest.raises(en.InputError) as caught:
        train(*arguments)
    return str(caught.value)


def table(*rows):
    return Table([Row(row, f"Row {i}") for i, row in enumerate(rows, 1)], "rows")


def give_modules(folder="base", dense=True, **settings):
    weights = {"linear.weight": np.eye(8, 36, dtype=np.float32), "linear.bias": np.ones(8, np.float32)}
    steps = [Dense(DenseSettings(in_features=36, out_features=8), weights)] * dense
    write_sentence_files(Path(folder), SentenceSettings(**settings), [*steps, None], 36)


def test_recall_rises_and_every_command_agrees(cli):
    run = train("embedding", "search.jsonl", "training.max_steps=40", "output.gguf=f32")
    found = run.summary["task_scores"]
    assert found["tuned"]["recall_at_1"] > 0.8 > 0.4 > found["baseline"]["recall_at_1"]
    assert found["difference"]["mrr_p_value"] < 0.01 and found["in_training_data"] == len(SEARCH)
    scores = json.loads(cli("eval", "run", "--data", "search.jsonl", "--baseline", "--json").out)
    assert (scores["mrr"], scores["baseline"]["mrr"]) == pytest.approx(
        (found["tuned"]["mrr"], found["baseline"]["mrr"])
    )
    assert (
        "the given model is better"
        in cli("eval", "run/model.gguf", "--data", "search.jsonl", "--baseline-model", "base").out
    )
    assert (
        run.summary["final"]["val_mrr"] == pytest.approx(scores["mrr"])
        and "val_recall_at_1" in cli("compare", "run").out
    )

    texts = [row["anchor"] for row in SEARCH]
    Path("lines.txt").write_text("\n".join(texts))
    cli("embed", "run", "--data", "lines.txt", "-o", "out.npy")
    assert_close(np.load("out.npy"), vectors := en.load_model("run").encode(texts))
    for name, read in (
        ("out.jsonl", lambda x: pandas.read_json(x, lines=True, precise_float=True)),
        ("out.parquet", pandas.read_parquet),
    ):
        cli("embed", "run", "--data", "search.jsonl", "--input-column", "anchor", "-o", name)
        assert (np.float32(read(name).embedding.tolist()) == vectors).all() and read(
            name
        ).anchor.tolist() == texts


@pytest.mark.parametrize(
    "kind, settings",
    [
        ("bert", []),
        ("mpnet", ["lora={rank: 2, dropout: 0.2}"]),
        ("modernbert", ["training.mixed_precision.dtype=bfloat16"]),
    ],
)
def test_gradient_caching_changes_no_gradient(kind, settings):
    save_encoder(kind, kind)
    whole, cut = (
        train(
            "embedding", "search.jsonl", f"model.source={kind}", f"data.loader.token_budget={n}", *settings
        ).history
        for n in (4096, 11)
    )
    np.testing.assert_allclose(whole[["loss", "grad_norm"]], cut[["loss", "grad_norm"]], 2e-3)


def test_accumulated_rows_are_each_others_negatives():
    whole = train("embedding", "search.jsonl").history
    halves = train(
        "embedding", "search.jsonl", "data.loader.batch_size=6", "training.gradient.accumulation_steps=2"
    ).history
    assert whole.loss.tolist() == halves.loss.tolist()


@pytest.mark.parametrize(
    "rows, candidates",
    [
        (["a x", "b y", "c z"], [3, 3, 3]), (["a x", "b x", "c z"], [2, 2, 2]), (["a x", "a y", "c z"], [2, 2, 3]),
        (["a b", "b a"], [1, 1]), (["a x x y", "b y z"], [3, 3]), (["a a", "b y"], [2, 2]),
    ],
    ids=["distinct", "one positive twice", "one anchor twice", "both ways round", "negatives that are positives", "its own positive"],
)  # fmt: skip
def test_a_repeated_text_is_never_its_own_negative(rows, candidates):
    matches = [Match(a, b, others, None, None) for a, b, *others in map(str.split, rows)]
    dataset = MatchDataset(
        matches, lambda texts, as_query: [Text(np.array([as_query, ord(text)])) for text in texts]
    )
    batch = dataset.batch(np.arange(len(rows)))
    assert in_batch(Tensor(np.ones((len(batch.texts), 1), np.float32)), batch, 20).item() == pytest.approx(
        np.log(candidates).sum(), abs=1e-5
    )


@pytest.mark.parametrize(
    "task, data",
    [("embedding", "search.jsonl"), ("reranking", "search.jsonl"), ("multi_label", "tagged.jsonl")],
)
def test_a_stopped_run_ends_on_the_same_bits(task, data):
    job, settings = manifest(task, data), ["data.loader.token_budget=30"]
    unbroken = outcome(en.train(job, [*settings, "output.dir=unbroken"]).path)
    stopped(job, settings, 1)
    assert outcome(en.train("run/manifest.yaml", resume=True).path) == unbroken


def test_an_adapter_brings_its_dense_layers_and_prompts(cli):
    give_modules(prompts={"passage": "dog "}, max_seq_length=12)
    for _ in range(2):  # the second replaces the first
        train(
            "embedding",
            "search.jsonl",
            "lora={rank: 2}",
            "embedding={query_prompt: 'cat ', document_prompt: 'red '}",
        )
    adapted, whole, base = map(en.load_model, ["run/adapter", "run/model", "base"])
    assert_close(adapted.encode("runs", "passage"), whole.encode("red runs"))
    assert_close(adapted.encode("runs", "query"), whole.encode("runs", prompt="cat "))
    assert (whole.max_seq_length, whole.encode([]).shape) == (12, (0, 8))
    assert abs(whole.sentence[0].linear.bias.numpy() - base.sentence[0].linear.bias.numpy()).max() > 1e-3
    assert "none is used" in cli("embed", "run", "--data", "tagged.jsonl", "-o", "out.npy").err
    assert "least cosine" in cli("quantize", "run", "-o", "small", "--type", "int8").out
    for settings in ["model.source=run"], ["lora.init_from=run"]:
        further = train(
            "embedding", "search.jsonl", "lora={}", "optimizer.lr=0", "output.dir=further", *settings
        )
        assert_close(en.load_model(further).encode("runs", "query"), whole.encode("runs", "query"))
    assert "Give its base" in refusal(
        "multi_label", "tagged.jsonl", "model.source=run", "lora={}", "output.dir=other"
    )


@pytest.mark.parametrize(
    "file, change, message",
    [
        ("modules.json", lambda x: [*x, {"path": "4", "type": "mine.Layer"}], "mine.Layer"),
        ("modules.json", lambda x: [x[0], x[1] | {"path": "../up"}], "not a list of"),
        ("1_Pooling/config.json", lambda x: {"pooling_mode": "median"}, "median"),
        ("2_Dense/config.json", lambda x: x | {"activation_function": "os.system"}, "activation_function"),
        ("2_Dense/config.json", lambda x: x | {"in_features": 9}, "takes 9 values"),
        (
            "sentence_bert_config.json",
            lambda x: x | {"modality_config": {"text": {}, "message": {}}},
            "message",
        ),
        (
            "config_sentence_transformers.json",
            lambda x: x | {"default_prompt_name": "gone"},
            "default_prompt_name",
        ),
    ],
)
def test_files_that_cannot_be_followed_refuse_vectors_and_allow_a_classifier(file, change, message):
    give_modules()
    Path("base", file).write_text(json.dumps(change(json.loads(Path("base", file).read_text()))))
    with pytest.raises(en.InputError, match=message):
        en.load_model("base").encode("cat")
    assert en.load_model("base").with_head(["a", "b"]).predict([{"text": "cat"}])[0] in "ab"


@pytest.mark.parametrize(
    "kind, modules, message",
    [
        ("mpnet", {"dense": False}, "cannot be held in GGUF"),
        ("bert", {}, "dense layers"),
        ("bert", {"dense": False, "pooling_mode": ["max"]}, "pooling"),
    ],
)
def test_a_gguf_file_that_would_differ_is_refused_before_training(kind, modules, message):
    save_encoder(kind, kind)
    give_modules(kind, **modules)
    assert (
        message in refusal("embedding", "search.jsonl", f"model.source={kind}", "output.gguf=f16")
        and not Path("run/summary.json").exists()
    )


@pytest.mark.parametrize("kind", ["roberta", "distilbert", "modernbert", "decoder"])
def test_a_gguf_file_comes_back_with_the_same_vectors(kind, tiny):
    if kind != "decoder":
        save_encoder(kind, kind, **dict.fromkeys(["mlp_bias", "norm_bias"], False))
    run = train(
        "embedding",
        "search.jsonl",
        f"model.source={tiny if kind == 'decoder' else kind}",
        "output.gguf=f32",
        "embedding.query_prompt=dog",
    )
    assert_close(
        en.load_model("run/model.gguf").encode(WORDS, "query"), en.load_model(run).encode(WORDS, "query")
    )


def test_scored_pairs(cli):
    rows = [
        {"sentence1": a, "sentence2": b, "score": 5 * (a == b) + i % 2}
        for i, a in enumerate(WORDS[:6])
        for b in WORDS[:6]
    ]
    run = train("embedding", str(write_rows("scored.jsonl", rows)), "training.max_steps=12")
    low, high = run.summary["task_scores"]["tuned"]["spearman_interval"]
    assert low <= run.summary["final"]["val_spearman"] <= high
    assert "By spearman, the tuned model" in cli("eval", "run", "--data", "scored.jsonl", "--baseline").out
    assert "line 1: a cosine cannot be 5" in refusal("embedding", "scored.jsonl", "embedding.loss=mse")
    assert "mrr does not suit" in refusal("embedding", "scored.jsonl", "training.validation.metrics=mrr")
    assert "some do not" in refusal("embedding", "scored.jsonl", "data.val=search.jsonl")


@pytest.mark.parametrize(
    "task, settings, message",
    [
        ("embedding", ["embedding.loss=cosent"], "is for pairs with a score"),
        ("embedding", ["data.loader.batch_size=1", "data.ignore_columns=negative"], "at least 2"),
        ("embedding", ["distillation.teacher.source=base"], "cannot go with embedding"),
        ("embedding", ["data.label_separator=';'"], "needs model.task: multi_label"),
        ("reranking", ["data.ignore_columns=negative"], "Add negatives"),
        ("reranking", ["output.gguf=f16"], "language models and embedding models"),
        (None, [], "set model.task: embedding"),
    ],
)
def test_refusals(task, settings, message):
    write_rows("search.jsonl", [row | {"id": i} for i, row in enumerate(SEARCH)])
    assert message in refusal(task, "search.jsonl", *settings)


@pytest.mark.parametrize(
    "row, expected",
    [
        ({"q": "a", "d": "b"}, ("q", "d", [], None)),
        ({"Question": "a", "id": 1, "answer": "b"}, ("Question", "answer", [], None)),
        (
            {"anchor": "a", "positive": "b", "negative_1": "c", "negative_2": "d", "score": 1},
            ("anchor", "positive", ["negative_1", "negative_2"], None),
        ),
        ({"left": "a", "right": "b", "label": True}, ("left", "right", [], "label")),
        ({"text": "a", "label": "a title"}, ("text", "label", [], None)),
    ],
)
def test_columns_are_found(row, expected):
    assert match_columns(table(row), None, None, None) == expected


def test_a_reranker_learns_and_a_split_keeps_each_query_whole(cli):
    rows = [
        {"query": f"{WORDS[i % 9]} {i}", "positive": "cat cat", "negatives": ["dog dog", "red"]}
        for i in range(20)
    ]
    settings = [
        "data={source: lists.jsonl, split: {val: 0.25}}",
        "training.max_steps=60",
        "training.validation.cross_validation.folds=2",
    ]
    run = train("reranking", str(write_rows("lists.jsonl", rows)), *settings)
    found = run.summary["task_scores"]
    assert (found["tuned"]["rows"], found["tuned"]["mrr"], run.summary["steps_per_epoch"]) == (
        5,
        1,
        6,
    ) and "baseline" not in found
    write_rows("new.jsonl", [{"query": "red 1", "passage": text} for text in ("cat cat", "red")])
    cli("predict", "run", "--data", "new.jsonl", "-o", "out.csv", "--probabilities")
    out = pandas.read_csv("out.csv")
    assert out.probability[0] > 0.5 > out.probability[1] and np.allclose(
        out.probability, 1 / (1 + np.exp(-out.prediction))
    )
    assert "gives no score" in cli("eval", "run", "--data", "lists.jsonl", "--baseline", status=2).err
    further = train("reranking", "lists.jsonl", "model.source=run", "output.dir=further", "lora={}")
    assert (
        further.summary["task_scores"]["baseline"]["mrr"] == 1
        and en.load_model(further).features.task == "reranking"
    )


@pytest.mark.parametrize("source", ["base", "decoder"])
def test_the_second_text_of_a_pair_counts(source, tiny, cli):
    rows = [{"premise": a, "hypothesis": f"{b} {b}", "label": b} for a in WORDS for b in ("cat", "dog")]
    settings = [f"model.source={tiny}", "model.task=classification", "lora={}"] * (source == "decoder")
    train(None, str(write_rows("pairs.jsonl", rows)), "training.max_steps=30", *settings)
    write_rows(
        "new.jsonl", [{"one": row["premise"], "two": row["hypothesis"], "kind": row["label"]} for row in rows]
    )
    flags = ["--data", "new.jsonl", "--input-column", "one", "--pair-column", "two"]
    assert json.loads(cli("eval", "run", *flags, "--output-column", "kind", "--json").out)["accuracy"] == 1
    cli("predict", "run", *flags, "-o", "out.csv", "--probabilities")
    out = pandas.read_csv("out.csv")
    assert ((out.probability_cat > 0.5) == (out.kind == "cat")).all() and np.allclose(
        out.probability_cat + out.probability_dog, 1
    )


SPELLINGS = {
    "python": lambda own: {"labels": str(own)}, "json": lambda own: {"labels": json.dumps(own)},
    "commas": lambda own: {"tags": ", ".join(own)},
    "bars": lambda own: {"label": "|".join(own).upper()}, "columns": lambda own: {name: int(name in own) for name in ("cat", "dog", "red")},
    "flags": lambda own: {"labels": [int(name in own) for name in ("cat", "dog", "red")]},
}  # fmt: skip


def test_several_labels_read_alike_however_they_are_written(cli):
    expected = train(None, "tagged.jsonl").summary["final"]
    for name, spelt in SPELLINGS.items():
        pandas.DataFrame([{"text": row["text"]} | spelt(row["labels"]) for row in TAGGED]).to_csv(
            "rows.csv", index=False
        )
        assert train("multi_label", "rows.csv").summary["final"] == expected, name
        assert (
            json.loads(cli("eval", "run", "--data", "rows.csv", "--json").out)["macro_f1"]
            == expected["val_macro_f1"]
        )


def test_two_separators_are_a_question():
    with pytest.raises(en.InputError, match=r"',' or by ';'. Set data.label_separator"):
        labels_in(rows := table({"tags": "a, b;c"}), "tags")
    assert labels_in(rows, "tags", ";") == [["a, b", "c"]]


@pytest.mark.parametrize(
    "settings",
    [
        [],
        ["lora={}"],
        ["model={architecture: {type: sequential}, task: multi_label}", "data.column_types={text: text}"],
    ],
)
def test_thresholds_are_saved_and_used(settings, cli, monkeypatch):
    monkeypatch.setattr("entrenar.run.saving.write_report", en.monitor.report.write_report)
    run = train("multi_label", "tagged.jsonl", "data.test=tagged.jsonl", "training.max_steps=8", *settings)
    classes, model = run.summary["per_class"]["classes"], en.load_model("run")
    thresholds, chances = [each["threshold"] for each in classes], model.predict_proba(TAGGED)
    assert (
        thresholds != [0.5] * 3
        and run.summary["final"]["test_macro_f1"] >= run.validations[-1]["val_macro_f1"]
    )
    assert model.predict(TAGGED) == [list(chances.columns[row]) for row in (chances > thresholds).to_numpy()]
    assert json.loads(cli("eval", "run", "--data", "tagged.jsonl", "--json").out)["classes"] == classes
    assert "false negatives" in cli("eval", "run", "--data", "tagged.jsonl").out and "threshold" in Path(
        "run/report.html"
    ).read_text("utf-8")
    write_rows("odd.jsonl", [{"text": "cat", "labels": ["cat", "eel"]}])
    assert "line 1: the model has no label 'eel'" in cli("eval", "run", "--data", "odd.jsonl", status=2).err


@pytest.mark.parametrize(
    "options",
    [{"weight": [1.0, 9.0, 0.0]}, {"ignore_index": 1}, {"weight": [1.0, 9.0, 2.0], "label_smoothing": 0.1}],
)
def test_a_weighted_loss_does_not_depend_on_the_micro_batches(options):
    rng, loss = np.random.default_rng(0), en.nn.CrossEntropyLoss(**options)
    data, model = en.data.ArrayDataset(rng.normal(size=(6, 4)), [0, 0, 1, 1, 2, 1]), en.nn.Linear(4, 3)
    (whole := loss(model(Tensor(data.inputs)), data.labels)).backward()
    norm = en.optim.clip_grad_norm_(model.parameters(), 1e9).item()
    for size in 1, 2, 6:
        loader = en.data.Loader(data, size, shuffle=False, accumulation_steps=6 // size)
        [record] = en.training.Trainer(model, en.optim.SGD(model.parameters(), lr=0), loader, loss=loss).fit(
            1
        )
        assert [record["loss"], record["grad_norm"], record["target_tokens"]] == pytest.approx(
            [whole.item(), norm, 6], 1e-5
        )
        assert en.evaluation.evaluate(model, loader, loss=loss)["loss"] == pytest.approx(whole.item(), 1e-5)


def test_flags_that_do_not_suit_a_model_are_refused(tiny, cli):
    rows = [{"text": word, "label": i / 7} for i, word in enumerate(WORDS)]
    train("regression", str(write_rows("numbers.jsonl", rows)))
    for model, flag, message in (
        ("run", "--probabilities", "predicts a number"),
        (tiny, "--probabilities", "not for a language model"),
    ):
        assert (
            message in cli("predict", model, "--data", "numbers.jsonl", "-o", "out.csv", flag, status=2).err
        )
    for flags, message in (
        (["-o", "a.csv"], ".npy"),
        (["--dtype", "fp8"], "float32"),
        (["--prompt-name", "x"], "no prompt named"),
    ):
        assert message in cli("embed", "base", "--data", "numbers.jsonl", "-o", "a.npy", *flags, status=2).err
    assert "no class 'eel'" in refusal(
        "classification",
        "search.jsonl",
        "data.input_column=anchor",
        "data.output_column=positive",
        "training.class_weights={eel: 2}",
    )


def test_a_merge_keeps_the_pooling_and_the_prompts(cli):
    give_modules(pooling_mode=["cls"], prompts={"query": "red "})
    shutil.copytree("base", "twin")
    for _ in range(2):
        assert "dense layers are not merged" in cli("merge", "base", "twin", "-o", "merged", "--force").err
    assert_close(*(en.load_model(name).encode(["a cat"], "query") for name in ("merged", "base")))


@pytest.mark.parametrize("spoilt", ["#REF!", "about 2", "inf"])
def test_a_spoilt_score_is_an_error_and_not_another_task(spoilt, cli):
    Path("scored.csv").write_text(f"sentence1,sentence2,score\ncat,dog,1\nred,cat,{spoilt}\ndog,red,3\n")
    assert "line 3" in cli("eval", "base", "--data", "scored.csv", status=2).err
