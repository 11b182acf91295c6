"""Wait for a turn before each step. As a script: `entrenar train MANIFEST` with these settings, taking turns."""

import os
import sys


def wait():
    if os.environ.get("TAKE_TURNS"):
        print("waiting", flush=True)
        sys.stdin.readline()


def main(manifest, *settings):
    import entrenar as en

    class Turns(en.training.Callback):
        def on_start(self, trainer):
            wait()

        def on_step(self, trainer, record):
            wait()

    en.train(manifest, settings, callbacks=[Turns()], force=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
