"""The row shapes that other tools document: each field is used, named or refused."""

import json
import os
import re
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas
import pytest

from chat_rows import CALL, CALLING, TIDE, TOOLS, shown, targets, turn
from entrenar import InputError
from entrenar.data import TokenDataset
from entrenar.data.chat import ChatTemplate
from support import CHATML, chat, chats, tiny_tokenizer, write_rows

# The rules of Mistral v0.3 and Nemo: the tools stand before the last question, the system text is in it only if it is the last
# turn, answers and questions must alternate once calls are left aside, and an id has nine characters.
MISTRAL = (
    "{% set system = messages[0].content if messages[0].role == 'system' %}{% set turns = messages[1:] if system else messages %}"
    "{% for m in turns if m.role != 'tool' and not m.tool_calls %}{% if (m.role == 'user') != (loop.index0 % 2 == 0) %}"
    "{{ raise_exception('must alternate') }}{% endif %}{% endfor %}"
    "{% for m in turns %}{% if m.role == 'user' %}"
    "{% if tools and m == turns | selectattr('role', 'eq', 'user') | list | last %}[TOOLS]{{ tools | length }}{% endif %}"
    "[INST] {{ system + '\\n\\n' if system and loop.last }}{{ m.content }}[/INST]"
    "{% elif m.tool_calls %}[CALLS]{% for call in m.tool_calls %}{% if call.id | length != 9 %}{{ raise_exception('id') }}{% endif %}"
    "{{ call.function | tojson }}{% endfor %}{{ eos_token }}"
    "{% elif m.role == 'tool' %}{% if m.tool_call_id | length != 9 %}{{ raise_exception('id') }}{% endif %}[RESULT]{{ m.content }}[/RESULT]"
    "{% else %} {{ m.content | trim }}{{ eos_token }}{% endif %}{% endfor %}"
)
AS_TEXT = {"name": "tide", "arguments": '{"port": "Vigo"}'}


def calling(call, result, **row):
    return {"messages": [turn("user", "Tide?"), call, result, turn("assistant", "Low.")], **row}


RESULT = turn("tool", '{"m": 0.4}', tool_call_id="call_1")
WRAPPED = [{"id": "call_1", "type": "function", "function": CALL}]


@pytest.mark.parametrize(
    "row",
    [
        calling(turn("assistant", None, tool_calls=WRAPPED), RESULT, tools=TOOLS),
        calling(turn("assistant", "", tool_calls=json.dumps(WRAPPED)), RESULT, tools=json.dumps(TOOLS)),
        calling({"role": "assistant", "tool_calls": [{"function": AS_TEXT}]}, RESULT, tools=[json.dumps(TOOLS[0])]),
        calling({"role": "assistant", "tool_calls": [CALL]}, turn("tool", {"m": 0.4}), tools=[TIDE]),
        calling(turn("assistant", None, function_call=AS_TEXT), turn("function", '{"m": 0.4}', name="tide"), functions=[TIDE]),
        calling({"from": "function_call", "value": json.dumps(CALL)},
                {"from": "observation", "value": '{"m": 0.4}'}, Tools=json.dumps([TIDE])),
        calling(turn("assistant", [{"type": "tool_call", "value": json.dumps(CALL)}]), turn("ipython", '{"m": 0.4}'), tools=TOOLS),
    ],
)  # fmt: skip
def test_every_way_to_write_a_call_gives_the_same_tokens(row, capsys):
    assert shown(row) == [
        f"<|im_start|>tools\n{json.dumps(TOOLS)}<|im_end|>\n<|im_start|>user\nTide?<|im_end|>\n"
        f"<|im_start|>assistant\n⟦<call>{json.dumps(CALL)}</call><|im_end|>⟧\n"
        '<|im_start|>tool\n{"m": 0.4}<|im_end|>\n<|im_start|>assistant\n⟦Low.<|im_end|>⟧\n'
    ]
    assert "Warning" not in capsys.readouterr().err


@pytest.mark.parametrize(
    "answer",
    [turn("assistant", "42", **{name: "6 by 7"}) for name in ("reasoning_content", "reasoning", "thinking")]
    + [turn("assistant", [{"type": "thinking", "thinking": "6 by 7"}, {"type": "text", "text": "42"}])],
)
@pytest.mark.parametrize("field", ["reasoning_content", "thinking"])
def test_reasoning_reaches_the_field_that_the_template_reads(answer, field):
    template = CALLING.replace("reasoning_content", field)
    assert targets({"messages": [turn("user", "?"), answer]}, template) == [
        "<think>6 by 7</think>42<|im_end|>"
    ]


