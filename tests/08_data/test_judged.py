"""Rows for preference tuning: every way to write one gives the same tokens, and what cannot teach is named."""

import json

import pytest

import entrenar as en
from entrenar.data.preferences import LabelledDataset, PairDataset
from entrenar.data.prompts import PromptDataset
from support import chat, tiny_tokenizer, write_rows

ASKED, GOOD, BAD = (
    chat("red", "cat")["messages"][:1],
    chat("", "cat")["messages"][1:],
    chat("", "dog")["messages"][1:],
)
PLAIN = {"prompt": "red", "chosen": "cat", "rejected": "dog"}
START = "<|im_start|>user\nred<|im_end|>\n<|im_start|>assistant\n"
SHOWN = f"{START}⟦cat<|im_end|>\n⟧\n{START}⟦dog<|im_end|>\n⟧"
SHAPES = {
    "text": PLAIN,
    "messages": {"prompt": ASKED, "chosen": GOOD, "rejected": BAD},
    "mixed": {"prompt": ASKED, "chosen": "cat", "rejected": BAD},
    "implicit": {"chosen": ASKED + GOOD, "rejected": ASKED + BAD},
    "UltraFeedback": {
        "prompt": "red",
        "chosen": ASKED + GOOD,
        "rejected": ASKED + BAD,
        "messages": ASKED + GOOD,
    },
    "from a table": {
        "prompt": "red",
        "chosen": json.dumps(ASKED + GOOD),
        "rejected": json.dumps(ASKED + BAD),
    },
    "Alpaca": {"instruction": "red", "input": "", "chosen": "cat", "rejected": "dog"},
    "Orca": {"system": "", "Question": "red", "Chosen": "cat", "Rejected": "dog"},
    "ShareGPT": {
        "conversations": [{"from": "human", "value": "red"}],
        "chosen": {"from": "gpt", "value": "cat"},
        "rejected": {"from": "gpt", "value": "dog"},
    },
    "OpenAI": {
        "input": {"messages": ASKED, "tools": []},
        "preferred_output": GOOD,
        "non_preferred_output": BAD,
    },
}


@pytest.mark.parametrize("shape", SHAPES)
def test_every_shape_of_pair_gives_the_same_tokens(shape, capsys):
    assert PairDataset([SHAPES[shape]], tiny_tokenizer()).show(0) == SHOWN
    assert PromptDataset([SHAPES[shape]], tiny_tokenizer()).questions[0].reference == "cat"
    assert "Warning" not in capsys.readouterr().err


def test_only_the_last_answers_are_judged():
    earlier = chat("blue", "bird", "red")["messages"]
    rows = [PLAIN | {"history": [["blue", "bird"]]}, {"chosen": earlier + GOOD, "rejected": earlier + BAD}]
    data = PairDataset(rows, tiny_tokenizer())
    assert data.show(0) == data.show(1) and data.show(0).count("⟦") == 2 and "bird" in data.show(0)


def test_two_texts_part_at_their_first_different_token():
    data = PairDataset([{"chosen": "red cat runs", "rejected": "red cat sleeps here"}], tiny_tokenizer())
    assert data.show(0) == "red cat⟦ runs<|im_end|>⟧\nred cat⟦ sleeps here<|im_end|>⟧"


def test_what_is_left_out_or_cut_is_counted_and_named(tmp_path, capsys):
    long = "red " * 30
    changes = [{}, {"rejected": "cat"}, {"chosen": " "}, {"rejected": None}, {"rejected": "cat"}]
    changes += [{"chosen": long + "cat", "rejected": long + "dog"}, {"rejected": long}, {"note": "x"}]
    data = PairDataset(
        write_rows(tmp_path / "a.jsonl", [PLAIN | each for each in changes]), tiny_tokenizer(), max_length=30
    )
    said = capsys.readouterr().err
    assert (
        len(data) == 3
        and "1 cut at 30 tokens" in said
        and "5 left out" in said
        and "'note' is unused" in said
    )
    for words in (
        "line 2 and 1 more: the two answers are the same",
        "line 3 and 1 more: an answer is empty",
        "line 6: the answers differ only after data.max_length",
        "line 7: the end of an answer is cut off",
    ):
        assert words in said


@pytest.mark.parametrize(
    ("kind", "row", "words"),
    [
        (PairDataset, PLAIN | {"rejected": "cat"}, "every row was left out"),
        (PairDataset, {"prompt": "red", "completion": "cat", "label": True}, "Use preference.method: kto"),
        (PairDataset, {"prompt": "red", "chosen": "cat"}, "rejected"),
        (PairDataset, {"chosen": GOOD, "rejected": BAD}, "has no prompt"),
        (
            PairDataset,
            {"chosen": ASKED + GOOD, "rejected": chat("blue", "dog")["messages"]},
            "must begin alike",
        ),
        (PairDataset, PLAIN | {"images": ["a.png"]}, "images"),
        (
            LabelledDataset,
            {"prompt": "red", "completion": "cat", "label": 0.5},
            "must be true for a good answer",
        ),
        (LabelledDataset, {"text": "red", "label": 1}, "no prompt and completion"),
        (en.data.TokenDataset, PLAIN, "needs a `preference` section"),
    ],
)
def test_a_row_that_cannot_be_read_is_refused(kind, row, words):
    with pytest.raises(en.InputError, match=words):
        kind([row], tiny_tokenizer())


def test_labelled_rows_in_any_shape():
    rows = [
        {"prompt": "red", "completion": "cat", "label": "TRUE"},
        {"messages": ASKED + BAD, "kto_tag": False},
        PLAIN,
    ]
    data = LabelledDataset(rows, tiny_tokenizer())
    assert data.good == [True, False] * 2 and "\n".join(map(data.show, range(4))) == f"{SHOWN}\n{SHOWN}"


def test_a_prompt_is_never_cut_and_its_spare_columns_are_named(capsys):
    data = PromptDataset(
        [{"prompt": "red " * 40}, chat("red", "cat") | {"id": 1}], tiny_tokenizer(), max_length=30
    )
    said = capsys.readouterr().err
    assert data.tokenizer.decode(data[0].ids) == START and "'id' is unused" in said and "1 left out" in said
