from concurrent.futures import ThreadPoolExecutor

from support import python

USE = "import numpy as np; from entrenar import kernels; print(kernels.sum_of_squares(np.ones(10**5, np.float32)))"


def test_two_cold_processes_succeed_and_a_third_compiles_nothing(tmp_path):
    with ThreadPoolExecutor(2) as pool:
        cold = list(pool.map(lambda _: python(USE, NUMBA_CACHE_DIR=tmp_path), range(2)))
    warm = python(USE, NUMBA_CACHE_DIR=tmp_path)
    assert {done.stdout for done in [*cold, warm]} == {"100000.0\n"}
    assert any("Compiling" in done.stderr for done in cold) and warm.stderr == ""

    for file in tmp_path.rglob("*.nbc"):
        file.write_bytes(file.read_bytes()[:100])
    assert python(USE, NUMBA_CACHE_DIR=tmp_path).stdout == warm.stdout


def test_kernels_run_where_nothing_can_be_written(tmp_path):
    (home := tmp_path / "a file").touch()  # even root cannot write beneath it
    assert python(USE, HOME=home, XDG_CACHE_HOME="", NUMBA_CACHE_DIR="").stdout == "100000.0\n"


QUICK = """
import sys, entrenar
from entrenar.cli import main
for sys.argv[1:] in ["--help"], ["train", "--help"], ["init"], ["validate", sys.argv[1]]:
    try:
        main()
    except SystemExit as ended:
        assert not ended.code
print(sorted({"numba", "pandas", "matplotlib", "torch"} & set(sys.modules)))
"""


def test_import_help_and_validate_load_nothing_heavy(job):
    assert python(QUICK, job).stdout.endswith("is valid.\n[]\n")


def test_importing_every_package_compiles_nothing(tmp_path):
    code = "import sys; from entrenar import *; print(sorted({'pandas', 'matplotlib', 'torch', 'fastcore'} & set(sys.modules)))"
    done = python(code, NUMBA_CACHE_DIR=tmp_path)
    assert (done.stdout, done.stderr) == ("[]\n", "") and not list(tmp_path.rglob("*.nbc"))
