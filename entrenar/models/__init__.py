"""Architectures, and loading them."""

# Each of these adds its classes to network.ARCHITECTURES.
from . import bert, experts, gemma, gemma4, gpt2, granite, lfm2, ministral, modernbert, mpnet, phi, qwen, qwen3_5, smollm3  # noqa: F401
from .causal import CausalLM
from .encoder import Encoder
from .llama import Llama
from .loading import load_model
from .table import TableModel
from .text_model import TextModel

__all__ = ["CausalLM", "Encoder", "Llama", "TableModel", "TextModel", "load_model"]
