"""Architectures, and loading them."""

# Each of these adds its classes to network.ARCHITECTURES.
from . import bert, experts, gemma, gemma4, gpt2, granite, lfm2, ministral, phi, qwen, qwen3_5, smollm3  # noqa: F401
from .causal import CausalLM
from .encoder import Encoder
from .llama import Llama
from .loading import load_model
from .table import TableModel

__all__ = ["CausalLM", "Encoder", "Llama", "TableModel", "load_model"]
