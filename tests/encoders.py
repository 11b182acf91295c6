"""Tiny encoders with a tokenizer."""

import tokenizers

import entrenar as en
from entrenar.models.loading import ARCHITECTURES
from families import ENCODERS
from support import WORDS, tiny_tokenizer

# Generated rows. An anchor's positive is the word three places on, and a text's labels are three of the words that it may have.
SEARCH = [
    {
        "anchor": f"{word} " * (1 + n) + word,
        "positive": WORDS[(i + 3) % 9],
        "negative": WORDS[(i + n + 4) % 9],
    }
    for n in range(3)
    for i, word in enumerate(WORDS[:9])
]
TAGGED = [
    {"text": f"{a} {b}", "labels": sorted({a, b} & {"cat", "dog", "red"})}
    for a in ("cat", "red", "dog", "runs")
    for b in WORDS
]


def save_encoder(kind, folder, **config):
    en.manual_seed(0)
    model = ARCHITECTURES[kind](ENCODERS[kind] | config)
    model.tokenizer = tiny_tokenizer(None)
    marks = [(name, model.tokenizer.backend.token_to_id(name)) for name in ("<|im_start|>", "<|im_end|>")]
    model.tokenizer.backend.post_processor = tokenizers.processors.TemplateProcessing(
        "<|im_start|> $A <|im_end|>", "<|im_start|> $A <|im_end|> $B:1 <|im_end|>:1", special_tokens=marks
    )
    en.export.save_model(model, folder)
