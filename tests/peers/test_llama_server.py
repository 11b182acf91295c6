"""The ids that llama-server gives a chat and a plain text, from the file alone."""

import subprocess
import time
from contextlib import contextmanager, suppress

import pytest

import entrenar as en
import llama_cpp
from ollama import free_address, post
from real_rules import CHAT, REAL_RULES, TEXT
from support import CHATML, tiny_model, tiny_tokenizer


@contextmanager
def serving(tokenizer, path):
    """Gives a function that posts a request."""
    model, address = tiny_model(vocab_size=640, max_position_embeddings=2048), free_address()
    model.tokenizer = tokenizer
    en.export.export_model(model, path)
    host, port = address.split(":")
    command = [
        llama_cpp.HOME / "bin/llama-server",
        "-m",
        path,
        "--host",
        host,
        "--port",
        port,
        "--jinja",
        "-t",
        "1",
    ]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            while server.poll() is None:
                with suppress(OSError):
                    post(address, "/tokenize", content="")
                    break
                time.sleep(0.05)
            yield lambda path, **request: post(address, path, **request)
        finally:
            server.terminate()


def chat_ids(ask, **request):
    ids = ask("/tokenize", content=ask("/apply-template", **request)["prompt"], add_special=True)["tokens"]
    assert ask("/v1/chat/completions", max_tokens=0, grammar='root ::= "a"', **request)["usage"][
        "prompt_tokens"
    ] == len(ids)
    return ids


@pytest.mark.parametrize("name", REAL_RULES)
def test_ids_under_real_rules(name, tmp_path):
    make, start = REAL_RULES[name]
    with serving(ours := make(), tmp_path / "m.gguf") as ask:
        ids = ask("/tokenize", content=start + TEXT, add_special=True)["tokens"]
        assert ids == ours.encode(TEXT) and ask("/detokenize", tokens=ids[1:])["content"].lstrip() == TEXT
        assert not ours.template or chat_ids(ask, messages=CHAT) == ours.encode_prompt(CHAT)


@pytest.mark.parametrize("name", ["my-Phi3", "phi-3.5", "delphi3"])
def test_a_files_name_changes_no_id(name, tmp_path):
    (model := tiny_model(vocab_size=640)).tokenizer = ours = REAL_RULES["tinyllama"][0]()
    en.export.export_model(model, path := tmp_path / f"{name}.gguf")
    assert llama_cpp.tokenize(path, ours.template.render(CHAT, True)) == ours.encode_prompt(CHAT)


def test_the_template_for_tools_is_chosen_and_no_start_token_is_made_up(tmp_path):
    ours = tiny_tokenizer().with_template(
        "{{ bos_token }}" + CHATML, "{{ tools[0].function.name if tools }}\n" + CHATML
    )
    tools = [{"type": "function", "function": {"name": "tide", "description": "?", "parameters": {}}}]
    with serving(ours, tmp_path / "m.gguf") as ask:
        assert chat_ids(ask, messages=CHAT) == ours.encode_prompt(CHAT)
        assert ask("/apply-template", messages=CHAT, tools=tools)["prompt"] == ours.tool_template.render(
            CHAT, True, tools
        )
