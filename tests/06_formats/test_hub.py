"""Models and adapters by their Hub ids, and adapters in the places where people keep them."""

import json
import shutil

import numpy as np
import pytest
from huggingface_hub import constants, hf_hub_download, snapshot_download

import entrenar as en
from entrenar.base.errors import InputError
from entrenar.formats.hub import _warn_of
from hub_stand_in import serving
from support import CHATML, assert_close, disturb, tiny_model

IDS = [[5, 9, 200, 31]]


@pytest.fixture
def hub(tiny, tmp_path, monkeypatch):
    """With `org/base`, whose tag `v1` has other weights."""
    monkeypatch.chdir(tmp_path)
    _warn_of.cache_clear()
    with serving(tmp_path / "cache") as hub:
        en.export.save_model(tiny_model(seed=1), tmp_path / "old")
        hub.old = hub.push("org/base", tmp_path / "old", "v1")
        hub.push("org/base", tiny)
        yield hub


@pytest.fixture
def tuned(hub, tmp_path):
    """A model whose adapter is in the folder `lora`, and on the Hub as `org/lora`."""
    en.lora.save(model := disturb(en.lora.apply(en.load_model("org/base"), 3)), tmp_path / "lora")
    hub.push("org/lora", tmp_path / "lora")
    return model


def test_a_whole_cache_needs_no_request(hub, tiny, capsys):
    assert_close(en.load_model("org/base")(IDS), en.load_model(tiny)(IDS))
    hub.requests.clear()
    assert en.load_model("hf://org/base").tokenizer.template.source == CHATML
    assert not hub.requests and "Warning" not in capsys.readouterr().err


def half_filled():
    for file in "config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors":
        hf_hub_download("org/base", file)


def test_a_half_filled_cache_is_completed_from_the_same_commit(hub, tiny, tmp_path):
    half_filled()
    hub.push("org/base", tmp_path / "old")
    model = en.load_model("org/base")
    assert (
        model.tokenizer.template.source == CHATML
        and (model.tokenizer.folder / "generation_config.json").exists()
    )
    assert_close(model(IDS), en.load_model(tiny)(IDS))


@pytest.mark.parametrize("moved", [False, True])
def test_a_mirror_that_lists_only_the_newest_commit_is_trusted_for_that_one_alone(
    hub, tmp_path, capsys, moved
):
    half_filled()
    hub.failing = (f"/revision/{hub.commits['org/base', 'main'][0]}",)
    if moved:
        hub.push("org/base", tmp_path / "old")
    assert (en.load_model("org/base").tokenizer.folder / "generation_config.json").exists() != moved
    assert ("unchecked" in capsys.readouterr().err) == moved


def test_a_file_that_does_not_arrive_is_named_and_fetched_next_time(hub):
    hub.failing = ("chat_template.jinja",)
    for _ in range(2):
        with pytest.raises(InputError, match=r"lacks chat_template\.jinja"):
            en.load_model("org/base")
    hub.failing = ()
    assert en.load_model("org/base").tokenizer.template


def test_offline_the_files_that_may_be_missing_are_named(hub, capsys):
    half_filled()
    constants.HF_HUB_OFFLINE = True
    en.load_model("org/base")
    [warning] = [line for line in capsys.readouterr().err.splitlines() if "Warning" in line]
    assert "chat_template.jinja" in warning and "generation_config.json" in warning


def test_offline_a_cache_that_the_hubs_client_filled_is_judged_by_its_list(hub, capsys):
    snapshot_download("org/base")
    snapshot_download("org/base", revision="v1", ignore_patterns=["generation*"])
    constants.HF_HUB_OFFLINE = True
    assert en.load_model("org/base").tokenizer.template and "Warning" not in capsys.readouterr().err
    with pytest.raises(InputError, match=r"lacks generation_config\.json"):
        en.load_model("org/base@v1")


def test_a_revision_is_honoured(hub, job, cli, tmp_path):
    hub.push("org/base", tmp_path / "old", "refs/pr/2")
    for revision in "v1", hub.old, "refs/pr/2":
        assert_close(en.load_model(f"org/base@{revision}")(IDS), tiny_model(seed=1)(IDS))
    assert (
        "float32" in cli("inspect", "hf://org/base@v1").out and "bfloat16" in cli("inspect", "org/base").out
    )
    cli("train", job, "--set", "model.source=org/base@v1", "--set", "data.tokenizer=org/base@v1")
    config = json.loads((tmp_path / "run/adapter/adapter_config.json").read_text())
    assert (config["base_model_name_or_path"], config["revision"]) == ("org/base", hub.old)
    with pytest.raises(InputError, match="'org/base@v2' has no such revision"):
        en.load_model("org/base@v2")
    with pytest.raises(InputError, match="no such model"):
        en.load_model("org/nothing@v1")


