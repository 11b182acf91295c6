"""What must hold for each way to learn from preferences, rewards or a teacher's view of the student's own answers."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import entrenar as en
from entrenar.models.blocks import Backbone
from entrenar.training.objectives.reference import Reference
from support import chats, disturb, pairs, tiny_model, write_rows

REWARDS = """import asyncio
def length(completions, **columns):
    return [len(str(each)) for each in completions]
def equal(prompts, **columns):
    return [1.0] * len(prompts)
def half(prompts, completions, flat, **columns):
    return [0 if same else len(each) for each, same in zip(completions, flat)]
async def as_for_trl(prompts, completions, completion_ids, chosen, trainer_state, log_metric, log_extra, **kwargs):
    await asyncio.sleep(0)
    log_metric("share_done", trainer_state.global_step / trainer_state.max_steps)
    log_extra("wanted", chosen)
    return [None if len(text) % 2 else len(ids) for text, ids in zip(completions, completion_ids)]
def broken(completions, **columns):
    return [1 / 0]
"""
GRPO = "grpo={rewards: rewards.py:length, num_generations: 3, max_tokens: 5, beta: 0.1, temperature: 0.8}"
METHODS = {name: [f"preference.method={name}"] for name in ("dpo", "orpo", "simpo", "kto")} | {
    "grpo": [GRPO],
    "on_policy": [
        "distillation={teacher: teacher, on_policy: 0.5, max_tokens: 5}",
        "data.train=chats.jsonl",
        "data.val=chats.jsonl",
    ],
}
LOGGED = dict.fromkeys(["dpo", "orpo", "simpo"], ("reward_accuracy", "reward_margin"))
LOGGED |= {
    "kto": ["reward_margin", "kl"],
    "grpo": ["reward", "reward_std", "completion_length", "kl"],
    "on_policy": [],
}
each_method = pytest.mark.parametrize("method", METHODS)


@pytest.fixture
def train(job, monkeypatch):
    (
        write_rows("train.jsonl", pairs(9)),
        write_rows("val.jsonl", pairs(3, seed=1)),
        write_rows("chats.jsonl", chats(9)),
    )
    Path("rewards.py").write_text(REWARDS)
    en.export.save_model(tiny_model(1), "teacher")
    monkeypatch.setattr("entrenar.run.saving.write_report", lambda run: None)

    def run(method, *settings, name="run", **options):
        usual = ["training.epochs=2", "optimizer.eps=1e-4", "optimizer.lr=0.003", f"output.dir={name}"]
        return en.train(job, [*usual, *METHODS.get(method, [method]), *settings], **options)

    return run


def assert_alike(one, other, method):
    for name in "loss", "grad_norm", "val_loss", *LOGGED[method]:
        np.testing.assert_allclose(one.history[name], other.history[name], rtol=2e-3, atol=2e-5, err_msg=name)


@each_method
def test_how_a_step_is_cut_makes_no_difference(train, method):
    cut = "data.loader={batch_size: 1, token_budget: 1}", "training.gradient.accumulation_steps=4"
    assert_alike(train(method), train(method, *cut, name="cut"), method)


@pytest.mark.parametrize(
    ("method", "strategy"), [*zip(METHODS, ["fsdp", "ddp", "ddp", "deepspeed", "fsdp", "ddp"])]
)
def test_two_ranks_are_one_process(train, method, strategy):
    """An epoch's last step has one row, so a rank may have none."""
    shared = "data.loader.batch_size=2", f"training.distributed={{world_size: 2, strategy: {strategy}}}"
    assert_alike(train(method), train(method, *shared, name="two"), method)


class Stop(en.training.Callback):
    def on_step(self, trainer, record):
        if trainer.step == 2:
            trainer.fail("Stopped.")


@each_method
@pytest.mark.parametrize(
    "settings", [["lora.dropout=0.1"], ["lora=null", "training.mixed_precision.dtype=int8"]]
)
def test_a_resumed_run_is_the_unbroken_one(train, method, settings):
    whole = train(method, *settings, name="whole")
    with pytest.raises(en.RunError, match="Stopped"):
        train(method, *settings, callbacks=[Stop()])
    resumed = train(method, *settings, resume=True)
    assert resumed.history.drop(columns="seconds").equals(whole.history.drop(columns="seconds"))
    ours, theirs = (
        [f.read_bytes() for name in ("*/*.safetensors", "compl*") for f in run.path.glob(name)]
        for run in (resumed, whole)
    )
    assert ours == theirs != []


