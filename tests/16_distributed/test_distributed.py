"""Real MPI ranks give what one process gives. The cases that run inside a launch are in ranks.py."""

import json
import signal
import subprocess
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

import entrenar as en
from encoders import SEARCH, save_encoder
from entrenar.base.traces import merged, read_traces
from entrenar.distributed.launching import launch
from entrenar.formats.safetensors import Safetensors, values_of
from entrenar.models.loading import ARCHITECTURES
from entrenar.training import Callback
from families import DECODERS
from resuming import BUSY, flags, outcome, stopped
from support import assert_close, chats, command, tiny_model, tiny_tokenizer, write_rows

STRATEGIES = ["ddp", "deepspeed", "fsdp"]
ALONE = "data.loader.batch_size=6"  # three ranks of two rows
# Adam turns a gradient that is only rounding into a whole step, unless eps is larger than that.
CALM = "optimizer.eps=1e-4"
TABLE = "model={architecture: {type: sequential, layers: [9, 5]}}; lora=null; data={source: rows.csv, output_column: kind}"
# Of 13 rows, an epoch's last step has one, so two ranks get none.
CASES = {
    "lora": f"""{CALM}; lora.dropout=0.2; training.epochs=2; training.gradient.clip_norm=0.3; scheduler.name=one_cycle;
        training.validation.metrics=[perplexity, accuracy]; data.test=val.jsonl""",
    "qlora": f"{CALM}; lora.quantize_base=true; lora.use_dora=true; lora.modules_to_save=lm_head; output.gguf=f16",
    "tied": """lora=null; optimizer={name: lamb, lr: 0.01, eps: 1e-4, param_groups: [{params: mlp, lr: 0.03, weight_decay: 0}]};
        model.freeze=layers.0.self_attn; training.gradient={accumulation_steps: 2, clip_value: 0.02}; training.epochs=2""",
    "long": """data={train: long.jsonl}; lora.target_modules=[embed_tokens, lm_head, v_proj];
        optimizer={name: sgd, lr: 0.3, momentum: 0.9, nesterov: true}; training.gradient.accumulation_steps=2; training.max_steps=2""",
    "gpt2": f"""model.source=gpt2; lora=null; optimizer={{name: rmsprop, lr: 1e-3, centered: true, momentum: 0.5}}; {CALM};
        training.curriculum=[{{data: [val.jsonl, train.jsonl], until_step: 2}}]; training.distributed.gradient_as_bucket_view=true""",
    "float16": "model.source=steep; optimizer={name: sgd, lr: 1e-4}; training={max_steps: 6, mixed_precision: {dtype: float16}}",
    "best": f"""{CALM}; optimizer.amsgrad=true; training.epochs=9; training.early_stopping={{patience: 1, mode: max}};
        training.checkpoint={{save_best: true, mode: max}}""",
    "taught": f"{CALM}; distillation={{teacher: other, layers: {{}}}}; training.distributed.gradient_as_bucket_view=true",
    "auto": "optimizer={name: sgd, lr: 0.01}; training.mixed_precision.dtype=auto; data.train=alike.jsonl; data.val=null",
    "cached": f"{CALM}; distillation={{teacher: other, top_k: 4}}",
    "aware": "optimizer={name: sgd, lr: 0.01}; quantize={bits: 8, qat: {observer: moving_average}}",
    "table": f"""{TABLE}; optimizer={{name: adagrad, lr: 0.05}}; {CALM};
        training.validation={{metrics: [auc, f1], cross_validation: {{folds: 2}}}}""",
    "classifier": f"""{CALM}; model.source=bert; lora=null; optimizer.lr=1e-3;
        data={{source: rows.csv, input_column: text, output_column: kind}}""",
    "search": f"""{CALM}; model={{source: bert, task: embedding}}; lora=null; optimizer.lr=1e-3;
        data={{train: search.jsonl, val: search.jsonl, loader: {{token_budget: 12}}}}""",
}
ROUNDED = {
    "float16": 2e-2,
    "auto": 2e-2,
    "aware": 2e-3,
}  # a last bit of float32 can move a coarser number by a whole step


