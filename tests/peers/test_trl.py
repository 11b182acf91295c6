"""Preference losses and GRPO beside TRL's trainers, from the same adapter on SmolLM2's real weights and template."""

import datasets
import numpy as np
import peft
import pytest
import torch
import transformers
import trl
from trl.experimental import cpo, orpo

import entrenar as en
from entrenar.run.job import build_trainer, open_job
from entrenar.run.resolving import resolve
from entrenar.training.objectives import grpo
from support import SMOL, chat, disturb

SUMS = [(2, 5), (11, 3), (7, 120), (4, 4), (9, 1), (30, 12)]
TEXTS = [(f"What is {a} plus {b}?", f"It is {a + b}, I think.", f"It is {a * b}" + "!" * a) for a, b in SUMS]
SIDES = "prompt", "chosen", "rejected"
CHATS = [
    dict(zip(SIDES, (chat(q)["messages"], *(chat(q, a)["messages"][1:] for a in answers))))
    for q, *answers in TEXTS
]
ARGUMENTS = {
    "use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": [], "save_strategy": "no", "logging_steps": 1,
    "learning_rate": 1e-3, "lr_scheduler_type": "constant", "max_grad_norm": 0.0, "disable_tqdm": True,
}  # fmt: skip


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    """The model's first four layers, and an adapter for them."""
    folder = tmp_path_factory.mktemp("trl")
    transformers.AutoModelForCausalLM.from_pretrained(SMOL, num_hidden_layers=4).save_pretrained(
        folder / "base"
    )
    transformers.AutoTokenizer.from_pretrained(SMOL).save_pretrained(folder / "base")
    en.lora.save(disturb(en.lora.apply(en.load_model(folder / "base"), rank=4, alpha=4)), folder / "adapter")
    return folder


def theirs(start, kind, config, rows, settings, **more):
    base = transformers.AutoModelForCausalLM.from_pretrained(start / "base", dtype=torch.float32)
    trainer = kind(
        model=peft.PeftModel.from_pretrained(base, start / "adapter", is_trainable=True),
        args=config(output_dir=str(start / "out"), **ARGUMENTS, **settings),
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=transformers.AutoTokenizer.from_pretrained(start / "base"),
        **more,
    )
    return trainer


def ours(start, rows, size, **section):
    data = {"train": rows, "loader": {"batch_size": size, "shuffle": False}}
    manifest = {
        "model": {"source": str(start / "adapter")},
        "data": data,
        "lora": {},
        "optimizer": {"lr": 1e-3, "weight_decay": 0},
    }
    job = open_job(resolve(manifest | section))
    return build_trainer(job, job.rows)


def written_out(start):
    """TRL's ORPO and CPO add an end token after a template's last line break, so they are given the text up to the first."""
    render = en.load_model(start / "base").tokenizer.template.render
    return [
        dict(zip(SIDES, (render(chat(q)["messages"], True), *(f"{a}<|im_end|>" for a in answers))))
        for q, *answers in TEXTS
    ]


@pytest.mark.parametrize(
    "settings",
    [
        {"method": "dpo"},
        {"method": "dpo", "loss_type": "hinge", "beta": 0.02},
        {"method": "dpo", "loss_type": "ipo", "beta": 0.5},
        {"method": "dpo", "loss_type": "robust", "label_smoothing": 0.1},
        {"method": "orpo", "beta": 0.5},
        {"method": "simpo", "beta": 2.0, "simpo_gamma": 1.0, "label_smoothing": 0.1},
        {"method": "kto", "undesirable_weight": 1.3},
    ],
    ids=lambda settings: "-".join(map(str, settings.values())),
)
def test_preference_losses_step_for_step(start, settings):
    given = {name: value for name, value in settings.items() if name != "method"}
    labelled = [
        {"prompt": row["prompt"], "completion": row[SIDES[1 + i % 2]], "label": i % 2 == 0}
        for i, row in enumerate(CHATS)
    ]
    kind, config, rows, more = {
        "dpo": (trl.DPOTrainer, trl.DPOConfig, CHATS, {}),
        "kto": (trl.KTOTrainer, trl.KTOConfig, labelled, {}),
        "orpo": (orpo.ORPOTrainer, orpo.ORPOConfig, written_out(start), {}),
        "simpo": (
            cpo.CPOTrainer,
            cpo.CPOConfig,
            written_out(start),
            {"loss_type": "simpo", "cpo_alpha": 0.0},
        ),
    }[settings["method"]]
    steps = {"per_device_train_batch_size": 3, "max_steps": 6, "train_sampling_strategy": "sequential"}
    (peer := theirs(start, kind, config, rows, given | more | steps)).train()
    if settings["method"] == "kto":  # it shuffles once
        rows = [{name: row[name] for name in labelled[0]} for row in peer.train_dataset]
    history = ours(start, rows, 3, preference=settings).fit(max_steps=6)
    for name, their_name in (
        ("loss", "loss"),
        ("reward_margin", "rewards/margins"),
        ("reward_accuracy", "rewards/accuracies"),
        ("kl", "kl"),
    ):
        for step, logged in zip(history, peer.state.log_history):
            assert their_name not in logged or step[name] == pytest.approx(logged[their_name], abs=2e-3), (
                name,
                step["step"],
            )
    assert history[-1]["loss"] < 0.98 * history[1]["loss"]


