"""Rows with the odd but honest values that pandas, spreadsheets and servers leave in them."""

import datetime
import decimal
import json

import numpy as np
import pandas
import pyarrow.parquet
import pytest

from chat_rows import CALL, CALLING, TOOLS, shown, targets, turn
from entrenar import InputError
from entrenar.data import TokenDataset
from entrenar.data.reading import read_rows
from support import tiny_tokenizer, write_rows

QUESTION, ANSWER = turn("user", "Tide?"), turn("assistant", "Low.")
PAIR = {"instruction": "Tide?", "output": "Low."}
CALLED = {"messages": [QUESTION, turn("assistant", None, tool_calls=[CALL])]}


def everything(source):
    dataset = TokenDataset(source, tiny_tokenizer(CALLING))
    return [dataset.show(number) for number in range(len(dataset))]


@pytest.mark.parametrize("missing", [float("nan"), np.float32("nan"), pandas.NA, pandas.NaT])
def test_a_missing_value_is_never_trained_as_a_word(missing, capsys):
    assert shown(PAIR | dict.fromkeys(["input", "system", "history", "tools"], missing)) == shown(PAIR)
    answer = turn("assistant", missing, tool_calls=[CALL], weight=missing, reasoning=missing)
    assert shown({"messages": (QUESTION, answer)}) == shown(CALLED)
    assert not capsys.readouterr().err
    with pytest.raises(InputError, match="'output' must be text"):
        shown(PAIR | {"output": missing})


def test_nan_in_a_file(tmp_path):
    rows = [PAIR | {"input": float("nan")}]
    write_rows(tmp_path / "a.jsonl", rows)
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "b.parquet")
    assert everything(tmp_path) == shown(PAIR) * 2


def test_chats_come_back_from_whatever_pandas_saves(tmp_path):
    other = {"name": "moon", "arguments": {"day": "Friday's"}}
    rows = [
        CALLED | {"tools": TOOLS},
        {"messages": [QUESTION, turn("assistant", "", tool_calls=[other])], "tools": TOOLS},
    ]
    frame = pandas.DataFrame(rows)
    frame.to_csv(tmp_path / "a.csv")
    frame.to_excel(tmp_path / "a.xlsx")
    frame.to_parquet(tmp_path / "a.parquet")
    for source in frame, *tmp_path.iterdir(), pandas.read_parquet(tmp_path / "a.parquet"):
        assert everything(source) == everything(rows)


def test_turns_as_python_and_numpy_print_them(capsys):
    prompt = np.array([turn("system", "Be brief."), QUESTION])
    assert shown({"prompt": str(prompt), "completion": str([ANSWER])}) == shown(
        {"prompt": prompt, "completion": [ANSWER]}
    )
    assert "'role'" in shown({"prompt": str([QUESTION]), "completion": "Low."})[0]
    assert "spells out turns" in capsys.readouterr().err


@pytest.mark.parametrize("text", ["[]", "{}", "null", " ", 0])
def test_an_input_that_only_looks_empty(text):
    assert f"Tide?\n\n{text}<|im_end|>" in shown(PAIR | {"input": text})[0]


@pytest.mark.parametrize("value", [decimal.Decimal("1.50"), datetime.date(2020, 1, 2)])
def test_an_answer_that_is_a_price_or_a_date(value):
    assert targets(PAIR | {"output": value}) == [f"{value}<|im_end|>"]


@pytest.mark.parametrize("name", ["history", "system", "tools", "functions", "label", "chat_template_kwargs"])
def test_a_named_column_means_nothing_else(name):
    assert shown({name: "No", "b": "Low."}, input_column=name, output_column="b") == shown(
        PAIR | {"instruction": "No"}
    )
    assert shown({"a": "Tide?", name: "No"}, input_column="a", output_column=name) == shown(
        PAIR | {"output": "No"}
    )


@pytest.mark.parametrize(
    "extra",
    [{"conversation": 7}, {"messages": "3"}, {"history": "None known"}, {"chat_template_kwargs": {1: 2}}],
)
def test_a_known_name_with_other_contents_is_unused(extra, capsys):
    assert shown(PAIR | extra) == shown(PAIR)
    assert f"'{next(iter(extra))}" in capsys.readouterr().err


def test_empty_cells_do_not_choose_the_shape():
    assert shown(PAIR | {"prompt": "", "completion": "", "tools": "null"}) == shown(PAIR)
    assert shown({"messages": "", "conversations": [QUESTION, ANSWER]}) == shown(PAIR)


@pytest.mark.parametrize(
    "answer",
    [
        {"from": "function_call", "value": f"<tool_call>\n{json.dumps(CALL)}\n</tool_call>"},
        {"role": "tool_call", "tool_calls": [CALL]},
        turn("assistant", "", tool_calls=[CALL], thinking=False, reasoning=[], function_call="null"),
    ],
)
def test_more_ways_to_write_a_call(answer):
    assert shown({"messages": [QUESTION, answer]}) == shown(CALLED)


def test_a_refusal_is_the_answer():
    assert targets({"messages": [QUESTION, turn("assistant", "", refusal="No.")]}) == ["No.<|im_end|>"]


@pytest.mark.parametrize(
    "answer, message",
    [
        ({"from": "function_call", "value": ""}, "a tool call must be"),
        (ANSWER | {"thinking": True}, "'thinking' must be text"),
        (ANSWER | {"label": False}, "marks a bad answer"),
        (ANSWER | {"masked": True}, "marks a bad answer"),
        (ANSWER | {"loss_mask": 0}, "switched off"),
        (turn("assistant", [{"type": "text", "text": "Low.", "image": "a.png"}]), "images"),
    ],
)
def test_a_turn_that_would_be_misread_is_refused(answer, message):
    with pytest.raises(InputError, match=message):
        shown({"messages": [QUESTION, answer]})


def test_what_a_part_or_a_question_has_besides_is_named(capsys):
    question = turn("user", [{"type": "text", "text": "Tide?", "language": "en"}], reasoning="Hm.")
    assert shown({"messages": [question, ANSWER]}) == shown(PAIR)
    assert "'turns.content.language', 'turns.reasoning' are unused" in capsys.readouterr().err


@pytest.mark.parametrize("separator", ",;\t")
@pytest.mark.parametrize("line", ["a = b;\n", "|a|b|\n", "\tx\ty\n", "one, two, three\n"])
@pytest.mark.parametrize("count", [5, 300])
def test_a_quoted_cell_does_not_choose_the_separator(separator, line, count, tmp_path):
    rows = [{"prompt": "Write it", "completion": line * count}, {"prompt": "Again", "completion": "No"}]
    pandas.DataFrame(rows).to_csv(path := tmp_path / "rows.csv", sep=separator, index=False)
    assert [row.fields for row in read_rows(path)] == rows
