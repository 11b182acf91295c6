"""A template that writes tools, and ways to see what is trained of a row."""

import re

from entrenar.data import TokenDataset
from support import tiny_tokenizer

# ChatML with tools, calls and reasoning. Like Qwen3's, it keeps only the last turn's reasoning.
CALLING = (
    "{% if tools %}<|im_start|>tools\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for m in messages if m.role in ['system', 'user', 'assistant', 'tool'] %}<|im_start|>{{ m.role }}\n"
    "{% if m.reasoning_content and loop.last %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    "{% for call in m.tool_calls %}<call>{{ call.function | tojson }}</call>{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
TIDE = {"name": "tide", "parameters": {"type": "object", "properties": {"port": {"type": "string"}}}}
TOOLS = [{"type": "function", "function": TIDE}]
CALL = {"name": "tide", "arguments": {"port": "Vigo"}}


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


def shown(row, template=CALLING, **options):
    dataset = TokenDataset([row], tiny_tokenizer(template), **options)
    return [dataset.show(number) for number in range(len(dataset))]


def targets(row, template=CALLING, **options):
    return [found for text in shown(row, template, **options) for found in re.findall("(?s)⟦(.*?)⟧", text)]