@each_method
@pytest.mark.parametrize(
    "settings",
    [
        ["lora.quantize_base=true", "training.mixed_precision.dtype=auto", "output.gguf=f16"],
        [
            "lora.use_dora=true",
            "lora.modules_to_save=lm_head",
            "training.mixed_precision.dtype=bfloat16",
            "quantize.bits=8",
        ],
        [
            "training.mixed_precision={dtype: float16, loss_scale: 64}",
            "training.validation.cross_validation.folds=2",
        ],
    ],
)
def test_with_other_weights_and_arithmetic(train, method, settings, cli):
    run = train(
        method,
        "training.epochs=1",
        *settings,
        "data.test=chats.jsonl" if method == "on_policy" else "data.test=val.jsonl",
    )
    assert all(np.isfinite(step["loss"]) and step["grad_norm"] > 0 for step in run.steps)
    assert run.summary["final"]["test_loss"] == pytest.approx(run.summary["final"]["val_loss"])
    assert "of val.jsonl" in cli("export", "run", "-o", "out").out.replace("chats", "val")


@each_method
def test_a_dry_run_writes_nothing(train, job, method, cli):
    said = cli("train", job, "--dry-run", *(word for each in METHODS[method] for word in ("--set", each))).out
    assert "⟦" in said and "Expected time" in said and not Path("run").exists()


@each_method
def test_a_gpu_gives_the_cpus_losses(train, method, gpu):
    runs = [
        train(method, "training={max_steps: 2}", f"model.device={name}", name=name)
        for name in ("cpu", "cuda")
    ]
    np.testing.assert_allclose(*(run.history["grad_norm"] for run in runs), rtol=0.05)


@pytest.mark.parametrize("method", ["dpo", "orpo", "simpo", "kto", "grpo"])
def test_it_learns(train, method):
    score = "reward" if method == "grpo" else "reward_margin"
    run = train(method, "training={epochs: 8, checkpoint: {save_best: true, metric: %s}}" % score)  # noqa: UP031
    assert run.summary["final"][f"val_{score}"] == max(each[f"val_{score}"] for each in run.validations)
    assert run.history[score][-6:].mean() > run.history[score][:6].mean()


@pytest.mark.parametrize(("method", "texts"), [("dpo", 2 * 12), ("kto", 4 * 12)])
def test_the_reference_sees_each_text_once(train, method, texts, monkeypatch):
    seen, sums = [], Reference.sums
    monkeypatch.setattr(Reference, "sums", lambda self, batch: seen.extend(batch.rows) or sums(self, batch))
    with pytest.raises(en.RunError, match="Stopped"):
        train(method, callbacks=[Stop()])
    assert train(method, resume=True).steps[-1]["epoch"] == 2 and len(seen) == texts


def test_a_pairs_prompt_is_computed_once(train, monkeypatch):
    lengths, forward = [], Backbone.forward
    monkeypatch.setattr(
        Backbone,
        "forward",
        lambda self, ids, *rest, **more: lengths.append(len(ids)) or forward(self, ids, *rest, **more),
    )
    write_rows(
        "long.jsonl",
        [{"prompt": f"{word} cat " * 40, "chosen": "red", "rejected": "dog"} for word in ("red", "bird")],
    )
    [step] = train("simpo", "data={train: long.jsonl}", "training.epochs=1").steps
    assert sum(lengths) < 0.55 * step["tokens"]


@pytest.mark.parametrize("start", ["lora.init_from=adapter", "model.source=adapter"])
def test_the_reference_is_the_model_as_training_starts(train, tiny, start, cli):
    en.lora.save(disturb(en.lora.apply(en.load_model(tiny), rank=3, dropout=0.5)), "adapter")
    run = train("dpo", start)
    assert run.steps[0]["loss"] == pytest.approx(np.log(2), abs=1e-5)
    found = json.loads(cli("eval", "run", "--data", "val.jsonl", "--baseline", "--json").out)
    assert found["reward_margin"] == pytest.approx(run.summary["final"]["val_reward_margin"], abs=1e-4)
    assert abs(found["baseline"]["reward_margin"]) < 1e-5 and "perplexity" not in found


def test_a_models_own_dropout_is_off(train):
    en.export.save_model(tiny_model(attention_dropout=0.5), "dropping")
    assert train("dpo", "model.source=dropping", "lora=null").steps[0]["loss"] == pytest.approx(
        np.log(2), abs=1e-5
    )


def test_groups_of_equal_rewards_cost_no_backward_pass(train, monkeypatch):
    seen, logprobs = [], en.models.Llama.token_logprobs
    monkeypatch.setattr(
        en.models.Llama,
        "token_logprobs",
        lambda self, batch, *rest: seen.extend(batch.rows) or logprobs(self, batch, *rest),
    )
    write_rows("flat.jsonl", [{"prompt": f"red {n}", "flat": n > 0} for n in range(4)])
    settings = "data={train: flat.jsonl}", "grpo.beta=0", "training.epochs=1"
    [step] = train("grpo", *settings, "grpo.rewards=rewards.py:half").steps
    assert (step["frac_reward_zero_std"], len(seen), step["target_tokens"]) == (
        0.75,
        3,
        12 * step["completion_length"],
    )
    [step] = train("grpo", *settings, "grpo.rewards=rewards.py:equal", force=True).steps
    assert (step["frac_reward_zero_std"], len(seen), step["loss"], step["grad_norm"]) == (1, 3, 0, 0)


