"""Every real chat template that TRL ships, against transformers' rendering and TRL's own marks for the answers."""

import importlib.util
import re
from pathlib import Path

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from entrenar import InputError
from entrenar.data import TokenDataset, Tokenizer
from entrenar.data.tokenizer import train_tokenizer

FOLDER = Path(importlib.util.find_spec("trl").origin).with_name("chat_templates")
SPECIAL = {"bos_token": "<s>", "eos_token": "</s>"}
SCHEMA = {
    "type": "object",
    "properties": {"port": {"type": "string", "description": "A port"}},
    "required": ["port"],
}
TOOLS = [
    {"type": "function", "function": {"name": "get_tide", "description": "The tide", "parameters": SCHEMA}}
]


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


def call(port):
    return {
        "id": f"{port:0>9}",
        "type": "function",
        "function": {"name": "get_tide", "arguments": {"port": port}},
    }


def result(port, text):
    return turn("tool", text, tool_call_id=f"{port:0>9}", name="get_tide")


# Words that begin with T must be trained, and those with C must be there and not trained. Earlier reasoning, with E, may go.
PLAIN = [turn("user", "C1x"), turn("assistant", "T1x"), turn("user", "C1x"), turn("assistant", "T2x")]
CHATS = {
    "plain": PLAIN,
    "system": [turn("system", "C0x"), *PLAIN],
    "developer": [turn("developer", "C0x"), *PLAIN],
    "off": [PLAIN[0], turn("assistant", "C2x", weight=0), *PLAIN[2:]],
    "think": [PLAIN[0], turn("assistant", "<think>\nE1x\n</think>\n\nT1x"), PLAIN[2], turn("assistant", "<think>\nT3x\n</think>\n\nT2x")],
    "reasoning": [PLAIN[0], turn("assistant", "T1x", reasoning="T2x")],
    "call": [PLAIN[0], turn("assistant", "", tool_calls=[call("T1x")])],
    "loop": [PLAIN[0], turn("assistant", "", tool_calls=[call("T3x")]), result("T3x", "C2x"), *PLAIN[1:]],
    "parallel": [
        PLAIN[0], turn("assistant", "T2x", tool_calls=[call("T3x"), call("T4x")]), result("T3x", "C2x"), result("T4x", "C3x"), PLAIN[1]
    ],
}  # fmt: skip
# What these write must be trained, and not refused.
ABLE = {
    "qwen2_5": "system developer think call loop parallel",
    "qwen3": "system developer think reasoning call loop parallel",
    "qwen3_5_think": "system developer think reasoning call loop parallel",
    "llama3_2": "system developer think call loop",
    "gemma3": "system developer think",
    "gemma4_v10": "system developer reasoning call loop parallel",
    "deepseek_r1_distill": "system think reasoning call loop",
    "gptoss": "system developer reasoning call loop",
    "mistral_medium_3_5": "system call loop parallel",
}


def tokenizer_with(source):
    "Bytes, and the tags that the template holds as special tokens."
    backend = train_tokenizer([]).backend
    tags = re.findall(r'<[|｜][\w▁:/"]+[|｜]?>|<\w+\|>|<(?:start|end)_of_\w+>|\[/?[A-Z_]{4,}\]', source)
    backend.add_special_tokens([*SPECIAL.values(), *sorted(set(tags))])
    return Tokenizer(backend, SPECIAL, source)


def shown(messages, tokenizer):
    tools = TOOLS if any("tool_calls" in message for message in messages) else None
    dataset = TokenDataset([{"messages": messages, "tools": tools}], tokenizer, max_length=20_000)
    return "".join(dataset.show(row) for row in range(len(dataset)))


@pytest.mark.parametrize("path", sorted(FOLDER.glob("*.jinja")), ids=lambda path: path.stem)
def test_all_of_a_chat_is_trained_or_it_is_refused(path):
    tokenizer = tokenizer_with(source := path.read_text("utf-8"))
    for name, messages in CHATS.items():
        try:
            text = shown(messages, tokenizer)
        except InputError as error:
            assert "data.chat_template" in str(error)
            assert name not in ["plain", "off", *ABLE.get(path.stem, "").split()], name
            continue
        words, trained = set(re.findall(r"[TC]\dx", str(messages))), "".join(re.findall("(?s)⟦(.*?)⟧", text))
        assert words <= set(re.findall(r"[TC]\dx", text)), name
        assert set(re.findall(r"[TC]\dx", trained)) == {word for word in words if word[0] == "T"}, name

    parts = [message | {"content": [{"type": "text", "text": message["content"]}]} for message in PLAIN]
    messages = parts if path.stem.startswith(("idefics", "llava", "smolvlm")) else PLAIN
    [theirs], _ = render_jinja_template([messages], chat_template=source, **SPECIAL)
    assert re.sub("[⟦⟧]", "", shown(PLAIN, tokenizer)) == theirs


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3_instruct_2507", "qwen3_coder", "llama3_1", "llama3_2"])
def test_calls_are_trained_where_trl_marks_them(name):
    marked, messages = (FOLDER / f"{name}_training.jinja").read_text("utf-8"), CHATS["loop"]
    [text], [spans] = render_jinja_template(
        [messages], TOOLS, chat_template=marked, return_assistant_tokens_mask=True, **SPECIAL
    )
    ours = shown(messages, tokenizer_with((FOLDER / f"{name}.jinja").read_text("utf-8")))
    assert re.sub("[⟦⟧]", "", ours) == text
    assert re.findall("(?s)⟦(.*?)⟧", ours) == [text[start:stop].strip() for start, stop in spans]
