"""Low-rank adapters, in PEFT's format."""

from .adapt import apply, merge, unmerge
from .disabling import disabled
from .layer import LoraLinear
from .peft import load, save

__all__ = ["LoraLinear", "apply", "disabled", "load", "merge", "save", "unmerge"]