def test_only_earlier_reasoning_may_go(capsys):
    turns = [
        turn("user", "?"),
        turn("assistant", "a", reasoning="r"),
        turn("user", "?"),
        turn("assistant", "b", reasoning="s"),
    ]
    assert targets({"messages": turns}) == ["a<|im_end|>", "<think>s</think>b<|im_end|>"]
    assert "drops earlier turns' reasoning" in capsys.readouterr().err
    assert targets({"messages": turns[:3]}) == ["<think>r</think>a<|im_end|>"]


def test_reasoning_is_trained_where_only_the_prompt_opens_it():
    template = CHATML.replace("m.content", "m.content.split('</think>')[-1]").replace(
        "assistant\n", "assistant\n<think>\n"
    )
    assert shown(chat("?", "<think>\nhm\n</think>\n\n42"), template)[0].endswith(
        "<think>\n⟦hm\n</think>\n\n42<|im_end|>⟧"
    )


@pytest.mark.parametrize(
    "template, turns, cause",
    [
        (CHATML, [turn("assistant", None, tool_calls=WRAPPED)], "tool calls of turn 2"),
        (CHATML, [turn("assistant", "A moment.", tool_calls=WRAPPED, weight=0), turn("assistant", "a")], "tool calls of turn 2"),
        (CALLING.replace("in m.tool_calls", "in (m.tool_calls or [])[:1]"), [turn("assistant", "", tool_calls=[CALL, CALL])], "tool calls"),
        (CALLING.replace("call.function | tojson", "call.function.name"), [turn("assistant", "", tool_calls=[CALL])], "tool calls"),
        (CHATML, [turn("assistant", "42", reasoning="hm")], "reasoning of turn 2"),
        (CHATML.replace("m.content", "m.content.split('</think>')[-1]"), [turn("assistant", "<think>hm</think>42")], "reasoning"),
        (CALLING.replace(", 'tool'", ""), [turn("tool", "?"), turn("assistant", "a")], r"text of turn 2 \(tool\)"),
        (CHATML.replace("m.content", "m.content[:20]"), [turn("assistant", "long " * 9)], "text of turn 2"),
    ],
)  # fmt: skip
def test_what_a_template_drops_is_refused(template, turns, cause):
    with pytest.raises(InputError, match=rf"^Row 1: .*leaves out the {cause}.*data\.chat_template"):
        shown({"messages": [turn("user", "?"), *turns]}, template)


def test_each_answer_follows_exactly_its_prompt_when_the_template_moves_the_system_text(capsys):
    again = turn("user", "Tide?")
    messages = [
        turn("system", "Be brief."),
        *calling(turn("assistant", None, tool_calls=WRAPPED), RESULT)["messages"],
    ]
    messages += [turn("user", "Sure?"), turn("assistant", "Yes."), again, turn("assistant", "Still low.")]
    tokenizer = tiny_tokenizer(MISTRAL)
    dataset = TokenDataset([{"messages": messages, "tools": TOOLS}], tokenizer)
    answers = [f"[CALLS]{json.dumps(CALL)}", " Low.", " Yes.", " Still low."]
    assert [dataset.show(row) for row in range(len(dataset))] == [
        f"{tokenizer.decode(tokenizer.encode_prompt(messages[:count], TOOLS))}⟦{answer}<|im_end|>⟧"
        for count, answer in zip((2, 4, 6, 8), answers)
    ]
    assert (
        "[TOOLS]1[INST] Be brief.\n\nSure?" in dataset.show(2)
        and "a row of its own" in capsys.readouterr().err
    )
    assert len(shown(chat("a", "b", "c", "d"), MISTRAL)) == 1


def test_a_question_that_the_template_looks_into():
    template = CHATML.replace(
        "m.content }}", "m.content }}{{ '?' if m.role == 'user' and not m.content.endswith('?') }}"
    )
    assert targets(chat("a?", "b", "c", "d"), template) == ["b<|im_end|>", "d<|im_end|>"]


@pytest.mark.parametrize("template, max_length", [(CHATML, 10**6), (MISTRAL, 300)])
def test_a_long_chat_is_rendered_a_bounded_number_of_times(template, max_length, monkeypatch):
    rendered, render = [], ChatTemplate.render
    monkeypatch.setattr(ChatTemplate, "render", lambda *a, **k: rendered.append(len(a[1])) or render(*a, **k))
    row = {"system": "Hi", **chat(*map(str, range(2000)))}
    found = targets(row, template, max_length=max_length)
    assert len(found) == 1000 or template is MISTRAL
    assert found[1].strip() == "3<|im_end|>" and sum(rendered) < 4 * 2000


