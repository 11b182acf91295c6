"""The step that is timed on a GPU, and counted without one: SmolLM2-360M's shape, on 8 rows of 512 tokens."""

SHAPE = {
    "vocab_size": 49152, "hidden_size": 960, "intermediate_size": 2560, "num_hidden_layers": 32, "num_attention_heads": 15,
    "num_key_value_heads": 5, "max_position_embeddings": 8192, "rms_norm_eps": 1e-5, "rope_theta": 1e5, "tie_word_embeddings": True,
}  # fmt: skip
ROWS, LENGTH = 8, 512
# With these, a step makes the same calls and has almost nothing to compute.
NARROW = {
    "vocab_size": 256,
    "hidden_size": 24,
    "intermediate_size": 32,
    "num_attention_heads": 3,
    "num_key_value_heads": 1,
}
