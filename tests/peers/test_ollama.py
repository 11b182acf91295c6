"""The prompts that Ollama writes from our Modelfile, beside those that transformers writes from the real templates."""

from importlib.util import find_spec
from pathlib import Path

import pytest
from transformers import PreTrainedTokenizerFast

import entrenar as en
import ollama
from entrenar.data.chat import with_defaults
from entrenar.data.tokenizer import Tokenizer, train_tokenizer
from entrenar.models.qwen import Qwen3
from support import TINY, chat, tiny_model

TEMPLATES = Path(find_spec("trl").origin).parent / "chat_templates"
PLACE = {"type": "string", "description": 'Such as "Köln, DE": a < b & c > d, or \\u003c\n'}
SCHEMA = {"type": "object", "properties": {"place": PLACE, "unit": {"type": "string", "enum": ["m", "ft"]}}}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "Look it up.", "parameters": parameters}}
    for name, parameters in [
        ("tide", SCHEMA | {"required": ["place"]}),
        ("time", {}),
        ("wind", SCHEMA | {"required": []}),
    ]
]
SYSTEM = [{"role": "system", "content": "Be brief."}]
PLAIN = [
    lead + chat(*turns)["messages"]
    for lead in ([], SYSTEM)
    for turns in (["Hi"], ["Hi", "Yes?", "é", "4", "More"])
]


def calling(text, *arguments, **more):
    calls = [{"type": "function", "function": {"name": "tide", "arguments": each}} for each in arguments]
    results = [{"role": "tool", "content": f'{{"height": {i}}}'} for i in range(len(calls))]
    return [{"role": "assistant", "content": text, "tool_calls": calls, **more}, *results]


ROUNDS = [
    *calling("", {"place": "<Cádiz>, ES"}, reasoning_content="First."),
    *calling("And:", {}, {"a": [1.5, {"b": None}]}),
]
WITH_TOOLS = [*PLAIN, PLAIN[0] + ROUNDS, PLAIN[3] + ROUNDS + PLAIN[1][1:3]]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with ollama.serving(tmp_path_factory.mktemp("ollama")) as server:
        yield server


def created(server, folder, source):
    """Export a model with this template to Ollama. Returns a check of one prompt."""
    model = tiny_model(max_position_embeddings=4096)
    special = {"bos_token": "<|endoftext|>", "eos_token": "<|im_end|>"}
    model.tokenizer = Tokenizer(model.tokenizer.backend, special, source)
    en.export.export_model(model, folder / "m.gguf")
    server.create(folder / "m.Modelfile")
    reference = PreTrainedTokenizerFast(
        tokenizer_object=model.tokenizer.backend, chat_template=source, **special
    )

    def check(messages, tools=None, think=None):
        options = {} if think is None else {"enable_thinking": think}
        expected = reference.apply_chat_template(
            messages, tools, add_generation_prompt=True, tokenize=False, **options
        )
        sent = [message | {"thinking": message.get("reasoning_content", "")} for message in messages]
        assert server.prompt(sent, tools=tools, think=think) == expected

    return check


def capabilities(server):
    return set(ollama.post(server.address, "/api/show", model="model")["capabilities"]) - {"completion"}


@pytest.mark.parametrize("name, able", [("qwen2_5", {"tools"}), ("qwen3", {"tools", "thinking"})])
def test_tools_and_thoughts_are_written_as_in_training(server, tmp_path, name, able):
    check = created(server, tmp_path, (TEMPLATES / f"{name}.jinja").read_text())
    assert capabilities(server) == able
    for messages in PLAIN:
        check(messages)
    for messages in WITH_TOOLS:
        for think in [None, True, False] if "thinking" in able else [None]:
            check(messages, TOOLS, think)


def test_a_model_that_was_tuned_not_to_think_is_not_told_to(server, tmp_path):
    source = with_defaults((TEMPLATES / "qwen3.jinja").read_text(), {"enable_thinking": False})
    created(server, tmp_path, source)(WITH_TOOLS[-1], TOOLS)
    assert capabilities(server) == {"tools"}


SYSTEM_LAST = (
    "{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}[INST] "
    "{{ messages[0].content + '\n\n' if loop.last and messages[0].role == 'system' }}{{ m.content }}[/INST]"
    "{% else %} {{ m.content + eos_token }}{% endif %}{% endfor %}"
)


@pytest.mark.parametrize("name", ["gemma3", "llama3_2", "system last"])
def test_plain_chats_are_right_and_what_is_not_gets_a_warning(server, tmp_path, name, capsys):
    check = created(
        server, tmp_path, SYSTEM_LAST if " " in name else (TEMPLATES / f"{name}.jinja").read_text()
    )
    for messages in PLAIN:
        check(messages)
    assert ("will not write tools" in capsys.readouterr().err) == (name == "llama3_2")
    assert not capabilities(server)


def test_ollama_parses_a_thought_and_a_call_from_a_tuned_model(server, tmp_path):
    """A tiny Qwen3 learns one row by heart."""
    model = Qwen3(
        TINY | {"hidden_size": 64, "head_dim": 16, "max_position_embeddings": 4096, "vocab_size": 520}
    )
    source, (answer, _) = (
        (TEMPLATES / "qwen3.jinja").read_text(),
        calling("", {"place": "Vigo"}, reasoning_content="Ask."),
    )
    backend = train_tokenizer([source], 500).backend
    backend.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    model.tokenizer = Tokenizer(backend, {"eos_token": "<|im_end|>"}, source)
    batch = en.data.TokenDataset(
        [{"messages": [*PLAIN[0], answer], "tools": TOOLS[:1]}], model.tokenizer
    ).batch([0])
    optimizer = en.optim.AdamW(model.parameters(), lr=0.003)
    for _ in range(200):
        optimizer.zero_grad()
        model.loss(batch)[0].backward()
        optimizer.step()
    en.export.export_model(model, tmp_path / "m.gguf", "f32")
    server.create(tmp_path / "m.Modelfile")
    said = server.chat(
        PLAIN[0], tools=TOOLS[:1], options={"temperature": 0, "num_predict": 99, "num_thread": 1}
    )["message"]
    [call] = said["tool_calls"]
    assert (said["thinking"].strip(), said["content"].strip()) == ("Ask.", "")
    assert (call["function"]["name"], call["function"]["arguments"]) == ("tide", {"place": "Vigo"})
