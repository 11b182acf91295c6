"""Generation: from a Q8_0 file beside a llama.cpp that was compiled for this CPU, and in float32 beside transformers."""

import csv
import json
import subprocess
import time
from statistics import median

import numpy as np
from contest import MODEL
from targets import HERE

import entrenar as en
from entrenar.models.generation import Writing, decode

PROMPT, TOKENS, ROUNDS = 128, 128, 5
LLAMA = HERE.parent / ".tools/llama-native/llama-batched-bench"


def _in_turn(rounds, **makers):
    """Each maker gives a speed. They take turns, so that all meet the same machine, and the first round warms up."""
    speeds = {name: [] for name in makers}
    for _ in range(rounds + 1):
        for name, make in makers.items():
            time.sleep(0.2)  # so that the other's threads stop spinning
            speeds[name].append(make())
    found = {
        name: {"tokens_per_second": median(x[1:]), "slowest": min(x[1:]), "fastest": max(x[1:])}
        for name, x in speeds.items()
    }
    return {"contenders": found, "speed": median([a / b for a, b in zip(*speeds.values())][1:])}


def _ours(model, count):
    """As llama-batched-bench does: each sequence has a prompt of its own, of random ids, and only decoding is timed."""
    prompts = np.random.default_rng(0).integers(model.vocab_size, size=(count, PROMPT))
    rows = [Writing(ids, TOKENS + 1, lambda _, logits: int(logits.argmax())) for ids in prompts]
    times = [time.perf_counter() for _ in decode(model, rows, count)]
    return count * TOKENS / (times[-1] - times[count - 1])


def _theirs(path, count):
    sizes = {
        "c": count * (PROMPT + TOKENS),
        "npp": PROMPT,
        "ntg": TOKENS,
        "npl": count,
        "t": en.get_num_threads(),
    }
    flags = [str(part) for name, size in sizes.items() for part in (f"-{name}", size)]
    done = subprocess.run(
        [LLAMA, "-m", path, *flags, "--output-format", "jsonl"], capture_output=True, text=True, check=True
    )
    return next(json.loads(line)["speed_tg"] for line in done.stdout.splitlines() if "speed_tg" in line)


def _race(path, count):
    model = en.load_model(path)
    return _in_turn(
        ROUNDS, **{"entrenar": lambda: _ours(model, count), "llama.cpp": lambda: _theirs(path, count)}
    )


def generation(folder):
    found = {"models": {}, "models_of_16": {}}
    for model in MODEL, "HuggingFaceTB/SmolLM2-360M-Instruct":
        en.export.export_model(en.load_model(model), path := folder / "model.gguf", "q8_0", force=True)
        for races, count in zip(found.values(), (1, 16)):
            races[model.split("/")[1]] = _race(path, count)
    return found | {
        key.replace("models", "speed"): min(race["speed"] for race in races.values())
        for key, races in found.items()
    }


def batched(folder):
    """One batch of 32 customers' messages from Banking77, each answered in up to 128 tokens. The prefill is timed too."""
    import torch
    import transformers

    with (HERE.parent / "examples/banking/test.csv").open() as file:
        chats = [[{"role": "user", "content": row["text"]}] for row in csv.DictReader(file)][::10][:32]
    ours, theirs = (
        en.load_model(MODEL),
        transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32),
    )
    tokenizer, written = transformers.AutoTokenizer.from_pretrained(MODEL, padding_side="left"), []

    def with_transformers():
        given = tokenizer.apply_chat_template(
            chats, add_generation_prompt=True, padding=True, return_tensors="pt"
        )
        ids = theirs.generate(**given, max_new_tokens=TOKENS, do_sample=False)
        return tokenizer.batch_decode(ids[:, given.input_ids.shape[1] :], skip_special_tokens=True)

    def speed(write):
        started = time.perf_counter()
        written.append(write())
        return sum(len(ours.tokenizer.encode(text)) for text in written[-1]) / (time.perf_counter() - started)

    found = _in_turn(
        3,
        entrenar=lambda: speed(lambda: ours.generate(chats, TOKENS)),
        transformers=lambda: speed(with_transformers),
    )
    assert len(chats) == 32 and all(answers == written[0] for answers in written), "The answers differ."
    return found | {"tokens": sum(len(ours.tokenizer.encode(text)) for text in written[0])}