def test_sampling_and_training_agree_or_the_gap_is_corrected(train):
    exact, rounded = (
        train("grpo"),
        train("grpo", "training.mixed_precision.dtype=int8", "grpo.epsilon=0.01", name="rounded"),
    )
    assert exact.history["sampling_gap"].max() < 1e-4 < rounded.history["sampling_gap"].min()
    assert exact.history["clip_ratio"].max() == 0 < rounded.history["clip_ratio"].max()


def test_a_reward_for_trl_its_samples_and_its_report(train, monkeypatch):
    monkeypatch.setattr("entrenar.run.saving.write_report", en.monitor.report.write_report)
    write_rows("train.jsonl", [row | {"prompt": "<b>" + row["prompt"]} for row in pairs(8)])
    run = train("grpo", "grpo.rewards=[rewards.py:as_for_trl, rouge_l]", "grpo.reward_weights=[2, 1]")
    assert [step["share_done"] for step in run.steps] == [0, 0.25, 0.5, 0.75]
    kept = list(map(json.loads, (run.path / "completions.jsonl").read_text().splitlines()))
    assert [row["step"] for row in kept] == sorted([1, 2, 3, 4] * 3) and "nan" in {
        row["reward_as_for_trl"] for row in kept
    }
    for row in kept:
        assert row["reward"] == pytest.approx(
            2 * np.nan_to_num(float(row["reward_as_for_trl"])) + row["reward_rouge_l"]
        )
    page = (run.path / "report.html").read_text()
    assert "Samples from step 4" in page and "&lt;b&gt;" in page and "wanted" in kept[0]
    assert "rouge_l_p_value" in run.summary["task_scores"]["difference"]


def test_a_moved_run_never_runs_its_reward_unasked(train, cli, tmp_path):
    train("grpo", "grpo.rewards=[rewards.py:length, rouge_l]", "training.epochs=1")
    shutil.copytree("run", "copy"), Path("rewards.py").write_text("raise SystemExit(9)")
    assert (
        "rouge_l" in cli("eval", "copy", "--data", "val.jsonl").out + cli("export", "copy", "-o", "out").out
    )


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        (["dpo", GRPO], "grpo: cannot go with preference"),
        (["orpo", "preference.simpo_gamma=1"], "belongs to simpo"),
        (["dpo", "preference.label_smoothing=0.1"], "needs loss_type: robust"),
        (["dpo", "training.validation.metrics=perplexity"], "perplexity does not suit dpo"),
        (["kto", "training.early_stopping.metric=reward_accuracy"], "does not suit kto"),
        (["kto", "data.loader.batch_size=1"], "at least 2 rows"),
        (["training.early_stopping.metric=reward"], "does not suit causal_lm"),
        (["grpo={}"], "grpo.rewards: needs one or more"),
        (["grpo", "grpo.reward_weights=[1, 2]"], "a weight for each"),
        (["grpo", "grpo.rewards=number"], "train.jsonl, line 1: its answer .* has no number"),
        (["grpo", "grpo.rewards=rewards.py:broken"], "broken raised ZeroDivisionError.*line 1"),
        (["grpo", "grpo.rewards=gone.py:f"], "grpo.rewards: there is no file"),
        (["grpo", "grpo.max_completion_length=9"], "Did you mean 'grpo.max_tokens'"),
        (["on_policy", "distillation.top_k=4"], "cannot go with on_policy"),
    ],
)
def test_what_cannot_work_is_refused_before_anything_is_written(train, settings, words):
    with pytest.raises(en.InputError, match=words):
        train(*settings)
    assert not Path("run").exists()


def test_unbalanced_labels_get_a_warning(train, capsys):
    write_rows("train.jsonl", [row | {"label": i > 0} for i, row in enumerate(chats(6))])
    train("kto", "training.epochs=1", "training.validation={metrics: rouge_l, max_tokens: 3}")
    assert "5 answers are good and 1 are bad. Raise preference.undesirable_weight" in capsys.readouterr().err


def test_a_student_on_policy_comes_to_write_as_its_teacher(train):
    losses = train("on_policy", "distillation.on_policy=1", "lora=null", "training.epochs=20").history["loss"]
    assert losses[-9:].mean() < 0.7 * losses[:9].mean()
    assert (
        abs(
            train(
                "on_policy",
                "distillation.on_policy=1",
                "distillation.teacher=run",
                "model.source=run",
                name="same",
            ).steps[0]["loss"]
        )
        < 1e-5
    )
