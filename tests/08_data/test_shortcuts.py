"""Pieces, stencils and workers give what the long way gives."""

import datetime
import decimal
import math
import os
import random
import string
import sys

import numpy as np
import pytest
import tokenizers
from tokenizers import AddedToken, normalizers, pre_tokenizers, processors

import entrenar as en
from chat_rows import CALLING
from entrenar.data import TokenDataset, pieces, shapes, stencils, workers
from entrenar.data.pieces import PieceEncoder
from entrenar.data.tokenizer import Tokenizer
from entrenar.data.vocabulary import RULES
from real_rules import GEMMA, MISTRAL, ZEPHYR
from support import CHATML, chat, chats, tiny_tokenizer, write_rows

BITS = [
    *string.printable, *" " * 12, "  ", "\n\n", " \n", "\r\n", "'s", "'LL", "the", "The", " cat", "1234", "3.5",
    "é", "e\u0301", "=\u0338", "\u0301",
    "\xa0", "\u2003", "\x85", "\x1c", "\0", "²", "٣", "猫", "🙂", "<|end|>", "<|end|>x", "<|en", "a b", *["word", " and", "12"] * 8,
]  # fmt: skip


def texts(count, seed=0):
    draw = random.Random(seed)
    return ["".join(draw.choices(BITS, k=draw.randrange(40))) for _ in range(count)]


def byte_level(patterns, whole_words=False):
    """Its merges are learned with no splitting, so a cut in the wrong place changes the ids."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(ignore_merges=whole_words))
    backend.pre_tokenizer = to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.train_from_iterator(
        texts(2000, 1), tokenizers.trainers.BpeTrainer(vocab_size=3000, show_progress=False)
    )
    splits = [pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated") for pattern in patterns]
    backend.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    backend.add_special_tokens(["<|end|>", "<|end|>x", "a b"])
    backend.post_processor = processors.TemplateProcessing(
        single="S $A E", special_tokens=[("S", 1), ("E", 2)]
    )
    return backend


def assert_same_tokens(backend):
    encoder, some = PieceEncoder(backend), [*texts(1500), "\u0378a", "\ue000"]
    for frame in False, True:
        for text, tokens in zip(some, encoder.encode(some, [frame] * len(some)), strict=True):
            theirs = backend.encode(text, add_special_tokens=False)
            theirs = backend.post_process(theirs) if frame else theirs
            assert tokens.tolist() == [[i, *span] for i, span in zip(theirs.ids, theirs.offsets)], ascii(text)
    ours = [(list(ids), lost) for ids, lost in encoder.shortened(some, 12)]
    backend.enable_truncation(12)
    assert [ids for ids, _ in ours] == [each.ids for each in backend.encode_batch(some)]
    assert {lost for _, lost in ours} == {False, True}
    return encoder


@pytest.mark.parametrize("normalizer", [None, normalizers.NFC()], ids=["as is", "NFC"])
@pytest.mark.parametrize("rules", RULES, ids=[names[0] for names in RULES.values()])
def test_pieces_have_the_librarys_ids_and_offsets(rules, normalizer, monkeypatch):
    monkeypatch.setattr(pieces, "PIECES", 1000)
    backend = byte_level(*rules)
    backend.normalizer = normalizer
    assert 0 < len(assert_same_tokens(backend)._memory) <= 1000


def test_berts_pieces_too():
    backend = tokenizers.Tokenizer(tokenizers.models.WordPiece(unk_token="[UNK]"))
    backend.normalizer, backend.pre_tokenizer = (
        normalizers.BertNormalizer(),
        pre_tokenizers.BertPreTokenizer(),
    )
    trainer = tokenizers.trainers.WordPieceTrainer(special_tokens=["[UNK]", "<|end|>"], show_progress=False)
    backend.train_from_iterator(texts(300, 1), trainer)
    backend.post_processor = processors.BertProcessing(("E", 2), ("S", 1))
    assert assert_same_tokens(backend)._memory


UNKNOWN = {
    "no splits": lambda b: setattr(b, "pre_tokenizer", pre_tokenizers.ByteLevel(False, use_regex=False)),
    "first space": lambda b: setattr(b, "pre_tokenizer", pre_tokenizers.ByteLevel(add_prefix_space=True)),
    "prepends": lambda b: setattr(b, "normalizer", normalizers.Sequence([normalizers.Prepend("x")])),
    "trims": lambda b: setattr(b, "post_processor", processors.ByteLevel(trim_offsets=True)),
    "strips": lambda b: b.add_tokens([AddedToken("the", rstrip=True, normalized=False)]),
    "two passes": lambda b: b.add_tokens([AddedToken("d<|", normalized=True)]),
    "bytes first": lambda b: setattr(
        b, "pre_tokenizer", pre_tokenizers.Sequence([b.pre_tokenizer[1], b.pre_tokenizer[0]])
    ),
}


@pytest.mark.parametrize("change", UNKNOWN.values(), ids=UNKNOWN)
def test_other_tokenizers_get_whole_texts(change):
    change(backend := byte_level(*next(iter(RULES))))
    assert not assert_same_tokens(backend)._memory


def test_padding_that_is_switched_on_later_is_not_put_between_words():
    (backend := tiny_tokenizer().backend).enable_padding(length=4)
    [tokens] = PieceEncoder(backend).encode(["a cat and a dog"], [False])
    assert tokens[:, 0].tolist() == backend.encode("a cat and a dog").ids


def writing(expression):
    return CHATML.replace("m.content", expression)


def branching(test):
    return CHATML.replace("{{ m.content }}", "{% if " + test + " %}[odd]{% endif %}{{ m.content }}")


def prompting(test):
    """The whole chat is the same either way, and only the start of the answer's span depends on the test."""
    turns = CHATML.replace("{{ m.content }}", "{{ '<a><b>' if m.role == 'assistant' }}{{ m.content }}")
    return turns + "{% if add_generation_prompt and " + test + " %}<a>{% endif %}"


