"""Every kernel is compiled for an A100 and an H100, by the route that a real run takes. It needs no GPU."""

import inspect
import re

import cupy
import pytest

import stand_in
from entrenar.kernels.cuda import compiler

PARAMETERS = {int: "64", float: "32"}


@pytest.mark.parametrize("name", compiler.KERNELS)
def test_it_compiles_with_no_float64_and_takes_what_the_launcher_passes(name):
    kernel = compiler.KERNELS[name]
    for capability in (8, 0), (9, 0):
        ptx = kernel.ptx(capability)
        assert ".target sm_{}{}".format(*capability) in ptx and ".f64" not in ptx
        (parameters,) = re.findall(r"\.entry\s+[\w$]+\((.*?)\)", ptx, re.S)
        assert re.findall(r"\.param \.[ubf](\d+)", parameters) == [
            PARAMETERS.get(h, "64") for h in kernel.fields
        ]
        assert (
            ".extern" not in ptx and ".local" not in ptx and "call" not in re.findall(r"^\s*(\w+)", ptx, re.M)
        )
        if name.startswith("flash"):
            sizes = re.findall(r"\.shared \.align 32 \.b8 \S+\[(\d+)\]", ptx)
            assert len(sizes) == 2 and sum(map(int, sizes)) <= 48 << 10 and "wmma.mma" in ptx
        assert compiler.assemble(ptx, capability).startswith(b"\x7fELF")


def test_machine_code_is_kept_and_a_damaged_copy_is_made_again(tmp_path, monkeypatch):
    monkeypatch.setattr(compiler, "_folder", lambda: tmp_path)
    kernel = compiler.KERNELS["updates._sgd"]
    code, entry = kernel.binary((9, 0))
    assert code.startswith(b"\x7fELF") and entry.encode() + b"\0" in code
    with monkeypatch.context() as patch:
        patch.setattr(compiler, "assemble", None)
        assert kernel.binary((9, 0)) == (code, entry)
    (file,) = tmp_path.iterdir()
    file.write_bytes(file.read_bytes()[:-9])
    assert len(kernel.binary((9, 0))[0]) > len(code) - 9 + 1 and file.stat().st_size > len(code)


def test_the_stand_in_offers_only_what_cupy_does():
    assert all(hasattr(cupy.cuda, name) for name in vars(stand_in.cuda).keys() - {"cublas"})
    assert hasattr(cupy.cuda.Module, "load") and hasattr(cupy.cuda.Module, "get_function")
    assert hasattr(cupy.cuda.Device, "use") and hasattr(cupy.cuda.Device, "compute_capability")
    for name, ours in vars(stand_in.cuda.runtime).items():
        assert callable(theirs := getattr(cupy.cuda.runtime, name)) or theirs == ours


def test_the_stand_in_has_the_arguments_and_numbers_of_cublas():
    try:
        blas = cupy.cuda.cublas
    except ImportError:
        pytest.skip("needs the cuBLAS library, which the extra `cuda` installs")
    for name, ours in vars(stand_in.cuda.cublas).items():
        if callable(ours):
            signature = getattr(blas, name).__doc__.splitlines()[0]
            assert re.findall(r"(\w+)[,)]", signature) == list(inspect.signature(ours).parameters)
        else:
            assert getattr(blas, name) == ours
