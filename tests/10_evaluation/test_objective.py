"""A user's objective, from public names, gets all that the built-in ones do."""

import functools
import inspect
import itertools
from pathlib import Path

import numpy as np
import pytest
from rollouts import Rollouts

import entrenar as en
from entrenar import nn, optim
from entrenar.data import ArrayDataset, DataLoader, Loader, TokenDataset
from entrenar.training import Callback, Checkpoints, EarlyStopping, Objective, Trainer, Validation
from support import WORDS, chats, disturb, tiny_model, write_rows

F = nn.functional
PAIRS = [
    {"prompt": f"{a} " * (1 + i % 4), "chosen": a, "rejected": f"{b} {a}"}
    for i, (a, b) in enumerate(itertools.pairwise(WORDS))
]


class DPO(Objective):
    def sequences(self, row):
        return [{"prompt": row["prompt"], "completion": row[name]} for name in ("chosen", "rejected")]

    def compute_loss(self, model, batch):
        with en.lora.disabled(model):
            reference = model.token_logprobs(batch)
        rewards = 0.1 * batch.sequence_sums(model.token_logprobs(batch) - reference)
        margins = rewards[0::2] - rewards[1::2]
        return -F.logsigmoid(margins).sum(), len(margins), {"reward_margin": margins, "mean": margins.mean()}


def tuned(steps, folder=None, **loading):
    en.manual_seed(0)
    model = en.lora.apply(tiny_model(), rank=2, dropout=0.1)
    data = DPO().dataset(PAIRS, model.tokenizer)
    callbacks = [Validation(data, every=2), *([Checkpoints(folder)] if folder else [])]
    loader = Loader(data, **{"batch_size": 4} | loading)
    trainer = Trainer(
        model, optim.AdamW(model.parameters(), lr=0.02), loader, objective=DPO(), callbacks=callbacks
    )
    if folder:
        callbacks[-1].resume(trainer)
    history = [{k: v for k, v in each.items() if k != "seconds"} for each in trainer.fit(max_steps=steps)]
    return history, [p.tolist() for p in model.parameters() if p.requires_grad]


def test_accumulated_steps_are_one_big_batch():
    whole, cut = tuned(4)[0], tuned(4, batch_size=1, accumulation_steps=4, token_budget=1)[0]
    assert whole[0]["loss"] == pytest.approx(np.log(2)) and len(whole) == len(cut) == 6
    for ours, theirs in zip(cut, whole):
        assert ours == pytest.approx(theirs, rel=1e-3, abs=1e-5)
    assert cut[3]["mean"] == pytest.approx(cut[3]["reward_margin"], abs=1e-6)
    assert whole[-1]["val_reward_margin"] > 0 and whole[-1]["val_loss"] < np.log(2)


def test_a_resumed_run_is_the_unbroken_one(tmp_path):
    tuned(2, tmp_path)
    (history, weights), (unbroken, expected) = tuned(4, tmp_path), tuned(4)
    assert history == unbroken[3:] and weights == expected


def test_a_pair_that_is_cut_to_nothing_is_dropped_whole_and_a_missing_field_is_named():
    tokenizer = tiny_model().tokenizer
    data = DPO().dataset([PAIRS[0] | {"prompt": "red " * 99}, PAIRS[1]], tokenizer, max_length=40)
    assert data.batch(np.array([0])).fields == [PAIRS[1]] and data.counts["dropped"] == 1
    with pytest.raises(en.InputError, match="Row 1 has no field 'chosen'"):
        DPO().dataset([{"prompt": "red"}], tokenizer)


def line(**options):
    x, model = np.linspace(-1, 1, 8)[:, None], nn.Linear(1, 1)
    return Trainer(
        model,
        optim.SGD(model.parameters(), lr=0.1),
        Loader(ArrayDataset(x, 3 * x), 2, accumulation_steps=4),
        **options,
    )


def test_rows_of_a_group_stay_together_and_a_plain_number_costs_no_backward_pass():
    seen = []

    class Grouped(Objective):
        def groups(self, dataset, rows):
            return rows % 2

        def compute_loss(self, model, batch):
            seen.append(sorted(batch.rows))
            return 0.0 if batch.rows[0] % 2 else (0 * model(batch.inputs) + 1).sum(), len(batch.rows)

    assert line(objective=Grouped()).fit()[0]["loss"] == 0.5 and sorted(seen) == [[0, 2, 4, 6], [1, 3, 5, 7]]


