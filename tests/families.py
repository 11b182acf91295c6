"""A tiny config for each family, with no lucky values, and windows shorter than the tests' rows."""

from support import TINY

_ROPE = {"rope_theta": 700.0}
_QWEN = TINY | _ROPE | {"use_sliding_window": True, "sliding_window": 19, "max_window_layers": 1}
_WHOLE_HEADS = {name: value for name, value in TINY.items() if name != "head_dim"} | _ROPE
DECODERS = {
    "mistral": TINY | _ROPE | {"sliding_window": 19, "tie_word_embeddings": False},
    "qwen2": _QWEN | {"head_dim": 6},
    "qwen3": _QWEN,
    "gemma3_text": TINY | _ROPE | {
        "num_hidden_layers": 4, "sliding_window": 19, "sliding_window_pattern": 3, "query_pre_attn_scalar": 7,
        "rope_local_base_freq": 90.0, "rope_scaling": {"rope_type": "linear", "factor": 2.0},
    },
    "qwen3_5_text": TINY | {
        "num_hidden_layers": 4, "full_attention_interval": 2, "head_dim": 16, "linear_num_key_heads": 2, "linear_num_value_heads": 6,
        "linear_key_head_dim": 32, "linear_value_head_dim": 32,
        "rope_parameters": _ROPE | {"rope_type": "default", "partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]},
    },
    "gemma4_text": TINY | {
        "num_hidden_layers": 5, "layer_types": [f"{kind}_attention" for kind in ["sliding", "sliding", "full", "sliding", "full"]],
        "sliding_window": 19, "global_head_dim": 24, "num_global_key_value_heads": 1, "attention_k_eq_v": True, "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True, "hidden_size_per_layer_input": 6, "vocab_size_per_layer_input": 307, "final_logit_softcapping": 3.0,
    },
    "lfm2": _WHOLE_HEADS | {"num_hidden_layers": 3, "full_attn_idxs": [1], "block_ff_dim": 70, "block_multiple_of": 8, "norm_eps": 1e-3},
    "smollm3": TINY | _ROPE | {"num_hidden_layers": 5, "pad_token_id": 3},
    "phi3": _WHOLE_HEADS | {
        "hidden_size": 48, "pad_token_id": 3, "partial_rotary_factor": 0.75, "original_max_position_embeddings": 400,
        "max_position_embeddings": 3000,
        "rope_scaling": {"type": "longrope", "short_factor": [1.0, 1.3, 2.1], "long_factor": [2.0, 5.0, 9.0]},
    },
    "granite": TINY | _ROPE | {
        "embedding_multiplier": 2.5, "attention_multiplier": 0.2, "residual_multiplier": 0.7, "logits_scaling": 1.5,
    },
    "ministral3": TINY | {
        "rope_parameters": _ROPE | {
            "rope_type": "yarn", "factor": 16.0, "original_max_position_embeddings": 25, "mscale": 1.0, "mscale_all_dim": 0.5,
            "llama_4_scaling_beta": 0.3,
        },
    },
    "qwen3_moe": TINY | _ROPE | {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 20, "norm_topk_prob": True},
    "gpt2": {"vocab_size": 307, "n_embd": 36, "n_head": 3, "n_layer": 2, "n_inner": 52, "n_positions": 400},
}  # fmt: skip
MODERN = ["qwen3_5_text", "gemma4_text", "lfm2", "smollm3", "phi3", "granite", "ministral3", "qwen3_moe"]
_BERT = {
    "vocab_size": 307, "hidden_size": 36, "intermediate_size": 52, "num_hidden_layers": 2, "num_attention_heads": 3,
    "max_position_embeddings": 330, "layer_norm_eps": 1e-3,
}  # fmt: skip
ENCODERS = {
    "bert": _BERT,
    "roberta": _BERT | {"type_vocab_size": 1},
    "distilbert": {"vocab_size": 307, "dim": 36, "hidden_dim": 52, "n_layers": 2, "n_heads": 3},
    "xlm-roberta": _BERT | {"type_vocab_size": 1},
    "mpnet": _BERT,
    "modernbert": _BERT
    | {"num_hidden_layers": 3, "global_attn_every_n_layers": 2, "local_attention": 20, "pad_token_id": 0}
    | {"classifier_pooling": "mean", "classifier_activation": "silu", "mlp_bias": True, "norm_bias": True},
}
