"""The loop, used from Python."""

import math
import tracemalloc

import numpy as np
import pytest

import entrenar as en
from entrenar import InputError, RunError, nn, optim
from entrenar.data import ArrayDataset, Loader, TokenDataset
from entrenar.training import Alert, Callback, Checkpoints, EarlyStopping, Trainer, Validation
from entrenar.training.folder import sweep
from support import assert_close, chats, disturb, tiny_model


def adapted(dropout=0.0, **config):
    en.manual_seed(0)
    return disturb(en.lora.apply(tiny_model(**config), rank=3, dropout=dropout))


def weights(model):
    return np.concatenate([p.data.ravel() for p in model.parameters() if p.requires_grad])


def trainer_for(model, rows, lr=0.1, drawing=None, **options):
    loader = Loader(TokenDataset(rows, model.tokenizer), **drawing or {})
    return Trainer(model, optim.SGD(model.parameters(), lr), loader, **options)


@pytest.mark.parametrize("dropout", [0.0, 0.3])
def test_a_step_is_the_same_however_it_is_split(dropout):
    rows, results = [{"input_ids": [3, 4]}, {"input_ids": list(range(10))}], []
    for drawing in {"batch_size": 2}, {"batch_size": 1, "accumulation_steps": 2, "token_budget": 1}:
        trainer = trainer_for(model := adapted(dropout), rows, drawing=drawing)
        [record] = trainer.fit()
        results.append((record, weights(model), len(list(trainer.loader))))
    (whole, one, parts), (split, two, more_parts) = results
    assert (parts, more_parts, whole["target_tokens"], whole["tokens"]) == (1, 2, 10, 12)
    assert (split["loss"], split["grad_norm"]) == pytest.approx((whole["loss"], whole["grad_norm"]), rel=1e-5)
    assert_close(two, one, 1e-5)


def test_an_epochs_short_last_window_counts_in_full():
    history = trainer_for(adapted(), chats(1) * 5, 0, {"batch_size": 1, "accumulation_steps": 2}).fit()
    assert [record["grad_norm"] for record in history] == pytest.approx(
        [history[0]["grad_norm"]] * 3, rel=1e-5
    )


def test_each_epoch_sees_every_row_once_in_a_new_order():
    loader = Loader(ArrayDataset(np.zeros(23), np.zeros(23)), 5)
    first, second = (np.concatenate([loader.rows_at(s + i) for i in range(5)]).tolist() for s in (1, 6))
    assert first != second and sorted(first) == sorted(second) == list(range(23))


def test_clipping_limits_the_update_and_not_the_logged_norm():
    before = weights(adapted())
    [record] = trainer_for(model := adapted(), chats(4), 1, clip_norm=0.01).fit()
    assert record["grad_norm"] > 1 and np.linalg.norm(weights(model) - before) == pytest.approx(
        0.01, rel=1e-3
    )
    trainer_for(model := adapted(), chats(4), 1, clip_value=0.01).fit()
    assert np.abs(weights(model) - before).max() == pytest.approx(0.01, rel=1e-3)


def regression(labels, **options):
    en.manual_seed(0)
    model, loader = nn.Linear(1, 1), Loader(ArrayDataset(np.ones((len(labels), 1)), np.c_[labels]), 1, False)
    return Trainer(model, optim.Adam(model.parameters(), 0.1), loader, loss=nn.MSELoss(), **options)


def test_a_nan_is_logged_and_not_applied():
    clean, spoilt = regression([1.0, 2.0]), regression([1.0, math.nan, 2.0])
    clean.fit()
    record = spoilt.fit()[1]
    assert math.isnan(record["loss"]) and record["skipped"] == "non-finite loss"
    assert np.array_equal(weights(clean.model), weights(spoilt.model))


def test_a_streak_of_nans_ends_the_run():
    with pytest.raises(RunError, match="not finite for 5 steps in a row, up to step 6"):
        regression([1.0] + [math.nan] * 9).fit()


