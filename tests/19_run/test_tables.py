import csv
import json
from pathlib import Path

import numpy as np
import pandas
import pytest

import entrenar as en
from entrenar.data.splits import split


@pytest.fixture
def frame(tmp_path, monkeypatch):
    """A generated table whose price depends on a number, a category, a date and a word."""
    monkeypatch.chdir(tmp_path)
    rng, count = np.random.default_rng(0), 400
    size, colour, days, good = (
        rng.normal(50, 10, count),
        rng.choice(["red", "blue"], count),
        *rng.integers([[700], [2]], size=(2, count)),
    )
    frame = pandas.DataFrame({
        "id": range(count), "size": size, "colour": colour, "sold": (np.datetime64("2020-01-01") + days).astype(str),
        "note": [f"{['bad', 'good'][g]} item {i}" for i, g in enumerate(good)],
        "price": 1000 + size + 20 * (colour == "red") + days / 20 + 20 * good,
    })  # fmt: skip
    frame.loc[::50, "size"] = frame.loc[7::50, "colour"] = frame.loc[9::100, "price"] = None
    return frame


def train(source, target, *settings):
    data = {"source": source, "output_column": target, "split": {"val": 0.2, "test": 0.2}}
    manifest = {"model": {"architecture": {"type": "sequential"}}, "data": data, "training": {"epochs": 8}}
    return en.train(manifest | {"output": {"dir": "run"}}, settings)


@pytest.mark.parametrize("kind", ["csv", "parquet"])
def test_regression_from_file_to_predictions(kind, frame, cli, capsys):
    getattr(frame, f"to_{kind}")(f"rows.{kind}", index=False)
    run, said = train(f"rows.{kind}", "Price"), capsys.readouterr().err
    assert (
        "id (ignore), size (numeric), colour (categorical), sold (date), note (text), price (target)" in said
    )
    assert "left out 4 rows" in said and run.summary["final"]["test_r2"] > 0.9

    frame.drop(columns="price").iloc[:, ::-1].replace("blue", "BLUE").to_csv("new.csv", index=False)
    cli("predict", "run", "--data", "new.csv", "-o", f"out.{kind}")
    predicted = getattr(pandas, f"read_{kind}")(f"out.{kind}")
    scores = json.loads(cli("eval", "run", "--data", f"rows.{kind}", "--json").out)
    assert (predicted.prediction - frame.price).abs().mean() == pytest.approx(scores["mae"], rel=1e-4)
    assert predicted.note.tolist() == frame.note.tolist()


def test_preprocessing_is_fitted_on_training_rows_only(frame):
    frame.to_csv("train.csv", index=False)
    frame.assign(size=1e6, colour="green").to_csv("val.csv", index=False)
    train(None, "price", "data.train=train.csv", "data.val=val.csv", "data.split=null", "training.epochs=1")
    size, colour, *_ = en.load_model("run").features.inputs
    assert (
        size.mean == pytest.approx(frame.dropna(subset="price")["size"].mean())
        and "green" not in colour.vocabulary
    )


def test_cross_validation_reports_mean_and_spread(frame):
    frame.assign(price=np.where(frame.price > 1100, "dear", "cheap")).to_csv("rows.csv", index=False)
    settings = "training.validation={metrics: [f1, auc], cross_validation: {folds: 3, stratified: true}}"
    summary = train("rows.csv", "price", settings, "training.epochs=3").summary
    auc = summary["cross_validation"]["metrics"]["val_auc"]
    assert auc["values"] == [en.Run(f"run/folds/fold-{i}").summary["final"]["val_auc"] for i in (1, 2, 3)]
    assert auc["mean"] > 0.9 and auc["std"] == pytest.approx(np.std(auc["values"], ddof=1))
    assert {"test_f1", "test_auc", "test_loss"} < summary["final"].keys()


def test_stratified_parts_keep_the_proportions_and_share_no_row():
    classes = np.repeat([0, 1, 2], [80, 15, 5])
    parts = split(100, [0.2] * 5, 0, classes)
    assert all(np.bincount(classes[part]).tolist() == [16, 3, 1] for part in parts)
    assert sorted(np.concatenate(parts)) == list(range(100))


def test_text_stays_text_in_a_written_csv(frame, cli):
    frame.assign(note="=1+1", size=-2.5, colour=["@a", "b"] * 200).to_csv("rows.csv", index=False)
    train("rows.csv", "colour", "training.epochs=1")
    cli("predict", "run", "--data", "rows.csv", "-o", "out.csv")
    rows = list(csv.DictReader(Path("out.csv").read_text().splitlines()))
    assert (rows[0]["note"], rows[0]["size"]) == ("'=1+1", "-2.5")
    assert {row["prediction"] for row in rows} <= {"'@a", "b"}
    assert "--force" in cli("predict", "run", "--data", "rows.csv", "-o", "out.csv", status=2).err


def test_a_spreadsheets_row_of_totals_is_left_out(frame, capsys):
    Path("rows.csv").write_text(frame.to_csv(index=False) + f"Total,,,,,{frame.price.sum()}\n")
    assert en.load_model(train("rows.csv", "price", "training.epochs=1")).features.target.scale < 50
    assert "line 402: left out a row of totals" in capsys.readouterr().err


def test_a_word_among_numbers_is_named(frame):
    frame.astype(object).replace(frame["size"][3], "big").to_csv("rows.csv", index=False)
    with pytest.raises(en.InputError, match=r"rows\.csv, line 5: 'big' in column 'size' is not a number"):
        train("rows.csv", "price")
