"""Tokenizing a large file of chats, with an empty token cache and with a full one. As a script, it times one file."""

import itertools
import json
import os
import random
import resource
import subprocess
import sys
import time
from contextlib import suppress

import psutil
from contest import MODEL

from entrenar.data import TokenDataset, load_tokenizer


def write_chats(path, megabytes):
    """Generated word problems of GSM8K's length, no two alike. Words follow Zipf's law, over 60,000, and sums are random."""
    draw, vocabulary = random.Random(0), load_tokenizer(MODEL).backend.get_vocab()
    words = [
        t[1:]
        for t in sorted(vocabulary, key=vocabulary.get)
        if t[0] == "Ġ" and t[1:].isascii() and t[1:].isalpha()
    ]
    words += [draw.choice(words) + draw.choice(words) for _ in range(60_000 - len(words))]
    shares = list(itertools.accumulate(1 / rank for rank in range(1, len(words) + 1)))

    def sentence(figure):
        some = draw.choices(words, cum_weights=shares, k=draw.randint(6, 16))
        some.insert(draw.randrange(1, len(some)), figure)
        return " ".join([some[0].title(), *some[1:]]) + "."

    def product():
        a, b = draw.randint(2, 999), draw.randint(2, 99)
        return f"{a}*{b} = <<{a}*{b}={a * b}>>{a * b}"

    with open(path, "w") as file:
        while file.tell() < megabytes * 1e6:
            question = " ".join(sentence(str(draw.randint(2, 999))) for _ in range(draw.randint(2, 4)))
            answer = "\n".join(sentence(product()) for _ in range(draw.randint(2, 4)))
            turns = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
            print(json.dumps({"messages": turns}), file=file)
    return path


def timed(path, cache):
    """One load, in a process of its own. Its memory is the most that it and its workers were seen to hold together."""
    env, memory = os.environ | {"ENTRENAR_TOKEN_CACHE": str(cache), "ENTRENAR_TOKEN_CACHE_GB": "10"}, 0
    with psutil.Popen([sys.executable, __file__, path], env=env, stdout=subprocess.PIPE) as process:
        while process.poll() is None:
            with suppress(psutil.Error):
                memory = max(memory, sum(each.memory_info().rss for each in [process, *process.children()]))
            time.sleep(0.05)
        found = json.load(process.stdout)
    return found | {
        "megabytes_per_second": path.stat().st_size / 1e6 / found["seconds"],
        "gigabytes": memory / 1e9,
    }


def tokenize(folder, megabytes=50):
    """50 MB of chats, from the file to a dataset. The hit must give the same tokens."""
    path = write_chats(folder / "chats.jsonl", megabytes)
    cold, cached = (timed(path, folder / "tokens") for _ in range(2))
    if cold["fingerprint"] != cached["fingerprint"]:
        sys.exit("The cache gave other tokens.")
    speeds = {"speed": cold["megabytes_per_second"], "cached_speed": cached["megabytes_per_second"]}
    return speeds | {"gigabytes": cold["gigabytes"], "cold": cold, "cached": cached}


def cpu_seconds():
    return sum(sum(resource.getrusage(who)[:2]) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))


if __name__ == "__main__":
    tokenizer = load_tokenizer(MODEL)
    began, used = time.perf_counter(), cpu_seconds()
    data = TokenDataset(sys.argv[1], tokenizer, vocab_size=len(tokenizer))
    times = {"seconds": time.perf_counter() - began, "cpu_seconds": cpu_seconds() - used}
    print(json.dumps(times | {"rows": len(data), "fingerprint": data.fingerprint()}))
