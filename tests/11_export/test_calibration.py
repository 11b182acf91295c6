"""Rounding with error feedback, exports that are calibrated, and the type `auto`."""

import json
import math
from pathlib import Path

import numpy as np
import pytest

import entrenar as en
from entrenar.base.types import BLOCK_TYPES
from entrenar.export import calibrating
from entrenar.formats.gguf_file import Gguf, save_gguf
from entrenar.formats.safetensors import lazy_tensor
from entrenar.kernels import Stored, encode
from entrenar.models.loading import ARCHITECTURES
from entrenar.quant.feedback import Statistics, fitted
from families import DECODERS
from support import chats, disturb, tiny_model, tiny_tokenizer, write_rows

RNG = np.random.default_rng(0)
X = np.float32(RNG.normal(size=(1500, 12)) @ RNG.normal(size=(12, 256)) + RNG.normal(size=(1500, 256)))
W = np.float32(RNG.normal(size=(37, 256)))
SIZES = {"hidden_size": 64, "intermediate_size": 96, "head_dim": 16}


def loss(stored, x=X[1000:]):
    return np.linalg.norm(x @ (stored.decoded() - W).T)


@pytest.mark.parametrize("format", [*BLOCK_TYPES, "int2_g32", "uint4_g48", "int4_channel", "uint8_tensor"])
def test_feedback_keeps_outputs_nearer_in_every_format(format):
    plain, better = encode(W, format), fitted(Stored.of(W), format, Statistics(X[:1000]))
    assert better.data.shape == plain.data.shape and loss(better) < 0.6 * loss(plain)


@pytest.mark.parametrize("format", BLOCK_TYPES)
def test_with_unrelated_inputs_feedback_is_about_as_good_as_plain_rounding(format):
    better = fitted(Stored.of(W), format, Statistics(np.tile(np.eye(256, dtype=np.float32), (4, 1))))
    assert np.linalg.norm(better.decoded() - W) < 1.02 * np.linalg.norm(encode(W, format).decoded() - W)


@pytest.mark.parametrize(
    "format, share", [("q4_0", 0.85), ("int4_g32", 0.85), ("q5_k", 1.005), ("q6_k", 1.005)]
)
def test_feedback_fits_a_coarse_grid_to_the_channels_that_matter(format, share):
    x = np.tile(np.diag(np.float32(np.where(np.arange(256) % 8, 1, 10))), (4, 1))
    assert loss(fitted(Stored.of(W), format, Statistics(x)), x) < share * loss(encode(W, format), x)


@pytest.mark.parametrize(
    "x",
    [X[:0], X[:1], np.tile(X[:2], (500, 1)), 0 * X, X * (np.arange(256) % 3 > 0)],
    ids=["none", "one", "repeated", "silent", "dead channels"],
)
def test_poor_inputs_give_a_sound_result(x):
    error = fitted(Stored.of(W), "q4_0", Statistics(x)).decoded() - W
    assert error.std() < 2 * (encode(W, "q4_0").decoded() - W).std()


def test_no_weight_is_given_up_to_mend_a_huge_channel():
    x, plain = X * np.float32(np.where(np.arange(256) % 100, 1, 1e5)), encode(W, "q4_0")
    better = fitted(Stored.of(W), "q4_0", Statistics(x[:1000]))
    assert loss(better, x[1000:]) < 0.5 * loss(plain, x[1000:])
    assert np.abs(better.decoded() - W).max() < 3 * np.abs(W).max() / 8


def test_a_layer_mends_the_drift_of_its_inputs():
    drifted = np.float32(0.9) * X
    blind, mending = (
        fitted(Stored.of(W), "q8_0", Statistics(drifted, exact)).decoded() for exact in (None, X)
    )
    assert np.std(drifted @ mending.T - X @ W.T) < 0.6 * np.std(drifted @ blind.T - X @ W.T)


def dataset(model, count, seed):
    return en.data.TokenDataset(chats(count, seed=seed), model.tokenizer)


@pytest.mark.parametrize("name, type", [("m.gguf", "q4_0"), ("m", "uint4")])
@pytest.mark.parametrize("tied", [True, False])
def test_an_export_is_nearer_at_the_same_size(name, type, tied, tmp_path):
    model = disturb(en.lora.apply(tiny_model(**SIZES, tie_word_embeddings=tied), rank=2))
    plain, better = (
        en.export.export_model(
            model, tmp_path / name, type, data=dataset(model, 8, 1), calibrate=rows, force=True
        )
        for rows in (None, dataset(model, 60, 2))
    )
    kl = better.calibration["kl"]["rows"]
    assert kl == pytest.approx(
        {"plain": plain.stages["quantized"]["kl"], "calibrated": better.stages["quantized"]["kl"]}
    )
    assert (
        kl["calibrated"] < 0.6 * kl["plain"]
        and better.bytes == plain.bytes
        and "on general text" in better.text()
    )
    head = {tensor["name"]: tensor["error"] for tensor in plain.tensors}
    assert (sum(head[tensor["name"]] != tensor["error"] for tensor in better.tensors)) == 14 + (
        type == "q4_0"
    )