def letters(completions, completion_ids, skipped, **kwargs):
    assert all(turns[0]["role"] == "assistant" for turns in completions)
    return [None if skip else sum(ids) % 7 for ids, skip in zip(completion_ids, skipped)]


def unless_odd(completion_ids, **kwargs):
    return [None if ids[0] % 2 else ids[0] % 5 for ids in completion_ids]


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"beta": 0.5, "temperature": 0.7, "reward_weights": [1.0, -0.5], "scale_rewards": "batch"},
        {"loss_type": "grpo", "beta": 0.1, "mask_truncated_completions": True},
        {"loss_type": "dr_grpo", "scale_rewards": "none"},
    ],
    ids=str,
)
def test_grpo_on_the_same_completions(start, settings, monkeypatch):
    rows = [{"prompt": row["prompt"], "skipped": i == 1} for i, row in enumerate(CHATS[:3])]
    rewards = [f"{__file__}:{name}" for name in ("letters", "unless_odd")]
    trainer = ours(
        start, rows, 3, grpo=settings | {"rewards": rewards, "num_generations": 4, "max_tokens": 6}
    )
    peer_settings = {
        "num_generations": 4,
        "max_completion_length": 6,
        "per_device_train_batch_size": 12,
        "shuffle_dataset": False,
    }
    peer = theirs(
        start,
        trl.GRPOTrainer,
        trl.GRPOConfig,
        rows,
        settings | peer_settings | {"max_steps": 1},
        reward_funcs=[letters, unless_odd],
    )
    weights = dict(peer.model.named_parameters())
    trained = {
        name: p for name, p in disturb(trainer.model, 2).named_parameters() if p.requires_grad
    }  # away from the reference
    twins = {
        name: weights[f"base_model.model.{name}".replace(".weight", ".default.weight")] for name in trained
    }
    for name, parameter in trained.items():
        twins[name].data.copy_(torch.from_numpy(parameter.numpy()))
    rollouts, roll_out, found = [], grpo.roll_out, {}
    peer.eos_token_ids = trainer.model.tokenizer.stop_ids = [
        2,
        *range(3, 49152, 6),
    ]  # so that the answers' lengths differ
    monkeypatch.setattr(
        grpo, "roll_out", lambda *arguments: rollouts.extend(roll_out(*arguments)) or rollouts
    )
    trainer.model.train()
    sums = trainer.strategy.find_gradients(trainer, np.arange(3))
    figures = {name: total / count for name, (total, count) in sums.items()}
    assert len({len(each.tokens) for each in rollouts}) > 2

    class Keep(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, *arguments, **more):
            found.update({name: twin.grad.numpy().copy() for name, twin in twins.items()})

    monkeypatch.setattr(
        peer,
        "_generate_single_turn",
        lambda *arguments, **more: ([each.tokens for each in rollouts], None, None),
    )
    peer.add_callback(Keep())
    peer.train()
    logged = peer.state.log_history[0]
    for name in figures.keys() & {"loss", "reward", "reward_std", "kl"}:
        assert figures[name] == pytest.approx(logged[name], abs=1e-4, rel=1e-3), name
    a, b = (
        np.concatenate([x.ravel() for x in each])
        for each in ([p.grad.numpy() for p in trained.values()], found.values())
    )
    assert np.linalg.norm(a - b) < 1e-3 * np.linalg.norm(b)