@pytest.fixture
def files(job, monkeypatch):
    monkeypatch.setattr("entrenar.run.saving.write_report", lambda run: None)
    monkeypatch.setattr(en.kernels, "cache_folder", lambda: job.parent / "cache/kernels")
    write_rows("train.jsonl", chats(13))
    rng = np.random.default_rng(0)
    write_rows(
        "long.jsonl", [{"input_ids": rng.integers(300, size=n).tolist()} for n in [390, 9, 300, 350] * 3]
    )
    write_rows(
        "alike.jsonl",
        [{"input_ids": [*range(20), *rng.integers(300, size=n).tolist()]} for n in range(2, 15)],
    )
    lines = (
        f"{i * 7 % 31 / 4},{['red cat', 'dog', 'blue bird sings'][i % 3]},{'ab'[i % 4 == 0]}"
        for i in range(28)
    )
    Path("rows.csv").write_text("\n".join(["x,text,kind", *lines]))
    en.export.save_model(tiny_model(1, hidden_size=24), "other")
    (
        steep := tiny_model()
    ).model.norm.weight.data *= 20  # its gradients overflow until the loss scale has fallen
    en.export.save_model(steep, "steep")
    save_encoder("bert", "bert")
    write_rows("search.jsonl", SEARCH[:13])
    (gpt2 := ARCHITECTURES["gpt2"](DECODERS["gpt2"])).tokenizer = tiny_tokenizer()
    en.export.save_model(gpt2, "gpt2")


def weights_of(folder):
    [path] = [*Path(folder).glob("adapter/*.safetensors"), *Path(folder).glob("model/*.safetensors")]
    return {name: values_of(tensor) for name, tensor in Safetensors(path).items()}


def assert_same_run(folder, alone, share=2e-4):
    ours, theirs = en.Run(folder), en.Run(alone)
    assert len(ours.records) == len(theirs.records), folder
    for record, wanted in zip(
        [*ours.records, ours.summary["final"]], [*theirs.records, theirs.summary["final"]]
    ):
        near = {
            key: pytest.approx(x, share, nan_ok=True) for key, x in wanted.items() if isinstance(x, float)
        }
        assert record | {"seconds": 0} == wanted | near | {"seconds": 0}, folder
    assert ours.summary["stop_reason"] == theirs.summary["stop_reason"]
    ours, theirs = weights_of(folder), weights_of(alone)
    assert list(ours) == list(theirs)
    assert_close(*(np.concatenate([x.ravel() for x in found.values()]) for found in (ours, theirs)), share)


@pytest.mark.usefixtures("files")
def test_three_ranks_give_what_one_process_does(job):
    cases = {name: [setting.strip() for setting in text.split(";")] for name, text in CASES.items()}
    launch(3, "ranks:main", "each_case", cases)
    for name, settings in cases.items():
        en.train(job, [*(s for s in settings if "distributed" not in s), ALONE, f"output.dir={name}"])
        for strategy in STRATEGIES:
            assert_same_run(f"{name}-{strategy}", name, ROUNDED.get(name, 2e-4))
    assert {step.get("skipped") for step in en.Run("float16").steps} == {None, "gradient overflow"}
    assert en.Run("best").summary["stop_reason"] == "early_stopping"
    for strategy in STRATEGIES:
        assert_same = pytest.approx(en.Run("table/folds/fold-2").summary["final"], rel=2e-4)
        assert en.Run(f"table-{strategy}/folds/fold-2").summary["final"] == assert_same
        assert_causal(f"long-{strategy}")
    Path("budgets.toml").write_text(
        '[lamport_clock]\n[[assertion]]\nname = "even"\ntype = "anti_pattern"\npattern = "GodProcess"\nthreshold = 0.33'
    )
    for strategy in STRATEGIES:  # one of three must hold a third
        checks = en.efficiency.check(f"long-{strategy}", "budgets.toml").checks
        assert [outcome.status for outcome in checks] == ["failed", "passed"], checks


def assert_causal(folder):
    """Whatever any rank did before a collective comes before that collective's end on every rank."""
    traces = read_traces(folder)
    assert [trace.process for trace in traces] == ["rank-0", "rank-1", "rank-2"]
    place = {entry: i for i, entry in enumerate(merged(traces))}
    meetings = [[span for span in trace.steps()[2] if span.kind == "communication"] for trace in traces]
    assert len({tuple(span.name for span in spans) for spans in meetings}) == 1 and len(meetings[0]) > 9
    for ends in zip(*meetings):
        before = [place[t.process, s] for t, end in zip(traces, ends) for s in t.spans if s.end <= end.start]
        assert max(before) < min(place[trace.process, end] for trace, end in zip(traces, ends))


