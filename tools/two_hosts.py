"""Train across two hosts made of network namespaces, and compare with one process. It needs Linux, root and iproute2.

The hosts are joined by one virtual cable and reach nothing else. Each has its own name and working folder, so only
the first can see the run. Then a rank on the second host is killed, and the run is resumed.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
import psutil

import entrenar as en

BIN, EXAMPLE = Path(sys.executable).parent, Path(__file__).parents[1] / "examples/commands"
HOSTS = {f"entrenar-{os.getpid()}-{n}": f"10.77.0.{n}" for n in (1, 2)}
FIRST, SECOND = HOSTS
MANIFEST = {
    "model": {"architecture": {"type": "transformer", "hidden_size": 64, "num_hidden_layers": 3}},
    "data": {"train": "rows.jsonl", "loader": {"batch_size": 3}},
    "optimizer": {"eps": 1e-5},
    "training": {"max_steps": 12, "checkpoint": {"save_every": 4, "keep_last": 1}},
}
# mpiexec calls this as it would ssh: with an option, a host and a command.
REMOTE_SHELL = """#!/bin/sh
name=entrenar-{pid}-${{2##*.}}; shift 2
exec ip netns exec "$name" unshare --uts sh -c "hostname $name; mount -t tmpfs tmpfs /dev/shm; exec $*"
"""


def ip(*arguments: str) -> str:
    return subprocess.check_output(["ip", *arguments], text=True)


@contextmanager
def network() -> Iterator[None]:
    with ExitStack() as stack:
        for host in HOSTS:
            ip("netns", "add", host)
            stack.callback(ip, "netns", "delete", host)
            stack.callback(end_all_on, host)
        ip("link", "add", "cable", "netns", FIRST, "type", "veth", "peer", "name", "cable", "netns", SECOND)
        for host, address in HOSTS.items():
            ip("-n", host, "address", "add", f"{address}/24", "dev", "cable")
            for link in "cable", "lo":
                ip("-n", host, "link", "set", link, "up")
        yield


def processes_on(host: str) -> list[psutil.Process]:
    return [psutil.Process(int(pid)) for pid in ip("netns", "pids", host).split()]


def end_all_on(host: str) -> None:
    for process in processes_on(host):
        process.kill()


def bytes_from_second() -> int:
    return json.loads(ip("-n", SECOND, "-j", "-s", "link", "show", "cable"))[0]["stats64"]["tx"]["bytes"]


def start(folder: Path, name: str, *more: str) -> subprocess.Popen:
    """One rank on each host. TCP is forced, since UCX can tell that they are on one kernel."""
    train = [BIN / "entrenar", "train", "train.yaml", "--set", f"output.dir={name}", *more]
    command = [
        folder / "remote", "-x", HOSTS[FIRST], BIN / "mpiexec", "-launcher", "ssh", "-launcher-exec", folder / "remote",
        "-iface", "cable", "-hosts", ",".join(HOSTS.values()), "-genv", "UCX_TLS", "self,tcp", "-genv", "OMP_NUM_THREADS", "1",
        "-n", "1", "-wdir", folder / FIRST, *train, ":", "-n", "1", "-wdir", folder / SECOND, *train,
    ]  # fmt: skip
    return subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL)


def gap(run: Path, alone: en.Run) -> float:
    ours = [step["loss"] for step in en.Run(run).steps]
    theirs = [step["loss"] for step in alone.steps[: len(ours)]]
    np.testing.assert_allclose(ours, theirs, rtol=1e-4)
    return float(np.abs(np.divide(ours, theirs) - 1).max())


def main(folder: Path) -> None:
    (folder / "remote").write_text(REMOTE_SHELL.format(pid=os.getpid()))
    (folder / "remote").chmod(0o755)
    rows = [json.loads(line)["messages"] for line in (EXAMPLE / "train.jsonl").read_text().splitlines()]
    texts = "".join(json.dumps({"text": " ".join(turn["content"] for turn in row)}) + "\n" for row in rows)
    (folder / FIRST).mkdir()
    (folder / FIRST / "rows.jsonl").write_text(texts)
    (folder / FIRST / "train.yaml").write_text(json.dumps(MANIFEST))
    shutil.copytree(folder / FIRST, folder / SECOND)
    alone = en.train(folder / FIRST / "train.yaml", ["data.loader.batch_size=6", "training.max_steps=60"])

    for strategy in "ddp", "deepspeed", "fsdp":
        before = bytes_from_second()
        assert start(folder, strategy, "--set", f"training.distributed.strategy={strategy}").wait(600) == 0
        run, crossed = folder / FIRST / strategy, bytes_from_second() - before
        counted = en.Run(run).summary["distributed"]["ranks"][1]["bytes_sent"]
        assert crossed >= 0.9 * counted and not (folder / SECOND / strategy).exists()
        print(
            f"{strategy}: losses within {gap(run, alone):.1e} of one process's. "
            f"The second host counted {counted / 1e6:.1f} MB sent, and its cable {crossed / 1e6:.1f} MB."
        )

    longer = "--set", "training.distributed.strategy=fsdp", "--set", "training.max_steps=60"
    job = start(folder, "killed", *longer)
    while not any((folder / FIRST / "killed").glob("checkpoints/step-*")):
        assert job.poll() is None
        time.sleep(0.02)
    next(process for process in processes_on(SECOND) if "train" in process.cmdline()).kill()
    began, status = time.monotonic(), job.wait(600)
    while any(ip("netns", "pids", host) for host in HOSTS):
        assert time.monotonic() < began + 600
        time.sleep(0.02)
    took = time.monotonic() - began
    assert status
    assert start(folder, "killed", *longer, "--resume").wait(600) == 0
    print(f"A rank was killed, and all ended in {took:.1f} s.", end=" ")
    print(f"Resumed, the losses are within {gap(folder / FIRST / 'killed', alone):.1e}.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name, network():
        main(Path(name))
