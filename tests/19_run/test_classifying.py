import json
import re
from pathlib import Path

import numpy as np
import pandas
import pytest

import entrenar as en
from encoders import save_encoder
from entrenar.data.batches import TokenBatch
from entrenar.models.loading import ARCHITECTURES
from families import ENCODERS
from support import WORDS, tiny_tokenizer


@pytest.fixture
def frame(tmp_path, monkeypatch):
    """Generated texts, each about one animal."""
    monkeypatch.chdir(tmp_path)
    save_encoder("bert", "base")
    rng = np.random.default_rng(0)
    animals = rng.choice(["cat", "dog", "<b>bird"], 90)
    texts = [
        " ".join([*rng.choice(WORDS[6:], rng.integers(1, 3)), *[animal[-4:].strip(">")] * 4])
        for animal in animals
    ]
    frame = pandas.DataFrame(
        {"Text": texts, "animal": animals, "legs": np.where(animals == "<b>bird", 200.5, 400)}
    )
    frame.to_csv("rows.csv", index=False)
    return frame


def train(*settings, **options):
    manifest = {
        "model": {"source": "base"}, "optimizer": {"lr": 5e-3}, "scheduler": {"name": "linear"}, "output": {"dir": "run"},
        "training": {"epochs": 16, "gradient": {"clip_norm": 1}},
        "data": {"source": "rows.csv", "output_column": "animal", "split": {"val": 0.2}},
    }  # fmt: skip
    return en.train(manifest, settings, force=True, **options)


@pytest.mark.parametrize(
    "kind, settings", [("bert", []), ("roberta", []), ("distilbert", ["lora={use_dora: true}"])]
)
def test_from_a_csv_file_to_predictions(kind, settings, frame, cli):
    save_encoder(kind, kind)
    run = train(f"model.source={kind}", *settings)
    frame[["Text"]].to_csv("new.csv", index=False)
    cli("export", "run", "-o", "merged")
    for model in "run", "merged":
        cli("predict", model, "--data", "new.csv", "-o", "out.csv", "--force")
        assert pandas.read_csv("out.csv").prediction.tolist() == frame.animal.tolist()
    assert json.loads(cli("eval", "run", "--data", "rows.csv", "--json").out)["f1"] == 1

    counts, page = run.summary["confusion"]["counts"], Path("run/report.html").read_text("utf-8")
    assert [row[:2] for row in counts] == [[0, 0], [1, 1], [2, 2]] and sum(row[2] for row in counts) == 18
    assert "<b>" not in page and re.search(rf'title="cat as cat: {counts[1][2]}"', page)


@pytest.mark.parametrize("settings", [[], ["lora={}"]])
def test_regression_is_in_the_targets_units(settings, frame, cli):
    run = train("data={train: rows.csv, val: rows.csv, input_column: text, output_column: legs}", *settings)
    scores, final = json.loads(cli("eval", "run", "--data", "rows.csv", "--json").out), run.summary["final"]
    assert (scores["loss"], scores["mae"]) == pytest.approx((final["val_loss"], final["val_mae"]), rel=1e-3)
    assert run.summary["task"] == "regression" and run.summary["final"]["val_r2"] > 0.8
    assert np.abs(en.load_model(run).predict("rows.csv") - frame.legs).mean() < 40
    run.path.rename("first")
    start, more = "lora.init_from=first" if settings else "model.source=first", "training.max_steps=1"
    assert train("data.input_column=text", "data.output_column=legs", start, more).steps[0]["loss"] < 0.3


def test_a_head_is_kept_if_it_knows_the_classes(frame, capsys):
    train().path.rename("first")
    frame.assign(animal=frame.animal.map({"<b>bird": 0, "cat": 1, "dog": 2})).to_csv(
        "numbered.csv", index=False
    )
    for rows in "rows.csv", "numbered.csv":
        assert (
            train("model.source=first", f"data.source={rows}", "training.max_steps=1").steps[0]["loss"] < 0.1
        )
    frame.replace("cat", "cow").to_csv("rows.csv", index=False)
    assert (
        "cow" in en.load_model(train("model.source=first", "training.max_steps=1")).features.target.vocabulary
    )
    assert "gets a new one" in capsys.readouterr().err


def test_an_adapter_can_be_trained_further(frame):
    train("lora={}").path.rename("first")
    assert train("lora.init_from=first", "training.max_steps=1").steps[0]["loss"] < 0.2


def test_merging_a_classifiers_adapter_is_refused(frame, cli):
    train("lora={}", "training.max_steps=1")
    assert "a classifier's adapter" in cli("merge", "run", "run", "-o", "out", status=2).err


def test_dropout_does_not_depend_on_micro_batches(frame):
    losses = []
    for budget in 1, 1024:
        small = en.training.Callback()
        small.on_start = lambda trainer, budget=budget: setattr(trainer.loader, "token_budget", budget)
        losses.append(train("training.max_steps=3", callbacks=[small]).history.loss)
    np.testing.assert_allclose(*losses, rtol=1e-4)


def test_a_long_text_keeps_its_closing_token(frame, capsys):
    model = en.load_model(train("data.max_length=4", "training.max_steps=1"))
    table = en.data.tables.Table(en.data.reading.read_rows("rows.csv"), "rows")
    assert {(len(ids), ids[-1]) for ids in model.features.dataset([table]).ids} == {
        (4, model.tokenizer.eos_id)
    }
    assert "texts were cut at 4 tokens" in capsys.readouterr().err


@pytest.mark.parametrize("settings", [[], ["distillation.top_k=2"], ["distillation.layers={loss: mse}"]])
def test_a_classifier_learns_from_its_teacher_alone(settings, frame, tmp_path, monkeypatch):
    monkeypatch.setattr(en.kernels, "cache_folder", lambda: tmp_path / "cache/kernels")
    train().path.rename("teacher")
    save_encoder("distilbert", "small", dim=24, n_layers=1)
    frame.assign(animal=np.roll(frame.animal, 1)).to_csv("rows.csv", index=False)  # labels that teach nothing
    run = train(
        "model.source=small", "distillation={teacher: teacher, alpha: 1}", "optimizer.lr=0.015", *settings
    )
    assert en.load_model(run).predict("rows.csv") == frame.animal.tolist()


@pytest.mark.parametrize(
    "setting, message",
    [
        ("data.output_column=null", "name its text in data.input_column"),
        ("model.task=causal_lm", "needs a language model"),
        ("data.max_length=331", "at most 330"),
        ("output.gguf=q8_0", "is for language models"),
        ("distillation.teacher=base", "has no classifier yet"),
    ],
)
def test_what_does_not_suit_an_encoder(setting, message, frame):
    with pytest.raises(en.InputError, match=message):
        train(setting)


def test_a_new_head_forgets_the_old_ones_units():
    config = ENCODERS["bert"] | {"entrenar": {"target_scale": 50.0}}
    model = ARCHITECTURES["bert"](config).with_head([0, 1]).eval()
    model.tokenizer = tiny_tokenizer(None)
    loss, _ = model.loss(TokenBatch.whole([[1, 2, 3]], np.array([1]), np.arange(1)))
    assert loss.item() == pytest.approx(np.log(2), abs=0.1)
    for classes in ["only"], ["a", "b", "a"]:
        with pytest.raises(en.InputError, match="two or more different"):
            model.with_head(classes)
    with pytest.raises(en.InputError, match="list of dictionaries"):
        model.predict(["a bare text"])