def test_float16_overflow_skips_and_halves_and_unscales_before_clipping():
    def steep(**options):
        model = adapted()
        model.model.norm.weight.data *= 10
        return trainer_for(model, [{"input_ids": [3, 4]}], 0.01, clip_norm=5.0, **options)

    history = steep(mixed_precision="float16").fit(max_steps=12)
    skipped = sum("skipped" in record for record in history)
    assert 0 < skipped < 11 and all(record["skipped"] == "gradient overflow" for record in history[:skipped])
    assert [record["loss_scale"] for record in history[: skipped + 1]] == [
        65536 / 2**i for i in range(skipped + 1)
    ]
    exact = steep().fit(max_steps=2)
    for record, expected in zip(history[skipped:], exact):
        assert (record["loss"], record["grad_norm"]) == pytest.approx(
            (expected["loss"], expected["grad_norm"]), 0.02
        )


def peak_of_a_step(rows, alike=False, **options):
    data = [{"input_ids": [0 if alike else row, *range(1, 250)]} for row in range(rows)]
    trainer = trainer_for(adapted(num_hidden_layers=24), data, **options)
    trainer.fit(max_steps=1)
    tracemalloc.start()
    trainer.fit(max_steps=2)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def test_memory_falls_with_16_bits_and_does_not_follow_the_batch():
    plain = peak_of_a_step(2)
    assert peak_of_a_step(8) < 1.1 * plain and peak_of_a_step(32, alike=True) < 1.1 * plain
    assert all(
        peak_of_a_step(2, mixed_precision=dtype) < 0.7 * plain for dtype in ("bfloat16", "float16", "auto")
    )


def test_early_stopping_counts_validations_without_gain():
    class Scores(Callback):
        def on_step(self, trainer, record):
            trainer.notify("on_validation", {"val_loss": [5, 4, 4.5, 3, 2.95, 3.5, 1][trainer.step - 1]})

    trainer = regression([1.0], callbacks=[Scores(), EarlyStopping(patience=2, min_delta=0.1)])
    assert len(trainer.fit(max_steps=7)) == 6 and trainer.stop_reason == "early_stopping"


def test_rotation_keeps_the_best_and_the_latest(tmp_path):
    held_out, checkpoints = (
        ArrayDataset([[1.0]], [[1.0]]),
        Checkpoints(tmp_path, save_every=5, keep_last=1, save_best=True),
    )
    trainer = regression([9.0], callbacks=[Validation(held_out, every=3), checkpoints])
    best = min((r for r in trainer.fit(max_steps=20) if "val_loss" in r), key=lambda r: r["val_loss"])
    assert best["step"] % 5 and checkpoints.steps() == [best["step"], 20]
    assert en.evaluation.evaluate(trainer.model, held_out, loss=nn.MSELoss())["loss"] == best["val_loss"]


@pytest.mark.parametrize(
    "alert, labels, step",
    [
        ({"condition": "non_finite_loss"}, [1, 1, math.inf, 1], 3),
        ({"condition": "exploding_gradient", "threshold": 50}, [1, 1000, 1000, 1], 2),
        ({"condition": "stall", "patience": 3}, [1, 9, 9, 9, 9], 4),
    ],
)
def test_alerts_warn_once_or_halt(alert, labels, step, capsys):
    history = regression(np.float32(labels), callbacks=[Alert(**alert)]).fit()
    assert [record["step"] for record in history if "alert" in record] == [step]
    assert f"Warning at step {step}" in capsys.readouterr().err and len(history) == len(labels) + 1
    with pytest.raises(RunError, match=f"halted the run at step {step}"):
        regression(np.float32(labels), callbacks=[Alert(**alert, action="halt")]).fit()


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: regression([1.0], clip_norm=-1.0), "clip_norm must be above 0"),
        (lambda: regression([1.0], clip_norm=0), "clip_norm must be above 0"),
        (lambda: regression([1.0], clip_value=math.nan), "clip_value must be above 0"),
        (lambda: regression([1.0], mixed_precision="bf16"), "bfloat16"),
        (lambda: regression([1.0], callbacks=[Alert]).fit(), "not a Callback"),
        (lambda: regression([1.0]).fit(epochs=-1), "at least 0"),
        (lambda: Checkpoints("saved", keep_last=-1), "keep_last must be at least 1"),
        (lambda: Checkpoints("saved", save_every=0), "save_every must be at least 1"),
        (lambda: EarlyStopping(mode="maximize"), "'min' or 'max'"),
        (lambda: Validation(ArrayDataset([[1.0]], [[1.0]]), ["acuracy"]), "Did you mean 'accuracy'"),
        (lambda: Validation(ArrayDataset([[1.0]], [[1.0]]), every=0), "every must be at least 1"),
    ],
)
def test_settings_that_make_no_sense_are_refused_at_once(call, message):
    with pytest.raises(InputError, match=message):
        call()


