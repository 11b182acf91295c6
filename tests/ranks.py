"""What tests/16_distributed/test_distributed.py runs inside its ranks. A launch costs seconds, so each function holds many cases."""

import json
import os
import signal
from contextlib import chdir
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from mpi4py import MPI

import entrenar as en
from entrenar.distributed import buckets, sharding
from entrenar.training import Callback, sharing

STRATEGIES = ["ddp", "deepspeed", "fsdp"]
RANK = en.distributed.rank()
mock.patch("entrenar.run.saving.write_report").start()
mock.patch("entrenar.kernels.cache_folder", lambda: Path("cache/kernels").resolve()).start()  # for teachers


def train(folder, *settings, strategy="ddp", **options):
    shared = [f"training.distributed.strategy={strategy}", "data.loader.batch_size=2", f"output.dir={folder}"]
    return en.train("train.yaml", [*settings, *shared], **options)


def each_case(cases):
    buckets.BUCKET_BYTES = sharding.BUCKET_BYTES = (
        8192  # so that tiny models have several, and tensors larger than one
    )
    if RANK == 1:  # it alone recomputes layers, so the ranks ask for different things
        mock.patch("entrenar.models.blocks.CHECKPOINT_TOKENS", 200).start()
    for name, settings in cases.items():
        for strategy in STRATEGIES:
            train(f"{name}-{strategy}", *settings, strategy=strategy)


def on_rank(rank, step, action):
    """Do something on one rank as it begins a step's forward passes."""
    accumulate = sharing.accumulate

    def patched(trainer, *arguments):
        if (rank, step) == (RANK, trainer.step + 1):
            action()
        return accumulate(trainer, *arguments)

    return mock.patch.object(sharing, "accumulate", patched)


def stop_and_resume(busy):
    """Each run is stopped on another rank, and goes on under another strategy or the same."""
    for rank, strategy in enumerate(STRATEGIES):
        train(f"unbroken-{strategy}", *busy, strategy=strategy)
        for folder, then in (f"same-{strategy}", strategy), (f"other-{strategy}", STRATEGIES[rank - 1]):
            with (
                on_rank(rank, 6, lambda: signal.raise_signal(signal.SIGINT)),
                pytest.raises(KeyboardInterrupt),
            ):
                train(folder, *busy, strategy=strategy)
            assert RANK or (en.Run(folder).status, len(en.Run(folder).steps)) == ("interrupted", 5)
            train(folder, *busy, strategy=then, resume=True)
    train("begun-alone", *busy, strategy="fsdp", resume=True)
    with on_rank(0, 6, lambda: signal.raise_signal(signal.SIGTERM)), pytest.raises(SystemExit, match="143"):
        train("ended-alone", *busy, strategy="fsdp")


def failures():
    """Every rank raises, and all can go on to another run."""
    for strategy in STRATEGIES:
        with (
            on_rank(2, 2, lambda: 1 / 0),
            pytest.raises(ZeroDivisionError if RANK == 2 else en.RunError) as raised,
        ):
            train(f"failed-{strategy}", strategy=strategy)
        assert RANK == 2 or ("Rank 2: " in str(raised.value) and "ZeroDivisionError" in str(raised.value))
        assert RANK or en.Run(f"failed-{strategy}").status == "failed"
        unused = (
            "distillation={teacher: other, layers: {}}",
            "training.distributed.find_unused_parameters=false",
        )
        with pytest.raises(en.RunError, match=r"layers\.projections\.1\.weight got no gradient"):
            train(f"unused-{strategy}", *unused, strategy=strategy)
    with pytest.raises(en.InputError, match="holds a run already"):
        train("failed-ddp")
    with pytest.raises(en.InputError, match=r"data\.train differs between rank 0 and rank 1"):
        train("stale", f"data.train={'val' if RANK == 1 else 'train'}.jsonl")
    with pytest.raises(en.InputError, match="the launcher started 3 ranks"):
        train("miscounted", "training.distributed.world_size=2")


class Looking(Callback):
    """A user's callback that runs the model, on the leader alone."""

    def on_step(self, trainer, record):
        self.logits = trainer.model([[1, 2, 3]]).numpy()


def only_the_leader_has_the_folder():
    os.mkdir(home := f"home-{RANK}")
    for name in "train.yaml", "train.jsonl", "val.jsonl":
        Path(home, name).write_bytes(Path(name).read_bytes())
    with chdir(home):
        looking = Looking()
        run = train(
            "run", "training={duration: 0.5s}", "scheduler.name=cosine", strategy="fsdp", callbacks=[looking]
        )
        assert run.path.exists() == hasattr(looking, "logits") == (RANK == 0)
        if not RANK:
            assert run.summary["stop_reason"] == "duration"
            np.testing.assert_allclose(looking.logits, en.load_model(run)([[1, 2, 3]]).numpy(), atol=1e-5)


def what_is_held():
    """Note the bytes that a rank holds at each update, and the collectives in a step."""
    update, found = sharing.Strategy.update, {}

    def measured(alone, trainer):
        update(alone, trainer)
        strategy, owned = trainer.strategy.rank.shards, trainer.optimizer.parameters()
        stored = [vars(p)["storage"] for p in trainer.model.parameters() if "storage" in vars(p)]
        found[name] = {
            "weights": sum(array.nbytes for array in [*stored, *getattr(strategy, "_shares", {}).values()]),
            "gradients": sum(p.grad.data.nbytes for p in owned),
            "moments": sum(
                np.size(x) * 4 for state in trainer.optimizer.state.values() for x in state.values()
            ),
            "layers present": len(getattr(strategy, "_present", ())),
            "views": [p.grad.data.base is not None for p in owned if p.numel()],
        }

    with mock.patch.object(sharing.Strategy, "update", measured):
        for strategy in STRATEGIES:
            for view in "true", "false":
                name = f"{strategy}-{view}"
                settings = (
                    "lora=null",
                    "training.max_steps=2",
                    f"training.distributed.gradient_as_bucket_view={view}",
                )
                train(f"held-{name}", *settings, strategy=strategy)
    Path(f"held-{RANK}.json").write_text(json.dumps(found))


def everything_else(busy):
    for part in lambda: stop_and_resume(busy), failures, only_the_leader_has_the_folder, what_is_held:
        part()


def main(name, *arguments):
    try:
        globals()[name](*arguments)
    except BaseException:
        import traceback

        traceback.print_exc()
        MPI.COMM_WORLD.Abort(1)
        raise  # Abort can return before the launcher has acted
