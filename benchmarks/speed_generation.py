"""Generation from one Q8_0 file, beside a llama.cpp that was compiled for this CPU. conda-forge's build uses no AVX."""

import itertools
import time
from statistics import median

from contest import MODEL

import entrenar as en
import llama_cpp

TOKENS, ROUNDS = 64, 7


def _speed(tokens):
    """The tokens, and how many came a second after the first."""
    time.sleep(0.2)  # so that the other's threads stop spinning
    ids, times = zip(*((token, time.perf_counter()) for token in itertools.islice(tokens, TOKENS + 1)))
    return ids, (len(ids) - 1) / (times[-1] - times[0])


def _race(path):
    ours, threads = en.load_model(path), en.get_num_threads()
    theirs = llama_cpp.Llama(str(path), n_threads=threads, n_threads_batch=threads, verbose=False)
    # llama.cpp rounds activations, which can tip a near tie. This answer's first words have none.
    prompt = ours.tokenizer.encode_prompt("Tell me a long story about a dragon.")
    makers = {
        "entrenar": lambda: ours.generate_ids(prompt),
        "llama.cpp": lambda: theirs.generate(prompt, temp=0, repeat_penalty=1),
    }
    rounds = [{name: _speed(make()) for name, make in makers.items()} for _ in range(ROUNDS + 1)][1:]
    assert rounds[0]["entrenar"][0][:4] == rounds[0]["llama.cpp"][0][:4], "The two answers begin differently."
    speeds = {name: [each[name][1] for each in rounds] for name in makers}
    found = {
        name: {"tokens_per_second": median(x), "slowest": min(x), "fastest": max(x)}
        for name, x in speeds.items()
    }
    return {"contenders": found, "speed": median(a / b for a, b in zip(*speeds.values()))}


def generation(folder):
    found = {}
    for model in MODEL, "HuggingFaceTB/SmolLM2-360M-Instruct":
        en.export.export_model(en.load_model(model), path := folder / f"{len(found)}.gguf", "q8_0")
        found[model.split("/")[1]] = _race(path)
    return {
        "models": found,
        "speed": min(each["speed"] for each in found.values()),
        "version": llama_cpp.__version__,
    }