STENCILLED = [
    CHATML, CALLING, GEMMA, MISTRAL, ZEPHYR, writing("m['content'] | trim"), writing("m.content.lstrip('\\n')"),
    writing("m.content.split('cat')[-1]"), writing("m.content.replace('cat', 'dog')"), branching("'cat' in m.content"),
    branching("m.content == 'cat'"), branching("m.content.startswith('cat')"), prompting("'cat' in messages[0].content"),
    branching("m.content is string and 'x' not in m and messages | length > 2"),
    "{% macro say(text) %}{{ text }}{% endmacro %}" + writing("say(m.content)"),
]  # fmt: skip
LOOKING = [
    *map(writing, ["m.content | upper", "m.content | tojson", "m.content | e", "m.content[:30]", "[m.content]", "m.content * 2"]),
    *map(writing, ["m.content.strip('c')", "m.content.replace('  ', ' ')", "m.content | trim('c')", "'%.20s' % m.content"]),
    *map(branching, ["m.content | length > 16", "m.content in 'a cat'", "m.content < 'd'"]),
    *map(branching, ["{'cat': 1}[m.content]", "m.content is lower"]),
    *map(branching, ["'r cat' in m.role ~ ' ' ~ m.content", "'<' in m.content"]),
    *map(branching, ["m.content.split() | length > 1", "m.content | first == 'c'"]),
    *map(prompting, ["messages | selectattr('content', 'eq', 'cat') | list", "'cat' in messages[0].values()"]),
    *map(prompting, ["messages[0].content.isalpha()"]),
    *map(branching, ["[m.content].count('cat')", "([1] | reverse)[0]"]),
    prompting("[namespace(a=messages[0].content)] | selectattr('a', 'eq', 'cat') | list"),
    "{% filter replace('cat', 'dog') %}" + CHATML + "{% endfilter %}",
    "{% autoescape true %}" + CHATML + "{% endautoescape %}",
]  # fmt: skip
SAYINGS = [
    "dog",
    "bird runs",
    "Red 2",
    "cat",
    "a cat",
    'a  <b> "c"',
    " sings\n",
    "",
    "<think>hm</think>so",
    "end<|im_end|>",
    "\ue002<0>\ue003",
]


@pytest.fixture(autouse=True)
def no_progress(monkeypatch):
    """Lines of progress follow the clock, so they would differ between two loads."""
    monkeypatch.setattr("entrenar.base.waiting.FIRST", math.inf)


def outcome(rows, tokenizer, capsys, **options):
    try:
        data = TokenDataset(rows, tokenizer, **options)
        return data.fingerprint(), data.counts, capsys.readouterr().err
    except en.InputError as error:
        return str(error)


@pytest.mark.parametrize("template", STENCILLED + LOOKING, ids=range(len(STENCILLED + LOOKING)))
def test_a_stencil_changes_nothing(template, monkeypatch, capsys):
    tokenizer, draw, filled = tiny_tokenizer(template), random.Random(0), []
    rows = [chat(a, b) for text in SAYINGS for a, b in [(text, "here"), ("there", text), (text, text)]]
    rows += [chat(*draw.sample(SAYINGS[:7], 4)) | {"system": draw.choice(["today", None])} for _ in range(6)]
    rows += [{"prompt": text, "completion": "here", "history": [["red", "blue"]]} for text in SAYINGS[:4]]
    monkeypatch.setattr(stencils, "SIGHTINGS", math.inf)
    expected = [outcome([row], tokenizer, capsys) for row in rows]
    monkeypatch.setattr(stencils, "SIGHTINGS", 0)
    monkeypatch.setattr(
        shapes, "from_stencil", lambda *a: filled.append(stencils.from_stencil(*a)) or filled[-1]
    )
    assert [outcome([row], tokenizer, capsys) for row in rows] == expected
    assert any(filled) == (template in STENCILLED)


