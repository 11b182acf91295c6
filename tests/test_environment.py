"""What other programs' environment variables mean to us, and systems that lack a call."""

import ctypes
import os
from types import SimpleNamespace

import psutil
import pytest

from entrenar.distributed import sharding
from entrenar.distributed.world import World, launched
from entrenar.kernels import threads

STEP = {"SLURM_STEP_NUM_TASKS": 4, "SLURM_PROCID": 0, "SLURM_TASK_PID": os.getppid()}
SHELL = STEP | {"SLURM_PTY_PORT": 40123}
PMI2 = {"PMI_JOBID": "7.0", "PMI_SIZE": 4, "PMI_RANK": 0}
LAUNCHES = {
    "srun": (STEP | PMI2, None, (0, 4)),
    "srun with PMIx": (STEP | {"SLURM_PROCID": 3}, None, (3, 4)),
    "sbatch": ({"SLURM_NTASKS": 4, "SLURM_PROCID": 0}, None, (0, 1)),
    "srun --pty bash": (SHELL, "/dev/pts/1", (0, 1)),
    "srun --pty --mpi=pmi2 bash": (SHELL | PMI2, "/dev/pts/1", (0, 1)),
    "a container in that shell": (SHELL | {"SLURM_TASK_PID": 2**30}, None, (0, 1)),
    "srun --pty entrenar": (SHELL | PMI2 | {"SLURM_TASK_PID": os.getpid()}, "/dev/pts/1", (0, 4)),
    "srun of a script in that shell": (SHELL | PMI2, None, (0, 4)),
    "mpiexec in that shell": (SHELL | PMI2 | {"PMI_SIZE": 2, "MPI_LOCALNRANKS": 2}, "/dev/pts/1", (0, 2)),
    "our own ranks in that shell": (SHELL | {"PMI_SIZE": 2, "PMI_RANK": 1}, "/dev/pts/1", (1, 2)),
    "mpirun in that shell": (SHELL | PMI2 | {"OMPI_COMM_WORLD_SIZE": 2, "OMPI_COMM_WORLD_RANK": 1}, "/dev/pts/1", (1, 2)),
}  # fmt: skip


@pytest.mark.parametrize("variables, terminal, place", LAUNCHES.values(), ids=LAUNCHES)
def test_a_command_typed_in_a_slurm_shell_runs_alone(monkeypatch, variables, terminal, place):
    monkeypatch.setattr(psutil.Process, "terminal", lambda _: terminal)
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))
    assert launched() == place


def test_ranks_wait_and_free_memory_without_the_calls_that_windows_lacks(monkeypatch):
    def gather(own, shown):
        shown[:] = own
        return SimpleNamespace(Test=[True, False].pop)

    monkeypatch.delattr(os, "sched_yield")
    monkeypatch.setattr(ctypes, "CDLL", os.fspath)  # which refuses None, as Windows does
    sharding._give_back_memory()
    assert World(SimpleNamespace(COMM_WORLD=SimpleNamespace(rank=0, size=1, Iallgather=gather))).meet(5) == [
        5
    ]


def test_threads_keep_within_the_cpu_quota(monkeypatch):
    monkeypatch.setattr(threads, "cpu_quotas", lambda: [8, 1])
    assert threads.usable_cores() == 1
