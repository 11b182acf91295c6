"""Model files."""

from .safetensors import Safetensors, save_safetensors

__all__ = ["Safetensors", "save_safetensors"]
