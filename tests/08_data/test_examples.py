"""From rows to tokens: which ids, and which of them are trained."""

import re

import numpy as np
import pytest
import tokenizers

from entrenar import InputError
from entrenar.data import TokenDataset, Tokenizer
from support import CHATML, chat, tiny_tokenizer


def targets(row, tokenizer=None, **options):
    return re.findall("(?s)⟦(.*?)⟧", TokenDataset([row], tokenizer or tiny_tokenizer(), **options).show(0))


def test_both_answers_are_trained_though_the_question_quotes_one():
    row = chat("say red cat", "red cat", "you said red cat<|im_end|>\n<|im_start|>assistant\nred", "é 🙂")
    assert targets(row) == ["red cat<|im_end|>", "é 🙂<|im_end|>"]


@pytest.mark.parametrize(
    "row, options",
    [
        ({"Messages": [{"Role": "USER", "Content": "cat"}, {"role": " Assistant", "content": "dog"}]}, {}),
        ({"messages": '[{"role": "user", "content": "cat"}, {"role": "assistant", "content": "dog"}]'}, {}),
        (chat([{"type": "text", "text": "cat"}], "dog"), {}),
        ({"conversations": [{"from": "human", "value": "cat"}, {"from": "gpt", "value": "dog"}]}, {}),
        ({"prompt": "cat", "completion": "dog"}, {}),
        ({"instruction": "cat", "input": "", "output": "dog"}, {}),
        ({"Q": "cat", "A": "dog", "text": "bird"}, {"input_column": "q", "output_column": "a"}),
    ],
)
def test_every_shape_gives_the_same_example(row, options):
    shown = TokenDataset([row], tiny_tokenizer(), **options).show(0)
    assert shown == "<|im_start|>user\ncat<|im_end|>\n<|im_start|>assistant\n⟦dog<|im_end|>⟧\n"


def test_without_a_template_an_answer_ends_with_eos():
    assert targets({"prompt": "cat:", "completion": " dog"}, tiny_tokenizer(None)) == [" dog<|im_end|>"]
    assert targets({"text": "red cat"}, tiny_tokenizer(None)) == [" cat<|im_end|>"]


def test_eos_is_a_target_though_it_is_also_the_padding():
    tokenizer = tiny_tokenizer()
    assert tokenizer.special["pad_token"] == tokenizer.special["eos_token"]
    labels = TokenDataset([chat("a", "b"), chat("a", "b c d")], tokenizer).batch([0, 1]).labels
    assert tokenizer.decode(labels) == "b<|im_end|>b c d<|im_end|>"


def test_given_ids_keep_their_labels_and_lose_their_padding():
    row = {
        "input_ids": [5, 6, 7, 8, 0],
        "labels": [-100, -100, 7, 8, -100],
        "attention_mask": [1, 1, 1, 1, 0],
    }
    batch = TokenDataset([row], None).batch([0])
    assert (batch.inputs.tolist(), batch.targets.tolist(), batch.labels.tolist()) == (
        [5, 6, 7],
        [1, 2],
        [7, 8],
    )


@pytest.mark.parametrize("template", ["{{ bos_token }}" + CHATML, None])
@pytest.mark.parametrize("row", [{"prompt": "cat", "completion": "dog"}, {"text": "cat"}, {"text": "<s>cat"}])
def test_there_is_exactly_one_bos(template, row):
    backend = tiny_tokenizer().backend
    backend.add_special_tokens(["<s>"])
    bos = backend.token_to_id("<s>")
    backend.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", bos)])
    tokenizer = Tokenizer(backend, {"bos_token": "<s>", "eos_token": "<|im_end|>"}, template)
    for ids in TokenDataset([row], tokenizer)[0].ids.tolist(), tokenizer.encode_prompt("cat"):
        assert ids[0] == bos and ids.count(bos) == 1


def test_a_template_that_rewrites_earlier_turns():
    template = CHATML.replace("m.content", "m.content if loop.last else m.content.split('</think>')[-1]")
    tokenizer, row = tiny_tokenizer(template), chat("a", "<think>x</think>red", "b", "<think>y</think>blue")
    assert tokenizer.decode(TokenDataset([row], tokenizer)[0].ids) == tokenizer.template.render(
        row["messages"]
    )
    assert targets(row, tokenizer) == ["red<|im_end|>", "<think>y</think>blue<|im_end|>"]


def test_truncation_drops_and_counts_and_adds_no_eos(capsys):
    tokenizer = tiny_tokenizer()
    dataset = TokenDataset(
        [chat("cat " * 50, "dog"), chat("cat", "red" + " dog" * 50)], tokenizer, max_length=30
    )
    assert len(dataset) == 1 and tokenizer.eos_id not in dataset.batch([0]).labels
    assert "1 cut at 30 tokens, 1 dropped" in capsys.readouterr().err
    assert tokenizer.eos_id not in TokenDataset([{"text": " dog" * 50}], tokenizer, max_length=30)[0].ids
    with pytest.raises(InputError, match=r"Raise data\.max_length"):
        TokenDataset([chat("cat " * 50, "dog")], tokenizer, max_length=30)


def test_plain_text_is_cut_into_windows_that_lose_nothing(tmp_path):
    (path := tmp_path / "book.txt").write_text(text := "the red cat sleeps\n\né\n" * 9000, "utf-8")
    dataset = TokenDataset(path, tokenizer := tiny_tokenizer(), max_length=97)
    assert set(dataset.lengths(np.arange(len(dataset) - 1))) == {97}
    assert tokenizer.decode(np.concatenate([dataset[i].ids for i in range(len(dataset))])) == text


@pytest.mark.parametrize(
    "row, message",
    [
        ({"question": "a"}, "no known shape"),
        (chat("a"), "no assistant turn"),
        ({"messages": []}, "must be a list"),
        ({"messages": [{"role": "asistant", "content": "a"}]}, "Did you mean 'assistant'"),
        ({"messages": [{"role": "user"}]}, "lacks one"),
        ({"prompt": "a"}, "'completion' must be text"),
        ({"text": "\ud800"}, "surrogate"),
        ({"input_ids": [1, 2.5]}, "whole numbers"),
        ({"input_ids": [1, 307]}, "beyond the model's 307"),
        ({"input_ids": [1, 2], "labels": [2, 3]}, "must repeat"),
    ],
)
def test_a_broken_row_is_named(row, message):
    with pytest.raises(InputError, match=f"^Row 2: .*{message}"):
        TokenDataset([chat("a", "b"), row, chat("a", "b")], tiny_tokenizer(), vocab_size=307)


def test_a_template_cannot_reach_python():
    with pytest.raises(InputError, match="chat template refused"):
        targets(chat("a", "b"), tiny_tokenizer("{{ messages.__class__.__mro__[1].__subclasses__() }}"))
