"""A tiny config for each family, with no lucky values, and windows shorter than the tests' rows."""

from support import TINY

_ROPE = {"rope_theta": 700.0}
_QWEN = TINY | _ROPE | {"use_sliding_window": True, "sliding_window": 19, "max_window_layers": 1}
DECODERS = {
    "mistral": TINY | _ROPE | {"sliding_window": 19, "tie_word_embeddings": False},
    "qwen2": _QWEN | {"head_dim": 6},
    "qwen3": _QWEN,
    "gemma3_text": TINY | _ROPE | {
        "num_hidden_layers": 4, "sliding_window": 19, "sliding_window_pattern": 3, "query_pre_attn_scalar": 7,
        "rope_local_base_freq": 90.0, "rope_scaling": {"rope_type": "linear", "factor": 2.0},
    },
    "gpt2": {"vocab_size": 307, "n_embd": 36, "n_head": 3, "n_layer": 2, "n_inner": 52, "n_positions": 400},
}  # fmt: skip
_BERT = {
    "vocab_size": 307, "hidden_size": 36, "intermediate_size": 52, "num_hidden_layers": 2, "num_attention_heads": 3,
    "max_position_embeddings": 330, "layer_norm_eps": 1e-3,
}  # fmt: skip
ENCODERS = {
    "bert": _BERT,
    "roberta": _BERT | {"type_vocab_size": 1},
    "distilbert": {"vocab_size": 307, "dim": 36, "hidden_dim": 52, "n_layers": 2, "n_heads": 3},
}