@pytest.mark.parametrize(
    ("result", "words"), [(lambda x: x, "its count"), (lambda x: (x, 1, {"lr": 1}), "cannot log")]
)
def test_a_slip_in_an_objective_is_named(result, words):
    class Slip(Objective):
        def compute_loss(self, model, batch):
            return result(model(batch.inputs).sum())

    with pytest.raises(en.InputError, match=words):
        line(objective=Slip()).fit()


def test_a_function_is_a_metric():
    def closeness(labels, outputs):
        return -abs(labels - outputs).max()

    held = ArrayDataset([[1.0]], [[-30.0]])
    trainer = line(
        loss=nn.MSELoss(), callbacks=[Validation(held, [closeness]), EarlyStopping(closeness, 2, mode="max")]
    )
    scores = [record["val_closeness"] for record in trainer.fit(50) if "val_loss" in record]
    assert len(scores) == 3 and scores[-1] == pytest.approx(
        -30 - trainer.model(en.Tensor(np.float32([[1.0]]))).item()
    )
    with pytest.raises(en.InputError, match="Is a higher val_closeness better"):
        line(loss=nn.MSELoss(), callbacks=[Validation(held, [closeness]), EarlyStopping(closeness)]).fit()


def test_a_language_model_takes_a_loss_function_and_pytorchs_loop():
    model = tiny_model()
    loader = DataLoader(TokenDataset(chats(4), model.tokenizer), 4)
    [batch] = loader
    ids, labels = batch
    loss = functools.partial(F.cross_entropy, label_smoothing=0.2)
    (whole := loss(model(ids).reshape(-1, model.vocab_size), labels.reshape(-1))).backward()
    norm = optim.clip_grad_norm_(model.parameters(), np.inf).item()
    [record] = Trainer(model, optim.SGD(model.parameters(), lr=0), loader, loss=loss).fit()
    assert [record["loss"], record["grad_norm"]] == pytest.approx([whole.item(), norm], rel=1e-4)


@pytest.mark.parametrize("merge", [en.lora.merge, en.lora.unmerge])
@pytest.mark.parametrize(
    "options",
    [
        {"use_dora": True, "target_modules": ["q_proj", "embed_tokens", "lm_head"]},
        {"modules_to_save": ["lm_head", "input_layernorm", "embed_tokens"]},
    ],
)
def test_a_disabled_adapter_leaves_the_base(options, merge):
    model, ids = tiny_model(), [[1, 2, 3]]
    base = model(ids).tolist()
    disturb(en.lora.apply(model, rank=2, **options))
    adapted = merge(model)(ids).tolist()
    with en.lora.disabled(model):
        with en.lora.disabled(model):
            assert model(ids).tolist() == base
        assert model(ids).tolist() == base
    assert model(ids).tolist() == adapted != base


def test_a_layer_recomputed_inside_a_disabled_block_still_has_its_adapter():
    from entrenar.autograd.recomputing import checkpoint

    model, x = (
        en.lora.apply(nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)), modules_to_save="1"),
        en.Tensor(np.float32([[1.0, 2.0]])),
    )
    disturb(model)
    trained = [p for p in model.parameters() if p.requires_grad]
    model(x).sum().backward()
    expected = [p.grad.tolist() for p in trained]
    model.zero_grad()
    total = checkpoint(model, x, trained).sum()
    with en.lora.disabled(model):
        total.backward()
    assert [p.grad.tolist() for p in trained] == expected


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_two_ranks_are_one_process(job, strategy):
    Path("mine.py").write_text(
        f"import entrenar as en\nfrom entrenar.training import Objective\nF = en.nn.functional\n{inspect.getsource(DPO)}"
    )
    write_rows("train.jsonl", PAIRS[:8])
    write_rows("val.jsonl", PAIRS[8:])
    shared = ["output.dir=two", "data.loader.batch_size=2", "training.distributed.world_size=2"]
    shared += [f"training.distributed.strategy={strategy}"]
    one, two = en.train(job, objective=DPO()), en.train(job, shared, objective="mine.py:DPO")
    for name in "loss", "grad_norm", "reward_margin", "mean", "val_loss", "val_reward_margin":
        np.testing.assert_allclose(two.history[name], one.history[name], rtol=1e-3, atol=1e-5)
    assert one.validations[-1]["val_reward_margin"] != 0
    with pytest.raises(en.InputError, match="defines no 'Other'"):
        en.train(job, objective="mine.py:Other", force=True)