def test_a_loss_that_sums_is_refused():
    trainer = regression([1.0])
    trainer.loss = nn.MSELoss(reduction="sum")
    with pytest.raises(InputError, match="reduction"):
        trainer.fit()


def test_a_share_of_an_epoch_is_not_rounded_up_by_floating_point():
    assert len(regression([1.0] * 100).fit(epochs=0.07)) == 7


def test_an_objective_is_trained_on_even_beside_a_loss_function():
    class Doubled(nn.Module):
        def __init__(self, model):
            self.model = model

        def forward(self, x):
            return self.model(x)

        def loss(self, batch):
            return 2 * nn.MSELoss()(self.model(batch.inputs), batch.labels), 1

    plain, doubled = regression([1.0]), regression([1.0])
    doubled.objective = Doubled(doubled.model)
    assert doubled.fit()[0]["loss"] == 2 * plain.fit()[0]["loss"]


def test_a_record_from_a_callback_gets_its_step():
    class Noting(Callback):
        def on_step(self, trainer, record):
            trainer.log({"mood": 1})

    assert regression([1.0], callbacks=[Noting()]).fit()[-1] == {"step": 1, "mood": 1}


def test_checkpoints_must_come_after_validation(tmp_path):
    callbacks = [Checkpoints(tmp_path, save_best=True), Validation(ArrayDataset([[1.0]], [[1.0]]))]
    with pytest.raises(InputError, match="Put Checkpoints last"):
        regression([9.0], callbacks=callbacks).fit(epochs=20)


def test_a_new_run_leaves_an_earlier_runs_checkpoints_alone(tmp_path):
    regression([9.0], callbacks=[Checkpoints(tmp_path)]).fit(epochs=3)
    checkpoints = Checkpoints(tmp_path)
    trainer = regression([1.0], callbacks=[checkpoints])
    with pytest.raises(InputError, match="resume"):
        trainer.fit(epochs=5)
    assert checkpoints.steps() == [3] and checkpoints.resume(trainer) and len(trainer.fit(epochs=5)) == 2


@pytest.mark.parametrize("kind", ["EarlyStopping", "save_best", "ReduceLROnPlateau"])
@pytest.mark.parametrize("scored", [False, True])
def test_what_waits_for_scores_says_if_none_came(kind, scored, tmp_path, capsys):
    class Reporting(Callback):
        def on_validation(self, trainer, record):
            trainer.scheduler.step(record["val_loss"])

    waiting = {"EarlyStopping": EarlyStopping(), "save_best": Checkpoints(tmp_path, save_best=True)}
    validation = [Validation(ArrayDataset([[1.0]], [[1.0]]))] * scored
    trainer = regression([1.0], callbacks=[*validation, waiting.get(kind, Reporting())])
    if kind not in waiting:
        trainer.scheduler = optim.ReduceLROnPlateau(trainer.optimizer)
    trainer.fit(epochs=2)
    assert (f"Warning: {kind} had no effect" in capsys.readouterr().err) != scored


def test_only_our_own_leftovers_are_swept(tmp_path):
    kept = [".env.old", ".notes.partial", ".settings.original.old"]
    for name in *kept, ".adapter.0a1b2c3d.partial", ".summary.json.ffffffff.old":
        (tmp_path / name).touch()
    sweep(tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == kept