def test_a_stencil_follows_the_templates_date():
    tokenizer = tiny_tokenizer("{{ strftime_now('%Y') }}" + CHATML)
    for year in 2001, 2002:
        tokenizer.template.now = datetime.datetime(year, 1, 1)
        assert TokenDataset([chat("a", "b")] * 9, tokenizer).show(8).replace("⟦", "").startswith(str(year))


@pytest.fixture
def started(monkeypatch, several_threads):
    """The workers that are started. They begin at the second group, and a group is five rows."""
    made, Worker = [], workers.Worker

    def fives(rows):
        while group := [row for _, row in zip(range(5), rows)]:
            yield group

    monkeypatch.setattr(workers, "Worker", lambda *arguments: made.append(Worker(*arguments)) or made[-1])
    for name, value in {"ALONE": 1, "MEANWHILE": 0, "MOST": 2, "groups": fives}.items():
        monkeypatch.setattr(workers, name, value)
    yield made
    assert made and all(worker.process.poll() is not None for worker in made)


def test_workers_give_the_same_tokens_and_remarks(started, monkeypatch, capsys):
    rows = [row | {"id": 1} for row in chats(30)] + [chat("a", "")] * 9
    rows[12]["id"] = decimal.Decimal(1)  # which cannot be sent
    tokenizer = tiny_tokenizer("{{ strftime_now('%Y %Z') }}" + CHATML)
    tokenizer.template.now = datetime.datetime(
        2001, 1, 1, tzinfo=datetime.timezone(datetime.timedelta(hours=1), "CET")
    )
    here, call = [], workers.Chunker.__call__
    monkeypatch.setattr(
        workers.Chunker, "__call__", lambda self, rows: here.append(rows[0].place) or call(self, rows)
    )
    shared = outcome(rows, tokenizer, capsys, max_length=30)
    assert here == ["Row 1", "Row 11"] and "Row 31 and 8 more" in shared[2]
    en.set_num_threads(1)
    assert outcome(rows, tokenizer, capsys, max_length=30) == shared and len(started) == 2


def test_the_first_bad_row_is_named_though_a_later_one_is_read_first(started, tmp_path):
    path = write_rows(tmp_path / "rows.jsonl", [*chats(12), {"messages": 3}, *chats(3)])
    path.write_text(path.read_text() + "{broken")
    with pytest.raises(en.InputError, match="line 13: 'messages' must be a list"):
        TokenDataset(path, tiny_tokenizer())


def test_a_killed_workers_rows_are_not_lost(started):
    def rows():
        for number, row in enumerate(chats(40)):
            if number == 22:
                started[0].process.kill()
            yield row

    shared = TokenDataset(rows(), tiny_tokenizer())
    en.set_num_threads(1)
    assert shared.fingerprint() == TokenDataset(chats(40), tiny_tokenizer()).fingerprint()


def assert_as_alone(rows, tokenizer, capsys, **options):
    shared = outcome(rows, tokenizer, capsys, **options)
    en.set_num_threads(1)
    assert shared == outcome(rows, tokenizer, capsys, **options) and not isinstance(shared, str)


@pytest.mark.parametrize("line", ["Welcome", "1"])
def test_a_python_that_prints_as_it_starts_shifts_no_rows(line, started, tmp_path, monkeypatch, capsys):
    (tmp_path / "sitecustomize.py").write_text(f"print({line!r}, flush=True)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    assert_as_alone(chats(40), tiny_tokenizer(), capsys)


def test_workers_ignore_columns_that_numpy_names(started, capsys):
    rows = [row | {"system": "today"} for row in chats(20)]
    assert_as_alone(rows, tiny_tokenizer(), capsys, ignore_columns=np.array(["system"]))


def test_workers_keep_a_borrowed_templates_own_tokens(started, capsys):
    instruct = tiny_tokenizer(CHATML.replace("<|im_end|>", "{{ eos_token }}"))
    base = Tokenizer(instruct.backend, {"eos_token": "<|endoftext|>"})
    base.template = instruct.template
    assert_as_alone(chats(20), base, capsys)


def test_a_frozen_program_is_not_started_again(started, monkeypatch):
    expected, count = TokenDataset(chats(20), tiny_tokenizer()).fingerprint(), len(started)
    monkeypatch.setattr(sys, "frozen", True, raising=False)
    assert TokenDataset(chats(20), tiny_tokenizer()).fingerprint() == expected and len(started) == count


def test_a_template_that_draws_at_random_has_no_stencil():
    tokenizer = tiny_tokenizer("{{ ['ab'] | map('random') | first if false }}" + CHATML)
    turns = chat("a", "b", "c", "d")["messages"]
    assert not any(
        stencils.from_stencil(shapes._unremarkable, turns, tokenizer.template, range(0)) for _ in range(9)
    )