@pytest.mark.parametrize(
    "off",
    [
        {"weight": 0},
        {"weight": "0"},
        {"train": False},
        {"training": False},
        {"loss_weight": 0.0},
        {"Loss": "FALSE"},
    ],
)
def test_a_turn_can_be_switched_off(off):
    row = chat("a", "b", "c", "d")
    row["messages"][1] |= off
    assert targets(row) == ["d<|im_end|>"]


def test_a_question_can_be_switched_on_and_an_answer_in_part():
    detail = [
        {"begin_offset": 0, "end_offset": 2, "train": False},
        {"begin_offset": 3, "end_offset": 6, "train": True},
    ]
    parts = [
        {"type": "text", "text": "red", "train": False},
        {"type": "text", "text": " cat"},
        {"type": "text", "text": " dog", "weight": 0},
    ]
    for answer in turn("assistant", "red cat dog", train_detail=detail), turn("assistant", parts):
        row = {"messages": [turn("user", "blue", train=True), answer]}
        assert targets(row) == ["blue<|im_end|>", " cat", "<|im_end|>"]


@pytest.mark.parametrize(
    "row, turns",
    [
        ({"system": "s", **chat("a", "b")}, "system:s user:a assistant:b"),
        ({"messages": [turn("developer", "s"), *chat("a", "b")["messages"]], "system": "s"}, "system:s user:a assistant:b"),
        ({"instruction": "c", "output": "d", "history": [["a", "b"]], "system": "s"}, "system:s user:a assistant:b user:c assistant:d"),
        ({"prompt": "c", "completion": "d", "history": '[["a", "b"]]', "system": ""}, "user:a assistant:b user:c assistant:d"),
        ({"instruction": "a", "context": "x", "response": "b"}, "user:a\n\nx assistant:b"),
        ({"prompt": json.dumps([turn("user", "a")]), "completion": json.dumps([turn("assistant", "b")])}, "user:a assistant:b"),
        ({"prompt": "a", "completion": chat("a", "b")["messages"], "label": True}, "user:a assistant:b"),
        ({"prompt": "a", "completion": "b<|im_end|>"}, "user:a assistant:b"),
        ({"prompt": "<|im_start|>user\na<|im_end|>\n<|im_start|>assistant\n", "completion": "b"}, "user:a assistant:b"),
        ({"prompt": "<|im_start|>user\na<|im_end|>\n", "completion": "<|im_start|>assistant\nb<|im_end|>\n"}, "user:a assistant:b"),
        ({"messages": [turn("user", "a"), turn("assistant", "b", tool_calls=[], function_call=None)], "tools": "[]"}, "user:a assistant:b"),
        ({"messages": [turn("user", "a"), turn("assistant", None, refusal="b")], "images": []}, "user:a assistant:b"),
    ],
)  # fmt: skip
def test_the_fields_beside_the_turns(row, turns):
    expected = "".join("<|im_start|>{}\n{}<|im_end|>\n".format(*each.split(":")) for each in turns.split(" "))
    [text] = shown(row)
    assert re.sub("[⟦⟧]", "", text).rstrip() == expected.rstrip() and text.rstrip().endswith("<|im_end|>⟧")


def test_segments_and_masks():
    segments = [{"label": False, "text": "red"}, {"label": True, "text": " cat<|im_end|>"}]
    assert shown({"segments": segments}) == ["red⟦ cat<|im_end|>⟧"]
    for name in "completion_mask", "assistant_masks", "loss_mask":
        row = {"input_ids": [5, 6, 7, 8], name: [0, 0, 1, 1], "labels": [5, 6, 7, -100]}
        assert TokenDataset([row], None).show(0) == " 5 6⟦ 7⟧ 8"
    packed = TokenDataset([{"input_ids": [5, 6, 7, 8], "position_ids": [0, 1, 0, 1]}], None)
    assert [packed.show(0), packed.show(1)] == [" 5⟦ 6⟧", " 7⟦ 8⟧"]


def test_a_rows_variables_reach_the_template(capsys):
    template = "{{ greeting }}" + CHATML
    assert shown({**chat("a", "b"), "chat_template_kwargs": '{"greeting": "Ola", "tone": 1}'}, template)[
        0
    ].startswith("Ola")
    assert "'chat_template_kwargs.tone' is unused" in capsys.readouterr().err


