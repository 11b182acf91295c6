import itertools
import json
from pathlib import Path
from types import SimpleNamespace

import jsonschema
import numpy as np
import pytest
import yaml

import entrenar as en
from entrenar import InputError
from entrenar.manifest import load_manifest
from entrenar.manifest.reference import json_schema, reference
from entrenar.manifest.templates import TEMPLATES, template
from entrenar.training import tuner
from support import ROOT, write_rows

FAULTY = """\
model: {source: some/model, device: tpu}
data:
  train: a.jsonl
  max_lenght: 512
optimizer:
  lr: fast
  momentum: 0.9
training:
  epochs: 2
  max_steps: 10
  epochs: 3
  distributed: {strategy: ring}
batch_size: 4
"""


def test_validate_lists_every_fault_with_its_line(tmp_path, cli):
    (tmp_path / "m.yaml").write_text(FAULTY)
    expected = [
        "line 1: model.device: 'tpu' should be auto, cpu, cuda or cuda:N",
        "line 4: data.max_lenght: is not a key. Did you mean 'max_length'?",
        "line 6: optimizer.lr: 'fast' should be a valid number",
        "line 7: optimizer.momentum: belongs to sgd or rmsprop",
        "line 10: training.max_steps: cannot go with epochs",
        "line 11: training.epochs: is given twice, first on line 9",
        "line 12: training.distributed.strategy: 'ring' is not supported",
        "line 13: batch_size: is not a key here. Did you mean 'data.loader.batch_size'?",
    ]
    for command in "validate", "train":
        lines = cli(command, tmp_path / "m.yaml", status=2).err.splitlines()
        assert len(lines) == len(expected) and all(part in line for part, line in zip(expected, lines))


BOMB = "a0: &a0 [x, x, x, x, x]\n" + "".join(f"a{i + 1}: &a{i + 1} [{f'*a{i}, ' * 9}]\n" for i in range(12))