@pytest.mark.parametrize("kind", ["qwen3_5_text", "gemma4_text", "lfm2", "phi3", "qwen3_moe", "gpt2"])
def test_any_family_can_be_calibrated(kind, tmp_path):
    en.manual_seed(0)
    model = ARCHITECTURES[kind](DECODERS[kind])
    model.tokenizer = tiny_tokenizer()
    report = en.export.export_model(
        model, tmp_path / "m", "int4", data=dataset(model, 8, 1), calibrate=dataset(model, 60, 2)
    )
    assert report.calibration["kl"]["rows"]["calibrated"] < report.calibration["kl"]["rows"]["plain"]


def test_rounded_tensors_wait_on_disk():
    tensors = {"a": encode(W, "q4_0"), "b": encode(W[:3], "int4_g32")}
    for name, kept in calibrating._spilled(tensors).items():
        assert not kept.data.flags.writeable and (kept.decoded() == tensors[name].decoded()).all()


@pytest.fixture
def wide_job(job):
    en.export.save_model(tiny_model(**SIZES), "base")
    job.write_text(json.dumps(json.loads(job.read_text()) | {"model": {"source": "base"}}))
    return job


def tensors_in(path):
    return {name: tensor.data.tobytes() for name, tensor in Gguf(path).tensors.items()}


def test_a_run_is_calibrated_on_its_training_rows_below_six_bits(wide_job, cli):
    run = en.train(wide_job, ["output.gguf=q4_0"])
    tokens = sum(len(en.data.TokenDataset([row], tiny_tokenizer())[0][0]) for row in chats(10))
    assert run.summary["exports"]["model.gguf"]["calibration"]["tokens"] == tokens

    def calibration(name, *flags):
        return json.loads(cli("export", "run", "-o", name, "--json", "--type", *flags).out)["calibration"]

    assert calibration("default.gguf", "q4_0")["tokens"] == tokens
    assert calibration("wide.gguf", "q6_k") is calibration("plain.gguf", "q4_0", "--no-calibrate") is None
    Path("text.txt").write_text("the red cat sleeps here. " * 4)
    assert 0 < calibration("text.gguf", "q8_0", "--calibrate", "text.txt")["tokens"] < tokens
    en.export.export_model(en.load_model("run"), "api.gguf", "q4_0")
    en.train(wide_job, ["output={dir: other, gguf: q4_0, calibrate: false}"])
    assert (
        tensors_in("plain.gguf")
        == tensors_in("api.gguf")
        == tensors_in("other/model.gguf")
        != tensors_in("default.gguf")
    )


def test_rows_that_were_held_out_or_are_checked_are_not_calibrated_on(wide_job, cli, monkeypatch):
    en.train(wide_job, ["data={train: null, val: null, source: train.jsonl, split: {val: 0.3}}"])
    seen, real = [], calibrating.calibrate
    monkeypatch.setattr(calibrating, "calibrate", lambda *given: seen.append(len(given[2])) or real(*given))
    cli("export", "run", "-o", "a.gguf", "--type", "q4_0")
    write_rows("some.jsonl", chats(10)[:4])
    cli(
        "quantize",
        "base",
        "-o",
        "b.gguf",
        "--type",
        "q4_0",
        "--calibrate",
        "train.jsonl",
        "--data",
        "some.jsonl",
    )
    said = cli(
        "quantize",
        "base",
        "-o",
        "c.gguf",
        "--type",
        "q4_0",
        "--calibrate",
        "some.jsonl",
        "--data",
        "some.jsonl",
    ).err
    assert seen == [7, 6, 4] and "flatters" in said


def test_weights_from_aware_training_are_not_rounded_again(wide_job):
    run = en.train(wide_job, ["quantize={bits: 4, qat: {}}", "output.gguf=q4_0"])
    trained, exported = (
        en.load_model(each).model.layers[1].mlp.up_proj.weight.numpy() for each in (run, "run/model.gguf")
    )
    assert (trained == exported).all()


