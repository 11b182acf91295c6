"""`entrenar merge` on whole models."""

import json
import os
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

import entrenar as en
from entrenar.formats import save_safetensors
from entrenar.kernels import encode
from entrenar.merge import merge_arrays, merge_models, search, writing
from merging import EMBEDDING, UP, assert_same, config_of, folded, weights
from support import chats, python, write_rows


def altered(source, name, config=(), **tensors):
    """A copy of a model with some tensors replaced, or removed where they are None."""
    shutil.copytree(source, name)
    changed = {key: value for key, value in (weights(source) | tensors).items() if value is not None}
    save_safetensors(f"{name}/model.safetensors", changed)
    Path(name, "config.json").write_text(json.dumps(config_of(source) | dict(config)))
    return name


def refused(cli, *arguments):
    """The message for a merge that must stop, and leave nothing behind."""
    before = sorted(os.listdir())
    err = cli("merge", *arguments, "-o", "out", status=2).err
    assert sorted(os.listdir()) == before and len(err.splitlines()[-1]) < 400
    return err


@pytest.mark.parametrize(
    ("flags", "method", "parameters"),
    [
        ("", "linear", {}),
        ("--weights 3,-1", "linear", {"weight": [3, -1]}),
        ("--method SLERP -t 0.2", "slerp", {"t": 0.2}),
        ("--method task-arithmetic --base base", "task_arithmetic", {}),
        ("--method ties --base base --density 0.3 --weights 1,2", "ties", {"density": 0.3, "weight": [1, 2]}),
        ("--method model_stock --base base", "model_stock", {}),
    ],
)
def test_flags_reach_every_tensor(family, cli, flags, method, parameters):
    assert cli("merge", "a", "b", *flags.split(), "-o", "out").out == ""
    a, b, base = map(weights, ("a", "b", "base"))
    origin = base if "--base" in flags else dict.fromkeys(base)
    assert_same(weights("out"), {n: merge_arrays(method, [a[n], b[n]], origin[n], **parameters) for n in a})
    assert en.load_model("out").tokenizer.template.source == en.load_model("a").tokenizer.template.source


@pytest.mark.usefixtures("several_threads")
def test_the_card_holds_a_recipe_that_gives_the_same_bytes(family, cli):
    cli(
        "merge",
        "a",
        "b",
        "--method",
        "dare_ties",
        "--base",
        "base",
        "--density",
        0.4,
        "--seed",
        7,
        "-o",
        "out",
    )
    card, recipe = Path("out/README.md").read_text(), Path("out/mergekit_config.yml").read_text()
    assert f"```yaml\n{recipe}```" in card and "--seed 7" in card
    code = "import entrenar as en; en.set_num_threads(1); en.merge.merge_models('out/mergekit_config.yml', 'again', seed=7)"
    python(code, PYTHONHASHSEED=5)
    cli("merge", "out/mergekit_config.yml", "--seed", 8, "-o", "other")
    first, again, other = (Path(name, "model.safetensors").read_bytes() for name in ("out", "again", "other"))
    assert first == again != other
    result, base = weights("out"), weights("base")
    masks = [result[name] == base[name] for name in (UP, UP.replace("1", "2"))]
    assert np.mean(masks[0] == masks[1]) < 0.7


def test_names_stay_text_in_the_card_and_the_terminal(family, cli):
    name = "```\n# <script>\x1b[2J"
    Path(name).symlink_to("a")
    write_rows("val.jsonl", chats(2))
    shown = cli("merge", name, "b", "--data", "val.jsonl", "-o", "out").out
    assert "[2J" in shown and "\x1b" not in shown
    card = Path("out/README.md").read_text()
    assert "\x1b" not in card and "script" not in "".join(card.split("````")[::2])


def test_shards_hold_the_same_model(family, monkeypatch):
    merge_models(["a", "b"], "single")
    monkeypatch.setattr(writing, "SHARD_BYTES", 70_000)
    merge_models(["a", "b"], "shards")
    merge_models(["shards"], "again", method="passthrough")
    assert len(set(config_of("shards", "model.safetensors.index.json")["weight_map"].values())) > 3
    assert_same(weights("again"), weights("single"), atol=0)