@pytest.mark.parametrize(
    "text, message",
    [
        (BOMB, "over 10,000 values"),
        ("a: &a [*a]", "nested more than 20"),
        ("a: " + "[" * 5000, "nested more than 20"),
        ("#" * 200_000, "over the limit"),
        ("a: !!python/object/apply:print [1]", "is not allowed"),
        ("model:\n\tsource: x", "line 2.*not tabs"),
        ("", "is not a manifest"),
    ],
    ids=["aliases", "cycle", "deep", "long", "tag", "tabs", "empty"],
)
def test_yaml_past_the_limits(text, message, tmp_path):
    (tmp_path / "m.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        load_manifest(tmp_path / "m.yaml")


def test_numbers_names_and_a_round_trip(tmp_path):
    text = "entrenar: 1.0\nversion: 1.10\nmodel: {source: m}\ndata: {train: a.jsonl, max_length: 1e3}\n"
    (path := tmp_path / "m.yaml").write_text(
        text + "optimizer: {name: AdamW, lr: 1e-4, betas: [9e-1, 0.99]}\n"
    )
    m = load_manifest(path, ["optimizer.eps=1e-4"])
    assert (m.optimizer.lr, m.optimizer.eps, m.optimizer.betas[0], m.data.max_length) == (
        1e-4,
        1e-4,
        0.9,
        1000,
    )
    assert (m.optimizer.name, m.version) == ("adamw", "1.10")
    path.write_text(m.to_yaml())
    assert load_manifest(path) == m and "seed" not in m.to_yaml()


@pytest.mark.parametrize("name", TEMPLATES)
def test_templates_suit_both_validators(name, tmp_path, cli):
    cli("init", "--template", name, "-o", tmp_path / "m.yaml")
    assert "is valid" in cli("validate", tmp_path / "m.yaml").out
    jsonschema.validate(values := yaml.safe_load(template(name)), json_schema())
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(values | {"optimiser": {}}, json_schema())


def test_the_published_schema_and_reference_are_current():
    cells = json.loads((ROOT / "nbs/reference/00_manifest.ipynb").read_text("utf-8"))["cells"]
    [stored] = [
        "".join(output["data"]["text/markdown"]) for cell in cells for output in cell.get("outputs", [])
    ]
    assert stored.strip() == "\n".join(reference()).strip(), "Run: make notebooks NB=nbs/reference"
    published = json.loads((ROOT / "nbs/reference/manifest.schema.json").read_text())
    assert published == json_schema(), "Run: make notebooks NB=nbs/reference"


def test_paths_start_at_the_manifest_and_the_stored_one_repeats_the_run(job, monkeypatch):
    monkeypatch.chdir(job.parent.parent)
    run = en.train(job, ["optimizer.lr=null", "model.device=cpu"])
    stored = yaml.safe_load((job.parent / "run/manifest.yaml").read_text())
    assert (stored["seed"], stored["optimizer"]["lr"], stored["data"]["max_length"]) == (42, 2e-4, 400)
    again = en.train(run.path / "manifest.yaml", [f"output.dir={job.parent / 'again'}"])
    assert again.history.loss.equals(run.history.loss) and run.summary["device"] == "cpu"


def test_duration_ends_the_run_and_stretches_the_schedule(job, monkeypatch):
    ticks = itertools.count(0, 60)  # a clock on which each step takes a minute
    clock = SimpleNamespace(monotonic=lambda: next(ticks), perf_counter=itertools.count().__next__)
    monkeypatch.setattr("entrenar.training.loop.time", clock)
    run = en.train(job, ["training.duration=10m", "scheduler.name=linear"])
    assert run.summary["stop_reason"] == "duration"
    np.testing.assert_allclose(run.history.lr, 0.01 * (1 - np.arange(10) / 10))
    with pytest.raises(InputError, match="deterministic: cannot go with duration"):
        load_manifest(job, ["training.duration=10m", "training.deterministic=true"])


def test_benchmark_uses_and_remembers_the_fastest(job, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(tuner.kernels, "cache_folder", lambda: tmp_path)
    real = tuner._seconds
    monkeypatch.setattr(
        tuner, "_seconds", lambda c, *rest: (real(c, *rest) > 0) * (3 - 2 * c.blas - (c.width == 64))
    )
    plain = en.train(job).history.loss
    for announced in True, False:
        run = en.train(job, ["training.benchmark=true"], force=True)
        assert run.summary["kernels"]["blas"] and ("Timing" in capsys.readouterr().err) == announced
    np.testing.assert_allclose(run.history.loss, plain, rtol=1e-4)
    run = en.train(job, ["training.benchmark=true", "training.deterministic=true"], force=True)
    assert run.summary["kernels"]["width"] == 64 and run.history.loss.equals(plain)


def test_curriculum_switches_and_mixes(job):
    for name, length in ("short", 2), ("long", 10):
        write_rows(f"{name}.jsonl", [{"input_ids": list(range(length))}] * 7)
    stages = "[{data: short.jsonl, until_step: 2}, {data: {short.jsonl: 3, long.jsonl: 1}, until_step: 4}, {data: long.jsonl}]"
    run = en.train(job, [f"training.curriculum={stages}", "data.train=null"])
    assert run.history.tokens.tolist() == [8, 8, 16, 16, 40, 40]


def test_an_untrained_end_token_gets_a_warning(job, tiny, capsys):
    model = en.load_model(tiny).requires_grad_()
    model.lm_head.weight.data[model.tokenizer.end_id] = 0
    en.export.save_model(model, "base")
    for settings, warned in ([], True), (["lora.modules_to_save=lm_head"], False):
        en.train(job, ["model.source=base", *settings], force=True)
        assert ("never learned <|im_end|>" in capsys.readouterr().err) == warned


def test_a_new_transformer_learns_plain_text(tmp_path):
    Path(book := tmp_path / "book.txt").write_text("the quick brown fox. " * 100)
    manifest = {
        "model": {"architecture": {"type": "transformer", "hidden_size": 32, "num_hidden_layers": 1}},
        "data": {"train": book, "max_length": 50}, "optimizer": {"lr": 0.01}, "training": {"max_steps": 80},
    }  # fmt: skip
    run = en.train(manifest | {"output": {"dir": tmp_path / "run"}})
    assert en.load_model(run).generate("the quick", 15) == " brown fox. the"
