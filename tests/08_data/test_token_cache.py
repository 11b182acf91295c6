"""A hit is a miss without the work, and nothing that happens to the cache reaches a run."""

import datetime
import os
import subprocess
import sys
from dataclasses import fields, replace
from pathlib import Path
from types import SimpleNamespace

import pytest

import entrenar as en
from entrenar.data import TokenDataset, caching
from entrenar.data.choosing import choose_template
from entrenar.data.chunks import Chunker
from entrenar.data.reading import Rows
from entrenar.data.tokenizer import Tokenizer
from entrenar.data.workers import chunks_of
from support import CHATML, chat, chats, tiny_tokenizer, write_rows


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """An empty cache that takes the smallest files, and `rows.jsonl`."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ENTRENAR_TOKEN_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(caching, "SMALLEST", 0)
    monkeypatch.setattr("entrenar.base.waiting.FIRST", 1e9)  # progress follows the clock
    write_rows("rows.jsonl", chats(20))
    return tmp_path / "cache"


@pytest.fixture
def tokenized(monkeypatch):
    """The groups of rows that are really tokenized."""
    groups, pairs = [], Chunker.pairs
    monkeypatch.setattr(
        Chunker, "pairs", lambda self, rows, *more: groups.append(rows) or pairs(self, rows, *more)
    )
    return groups


def load(source="rows.jsonl", **options):
    return TokenDataset(source, tiny_tokenizer(), **options).fingerprint()


def test_a_hit_repeats_the_tokens_labels_counts_and_warnings(tokenized, capsys):
    write_rows(
        "a.jsonl", [row | {"id": 1, "kind": n % 3} for n, row in enumerate([*chats(20), chat("a", "")])]
    )
    Path("b.csv").write_bytes(
        "Menu\n\nprompt,completion,kind\nLe café est très bon à Noël,déjà,7\n".encode("cp1252")
    )
    Path("c.txt").write_text("the cat sleeps " * 200)

    def everything():
        data = TokenDataset(None, tiny_tokenizer(), max_length=16)
        labels = [data.extend(["a.jsonl", "b.csv"], "kind").tolist(), data.extend("c.txt").tolist()]
        return labels, data.fingerprint(), data.counts, data.show(-1), capsys.readouterr().err

    miss = everything()
    assert all(
        words in miss[-1]
        for words in ["read as cp", "passed over", "'id' is unused", "is empty", "cut at 16"]
    )
    tokenized.clear()
    assert everything() == miss and not tokenized


def test_a_resumed_run_tokenizes_nothing(job, tokenized):
    en.train(job, ["training.checkpoint.save_every=1", "training.max_steps=1", "scheduler.name=constant"])
    tokenized.clear()
    run = en.train(
        job,
        ["training.checkpoint.save_every=1", "training.max_steps=2", "scheduler.name=constant"],
        resume=True,
    )
    assert run.summary["steps"] == 2 and not tokenized


def key(rows=None, **changes):
    return caching.key_of(rows or Rows("rows.jsonl"), replace(Chunker(tiny_tokenizer(), 100), **changes))


def test_each_setting_changes_the_key():
    chunking = {
        "max_length": 99,
        "vocab_size": 400,
        "input_column": "a",
        "output_column": "a",
        "ignored": ["a"],
        "label_by": "a",
        "tokenizer": None,
    }
    reading = {
        "source": ["rows.jsonl"] * 2,
        "format": "json",
        "encoding": "cp1252",
        "columns": ["a"],
        "limit": 5,
        "trim": True,
        "usual": Rows("a.csv"),
    }
    assert [set(chunking), set(reading)] == [{each.name for each in fields(kind)} for kind in (Chunker, Rows)]
    keys = [key(**{name: value}) for name, value in chunking.items()]
    keys += [key(replace(Rows("rows.jsonl"), **{name: value})) for name, value in reading.items()]
    assert len({key(), key(), *keys}) == len(keys) + 1


def test_each_part_of_the_tokenizer_changes_the_key():
    usual, grown, greeting = tiny_tokenizer(), tiny_tokenizer(), tiny_tokenizer("{{ hello }}" + CHATML)
    grown.backend.add_tokens(["new"])
    others = [
        grown, greeting, tiny_tokenizer(None), usual.with_template(CHATML, CHATML), choose_template(greeting, None, {"hello": 1}),
        choose_template(greeting, None, {"hello": 2}), Tokenizer(usual.backend, usual.special | {"bos_token": "a"}, CHATML),
    ]  # fmt: skip
    others.append(borrower := tiny_tokenizer())
    borrower.template = others[-2].template
    assert len({key(tokenizer=each) for each in [usual, *others]}) == len(others) + 1


def test_the_contents_count_and_not_the_time():
    before, path = key(), Path("rows.jsonl")
    os.utime(path, (1, 1))
    assert key() == before
    path.write_text(path.read_text().replace("cat", "dog"))
    os.utime(path, (1, 1))
    assert key() != before


@pytest.mark.parametrize(
    ("start", "keys"),
    [
        ("", 1),
        ("{{ strftime_now('%d %b') if strftime_now is defined }}", 2),
        ("{{ strftime_now('%' ~ 'Y') }}", 3),
    ],
)
def test_as_much_of_the_date_counts_as_is_printed(start, keys):
    tokenizer, found = tiny_tokenizer(start + CHATML), set()
    for day, hour in (1, 1), (1, 2), (2, 1):
        tokenizer.template.now = datetime.datetime(2001, 1, day, hour)
        found.add(key(tokenizer=tokenizer))
    assert len(found) == keys


@pytest.mark.parametrize("changed", ["version", "code", "library"])
def test_the_software_changes_the_key(changed, monkeypatch):
    before, read = key(), Path.read_text
    monkeypatch.setattr(caching, "_software", caching._software.__wrapped__)
    assert key() == before
    if changed == "version":
        monkeypatch.setattr(caching, "FORMAT_VERSION", 2)
    elif changed == "code":
        monkeypatch.setattr(
            Path, "read_text", lambda path, *a, **k: read(path, *a, **k) + "#" * (path.name == "answers.py")
        )
    else:
        monkeypatch.setattr("importlib.metadata.Distribution.version", "0")
    assert key() != before


def test_random_tokens_have_no_key():
    dropping = tiny_tokenizer()
    dropping.backend.model.dropout = 0.1
    assert key(tokenizer=dropping) is key(tokenizer=tiny_tokenizer("{{ [1, 2] | random }}" + CHATML)) is None
    assert key(tokenizer=tiny_tokenizer("{{ ['ab'] | map('random') | first }}" + CHATML)) is None


@pytest.mark.parametrize(
    "damage",
    [lambda b: b"", lambda b: b[:-40], lambda b: b + b"x", lambda b: b[:-50] + bytes([b[-50] ^ 1]) + b[-49:]],
)
def test_a_damaged_entry_is_made_again(damage, cache):
    expected = load()
    [entry] = cache.iterdir()
    entry.write_bytes(damage(whole := entry.read_bytes()))
    assert load() == expected and entry.read_bytes() == whole
    assert sys.platform == "win32" or entry.stat().st_mode & 0o077 == 0


def test_a_folder_that_cannot_be_written_does_no_harm(monkeypatch):
    expected = load()
    monkeypatch.setenv("ENTRENAR_TOKEN_CACHE", "rows.jsonl/cache")
    assert load() == expected


def test_the_least_recently_used_go_and_only_ours(cache, monkeypatch):
    entries = []
    for number in range(3):
        load(max_length=100 + number)
        entries += set(cache.iterdir()) - set(entries)
        os.utime(entries[-1], (number, number))
    (theirs := cache / "notes.tokens").write_bytes(bytes(100_000))
    os.utime(theirs, (0, 0))
    monkeypatch.setenv("ENTRENAR_TOKEN_CACHE_GB", str(3.5 * entries[0].stat().st_size / 1e9))
    load(max_length=100)
    load(max_length=200)
    assert [path.exists() for path in [*entries, theirs]] == [True, False, True, True]
    assert len(list(cache.iterdir())) == 4


@pytest.mark.parametrize("reason", ["off", "too large", "small", "bad row"])
def test_nothing_is_kept(reason, cache, monkeypatch):
    monkeypatch.setenv("ENTRENAR_TOKEN_CACHE_GB", {"off": "0", "too large": "1e-7"}.get(reason, "1"))
    monkeypatch.setattr(caching, "SMALLEST", 10**6 * (reason == "small"))
    if reason == "bad row":
        with pytest.raises(en.InputError, match="beyond"):
            load(vocab_size=5)
    else:
        load()
    assert not list(cache.glob("*"))


@pytest.mark.parametrize("given", ["lots", "-1", "nan"])
def test_a_bad_bound_is_named(given, monkeypatch):
    monkeypatch.setenv("ENTRENAR_TOKEN_CACHE_GB", given)
    with pytest.raises(en.InputError, match=r"ENTRENAR_TOKEN_CACHE_GB is .* 0 for no cache"):
        load()


def begun():
    rows, chunker = Rows("rows.jsonl"), Chunker(tiny_tokenizer(), 1024)
    chunks = caching.cached(rows, chunker, chunks_of(rows, chunker))
    return next(chunks), chunks


def test_two_writers_leave_one_entry(cache, tokenized):
    (first, one), (second, other) = begun(), begun()
    assert len(list(cache.iterdir())) == 2 and [first, *one] == [second, *other]
    tokenized.clear()
    assert load() and not tokenized and len(list(cache.iterdir())) == 1


def test_a_file_that_changes_while_it_is_read_is_not_kept(cache):
    _, rest = begun()
    write_rows("rows.jsonl", chats(30))
    assert list(rest) and not list(cache.iterdir())


def test_an_edit_shows_where_ctime_is_the_time_of_making():
    def stamps(edited):
        stat = SimpleNamespace(st_size=9, st_ctime_ns=1, st_mtime_ns=edited)  # as on Windows
        return caching._stamps(SimpleNamespace(files=[("rows.jsonl", SimpleNamespace(stat=lambda: stat))]))

    assert stamps(1) == stamps(1) != stamps(2)


def test_a_killed_writer_leaves_no_entry_and_is_cleared_up(cache):
    script = (
        "import os; from entrenar.data import caching, tokens; caching.SMALLEST = 0\n"
        "tokens.ExampleFile.extend = lambda *_: os._exit(9); tokens.TokenDataset('ids.jsonl', None)"
    )
    write_rows("ids.jsonl", [{"input_ids": [1, 2, 3]}])
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 9
    [partial] = cache.iterdir()
    assert len(TokenDataset("ids.jsonl", None)) == 1 and partial.exists()
    os.utime(partial, (0, 0))
    assert len(TokenDataset("ids.jsonl", None)) == 1 and [path.suffix for path in cache.iterdir()] == [
        ".tokens"
    ]
