"""Damage one file at a time, and run the commands that read it. Each must give a result or a short error.

Cases run in a child process, under a cap on memory and on CPU time, so that a crash or a hang is reported too.
"""

import argparse
import errno
import mmap
import os
import random
import resource
import shutil
import signal
import sys
import tempfile
import traceback
import warnings
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

os.environ.update(
    HF_HUB_OFFLINE="1",
    OMP_NUM_THREADS="1",
    TOKENIZERS_PARALLELISM="false",
    RUST_BACKTRACE="0",
    MPLBACKEND="agg",
)

import psutil
import typer

import entrenar as en
from damage import damaged
from entrenar.cli.commands import app
from entrenar.run import saving
from samples import READERS, make_samples

MEMORY, CPU_SECONDS, LONGEST_MESSAGE = 2 << 30, 20, 2000  # a case may have to compile a number format
COMMANDS = typer.main.get_command(app)


def command(line):
    with (
        open(os.devnull, "w", errors="backslashreplace") as sink,
        redirect_stdout(sink),
        redirect_stderr(sink),
    ):
        COMMANDS.main(line.split(), standalone_mode=False)


def fault_in(line):
    """How a command went wrong, and where, or None if it gave a result or a clear error."""
    try:
        command(line)
    except (en.InputError, en.RunError) as error:
        return (
            f"a message of {len(str(error))} characters: {str(error)[:150]!a}"
            if len(str(error)) > LONGEST_MESSAGE
            else None
        )
    except BaseException as error:  # a panic in the tokenizers library is no Exception
        if isinstance(error, OSError) and error.errno == errno.ENAMETOOLONG:
            return None  # `main` words this one
        if isinstance(error, MemoryError) and "--dry-run" in line:
            return None  # a manifest may ask for a model of any size, and the command then says that it does not fit
        frames = [
            f for f in traceback.extract_tb(error.__traceback__) if f.filename.startswith(en.__path__[0])
        ]
        places = " < ".join(f"{Path(f.filename).stem}.{f.name}:{f.lineno}" for f in frames[:-3:-1])
        return f"{type(error).__name__} at {places}: {str(error)[:150]!a}"
    return None


def tidy():
    for name in "out", "stopped":
        shutil.rmtree(name, ignore_errors=True)
    shutil.copytree("stopped.kept", "stopped")


def case(reader, seed, number):
    """A sound file, what to put in its place, and the commands to run."""
    rng = random.Random(f"{reader} {seed} {number}")
    patterns, lines = rng.choice(READERS[reader])
    path = rng.choice(sorted(path for pattern in patterns.split() for path in Path().glob(pattern)))
    return path, damaged(path, rng), lines


def restore():
    Path("sound.kept").replace(Path("sound").read_text())
    tidy()


def work(reader, seed, numbers, progress):
    """Run some cases, keeping the present one's number and the count of faults in `progress`."""
    limit = psutil.Process().memory_info().vms + MEMORY
    resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    for progress[0] in numbers:
        path, data, lines = case(reader, seed, progress[0])
        Path("sound").write_text(str(path))
        path.rename("sound.kept")
        path.write_bytes(data)
        signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)  # its signal ends the process, even inside a kernel
        signal.alarm(30 * CPU_SECONDS)
        for line in lines:
            if fault := fault_in(line):
                progress[1] += 1
                print(f"{reader} {progress[0]}, {path}, `{line}`: {fault}", flush=True)
        restore()


def fuzz(reader, seed, numbers):
    """The number of faults found."""
    for line in sorted({line for _, lines in READERS[reader] for line in lines}):
        command(line)  # sound files must pass, and this compiles what they need
        tidy()
    progress = memoryview(mmap.mmap(-1, 16)).cast("q")
    while numbers:
        if not (child := os.fork()):
            try:
                work(reader, seed, numbers, progress)
                os._exit(0)
            finally:
                traceback.print_exc()
                os._exit(1)
        if status := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]):
            progress[1] += 1
            ending = "hung" if -status in (signal.SIGPROF, signal.SIGALRM) else f"died with status {status}"
            print(f"{reader} {progress[0]}, {Path('sound').read_text()}: {ending}", flush=True)
            restore()
        numbers = numbers[numbers.index(progress[0]) + 1 :]
    return progress[1]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("readers", nargs="*", help=f"any of: {', '.join(READERS)}")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=500, help="cases for each reader")
    parser.add_argument(
        "--case", type=int, help="leave this case's damaged file, and its sound fellows, in a folder"
    )
    options, faults = parser.parse_args(), 0
    warnings.simplefilter("ignore")
    os.chdir(folder := tempfile.mkdtemp(prefix="fuzz-"))
    make_samples(command)
    saving.write_report = lambda run: None  # it draws for a second, from what the monitor reads too
    if options.case is not None:
        path, data, lines = case(options.readers[0], options.seed, options.case)
        path.write_bytes(data)
        return print(
            f"Damaged {folder}/{path}. Try there:", *(f"entrenar {line}" for line in lines), sep="\n"
        )
    try:
        for reader in options.readers or READERS:
            faults += (found := fuzz(reader, options.seed, range(options.count)))
            print(f"{reader}: {options.count} cases, {found} faults", flush=True)
    finally:
        shutil.rmtree(folder)
    sys.exit(bool(faults))


if __name__ == "__main__":
    main()
