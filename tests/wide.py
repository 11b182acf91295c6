"""A small model whose rows are whole blocks, and tokenizers of each kind that GGUF holds."""

import json

import numpy as np
import tokenizers
from tokenizers import normalizers, pre_tokenizers, processors

import entrenar as en
from entrenar.data.tokenizer import Tokenizer
from entrenar.data.vocabulary import RULES
from support import CHATML, TINY, tiny_tokenizer

# Rows of 256 take a K type, and rows of 96 fall back. Three query heads share each of two key heads.
WIDE = TINY | {
    "hidden_size": 256,
    "intermediate_size": 512,
    "head_dim": 16,
    "num_hidden_layers": 3,
    "rope_theta": 500.0,
}
HARD_TEXT = (
    "It's 1234567 or 3.14159, isn't it? WE'LL see: they'd say I'M   right.\n\n\n    indented\ttab  \n"
    "你好，世界。 こんにちは 🙂👍🏽 naïve café №5 ٣٤ a/b\r\nHelloWorld x=-1e10;   "
)


def wide_model(seed=0, **config):
    model, rng = en.models.Llama(WIDE | config), np.random.default_rng(seed)
    for name, parameter in model.named_parameters():
        spread = 0.1 if parameter.ndim == 1 or "q_proj" in name or "k_proj" in name else 0.05
        parameter.data[...] = rng.normal("norm" in name, spread, parameter.shape)
    model.tokenizer = tiny_tokenizer()
    return model.eval()


def adapted(model, **options):
    """With an adapter that changes the predictions a good deal."""
    rng = np.random.default_rng(1)
    en.manual_seed(0)
    for name, parameter in en.lora.apply(model, **{"rank": 3, "alpha": 5} | options).named_parameters():
        if "lora_B" in name:
            parameter.data[...] = rng.normal(0, 0.1, parameter.shape)
    return model


def _trained(backend, **options):
    """Merges are learned from uncut text, so that they cross the cuts and a wrong rule gives other ids."""
    pieces = [HARD_TEXT[at : at + 12] for at in range(len(HARD_TEXT))]
    backend.train_from_iterator(
        pieces, tokenizers.trainers.BpeTrainer(vocab_size=600, show_progress=False, **options)
    )
    return backend


def _finished(backend, adds_bos):
    backend.add_special_tokens(["<s>", "<|im_start|>", "<|im_end|>"])
    backend.add_tokens([tokenizers.AddedToken("<tool>", normalized=False)])
    if adds_bos:
        backend.post_processor = processors.TemplateProcessing(
            "<s> $A", special_tokens=[("<s>", backend.token_to_id("<s>"))]
        )
    return Tokenizer(
        backend, {"bos_token": "<s>", "eos_token": "<|im_end|>"}, "{{ bos_token }}" * adds_bos + CHATML
    )


def byte_level_tokenizer(name):
    rules = next(rules for rules, names in RULES.items() if name in names)
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(ignore_merges=rules.whole_words))
    backend.pre_tokenizer = to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    _trained(backend, initial_alphabet=pre_tokenizers.ByteLevel.alphabet())
    cuts = [pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated") for pattern in rules.patterns]
    backend.pre_tokenizer, backend.decoder = (
        pre_tokenizers.Sequence([*cuts, to_bytes]),
        tokenizers.decoders.ByteLevel(),
    )
    return _finished(backend, adds_bos=rules.whole_words)


def sentencepiece_tokenizer():
    """As transformers converts Llama 2's: byte tokens, and a merge for every way to cut each token."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    bytes_ = [f"<0x{n:02X}>" for n in range(256)]
    spec = json.loads(_trained(backend, special_tokens=["<unk>", *bytes_], limit_alphabet=40).to_str())
    known = spec["model"]["vocab"]
    merges = [
        [t[:n], t[n:]]
        for t in sorted(known, key=known.get)[257:]
        for n in range(len(t))
        if t[:n] in known and t[n:] in known
    ]
    spec["model"] |= {"merges": merges, "byte_fallback": True}
    return _finished(
        tokenizers.Tokenizer.from_str(json.dumps(spec | {"added_tokens": spec["added_tokens"][:1]})),
        adds_bos=True,
    )


TOKENIZERS = {names[0]: lambda name=names[0]: byte_level_tokenizer(name) for names in RULES.values()}
TOKENIZERS["default"] = sentencepiece_tokenizer
