"""Task scores from a user's side: in training, `eval`, `predict`, `chat`, exports, merges and sweeps."""

import contextlib
import io
import itertools
import json
import shutil
import signal
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest
import yaml

import entrenar as en
from entrenar.cli import predicting
from support import WORDS, chat, chats, command, write_rows

PAIRS = [chat(word, f"{after} here") for word, after in itertools.pairwise(WORDS[:9])]
CHECKS = """from pathlib import Path
Path("ran").touch()
def short(completions, **columns):
    return [float(len(turns[0]["content"]) < 12) for turns in completions]
"""
TUNING = {
    "data": {"train": "train.jsonl", "val": "val.jsonl", "loader": {"batch_size": 8}},
    "lora": {"rank": 8, "modules_to_save": "lm_head"},
    "optimizer": {"lr": 0.01},
    "training": {
        "max_steps": 60,
        "validation": {
            "every": 20,
            "metrics": ["exact_match", "accuracy", "checks.py:short"],
            "max_tokens": 8,
        },
    },
    "output": {"dir": "run", "gguf": "f16"},
}


@pytest.fixture(scope="module")
def project(tiny, tmp_path_factory):
    """A run that has learnt eight answers. It is scored on those, and on two that it cannot know."""
    with contextlib.chdir(folder := tmp_path_factory.mktemp("project")):
        write_rows("train.jsonl", PAIRS)
        write_rows("val.jsonl", [*PAIRS, chat("there <b>", "today"), chat("today", "there")])
        Path("checks.py").write_text(CHECKS)
        Path("train.yaml").write_text(yaml.safe_dump(TUNING | {"model": {"source": str(tiny)}}))
        en.train("train.yaml")
        Path("ran").unlink()
    return folder


@pytest.fixture
def tuned(project, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(project, tmp_path / "moved"))


def rows_in(path):
    return list(map(json.loads, Path(path).read_text().splitlines()))


def test_a_run_scores_itself_before_after_and_as_exported(tuned, cli):
    summary = en.Run("run").summary
    found, exported = summary["task_scores"], summary["exports"]["model.gguf"]["scores"]
    assert found["baseline"]["exact_match"] == 0 and found["in_training_data"] == 8
    assert (
        found["tuned"]["exact_match"]
        == summary["final"]["val_exact_match"]
        == exported["exported"]["exact_match"]
        == 0.8
    )
    assert (
        found["difference"]["exact_match_p_value"] == pytest.approx(2 / 2**8)
        and "val_short" in summary["final"]
    )
    for text in Path("run/report.html").read_text(), Path("run/README.md").read_text():
        assert (
            "the tuned model is better than the untuned one: 8 rows better, 0 worse" in text
            and "0.490 to 0.943" in text
        )
    shown = [
        cli(*words, "run").out for words in (["inspect"], ["monitor"], ["compare", "--metric", "accuracy"])
    ]
    for text in *shown, Path("run/report.html").read_text(), Path("run/README.md").read_text():
        assert "val_token_accuracy" in text and "val_accuracy" not in text
    assert (
        "val_accuracy" in summary["final"]
        and json.loads(cli("compare", "run", "--json").out)["quality"] == "val_exact_match"
    )


def test_the_card_can_be_published_and_spares_the_users_own(tuned, tiny):
    card = Path("run/adapter/README.md").read_text()
    assert (
        card == Path("run/README.md").read_text()
        and yaml.safe_load(card.split("---")[1])["library_name"] == "peft"
    )
    assert "train.jsonl  8 rows with hash" in card and "lr: 0.01" in card and str(tiny.parents[1]) not in card
    Path("run/README.md").write_text("Mine")
    en.train("train.yaml", ["training.max_steps=1", "description=```\n<script>"], force=True)
    assert (
        Path("run/README.md").read_text() == "Mine"
        and "````\n```\n<script>" in Path("run/adapter/README.md").read_text()
    )


