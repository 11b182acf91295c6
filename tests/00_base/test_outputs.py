"""Writing destroys nothing: not a user's files, not an input, and not what another writer has just finished."""

import os
import shutil
import signal
import threading
from pathlib import Path

import pytest

import entrenar as en
from entrenar.base import InputError, files
from entrenar.export import exporting
from entrenar.training import Callback
from support import ROOT, tiny_model

WRITERS = {
    "export": lambda tiny: ["export", tiny, "-o", "out"],
    "quantize": lambda tiny: ["quantize", tiny, "--type", "int8", "-o", "out"],
    "merge": lambda tiny: ["merge", tiny, "-o", "out"],
}


def contents(folder="."):
    return {path: path.is_file() and path.read_bytes() for path in Path(folder).rglob("*")}


def plant(folder, name):
    path = Path(folder, name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("mine")


def refused(cli, *arguments):
    """The message of a command that must stop with everything as it was."""
    before = contents()
    message = cli(*arguments, status=2).err
    assert contents() == before
    return message


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("writer", WRITERS)
def test_force_replaces_its_own_kind_and_names_any_other_file(writer, tiny, cli):
    arguments = [*WRITERS[writer](tiny), "--force"]
    plant("out", "config.json")
    assert "holds config.json and no" in refused(cli, *arguments)
    shutil.rmtree("out")
    for name in "README.md", ".git/HEAD", "model-old.safetensors", "vocab.txt/inside", "adapter_config.json":
        cli(*arguments)
        plant("out", name)
        assert "not earlier output of this kind: it holds" in (message := refused(cli, *arguments))
        assert name.split("/")[0] in message
        files.remove(Path("out", name.split("/")[0]))
    Path("out/vocab.txt").symlink_to(tiny / "config.json")
    assert "the link vocab.txt" in refused(cli, *arguments)


def test_the_python_functions_keep_a_users_files_too(tiny):
    model = en.lora.apply(en.load_model(tiny), rank=2)
    for number, write in enumerate([en.export.save_model, en.export.export_model, en.lora.save]):
        write(model, f"out{number}")
        write(model, f"out{number}", force=True)
        plant(f"out{number}", "notes.txt")
        with pytest.raises(InputError, match=r"notes\.txt"):
            write(model, f"out{number}", force=True)


def test_what_the_first_release_wrote_can_be_replaced(tiny, cli):
    shutil.copytree(ROOT / "tests/stored/0.1", ".", dirs_exist_ok=True)
    cli("export", tiny, "-o", "chat/quantized", "--force")
    cli("train", "chat.yaml", "--force")
    cli("train", "table.yaml", "--force")
    cli("export", tiny, "-o", "base", "--force")
    assert en.load_model("base").config["hidden_size"] == en.load_model(tiny).config["hidden_size"]
    assert en.Run("chat").summary["started"] > en.Run(ROOT / "tests/stored/0.1/chat").summary["started"]


def test_train_keeps_a_users_files_inside_a_run(job, cli):
    settings = ["--set", "training.checkpoint={save_every: 1, keep_last: 1}"]
    cli("train", job, *settings)
    for name in "adapter/README.md", "checkpoints/notes.txt", "checkpoints/step-3/notes.txt", "tensorboard/a":
        plant("run", name)
        assert Path(name).name in refused(cli, "train", job, "--force")
        Path("run", name).unlink()
    for name in "model", "quantized":  # a LoRA run with no `quantize` section wrote neither
        cli("export", "run/adapter", "-o", f"run/{name}")
        assert f"{name}, which was not written by a run" in refused(cli, "train", job, "--force")
        shutil.rmtree(f"run/{name}")
    longer = ["train", job, *settings, "--set", "training.max_steps=5", "--resume"]
    plant("run", "adapter/README.md")
    assert "README.md" in refused(cli, *longer)
    Path("run/adapter/README.md").rename("run/checkpoints/step-3/README.md")
    plant("run", ".notes.0123abcd.old")
    cli(*longer)
    assert os.listdir("run/checkpoints/step-3") == ["README.md"] and Path("run/.notes.0123abcd.old").exists()


@pytest.mark.parametrize("flag", ["--force", "--resume"])
def test_train_takes_nothing_from_a_folder_that_holds_no_run(flag, job, tiny, cli):
    arguments = ["--set", "output.dir=.", flag]
    shutil.copytree(tiny, "model")
    assert "model, which was not written by a run" in refused(cli, "train", job, *arguments)
    shutil.rmtree("model")
    shutil.copy(job, "manifest.yaml")
    assert "which it reads" in refused(cli, "train", "manifest.yaml", *arguments)
    assert "manifest.yaml, which was not" in refused(cli, "train", job, *arguments)
    Path("summary.json").write_text("{}")
    assert "which was not written by a run" in refused(cli, "train", job, *arguments)


def test_a_manifest_put_back_over_a_runs_own_is_not_overwritten(job, cli):
    cli("train", job, "--set", "output.dir=.")
    shutil.copy(job, "manifest.yaml")
    assert "manifest.yaml" in refused(cli, "train", "manifest.yaml", "--set", "output.dir=.", "--resume")


def test_no_command_replaces_its_input(job, tiny, cli):
    shutil.copytree(tiny, "base")
    cli("train", job, "--set", "model.source=base")
    cli("export", "base", "-o", "base.gguf")
    cli("export", "run", "-o", "lora.gguf", "--adapter-only")
    Path("link").symlink_to("base")
    Path("link.gguf").symlink_to("base.gguf")
    shutil.copytree(Path("base").resolve(), "links", copy_function=os.symlink)
    for command in [
        "export base -o base", "quantize base -o link --type int8", "export links -o base", "export run -o base",
        "export base.gguf -o link.gguf", "export base --adapter lora.gguf -o lora.gguf",
        "export base.gguf --adapter run -o base.gguf --adapter-only", "merge run -o link", "merge links -o base",
        "check run --trace run/summary.json",
    ]:  # fmt: skip
        assert "would replace the input" in refused(cli, *command.split(), "--force"), command
    with pytest.raises(InputError, match="would replace the input"):
        en.export.save_model(en.load_model("run"), "base", force=True)
    en.export.save_model(en.load_model("base"), "base", force=True)


def test_predict_replaces_neither_its_rows_nor_its_model(cli):
    shutil.copytree(ROOT / "tests/stored/0.1", ".", dirs_exist_ok=True)
    for output in "table.csv", "table/model/config.json", "table/metrics.jsonl":
        message = refused(cli, "predict", "table", "--data", "table.csv", "-o", output, "--force")
        assert "would replace the input" in message


@pytest.mark.parametrize("name", ["out.gguf", "out"])
@pytest.mark.parametrize("force", [False, True])
def test_of_two_exports_to_one_name_one_wins_whole(name, force, monkeypatch):
    slow, quick, check = tiny_model(1), tiny_model(2), exporting.check_bytes
    quick.tokenizer.template = None  # so that its Modelfile differs
    alone = []
    for model in quick, slow:
        en.export.export_model(model, name, force=True)
        alone.append(contents())
    for path in Path().iterdir():
        files.remove(path)

    def overtake(*arguments):
        monkeypatch.setattr(exporting, "check_bytes", check)
        en.export.export_model(quick, name)

    monkeypatch.setattr(exporting, "check_bytes", overtake)
    if force:
        en.export.export_model(slow, name, force=True)
    else:
        with pytest.raises(InputError, match="exists"):
            en.export.export_model(slow, name)
    assert contents() == alone[force]


@pytest.mark.skipif(os.name == "nt", reason="Windows has no SIGHUP")
@pytest.mark.parametrize("name", ["out.gguf", "out"])
@pytest.mark.parametrize("stop", ["SIGTERM", "SIGHUP"])
def test_a_signal_during_an_export_leaves_the_old_output_or_the_new(name, stop, monkeypatch):
    number, replace = getattr(signal, stop), Path.replace
    en.export.export_model(tiny_model(2), name)
    new = contents()
    en.export.export_model(tiny_model(1), name, force=True)

    def signalling(path, target):
        if target.parent == Path.cwd():
            signal.raise_signal(number)
        return replace(path, target)

    before = signal.signal(number, signal.SIG_DFL)
    for place, expected in [
        ((exporting, "check_bytes", lambda *_: signal.raise_signal(number)), contents()),
        ((Path, "replace", signalling), new),
    ]:
        with monkeypatch.context() as patch, pytest.raises(SystemExit, match=str(128 + number)):
            patch.setattr(*place)
            en.export.export_model(tiny_model(2), name, force=True)
        assert contents() == expected
    assert signal.signal(number, before) == signal.SIG_DFL


def test_a_second_run_in_another_thread_is_refused(job):
    errors = []

    def second():
        with pytest.raises(InputError, match="Another thread") as caught:
            en.train(job, ["output.dir=second"])
        errors.append(caught.value)

    class Meanwhile(Callback):
        def on_start(self, trainer):
            (thread := threading.Thread(target=second)).start()
            thread.join()

    assert en.train(job, callbacks=[Meanwhile()]).status == "completed"
    assert errors and not Path("second").exists()
