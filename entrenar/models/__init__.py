"""Architectures, and loading them."""

from . import bert, gemma, gpt2, qwen  # noqa: F401  (each adds its classes to network.ARCHITECTURES)
from .causal import CausalLM
from .encoder import Encoder
from .llama import Llama
from .loading import load_model
from .table import TableModel

__all__ = ["CausalLM", "Encoder", "Llama", "TableModel", "load_model"]
