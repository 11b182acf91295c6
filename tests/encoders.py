"""Tiny encoders with a tokenizer."""

import tokenizers

import entrenar as en
from entrenar.models.loading import ARCHITECTURES
from families import ENCODERS
from support import tiny_tokenizer


def save_encoder(kind, folder, **config):
    en.manual_seed(0)
    model = ARCHITECTURES[kind](ENCODERS[kind] | config)
    model.tokenizer = tiny_tokenizer(None)
    marks = [(name, model.tokenizer.backend.token_to_id(name)) for name in ("<|im_start|>", "<|im_end|>")]
    model.tokenizer.backend.post_processor = tokenizers.processors.TemplateProcessing(
        "<|im_start|> $A <|im_end|>", special_tokens=marks
    )
    en.export.save_model(model, folder)