def test_types(family):
    merge_models(["a16", "b16"], "short")
    merge_models(["a16", "b16"], "long", dtype="f32")
    assert [config_of(name)["dtype"] for name in ("short", "long")] == ["bfloat16", "float32"]
    assert_same(weights("short"), {n: encode(w, "bfloat16").decoded() for n, w in weights("long").items()}, 0)


@pytest.mark.parametrize("reference", ["base+lora3", "lora3", "base+lora2"])
def test_a_model_plus_an_adapter_is_what_export_writes(family, reference):
    merge_models([reference, "base"], "out", weights=[1, 0])
    assert_same(weights("out"), folded(reference.removeprefix("base+")))
    assert config_of("out")["tie_word_embeddings"] == ("lora3" not in reference)


def test_a_run_is_a_model(job, cli):
    cli("train", job)
    cli("merge", "run", "run", "--base", json.loads(job.read_text())["model"]["source"], "-o", "out")
    assert_same(weights("out"), folded("run"))


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("a xy", "different vocabularies: '<x>' is missing in one"),
        ("a b --method ties", "needs a base"),
        ("a b c --method slerp", "exactly 1 model besides the base"),
        ("a --method model_stock --base base", "at least 2 models"),
        ("a b --method nuslerp", "'nuslerp' is not supported"),
        ("a b --density 0.5", "linear has no parameter 'density'"),
        ("a b --method slerp --weights 1,2", "slerp has no parameter 'weight'"),
        ("a b --weights 1", "2 models and 1 weights"),
        ("a b --weights x,y", "not a list of numbers"),
        ("a b --weights 1,nan", "not a number"),
        ("a b --weights 1,-1", "add up to 0"),
        ("a b --method della --base base --density 0.95", "Lower epsilon"),
        ("a b --dtype int8", "'int8' is not supported"),
        ("a b --search", "Add --data"),
        ("a b --method model_stock --base base --search", "no weights to choose"),
        ("a b --rank 4", "needs a base"),
        ("a model.gguf", "GGUF files cannot be merged"),
        ("a ./nowhere", "is not a folder"),
        ("a+b", "is not an adapter"),
        ("recipe.yml a", "one recipe"),
        ("recipe.yml --method ties", "'method' cannot be given beside a recipe"),
        ("recipe.yml", "No such file"),
    ],
)
def test_refusals(family, cli, arguments, words):
    assert words in refused(cli, *arguments.split())


@pytest.mark.parametrize(
    ("config", "tensors", "words"),
    [
        ({}, {UP: None}, f"odd lacks '{UP}'"),
        ({}, {"extra.weight": np.ones(3, np.float32)}, "a lacks 'extra.weight'"),
        ({}, {UP: np.ones((48, 52), np.float32)}, "(52, 48) in a and (48, 52) in odd"),
        ({}, {EMBEDDING: np.ones((320, 48), np.float32)}, "Set tokenizer_source"),
        ({}, {UP: np.ones((52, 48), np.int8)}, "whole numbers"),
        ({}, {UP: np.full((52, 48), np.nan, np.float32)}, "NaN"),
        ({}, {UP: np.full((52, 48), 1e6, np.float32)}, "too large for float16"),
        ({"num_attention_heads": 3}, {}, "num_attention_heads is 6 in a and 3 in odd"),
        ({"model_type": "qwen2"}, {}, "model_type"),
        ({"quantization_config": {"bits": 4}}, {}, "quantized"),
    ],
)
def test_parents_that_do_not_fit(family, cli, config, tensors, words):
    assert words in refused(cli, "a", altered("b", "odd", config, **tensors), "--dtype", "f16")


def test_any_architecture_merges_but_only_ours_is_scored(family, cli):
    extra = {
        "steps": np.arange(3),
        "gate": np.float32(2).reshape(()),
        "wide": np.ones(2),
        "none": np.ones((0, 3), np.float32),
    }
    for name in "ab":
        altered(name, f"new-{name}", {"model_type": "unheard_of"}, **extra)
    assert "without --data" in refused(cli, "new-a", "new-b", "--data", write_rows("val.jsonl", chats(2)))
    cli("merge", "new-a", "new-b", "--method", "slerp", "-o", "out")
    assert_same({name: weights("out")[name] for name in extra}, extra)


