"""Small generated vocabularies under the rules of real SentencePiece tokenizers, as their tokenizer.json files state them."""

import json

import tokenizers
from tokenizers import AddedToken, decoders, normalizers, pre_tokenizers, processors

from entrenar.data.tokenizer import Tokenizer
from wide import HARD_TEXT, sentencepiece_tokenizer

TEXT = HARD_TEXT + "".join(f"a{' ' * n}{end}" for n in range(1, 12) for end in ("see", "\n\n\t\t", "<b>"))
CHAT = [
    {"role": role, "content": text}
    for role, text in zip(("user", "assistant", "user"), ("It's", TEXT, "see"))
]
RUNS = [character * n for character in "▁\n\t" for n in range(2, 6)]

_EACH = "{% for m in messages %}"
MISTRAL = (
    "{{ bos_token }}"
    + _EACH
    + "{{ '[INST] ' + m.content + '[/INST]' if m.role == 'user' else ' ' + m.content + eos_token }}{% endfor %}"
)
ZEPHYR = (
    _EACH
    + "<|{{ m.role }}|>\n{{ m.content + eos_token }}\n{% endfor %}{{ '<|assistant|>\n' if add_generation_prompt }}"
)
GEMMA = (
    "{{ bos_token }}" + _EACH + "<start_of_turn>{{ m.role }}\n{{ m.content }}<end_of_turn>\n{% endfor %}"
    "{{ '<start_of_turn>model\n' if add_generation_prompt }}"
)


def _backend(runs=()):
    """The merges that make `runs` come first, the longest foremost, as transformers orders user-defined pieces."""
    model = json.loads(sentencepiece_tokenizer().backend.to_str())["model"]
    vocabulary = {
        token: i for i, token in enumerate(dict.fromkeys([*model["vocab"], *(r[0] for r in runs), *runs]))
    }
    cuts = sorted(
        ((run[:n], run[n:]) for run in runs for n in range(1, len(run))),
        key=lambda p: (-len(p[0]), -len(p[1])),
    )
    merges = list(dict.fromkeys([*cuts, *map(tuple, model["merges"])]))
    backend = tokenizers.Tokenizer(
        tokenizers.models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True)
    )
    backend.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    )
    return backend


def _finished(backend, template, start, end, *others):
    backend.add_special_tokens(["<unk>", start, end, *others])
    backend.post_processor = processors.TemplateProcessing(
        f"{start} $A", special_tokens=[(start, backend.token_to_id(start))]
    )
    return Tokenizer(backend, {"bos_token": start, "eos_token": end, "unk_token": "<unk>"}, template)


def gemma(normalized=False):
    backend = _backend(RUNS)
    backend.normalizer = normalizers.Replace(" ", "▁")
    backend.pre_tokenizer = pre_tokenizers.Split(" ", "merged_with_previous")
    backend.add_tokens([AddedToken(text, normalized=normalized) for text in [*RUNS, "\n", "\t", "<b>"]])
    return _finished(backend, GEMMA, "<bos>", "<eos>", "<start_of_turn>", "<end_of_turn>")


def mistral(template=MISTRAL):
    """v0.3's rules, which are also what transformers 5 saves for any Llama 2 tokenizer."""
    backend = _backend()
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    return _finished(backend, template, "<s>", "</s>", "[INST]", "[/INST]")


def tinyllama():
    backend = _backend()
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    return _finished(backend, ZEPHYR, "<s>", "</s>")


def phi3():
    backend = _backend()
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    stripping = [
        AddedToken(text, rstrip=True, normalized=False)
        for text in ("</s>", "<|user|>", "<|assistant|>", "<|end|>")
    ]
    return _finished(backend, ZEPHYR.replace("eos_token", "'<|end|>'"), "<s>", "<|endoftext|>", *stripping)


# Each with what a plain prompt must begin with in llama.cpp.
REAL_RULES = {
    "gemma 3": (gemma, ""),
    "gemma 3, normalized": (lambda: gemma(True), ""),
    "mistral v0.3": (mistral, " "),
    "mistral v0.3 base": (lambda: mistral(None), ""),
    "phi-3": (phi3, "<s>"),
    "tinyllama": (tinyllama, "<s>"),
    "tinyllama saved again": (lambda: mistral(ZEPHYR), "<s> "),
}
