"""The real llama.cpp and ggml, which `make test-peers` and `make bench` install in .tools/llama."""

import ctypes
import json
import subprocess
import tempfile
from pathlib import Path

import gguf
import numpy as np

HOME = Path(__file__).parents[1] / ".tools/llama"


def run(program, *arguments):
    done = subprocess.run(
        [HOME / "bin" / f"llama-{program}", *map(str, arguments)],
        capture_output=True,
        stdin=subprocess.DEVNULL,
        timeout=600,
    )
    assert done.returncode == 0, done.stderr.decode(errors="replace")[-3000:]
    return done.stdout.decode(errors="replace")


def ggml_quantize(x, type):
    """The blocks that ggml writes for a float32 matrix, on one thread."""
    kind = gguf.GGMLQuantizationType[type.upper()]
    out = np.empty(gguf.quant_shape_to_byte_shape(x.shape, kind), np.uint8)
    function = ctypes.CDLL(str(next(HOME.glob("lib/libggml-base.[sd][oy]*")))).ggml_quantize_chunk
    function.argtypes = [ctypes.c_int, *[ctypes.c_void_p] * 2, *[ctypes.c_int64] * 3, ctypes.c_void_p]
    function(kind, x.ctypes.data, out.ctypes.data, 0, *x.shape, None)
    return out


def tokenize(path, text):
    return json.loads(run("tokenize", "-m", path, "--ids", "--no-escape", "--log-disable", "-p", text))


def last_logits(path, text, *options):
    """The ids of a text, and the logits after it."""
    with tempfile.TemporaryDirectory() as folder:
        exact = ["-ctk", "f32", "-ctv", "f32", "-fa", "off", "-c", 512, "-t", 1, "--no-warmup", "--no-escape"]
        run("debug", "-m", path, "-p", text, "--save-logits", "--logits-output-dir", folder, *exact, *options)
        stem = Path(folder, f"llamacpp-{Path(path).stem}")
        return np.fromfile(f"{stem}-tokens.bin", np.int32).tolist(), np.fromfile(f"{stem}.bin", np.float32)