ROLLOUTS = [
    "data.loader.shuffle=false",
    "lora.dropout=0.1",
    "optimizer.eps=1e-4",
    "training.validation.every=1",
]


@pytest.fixture
def prompts(job, monkeypatch):
    """Shared by length alone, the first two rows of each four would go to different ranks."""
    monkeypatch.setattr("entrenar.run.saving.write_report", lambda run: None)
    write_rows(
        "train.jsonl", [{"input_ids": list(range(i + 3, i + 3 + n))} for i, n in enumerate([9, 8, 3, 2] * 3)]
    )
    write_rows("val.jsonl", [{"input_ids": list(range(4, 4 + n))} for n in (6, 5, 3, 2)])
    return job


class StopAt(Callback):
    def __init__(self, step):
        self.step = step

    def on_step(self, trainer, record):
        if trainer.step == self.step:
            trainer.fail("Stopped.")


@pytest.mark.parametrize("step", [1, 3])  # after the last step, only the test rows are left to do
def test_a_generating_objective_resumes_to_the_same_bits(prompts, step):
    settings = [*ROLLOUTS, "data.test=val.jsonl"]
    whole = en.train(prompts, [*settings, "output.dir=whole"], objective=Rollouts())
    with pytest.raises(en.RunError, match="Stopped"):
        en.train(prompts, settings, objective=Rollouts(), callbacks=[StopAt(step)])
    resumed = en.train(prompts, settings, objective=Rollouts(), resume=True)
    assert resumed.history.drop(columns="seconds").equals(whole.history.drop(columns="seconds"))
    assert resumed.summary["final"] == whole.summary["final"] and whole.history["reward"].nunique() == 3
    assert (
        len({(run.path / "adapter/adapter_model.safetensors").read_bytes() for run in (whole, resumed)}) == 1
    )


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_groups_stay_together_on_ranks_that_generate(prompts, strategy):
    """In the last step one rank has no group, and under fsdp it must still serve the other's layers."""
    settings = [*ROLLOUTS, "data.limit=10"]
    shared = [
        "output.dir=two",
        "data.loader.batch_size=2",
        f"training.distributed={{world_size: 2, strategy: {strategy}}}",
    ]
    one = en.train(prompts, settings, objective=Rollouts())
    two = en.train(prompts, [*settings, *shared], objective=f"{inspect.getfile(Rollouts)}:Rollouts")
    for name in "loss", "grad_norm", "reward", "target_tokens", "val_loss", "val_reward":
        np.testing.assert_allclose(two.history[name], one.history[name], rtol=1e-3, atol=1e-5)
    assert two.summary["objective"] == "Rollouts" and one.history["target_tokens"].tolist() == [4, 4, 2]


def test_a_run_resumes_only_with_its_own_objective(prompts):
    plain = en.train(prompts, ["output.dir=plain"])
    run = en.train(prompts, ROLLOUTS, objective=Rollouts())
    assert (plain.summary["objective"], run.summary["objective"]) == (None, "Rollouts")
    for settings, objective, words in [
        (ROLLOUTS, None, "its objective was 'Rollouts' and is now none"),
        (ROLLOUTS, DPO(), "its objective was 'Rollouts' and is now 'DPO'"),
        (["output.dir=plain"], Rollouts(), "its objective was none and is now 'Rollouts'"),
    ]:
        with pytest.raises(en.InputError, match=words):
            en.train(prompts, settings, objective=objective, resume=True)
    by_name = en.train(prompts, ROLLOUTS, objective=f"{inspect.getfile(Rollouts)}:Rollouts", resume=True)
    assert by_name.status == "completed"
