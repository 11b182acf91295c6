"""Low-rank adapters, in PEFT's format."""

from .adapt import apply, merge, unmerge
from .layer import LoraLinear
from .peft import load, save

__all__ = ["LoraLinear", "apply", "load", "merge", "save", "unmerge"]