def test_vocabularies_of_one_size_are_refused_or_lined_up(family, cli):
    table = weights("a")[EMBEDDING]
    altered("a", "swapped", **{EMBEDDING: table[np.r_[0:5, 6, 5, 7 : len(table)]]})
    tokenizer = config_of("a", "tokenizer.json")
    vocab = tokenizer["model"]["vocab"]
    vocab.update({token: 11 - i for token, i in vocab.items() if i in (5, 6)})
    Path("swapped/tokenizer.json").write_text(json.dumps(tokenizer))
    assert "different vocabularies" in refused(cli, "a", "swapped")
    recipe = {
        "merge_method": "linear",
        "models": [{"model": "a"}, {"model": "swapped"}],
        "parameters": {"weight": 1},
    }
    merge_models(recipe | {"tokenizer": {"source": "union"}}, "out")
    assert np.array_equal(weights("out")[EMBEDDING], table[: len(en.load_model("a").tokenizer)])


def test_a_token_of_one_parent_keeps_its_row_and_can_be_scored(family):
    recipe = {
        "merge_method": "linear",
        "models": [{"model": "xy"}, {"model": "zy"}],
        "parameters": {"weight": 1},
    }
    made = merge_models(recipe | {"tokenizer_source": "union"}, "out", data=write_rows("val.jsonl", chats(2)))

    def row(name, token):
        return weights(name)[EMBEDDING][en.load_model(name).tokenizer.backend.token_to_id(token)]

    assert np.array_equal(row("out", "<x>"), row("xy", "<x>")) and np.array_equal(
        row("out", "<z>"), row("zy", "<z>")
    )
    assert np.allclose(row("out", "<y>"), (row("xy", "<y>") + row("zy", "<y>")) / 2)
    assert list(made.losses) == ["xy", "zy", "out"]


def test_a_lost_template_is_pointed_out_and_auto_keeps_it(family, capsys):
    shutil.copytree("base", "plain", ignore=shutil.ignore_patterns("*.jinja", "generation_config.json"))
    Path("plain/tokenizer_config.json").write_text('{"eos_token": "<|endoftext|>"}')
    recipe = {
        "merge_method": "slerp",
        "base_model": "plain",
        "models": [{"model": "a"}],
        "parameters": {"t": 0.5},
    }
    merge_models(recipe, "without")
    assert "chat_template: auto" in capsys.readouterr().err
    assert not Path("without/chat_template.jinja").exists()
    merge_models(recipe | {"chat_template": "auto"}, "out")
    tokenizer = en.load_model("a").tokenizer
    assert Path("out/chat_template.jinja").read_text() == tokenizer.template.source
    assert config_of("out", "generation_config.json")["eos_token_id"] == [0, tokenizer.end_id]


def test_nothing_is_overwritten_without_force_and_never_an_input(family, cli):
    cli("merge", "a", "b", "-o", "out")
    before = weights("out")
    assert "--force" in refused(cli, "a", "c")
    for inputs in ["out", "c"], ["out+lora1"], ["out/mergekit_config.yml"]:
        assert "would replace the input" in refused(cli, *inputs, "--force")
    assert "NaN" in refused(
        cli, altered("a", "bad", **{UP: np.full((52, 48), np.inf, np.float32)}), "--force"
    )
    assert_same(weights("out"), before, atol=0)
    cli("merge", "c", "-o", "out", "--force")
    assert_same(weights("out"), weights("c"), atol=0)
    Path("notes").mkdir(), Path("notes/todo.txt").touch()
    assert "not earlier output" in cli("merge", "a", "-o", "notes", "--force", status=2).err