def test_a_run_whose_rows_are_gone_is_rounded_plainly(wide_job, cli):
    en.train(wide_job)
    Path("train.jsonl").unlink()
    assert "rounded plainly" in cli("export", "run", "-o", "m.gguf", "--type", "q4_0").err


@pytest.mark.parametrize("name", ["m.gguf", "m"])
def test_auto_takes_the_smallest_type_that_keeps_the_score(name, wide_job, cli):
    model = en.load_model("base")
    prompts = [row["messages"][:1] for row in chats(12)]
    write_rows(
        "own.jsonl",
        [{"messages": [*p, {"role": "assistant", "content": model.generate(p, 2)}]} for p in prompts],
    )
    flags = (
        "quantize",
        "base",
        "-o",
        name,
        "--type",
        "auto",
        "--data",
        "own.jsonl",
        "--metrics",
        "exact_match",
        "--max-tokens",
        2,
    )
    report = json.loads(cli(*flags, "--max-drop", 0.1, "--json").out)
    *failed, chosen, trained = report["trials"]
    assert (
        failed
        and all(trial["drop"] > 0.1 and trial["bytes"] < chosen["bytes"] for trial in failed)
        and chosen["drop"] <= 0.1
    )
    assert (
        report["scores"]["exported"] == chosen["scores"] and report["scores"]["trained"] == trained["scores"]
    )
    assert report["type"].startswith(chosen["type"]) and "<svg" in Path("m.sizes.svg").read_text()
    assert "chosen" in cli(*flags, "--max-drop", 1, "--force").out


@pytest.mark.parametrize(
    "flags, words",
    [
        ("--type auto", "chooses by a task score"),
        ("--type q4_0 --max-drop 0.1", "goes with --type auto"),
        (f"--type auto --data val.jsonl --metrics exact_match --max-drop {math.nan}", "0 or more"),
        ("--type f16 --calibrate val.jsonl", "needs a GGUF block type"),
        ("--type q4_0 --calibrate val.jsonl --no-calibrate", "not both"),
        ("--type q4_0 --calibrate gone.txt", "gone.txt"),
        ("--adapter-only --calibrate val.jsonl", "not rounded"),
    ],
)
def test_flags_that_would_do_nothing_are_refused(flags, words, wide_job, cli):
    assert words in cli("export", "base", "-o", "m.gguf", *flags.split(), status=2).err and not list(
        Path().glob("m.*")
    )


def test_the_manifest_key_needs_a_block_type(job, cli):
    assert "output.calibrate" in cli("train", job, "--set", "output.calibrate=true", status=2).err


def test_a_split_file_is_read_from_any_part(tmp_path):
    en.export.export_model(model := tiny_model(), tmp_path / "whole.gguf", "f32")
    whole, names = Gguf(tmp_path / "whole.gguf"), [tmp_path / f"m-0000{n}-of-00002.gguf" for n in (1, 2)]
    for number, name in enumerate(names):
        metadata = {"general.architecture": "llama"} if number else whole.metadata
        counts = {"split.no": number, "split.count": 2, "split.tensors.count": len(whole.tensors)}
        save_gguf(
            name, metadata | counts, {n: lazy_tensor(t) for n, t in list(whole.tensors.items())[number::2]}
        )
    assert en.load_model(names[1])([[5, 6]]).numpy() == pytest.approx(model([[5, 6]]).numpy(), abs=1e-4)
    names[1].write_bytes(names[0].read_bytes())
    with pytest.raises(en.InputError, match="do not make one model"):
        en.load_model(names[0])
    with pytest.raises(en.InputError, match="Restore their names"):
        en.load_model(names[0].rename(tmp_path / "m.gguf"))


@pytest.mark.parametrize(
    "section",
    [
        "preference={}",
        "preference={method: kto}",
        "grpo={rewards: number, num_generations: 2, max_tokens: 2}",
    ],
)
def test_a_run_on_pairs_or_prompts_is_calibrated(section, wide_job, cli):
    answers = {"answer": 3} if "grpo" in section else {"chosen": "cat", "rejected": "dog"}
    write_rows("rows.jsonl", [{"prompt": f"red {n}"} | answers for n in range(10)])
    run = en.train(
        wide_job,
        [section, "data={train: null, val: null, source: rows.jsonl, split: {val: 0.2}}", "output.gguf=q4_0"],
    )
    report = json.loads(cli("export", "run", "-o", "m.gguf", "--type", "q4_0", "--json").out)
    assert (
        0 < report["calibration"]["tokens"] <= run.summary["exports"]["model.gguf"]["calibration"]["tokens"]
    )