@pytest.mark.usefixtures("files")
def test_ranks_stop_resume_fail_and_shard(job):
    busy = [s for s in BUSY if "float16" not in s] + [CALM, "optimizer.lr=0.01"]
    en.train(job, [*busy, ALONE, "output.dir=alone"])
    stopped(job, [*busy, ALONE, "output.dir=begun-alone"], 4)
    launch(3, "ranks:main", "everything_else", busy)
    en.train(job, [*busy, "data.loader.batch_size=2", "output.dir=ended-alone"], resume=True)
    for folder in "begun-alone", "ended-alone", *(f"other-{strategy}" for strategy in STRATEGIES):
        assert_same_run(folder, "alone")
    assert not list(Path("ended-alone").glob("trace.rank*"))
    for strategy in STRATEGIES:
        assert outcome(f"same-{strategy}") == outcome(f"unbroken-{strategy}")

    held = [json.loads(Path(f"held-{rank}.json").read_text()) for rank in range(3)]
    whole = 4 * en.Run("held-ddp-true").summary["parameters"]
    for strategy, copies in {
        "ddp": [1, 1, 2],
        "deepspeed": [1, 1 / 3, 2 / 3],
        "fsdp": [1 / 3, 1 / 3, 2 / 3],
    }.items():
        for rank in held:
            found = rank[f"{strategy}-true"]
            assert [found[part] / whole for part in ("weights", "gradients", "moments")] == pytest.approx(
                copies, 0.05
            )
            assert found["layers present"] <= 2
            assert all(found["views"]) and not any(rank[f"{strategy}-false"]["views"])


def started(job, *settings):
    """The command, once its ranks have taken some steps, and all the processes under it."""
    arguments = command("train", job, *flags(settings))
    process = subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True)
    while not any(Path("run/checkpoints").glob("step-*")):
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.02)
    return process, psutil.Process(process.pid).children(recursive=True)


def assert_gone(processes):
    alive = psutil.wait_procs(processes, timeout=60)[1]
    assert [process for process in alive if process.status() != psutil.STATUS_ZOMBIE] == []


LONG = [
    CALM,
    "optimizer.lr=1e-4",
    "training.max_steps=100000",
    "training.checkpoint={save_every: 3, keep_last: 2}",
]
TWO = ["training.distributed={strategy: fsdp, world_size: 2}", "data.loader.batch_size=3"]


def test_when_a_rank_dies_all_end_and_another_number_resumes(job):
    process, family = started(job, *LONG, *TWO)
    assert len(family) == 3 and not any(member.net_connections("inet") for member in family)
    next(member for member in family if member.environ().get("PMI_RANK") == "1").kill()
    assert "A rank died" in process.communicate(timeout=60)[1] and process.returncode == 1
    assert_gone(family)
    steps = f"training.max_steps={len(en.Run('run').steps) + 2}"
    manifest = json.loads(job.read_text())
    run = en.train(manifest, [*LONG, steps, *TWO, "training.distributed={world_size: 3}"], resume=True)
    assert [rank["threads"] for rank in run.summary["distributed"]["ranks"]] == [
        max(1, en.get_num_threads() // 3)
    ] * 3
    assert_same_run("run", en.train(job, [*LONG, steps, ALONE, "output.dir=alone"]).path)


@pytest.mark.parametrize("name, status", [("SIGINT", 130), ("SIGKILL", -9)])
def test_a_signal_to_the_command_reaches_the_ranks(name, status, job):
    process, family = started(job, *LONG, *TWO)
    process.send_signal(getattr(signal, name))
    assert "Traceback" not in process.communicate(timeout=60)[1] and process.returncode == status
    assert_gone(family)
    run = en.Run("run")
    assert run.status == {"SIGINT": "interrupted", "SIGKILL": "dead"}[name]
    assert name == "SIGKILL" or (run.path / f"checkpoints/step-{len(run.steps)}").exists()


def test_refusals_and_a_world_of_one(job, cli, monkeypatch):
    assert (
        "needs a world_size" in cli("train", job, "--set", "training.distributed.strategy=ddp", status=2).err
    )
    with pytest.raises(en.InputError, match="mpiexec -n 2"):
        en.train(job, TWO, callbacks=[Callback()])
    assert "Steps: 2," in cli("train", job, "--dry-run", *flags(TWO)).out
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    assert "entrenar[mpi]" in cli("train", job, *flags(TWO), status=2).err
    monkeypatch.undo()
    monkeypatch.chdir(job.parent)
    one = en.train(job, ["training.distributed={strategy: fsdp, world_size: 1}"])
    assert outcome(one.path) == outcome(en.train(job, ["output.dir=plain"]).path)