def test_an_interrupted_merge_leaves_nothing(family, cli, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    before = sorted(os.listdir())
    monkeypatch.setattr(writing, "write_text", interrupt)
    cli("merge", "a", "b", "-o", "out", status=130)
    assert sorted(os.listdir()) == before


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_memory_does_not_grow_with_the_layers(tmp_path):
    code = (
        "import sys, entrenar as en\n"
        "for path in sys.argv[1:]:\n"
        "    en.merge.merge_models([path, path], path + '-out', method='ties', base=path, density=0.5)\n"
        "    print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
    )
    layer = np.ones((512, 1024), np.float32)
    for count in 10, 50:  # 20 and 100 MB
        save_safetensors(
            tmp_path / f"{count}/model.safetensors", {f"h.{i}.weight": layer for i in range(count)}
        )
        (tmp_path / f"{count}/config.json").write_text("{}")
    shallow, deep = map(int, python(code, tmp_path / "10", tmp_path / "50").stdout.split())
    assert deep - shallow < 20_000  # kB


def loss_of(cli, model, data="val.jsonl"):
    return json.loads(cli("eval", model, "--data", data, "--json").out)["loss"]


@pytest.mark.parametrize(
    "arguments", ["a16 b16", "lora1 lora3 --dtype bf16", "a lora2 --base base --method ties --rank 2"]
)
def test_the_losses_are_those_that_eval_gives(family, cli, arguments):
    write_rows("val.jsonl", chats(4)), write_rows("more.jsonl", chats(3, seed=1))
    printed = cli(
        "merge", *arguments.split(), "--data", "val.jsonl", "--data", "more.jsonl", "-o", "out", "--json"
    )
    losses = json.loads(printed.out)["losses"]
    assert list(losses)[-3:] == [*arguments.split()[:2], "out"]
    for model, found in losses.items():
        assert found == pytest.approx(
            {data: loss_of(cli, model, data) for data in ("val.jsonl", "more.jsonl")}, abs=2e-5
        )


@pytest.mark.parametrize(
    ("arguments", "flag", "rivals"),
    [
        ("a untied --method slerp", "-t", ["0", "0.25", "0.5", "0.75", "1"]),
        ("a b", "--weights", ["0,1", "1,3", "1,1", "3,1", "1,0"]),
        ("lora1 lora2", "--weights", ["0,1", "1,0", "1,1", "0.5,0.5"]),
    ],
)
def test_search_beats_a_grid_and_writes_once(family, cli, monkeypatch, arguments, flag, rivals):
    write_rows("val.jsonl", chats(4))
    written, write = [], writing.outputs.publishing
    monkeypatch.setattr(writing.outputs, "publishing", lambda *given: written.append(given) or write(*given))
    made = json.loads(
        cli("merge", *arguments.split(), "--data", "val.jsonl", "--search", "-o", "out", "--json").out
    )
    assert len(written) == 1 and made["chosen"]
    cli("merge", "out/mergekit_config.yml", "-o", "again")
    assert (
        loss_of(cli, "again")
        == loss_of(cli, "out")
        == pytest.approx(made["losses"]["out"]["val.jsonl"], abs=2e-5)
    )
    for rival in rivals:
        cli("merge", *arguments.split(), flag, rival, "-o", "rival", "--force")
        assert loss_of(cli, "out") <= loss_of(cli, "rival") + 1e-6


def test_search_keeps_a_recipe_that_it_cannot_beat(family, monkeypatch):
    write_rows("val.jsonl", chats(4))
    made = merge_models(["a", "untied"], "fine", method="slerp", data="val.jsonl", search=True)
    monkeypatch.setattr(search, "STEPS", ())
    again = merge_models("fine/mergekit_config.yml", "out", data="val.jsonl", search=True)
    assert made.chosen["t"] != 0.5 and not again.chosen and again.recipe == made.recipe


def test_a_stored_copy_of_a_tied_head_may_come_apart(family):
    for name in "ab":
        altered(name, f"copied-{name}", **{"lm_head.weight": weights(name)[EMBEDDING]})
    slices = [{"sources": [{"model": f"copied-{name}", "layer_range": [0, 2]}]} for name in "ab"]
    merge_models({"merge_method": "passthrough", "slices": slices}, "out")
    assert config_of("out")["tie_word_embeddings"] is False
    assert np.array_equal(weights("out")["lm_head.weight"], weights("b")[EMBEDDING])


def test_flags_keep_the_tunes_template_and_the_models_stop_tokens(family):
    shutil.copytree("lora1", "bare", ignore=shutil.ignore_patterns("generation_config.json"))
    merge_models(["base+bare"], "out")
    assert config_of("out", "generation_config.json") == config_of("base", "generation_config.json")
    shutil.copytree("base", "plain", ignore=shutil.ignore_patterns("*.jinja"))
    merge_models(["a"], "out", method="ties", base="plain", force=True)
    assert Path("out/chat_template.jinja").read_text() == Path("a/chat_template.jinja").read_text()
