"""A new task is a class and a line in the registry, and a run's manifest is frozen."""

import numpy as np
import pytest

import entrenar as en
from entrenar import InputError
from entrenar.data.batches import digest
from entrenar.manifest import load_manifest
from entrenar.manifest.tasks import TASKS, TaskEntry
from entrenar.run.job import open_job
from entrenar.run.resolving import resolve
from entrenar.run.task import Task
from support import write_rows


class Counting(Task):
    """From nothing but the abstract methods: a language model on rows such as {"up_to": 5}."""

    def open(self, base):
        self.ends = []

    def read(self, rows, label_by):
        self.ends += (ends := [row.fields["up_to"] for row in rows])
        return np.zeros(len(ends)), digest(np.array(ends))

    def build(self, rows):
        examples = [{"input_ids": list(range(end + 1))} for end in self.ends]
        return en.load_model(self.m.model.source), en.data.TokenDataset(examples, None)

    def identify(self, rows):
        return [str(self.ends[row]) for row in rows]

    def show(self, row):
        return f"Counting up to {self.ends[row]}."


@pytest.fixture
def counting(job, monkeypatch):
    entry = TaskEntry(
        {"decoder": f"{__name__}:Counting"}, "a language model", ("loss", "accuracy"), ("accuracy",)
    )
    monkeypatch.setitem(TASKS, "counting", entry)
    write_rows("train.jsonl", [{"up_to": 3 + i % 5} for i in range(12)])
    write_rows("val.jsonl", [{"up_to": 4}])
    return [job, "--set", "model.task=counting", "--set", "training.checkpoint={}"]


def test_a_registered_task_validates_previews_trains_resumes_and_exports(counting, cli):
    cli("validate", *counting)
    assert "Counting up to 3." in cli("train", *counting, "--dry-run").out
    cli("train", *counting)
    assert "Resuming from" in cli("train", *counting, "--set", "training.epochs=4", "--resume").err
    run = en.Run("run")
    assert run.summary["task"] == "counting" and "val_accuracy" in run.summary["final"]
    assert len(run.steps) == 12 and run.validations[-1]["val_loss"] < run.validations[0]["val_loss"]
    cli("export", "run", "-o", "merged")
    assert "A model for counting is scored only" in cli("eval", "run", "--data", "val.jsonl", status=2).err


def test_a_registered_task_is_held_to_its_entry(counting, cli):
    assert (
        "f1 does not suit counting"
        in cli("validate", *counting, "--set", "training.validation.metrics=f1", status=2).err
    )
    table = [
        "--set",
        "model.source=null",
        "--set",
        "lora=null",
        "--set",
        "model.architecture.type=sequential",
    ]
    assert "counting needs a language model" in cli("validate", *counting, *table, status=2).err


def test_a_resolved_manifest_is_frozen_at_every_depth(job):
    first = resolve(job, ["monitoring.alerts=[{condition: stall}]"])
    before = first.to_yaml(defaults=True)
    opened = open_job(first).m
    assert first.to_yaml(defaults=True) == before and opened.model.task == "causal_lm"
    for m in first, opened:
        for section, name in (m, "seed"), (m.data.loader, "batch_size"), (m.monitoring.alerts[0], "patience"):
            with pytest.raises(AttributeError, match="frozen"):
                setattr(section, name, 1)


def test_so_are_its_lists_and_dictionaries(job):
    job.with_name("names.jinja").write_text("{{ names }}{% for m in messages %}{{ m.content }}{% endfor %}")
    first = resolve(
        job,
        [
            "data.chat_template=names.jinja",
            "data.chat_template_kwargs={names: [a]}",
            "monitoring.alerts=[{condition: stall}]",
        ],
    )
    for m in first, open_job(first).m:
        variables = m.data.chat_template_kwargs
        for change in (
            m.lora.target_modules.pop,
            m.monitoring.alerts.clear,
            variables.clear,
            variables["names"].pop,
        ):
            with pytest.raises(TypeError, match="frozen"):
                change()
        assert variables == {"names": ["a"]} and m.lora.target_modules == ["all-linear"]
        m.model_dump()["lora"]["target_modules"].append("a dump is the caller's own")


def test_a_programs_manifest_can_be_edited_before_and_after_a_run(job):
    m = load_manifest(job)
    m.training.max_steps = 1
    before = m.to_yaml(defaults=True)
    assert "max_steps: 1" in m.to_yaml()
    assert len(en.train(m).steps) == 1 and m.to_yaml(defaults=True) == before
    m.training.max_steps = 2
    assert len(en.train(m, force=True).steps) == 2


def test_zero_stages_name_the_strategies(job):
    for name, strategy in ("zero2", "deepspeed"), ("ZeRO3", "fsdp"):
        assert (
            load_manifest(job, [f"training.distributed.strategy={name}"]).training.distributed.strategy
            == strategy
        )


class Doubled(en.training.Objective):
    def compute_loss(self, model, batch):
        total, count = model.loss(batch)
        return 2 * total, count


def test_a_programs_objective_is_trained_on_and_scores_the_held_out_rows(job):
    settings = ["optimizer.lr=0", "data.test=val.jsonl"]
    plain = en.train(job, settings).summary["final"]
    doubled = en.train(job, settings, objective=Doubled(), force=True).summary["final"]
    assert doubled == pytest.approx({name: 2 * plain[name] for name in ("loss", "val_loss", "test_loss")})
    for setting, message in [
        ("distillation.teacher=run", "objective itself"),
        ("training.distributed.world_size=2", "mpiexec"),
    ]:
        with pytest.raises(InputError, match=message):
            en.train(job, [setting, "output.dir=other"], objective=Doubled())
