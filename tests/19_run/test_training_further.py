"""Each way of training a finished run further works, or says what to write."""

import shlex
from pathlib import Path

import pytest

import entrenar as en
from entrenar import InputError
from support import write_rows

TABLE = [
    "model={architecture: {type: sequential}}",
    "lora=null",
    "data={train: table.jsonl, column_types: {x: numeric}}",
]
QLORA = ["lora.quantize_base=true", "lora.quant_type=nf4"]


@pytest.fixture(autouse=True)
def no_report(monkeypatch):
    monkeypatch.setattr("entrenar.run.saving.write_report", lambda run: None)


def losses(run):
    return [step["loss"] for step in run.steps]


@pytest.mark.parametrize(
    "settings",
    [[], QLORA, ["lora=null", "scheduler.name=cosine", "training.checkpoint={}"], TABLE],
    ids=["no checkpoint", "qlora", "schedule", "table"],
)
def test_the_flags_in_a_refusal_train_the_result_further(settings, job, cli):
    write_rows("table.jsonl", [{"x": i % 2 + i / 100, "label": "ab"[i % 2]} for i in range(16)])
    first = en.train(job, [*settings, "data.loader.batch_size=16", "training.epochs=3"])
    longer = [f"--set={setting}" for setting in (*settings, "data.loader.batch_size=16", "training.epochs=4")]
    refusal = cli("train", job, *longer, "--resume", status=2).err
    cli("train", job, *longer, *shlex.split(refusal.partition("in place of --resume:")[2]))
    assert len(further := losses(en.Run("run-2"))) == 4 and further[0] < losses(first)[-1]


@pytest.mark.parametrize(
    "settings", [["lora.target_modules=[q_proj, lm_head]"], QLORA], ids=["lora", "qlora"]
)
def test_a_run_as_the_source_is_its_base_with_init_from(settings, job):
    en.train(job, settings)
    long_way = en.train(job, [*settings, "lora.init_from=run", "output.dir=long"])
    short_way = en.train(job, [*settings, "model.source=run", "output.dir=short"])
    assert losses(short_way) == losses(long_way) != losses(en.Run("run"))
    for name in "adapter_model.safetensors", "adapter_config.json":
        assert Path("short/adapter", name).read_bytes() == Path("long/adapter", name).read_bytes()


def test_such_a_run_resumes_from_its_own_manifest(job):
    en.train(job, ["lora.target_modules=[q_proj]"])
    en.train(job, ["model.source=run", "lora={}", "output.dir=more", "training.checkpoint={}"])
    assert len(en.train("more/manifest.yaml", ["training.epochs=2"], resume=True).steps) == 6


def test_what_cannot_go_with_an_adapter_as_the_source(job):
    en.train(job)
    for setting, message in {
        "lora=null": r"add `lora: \{\}`.*entrenar export",
        "lora.rank=5": "lora.rank is 5, and the adapter's is 3",
        "lora.target_modules=[q_proj]": "other layers than the adapter has",
        "lora.init_from=run": "is an adapter, and so is lora.init_from",
    }.items():
        with pytest.raises(InputError, match=message):
            en.train(job, ["model.source=run", "output.dir=more", setting])
    with pytest.raises(InputError, match="which it reads"):
        en.train(job, ["model.source=run"], force=True)
