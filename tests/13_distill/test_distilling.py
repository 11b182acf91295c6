import gc
from pathlib import Path

import numpy as np
import pytest

import entrenar as en
from entrenar import InputError, distill
from entrenar.data.tokenizer import train_tokenizer
from entrenar.distill import caching
from resuming import outcome, stopped, unbroken
from support import chats, tiny_model, tiny_tokenizer, write_rows

TAUGHT = "distillation.teacher.source=teacher"


@pytest.fixture(autouse=True)
def teacher(job, tmp_path, monkeypatch):
    monkeypatch.setattr(en.kernels, "cache_folder", lambda: tmp_path / "cache/kernels")
    monkeypatch.setattr(caching, "BLOCK", 4)
    en.export.save_model(tiny_model(1, hidden_size=44, num_hidden_layers=3, vocab_size=320), "teacher")


def losses(job, *settings):
    return en.train(job, settings, force=True).history.loss.to_numpy()


def test_alpha_0_is_plain_training_and_validation_is_always_plain(job):
    np.testing.assert_allclose(losses(job, TAUGHT, "distillation.alpha=0"), losses(job), rtol=1e-5)
    run = en.train(job, [TAUGHT], force=True)
    held_out = en.data.TokenDataset("val.jsonl", tiny_tokenizer())
    assert run.summary["final"]["val_loss"] == pytest.approx(
        en.evaluation.evaluate(en.load_model(run), held_out)["loss"]
    )


def test_a_cache_of_every_token_is_the_live_teacher(job):
    np.testing.assert_allclose(losses(job, TAUGHT, "distillation.top_k=999"), losses(job, TAUGHT), rtol=1e-4)


def test_the_teacher_reads_each_row_once_and_goes_on_after_a_stop(job, monkeypatch):
    read, block, settings = [], caching._block, [TAUGHT, "distillation.top_k=5"]

    def counted(teacher, dataset, rows, *rest):
        if len(read) == 4 and not Path("stopped").exists():
            Path("stopped").touch()
            raise KeyboardInterrupt
        read.extend(rows)
        return block(teacher, dataset, rows, *rest)

    monkeypatch.setattr(caching, "_block", counted)
    with pytest.raises(KeyboardInterrupt):
        losses(job, *settings)
    losses(job, *settings)
    losses(job, *settings, "optimizer.lr=1", "training.epochs=2")
    assert read == list(range(10))

    losses(job, *settings, "distillation.temperature=3")
    write_rows("train.jsonl", chats(10, seed=5))
    losses(job, *settings)
    model = en.load_model("teacher").requires_grad_()
    model.model.layers[1].mlp.up_proj.weight.data[7, 7] += 1
    en.export.save_model(model, "teacher", force=True)
    losses(job, *settings)
    assert read == list(range(10)) * 4


def test_a_cached_teacher_is_gone_when_training_starts(job):
    class Census(en.training.Callback):
        def on_start(self, trainer):
            self.alive = [
                x
                for x in gc.get_objects()
                if type(x) is en.models.Llama and x.source == str(job.parent / "teacher")
            ]

    for settings, count in ([], 1), (["distillation.top_k=5"], 0):
        gc.collect()
        en.train(job, [TAUGHT, *settings], force=True, callbacks=[census := Census()])
        assert len(census.alive) == count
        del census


def test_resume_keeps_the_projections_and_the_progress(job):
    settings = [TAUGHT, "distillation.layers=true", "training.epochs=2"]
    stopped(job, settings, 2)
    en.train(job, settings, resume=True)
    assert outcome() == unbroken(job, settings)


def test_another_token_map_of_the_same_size_is_refused():
    student, teacher = tiny_model(), tiny_model()
    student.tokenizer, teacher.tokenizer = (train_tokenizer([text], 258) for text in ("ab", "cd"))
    with pytest.raises(InputError, match="differ at id 257"):
        distill.Distiller(student, teacher)


def test_a_table_model_can_teach(tmp_path):
    write_rows("rows.jsonl", [{"x": x, "label": "b" if x > 0 else "a"} for x in np.linspace(-1, 1, 64)])
    manifest = {
        "model": {"architecture": {"type": "sequential"}},
        "data": {"train": "rows.jsonl"},
        "training": {"epochs": 9},
    }
    en.train(manifest | {"output": {"dir": "large"}})
    run = en.train(
        manifest, ["distillation={teacher: large, alpha: 1, layers: true}", "model.architecture.layers=20"]
    )
    assert en.load_model(run).predict([{"x": -0.7}, {"x": 0.7}]) == ["a", "b"]


def test_a_teacher_may_serve_at_two_temperatures():
    student, shared = tiny_model(), distill.Teacher(tiny_model(1))
    batch = en.data.TokenDataset(chats(2), student.tokenizer).batch(np.arange(2))
    first = distill.Distiller(student, shared, temperature=1.0)
    before = first.loss(batch)[0].item()
    distill.Distiller(student, shared, temperature=4.0)
    assert first.loss(batch)[0].item() == before


def test_a_bare_model_is_cached_and_knows_only_its_own_rows():
    student = tiny_model()
    own, other = (en.data.TokenDataset([{"input_ids": ids}], None) for ids in ([1, 2, 3, 4], [1, 2]))
    distiller = distill.Distiller(student, distill.cached(tiny_model(1), student, own, top_k=3))
    assert distiller.loss(own.batch(np.arange(1)))[1] == 3
    with pytest.raises(InputError, match="cached on other rows"):
        distiller.loss(other.batch(np.arange(1)))
    with pytest.raises(InputError, match="both be language models"):
        distill.Distiller(student, en.nn.Linear(2, 2))
