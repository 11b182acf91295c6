"""LoRA steps of the hybrid models beside PEFT's, at their published shapes, on random weights in bfloat16."""

import json
import subprocess
import sys

from contest import MODEL, interleave, measure
from speed_training import ARITHMETICS, DENSE, compared, entries

QWEN3_5 = {  # Qwen3.5-0.8B's text model
    "model_type": "qwen3_5_text", "vocab_size": 248320, "hidden_size": 1024, "intermediate_size": 3584, "num_hidden_layers": 24,
    "num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 256, "linear_num_key_heads": 16, "linear_num_value_heads": 16,
    "tie_word_embeddings": True,
}  # fmt: skip
LFM2 = {  # LFM2-350M
    "model_type": "lfm2", "vocab_size": 65536, "hidden_size": 1024, "block_ff_dim": 6656, "num_hidden_layers": 16,
    "num_attention_heads": 16, "num_key_value_heads": 8, "full_attn_idxs": [2, 5, 8, 10, 12, 14],
}  # fmt: skip
MAKE = """
import json, sys, torch, transformers as tf
torch.manual_seed(0)
tf.AutoModelForCausalLM.from_config(tf.AutoConfig.for_model(**json.loads(sys.argv[1])), dtype=torch.bfloat16).save_pretrained(sys.argv[2])
tf.AutoTokenizer.from_pretrained(sys.argv[3]).save_pretrained(sys.argv[2])
"""


def _race(folder, config):
    """4 rows of 256 tokens. The peer takes a row at a time, or all four where they fit in memory beside the others."""
    subprocess.run(
        [sys.executable, "-c", MAKE, json.dumps(config), folder / "model", MODEL],
        check=True,
        capture_output=True,
    )
    lengths, ways = [DENSE] * 4 * 5, ["rows", *["padded"] * (config is LFM2)]
    found = entries(folder, str(folder / "model"), 4, lengths, ways)
    for command, out, env in map(found.get, ARITHMETICS):  # or compiling would count in their memory
        measure([*command, "training.max_steps=1"], out, env)
    return compared(interleave(found, 1), 4, lengths)


def qwen3_5(folder):
    return _race(folder, QWEN3_5)


def lfm2(folder):
    return _race(folder, LFM2)