@pytest.mark.parametrize("model", ["run", "run/adapter", "run/model.gguf"])
def test_eval_against_the_baseline(model, tuned, tiny, cli):
    flags = "--data", "val.jsonl", "--metrics", "exact_match,rouge_l", "--max-tokens", 8
    done = cli("eval", model, *flags, "--baseline", "--json", "-o", "rows.jsonl")
    found, alone = json.loads(done.out), json.loads(cli("eval", tiny, *flags, "--json").out)
    assert found["exact_match"] == found["difference"]["exact_match"] == 0.8 and found["baseline"] == alone
    assert (
        alone.keys() == found.keys() - {"baseline", "difference", "in_training_data"}
        and alone["cut_off"] == 10
    )
    assert "8 of the 10 rows scored are also in the run's training data, first val.jsonl, line 1" in done.err
    rows = rows_in("rows.jsonl")
    assert [row["exact_match"] for row in rows] == [1] * 8 + [0] * 2 and all(
        row["baseline_cut_off"] for row in rows
    )
    assert rows[0]["prediction"] == "green here" and rows[0]["messages"] == PAIRS[0]["messages"]


def test_eval_as_text_shows_rows_that_changed(tuned, tiny, cli):
    text = cli("eval", "run", "--data", "val.jsonl", "--baseline").out
    assert "Got better: val.jsonl, line 1" in text and "+0.800" in text and "perplexity" in text
    done = cli(
        "eval",
        tiny,
        "--data",
        "val.jsonl",
        "--metrics",
        "exact_match",
        "--max-tokens",
        8,
        "--baseline-model",
        "run",
    )
    assert (
        "is worse than the baseline one" in done.out
        and "Got worse" in done.out
        and "10 of the answers were cut off" in done.err
    )


def test_a_file_runs_only_when_the_command_names_it(tuned, cli):
    assert "pass --metrics checks.py:short" in cli("eval", "run", "--data", "val.jsonl", "--baseline").err
    for words in (
        "export run -o out.gguf", "predict run --data val.jsonl -o out.csv", "compare run", "inspect run", "generate run red",
        "merge run run/adapter -o both --data val.jsonl", "validate train.yaml",
        "train train.yaml --set model.source=run --set training={} --set output.dir=next",
    ):  # fmt: skip
        cli(*words.split())
    assert not Path("ran").exists()
    assert (
        "short" in cli("eval", "run", "--data", "val.jsonl", "--metrics", "checks.py:short").out
        and Path("ran").exists()
    )


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--baseline", "has no baseline. Name one with --baseline-model"),
        ("-o rows.csv", "Add --metrics"),
        ("--max-tokens 5", "--max-tokens needs a metric of answers"),
        ("--metrics exact_match -o val.jsonl --force", "would replace the input"),
        ("--metrics checks.py:long", "defines no 'long'"),
        ("--metrics gone.py:long", "names no Python file"),
        ("--metrics number", "val.jsonl, line 1: its answer 'green here' has no number"),
    ],
)
def test_eval_refuses(flags, message, tuned, tiny, cli):
    assert message in cli("eval", tiny, "--data", "val.jsonl", *flags.split(), status=2).err


def test_only_the_training_share_of_a_split_file_counts_as_trained_on(job, cli):
    write_rows("all.jsonl", [chat(f"{a} {b}", b) for a in WORDS[:4] for b in WORDS[:5]])
    run = en.train(job, ["data={source: all.jsonl, split: {val: 0.25}}", "lora=null", "training.max_steps=1"])
    found = json.loads(cli("eval", run.path, "--data", "all.jsonl", "--baseline", "--json").out)
    assert (
        found["in_training_data"] == 15
        and found["difference"]["loss"] == found["loss"] - found["baseline"]["loss"] != 0
    )


def test_the_best_checkpoint_and_early_stopping_follow_a_function(tuned):
    Path("checks.py").write_text(CHECKS.replace("< 12", "> 12"))
    watching = [
        "training.checkpoint={save_best: true, metric: short}",
        "training.early_stopping={metric: short, patience: 30}",
    ]
    run = en.train("train.yaml", [*watching, "training.validation.every=1", "output.gguf=null"], force=True)
    scores = [record["val_short"] for record in run.validations]
    assert run.summary["stop_reason"] == "early_stopping" and run.summary["best"]["step"] == 1 + np.argmax(
        scores
    )
    assert run.summary["task_scores"]["tuned"]["short"] == max(scores) > scores[-1]


