"""Merging models and adapters."""

from .merging import Merged, extract_adapter, merge_models
from .methods import merge_arrays

__all__ = ["Merged", "extract_adapter", "merge_arrays", "merge_models"]
