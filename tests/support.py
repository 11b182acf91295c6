"""A tiny chat model, rows for it, and ways to run the commands. No size is a multiple of another, or of a vector."""

import json
import mmap
import os
import subprocess
import sys
from pathlib import Path

import numpy as np

import entrenar as en
from entrenar.data.tokenizer import Tokenizer, train_tokenizer
from entrenar.models.generation import Writing, decode

ROOT = Path(__file__).parents[1]
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
TINY = {
    "vocab_size": 307, "hidden_size": 36, "intermediate_size": 52, "num_hidden_layers": 2, "head_dim": 10,
    "num_attention_heads": 6, "num_key_value_heads": 2, "max_position_embeddings": 400, "tie_word_embeddings": True,
}  # fmt: skip
WORDS = ["red", "green", "blue", "cat", "dog", "bird", "runs", "sleeps", "sings", "here", "there", "today"]


def chat(*turns):
    return {"messages": [{"role": ("user", "assistant")[i % 2], "content": t} for i, t in enumerate(turns)]}


def chats(count, seed=0):
    """Generated rows of unequal length: the answer is the question backwards."""
    rng = np.random.default_rng(seed)
    questions = [rng.choice(WORDS, rng.integers(1, 9)) for _ in range(count)]
    return [chat(" ".join(words), " ".join(words[::-1])) for words in questions]


def pairs(count, seed=0):
    """Generated pairs, in which the rejected answer goes on for too long."""
    sides = ([turn["content"] for turn in row["messages"]] for row in chats(count, seed))
    return [
        {"prompt": asked, "chosen": answer, "rejected": f"dog {answer} {asked}"} for asked, answer in sides
    ]


def write_rows(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def tiny_tokenizer(template=CHATML):
    backend = train_tokenizer([" ".join(WORDS), "user assistant"], 300).backend
    backend.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    return Tokenizer(backend, {"eos_token": "<|im_end|>", "pad_token": "<|im_end|>"}, template)


def tiny_model(seed=0, **config):
    """A random Llama whose weights are large enough for every one to matter."""
    model, rng = en.models.Llama(TINY | config), np.random.default_rng(seed)
    for parameter in model.parameters():
        parameter.data[...] = rng.normal(parameter.ndim == 1, 0.2, parameter.shape)
    model.tokenizer = tiny_tokenizer()
    return model.eval()


def disturb(model, seed=1):
    """Move all that trains off its starting values, so that no B matrix is zero."""
    rng = np.random.default_rng(seed)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += rng.normal(0, 0.02, parameter.shape).astype(np.float32)
    return model


def forced_logits(model, texts, starts, **limits):
    """The logits that generation gives, when each text is made to follow from its first tokens."""
    seen = [[] for _ in texts]

    def row(ids, start, kept):
        def pick(row, logits):
            kept.append(logits.copy())
            return int(ids[start + len(row.tokens)])

        return Writing(np.array(ids[:start]), len(ids) - start, pick)

    list(decode(model, list(map(row, texts, starts, seen)), **limits))
    return list(map(np.array, seen))


def assert_close(ours, theirs, share=1e-4):
    """Equal to within a share of the largest value."""
    theirs = np.asarray(theirs)
    assert np.shape(ours) == theirs.shape
    np.testing.assert_allclose(
        ours, theirs, rtol=0, atol=share * np.abs(theirs).max(initial=0), equal_nan=False
    )


def touch_fresh_pages():
    """Raise the resident size by 200 MB for a moment. An array might get memory that an earlier test left resident."""
    np.frombuffer(mmap.mmap(-1, 200_000_000), np.uint8).fill(1)


def command(*arguments):
    return [str(Path(sys.executable).with_name("entrenar")), *map(str, arguments)]


def python(code, *arguments, **env):
    """Run some code in a new process, which must succeed."""
    variables = (
        os.environ
        | {"PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "tests")])}
        | {k: str(v) for k, v in env.items()}
    )
    done = subprocess.run(
        [sys.executable, "-c", code, *map(str, arguments)],
        env=variables,
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert done.returncode == 0, done.stderr
    return done