def test_a_faulty_function_stops_a_run_before_it_trains(tuned, cli):
    Path("checks.py").write_text(CHECKS.replace("turns[0]", "turns[1]"))
    said = cli("train", "train.yaml", "--set", "output.dir=other", status=2).err
    assert "short raised IndexError" in said and "val.jsonl, line 1" in said and not Path("other").exists()


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_ranks_share_the_answering(strategy, tuned):
    shared = ["data.loader.batch_size=4", f"training.distributed={{world_size: 2, strategy: {strategy}}}"]
    two = en.train("train.yaml", [*shared, "output={dir: two}"])
    assert two.validations[-1]["val_exact_match"] == two.summary["task_scores"]["tuned"]["exact_match"] == 0.8


def test_an_export_shows_what_rounding_did_to_the_answers(tuned, cli):
    flags = "--type", "int4", "--json", "--metrics", "rouge_l"
    found = json.loads(cli("export", "run", "-o", "small", *flags).out)["scores"]
    measured = json.loads(cli("eval", "small", "--data", "val.jsonl", "--max-tokens", 8, *flags[2:]).out)
    assert found["exported"]["rouge_l"] == measured["rouge_l"] and found["trained"]["rouge_l"] >= 0.8
    assert "exact_match  exported" in cli("export", "run", "-o", "run.gguf").out


def test_without_metrics_an_export_counts_the_answers_that_changed(tuned, tiny, cli):
    text = cli("quantize", tiny, "-o", "small", "--type", "int4", "--data", "val.jsonl").out
    answers = (
        en.load_model(each).generate([row["messages"][:1] for row in rows_in("val.jsonl")], 64)
        for each in (tiny, "small")
    )
    same = sum(a == b for a, b in zip(*answers))
    assert same < 10 and f"{same} of 10 whole answers are the same" in text and "token agreement" in text


def test_a_merge_is_searched_by_a_score(tuned, tiny, cli):
    flags = (
        "--method",
        "slerp",
        "-t",
        0,
        "--search",
        "--data",
        "val.jsonl",
        "--metrics",
        "exact_match",
        "--max-tokens",
        8,
    )
    found = json.loads(cli("merge", tiny, "run", "-o", "both", *flags, "--json").out)
    assert [each["val.jsonl"] for each in found["scores"]["exact_match"].values()] == [0, 0.8, 0.8] and found[
        "chosen"
    ]["t"] > 0.5
    assert "exact_match" in Path("both/README.md").read_text()


def test_predict_keeps_the_order_and_each_rows_own_answer(tuned, cli):
    Path("new.csv").write_text("id,prompt\n1,cat\n2,red\n3,cat\n4,blue\n")
    cli("predict", "run", "--data", "new.csv", "-o", "out.csv", "--stop", " here")
    assert Path("out.csv").read_text().split() == [
        "id,prompt,prediction",
        "1,cat,dog",
        "2,red,green",
        "3,cat,dog",
        "4,blue,cat",
    ]
    Path("fewer.csv").write_text("id,ask\n4,blue\n1,cat\n")
    for name, more in ("new", []), ("fewer", ["--input-column", "ask"]):
        cli(
            "predict",
            "run",
            "--data",
            f"{name}.csv",
            "-o",
            f"{name}.jsonl",
            "--temperature",
            9,
            "--seed",
            1,
            "--max-tokens",
            5,
            *more,
        )
    new, fewer = ([row["prediction"] for row in rows_in(f"{name}.jsonl")] for name in ("new", "fewer"))
    assert fewer == [new[3], new[0]] and len(set(new)) == 4


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_predict_loses_no_finished_row(number, tuned, tiny, cli, monkeypatch):
    write_rows("new.jsonl", chats(700))
    words = "predict", tiny, "--data", "new.jsonl", "--temperature", 1, "--seed", 0, "--max-tokens", 60
    process, journal = (
        subprocess.Popen(
            command(*words, "-o", "out.jsonl"),
            stderr=subprocess.DEVNULL,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        ),
        Path("out.jsonl.unfinished.jsonl"),
    )
    while process.poll() is None and not (journal.exists() and journal.read_text().count("\n") > 5):
        time.sleep(0.005)
    process.send_signal(number)
    assert process.wait() and not Path("out.jsonl").exists()
    kept, asked, answered = journal.read_text().count("\n") - 1, [], predicting.answered
    assert "from another model or other settings" in cli(*words[:-1], 59, "-o", "out.jsonl", status=2).err
    monkeypatch.setattr(
        predicting,
        "answered",
        lambda model, rows, **more: asked.append(len(rows)) or answered(model, rows, **more),
    )
    for name in "out.jsonl", "whole.jsonl":
        cli(*words, "-o", name)
    assert (
        asked == [700 - kept, 700] and rows_in("out.jsonl") == rows_in("whole.jsonl") and not journal.exists()
    )