def test_an_adapter_loads_by_its_id(hub, tuned, tmp_path):
    en.lora.save(other := disturb(en.load_model("lora"), 5), tmp_path / "other")
    hub.push("org/lora", tmp_path / "other", "next")
    for name, expected in ("org/lora", tuned), ("org/lora@next", other):
        assert_close(en.load_model(name)(IDS), expected(IDS))
        assert_close(en.load_model("org/base", name)(IDS), expected(IDS))
        assert_close(en.lora.load(en.load_model("org/base"), name)(IDS), expected(IDS))


def test_the_commands_take_an_adapters_id(tuned, job, cli):
    assert "adapter" in cli("inspect", "org/lora").out
    cli("export", "org/base", "--adapter", "org/lora", "-o", "exported")
    cli(
        "merge",
        "org/lora",
        "org/base+org/lora@main",
        "--method",
        "linear",
        "--dtype",
        "float32",
        "-o",
        "merged",
    )
    cli("train", job, "--set", "lora.init_from=org/lora", "--set", "optimizer.lr=1e-12")
    for folder in "exported", "merged", "run":
        assert_close(en.load_model(folder)(IDS), tuned(IDS), 1e-3)


def test_an_adapter_beside_its_base_is_put_on_it(tuned, tiny, tmp_path, cli):
    shutil.copytree(tiny, tmp_path / "lora", dirs_exist_ok=True)
    config = tmp_path / "lora/adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"base_model_name_or_path": "gone"}))
    cli("merge", "lora", "lora", "--method", "linear", "--dtype", "float32", "-o", "merged")
    for model in en.load_model("lora"), en.load_model("lora", "lora"), en.load_model("merged"):
        assert_close(model(IDS), tuned(IDS))


def test_an_adapter_beside_a_config_alone_or_its_merged_copy_goes_on_the_base_it_names(hub, tuned, tmp_path):
    en.export.save_model(tuned, tmp_path / "merged")
    shutil.copy(tmp_path / "merged/config.json", tmp_path / "lora")
    assert_close(en.load_model("lora")(IDS), tuned(IDS))
    shutil.copytree(tmp_path / "merged", tmp_path / "lora", dirs_exist_ok=True)
    hub.push("org/both", tmp_path / "lora")
    assert_close(en.load_model("org/both")(IDS), tuned(IDS))
    assert not np.allclose(en.load_model("org/base")(IDS), tuned(IDS), atol=1e-3)


def test_an_adapter_beside_its_base_trains_further(tuned, tiny, job, cli):
    shutil.copytree(tiny, "lora", dirs_exist_ok=True)
    start = "train", job, "--set", "model.source=lora", "--set", "optimizer.lr=1e-12"
    for more in [], ["--set", "lora.init_from=lora", "--force"]:
        cli(*start, *more)
        assert_close(en.load_model("run")(IDS), tuned(IDS))


@pytest.fixture
def bare(tuned, tmp_path):
    """An adapter's folder with none of the tokenizer's files."""
    return shutil.copytree("lora", tmp_path / "bare", ignore=shutil.ignore_patterns("tok*", "chat*", "gen*"))


def test_an_adapters_templates_are_taken_without_its_tokenizer(hub, bare):
    assert en.load_model(bare).tokenizer.template.source == CHATML
    (bare / "additional_chat_templates").mkdir()
    (bare / "additional_chat_templates/tool_use.jinja").write_text("tools" + CHATML)
    (bare / "chat_template.jinja").write_text("mine" + CHATML)
    hub.push("org/bare", bare)
    en.export.export_model(en.load_model("org/bare"), "exported")
    for tokenizer in en.load_model(bare).tokenizer, en.load_model("exported").tokenizer:
        assert (tokenizer.template.source, tokenizer.tool_template.source) == (
            "mine" + CHATML,
            "tools" + CHATML,
        )


def test_an_adapters_tokenizer_config_adds_tokens_to_the_bases(bare):
    base = en.load_model("org/base").tokenizer
    config = {"eos_token": "<done>", "chat_template": CHATML.replace("<|im_end|>", "<done>")}
    added = {"content": "<done>", "special": True, "normalized": False, "lstrip": False}
    (bare / "tokenizer_config.json").write_text(
        json.dumps(config | {"added_tokens_decoder": {len(base): added}})
    )
    en.export.export_model(model := en.load_model(bare), "exported")
    for tokenizer in model.tokenizer, en.load_model("exported").tokenizer:
        assert tokenizer.eos_id == len(base) and len(base) in tokenizer.encode_prompt("red")
        assert tokenizer.stop_ids == [*base.stop_ids, len(base)]
    (bare / "tokenizer_config.json").write_text(json.dumps(config | {"added_tokens_decoder": {7: added}}))
    with pytest.raises(InputError, match="another vocabulary"):
        en.load_model(bare)
