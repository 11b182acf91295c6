import json
import os
import sys
from types import SimpleNamespace

import hypothesis
import pytest

import entrenar as en
import gpus
from entrenar.cli import main
from merging import make_family
from support import chats, tiny_model, write_rows

os.environ["MPLBACKEND"] = "agg"
collect_ignore_glob = ["01_kernels_cuda"] * (sys.platform == "darwin")  # CuPy has no wheels for macOS
# A mutant needs only to fail: `make mutants` does not wait for the smallest example.
phases = (
    [hypothesis.Phase.explicit, hypothesis.Phase.generate]
    if "MUTANTS" in os.environ
    else list(hypothesis.Phase)
)
hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=25, phases=phases
)
hypothesis.settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--gpu", action="store_true", help="Test CUDA on this machine's GPU, and not in the simulator."
    )
    parser.addoption(
        "--device", choices=["cpu", "cuda"], default="cpu", help="What `auto` means in every test."
    )


def pytest_configure(config):
    if not config.getoption("gpu"):
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


@pytest.fixture
def gpu(request):
    """An open GPU."""
    pytest.importorskip("cupy")
    with gpus.opened(request.config.getoption("gpu")) as patch:
        yield patch


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    """Run a test on each back end."""
    if request.param == "cuda":
        request.getfixturevalue("gpu")
    return request.param


@pytest.fixture(autouse=True)
def automatic_device(request):
    if request.config.getoption("device") == "cuda":
        request.getfixturevalue("gpu")


@pytest.fixture(scope="session", autouse=True)
def own_token_cache(tmp_path_factory):
    """Large files' tokens stay out of the user's cache."""
    os.environ["ENTRENAR_TOKEN_CACHE"] = str(tmp_path_factory.mktemp("tokens"))
    os.environ.pop("ENTRENAR_TOKEN_CACHE_GB", None)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a tiny chat model, stored as bfloat16. Do not change it."""
    folder = tmp_path_factory.mktemp("models") / "tiny"
    en.export.save_model(tiny_model(), folder, "bf16")
    return folder


@pytest.fixture
def job(tiny, tmp_path, monkeypatch):
    """`train.yaml` in the working folder: three LoRA steps on the tiny model, into `run`."""
    monkeypatch.chdir(tmp_path)
    write_rows("train.jsonl", chats(10))
    write_rows("val.jsonl", chats(4, seed=1))
    manifest = {
        "model": {"source": str(tiny)},
        "data": {"train": "train.jsonl", "val": "val.jsonl", "loader": {"batch_size": 4}},
        "lora": {"rank": 3},
        "optimizer": {"lr": 0.01},
        "output": {"dir": "run"},
    }
    (tmp_path / "train.yaml").write_text(json.dumps(manifest))
    return tmp_path / "train.yaml"


@pytest.fixture
def several_threads():
    """`make test` gives each worker one thread. With this, kernels share their work among three."""
    before = en.get_num_threads()
    en.set_num_threads(3)
    yield
    en.set_num_threads(before)


@pytest.fixture
def cli(capsys, monkeypatch):
    """Run a command in this process, and check its exit status."""

    def run(*arguments, status=0):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["entrenar", *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            main()
        out, err = capsys.readouterr()
        assert (ended.value.code or 0) == status, err
        return SimpleNamespace(out=out, err=err)

    return run


@pytest.fixture(scope="session")
def family_folder(tmp_path_factory):
    return make_family(tmp_path_factory.mktemp("family"))


@pytest.fixture
def family(family_folder, tmp_path, monkeypatch):
    """Links to some tiny models and adapters, in the working folder. Do not change what they point to."""
    monkeypatch.chdir(tmp_path)
    for path in family_folder.iterdir():
        (tmp_path / path.name).symlink_to(path)
    return tmp_path


@pytest.fixture(autouse=True)
def same_draws():
    """So that no test's weights depend on the tests that its worker ran before."""
    en.manual_seed(0)