@pytest.mark.parametrize(
    "row, cause",
    [
        ({"prompt": "a", "completion": "b", "label": False}, "preference"),
        ({**chat("a", "b"), "Label": "FALSE"}, "preference"),
        ({"instruction": "a", "output": "b", "kto_tag": 0}, "preference"),
        ({"prompt": "a", "chosen": "b", "rejected": "c"}, "preference.*data.output_column"),
        ({**chat("a", "b", "c"), "chosen": turn("assistant", "d"), "rejected": turn("assistant", "e")}, "preference"),
        ({**chat("a", "b"), "images": ["1.jpg"]}, "not trained"),
        ({"text": "a", "audio": {"path": "1.wav"}}, "not trained"),
        (chat([{"type": "image_url", "image_url": {"url": "1.jpg"}}], "b"), "only text is trained"),
        ({"messages": [turn("user", "a"), turn("assistant", "b", audio={"id": "1"})]}, "not trained"),
        ({"messages": [turn("user", "a"), turn("assistant", "b", weight=0.5)]}, "0 or 1"),
        ({"messages": [turn("user", "a"), turn("assistant", "b", train_detail=[{"train": True}])]}, "begin_offset"),
        ({"messages": [turn("user", "a"), turn("assistant", "", tool_calls=[{"name": "f", "arguments": "{x"}])]}, "JSON object"),
        ({"messages": [turn("user", "a"), turn("assistant", "", tool_calls=[{"name": "f", "args": {"x": 1}}])]}, "'arguments'"),
        ({"messages": [turn("user", "a"), turn("function_call", "tide(Vigo)")]}, "a tool call must be"),
        ({**chat("a", "b"), "tools": "tide"}, "'tools' must be"),
        ({"instruction": "a", "output": "b", "history": [["c"]]}, "'history'"),
        ({"input_ids": [1, 2], "completion_mask": [1]}, "0 or 1 for each"),
        ({"input_ids": [1, 2], "seq_lengths": [1]}, "add up"),
        ({"segments": [{"text": "a"}]}, "true or false"),
    ],
)  # fmt: skip
def test_a_field_that_changes_the_meaning_is_refused(row, cause):
    with pytest.raises(InputError, match=f"^Row 1: .*{cause}"):
        shown(row)


def test_unused_fields_get_one_warning_for_each_file(tmp_path, capsys):
    rows = [row | {"id": number, "note": ""} for number, row in enumerate(chats(5))]
    rows[3] |= {"Source": "web", "label": False}
    rows[4]["messages"][0]["name"] = "someone"
    path, tokenizer = write_rows(tmp_path / "a.jsonl", rows), tiny_tokenizer()
    TokenDataset(path, tokenizer, ignore_columns=["label"])
    [warning] = [line for line in capsys.readouterr().err.splitlines() if "Warning" in line]
    assert "a.jsonl: 'Source', 'id', 'turns.name' are unused" in warning and "data.ignore_columns" in warning
    TokenDataset(path, tokenizer, ignore_columns=["label", "ID", "source", "turns.name"])
    assert "Warning" not in capsys.readouterr().err


def test_an_ignored_field_is_not_used():
    assert shown({"system": "s", **chat("a", "b")}, ignore_columns=["system"]) == shown(chat("a", "b"))


def test_tools_that_are_not_shown_and_empty_answers_are_named(capsys):
    shown({**chat("a", ""), "tools": TOOLS}, CHATML)
    assert re.search(
        "(?s)^(?=.*does not show the model its 'tools')(?=.*Row 1: an answer is empty)",
        capsys.readouterr().err,
    )


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_threads_and_forked_children_share_a_dataset():
    dataset = TokenDataset(chats(300), tiny_tokenizer())
    right = [dataset[row].ids for row in range(300)]

    def all_right(seed):
        return all(
            np.array_equal(dataset[row].ids, right[row])
            for row in np.random.default_rng(seed).integers(300, size=1500)
        )

    if (child := os.fork() if sys.platform == "linux" else None) == 0:
        try:
            os._exit(not all_right(9))
        finally:
            os._exit(1)
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(all_right, range(4)))
    assert child is None or os.waitpid(child, 0)[1] == 0


def test_the_nulls_that_parquet_pads_with_are_not_trained(tmp_path):
    calls = [CALL, {"name": "wind", "arguments": {"day": 2}}]
    rows = [{"messages": [turn("user", "?"), turn("assistant", "", tool_calls=[call])]} for call in calls]
    pandas.DataFrame(rows).to_parquet(tmp_path / "a.parquet")
    dataset = TokenDataset(tmp_path / "a.parquet", tiny_tokenizer(CALLING))
    assert [[dataset.show(0)], [dataset.show(1)]] == list(map(shown, rows))