def test_chat_remembers_the_conversation_until_it_is_cleared(tiny, cli, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("cat\n\ndog\n/clear\ndog\n/exit\nbird\n"))
    model, system = en.load_model(tiny), [{"role": "system", "content": "blue"}]
    first, alone = (model.generate([*system, *chat(text)["messages"]], 6) for text in ("cat", "dog"))
    second = model.generate([*system, *chat("cat", first, "dog")["messages"]], 6)
    said = cli("chat", tiny, "--system", "blue", "--max-tokens", 6).out
    assert second != alone and said == en.base.errors.printable(f"{first}\n{second}\n{alone}\n")


GRID = "--grid", "optimizer.lr=1e-3,1e-2", "--grid", "lora.target_modules=[q_proj,v_proj],all-linear"


def test_a_sweep_resumes_after_a_kill_and_shows_what_differs(job, cli):
    settings = "--set", "training={max_steps: 40, checkpoint: {save_every: 5}}"
    process = subprocess.Popen(command("sweep", job, *GRID, *settings), stderr=subprocess.DEVNULL)
    while process.poll() is None and len(list(Path().glob("run/*/checkpoints/step-5"))) < 2:
        time.sleep(0.005)
    process.kill()
    assert process.wait() and len(list(Path().glob("run/*/adapter"))) < 4
    done = cli("sweep", job, *GRID, *settings)
    assert "has finished already" in done.err and "optimizer.lr" in done.out and "0.001" in done.out
    found = json.loads(
        cli("sweep", job, *GRID[:2], GRID[3], *settings, "--set", "output.dir=whole", "--json").out
    )["runs"]
    assert [run["settings"] for run in found] == [
        {"lora.target_modules": modules, "optimizer.lr": lr}
        for lr in (1e-3, 1e-2)
        for modules in (["q_proj", "v_proj"], ["all-linear"])
    ]
    for whole in Path().glob("whole/*/adapter/*.safetensors"):
        assert whole.read_bytes() == Path("run", *whole.parts[1:]).read_bytes()


def test_a_sweep_goes_on_past_a_run_that_fails(job, cli):
    done = cli("sweep", job, "--grid", "optimizer.lr=1e30,1e-2", status=1)
    assert "1 of the runs failed: run/optimizer.lr=1e30" in done.err and "run/optimizer.lr=1e-2" in done.out


@pytest.mark.parametrize(
    ("grid", "message"),
    [
        ("optimizer.lr=1e-3,fast", "'fast'"),
        ("optimizer.lr", "write a key and values"),
        ("output.dir=a,b", "names the folders"),
    ],
)
def test_a_sweep_is_checked_whole_before_it_trains(grid, message, job, cli):
    assert message in cli("sweep", job, "--grid", grid, status=2).err and not Path("run").exists()


def test_rows_that_could_not_show_a_tool_call_get_a_warning(tuned, cli):
    assert "never calls scores 1" in cli("eval", "run", "--data", "val.jsonl", "--metrics", "tool_call").err


def test_an_export_is_scored_on_all_parts_of_a_sorted_file(tuned, cli):
    write_rows("sorted.jsonl", PAIRS * 25 + [chat("today", "there")] * 200)
    out = cli("export", "run", "-o", "a.gguf", "--data", "sorted.jsonl", "--json").out
    assert json.loads(out)["scores"]["trained"]["exact_match"] == 0.5
