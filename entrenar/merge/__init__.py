"""Merging models and adapters."""

from .merging import extract_adapter, merge_models
from .methods import merge_arrays

__all__ = ["extract_adapter", "merge_arrays", "merge_models"]
